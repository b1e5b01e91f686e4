"""A regression model: each column's effect on an outcome, adjusted for the other columns.

This file turns the settings into a `Model`. The keepers fit it under seal, and `inference.wald`
turns their estimates into intervals and p-values.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Self

from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.analyses import model_columns
from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.model_conclusion import concluded_model
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import (
    BySite,
    Columns,
    Confidence,
    Method,
    Numeric,
    Outcome,
    ReferenceLevel,
    Y,
    refuse_numbers_as_levels,
)
from fedchi2_flwr.releases.catalog import SealedModel
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.model.specification import Model, RegressionFamily
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import RegressionResult
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.study.variables import Variable


class Regression(Analysis, frozen=True):
    """Fit a logistic, Poisson or linear model, for effects that are adjusted for each other."""

    name: ClassVar[str] = "regression"
    asked_as: ClassVar[str] = "regression"
    command: ClassVar[str] = "regress"
    takes_min_cell: ClassVar[bool] = True
    repeatable: ClassVar[tuple[str, ...]] = ("reference",)
    wording: ClassVar[Wording] = Wording("Regression")

    y: Y = None
    columns: Columns = ()
    numeric: Numeric = ()
    family: Annotated[
        RegressionFamily,
        Setting(
            Section.METHOD,
            "The kind of model: for odds ratios, for rate or risk ratios, or for differences.",
        ),
    ] = "logistic"
    interaction: model_columns.Interaction = ()
    exposure: Annotated[
        str | None,
        Setting(Section.METHOD, "In a Poisson model, the column of each record's time at risk."),
    ] = None
    robust: Annotated[
        bool, Setting(Section.METHOD, "Give a model robust (sandwich) standard errors.")
    ] = False
    stratify_by_site: BySite = False
    reference: ReferenceLevel = None
    outcome: Outcome = None
    confidence: Confidence = 0.95
    method: Method = "auto"
    # Whether local files have shown that y holds labels, such as yes and no, and so no counts.
    has_text_outcome: bool = False

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return False

    @override
    def with_known_text(self, holds_text: Callable[[str], bool]) -> Self:
        if self.family == "poisson" and self.y and holds_text(self.y):
            return structs.replace(self, has_text_outcome=True)
        return self

    @override
    def release(self, builder: PlanBuilder) -> Release:
        names = model_columns.column_names(self.columns, self.numeric, (self.y, self.exposure))
        if not self.y or not names:
            raise InputError("a model needs its outcome as y, and at least one of `columns`")
        self._check_settings(self.y, names)
        outcome = self._add_outcome(builder, self.y)
        places = model_columns.add_columns(builder, names, self.numeric)
        model = Model(
            family=self.family,
            outcome=outcome,
            event=None if self.outcome is None else str(self.outcome),
            terms=model_columns.terms_of(places, self.interaction),
            references=tuple(model_columns.references_of(builder, places, self.reference)),
            exposure=builder.numbers(self.exposure) if self.exposure else None,
            robust=self.robust,
            by_site=self.stratify_by_site,
            counts_left_out=builder.common.counting.checks,
        )
        return SealedModel(tables=model.tables, model=model, min_cell=builder.min_cell)

    @override
    def check_levels(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            is_outcome = canonical(variable.name) == canonical(self.y or "")
            if is_outcome:
                refuse_numbers_as_levels(variable, "choose `family` 'linear' or 'poisson'")
            else:
                refuse_numbers_as_levels(variable)

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        model_columns.check_references(self.reference, question)

    @override
    def conclude(self, run: FinishedRun) -> RegressionResult:
        return concluded_model(self.name, run, self.confidence)

    def _check_settings(self, y: str, names: Sequence[str]) -> None:
        if self.method not in ("auto", "exact"):
            raise InputError(
                f"a model is fitted under seal, so its method is 'exact', not {self.method!r}"
            )
        if self.exposure and self.family != "poisson":
            raise InputError("an exposure needs `family` 'poisson'")
        if self.outcome is not None and self.family == "linear":
            raise InputError("`outcome` names an event, and a linear model has none")
        parts = "as y, among `columns` or as the exposure"
        model_columns.refuse_repeats((y, *names, self.exposure), parts)

    def _add_outcome(self, builder: PlanBuilder, y: str) -> int:
        declared = builder.common.counting.variable(y)
        if self.family == "linear" and declared.levels:
            raise InputError(
                f"a linear model needs numbers, and {y!r} has levels. For a difference in risks, "
                "define the outcome by a formula such as `1 if died == 'yes' else 0`"
            )
        has_event = bool(declared.labels) or self.outcome is not None or self.has_text_outcome
        is_count = self.family == "poisson" and not has_event
        has_numbers = model_columns.is_numeric(builder, y, self.numeric)
        is_numeric = self.family == "linear" or is_count or has_numbers
        is_used_otherwise = any(
            canonical(earlier.name) == canonical(y) and earlier.numeric != is_numeric
            for earlier in builder.so_far.variables
        )
        if is_used_otherwise and self.family != "linear" and not declared.labels:
            raise InputError(
                f"the study reads {y!r} both as numbers and as categories. If it is yes or no, "
                "declare its levels, such as [0, 1]. Otherwise give one of the two uses a variable "
                f'of another name, with formula = "`{y}`"'
            )
        return builder.numbers(y) if is_numeric else builder.column(y)
