"""The public classes of a sealed histogram, and how precisely they keep the order of values.

Values that share a class count as tied. So where the values lie on a *lattice*, such as whole days
or tenths, each of its points gets a class, and ranks are exact. If there is none, or it has too
many points, classes widen with their distance from a centre, as floating-point numbers do.

Under `min_cell` nobody knows where the last few values lie: between the lattice's points, or beyond
the others. They get coarser classes of their own, so they seldom tie with any but each other.

All edges come from + - * / and powers of two, so every machine derives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.secagg.calculator.sealed_array import Public

# Enough for whole days over 44 years.
MOST_POINTS = 2**14
# Values that agree to about 12 digits are one value, as 0.1 + 0.2 and 0.3 are.
_NOISE = 2.0**-40
# Widening classes are as narrow as this many allow.
_WIDENING_CLASSES = 2_100
_NEAR_CLASSES = 16
# How many more classes each doubling has, from near 0 up to a quarter of the centre.
_PER_DOUBLING_FROM_ZERO = (*[8] * 6, *[16] * 4, *[32] * 4)
# For the few far values: how many classes each further doubling of the distance has.
_PER_FAR_DOUBLING = (256, 64, 16, 8, 4, 2, *[1] * 14)
# So many points on each side of the centre are kept apart from the few values between points.
_POINTS_KEPT_APART = 32
# Keeps edges off the round numbers that values often are, where noise would split a tie.
_ODD_FACTOR = 1 + math.sqrt(2) * 2.0**-24


class Lattice(NamedTuple):
    """The multiples of `size` / `parts`. Dividing last gives 3 / 10 the very bits of 0.3."""

    size: float
    parts: float = 1

    @property
    def step(self) -> float:
        """The distance between two neighbouring points."""
        return self.size / self.parts

    def at(self, places: ArrayLike) -> Public:
        """Return the values that lie so many steps from 0."""
        return np.asarray(np.asarray(places, float) * self.size / self.parts)

    def holds(self, values: Public) -> NDArray[np.bool_]:
        """Say for each value whether it is a point, but for noise."""
        nearest = self.at(np.rint(values / self.step))
        return np.asarray(np.abs(values - nearest) <= noise_at(nearest, self.step))

    def halfway(self, values: Public) -> Public:
        """Move each value to the middle between the points on either side of it."""
        return self.at(np.floor(values / self.step) + 0.5)


@dataclass(frozen=True)
class RoughFacts:
    """What was opened about some values. Each fact holds for all but at most `few` of them.

    Attributes
    ----------
    near, far
        Powers of two. The values that are not at the centre lie between these distances from it.
    """

    centre: float
    near: float
    far: float
    lattice: Lattice | None
    has_negatives: bool
    few: int

    @property
    def low(self) -> float:
        """A value that at most `few` lie below."""
        low = self.centre - self.far
        if self.has_negatives or self.centre < 0:
            return low
        return max(low, 0.0)

    @property
    def high(self) -> float:
        """A value that at most `few` lie above."""
        return self.centre + self.far


@dataclass(frozen=True)
class ClassPrecision:
    """Which different values may count as tied.

    From `low` to `high`, two values share a class only if they differ by less than `absolute` plus
    `relative` times the distance of either from the `centre`. At most `few` values lie beyond each
    end. Those may tie with each other however much they differ, but not otherwise with the rest.

    Attributes
    ----------
    step
        The step of the lattice that all but at most `few` values lie on, or None.
    """

    step: float | None
    relative: float
    absolute: float
    centre: float
    low: float
    high: float
    few: int

    @property
    def is_exact(self) -> bool:
        """Whether no two different values can count as tied."""
        return not self.relative and not self.few

    def words(self, noun: str = "values") -> str:
        """Return the precision as one sentence, about "values" or "times"."""
        subject = noun.capitalize()
        far = f"at most {self.few} past each end of the range {self.low:.10g} to {self.high:.10g}"
        if self.relative:
            rule = f"{subject} count as tied only if they differ by less than {self._width()}"
            return f"{rule}, or are among {far}." if self.few else f"{rule}."
        if not self.few:
            return f"{subject} are ordered exactly, in steps of {self.step:g}."
        usual = "whole numbers" if self.step == 1 else f"multiples of {self.step:g}"
        return (
            f"{subject} are ordered exactly, but any unusual ones may count as tied: at most "
            f"{self.few} that are not {usual}, and {far}."
        )

    def _width(self) -> str:
        distance = f"their distance from {self.centre:.10g}" if self.centre else "their size"
        share = f"1/{1 / self.relative:.0f} of {distance}"
        if not self.absolute:
            return share
        return f"{share} plus {self.absolute:g}"


@dataclass(frozen=True, eq=False)
class FineClasses:
    """Classes that cover all numbers, in rising order.

    Attributes
    ----------
    edges
        The upper end of each class but the last. It belongs to the class.
    values
        A value in each class: its cut or its point of the lattice, or else about its middle.
    """

    edges: Public
    values: Public
    precision: ClassPrecision
    facts: RoughFacts

    @property
    def size(self) -> int:
        """The number of classes."""
        return len(self.values)

    @property
    def scale(self) -> float:
        """A value that all but the few far ones lie below. For times, it is a power of two."""
        return self.precision.high

    @property
    def is_wide(self) -> NDArray[np.bool_]:
        """For each class, whether it has room for two of the usual values."""
        step = self.precision.step or 0
        room = 1.01 * step + 3 * noise_at(self.edges[1:], step) + np.finfo(float).tiny
        return np.array([True, *(np.diff(self.edges) > room), True])

    def with_cuts(self, cuts: Sequence[float]) -> "FineClasses":
        """Return the classes for the same values, with these cuts in place of any earlier ones."""
        return classes_for(self.facts, cuts)

    def of(self, values: ArrayLike) -> NDArray[np.intp]:
        """Return the class of each value."""
        return np.asarray(np.searchsorted(self.edges, values))

    def below(self, cut: float) -> int:
        """Return how many classes lie at or below one of the cuts."""
        return int(self.of(cut)) + 1

    def before(self, cut: float) -> int:
        """Return how many classes lie strictly below one of the cuts."""
        return int(self.of(cut))


def classes_for(facts: RoughFacts, cuts: Sequence[float] = ()) -> FineClasses:
    """Return the classes for such values. The centre, 0 and each cut are classes by themselves."""
    lattice = facts.lattice
    if lattice and (facts.high - facts.low) / lattice.step <= MOST_POINTS:
        relative = 0.0
        edges = _around_each_point(facts, lattice)
    else:
        relative, edges = _finest_widening(facts)
    points = np.array([0.0, facts.centre, *cuts])
    absolute = 0.0
    if facts.few:
        edges = np.concatenate([edges, _for_far_values(facts)])
        if relative:
            absolute += facts.near / _NEAR_CLASSES * _ODD_FACTOR
        if lattice:
            absolute += lattice.step
            points = np.concatenate([points, _points_kept_apart(facts, lattice)])

    step = lattice.step if lattice else None
    precision = ClassPrecision(
        step, relative, absolute, facts.centre, facts.low, facts.high, facts.few
    )
    return _with_points(edges, np.unique(points), facts, precision)


def noise_at(values: ArrayLike, step: float) -> Public:
    """Return how far rounding errors may have moved values. At 0, only a lattice's step tells."""
    return np.asarray(_NOISE * np.maximum(np.abs(values), min(step, 1.0)))


