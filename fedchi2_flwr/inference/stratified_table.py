"""The Cochran-Mantel-Haenszel test that two variables are independent within every stratum.

The statistic is dᵀ V⁺ d [1, 2]. Here d sums observed minus expected counts over the strata, V sums
their hypergeometric covariances, and V⁺ is its pseudo-inverse. Both leave out the last row and
column, which the others imply. `stats.mantel_haenszel` computes them.

Given each stratum's marginals, d has mean 0 and covariance V under the null, and tends to normal as
the records or the strata grow in number. So the reference is χ² with the rank of V as its degrees
of freedom. The p-value is never simulated, and on a sparse table it is marked as unreliable.
`stats.sparse_strata` has the rule.

For example, in the stratum [[6, 4], [4, 6]] the first cell is 1 above its expected 5, and has the
variance 10⁴ / (20² · 19) = 1.316. Two such strata give 2² / 2.632:

>>> stack = np.array([[[6, 4], [4, 6]]] * 2)
>>> table = StratifiedTable.of_stack(stack)
>>> round(table.statistic, 3), table.dof, round(table.corrected(), 3)  # with 1.5² for 2²
(1.52, 1, 0.855)

The rank can be below (r - 1)(c - 1). If one stratum has only the rows A and B, and the other only C
and D, then nothing compares the two pairs. With two columns, that leaves 2 degrees of freedom of 3.

References
----------
.. [1] Mantel and Haenszel, "Statistical Aspects of the Analysis of Data from Retrospective Studies
   of Disease".
.. [2] Landis, Heyman and Koch, "Average Partial Association in Three-Way Contingency Tables: A
   Review and Discussion of Alternative Tests".
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from typing_extensions import override

from fedchi2_flwr.inference import suppressed_tables
from fedchi2_flwr.inference.pvalues import Inference, Measurement
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.releases.summands.sealed_strata import CmhValues
from fedchi2_flwr.releases.summands.site_strata import StrataSums
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.stats import mantel_haenszel, sparse_strata, tables
from fedchi2_flwr.stats.tables import Counts, Reals

# A generous bound on the relative floating-point error of an eigenvalue.
_FLOATING_POINT_ERROR = 1e-12
# The share of each cell's variance that strata must keep for the pooled table to speak for them.
LEAST_SHARE_KEPT = 0.75


@dataclass(frozen=True, kw_only=True, eq=False)
class StratifiedTable(Measurement):
    """The Cochran-Mantel-Haenszel statistic of one table. `dof` is the rank of V."""

    # The marginals, summed over the strata.
    rows: Counts
    columns: Counts
    # The least variance under the null of any cell or contrast that varies. For 2×2, it is V.
    least_variance: float
    # Each cell's variance under the null, summed over the strata. It is 0 if the cell cannot vary.
    cell_variances: Reals
    # Whether the p-value gets the continuity correction. `infer` sets it.
    is_corrected: bool = False
    # The marginals with one line for each stratum. With sites as the strata they are secret.
    by_stratum: tuple[Counts, Counts] | None = None
    is_withheld: bool = False
    # Further fields of the finding, such as its effects.
    more: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_sums(cls, sums: StrataSums, **more: Any) -> Self:
        """Measure a table from d and V."""
        statistic, rank = _quadratic_form(sums)
        least_variance, cell_variances = _variances(sums)
        return cls(
            n=int(sums.rows.sum()),
            dof=rank,
            statistic=statistic,
            rows=sums.rows,
            columns=sums.columns,
            least_variance=least_variance,
            cell_variances=cell_variances,
            more=more,
        )

    @classmethod
    def of_stack(cls, stack: Counts, **more: Any) -> Self:
        """Measure a table from the cells of each stratum."""
        rows = stack.sum(axis=2)
        columns = stack.sum(axis=1)
        table = cls.of_sums(strata_sums(rows, columns, stack.sum(axis=0)), **more)
        return replace(table, by_stratum=(rows, columns))

    @classmethod
    def sealed(cls, values: CmhValues) -> Self:
        """Measure a table of which only the statistic and the strata's marginals were opened."""
        expected = mantel_haenszel.expected(values.rows, values.columns)
        # V needs only the marginals. The expected counts stand in for the cells, and d goes unused.
        sums = strata_sums(values.rows, values.columns, expected)
        variance, cell_variances = _variances(sums)
        statistic = values.statistic
        if values.dof == 1 and tables.degrees_of_freedom(sums.rows, sums.columns) == 1:
            first_cell = (np.flatnonzero(sums.rows)[0], np.flatnonzero(sums.columns)[0])
            statistic = _nearest_attainable(statistic, float(expected[first_cell]), variance)
        return cls(
            n=int(values.rows.sum()),
            dof=values.dof,
            statistic=statistic,
            resolution=values.resolution,
            rows=sums.rows,
            columns=sums.columns,
            least_variance=variance,
            cell_variances=cell_variances,
            by_stratum=(values.rows, values.columns),
            is_withheld=values.is_withheld,
        )

    @property
    def table_dof(self) -> int:
        """(r - 1)(c - 1), which `dof` reaches if every contrast varies within some stratum."""
        return tables.degrees_of_freedom(self.rows, self.columns)

    @override
    def expected(self) -> Reals:
        """Return the pooled expected counts, cut down as the strata cut down the cells' variances.

        They serve only to judge skewness. The stratum [[7, 33], [33, 1227]] expects 1.2 in its
        first cell. Pooled with [[500, 0], [0, 0]] it would expect 162 there, though those 500
        records add nothing to the statistic.
        """
        expected, share_kept = self._pooled()
        return (expected * np.minimum(share_kept, 1))[share_kept > 0]

    @override
    def is_sparse(self) -> bool:
        """Apply the rule of `sparse_strata`, unless the strata are so alike that Cochran's will do.

        That rule assumes the worst skewness, so it would fail a small but balanced table. Such a
        table is judged as it would be without strata, if those keep most of every cell's variance.
        """
        if self.least_variance < sparse_strata.LEAST_VARIANCE:
            return True
        varying = self.cell_variances[self.cell_variances > 0]
        if sparse_strata.varies_enough(self.least_variance, varying, self.is_corrected):
            return False
        expected, share_kept = self._pooled()
        return not (share_kept.min() >= LEAST_SHARE_KEPT and tables.meets_cochran(expected))

    def _pooled(self) -> tuple[Reals, Reals]:
        """Return the counts expected without strata, and the share of each variance that is kept.

        Strata that cannot vary are left out where they are known.
        """
        varying = _marginals_that_vary(*self.by_stratum) if self.by_stratum else None
        rows, columns = varying or (self.rows, self.columns)
        variances = self.cell_variances[np.ix_(rows > 0, columns > 0)]
        rows = rows[rows > 0]
        columns = columns[columns > 0]
        expected = tables.expected_counts(rows, columns)
        pooled_variances = expected * np.outer(1 - rows / rows.sum(), 1 - columns / columns.sum())
        return expected, variances / pooled_variances

    @override
    def infer(self, rules: PValues, *arguments: Any, **keywords: Any) -> Inference:
        table = replace(self, is_corrected=rules.correction and self.table_dof == 1)
        return Measurement.infer(table, rules, *arguments, **keywords)

    @override
    def corrected(self) -> float | None:
        """For 2×2, return max(|d| - 1/2, 0)² / V, with the continuity correction of [1]."""
        if self.table_dof != 1:
            return None
        deviation = math.sqrt(self.statistic * self.least_variance)
        return max(deviation - 0.5, 0) ** 2 / self.least_variance

    @override
    def untested(self) -> Finding:
        finding = suppressed_tables.no_finding(self.n) if self.is_withheld else super().untested()
        return replace(finding, **self.more)


