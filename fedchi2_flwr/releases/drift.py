"""Four sealed sums for each sketched table, which say how far dropouts moved its marginals.

For the rows and for the columns they are Σ r² / R and (Σ r / R)², where R are the totals of all
clients and r those of the finishers. The keepers open them only if records were lost.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.secagg import fixedpoint, sealing, wide
from fedchi2_flwr.stats.tables import Counts

Margins = Sequence[tuple[Counts, Counts]]

OUTPUTS = 4
_SHARE_BITS = 46
_RECORDS_BLURRED = 6


def length(margins: Margins) -> int:
    return sum(len(rows) + len(columns) + 2 for rows, columns in margins)


def values(margins: Margins, tables: Sequence[Counts]) -> Counts:
    parts = []
    for (rows, columns), table in zip(margins, tables, strict=True):
        for totals, own in ((rows, table.sum(axis=1)), (columns, table.sum(axis=0))):
            parts += [own, [own @ ((1 << _SHARE_BITS) // np.maximum(totals, 1))]]
    return np.concatenate(parts).astype(np.int64)


def form(margins: Margins, records: Counts) -> sealing.Form:
    weights: list[int] = []
    starts, resolutions = [], []
    for both, n in zip(margins, records.tolist(), strict=True):
        for totals in both:
            one, is_lost = 1 << _bits(totals), int(n < totals.sum())
            starts += [len(weights), len(weights) + len(totals)]
            weights += [*(is_lost * one // max(total, 1) for total in totals.tolist()), is_lost]
            squares, shares = _resolutions(totals, n)
            resolutions += [squares * one, shares * 4.0**_SHARE_BITS]
    return sealing.Form(
        wide.from_integers(np.array([weights], object)),
        np.array(starts),
        sealing.noise_bits(np.array(resolutions)),
    )


def sums(
    margins: Margins, records: Counts, opened: NDArray[Any]
) -> list[list[tuple[float, float]]]:
    """Return Σ r² / R and Σ r / R for each side of each table, as large as the noise allows."""
    pairs = iter(opened.reshape(-1, 2).tolist())
    return [
        [_upper(totals, n, *next(pairs)) for totals in both]
        for both, n in zip(margins, records.tolist(), strict=True)
    ]


def _upper(totals: Counts, records: int, squares: int, shares: int) -> tuple[float, float]:
    of_squares, of_shares = _resolutions(totals, records)
    return (
        squares / (1 << _bits(totals)) + of_squares / 2,
        # The noise is a sum of five, which seldom goes this far.
        math.sqrt(max(shares / 4**_SHARE_BITS + of_shares / 4, 0)),
    )


def _resolutions(totals: Counts, records: int) -> tuple[float, float]:
    """Open the sums no more finely than the p-value needs, since they tell of those who left.

    The first adds at most 0.0025 to the noncentrality of a table that has not drifted. The second
    moves the null's mean by 0.1%, or by more where one record of the rarest level would show.
    """
    filled = totals[totals > 0].tolist() or [1]
    kept, levels = max(records, 1) / sum(filled), len(filled)
    step = max(1e-3 * (levels - 1) * kept, _RECORDS_BLURRED / min(filled))
    return 0.05 * math.sqrt(max(records, 1)) * kept, 2 * levels * kept * step


def _bits(totals: Counts) -> int:
    return fixedpoint.weight_bits(max(int(totals.sum()), 1))
