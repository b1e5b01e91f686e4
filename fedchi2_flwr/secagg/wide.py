"""Arithmetic modulo 2^128 on NumPy arrays, for the sealed values that keepers square.

NumPy has no 128-bit integers, and arrays of Python's are slow. So a *wide* array has a leading axis
of two: the low 64-bit words, then the high ones. Negative numbers are in two's complement. NumPy's
unsigned arithmetic wraps modulo 2^64, so only the carries between the two words need care.

>>> numbers = from_integers(np.array([5, 2**64 + 7, -1], dtype=object))
>>> low, high = numbers.tolist()
>>> low == [5, 7, 2**64 - 1], high == [0, 1, 2**64 - 1]
(True, True)

The square of 2^64 + 7 is 2^128 + 14 · 2^64 + 49, whose first term wraps away:

>>> multiply(numbers, numbers).tolist()
[[25, 49, 1], [0, 14, 0]]
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

BITS = 128
# Arithmetic on this many values at a time stays in the cache, and reuses its memory.
BLOCK = 8192

_WORD_MASK = 2**64 - 1
_HALF_BITS = np.uint64(32)
_HALF_MASK = np.uint64(2**32 - 1)
# A byte can count this many carries.
_MOST_CARRIES = 255
# An inner product of this many values or more is faster as a product of matrices.
_LONG_SEGMENT = 1024
_DIGIT_BITS = 16
_DIGITS = 4


def zeros(length: int) -> Words:
    """Return a wide array of `length` zeros."""
    return np.zeros((2, length), np.uint64)


def from_signed(values: NDArray[np.int64]) -> Words:
    """Widen signed 64-bit integers, by filling the high word with copies of the sign bit."""
    words = np.empty((2, *values.shape), np.int64)
    words[0] = values
    np.right_shift(values, 63, out=words[1])
    return words.view(np.uint64)


def from_integers(values: NDArray[Any]) -> Words:
    """Reduce an array of Python integers modulo 2^128."""
    low = values & _WORD_MASK
    high = (values >> 64) & _WORD_MASK
    return np.stack([low.astype(np.uint64), high.astype(np.uint64)])


def to_integers(a: Words) -> NDArray[Any]:
    """Return Python integers in [-2^127, 2^127)."""
    signed_high = a[1].view(np.int64).astype(object)
    integers: NDArray[Any] = (signed_high << 64) + a[0].astype(object)
    return integers


def to_bytes(a: Words) -> bytes:
    """Return little-endian words: all the low ones, and then all the high ones."""
    return a.astype("<u8").tobytes()


def add_to(a: Words, b: Words) -> Words:
    """Add `b` to `a` in place. They must not share memory."""
    a += b
    # A low word has wrapped exactly if it is now below what was added to it.
    carry = a[0] < b[0]
    a[1] += carry
    return a


def subtract_from(a: Words, b: Words) -> Words:
    """Subtract `b` from `a` in place."""
    borrow = a[0] < b[0]
    a[1] -= borrow
    a -= b
    return a


def negated(a: Words) -> Words:
    """Return minus `a`."""
    return subtract_from(np.zeros_like(a), a)


def accumulate(a: Words, terms: Iterable[Words], subtract: bool = False) -> None:
    """Add many terms to `a` in place, or subtract them. They may all come in the same buffer.

    Widening the carries to words takes as long as the addition, so they are counted in bytes.
    """
    combine = np.subtract if subtract else np.add
    low, high = a
    carries = np.zeros(low.shape, np.uint8)
    for count, term in enumerate(terms, 1):
        if subtract:
            carries += (low < term[0]).view(np.uint8)
            a -= term
        else:
            a += term
            carries += (low < term[0]).view(np.uint8)
        if count % _MOST_CARRIES == 0:
            combine(high, carries, out=high)
            carries[:] = 0
    combine(high, carries, out=high)


def multiply(a: Words, b: Words) -> Words:
    """Return the products, element by element.

    (a_low + 2^64 a_high)(b_low + 2^64 b_high) is a_low b_low + 2^64 (a_low b_high + a_high b_low).
    Only the first product needs all its 128 bits.
    """
    high = _high_word_of_product(a[0], b[0]) + a[0] * b[1] + a[1] * b[0]
    product = np.empty((2, *high.shape), np.uint64)
    np.multiply(a[0], b[0], out=product[0])
    product[1] = high
    return product


def _high_word_of_product(x: Words, y: Words) -> Words:
    """Return x·y // 2^64 for single words, by long multiplication in digits of 32 bits."""
    x0 = x & _HALF_MASK
    x1 = x >> _HALF_BITS
    y0 = y & _HALF_MASK
    y1 = y >> _HALF_BITS
    # Each is a product of two digits plus one digit, which cannot overflow a word.
    first_cross = x1 * y0 + ((x0 * y0) >> _HALF_BITS)
    second_cross = x0 * y1 + (first_cross & _HALF_MASK)
    high: Words = x1 * y1 + (first_cross >> _HALF_BITS) + (second_cross >> _HALF_BITS)
    return high


