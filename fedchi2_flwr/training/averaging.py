"""A weighted mean of models and metrics, as whole numbers that can be masked or encrypted.

A client sends its weight w, and w times each value. Whoever opens the sum divides.
"""

import math
import os
import secrets
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedchi2_flwr.errors import Fault, ProtocolError, RecordsError, SiteError
from fedchi2_flwr.limits import MAX_CLIENTS, MIN_CLIENTS
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.stats.tables import Counts

Arrays = dict[str, NDArray[Any]]

MAX_CLASSES = 1024
MAX_METRICS = 16
PRECISION = 1e-6
# How far a client blurs a weight that depends on its class counts, as a share of it.
WEIGHT_NOISE = 5e-4
_NAME_WORDS = 12
_HEAD = 2  # the number of clients, and the weight


class Averaging(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The public plan of one mean. `bound` limits the weight, and the weight times any value."""

    shapes: dict[str, tuple[Annotated[int, Meta(ge=0)], ...]]
    dtypes: dict[str, Annotated[str, Meta(pattern="^float(16|32|64)$")]]
    clients: Annotated[int, Meta(ge=MIN_CLIENTS, le=MAX_CLIENTS)]
    bound: Annotated[float, Meta(gt=0)]

    @classmethod
    def like(cls, arrays: Arrays, clients: int, bound: float) -> "Averaging":
        """As in FedAvg, the mean of whole numbers is a float64."""
        dtypes = {k: a.dtype.name if a.dtype.kind == "f" else "float64" for k, a in arrays.items()}
        return cls(
            shapes={k: a.shape for k, a in arrays.items()},
            dtypes=dtypes,
            clients=clients,
            bound=bound,
        )

    @property
    def length(self) -> int:
        return _HEAD + self._size + MAX_METRICS * (1 + _NAME_WORDS)

    @property
    def largest(self) -> int:
        """No encoded number is larger in magnitude."""
        return (2**63 - 1) // self.clients

    def encode(self, weight: float, arrays: Arrays, metrics: Mapping[str, Any]) -> Counts:
        if {name: array.shape for name, array in arrays.items()} != self.shapes:
            raise SiteError("the client's arrays do not have the names and shapes of the model")
        names = [name.encode() for name in sorted(metrics)]
        if (
            len(names) > MAX_METRICS
            or any(len(name) > 4 * _NAME_WORDS for name in names)
            or any(map(np.ndim, metrics.values()))
        ):
            raise SiteError(
                f"a secure mean takes at most {MAX_METRICS} metrics, each a single number with a "
                f"name of at most {4 * _NAME_WORDS} bytes"
            )
        if not weight >= 0:
            raise RecordsError(Fault.BOUND, "the client's weight is negative or not a number")
        numbers = [metrics[name] for name in sorted(metrics)] + [0.0] * (MAX_METRICS - len(names))
        values = np.concatenate([[1.0], *(arrays[name].ravel() for name in self.shapes), numbers])
        # All clients add the same names, so the sum spells them too, times the number of clients.
        spelling = np.array(names + [b""] * (MAX_METRICS - len(names)), f"S{4 * _NAME_WORDS}")
        return np.concatenate([[1], self._code.encode(weight * values), spelling.view("<u4")])

    def spoiled(self) -> Counts:
        """Return what a client past the bound encrypts: it ruins the sum, and says so in it."""
        values = np.frombuffer(os.urandom(8 * self.length), np.int64) // (2 * self.clients)
        return np.append(MAX_CLIENTS + 1 + secrets.randbits(40), values[1:])

    def decode(self, total: Counts) -> tuple[Arrays, dict[str, float]]:
        clients, cut = int(total[0]), _HEAD + self._size + MAX_METRICS
        if clients > MAX_CLIENTS:
            # Every client that decrypts the sum says so, which points to none of them.
            raise SiteError(f"at some client, {Fault.BOUND.value}")
        if not MIN_CLIENTS <= clients <= self.clients:
            raise ProtocolError(f"a mean must cover {MIN_CLIENTS} to {self.clients} clients")
        sums = self._code.decode(total[1:cut])
        if not sums[0] > 0:
            raise ProtocolError("the clients' weights add up to zero")
        # Each sum is off by at most half a unit per client, and so is the weight that divides it.
        if math.ldexp(clients, -self._code.bits) / sums[0] > PRECISION:
            raise ProtocolError(
                f"the weights are too small for a mean within {PRECISION:g}; "
                "lower the strategy's bound"
            )
        means, arrays, start = sums[1:] / sums[0], {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            arrays[name], start = means[start:end].reshape(shape).astype(self.dtypes[name]), end
        words, rest = np.divmod(total[cut:], clients)
        if rest.any():
            raise ProtocolError("the clients reported different metrics")
        names = words.astype("<u4").view(f"S{4 * _NAME_WORDS}").tolist()
        pairs = zip(names, means[start:].tolist(), strict=True)
        return arrays, {name.decode(errors="replace"): mean for name, mean in pairs if name}

    @property
    def _size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def _code(self) -> FixedPoint:
        return FixedPoint.for_sum(self.bound, self.clients)
