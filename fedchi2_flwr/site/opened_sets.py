"""The sets of records whose sizes a table opens, and a quick way to see that two are unrelated.

A table counts its records by level. A row of a Table 1 also counts those that lack a value, since
its groups' sizes are open. A numeric row counts those that have one, and if it has few different
numbers, their sums amount to a count of each: the mean of a 0/1 column is the share of ones.
"""

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts

_LEFT_OUT, _LACKS_A_VALUE, _FIRST_LEVEL = range(3)
# Enough for a stage or a grade. Two sums say little about the counts of more values than this.
_MOST_VALUES = 6
_SAMPLED_ROWS = 2000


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
        self._sample = self._sets[:: self._stride].astype(np.int64)
        sizes = np.bincount(self._sample, minlength=self._set_count)
        sizes[_LEFT_OUT] = -1
        self._largest = sizes.argmax()
        self._sampled_in_largest = np.flatnonzero(self._sample == self._largest)
        self._rows: dict[bytes, Counts] = {}

    @property
    def all_sets(self) -> Counts:
        """Each row's set, or MISSING if it is in none."""
        return self._sets.astype(np.int64) + MISSING

    @property
    def sets_of_values(self) -> Counts:
        """Each row's set, or MISSING if it is in none or lacks a value."""
        return np.maximum(self._sets.astype(np.int64) - _FIRST_LEVEL, MISSING)

    def may_match(self, other: "OpenedSets", few: int) -> bool:
        """Say whether some sets of each may hold the same records, with under `few` exceptions.

        A no is certain, though it rests mostly on a sample. Two sets that share `few` records must
        be on the same side of such an equation. So if the largest sets of both do, the other side
        has only *loose* sets, which share fewer with the other's largest. And it needs a record.
        """
        is_loose = self._loose_sets(other, few)
        if is_loose[self._largest]:
            return True
        rows = self._rows_in(is_loose)
        if not len(rows):
            return False
        theirs = other._sets[rows]
        has_a_value = np.maximum(self._sets[rows], theirs) >= _FIRST_LEVEL
        return bool((other._loose_sets(self, few)[theirs] & has_a_value).any())

    def _loose_sets(self, other: "OpenedSets", few: int) -> Truths:
        shared = np.bincount(self._sample[other._sampled_in_largest], minlength=self._set_count)
        is_loose = shared < few
        is_loose[_LEFT_OUT] = False
        return is_loose

    def _rows_in(self, is_chosen: Truths) -> Counts:
        # The same rare sets are loose beside nearly every other column.
        key = is_chosen.tobytes()
        if key not in self._rows:
            chosen = np.flatnonzero(is_chosen).astype(self._sets.dtype)
            self._rows[key] = np.flatnonzero(np.isin(self._sets, chosen, kind="sort"))
        return self._rows[key]

    def _levels_or_values(self, side: Side) -> Counts:
        if side.numbers is None:
            return side.levels
        is_counted = self._table.is_counted
        for rows in (slice(None, None, self._stride), slice(None)):
            values = np.unique(side.numbers[rows][is_counted[rows]])
            if len(values) > _MOST_VALUES:
                return side.levels
        return np.where(is_counted, np.searchsorted(values, side.numbers), MISSING)
