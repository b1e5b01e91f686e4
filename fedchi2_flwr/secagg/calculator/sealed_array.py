"""A sealed array: an expression whose value nobody holds.

It is written like NumPy, and records how its value follows from others. Sums, and products with
public numbers, cost the keepers no exchange. A product of two sealed arrays costs one, and a floor
two. Work that does not depend on other work shares its exchanges:

>>> x = Sealed.in_register("x", (3, 3))
>>> (2 * x + 1).depth, (x @ x + x * x).depth, (x @ x @ x).depth
(0, 1, 2)

Every party must derive the same public numbers to the last bit. So they may come from + - * / and
square roots, but not from `exp`, `log` or a matrix product, whose last bits depend on the machine.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Public = NDArray[np.float64]
# What a keeper holds of a sealed array, or the value itself in a plain run.
Array = NDArray[Any]

# A comparison looks at this many bits below its unit, unless it needs more.
USUAL_GUARD_BITS = 24


class ArrayKind(Enum):
    """How a sealed array comes about."""

    # It is a total of the sites, or was kept from an earlier stage.
    REGISTER = 0
    CONSTANT = 1
    # Its operands' entries are moved, added or subtracted.
    REARRANGED = 2
    # Its operand is multiplied by public numbers, by element or as a matrix.
    SCALED = 3
    PRODUCT = 4
    FLOOR = 5


_EXCHANGES = {ArrayKind.PRODUCT: 1, ArrayKind.FLOOR: 2}


@dataclass(frozen=True, eq=False, repr=False)
class Sealed:
    """An array under seal.

    Attributes
    ----------
    function
        What is applied to the operands, and then to the `public` numbers if there are any.
    depth
        How many exchanges of its stage come before the keepers hold it.
    name
        For a register, which one.
    guard_bits
        For a floor, how many bits below the unit are compared.
    """

    kind: ArrayKind
    shape: tuple[int, ...]
    operands: tuple["Sealed", ...] = ()
    function: Callable[..., Any] = operator.pos
    public: Public | None = None
    depth: int = 0
    name: str = ""
    guard_bits: int = 0

    # NumPy then leaves `public * sealed` to the methods below.
    __array_ufunc__ = None

    @classmethod
    def in_register(cls, name: str, shape: tuple[int, ...]) -> "Sealed":
        """Stand for what the keepers hold under this name."""
        return cls(ArrayKind.REGISTER, shape, name=name)

    @classmethod
    def of(cls, value: "Sealed | ArrayLike") -> "Sealed":
        """Return a sealed array as it is, and public numbers as a sealed array."""
        if isinstance(value, Sealed):
            return value
        public = np.asarray(value, float)
        return cls(ArrayKind.CONSTANT, public.shape, public=public)

    @property
    def size(self) -> int:
        """The number of entries."""
        return int(np.prod(self.shape))

    @property
    def exchange_of_use(self) -> int:
        """The exchange in which the keepers work on the operands."""
        return self.depth - _EXCHANGES.get(self.kind, 0)

    @property
    def T(self) -> "Sealed":
        """The array with its last two axes swapped."""
        return self.rearranged(lambda x: np.swapaxes(x, -1, -2))

    def rearranged(self, function: Callable[[Array], Any]) -> "Sealed":
        """Apply a function that only moves, adds and subtracts entries, such as `np.cumsum`."""
        return _derived(ArrayKind.REARRANGED, function, self)

    def reshape(self, *shape: int) -> "Sealed":
        """Return the same entries in another shape."""
        return self.rearranged(lambda x: x.reshape(shape))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Sealed":
        """Repeat the entries, as NumPy would beside an array of this shape."""
        return self.rearranged(lambda x: np.broadcast_to(x, shape))

    def sum(self, axis: int | tuple[int, ...] | None = None) -> "Sealed":
        """Add up the entries along some axes, or all of them."""
        return self.rearranged(lambda x: x.sum(axis=axis))

    def diagonal(self) -> "Sealed":
        """Return the diagonal of the last two axes."""
        return self.rearranged(lambda x: np.diagonal(x, axis1=-2, axis2=-1))

    def floor(self, unit: float, guard_bits: int = USUAL_GUARD_BITS) -> "Sealed":
        """Return how many whole units each entry has, still under seal. `unit` is a power of two.

        An entry that is less than 2^-guard_bits units above a whole number may count as below it.
        """
        public = powers_of_two(unit, self.shape)
        depth = self.depth + _EXCHANGES[ArrayKind.FLOOR]
        return Sealed(
            ArrayKind.FLOOR, self.shape, (self,), public=public, depth=depth, guard_bits=guard_bits
        )

    def __getitem__(self, index: Any) -> "Sealed":
        return self.rearranged(lambda x: x[index])

    def __neg__(self) -> "Sealed":
        return self.rearranged(operator.neg)

    def __add__(self, other: "Sealed | ArrayLike") -> "Sealed":
        return _derived(ArrayKind.REARRANGED, operator.add, self, Sealed.of(other))

    def __radd__(self, other: ArrayLike) -> "Sealed":
        return self + other

    def __sub__(self, other: "Sealed | ArrayLike") -> "Sealed":
        return _derived(ArrayKind.REARRANGED, operator.sub, self, Sealed.of(other))

    def __rsub__(self, other: ArrayLike) -> "Sealed":
        return Sealed.of(other) - self

    def __mul__(self, other: "Sealed | ArrayLike") -> "Sealed":
        return _multiplied(operator.mul, self, other)

    def __rmul__(self, other: ArrayLike) -> "Sealed":
        return self * other

    def __truediv__(self, other: ArrayLike) -> "Sealed":
        return _multiplied(operator.mul, self, 1 / np.asarray(other, float))

    def __matmul__(self, other: "Sealed | ArrayLike") -> "Sealed":
        return _multiplied(operator.matmul, self, other)

    def __rmatmul__(self, other: ArrayLike) -> "Sealed":
        return _multiplied(lambda x, public: public @ x, self, other)


def concatenate(parts: Sequence[Sealed], axis: int = 0) -> Sealed:
    """Join sealed arrays along an axis that they have."""
    return _derived(ArrayKind.REARRANGED, lambda *x: np.concatenate(x, axis), *parts)


def stack(parts: Sequence[Sealed], axis: int = 0) -> Sealed:
    """Join sealed arrays of one shape along a new axis."""
    return _derived(ArrayKind.REARRANGED, lambda *x: np.stack(x, axis), *parts)


def powers_of_two(values: ArrayLike, shape: tuple[int, ...]) -> Public:
    """Return public numbers in this shape, if each is a power of two."""
    powers = np.broadcast_to(np.asarray(values, float), shape)
    mantissas, _ = np.frexp(powers)
    if (mantissas != 0.5).any():
        raise ValueError("the unit of a rounding must be a power of two")
    return powers


def power_of_two_below(values: ArrayLike) -> Public:
    """Return the greatest power of two that is at most each value."""
    _, exponents = np.frexp(np.asarray(values, float))
    return np.asarray(np.ldexp(0.5, exponents))


def _multiplied(function: Callable[..., Any], x: Sealed, y: Sealed | ArrayLike) -> Sealed:
    if isinstance(y, Sealed):
        return _derived(ArrayKind.PRODUCT, function, x, y)
    public = np.asarray(y, float)
    shape = np.shape(function(np.zeros(x.shape), np.zeros(public.shape)))
    return Sealed(ArrayKind.SCALED, shape, (x,), function, public, x.depth)


def _derived(kind: ArrayKind, function: Callable[..., Any], *operands: Sealed) -> Sealed:
    shape = np.shape(function(*(np.zeros(operand.shape) for operand in operands)))
    depth = max(operand.depth for operand in operands) + _EXCHANGES.get(kind, 0)
    return Sealed(kind, shape, operands, function, depth=depth)
