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

One column in subgroups that add up, as women and men do to all patients, has an equation whatever
its values are. That takes no evidence, so it is looked for among the subgroups alone.

It takes only so many vectors at once, and cannot tell apart more vectors than there are records.
Beyond either limit it takes overlapping pieces of neighbouring columns. Those miss an equation
whose columns lie far apart, so `Audit.is_complete` says when that is so.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.equations import Equation, Term, equations, sets_that_add_up
from fedchi2_flwr.site.typed_values import MISSING, Truths

# The elimination takes the cube of this.
_MOST_VECTORS = 500
# Among fewer records than this, no equation is beyond chance.
_LEAST_RECORDS = 8
# A smaller group has too few records to tell most equations from chance, in pieces or not.
_LEAST_RECORDS_OF_A_GROUP = 20
# Two tables of one column are for `same_column`.
_LEAST_SUBGROUPS = 3
# A piece of fewer vectors than this holds hardly a whole equation.
_LEAST_VECTORS_IN_A_PIECE = 20


class Undoing(NamedTuple):
    """The side `by` of the table `undoing` has a part in an equation with the rows of `hiding`.

    It bears on the groups of the rows that `is_in` marks. If `only_missing`, it bears only on how
    many of their records lack a value. `names` has the equation's variables, if more than two.
    `alike` has the equation's other tables, if they are the same table in other subgroups.
    """

    hiding: CountedTable
    undoing: CountedTable
    by: Side
    is_in: Truths
    only_missing: bool = False
    names: tuple[str, ...] = ()
    alike: tuple[CountedTable, ...] = ()


class _Opening(NamedTuple):
    """A table that opens the sums of one of its sides, or the size of its subgroup."""

    table: CountedTable
    side: Side


def undoings(own: Sequence[CountedTable], others: Sequence[CountedTable]) -> Iterator[Undoing]:
    """Yield what undoes a table by an equation in which both lists have a part.

    They can be the same list. If the `others` are too many at once, each plan has its turn too.
    """
    whole = Audit(own, [] if others is own else others)
    if others:
        yield from whole.undoings()
    by_plan = defaultdict(list)
    for table in others:
        by_plan[id(table.plan)].append(table)
    if len(by_plan) > 1 and not whole.fits_at_once:
        for tables in by_plan.values():
            yield from Audit(own, tables).undoings()


