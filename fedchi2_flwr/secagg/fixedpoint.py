"""How numbers become ring elements, and why their sums cannot wrap.

Every bound here is public. A value outside its bound is refused, never clipped.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import Fault, InputError, RecordsError


@dataclass(frozen=True)
class FixedPoint:
    """Reals of magnitude up to `bound`, as integers in units of 2^-bits."""

    bound: float
    bits: int

    @classmethod
    def for_sum(cls, bound: float, clients: int) -> "FixedPoint":
        """Use all the room modulo 2^64: clients * (bound * 2^bits + 1/2) < 2^63."""
        return cls(bound, _room(62, clients * bound))

    @classmethod
    def for_squared_norm(cls, norm: float, clients: int) -> "FixedPoint":
        """Encode vectors of length up to `norm`, whose sum is squared modulo 2^128.

        The sum has length at most 2^62, and rounding adds at most clients * sqrt(size) / 2,
        which is below 2^40. The square stays below 2^125, which leaves room for the noise.
        """
        return cls(norm, _room(62, clients * norm))

    def encode(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        if not np.all(np.abs(values) <= self.bound):
            raise RecordsError(Fault.BOUND)
        return np.rint(np.ldexp(values, self.bits)).astype(np.int64)

    def decode(self, total: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.ldexp(total.astype(np.float64), -self.bits)


def weight_bits(bound: float) -> int:
    """Return F such that a weighted sum of squares up to `bound`, times 2^F, is below 2^125.

    The ring is signed up to 2^127. The two spare bits hold rounding and the keepers' noise.
    """
    return _room(125, bound)


def check_integer_bound(bound: int, clients: int) -> None:
    """Refuse a bound on whole numbers whose sum over `clients` could pass 2^63."""
    if bound < 1 or bound * clients >= 2**63:
        raise InputError(f"bound must be at least 1, and below 2^63 / {clients} clients")


def encode_integers(values: object, length: int, bound: int) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.dtype.kind not in "iub" or array.size != length:
        raise RecordsError(Fault.COUNTS, f"the values are not {length} whole numbers")
    if int(array.max()) > bound or int(array.min()) < -bound:
        raise RecordsError(Fault.BOUND)
    return array.astype(np.int64).reshape(-1)


def _room(bits: int, bound: float) -> int:
    if not 0 < bound < math.inf:
        raise InputError("the bound of a sum must be positive and finite")
    room = bits - math.frexp(bound)[1]
    if room < 0:
        raise InputError("the values are too large to add without overflow")
    return room
