"""Every release that there is: which summand goes with which protection.

===========================  ====  ======  ==========  =======  =====
Summand                      open  sealed  suppressed  blurred  noisy
===========================  ====  ======  ==========  =======  =====
`CellCounts`                 yes           yes                  yes
`MarginalCounts`             yes                                yes
`Table1Sums`                 yes           yes
`BoundedTable1`                                                 yes
`PearsonStatistic`                 yes     yes
`FitStatistic`                     yes     yes
`CmhStatistic`                     yes     yes
`OrthogonalSketch`                 yes
`StableProjection`           yes                                yes
`ScoreProducts`              yes
`SiteStrata`, `SiteOdds`                               yes
`SiteDeviation`                                        yes
`LabelUnion`, `AppValues`    yes
===========================  ====  ======  ==========  =======  =====

`ModelFit` is a program for the keepers' calculator, and has that protection alone. So are
`CurvesProgram` and the releases in `whole_tables`.

Stored approvals and logs hold the hash of an encoded plan. So a release's tag, and the names, order
and defaults of its fields, must never change. Its Python name is free.

A stock SuperNode imports this module anew for every message, and needs only the summands of the
plan in hand. So the summand of a statistic is imported where its release is composed.
"""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, structs
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.composition import Protection, Summand
from fedchi2_flwr.releases.protections.calculated_sum import CalculatedSum
from fedchi2_flwr.releases.protections.noisy.budget import Budget
from fedchi2_flwr.releases.protections.noisy.noisy_counts import NoisyCounts, NoisyValues
from fedchi2_flwr.releases.protections.noisy.noisy_projection import Clip, NoisyProjection
from fedchi2_flwr.releases.protections.open_sum import OpenSum
from fedchi2_flwr.releases.protections.sealed.sealed_sum import SealedSum
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import (
    Suppressed,
    SuppressedAndSealed,
)
from fedchi2_flwr.releases.release import Kind, Opened, ProgramAccount, RecordUse, Release
from fedchi2_flwr.releases.summands.app_values import AppValues, SeriesValues
from fedchi2_flwr.releases.summands.cells import CellCounts, ClassTotals
from fedchi2_flwr.releases.summands.discovery import LabelUnion
from fedchi2_flwr.releases.summands.goodness_of_fit import Distributions, FitStatistic
from fedchi2_flwr.releases.summands.margins import MARGINALS, MarginalCounts, consistent_marginals
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp, refuse_unfit_times
from fedchi2_flwr.releases.summands.sketching import KnownMarginals, check_marginals
from fedchi2_flwr.releases.whole_tables import (
    CheckedComparison,
    CheckedTrend,
    CmhByColumns,
    CmhBySite,
)
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table
from fedchi2_flwr.study.study_wide import LevelCount, MinCell, Resolution, Seed
from fedchi2_flwr.wire.messages import MAX_SUMS

if TYPE_CHECKING:
    from fedchi2_flwr.releases.summands.model.model_fit import ModelFit
    from fedchi2_flwr.releases.summands.ordered.curves_program import CurvesProgram
    from fedchi2_flwr.releases.summands.ordered.median_rows import MedianRows

Positive = Annotated[int, Meta(ge=1)]


# Pooled tables


class OpenCells(Release, tag="Cells", frozen=True, kw_only=True):
    """The pooled tables."""

    kind = Kind.TABLE
    method = "table"
    takes_strata = True

    @override
    def compose(self) -> Protection:
        return OpenSum(CellCounts(self.tables))


class SuppressedCells(Release, tag="CheckedCells", frozen=True, kw_only=True):
    """The pooled tables, with the rows that hold small counts merged."""

    kind = Kind.TABLE
    method = "table"
    takes_strata = True

    min_cell: MinCell

    @override
    def compose(self) -> Protection:
        return Suppressed(CellCounts(self.tables), self.min_cell)


