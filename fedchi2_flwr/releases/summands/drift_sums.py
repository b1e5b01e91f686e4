"""Four sealed sums for each sketched layer, which say how far dropouts moved its marginals.

A sketch is made under the marginals of all sites. If some then leave, the finishers' own marginals
differ, and that *drift* would pass for an association. Asking for the marginals again would show
the leavers' by subtraction. So the keepers open only what `stats.sketch_drift` needs to
allow for it.

Let R be the totals of all sites, and r those of the finishers. For the rows, and again for the
columns, each site seals its part of every r, and its part of Σ r / R. The keepers open Σ r² / R and
(Σ r / R)². If no record was lost, both get a weight of zero.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.releases.summands.margins import Margins
from fedchi2_flwr.secagg import fixedpoint, squaring, wide
from fedchi2_flwr.stats.tables import Counts

# How many sums the keepers open for each layer.
OUTPUTS = 4
# The binary places of 1 / R.
_RATIO_BITS = 46
# The resolution of Σ r / R is at least this many records of the rarest level.
_RECORDS_BLURRED = 6


class DriftSums(NamedTuple):
    """Σ r² / R and Σ r / R of the rows or of the columns, each as large as rounding allows."""

    squares: float
    ratios: float


def length(marginals: Sequence[Margins]) -> int:
    """Return how many sealed values layers with these marginals take."""
    return sum(len(rows) + len(columns) + 2 for rows, columns in marginals)


def values(marginals: Sequence[Margins], tables: Sequence[Counts]) -> Counts:
    """Return one site's sealed values, given its own table for each layer."""
    parts = []
    for (rows, columns), table in zip(marginals, tables, strict=True):
        for totals, own in ((rows, table.sum(axis=1)), (columns, table.sum(axis=0))):
            reciprocals = (1 << _RATIO_BITS) // np.maximum(totals, 1)
            parts += [own, [own @ reciprocals]]
    return np.concatenate(parts).astype(np.int64)


def form(marginals: Sequence[Margins], records: Counts) -> squaring.Form:
    """Return the form that opens the sums, given the finishers' `records` in each layer."""
    weights: list[int] = []
    starts = []
    resolutions = []
    points = []
    for margins, finished in zip(marginals, records.tolist(), strict=True):
        for totals in margins:
            one = 1 << _weight_bits(totals)
            starts += [len(weights), len(weights) + len(totals)]
            if finished < totals.sum():
                weights += [one // max(total, 1) for total in totals.tolist()]
                weights.append(1)
            else:
                weights += [0] * (len(totals) + 1)
            for_squares, for_ratios = _resolutions(totals, finished)
            resolutions += [for_squares * one, for_ratios * 4.0**_RATIO_BITS]
            points += [_weight_bits(totals), 2 * _RATIO_BITS]
    return squaring.Form(
        weights=wide.from_integers(np.array([weights], object)),
        starts=np.array(starts),
        step_bits=squaring.step_bits(np.array(resolutions)),
        point_bits=np.array(points),
    )


def decode(
    marginals: Sequence[Margins], records: Counts, opened: NDArray[Any]
) -> list[tuple[DriftSums, DriftSums]]:
    """Return the sums of the rows and of the columns, for each layer."""
    layers = zip(marginals, records.tolist(), opened.reshape(-1, 2, 2).tolist(), strict=True)
    return [
        (_upper_bounds(rows, finished, *of_rows), _upper_bounds(columns, finished, *of_columns))
        for (rows, columns), finished, (of_rows, of_columns) in layers
    ]


def _upper_bounds(totals: Counts, records: int, squares: int, squared_ratios: int) -> DriftSums:
    for_squares, for_ratios = _resolutions(totals, records)
    return DriftSums(
        squares / (1 << _weight_bits(totals)) + for_squares / 2,
        # The middle of a step is off by at most a fifth of the resolution.
        math.sqrt(max(squared_ratios / 4**_RATIO_BITS + for_ratios / 4, 0)),
    )


def _resolutions(totals: Counts, records: int) -> tuple[float, float]:
    """Open the sums no more finely than the p-value needs, since they tell of those who left.

    The first adds at most 0.0025 to the noncentrality of a table that has not drifted. The second
    moves the null's mean by 0.1%, or by more where one record of the rarest level would show.
    """
    filled = totals[totals > 0].tolist() or [1]
    levels = len(filled)
    share_kept = max(records, 1) / sum(filled)
    for_squares = 0.05 * math.sqrt(max(records, 1)) * share_kept
    # Σ r / R is about levels × share_kept, so a step in it moves its square by twice that much.
    step = max(1e-3 * (levels - 1) * share_kept, _RECORDS_BLURRED / min(filled))
    return for_squares, 2 * levels * share_kept * step


def _weight_bits(totals: Counts) -> int:
    return fixedpoint.weight_bits(max(int(totals.sum()), 1))
