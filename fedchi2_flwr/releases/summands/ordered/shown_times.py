"""Which of the study's times a curve shows under `min_cell`.

Without censoring, n S is the number of records left, so a curve is a table of counts. With
censoring, S and its error still give about the events in each step. So the shown times must cut a
group's events into pieces of which none is small. With k = 5 and 21 events:

==================  =====  =======  =====  =======  =====
events up to then   0      3        9      18       21
the time is         shown  skipped  shown  skipped  shown
==================  =====  =======  =====  =======  =====

The fourth time has 9 events since the last one shown, but it would leave 3, which the group's total
would give away. A time is also skipped if fewer than k records outlive it, even if none does: that
the curve has ended would tell of the last record's time and outcome.

Each verdict depends on the earlier ones. They are worked out under seal, beside the product,
and so need no stage of their own.
"""

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate


def shown_times(
    events_by_then: Sealed, events: Sealed, survivors: Sealed, min_cell: int, most: int
) -> Sealed:
    """Return a sealed 1 for each group and time that is shown. No count exceeds `most`."""
    groups, times = events_by_then.shape
    least = least_open_count(min_cell)
    most = max(most, least)

    def is_not_small(counts: Sealed) -> Sealed:
        return routines.at_least(counts * (counts - least), -0.5, most**2, tolerance=0.25)

    has_survivors = routines.at_least(survivors, min_cell - 0.5, most, tolerance=0.25)
    may_be_shown = has_survivors * is_not_small(events[:, None] - events_by_then)

    # A step ends at a time, and begins at the curve's start or at an earlier time.
    ends, beginnings = np.tril_indices(times)
    at_beginnings = concatenate([Sealed.of(np.zeros((groups, 1))), events_by_then], axis=1)
    steps = events_by_then[:, ends] - at_beginnings[:, beginnings]
    is_allowed = is_not_small(steps) * may_be_shown[:, ends]

    # It has a single 1 for each group, where the next step begins.
    is_last_shown = Sealed.of(np.ones((groups, 1)))
    shown = []
    for time in range(times):
        is_taken = is_last_shown * is_allowed[:, ends == time]
        shown.append(is_taken.sum(axis=1)[:, None])
        is_last_shown = concatenate([is_last_shown - is_taken, shown[-1]], axis=1)
    return concatenate(shown, axis=1)
