"""How numbers become ring elements, and why their sums cannot wrap.

A secure sum adds whole numbers modulo 2^64, or modulo 2^128 where it is sealed, and the total is
read as a signed number. A total outside that range would wrap around, and look like any other.
Nobody sees the inputs, so nobody could notice. So each client checks its own values against a
public bound, and the scale is chosen such that even the worst case fits. A value outside its bound
is refused, never clipped.

For example, 5 clients have reals of magnitude up to 10. Their sum is at most 50, which is below
2^6. Of the 62 bits that a total may fill, that leaves 56 for the fraction:

>>> FixedPoint.for_sum(bound=10, clients=5)
FixedPoint(bound=10, bits=56)

Each client rounds by at most half a unit, so this total is within 5 · 2^-57 of the true sum. With
only 4 bits, the unit is 1/16 and the rounding shows: 1.3 - 0.5 comes out as 13/16.

>>> coarse = FixedPoint(bound=10, bits=4)
>>> first = coarse.encode(np.array([1.3]))
>>> second = coarse.encode(np.array([-0.5]))
>>> first.tolist(), second.tolist(), coarse.decode(first + second).tolist()
([21], [-8], [0.8125])

"Sealing" in `docs/internals/security.md` gives the bounds for sums of squares.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import Fault, InputError, RecordsError

# Modulo 2^64, signed numbers reach 2^63. The spare bit holds the clients' rounding.
_SUM_BITS = 62
# Modulo 2^128, they reach 2^127. The two spare bits hold the rounding of weights and outputs.
_SQUARES_BITS = 125


@dataclass(frozen=True)
class FixedPoint:
    """Reals of magnitude up to `bound`, as integers in units of 2^-bits."""

    bound: float
    bits: int

    @classmethod
    def for_sum(cls, bound: float, clients: int) -> "FixedPoint":
        """Use all the room modulo 2^64: clients * (bound * 2^bits + 1/2) < 2^63."""
        return cls(bound, _fraction_bits(_SUM_BITS, clients * bound))

    @classmethod
    def for_squared_norm(cls, norm: float, clients: int) -> "FixedPoint":
        """Encode vectors of length up to `norm`, whose sum is squared modulo 2^128.

        The sum has length at most 2^62, and rounding adds at most clients * sqrt(size) / 2,
        which is below 2^40. The square stays below 2^125, which leaves room to round it.
        """
        return cls(norm, _fraction_bits(_SUM_BITS, clients * norm))

    def encode(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        """Round one client's values to whole units. Refuse any past the bound, and NaN."""
        if not np.all(np.abs(values) <= self.bound):
            raise RecordsError(Fault.BOUND)
        return np.rint(np.ldexp(values, self.bits)).astype(np.int64)

    def decode(self, total: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the reals that a sum of encoded values stands for."""
        return np.ldexp(total.astype(np.float64), -self.bits)


def weight_bits(bound: float) -> int:
    """Return F such that a weighted sum of squares up to `bound`, times 2^F, is below 2^125.

    For a 3×4 table, Σ cell² / (row total · column total) is at most 3, which is below 2^2:

    >>> weight_bits(3)
    123
    """
    return _fraction_bits(_SQUARES_BITS, bound)


def check_integer_bound(bound: int, clients: int) -> None:
    """Refuse a bound on whole numbers whose sum over `clients` could pass 2^63."""
    if bound < 1 or bound * clients >= 2**63:
        raise InputError(f"bound must be at least 1, and below 2^63 / {clients} clients")


def encode_integers(values: object, length: int, bound: int) -> NDArray[np.int64]:
    """Return a client's values as a flat vector, if they are `length` integers within ±`bound`."""
    array = np.asarray(values)
    is_whole = array.dtype.kind in "iub"  # signed, unsigned or Boolean
    if not is_whole or array.size != length:
        raise RecordsError(Fault.COUNTS, f"the values are not {length} whole numbers")
    if int(array.max()) > bound or int(array.min()) < -bound:
        raise RecordsError(Fault.BOUND)
    return array.astype(np.int64).reshape(-1)


def _fraction_bits(total_bits: int, bound: float) -> int:
    """Return the largest F for which bound · 2^F is below 2^total_bits."""
    if not 0 < bound < math.inf:
        raise InputError("the bound of a sum must be positive and finite")
    _, whole_bits = math.frexp(bound)
    if whole_bits > total_bits:
        raise InputError("the values are too large to add without overflow")
    return total_bits - whole_bits
