"""Finding categories of two variables that hold nearly the same records.

Cross the variables, with one more row and column for the records that either leaves out::

                 left out   < 66   ≥ 66
    left out         -        0      0
    < 50             0       40      0
    [50, 65)         0       35      0
    ≥ 65             0        1     30

Link two levels if they share many records. Then "< 50" and "[50, 65)" go with "< 66", and one
record lies between the two sets. A level that has no such link goes with the one that it shares
most with. That finds the unions that ordinary studies make. It is no search of all of them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.tables import Counts


class Overlap(NamedTuple):
    """Some levels of each variable: the records in both sets, in only one, and in neither."""

    shared: int
    between: int
    outside: int

    @property
    def log_chance(self) -> float:
        """The log of a bound on the chance that two random sets of these sizes agree so well."""
        agreeing = min(self.shared, self.outside)
        # Each set has at most m + d of the n records, and the two share m.
        return 2 * _log_choices(agreeing + self.between, agreeing) - _log_choices(
            sum(self), agreeing
        )


class CrossedLevels:
    """Two variables' levels, crossed. It holds only the pairs of levels that have records."""

    def __init__(self, first: Counts, second: Counts, weights: Counts) -> None:
        width = int(second.max(initial=0)) + 2
        pairs = first * width
        pairs += second
        pairs -= MISSING * (width + 1)
        highest = pairs.max(initial=0)
        # Sorting is slow, and is needed only where there are more pairs of levels than rows.
        if highest <= len(pairs):
            held = np.arange(highest + 1)
            places = pairs
        else:
            held, places = np.unique(pairs, return_inverse=True)
        counts = np.zeros(len(held), np.int64)
        np.add.at(counts, places, weights)
        has_records = (counts > 0) & (held > 0)
        rows, columns = np.divmod(held[has_records], width)
        # The levels of both are numbered together, and 0 stands for being left out by either.
        columns = np.where(columns > 0, columns + rows.max(initial=0), 0)
        _, numbers = np.unique(np.concatenate([[0], rows, columns]), return_inverse=True)
        self._first, self._second = numbers[1:].reshape(2, -1)
        self._counts = counts[has_records]
        self._is_in_both = (self._first > 0) & (self._second > 0)
        self._level_count = int(numbers.max()) + 1

    @property
    def is_one_to_one(self) -> bool:
        """Whether the two put the records that both count in the same categories."""
        first = self._first[self._is_in_both].tolist()
        second = self._second[self._is_in_both].tolist()
        return len(first) == len(set(first)) == len(set(second))

    @property
    def keeps_order(self) -> bool:
        """Whether a record in a later category of the one is never in an earlier of the other."""
        # The pairs are sorted by the first variable's level.
        return bool((np.diff(self._second[self._is_in_both]) >= 0).all())

    def between_single_levels(self) -> Counts:
        """For each two levels that share a record, count the records in only one of them."""
        sizes = np.zeros(self._level_count, np.int64)
        np.add.at(sizes, self._first, self._counts)
        np.add.at(sizes, self._second, self._counts)
        between: Counts = sizes[self._first] + sizes[self._second] - 2 * self._counts
        return between[self._is_in_both]

    def unions(self, many: int) -> Iterator[Overlap]:
        """Yield the sets of levels that hang together by links of at least `many` records."""
        sets = self._linked_sets(many)
        first = sets[self._first]
        second = sets[self._second]
        for number in set(sets.tolist()) - {sets[0]}:
            in_first = first == number
            in_second = second == number
            if shared := int(self._counts[in_first & in_second].sum()):
                between = self._counts[in_first ^ in_second].sum()
                outside = self._counts[~in_first & ~in_second & self._is_in_both].sum()
                yield Overlap(shared, int(between), int(outside))

    def _linked_sets(self, many: int) -> Counts:
        """Return, for each level, the number of the set that it belongs to."""
        sets = np.arange(self._level_count)
        is_linked = np.zeros(self._level_count, bool)
        for pair in np.argsort(-self._counts, kind="stable"):
            ends = [self._first[pair], self._second[pair]]
            is_best_of_a_level = self._is_in_both[pair] and not is_linked[ends].all()
            if self._counts[pair] >= many or is_best_of_a_level:
                is_linked[ends] = True
                kept, merged = sets[ends]
                if kept != merged:
                    sets[sets == merged] = kept
        return sets


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
