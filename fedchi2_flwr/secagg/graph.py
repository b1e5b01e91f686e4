"""Who masks with whom: a permuted Harary graph, and the degree and threshold that make it safe.

After Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic Overhead". The bounds
assume that who drops out and who colludes does not depend on the graph.
"""

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MAX_CLIENTS, MIN_CLIENTS
from fedchi2_flwr.secagg.shamir import MAX_SHARES

SECRECY_FAILURE = 2.0**-40
RECOVERY_FAILURE = 2.0**-20
COMPLETE_GRAPH_UP_TO = 40
MIN_SPARSE_DEGREE = 16


class Quorum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How many clients began, how many must stay, and how many may collude with the server."""

    started: int
    fewest: int
    colluders: int

    def __post_init__(self) -> None:
        sizes_fit = MIN_CLIENTS <= self.fewest <= self.started <= MAX_CLIENTS
        if not sizes_fit or not 0 <= self.colluders <= self.started:
            raise InputError("the numbers of clients contradict each other")

    @classmethod
    def of(cls, started: int, max_dropout: float, colluding: float, minimum: int) -> "Quorum":
        if not minimum <= started <= MAX_CLIENTS:
            raise InputError(
                f"a secure sum needs at least {minimum} clients and at most {MAX_CLIENTS:,}; "
                f"got {started:,}"
            )
        # The small terms keep 1/3 * 6 and 0.05 * 100 on the right side of a whole number.
        tolerated = math.floor(max_dropout * started + 1e-9)
        colluders = math.ceil(colluding * started - 1e-9)
        return cls(started, max(minimum, started - tolerated), colluders)


@dataclass(frozen=True)
class Sharing:
    """Each client has `degree` neighbours. With itself, they hold one share each."""

    degree: int
    threshold: int


@lru_cache(maxsize=64)
def choose_sharing(clients: int, dropouts: int, colluders: int) -> Sharing:
    """Return the sparsest graph that meets both failure bounds, or else the complete graph."""
    if clients > COMPLETE_GRAPH_UP_TO:
        for degree in range(MIN_SPARSE_DEGREE, min(clients - 1, MAX_SHARES), 2):
            threshold = _safe_threshold(clients, dropouts, colluders, degree)
            if threshold is not None:
                return Sharing(degree, threshold)
    if clients > MAX_SHARES:
        raise InputError("no graph is safe for this much dropout and collusion; lower either")
    return Sharing(clients - 1, max(clients // 2, colluders) + 1)


def _safe_threshold(clients: int, dropouts: int, colluders: int, degree: int) -> int | None:
    # The honest finishers fall apart only if two runs of degree/2 clients on the circle are all
    # lost or colluding. There are fewer than n^2/2 places for two such runs.
    bad = min(clients, dropouts + colluders)
    split = clients**2 / 2 * _tail(clients, bad, degree, degree)
    if split >= SECRECY_FAILURE:
        return None
    for threshold in range(MIN_CLIENTS, degree + 1):
        if split + clients * _tail(clients - 1, colluders, degree, threshold) <= SECRECY_FAILURE:
            lost = clients * _tail(clients - 1, dropouts, degree, degree - threshold + 1)
            return threshold if lost <= RECOVERY_FAILURE else None
    return None


def _tail(population: int, marked: int, draws: int, at_least: int) -> float:
    """Return P(X >= at_least) for a hypergeometric X, in exact integer arithmetic."""
    ways = sum(
        math.comb(marked, hits) * math.comb(population - marked, draws - hits)
        for hits in range(at_least, draws + 1)
    )
    return ways / math.comb(population, draws)


def neighbourhoods(clients: Iterable[int], degree: int) -> dict[int, tuple[int, ...]]:
    """Place clients at random on a circle. Return each one's sorted neighbours and itself."""
    circle = list(clients)
    if degree >= len(circle) - 1:
        return dict.fromkeys(circle, tuple(sorted(circle)))
    secrets.SystemRandom().shuffle(circle)
    reach = degree // 2
    wrapped = circle[-reach:] + circle + circle[:reach]
    return {
        client: tuple(sorted(wrapped[place : place + 2 * reach + 1]))
        for place, client in enumerate(circle)
    }