def _around_each_point(facts: RoughFacts, lattice: Lattice) -> Public:
    first = np.floor(facts.low / lattice.step)
    last = np.ceil(facts.high / lattice.step)
    return lattice.at(np.arange(first, last + 2) - 0.5)


def _finest_widening(facts: RoughFacts) -> tuple[float, Public]:
    """Return the least relative width that not too many classes give, and their edges."""
    doublings = math.frexp(facts.far)[1] - math.frexp(facts.near)[1]
    per_doubling = 1
    edges = _widening(facts, doublings, per_doubling)
    while 2 * per_doubling < _WIDENING_CLASSES:
        finer = _widening(facts, doublings, 2 * per_doubling)
        if len(finer) > _WIDENING_CLASSES:
            break
        per_doubling *= 2
        edges = finer
    if facts.low == 0 < facts.centre:
        edges = np.concatenate([edges, _towards_zero(facts)])
    return 1 / per_doubling, edges


def _widening(facts: RoughFacts, doublings: int, per_doubling: int) -> Public:
    """Return edges that divide each doubling of the distance from the centre evenly."""
    nearest = np.arange(1, _NEAR_CLASSES + 1) / _NEAR_CLASSES
    further = _doublings([per_doubling] * doublings)
    distances = facts.near * _ODD_FACTOR * np.concatenate([nearest, further])
    edges = np.concatenate([facts.centre - distances, facts.centre + distances])
    if facts.low == 0:
        edges = edges[edges > 0]
    if facts.lattice is None:
        return edges
    # A class without a point of the lattice would be empty, or nearly so.
    ends = [facts.low - facts.lattice.step, facts.high + facts.lattice.step]
    return np.unique(facts.lattice.halfway(np.concatenate([edges, ends])))


