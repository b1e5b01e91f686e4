"""Work that several programs share, made of the calculator's few operations.

Inverses
--------
To divide by a matrix M whose eigenvalues lie between two public bounds, multiply both M and the
right-hand side by a - b M, again and again. Each time the eigenvalues move closer to 1, so M ends
as the identity, and the right-hand side as the quotient. With a = 2 and b = 1 this is the series
(1 + e)(1 + e²)(1 + e⁴)… for e = 1 - M. Here a and b are chosen from the bounds, as in Pan and
Schreiber, "An Improved Newton Iteration for the Generalized Inverse of a Matrix, with
Applications". That takes half as many products: each narrows a wide ratio of bounds fourfold.

>>> [len(_factors(1 / ratio, 1, error=1e-4)) for ratio in (1.01, 4, 1e3, 1e9)]
[1, 4, 8, 18]

An eigenvalue below its bound leaves the quotient too small. One above it makes the series diverge.
`solve` returns what is needed to check for both.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.secagg.calculator.program import (
    Check,
    Program,
    RoundedOpening,
    Stage,
    Sum,
    guard_bits_for,
)
from fedchi2_flwr.secagg.calculator.sealed_array import (
    Public,
    Sealed,
    concatenate,
    power_of_two_below,
    stack,
)

T = TypeVar("T")

# Keeps an end of a range away from the simple fractions that values often are.
_ODD_FACTOR = 1.0007


class Solved(NamedTuple):
    """A quotient M⁻¹ B as far as the series got, and how far that is.

    The `residual` is I - Y M, where Y is the approximate inverse that was applied. Its eigenvalues
    are the quotient's relative errors. They are squares, so the trace is at least the largest.
    """

    quotient: Sealed
    residual: Sealed

    @property
    def error(self) -> Sealed:
        """A bound on the quotient's relative error, for each matrix."""
        return self.residual.diagonal().sum(axis=-1)


def solve(matrix: Sealed, right: Sealed, low: float, high: float, error: float) -> Solved:
    """Divide `right` by a matrix, or by each of a stack, whose eigenvalues are real.

    If they lie from `low` to `high`, each relative error is at most `error`.
    """
    size = matrix.shape[-1]
    identity = np.eye(size)
    both = concatenate([matrix, right], axis=-1)
    for constant, slope in _factors(low, high, error):
        both = (constant * identity - slope * both[..., :size]) @ both
    return Solved(both[..., size:], identity - both[..., :size])


def reciprocal(values: Sealed, low: float, high: float, error: float = 1e-12) -> Sealed:
    """Return 1 / value for each entry from `low` to `high`, to a relative `error`.

    An entry of 0 gives a number that means nothing and is at most about 100 / `low`.
    """
    (constant, slope), *others = _factors(low, high, error)
    quotients = factor = constant - slope * values
    if not others:
        return quotients
    *middle, (last_constant, last_slope) = others
    # In one product with both the values and the quotients, a factor is masked only once.
    both = stack([factor * values, quotients])
    for constant, slope in middle:
        both = (constant - slope * both[0]) * both
    return (last_constant - last_slope * both[0]) * both[1]


def inverse_root(values: Sealed, low: float, high: float, error: float = 1e-13) -> Sealed:
    """Return 1 / √value for each entry from `low` to `high`, to a relative `error` above 1e-15.

    As in `reciprocal`, factors take each value to 1. Here it is multiplied by the square of each,
    so a factor takes two exchanges.
    """
    quotients = Sealed.of(np.ones(values.shape))
    least, most = math.sqrt(low), math.sqrt(high)
    while True:
        # The cubic s (a - b s²) takes both bounds of the root s to one value, and its peak to 1.
        peak = math.sqrt((least * least + least * most + most * most) / 3)
        constant, slope = 1.5 / peak, 0.5 / (peak * peak * peak)
        factor = constant - slope * values
        values = (factor * factor) * values
        quotients = factor * quotients
        least, most = least * (constant - slope * least * least), 1.0
        if 1 - least <= error:
            return quotients


def at_least(values: Sealed, least: ArrayLike, limit: float, tolerance: float) -> Sealed:
    """Return a sealed 1 for each entry that is at least `least`, and otherwise a sealed 0.

    The entries must lie within `limit` of `least`. One within `tolerance` of it may go either way.
    """
    unit = 2 * float(power_of_two_below(limit))
    return (values - least).floor(unit, guard_bits_for(unit, tolerance)) + 1


