"""Testing whether groups have one mean, from sums with noise.

A noisy mean is a noisy sum over a noisy count. In a small group that ratio is far from normal, so
the test never divides. If all groups have the mean μ, then each group's

    D = Σ t - μ n

has the mean 0. Its variance is that of sampling, about Σ (t - μ)², plus that of the noise in D,
which is known. The statistic is the least that Σ D² / variance can be, for any μ.
It is referred to χ² with one degree of freedom fewer than there are groups. A group of nothing but
noise fits every μ, and so cannot cause a rejection more often than any other.

Three guards keep the variance from being taken too small:

- Σ (t - μ)² is noisy itself, so one standard deviation of its noise is added.
- A small sample of skewed numbers that lacks the rare large ones has a low mean and a low variance
  together. So a group's variance is taken to be at least that within all groups.
- A group that expects three records at the far end of the range has none of them one time in 20.
  Their absence alone must not reject, which sets a least variance. Unless ε is large, the noise
  exceeds that anyway.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedchi2_flwr.stats.noisy_estimates import NoisyMoments
from fedchi2_flwr.stats.tables import Reals

# Noise can carry a mean past the end of its range, at ±1. If μ had to stop there, groups whose
# numbers all lie at one end would fit it too badly.
_FURTHEST_MEAN = 3
# Three records' squared deviation, over the 5% point of χ² with one degree of freedom.
_UNSEEN_RECORDS = 3**2 / 3.84
_POINTS = 193
_REFINEMENTS = 4


def statistic(groups: Sequence[NoisyMoments]) -> float:
    """Return the statistic. Some group's count must stand out from its noise."""
    sums = np.array([group.sums for group in groups])
    covariances = np.array([group.covariance for group in groups])
    clear = sums[[group.stands_out for group in groups]]
    n, totals, squares = clear.T
    within = max((squares - totals**2 / n).sum() / n.sum(), 0)
    least_sampling = within * np.maximum(sums[:, 0], 0)

    def noise_in(weights: Reals) -> Reals:
        return np.asarray(np.einsum("mi,gij,mj->mg", weights, covariances, weights))

    def misfit(means: Reals) -> Reals:
        ones = np.ones_like(means)
        to_deviation = np.column_stack([-means, ones, 0 * ones])
        to_squares = np.column_stack([means**2, -2 * means, ones])
        sampling = np.maximum(to_squares @ sums.T, least_sampling) + np.sqrt(noise_in(to_squares))
        to_far_end = 1 + np.abs(means[:, None])
        variance = np.maximum(sampling + noise_in(to_deviation), _UNSEEN_RECORDS * to_far_end**2)
        return np.asarray(((to_deviation @ sums.T) ** 2 / variance).sum(axis=1))

    return _least(misfit, totals / n)


def _least(misfit: Callable[[Reals], Reals], means: Reals) -> float:
    """Minimise over μ. A dip that is too narrow for the grid lies at some group's mean."""
    points = np.union1d(np.linspace(-_FURTHEST_MEAN, _FURTHEST_MEAN, _POINTS), means)
    for _ in range(_REFINEMENTS):
        best = int(misfit(points).argmin())
        around = points[max(best - 1, 0) : best + 2]
        points = np.union1d(np.linspace(around[0], around[-1], _POINTS), around)
    return float(misfit(points).min())