class Audit:
    """The terms of a plan's `own` tables and of any `others`, each once, however many open it."""

    def __init__(self, own: Sequence[CountedTable], others: Sequence[CountedTable]) -> None:
        self._own = frozenset(own)
        self._needs_others = bool(others)
        self._weights = own[0].records.weights
        tables = [*own, *others]
        self._hiding_tables = [table for table in tables if table.can_hide_a_row]
        self._openings: dict[Term, list[_Opening]] = {}
        self._similar: dict[Hashable, list[Term]] = defaultdict(list)
        for table in tables if self._hiding_tables else ():
            for side, is_counted in _opened_by(table):
                self._add(_Opening(table, side), is_counted)

    @property
    def is_complete(self) -> bool:
        """Whether each search in which the study can hide or undo something is in one piece."""
        return not any(self._is_partial(is_in, terms) for is_in, terms in self._searches())

    @property
    def fits_at_once(self) -> bool:
        """Whether it can take all the terms at once, among all records."""
        return _size(self._openings) <= _most_at_once(self._weights.sum())

    def undoings(self) -> Iterator[Undoing]:
        """Yield what the equations show, among all records and in each group."""
        for is_in, terms in self._searches():
            yield from self._within(is_in, terms)
            yield from self._of_subgroups(is_in, terms)

    def _searches(self) -> Iterator[tuple[Truths, list[Term]]]:
        """Yield all rows and then each group's, with the terms whose sums over them are opened."""
        yield self._weights > 0, list(self._openings)
        seen = set()
        for table in {table.groups: table for table in self._hiding_tables}.values():
            for group in range(table.groups.levels.max(initial=0) + 1):
                is_in = (table.groups.levels == group) & (table.subgroup > 0)
                key = np.packbits(is_in).tobytes()
                if key not in seen:
                    seen.add(key)
                    yield is_in, self._terms_opened_within(is_in)

    def _is_partial(self, is_in: Truths, terms: Sequence[Term]) -> bool:
        records = self._weights[is_in].sum()
        if not any(map(self._hiding, terms)) or not any(map(self._is_at_stake, terms)):
            return False
        if _size(terms) > _MOST_VECTORS:
            return True
        if records < self._weights.sum():
            # A group's search is judged as if the study were alone. Every further subgroup adds
            # all its sums again, so that a paper's second table would always be too much.
            terms = [term for term in terms if self._openings[term][0].table in self._own]
            if records < _LEAST_RECORDS_OF_A_GROUP:
                return False
        most = _most_at_once(records)
        return _size(terms) > most and _size_within(is_in, terms) > most

    def _is_at_stake(self, term: Term) -> bool:
        """Say whether the study can hide the term's sums, or is the first to open them."""
        is_new = all(table in self._own for table, _ in self._openings[term])
        return is_new or not self._own.isdisjoint(self._hiding(term))

    def _add(self, opening: _Opening, is_counted: Truths) -> None:
        side = opening.side
        similar = self._similar[side.columns, np.count_nonzero(is_counted)]
        for term in similar:
            if np.array_equal(term.is_counted, is_counted) and _are_alike(term.side, side):
                self._openings[term].append(opening)
                return
        term = Term(side, is_counted)
        similar.append(term)
        self._openings[term] = [opening]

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
        records = self._weights[is_in].sum()
        if records < _LEAST_RECORDS:
            return
        vectors = _size(terms)
        for piece in self._pieces(terms, _most_at_once(records)):
            hideable = [term for term in piece if self._hiding(term)]
            if len(piece) < 2 or not hideable:
                continue
            # The sizes of groups and subgroups are opened in any case.
            leading = [term for term in piece if not self._hiding(term)]
            for equation in equations(leading, hideable, is_in):
                if _has_two_columns(equation) and equation.is_beyond_chance(self._weights, vectors):
                    yield from self._shown_by(equation, is_in)

    def _of_subgroups(self, is_in: Truths, terms: Sequence[Term]) -> Iterator[Undoing]:
        """Yield what follows where one column is opened in subgroups that add up."""
        by_column = defaultdict(list)
        for term in terms:
            by_column[term.side.columns, term.side.numbers is None].append(term)
        for of_column in by_column.values():
            if len(of_column) < _LEAST_SUBGROUPS or not any(map(self._hiding, of_column)):
                continue
            for parts in self._adding_up(is_in, of_column):
                for part in parts:
                    others = [other for other in parts if other is not part]
                    for hiding in (table for table, side in part if _can_hide(table, side)):
                        yield from self._shown_by_subgroups(hiding, others, is_in)

    def _adding_up(self, is_in: Truths, terms: Sequence[Term]) -> Iterator[list[list[_Opening]]]:
        """Yield each few subgroups that add up among these rows, as the openings of each."""
        sets: dict[bytes, Truths] = {}
        openings = defaultdict(list)
        for term in terms:
            for opening in self._openings[term]:
                # Else a column that few records have would make any subgroups add up.
                lacks_a_value = (opening.table.subgroup > 0) & ~term.side.has_a_level
                rows = (term.is_counted | lacks_a_value) & is_in
                key = np.packbits(rows).tobytes()
                sets.setdefault(key, rows)
                openings[key].append(opening)
        # The largest come first, so that each equation is of a whole and its parts.
        keys = sorted(list(sets)[:_MOST_VECTORS], key=lambda key: -np.count_nonzero(sets[key]))
        for places in sets_that_add_up([sets[key] for key in keys]):
            if len(places) >= _LEAST_SUBGROUPS:
                yield [openings[keys[place]] for place in places]

    def _shown_by_subgroups(
        self, hiding: CountedTable, others: Sequence[Sequence[_Opening]], is_in: Truths
    ) -> Iterator[Undoing]:
        openings = [opening for part in others for opening in part]
        are_alike = all(
            _has_the_same_groups(table, hiding)
            and (side is table.subgroup_as_a_side or _are_alike(side, hiding.rows))
            for table, side in openings
        )
        alike = tuple(part[0].table for part in others) if are_alike else ()
        for table, side in openings:
            if (hiding in self._own) != (table in self._own):
                yield Undoing(hiding, table, side, is_in, alike=alike)

    def _pieces(self, terms: Sequence[Term], most: int) -> Iterator[Sequence[Term]]:
        """Yield all the terms if they fit at once, and pieces if they have over `most` vectors."""
        if _size(terms) <= _MOST_VECTORS:
            yield terms
        if _size(terms) <= most:
            return
        # An equation must have one of the study's own terms, so a narrow study is in every piece.
        own = [term for term in terms if self._openings[term][0].table in self._own]
        in_each = own if 2 * _size(own) <= most else []
        halves = _runs(
            [term for term in terms if term not in in_each], (most - _size(in_each)) // 2
        )
        for first, second in pairwise([*halves, []] if len(halves) == 1 else halves):
            yield [*in_each, *first, *second]

    def _shown_by(self, equation: Equation, is_in: Truths) -> Iterator[Undoing]:
        # In the order of the study's own columns, which is how the screen names them.
        place = list(self._openings).index
        terms = sorted(equation.terms, key=place)
        for term in sorted(equation.terms_with_values, key=place):
            for hiding in self._hiding(term):
                openings = [each for other in terms for each in self._new_to(hiding, other, term)]
                is_own = hiding in self._own
                names = tuple(dict.fromkeys([hiding.rows.name, *(s.name for _, s in openings)]))
                if is_own and self._needs_others and all(t in self._own for t, _ in openings):
                    continue
                for table, side in openings:
                    if is_own or table in self._own:
                        yield Undoing(hiding, table, side, is_in, names=names if names[2:] else ())

    def _hiding(self, term: Term) -> list[CountedTable]:
        """Return the tables that have the term as their rows, and can hide some of them."""
        return [table for table, side in self._openings[term] if _can_hide(table, side)]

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


