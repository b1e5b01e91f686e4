"""Do the sites differ in their class shares? Pearson's test of site × class.

No row of that table is ever opened. A first round gives the pooled class totals. In a second, each
site adds its own row's term of the statistic: see `releases.summands.site_comparison`.
"""

import math
from dataclasses import replace
from typing import ClassVar

from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import PValue, ResolutionSetting, Shape, X
from fedchi2_flwr.releases.catalog import BlurredDeviations
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.site_comparison import SiteComparison
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats.tables import cramers_v_beyond_chance, tail_bound_for_any_rows
from fedchi2_flwr.study.study_wide import DEFAULT_RESOLUTION

# With no more degrees of freedom, few enough tables fit the statistic to warrant a warning.
_FEW_DOF = 4
# On a sparse table, the skew is not given if a few records could account for more of it than this.
_MOST_SKEW_OF_A_FEW = 0.2
# A class is rare if its total is below this share of the mean total.
_RARE_SHARE = 0.1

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
_FEW_SITES = Template(
    "few-sites",
    "With so few sites and classes, a server that knows the sites' sizes can narrow down their "
    "class counts from the statistic. A coarser --resolution helps.",
    exposure=True,
)


class Heterogeneity(Analysis, frozen=True):
    """Test whether the sites differ in one column, without showing any site's counts."""

    name: ClassVar[str] = "heterogeneity"
    asked_as: ClassVar[str] = "heterogeneity"
    command: ClassVar[str] = "compare"
    relates_columns: ClassVar[bool] = False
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
        return BlurredDeviations(tables=(histogram,), resolution=self.resolution)

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result:
        compared = run.value(SiteComparison)
        (marginal,) = run.marginals(compared.class_totals)
        classes = len(marginal.levels)
        n = int(compared.class_totals.sum())
        statistic = compared.statistic
        sites = compared.sites_with_records
        if sites < 2:
            raise TooFewRecordsError("comparing sites needs at least two sites with records")

        dof = (sites - 1) * (classes - 1)
        reference_dof = dof
        if run.opened.dropouts:
            # The shares were fitted to more sites than are in the sum, so fewer dof come off.
            reference_dof += classes - 1
            run.warn(_CONSERVATIVE())
        # Cochran's rule: no expected count below 1, and at most a fifth of them below 5.
        cells = sites * classes
        unreliable = None
        if compared.expected_below_one > 0 or compared.expected_below_five > cells / 5:
            unreliable = _SPARSE(below_five=compared.expected_below_five, cells=cells)
        result = self.asymptotic_result(run, statistic, reference_dof, n, unreliable)
        if dof <= _FEW_DOF:
            run.warn(_FEW_SITES())

        cramers_v = math.sqrt(statistic / (n * (min(sites, classes) - 1)))
        return replace(
            result,
            dof=dof,
            cramers_v=min(cramers_v, 1),
            # After dropouts, the statistic would mix the rest's skew with that of those that left.
            skew=None if run.opened.dropouts else _skew(compared, is_sparse=bool(unreliable)),
            pvalue_bound=self._pvalue_bound(compared, run.opened.dropouts) if unreliable else None,
            resolution=self.resolution,
            marginals=(marginal,),
        )

    def _pvalue_bound(self, compared: SiteComparison, dropouts: int) -> float:
        """Bound the exact p-value from what the server knows, which is not the sites' sizes.

        A site that left would only have added to the statistic, and may or may not have had a row.
        """
        totals = compared.class_totals[compared.class_totals > 0]
        least_statistic = compared.statistic - self.resolution
        most_rows = min(compared.sites_with_records + dropouts, int(totals.sum()))
        row_counts = range(compared.sites_with_records, most_rows + 1)
        return max(tail_bound_for_any_rows(rows, totals, least_statistic) for rows in row_counts)


def _skew(compared: SiteComparison, is_sparse: bool) -> float | None:
    """Return how far the sites differ beyond chance, unless that may rest on a few records.

    A record of a class with the total C can add about N / C to χ², and the whole class N, however
    small it is. Among 9,000 records of two classes that are dealt out at random, a site with only
    three records of a third would give 0.71. Nothing that is opened tells that table from one whose
    sites all differ. So the few are all records of the rare classes, and at least one record.
    """
    totals = compared.class_totals[compared.class_totals > 0]
    n = int(totals.sum())
    shape = compared.sites_with_records, len(totals)
    skew = cramers_v_beyond_chance(compared.statistic, n, *shape)
    if skew is None or not is_sparse:
        return skew
    rare_classes = int((totals < _RARE_SHARE * totals.mean()).sum())
    due_to_a_few = max(n * rare_classes, n / int(totals.min()))
    without_them = cramers_v_beyond_chance(compared.statistic - due_to_a_few, n, *shape)
    return skew if skew - (without_them or 0) <= _MOST_SKEW_OF_A_FEW else None
