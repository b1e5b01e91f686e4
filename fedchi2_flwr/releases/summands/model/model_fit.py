"""A model as a summand: what its program does, and what a site is told that it reveals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.model import proportional_hazards, support
from fedchi2_flwr.releases.summands.model.design import Design
from fedchi2_flwr.releases.summands.model.estimates import (
    FittedModel,
    ObstructedError,
    TermStatistic,
    UnfittedModel,
)
from fedchi2_flwr.releases.summands.model.first_look import first_look
from fedchi2_flwr.releases.summands.model.newton import MOST_STEPS, Converged, newton
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.releases.summands.model.uncertainty import Uncertainty, uncertainty
from fedchi2_flwr.secagg.calculator import ring, routines
from fedchi2_flwr.secagg.calculator.program import Program
from fedchi2_flwr.study.question import Question, Table

# These bound a keeper's largest message: that for the lots, or that for the columns' scales.
_MATRICES_IN_A_PRODUCT = 4
_MATRICES_IN_A_PRODUCT_OF_COX = 16
_BYTES_OF_A_LOOKUP = 800
_BYTES_OF_A_SCALE = 200_000

_ESTIMATES = Template(
    "model-estimates",
    "a model's coefficients, their standard errors, and a test of each column with several levels",
    brief="the model's estimates",
)
_HAZARDS = Template(
    "model-hazards",
    "a test of proportional hazards for each of a Cox model's columns and for all together, or "
    "that it cannot be given",
    brief="its test of proportional hazards",
)
_STEPS = Template(
    "model-steps",
    "up to {most} rounded steps that end close to a model's coefficients, with a rough measure of "
    "the fit and yes-or-no answers that steer them or say whether the errors can be trusted",
    brief="its steps",
)
_COUNTS = Template("model-counts", "a model's number of {counted}", brief="its numbers of records")
_SCALES = Template(
    "model-scales",
    "each column's and level's rough mean and SD, and which levels have no records or one outcome",
    brief="its columns' rough scale",
)


@dataclass(frozen=True, kw_only=True)
class ModelFit(ProgramSummand):
    """One model. Its program ends with the same `FittedModel` or `UnfittedModel` for each table."""

    most_sums: ClassVar[int] = 1 + MOST_STEPS

    model: Model

    @property
    @override
    def analyses(self) -> int:
        return 1

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if self.tables != self.model.tables:
            raise InputError("a model's tables are its own variables")
        # By the last table, every place is known to be in the question.
        if table == self.tables[-1]:
            self.model.check_variables(question)

    @override
    def check_levels(self, question: Question) -> None:
        self.model.event_level(question)
        self.model.reference_levels(question)
        Design(self.model, question).check_size()

    @override
    def permissions(self, question: Question) -> set[str]:
        # Like strata, a model with all its interactions gives the table of all its columns.
        permissions = {"subgroups"}
        if self.model.counts_left_out:
            permissions.add("count_excluded")
        if self.model.by_site:
            permissions.add("stratify_by_site")
        return permissions

    @override
    def keepers_bytes(self, question: Question) -> int:
        design = Design(self.model, question)
        size = design.most_coefficients + 1
        matrices = _MATRICES_IN_A_PRODUCT
        if self.model.family == "cox":
            matrices = _MATRICES_IN_A_PRODUCT_OF_COX
        elif self.min_cell and self.model.by_site and self.model.family != "linear":
            # Each of its two weightings is also by pair.
            matrices *= 2
        if self.min_cell or self.model.robust or self.model.may_give_risk_ratios:
            matrices *= support.lots_for(self.min_cell)
        in_a_step = matrices * size * (ring.BYTES * size + _BYTES_OF_A_LOOKUP)
        return max(in_a_step, _BYTES_OF_A_SCALE * len(design.candidates))

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        if self.model.family == "cox":
            return _ESTIMATES(), _HAZARDS(), *self.tells_sites()
        return _ESTIMATES(), *self.tells_sites()

    def tells_sites(self) -> tuple[Notice, ...]:
        """Say what every site learns, since it needs that for its next sum."""
        model = self.model
        counted = ["records used"]
        if model.counts_left_out:
            counted.append("records left out")
        if model.family != "linear":
            counted.append("events")
        if model.exposure is not None:
            counted.append("units of exposure, roughly")
        if model.by_site:
            counted.append("sites with records")
        # One notice for each, so that several models can say each thing once.
        counts = [_COUNTS(counted=each) for each in counted]
        return _STEPS(most=MOST_STEPS), _SCALES(), *counts

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        outcome: FittedModel | UnfittedModel
        try:
            outcome = yield from self._fitted(scope)
        except ObstructedError as error:
            outcome = error.outcome
        return [outcome] * len(self.tables)

    def _fitted(self, scope: Scope) -> Program[FittedModel]:
        design = Design(self.model, scope.question)
        look = yield from first_look(design, self.min_cell, scope)
        fit = yield from newton(design, look, self.min_cell)
        found, hazards_tests = yield from self._last_stages(fit, scope)
        return FittedModel(
            n=look.n,
            left_out=look.left_out,
            events=look.events,
            bounds=look.bounds,
            sites=look.sites,
            is_binary=look.is_binary,
            is_robust=fit.request.is_robust,
            thin_terms=fit.thin_terms,
            is_too_skewed=found.diagnostics.is_too_skewed,
            is_overdispersed=found.diagnostics.is_overdispersed,
            rests_on_small_sites=found.diagnostics.rests_on_small_sites,
            estimates=found.estimates,
            references=look.references,
            without_records=look.without_records,
            tests=found.tests,
            hazards_tests=hazards_tests,
            residual_dof=look.residual_dof,
            residual_sd=found.residual_sd,
            steps=fit.steps,
        )

    def _last_stages(
        self, fit: Converged, scope: Scope
    ) -> Program[tuple[Uncertainty, tuple[TermStatistic, ...]]]:
        if self.model.family != "cox":
            return (yield from uncertainty(fit)), ()
        # Sites learn all that is opened before a sum, so the errors wait until after this one.
        fit = proportional_hazards.with_timed_sums(fit, self.min_cell)
        yield fit.request.totals
        tests = proportional_hazards.hazards_tests(fit, self.min_cell, scope.quorum.started)
        both: list[Program[Any]] = [uncertainty(fit), tests]
        found, statistics = yield from routines.side_by_side(both)
        return found, statistics
