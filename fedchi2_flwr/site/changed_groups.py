"""Where a refresh changes many records, but only a few in one group of a table.

Results are given by group, so they can be subtracted by group. Of 30 new patients, one may have
died. The difference of two Table 1s by death is then that patient's whole record.

Like `close_records`, this is for the operator alone.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fedchi2_flwr.reading.records import Records
from fedchi2_flwr.site import record_changes
from fedchi2_flwr.site.counted_records import CountedTable
from fedchi2_flwr.site.typed_values import MISSING

# Every two groups of like size are compared, which a table with very many would make slow.
_MOST_GROUPS = 20


def fewest_changed(now: CountedTable, then: CountedTable, few: int) -> int | None:
    """Return the fewest records by which a group differs on two releases, if 1 to `few` - 1."""
    if not _have_the_same_groups(now, then):
        return None
    return min((count for count in _changes(now, then, few) if 0 < count < few), default=None)


def _have_the_same_groups(now: CountedTable, then: CountedTable) -> bool:
    for table in (now, then):
        if not (table.opens_cells and table.sides) or table.sides[-1].numbers is not None:
            return False
    # A row of a Table 1 adds only its own column to the groups, which are a table of their own.
    if (now.is_row_of_table1 or then.is_row_of_table1) and now.columns != then.columns:
        return False
    return now.sides[-1].columns == then.sides[-1].columns


def _changes(now: CountedTable, then: CountedTable, few: int) -> Iterator[int]:
    new, old = _group_sizes(now), _group_sizes(then)
    if max(len(new), len(old)) > _MOST_GROUPS:
        return
    # A group that only one of the two has differs in all its records.
    if len(new) != len(old):
        yield min(max(new, old, key=len).values())
    columns = sorted(now.columns & then.columns)
    # Levels can be numbered differently in the two, so groups are matched by sharing a record.
    for one, other in product(new, old):
        if abs(new[one] - old[other]) < few:
            change = record_changes.changes(_group(then, other), _group(now, one), columns)
            if change.added < new[one]:
                yield change.size


def _group_sizes(table: CountedTable) -> dict[int, int]:
    levels = table.levels(table.sides[-1])
    is_counted = levels != MISSING
    sizes = np.bincount(levels[is_counted], table.subgroup[is_counted])
    return {int(level): int(sizes[level]) for level in np.flatnonzero(sizes)}


def _group(table: CountedTable, level: int) -> Records:
    return table.records.where(table.levels(table.sides[-1]) == level)
