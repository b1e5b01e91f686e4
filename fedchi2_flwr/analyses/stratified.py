"""Is there an association within strata? The generalised Cochran-Mantel-Haenszel test.

The strata are the levels of other columns, the sites, or both. Strata of columns are pooled like
any table. With the sites as strata nothing is pooled: each site adds its own terms of the test.
`inference.cmh` has the releases and the statistic for both.
"""

from dataclasses import replace
from typing import ClassVar

from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import cmh, suppressed_tables
from fedchi2_flwr.inference.cautions import checked_marginals
from fedchi2_flwr.inference.contrasts import Contrast
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import as_result
from fedchi2_flwr.inference.whole_table_answers import CalculatedStrata
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import (
    BySite,
    Confidence,
    Correction,
    Effects,
    Method,
    PValue,
    PValues,
    ResolutionSetting,
    Shape,
    StrataColumns,
    X,
    Y,
)
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.study_wide import DEFAULT_RESOLUTION

# For a methods section. Ledgers store a hash of these words, so they must not change.
TEST = "the Cochran–Mantel–Haenszel test of general association"

_LOW_RANK = Template(
    "few-shared-levels",
    "The {strata} share too few levels to test all {dof} contrasts, so {rank} were tested.",
)
_SPARSE = Template(
    "sparse-strata",
    "The asymptotic p-value is unreliable here: some levels are rare, or vary little within the "
    "{strata}. {advice}",
)


class _Stratified(Analysis, frozen=True):
    """The settings and the inference that both kinds of strata share."""

    name: ClassVar[str] = "stratified"
    asked_as: ClassVar[str] = "test"
    sites_are_strata: ClassVar[bool] = False
    takes_min_cell: ClassVar[bool] = True

    strata: StrataColumns = ()
    x: X = None
    y: Y = None
    correction: Correction = True
    pvalue: PValue = "auto"
    contrast: Contrast = Contrast()
    confidence: Confidence = 0.95
    effects: Effects = True
    resolution: ResolutionSetting = DEFAULT_RESOLUTION

    def __post_init__(self) -> None:
        if self.pvalue == "monte-carlo":
            raise InputError("the stratified test has only the asymptotic p-value")

    @property
    def _choices(self) -> cmh.CmhChoices:
        return cmh.CmhChoices(self.resolution, self.correction, self.effects)

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        cmh.check_levels(question, tables[0], self.contrast)

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result:
        (table,) = cmh.measure(run, self.contrast, self.confidence)
        method = run.opened.release.method
        stratified_by = strata_names(run, self.sites_are_strata)
        if table.is_withheld:
            withheld = suppressed_tables.no_result(self.name, method, table.n)
            # Programs may rely on a withheld table of method "table" having no marginals.
            marginals = run.bare_marginals() if isinstance(table, CalculatedStrata) else ()
            return replace(withheld, marginals=marginals, stratified_by=stratified_by)

        marginals = checked_marginals(table.rows, table.columns, run)
        strata = "strata" if self.strata else "sites"
        if not table.dof:
            raise InputError(
                f"none of the {strata} has two levels of both variables, so there is nothing "
                "to compare"
            )
        if table.dof < table.table_dof:
            run.warn(_LOW_RANK(strata=strata, dof=table.table_dof, rank=table.dof))
        inference = table.infer(PValues(correction=self.correction), run.rng)
        if isinstance(table, CalculatedStrata):
            table.warn_if_verdict_is_open("the test", run)
        if inference.sparse:
            advice = "Merge rare levels."
            if self.sites_are_strata:
                advice = "It cannot be simulated without each site's marginals."
            run.warn(_SPARSE(strata=strata, advice=advice))
        return replace(
            as_result(self.name, method, table, inference),
            dof=table.table_dof,
            marginals=marginals,
            stratified_by=stratified_by,
        )


class Stratified(_Stratified, frozen=True):
    """Test whether two columns are related within the sites, and within any further strata."""

    switch: ClassVar[str] = "stratify_by_site"
    sites_are_strata: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording(
        "Cochran–Mantel–Haenszel test, stratified by site",
        "{subject} are related within the sites",
        "the two variables",
        test=TEST,
    )

    stratify_by_site: BySite = False
    shape: Shape = None

    @override
    def release(self, builder: PlanBuilder) -> Release:
        table = builder.stratified(self.strata, builder.pair(self.x, self.y, self.shape))
        return cmh.by_site((table,), self._choices, builder)


class StratifiedByColumns(_Stratified, frozen=True):
    """Test whether two columns are related within the levels of others."""

    switch: ClassVar[str] = "strata"
    wording: ClassVar[Wording] = Wording(
        "Cochran–Mantel–Haenszel test", "{subject} are related within the strata", test=TEST
    )

    method: Method = "auto"

    @override
    def release(self, builder: PlanBuilder) -> Release:
        table = builder.stratified(self.strata, builder.pair(self.x, self.y, None))
        return cmh.by_columns((table,), self.method, self._choices, builder)


def strata_names(run: FinishedRun, sites_are_strata: bool) -> tuple[str, ...]:
    """Return a result's `stratified_by`: the columns before the tested pair, and "site" last."""
    names = [run.question.variables[axis].name for axis in run.tables[0][:-2]]
    if sites_are_strata:
        names.append("site")
    return tuple(names)
