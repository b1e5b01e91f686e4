"""Fixed-point codes: ways to write reals as 64-bit words whose sums over the clients cannot wrap.

Each code has a `unit`, to which a client rounds, and a `bound` on what one client may add. The
caller checks the bound. `encode` writes a client's values times its weight, and `decode` reads the
sum of all clients' words. A large array can be encoded a stretch at a time, in order: `out` is then
the words of the whole array, and `start` the place of the stretch's first value. The three codes
trade size against range:

- `OneWord`, 8 bytes a value, serves most arrays.
- `TwoWords`, 16 bytes, serves weights, metrics and short vectors, which can be of any size.
- `HalfWord`, 4 bytes, serves the changes to large arrays under `weight_bytes=4`.
"""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.secagg.primitives import KEY_BYTES, mask_stream
from fedchi2_flwr.stats.tables import Counts, Reals

# Random carries hide how a sum's fraction splits among the clients.
CARRY_BITS = 8
_FRACTION_BITS = 40
# Dither reaches this many times a float's relative precision, on each side.
_DITHER_STEPS = 4
# A random signed byte plus one half lies within this of zero.
_BYTE_REACH = 127.5
_ROOM_FOR_ROUNDING = 1.001


def noise(count: int, clients: int = 1) -> Counts:
    """Return random words. Without `clients` they fill the ring, and so hide any sum.

    With `clients` they are so small that this many add up without overflow. Paillier needs that,
    since an overflow would run into the next slot.
    """
    words = np.frombuffer(os.urandom(8 * count), np.int64)
    if clients > 1:
        return words // (2 * clients)
    return words.copy()


def dithered_change(values: NDArray[Any], sent: NDArray[Any] | None, weight: float) -> Reals:
    """Return how the values differ from those that were sent, or from zero, as a flat vector.

    A float32 or float16 gets dither, since its type's grid would show the total weight. Float32s
    between 1 and 2 are multiples of 2^-23. With whole weights that add up to W, their mean is a
    multiple of 2^-23 / W, and a few such means give W away. So each moves at random by up to four
    times its precision, divided by its client's weight. Once it is weighted, the dither is thus as
    large for every client of weight 1 or more.

    A value that has not changed adds exactly zero. The server knows such values, so any rounding of
    them would fingerprint the weights.
    """
    values = values.ravel()
    change = values.astype(np.float64)
    if sent is not None:
        change -= sent.ravel()
    if step := _dither_step(values.dtype, weight):
        random_bytes = mask_stream(os.urandom(KEY_BYTES)).update(bytes(len(values)))
        dither = np.frombuffer(random_bytes, np.int8).astype(np.float32)
        dither += np.float32(0.5)
        dither *= np.float32(step)
        dither *= values
        dither *= change != 0  # a product is faster than indexing by a mask
        change += dither
    return change


def _dither_step(dtype: np.dtype[Any], weight: float) -> float:
    """Return by what share of itself a value moves for each step of a random byte."""
    if dtype.kind != "f" or dtype.itemsize > 4:
        return 0.0
    return _DITHER_STEPS * float(np.finfo(dtype).eps) / _BYTE_REACH / max(weight, 1)


@dataclass(frozen=True)
class OneWord:
    """Numbers up to `bound`, in the finest unit for which the sum fits.

    With 100 clients and a bound of 2^36, the unit is just over 100 · 2^36 / 2^63, or 7.5e-7. Their
    roundings add up to at most 50 units. At a total weight of 10,000, that moves the mean by 4e-9.
    """

    bound: float
    clients: int

    @property
    def unit(self) -> float:
        """The real number that the word 1 stands for."""
        return self.bound * self.clients / 2.0**63 * _ROOM_FOR_ROUNDING

    def words(self, size: int) -> int:
        """Return how many words `size` values take."""
        return size

    def encode(self, values: Reals, weight: float, out: Counts, start: int = 0) -> None:
        """Write each value times the weight into `out`."""
        in_units = values * (weight / self.unit)
        out[start : start + len(values)] = np.rint(in_units, out=in_units)

    def decode(self, total: Counts, size: int) -> Reals:
        """Return the `size` weighted sums that the clients' words add up to."""
        return np.multiply(total, self.unit, dtype=np.float64)


