"""Newton's steps, each solved under seal and opened rounded.

Theory of operation
-------------------
For the coefficients in hand, the sites add up the score g and the information H. The keepers work
out H⁻¹ g and open it. They keep H⁻¹ sealed, and start from it in the next step, whose H is similar.

The series for the inverse needs bounds on H's eigenvalues, which nobody knows. So each step tries
the narrow bounds that suit most models, and wider ones only if a check says that it must. Nothing
is opened from a try that fails. If even the widest fail in the first step, columns are collinear.

A step is opened only as finely as the fit can use: coarsely at first, and in the end to a few
thousandths of a standard error. If the deviance has risen, no step is opened, and the last one is
shortened. The fit has converged when a step is too small to change the standard errors. If steps
stay large while the deviance hardly falls, some estimate is on its way to infinity.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.summands.model import cox_sums, support
from fedchi2_flwr.releases.summands.model.dealing import Weighting
from fedchi2_flwr.releases.summands.model.design import INTERCEPT, Design, is_indicator
from fedchi2_flwr.releases.summands.model.estimates import ObstructedError, Obstruction
from fedchi2_flwr.releases.summands.model.first_look import FirstLook
from fedchi2_flwr.releases.summands.model.site_sums import (
    StepRequest,
    in_own_units,
    information_unit,
)
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Program, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate, power_of_two_below
from fedchi2_flwr.stats.tables import Reals

MOST_STEPS = 30
LARGEST_STEP = 2.0**40
# Below this eigenvalue of the scaled information, a site's 16 digits would not give the errors.
LEAST_EIGENVALUE = 2.0**-36
# Added to the diagonal, so that the sites' rounding cannot make an eigenvalue negative.
_RIDGE = 2.0**-46

# The most error that an inverse may have for a step, and for the checks or the final variances.
_ROUGH_ERROR = 0.5
_FINE_ERROR = 0.02
# An ordinary fit ends before this step. A later one can have its weight on a few records.
_LATE_STEP = 5
# A step has converged if it moves no record's linear predictor by much more than this.
_LEAST_MOVE = 0.004
_STEPS_PER_ERROR = 256
_COARSEST_STEP = 2.0**-6
_EXPLAINED_STEP = 1 / 32
_MOST_EXPLAINED = 0.5
# How far the first step may move a level's log odds or log rate.
_FIRST_RADIUS = 3.0
# Separation: so many steps in a row hardly shrink, and lower the deviance by less than this. A
# far-out number does the same for a while, until its record has lost its weight.
_STALLED_STEPS = 10
_LEAST_GAIN = 0.05
# A single record on the wrong side of the divide adds 2 log 2 to a logistic model's deviance.
_DEVIANCE_OF_A_MISTAKE = 1.38
# After so many steps that hardly shrink, a fit that ends otherwise is put down to it too.
_GROWING_STEPS = 5
_CAN_DIVIDE = "logistic", "cox"
# A linear model whose residuals are below this share of the outcome's SD fits exactly.
_LEAST_SPREAD = 2.0**-30
# The scaled deviance of a model without columns is far below this.
MOST_DEVIANCE = 1024


class Converged(NamedTuple):
    """The end of the steps.

    Attributes
    ----------
    request
        The last sum, whose totals the keepers still hold.
    inverse
        The inverse of its information.
    sealed_step, step, grid
        Its step in units of the request's `spread`: under seal, as opened, and how finely.
    steps, thin_terms
        As in `FittedModel`.
    dispersion
        In a linear model, the scaled squares of the residuals over their degrees of freedom.
    per_dof
        In a linear model whose n is hidden, the public n over the true degrees of freedom.
    """

    request: StepRequest
    inverse: Sealed
    sealed_step: Sealed
    step: Reals
    grid: Reals
    steps: int
    thin_terms: tuple[Term, ...]
    dispersion: Sealed | None
    per_dof: Sealed | None


class _Bounds(NamedTuple):
    """One try: bounds on the eigenvalues, after any earlier inverse has been applied."""

    low: float
    high: float
    start: Sealed | None = None
    # Whether the step may be the last, whose inverse gives the variances.
    is_near_end: bool = False


@dataclass(frozen=True)
class _Accepted:
    """The latest coefficients at which the deviance fell, and what the keepers kept of them."""

    coefficients: Reals
    inverse: Sealed
    deviance: Sealed
    # Bounds on the inverse's size and on its error.
    largest: float
    is_fine: bool


def newton(design: Design, look: FirstLook, min_cell: int) -> Program[Converged]:
    """Take steps until they converge, or raise ObstructedError."""
    search = _Search(design, look, min_cell)
    # Cox's model leaves one sum for its test of proportional hazards.
    for number in range(MOST_STEPS - search.is_cox):
        request = search.request(number)
        yield request.totals
        step = None
        for bounds in search.tries():
            step = _StepStage(search, request, bounds)
            yield step.stage
            if not step.has_improved.all_passed or step.is_solved.all_passed:
                break
            search.expect_more_change()
        if step and (converged := search.go_on(step)):
            return converged
    search.refuse_runaways()
    raise ObstructedError(Obstruction.NO_CONVERGENCE)


class _Search:
    """All that is public about the fit so far, and the choices that follow from it."""

    def __init__(self, design: Design, look: FirstLook, min_cell: int) -> None:
        self.design = design
        self.look = look
        self.min_cell = min_cell
        self.is_linear = design.model.family == "linear"
        self.is_cox = design.model.family == "cox"
        model = design.model
        self._is_robust = model.robust or (model.may_give_risk_ratios and look.is_binary)
        self.thin_terms: tuple[Term, ...] = ()
        self.unit = information_unit(design, look)
        self.accepted: _Accepted | None = None
        self.steps = 0
        # If n is hidden: the public n over the true degrees of freedom, once it has been kept.
        self.per_dof: Sealed | None = None
        self._coefficients = _starting_point(design, look)
        self._spread = 1.0
        self._radius = _FIRST_RADIUS
        self._last_size = math.inf
        self._runaways: list[Term] = []
        self._growing = 0
        self._caution = 1.0
        self._stalled = 0
        self._shortened = 0

        is_level = np.array(list(map(is_indicator, look.columns)))
        # How far a record's predictor moves with a coefficient. A number can lie many SDs out.
        outlying = 1.6 * math.sqrt(math.sqrt(look.n))
        reach = np.where(is_level, 1 / look.scale.spreads, outlying)
        # Robust errors come from the residuals before the last step, so that must be smaller still.
        in_errors = 0.008 if self._is_robust else 0.1
        self._least_step = np.minimum(_LEAST_MOVE / reach, in_errors / math.sqrt(self.unit))
        finest = 1 / (_STEPS_PER_ERROR * math.sqrt(self.unit))
        self._finest_grid = power_of_two_below(np.minimum(finest, self._least_step / 4))
        self._level_reach = np.where(_stands_alone(design, look), reach, 0)
        self.grid = self._grid_for(math.inf)
        self.last_grid = self.grid

    def request(self, number: int) -> StepRequest:
        """Return the sum for the step with this number, counted from 0."""
        weightings = self._weightings(number)
        has_lots = weightings or (self.min_cell and self.is_linear)
        return StepRequest(
            design=self.design,
            look=self.look,
            coefficients=self._coefficients,
            spread=self._spread,
            is_robust=self._is_robust,
            lots=support.lots_for(self.min_cell) if has_lots else 0,
            weightings=weightings,
        )

    def _weightings(self, number: int) -> tuple[Weighting, ...]:
        """Say under which weightings a step checks that no coefficient rests on a few."""
        model = self.design.model
        if not self.min_cell:
            return (Weighting.BY_RECORD,) if self._is_robust and not number else ()
        if number and (number < _LATE_STEP or self.is_linear):
            return ()
        if self.is_cox:
            return cox_sums.WEIGHTINGS
        weightings = [Weighting.BY_RECORD]
        if model.by_site:
            weightings.append(Weighting.BY_PAIR)
        begins_unequal = model.exposure is not None or (model.by_site and not self.is_linear)
        if begins_unequal and not number:
            weightings.append(Weighting.BY_EQUAL_RECORD)
            if model.by_site:
                weightings.append(Weighting.BY_EQUAL_PAIR)
        return tuple(weightings)

    def tries(self) -> list[_Bounds]:
        """Return the bounds to try for the next step, from the cheapest."""
        size = len(self._coefficients)
        widest = _Bounds(LEAST_EIGENVALUE, 256.0 * size)
        if self.accepted is None:
            return [_Bounds(1 / 128, 8.0), _Bounds(2.0**-18, 4.0 * size), widest]
        # A record's weight changes by at most the exponential of its predictor's move.
        move = 0 if self.is_linear else self._size(self._coefficients - self.accepted.coefficients)
        move *= self._caution
        change = min(1 + move + move * move / 2, 8)
        start = self.accepted.inverse
        low = 1 / change if self.accepted.is_fine else 0.75 / change
        is_near_end = bool((self.grid == self._finest_grid).all())
        return [
            _Bounds(low, change, start, is_near_end),
            _Bounds(2.0**-12, 2.0**8, start, is_near_end),
            widest._replace(is_near_end=is_near_end),
        ]

    def expect_more_change(self) -> None:
        """Widen the first try of later steps, since the weights have changed more than guessed."""
        if self.accepted:
            self._caution *= 4

    def refuse_runaways(self) -> None:
        """Give separation as the reason for a fit's end, if its steps have stopped shrinking."""
        if self._growing >= _GROWING_STEPS and self.design.model.family in _CAN_DIVIDE:
            raise ObstructedError(Obstruction.SEPARATION, *self._runaways)

    def go_on(self, stage: "_StepStage") -> Converged | None:
        """Take in a step's results. Return the end of the fit, if this is it."""
        if stage.is_solved.all_passed and not stage.has_support:
            # As estimates run away, the weight gathers on the few records nearest to the divide.
            self.refuse_runaways()
            stage.refuse_few()
        step = stage.step.values
        if np.isnan(step).any():
            self._go_back(stage)
            return None
        self.steps += 1
        self._shortened = 0
        self.accepted = stage.accepted()
        if stage.robust_support:
            self.thin_terms = stage.robust_support.thin_terms(self.look.columns)
        spread = self._spread_found(stage)
        is_small = (np.abs(step) <= self._least_step * spread / self._spread).all()
        is_finest = (self.grid == self._finest_grid).all() and 2 * spread > self._spread
        if is_small and is_finest and self.accepted.is_fine:
            return stage.converged(self.steps)
        self._watch_for_separation(stage, step)
        self._move(self._lengthened(stage, step) * self._spread)
        self._spread = spread
        return None

    def _go_back(self, stage: "_StepStage") -> None:
        """Shorten the last step: by half, and if that was not enough, by more."""
        if not stage.has_same_records.all_passed:
            raise ObstructedError(Obstruction.RECORDS_CHANGED)
        if self.accepted is None:
            stage.refuse_collinear()
            raise ObstructedError(Obstruction.NO_CONVERGENCE)
        self._shortened += 1
        origin = self.accepted.coefficients
        self._coefficients = origin + (self._coefficients - origin) / 2**self._shortened
        self._radius = _FIRST_RADIUS

    def _lengthened(self, stage: "_StepStage", step: Reals) -> Reals:
        """Turn a logistic model's first step into the estimate of discriminant analysis.

        That step is a linear regression, which falls short by the share of variance that it
        explains. Making up for that spares about one step.
        """
        if stage.explained is None or np.isnan(stage.explained.values):
            return step
        explained = min(float(stage.explained.values), _MOST_EXPLAINED)
        step = step / (1 - explained)
        if self.look.columns[0] == INTERCEPT:
            share = (self.look.events or 0) / self.look.n
            distance = explained / ((1 - explained) * share * (1 - share))
            step[0] += (share - 0.5) * min(distance, 4)
        return step

    def _move(self, step: Reals) -> None:
        """Take the step, but not so far that a rare level's weights could vanish or explode."""
        farthest = (np.abs(step) * self._level_reach).max()
        if farthest > self._radius and not self.is_linear:
            step = step * (self._radius / farthest)
            self._radius *= 2
        self._coefficients = self._coefficients + step
        self.last_grid = self.grid
        self.grid = self._grid_for(math.hypot(*step))

    def _grid_for(self, last_length: float) -> Reals:
        """After a step of some length, the next is of about its square."""
        if self.is_linear or last_length < 0.25:
            return self._finest_grid
        share = min(last_length * last_length / 256, _COARSEST_STEP)
        return np.maximum(self._finest_grid, power_of_two_below(share * self._coarse_units()))

    def _coarse_units(self) -> Reals:
        """A rare level's coefficient is small once scaled, so it needs a finer grid."""
        return np.asarray(self._least_step / self._least_step.max())

    def _size(self, step: Reals) -> float:
        """Guess how far the step moves the predictors of the records that matter."""
        return max(math.hypot(*step), float((np.abs(step) * self._level_reach).max()))

    def _spread_found(self, stage: "_StepStage") -> float:
        """Return the unit of a linear model's next residuals: a power of two near their SD."""
        if stage.mean_square is None:
            return 1.0
        mean_square = float(stage.mean_square.values)
        if not mean_square < 0.25:
            return self._spread
        spread = 2 * self._spread * float(power_of_two_below(math.sqrt(mean_square + 2.0**-44)))
        if spread < _LEAST_SPREAD:
            raise ObstructedError(Obstruction.EXACT_FIT)
        return spread

    def _watch_for_separation(self, stage: "_StepStage", step: Reals) -> None:
        sizes = np.abs(step) / self._least_step
        size = float(sizes.max())
        keeps_its_size = size > max(self._last_size / 2, 8) and not self.is_linear
        self._last_size = size
        self._runaways = [self.look.columns[own].term for own in np.flatnonzero(sizes > size / 10)]
        self._growing = self._growing + 1 if keeps_its_size else 0
        self._stalled = self._stalled + 1 if keeps_its_size and stage.has_stalled.all_passed else 0
        is_divided = stage.divides_all is not None and stage.divides_all.all_passed
        if is_divided or self._stalled >= _STALLED_STEPS:
            raise ObstructedError(Obstruction.SEPARATION, *self._runaways)


