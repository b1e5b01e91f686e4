"""Arithmetic modulo 2^128 on NumPy arrays.

A wide array has a leading axis of two: the low 64-bit words, then the high ones.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# Arithmetic on this many values at a time stays in the cache, and reuses its memory.
BLOCK = 4096

_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


def zeros(length: int) -> Words:
    return np.zeros((2, length), np.uint64)


def from_signed(values: NDArray[np.int64]) -> Words:
    return np.stack([values, values >> 63]).view(np.uint64)


def from_integers(values: NDArray[Any]) -> Words:
    """Convert an array of Python integers."""
    low = 2**64 - 1
    return np.stack([(values & low).astype(np.uint64), (values >> 64 & low).astype(np.uint64)])


def to_integers(a: Words) -> NDArray[Any]:
    """Return Python integers in [-2^127, 2^127)."""
    integers: NDArray[Any] = (a[1].view(np.int64).astype(object) << 64) + a[0].astype(object)
    return integers


def add_to(a: Words, b: Words) -> Words:
    """Add `b` to `a` in place. They must not share memory."""
    a += b
    a[1] += a[0] < b[0]
    return a


def subtract_from(a: Words, b: Words) -> Words:
    """Subtract `b` from `a` in place."""
    a[1] -= a[0] < b[0]
    a -= b
    return a


def multiply(a: Words, b: Words) -> Words:
    a0, a1, b0, b1 = a[0] & _LOW_HALF, a[0] >> _HALF, b[0] & _LOW_HALF, b[0] >> _HALF
    middle = a1 * b0 + (a0 * b0 >> _HALF)
    carried = a0 * b1 + (middle & _LOW_HALF)
    high = a1 * b1 + (middle >> _HALF) + (carried >> _HALF) + a[0] * b[1] + a[1] * b[0]
    product = np.empty((2, *high.shape), np.uint64)
    np.multiply(a[0], b[0], out=product[0])
    product[1] = high
    return product


def divide(a: Words, divisors: Words) -> Words:
    """Divide non-negative numbers, rounding down. It is long division, by as many bits as fit."""
    width = 64 - int(divisors.max()).bit_length()
    quotient = np.zeros((2, *np.broadcast_shapes(a.shape[1:], divisors.shape)), np.uint64)
    rest: Words = np.zeros(1, np.uint64)
    mask = np.uint64(2**width - 1)
    for start in reversed(range(0, 128, width)):
        digit, rest = np.divmod((rest << width) | (_bits_from(a, start) & mask), divisors)
        if start < 64:
            quotient[0] |= digit << start
        if start + width > 64:
            quotient[1] |= digit << start - 64 if start >= 64 else digit >> 64 - start
    return quotient


def halved_up(a: Words) -> Words:
    a[0] += 1
    a[1] += a[0] == 0
    return np.stack([_bits_from(a, 1), a[1] >> 1])


def _bits_from(a: Words, start: int) -> Words:
    low: Words = a[1] >> start - 64 if start >= 64 else a[0] >> start | a[1] << 64 - start
    return low


def segment_sums(a: Words, starts: NDArray[np.int64]) -> Words:
    """Sum the last axis over non-empty segments, each shorter than 2^32."""
    bottom, top, high = (
        np.add.reduceat(part, starts, axis=-1) for part in (a[0] & _LOW_HALF, a[0] >> _HALF, a[1])
    )
    return add_to(np.stack([bottom, high]), np.stack([top << _HALF, top >> _HALF]))
