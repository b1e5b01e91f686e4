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
from fedchi2_flwr.site.pair_counts import PairCounts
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
    """Yield the relations between the tables of two plans, which can be the same list.

    With `compares_all`, no work is saved on a table without a small count. That is for a site whose
    time the analyst can measure.
    """
    directions = [(own, others)] if own is others else [(own, others), (others, own)]
    matters: dict[CountedTable, bool] = {}
    candidates: list[Relation] = []
    for hiding_tables, undoing_tables in directions:
        for hiding in filter(_can_hide_a_row, hiding_tables):
            matters[hiding] = _has_a_small_count(hiding, min_cell)
            if matters[hiding] or compares_all:
                candidates += _candidates(hiding, undoing_tables)
    if not candidates:
        return

    sides = {(each.hiding, each.hiding.rows): None for each in candidates}
    sides |= {(each.undoing, each.by): None for each in candidates}
    weights = np.maximum(own[0].subgroup, others[0].subgroup)
    pairs = PairCounts({(table, side): table.levels(side) for table, side in sides}, weights)
    # Most pairs come twice, since either table can be the one that hides.
    verdicts: dict[frozenset[object], bool] = {}
    for candidate in candidates:
        ends = (candidate.hiding, candidate.hiding.rows), (candidate.undoing, candidate.by)
        if frozenset(ends) not in verdicts:
            verdicts[frozenset(ends)] = _holds(candidate, pairs.crossed(*ends), min_cell)
        if verdicts[frozenset(ends)] and matters[candidate.hiding]:
            yield candidate


def _can_hide_a_row(table: CountedTable) -> bool:
    # A small group of a Table 1 is not hidden among the others, but withholds everything.
    is_of_groups = table.kind == "Table 1" and not table.is_row_of_table1
    return table.hides_counts and table.rows.numbers is None and not is_of_groups


def _has_a_small_count(table: CountedTable, min_cell: int) -> bool:
    # A table that can hide counts has declared levels, and so a limited number of cells.
    counts = np.bincount(table.cells() - MISSING, table.weights)
    if table.is_row_of_table1:
        groups = table.sides[-1].levels
        lacks_a_value = ~table.is_counted & (groups != MISSING)
        missing = np.bincount(groups[lacks_a_value], table.subgroup[lacks_a_value])
        counts = np.concatenate([counts, missing])
    return bool(((counts > 0) & (counts < min_cell)).any())


def _candidates(hiding: CountedTable, tables: Sequence[CountedTable]) -> Iterator[Relation]:
    """Yield the relations that would matter, if the records bore them out."""
    groups = [side.columns for side in hiding.sides if side is not hiding.rows]
    for undoing in tables:
        if undoing is hiding or undoing.kind == "model":
            continue
        for side in undoing.sides[-2:]:
            # The totals of its own groups are open anyway.
            if side.numbers is None and side.columns not in groups:
                yield Relation(hiding, undoing, side)


def _holds(candidate: Relation, crossed: CrossedLevels, min_cell: int) -> bool:
    hiding, undoing, by = candidate
    # One table on nearly the same records is for `close_records` to report.
    if _is_the_same_table(hiding, undoing) and crossed.is_one_to_one:
        return False
    shares_a_column = not hiding.rows.columns.isdisjoint(by.columns)
    overlaps = (*crossed.unions(min_cell), *crossed.unions(1))
    return any(_is_an_equation(overlap, min_cell, shares_a_column) for overlap in overlaps)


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
