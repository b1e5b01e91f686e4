"""Survival curves in words: what an operator approves, and what an analyst can do if refused."""

from fedchi2_flwr.errors import Fault
from fedchi2_flwr.releases.release import ProgramAccount
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.small_counts import Leak
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question

_EQUATIONS = Leak(
    "a curve's values and errors",
    "A curve's values, its errors and the log-rank statistic are equations in the numbers of "
    "events and of censored records. They give about how many events each step has, and can give "
    "the exact numbers at risk, and that one or a few records were censored within a step.",
    (Sentence.EQUATIONS,),
)
_TIMES = Leak(
    "a median or a skipped time",
    "A median is one person's time, or midway between two people's. Beside a curve, it can show "
    "how few events lie between it and one of the study's times, and so the size of a skipped step "
    "next to it. A skipped time can show that a few events fell since the last one shown. Of two "
    "times close together, the skips can show that a step was completed between them, or that too "
    "few records were left, and so the day of that event or censoring. Without min_cell, any step "
    "of a curve or of its numbers at risk can be one person's.",
    (Sentence.CURVE_TIMES,),
)
_TWO_CURVES = Leak(
    "comparing two curves",
    "Each curve is checked on its own. Two curves at different times, or of nearly the same "
    "records, or a curve of all records beside those of its groups, can show the step that one "
    "person's event makes, and so its time. A model's number of events, less those that the other "
    "curves show, can give a group's withheld number. All that holds within one study too.",
    (Sentence.SUBTRACTION,),
)
_AIMED_FORMULAS = Leak(
    "a formula in a curve",
    "A formula can be aimed at one person. Then a curve, or just whether a time is skipped, can "
    "show that person's values.",
    (Sentence.FORMULAS,),
)
_FEW_SITES = Leak(
    "a log-rank test within few sites",
    "If one site has nearly all of the events, a log-rank test within sites is nearly its own. "
    "With few sites, each can narrow down the others' events from the statistic.",
    (Sentence.SITES_NARROWED,),
)

# What an analyst can do if a site's policy lacks one of the permissions that curves need.
ADVICE_BY_PERMISSION = {
    "count_excluded": (
        "to get the curves without counting the records left out, pass --no-checks, or set "
        "`checks = false`"
    ),
    "stratify_by_site": (
        "a log-rank test within sites needs a policy that lists method 'stratified', or an "
        "approval under one that sets `min-cell`"
    ),
    "subgroups": (
        "survival curves can show the table of groups, events and times, so they need an approval, "
        "or a policy that sets `subgroups` or lists method 'table' without `min-cell`"
    ),
}


def account(
    follow_up: FollowUp, min_cell: int, resolution: float, question: Question
) -> ProgramAccount:
    """Describe curves by the names of their columns, with all that they promise and risk."""
    leaks = [_EQUATIONS, _TIMES, _TWO_CURVES]
    if any(each.formula and not each.second_use_of for each in question.definitions):
        leaks.append(_AIMED_FORMULAS)
    if follow_up.by_site:
        leaks.append(_FEW_SITES)
    small = f"1 to {min_cell - 1}"
    settings = _settings(follow_up, question)
    return ProgramAccount(
        subject=_subject(follow_up, question),
        settings=settings | {"min_cell": min_cell, "resolution": resolution},
        answer="each set of survival curves, its medians and test included",
        sealed="each group's pooled events and censorings at each time (so single people's times)",
        promise=(
            f"Survival curves are refused if a group has from {small} records. A curve skips a "
            f"time if it has from {small} events since the last time shown, or after this one, or "
            f"if fewer than {min_cell} records are left. A time close to the one before it can be "
            f"skipped with no event too. Numbers at risk are rounded. The numbers "
            f"of events are withheld if a group has from {small} records with the event or "
            f"without, a median unless it has {min_cell} records on each side, and the log-rank "
            f"test if a group, or a contrast between groups, rests on {small} events."
        ),
        headline=Sentence.CURVE_SKIPS(largest=min_cell - 1),
        leaks=tuple(leaks),
    )


def advice_on_fault(follow_up: FollowUp, question: Question, fault: Fault, column: str) -> str:
    """Say how the study can mend a fault that comes of how curves read a column."""
    time, status, group = (question.variables[place].name for place in follow_up.places)
    if fault is Fault.NOT_COUNTS and canonical(column) == canonical(time):
        name = time if time.isidentifier() else f"`{time}`"
        return (
            f"A time cannot be negative. Have the sites mend {time!r}, or leave those records out "
            f"with --where '{name} >= 0'"
        )
    if fault is Fault.UNRELEASABLE and canonical(column) == canonical(status):
        return f"The event column {status!r} must say yes or no, and not hold a time or a date"
    if fault is Fault.UNRELEASABLE and canonical(column) == canonical(group):
        return f"If {group!r} is a measurement, cut it at `edges` to make groups"
    return ""


def _subject(follow_up: FollowUp, question: Question) -> str:
    time, status, group = (question.variables[place] for place in follow_up.places)
    event = _event(follow_up, question)
    until = f"{status.name!r} is {'its last level' if event is None else repr(event)}"
    by_group = "" if group.is_whole_cohort else f", by {group.name!r}"
    times = ", ".join(f"{own:.12g}" for own in follow_up.times)
    details = f"at the times {times}" if times else "at round times"
    if follow_up.by_site:
        details += "; the test is within sites"
    return f"survival curves of {time.name!r} until {until}{by_group} ({details})"


def _event(follow_up: FollowUp, question: Question) -> str | None:
    labels = question.variables[follow_up.status].labels
    if follow_up.event is None and labels:
        return labels[-1]
    return follow_up.event


def _settings(follow_up: FollowUp, question: Question) -> dict[str, object]:
    """Return the fields that hold something, with names in place of variables' places."""
    time, status, group = (question.variables[place] for place in follow_up.places)
    settings: dict[str, object] = {
        "time": time.name,
        "status": status.name,
        "event": _event(follow_up, question),
        "group": None if group.is_whole_cohort else group.name,
        "times": list(follow_up.times) or None,
        "by_site": follow_up.by_site,
        "counts_left_out": follow_up.counts_left_out,
    }
    return {name: value for name, value in settings.items() if value is not None}
