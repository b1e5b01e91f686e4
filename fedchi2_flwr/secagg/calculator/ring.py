"""How a real number is split between two keepers, and the bounds on its size and error.

A number x is the integer round(x · 2^96), modulo 2^384. Keepers a and b each hold a *half*, and the
two halves add up to that integer. Either half alone says nothing of x.

A product has 192 bits of fraction, so each keeper drops the last 96 of its half, a rounding down
and b rounding up. That is the method of Mohassel and Zhang, "SecureML: A System for Scalable
Privacy-Preserving Machine Learning". It goes wrong only if the random half lies so close to the end
of the ring that the value carries it over.

=========================  =================================================================
Sums                       are exact.
A product                  is off by less than 2^-96.
A product of size 2^s      goes wrong with probability 2^(s - 192), and is then about 2^192.
                           Programs keep s below 152, and nearly always below 64.
A total of n sites         is exact, but for each site's rounding to the part's resolution.
                           Each of its limbs goes wrong with probability n · 2^-65.
=========================  =================================================================

A product beyond 2^192 wraps around. A program must rule that out by the limits of its parts, except
in a series that diverges, whose result then looks random, and so fails any check on its range.

Sites upload modulo 2^128, like any sealed sum. So a site cuts a long value into *limbs* of 63 bits,
whose totals are far from wrapping. A site refuses a value beyond its part's limit, and never clips.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from itertools import repeat
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.errors import Fault, MessageError, RecordsError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator.program import Part
from fedchi2_flwr.secagg.calculator.sealed_array import Array, Public
from fedchi2_flwr.secagg.primitives import mask_stream
from fedchi2_flwr.secagg.wide import Words

BITS = 384
FRACTION_BITS = 96
BYTES = BITS // 8

_BYTE_ORDER: Literal["little"] = "little"
_MASK = 2**BITS - 1
_LIMB_BITS = 63
_LIMB_MASK = 2**_LIMB_BITS - 1
_SEALED_MASK = 2**128 - 1
# What a matrix product in digits costs, measured in products of Python's integers.
_TERMS_FOR_SETTING_OUT = 3000
_TERMS_FOR_AN_ENTRY = 2

_as_integers = np.frompyfunc(int, 1, 1)


def reduced(integers: ArrayLike) -> Array:
    """Return an array of Python integers modulo 2^384."""
    return np.asarray(np.asarray(integers, object) & _MASK, object)


def integers_of(public: Public, fraction_bits: int = FRACTION_BITS) -> Array:
    """Return public numbers as signed Python integers, in units of 2^-fraction_bits."""
    return np.asarray(_as_integers(np.rint(np.ldexp(public, fraction_bits))), object)


def product(function: Callable[[Array, Array], Any], x: Array, y: Array) -> Array:
    """Multiply two arrays by element or as matrices, as `function` says."""
    if function is operator.matmul and _is_worth_digits(x, y):
        return _matrix_product(reduced(x), reduced(y))
    return reduced(function(reduced(x), reduced(y)))


def truncated(half: Array, is_a: bool) -> Array:
    """Drop the bits of fraction that a product has too many."""
    if is_a:
        return np.asarray(reduced(half) >> FRACTION_BITS, object)
    return reduced(-(reduced(-half) >> FRACTION_BITS))


def lifted(half: Array, is_a: bool) -> Array:
    """Turn a half modulo 2^128 into a whole number, so that both add up to a small value itself."""
    if is_a:
        return np.asarray(half & _SEALED_MASK, object)
    return np.asarray(-(-half & _SEALED_MASK), object)


def uniform(key: bytes, shape: tuple[int, ...]) -> Array:
    """Expand a key to uniformly random elements."""
    return from_bytes(mask_stream(key).update(bytes(BYTES * math.prod(shape))), shape)


def to_bytes(elements: Array) -> bytes:
    """Return reduced elements as little-endian integers of 48 bytes."""
    return b"".join([element.to_bytes(BYTES, _BYTE_ORDER) for element in elements.flat])


def from_bytes(data: bytes, shape: tuple[int, ...]) -> Array:
    """Read what `to_bytes` wrote, or raise MessageError if its length does not fit."""
    if len(data) != BYTES * math.prod(shape):
        raise MessageError("the keepers disagree about what is calculated")
    # Keepers spend most of their time here, so no step of the loop runs in Python.
    pieces = np.frombuffer(data, f"V{BYTES}").tolist()
    elements = map(int.from_bytes, pieces, repeat(_BYTE_ORDER))
    return np.fromiter(elements, object, len(pieces)).reshape(shape)


def length_of(part: Part) -> int:
    """Return how many sealed values a part takes in an upload."""
    return _limb_count(part) * math.prod(part.shape)


def in_limbs(values: ArrayLike, part: Part) -> Words:
    """Return a site's array for one part: all lowest limbs, then all next ones, and so on."""
    array = np.asarray(values)
    if array.shape != part.shape:
        raise ValueError("a site's terms do not have the shape of their part")
    flat = array.reshape(-1)
    if not np.all(np.abs(flat) <= part.limit):
        raise RecordsError(Fault.BOUND)
    fraction_bits = _fraction_bits(part)
    if flat.dtype.kind == "f":
        units = integers_of(flat, fraction_bits)
    else:
        scale = Fraction(2) ** fraction_bits
        units = np.array([round(Fraction(value) * scale) for value in flat.tolist()], object)
    top = _limb_count(part) - 1
    limbs = [(units >> (_LIMB_BITS * place)) & _LIMB_MASK for place in range(top)]
    # Only the top limb has a sign.
    limbs.append(units >> (_LIMB_BITS * top))
    return wide.from_integers(np.concatenate(limbs))


