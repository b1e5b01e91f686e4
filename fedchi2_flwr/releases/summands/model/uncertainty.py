"""A model's last stages: each coefficient's variance, and a Wald test of each larger term.

The covariance matrix is the inverse of the information, so it stays sealed like that. Only its
diagonal is opened, to about four digits. The intercept is that of the data's own units, so its
variance is one public combination of the sealed entries.
"""

import math
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.summands.model.diagnostics import Diagnostics
from fedchi2_flwr.releases.summands.model.estimates import (
    ColumnEstimate,
    ObstructedError,
    Obstruction,
    TermStatistic,
)
from fedchi2_flwr.releases.summands.model.newton import LARGEST_STEP, Converged
from fedchi2_flwr.releases.summands.model.site_sums import (
    StepRequest,
    in_own_units,
    information_unit,
)
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Program, Stage
from fedchi2_flwr.secagg.calculator.routines import SignificantDigits
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, power_of_two_below
from fedchi2_flwr.stats.tables import Reals

_VARIANCE_BITS = 11
_STATISTIC_BITS = 13
# The range of a scaled variance, and of a scaled statistic.
_VARIANCES = 2.0**-30, 2.0**66
_STATISTICS = 2.0**-46, 2.0**80
# An estimate is opened again, more finely, if its grid is coarser than this share of its error.
_COARSEST_GRID = 1 / 128
# Bounds on the eigenvalues of a term's information times its covariance, in the order of trying.
_USUAL_BOUNDS = 0.97, 9.0
_ROBUST_BOUNDS = 1 / 16, 32.0
_WIDER_BOUNDS = (2.0**-8, 2.0**20), (2.0**-24, 2.0**36)
_TEST_ERROR = 2e-4


class Uncertainty(NamedTuple):
    """The fields of a `FittedModel` that the last stages give."""

    estimates: tuple[ColumnEstimate, ...]
    tests: tuple[TermStatistic, ...]
    residual_sd: float | None
    diagnostics: Diagnostics


def uncertainty(fit: Converged) -> Program[Uncertainty]:
    """Open the variances and the tests of a fit, or raise ObstructedError."""
    request = fit.request
    look = request.look
    stage = Stage()
    covariance = fit.inverse
    if request.is_robust:
        covariance = fit.inverse @ request.matrix("score products") @ (fit.inverse * _hc1(fit))
    kept = stage.keep("covariance", covariance)
    combinations = in_own_units(request.design, look)
    lengths = np.array([math.hypot(*row) for row in combinations])
    variances = routines.open_significant(
        stage, _variances(covariance, combinations / lengths[:, None]), _VARIANCE_BITS, *_VARIANCES
    )
    mean_square = None
    if fit.dispersion is not None:
        mean_square = routines.open_significant(stage, fit.dispersion, _VARIANCE_BITS, *_VARIANCES)
    diagnostics = Diagnostics(stage, request, fit.inverse)
    tests = _WaldTests(fit)
    tests.ask(stage, covariance, _ROBUST_BOUNDS if request.is_robust else _USUAL_BOUNDS)
    yield stage
    for bounds in _WIDER_BOUNDS:
        if tests.unsolved():
            stage = Stage()
            tests.ask(stage, kept, bounds)
            yield stage

    # What turns a scaled variance into that of a coefficient, in units of the request's spread.
    factor = 1 / information_unit(request.design, look)
    if mean_square and not request.is_robust:
        factor *= float(mean_square.values)
    errors = np.sqrt(factor * variances.values)
    if not (errors > 0).all():
        raise ObstructedError(Obstruction.NO_CONVERGENCE)
    step = yield from _fine_step(fit, errors)
    coefficients = request.coefficients + step * request.spread
    residual_sd = None
    if mean_square:
        residual_sd = math.sqrt(mean_square.values) * request.spread * _outcome_unit(request)
    return Uncertainty(
        estimates=_estimates(
            request, combinations, coefficients, errors * lengths * request.spread
        ),
        tests=tests.statistics(factor),
        residual_sd=residual_sd,
        diagnostics=diagnostics,
    )


