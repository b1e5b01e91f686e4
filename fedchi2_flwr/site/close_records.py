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
=================================  ======================================================

A site sees only its own records. Where few of them lie between two answers, other sites may add
more. But wherever few lie between the pooled answers, some site has few. What is found here is for
the operator alone: a refusal that rested on it would tell the analyst about the records.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site import changed_groups, record_changes
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import joined, listing

_MOST_LISTED = 3


class Closeness(NamedTuple):
    """How many records lie between two answers: in all, or else in one part of them."""

    is_of_a_part: bool
    records: int


def closeness(first: CountedTable, second: CountedTable, few: int) -> Closeness | None:
    """Return the plainest difference of 1 to `few` - 1 records, if there is one."""
    if not _are_comparable(first, second):
        return None
    if _are_in_one_table1(first, second):
        # Its rows differ by their missing values, which it hides itself.
        weights = np.minimum(first.weights, second.weights)
        differences = _between_sides(first, first.rows, second, second.rows, weights, few)
        return _least(differences, few)

    # The sizes alone rule out most pairs of a large study.
    if abs(first.size - second.size) < few:
        between = int(np.abs(first.weights - second.weights).sum())
        if 0 < between < few:
            return Closeness(is_of_a_part=False, records=between)
    return _least(_between_parts(first, second, few), few)


def closeness_over_time(now: CountedTable, then: CountedTable, few: int) -> Closeness | None:
    """Do the same for tables on two data releases, whose rows can be matched only by their values.

    A refresh changes many records, but a subgroup of them can differ in one, and so can a group.
    """
    if in_all := _in_all_over_time(now, then, few):
        return in_all
    in_a_group = changed_groups.fewest_changed(now, then, few)
    return Closeness(is_of_a_part=True, records=in_a_group) if in_a_group else None


def title(table: CountedTable, names_subgroup: bool = True) -> str:
    """Return the words by which an operator knows a table, such as "Table 1 by 'died'"."""
    question = table.plan.question
    names = [question.variables[place].name for place in table.table]
    if table.kind == "model":
        words = f"model of {names[0]!r} on {listing(names[1:], _MOST_LISTED)}"
    elif table.kind == "Table 1":
        words = f"Table 1 by {names[-1]!r}"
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
    return Closeness(is_of_a_part=False, records=between) if 0 < between < few else None


def _are_comparable(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the two have a column in common.

    A row of a Table 1 counts only by its own column. Its groups are a table of their own.
    """
    for one, other in ((first, second), (second, first)):
        if one.is_row_of_table1 and one.rows.columns.isdisjoint(_read_by(other, one)):
            return False
    chosen_by = [frozenset().union(*table.conditions.values()) for table in (first, second)]
    return not (first.columns | chosen_by[0]).isdisjoint(second.columns | chosen_by[1])


def _read_by(table: CountedTable, beside: CountedTable) -> frozenset[str]:
    return table.columns | _choosing(table, beside)


def _choosing(table: CountedTable, beside: CountedTable) -> frozenset[str]:
    """Return the columns of the conditions that the one table has, and the other has not."""
    own = table.conditions.keys() - beside.conditions.keys()
    return frozenset().union(*(table.conditions[condition] for condition in own))


def _are_in_one_table1(first: CountedTable, second: CountedTable) -> bool:
    are_rows = first.is_row_of_table1 and second.is_row_of_table1
    return are_rows and first.plan is second.plan and first.table[-1] == second.table[-1]


def _between_parts(first: CountedTable, second: CountedTable, few: int) -> Iterator[int]:
    weights = np.maximum(first.subgroup, second.subgroup)
    for one, other in product(first.sides, second.sides):
        if not one.columns.isdisjoint(other.columns):
            yield from _between_sides(first, one, second, other, weights, few)
    for levels, twin in product(_own_levels(first, second), _own_levels(second, first)):
        yield from _between_twins(levels, twin, weights, few)

    for table, subgroup in ((first, second), (second, first)):
        for side in table.sides:
            if side.numbers is None and not side.columns.isdisjoint(_choosing(subgroup, table)):
                as_one_level = np.where(subgroup.is_counted, 0, MISSING)
                yield from _between_levels(table.levels(side), as_one_level, weights, few)

        if _choosing(subgroup, table):
            inside_or_not = np.where(table.is_counted, subgroup.is_counted, MISSING)
            for levels in _own_levels(table, subgroup):
                yield from _between_twins(levels, inside_or_not, weights, few)

    if first.opens_cells and second.opens_cells and first.columns == second.columns:
        cells = CrossedLevels(first.cells(), second.cells(), weights)
        yield from np.unique(cells.between_single_levels()).tolist()


def _own_levels(table: CountedTable, beside: CountedTable) -> list[Counts]:
    """Return the levels of each categorical side whose columns the other table does not count."""
    sides = (side for side in table.sides if side.columns.isdisjoint(beside.columns))
    return [table.levels(side) for side in sides if side.numbers is None]


def _between_twins(first: Counts, second: Counts, weights: Counts, few: int) -> Iterator[int]:
    """Compare the levels of different columns, where they agree too well for chance."""
    for overlap in CrossedLevels(first, second, weights).unions(few):
        if overlap.between <= min(overlap.shared, overlap.outside):
            yield overlap.between


def _between_sides(
    first: CountedTable, one: Side, second: CountedTable, other: Side, weights: Counts, few: int
) -> Iterator[int]:
    if one.numbers is None and other.numbers is None:
        yield from _between_levels(first.levels(one), second.levels(other), weights, few)
    elif one.numbers is not None and other.numbers is not None:
        is_in_both = first.is_counted & second.is_counted
        differs = is_in_both & ~np.isclose(one.numbers, other.numbers, rtol=1e-9, atol=0)
        yield int(weights @ (differs | (first.is_counted ^ second.is_counted)))


def _between_levels(first: Counts, second: Counts, weights: Counts, few: int) -> Iterator[int]:
    crossing = CrossedLevels(first, second, weights)
    yield from np.unique(crossing.between_single_levels()).tolist()
    yield from (overlap.between for overlap in crossing.unions(few))


def _least(differences: Iterator[int], few: int) -> Closeness | None:
    small = [records for records in differences if 0 < records < few]
    return Closeness(is_of_a_part=True, records=min(small)) if small else None
