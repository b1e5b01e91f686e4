"""The Cochran-Mantel-Haenszel test and its relatives, from strata's tables or their marginals.

The test asks whether two variables are independent within every stratum [1, 2]. Its statistic is
dᵀ V⁺ d. Here d is the pooled table less its `expected` counts, and V is its `covariance` given each
stratum's marginals. Both leave out the table's last row and column, which the others imply. Under
the null it tends to χ², with the rank of V as its degrees of freedom. That needs large pooled
counts, but no single stratum has to be large.

`rows` and `columns` hold the marginals, with one line for each stratum. A `stack` holds 2×2 strata,
each with the cells [[a, b], [c, d]] and n records.

References
----------
.. [1] Mantel and Haenszel, "Statistical Aspects of the Analysis of Data from Retrospective Studies
   of Disease".
.. [2] Landis, Heyman and Koch, "Average Partial Association in Three-Way Contingency Tables: A
   Review and Discussion of Alternative Tests".
.. [3] Robins, Breslow and Greenland, "Estimators of the Mantel-Haenszel Variance Consistent in Both
   Sparse Data and Large-Strata Limiting Models".
.. [4] Breslow and Day, "Statistical Methods in Cancer Research, Volume I: The Analysis of
   Case-Control Studies".
.. [5] Tarone, "On Heterogeneity Tests Based on Efficient Scores".
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.stats.sparse_strata import SIZE_WEIGHT
from fedchi2_flwr.stats.tables import Counts, Reals

# An array of Python integers, which never overflow.
BigIntegers = NDArray[Any]
EXACT_BITS = 256
# The number 1, in units of 2^-EXACT_BITS.
_ONE = 1 << EXACT_BITS
# A pivot up to this size is the rounding error of one that is 0.
_NEGLIGIBLE = 1 << (EXACT_BITS // 2)


class OddsTerms(NamedTuple):
    """Sums over 2×2 strata, at a common odds ratio ψ. Strata with an empty margin add nothing.

    A is the first cell that would give a stratum the odds ratio ψ, and W is its variance.
    """

    spread: float  # Σ (a + d + ψ (b + c)) (ad + ψ bc) / n², over 1 + ψ
    squares: float  # Σ (a - A)² / W, which is Breslow and Day's statistic
    deviation: float  # Σ (a - A)
    variance: float  # Σ W
    strata: float  # how many strata added to the sums
    sparseness: float  # how far they are from large, as `sparse_strata` defines it

    def log_variance(self, concordant: float, odds_ratio: float) -> float:
        """Return the variance of log ψ by Robins, Breslow and Greenland [3], given Σ ad/n.

        It holds both for a few large strata and for many small ones.
        """
        return self.spread * (1 + odds_ratio) / (2 * concordant**2)

    @property
    def homogeneity(self) -> float:
        """Breslow and Day's statistic [4], with Tarone's correction [5].

        If all strata have one odds ratio, and each is large, it is χ² with `strata` - 1 degrees of
        freedom.
        """
        return max(self.squares - self.deviation**2 / self.variance, 0.0)


def expected(rows: Counts, columns: Counts) -> Reals:
    """Return the pooled table that independence within each stratum predicts."""
    records = np.maximum(rows.sum(axis=1, keepdims=True), 1)
    counts: Reals = (rows / records).T @ columns
    return counts


def covariance(rows: Counts, columns: Counts) -> Reals:
    """Return V, the sum of the strata's hypergeometric covariances, with cells in row order.

    A stratum with row shares p and column shares q adds n² / (n - 1) · `spread`(p) ⊗ `spread`(q).
    """
    dof = (rows.shape[1] - 1) * (columns.shape[1] - 1)
    total = np.zeros((dof, dof))
    for row_totals, column_totals in zip(rows, columns, strict=True):
        n = int(row_totals.sum())
        if n > 1:
            total += np.kron(spread(row_totals / n), spread(column_totals / n)) * (n * n / (n - 1))
    return total


def spread(shares: NDArray[Any], whole: int = 1) -> NDArray[Any]:
    """Return the multinomial covariance diag(p) - p pᵀ, without its last row and column.

    Given counts that add up to `whole`, it returns whole² times that, in whole numbers.
    """
    return np.asarray(np.diag(shares) * whole - np.outer(shares, shares))[:-1, :-1]


def whitening(rows: Counts, columns: Counts) -> BigIntegers:
    """Return M, in units of 2^-EXACT_BITS, for which the statistic is |M · pooled cells|².

    It has one row for each degree of freedom. Every keeper must get the same matrix to the last
    bit, so it is computed in whole numbers.

    With V = L Lᵀ and d = D · pooled cells, M is L⁻¹ D. Gaussian elimination of V, carried along on
    D, gives its rows. A direction in which V has no variance gives none.
    """
    means, variances = _exact_moments(rows, columns)
    dof = len(variances)
    deviations = _deviation_map(means, max(int(rows.sum()), 1))
    augmented = np.hstack([variances, deviations])
    whitened = []
    for i in range(dof):
        pivot = augmented[i, i]
        if pivot > _NEGLIGIBLE:
            whitened.append(augmented[i, dof:] * _ONE // math.isqrt(pivot * _ONE))
            augmented[i + 1 :, i:] -= np.outer(augmented[i + 1 :, i], augmented[i, i:]) // pivot
    return np.array(whitened, object).reshape(-1, means.size)


def _exact_moments(rows: Counts, columns: Counts) -> tuple[BigIntegers, BigIntegers]:
    """Return `expected` and `covariance` in units of 2^-EXACT_BITS."""
    height = rows.shape[1]
    width = columns.shape[1]
    dof = (height - 1) * (width - 1)
    means = np.zeros((height, width), object)
    variances = np.zeros((dof, dof), object)
    for row_totals, column_totals in zip(rows.astype(object), columns.astype(object), strict=True):
        n = row_totals.sum()
        means += np.outer(row_totals, column_totals) * _ONE // max(n, 1)
        if n > 1:
            product = np.kron(spread(row_totals, n), spread(column_totals, n))
            variances += product * _ONE // (n * n * (n - 1))
    return means, variances


def _deviation_map(means: BigIntegers, records: int) -> BigIntegers:
    """Return D, which takes the pooled cells to the free cells' deviations from their means.

    The cells add up to the number of records. So subtracting a mean is linear too: take mean /
    records of every cell.
    """
    free_cells = np.arange(means.size).reshape(means.shape)[:-1, :-1].ravel()
    mean_shares = means[:-1, :-1].reshape(-1, 1) // records
    matrix = np.repeat(-mean_shares, means.size, axis=1)
    matrix[np.arange(len(free_cells)), free_cells] += _ONE
    return matrix


def diagonals(stack: Counts) -> Reals:
    """Return Σ ad/n and Σ bc/n, whose ratio is Mantel and Haenszel's common odds ratio [1]."""
    n = np.maximum(stack.sum(axis=(1, 2)), 1)[:, None]
    a_and_b = stack[:, 0]
    d_and_c = stack[:, 1, ::-1]
    sums: Reals = (a_and_b / n * d_and_c).sum(axis=0)
    return sums


