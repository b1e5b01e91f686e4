"""Do the sites differ in their class shares? Pearson's test of site × class.

No row of that table is ever opened. A first round gives the pooled class totals. In a second, each
site adds its own row's term of the statistic: see `releases.summands.site_comparison`. Under
`min_cell` both sums stay sealed: see `releases.summands.whole_table.comparison_program`.
"""

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.inference import whole_table_answers
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import PValue, ResolutionSetting, Shape, X
from fedchi2_flwr.releases.catalog import BlurredDeviations
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.site_comparison import SiteComparison
from fedchi2_flwr.releases.summands.whole_table.comparison_program import FEW_DOF, ComparedSites
from fedchi2_flwr.releases.summands.whole_table.crude_table import Unanswered
from fedchi2_flwr.releases.whole_tables import CheckedComparison
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats.tables import Counts, cramers_v_beyond_chance, tail_bound_for_any_rows
from fedchi2_flwr.study.study_wide import DEFAULT_RESOLUTION

# On a sparse table, the skew is not given if a few records could account for more of it than this.
_MOST_SKEW_OF_A_FEW = 0.2
# A class is rare if its total is below this share of the mean total.
_RARE_SHARE = 0.1
# If rounded totals could hide more records than this, a bound on the p-value takes too long.
_MOST_DOUBTFUL_RECORDS = 5000

_CONSERVATIVE = Template(
    "shares-of-leavers",
    "Clients left after the class shares were fixed. The statistic compares the rest with the "
    "shares of all, n counts all, and the p-value is conservative. The records of those that "
    "left are in no term of the statistic, but they are in the shares. So a small p-value may mean "
    "only that they differed from the rest.",
)
_SPARSE = Template(
    "sparse-sites",
    "The asymptotic p-value is unreliable here: {below_five:,} of {cells:,} expected counts are "
    "below 5. It cannot be simulated without the sites' sizes.",
)
_SPARSE_UNDER_SEAL = Template(
    "sparse-sites-sealed",
    "The asymptotic p-value is unreliable here: too many expected counts are below 5. It cannot be "
    "simulated without the sites' sizes.",
)
_NOT_COMPARED = Template(
    "sites-not-compared",
    "{count:,} site(s) have {largest} records or fewer, and are not compared. Their records are "
    "not in n or in the class totals.",
)
_FEW_SITES = Template(
    "few-sites",
    "With so few sites and classes, a server that knows the sites' sizes can narrow down their "
    "class counts from the statistic. A coarser --resolution helps.",
    exposure=True,
)
_COARSE_STEP = Template(
    "coarse-comparison",
    "With so few sites and classes, the statistic is rounded down to steps of {step:g}. A server "
    "that knows the sites' sizes can still narrow down their class counts from it.",
    exposure=True,
    brief="With few sites, the statistic narrows down their counts, though it is rounded down.",
)


class _Comparison(NamedTuple):
    """What either release established."""

    class_totals: Counts
    sites: int
    statistic: float
    resolution: float
    # The warning, if the expected counts break Cochran's rule.
    unreliable: Notice | None
    # How many sites left after the class totals, which include them.
    leavers: int = 0
    # Each class total may be less than this much larger.
    step_of_totals: int = 1


