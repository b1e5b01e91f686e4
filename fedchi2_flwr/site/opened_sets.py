"""The sets of records whose sizes a table opens, and a quick way to see which are unrelated.

A table counts its records by level. A row of a Table 1 also counts those that lack a value, since
its groups' sizes are open. A numeric row counts those that have one, and if it has few different
numbers, their sums amount to a count of each: the mean of a 0/1 column is the share of ones.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.related_numbers import AGREEING_PER_EXCEPTION
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts

_LEFT_OUT, _LACKS_A_VALUE, _FIRST_LEVEL = range(3)
# Enough for a stage or a grade. Two sums say little about the counts of more values than this.
_MOST_VALUES = 6
_SAMPLED_ROWS = 2000
# A `Sieve` looks at so many rows of each set, and at so many sets of each other side.
_ROWS_OF_A_SET = 100
_LARGEST_SETS = 4


class Sample(NamedTuple):
    """The first `rows` of a set, and how many `records` the whole set has."""

    rows: Counts
    records: int


class OpenedSets:
    """The set that each row is in, by one `side` of a `table`."""

    def __init__(self, table: CountedTable, side: Side) -> None:
        self._table = table
        self._stride = max(1, len(side.levels) // _SAMPLED_ROWS)
        is_in_a_set = table.is_in_a_group if side is table.rows else table.is_counted
        levels = self._levels_or_values(side)
        self._set_count = int(levels.max(initial=0)) + _FIRST_LEVEL + 1
        # Most of the time would go into fresh memory, so a row takes one byte where that will do.
        self._sets = levels.astype(np.min_scalar_type(-self._set_count))
        self._sets += _FIRST_LEVEL
        self._sets *= is_in_a_set

    @property
    def all_sets(self) -> Counts:
        """Each row's set, or MISSING if it is in none."""
        return self._sets.astype(np.int64) + MISSING

    @property
    def sets_of_values(self) -> Counts:
        """Each row's set, or MISSING if it is in none or lacks a value."""
        return np.maximum(self._sets.astype(np.int64) - _FIRST_LEVEL, MISSING)

    @cached_property
    def samples(self) -> list[Sample]:
        """A sample of each set of values that has records, with the largest set first."""
        sizes = np.bincount(self._sets, self._table.subgroup)[_FIRST_LEVEL:]
        rows_in_each = np.bincount(self._sets)
        starts = (rows_in_each.cumsum() - rows_in_each)[_FIRST_LEVEL:]
        lengths = np.minimum(rows_in_each[_FIRST_LEVEL:], _ROWS_OF_A_SET)
        by_set = np.argsort(self._sets, kind="stable")
        return [
            Sample(by_set[starts[place] :][: lengths[place]].copy(), int(sizes[place]))
            for place in np.argsort(-sizes, kind="stable")
            if sizes[place]
        ]

    def in_largest_sets(self, rows: Counts) -> Truths:
        """Say of each of these rows whether it is in each of the sets that most of them are in."""
        sets = self._sets[rows]
        sizes = np.bincount(sets, minlength=_LARGEST_SETS)
        is_in: Truths = sets[:, None] == np.argsort(-sizes)[:_LARGEST_SETS]
        return is_in

    def _levels_or_values(self, side: Side) -> Counts:
        if side.numbers is None:
            return side.levels
        is_counted = self._table.is_counted
        for rows in (slice(None, None, self._stride), slice(None)):
            values = np.unique(side.numbers[rows][is_counted[rows]])
            if len(values) > _MOST_VALUES:
                return side.levels
        return np.where(is_counted, np.searchsorted(values, side.numbers), MISSING)


class Sieve:
    """Drops the pairs that cannot be related, a thousand at a time, since a screen has millions.

    An equation parts one table's sets into two lots, and the other's likewise, with few records in
    the first lot of one and the second of the other. Take the largest set of the one, and any set
    of its other lot. Each set of the other table is at odds with one of these two. So the lesser of
    the two counts that it shares with them are all exceptions::

                    x    y    z
        largest    50   30    2
        another     0    1   40        at least 0 + 1 + 2 exceptions

    A sample of the rows, or of the other's sets, can only lower that bound. So a no is certain.
    """

    def __init__(self, hidden: Sequence[OpenedSets], opened: Sequence[OpenedSets]) -> None:
        sampled = [sample.rows for sets in hidden for sample in sets.samples]
        self._rows = np.unique(np.concatenate([np.zeros(0, np.int64), *sampled]))
        by_side = np.array([sets.in_largest_sets(self._rows) for sets in opened])
        # The axes are the rows, the largest sets and the opened sides.
        self._is_in = np.ascontiguousarray(by_side.transpose(1, 2, 0)).view(np.uint8)

    def may_match(self, hidden: OpenedSets, few: int) -> Truths:
        """Say of each opened side whether it may count some of these sets, but for under `few`."""
        may_match = np.zeros(self._is_in.shape[-1], bool)
        if len(hidden.samples) < 2:
            return may_match
        largest, *others = hidden.samples
        with_largest = self._shared(largest)
        exceptions = np.array(
            [np.minimum(with_largest, self._shared(other)).sum(axis=0) for other in others]
        )
        records = np.array([other.records for other in others])
        for most in np.unique(exceptions[exceptions < few]).tolist():
            # The lot without the largest set needs enough records for so many exceptions.
            in_lot = records @ (exceptions <= most)
            may_match |= in_lot >= max(1, AGREEING_PER_EXCEPTION * most)
        return may_match

    def _shared(self, sample: Sample) -> Counts:
        places = np.searchsorted(self._rows, sample.rows)
        shared: Counts = self._is_in[places].sum(axis=0, dtype=np.uint8)
        return shared
