"""Where two answers differ by only a few of a site's records, so that subtracting them shows those.

=================================  ======================================================
The two studies have               and these nearly agree
=================================  ======================================================
`age > 65` and `age >= 65`         all the records that they count
a level that one marks as missing  the same
a model, and a Table 1             the same, if a few records are incomplete
age cut at 65 and at 66            some categories of each, or a category and a subgroup
all patients, and the women        one cell, if it has only a few men
groups by `died` and by `died30`   some categories of each, though the columns differ
a mean, and that after clipping    the numbers
curves at the times 90 and 91      the events up to each, as `close_times` finds
=================================  ======================================================

A site sees only its own records. Where few of them lie between two answers, other sites may add
more. But wherever few lie between the pooled answers, some site has few. What is found here is for
the operator alone: a refusal that rested on it would tell the analyst about the records.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site import changed_groups, close_times, record_changes
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import joined, listing

_MOST_LISTED = 3
# A step of at most this share of the follow-up is narrow: other sites may well have no event in it.
_NARROW = 0.1
BY_SUBGROUP = "because of the subgroup"
BY_TIMES = "because they divide the follow-up differently"
BY_GROUPS = "because one's groups add up to a step that the other can skip"
BY_EVENTS = "because they count different events"
BY_REFRESH = "because the data changed"


class Closeness(NamedTuple):
    """How many records lie between two answers: in all, or else in one part of them.

    `part` and `cause` are words for the operator, such as "where 'died' is 'yes'" and "for lack of
    'hb'". A step of a curve has a `width`, as in `close_times`, and `further` has the words for all
    other such steps between the two answers.
    """

    is_of_a_part: bool
    records: int
    part: str = ""
    cause: str = ""
    width: float = math.inf
    further: tuple[str, ...] = ()

    @property
    def rank(self) -> tuple[float, bool, int, float]:
        """A key that sorts the worst first: narrow steps, whole answers, and then other parts."""
        return min(self.width, _NARROW), self.is_of_a_part, self.records, self.width


class _Cut(NamedTuple):
    """A way to divide a table's records: each row's level, and the sides that the levels are of."""

    table: CountedTable
    sides: tuple[Side, ...]
    levels: Counts


class _Gap(NamedTuple):
    """The `records` between some levels of one cut and some of another."""

    records: int
    one: _Cut
    other: _Cut


def differences(first: CountedTable, second: CountedTable, few: int) -> list[Closeness]:
    """Return the plainest difference of 1 to `few` - 1 records, and any that times make."""
    if not _are_comparable(first, second):
        return []
    plainest = _plainest(first, second, few)
    among_events = _events_between(first, second, few)
    # Other times are a cause of their own, which a few records more or less must not hide.
    if plainest and among_events and among_events.cause != BY_TIMES:
        return [plainest]
    return [found for found in (plainest, among_events) if found]


def _plainest(first: CountedTable, second: CountedTable, few: int) -> Closeness | None:
    if _are_in_one_table1(first, second):
        # Its rows differ by their missing values, which it hides itself.
        weights = np.minimum(first.weights, second.weights)
        gaps = _between_sides(_cut(first, first.rows), _cut(second, second.rows), weights, few)
        return _least(gaps, weights, few)

    # The sizes alone rule out most pairs of a large study.
    if abs(first.size - second.size) < few:
        excess = np.abs(first.weights - second.weights)
        between = int(excess.sum())
        if 0 < between < few:
            cause = _why_left_out(first, second, excess > 0)
            return Closeness(is_of_a_part=False, records=between, cause=cause)
    weights = np.maximum(first.subgroup, second.subgroup)
    return (
        _least(_between_parts(first, second, weights, few), weights, few)
        or _cell_left_out(first, second, few)
        or _cell_left_out(second, first, few)
    )


def closeness_over_time(now: CountedTable, then: CountedTable, few: int) -> Closeness | None:
    """Do the same for tables on two data releases, whose rows can be matched only by their values.

    A refresh changes many records, but a subgroup of them can differ in one, and so can a group.
    """
    if in_all := _in_all_over_time(now, then, few):
        return in_all
    if in_a_group := changed_groups.fewest_changed(now, then, few):
        part = f"in one group of {changed_groups.grouping(now).name!r}"
        return Closeness(is_of_a_part=True, records=in_a_group, part=part, cause=BY_REFRESH)
    if in_a_step := close_times.fewest_changed(now, then, few):
        part = f"among the events {in_a_step.when}"
        return Closeness(is_of_a_part=True, records=in_a_step.events, part=part, cause=BY_REFRESH)
    return None


def missing_by_subtraction(hiding: CountedTable, other: CountedTable, few: int) -> str:
    """Name a small count of missing values that is the other row's total less the other groups'."""
    are_rows = hiding.is_row_of_table1 and other.is_row_of_table1
    if not are_rows or not hiding.groups.columns or hiding.has_groups_of(other):
        return ""
    lacking, lacking_there = (each.is_in_a_group & ~each.is_counted for each in (hiding, other))
    if hiding.conditions != other.conditions or not np.array_equal(lacking, lacking_there):
        return ""
    rows = np.flatnonzero(lacking)
    groups = hiding.groups.levels[rows]
    sizes = np.bincount(groups, hiding.subgroup[rows])[groups]
    if not (sizes < few).any():
        return ""
    group = _level_at(hiding, hiding.groups, int(rows[sizes.argmin()]))
    return f"how many lack it where {group} ({int(sizes.min())} at this site)"


def title(table: CountedTable, names_subgroup: bool = True, names_row: bool = False) -> str:
    """Return the words by which an operator knows a table, such as "Table 1 by 'died'"."""
    question = table.plan.question
    names = [variable.name for variable in table.variables]
    by = f"by {names[-1]!r}" if table.groups.columns else "without groups"
    if table.kind == "model":
        # The time of Cox's model is none of its columns.
        columns = names[1:] if table.use.ranked is None else names[1:-1]
        words = f"model of {names[0]!r} on {listing(columns, _MOST_LISTED)}"
    elif table.kind == "curves":
        words = f"survival curves of {names[0]!r} {by}"
    elif table.is_row_of_table1 and names_row:
        words = f"Table 1 row {names[0]!r} {by}"
    elif table.kind == "Table 1":
        words = f"Table 1 {by}"
    else:
        words = f"analysis of {' by '.join(map(repr, names))}"
    if question.where and names_subgroup:
        words += f" (where {joined(map(str, question.where))})"
    return words


def _in_all_over_time(now: CountedTable, then: CountedTable, few: int) -> Closeness | None:
    columns = now.columns & then.columns
    if not (columns and _are_comparable(now, then)) or abs(now.size - then.size) >= few:
        return None
    old = then.records.where(then.is_counted)
    new = now.records.where(now.is_counted)
    between = record_changes.changes(old, new, sorted(columns)).size
    if 0 < between < few:
        return Closeness(is_of_a_part=False, records=between, cause=BY_REFRESH)
    return None


def _are_comparable(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the two have a column in common.

    A row of a Table 1 counts only by its own column. Its groups are a table of their own. The size
    of a whole cohort reads no column, and every other table counts a part of it.
    """
    for one, other in ((first, second), (second, first)):
        if one.is_row_of_table1 and one.rows.columns.isdisjoint(_read_by(other, one)):
            return False
    if first.is_a_whole_cohort or second.is_a_whole_cohort:
        return True
    return not (first.columns | first.chosen_by).isdisjoint(second.columns | second.chosen_by)