class NoisyCells(Release, tag="NoisyCells", frozen=True, kw_only=True):
    """The pooled tables, under differential privacy."""

    kind = Kind.NOISY_TABLE
    method = "table"

    privacy: Budget

    @override
    def compose(self) -> Protection:
        return NoisyCounts(CellCounts(self.tables), self.privacy)

    @property
    @override
    def budget(self) -> Budget:
        return self.privacy


class OpenTable1(Release, tag="Summary", frozen=True, kw_only=True):
    """The counts, sums and sums of squares of a Table 1."""

    kind = Kind.TABLE
    method = "table"
    counts_missing = True

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.table1_sums import Table1Sums

        return OpenSum(Table1Sums(self.tables))


class SuppressedTable1(Release, tag="CheckedSummary", frozen=True, kw_only=True):
    """A Table 1, without its small counts, their covers, and the means that rest on them."""

    kind = Kind.TABLE
    method = "table"
    hides_single_cells = True
    counts_missing = True

    min_cell: MinCell

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.table1_sums import Table1Sums

        return Suppressed(Table1Sums(self.tables), self.min_cell)


class NoisyTable1(Release, tag="NoisySummary", frozen=True, kw_only=True):
    """A Table 1, under differential privacy."""

    kind = Kind.NOISY_TABLE
    method = "table"
    counts_missing = True

    privacy: Budget

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.bounded_table1 import BoundedTable1

        return NoisyCounts(BoundedTable1(self.tables), self.privacy)

    @property
    @override
    def budget(self) -> Budget:
        return self.privacy


# Statistics whose tables stay hidden


class SealedPearson(Release, tag="SealedCells", frozen=True, kw_only=True):
    """Each table's marginals and Pearson's statistic."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"

    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.pearson import PearsonStatistic

        return SealedSum(PearsonStatistic(self.tables, resolution=self.resolution))


class SuppressedPearson(Release, tag="CheckedStatistic", frozen=True, kw_only=True):
    """The marginals and Pearson's statistic of each table with its withheld rows merged."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"

    min_cell: MinCell
    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.pearson import PearsonStatistic

        statistic = PearsonStatistic(self.tables, resolution=self.resolution)
        return SuppressedAndSealed(statistic, self.min_cell)


class SealedFit(Release, tag="SealedFit", frozen=True, kw_only=True):
    """The number of records, and a histogram's goodness of fit to each expected distribution."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"
    takes_many_tables = False

    expected: Distributions | None
    resolution: Resolution

    @override
    def compose(self) -> Protection:
        statistic = FitStatistic(self.tables, expected=self.expected, resolution=self.resolution)
        return SealedSum(statistic)


class SuppressedFit(Release, tag="CheckedFit", frozen=True, kw_only=True):
    """The goodness of fit of a histogram with its withheld levels merged."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"
    takes_many_tables = False

    min_cell: MinCell
    expected: Distributions | None
    resolution: Resolution

    @override
    def compose(self) -> Protection:
        statistic = FitStatistic(self.tables, expected=self.expected, resolution=self.resolution)
        return SuppressedAndSealed(statistic, self.min_cell)

    @override
    def equations(self, question: Question, table: Table) -> tuple[list[str], int]:
        """Name none: repeated fits can solve only for the merged histogram, which has passed."""
        return [], 0


class SealedStrata(Release, tag="SealedStrata", frozen=True, kw_only=True):
    """Each stratum's marginals, and the Cochran–Mantel–Haenszel statistic."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"
    takes_strata = True

    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.sealed_strata import CmhStatistic

        return SealedSum(CmhStatistic(self.tables, resolution=self.resolution))


class SuppressedStrata(Release, tag="CheckedStrata", frozen=True, kw_only=True):
    """The Cochran–Mantel–Haenszel statistic of each table in which no row is withheld."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"
    takes_strata = True

    min_cell: MinCell
    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.sealed_strata import CmhStatistic

        statistic = CmhStatistic(self.tables, resolution=self.resolution)
        return SuppressedAndSealed(statistic, self.min_cell)


