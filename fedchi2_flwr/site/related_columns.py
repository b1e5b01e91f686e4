"""Where one answer would give away what a table hides.

A table of stage by death hides the one death in stage I, and to cover it the deaths in stage IV.
Any other count of the same records opens that cover: a category `metastatic`, a subgroup, or a sum
of several rows. Three searches look for such equations:

=============  ==================================================================================
`same_column`  where two answers read one column, so that the equation holds by definition
`audit`        exact equations among any number of columns, where a site has the records to tell
this module    two columns that hold the same records but for a few, however wide the study is
=============  ==================================================================================

Columns that are only correlated, however strongly, give no equation. Nor do values that are missing
together, since both tables hide a few of those alike.

An equation matters if the table has something to hide. A site cannot see the pooled counts, but a
small one is small or zero at every site. A relation's `Sign` says what this site has.
The site that has the small count may have too few records to see that two columns are related. So
the others name such columns for an empty cell too.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site import audit, first_use, same_column
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.opened_sets import OpenedSets, Sieve
from fedchi2_flwr.site.overlaps import CrossedLevels, Overlap
from fedchi2_flwr.site.related_numbers import (
    AGREEING_PER_EXCEPTION,
    NumberComparer,
    has_a_group_of_one_number,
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
    # A group has one number here, so that its pooled mean can rest on a few records elsewhere.
    ONE_NUMBER = auto()
    # A count is small here, or a mean would be withheld.
    SMALL_COUNT = auto()
    # Two sums differ by a few records, or by some of which a few stand out, whatever either hides.
    CLOSE_SUMS = auto()
    # A few of a handful between two sums stand out, which is too ordinary here for a veto.
    HANDFUL_BETWEEN = auto()
    # The two are one table, which a formula has put in another order.
    OTHER_ORDER = auto()

    @property
    def may_hide(self) -> bool:
        """Whether this site sees that the table may have a small pooled count."""
        return self in (Sign.EMPTY_CELL, Sign.SMALL_COUNT)


class Relation(NamedTuple):
    """The totals of the side `by` of the table `undoing` can give what the table `hiding` hides.

    If it takes further variables, `names` has all of them. It `is_for_others` if this site has
    nothing to hide there, and names it only because another site may.
    """

    hiding: CountedTable
    undoing: CountedTable
    by: Side
    names: tuple[str, ...] = ()
    is_for_others: bool = False


def relations(
    own: Sequence[CountedTable], others: Sequence[CountedTable], min_cell: int
) -> Iterator[Relation]:
    """Yield the `signed_relations` that the site's operator is told of."""
    return _worth_telling(signed_relations(own, others, min_cell))


def audited_relations(
    search: audit.Audit, min_cell: int, once_small: Container[CountedTable]
) -> Iterator[Relation]:
    """Yield those of the `relations` that an audit finds.

    The tables in `once_small` had a small count when they were answered, whatever they have now.
    """
    undoings = list(search.undoings())
    yield from _worth_telling(dict.fromkeys(_Search(min_cell).signed(undoings)))
    for found in undoings:
        may_hide_alone = same_column.may_hide_alone(found.hiding, found.alike, min_cell)
        if may_hide_alone or found.hiding in once_small:
            yield Relation(found.hiding, found.undoing, found.by, found.names)


def _worth_telling(signed: Iterable[tuple[Relation, Sign]]) -> Iterator[Relation]:
    for relation, sign in signed:
        is_for_others = sign in (Sign.EMPTY_CELL, Sign.ONE_NUMBER)
        # Where one column is read twice, the site with the small count sees that for itself.
        is_one_column = not relation.hiding.rows.columns.isdisjoint(relation.by.columns)
        if sign is not Sign.NONE and not (is_for_others and is_one_column):
            yield relation._replace(is_for_others=is_for_others)


def signed_relations(
    own: Sequence[CountedTable], others: Sequence[CountedTable], min_cell: int
) -> Iterator[tuple[Relation, Sign]]:
    """Yield the relations between a plan's tables and others, which can be the same list."""
    search = _Search(min_cell)
    found = [search.signed(audit.undoings(own, others))]
    directions = [(own, others)] if own is others else [(own, others), (others, own)]
    for hiding_tables, tables in directions:
        hiding = [table for table in hiding_tables if table.can_hide_a_row]
        found += [search.of_one_column(hiding, tables), search.of_two_columns(hiding, tables)]
    # The searches overlap, and an equation among all records holds in each group too.
    yield from dict.fromkeys(chain(*found))


