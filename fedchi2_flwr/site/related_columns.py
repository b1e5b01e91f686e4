"""Where one table would give away a count that another hides, because their columns are related.

A table of stage by death hides the one death in stage I, and to cover it the deaths in stage IV. If
`metastatic` means stage IV, its table opens the cover. Two things must hold for that:

- Some categories of one column hold the same records as some of the other, or very nearly. Columns
  that are only correlated, however strongly, give no such equation.
- One of the tables has a count to hide. A site cannot see the pooled counts, but a small one is
  small at every site that has a part in it.

A site with few records cannot tell a relation from chance, and then finds none.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.overlaps import CrossedLevels, Overlap
from fedchi2_flwr.site.typed_values import MISSING

# How seldom two unrelated columns may agree so well. A Table 1 has hundreds of pairs.
_MOST_CHANCE = 1e-4
# How many records must agree for each one that does not.
_AGREEING_PER_EXCEPTION = 4


class Relation(NamedTuple):
    """The totals of the side `by` of the table `undoing` can give what the table `hiding` hides."""

    hiding: CountedTable
    undoing: CountedTable
    by: Side


def relations(
    own: Sequence[CountedTable],
    others: Sequence[CountedTable],
    min_cell: int,
    compares_all: bool = False,
) -> Iterator[Relation]:
    """Yield the relations between `own` tables and `others`, which can be the same list.

    With `compares_all`, no work is saved on a table without a small count. That is for a site whose
    time the analyst can measure.
    """
    directions = [(own, others)] if own is others else [(own, others), (others, own)]
    for hiding_tables, undoing_tables in directions:
        for hiding in filter(_can_hide_a_row, hiding_tables):
            matters = _has_a_small_count(hiding, min_cell)
            for undoing in undoing_tables if matters or compares_all else ():
                found = list(_relations_of(hiding, undoing, min_cell))
                if matters:
                    yield from found


def _can_hide_a_row(table: CountedTable) -> bool:
    # A small group of a Table 1 is not hidden among the others, but withholds everything.
    is_of_groups = table.kind == "Table 1" and not table.is_row_of_table1
    return table.hides_counts and table.rows.numbers is None and not is_of_groups


def _has_a_small_count(table: CountedTable, min_cell: int) -> bool:
    _, cells = np.unique(table.cells(), return_inverse=True)
    counts = np.bincount(cells, table.weights)
    if table.is_row_of_table1:
        groups = table.sides[-1].levels
        lacks_a_value = ~table.is_counted & (groups != MISSING)
        missing = np.bincount(groups[lacks_a_value], table.subgroup[lacks_a_value])
        counts = np.concatenate([counts, missing])
    return bool(((counts > 0) & (counts < min_cell)).any())


def _relations_of(hiding: CountedTable, undoing: CountedTable, min_cell: int) -> Iterator[Relation]:
    if undoing is hiding or undoing.kind == "model":
        return
    rows = hiding.rows
    groups = [side.columns for side in hiding.sides if side is not rows]
    weights = np.maximum(hiding.subgroup, undoing.subgroup)
    for side in undoing.sides[-2:]:
        # The totals of its own groups are open anyway.
        if side.numbers is not None or side.columns in groups:
            continue
        crossing = CrossedLevels(hiding.levels(rows), undoing.levels(side), weights)
        if _is_the_same_table(hiding, undoing) and crossing.is_one_to_one:
            continue
        shares_a_column = not rows.columns.isdisjoint(side.columns)
        overlaps = (*crossing.unions(min_cell), *crossing.unions(1))
        if any(_is_an_equation(overlap, min_cell, shares_a_column) for overlap in overlaps):
            yield Relation(hiding, undoing, side)


def _is_the_same_table(first: CountedTable, second: CountedTable) -> bool:
    # A Table 1 and a test hide other counts, unless one plan has the two agree.
    if first.kind != second.kind and first.plan is not second.plan:
        return False
    return [side.columns for side in first.sides] == [side.columns for side in second.sides]


def _is_an_equation(overlap: Overlap, min_cell: int, shares_a_column: bool) -> bool:
    agreeing = min(overlap.shared, overlap.outside)
    if not agreeing or overlap.between >= min_cell:
        return False
    if shares_a_column:
        # Close cuts of one column are for `close_records` to report.
        return not overlap.between
    if agreeing < _AGREEING_PER_EXCEPTION * overlap.between:
        return False
    # Two random sets of at most m + d records out of n share m with at most this chance.
    log_chance = 2 * _log_choices(agreeing + overlap.between, agreeing)
    log_chance -= _log_choices(sum(overlap), agreeing)
    return log_chance < math.log(_MOST_CHANCE)


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
