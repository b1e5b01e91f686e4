"""The test and the SMD of a table whose hidden cells are known only by their bounds.

Every table that fits the bounds is tested as it would be in the open. The true table is among
them, so the largest of their p-values is at least its own, and rejects no more often. Nothing but
opened values goes in, so the answer tells nothing new about a hidden cell.

For example, 450 records in each group, of which 12 and `<5` have a condition:

>>> bounds = np.array([[[438, 438], [446, 449]], [[12, 12], [1, 4]]])
>>> table = BoundedTable(bounds, missing=np.zeros((2, 2), int), sizes=np.array([450, 450]))
>>> found = table.compared(PValues(), np.random.default_rng(0))
>>> round(found.pvalue_low, 3), round(found.pvalue, 3)  # for 1, and for 4
(0.005, 0.077)

Where too many tables fit, or too many would need simulating, wider bounds that need neither take
their place.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from fedchi2_flwr.inference.two_way import Pearson
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.stats import count_bounds, montecarlo, tables
from fedchi2_flwr.stats.tables import Counts, Reals

# Work is counted in cells, not in seconds, so that a seed fixes the answer.
_MOST_CELLS_LISTED = 4_000_000
_MOST_CELLS_DRAWN = 8_000_000
_FEWEST_DRAWS = 499
_MOST_NULLS = 1_000
# Floating-point error must not break a tie with a simulated value.
_TIES = 1 - 1e-10


class PValueRange(NamedTuple):
    """The smallest and the largest p-value that fit, and how they were found."""

    least: float
    most: float
    method: str = "asymptotic"
    # Whether `most` is only an upper bound on the largest, as a simulation's floor is.
    at_floor: bool = False


class BoundedComparison(NamedTuple):
    """A comparison of the groups, in the terms of `SummaryRow`.

    `statistic` is the least that fits. `smd` is None if the groups might share no level.
    """

    statistic: float
    dof: int
    pvalue: float
    pvalue_low: float
    pvalue_method: str
    correction: bool
    reliable: bool
    at_floor: bool
    smd: float | None
    smd_low: float | None


@dataclass(frozen=True, eq=False)
class BoundedTable:
    """Bounds on levels × groups and on each group's missing values, and the groups' sizes.

    There are at least two levels and two groups, and each is known to have a record in the table.
    """

    bounds: Counts
    missing: Counts
    sizes: Counts

    def compared(self, rules: PValues, rng: np.random.Generator) -> BoundedComparison:
        """Bound Pearson's test and the standardised difference."""
        continuity = 0.5 if rules.correction and self._dof == 1 else 0.0
        if self._stack is None:
            statistic, pvalues, is_sparse = self._test_by_cells(rules, continuity)
            smd_low, smd = count_bounds.difference_of_shares(self.bounds, self._columns)
        else:
            statistic, pvalues, is_sparse = self._test_each(self._stack, rules, continuity, rng)
            differences = count_bounds.differences_of_shares(self._stack)
            smd_low, smd = float(differences.min()), float(differences.max())
        is_asymptotic = pvalues.method == "asymptotic"
        return BoundedComparison(
            statistic=statistic,
            dof=self._dof,
            pvalue=pvalues.most,
            pvalue_low=pvalues.least,
            pvalue_method=pvalues.method,
            correction=bool(continuity) and is_asymptotic,
            reliable=not (is_sparse and is_asymptotic),
            at_floor=pvalues.at_floor,
            smd=smd if math.isfinite(smd) else None,
            smd_low=smd_low if math.isfinite(smd_low) else None,
        )

    @property
    def _dof(self) -> int:
        return (len(self.bounds) - 1) * (len(self.sizes) - 1)

    @property
    def _columns(self) -> Counts:
        """Bounds on each group's records that have a value."""
        return np.asarray(self.sizes[:, None] - self.missing[:, ::-1])

    @cached_property
    def _stack(self) -> Counts | None:
        """All tables that fit, unless there are too many."""
        levels, groups, _ = self.bounds.shape
        # The SMD goes through the levels for each pair of groups.
        most = _MOST_CELLS_LISTED // (levels * groups**2)
        with_missing = np.concatenate([self.missing[None], self.bounds])
        stack = count_bounds.tables_that_fit(with_missing, self.sizes, most)
        return None if stack is None else stack[:, 1:]

    def _test_each(
        self, stack: Counts, rules: PValues, continuity: float, rng: np.random.Generator
    ) -> tuple[float, PValueRange, bool]:
        """Return the least statistic, the p-values, and whether some table is sparse."""
        rows = stack.sum(axis=2, keepdims=True)
        columns = stack.sum(axis=1, keepdims=True)
        expected = rows / rows.sum(axis=1, keepdims=True) * columns
        is_sparse = ~tables.meet_cochran(expected)
        is_simulated = is_sparse & (rules.pvalue == "auto") | (rules.pvalue == "monte-carlo")

        # Yates' correction only brings χ² nearer to the null that a simulation draws from.
        lessened_by = np.where(is_simulated, 0, continuity)[:, None, None]
        distances = np.maximum(np.abs(stack - expected) - lessened_by, 0)
        statistics = (distances**2 / expected).sum(axis=(1, 2))

        ranges = []
        if not is_simulated.all():
            looked_up = statistics[~is_simulated]
            ranges.append(self._asymptotic(looked_up.min(), looked_up.max()))
        if is_simulated.any():
            simulated = _simulated(stack[is_simulated], statistics[is_simulated], rules, rng)
            ranges.append(simulated or self._without_simulation(statistics[is_simulated].min()))
        return float(statistics.min()), _spanning(ranges), bool(is_sparse.any())

    def _test_by_cells(self, rules: PValues, continuity: float) -> tuple[float, PValueRange, bool]:
        """Return what `_test_each` does, from the bounds of each cell on its own."""
        least, most = count_bounds.pearson(self.bounds, self._columns, continuity)
        least_expected = count_bounds.expected_counts(self.bounds, self._columns)[..., 0]
        may_be_sparse = not tables.meets_cochran(least_expected)
        ranges = [self._asymptotic(least, most)]
        if rules.pvalue == "monte-carlo" or (rules.pvalue == "auto" and may_be_sparse):
            ranges.append(self._without_simulation(least))
        return least, _spanning(ranges), may_be_sparse

    def _asymptotic(self, least: float, most: float) -> PValueRange:
        """Look up the least and the most that the statistic can be."""
        smallest, largest = scipy.special.chdtrc(self._dof, [most, least]).tolist()
        return PValueRange(smallest, largest)

    def _without_simulation(self, least_statistic: float) -> PValueRange:
        """Bound the p-values that simulations would estimate, however sparse the tables."""
        rows = self.bounds.sum(axis=1)
        most = count_bounds.tail_bound(rows, self._columns, float(least_statistic))
        return PValueRange(0.0, most, "bound", at_floor=True)


