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

from fedchi2_flwr.secagg.calculator.sealed_array import Public, power_of_two_below

# Enough for whole days over 44 years.
MOST_POINTS = 2**14
# Values that agree to about 12 digits are one value, as 0.1 + 0.2 and 0.3 are.
NOISE = 2.0**-40

_WIDENING_CLASSES = 2**11
_LEAST_PER_DOUBLING = 16
# For the few far values: how many classes each further doubling of the distance has.
_PER_FAR_DOUBLING = (64, 32, 16, 8, 4, 2, *[1] * 14)
_NEAR_CLASSES = 16
_CLASSES_BETWEEN_POINTS = 64
# Keeps edges off the round numbers that values often are, where noise would split a tie.
ODD_FACTOR = 1 + math.sqrt(2) * 2.0**-24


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


@dataclass(frozen=True)
class ClassPrecision:
    """Which different values may count as tied.

    Attributes
    ----------
    step
        The step of the lattice that the values lie on, or None.
    relative
        Values may tie if they differ by less than this share of their distance from the `centre`.
        It is 0 if each point of the lattice has its own class.
    few
        At most this many values of each kind are ordered more roughly: those off the lattice, those
        nearer to the centre than `near`, and those outside `low` to `high`.
    """

    step: float | None
    relative: float
    centre: float
    near: float
    low: float
    high: float
    few: int

    @property
    def is_exact(self) -> bool:
        """Whether no two different values can count as tied."""
        return not self.relative and not self.few

    def words(self, noun: str = "values") -> str:
        """Return the precision as whole sentences, about "values" or "times"."""
        if self.relative:
            distance = f"their distance from {self.centre:g}" if self.centre else "their size"
            rule = (
                f"{noun.capitalize()} may count as tied if they differ by less than "
                f"1/{1 / self.relative:.0f} of {distance}."
            )
        else:
            rule = f"{noun.capitalize()} are ordered exactly, in steps of {self.step:g}."
        if not self.few:
            return rule
        return f"{rule} Up to {self.few} unusual {noun} may be ordered more roughly."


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
    low = facts.centre - facts.far
    high = facts.centre + facts.far
    if not facts.has_negatives:
        low = max(low, 0.0)

    if lattice and (high - low) / lattice.step <= MOST_POINTS:
        relative = 0.0
        places = np.arange(np.floor(low / lattice.step) - 1, np.ceil(high / lattice.step) + 1)
        edges = lattice.at(places + 0.5)
    else:
        relative, edges = _widening(facts, low)
    if facts.few:
        edges = np.concatenate([edges, _for_far_values(facts, low, high)])
    points = np.array([0.0, facts.centre, *cuts])
    if lattice:
        edges = lattice.at(np.floor(edges / lattice.step) + 0.5)
    if lattice and facts.few:
        points = np.concatenate([points, _points_near_centre(facts, lattice, low, high)])

    step = lattice.step if lattice else None
    precision = ClassPrecision(step, relative, facts.centre, facts.near, low, high, facts.few)
    return _with_points(edges, np.unique(points), facts, precision)


def noise_at(values: ArrayLike, step: float) -> Public:
    """Return how far rounding errors may have moved values. At 0, only a lattice's step tells."""
    return np.asarray(NOISE * np.maximum(np.abs(values), min(step, 1.0)))


def _widening(facts: RoughFacts, low: float) -> tuple[float, Public]:
    """Return a relative width, and edges that divide each doubling of the distance evenly."""
    doublings = math.frexp(facts.far)[1] - math.frexp(facts.near)[1]
    sides = 2 if low < facts.centre else 1
    affordable = int(power_of_two_below(_WIDENING_CLASSES / (sides * doublings)))
    per_doubling = max(affordable, _LEAST_PER_DOUBLING)
    nearest = np.arange(1, _NEAR_CLASSES + 1) / _NEAR_CLASSES
    distances = facts.near * np.concatenate([nearest, _doublings([per_doubling] * doublings)])
    distances *= ODD_FACTOR
    edges = np.concatenate([facts.centre - distances, facts.centre + distances])
    return 1 / per_doubling, edges if facts.has_negatives else edges[edges > 0]


def _doublings(class_counts: Sequence[int]) -> Public:
    """Return edges above 1: so many up to 2, so many more up to 4, and so on."""
    return np.concatenate(
        [
            np.ldexp(1 + np.arange(1, count + 1) / count, doubling)
            for doubling, count in enumerate(class_counts)
        ]
    )


def _for_far_values(facts: RoughFacts, low: float, high: float) -> Public:
    beyond = facts.far * (_doublings(_PER_FAR_DOUBLING) * ODD_FACTOR - 1)
    if low == facts.centre == 0:
        return high + beyond
    return np.concatenate([low - beyond, high + beyond])


def _points_near_centre(facts: RoughFacts, lattice: Lattice, low: float, high: float) -> Public:
    """Return the points that are kept apart from values just beside them."""
    reach = _CLASSES_BETWEEN_POINTS // 2
    places = np.rint(facts.centre / lattice.step) + np.arange(-reach, reach + 1)
    points = lattice.at(places)
    return np.asarray(points[(points >= low) & (points <= high)])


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
