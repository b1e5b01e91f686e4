"""How far an estimated statistic may be off, and the encoding size for a wanted error."""

import math
from bisect import bisect_left

import numpy as np
import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MAX_ENCODING_SIZE
from fedchi2_flwr.stats.stable import log_normaliser


def sketch_interval(estimate: float, size: int, dof: int, confidence: float) -> tuple[float, float]:
    """A random subspace of `size` dimensions keeps a Beta-distributed share of a squared norm."""
    tail = (1 - confidence) / 2
    high, low = scipy.special.betaincinv(size / 2, (dof - size) / 2, [1 - tail, tail]) * dof / size
    return float(estimate / high), float(estimate / low)


def paper_interval(estimate: float, size: int, confidence: float) -> tuple[float, float]:
    """The estimate's logarithm is a mean of `size` logs of squared normals, so nearly normal."""
    centre = estimate * math.exp(np.euler_gamma + log_normaliser(size))
    spread = math.exp(scipy.special.ndtri((1 + confidence) / 2) * math.pi / math.sqrt(2 * size))
    return centre / spread, centre * spread


def encoding_size_for(method: str, error: float, confidence: float) -> int:
    """Return the smallest size whose estimate is within 1 ± error at the given confidence."""
    failure = _paper_failure if method == "paper" else _sketch_failure
    sizes = range(2, MAX_ENCODING_SIZE + 1)
    place = bisect_left(sizes, True, key=lambda size: failure(size, error) <= 1 - confidence)
    if place == len(sizes):
        raise InputError(
            f"error={error} at confidence={confidence} needs an encoding size over "
            f"{MAX_ENCODING_SIZE:,}; allow a larger error, or use method 'exact'"
        )
    return sizes[place]


def _sketch_failure(size: int, error: float) -> float:
    return float(
        scipy.special.chdtr(size, size * (1 - error))
        + scipy.special.chdtrc(size, size * (1 + error))
    )


def _paper_failure(size: int, error: float) -> float:
    """The two tail bounds behind Theorem 3: Markov's inequality on the estimator's moments."""

    def bound(ratio: float, lowest: float, highest: float) -> float:
        def exponent(u: float) -> float:
            log_moment = u * math.log(4) + math.lgamma(u + 0.5) - math.lgamma(0.5)
            return log_moment - u * (log_normaliser(size) + math.log(ratio))

        best = scipy.optimize.minimize_scalar(exponent, bounds=(lowest, highest), method="bounded")
        return math.exp(size * min(best.fun, 0))

    return bound(1 + error, 0, 10) + bound(1 - error, -0.499, 0)