class CmhOrCheckedStrata(CmhByColumns, tag="CmhOrCheckedStrata", frozen=True, kw_only=True):
    """Strata of columns under `min_cell`: `CmhByColumns`, or else `SuppressedStrata`.

    The second takes larger tables, since it opens each stratum's marginals.
    """

    @property
    def fallback(self) -> SuppressedStrata:
        """The option that opens each stratum's marginals."""
        return SuppressedStrata(
            tables=self.tables, min_cell=self.min_cell, resolution=self.resolution
        )

    @property
    @override
    def options(self) -> tuple[Release, ...]:
        return CmhByColumns(**structs.asdict(self)), self.fallback

    @override
    def settled(self, question: Question) -> Release:
        calculated, fallback = self.options
        try:
            return calculated.settled(question)
        except InputError:
            return fallback.settled(question)

    @override
    def account(self, question: Question) -> ProgramAccount:
        account = super().account(question)
        otherwise = (
            "If a table turns out too large for that, each stratum is checked on its own, and its "
            "totals are opened unless they are small."
        )
        return account._replace(promise=f"{account.promise} {otherwise}")


class OpenScores(Release, tag="ScoreSum", frozen=True, kw_only=True):
    """The marginals, and the one sum that gives the test of trend."""

    # Nothing needs a seal here, but a policy treats the sum as it does a sealed statistic.
    kind = Kind.SEALED_STATISTIC
    method = "exact"
    takes_many_tables = False

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.scores import ScoreProducts

        return OpenSum(ScoreProducts(self.tables))


# Sketches


class OpenMarginals(Release, tag="Marginals", frozen=True, kw_only=True):
    """The prelude of a sketch: the pooled marginals. `purpose` is the sketch's method."""

    kind = Kind.MARGINALS

    purpose: str

    @override
    def compose(self) -> Protection:
        return OpenSum(MarginalCounts(self.tables))

    @override
    def counts_as(self, question: Question) -> str:
        return self.purpose


class NoisyMarginals(Release, tag="NoisyMarginals", frozen=True, kw_only=True):
    """The prelude of a noisy sketch: the pooled marginals, under differential privacy."""

    kind = Kind.NOISY_TABLE
    method = "paper"

    privacy: Budget

    @override
    def compose(self) -> Protection:
        return NoisyCounts(MarginalCounts(self.tables), self.privacy)

    @property
    @override
    def budget(self) -> Budget:
        return self.privacy


class _SketchRelease(Release, frozen=True, kw_only=True):
    """A sketch needs the pooled marginals. Unless the analyst knows them, a prelude opens them."""

    kind = Kind.SKETCH

    size: Annotated[int, Meta(ge=1, le=limits.MAX_ENCODING_SIZE)]
    seed: Seed
    marginals: KnownMarginals | None = None

    def __post_init__(self) -> None:
        check_marginals(self.marginals)

    @property
    @override
    def prelude(self) -> Release | None:
        return None if self.marginals else OpenMarginals(tables=self.tables, purpose=self.method)

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return (MARGINALS(),) if self.marginals else super().tells_sites(question)


class SealedSketch(_SketchRelease, tag="SealedSketch", frozen=True, kw_only=True):
    """The squared norm of each table's sketch, which estimates Pearson's statistic."""

    method = "sketch"

    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.orthogonal_sketch import OrthogonalSketch

        sketch = OrthogonalSketch(
            self.tables,
            size=self.size,
            seed=self.seed,
            known_marginals=self.marginals,
            resolution=self.resolution,
        )
        return SealedSum(sketch)


class OpenStableSketch(_SketchRelease, tag="StableSketch", frozen=True, kw_only=True):
    """Algorithm 2 of the Fed-χ² paper, as printed. The server learns the sketch itself."""

    method = "paper"

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.stable_projection import StableProjection

        sketch = StableProjection(
            self.tables, size=self.size, seed=self.seed, known_marginals=self.marginals
        )
        return OpenSum(sketch)