def _read_by(table: CountedTable, beside: CountedTable) -> frozenset[str]:
    return table.columns | table.chosen_apart_from(beside)


def _are_in_one_table1(first: CountedTable, second: CountedTable) -> bool:
    are_rows = first.is_row_of_table1 and second.is_row_of_table1
    return are_rows and first.plan is second.plan and first.table[-1] == second.table[-1]


def _cut(table: CountedTable, side: Side) -> _Cut:
    return _Cut(table, (side,), table.levels(side))


def _between_parts(
    first: CountedTable, second: CountedTable, weights: Counts, few: int
) -> Iterator[_Gap]:
    for one, other in product(first.sides, second.sides):
        if not one.columns.isdisjoint(other.columns):
            yield from _between_sides(_cut(first, one), _cut(second, other), weights, few)
    for cut, twin in product(_own_cuts(first, second), _own_cuts(second, first)):
        yield from _between_twins(cut, twin, weights, few)

    for table, subgroup in ((first, second), (second, first)):
        for side in table.sides:
            if side.values is None and not side.columns.isdisjoint(
                subgroup.chosen_apart_from(table)
            ):
                as_one_level = _Cut(subgroup, (), np.where(subgroup.is_counted, 0, MISSING))
                yield from _between_levels(_cut(table, side), as_one_level, weights, few)

        if subgroup.chosen_apart_from(table):
            inside_or_not = np.where(table.is_counted, subgroup.is_counted, MISSING)
            for cut in _own_cuts(table, subgroup):
                yield from _between_twins(cut, _Cut(subgroup, (), inside_or_not), weights, few)

    if _have_the_same_cells(first, second):
        cells = [_Cut(table, table.sides, table.cells()) for table in (first, second)]
        crossing = CrossedLevels(cells[0].levels, cells[1].levels, weights)
        for records in np.unique(crossing.between_single_levels()).tolist():
            yield _Gap(records, *cells)


