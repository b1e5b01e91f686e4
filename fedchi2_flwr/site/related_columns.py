"""Where one table would give away what another hides, because their columns are related.

Each opened number is a sum over a set of records, and `opened_sets` says which sets a table has.
A table of stage by death hides the one death in stage I, and to cover it the deaths in stage IV.
That cover is opened by any other count of the same set: a category `metastatic`, the mean of a 0/1
column, or the n of a question that is asked in stage IV only. Two things must hold for that:

- Some categories of one column hold the same records as some sets of the other, or very nearly.
  Columns that are only correlated, however strongly, give no such equation. Nor do values that are
  missing together, since both tables hide a few of those alike.
- The first table has something to hide. A site cannot see the pooled counts, but a small one is
  small or zero at every site. A relation's `Sign` says what this site has.

Two sums of numbers are related likewise if they have nearly the same terms: see `related_numbers`.
A site with few records cannot tell a relation from chance, and then finds none.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.opened_sets import OpenedSets, Sieve
from fedchi2_flwr.site.overlaps import CrossedLevels, Overlap
from fedchi2_flwr.site.related_numbers import (
    AGREEING_PER_EXCEPTION,
    NumberComparer,
    may_be_withheld,
)
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts

# How seldom two unrelated columns may agree so well. A Table 1 has hundreds of pairs.
_MOST_CHANCE = 1e-4
# Among more pairs than this, as in a screen, the chance must be smaller in proportion.
_USUAL_PAIRS = 1000


class Sign(Enum):
    """What this site's records show of whether a table has something to hide."""

    # Only a count of missing values, of which this site has none, could be small.
    NONE = auto()
    # A cell is empty here, and so can be small in the pooled table.
    EMPTY_CELL = auto()
    # A count is small here, or a mean would be withheld.
    SMALL_COUNT = auto()
    # Two sums differ by a few records, whatever either hides.
    CLOSE_SUMS = auto()
    # The two are one table, which a formula has put in another order.
    OTHER_ORDER = auto()

    @property
    def may_hide(self) -> bool:
        """Whether this site sees that the table may have a small pooled count."""
        return self in (Sign.EMPTY_CELL, Sign.SMALL_COUNT)


class Relation(NamedTuple):
    """The totals of the side `by` of the table `undoing` can give what the table `hiding` hides."""

    hiding: CountedTable
    undoing: CountedTable
    by: Side


def relations(
    own: Sequence[CountedTable], others: Sequence[CountedTable], min_cell: int
) -> Iterator[Relation]:
    """Yield the `signed_relations` that can show this site's own records, for its operator."""
    for relation, sign in signed_relations(own, others, min_cell):
        if sign not in (Sign.NONE, Sign.EMPTY_CELL):
            yield relation


def signed_relations(
    own: Sequence[CountedTable], others: Sequence[CountedTable], min_cell: int
) -> Iterator[tuple[Relation, Sign]]:
    """Yield the relations between a plan's tables and others, which can be the same list."""
    search = _Search(min_cell)
    directions = [(own, others)] if own is others else [(own, others), (others, own)]
    for hiding_tables, undoing_tables in directions:
        hiding = list(filter(_can_hide_a_row, hiding_tables))
        totals = [(table, side) for table in undoing_tables for side in _opened_sides(table)]
        if hiding and totals:
            yield from search.among(hiding, totals)


def _can_hide_a_row(table: CountedTable) -> bool:
    # A small group of a Table 1 is not hidden among the others, but withholds everything.
    is_of_groups = table.kind == "Table 1" and not table.is_row_of_table1
    # The rows of a text's tables are its terms, which are not compared.
    has_all_sides = len(table.sides) == len(table.table)
    return table.hides_counts and has_all_sides and not is_of_groups


def _opened_sides(table: CountedTable) -> list[Side]:
    """Return the sides whose records a table counts, or whose numbers it sums."""
    if table.kind == "model":
        return []
    return [side for side in table.sides[-2:] if side.numbers is None or table.is_row_of_table1]


