"""The Cochran-Mantel-Haenszel test and its relatives, from strata's tables or their marginals.

Rows and columns of marginals have one line for each stratum. Deviations leave out the table's last
row and column, which the others imply.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.stats.tables import Counts, Reals

Integers = NDArray[Any]
EXACT_BITS = 256


class OddsTerms(NamedTuple):
    """Sums over 2×2 strata, at a common odds ratio. Strata with an empty margin add nothing."""

    spread: float  # Robins, Breslow and Greenland's variance, times 2 (Σ ad/n)² / (1 + odds ratio)
    squares: float  # Breslow and Day's statistic
    deviation: float  # the two sums of Tarone's correction
    variance: float
    strata: float

    def log_variance(self, concordant: float, odds_ratio: float) -> float:
        return self.spread * (1 + odds_ratio) / (2 * concordant**2)

    @property
    def homogeneity(self) -> float:
        return max(self.squares - self.deviation**2 / self.variance, 0.0)


def expected(rows: Counts, columns: Counts) -> Reals:
    """Return the pooled table that independence within each stratum predicts."""
    counts: Reals = (rows / np.maximum(rows.sum(axis=1, keepdims=True), 1)).T @ columns
    return counts


def covariance(rows: Counts, columns: Counts) -> Reals:
    total = np.zeros(2 * [(rows.shape[1] - 1) * (columns.shape[1] - 1)])
    for r, c in zip(rows, columns, strict=True):
        if (n := int(r.sum())) > 1:
            total += np.kron(spread(r / n), spread(c / n)) * (n * n / (n - 1))
    return total


def spread(shares: NDArray[Any], whole: int = 1) -> NDArray[Any]:
    return np.asarray(np.diag(shares) * whole - np.outer(shares, shares))[:-1, :-1]


def whitening(rows: Counts, columns: Counts) -> Integers:
    """Return M, in units of 2^-EXACT_BITS, for which the statistic is |M · pooled cells|².

    It has one row for each degree of freedom. Every keeper must get the same matrix to the last
    bit, so it is computed in whole numbers.
    """
    height, width, one = rows.shape[1], columns.shape[1], 1 << EXACT_BITS
    dof, records = (height - 1) * (width - 1), max(int(rows.sum()), 1)
    variances, means = np.zeros((dof, dof), object), np.zeros((height, width), object)
    for r, c in zip(rows.astype(object), columns.astype(object), strict=True):
        n = r.sum()
        means += np.outer(r, c) * one // max(n, 1)
        if n > 1:
            variances += np.kron(spread(r, n), spread(c, n)) * one // (n * n * (n - 1))
    # The cells add up to the number of records, so subtracting their means is linear too.
    cells = np.arange(height * width).reshape(height, width)[:-1, :-1].ravel()
    deviations = np.repeat(-(means[:-1, :-1].reshape(-1, 1) // records), height * width, axis=1)
    deviations[np.arange(dof), cells] += one
    both, whitened = np.hstack([variances, deviations]), []
    for i in range(dof):
        if (pivot := both[i, i]) > one >> EXACT_BITS // 2:
            whitened.append(both[i, dof:] * one // math.isqrt(pivot * one))
            both[i + 1 :, i:] -= np.outer(both[i + 1 :, i], both[i, i:]) // pivot
    return np.array(whitened, object).reshape(-1, height * width)


def diagonals(stack: Counts) -> Reals:
    """Return Σ ad/n and Σ bc/n, whose ratio is Mantel and Haenszel's common odds ratio."""
    n = np.maximum(stack.sum(axis=(1, 2)), 1)[:, None]
    sums: Reals = (stack[:, 0] / n * stack[:, 1, ::-1]).sum(axis=0)
    return sums


def odds_terms(stack: Counts, odds_ratio: float) -> OddsTerms:
    varying = stack[stack.sum(axis=1).all(axis=1) & stack.sum(axis=2).all(axis=1)]
    (a, b, c, d), psi = varying.reshape(-1, 4).T.astype(float), odds_ratio
    n, row, column = a + b + c + d, a + b, a + c
    # The first cell that gives this odds ratio under the stratum's marginals.
    slope = n - row - column + psi * (row + column)
    root = np.sqrt(slope**2 + 4 * (1 - psi) * psi * row * column)
    fitted = 2 * psi * row * column / (slope + root)
    variance = 1 / sum(1 / v for v in (fitted, row - fitted, column - fitted, d - a + fitted))
    return OddsTerms(
        float(((a + d + psi * (b + c)) * (a * d + psi * b * c) / n**2).sum() / (1 + psi)),
        float(((a - fitted) ** 2 / variance).sum()),
        float((a - fitted).sum()),
        float(np.sum(variance)),
        len(varying),
    )
