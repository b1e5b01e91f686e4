"""Means from exact sums, Welch's tests, and standardised differences.

References
----------
.. [1] Welch, "The Generalization of 'Student's' Problem when Several Different Population Variances
   are Involved".
.. [2] Welch, "On the Comparison of Several Mean Values: An Alternative Approach".
.. [3] Yang and Dalton, "A Unified Approach to Measuring the Effect Size between Two Groups Using
   SAS".
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.stats.tables import Counts, Reals

# A value is added in units of 10^-DECIMALS, after rounding to KEPT_DIGITS decimals or, if it is
# below 1, to as many significant digits.
DECIMALS = 18
KEPT_DIGITS = 6
# The largest magnitude that a value may have.
LARGEST = 10**15


class Sums(NamedTuple):
    """A group's count, sum and sum of squares, with each value in units of 10^-DECIMALS."""

    n: int
    total: int
    squares: int

    @classmethod
    def pooled(cls, groups: Sequence["Sums"]) -> "Sums":
        """Return the sums of one or more groups taken together."""
        counts, totals, squares = zip(*groups, strict=True)
        return cls(sum(counts), sum(totals), sum(squares))

    @property
    def mean(self) -> float | None:
        """The mean in the column's own unit, or None for an empty group."""
        return self.total / (self.n * 10**DECIMALS) if self.n else None

    @property
    def variance(self) -> float:
        """The sample variance (n Σx² - (Σx)²) / (n (n - 1)), or NaN for fewer than two records.

        The numerator is a whole number, so it loses nothing to cancellation however large the mean.
        """
        if self.n < 2:
            return math.nan
        numerator = self.n * self.squares - self.total**2
        squared_unit: int = 100**DECIMALS
        return numerator / (self.n * (self.n - 1) * squared_unit)

    @property
    def sd(self) -> float | None:
        """The sample standard deviation, or None for fewer than two records."""
        return math.sqrt(self.variance) if self.n > 1 else None

    def above(self, other: "Sums") -> float:
        """Return this group's mean less the other's, subtracted exactly and then rounded."""
        difference = Fraction(self.total, self.n) - Fraction(other.total, other.n)
        return float(difference / 10**DECIMALS)


class GuardedSums(NamedTuple):
    """A group's sums at one site and, under `min_cell`, what the keepers test before they open any.

    `site.mean_guards` works out the `guards`, and the finest unit that the sum may be rounded to.
    """

    sums: Sums
    guards: Counts
    spacing: float = 0
    spacing_if_made_up: float = 0
    spacing_if_short: float = 0


class Welch(NamedTuple):
    """An F statistic. For two groups it is the square of Welch's t."""

    statistic: float
    dof: int
    denominator_dof: float


def welch(groups: Sequence[Sums]) -> Welch | None:
    """Test whether the groups have one mean, without assuming that they have one variance.

    The F distribution is an approximation, which needs each group's mean to be nearly normal.
    Return None if a group has fewer than two records, or too few groups vary: of two, one must, and
    of more, all.
    """
    if len(groups) < 2 or min(group.n for group in groups) < 2:
        return None
    n = np.array([group.n for group in groups], float)
    squared_errors = np.array([group.variance for group in groups]) / n
    # Measured from the first group's, so that large means cost no precision.
    means = np.array([group.above(groups[0]) for group in groups])
    if len(groups) == 2 and squared_errors.any():
        return _welch_t(float(means[1]), squared_errors, n)
    if not squared_errors.all():
        return None
    return _welch_anova(means, squared_errors, n)


def _welch_t(difference: float, squared_errors: Reals, n: Reals) -> Welch:
    """With each group's e = s²/n, t² = difference² / Σ e, on (Σ e)² / Σ (e² / (n - 1)) dof [1]."""
    dof = squared_errors.sum() ** 2 / (squared_errors**2 / (n - 1)).sum()
    return Welch(float(difference**2 / squared_errors.sum()), 1, float(dof))


def _welch_anova(means: Reals, squared_errors: Reals, n: Reals) -> Welch:
    """Return Welch's analysis of variance for k groups [2].

    Each mean has the weight w = n/s², and the share h = w / Σ w. With the weighted mean m and
    Λ = Σ ((1 - h)² / (n - 1)) / (k² - 1),

        F = Σ w (mean - m)² / (k - 1) / (1 + 2 (k - 2) Λ),  on k - 1 and 1 / (3Λ) dof.
    """
    k = len(means)
    weights = 1 / squared_errors
    shares = weights / weights.sum()
    between = ((means - shares @ means) ** 2 / squared_errors).sum() / (k - 1)
    lambda_ = ((1 - shares) ** 2 / (n - 1)).sum() / (k * k - 1)
    statistic = between / (1 + 2 * (k - 2) * lambda_)
    return Welch(float(statistic), k - 1, float(1 / (3 * lambda_)))


def is_lost_in_rounding(sums: Sums) -> bool:
    """Whether the rounding of each value could move the SD by more than about 0.1%.

    That is so if the SD is within ten steps of the rounding.
    """
    # Below 1, the step shrinks with the values.
    magnitude = min(abs(sums.mean or 0) * 10, 1)
    step = max(magnitude * 10.0**-KEPT_DIGITS, 10.0**-DECIMALS)
    return 0 < sums.variance < (10 * step) ** 2


def difference_of_means(groups: Sequence[Sums]) -> float | None:
    """Return the standardised difference |m₁ - m₂| / √((s₁² + s₂²) / 2) [3].

    For more than two groups it is the mean over all pairs. It is None if some pair has no variance.
    """
    differences = []
    for first, second in combinations(groups, 2):
        variance = (first.variance + second.variance) / 2
        if math.isnan(variance) or variance <= 0:
            return None
        differences.append(abs(first.above(second)) / math.sqrt(variance))
    return _mean(differences)


def difference_of_shares(table: Counts) -> float | None:
    """Return the standardised difference of a categorical variable, whose groups are the columns.

    For two groups with shares p and q, it is the Mahalanobis distance between them under the mean
    of their multinomial covariances [3]. That matrix is diagonal less a term of rank two, which
    gives a closed form: with D = Σ (p - q)² / (p + q), the distance is √(2D / (1 - D/2)).

    For more than two groups it is the mean over all pairs. It is None if two groups share no level,
    since they are infinitely far apart.
    """
    shares_by_group = (table / table.sum(axis=0)).T
    differences = []
    for p, q in combinations(shares_by_group, 2):
        if not p @ q:
            return None
        d = float((np.square(p - q) / np.where(p + q > 0, p + q, 1)).sum())
        differences.append(math.sqrt(2 * d / (1 - d / 2)))
    return _mean(differences)


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