class _Search:
    """Holds pairs of tables against the records, and shares the work among them."""

    def __init__(self, min_cell: int) -> None:
        self._min_cell = min_cell
        self._sets = cache(OpenedSets)
        self._sign_of_cells = cache(self._cells_sign)
        self._numbers = NumberComparer(min_cell)

    def among(
        self, tables: Sequence[CountedTable], totals: Sequence[tuple[CountedTable, Side]]
    ) -> Iterator[tuple[Relation, Sign]]:
        """Yield the relations in which one of the `totals` undoes one of the `tables`."""

        @cache
        def is_new(groups: tuple[frozenset[str], ...]) -> Truths:
            # The totals of a table's own groups are open anyway.
            return np.array([side.columns not in groups for _, side in totals])

        are_new = [is_new(_groups_of(table)) for table in tables]
        places = np.flatnonzero(np.any(are_new, axis=0))
        if not len(places):
            return
        hidden = [self._sets(table, table.rows) for table in tables]
        sieve = Sieve(hidden, [self._sets(*totals[place]) for place in places.tolist()])
        for hiding, sets, are_candidates in zip(tables, hidden, are_new, strict=True):
            may_match = sieve.may_match(sets, self._min_cell)
            may_share_a_sum = hiding.rows.numbers is not None
            for tried in np.flatnonzero(are_candidates[places] & (may_match | may_share_a_sum)):
                undoing, by = totals[places[tried]]
                if undoing is hiding:
                    continue
                sign = self._shared_sum(hiding, undoing, by)
                if sign is None and may_match[tried]:
                    sign = self._shared_set(hiding, undoing, by)
                if sign:
                    yield Relation(hiding, undoing, by), sign

    def _shared_set(self, hiding: CountedTable, undoing: CountedTable, by: Side) -> Sign | None:
        min_cell = self._min_cell
        hidden = self._sets(hiding, hiding.rows)
        opened = self._sets(undoing, by)
        weights = np.maximum(hiding.subgroup, undoing.subgroup)
        # One table on nearly the same records is for `close_records` to report.
        if _is_the_same_table(hiding, undoing):
            values = CrossedLevels(hidden.sets_of_values, opened.sets_of_values, weights)
            if values.is_one_to_one:
                is_reordered = not values.keeps_order and _order_is_hidden(hiding, undoing)
                return Sign.OTHER_ORDER if is_reordered else None
        # At a tiny site every column has few values, so its own bands would always match them.
        are_categories = hiding.rows.numbers is None and by.numbers is None
        shares_a_column = are_categories and not hiding.rows.columns.isdisjoint(by.columns)
        pairs = len(hiding.plan.question.variables) * len(undoing.plan.question.variables)
        chance = _MOST_CHANCE * min(1, _USUAL_PAIRS / pairs)
        crossed = CrossedLevels(hidden.sets_of_values, opened.all_sets, weights)
        overlaps = chain(crossed.unions(min_cell), crossed.unions(1))
        if not any(_is_an_equation(each, min_cell, shares_a_column, chance) for each in overlaps):
            return None
        return self._sign_of_cells(hiding)

    def _shared_sum(self, hiding: CountedTable, undoing: CountedTable, by: Side) -> Sign | None:
        if hiding.rows.numbers is None or by is not undoing.rows:
            return None
        are_numbers = by.numbers is not None
        if are_numbers and self._numbers.are_nearly_equal(hiding, undoing):
            return Sign.CLOSE_SUMS
        is_same_column = hiding.rows.columns == by.columns
        if not (are_numbers or is_same_column) or hiding.has_groups_of(undoing):
            return None
        if not (is_same_column or self._numbers.are_equal(hiding, undoing)):
            return None
        # A column's bands open its n again, and its mean opens its sums too.
        if self._has_a_small_count(hiding, hiding.is_counted.astype(np.int64)):
            return Sign.SMALL_COUNT
        if are_numbers and may_be_withheld(hiding, self._min_cell):
            return Sign.SMALL_COUNT
        return None

    def _cells_sign(self, table: CountedTable) -> Sign:
        if self._has_a_small_count(table, self._sets(table, table.rows).all_sets):
            return Sign.SMALL_COUNT
        variables = table.plan.question.variables
        declared = math.prod(variables[place].size for place in table.table)
        filled = np.count_nonzero(np.bincount(table.cells()[table.is_counted]))
        return Sign.EMPTY_CELL if filled < declared else Sign.NONE

    def _has_a_small_count(self, table: CountedTable, sets: Counts) -> bool:
        """Say whether one of the `sets` of its rows is small in some column of the table."""
        cells = sets - MISSING
        for side in table.sides:
            if side is not table.rows:
                cells = cells * (side.levels.max(initial=0) + 1) + side.levels
        # A table that can hide counts has declared levels, and so a limited number of cells.
        counts = np.bincount(cells[table.is_in_a_group], table.subgroup[table.is_in_a_group])
        return bool(((counts > 0) & (counts < self._min_cell)).any())


def _groups_of(table: CountedTable) -> tuple[frozenset[str], ...]:
    return tuple(side.columns for side in table.sides if side is not table.rows)


def _order_is_hidden(first: CountedTable, second: CountedTable) -> bool:
    """Say whether `level_orders` cannot compare the two, as when a formula reverses the levels."""
    if first.kind != second.kind or first.rows.numbers is not None:
        return False
    one, other = first.plan.question, second.plan.question
    rows = one.variables[first.table[-2:][0]]
    other_rows = other.variables[second.table[-2:][0]]
    return first_use.matched_levels(one, rows, other, other_rows) is None


def _is_the_same_table(first: CountedTable, second: CountedTable) -> bool:
    # A Table 1 and a test hide other counts, unless one plan has the two agree.
    if first.kind != second.kind and first.plan is not second.plan:
        return False
    if (first.rows.numbers is None) != (second.rows.numbers is None):
        return False
    return [side.columns for side in first.sides] == [side.columns for side in second.sides]


def _is_an_equation(overlap: Overlap, min_cell: int, shares_a_column: bool, chance: float) -> bool:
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
    return log_chance < math.log(chance)


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
