"""P-values by simulation, for tables too sparse for the χ² approximation.

The null is drawn from the public marginals alone, so simulating it teaches the server nothing.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import scipy

from fedchi2_flwr.stats.tables import Counts, Reals

# Effort is counted in cells drawn, not in seconds, so that a seed fixes the answer.
DEFAULT_EFFORT = 16_000_000
MOST_DRAWS = 19_999
FEWEST_DRAWS = 199
# NumPy's hypergeometric sampler stops here.
MAX_RECORDS = 10**9 - 1
# SciPy's sampler first tabulates log-factorials up to the record count.
_SCIPY_RECORDS = 2_000_000
_CELLS_AT_ONCE = 500_000


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """How a simulated p-value came about. No p-value from it can be below `floor`."""

    draws: int
    standard_error: float
    floor: float
    percentiles: tuple[float, ...] = field(repr=False)  # the 1st to 99th of the null

    def scaled(self, factor: float) -> "Simulation":
        floor, error = min(factor * self.floor, 1.0), min(factor * self.standard_error, 1.0)
        return replace(self, floor=floor, standard_error=error)


@dataclass(frozen=True)
class Null:
    """Draws any number of values of a test statistic under the null hypothesis."""

    draw: Callable[[np.random.Generator, int], Reals]
    cells: int
    # Nulls with one key are the same distribution.
    key: Hashable = None

    def affordable_draws(self, effort: int = DEFAULT_EFFORT) -> int:
        return max(min(MOST_DRAWS, effort // self.cells // 100 * 100 - 1), FEWEST_DRAWS)


class Draws:
    """Lets nulls that are the same distribution share what has been drawn."""

    def __init__(self) -> None:
        self._drawn: dict[Hashable, Reals] = {}

    def shared(self, null: Null) -> Null:
        used = 0

        def draw(rng: np.random.Generator, count: int) -> Reals:
            nonlocal used
            values, used = self._drawn.get(null.key, np.empty(0)), used + count
            if used > len(values):
                self._drawn[null.key] = values = np.append(
                    values, null.draw(rng, used - len(values))
                )
            return values[used - count : used]

        return null if null.key is None else Null(draw, null.cells)


def null_given(
    rows: Counts, columns: Counts, draw: Callable[[np.random.Generator, int], Reals]
) -> Null | None:
    """Return a null that is conditional on these marginals, if tables can be drawn from it."""
    cells = int(np.count_nonzero(rows)) * int(np.count_nonzero(columns))
    return Null(draw, cells) if rows.sum() <= MAX_RECORDS else None


def simulate(
    null: Null,
    observed: float,
    tolerance: float,
    most: int,
    rng: np.random.Generator,
    enough: int | None = None,
) -> tuple[float, Simulation]:
    """Return a p-value that is valid however few draws it took.

    Values within `tolerance` of the observed one are ties, and count against rejection. The rule
    is Besag and Clifford's: stop once `enough` draws are as extreme. By default that happens
    early only if the p-value is above a twentieth.
    """
    grows, enough = enough is not None, enough or max((most + 1) // 20, 10)
    threshold = observed - tolerance - 1e-10 * abs(observed)
    batches, drawn, hits = [], 0, 0
    while drawn < most and hits < enough:
        size = min(
            most - drawn, max(_CELLS_AT_ONCE // null.cells, 1), max(2 * enough, grows * drawn)
        )
        batches.append(null.draw(rng, size))
        drawn, hits = drawn + size, hits + int((batches[-1] >= threshold).sum())
    values = np.concatenate(batches)
    extreme = np.flatnonzero(values >= threshold)
    if len(extreme) >= enough:
        values = values[: extreme[enough - 1] + 1]
        pvalue = enough / len(values)
    else:
        pvalue = (len(extreme) + 1) / (most + 1)
    return pvalue, Simulation(
        draws=len(values),
        standard_error=math.sqrt(pvalue * (1 - pvalue) / len(values)),
        floor=1 / (most + 1),
        percentiles=tuple(np.percentile(values, np.arange(1, 100)).tolist()),
    )


def null_tables(rows: Counts, columns: Counts, rng: np.random.Generator, count: int) -> Counts:
    """Draw tables of independent variables, given positive marginals."""
    if rows.sum() <= _SCIPY_RECORDS:
        return np.asarray(scipy.stats.random_table.rvs(rows, columns, size=count, random_state=rng))
    # Halving takes few calls, each on long arrays, whatever the number of records.
    blocks = np.broadcast_to(_padded(columns), (count, 1, len(_padded(columns))))
    for sizes in _halvings(_padded(rows))[1:]:
        upper = _sample(blocks, sizes[0::2], rng)
        blocks = np.stack([upper, blocks - upper], axis=2).reshape(count, len(sizes), -1)
    return blocks[:, : len(rows), : len(columns)]


def _sample(urns: Counts, sizes: Counts, rng: np.random.Generator) -> Counts:
    """Take that many balls from each urn, whose last axis counts the colours."""
    taken = np.broadcast_to(sizes[:, None], (*urns.shape[:-1], 1))
    for totals in _halvings(urns)[1:]:
        left = rng.hypergeometric(totals[..., 0::2], totals[..., 1::2], taken)
        taken = np.stack([left, taken - left], axis=-1).reshape(totals.shape)
    return taken


def _halvings(values: Counts) -> list[Counts]:
    """Return the total along the last axis, the totals of its halves, and so on down."""
    levels = [values]
    while levels[0].shape[-1] > 1:
        levels.insert(0, levels[0][..., 0::2] + levels[0][..., 1::2])
    return levels


def _padded(totals: Counts) -> Counts:
    return np.pad(totals, (0, (1 << (len(totals) - 1).bit_length()) - len(totals)))