def _simulated(
    stack: Counts, statistics: Reals, rules: PValues, rng: np.random.Generator
) -> PValueRange | None:
    """Simulate the null of each set of marginals in a stack, or return None if there are too many.

    All nulls are drawn from one seed. With separate errors, the largest of many estimates would lie
    well above the largest p-value.
    """
    # The order of the levels or of the groups does not change a null.
    marginals = np.hstack([np.sort(stack.sum(axis=2)), np.sort(stack.sum(axis=1))])
    _, examples, null_of = np.unique(marginals, axis=0, return_index=True, return_inverse=True)
    affordable = _MOST_CELLS_DRAWN // (len(examples) * stack[0].size)
    if len(examples) > _MOST_NULLS or affordable < _FEWEST_DRAWS:
        return None
    draws = min(rules.simulations or montecarlo.MOST_DRAWS, affordable)
    seed = rng.integers(2**63)

    fewest_hits = draws
    most_hits = 0
    for number, example in enumerate(examples):
        null = Pearson.of_table(stack[example]).null
        if null is None:
            return None
        drawn = null.draw(np.random.default_rng(seed), draws)
        observed = statistics[null_of.ravel() == number] * _TIES
        fewest_hits = min(fewest_hits, int((drawn >= observed.max()).sum()))
        most_hits = max(most_hits, int((drawn >= observed.min()).sum()))
    # Only the largest p-value is tested, so only that counts the observed table as a draw.
    most = (most_hits + 1) / (draws + 1)
    return PValueRange(fewest_hits / (draws + 1), most, "monte-carlo", at_floor=not most_hits)


def _spanning(ranges: list[PValueRange]) -> PValueRange:
    """Join the range of the asymptotic p-values with that of the others, which names the method."""
    highest = max(ranges, key=lambda each: each.most)
    least = min(each.least for each in ranges)
    return highest._replace(least=least, method=ranges[-1].method)
