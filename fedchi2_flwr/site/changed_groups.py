"""Where a refresh changes many records, but only a few in one group of a table.

Results are given by group, so they can be subtracted by group. Of 30 new patients, one may have
died. The difference of two Table 1s by death is then that patient's whole record. A model's groups
are the classes of its outcome, since it rests on the sum of each column over the events.

Like `close_records`, this is for the operator alone.
"""

from collections.abc import Iterator

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.record_changes import RecordComparison
from fedchi2_flwr.stats.tables import Counts


def fewest_changed(now: CountedTable, then: CountedTable, few: int) -> int | None:
    """Return the fewest records by which a group differs on two releases, if 1 to `few` - 1."""
    if not _have_the_same_groups(now, then):
        return None
    return min((count for count in _changes(now, then, few) if 0 < count < few), default=None)


def grouping(table: CountedTable) -> Side:
    """Return the variable that gives a table its groups, or a model its outcome."""
    return table.sides[0] if table.kind == "model" else table.groups


def _have_the_same_groups(now: CountedTable, then: CountedTable) -> bool:
    for table in (now, then):
        if table.is_a_whole_cohort or (table.kind != "model" and table.groups.numbers is not None):
            return False
    # A row of a Table 1 adds only its own column to the groups, which are a table of their own.
    if (now.is_row_of_table1 or then.is_row_of_table1) and now.columns != then.columns:
        return False
    return grouping(now).columns == grouping(then).columns


def _changes(now: CountedTable, then: CountedTable, few: int) -> Iterator[int]:
    new_groups, old_groups = _groups(now), _groups(then)
    new, old = _sizes(now, new_groups), _sizes(then, old_groups)
    # The sizes alone rule out most tables of a file that has grown. 0 stands for an absent group.
    gaps = np.abs(np.subtract.outer([0, *new.values()], [0, *old.values()]))
    if np.count_nonzero(gaps < few) == 1:
        return

    columns = sorted(now.columns & then.columns)
    comparison = RecordComparison(
        then.records.where(then.is_counted), now.records.where(now.is_counted), columns
    )
    # Levels can be numbered differently in the two, so groups are matched by sharing a record.
    for shared in comparison.shared_by_groups(columns, old_groups, new_groups):
        for (before, after), common in shared.items():
            yield max(old[before], new[after]) - common
        # A group without a match differs in all its records, unless the subgroups lie apart anyway.
        if shared or now.conditions == then.conditions:
            yield from (old[level] for level in old.keys() - {before for before, _ in shared})
            yield from (new[level] for level in new.keys() - {after for _, after in shared})


def _groups(table: CountedTable) -> Counts:
    """Return the group of each row that is counted. A numeric outcome is either 0 or an event."""
    side = grouping(table)
    levels = side.levels if side.numbers is None else (side.numbers != 0).astype(np.int64)
    return levels[table.is_counted]


def _sizes(table: CountedTable, groups: Counts) -> dict[int, int]:
    sizes = np.bincount(groups, table.subgroup[table.is_counted])
    return {int(level): int(sizes[level]) for level in np.flatnonzero(sizes)}