def _hc1(fit: Converged) -> Sealed | float:
    """Return a linear model's n / (n - p), under seal if n is hidden. Other models have 1."""
    look = fit.request.look
    if fit.per_dof is not None:
        return 1 + fit.per_dof * (look.parameters / look.n)
    return 1.0 if fit.dispersion is None else look.n / look.residual_dof


def _variances(covariance: Sealed, combinations: Reals) -> Sealed:
    return ((combinations @ covariance) * combinations).sum(axis=1)


def _fine_step(fit: Converged, errors: Reals) -> Program[Reals]:
    """Return the last step, opened again if the errors are smaller than its grid assumed."""
    if (fit.grid <= _COARSEST_GRID * errors).all():
        return fit.step
    stage = Stage()
    grid = np.minimum(fit.grid, power_of_two_below(_COARSEST_GRID * errors))
    step = stage.open_nearest(fit.sealed_step, grid, limit=LARGEST_STEP)
    yield stage
    return step.values


def _outcome_unit(request: StepRequest) -> float:
    """Return what one unit of the scaled outcome is in the data, or 1 on the scale of a link."""
    model = request.design.model
    if model.family != "linear":
        return 1.0
    return float(request.look.outcome_scale.spreads) * request.design.unit((model.outcome,))


def _estimates(
    request: StepRequest, combinations: Reals, coefficients: Reals, errors: Reals
) -> tuple[ColumnEstimate, ...]:
    design = request.design
    model = design.model
    unit = _outcome_unit(request)
    estimates = unit * (combinations @ coefficients)
    if not model.by_site and model.family == "linear":
        estimates[0] += request.look.outcome_scale.centres * design.unit((model.outcome,))
    if not model.by_site and model.exposure is not None:
        estimates[0] -= math.log(design.unit((model.exposure,)))
    rows = zip(request.look.columns, estimates.tolist(), (unit * errors).tolist(), strict=True)
    return tuple(ColumnEstimate(*row) for row in rows)


class _WaldTests:
    """βᵀ V⁻¹ β for each term with several coefficients, where V is the term's own covariance."""

    def __init__(self, fit: Converged) -> None:
        request = fit.request
        self._information = request.matrix("information")
        self._coefficients = request.coefficients / request.spread + fit.step
        places: dict[Term, list[int]] = {}
        for place, column in enumerate(request.look.columns):
            places.setdefault(column.term, []).append(place)
        self._places = {term: own for term, own in places.items() if len(own) > 1}
        self._asked: dict[Term, tuple[Check, SignificantDigits]] = {}

    def unsolved(self) -> list[Term]:
        return [
            term
            for term in self._places
            if term not in self._asked or not self._asked[term][0].all_passed
        ]

    def ask(self, stage: Stage, covariance: Sealed, bounds: tuple[float, float]) -> None:
        for term in self.unsolved():
            own = self._places[term]
            block = np.ix_(own, own)
            coefficients = self._coefficients[own]
            # The term's information H is near V⁻¹, so (H V)⁻¹ H β takes few products.
            information = self._information[block]
            right = information @ coefficients[:, None]
            solved = routines.solve(information @ covariance[block], right, *bounds, _TEST_ERROR)
            is_solved = stage.check(solved.error, -1e-9, _TEST_ERROR * len(own))
            statistic = (solved.quotient[:, 0] * coefficients).sum()
            digits = routines.open_significant(
                stage, statistic, _STATISTIC_BITS, *_STATISTICS, [is_solved]
            )
            self._asked[term] = is_solved, digits

    def statistics(self, variance_factor: float) -> tuple[TermStatistic, ...]:
        tests = []
        for term, (_, digits) in self._asked.items():
            value = float(digits.values) / variance_factor
            statistic = None if math.isnan(value) else max(value, 0.0)
            tests.append(TermStatistic(term, statistic, len(self._places[term])))
        return tuple(tests)
