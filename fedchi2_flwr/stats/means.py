"""Means from exact sums, Welch's tests, and standardised differences."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.stats.tables import Counts

# A value is added in units of 10^-DECIMALS, after rounding to KEPT_DIGITS decimals or, if it is
# below 1, to as many significant digits.
DECIMALS, KEPT_DIGITS, LARGEST = 18, 6, 10**15


class Sums(NamedTuple):
    n: int
    total: int
    squares: int

    @classmethod
    def pooled(cls, groups: Sequence["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*groups, strict=True)))

    @property
    def mean(self) -> float | None:
        return self.total / (self.n * 10**DECIMALS) if self.n else None

    @property
    def variance(self) -> float:
        """Whole numbers lose nothing to cancellation, however large the mean."""
        spread = self.n * self.squares - self.total**2
        return spread / (self.n * (self.n - 1) * 100**DECIMALS) if self.n > 1 else math.nan

    @property
    def sd(self) -> float | None:
        return math.sqrt(self.variance) if self.n > 1 else None

    def above(self, other: "Sums") -> float:
        return float((Fraction(self.total, self.n) - Fraction(other.total, other.n)) / 10**DECIMALS)


# A group's sums, and three counts that the keepers check before they open them.
Guarded = tuple[Sums, int, int, int]


class Welch(NamedTuple):
    """An F statistic. For two groups it is the square of Welch's t."""

    statistic: float
    dof: int
    denominator_dof: float


def welch(groups: Sequence[Sums]) -> Welch | None:
    """Return None unless two or more groups have a variance to weigh them by."""
    if len(groups) < 2 or min(group.n for group in groups) < 2:
        return None
    n, k = np.array([group.n for group in groups], float), len(groups)
    errors = np.array([group.variance for group in groups]) / n
    means = np.array([group.above(groups[0]) for group in groups])
    if k == 2 and errors.any():
        dof = errors.sum() ** 2 / (errors**2 / (n - 1)).sum()
        return Welch(float(means[1] ** 2 / errors.sum()), 1, float(dof))
    if not errors.all():
        return None
    shares = 1 / errors / (1 / errors).sum()
    between = ((means - shares @ means) ** 2 / errors).sum() / (k - 1)
    unevenness = ((1 - shares) ** 2 / (n - 1)).sum() / (k * k - 1)
    return Welch(
        float(between / (1 + 2 * (k - 2) * unevenness)), k - 1, float(1 / (3 * unevenness))
    )


def is_lost_in_rounding(sums: Sums) -> bool:
    """Whether the rounding of each value could move the SD by more than about 0.1%."""
    unit = max(min(abs(sums.mean or 0) * 10, 1) * 10.0**-KEPT_DIGITS, 10.0**-DECIMALS)
    return 0 < sums.variance < (10 * unit) ** 2


def difference_of_means(groups: Sequence[Sums]) -> float | None:
    """Return the standardised difference, or for more than two groups its mean over all pairs."""
    pairs = [(abs(a.above(b)), (a.variance + b.variance) / 2) for a, b in combinations(groups, 2)]
    if not pairs or not all(variance > 0 for _, variance in pairs):
        return None
    return sum(gap / math.sqrt(variance) for gap, variance in pairs) / len(pairs)


def difference_of_shares(table: Counts) -> float | None:
    """As `difference_of_means`, by Yang and Dalton's distance between columns of counts."""
    distances = []
    for p, q in combinations((table / table.sum(axis=0)).T, 2):
        # Groups that share no level are infinitely far apart.
        if not p @ q:
            return None
        # The covariance is diagonal less a term of rank two, so the distance has a closed form.
        spread = float((np.square(p - q) / np.where(p + q > 0, p + q, 1)).sum())
        distances.append(math.sqrt(2 * spread / (1 - spread / 2)))
    return sum(distances) / len(distances) if distances else None
