"""The classes of a rank test's histogram, and the pairs of values whose order they leave open.

Two values in one class are either tied, or in an order that the histogram does not show. To tell
which, each value has a *fingerprint* f, a hash of its digits. For the t values of a class,

    t Σ f² - (Σ f)²  =  Σ (f[i] - f[j])²  over all pairs

is 0 if they are all equal. A comparison for each class would cost too much, so the keepers make one
for each block of neighbouring classes. If it is not 0, each pair that shares a class of that block
counts as *unordered*. Classes that hold just one value, such as 0 and the median, are in no block.

Two different values have one fingerprint of b bits by a chance of 2^-b. Up to 1,023 records, b is
at least 16. It is one less for each doubling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.releases.summands.ordered.class_edges import FineClasses, classes_for, noise_at
from fedchi2_flwr.releases.summands.ordered.value_counts import GroupedValues
from fedchi2_flwr.secagg.calculator.routines import at_least
from fedchi2_flwr.secagg.calculator.sealed_array import Array, Public, Sealed, concatenate
from fedchi2_flwr.stats.tables import Counts

_BLOCKS = 256
# On each side of the median.
_LEAST_BY_QUARTILES = 1024
_MOST_BY_QUARTILES = 6144
# Those beyond the least only narrow a range, so they get just this share of a message.
_SHARE_FOR_NARROWING = 0.25
# Values on no lattice take up to about so many, so giving up a shorter lattice saves nothing.
_WITHOUT_A_LATTICE = 5500
# Keeps edges off the round numbers that values often are, where noise would split a tie.
_ODD_FACTOR = 1 + np.sqrt(3) * 2.0**-12
# Values that differ only in so many last bits are one value, as in `class_edges`.
_NOISY_BITS = 12
# Knuth's multiplicative hash: 2^64 divided by the golden ratio.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class UnorderedPairs(NamedTuple):
    """At most how many pairs of values share a class and differ."""

    # For each group, those with one value in it and one outside it.
    across: Sealed
    in_all: Sealed


@dataclass(frozen=True, eq=False)
class RankClasses:
    """Fine classes, divided further where the pooled quartiles show that most values lie.

    Attributes
    ----------
    quartiles
        Q1, the median and Q3 of all groups together, or None if they are not all opened.
    records
        The most values that there can be.
    most_classes
        How many classes a message has room for.
    """

    fine: FineClasses
    quartiles: tuple[float, float, float] | None
    records: int
    most_classes: int

    @cached_property
    def edges(self) -> Public:
        """The upper end of each class but the last."""
        if not (self.fine.precision.relative and self.quartiles):
            return self.fine.edges
        q1, median, q3 = self.quartiles
        # Half of a side's edges lie between the median and its quartile, and the rest thin out.
        room = int(_SHARE_FOR_NARROWING * self.most_classes - self.fine.size) // 2
        on_a_side = max(min(room, _MOST_BY_QUARTILES), _LEAST_BY_QUARTILES)
        places = np.arange(1, on_a_side)
        odds = _ODD_FACTOR * places / (on_a_side - places)
        spreads = [quartile - median for quartile in (q1, q3) if quartile != median]
        further = median + np.outer(spreads, odds).ravel()
        if lattice := self.fine.facts.lattice:
            further = lattice.halfway(further)
        return np.union1d(self.fine.edges, further)

    @property
    def size(self) -> int:
        """The number of classes."""
        return len(self.edges) + 1

    @cached_property
    def wide(self) -> NDArray[np.intp]:
        """The classes that can hold different values."""
        if self.fine.precision.is_exact:
            return np.arange(0)
        noise = noise_at(self.edges[1:], self.fine.precision.step or 0)
        is_wide = np.diff(self.edges) > 3 * noise + np.finfo(float).tiny
        return np.flatnonzero([True, *is_wide, True])

    @property
    def fingerprint_bits(self) -> int:
        """As many as keep t Σ f² within a comparison's reach, and within a float's."""
        return max(26 - self.records.bit_length(), 2)

    def histogram(self, own: GroupedValues) -> Counts:
        """Count a site's values by group and class."""
        counts = np.zeros((len(own.sizes), self.size), np.int64)
        np.add.at(counts, (own.groups, np.searchsorted(self.edges, own.values)), own.weights)
        return counts

    def fingerprint_sums(self, own: GroupedValues) -> Counts:
        """Return a site's Σ f and Σ f² in each wide class."""
        prints = self._fingerprints(own.values)
        terms = own.weights[:, None] * np.stack([prints, prints * prints], axis=1)
        sums = np.zeros((self.size, 2), np.int64)
        np.add.at(sums, np.searchsorted(self.edges, own.values), terms)
        return sums[self.wide].T

    def unordered_pairs(self, histogram: Sealed, fingerprint_sums: Sealed) -> UnorderedPairs:
        """Bound the pairs whose order is unknown, from the totals of all sites."""
        groups = histogram.shape[0]
        rows = concatenate([histogram[:, self.wide], fingerprint_sums]).rearranged(_in_blocks)
        # For each block, every two rows' products, added over its classes.
        products = rows[:, :-1] @ rows.rearranged(lambda own: own.swapaxes(1, 2))
        counts_by_counts = products[:, :groups, :groups]
        counts_by_squares = products[:, :groups, -1].sum(axis=1)
        squared_sums = products[:, groups, groups]

        most_scatter = self.records**2 * 4**self.fingerprint_bits
        differs = at_least(counts_by_squares - squared_sums, 0.5, most_scatter, 0.25)
        with_any = counts_by_counts.sum(axis=2)
        across = with_any - counts_by_counts.diagonal()
        values = rows[:, :groups].sum(axis=2).sum(axis=1)
        in_all = (with_any.sum(axis=1) - values) / 2
        return UnorderedPairs((differs[None] @ across)[0], (differs * in_all).sum())

    def _fingerprints(self, values: Public) -> Counts:
        if lattice := self.fine.facts.lattice:
            nearest = lattice.at(np.rint(values / lattice.step))
            values = np.where(lattice.holds(values), nearest, values)
        # Adding 0 turns -0 into 0.
        bits = (values + 0.0).view(np.uint64)
        rounded = (bits + np.uint64(2 ** (_NOISY_BITS - 1))) >> np.uint64(_NOISY_BITS)
        return ((rounded * _MULTIPLIER) >> np.uint64(64 - self.fingerprint_bits)).astype(np.int64)


def within_room(fine: FineClasses, cuts: Sequence[float], most_classes: int) -> FineClasses:
    """Give up a lattice if a class for each of its points would not fit a message."""
    if fine.size <= max(most_classes, _WITHOUT_A_LATTICE):
        return fine
    return classes_for(replace(fine.facts, lattice=None), cuts)


def _in_blocks(rows: Array) -> Array:
    """Turn rows × classes into blocks × rows × classes, with empty classes to fill the last."""
    count, classes = rows.shape
    length = -(-classes // _BLOCKS)
    filled = np.concatenate([rows, 0 * rows[:, : -classes % length]], axis=1)
    return filled.reshape(count, -1, length).swapaxes(0, 1)