@dataclass(frozen=True)
class TwoWords:
    """A whole part and a fraction, for the few numbers whose size nobody can foresee.

    Two sums would tell more than one. A total of 7.5 that comes as wholes of 5 and fractions of 2.5
    shows that three clients each had a fraction of at least 0.5. So a client first moves a random
    *carry*, from 0 to 255, from its whole part to its fraction. With a carry of 5, the number 2.75
    travels as -3 and 5.75, the latter in units of 2^-40:

    >>> TwoWords(clients=3).decode(np.array([-3, int(5.75 * 2**40)]), size=1).tolist()
    [2.75]
    """

    clients: int

    @property
    def bound(self) -> float:
        """The most that one client may add."""
        return 2.0**62 / self.clients

    @property
    def unit(self) -> float:
        """The unit of the fraction: 2^-40, or coarser if the clients' carries need the room."""
        bits_left = 61 - CARRY_BITS - self.clients.bit_length()
        return math.ldexp(1, -min(_FRACTION_BITS, bits_left))

    def words(self, size: int) -> int:
        """Return how many words `size` values take."""
        return 2 * size

    def encode(self, values: Reals, weight: float, out: Counts, start: int = 0) -> None:
        """Write each value times the weight into `out`, as its whole part and then its fraction."""
        fractions, wholes = np.modf(values * weight)
        fractions_in_units = np.rint(fractions / self.unit).astype(np.int64)
        carries = noise(len(values)) & (2**CARRY_BITS - 1)
        pairs = out[2 * start : 2 * (start + len(values))]
        pairs[0::2] = wholes.astype(np.int64) - carries
        pairs[1::2] = fractions_in_units + carries * self._units_in_one

    def decode(self, total: Counts, size: int) -> Reals:
        """Return the `size` weighted sums that the clients' words add up to."""
        # The carries go back as integers, so that they cost no precision.
        carries, fractions_in_units = np.divmod(total[1::2], self._units_in_one)
        wholes = total[0::2] + carries
        values: Reals = wholes + fractions_in_units * self.unit
        return values

    @property
    def _units_in_one(self) -> int:
        return round(1 / self.unit)


@dataclass(frozen=True)
class HalfWord:
    """Two numbers in one word, as a + 2³² b. Each half's sum stays within ±2³¹.

    The first half of the values are the a's, and the rest are the b's. In units of 0.5, the values
    1.5 and -1 are 3 and -2:

    >>> HalfWord(unit=0.5, clients=3).decode(np.array([3 - 2 * 2**32]), size=2).tolist()
    [1.5, -1.0]
    """

    unit: float
    clients: int

    @property
    def bound(self) -> float:
        """The most that one client may add: its part of 2³¹ units, less one for rounding."""
        return ((2**31 - 1) // self.clients - 1) * self.unit

    def words(self, size: int) -> int:
        """Return how many words `size` values take."""
        return (size + 1) // 2

    def encode(self, values: Reals, weight: float, out: Counts, start: int = 0) -> None:
        """Write each value times the weight into `out`."""
        in_units = values * (weight / self.unit)
        np.rint(in_units, out=in_units)
        low, high = np.split(in_units, [max(len(out) - start, 0)])
        out[start : start + len(low)] = low
        first_high = max(start - len(out), 0)
        out[first_high : first_high + len(high)] += high.astype(np.int64) << 32

    def decode(self, total: Counts, size: int) -> Reals:
        """Return the `size` weighted sums that the clients' words add up to."""
        low = total.astype(np.int32)
        # A negative low half has borrowed from the high one. Subtracting it gives that back.
        high = (total - low) >> 32
        values: Reals = np.append(low, high)[:size] * self.unit
        return values


Code = OneWord | TwoWords | HalfWord