class _Search:
    """Holds pairs of tables against the records, and shares the work among them."""

    def __init__(self, min_cell: int) -> None:
        self._min_cell = min_cell
        self._sets = cache(OpenedSets)
        self._sign_of_cells = cache(self._cells_sign)
        self._sign_in_groups = cache(self._groups_sign)
        self._numbers = NumberComparer(min_cell)

    def signed(self, undoings: Iterable[audit.Undoing]) -> Iterator[tuple[Relation, Sign]]:
        """Yield the relations of these equations, each with the sign of the groups that it has."""
        for hiding, undoing, by, is_in, only_missing, names, alike in undoings:
            # Nearly every paper has such tables. They undo each other only in a cell that one
            # hides alone, which a site can point out, but not leave to a veto.
            if alike:
                continue
            groups = hiding.groups.levels
            is_left_out = hiding.is_in_a_group & ~is_in
            others = np.setdiff1d(groups[is_left_out], groups[hiding.is_in_a_group & is_in])
            if sign := self._sign_in_groups(hiding, tuple(others.tolist()), only_missing):
                yield Relation(hiding, undoing, by, names), sign

    def of_one_column(
        self, hiding: Sequence[CountedTable], tables: Sequence[CountedTable]
    ) -> Iterator[tuple[Relation, Sign]]:
        """Yield the relations in which one of the `tables` reads a hiding table's column again."""
        for table, other in same_column.pairs(hiding, tables):
            if same_column.have_unguarded_difference(table, other, self._min_cell):
                yield Relation(table, other, other.rows), Sign.CLOSE_SUMS
                continue
            if same_column.may_have_unguarded_difference(table, other, self._min_cell):
                yield Relation(table, other, other.rows), Sign.HANDFUL_BETWEEN
            if undoing := same_column.undoing(table, other):
                yield from self.signed([undoing])

    def of_two_columns(
        self, tables: Sequence[CountedTable], others: Sequence[CountedTable]
    ) -> Iterator[tuple[Relation, Sign]]:
        """Yield the relations in which one side of the `others` nearly matches a table's rows."""
        totals = [(table, side) for table in others for side in table.opened_sides]
        if not (tables and totals):
            return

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
        if same_column.is_the_same_table(hiding, undoing):
            values = CrossedLevels(hidden.sets_of_values, opened.sets_of_values, weights)
            if values.is_one_to_one:
                is_reordered = not values.keeps_order and _order_is_hidden(hiding, undoing)
                return Sign.OTHER_ORDER if is_reordered else None
        # Close cuts of one column are for `close_records`, and equal ones for `same_column`.
        are_categories = hiding.rows.numbers is None and by.numbers is None
        if are_categories and not hiding.rows.columns.isdisjoint(by.columns):
            return None
        pairs = len(hiding.plan.question.variables) * len(undoing.plan.question.variables)
        chance = _MOST_CHANCE * min(1, _USUAL_PAIRS / pairs)
        crossed = CrossedLevels(hidden.sets_of_values, opened.all_sets, weights)
        overlaps = chain(crossed.unions(min_cell), crossed.unions(1))
        if not any(_is_an_equation(each, min_cell, chance) for each in overlaps):
            return None
        return self._sign_of_cells(hiding)

    def _shared_sum(self, hiding: CountedTable, undoing: CountedTable, by: Side) -> Sign | None:
        if hiding.rows.numbers is None or by.numbers is None:
            return None
        return Sign.CLOSE_SUMS if self._numbers.are_nearly_equal(hiding, undoing) else None

    def _groups_sign(
        self, table: CountedTable, left_out: tuple[int, ...], only_missing: bool
    ) -> Sign | None:
        """Return the sign of all groups but those `left_out`, or None if no site can have one."""
        if left_out:
            is_kept = ~np.isin(table.groups.levels, left_out)
            table = replace(table, subgroup=table.subgroup * is_kept)
        if table.rows.numbers is None and not only_missing:
            return self._cells_sign(table, len(left_out))
        if self._has_a_small_count(table, table.is_counted.astype(np.int64)):
            return Sign.SMALL_COUNT
        if not only_missing and may_be_withheld(table, self._min_cell):
            return Sign.SMALL_COUNT
        if not only_missing and has_a_group_of_one_number(table):
            return Sign.ONE_NUMBER
        return None

    def _cells_sign(self, table: CountedTable, groups_left_out: int = 0) -> Sign:
        if self._has_a_small_count(table, self._sets(table, table.rows).all_sets):
            return Sign.SMALL_COUNT
        *sizes, groups = (table.plan.question.variables[place].size for place in table.table)
        declared = math.prod(sizes) * (groups - groups_left_out)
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


def _is_an_equation(overlap: Overlap, min_cell: int, chance: float) -> bool:
    agreeing = min(overlap.shared, overlap.outside)
    if not agreeing or overlap.between >= min_cell:
        return False
    if agreeing < AGREEING_PER_EXCEPTION * overlap.between:
        return False
    return overlap.log_chance < math.log(chance)
