"""What a site finds when it holds a study against its other answers, in words for its operator.

Only the approval screen uses this. No verdict on a study may rest on it, since it comes from the
records. It is silent unless it has found something, and stays short for any number of analyses.
"""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import DEFAULT_MIN_CELL, Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.site import judging, own_groups
from fedchi2_flwr.site.close_records import Closeness, closeness, closeness_over_time
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.related_columns import relations
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import joined, listing

_MOST_LISTED = 3


def sentences(site: Site, terms: StudyTerms, gate: ApprovalGate) -> Iterator[Statement]:
    """Say where this study and another answer could be subtracted. The `gate` has judged it."""
    if gate.exposed_release is not None:
        yield Sentence.OWN_EXPOSURE()
    if judging.counts_as_private(gate.node.policy, terms.plan):
        return
    yield from _about_sites(terms, gate)
    if other_checks := gate.history(terms.plan).other_checks:
        yield Sentence.OTHER_CHECKS(checks=joined(sorted(other_checks)))
    yield from _about_records(site, terms, gate)


def _about_sites(terms: StudyTerms, gate: ApprovalGate) -> Iterator[Statement]:
    memberships = gate.history(terms.plan).memberships(terms.site_ids)
    acceptances = gate.node.past().acceptances
    names = {accepted.site: accepted.name for accepted in acceptances.values()}
    names |= {site_id(name): name for name in terms.sites}
    if accepting := memberships.exposed - memberships.exposed_unwillingly:
        exposed = joined(sorted(names[number] for number in accepting))
        yield Sentence.EXPOSED_SITES(sites=exposed)
    if together := memberships.isolated_with_me:
        isolated = joined(sorted(names[number] for number in together))
        yield Sentence.ISOLATED_SITES(sites=isolated)


def _about_records(site: Site, terms: StudyTerms, gate: ApprovalGate) -> Iterator[Statement]:
    plan = terms.plan
    node = gate.node
    few = plan.min_cell or DEFAULT_MIN_CELL
    others = _other_plans(site, terms, gate)
    plans = [plan, *(other.plan for other in others.values())]
    # Each plan's tables are made and dropped in turn, since a site can have answered thousands.
    tables_of_plans = tables_of_each(plans, lambda wanted: site.read(wanted, node))
    own = next(tables_of_plans)
    if own is None:
        yield Sentence.NOT_COMPARED()
        return

    findings = _Findings(own, few)
    findings.compare(own, source="")
    related = gate.history(plan).related_plans
    unknown = related - others.keys() - {plan.digest}
    for (digest, other), tables in zip(others.items(), tables_of_plans, strict=True):
        if tables:
            findings.compare(tables, other.source)
        elif not set(terms.columns).isdisjoint(_columns(other.plan)):
            unknown.add(digest)
    for answered in plans:
        if answered.digest in related and not _compare_earlier_releases(node, answered, findings):
            unknown.add(answered.digest)

    yield from findings.sentences()
    if unknown:
        yield Sentence.UNKNOWN_RECORDS(answers=len(unknown))
    yield from _about_groups(own, few)


def _compare_earlier_releases(node: Node, plan: Plan, findings: "_Findings") -> bool:
    """Compare with a plan's answers from earlier data, and say whether all could be read."""
    releases = node.data_releases
    if releases is None:
        return True
    are_all_read = True
    for name in releases.behind(plan.digest):
        if name == releases.current():
            continue
        (tables,) = tables_of_each([plan], partial(releases.read, name))
        if tables:
            findings.compare_over_time(tables, f"answered from data release {name}")
        else:
            are_all_read = False
    return are_all_read


class _OtherPlan(NamedTuple):
    """A plan that was answered or approved. `source` says which, and when."""

    plan: Plan
    source: str


def _other_plans(site: Site, terms: StudyTerms, gate: ApprovalGate) -> dict[str, _OtherPlan]:
    """Return, by their digests, the other plans that are known and whose columns may be read."""
    policy = gate.node.policy
    approvals = site.approvals.entries().values()
    # Earlier releases logged only a plan's hash, but an approval has the plan.
    stored = {entry.terms.plan.digest: entry.terms.plan for entry in approvals}
    others = {}
    for digest, logged in gate.node.past().plans.items():
        if plan := stored.get(digest) or logged.plan():
            others[digest] = _OtherPlan(plan, f"answered on {logged.day}")
    for entry in approvals:
        plan = entry.terms.plan
        if entry.state == "approved" and not judging.counts_as_private(policy, plan):
            others.setdefault(plan.digest, _OtherPlan(plan, f"approved as {entry.terms.id}"))
    others.pop(terms.plan.digest, None)
    return {
        digest: other
        for digest, other in others.items()
        if all(map(policy.allows_column, _columns(other.plan)))
    }


