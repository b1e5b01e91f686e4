"""Counts, shares, means, SDs and SMDs from noisy sums, each with an interval for the noise.

An interval here says where the value without noise lies: the one that the pooled records would
give. It holds that value about 95 times in 100, and says nothing about sampling error.

Noise can give a count of -7 or a share of 110%. Such an estimate is moved to the nearest possible
value, and its interval moves with it. That only brings both nearer to the truth.

A ratio is given only if what it divides by stands out from the noise. That selects: a count that is
really just too small passes only in runs whose noise is large, and there the usual interval misses.
So the narrower the pass, the wider the interval: see `reach`. No interval is ever left out for its
width, since the narrow ones that remained would be those that the noise had flattered.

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
# The reach of an interval whose divisor only just stands out. It is below _CLEAR_OF_NOISE, so that
# the divisor's own interval stays above 0.
_LONGEST_REACH = 3.9
# A divisor that passes by so many more standard deviations would have passed in nearly every run.
_SURE_TO_PASS = 3
_SMD_DRAWS = 1000
# No direction that is drawn is quite the worst one, so each is followed this much further.
_OVERSHOOT = 1.1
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


def reach(divisor: float, variance: float) -> float:
    """Return how many standard deviations an interval spans each way, given a divisor that passed.

    It falls evenly from 3.9 to Z. Take a divisor that is really 2 short, and passes in 2.3% of all
    runs. Its noise outruns the reach only from 3.15 on, which is in 3.6% of the runs that pass.

    >>> reach(40.0, 100.0), reach(70.0, 100.0)
    (3.9, 1.959964)
    """
    to_spare = divisor / math.sqrt(variance) - _CLEAR_OF_NOISE
    return float(np.interp(to_spare, [0, _SURE_TO_PASS], [_LONGEST_REACH, Z]))


def variance_for_a_test(variance: float, z: float) -> float:
    """Widen the noise's variance as an interval with the `reach` z is widened.

    A group that passed by the luck of its noise would otherwise seem to differ from the others.
    """
    return variance * (z / Z) ** 2


def count(noisy: float, variance: float) -> NoisyEstimate:
    """Estimate a count, in whole numbers.

    >>> count(-7.2, 100.0)
    NoisyEstimate(value=0, low=0, high=20)
    """
    value = max(noisy, 0)
    margin = Z * math.sqrt(variance)
    return NoisyEstimate(round(value), max(round(value - margin), 0), round(value + margin))


def share(part: float, total: float, variance: float, levels: int, z: float) -> NoisyEstimate:
    """Estimate one level's share of a total that `stands_out`, and has the `reach` z.

    Each count has this `variance`.
    """
    covariance = variance * np.array([[1, 1], [1, levels]])
    return _within(_ratio(part, total, covariance, z), 0, 1)


@dataclass(frozen=True, eq=False)
class NoisyMoments:
    """A group's noisy sums of 1, t and t², where t is a number's place in its range, from -1 to 1.

    `mean` and `sd` are on the scale of t, and need a count that `stands_out`. z is its `reach`.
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

    def mean(self, z: float) -> NoisyEstimate:
        """Estimate the mean."""
        return _within(self._per_record([0, 1, 0], z), -1, 1)

    def sd(self, z: float) -> NoisyEstimate | None:
        """Estimate the sample SD. If it could as well be 0, only its interval is given."""
        if self.n < 1.5:
            return None
        estimate = self.mean(z)
        mean = estimate.value or 0
        squares = self._per_record([mean**2, -2 * mean, 1], z)
        # Numbers vary most if all lie at the two ends of the range.
        value, low, high = _within(squares, 0, 1)
        value = min(value or 0, 1 - mean**2)
        # The squares are about the noisy mean, so they exceed the variance by its squared error.
        error_of_mean = max(mean - estimate.low, estimate.high - mean)
        low = max(low - error_of_mean**2, 0)

        # Bessel's correction rests on the noisy count, so each end takes the count that is worst.
        margin = z * math.sqrt(self.covariance[0, 0])
        sd = _sample_sd(value, self.n)
        lowest = min(_sample_sd(low, self.n + margin), sd)
        highest = _sample_sd(high, self.n - margin)
        return NoisyEstimate(sd if lowest > 0 else None, lowest, max(highest, sd))

    def _per_record(self, weights: list[float], z: float) -> NoisyEstimate:
        """Estimate a weighted sum of the three sums, divided by the count."""
        both = np.array([weights, [1, 0, 0]])
        numerator, denominator = both @ self.sums
        return _ratio(numerator, denominator, both @ self.covariance @ both.T, z)


def _sample_sd(mean_square: float, n: float) -> float:
    """Apply Bessel's correction. It is largest for two numbers, the fewest that have an SD."""
    n = max(n, 2)
    return math.sqrt(mean_square * n / (n - 1))


def smd_of_shares(
    counts: Reals, variance: float, z: float, rng: np.random.Generator
) -> NoisyEstimate | None:
    """Estimate `means.difference_of_shares` from noisy counts of levels × groups.

    z is the longest `reach` of any group's total.
    """

    def gap_and_spread(first: Reals, second: Reals) -> tuple[Reals, Reals]:
        p, q = _shares(first), _shares(second)
        scaled = (p - q) / np.sqrt(np.where(p + q > 0, p + q, 1))
        d = np.square(scaled).sum(axis=-1, keepdims=True)
        return math.sqrt(2) * scaled, 1 - d / 2

    return _smd(counts, variance, gap_and_spread, z, rng)


