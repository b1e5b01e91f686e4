"""Ways to write reals as 64-bit words whose sums over the clients cannot wrap."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.secagg.primitives import KEY_BYTES, mask_stream
from fedchi2_flwr.secagg.vectors import BLOCK
from fedchi2_flwr.stats.tables import Counts, Reals

# Random carries hide how a sum's fraction splits among the clients.
CARRY_BITS = 8
_FRACTION_BITS = 40
# In steps of a float's own grid, on each side.
_DITHER = 4


def noise(count: int, clients: int = 1) -> Counts:
    """Return random words. Without `clients` they fill the ring, and so hide any sum."""
    words = np.frombuffer(os.urandom(8 * count), np.int64)
    return words // (2 * clients) if clients > 1 else words.copy()


def change(values: NDArray[Any], sent: NDArray[Any] | None, weight: float) -> Reals:
    """Return how the values differ from those that were sent, with dither on short floats.

    The server knows the values that stay, so any rounding of them would fingerprint the weights.
    The others would put the sum on their type's grid, whose step shows the total weight. Once it is
    weighted, the dither is as large for every client of weight 1 or more.
    """
    values, changes = values.ravel(), np.empty(values.size)
    before = np.broadcast_to(0.0, values.shape) if sent is None else sent.ravel()
    is_short = values.dtype.kind == "f" and values.itemsize <= 4
    step = _DITHER * float(np.finfo(values.dtype).eps) / 127.5 / max(weight, 1) if is_short else 0
    stream = mask_stream(os.urandom(KEY_BYTES))
    for part in (slice(start, start + BLOCK) for start in range(0, len(values), BLOCK)):
        own = np.subtract(values[part], before[part], out=changes[part], dtype=np.float64)
        if step:
            dither = np.frombuffer(stream.update(bytes(len(own))), np.int8) + np.float32(0.5)
            dither *= np.float32(step)
            dither *= values[part]
            dither *= own != 0
            own += dither
    return changes


@dataclass(frozen=True)
class OneWord:
    """Numbers up to `bound`, in the finest unit for which the sum fits."""

    bound: float
    clients: int

    @property
    def unit(self) -> float:
        # The last factor leaves room for rounding.
        return self.bound * self.clients / 2.0**63 * 1.001

    def words(self, size: int) -> int:
        return size

    def encode(self, values: Reals, weight: float, out: Counts) -> None:
        scale = weight / self.unit
        for part in (slice(start, start + BLOCK) for start in range(0, len(values), BLOCK)):
            out[part] = np.rint(values[part] * scale)

    def decode(self, total: Counts, size: int) -> Reals:
        return np.multiply(total, self.unit, dtype=np.float64)


@dataclass(frozen=True)
class TwoWords:
    """A whole part and a fraction, for the few numbers whose size nobody can foresee."""

    clients: int

    @property
    def bound(self) -> float:
        return 2.0**62 / self.clients

    @property
    def unit(self) -> float:
        return math.ldexp(1, -min(_FRACTION_BITS, 61 - CARRY_BITS - self.clients.bit_length()))

    def words(self, size: int) -> int:
        return 2 * size

    def encode(self, values: Reals, weight: float, out: Counts) -> None:
        fraction, whole = np.modf(values * weight)
        carries = noise(len(values)) & (2**CARRY_BITS - 1)
        out[0::2] = whole.astype(np.int64) - carries
        out[1::2] = np.rint(fraction / self.unit).astype(np.int64) + carries * round(1 / self.unit)

    def decode(self, total: Counts, size: int) -> Reals:
        carries, fraction = np.divmod(total[1::2], round(1 / self.unit))
        values: Reals = (total[0::2] + carries) + fraction * self.unit
        return values


@dataclass(frozen=True)
class HalfWord:
    """Two numbers in one word, as a + 2³² b. Each half's sum stays within ±2³¹."""

    unit: float
    clients: int

    @property
    def bound(self) -> float:
        return ((2**31 - 1) // self.clients - 1) * self.unit

    def words(self, size: int) -> int:
        return -(-size // 2)

    def encode(self, values: Reals, weight: float, out: Counts) -> None:
        scaled = values * (weight / self.unit)
        low, high = np.split(np.rint(scaled, out=scaled), [len(out)])
        out[:] = low
        out[: len(high)] += high.astype(np.int64) << 32

    def decode(self, total: Counts, size: int) -> Reals:
        low = total.astype(np.int32)
        values: Reals = np.append(low, (total - low) >> 32)[:size] * self.unit
        return values


Code = OneWord | TwoWords | HalfWord
