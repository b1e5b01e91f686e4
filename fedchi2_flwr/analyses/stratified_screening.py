"""A screening in which every test is within strata."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Self

from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.analyses.screening import Screening
from fedchi2_flwr.analyses.stratified import TEST, strata_names
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import batch, cmh
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.whole_table_answers import CalculatedStrata
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import BySite, Effects, StrataColumns
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import BatchResult
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table


class StratifiedScreening(Screening, frozen=True):
    """Screen columns within the levels of others."""

    switch: ClassVar[str] = "strata"
    sites_are_strata: ClassVar[bool] = False
    takes_epsilon: ClassVar[bool] = False
    wording: ClassVar[Wording] = Wording("Cochran–Mantel–Haenszel screening", test=TEST)

    strata: StrataColumns = ()
    effects: Effects = True

    def __post_init__(self) -> None:
        if self.text or self.shape or self.pvalues.pvalue == "monte-carlo":
            raise InputError("a stratified screening takes columns, and has asymptotic p-values")

    @property
    def _choices(self) -> cmh.CmhChoices:
        return cmh.CmhChoices(self.measuring.resolution, self.pvalues.correction, self.effects)

    @override
    def with_default_columns(self, available: Callable[[str | None], tuple[str, ...]]) -> Self:
        if self.columns:
            return self
        strata = set(map(canonical, self.strata))
        names = [name for name in available(self.y) if canonical(name) not in strata]
        return structs.replace(self, columns=tuple(names))

    @override
    def tables(self, builder: PlanBuilder) -> tuple[Table, ...]:
        return tuple(builder.stratified(self.strata, table) for table in super().tables(builder))

    @override
    def release(self, builder: PlanBuilder) -> Release:
        return cmh.by_columns(self.tables(builder), self.measuring.method, self._choices, builder)

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        for table in tables:
            cmh.check_levels(question, table, self.contrast)

    @override
    def conclude(self, run: FinishedRun) -> BatchResult:
        all_measured = cmh.measure(run, self.contrast, self.measuring.confidence)
        named = []
        for table, measured in zip(run.tables, all_measured, strict=True):
            marginals = run.marginals(measured.rows, measured.columns, table=table)
            x, y = (run.question.variables[axis] for axis in table[-2:])
            name = self.row_name(x.name, y.name)
            is_rounded = isinstance(measured, CalculatedStrata) and measured.has_rounded_totals
            more = measured.more | {"marginals": marginals, "n_is_rounded": is_rounded}
            named.append((name, replace(measured, more=more)))
        method = run.opened.release.method
        result = batch.batch_result(self.name, method, named, self.pvalues, self.adjust, run)
        for test, measured in zip(result.tests, all_measured, strict=True):
            if isinstance(measured, CalculatedStrata) and test.pvalue_adjusted and test.pvalue:
                adjustment = test.pvalue_adjusted / test.pvalue
                measured.warn_if_verdict_is_open(
                    f"the adjusted test of {test.name!r}", run, adjustment
                )
        return replace(result, stratified_by=strata_names(run, self.sites_are_strata))


class ScreeningBySite(StratifiedScreening, frozen=True):
    """Screen columns within the sites, and within any further strata."""

    switch: ClassVar[str] = "stratify_by_site"
    sites_are_strata: ClassVar[bool] = True

    stratify_by_site: BySite = False

    @override
    def release(self, builder: PlanBuilder) -> Release:
        if self.measuring.method not in ("auto", "exact"):
            raise InputError("stratify_by_site has a method of its own; leave method unset")
        return cmh.by_site(self.tables(builder), self._choices, builder)
