"""The gate that opens a sealed statistic only if the marginals that the analyst claims are true.

False marginals could put all the weight on one cell, and so read its count from the statistic.

Each of the n sites takes n times its own marginals, less the claimed ones. These add up to δ, which
is zero exactly if the claim is true. Each site also draws random numbers, which add up to ρ. The
sealed values are, in this order::

    ρ + δ | ρ - δ | δ | misfit

The keepers add ‖ρ + δ‖² - ‖ρ - δ‖² = 4 ρ·δ to the statistic. Nobody knows ρ, so unless δ is zero
that makes the statistic a random number. They also open ‖δ‖², as the verdict on the claim.

If a site has left, δ would describe that site, so these terms get no weight and the gate is open.
The verdict is then the square of `misfit`, to which a site adds a random number if its own counts
exceed the claim.
"""

import os
import secrets

import numpy as np

from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts

# The verdict is opened in the narrowest steps there are, so it is off by at most 1. Its weight
# lifts any square other than zero clear of that.
VERDICT_STEP_BITS = 1
_VERDICT_WEIGHT = 16
_MISFIT_BITS = 40


def length(marginal_count: int) -> int:
    """Return how many sealed values the gate takes, for this many row and column totals."""
    return 3 * marginal_count + 1


def terms_in_statistic(marginal_count: int) -> int:
    """Return how many of the first values are squared into the statistic, and not the verdict."""
    return 2 * marginal_count


def values(own: Counts, claimed: Counts, clients: int, fits: bool) -> Words:
    """Return one site's sealed values. `fits` says whether its counts are within the claim."""
    distance = wide.from_signed(clients * own - claimed)
    random = np.frombuffer(os.urandom(distance.nbytes), np.uint64).reshape(2, -1)
    plus = wide.add_to(random.copy(), distance)
    minus = wide.subtract_from(random.copy(), distance)
    misfit = 0 if fits else 1 + secrets.randbits(_MISFIT_BITS)
    return np.hstack([plus, minus, distance, wide.from_signed(np.array([misfit]))])


def weights(marginal_count: int, everyone_finished: bool) -> Counts:
    """Return the weight of each sealed value's square."""
    if everyone_finished:
        return np.append(np.repeat([1, -1, _VERDICT_WEIGHT], marginal_count), 0)
    return np.append(np.zeros(3 * marginal_count, np.int64), _VERDICT_WEIGHT)


def refutes_claim(verdict: int) -> bool:
    """Say whether the opened verdict is more than rounding can make of zero."""
    return abs(verdict) >= _VERDICT_WEIGHT // 2
