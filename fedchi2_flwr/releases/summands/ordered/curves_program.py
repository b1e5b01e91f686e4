"""Survival curves as a summand: what their program does, and what a site is told that it reveals.

There are two sums, each with one stage:

1. The groups' sizes, and the rough facts from which `fine_classes` follow.
2. Each group's records and events in each class. From those come the curves at the study's times,
   the medians and the pooled log-rank test. For a test within sites, each site adds its own terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import count
from typing import Any, ClassVar

from numpy.typing import ArrayLike
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.ordered import log_rank
from fedchi2_flwr.releases.summands.ordered.class_edges import MOST_POINTS, FineClasses
from fedchi2_flwr.releases.summands.ordered.curve_openings import MedianOpenings, PointOpenings
from fedchi2_flwr.releases.summands.ordered.curve_values import (
    CurveShortfall,
    GroupCurve,
    NoCurves,
    NoLogRank,
    OpenedCurves,
)
from fedchi2_flwr.releases.summands.ordered.fine_classes import fine_classes
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowedRecords, FollowUp
from fedchi2_flwr.releases.summands.ordered.group_sizes import DIGEST, CurveSizes, group_sizes
from fedchi2_flwr.releases.summands.ordered.product_limit import ProductLimit, SealedRiskSets
from fedchi2_flwr.releases.summands.whole_table.crude_table import counts_part
from fedchi2_flwr.secagg.calculator import ring, routines
from fedchi2_flwr.secagg.calculator.program import Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import concatenate
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Question, SiteCounts, Table

_MOST_ROUND_STEPS = 13
# In one exchange of a reciprocal, a keeper masks two factors for each of two products.
_BYTES_OF_A_RECIPROCAL = 4 * ring.BYTES

_CURVES = Template(
    "curves",
    "each Kaplan–Meier curve at the study's times, with its standard errors and its {kind} numbers "
    "at risk",
    brief="the curves",
)
_MEDIANS = Template(
    "curve-medians",
    "whether each curve reaches one half, and its median, which is one person's time or midway "
    "between two",
    brief="their medians",
)
_TEST = Template(
    "log-rank",
    "the log-rank statistic, rounded to steps of at least {resolution:g}, with its degrees of "
    "freedom and whether some group expects few events",
    brief="the log-rank test",
)
_TIES = Template(
    "curve-ties",
    "where times are not ordered exactly, whether close ones may have moved the curves, and "
    "likewise any pooled test",
    brief="whether they can be trusted",
)
_CHANGED = Template(
    "curve-records-changed",
    "whether any record of the curves changed between their two sums",
    brief="whether they can be trusted",
)
_COUNTS = Template(
    "curve-counts", "the number of {counted}", brief="their numbers of records and events"
)
_SCALE = Template(
    "curve-scale",
    "the step in which the times are recorded, and to a factor of two the least time above 0 and "
    "the greatest{apart}",
    brief="the times' rough scale",
)
_SIZE_VERDICTS = Template(
    "curve-verdicts",
    "which groups have from 1 to {largest} records, and whether so few have the event or lack it "
    "in some group, are left out, or are hidden by a Table 1",
    brief="whether a count is small",
)
_SKIPS = Template(
    "curve-skips",
    "which times each curve skips, and whether a median or the test would rest on too few records "
    "or sites",
    brief="whether a count is small",
)


@dataclass(frozen=True, kw_only=True)
class CurvesProgram(ProgramSummand):
    """One set of curves. It ends with the same `OpenedCurves` or `NoCurves` for each table."""

    most_sums: ClassVar[int] = 2

    follow_up: FollowUp
    resolution: float

    @property
    @override
    def analyses(self) -> int:
        return 1

    @property
    @override
    def precision(self) -> float:
        return self.resolution

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if self.tables != self.follow_up.tables:
            raise InputError("the tables of survival curves are their own variables")
        # By the last table, every place is known to be in the question.
        if table == self.tables[-1]:
            self.follow_up.check_variables(question)

    @override
    def check_levels(self, question: Question) -> None:
        self.follow_up.check_levels(question)

    @override
    def permissions(self, question: Question) -> set[str]:
        # Curves give a table of three columns: the groups, the event, and the time in bands.
        permissions = {"subgroups"}
        if self.follow_up.counts_left_out:
            permissions.add("count_excluded")
        if self.follow_up.by_site:
            permissions.add("stratify_by_site")
        return permissions

    @override
    def keepers_bytes(self, question: Question) -> int:
        reciprocals = 2 * question.variables[self.follow_up.group].size + 1
        return _BYTES_OF_A_RECIPROCAL * reciprocals * MOST_POINTS

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        facts = [_CURVES(kind="rounded" if self.min_cell else "exact"), _MEDIANS()]
        if not question.variables[self.follow_up.group].is_whole_cohort:
            facts.append(_TEST(resolution=self.resolution))
        if self.min_cell:
            facts.append(_SKIPS())
        return *facts, _TIES(), _CHANGED(), *self.tells_sites(question)

    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        """Say what every site learns, since it is opened before the second sum."""
        facts = [_COUNTS(counted="records and events in each curve")]
        if self.follow_up.counts_left_out:
            facts.append(_COUNTS(counted="records that the curves leave out"))
        if not self.min_cell:
            return *facts, _SCALE(apart="")
        largest = self.min_cell - 1
        apart = f", apart from up to {largest} records each"
        return *facts, _SCALE(apart=apart), _SIZE_VERDICTS(largest=largest)

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        question = scope.question
        first_looks: list[Program[Any]] = [
            group_sizes(self.follow_up, self.min_cell, scope),
            fine_classes(partial(self._times_at, question), name="times", min_cell=self.min_cell),
        ]
        outcome, classes = yield from routines.side_by_side(first_looks)
        if isinstance(outcome, CurveSizes):
            outcome = yield from self._curves(question, outcome, classes)
        return [outcome] * len(self.tables)

    def _curves(
        self, question: Question, sizes: CurveSizes, classes: FineClasses
    ) -> Program[OpenedCurves | NoCurves]:
        k = self.min_cell
        times = self.follow_up.times or round_times(classes)
        classes = classes.with_cuts(times)
        groups = len(sizes.levels)
        parts = {"histogram": counts_part(2, groups, classes.size), "digest": DIGEST}
        if self.follow_up.by_site:
            parts |= log_rank.parts_within_sites(groups, k)
        totals = Sum(parts, partial(self._site_terms, question, sizes.levels, classes))
        yield totals

        stage = Stage()
        sets = SealedRiskSets.of(totals["histogram"])
        # The classes and the first verdicts rely on the records, and each reciprocal on the sizes.
        changes = [sets.at_risk[:, 0] - sizes.records, (totals["digest"] - sizes.digest)[None]]
        gate = stage.check(concatenate(changes), -0.5, 0.5)
        product = ProductLimit(sets, int(sizes.records.max()))
        points = PointOpenings(stage, sets, product, classes, times, sizes.records, k, gate)
        medians = MedianOpenings(stage, product, classes, sizes.records, k, gate)
        test = None
        if groups > 1:
            n = int(sizes.records.sum())
            if self.follow_up.by_site:
                sums = log_rank.sums_within_sites(totals, sets)
            else:
                is_wide = classes.is_wide if classes.precision.relative else None
                sums = log_rank.pooled_sums(sets, n, is_wide)
            test = log_rank.LogRankOpening(stage, sums, n, k, self.resolution, gate)
        yield stage

        if not gate.all_passed:
            return NoCurves(CurveShortfall.RECORDS_CHANGED)
        curves = [
            GroupCurve(
                int(sizes.levels[group]),
                int(sizes.records[group]),
                None if sizes.events is None else int(sizes.events[group]),
                points.opened(group),
                *medians.opened(group),
            )
            for group in range(groups)
        ]
        kept = len(times) if self.follow_up.times else _times_in_use(curves)
        return OpenedCurves(
            times=times[:kept],
            curves=tuple(curve._replace(points=curve.points[:kept]) for curve in curves),
            test=test.opened if test else NoLogRank.ONE_GROUP,
            left_out=sizes.left_out,
            step=points.step,
            precision=classes.precision,
            ties_matter=points.ties_matter,
        )

    def _times_at(self, question: Question, site: SiteCounts) -> tuple[Reals, Counts]:
        own = FollowedRecords(self.follow_up, question, site)
        return own.times, own.weights

    def _site_terms(
        self, question: Question, levels: Counts, classes: FineClasses, site: SiteCounts
    ) -> dict[str, ArrayLike]:
        own = FollowedRecords(self.follow_up, question, site)
        histogram = own.histogram(classes.of(own.times), classes.size)[:, levels]
        # Floats hold these counts exactly, and are encoded many times faster.
        terms: dict[str, ArrayLike] = {"histogram": histogram.astype(float), "digest": own.digest()}
        if self.follow_up.by_site:
            terms |= log_rank.terms_within_site(own, levels, self.min_cell)
        return terms


def round_times(classes: FineClasses) -> tuple[float, ...]:
    """Return times from 0 to the classes' scale, in steps of 1, 2 or 5 times a power of ten."""
    scale = Fraction(classes.scale)
    lattice = classes.facts.lattice
    # The float nearest to a tenth is above it.
    least = max(scale / _MOST_ROUND_STEPS, Fraction(0.99 * lattice.step if lattice else 0))
    steps = (digit * Fraction(10) ** power for power in count(-21) for digit in (1, 2, 5))
    step = next(own for own in steps if own >= least)
    return tuple(float(place * step) for place in range(max(scale // step, 1) + 1))


def _times_in_use(curves: Sequence[GroupCurve]) -> int:
    """Count the round times up to the last that shows anything new."""
    kept = 1
    for curve in curves:
        for place, point in enumerate(curve.points):
            if point and point.at_risk[1]:
                kept = max(kept, place + 1)
            if point and point.survival == 0:
                kept = max(kept, place + 1)
                break
    return kept
