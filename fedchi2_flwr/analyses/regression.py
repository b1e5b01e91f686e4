"""A regression model: each column's effect on an outcome, adjusted for the other columns.

This file turns the settings into a `Model`. The keepers fit it under seal, and `inference.wald`
turns their estimates into intervals and p-values.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Self

from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import model_cautions, obstructions, wald
from fedchi2_flwr.inference.finished_run import FinishedRun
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
from fedchi2_flwr.releases.summands.model.estimates import FittedModel, UnfittedModel
from fedchi2_flwr.releases.summands.model.specification import Model, ModelFamily, Term
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import RegressionResult
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import suggestion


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
        ModelFamily,
        Setting(
            Section.METHOD,
            "The kind of model: for odds ratios, for rate or risk ratios, or for differences.",
        ),
    ] = "logistic"
    interaction: Annotated[
        tuple[str, ...],
        Setting(
            Section.METHOD,
            "Two of a model's columns, as in A:B, of which each can change the other's effect.",
            keyword="str | Sequence[str]",
        ),
    ] = ()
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
        names = self._column_names()
        if not self.y or not names:
            raise InputError("a model needs its outcome as y, and at least one of `columns`")
        self._check_settings(self.y, names)
        outcome = self._add_outcome(builder, self.y)
        places = {name: self._add_column(builder, name) for name in names}
        interactions = [_interaction_term(text, places) for text in self.interaction]
        model = Model(
            family=self.family,
            outcome=outcome,
            event=None if self.outcome is None else str(self.outcome),
            terms=(*((place,) for place in places.values()), *interactions),
            references=tuple(self._references(builder, places)),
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
        # Several analyses can share the references at a study file's top level.
        if isinstance(self.reference, Mapping):
            names = [variable.name for variable in question.variables]
            for name in self.reference:
                if canonical(name) not in map(canonical, names):
                    raise InputError(
                        f"reference names {name!r}, which is no column of the study. "
                        f"{suggestion(name, names)}"
                    )

    @override
    def conclude(self, run: FinishedRun) -> RegressionResult:
        release = run.opened.release
        if not isinstance(release, SealedModel):
            raise TypeError(f"release {release.name} holds no model")
        model = release.model
        result = wald.without_estimates(self.name, model, run, self.confidence)
        if run.holds(UnfittedModel):
            return obstructions.explained(result, run.value(UnfittedModel), model, run)
        fit = run.value(FittedModel)
        result = wald.with_estimates(result, fit, model, run.question)
        return model_cautions.with_cautions(result, fit, model, run)

    def _column_names(self) -> list[str]:
        """Return the columns, and then the numeric ones that have no other part in the model."""
        taken = {canonical(name or "") for name in (*self.columns, self.y, self.exposure)}
        return [*self.columns, *(name for name in self.numeric if canonical(name) not in taken)]

    def _check_settings(self, y: str, names: Sequence[str]) -> None:
        if self.method not in ("auto", "exact"):
            raise InputError(
                f"a model is fitted under seal, so its method is 'exact', not {self.method!r}"
            )
        if self.exposure and self.family != "poisson":
            raise InputError("an exposure needs `family` 'poisson'")
        if self.outcome is not None and self.family == "linear":
            raise InputError("`outcome` names an event, and a linear model has none")
        seen = set()
        for name in filter(None, (y, *names, self.exposure)):
            if canonical(name) in seen:
                raise InputError(
                    f"a model takes each column once, as y, among `columns` or as the exposure, "
                    f"but names {name!r} twice"
                )
            seen.add(canonical(name))

    def _add_column(self, builder: PlanBuilder, name: str) -> int:
        return builder.numbers(name) if self._is_numeric(builder, name) else builder.column(name)

    def _add_outcome(self, builder: PlanBuilder, y: str) -> int:
        declared = builder.common.counting.variable(y)
        if self.family == "linear" and declared.levels:
            raise InputError(
                f"a linear model needs numbers, and {y!r} has levels. For a difference in risks, "
                "define the outcome by a formula such as `1 if died == 'yes' else 0`"
            )
        has_event = bool(declared.labels) or self.outcome is not None or self.has_text_outcome
        is_count = self.family == "poisson" and not has_event
        is_numeric = self.family == "linear" or is_count or self._is_numeric(builder, y)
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

    def _is_numeric(self, builder: PlanBuilder, name: str) -> bool:
        is_listed = canonical(name) in map(canonical, self.numeric)
        return is_listed or builder.common.counting.variable(name).numeric

    def _references(
        self, builder: PlanBuilder, places: Mapping[str, int]
    ) -> Iterator[tuple[int, str]]:
        """Yield each reference level that was chosen, with its column's place."""
        if self.reference is None:
            return
        if isinstance(self.reference, Mapping):
            levels = {canonical(name): str(level) for name, level in self.reference.items()}
            for name, place in places.items():
                if canonical(name) in levels:
                    yield place, levels[canonical(name)]
            return
        text = str(self.reference)
        named, _, level = text.partition("=")
        for name, place in places.items():
            if level and canonical(name) == canonical(named):
                yield place, level
                return
        categorical = [place for place in places.values() if not builder.variable(place).numeric]
        if len(categorical) != 1:
            raise InputError(
                f"reference {text!r} must name one of the model's columns and its level, as in "
                '`sex=F`, or in a study file `reference = { sex = "F" }`'
            )
        yield categorical[0], text


def _interaction_term(text: str, places: Mapping[str, int]) -> Term:
    """Read "A:B". A column's name can have a colon of its own, so each colon is tried."""
    known = {canonical(name): place for name, place in places.items()}
    pieces = text.split(":")
    for cut in range(1, len(pieces)):
        first = canonical(":".join(pieces[:cut]))
        second = canonical(":".join(pieces[cut:]))
        if first != second and first in known and second in known:
            return known[first], known[second]
    raise InputError(
        f"interaction {text!r} must name two different ones of the model's `columns`, as in A:B"
    )
