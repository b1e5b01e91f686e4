"""Where only a few events lie between the times of survival curves and those of another answer.

A curve's times act like edges. The keepers check each step of one set of curves, and never what
is left of a step once another answer has cut it:

===============================  ===========================================================
Beside curves at 90 and 180      the analyst can tell the events
===============================  ===========================================================
curves at 91                     of day 91
curves at 30, 90 and 180         up to day 30, and from there to day 90
a table of the time, cut at 100  from day 90 to day 100, and likewise for a subgroup
curves of all, or of a subgroup  of a group's skipped step, or of those outside the subgroup
the same curves on later data    that a step has gained
===============================  ===========================================================

So the events are divided by all that either answer tells apart, and each small part is reported.
The narrowest comes first, since other sites are least likely to have events there too.
Round times follow from the pooled records. A site cannot know them, and lets them fall anywhere.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.typed_values import Truths
from fedchi2_flwr.stats.tables import Counts, Reals


class FewEvents(NamedTuple):
    """Some events that two answers set apart.

    `when` is words such as "after time 90", and `row` is one of the events. `width` is the length
    of their step as a share of the last time, and is infinite for a step without two known ends.
    """

    events: int
    when: str
    row: int = 0
    width: float = math.inf


def small_parts(curves: CountedTable, other: CountedTable, few: int) -> list[FewEvents]:
    """Return each part of 1 to `few` - 1 events that the other answer cuts off curves."""
    if curves.steps is None:
        return []
    if other.steps is None:
        cuts = list(_cuts_of_the_time(curves, other))
        return _small_parts([curves], cuts, curves.groups, few) if cuts else []
    if not _have_one_time(curves, other) or _are_the_same(curves, other):
        return []
    return _small_parts([curves, other], [], curves.groups, few)


def have_the_same_steps(first: CountedTable, second: CountedTable) -> bool:
    """Say whether both are curves, and divide the follow-up alike."""
    if first.steps is None or second.steps is None or _times(first) != _times(second):
        return False
    is_in_both = first.is_counted & second.is_counted
    return np.array_equal(_numbers(first)[is_in_both], _numbers(second)[is_in_both])


def fewest_changed(now: CountedTable, then: CountedTable, few: int) -> FewEvents | None:
    """Return the least change, of 1 to `few` - 1 events, in a step of curves on two releases."""
    if now.steps is None or then.steps is None or not _have_one_time(now, then):
        return None
    times = _all_times([now, then])
    by_group = now.variables[-1] == then.variables[-1]
    new, old = (_events_by_step(table, times, by_group) for table in (now, then))
    changes = (new - old) + (old - new)
    if not changes:
        return None
    (_, step), events = changes.most_common()[-1]
    return FewEvents(events, _when(times, step)) if events < few else None


def _have_one_time(first: CountedTable, second: CountedTable) -> bool:
    """Two endpoints can share a first date, and are still different times."""
    own, theirs = first.sides[0].columns, second.sides[0].columns
    return own <= theirs or theirs <= own


def _are_the_same(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the two have the same events in the same steps, and so skip the same."""
    is_event = _is_event(first)
    return (
        _times(first) == _times(second)
        and first.has_groups_of(second)
        and np.array_equal(is_event, _is_event(second))
        and np.array_equal(_numbers(first)[is_event], _numbers(second)[is_event])
    )


def _cuts_of_the_time(curves: CountedTable, table: CountedTable) -> Iterator[Counts]:
    """Yield each row's class, for each way in which the table goes by the curves' time."""
    time, status, _ = curves.sides
    sides = (table.rows,) if table.is_row_of_table1 else table.sides
    for side in sides:
        # A status can come from the time too, as when follow-up ends after a year.
        is_status = np.array_equal(side.levels, status.levels)
        if time.columns <= side.columns and side.values is None and not is_status:
            yield side.levels
    if time.columns <= table.chosen_apart_from(curves):
        yield table.subgroup_as_a_side.levels


def _small_parts(
    all_curves: Sequence[CountedTable], cuts: Sequence[Counts], groups: Side, few: int
) -> list[FewEvents]:
    """Cross the curves' steps with the groups and the further `cuts`, among all their events."""
    first = all_curves[0]
    rows = np.flatnonzero(np.any([_is_event(table) for table in all_curves], axis=0))
    if not len(rows):
        return []
    classes = [groups.levels, *cuts]
    for table in all_curves:
        classes.append(np.where(_is_event(table), _steps(table, _times(table)), -1))
    _, firsts, parts = np.unique(
        np.column_stack(classes)[rows], axis=0, return_index=True, return_inverse=True
    )
    sizes = np.bincount(parts.ravel(), first.records.weights[rows])
    is_small = sizes < few
    # Other times can move which steps are skipped, so any small step counts.
    found = []
    for row, size in zip(rows[firsts[is_small]].tolist(), sizes[is_small].tolist(), strict=True):
        time = _numbers(first)[row]
        # Times in another unit cannot go into one list.
        times = _all_times([each for each in all_curves if _numbers(each)[row] == time] or [first])
        step = int(np.searchsorted(times, time))
        found.append(FewEvents(int(size), _when(times, step), row, _width(times, step)))
    return found


def _events_by_step(
    table: CountedTable, times: tuple[float, ...], by_group: bool
) -> Counter[tuple[int, float]]:
    rows = np.flatnonzero(_is_event(table))
    groups = table.groups.levels[rows] if by_group else np.zeros(len(rows))
    cells = np.column_stack([groups, _steps(table, times)[rows]])
    cells, places = np.unique(cells, axis=0, return_inverse=True)
    events = np.bincount(places.ravel(), table.subgroup[rows]).tolist()
    return Counter(
        {(int(group), step): int(n) for (group, step), n in zip(cells, events, strict=True)}
    )


def _steps(table: CountedTable, times: tuple[float, ...]) -> Reals:
    """Number each row's step. One ends with its time. Without `times`, each value is a step."""
    numbers = _numbers(table)
    return np.searchsorted(times, numbers).astype(float) if times else numbers


def _width(times: tuple[float, ...], step: int) -> float:
    if step == len(times):
        return math.inf
    start = times[step - 1] if step else 0
    return (times[step] - start) / (times[-1] or 1)


def _all_times(all_curves: Sequence[CountedTable]) -> tuple[float, ...]:
    """Return the times of all these curves, or none if some have round ones."""
    lists = list(map(_times, all_curves))
    return tuple(sorted(set().union(*lists))) if all(lists) else ()


def _when(times: tuple[float, ...], step: float) -> str:
    if not times:
        return "in a step, depending on which round times are chosen"
    place = int(step)
    if place == 0:
        return f"up to time {times[0]:.12g}"
    after = f"after time {times[place - 1]:.12g}"
    return after if place == len(times) else f"{after} and up to {times[place]:.12g}"


def _times(table: CountedTable) -> tuple[float, ...]:
    return table.steps.times if table.steps else ()


def _numbers(table: CountedTable) -> Reals:
    numbers = table.sides[0].numbers
    if numbers is None:
        raise ValueError("the curves have no numeric time")
    return numbers


def _is_event(table: CountedTable) -> Truths:
    if table.steps is None:
        raise ValueError("only curves have events")
    return table.is_counted & table.steps.is_event