def _columns(plan: Plan) -> list[str]:
    return [canonical(column.name) for column in plan.question.columns]


class _Findings:
    """The closest difference of each two analyses, and the related columns, in words."""

    def __init__(self, own: list[CountedTable], few: int) -> None:
        self._own = own
        self._few = few
        self._close: dict[tuple[str, str], Closeness] = {}
        self._related: dict[frozenset[str], str] = {}

    def compare(self, others: list[CountedTable], source: str) -> None:
        """Hold the study's tables against those of one plan, which can be its own."""
        own = self._own
        for first, second in combinations(own, 2) if others is own else product(own, others):
            self._note(closeness(first, second, self._few), first, second, source)
        min_cell = max(own[0].plan.min_cell, others[0].plan.min_cell)
        for hiding, _, by in relations(own, others, min_cell):
            where = f" in a study {source}" if source else ""
            hidden = repr(hiding.rows.name)
            if hiding.rows.columns == by.columns:
                sentence = f"{hidden} is in a second table{where}"
            elif hiding in own:
                sentence = f"{hidden} is closely related to {by.name!r}{where}"
            else:
                sentence = f"{by.name!r} is closely related to {hidden}{where}"
            self._related.setdefault(frozenset([hiding.rows.name, by.name]), sentence)

    def compare_over_time(self, others: list[CountedTable], source: str) -> None:
        """Hold the study's tables against those of a plan on an earlier data release."""
        for first, second in product(self._own, others):
            self._note(closeness_over_time(first, second, self._few), first, second, source)

    def _note(
        self, found: Closeness | None, first: CountedTable, second: CountedTable, source: str
    ) -> None:
        if found:
            titles = _titles(first, second, source)
            self._close[titles] = min(found, self._close.get(titles, found))

    def sentences(self) -> Iterator[Statement]:
        """Yield the few closest differences, and one sentence on all related columns."""
        closest = sorted(self._close.items(), key=lambda item: item[1])
        for (first, second), found in closest[:_MOST_LISTED]:
            where = "In one part of them, only" if found.is_of_a_part else "Only"
            lie = "lies" if found.records == 1 else "lie"
            yield Sentence.CLOSE_ANSWERS(
                first=first, second=second, only=where, records=found.records, lie=lie
            )
        if more := closest[_MOST_LISTED:]:
            yield Sentence.MORE_CLOSE_ANSWERS(pairs=len(more), few=self._few)
        if related := list(self._related.values()):
            listed = related[:_MOST_LISTED]
            if len(related) > len(listed):
                listed.append(f"{len(related) - len(listed)} more pair(s) are related")
            yield Sentence.RELATED_COLUMNS(pairs="; ".join(listed))


def _titles(first: CountedTable, second: CountedTable, source: str) -> tuple[str, str]:
    if source:
        return f"this study's {_title(first)}", f"the {_title(second)}, {source}"
    if first.kind == second.kind == "Table 1":
        return f"this study's {first.rows.name!r}", f"its {second.rows.name!r}"
    return f"this study's {_title(first)}", f"its {_title(second, names_subgroup=False)}"


def _title(table: CountedTable, names_subgroup: bool = True) -> str:
    question = table.plan.question
    names = [question.variables[place].name for place in table.table]
    if table.kind == "model":
        title = f"model of {names[0]!r} on {listing(names[1:], _MOST_LISTED)}"
    elif table.kind == "Table 1":
        title = f"Table 1 by {names[-1]!r}"
    else:
        title = f"analysis of {' by '.join(map(repr, names))}"
    if question.where and names_subgroup:
        title += f" (where {joined(map(str, question.where))})"
    return title


def _about_groups(tables: list[CountedTable], few: int) -> Iterator[Statement]:
    if signs := list(dict.fromkeys(own_groups.signs(tables, few))):
        yield Sentence.OWN_GROUP_FOUND(signs=joined(signs[:_MOST_LISTED]))
