"""What comes of the program for survival curves: the curves, or the reason why there are none."""

import math
from enum import Enum
from typing import NamedTuple

from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.summands.ordered.class_edges import ClassPrecision


def allowed_lift(n: int) -> float:
    """Return how far ties may raise a trusted curve of n records: 0.005, and a fifth of an SE."""
    return 0.005 + 0.1 / math.sqrt(n)


class CurvePoint(NamedTuple):
    """One curve at one of the study's times.

    Attributes
    ----------
    survival
        The Kaplan–Meier estimate. It is None past the last follow-up, unless it has fallen to 0.
    greenwood
        Greenwood's sum Σ d / (r (r - d)), which is the variance of log S. So the standard error is
        S √greenwood. It is None if `survival` is None or 0.
    at_risk
        The least and the most records whose time is this or later. Only `min_cell` parts the two.
    """

    survival: float | None
    greenwood: float | None
    at_risk: tuple[int, int]


class GroupCurve(NamedTuple):
    """The curve of one level of the groups.

    Attributes
    ----------
    events
        It is None if any group's events or censored records are a small count.
    points
        One for each time, or None where `min_cell` skips it.
    median
        It is None if the curve stays above one half, or if `is_median_withheld`.
    is_median_withheld
        Whether a median would not have `min_cell` records on each side.
    """

    level: int
    n: int
    events: int | None
    points: tuple[CurvePoint | None, ...]
    median: float | None
    is_median_withheld: bool


class LogRank(NamedTuple):
    """The log-rank test. Its χ² `statistic` is rounded down to a multiple of `step`.

    Attributes
    ----------
    dof
        The rank of the variance. It is below the curves less one if some are never at risk beside
        others at an event.
    is_sparse
        Whether some group expects too few events for the χ² distribution to be trusted.
    ties_matter
        Whether different times that count as tied may have moved the statistic by much.
    """

    statistic: float
    dof: int
    step: float
    is_sparse: bool
    ties_matter: bool


class NoLogRank(Enum):
    """Why there is no log-rank test. Two of the reasons arise only under `min_cell`."""

    ONE_GROUP = 1
    # No event has two groups at risk and a survivor. With `by_site`, none has within a site.
    NO_COMPARISON = 2
    # A group has a small count of events. With `by_site`, only sites that compare groups count.
    FEW_EVENTS = 3
    # Some contrast between the groups has so little variance that it may rest on a few events.
    # Without `min_cell`, that takes millions of records.
    WEAK_CONTRAST = 4
    # With `by_site`, all but a few of the events that count are at one site.
    FEW_SITES = 5
    # As `NO_COMPARISON`, but perhaps only because different times count as tied.
    ALL_TIED = 6


class OpenedCurves(Decoded, frozen=True, kw_only=True):
    """All that was opened.

    Attributes
    ----------
    times
        The study's own, or round ones from 0 on.
    curves
        One for each level that has records.
    left_out
        The records of the subgroup that lack a value. It is None if it was not asked for, or is a
        small count.
    step
        Each `survival` is rounded to the nearest multiple of this.
    precision
        Which times count as tied, in the curves, the medians and a pooled test.
    ties_matter
        Whether such ties may have raised some `survival` by more than `allowed_lift`.
    """

    times: tuple[float, ...]
    curves: tuple[GroupCurve, ...]
    test: LogRank | NoLogRank
    left_out: int | None
    step: float
    precision: ClassPrecision
    ties_matter: bool


class CurveShortfall(Enum):
    """Why there are no curves. The third and fourth arise only under `min_cell`."""

    NO_RECORDS = 1
    TOO_MANY_RECORDS = 2
    # Some groups have a small count of records, which the others' sizes would give away.
    SMALL_GROUPS = 3
    # The groups' records or events would give a count that the study's Table 1 hides.
    UNDOES_TABLE1 = 4
    # Some site's records changed between the two sums.
    RECORDS_CHANGED = 5


class NoCurves(Decoded, frozen=True):
    """Curves that were refused, and for `SMALL_GROUPS` the levels at fault."""

    shortfall: CurveShortfall
    levels: tuple[int, ...] = ()
