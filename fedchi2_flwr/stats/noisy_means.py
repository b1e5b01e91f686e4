"""Testing whether groups have one mean, from sums with noise.

A noisy mean is a noisy sum over a noisy count. In a small group that ratio is far from normal, so
the test never divides. If all groups have the mean μ, then each group's

    D = Σ t - μ n

has the mean 0. Its variance is that of sampling, about Σ (t - μ)², plus that of the noise in D,
which is known. The statistic is the least that Σ D² / variance can be, for any μ.
It is referred to χ² with one degree of freedom fewer than there are groups. A group of nothing but
noise fits every μ, and so cannot cause a rejection more often than any other.

Two guards keep the variance from being taken too small:

- Σ (t - μ)² is noisy itself, so one standard deviation of its noise is added.
- A small sample of skewed numbers that lacks the rare large ones has a low mean and a low variance
  together. So the test supposes that D comes from records which are lacking at the range's end, at
  the distance d from μ. It takes |D| / d of them, and they would add |D| d to the squares. Noise
  that is larger hides such a lack anyway, so only the larger of the two counts.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedchi2_flwr.stats.noisy_estimates import NoisyMoments
from fedchi2_flwr.stats.tables import Reals

# Noise can carry a mean past the end of its range, at ±1. If μ had to stop there, groups whose
# numbers all lie at one end would fit it too badly.
_FURTHEST_MEAN = 3
# A group that expects three such records has none of them one time in 20. With this weight, about
# 3 / 3.84, their absence alone just reaches the 5% point of χ².
_WEIGHT_OF_LACKING = 0.75
_POINTS = 193
_REFINEMENTS = 4


def statistic(groups: Sequence[NoisyMoments]) -> float:
    """Return the statistic of two or more groups."""
    sums = np.array([group.sums for group in groups])
    covariances = np.array([group.covariance for group in groups])

    def noise_in(weights: Reals) -> Reals:
        return np.asarray(np.einsum("mi,gij,mj->mg", weights, covariances, weights))

    def misfit(means: Reals) -> Reals:
        ones = np.ones_like(means)
        to_deviation = np.column_stack([-means, ones, 0 * ones])
        to_squares = np.column_stack([means**2, -2 * means, ones])
        deviations = to_deviation @ sums.T
        squares = np.maximum(to_squares @ sums.T, 0) + np.sqrt(noise_in(to_squares))
        to_the_end = np.maximum(1 + np.sign(deviations) * means[:, None], 0)
        lacking = _WEIGHT_OF_LACKING * np.abs(deviations) * to_the_end
        variance = squares + np.maximum(lacking, noise_in(to_deviation))
        return np.asarray((deviations**2 / variance).sum(axis=1))

    own_means = [group.sums[1] / group.n for group in groups if group.n >= 0.5]
    return _least(misfit, np.array(own_means))


def _least(misfit: Callable[[Reals], Reals], means: Reals) -> float:
    """Minimise over μ. A dip that is too narrow for the grid lies at some group's mean."""
    points = np.union1d(np.linspace(-_FURTHEST_MEAN, _FURTHEST_MEAN, _POINTS), means)
    for _ in range(_REFINEMENTS):
        best = int(misfit(points).argmin())
        around = points[max(best - 1, 0) : best + 2]
        points = np.union1d(np.linspace(around[0], around[-1], _POINTS), around)
    return float(misfit(points).min())
