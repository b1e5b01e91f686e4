"""Counts, shares, means, SDs and SMDs from noisy sums, each with an interval for the noise.

An interval here says where the value without noise lies: the one that the pooled records would
give. It holds that value about 95 times in 100, and says nothing about sampling error.

Noise can give a count of -7 or a share of 110%. Such an estimate is moved to the nearest possible
value, and its interval moves with it. That only brings both nearer to the truth.

References
----------
.. [1] Fieller, "Some Problems in Interval Estimation".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.stats.range_terms import TO_MOMENTS, UNIT
from fedchi2_flwr.stats.tables import Reals

# So many standard deviations hold 95% of normal noise.
Z = 1.959964
# A count is divided by only if it is so many times the standard deviation of its noise.
_CLEAR_OF_NOISE = 4
# An SMD of 0.1 is commonly taken for an imbalance. One that is not known to within this is no use.
_WIDEST_SMD_MARGIN = 0.5
_SMD_DRAWS = 1000
# Rounding moves a record's 1, t and t² by less than this.
_ROUNDING = 4 / UNIT


class NoisyEstimate(NamedTuple):
    """An estimate with its interval. Without a `value`, only the interval is worth giving."""

    value: float | None
    low: float
    high: float


def stands_out(count: float, variance: float) -> bool:
    """Say whether a noisy count is surely of some records, and large enough to divide by."""
    return count >= max(_CLEAR_OF_NOISE * math.sqrt(variance), 0.5)


def count(noisy: float, variance: float) -> NoisyEstimate:
    """Estimate a count, in whole numbers.

    >>> count(-7.2, 100.0)
    NoisyEstimate(value=0, low=0, high=20)
    """
    value = max(noisy, 0)
    margin = Z * math.sqrt(variance)
    return NoisyEstimate(round(value), max(round(value - margin), 0), round(value + margin))


def share(part: float, total: float, variance: float, levels: int) -> NoisyEstimate:
    """Estimate one level's share of a total that `stands_out`. Each count has this `variance`."""
    covariance = variance * np.array([[1, 1], [1, levels]])
    return _within(_ratio(part, total, covariance), 0, 1)


@dataclass(frozen=True, eq=False)
class NoisyMoments:
    """A group's noisy sums of 1, t and t², where t is a number's place in its range, from -1 to 1.

    `mean` and `sd` are on the scale of t, and need a count that `stands_out`.
    """

    sums: Reals
    # That of the noise in the three sums.
    covariance: Reals

    @classmethod
    def of(cls, terms: Reals, variance: float) -> "NoisyMoments":
        """Convert the sums of the three `range_terms`, each of which has this `variance`."""
        sums = TO_MOMENTS @ terms
        # Rounding need not cancel among the records, so all of it counts as further noise.
        rounding = (_ROUNDING * sums[0]) ** 2 * np.eye(3)
        return cls(sums, variance * TO_MOMENTS @ TO_MOMENTS.T + rounding)

    @property
    def n(self) -> float:
        """The noisy count of the numbers."""
        return float(self.sums[0])

    @property
    def stands_out(self) -> bool:
        """Whether the count is large enough to divide by."""
        return stands_out(self.n, self.covariance[0, 0])

    def mean(self) -> NoisyEstimate:
        """Estimate the mean."""
        return _within(self._per_record([0, 1, 0]), -1, 1)

    def sd(self) -> NoisyEstimate | None:
        """Estimate the sample SD. If it could as well be 0, only its interval is given."""
        if self.n < 1.5:
            return None
        mean = float(np.clip(self.sums[1] / self.n, -1, 1))
        squares = self._per_record([mean**2, -2 * mean, 1])
        # Numbers vary most if all lie at the two ends of the range.
        value, low, high = _within(squares, 0, 1)
        value = min(value or 0, 1 - mean**2)
        correction = self.n / (self.n - 1)
        sd = math.sqrt(value * correction)
        lowest = min(math.sqrt(low * correction), sd)
        return NoisyEstimate(sd if lowest > 0 else None, lowest, math.sqrt(high * correction))

    def _per_record(self, weights: list[float]) -> NoisyEstimate:
        """Estimate a weighted sum of the three sums, divided by the count."""
        both = np.array([weights, [1, 0, 0]])
        numerator, denominator = both @ self.sums
        return _ratio(numerator, denominator, both @ self.covariance @ both.T)