class NoisyStableSketch(_SketchRelease, tag="NoisyStableSketch", frozen=True, kw_only=True):
    """Appendix E of the Fed-χ² paper: its sketch, under differential privacy.

    The appendix leaves the marginals exact. Here they are noisy, and spend `privacy` once more.
    """

    kind = Kind.NOISY_TABLE
    method = "paper"
    takes_many_tables = False

    privacy: Budget
    clip: Clip | None

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.stable_projection import StableProjection

        sketch = StableProjection(
            self.tables, size=self.size, seed=self.seed, known_marginals=self.marginals
        )
        return NoisyProjection(sketch, self.privacy, self.clip)

    @property
    @override
    def budget(self) -> Budget:
        return self.privacy

    @property
    @override
    def prelude(self) -> Release:
        return NoisyMarginals(tables=self.tables, privacy=self.privacy)

    @override
    def announced(self, prelude: Opened) -> Counts:
        (marginals,) = prelude.values(NoisyValues)
        return consistent_marginals(marginals.values[0], prelude.scope.blocks[0])

    @override
    def settled(self, question: Question) -> Release:
        if self.marginals or question.block(self.tables[0]).layers != 1:
            raise InputError("method 'paper' takes epsilon only for a single test")
        return super().settled(question)


class ExactOrSketch(Release, tag="ExactOrSketch", frozen=True, kw_only=True):
    """Method "auto": `exact` if each table's upload fits `upload_budget` bytes, else `sketch`."""

    method = "auto"

    exact: SealedPearson
    sketch: SealedSketch
    upload_budget: int

    @override
    def compose(self) -> Protection:
        """Return a pair that sums nothing: one of the options takes its place before any round."""
        return Protection(Summand(self.tables))

    @property
    @override
    def options(self) -> tuple[Release, ...]:
        return (
            structs.replace(self.exact, tables=self.tables),
            structs.replace(self.sketch, tables=self.tables),
        )

    @override
    def settled(self, question: Question) -> Release:
        exact, sketch = self.options
        upload = max(_bytes_of_exact(question.block(table)) for table in self.tables)
        chosen = exact if upload <= self.upload_budget else sketch
        return chosen.settled(question)


def _bytes_of_exact(block: Block) -> int:
    """Return the upload for one layer: 16 bytes for each sealed cell, and 8 for each marginal."""
    return 16 * block.rows * block.columns + 8 * (block.rows + block.columns)


# Statistics to which each site adds a term of its own


class BlurredStrata(Release, tag="Strata", frozen=True, kw_only=True):
    """The sums of the Cochran–Mantel–Haenszel test, with each site as a stratum."""

    kind = Kind.PER_SITE_SUMS
    method = "stratified"
    takes_strata = True

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.protections.blurred.blurred_sum import Blurred
        from fedchi2_flwr.releases.summands.site_strata import SiteStrata

        return Blurred(SiteStrata(self.tables))


class BlurredCommonOdds(Release, tag="CommonOdds", frozen=True, kw_only=True):
    """The prelude of `BlurredStrataWithOdds`: each 2×2 table's records and common odds ratio."""

    kind = Kind.PER_SITE_SUMS
    method = "stratified"

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.protections.blurred.blurred_sum import Blurred
        from fedchi2_flwr.releases.summands.site_odds import DiagonalProducts

        return Blurred(DiagonalProducts(self.tables))


class BlurredStrataWithOdds(BlurredStrata, tag="StrataWithOdds", frozen=True, kw_only=True):
    """The same sums, and for 2×2 tables those of the odds ratio's interval and of Breslow–Day."""

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.protections.blurred.blurred_sum import Blurred
        from fedchi2_flwr.releases.summands.site_odds import SiteOdds

        return Blurred(SiteOdds(self.tables))

    @property
    @override
    def prelude(self) -> Release:
        return BlurredCommonOdds(tables=self.tables)

    @override
    def settled(self, question: Question) -> Release:
        without_odds = BlurredStrata(tables=self.tables).settled(question)
        has_two_by_two = any(question.block(table).dof == 1 for table in self.tables)
        return self if has_two_by_two else without_odds


