"""Where no operator is asked, a column's first curves fix its times, and its first medians too.

The keepers cannot withhold these for a site, as they do a table. So the site goes by the plans:

=================================  ================================================================
After curves by arm at 90 and 180  the site refuses, in that study or a later one
=================================  ================================================================
curves at other times              always: those at 91 would show the events of one day
categories of the time             always, and in either order: their edges are such times
other groups, or another status    unless the policy pins those, as it must for another subgroup
=================================  ================================================================

Medians have no times, and keep to their groups in the same way. `first_use` holds the subgroup and
each column's definition still, and this module's entries in the log stand beside its own.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import RecordUse
from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.first_use import Selector
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

# What `Past.definitions` has under each use of a column.
_Earlier = dict[str, set[str]]
_SHOWN = {"curves": "curves", "Table 1": "medians"}
_OR_APPROVE = "in a federation approve the study"


class _Ranking(msgspec.Struct, frozen=True):
    """Curves or medians, as a log keeps them.

    Attributes
    ----------
    columns
        The real columns of the numbers that are put in order.
    times
        A curve's times with the variable that they are of, as text. Medians have none.
    parts
        The groups, and a curve's status.
    status
        How that status counts, as `first_use` describes it.
    """

    columns: tuple[str, ...]
    times: str
    parts: tuple[Selector, ...]
    status: str


class _Asked(NamedTuple):
    """A ranking in the plan at hand: "curves" or "medians" of the variable of this `name`."""

    shown: str
    name: str
    ranking: _Ranking


def described(plan: Plan) -> dict[str, tuple[str, ...]]:
    """Describe the plan's curves and medians for the log, under each of their real columns."""
    texts: dict[str, tuple[str, ...]] = {}
    for shown, _, ranking in _rankings(plan):
        for column in ranking.columns:
            use = f"{shown} of {column}"
            texts[use] = (*texts.get(use, ()), msgspec.json.encode(ranking).decode())
    return texts


def judge(policy: Policy, plan: Plan, earlier: _Earlier) -> None:
    """Refuse what the module's table lists."""
    question = plan.question
    asked = list(_rankings(plan))
    for shown, name, ranking in asked:
        before = list(_logged(earlier, shown, ranking.columns))
        if any(_are_alike(policy, ranking, other) for other in before):
            continue
        beside = [other.ranking for other in asked if other.shown == shown]
        for other in (*before, *beside):
            _refuse_a_second_way(policy, shown, name, ranking, other)
        if ranking.times and _has_categories(question, ranking, earlier):
            raise _cut_twice(name)

    for variable in _categorical(question):
        columns = _columns(question, variable)
        is_new = not first_use.is_among(question, variable, _categories_of(columns, earlier))
        for curves in _logged(earlier, "curves", columns) if is_new else ():
            if _cuts(question, variable, curves):
                raise _cut_twice(variable.name)


def _refuse_a_second_way(
    policy: Policy, shown: str, name: str, ranking: _Ranking, other: _Ranking
) -> None:
    # Two endpoints can share a first date, and are still different times.
    own, theirs = set(ranking.columns), set(other.columns)
    if not (own <= theirs or theirs <= own) or _are_alike(policy, ranking, other):
        return
    if ranking.times != other.times:
        raise refusal(
            f"keeps to the first times of curves of {name!r}, since two sets could differ by one "
            f"person's event. Use those times again, or have its operator {_OR_APPROVE}"
        )
    raise refusal(
        f"keeps to the first {'groups and event' if ranking.times else 'groups'} of {shown} of "
        f"{name!r}, since two answers could differ by one record. Its operator can pin the levels "
        f"or edges of those columns, in both analyses, or {_OR_APPROVE}"
    )


def _cut_twice(name: str) -> Exception:
    return refusal(
        f"answers the columns of {name!r} in survival curves or in categories, but not in both, "
        "since a curve's time and a category's edge could differ by one person's event. Leave this "
        f"one out, or have its operator {_OR_APPROVE}"
    )


def _are_alike(policy: Policy, first: _Ranking, second: _Ranking) -> bool:
    if (first.columns, first.times) != (second.columns, second.times):
        return False
    return first_use.unpinned(policy, first.parts) == first_use.unpinned(policy, second.parts)


def _has_categories(question: Question, curves: _Ranking, earlier: _Earlier) -> bool:
    """Say whether this study or an earlier one makes categories of the curves' time."""
    if any(_cuts(question, variable, curves) for variable in _categorical(question)):
        return True
    texts = _categories_of(curves.columns, earlier)
    return not all(first_use.are_alike(text, curves.status) for text in texts)


def _cuts(question: Question, variable: Variable, curves: _Ranking) -> bool:
    """A status can come from the time too, as when follow-up ends after a year."""
    reads_the_time = set(curves.columns) <= set(_columns(question, variable))
    return reads_the_time and not first_use.is_among(question, variable, [curves.status])


def _categorical(question: Question) -> list[Variable]:
    """Return the variables that are counted by category, or whose categories choose records."""
    chosen_by = (condition.variable for condition in question.conditions)
    variables = (*question.named_variables, *chosen_by)
    return [each for each in variables if each.size and not (each.numeric or each.vocabulary)]


def _categories_of(columns: Iterable[str], earlier: _Earlier) -> set[str]:
    """Return the earlier definitions of categories that read all of these columns."""
    return set.intersection(*(earlier.get(f"categories of {name}", set()) for name in columns))


def _logged(earlier: _Earlier, shown: str, columns: Iterable[str]) -> Iterator[_Ranking]:
    for text in sorted(set().union(*(earlier.get(f"{shown} of {name}", ()) for name in columns))):
        try:
            yield msgspec.json.decode(text, type=_Ranking)
        except msgspec.DecodeError:
            raise refusal(f"cannot read its log's entry on earlier {shown}") from None


def _rankings(plan: Plan) -> Iterator[_Asked]:
    for release in plan.releases:
        for use in release.uses():
            if use.ranked is not None and use.kind in _SHOWN:
                name = plan.question.variables[use.ranked].name
                yield _Asked(_SHOWN[use.kind], name, _ranking(plan.question, use))


def _ranking(question: Question, use: RecordUse) -> _Ranking:
    ranked, *others = (question.variables[place] for place in use.places)
    parts = tuple(
        Selector((canonical(each.name),), " + ".join(_columns(question, each)))
        for each in others
        if not each.is_whole_cohort
    )
    if use.kind != "curves":
        return _Ranking(_columns(question, ranked), "", parts, "")
    times = f"{[float(time) for time in use.times]} of {ranked.formula or canonical(ranked.name)}"
    return _Ranking(
        _columns(question, ranked), times, parts, first_use.text_of(question, others[0])
    )


def _columns(question: Question, variable: Variable) -> tuple[str, ...]:
    return tuple(sorted({canonical(source.name) for source in question.sources(variable)}))
