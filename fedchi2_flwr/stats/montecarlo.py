"""P-values by simulation, for tables too sparse for the χ² approximation.

The null is drawn from the public marginals alone, so simulating it teaches the server nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Null:
    """Draws any number of values of a test statistic under the null hypothesis."""

    draw: Callable[[np.random.Generator, int], Reals]
    cells: int

    def affordable_draws(self, effort: int = DEFAULT_EFFORT) -> int:
        return max(min(MOST_DRAWS, effort // self.cells // 100 * 100 - 1), FEWEST_DRAWS)


def null_given(
    rows: Counts, columns: Counts, draw: Callable[[np.random.Generator, int], Reals]
) -> Null | None:
    """Return a null that is conditional on these marginals, if tables can be drawn from it."""
    cells = int(np.count_nonzero(rows)) * int(np.count_nonzero(columns))
    return Null(draw, cells) if rows.sum() <= MAX_RECORDS else None


def simulate(
    null: Null, observed: float, tolerance: float, most: int, rng: np.random.Generator
) -> tuple[float, Simulation]:
    """Return a p-value that is valid however few draws it took.

    Values within `tolerance` of the observed one are ties, and count against rejection. The rule
    is Besag and Clifford's: stop once `enough` draws are as extreme, which happens early only
    if the p-value is above a twentieth.
    """
    enough = max((most + 1) // 20, 10)
    threshold = observed - tolerance - 1e-10 * abs(observed)
    values = np.empty(0)
    while len(values) < most and np.count_nonzero(values >= threshold) < enough:
        batch = min(most - len(values), max(_CELLS_AT_ONCE // null.cells, 1), 2 * enough)
        values = np.append(values, null.draw(rng, batch))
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
    tables = np.empty((count, len(rows), len(columns)), np.int64)
    left = np.tile(columns, (count, 1))
    for i, total in enumerate(rows):
        wanted, others = np.full(count, total), left.sum(axis=1)
        for j in range(len(columns)):
            others -= left[:, j]
            tables[:, i, j] = rng.hypergeometric(left[:, j], others, wanted)
            wanted -= tables[:, i, j]
        left -= tables[:, i]
    return tables
