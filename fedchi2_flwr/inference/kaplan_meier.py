"""From opened curves to a result: the intervals, the p-value, and why anything is missing."""

import math
from dataclasses import replace

import scipy

from fedchi2_flwr import limits
from fedchi2_flwr.inference import cautions
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.catalog import SealedCurves
from fedchi2_flwr.releases.summands.ordered.class_edges import MOST_POINTS
from fedchi2_flwr.releases.summands.ordered.curve_values import (
    CurvePoint,
    CurveShortfall,
    GroupCurve,
    LogRank,
    NoCurves,
    NoLogRank,
    OpenedCurves,
    allowed_lift,
)
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp
from fedchi2_flwr.results.kinds import SurvivalResult
from fedchi2_flwr.results.survival_curve import SurvivalCurve
from fedchi2_flwr.stats.log_log import log_log_interval
from fedchi2_flwr.study.labels import as_written
from fedchi2_flwr.text import listing

_NO_CURVES = Template("curves-refused", "There are no curves of {subject}: {reason}.")
_UNTESTED = Template("log-rank-untested", "There is no log-rank test of {column!r}: {reason}.")
_SPARSE = Template(
    "log-rank-sparse",
    "The log-rank test of {column!r} is unreliable, since some group expects too few events. Merge "
    "small groups with aliases or wider edges.",
)
_CURVES_TIED = Template(
    "curve-ties-matter",
    "The curves of {column!r} may be too high, and their medians too late, since different times "
    "count as tied. {remedy}.",
)
_TEST_TIED = Template(
    "log-rank-ties-matter",
    "The log-rank test of {column!r} is unreliable, since different times count as tied, and "
    "enough to move it. {remedy}. Or set `stratify_by_site`, whose test has the exact times.",
)
_WITHOUT_EVENTS = Template(
    "group-without-events",
    "In {column!r}, {levels:list} has no record with the event {y!r} = {event!r}. Its curve stays "
    "at 100% without an interval, and it has no median or hazard ratio.",
)
_NO_EVENTS_SO_FAR = Template(
    "group-without-events-so-far",
    "In {column!r}, {level!r} has no record with the event {y!r} = {event!r} up to time {time}, "
    "the last that its curve shows. Its 100% has no interval.",
)
_NO_EVENTS = Template(
    "no-events",
    "No complete record has the event {y!r} = {event!r}, so survival stays at 100%. If another "
    "level is the event, name it with --outcome.",
)
_WITHOUT_RECORDS = Template(
    "curves-empty-levels",
    "In {column!r}, there is no curve for {levels:list}, since no complete record is there.",
    informs=True,
)
_ALL_SKIPPED = Template(
    "curve-all-skipped",
    "Under min_cell, every time after 0 was skipped for {levels:list}. Other times may be shown, "
    "but none of a curve that has just 1 to {largest} events.",
)
_PAST_FOLLOW_UP = Template(
    "times-past-follow-up",
    "All of `times` lie past the last follow-up. Give them in the unit of {column!r}, or leave "
    "them out to get round ones.",
)

_LIFT = (
    "The curves are those of the times so tied, which raises no survival shown by more than "
    "{lift:.3f}. A median is only as precise as a tie, and is a later event's time if ties lift "
    "its curve above one half."
)
_SHIFT_OF_Z = (
    "In simulations, ties moved the root of χ² by under 0.1 where the test was reliable, and "
    "mostly by under 0.05."
)
_MERGE = "Merge small groups with aliases or wider edges, or leave them out with `where`"
# In these, `largest` is one less than min_cell.
_WHY_NO_CURVES = {
    CurveShortfall.NO_RECORDS: "no record{in_subgroup} has a value in each of {columns}",
    CurveShortfall.TOO_MANY_RECORDS: (
        f"there are over {limits.MAX_RECORDS_UNDER_SEAL:,} records, which is the limit. Draw the "
        "curves of subgroups, with `where`"
    ),
    CurveShortfall.SMALL_GROUPS: (
        "under min_cell, {groups} has from 1 to {largest} complete records. {enlarge}"
    ),
    CurveShortfall.UNDOES_TABLE1: (
        "under min_cell, their numbers of records and events would give a count that the study's "
        "Table 1 hides. Most often a few records lack a value. Then give all analyses the same "
        "records, as with where = [{complete}]. Otherwise take whichever of {columns} it has, "
        "as a row or as its groups, out of the Table 1"
    ),
    CurveShortfall.RECORDS_CHANGED: (
        "some site's records changed between their two sums. Run the study again while no site's "
        "file is being written"
    ),
}
_WHY_NO_TEST = {
    NoLogRank.ONE_GROUP: "only one of its levels has complete records",
    NoLogRank.NO_COMPARISON: "at no event are two groups at risk{at_one_site}{or_pool}",
    NoLogRank.ALL_TIED: "the times of all events that compare its groups count as tied. {remedy}",
    NoLogRank.FEW_EVENTS: (
        "under min_cell, a group has from 1 to {largest} events{that_count}. {merge}{or_pool}"
    ),
    NoLogRank.WEAK_CONTRAST: (
        "a comparison of its groups would rest on too few events. {merge}{or_pool}"
    ),
    NoLogRank.FEW_SITES: (
        "under min_cell, nearly all events that compare its groups are at one site, so the "
        "statistic would be that site's own. Leave out `stratify_by_site`"
    ),
}