def _can_hide(table: CountedTable, side: Side) -> bool:
    return side is table.rows and table.can_hide_a_row


def _has_the_same_groups(table: CountedTable, hiding: CountedTable) -> bool:
    if table.kind == "model":
        # It is refused if a cell of a column by its outcome is small.
        outcome = table.sides[0]
        return outcome.numbers is None and outcome.columns == hiding.groups.columns
    return table.opens_cells and table.has_groups_of(hiding)


def _has_two_columns(equation: Equation) -> bool:
    """What one column says of itself needs no evidence, and is found by its subgroups."""
    if not equation.terms_with_values:
        return False
    return len({term.side.columns for term in equation.terms}) > 1


def _size(terms: Iterable[Term]) -> int:
    return sum(term.vector_count for term in terms)


def _size_within(is_in: Truths, terms: Iterable[Term]) -> int:
    """Count the vectors that vary among these rows. The others take up none of the records."""
    of_values = 0
    left_out = set()
    for term in terms:
        is_counted = term.is_counted[is_in]
        if not is_counted.any():
            continue
        levels = np.count_nonzero(np.bincount(term.side.levels[is_in][is_counted]))
        of_values += 2 if term.side.numbers is not None else int(levels) - 1
        if not is_counted.all():
            left_out.add(np.packbits(is_counted).tobytes())
    return of_values + len(left_out)


def _most_at_once(records: int) -> int:
    return min(_MOST_VECTORS, max(_LEAST_VECTORS_IN_A_PIECE, int(records)))


def _runs(terms: Sequence[Term], most: int) -> list[list[Term]]:
    """Cut the terms into runs of at most so many vectors. A wider term is a run of its own."""
    runs: list[list[Term]] = []
    room = 0
    for term in terms:
        if term.vector_count > _MOST_VECTORS // 2:
            continue
        if not runs or term.vector_count > room:
            runs.append([])
            room = most
        runs[-1].append(term)
        room -= term.vector_count
    return runs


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
