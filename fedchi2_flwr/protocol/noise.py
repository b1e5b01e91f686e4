"""Differential privacy for one record, from noise that the clients add in shares.

OpenDP supplies the sampler and the accounting. It is imported on use, being an extra.
"""

import math
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.limits import MAX_CLIENTS, MIN_CLIENTS
from fedchi2_flwr.stats.tables import Counts

Epsilon = Annotated[float, Meta(ge=1e-3, le=1e6)]
Delta = Annotated[float, Meta(ge=1e-30, le=0.1)]

# A sum of discrete Gaussians is not quite one. From this width on, the extra privacy loss in
# Kairouz, Liu and Steinke's bound is below 10^-50, far inside the margin that is added for it.
NARROWEST_SHARE = 4.0
_MARGIN = 1 + 1e-9


class Privacy(msgspec.Struct, frozen=True, kw_only=True):
    """A round's budget. Clients size their noise from it, and unmask only with `fewest` in."""

    epsilon: Epsilon
    delta: Delta
    clients: Annotated[int, Meta(ge=MIN_CLIENTS, le=MAX_CLIENTS)]
    fewest: Annotated[int, Meta(ge=MIN_CLIENTS)]
    colluders: Annotated[int, Meta(ge=1)]

    def __post_init__(self) -> None:
        if not self.colluders < self.fewest <= self.clients:
            raise InputError("differential privacy needs more finishers than colluding clients")

    @property
    def honest(self) -> int:
        return self.fewest - self.colluders

    def share(self, sensitivity: float) -> float:
        """Return each client's standard deviation, so that the honest ones alone add enough."""
        return sensitivity * gaussian_sigma(self.epsilon, self.delta) / math.sqrt(self.honest)


@lru_cache(maxsize=32)
def gaussian_sigma(epsilon: float, delta: float) -> float:
    """Return the smallest deviation that gives (epsilon, delta) at an L2 sensitivity of one."""
    dp = _opendp()

    def suffices(sigma: float) -> bool:
        mechanism = dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(sigma)), delta)
        try:
            return bool(mechanism.check(1.0, (epsilon, delta)))
        except dp.OpenDPException:
            # The accounting overflows when there is next to no noise. That proves nothing.
            return False

    return _MARGIN * float(dp.binary_search(suffices, bounds=(1e-6, 1e6), T=float))


def with_noise(values: Counts, sigma: float) -> Counts:
    """Add discrete Gaussian noise, drawn exactly and from the operating system's randomness."""
    return np.array(_gaussian(sigma)(np.ascontiguousarray(values, np.int64)), np.int64)


def _gaussian(sigma: float) -> Any:
    dp = _opendp()
    return dp.m.make_gaussian(
        dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="f64"), sigma
    )


def _opendp() -> Any:
    try:
        import opendp.prelude as dp
    except ImportError:
        raise SiteError("differential privacy needs OpenDP: install the extra 'privacy'") from None
    dp.enable_features("contrib")
    return dp