class OpenClassTotals(Release, tag="ClassTotals", frozen=True, kw_only=True):
    """The prelude of `BlurredDeviations`: the pooled histogram of one column."""

    kind = Kind.MARGINALS
    method = "heterogeneity"

    @override
    def compose(self) -> Protection:
        return OpenSum(ClassTotals(self.tables))


class BlurredDeviations(Release, tag="Deviations", frozen=True, kw_only=True):
    """Pearson's statistic of site × class, without any site's row."""

    kind = Kind.PER_SITE_SUMS
    method = "heterogeneity"
    takes_many_tables = False

    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.protections.blurred.blurred_sum import Blurred
        from fedchi2_flwr.releases.summands.site_comparison import SiteDeviation

        return Blurred(SiteDeviation(self.tables, resolution=self.resolution))

    @property
    @override
    def prelude(self) -> Release:
        return OpenClassTotals(tables=self.tables)


# Programs for the keepers' calculator


class SealedModel(Release, tag="SealedModel", frozen=True, kw_only=True):
    """A regression model's estimates. Its `tables` are the model's, and `min_cell` may be 0."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"

    model: Model
    min_cell: Annotated[int, Meta(ge=0, le=limits.MAX_MIN_CELL)]

    @override
    def compose(self) -> Protection:
        return CalculatedSum(self._summand())

    @override
    def uses(self) -> list[RecordUse]:
        return [RecordUse("model", self.model.places, ranked=self.model.time)]

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return self._summand().tells_sites()

    @override
    def account(self, question: Question) -> ProgramAccount:
        from fedchi2_flwr.releases import model_account

        return model_account.account(self.model, self.min_cell, question)

    @override
    def check_records(self, question: Question, site: SiteCounts) -> None:
        from fedchi2_flwr.releases.summands.model.design import Design, SiteDesign

        # One site need not have the event's level.
        model = structs.replace(self.model, event=None)
        SiteDesign(Design(model, question), site).refuse_unfit_values()

    @override
    def advice_on_fault(self, question: Question, fault: Fault, column: str) -> str:
        from fedchi2_flwr.releases import model_account

        return model_account.advice_on_fault(self.model, question, fault, column)

    @override
    def advice_on_permission(self, permission: str) -> str:
        from fedchi2_flwr.releases import model_account

        return model_account.ADVICE_BY_PERMISSION[permission]

    def _summand(self) -> "ModelFit":
        from fedchi2_flwr.releases.summands.model.model_fit import ModelFit

        return ModelFit(self.tables, model=self.model, min_cell=self.min_cell)


class SealedCurves(Release, tag="SealedCurves", frozen=True, kw_only=True):
    """Kaplan–Meier curves and the log-rank test. Its `tables` are those of `follow_up`."""

    kind = Kind.SEALED_STATISTIC
    method = "exact"

    follow_up: FollowUp
    min_cell: Annotated[int, Meta(ge=0, le=limits.MAX_MIN_CELL)]
    resolution: Resolution

    @override
    def compose(self) -> Protection:
        return CalculatedSum(self._summand())

    @override
    def uses(self) -> list[RecordUse]:
        own = self.follow_up
        # Each group's records and events are opened, which are the cells of its status.
        use = RecordUse("curves", own.places, opens_cells=True, ranked=own.time)
        return [use._replace(times=own.times, event=own.event)]

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return self._summand().tells_sites(question)

    @override
    def account(self, question: Question) -> ProgramAccount:
        from fedchi2_flwr.releases import curves_account

        return curves_account.account(self.follow_up, self.min_cell, self.resolution, question)

    @override
    def check_records(self, question: Question, site: SiteCounts) -> None:
        refuse_unfit_times(self.follow_up, question, site)

    @override
    def advice_on_fault(self, question: Question, fault: Fault, column: str) -> str:
        from fedchi2_flwr.releases import curves_account

        return curves_account.advice_on_fault(self.follow_up, question, fault, column)

    @override
    def advice_on_permission(self, permission: str) -> str:
        from fedchi2_flwr.releases import curves_account

        return curves_account.ADVICE_BY_PERMISSION[permission]

    def _summand(self) -> "CurvesProgram":
        from fedchi2_flwr.releases.summands.ordered.curves_program import CurvesProgram

        return CurvesProgram(
            self.tables,
            follow_up=self.follow_up,
            min_cell=self.min_cell,
            resolution=self.resolution,
        )


class SealedQuantiles(Release, tag="SealedQuantiles", frozen=True, kw_only=True):
    """A Table 1's medians and rank tests. Each table is a numeric column against its groups."""

    kind = Kind.TABLE
    method = "table"
    counts_missing = True

    min_cell: Annotated[int, Meta(ge=0, le=limits.MAX_MIN_CELL)]
    correction: bool

    @override
    def compose(self) -> Protection:
        return CalculatedSum(self._summand())

    @override
    def uses(self) -> list[RecordUse]:
        # What a row can hide is how many of a group lack a value.
        return [
            use._replace(hides_counts=bool(self.min_cell), ranked=use.places[0])
            for use in super().uses()
        ]

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return self._summand().tells_sites(question)

    @override
    def account(self, question: Question) -> ProgramAccount:
        return self._summand().account(question)

    @override
    def check_records(self, question: Question, site: SiteCounts) -> None:
        self._summand().check_records(question, site)

    @override
    def advice_on_permission(self, permission: str) -> str:
        if permission != "subgroups":
            return ""
        return "medians need an approval, or a policy that sets `subgroups`"

    def _summand(self) -> "MedianRows":
        from fedchi2_flwr.releases.summands.ordered.median_rows import MedianRows

        return MedianRows(self.tables, min_cell=self.min_cell, correction=self.correction)