def smd_of_shares(counts: Reals, variance: float, rng: np.random.Generator) -> NoisyEstimate | None:
    """Estimate `means.difference_of_shares` from noisy counts of levels × groups."""

    def difference(first: Reals, second: Reals) -> Reals:
        p, q = _shares(first), _shares(second)
        scaled = (p - q) / np.sqrt(np.where(p + q > 0, p + q, 1))
        d = np.square(scaled).sum(axis=-1, keepdims=True)
        return np.asarray(scaled * np.sqrt(2 / (1 - d / 2)))

    return _smd(counts, variance, difference, rng)


def smd_of_means(terms: Reals, variance: float, rng: np.random.Generator) -> NoisyEstimate | None:
    """Estimate `means.difference_of_means` from noisy sums of terms × groups."""

    def mean_and_variance(group: Reals) -> tuple[Reals, Reals]:
        n, total, squares = np.split(group @ TO_MOMENTS.T, 3, axis=-1)
        return total / n, (squares - total**2 / n) / (n - 1)

    def difference(first: Reals, second: Reals) -> Reals:
        m1, v1 = mean_and_variance(first)
        m2, v2 = mean_and_variance(second)
        return np.asarray((m1 - m2) / np.sqrt((v1 + v2) / 2))

    return _smd(terms, variance, difference, rng)


def _smd(
    table: Reals,
    variance: float,
    difference: Callable[[Reals, Reals], Reals],
    rng: np.random.Generator,
) -> NoisyEstimate | None:
    """Return the mean length of the `difference` of two groups, unless the noise swamps it.

    Noise lengthens a difference of 0, so percentiles of noisy lengths would never reach down to it.
    But a length errs by at most the length of the error. So the margin is the 95th percentile of
    that, when as much noise is added again.
    """
    pairs = list(combinations(range(table.shape[1]), 2))
    groups = table.T
    redrawn = groups + rng.normal(0, math.sqrt(variance), (_SMD_DRAWS, *groups.shape))
    value = 0.0
    errors = np.zeros(_SMD_DRAWS)
    # A negative variance or a share of nothing gives NaN, which counts as an endless error.
    with np.errstate(all="ignore"):
        for first, second in pairs:
            observed = difference(groups[first], groups[second])
            again = difference(redrawn[:, first], redrawn[:, second])
            value += float(np.linalg.norm(observed)) / len(pairs)
            errors += np.linalg.norm(again - observed, axis=-1) / len(pairs)
    margin = float(np.sort(errors)[int(0.95 * _SMD_DRAWS)])
    if not (math.isfinite(value) and margin <= _WIDEST_SMD_MARGIN):
        return None
    return NoisyEstimate(value, max(value - margin, 0), value + margin)


def _shares(counts: Reals) -> Reals:
    possible = np.maximum(counts, 0)
    return np.asarray(possible / possible.sum(axis=-1, keepdims=True))


def _ratio(a: float, b: float, covariance: Reals) -> NoisyEstimate:
    """Return a / b with Fieller's interval [1]: all r for which a - r b could be mere noise.

    With r = a / b + d and e = a - (a / b) b, the ends solve (d b)² = Z² Var(e - d b).
    """
    ratio = a / b
    (aa, ab), (_, bb) = covariance
    of_error = aa - 2 * ratio * ab + ratio**2 * bb
    with_b = ab - ratio * bb
    leading = b**2 - Z**2 * bb
    centre = ratio - Z**2 * with_b / leading
    margin = Z * math.sqrt(max(leading * of_error + Z**2 * with_b**2, 0)) / leading
    return NoisyEstimate(float(ratio), float(centre - margin), float(centre + margin))


def _within(estimate: NoisyEstimate, least: float, most: float) -> NoisyEstimate:
    """Move an impossible estimate, with its interval, to the nearest possible value."""
    raw = estimate.value or 0
    value = min(max(raw, least), most)
    shift = value - raw
    return NoisyEstimate(value, max(estimate.low + shift, least), min(estimate.high + shift, most))
