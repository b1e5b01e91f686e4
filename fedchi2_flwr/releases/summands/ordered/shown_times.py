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

A skip says that a few events lie in a stretch of time, so the analyst must not be able to make that
stretch short. A time that is *close* to the one before it, as 91 is to 90, is therefore skipped
with no event in its step too. The exception is a curve that has no events left to come.

Each verdict depends on the earlier ones. They are worked out under seal, beside the product,
and so need no stage of their own.
"""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate

# A time is close if the one before it is over four fifths of it. The rest allows for rounding.
_CLOSE = 0.8 + 1e-9


def shown_times(
    times: Sequence[float],
    events_by_then: Sealed,
    events: Sealed,
    survivors: Sealed,
    min_cell: int,
    most: int,
) -> Sealed:
    """Return a sealed 1 for each group and time that is shown. No count exceeds `most`."""
    groups = events.size
    least = least_open_count(min_cell)
    most = max(most, least)

    def is_large(counts: Sealed, or_zero: Sealed) -> Sealed:
        """Return a 1 where `counts` is not below the least open count, or else `or_zero` is 0."""
        return routines.at_least(or_zero * (counts - least), -0.5, most**2, tolerance=0.25)

    has_survivors = routines.at_least(survivors, min_cell - 0.5, most, tolerance=0.25)
    later = events[:, None] - events_by_then
    may_be_shown = has_survivors * is_large(later, or_zero=later)

    # A step ends at a time, and begins at the curve's start or at an earlier time.
    ends, beginnings = np.tril_indices(len(times))
    at_beginnings = concatenate([Sealed.of(np.zeros((groups, 1))), events_by_then], axis=1)
    steps = events_by_then[:, ends] - at_beginnings[:, beginnings]
    is_close = np.array([0, *times[:-1]]) > _CLOSE * np.array(times)
    must_be_none = steps + later[:, ends] * is_close[ends]
    is_allowed = is_large(steps, or_zero=must_be_none) * may_be_shown[:, ends]

    # It has a single 1 for each group, where the next step begins.
    is_last_shown = Sealed.of(np.ones((groups, 1)))
    shown = []
    for time in range(len(times)):
        is_taken = is_last_shown * is_allowed[:, ends == time]
        shown.append(is_taken.sum(axis=1)[:, None])
        is_last_shown = concatenate([is_last_shown - is_taken, shown[-1]], axis=1)
    return concatenate(shown, axis=1)
