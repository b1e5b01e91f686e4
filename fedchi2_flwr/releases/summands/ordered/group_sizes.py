"""The first sum of survival curves: each group's records and events, and the records left out.

A curve and its error give its group's size, so there is no hiding that. Under `min_cell`, curves
are thus refused if a group is small, or if the sizes would give a count that the study's Table 1
hides. The events are opened for all groups or for none, since a model can give their total.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.scope import Scope, SetKind
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts
from fedchi2_flwr.releases.summands.ordered.curve_values import CurveShortfall, NoCurves
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowedRecords, FollowUp
from fedchi2_flwr.releases.summands.whole_table.crude_table import MOST_RECORDS, counts_part
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, stack
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import DIGEST_LIMIT, SiteCounts, Table

DIGEST = Part((), DIGEST_LIMIT)


@dataclass(frozen=True, eq=False, repr=False)
class CurveSizes:
    """The `levels` that have records, with their counts. None stands for what stayed sealed.

    `digest` is the total of the sites' digests, which the keepers hold for the second sum.
    """

    levels: Counts
    records: Counts
    events: Counts | None
    left_out: int | None
    digest: Sealed


def group_sizes(follow_up: FollowUp, min_cell: int, scope: Scope) -> Program[CurveSizes | NoCurves]:
    """Open the groups' sizes, or say why there can be no curves."""
    hidden = _hidden_counts(follow_up, min_cell, scope)
    # The number left out gives that of all records, and so what each other analysis leaves out.
    others = [other.places for other in scope.record_sets if other.kind is not SetKind.ROW]
    parts = {
        "sizes": counts_part(2, scope.question.variables[follow_up.group].size),
        "digest": DIGEST,
        "left out": counts_part(),
        "left out, capped": Part((1 + len(others),), max(min_cell, 1)),
    }
    if hidden:
        parts["hidden"] = hidden.part
    totals = Sum(parts, partial(_site_terms, follow_up, min_cell, scope, others, hidden))
    yield totals

    stage = Stage()
    digest = stage.keep("first digest", totals["digest"])

    def not_small(counts: Sealed, gate: Check, axes: int = 0) -> Check:
        if not min_cell:
            return gate
        most = max(MOST_RECORDS, min_cell * scope.quorum.started)
        return routines.check_not_small(stage, counts, min_cell, most, axes=axes, only_if=[gate])

    records, events = totals["sizes"][0], totals["sizes"][1]
    in_range = stage.check(records.sum(), -0.5, MOST_RECORDS + 0.5, tolerance=0.25)
    gate = are_large = not_small(records, in_range, axes=1)
    if hidden:
        gate = hidden.check(stage, totals["hidden"], only_if=[are_large])
    opened_records = stage.open(records, 1, limit=None, only_if=[gate])
    has_events = not_small(stack([events, records - events]), gate)
    opened_events = stage.open(events, 1, limit=None, only_if=[has_events])
    left_out = None
    if follow_up.counts_left_out:
        leaves_out_many = not_small(totals["left out, capped"], gate)
        left_out = stage.open(totals["left out"], 1, limit=None, only_if=[leaves_out_many])
    yield stage

    if not in_range.all_passed:
        return NoCurves(CurveShortfall.TOO_MANY_RECORDS)
    if not are_large.all_passed:
        small = np.flatnonzero(~are_large.passed)
        return NoCurves(CurveShortfall.SMALL_GROUPS, tuple(small.tolist()))
    if not gate.all_passed:
        return NoCurves(CurveShortfall.UNDOES_TABLE1)
    levels = np.flatnonzero(opened_records.multiples)
    if not len(levels):
        return NoCurves(CurveShortfall.NO_RECORDS)
    return CurveSizes(
        levels,
        opened_records.multiples[levels].astype(np.int64),
        opened_events.multiples[levels].astype(np.int64) if has_events.all_passed else None,
        int(left_out.multiples) if left_out and left_out.is_open else None,
        digest,
    )


def _hidden_counts(follow_up: FollowUp, min_cell: int, scope: Scope) -> HiddenCounts | None:
    """Find the missing values at stake. A row whose cells the totals would give is withheld."""
    groups = {other.places[0] for other in scope.record_sets if other.kind is SetKind.GROUPS}
    totalled = sorted(groups & {follow_up.status, follow_up.group})
    return HiddenCounts.of(scope, min_cell, follow_up.places, totalled) if min_cell else None


def _site_terms(
    follow_up: FollowUp,
    min_cell: int,
    scope: Scope,
    others: list[Table],
    hidden: HiddenCounts | None,
    site: SiteCounts,
) -> dict[str, ArrayLike]:
    own = FollowedRecords(follow_up, scope.question, site)
    left_out = [own.left_out, *(site.complete(places).left_out for places in others)]
    terms: dict[str, ArrayLike] = {
        "sizes": own.histogram(np.zeros_like(own.groups), 1)[..., 0],
        "digest": own.digest(),
        "left out": own.left_out,
        "left out, capped": np.minimum(left_out, min_cell),
    }
    if hidden:
        terms["hidden"] = hidden.terms(site)
    return terms