def from_limbs(limbs: Array, part: Part) -> Array:
    """Return a part in units of 2^-96, from whole numbers for its limbs. It is linear in them."""
    rows = limbs.reshape(_limb_count(part), -1)
    units = sum(row << (_LIMB_BITS * place) for place, row in enumerate(rows))
    return np.asarray(units << (FRACTION_BITS - _fraction_bits(part)), object).reshape(part.shape)


def _is_worth_digits(x: Array, y: Array) -> bool:
    """Say whether a matrix product has so many terms that it repays cutting the entries up."""
    if min(x.ndim, y.ndim) < 2:
        return False
    terms: int = max(x.size * y.shape[-1], y.size * x.shape[-2])
    return terms > _TERMS_FOR_SETTING_OUT + _TERMS_FOR_AN_ENTRY * (x.size + y.size)


def _matrix_product(x: Array, y: Array) -> Array:
    """Multiply matrices by long multiplication, in digits of 16 bits.

    Products of digits are added up as floats, which is far faster than with Python's integers. It
    is exact while each sum stays below 2^53, and so for up to 87,000 columns.
    """
    x_digits = _digits(x)
    y_digits = _digits(y)
    digits = []
    carry = np.zeros((), np.int64)
    for place in range(len(x_digits)):
        column = sum(x_digits[own] @ y_digits[place - own] for own in range(place + 1))
        carry = carry + np.asarray(column, np.int64)
        digits.append(carry.astype("<u2"))
        carry = carry >> 16
    return from_bytes(np.stack(digits, axis=-1).tobytes(), carry.shape)


def _digits(elements: Array) -> Public:
    digits = np.frombuffer(to_bytes(elements), "<u2").reshape(*elements.shape, -1)
    return np.ascontiguousarray(np.moveaxis(digits, -1, 0), float)


def _fraction_bits(part: Part) -> int:
    _, exponent = math.frexp(part.resolution)
    return min(1 - exponent, FRACTION_BITS)


def _limb_count(part: Part) -> int:
    _, whole_bits = math.frexp(part.limit)
    return max(math.ceil((whole_bits + _fraction_bits(part)) / _LIMB_BITS), 1)
