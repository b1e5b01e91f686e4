"""Where one column is in two answers, which then undo each other by their very definitions.

`audit` needs many records to tell an equation from chance. These need none:

==============================  =======================================================
Beside stage by death           the second answer opens
==============================  =======================================================
stage by sex, or in a model     the total of each stage, and so that of its hidden cell
a subgroup `stage == IV`        the size of the cover
the table with merged groups    a sum of cells, of which all but one may be open
the table less one category     the cover, or the hidden cell, as what is left over
the mean of stage               the sum of the hidden cells, each times its number
==============================  =======================================================

Two means in nested subgroups give the mean of the records in between, which no keeper has checked.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from fedchi2_flwr.site.audit import Undoing
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.related_numbers import (
    AGREEING_PER_EXCEPTION,
    has_far_numbers,
    may_be_withheld,
    numbers_of,
)
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts, Reals

# Some of a handful of ordinary numbers always stand out, so it takes this many times k to tell.
_RECORDS_BETWEEN_MEANS = 3
# Among fewer, a number stands out only if the nearer ones' squares are under this share of its own.
_COVER_IN_A_HANDFUL = 1 / 1000
# How seldom a handful of a column's ordinary numbers may agree so well.
_MOST_CHANCE = 1e-4


def pairs(
    hiding: Sequence[CountedTable], tables: Sequence[CountedTable]
) -> Iterator[tuple[CountedTable, CountedTable]]:
    """Yield each of the `hiding` tables with each other table that reads the column of its rows."""
    reading = defaultdict(list)
    for table in tables:
        # The groups and the subgroup of a Table 1 are in a table of their own.
        columns = table.rows.columns if table.is_row_of_table1 else table.columns | table.chosen_by
        for column in columns if len(table.sides) == len(table.table) else ():
            reading[column].append(table)
    for table in hiding:
        others = (other for column in sorted(table.rows.columns) for other in reading[column])
        yield from ((table, other) for other in dict.fromkeys(others) if other is not table)


def undoing(hiding: CountedTable, other: CountedTable) -> Undoing | None:
    """Return how the other table counts or sums the hiding one's cells again, if it does."""
    sides = (other.rows,) if other.is_row_of_table1 else other.sides
    reading = [side for side in sides if not side.columns.isdisjoint(hiding.rows.columns)]
    by = reading[0] if reading else other.subgroup_as_a_side
    if _is_a_repeat(hiding, other) or _are_checked_together(hiding, other):
        return None
    is_mean = other.is_row_of_table1 and by.numbers is not None
    if is_mean and hiding.rows.values is None:
        sums_cells = _are_aligned(hiding, other) and _has_single_numbers(hiding, other)
        return Undoing(hiding, other, by, hiding.is_in_a_group) if sums_cells else None
    # Two rows of a Table 1 hide a few missing values alike, and only a mean opens a mean's sums.
    is_beside = other.is_row_of_table1 and hiding.has_groups_of(other)
    if is_beside and not (hiding.rows.values is None and by.values is None):
        return None
    if _may_agree_by_chance(hiding, other) and not _are_aligned(hiding, other):
        return None

    lots = _common_lots(_cells(hiding), _sets(other, hiding))
    is_in_a_lot = lots != MISSING
    are_means = is_mean and hiding.rows.numbers is not None
    if are_means and is_in_a_lot.any() and _have_the_same_numbers(hiding, other):
        return Undoing(hiding, other, by, is_in_a_lot)
    # To count a whole group again tells nothing.
    groups = _crossed([side for side in hiding.sides if side is not hiding.rows], hiding)
    is_undone = _is_divided(groups, lots)
    if not is_undone.any():
        return None
    divides_values = _is_divided(np.where(hiding.is_counted, groups, MISSING), lots).any()
    only_missing = not divides_values or _model_checks_the_table(other, hiding)
    # A model gives ranges for its counts if its own study's Table 1 hides a few missing values.
    if only_missing and other.kind == "model" and other.plan is hiding.plan:
        return None
    return Undoing(hiding, other, by, is_undone, only_missing)


def have_unguarded_difference(first: CountedTable, second: CountedTable, few: int) -> bool:
    """Say whether two means are of nested subgroups, and a few of the rest stand out."""
    for numbers in _numbers_between(first, second, few):
        if len(numbers) >= _RECORDS_BETWEEN_MEANS * few:
            if has_far_numbers(numbers - np.median(numbers), few):
                return True
        elif _stand_out_in_a_handful(numbers) and not _agree_by_chance(numbers, second):
            return True
    return False