def _events_between(first: CountedTable, second: CountedTable, few: int) -> Closeness | None:
    """Describe the worst of the small parts of curves' events, with all others as `further`."""
    parts = set()
    for curves, other in ((first, second), (second, first)):
        for found in close_times.small_parts(curves, other, few):
            part = f"among the events {found.when}"
            if curves.groups.columns:
                part = f"where {_level_at(curves, curves.groups, found.row)}, {part}"
            parts.add(Closeness(True, found.events, part, width=found.width))
    if not parts:
        return None
    cause = BY_TIMES
    if close_times.have_the_same_steps(first, second):
        cause = BY_EVENTS if first.has_groups_of(second) else BY_GROUPS
    worst, *others = sorted(parts, key=lambda each: (each.rank, each.part))
    further = tuple(f"{each.records} {each.part}" for each in others)
    return worst._replace(cause=cause, further=further)


def _have_the_same_cells(first: CountedTable, second: CountedTable) -> bool:
    are_open = first.opens_cells and second.opens_cells
    return are_open and first.columns == second.columns and not first.is_a_whole_cohort


def _cell_left_out(whole: CountedTable, part: CountedTable, few: int) -> Closeness | None:
    """Describe the cell of which the same table in a subgroup leaves out the fewest records.

    The two need share no record of it here, since other sites can fill it in both. In a Table 1,
    those that lack a value have a cell in each group.
    """
    if not _have_the_same_cells(whole, part):
        return None
    # A subgroup by the table's own columns leaves out the same cells at every site.
    if part.chosen_apart_from(whole) <= whole.columns or (part.subgroup > whole.subgroup).any():
        return None
    rows = np.flatnonzero(whole.is_in_a_group & (part.subgroup == 0))
    cells = np.zeros(len(rows), np.int64)
    for side in whole.sides:
        cells = cells * (side.levels.max(initial=0) + 2) + side.levels[rows] - MISSING
    _, places = np.unique(cells, return_inverse=True)
    sizes = np.bincount(places, whole.subgroup[rows])[places]
    if not (sizes < few).any():
        return None
    row = int(rows[sizes.argmin()])
    where = f"where {_cell_at(whole, whole.sides, row)}"
    return Closeness(is_of_a_part=True, records=int(sizes.min()), part=where, cause=BY_SUBGROUP)


def _own_cuts(table: CountedTable, beside: CountedTable) -> list[_Cut]:
    """Return the categorical sides whose columns the other table does not count."""
    sides = (side for side in table.sides if side.columns.isdisjoint(beside.columns))
    return [_cut(table, side) for side in sides if side.columns and side.values is None]


def _between_twins(one: _Cut, other: _Cut, weights: Counts, few: int) -> Iterator[_Gap]:
    """Compare the levels of different columns, where they agree too well for chance."""
    for overlap in CrossedLevels(one.levels, other.levels, weights).unions(few):
        if overlap.between <= min(overlap.shared, overlap.outside):
            yield _Gap(overlap.between, one, other)


def _between_sides(one: _Cut, other: _Cut, weights: Counts, few: int) -> Iterator[_Gap]:
    numbers, other_numbers = one.sides[0].values, other.sides[0].values
    if numbers is None and other_numbers is None:
        yield from _between_levels(one, other, weights, few)
    elif numbers is not None and other_numbers is not None:
        is_in_both = one.table.is_counted & other.table.is_counted
        differs = is_in_both & ~np.isclose(numbers, other_numbers, rtol=1e-9, atol=0)
        is_in_one = one.table.is_counted ^ other.table.is_counted
        yield _Gap(int(weights @ (differs | is_in_one)), one, other)