class Heterogeneity(Analysis, frozen=True):
    """Test whether the sites differ in one column, without showing any site's counts."""

    name: ClassVar[str] = "heterogeneity"
    asked_as: ClassVar[str] = "heterogeneity"
    command: ClassVar[str] = "compare"
    relates_columns: ClassVar[bool] = False
    takes_min_cell: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording(
        "χ² test of site × class",
        "the sites differ in {subject}",
        "their class shares",
        test="Pearson's χ² test of homogeneity across the sites",
    )

    x: X = None
    shape: Shape = None
    resolution: ResolutionSetting = DEFAULT_RESOLUTION
    pvalue: PValue = "auto"

    def __post_init__(self) -> None:
        if self.pvalue == "monte-carlo":
            raise InputError("comparing sites has only the asymptotic p-value")

    @override
    def release(self, builder: PlanBuilder) -> Release:
        histogram = builder.histogram(self.x, self.shape)
        if builder.min_cell:
            return CheckedComparison(
                tables=(histogram,), min_cell=builder.min_cell, resolution=self.resolution
            )
        return BlurredDeviations(tables=(histogram,), resolution=self.resolution)

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result:
        if run.holds(Unanswered):
            return whole_table_answers.withheld_result(self.name, run.value(Unanswered), run)
        if run.holds(ComparedSites):
            return self._result(self._calculated(run), run)
        return self._result(self._summed(run), run)

    def _summed(self, run: FinishedRun) -> _Comparison:
        compared = run.value(SiteComparison)
        sites = compared.sites_with_records
        if sites < 2:
            raise TooFewRecordsError("comparing sites needs at least two sites with records")
        if run.opened.dropouts:
            run.warn(_CONSERVATIVE())
        # Cochran's rule: no expected count below 1, and at most a fifth of them below 5.
        cells = sites * int(np.count_nonzero(compared.class_totals))
        unreliable = None
        if compared.expected_below_one > 0 or compared.expected_below_five > cells / 5:
            unreliable = _SPARSE(below_five=compared.expected_below_five, cells=cells)
        return _Comparison(
            class_totals=compared.class_totals,
            sites=sites,
            statistic=compared.statistic,
            resolution=self.resolution,
            unreliable=unreliable,
            leavers=run.opened.dropouts,
        )

    def _calculated(self, run: FinishedRun) -> _Comparison:
        compared = run.value(ComparedSites)
        if not compared.sites:
            raise TooFewRecordsError("comparing sites needs at least two classes with records")
        too_small = run.opened.clients - compared.sites
        if too_small:
            run.warn(_NOT_COMPARED(count=too_small, largest=run.largest_hidden_count))
        covered = "the sites that are compared"
        whole_table_answers.warn_of_rounded_totals(compared.step_of_totals, covered, run)
        dof = (compared.sites - 1) * (int(np.count_nonzero(compared.class_totals)) - 1)
        whole_table_answers.warn_if_verdict_is_open(
            "the comparison", compared.statistic, dof, compared.step, run
        )
        return _Comparison(
            class_totals=compared.class_totals,
            sites=compared.sites,
            statistic=compared.statistic,
            resolution=compared.step,
            unreliable=None if compared.meets_cochran else _SPARSE_UNDER_SEAL(),
            step_of_totals=compared.step_of_totals,
        )

    def _result(self, compared: _Comparison, run: FinishedRun) -> Chi2Result:
        (marginal,) = run.marginals(compared.class_totals)
        classes = len(marginal.levels)
        n = int(compared.class_totals.sum())
        statistic = compared.statistic
        dof = (compared.sites - 1) * (classes - 1)
        reference_dof = dof
        if compared.leavers:
            # The shares were fitted to more sites than are in the sum, so fewer dof come off.
            reference_dof += classes - 1
        result = self.asymptotic_result(run, statistic, reference_dof, n, compared.unreliable)
        if dof <= FEW_DOF:
            is_sealed = run.holds(ComparedSites)
            run.warn(_COARSE_STEP(step=compared.resolution) if is_sealed else _FEW_SITES())

        cramers_v = math.sqrt(statistic / (n * (min(compared.sites, classes) - 1)))
        return replace(
            result,
            dof=dof,
            cramers_v=min(cramers_v, 1),
            # After dropouts, the statistic would mix the rest's skew with that of those that left.
            skew=None if compared.leavers else _skew(compared),
            pvalue_bound=_pvalue_bound(compared) if compared.unreliable else None,
            resolution=compared.resolution,
            statistic_step=compared.resolution if run.holds(ComparedSites) else None,
            marginals=(marginal,),
        )


def _pvalue_bound(compared: _Comparison) -> float:
    """Bound the exact p-value from what the server knows, which is not the sites' sizes.

    A site that is not in the statistic would only have added to it, and may or may not have a row.
    """
    totals = compared.class_totals[compared.class_totals > 0]
    if len(totals) * (compared.step_of_totals - 1) > _MOST_DOUBTFUL_RECORDS:
        return 1.0
    least_statistic = compared.statistic - compared.resolution
    most_rows = min(compared.sites + compared.leavers, int(totals.sum()))
    row_counts = range(compared.sites, most_rows + 1)
    return max(
        tail_bound_for_any_rows(rows, possible, least_statistic)
        for rows in row_counts
        for possible in _extreme_totals(totals, compared.step_of_totals)
    )


def _extreme_totals(rounded: Counts, step: int) -> list[Counts]:
    """Return the most even and the least even class totals for each number of records.

    The bound depends on the totals through their sum, and linearly through Σ 1/total. So its
    largest is at one of these. A total that was rounded down can be up to `step` - 1 larger.
    """
    even = np.sort(rounded)
    uneven = even.copy()
    most = even + step - 1
    extremes = [even.copy()]
    while (even < most).any():
        open_places = np.flatnonzero(even < most)
        even[open_places[even[open_places].argmin()]] += 1
        uneven[np.flatnonzero(uneven < most)[-1]] += 1
        extremes += [even.copy(), uneven.copy()]
    return extremes


def _skew(compared: _Comparison) -> float | None:
    """Return how far the sites differ beyond chance, unless that may rest on a few records.

    A record of a class with the total C can add about N / C to χ², and the whole class N, however
    small it is. Among 9,000 records of two classes that are dealt out at random, a site with only
    three records of a third would give 0.71. Nothing that is opened tells that table from one whose
    sites all differ. So the few are all records of the rare classes, and at least one record.
    """
    totals = compared.class_totals[compared.class_totals > 0]
    n = int(totals.sum())
    shape = compared.sites, len(totals)
    skew = cramers_v_beyond_chance(compared.statistic, n, *shape)
    if skew is None or not compared.unreliable:
        return skew
    rare_classes = int((totals < _RARE_SHARE * totals.mean()).sum())
    due_to_a_few = max(n * rare_classes, n / int(totals.min()))
    without_them = cramers_v_beyond_chance(compared.statistic - due_to_a_few, n, *shape)
    return skew if skew - (without_them or 0) <= _MOST_SKEW_OF_A_FEW else None
