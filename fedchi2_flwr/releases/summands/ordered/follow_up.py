"""Survival curves as a plan holds them, and one site's records as they read them.

Approvals store the hash of a `FollowUp`, so its fields cannot change.
"""

import math
from itertools import pairwise

import msgspec
import numpy as np

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError, RecordsError
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Question, SiteCounts, Table
from fedchi2_flwr.text import listing

LONGEST_TIME = 2.0**60

_FOR_ONE_LEVEL = (
    "If that is the event, name it as `outcome`. If nobody had the event, declare both `levels` in "
    "a study file, with the event last"
)
_FOR_MANY_LEVELS = (
    "If the sites code it differently, such as 0 and 1 at one and 1 and 2 at another, they must "
    "first join the codes in their mappings. Otherwise name the event as `outcome`, and every "
    "other level counts as censored"
)


class FollowUp(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that the analyst chooses of curves. Variables are named by their place in the question.

    Attributes
    ----------
    time
        A numeric variable: the time to the event or to censoring.
    status, event
        A variable with levels, and the one that is the event. All others count as censored.
        Without an `event` there must be two levels, and it is the second.
    group
        The variable that has a curve for each level. It may be that of the whole cohort.
    times
        Where the curves are opened, in rising order. If there are none, round ones are chosen.
    by_site
        Whether the log-rank test compares the groups within each site. The curves are pooled.
    counts_left_out
        Whether to open how many records lack a value.
    """

    time: int
    status: int
    event: str | None = None
    group: int
    times: tuple[float, ...] = ()
    by_site: bool = False
    counts_left_out: bool = True

    @property
    def places(self) -> Table:
        """The variables that a record needs."""
        return self.time, self.status, self.group

    @property
    def tables(self) -> tuple[Table, ...]:
        """The `tables` of its release: each variable alone, since none is crossed in the open."""
        return tuple((place,) for place in self.places)

    def check_variables(self, question: Question) -> None:
        """Refuse times, and variables that do not suit. Their places must be in the question."""
        self._check_times()
        if len(set(self.places)) < len(self.places):
            raise InputError("the study must name different columns, but names one twice")
        time, *with_levels = (question.variables[place] for place in self.places)
        if not time.numeric:
            raise InputError(f"survival curves need a numeric time, unlike {time.name!r}")
        for variable in with_levels:
            if variable.numeric or variable.vocabulary:
                raise InputError(
                    f"survival curves need levels for the event and the groups, and "
                    f"{variable.name!r} has none; cut it at edges, or declare its levels"
                )

    def check_levels(self, question: Question) -> None:
        """Refuse an event that is in doubt, and too many groups."""
        self.event_level(question)
        group = question.variables[self.group]
        if group.size > limits.MAX_CURVES:
            raise InputError(
                f"{group.name!r} has {group.size:,} levels, and the limit is {limits.MAX_CURVES} "
                "curves; merge some levels, or cut a column of numbers at edges"
            )

    def event_level(self, question: Question) -> int:
        """Return the level of the status that is the event."""
        status = question.variables[self.status]
        labels = listing(status.labels)
        if self.event is None:
            if status.size != 2:
                advice = _FOR_ONE_LEVEL if status.size < 2 else _FOR_MANY_LEVELS
                raise InputError(
                    f"an event column has two levels, for censored and for the event, but "
                    f"{status.name!r} has {labels}. {advice}"
                )
            return 1
        level = status.places.get(status.key(self.event))
        if level is None:
            raise InputError(f"{status.name!r} has no level {self.event!r}; it has {labels}")
        return level

    def _check_times(self) -> None:
        if len(self.times) > limits.MAX_CURVE_TIMES:
            raise InputError(
                f"`times` has {len(self.times):,} times, and the limit is {limits.MAX_CURVE_TIMES}"
            )
        if not all(0 <= time <= LONGEST_TIME for time in self.times):
            raise InputError(f"`times` must be numbers from 0 to {LONGEST_TIME:.0e}")
        for earlier, later in pairwise(self.times):
            if later < earlier or math.isclose(earlier, later, abs_tol=1e-11):
                raise InputError("`times` must rise, and name each time once")


class FollowedRecords:
    """One site's complete records. Building it raises RecordsError for a negative time.

    Attributes
    ----------
    weights
        How many records each row stands for.
    """

    def __init__(self, follow_up: FollowUp, question: Question, site: SiteCounts) -> None:
        refuse_unfit_times(follow_up, question, site)
        records = site.complete(follow_up.places)
        self.times: Reals = np.asarray(records.values[follow_up.time], float)
        self.is_event = records.values[follow_up.status] == follow_up.event_level(question)
        self.groups: Counts = records.values[follow_up.group].astype(np.int64)
        self.group_count = question.variables[follow_up.group].size
        self.weights = records.weights
        self.left_out = records.left_out
        self.digest = records.digest

    def histogram(self, classes: Counts, size: int) -> Counts:
        """Return groups × classes for all records, over the same for the events."""
        cells = self.groups * size + classes
        both = [
            np.bincount(cells, weights, self.group_count * size)
            for weights in (self.weights, self.weights * self.is_event)
        ]
        return np.array(both, np.int64).reshape(2, self.group_count, size)


def refuse_unfit_times(follow_up: FollowUp, question: Question, site: SiteCounts) -> None:
    """Raise RecordsError if a complete record's time is negative or vast."""
    times = site.complete(follow_up.places).values[follow_up.time]
    name = question.variables[follow_up.time].name
    if (times < 0).any():
        raise RecordsError(Fault.NOT_COUNTS, f"column {name!r} has a negative time", name)
    if not (times <= LONGEST_TIME).all():
        problem = f"column {name!r} has a time beyond {LONGEST_TIME:.0e}"
        raise RecordsError(Fault.BOUND, problem, name)
