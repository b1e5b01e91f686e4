"""What a program can ask for: a sum from the sites, or a stage of work from the keepers.

A program yields a `Sum` first, and at least one `Stage` after each. When it goes on after a stage,
that stage's checks and openings have their results. They are all that anybody learns, and all that
the program can base its next request on.

A stage takes two exchanges more than the depth of what it opens. Within it, a result can be made to
depend on checks. If one of those fails, the result stays hidden from everybody, keepers included.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.secagg.calculator.sealed_array import (
    USUAL_GUARD_BITS,
    Array,
    Public,
    Sealed,
    powers_of_two,
)

T = TypeVar("T")

MOST_GUARD_BITS = 62
# A stage opens at most this many bits of one value.
OPENED_BITS = 128
# Whole numbers and simple fractions lie exactly on a multiple of the step, where the last bit of
# the arithmetic would decide their rounding. So each boundary lies lower by this share of a step.
_OFFSET = 1 / 4099


@dataclass(frozen=True)
class Part:
    """One array in a sum. A site's entries lie within ±`limit`, and are rounded to `resolution`.

    Both are moved outwards to powers of two. Every 63 bits between them take 16 bytes of upload.
    """

    shape: tuple[int, ...]
    limit: float
    resolution: float = 1


@dataclass(frozen=True, eq=False)
class Sum:
    """A request to the sites. Its totals can be used in every stage until the next sum.

    `terms` is given one site's data, and returns its array for each part: of floats, or of exact
    numbers such as `int` and `Fraction`. Only the site itself calls it.
    """

    parts: Mapping[str, Part]
    terms: Callable[[Any], Mapping[str, ArrayLike]]

    def __getitem__(self, name: str) -> Sealed:
        return Sealed.in_register(register_of_total(name), self.parts[name].shape)


@dataclass(eq=False, repr=False)
class Check:
    """A range test. Each verdict says whether all of its entries lie from 0 up to their `width`.

    Attributes
    ----------
    passed
        The verdicts, once the stage is over. All are false if a check in `only_if` failed.
    """

    value: Sealed
    width: Public
    guard_bits: int
    only_if: tuple["Check", ...]
    passed: NDArray[np.bool_]

    @property
    def all_passed(self) -> bool:
        """Whether every verdict is yes."""
        return bool(self.passed.all())


@dataclass(eq=False, repr=False)
class RoundedOpening:
    """A sealed array that is opened in whole steps.

    Attributes
    ----------
    multiples
        Each entry's number of whole steps as a Python integer, once the stage is over.
        It is 0 for an entry that stayed sealed.
    """

    value: Sealed
    step: Public
    guard_bits: int
    where: Check | None
    only_if: tuple[Check, ...]
    multiples: Array = field(init=False)

    @property
    def is_open(self) -> NDArray[np.bool_]:
        """For each entry, whether its checks let it be opened."""
        is_open = np.full(self.value.shape, all(check.all_passed for check in self.only_if))
        if self.where is not None:
            is_open &= self.where.passed
        return is_open

    @property
    def values(self) -> Public:
        """The rounded entries, with NaN for those that stayed sealed."""
        return np.where(self.is_open, self.multiples.astype(float) * self.step, np.nan)


class Stage:
    """A request to the keepers: what to check, what to open, and what to keep for later."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.openings: list[RoundedOpening] = []
        self.kept: dict[str, Sealed] = {}

    def check(
        self,
        value: Sealed,
        low: ArrayLike,
        high: ArrayLike,
        *,
        axes: int = 0,
        tolerance: float | None = None,
        only_if: Sequence[Check] = (),
    ) -> Check:
        """Open whether the entries lie between `low` and `high`, and nothing else about them.

        There is a verdict for each index into the first `axes` axes, so by default one for all.
        Nobody learns which of a verdict's entries failed, or how many. A value in the range always
        passes. One less than `tolerance` outside it may go either way, and by default that is 2^-23
        of the range. So put the ends where values do not lie, such as at 4.5 for "at least 5".
        """
        span = np.asarray(high, float) - np.asarray(low, float)
        guard_bits = USUAL_GUARD_BITS
        if tolerance is not None:
            guard_bits = guard_bits_for(span.max(), tolerance)
        # The comparison drops the last bits, which could take a value at either end outside.
        margin = np.ldexp(1.5 * span, -guard_bits)
        mantissas, exponents = np.frexp(span + 2 * margin)
        stretched = (value - low + margin) / mantissas
        width = powers_of_two(np.ldexp(1.0, exponents), stretched.shape)
        passed = np.zeros(stretched.shape[:axes], bool)
        check = Check(stretched, width, guard_bits, tuple(only_if), passed)
        self.checks.append(check)
        return check

    def open(
        self,
        value: Sealed,
        step: ArrayLike,
        *,
        limit: ArrayLike | None,
        where: Check | None = None,
        only_if: Sequence[Check] = (),
    ) -> RoundedOpening:
        """Open the entries rounded down to `step`, which is a power of two.

        The rounding is exact, so a repeat gives the same answer.
        An entry less than a 4,000th of a step below a multiple is opened as that multiple.

        An entry stays sealed unless it lies within ±`limit`, so a diverged series opens no digits.
        In place of a limit, `where` can name a check that has a verdict for each entry.
        """
        steps = powers_of_two(step, value.shape)
        if limit is not None:
            if where is not None:
                raise ValueError("an opening takes either a limit or `where`")
            high = np.asarray(limit, float)
            where = self.check(value, -high, high, axes=len(value.shape), only_if=only_if)
        if where is not None and where.passed.shape != value.shape:
            raise ValueError("`where` needs one verdict for each entry")
        shifted = value + _OFFSET * steps
        opening = RoundedOpening(shifted, steps, USUAL_GUARD_BITS, where, tuple(only_if))
        self.openings.append(opening)
        return opening

    def open_nearest(
        self, value: Sealed, step: ArrayLike, *, limit: ArrayLike, only_if: Sequence[Check] = ()
    ) -> RoundedOpening:
        """Open the entries rounded to the nearest multiple of `step`, as `open` otherwise does."""
        return self.open(value + np.asarray(step, float) / 2, step, limit=limit, only_if=only_if)

    def keep(self, name: str, value: Sealed) -> Sealed:
        """Have the keepers hold a value, and return what stands for it in later stages.

        It replaces whatever was kept under that name. It costs no exchange if it is at most one
        product deeper than what the stage opens.
        """
        self.kept[name] = value
        return Sealed.in_register(name, value.shape)


# A program that ends with a value of type T.
Program = Generator[Sum | Stage, None, T]


def guard_bits_for(width: float, tolerance: float) -> int:
    """Return how many bits a comparison needs, to be right to `tolerance` across `width`."""
    _, exponent = math.frexp(width / tolerance)
    guard_bits = max(exponent + 1, 1)
    if guard_bits > MOST_GUARD_BITS:
        raise ValueError("a comparison cannot be that fine across so wide a range")
    return guard_bits


def register_of_total(part: str) -> str:
    """Return the name under which the keepers hold one part of the latest sum."""
    return f"sum:{part}"