def smd_of_means(
    terms: Reals, variance: float, z: float, rng: np.random.Generator
) -> NoisyEstimate | None:
    """Estimate `means.difference_of_means` from noisy sums of terms × groups.

    z is the longest `reach` of any group's count.
    """

    def mean_and_variance(group: Reals) -> tuple[Reals, Reals]:
        n, total, squares = np.split(group @ TO_MOMENTS.T, 3, axis=-1)
        return total / n, (squares - total**2 / n) / (n - 1)

    def gap_and_spread(first: Reals, second: Reals) -> tuple[Reals, Reals]:
        m1, v1 = mean_and_variance(first)
        m2, v2 = mean_and_variance(second)
        return m1 - m2, (v1 + v2) / 2

    return _smd(terms, variance, gap_and_spread, z, rng)


def _smd(
    table: Reals,
    variance: float,
    gap_and_spread: Callable[[Reals, Reals], tuple[Reals, Reals]],
    z: float,
    rng: np.random.Generator,
) -> NoisyEstimate | None:
    """Return the mean of |gap| / √spread over all pairs of groups, if each spread stands out.

    The gap and the spread each get an interval, and the SMD's ends come from their worst ends.
    Noise lengthens a gap of 0, so percentiles of noisy lengths would never reach down to it. But a
    length errs by at most the length of the error, which shows when as much noise is added again.

    That alone misleads where the gap bends within the noise's reach, as it does near a count of 0.
    So the gap's margin also spans every table that lies z standard deviations from the noisy one.
    """
    groups = table.T
    deviation = math.sqrt(variance)
    radius = _OVERSHOOT * z * deviation
    draws = rng.normal(size=(_SMD_DRAWS, *groups.shape))
    longest = z
    by_pair: list[list[float]] = []
    for places in map(list, combinations(range(len(groups)), 2)):
        pair = groups[places]
        noise = draws[:, places].swapaxes(0, 1)
        directions = noise / np.linalg.norm(noise, axis=(0, 2), keepdims=True)
        with np.errstate(all="ignore"):
            gap, spread = gap_and_spread(*pair)
            gaps, spreads = gap_and_spread(*(pair[:, None] + deviation * noise))
            gaps_at_reach, _ = gap_and_spread(*(pair[:, None] + radius * directions))
            farthest = np.linalg.norm(gaps_at_reach - gap, axis=-1).max()
            gap_noise = float(np.maximum(_deviation(gaps - gap), farthest / z))
            spread_noise = _deviation(spreads - spread)
        if not (math.isfinite(gap_noise) and spread.item() >= _CLEAR_OF_NOISE * spread_noise):
            return None
        longest = max(longest, reach(spread.item(), spread_noise**2))
        by_pair.append([float(np.linalg.norm(gap)), gap_noise, spread.item(), spread_noise])

    length, length_noise, divisor, divisor_noise = np.transpose(by_pair)
    in_length = longest * length_noise
    in_divisor = longest * divisor_noise
    value = float(np.mean(length / np.sqrt(divisor)))
    low = float(np.mean(np.maximum(length - in_length, 0) / np.sqrt(divisor + in_divisor)))
    high = float(np.mean((length + in_length) / np.sqrt(divisor - in_divisor)))
    return NoisyEstimate(value, low, high)


def _deviation(errors: Reals) -> float:
    """Return the SD of normal noise that has the same 95th percentile as these errors' lengths."""
    # A share of nothing gives NaN, which sorts last, as an endless error should.
    lengths = np.sort(np.linalg.norm(errors, axis=-1))
    return float(lengths[int(0.95 * len(lengths))] / Z + _ROUNDING)


def _shares(counts: Reals) -> Reals:
    possible = np.maximum(counts, 0)
    return np.asarray(possible / possible.sum(axis=-1, keepdims=True))


def _ratio(a: float, b: float, covariance: Reals, z: float) -> NoisyEstimate:
    """Return a / b with Fieller's interval [1]: all r for which a - r b could be mere noise.

    With r = a / b + d and e = a - (a / b) b, the ends solve (d b)² = z² Var(e - d b).
    """
    ratio = a / b
    (aa, ab), (_, bb) = covariance
    of_error = aa - 2 * ratio * ab + ratio**2 * bb
    with_b = ab - ratio * bb
    leading = b**2 - z**2 * bb
    centre = ratio - z**2 * with_b / leading
    margin = z * math.sqrt(max(leading * of_error + z**2 * with_b**2, 0)) / leading
    return NoisyEstimate(float(ratio), float(centre - margin), float(centre + margin))


def _within(estimate: NoisyEstimate, least: float, most: float) -> NoisyEstimate:
    """Move an impossible estimate, with its interval, to the nearest possible value."""
    raw = estimate.value or 0
    value = min(max(raw, least), most)
    shift = value - raw
    return NoisyEstimate(value, max(estimate.low + shift, least), min(estimate.high + shift, most))