def _towards_zero(facts: RoughFacts) -> Public:
    """Skewed values crowd near 0, where classes that widen from the centre are at their widest."""
    least = np.ldexp(facts.centre, -len(_PER_DOUBLING_FROM_ZERO) - 2)
    edges = least * _ODD_FACTOR * _doublings(_PER_DOUBLING_FROM_ZERO)
    return facts.lattice.halfway(edges) if facts.lattice else np.asarray(edges)


def _doublings(class_counts: Sequence[int]) -> Public:
    """Return edges above 1: so many up to 2, so many more up to 4, and so on."""
    return np.concatenate(
        [
            np.ldexp(1 + np.arange(1, count + 1) / count, doubling)
            for doubling, count in enumerate(class_counts)
        ]
    )


def _for_far_values(facts: RoughFacts) -> Public:
    beyond = facts.far * (_doublings(_PER_FAR_DOUBLING) * _ODD_FACTOR - 1)
    edges = facts.high + beyond
    # Values that start from 0 are mostly times. If not, their few negative ones share one class.
    is_from_zero = facts.centre == facts.low == 0
    if not is_from_zero:
        edges = np.concatenate([facts.low - beyond, edges])
    return facts.lattice.halfway(edges) if facts.lattice else edges


def _points_kept_apart(facts: RoughFacts, lattice: Lattice) -> Public:
    """Near the centre most values lie, and half a step matters most, as half a day does to 0."""
    steps = np.arange(-_POINTS_KEPT_APART, _POINTS_KEPT_APART + 1)
    points = lattice.at(np.rint(facts.centre / lattice.step) + steps)
    return np.asarray(points[(points >= facts.low) & (points <= facts.high)])


def _with_points(
    edges: Public, points: Public, facts: RoughFacts, precision: ClassPrecision
) -> FineClasses:
    """Give each point a class that is only as wide as noise, and find a value for every class."""
    lattice = facts.lattice
    noise = noise_at(points, lattice.step if lattice else 0)
    starts = np.nextafter(points - noise, -np.inf)
    ends = points + noise
    edges = np.unique(np.concatenate([edges, starts, ends]))
    is_inside_a_point = np.searchsorted(starts, edges) > np.searchsorted(ends, edges, "right")
    edges = edges[~is_inside_a_point]

    lower = np.concatenate([edges[:1], edges])
    upper = np.concatenate([edges, [np.nextafter(edges[-1], np.inf)]])
    values = lower / 2 + upper / 2
    values[[0, -1]] = upper[[0, -1]]
    if lattice:
        nearest = lattice.at(np.rint(values / lattice.step))
        is_inside = np.searchsorted(edges, nearest) == np.arange(len(values))
        values = np.where(is_inside, nearest, values)
    values[np.searchsorted(edges, points)] = points
    return FineClasses(edges, values, precision, facts)