def _between_levels(one: _Cut, other: _Cut, weights: Counts, few: int) -> Iterator[_Gap]:
    crossing = CrossedLevels(one.levels, other.levels, weights)
    for records in np.unique(crossing.between_single_levels()).tolist():
        yield _Gap(records, one, other)
    yield from (_Gap(overlap.between, one, other) for overlap in crossing.unions(few))


def _least(gaps: Iterator[_Gap], weights: Counts, few: int) -> Closeness | None:
    """Describe the smallest gap of 1 to `few` - 1 records: where it is, and why."""
    small = [gap for gap in gaps if 0 < gap.records < few]
    if not small:
        return None
    gap = min(small, key=lambda gap: gap.records)
    one, other = gap.one, gap.other
    has_numbers = len(one.sides) == 1 and one.sides[0].values is not None
    names = joined(repr(side.name) for side in one.sides if side.columns)
    part = f"in some categories of {names}"
    if has_numbers:
        is_ranked = one.table.use.ranked is not None or other.table.use.ranked is not None
        part = f"in the numbers of {names}" if is_ranked else f"in the sum of {names}"
    cause = _why_they_differ(one, other)
    row = _row_of_both_levels(gap, weights)
    if row is not None:
        if not has_numbers:
            part = f"where {_cell_at(one.table, one.sides, row)}"
        is_between = (one.levels == one.levels[row]) ^ (other.levels == other.levels[row])
        cause = _why_left_out(one.table, other.table, is_between & (weights > 0)) or cause
    return Closeness(is_of_a_part=True, records=gap.records, part=part, cause=cause)


def _row_of_both_levels(gap: _Gap, weights: Counts) -> int | None:
    """If the gap lies between a single level of each cut, return a row that is in both."""
    places = []
    sizes = []
    for cut in (gap.one, gap.other):
        _, place = np.unique(cut.levels, return_inverse=True)
        places.append(place)
        sizes.append(np.bincount(place, weights)[place])
    _, pair = np.unique(places[0] * len(weights) + places[1], return_inverse=True)
    between = sizes[0] + sizes[1] - 2 * np.bincount(pair, weights)[pair]
    is_in_both = (gap.one.levels != MISSING) & (gap.other.levels != MISSING) & (weights > 0)
    rows = np.flatnonzero(is_in_both & (between == gap.records))
    return int(rows[0]) if len(rows) else None


def _cell_at(table: CountedTable, sides: tuple[Side, ...], row: int) -> str:
    return joined(_level_at(table, side, row) for side in sides if side.columns)


def _level_at(table: CountedTable, side: Side, row: int) -> str:
    variables = table.plan.question.variables
    labels = next(variable.labels for variable in variables if variable.name == side.name)
    level = side.levels[row]
    if level == MISSING:
        return f"{side.name!r} is missing"
    if side.values is not None:
        return f"{side.name!r} is known"
    if level >= len(labels):
        # A plan does not list the levels that are yet to be discovered.
        return f"{side.name!r} has one of its values"
    return f"{side.name!r} is {listing([labels[level]])}"


def _why_left_out(first: CountedTable, second: CountedTable, is_between: Truths) -> str:
    """Say why one of the tables leaves out some of these rows, or nothing if both count all."""
    is_left_out = is_between & (first.is_counted ^ second.is_counted)
    if (is_left_out & ((first.subgroup > 0) ^ (second.subgroup > 0))).any():
        return BY_SUBGROUP
    sides = (*first.sides, *second.sides)
    lacking = {side.name for side in sides if not side.has_a_level[is_left_out].all()}
    return f"for lack of {' or '.join(map(repr, sorted(lacking)))}" if lacking else ""


def _why_they_differ(one: _Cut, other: _Cut) -> str:
    """Name the sides by which the two cuts divide the same records in different ways."""
    if not other.sides:
        return BY_SUBGROUP
    sides = (*one.sides, *other.sides)
    names = list(dict.fromkeys(side.name for side in sides))
    # Of a cell's sides, one that both tables count alike is no cause.
    differing = [name for name in names if not _is_alike(name, sides)] or names
    if len(differing) == 1:
        return f"because of how {differing[0]!r} is defined"
    return f"because {joined(map(repr, sorted(differing)))} differ"


def _is_alike(name: str, sides: tuple[Side, ...]) -> bool:
    first, *others = (side.levels for side in sides if side.name == name)
    return any(np.array_equal(first, levels) for levels in others)
