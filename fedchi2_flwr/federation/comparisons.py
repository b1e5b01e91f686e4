"""What a site finds when it holds a study against its other answers, in words for its operator.

Only the approval screen uses this. No verdict on a study may rest on it, since it comes from the
records. It is silent unless it has found something, and stays short for any number of analyses.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.approvals import Approval
from fedchi2_flwr.federation.findings import Findings
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import DEFAULT_MIN_CELL, Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.site import judging, level_orders, own_groups
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.past import Past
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


def yet_to_accept(site: Site, terms: StudyTerms, new_twins: Collection[str] = ()) -> list[str]:
    """Name the sites that the study would expose, and for which nobody has accepted that."""
    gate = ApprovalGate(site, terms, new_twins=new_twins)
    gate.node = site.node(approved=True)
    exposed = gate.history(terms.plan).memberships(terms.site_ids).exposed_unwillingly
    # The log has only the ids of the sites, and the file of the federation only its present ones.
    names = set(site.roster().sites)
    names.update(*(entry.terms.sites for entry in site.approvals.entries().values()))
    known = sorted(name for name in names if site_id(name) in exposed)
    if removed := len(exposed) - len(known):
        known.append(f"{removed} removed site(s)")
    return known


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
    yield from _about_orders(plan, [other.plan for other in others.values()], node.past())
    plans = [plan, *(other.plan for other in others.values())]
    # Each plan's tables are made and dropped in turn, since a site can have answered thousands.
    tables_of_plans = tables_of_each(plans, lambda wanted: site.read(wanted, node))
    own = next(tables_of_plans)
    if own is None:
        yield Sentence.NOT_COMPARED()
        return

    findings = Findings(own, few)
    findings.compare(own, source="")
    related = gate.history(plan).related_plans
    unknown = related - others.keys() - {plan.digest}
    is_compared = _compare_earlier_releases(node, _OtherPlan(plan, "", terms.id), None, findings)
    if plan.digest in related and not is_compared:
        unknown.add(plan.digest)
    for (digest, other), tables in zip(others.items(), tables_of_plans, strict=True):
        if tables:
            findings.compare(tables, other.source)
            if other.accepted_as:
                findings.note_accepted(tables, other.accepted_as)
        elif not set(terms.columns).isdisjoint(_columns(other.plan)):
            unknown.add(digest)
        # Related columns need no column in common, so every plan has its turn.
        if not _compare_earlier_releases(node, other, tables, findings) and digest in related:
            unknown.add(digest)
    findings.compare_with_all()

    yield from findings.sentences()
    if unknown:
        yield Sentence.UNKNOWN_RECORDS(answers=len(unknown))
    yield from _about_groups(own, few)


class _OtherPlan(NamedTuple):
    """A plan that was answered or approved.

    Attributes
    ----------
    source
        Which of the two, and when.
    study
        Its id in `fedchi2 site studies`, if it is listed there.
    accepted_as
        The id of an approval by which the analyst has or can get its tables, from the present
        records of the same sites.
    """

    plan: Plan
    source: str
    study: str | None
    accepted_as: str | None = None


def _compare_earlier_releases(
    node: Node, answered: _OtherPlan, now: list[CountedTable] | None, findings: Findings
) -> bool:
    """Compare with a plan's answers from earlier data, and say whether all could be read.

    `now` has its tables on the present records, if it is another plan and they fit it.
    """
    releases = node.data_releases
    if releases is None:
        return True
    are_all_read = True
    for name in releases.behind(answered.plan.digest):
        if name == releases.current():
            continue
        (tables,) = tables_of_each([answered.plan], partial(releases.read, name))
        if tables:
            source = _with_id(f"answered from data release {name}", answered.study)
            findings.compare_over_time(tables, source)
            if now:
                findings.relate_over_time(now, tables, source)
        else:
            are_all_read = False
    return are_all_read


def _other_plans(site: Site, terms: StudyTerms, gate: ApprovalGate) -> dict[str, _OtherPlan]:
    """Return, by their digests, the other plans that are known and whose columns may be read."""
    node = gate.node
    approvals = site.approvals.entries().values()
    # Several studies can have one plan. Of those, one that was approved comes last, and stays.
    by_state = sorted(approvals, key=lambda entry: entry.event in ("approved", "outdated", "ended"))
    stored = {entry.terms.plan.digest: entry.terms for entry in by_state}
    others = {}
    for digest, logged in node.past().plans.items():
        # Earlier releases logged only a plan's hash, but an approval has the plan.
        listed = stored.get(digest)
        if plan := listed.plan if listed else logged.plan():
            study = listed.id if listed else None
            others[digest] = _OtherPlan(plan, _with_id(f"answered on {logged.day}", study), study)
    for entry in approvals:
        plan, study = entry.terms.plan, entry.terms.id
        if entry.state == "approved" and not judging.counts_as_private(node.policy, plan):
            others.setdefault(plan.digest, _OtherPlan(plan, f"approved as {study}", study))
        if plan.digest in others and _is_accepted(node, entry, terms):
            others[plan.digest] = others[plan.digest]._replace(accepted_as=study)
    others.pop(terms.plan.digest, None)
    return {
        digest: other
        for digest, other in others.items()
        if all(map(node.policy.allows_column, _columns(other.plan)))
    }


def _is_accepted(node: Node, entry: Approval, terms: StudyTerms) -> bool:
    """Say whether an approval gives the analyst what its tables would give under these `terms`.

    An answer without an approval does not count, since the site may have vetoed a part of it.
    """
    theirs = entry.terms
    if (theirs.analyst, theirs.sites) != (terms.analyst, terms.sites):
        return False
    if not entry.covers_related_columns:
        return False
    releases = node.data_releases
    if entry.state == "expired" and releases:
        return releases.current() in releases.behind(theirs.plan.digest)
    return entry.state == "approved"


def _with_id(source: str, study: str | None) -> str:
    return f"{source} as {study}" if study else source


def _columns(plan: Plan) -> list[str]:
    return [canonical(column.name) for column in plan.question.columns]


def _about_orders(plan: Plan, others: list[Plan], past: Past) -> Iterator[Statement]:
    """Say which tables were hidden in another way, since an approval lifts the vetoes on them."""

    def names(tables: list[level_orders.PlannedTable]) -> str:
        return listing(dict.fromkeys(table.rows.name for table in tables))

    planned = chain.from_iterable(map(level_orders.planned_tables, others))
    if reordered := level_orders.reordered(plan, planned):
        yield Sentence.OTHER_ORDER(names=names(reordered))
    if merged := level_orders.merged_before(plan, past):
        yield Sentence.MERGED_BEFORE(names=names(merged))


def _about_groups(tables: list[CountedTable], few: int) -> Iterator[Statement]:
    if signs := list(dict.fromkeys(own_groups.signs(tables, few))):
        yield Sentence.OWN_GROUP_FOUND(signs=joined(signs[:_MOST_LISTED]))
    if empty := own_groups.empty_columns(tables, few):
        yield Sentence.EMPTY_COLUMNS(names=listing(empty))