# Sums without tables


class Discovery(Release, tag="Discovery", frozen=True, kw_only=True):
    """The labels that occur at any site, for each variable that has no levels yet."""

    kind = Kind.LEVEL_UNION
    method = "discovery"

    max_levels: LevelCount
    seed: Seed

    @override
    def compose(self) -> Protection:
        return OpenSum(LabelUnion(self.tables, max_levels=self.max_levels, seed=self.seed))

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return self.reveals(question)


class CustomSum(Release, tag="CustomSum", frozen=True, kw_only=True):
    """Another app's own sum of `length` whole numbers, each from -`bound` to `bound`."""

    kind = Kind.CUSTOM_SUM
    method = "sum"

    length: Positive
    bound: Positive

    @override
    def compose(self) -> Protection:
        return OpenSum(AppValues(self.tables, count=self.length))


class SumSeries(Release, tag="SumSeries", frozen=True, kw_only=True):
    """Up to `count` sums of a training run, whose keys are set up together."""

    kind = Kind.CUSTOM_SUM
    method = "sum"

    count: Annotated[int, Meta(ge=1, le=MAX_SUMS)]

    @override
    def compose(self) -> Protection:
        return OpenSum(SeriesValues(self.tables, sums=self.count))


if TYPE_CHECKING:
    KnownRelease = Release
else:
    # A site decodes these and no others. Preludes follow from them, and are never sent.
    KnownRelease = (
        BlurredDeviations
        | BlurredStrata
        | BlurredStrataWithOdds
        | CheckedComparison
        | CheckedTrend
        | CmhByColumns
        | CmhBySite
        | CmhOrCheckedStrata
        | CustomSum
        | ExactOrSketch
        | NoisyCells
        | NoisyStableSketch
        | NoisyTable1
        | OpenCells
        | OpenScores
        | OpenStableSketch
        | OpenTable1
        | SealedCurves
        | SealedFit
        | SealedModel
        | SealedPearson
        | SealedQuantiles
        | SealedSketch
        | SealedStrata
        | SumSeries
        | SuppressedCells
        | SuppressedFit
        | SuppressedPearson
        | SuppressedStrata
        | SuppressedTable1
    )