def concluded_curves(analysis: str, run: FinishedRun, confidence: float) -> SurvivalResult:
    """Return the result of the run's curves, and give the run its warnings."""
    release = run.opened.release
    if not isinstance(release, SealedCurves):
        raise TypeError(f"release {release.name} holds no curves")
    follow_up = release.follow_up
    time, status, group = (run.question.variables[place] for place in follow_up.places)
    labels = list(map(as_written, status.labels))
    event = labels.pop(follow_up.event_level(run.question))
    result = SurvivalResult(
        analysis=analysis,
        method=release.method,
        time=time.name,
        y=status.name,
        x=None if group.is_whole_cohort else group.name,
        event=event,
        censored=tuple(labels),
        confidence=confidence,
        stratified_by=("site",) if follow_up.by_site else (),
    )
    groups = list(map(as_written, group.labels))
    if run.holds(NoCurves):
        return _without_curves(result, run.value(NoCurves), groups, run)
    opened = run.value(OpenedCurves)
    is_counted_under_min_cell = follow_up.counts_left_out and bool(release.min_cell)
    result = replace(
        result,
        curves=tuple(_curve(own, groups[own.level], opened, confidence) for own in opened.curves),
        n=sum(own.n for own in opened.curves),
        excluded=opened.left_out,
        # The small count may be the model's or another analysis's. `records_left_out` settles that.
        excluded_is_small=is_counted_under_min_cell and opened.left_out is None,
        survival_step=opened.step,
        precision=_precision(opened, follow_up),
    )
    _warn_of_groups(result, groups, run)
    _warn_of_times(result, follow_up, run)
    if opened.ties_matter:
        run.warn(_CURVES_TIED(column=result.time, remedy=_remedy_for_ties(result, opened)))
    return _with_test(result, opened, run) if result.x else result


def _precision(opened: OpenedCurves, follow_up: FollowUp) -> str:
    sentences = [opened.precision.words("times")]
    if opened.precision.relative and not opened.ties_matter:
        lift = allowed_lift(min(curve.n for curve in opened.curves))
        sentences.append(_LIFT.format(lift=math.ceil(1000 * lift) / 1000))
    if opened.precision.relative and isinstance(opened.test, LogRank) and not follow_up.by_site:
        sentences.append(_SHIFT_OF_Z)
    return " ".join(sentences)


def _remedy_for_ties(result: SurvivalResult, opened: OpenedCurves) -> str:
    """Give a formula whose values lie on a lattice that is ordered exactly."""
    name = result.time if result.time.isidentifier() else f"`{result.time}`"
    scale = opened.precision.high
    # Rounding up can double the scale, unless that power of two is itself a rounded value.
    scale *= 1 if 1 <= scale <= MOST_POINTS else 2
    decimals = math.floor(math.log10(MOST_POINTS / scale))
    unit = 10 ** abs(decimals)
    rounded = f"round({name}, {decimals})" if decimals >= 0 else f"round({name} / {unit}) * {unit}"
    return (
        f"Define the time by the formula '{rounded}', whose values are ordered exactly. If that is "
        "too coarse, first subtract a start that all times share, or end the follow-up before any "
        "extreme ones"
    )


def _curve(own: GroupCurve, group: str, opened: OpenedCurves, confidence: float) -> SurvivalCurve:
    points = own.points
    intervals = [_interval(point, confidence) for point in points]
    return SurvivalCurve(
        group=group,
        n=own.n,
        events=own.events,
        median=_without_idle_digits(own.median, opened.precision.relative),
        median_withheld=own.is_median_withheld,
        times=opened.times,
        survival=tuple(point.survival if point else None for point in points),
        se=tuple(map(_standard_error, points)),
        low=tuple(interval[0] if interval else None for interval in intervals),
        high=tuple(interval[1] if interval else None for interval in intervals),
        at_risk=tuple(point.at_risk[0] if point else None for point in points),
        at_risk_high=tuple(point.at_risk[1] if point else None for point in points),
        skipped=tuple(point is None for point in points),
    )