def strata_sums(rows: Counts, columns: Counts, pooled: Counts | Reals) -> StrataSums:
    """Return d and V, from the marginals with one line for each stratum, and the pooled cells."""
    deviations = pooled - mantel_haenszel.expected(rows, columns)
    return StrataSums(
        rows=rows.sum(axis=0),
        columns=columns.sum(axis=0),
        deviations=deviations[:-1, :-1].ravel(),
        covariance=mantel_haenszel.covariance(rows, columns),
        odds=np.zeros(0),
        rounding=0.0,
    )


def _marginals_that_vary(rows: Counts, columns: Counts) -> tuple[Counts, Counts] | None:
    """Sum the marginals of the strata with two rows and two columns that have records, if any."""
    can_vary = (np.count_nonzero(rows, axis=1) > 1) & (np.count_nonzero(columns, axis=1) > 1)
    if not can_vary.any():
        return None
    return rows[can_vary].sum(axis=0), columns[can_vary].sum(axis=0)


def _nearest_attainable(statistic: float, expected: float, variance: float) -> float:
    """Undo the keepers' rounding of a 2×2 statistic, (v - E)² / V, where v is a whole number."""
    deviation = math.sqrt(statistic * variance)
    first_cells = (round(expected - deviation), round(expected + deviation))
    attainable = [(cell - expected) ** 2 / variance for cell in first_cells]
    return min(attainable, key=lambda value: abs(value - statistic))


def _quadratic_form(sums: StrataSums) -> tuple[float, int]:
    """Return dᵀ V⁺ d and the rank of V.

    V is first scaled to a correlation matrix, so that a rare level's small variance is not taken
    for a zero. With its eigenvalues λ and eigenvectors u, the form is Σ (uᵀ z)² / λ over the λ > 0,
    where z is d in standard deviations.
    """
    variances = np.diag(sums.covariance)
    varies = variances > 0
    if not varies.any():
        return 0.0, 0
    scale = np.sqrt(variances[varies])
    correlation = sums.covariance[np.ix_(varies, varies)] / np.outer(scale, scale)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    # Rounding moves an eigenvalue by at most this much, so anything smaller counts as a zero.
    error = sums.rounding * (1 / scale**2).sum() + _FLOATING_POINT_ERROR * len(scale)
    is_positive = eigenvalues > error
    scores = eigenvectors[:, is_positive].T @ (sums.deviations[varies] / scale)
    return float((scores**2 / eigenvalues[is_positive]).sum()), int(is_positive.sum())


def _variances(sums: StrataSums) -> tuple[float, Reals]:
    """Return the least variance of any cell or unit contrast that varies, and that of each cell."""
    # The last row and column may be the rare ones, so V is first extended to all cells.
    to_all_cells = np.kron(_to_all_levels(len(sums.rows)), _to_all_levels(len(sums.columns)))
    covariance = to_all_cells @ sums.covariance @ to_all_cells.T
    variances = np.append(np.diag(covariance), np.linalg.eigvalsh(covariance))
    largest = variances.max()
    error = sums.rounding * len(covariance) ** 2 + _FLOATING_POINT_ERROR * largest
    least = float(variances[variances > error].min(initial=largest))
    of_cells = np.diag(covariance).reshape(len(sums.rows), len(sums.columns))
    return least, np.where(of_cells > error, of_cells, 0.0)


def _to_all_levels(levels: int) -> Reals:
    """Return the matrix that appends the last level's deviation, which is minus the others' sum."""
    return np.vstack([np.eye(levels - 1), -np.ones(levels - 1)])