class _StepStage:
    """One try at one step."""

    def __init__(self, search: _Search, request: StepRequest, bounds: _Bounds) -> None:
        self.stage = stage = Stage()
        self._search = search
        self._request = request
        totals = request.totals
        # On stock Flower, a site reads its file anew for each step.
        self.has_same_records = stage.check(totals["digest"] - search.look.digest, -0.5, 0.5)
        self._compare_deviance(totals["deviance"])

        self._largest = 2 / bounds.low
        if bounds.start is not None and search.accepted:
            self._largest *= search.accepted.largest
        # A linear model has only one information matrix, so a good inverse spares it a step.
        needs_fine = bool(request.weightings) or search.is_linear
        solved = self._solve(bounds, needs_fine)
        most_error = _FINE_ERROR if needs_fine else _ROUGH_ERROR
        self.is_solved = stage.check(solved.error, -1e-9, most_error, only_if=[self.has_improved])
        self._is_fine = stage.check(solved.error, -1e-9, _FINE_ERROR, only_if=[self.is_solved])
        self._is_independent = None
        if bounds.low == LEAST_EIGENVALUE and search.accepted is None:
            # What the series leaves unsolved is the projection on the collinear combinations.
            self._is_independent = stage.check(solved.residual.diagonal(), -1, 1e-3, axes=1)

        inverse = solved.quotient[:, :-1]
        step = solved.quotient[:, -1]
        self._passed = passed = [self.is_solved, *self._check_support(inverse)]
        self.step = stage.open_nearest(step, search.grid, limit=LARGEST_STEP, only_if=passed)
        self.explained = None
        if search.design.model.family == "logistic" and search.accepted is None:
            decrement = (totals["score"] * step).sum() * (search.unit / search.look.n)
            self.explained = stage.open(decrement, _EXPLAINED_STEP, limit=2, only_if=passed)
        self.mean_square = None
        self._dispersion = None
        if search.is_linear:
            squares = totals["squared residuals"]
            self.mean_square = routines.open_significant(stage, squares, 1, 2.0**-44, 64, passed)
            self._dispersion = stage.keep("dispersion", squares * self._per_dof())

        # A try that fails must not overwrite what the last good step kept.
        turn = search.steps % 2
        # One more product costs no exchange here, and squares the inverse's error.
        self._inverse = stage.keep(f"inverse {turn}", inverse + solved.residual @ inverse)
        self._deviance = stage.keep(f"deviance {turn}", totals["deviance"])
        self._sealed_step = stage.keep("step", step)

    @property
    def has_support(self) -> bool:
        return all(check.all_passed for check in self._passed)

    def accepted(self) -> _Accepted:
        coefficients = self._request.coefficients
        largest = min(self._largest, 2 / LEAST_EIGENVALUE)
        is_fine = self._is_fine.all_passed
        return _Accepted(coefficients, self._inverse, self._deviance, largest, is_fine)

    def converged(self, steps: int) -> Converged:
        step = self.step
        thin_terms = self._search.thin_terms
        return Converged(
            self._request,
            self._inverse,
            self._sealed_step,
            step.values,
            step.step,
            steps,
            thin_terms,
            self._dispersion,
            self._search.per_dof,
        )

    def refuse_few(self) -> None:
        if self._support:
            self._support.refuse_few()
        if self._has_many_residuals and not self._has_many_residuals.all_passed:
            raise ObstructedError(Obstruction.FEW_RESIDUALS)

    def refuse_collinear(self) -> None:
        if self._is_independent and not self._is_independent.all_passed:
            columns = self._search.look.columns
            involved = np.flatnonzero(~self._is_independent.passed)
            raise ObstructedError(Obstruction.COLLINEAR, *(columns[own].term for own in involved))

    def _per_dof(self) -> Sealed | float:
        """Return what turns a sum over the public n into one over the degrees of freedom."""
        search = self._search
        look = search.look
        if look.bounds is None:
            return look.n / look.residual_dof
        if search.per_dof is not None:
            return search.per_dof
        # The first step's inverse takes longer than this division, which so costs no exchange.
        least, most = (max(n - look.parameters, 1) / look.n for n in look.bounds.n)
        dof = (look.records - look.parameters) / look.n
        per_dof = routines.reciprocal(dof, least, most, error=1e-6)
        search.per_dof = self.stage.keep("per dof", per_dof)
        return per_dof

    def _compare_deviance(self, deviance: Sealed) -> None:
        search = self._search
        gain = (search.accepted.deviance if search.accepted else MOST_DEVIANCE / 2) - deviance
        # Near the optimum, the rounding of a step can raise the deviance by about this much.
        slack = 8 * math.fsum(np.square(search.last_grid)) + 1e-6
        self.has_improved = self.stage.check(
            gain, -slack, MOST_DEVIANCE, tolerance=1e-7, only_if=[self.has_same_records]
        )
        self.divides_all = None
        if search.design.model.family == "logistic":
            most = _DEVIANCE_OF_A_MISTAKE / (search.look.n + search.unit)
            self.divides_all = self.stage.check(deviance, 0, most, only_if=[self.has_improved])
        least_gain = _LEAST_GAIN / (search.look.n + search.unit)
        self.has_stalled = self.stage.check(
            gain,
            -slack,
            least_gain,
            tolerance=max(least_gain / 8, 1e-16),
            only_if=[self.has_improved],
        )

    def _solve(self, bounds: _Bounds, needs_fine: bool) -> routines.Solved:
        """Return the inverse, with the step as one more column."""
        request = self._request
        size = len(request.coefficients)
        information = request.matrix("information") + _RIDGE * np.eye(size)
        score = request.totals["score"][:, None]
        if bounds.start is None:
            matrix = information
            right = concatenate([Sealed.of(np.eye(size)), score], axis=1)
        else:
            both = bounds.start @ concatenate([information, score], axis=1)
            matrix = both[:, :-1]
            right = concatenate([bounds.start, both[:, -1:]], axis=1)
        error = (_FINE_ERROR if needs_fine or bounds.is_near_end else _ROUGH_ERROR) / size
        # The widest try must also tell the collinear columns from the others.
        if self._search.is_linear or bounds.low == LEAST_EIGENVALUE:
            error = 1e-6
        return routines.solve(matrix, right, bounds.low, bounds.high, error)

    def _check_support(self, inverse: Sealed) -> list[Check]:
        """Return the checks that the step must pass under `min_cell`."""
        search = self._search
        request = self._request
        is_solved = [self.is_solved]
        checks = []
        self._support = None
        self._has_many_residuals = None
        self.robust_support = None
        if search.min_cell and search.is_linear:
            squares = request.totals["lots' squared residuals"]
            self._has_many_residuals = support.check_residuals(
                self.stage, squares, 64, search.min_cell, is_solved
            )
            checks.append(self._has_many_residuals)
        if not request.weightings:
            return checks
        first = in_own_units(search.design, search.look)[0]
        lots = request.matrix("lots' information")
        shares = support.LotShares.of(lots, request.weightings, inverse, first)
        if search.min_cell:
            largest = min(self._largest, 2 / LEAST_EIGENVALUE)
            self._support = support.SupportChecks(
                self.stage, shares, largest, search.look.columns, search.min_cell, is_solved
            )
            checks += self._support.checks
        if request.is_robust and search.accepted is None:
            self.robust_support = support.RobustSupport(self.stage, shares, [*is_solved, *checks])
        return checks


def _starting_point(design: Design, look: FirstLook) -> Reals:
    """Return the coefficients of the model without columns."""
    coefficients = np.zeros(len(look.columns))
    family = design.model.family
    if look.events and look.columns[0] == INTERCEPT:
        among = look.n - look.events if family == "logistic" else look.exposure
        # The last bits of a logarithm depend on the machine, and every party needs the same number.
        coefficients[0] = round(64 * math.log(look.events / among)) / 64
    return coefficients


def _stands_alone(design: Design, look: FirstLook) -> list[bool]:
    """Say of each column whether it is a level whose coefficient no number's slope can offset."""
    with_numbers = {
        place for column in design.candidates if not is_indicator(column) for place in column.term
    }
    return [bool(column.term) and with_numbers.isdisjoint(column.term) for column in look.columns]
