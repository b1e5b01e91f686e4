"""Query auditing: whether the sums that a table may hide follow from all that is opened besides.

=======================  ==================================================================
An answer of this kind   opens a sum over
=======================  ==================================================================
any                      its subgroup, and the records that it counts
a Table 1                each group, and in each group a row's categories, numbers and squares
a test                   the categories of each side, and its cells if it opens the table
a model                  each category, since its estimates and errors come close to that
=======================  ==================================================================

`equations` finds the exact equations among these. It looks at all records, where most relations
hold and where there is most evidence, and then at each group, where a relation can hold alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.equations import Equation, Term, equations
from fedchi2_flwr.site.typed_values import MISSING, Truths

# The elimination takes the cube of this.
_MOST_VECTORS = 500
# Among fewer records than this, no equation is beyond chance.
_LEAST_RECORDS = 8


class Undoing(NamedTuple):
    """The side `by` of the table `undoing` has a part in an equation with the rows of `hiding`.

    It bears on the groups of the rows that `is_in` marks. If `only_missing`, it bears only on how
    many of their records lack a value.
    """

    hiding: CountedTable
    undoing: CountedTable
    by: Side
    is_in: Truths
    only_missing: bool = False


class _Opening(NamedTuple):
    """A table that opens the sums of one of its sides, or the size of its subgroup."""

    table: CountedTable
    side: Side


def undoings(own: Sequence[CountedTable], others: Sequence[CountedTable]) -> Iterator[Undoing]:
    """Yield what undoes a table by an equation in which both lists have a part.

    They can be the same list. The `others` are taken all at once, and also plan by plan, since
    a site can have too few records for so many columns.
    """
    by_plan = defaultdict(list)
    for table in others:
        by_plan[id(table.plan)].append(table)
    lots = list(by_plan.values())
    if len(lots) > 1:
        lots.append(list(others))
    for lot in lots:
        yield from _Audit(own, [] if others is own else lot).undoings()


class _Audit:
    """The terms of some tables, each once, however many of the tables open it."""

    def __init__(self, own: Sequence[CountedTable], others: Sequence[CountedTable]) -> None:
        self._own = frozenset(own)
        self._needs_others = bool(others)
        self._tables = [*own, *others]
        self._openings: dict[Term, list[_Opening]] = {}
        self._by_columns: dict[frozenset[str], list[Term]] = defaultdict(list)

    def undoings(self) -> Iterator[Undoing]:
        """Yield what the equations show, among all records and in each group."""
        hiding = [table for table in self._tables if table.can_hide_a_row]
        if not hiding:
            return
        vectors = 0
        for table in self._tables:
            for side, is_counted in _opened_by(table):
                vectors += self._add(_Opening(table, side), is_counted)
            if vectors > _MOST_VECTORS:
                return

        yield from self._within(self._tables[0].records.weights > 0, list(self._openings))
        seen = set()
        for table in {table.groups: table for table in hiding}.values():
            for group in range(table.groups.levels.max(initial=0) + 1):
                is_in = (table.groups.levels == group) & (table.subgroup > 0)
                key = np.packbits(is_in).tobytes()
                if key not in seen:
                    seen.add(key)
                    yield from self._within(is_in, self._terms_opened_within(is_in))

    def _add(self, opening: _Opening, is_counted: Truths) -> int:
        """Note an opening, and return how many vectors that adds."""
        side = opening.side
        for term in self._by_columns[side.columns]:
            if np.array_equal(term.is_counted, is_counted) and _are_alike(term.side, side):
                self._openings[term].append(opening)
                return 0
        term = Term(side, is_counted)
        self._by_columns[side.columns].append(term)
        self._openings[term] = [opening]
        return term.vector_count

    def _terms_opened_within(self, is_in: Truths) -> list[Term]:
        """Return the terms whose sums over just these rows are opened."""
        follows_groups: dict[Side, bool] = {}

        def is_opened(term: Term, table: CountedTable) -> bool:
            if not table.opens_cells:
                return not (term.is_counted & ~is_in).any()
            if table.groups not in follows_groups:
                follows_groups[table.groups] = _no_group_straddles(table, is_in)
            return follows_groups[table.groups]

        return [
            term
            for term, openings in self._openings.items()
            if any(is_opened(term, table) for table, _ in openings)
        ]

    def _within(self, is_in: Truths, terms: Sequence[Term]) -> Iterator[Undoing]:
        weights = self._tables[0].records.weights
        hideable = [term for term in terms if self._hiding(term)]
        if len(terms) < 2 or not hideable or weights[is_in].sum() < _LEAST_RECORDS:
            return
        # The sizes of groups and subgroups are opened in any case.
        leading = [term for term in terms if not self._hiding(term)]
        for equation in equations(leading, hideable, is_in):
            found = list(self._shown_by(equation, is_in))
            if found and equation.is_beyond_chance(weights):
                yield from found

    def _shown_by(self, equation: Equation, is_in: Truths) -> Iterator[Undoing]:
        if not equation.terms_with_values:
            return
        terms = equation.terms
        # What one column says of itself is for `same_column`, which needs no evidence.
        if len({term.side.columns for term in terms}) < 2:
            return
        for term in equation.terms_with_values:
            for hiding in self._hiding(term):
                openings = [each for other in terms for each in self._new_to(hiding, other, term)]
                are_own = {table in self._own for table in (hiding, *(t for t, _ in openings))}
                if not self._needs_others or len(are_own) > 1:
                    yield from (Undoing(hiding, table, side, is_in) for table, side in openings)

    def _hiding(self, term: Term) -> list[CountedTable]:
        """Return the tables that have the term as their rows, and can hide some of them."""
        openings = self._openings[term]
        return [table for table, side in openings if side is table.rows and table.can_hide_a_row]

    def _new_to(self, hiding: CountedTable, term: Term, hidden: Term) -> list[_Opening]:
        """Return the openings of a term, unless the hiding table's own plan shows it anyway."""
        is_of_groups = term.side.columns == hiding.groups.columns
        is_of_subgroup = term.side.name == hiding.subgroup_as_a_side.name
        if term is hidden or is_of_groups or is_of_subgroup:
            return []
        openings = self._openings[term]
        # A study that repeats its own part of the equation adds nothing by that.
        beside = [opening for opening in openings if opening.table.plan is hiding.plan]
        return beside or openings


def _opened_by(table: CountedTable) -> Iterator[tuple[Side, Truths]]:
    """Yield the sides whose sums a table opens, each with the rows that it counts."""
    if table.is_row_of_table1:
        # Its groups and its subgroup are in a table of their own.
        if len(table.sides) == len(table.table):
            yield table.rows, table.is_counted
        return
    if table.conditions:
        yield table.subgroup_as_a_side, table.subgroup > 0
    for side in table.opened_sides:
        yield side, table.is_counted


def _are_alike(first: Side, second: Side) -> bool:
    if first is second:
        return True
    if first.numbers is None or second.numbers is None:
        return first.numbers is second.numbers and np.array_equal(first.levels, second.levels)
    return np.array_equal(first.numbers, second.numbers, equal_nan=True)


def _no_group_straddles(table: CountedTable, is_in: Truths) -> bool:
    """Say whether each of the table's groups lies wholly among these rows, or wholly outside."""
    groups = table.groups.levels
    is_in_a_group = (groups != MISSING) & (table.subgroup > 0)
    places = 2 * groups[is_in_a_group] + is_in[is_in_a_group]
    sizes = np.bincount(places, minlength=2 * groups.max(initial=0) + 2).reshape(-1, 2)
    return not sizes.all(axis=1).any()