def odds_terms(stack: Counts, odds_ratio: float) -> OddsTerms:
    """Return the strata's sums for the common odds ratio's interval and test of homogeneity."""
    has_both_columns = stack.sum(axis=1).all(axis=1)
    has_both_rows = stack.sum(axis=2).all(axis=1)
    varying = stack[has_both_columns & has_both_rows]
    a, b, c, d = varying.reshape(-1, 4).T.astype(float)
    psi = odds_ratio
    n = a + b + c + d
    row = a + b
    column = a + c

    # A solves A (n - row - column + A) = ψ (row - A)(column - A). This form of the quadratic's root
    # stays finite at ψ = 1.
    slope = n - row - column + psi * (row + column)
    root = np.sqrt(slope**2 + 4 * (1 - psi) * psi * row * column)
    fitted = 2 * psi * row * column / (slope + root)
    fitted_cells = (fitted, row - fitted, column - fitted, d - a + fitted)
    variance = 1 / sum(1 / cell for cell in fitted_cells)

    # The third cumulant is the slope of W in log ψ. A rises at the rate W, and so does the last
    # cell, while the other two fall.
    first, second, third, last = (cell**-2 for cell in fitted_cells)
    squared_skewness = variance**3 * (first - second - third + last) ** 2

    spread_terms = (a + d + psi * (b + c)) * (a * d + psi * b * c) / n**2
    return OddsTerms(
        spread=float(spread_terms.sum() / (1 + psi)),
        squares=float(((a - fitted) ** 2 / variance).sum()),
        deviation=float((a - fitted).sum()),
        variance=float(np.sum(variance)),
        strata=len(varying),
        sparseness=float((squared_skewness + SIZE_WEIGHT / (n - 1)).sum()),
    )
