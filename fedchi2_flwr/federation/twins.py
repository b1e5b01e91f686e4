"""Which of a study's columns are twins of those in a study of other sites.

An approved study may leave a site out if it shares no column with the sums that had that site. A
copy of a column under another name must not get round this. So at approval a site looks for
`twin_columns` in its own records, and the approval records each pair. From then on the two count as
one column in `site.memberships`, and the usual acceptance is needed.

This comes from the records, so the node never looks by itself. An analyst can hear of a pair only
through a study that the operator has approved.
"""

from itertools import product

import numpy as np

from fedchi2_flwr.federation.approvals import ColumnPair
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site import judging, subgroup
from fedchi2_flwr.site.counted_records import CountedTable, Side, tables_of_each
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.twin_columns import are_twins
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical


def found(site: Site, terms: StudyTerms) -> frozenset[ColumnPair]:
    """Return each pair of a column of this study, and its twin in a study of other sites."""
    node = site.node(approved=True)
    if not judging.repeat_gap(node.policy, terms.offer):
        return frozenset()
    others = _plans_of_other_sites(site, node, terms)
    if not others:
        return frozenset()
    tables_of_plans = tables_of_each([terms.plan, *others], lambda wanted: site.read(wanted, node))
    own_tables = next(tables_of_plans)
    if not own_tables:
        return frozenset()
    own_sides = _sides(own_tables)
    weights = own_tables[0].records.weights
    pairs: set[ColumnPair] = set()
    for tables in filter(None, tables_of_plans):
        sides = _sides(tables)
        # A whole subgroup would make twins of all its columns, so it is tried only if none is one.
        pairs |= _pairs(own_sides, sides, weights) or (
            _pairs(_subgroup(own_tables), sides | _subgroup(tables), weights)
            | _pairs(own_sides, _subgroup(tables), weights)
        )
    return frozenset(pairs)


def _pairs(own_sides: set[Side], other_sides: set[Side], weights: Counts) -> set[ColumnPair]:
    return {
        pair
        for own, other in product(own_sides, other_sides)
        if are_twins(own, other, weights)
        for pair in product(own.columns, other.columns)
    }


def _plans_of_other_sites(site: Site, node: Node, terms: StudyTerms) -> list[Plan]:
    """Return those that are answered or approved, may be read, and share no column with it."""
    past = node.past()
    sites = frozenset(terms.site_ids)
    digests: set[str] = set()
    for known in past.by_column.values():
        if any(then.sites != sites for then in known.sums):
            digests |= known.plans
    plans = {digest: past.plans[digest].plan() for digest in digests}
    for entry in site.approvals.entries().values():
        other = entry.terms
        is_due = entry.state == "approved" and other.sites != terms.sites
        # Earlier releases logged only a plan's hash, but an approval has the plan.
        if other.plan.digest in digests or (
            is_due and judging.repeat_gap(node.policy, other.offer)
        ):
            plans[other.plan.digest] = other.plan

    def is_to_be_searched(plan: Plan) -> bool:
        columns = {canonical(column.name) for column in plan.question.columns}
        return columns.isdisjoint(terms.columns) and all(map(node.policy.allows_column, columns))

    return [plan for plan in plans.values() if plan and is_to_be_searched(plan)]


def _sides(tables: list[CountedTable]) -> set[Side]:
    """Return the variables of one plan's tables, and for each condition whether a row meets it."""
    sides = {side for table in tables for side in table.sides}
    first = tables[0]
    question = first.plan.question
    frame = TypedFrame(first.records, question)
    for condition in question.conditions:
        truths = subgroup.verdicts(frame, condition).truths
        levels = np.nan_to_num(truths, nan=MISSING).astype(np.int64)
        sides.add(Side(str(condition), first.conditions[str(condition)], levels, None))
    return sides


def _subgroup(tables: list[CountedTable]) -> set[Side]:
    """Return whether a row is in the subgroup, if that takes several conditions."""
    first = tables[0]
    if len(first.conditions) < 2:
        return set()
    return {Side("subgroup", first.chosen_by, (first.subgroup > 0).astype(np.int64), None)}
