"""Bounds on the overall moments, Welch's test and the SMD, from bounds on each group's moments.

Each term is taken at its own worst end. So the bounds hold for all groups that fit, and may be
reached by none. `means` has the formulas.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.stats.means import DECIMALS, Sums, Welch
from fedchi2_flwr.stats.tables import Reals

# A group that does not vary would have an infinite weight. It gets this multiple of the least.
_HEAVIEST = 1e14


class BoundedMoments(NamedTuple):
    """The least and the most that a group's count, mean and sample variance can be."""

    n: tuple[int, int]
    mean: tuple[float, float]
    variance: tuple[float, float]

    @classmethod
    def exactly(cls, sums: Sums) -> "BoundedMoments":
        """Return the bounds of a group whose sums are known."""
        mean = sums.mean or 0.0
        return cls((sums.n, sums.n), (mean, mean), (sums.variance, sums.variance))

    @property
    def middle(self) -> Sums:
        """The sums of a group in the middle of each bound, or one that is constant if that fits."""
        n = sum(self.n) // 2
        total = round(Fraction(sum(self.mean) / 2) * n * 10**DECIMALS)
        if not self.variance[0]:
            return Sums(n, total // n * n, (total // n) ** 2 * n)
        deviations = Fraction(sum(self.variance) / 2) * (n - 1) * 100**DECIMALS
        return Sums(n, total, round(deviations + Fraction(total**2, n)))


def pooled(groups: Sequence[BoundedMoments]) -> BoundedMoments:
    """Return bounds on groups taken together, each of which has two records or more.

    With N records in k groups, the variance is (Σ (n - 1) s² + Σ n (mean - m)²) / (N - 1).
    """
    n, means, variances = np.array(groups, float).transpose(1, 2, 0)
    fewest, most = n.sum(axis=1)
    k = len(groups)
    # Measured from the first group's, so that large means cost no precision.
    origin = means[0, 0]
    low, high = means - origin
    least_mean = -_largest_average(-low, n)
    most_mean = _largest_average(high, n)

    least_within = -_largest_average(-variances[0], n - 1) * (fewest - k) / (fewest - 1)
    most_within = _largest_average(variances[1], n - 1) * (most - k) / (most - 1)
    least_between = _least_between(low, high, n[0]) / (most - 1)
    # The overall mean makes the squares least, so any other centre bounds them from above.
    centre = (least_mean + most_mean) / 2
    farthest = np.maximum(high - centre, centre - low)
    most_between = _largest_average(farthest**2, n) * fewest / (fewest - 1)
    return BoundedMoments(
        (int(fewest), int(most)),
        (float(origin + least_mean), float(origin + most_mean)),
        (float(least_within + least_between), float(most_within + most_between)),
    )


def _largest_average(values: Reals, weight_bounds: Reals) -> float:
    """It is largest if the values from some point upward weigh most, and the rest least."""
    light, heavy = weight_bounds
    weights = np.where(values >= values[:, None], heavy, light)
    return float((weights @ values / weights.sum(axis=1)).max())


def welch_bounds(groups: Sequence[BoundedMoments]) -> tuple[Welch, Welch]:
    """Return the least statistic with the fewest degrees of freedom, and then the most of both.

    `means.welch` must have a test for the groups' middles.
    """
    k = len(groups)
    n, means, variances = np.array(groups, float).transpose(1, 2, 0)
    squared_errors = variances / n[::-1]
    squared_errors = np.maximum(squared_errors, squared_errors[0].max() / _HEAVIEST)
    heavy, light = 1 / squared_errors

    # With each group's share h of the weight, Λ needs 1 - h: the share of the others.
    others = 1 - np.eye(k)
    least_rest = others @ light / (others @ light + heavy)
    most_rest = others @ heavy / (others @ heavy + light)
    least_lambda = (least_rest**2 / (n[1] - 1)).sum() / (k * k - 1)
    most_lambda = (most_rest**2 / (n[0] - 1)).sum() / (k * k - 1)

    def test(between: float, lambda_: float) -> Welch:
        statistic = between / (k - 1) / (1 + 2 * (k - 2) * lambda_)
        return Welch(float(statistic), k - 1, float(1 / (3 * lambda_)))

    low, high = means - means[0, 0]
    least = test(_least_between(low, high, light), most_lambda)
    most = test(_most_between(low, high, heavy), least_lambda)
    return least, most


def _least_between(low: Reals, high: Reals, weights: Reals) -> float:
    """Return the least Σ w (mean - m)², over all means within their bounds and all centres m.

    Between two neighbouring ends of bounds, the same groups lie on each side of m. There the sum is
    a parabola, which is least at the weighted mean of their nearer ends.
    """
    ends = np.sort(np.append(low, high))
    inside = (ends[:-1, None] + ends[1:, None]) / 2
    nearest = np.clip(inside, low, high)
    pulls = weights * (nearest != inside)
    vertices = (pulls * nearest).sum(axis=1) / np.maximum(pulls.sum(axis=1), weights.min())
    centres = np.clip(vertices, ends[:-1], ends[1:])[:, None]
    return float(((np.clip(centres, low, high) - centres) ** 2 @ weights).min())


def _most_between(low: Reals, high: Reals, weights: Reals) -> float:
    """The weighted mean makes Σ w (mean - m)² least, so any other centre bounds it from above."""
    centres = np.array(
        [np.average(ends, weights=weights) for ends in (low, (low + high) / 2, high)]
    )
    farthest = np.maximum(high - centres[:, None], centres[:, None] - low)
    return float((farthest**2 @ weights).min())


def difference_bounds(groups: Sequence[BoundedMoments]) -> tuple[float, float]:
    """Return the least and the most of `means.difference_of_means`, which must have a value."""
    _, (low, high), variances = np.array(groups, float).transpose(1, 2, 0)
    first, second = np.triu_indices(len(groups), 1)
    gaps = np.array([low[first] - high[second], low[second] - high[first]])
    least_sd, most_sd = np.sqrt((variances[:, first] + variances[:, second]) / 2)
    least = np.maximum(gaps.max(axis=0), 0) / most_sd
    most = -gaps.min(axis=0) / least_sd
    return float(least.mean()), float(most.mean())