def check_not_small(
    stage: Stage,
    counts: Sealed,
    min_cell: int,
    most: int,
    *,
    axes: int = 0,
    only_if: Sequence[Check] = (),
) -> Check:
    """Check that no count lies from 1 to `min_cell` - 1. None may exceed `most`, nor that 10^8.

    A site can cap each of its counts at `min_cell` beforehand. That changes no verdict.
    """
    # Among whole numbers, this is negative for the small ones only.
    product = counts * (counts - min_cell)
    return stage.check(product, -0.5, most**2 + 0.5, axes=axes, tolerance=0.25, only_if=only_if)


@dataclass(frozen=True, eq=False)
class SignificantDigits:
    """Positive values that were opened to a relative precision, whatever their size."""

    _by_size: RoundedOpening

    @property
    def values(self) -> Public:
        """The values, with NaN for those that stayed sealed. One that is too small may be 0."""
        opening = self._by_size
        midpoints = np.where(opening.multiples == 0, 0, opening.values + opening.step / 2)
        return at_finest(np.where(opening.is_open, midpoints, np.nan), opening.is_open)


def open_significant(
    stage: Stage, values: Sealed, bits: int, low: float, high: float, only_if: Sequence[Check] = ()
) -> SignificantDigits:
    """Open each value from `low` to `high` to within 2^-`bits` of itself, or up to 4 times finer.

    It is opened once for each power of four that it lies below, with a step to suit that power.
    The coarser openings follow from the finest.
    """
    sizes = powers_of_four(low, high)
    repeated = values[..., None].broadcast_to((*values.shape, len(sizes)))
    fits = check_sizes(stage, values, sizes, only_if)
    steps = np.ldexp(sizes, -(bits + 1))
    return SignificantDigits(stage.open(repeated, steps, limit=None, where=fits))


def check_sizes(stage: Stage, values: Sealed, sizes: Public, only_if: Sequence[Check]) -> Check:
    """Open, for each value and each of the `sizes`, whether the value is smaller in magnitude."""
    ends = _ODD_FACTOR * sizes
    axes = len(values.shape) + 1
    return stage.check(values[..., None], -ends, ends, axes=axes, only_if=only_if)


def powers_of_four(low: float, high: float) -> Public:
    """Return the powers of four from the first above `low` to the first above `high`."""
    first, last = (math.ceil(math.frexp(end)[1] / 2) for end in (low, high))
    return np.asarray(np.ldexp(1.0, 2 * np.arange(first, last + 1)))


def at_finest(by_size: Public, fits: ArrayLike) -> Public:
    """Pick from the last axis the entry for the least size that each value fits, or the first."""
    finest = np.argmax(fits, axis=-1)
    return np.take_along_axis(by_size, np.expand_dims(finest, -1), axis=-1)[..., 0]


def side_by_side(programs: Sequence[Program[T]]) -> Program[list[T]]:
    """Run programs as one, so that they share their sums and exchanges, and list their outcomes.

    No two may use one name for a part or for what they keep. While any has a stage, the others'
    sums wait.
    """
    requests: dict[int, Sum | Stage] = {}
    outcomes: dict[int, T] = {}
    served: Collection[int] = range(len(programs))
    while True:
        for number in served:
            try:
                requests[number] = next(programs[number])
            except StopIteration as finished:
                requests.pop(number, None)
                outcomes[number] = finished.value
        if not requests:
            return [outcomes[number] for number in range(len(programs))]
        stages = {number: ask for number, ask in requests.items() if isinstance(ask, Stage)}
        sums = {number: ask for number, ask in requests.items() if isinstance(ask, Sum)}
        served = stages or sums
        yield _joint_stage(stages.values()) if stages else _joint_sum(list(sums.values()))


def _joint_stage(stages: Iterable[Stage]) -> Stage:
    joint = Stage()
    for stage in stages:
        joint.checks += stage.checks
        joint.openings += stage.openings
        joint.kept |= stage.kept
    return joint


def _joint_sum(sums: Sequence[Sum]) -> Sum:
    def terms(site: object) -> dict[str, ArrayLike]:
        return {name: values for own in sums for name, values in own.terms(site).items()}

    return Sum({name: part for own in sums for name, part in own.parts.items()}, terms)


def _factors(low: float, high: float, error: float) -> list[tuple[float, float]]:
    """Return a and b for each factor a - b M of the series."""
    factors = []
    while ((high - low) / (high + low)) ** 2 > error:
        # The parabola x (a - b x) takes both bounds to one value, and its peak to 1.
        middle = (low + high) / 2
        factors.append((2 / middle, 1 / (middle * middle)))
        low, high = low * high / (middle * middle), 1.0
    middle = (low + high) / 2
    return [*factors, (2 / middle, 1 / (middle * middle))]