def divide(a: Words, divisors: Words) -> Words:
    """Divide non-negative wide numbers by single words below 2^63, rounding down.

    It is long division. A digit has as many bits as fit into one word beside the remainder: with
    divisors below 2^40 that is 24, and the 128 bits take six steps.
    """
    digit_bits = 64 - int(divisors.max()).bit_length()
    digit_mask = np.uint64(2**digit_bits - 1)
    quotient = np.zeros((2, *np.broadcast_shapes(a.shape[1:], divisors.shape)), np.uint64)
    remainder: Words = np.zeros(1, np.uint64)
    for start in reversed(range(0, 128, digit_bits)):
        dividend = (remainder << digit_bits) | (_word_at(a, start) & digit_mask)
        digit, remainder = np.divmod(dividend, divisors)
        if start >= 64:
            quotient[1] |= digit << (start - 64)
        else:
            quotient[0] |= digit << start
            if start + digit_bits > 64:  # the digit straddles the two words
                quotient[1] |= digit >> (64 - start)
    return quotient


def halved_up(a: Words) -> Words:
    """Return (a + 1) // 2 for non-negative numbers. It overwrites `a`."""
    a[0] += 1
    carry = a[0] == 0
    a[1] += carry
    return np.stack([_word_at(a, 1), a[1] >> 1])


def _word_at(a: Words, start: int) -> Words:
    """Return the 64 bits from bit `start` upwards."""
    low, high = a
    if start >= 64:
        return np.asarray(high >> (start - 64))
    # In NumPy a shift by 64 gives zero, as `start` = 0 needs.
    return np.asarray((low >> start) | (high << (64 - start)))


def segment_sums(a: Words, starts: NDArray[np.int64]) -> Words:
    """Sum the last axis over non-empty segments, each shorter than 2^32."""
    # Summed apart, the two halves of the low words cannot overflow, so no carry is lost.
    bottom_halves = np.add.reduceat(a[0] & _HALF_MASK, starts, axis=-1)
    top_halves = np.add.reduceat(a[0] >> _HALF_BITS, starts, axis=-1)
    high_words = np.add.reduceat(a[1], starts, axis=-1)
    top_in_place = np.stack([top_halves << _HALF_BITS, top_halves >> _HALF_BITS])
    return add_to(np.stack([bottom_halves, high_words]), top_in_place)


def inner_products(a: Words, b: Words, starts: NDArray[np.int64]) -> Words:
    """Return `segment_sums` of a * b, for rows `a` and one row `b` of at most `BLOCK` values."""
    if len(starts) > 1 or b.shape[1] < _LONG_SEGMENT:
        return segment_sums(multiply(a, b), starts)
    # The low words are multiplied in digits of 16 bits, as floats. A sum of their products is a
    # whole number below 2^53, so it is exact in whichever order the machine adds.
    by_digits = (_digits(a[0]).swapaxes(1, 2) @ _digits(b[0])).astype(np.int64).astype(object)
    places = 1 << _DIGIT_BITS * np.arange(_DIGITS).astype(object)
    sums = from_integers(by_digits @ places @ places)
    sums[1] += a[0] @ b[1] + a[1] @ b[0]
    return sums[..., None]


def _digits(words: Words) -> NDArray[np.float64]:
    """Return the words' digits along a new last axis, the lowest first."""
    digits = np.ascontiguousarray(words, "<u8").view("<u2")
    return digits.reshape(*words.shape, _DIGITS).astype(np.float64)