def may_have_unguarded_difference(first: CountedTable, second: CountedTable, few: int) -> bool:
    """Say whether a few of a handful between two means stand out, if only as rare events do."""
    between = _numbers_between(first, second, few)
    handfuls = (numbers for numbers in between if len(numbers) < _RECORDS_BETWEEN_MEANS * few)
    return any(map(_stand_out_in_a_handful, handfuls))


def may_hide_alone(hiding: CountedTable, alike: Sequence[CountedTable], few: int) -> bool:
    """Say whether a table may hide a cell that all the `alike` ones open, and so give.

    They are the same table in subgroups that add up. A cell that is small at this site can be large
    in their pooled counts, so nothing here shows that they hide it too.
    """
    # What lies between a whole and its other half is judged as for any two close answers.
    if len(alike) <= 2:
        return False
    if hiding.rows.numbers is not None:
        return may_be_withheld(hiding, few)
    rows = hiding.is_in_a_group
    counts = np.bincount(_cells(hiding)[rows], hiding.subgroup[rows])
    return bool(((counts > 0) & (counts < few)).any())


def is_the_same_table(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the two are of one kind, and have the same columns in the same places."""
    # A Table 1 and a test hide other counts, unless one plan has the two agree.
    if first.kind != second.kind and (first.plan is not second.plan or second.kind == "model"):
        return False
    if (first.rows.values is None) != (second.rows.values is None):
        return False
    return [side.columns for side in first.sides] == [side.columns for side in second.sides]


def _numbers_between(first: CountedTable, second: CountedTable, few: int) -> list[Reals]:
    """Return each group's numbers that only the first has, if two means are of nested subgroups."""
    are_means = first.rows.numbers is not None and second.rows.numbers is not None
    if not (are_means and first.is_row_of_table1 and second.is_row_of_table1):
        return []
    between = first.weights - second.weights
    if not between.any() or (between < 0).any() or not _have_the_same_numbers(first, second):
        return []
    rows = np.flatnonzero(between)
    numbers = np.repeat(numbers_of(first)[rows], between[rows])
    # Without groups in common, only the sums over all groups can be subtracted.
    groups = np.repeat(first.groups.levels[rows], between[rows]) * first.has_groups_of(second)
    # Fewer records than these are for `close_records` to report.
    return [numbers[groups == group] for group in np.flatnonzero(np.bincount(groups) >= few)]


def _stand_out_in_a_handful(numbers: Reals) -> bool:
    exceptions = len(numbers) // (AGREEING_PER_EXCEPTION + 1)
    return has_far_numbers(numbers - np.median(numbers), exceptions + 1, _COVER_IN_A_HANDFUL)


def _agree_by_chance(numbers: Reals, rest: CountedTable) -> bool:
    """Say whether their median is so common among the rest that this many may well have it."""
    median = np.median(numbers)
    agreeing = np.count_nonzero(numbers == median)
    share = rest.weights @ (numbers_of(rest) == median) / max(1, rest.size)
    return bool(2 * agreeing > len(numbers) and share**agreeing > _MOST_CHANCE)


def _is_a_repeat(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the two have the same records in the same cells, and so hide the same."""
    if not is_the_same_table(first, second):
        return False
    if not np.array_equal(first.is_counted, second.is_counted):
        return False
    return CrossedLevels(first.cells(), second.cells(), first.subgroup).is_one_to_one


def _are_checked_together(hiding: CountedTable, other: CountedTable) -> bool:
    """Say whether curves have the very variable of a row in their own study's Table 1.

    If that row would hide a count, the keepers withhold it whole, or refuse the curves.
    """
    is_in_one_study = other.kind == "curves" and other.plan is hiding.plan
    return is_in_one_study and hiding.is_row_of_table1 and hiding.table[0] in other.table


def _may_agree_by_chance(hiding: CountedTable, other: CountedTable) -> bool:
    """Say whether other columns decide which records the two count.

    A small cell can then be whole in both, but no analyst would know that.
    """
    own, theirs = hiding.conditions, other.conditions
    differing = [(own | theirs)[condition] for condition in own.keys() ^ theirs.keys()]
    return other.kind == "model" or any(not each <= hiding.columns for each in differing)


def _are_aligned(hiding: CountedTable, other: CountedTable) -> bool:
    """Say whether each table counts all of each cell of the other, or none of it."""
    if np.array_equal(hiding.is_counted, other.is_counted):
        return True
    return not (
        _is_divided(_cells(hiding), other.is_counted).any()
        or _is_divided(_sets(other, hiding), hiding.is_in_a_group).any()
    )


def _has_single_numbers(categories: CountedTable, mean: CountedTable) -> bool:
    """Say whether most records are in categories of one number each, as those of a score are.

    The sum of the numbers then is an equation in the counts. Bands of age give none.
    """
    is_in_both = categories.is_counted & mean.is_counted
    levels = np.where(is_in_both, categories.rows.levels, MISSING)
    is_single = is_in_both & ~_is_divided(levels, numbers_of(mean))
    return bool(2 * categories.subgroup @ is_single > categories.subgroup @ is_in_both)


def _have_the_same_numbers(first: CountedTable, second: CountedTable) -> bool:
    is_in_both = first.is_counted & second.is_counted
    one, other = numbers_of(first)[is_in_both], numbers_of(second)[is_in_both]
    return bool(np.allclose(one, other, rtol=1e-9, atol=0))


def _model_checks_the_table(model: CountedTable, table: CountedTable) -> bool:
    """Say whether it is a model that is refused if a cell of this table is small."""
    if model.kind != "model" or model.plan.min_cell < table.plan.min_cell or len(table.sides) != 2:
        return False

    def is_like(side: Side, other: Side) -> bool:
        if side.columns != other.columns or side.numbers is not None:
            return False
        return CrossedLevels(side.levels, other.levels, table.subgroup).is_one_to_one

    # It checks each column against having the event or not, whichever gives the table its rows.
    outcome, *columns = model.sides
    is_yes_or_no = model.variables[0].size <= 2 and outcome.levels.max(initial=0) <= 1
    return is_yes_or_no and any(
        is_like(outcome, one) and is_like(column, other)
        for one, other in permutations(table.sides)
        for column in columns
    )


def _common_lots(first: Counts, second: Counts) -> Counts:
    """Number the least lots of rows that are a union of sets of either kind. Others are MISSING."""
    width = int(second.max(initial=0)) + 2
    pairs, places = np.unique((first - MISSING) * width + second - MISSING, return_inverse=True)
    ends = [np.unique(end, return_inverse=True)[1] for end in np.divmod(pairs, width)]
    is_in_both = (pairs >= width) & (pairs % width > 0)
    # Each pair of sets takes the least number of any pair that has one of its two.
    lots = np.where(is_in_both, np.arange(len(pairs)), MISSING)
    while True:
        before = lots
        for end in ends:
            least = np.full(len(pairs), len(pairs))
            np.minimum.at(least, end, lots)
            lots = least[end]
        if np.array_equal(lots, before):
            return lots[places]


def _is_divided(sets: Counts, values: Counts | Reals | Truths) -> Truths:
    """Say of each row whether it is in a set whose rows have different values."""
    is_in_a_set = sets != MISSING
    _, firsts, places = np.unique(sets, return_index=True, return_inverse=True)
    differs = values != values[firsts][places]
    is_divided: Truths = is_in_a_set & (np.bincount(places, differs) > 0)[places]
    return is_divided


def _cells(table: CountedTable) -> Counts:
    """Number each row's cell. In a Table 1, those that lack a value have a cell in each group."""
    return _crossed(table.sides, table)


def _sets(table: CountedTable, hiding: CountedTable) -> Counts:
    """Number the sets that a table opens, as far as they follow the hiding table's columns."""
    sides = [side for side in table.opened_sides if not side.columns.isdisjoint(hiding.columns)]
    # Without its cells, a table opens the totals of one side at a time.
    if not table.opens_cells:
        of_rows = [side for side in sides if not side.columns.isdisjoint(hiding.rows.columns)]
        sides = (of_rows or sides)[:1]
    return np.where(table.is_counted, _crossed(sides, table), MISSING)


def _crossed(sides: Sequence[Side], table: CountedTable) -> Counts:
    cells = np.zeros(len(table.subgroup), np.int64)
    for side in sides:
        cells = cells * (side.levels.max(initial=0) + 2) + side.levels - MISSING
    return np.where(table.is_in_a_group, cells, MISSING)