def _without_idle_digits(median: float | None, relative_width: float) -> float | None:
    """Round the middle of a class by at most half its width, so that it stays within one width."""
    if not median or not relative_width:
        return median
    return round(median, -math.floor(math.log10(median * relative_width)))


def _standard_error(point: CurvePoint | None) -> float | None:
    if point is None or point.survival is None or point.greenwood is None:
        return None
    return point.survival * math.sqrt(point.greenwood)


def _interval(point: CurvePoint | None, confidence: float) -> tuple[float, float] | None:
    if point is None or point.survival is None or point.greenwood is None:
        return None
    return log_log_interval(point.survival, point.greenwood, confidence)


def _with_test(result: SurvivalResult, opened: OpenedCurves, run: FinishedRun) -> SurvivalResult:
    test = opened.test
    remedy = _remedy_for_ties(result, opened)
    if isinstance(test, NoLogRank):
        by_site = bool(result.stratified_by)
        reason = _WHY_NO_TEST[test].format(
            largest=run.largest_hidden_count,
            merge=_MERGE,
            remedy=remedy,
            at_one_site=" at one site" if by_site else "",
            that_count=" at sites that compare groups" if by_site else "",
            or_pool=". To pool the sites, leave out `stratify_by_site`" if by_site else "",
        )
        run.warn(_UNTESTED(column=result.x, reason=reason))
        return replace(result, untested=test.name.lower(), untested_reason=reason)
    if test.is_sparse:
        run.warn(_SPARSE(column=result.x))
    if test.ties_matter:
        run.warn(_TEST_TIED(column=result.x, remedy=remedy))
    return replace(
        result,
        statistic=test.statistic,
        dof=test.dof,
        pvalue=float(scipy.special.chdtrc(test.dof, test.statistic)),
        statistic_step=test.step,
        reliable=not (test.is_sparse or test.ties_matter),
        is_approximate=bool(opened.precision.relative) and not result.stratified_by,
    )


def _warn_of_groups(result: SurvivalResult, groups: list[str], run: FinishedRun) -> None:
    without_events = [curve.group for curve in result.curves if curve.events == 0]
    if len(without_events) == len(result.curves):
        run.warn(_NO_EVENTS(y=result.y, event=result.event))
    elif without_events:
        run.warn(
            _WITHOUT_EVENTS(column=result.x, levels=without_events, y=result.y, event=result.event)
        )
    if result.x and result.events is None:
        _warn_of_flat_curves(result, run)
    drawn = {curve.group for curve in result.curves}
    if empty := [group for group in groups if group not in drawn]:
        run.warn(_WITHOUT_RECORDS(column=result.x, levels=empty))
    cautions.warn_if_dropouts_show_levels(bool(empty), run)


def _warn_of_flat_curves(result: SurvivalResult, run: FinishedRun) -> None:
    """Name the groups without events by their curves, where the counts of events are withheld."""
    for curve in result.curves:
        points = zip(curve.times, curve.survival, strict=True)
        time, survival = max((own for own in points if own[1] is not None), default=(0, None))
        if time and survival == 1:
            subject = {"column": result.x, "level": curve.group, "time": f"{time:.10g}"}
            run.warn(_NO_EVENTS_SO_FAR(**subject, y=result.y, event=result.event))


def _warn_of_times(result: SurvivalResult, follow_up: FollowUp, run: FinishedRun) -> None:
    all_skipped = []
    for curve in result.curves:
        later = [skipped for time, skipped in zip(curve.times, curve.skipped, strict=True) if time]
        if later and all(later):
            all_skipped.append(curve.group)
    if all_skipped:
        run.warn(
            _ALL_SKIPPED(column=result.x, levels=all_skipped, largest=run.largest_hidden_count)
        )
    elif follow_up.times and all(set(curve.at_risk_high) == {0} for curve in result.curves):
        run.warn(_PAST_FOLLOW_UP(column=result.time))


def _without_curves(
    result: SurvivalResult, refused: NoCurves, groups: list[str], run: FinishedRun
) -> SurvivalResult:
    columns = list(filter(None, (result.time, result.y, result.x)))
    small = f"group {listing(groups[level] for level in refused.levels)} of {result.x!r}"
    reason = _WHY_NO_CURVES[refused.shortfall].format(
        largest=run.largest_hidden_count,
        y=result.y,
        columns=listing(columns),
        complete=", ".join(f'"{name} is present"' for name in columns),
        in_subgroup=" in the subgroup" if run.question.where else "",
        groups=small if result.x else "the cohort",
        enlarge=_MERGE if result.x else "Use a wider subgroup",
    )
    run.warn(_NO_CURVES(subject=result.subject, reason=reason))
    return replace(result, obstruction=refused.shortfall.name.lower(), reason=reason)
