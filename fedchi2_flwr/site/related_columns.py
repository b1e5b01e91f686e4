"""Where one table would give away what another hides, because their columns are related.

Each opened number is a sum over a set of records, and `opened_sets` says which sets a table has.
A table of stage by death hides the one death in stage I, and to cover it the deaths in stage IV.
That cover is opened by any other count of the same set: a category `metastatic`, the mean of a 0/1
column, or the n of a question that is asked in stage IV only. Two things must hold for that:

- Some categories of one column hold the same records as some sets of the other, or very nearly.
  Columns that are only correlated, however strongly, give no such equation. Nor do values that are
  missing together, since both tables hide a few of those alike.
- The first table has something to hide. A site cannot see the pooled counts, but a small one is
  small at every site that has a part in it.

Two sums of numbers are related likewise if they have nearly the same terms: see `related_numbers`.
A site with few records cannot tell a relation from chance, and then finds none.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.opened_sets import OpenedSets
from fedchi2_flwr.site.overlaps import CrossedLevels, Overlap
from fedchi2_flwr.site.related_numbers import (
    AGREEING_PER_EXCEPTION,
    NumberComparer,
    may_be_withheld,
)
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.tables import Counts

# How seldom two unrelated columns may agree so well. A Table 1 has hundreds of pairs.
_MOST_CHANCE = 1e-4


class Relation(NamedTuple):
    """The totals of the side `by` of the table `undoing` can give what the table `hiding` hides."""

    hiding: CountedTable
    undoing: CountedTable
    by: Side


def relations(
    own: Sequence[CountedTable], others: Sequence[CountedTable], min_cell: int
) -> Iterator[Relation]:
    """Yield the relations between the tables of two plans, which can be the same list."""
    search = _Search(min_cell)
    directions = [(own, others)] if own is others else [(own, others), (others, own)]
    for hiding_tables, undoing_tables in directions:
        for hiding in filter(_can_hide_a_row, hiding_tables):
            yield from filter(search.holds, _candidates(hiding, undoing_tables))


def _can_hide_a_row(table: CountedTable) -> bool:
    # A small group of a Table 1 is not hidden among the others, but withholds everything.
    is_of_groups = table.kind == "Table 1" and not table.is_row_of_table1
    return table.hides_counts and not is_of_groups


def _candidates(hiding: CountedTable, tables: Sequence[CountedTable]) -> Iterator[Relation]:
    """Yield the relations that would matter, if the records bore them out."""
    groups = [side.columns for side in hiding.sides if side is not hiding.rows]
    for undoing in tables:
        if undoing is hiding or undoing.kind == "model":
            continue
        for side in undoing.sides[-2:]:
            is_counted_or_summed = side.numbers is None or undoing.is_row_of_table1
            # The totals of its own groups are open anyway.
            if is_counted_or_summed and side.columns not in groups:
                yield Relation(hiding, undoing, side)


class _Search:
    """Holds candidates against the records, and shares the work among them."""

    def __init__(self, min_cell: int) -> None:
        self._min_cell = min_cell
        self._sets = cache(OpenedSets)
        self._numbers = NumberComparer(min_cell)

    def holds(self, candidate: Relation) -> bool:
        """Say whether the one table can undo the other."""
        return self._shares_a_set(candidate) or self._shares_a_sum(candidate)

    def _shares_a_set(self, candidate: Relation) -> bool:
        hiding, undoing, by = candidate
        min_cell = self._min_cell
        hidden = self._sets(hiding, hiding.rows)
        opened = self._sets(undoing, by)
        if not hidden.may_match(opened, min_cell):
            return False
        weights = np.maximum(hiding.subgroup, undoing.subgroup)
        # One table on nearly the same records is for `close_records` to report.
        if _is_the_same_table(hiding, undoing):
            values = CrossedLevels(hidden.sets_of_values, opened.sets_of_values, weights)
            if values.is_one_to_one:
                return False
        # At a tiny site every column has few values, so its own bands would always match them.
        are_categories = hiding.rows.numbers is None and by.numbers is None
        shares_a_column = are_categories and not hiding.rows.columns.isdisjoint(by.columns)
        crossed = CrossedLevels(hidden.sets_of_values, opened.all_sets, weights)
        overlaps = (*crossed.unions(min_cell), *crossed.unions(1))
        if not any(_is_an_equation(overlap, min_cell, shares_a_column) for overlap in overlaps):
            return False
        return self._has_a_small_count(hiding, hidden.all_sets)

    def _shares_a_sum(self, candidate: Relation) -> bool:
        hiding, undoing, by = candidate
        if hiding.rows.numbers is None or by is not undoing.rows:
            return False
        are_numbers = by.numbers is not None
        if are_numbers and self._numbers.are_nearly_equal(hiding, undoing):
            return True
        is_same_column = hiding.rows.columns == by.columns
        if not (are_numbers or is_same_column) or hiding.has_groups_of(undoing):
            return False
        if not (is_same_column or self._numbers.are_equal(hiding, undoing)):
            return False
        # A column's bands open its n again, and its mean opens its sums too.
        if self._has_a_small_count(hiding, hiding.is_counted.astype(np.int64)):
            return True
        return are_numbers and may_be_withheld(hiding, self._min_cell)

    def _has_a_small_count(self, table: CountedTable, sets: Counts) -> bool:
        """Say whether one of the `sets` of its rows is small in some column of the table."""
        cells = sets - MISSING
        for side in table.sides:
            if side is not table.rows:
                cells = cells * (side.levels.max(initial=0) + 1) + side.levels
        # A table that can hide counts has declared levels, and so a limited number of cells.
        counts = np.bincount(cells[table.is_in_a_group], table.subgroup[table.is_in_a_group])
        return bool(((counts > 0) & (counts < self._min_cell)).any())


def _is_the_same_table(first: CountedTable, second: CountedTable) -> bool:
    # A Table 1 and a test hide other counts, unless one plan has the two agree.
    if first.kind != second.kind and first.plan is not second.plan:
        return False
    if (first.rows.numbers is None) != (second.rows.numbers is None):
        return False
    return [side.columns for side in first.sides] == [side.columns for side in second.sides]


def _is_an_equation(overlap: Overlap, min_cell: int, shares_a_column: bool) -> bool:
    agreeing = min(overlap.shared, overlap.outside)
    if not agreeing or overlap.between >= min_cell:
        return False
    if shares_a_column:
        # Close cuts of one column are for `close_records` to report.
        return not overlap.between
    if agreeing < AGREEING_PER_EXCEPTION * overlap.between:
        return False
    # Two random sets of at most m + d records out of n share m with at most this chance.
    log_chance = 2 * _log_choices(agreeing + overlap.between, agreeing)
    log_chance -= _log_choices(sum(overlap), agreeing)
    return log_chance < math.log(_MOST_CHANCE)


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
