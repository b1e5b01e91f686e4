"""What a site adds up in one of Newton's steps.

The columns are centred and scaled by public numbers, and each sum is divided by the whole study's
information at the start. So the pooled information matrix is near a matrix of correlations,
whatever the units and the number of records.

A site with its own intercept first finds the best one for the coefficients in hand. It then centres
its columns on their weighted means. That eliminates the intercept from its score and information,
exactly as the pooled model with an intercept for each site would. `cox_sums` has Cox's sums.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.summands.model import cox_sums
from fedchi2_flwr.releases.summands.model.dealing import (
    RecordPairs,
    Weighting,
    dealt_records,
    raised,
)
from fedchi2_flwr.releases.summands.model.design import INTERCEPT, Design, SiteDesign, is_indicator
from fedchi2_flwr.releases.summands.model.estimates import DesignColumn
from fedchi2_flwr.releases.summands.model.first_look import FirstLook
from fedchi2_flwr.secagg.calculator.program import Part, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import DIGEST_LIMIT, SiteCounts

# The limit of a site's sums. Only a step that has gone far astray comes near it.
_LIMIT = 2.0**29
_FINEST = 2.0**-96
# The lots' matrices are only compared, so they fit one limb.
_LOT_LIMIT = 2.0**10
_LOT_RESOLUTION = 2.0**-52
_MOST_ITERATIONS = 200


class _Fit(NamedTuple):
    """For each row: the outcome less its mean, its weight in the information, and its deviance."""

    residuals: Reals
    variances: Reals
    deviances: Reals


@dataclass(frozen=True, eq=False, kw_only=True)
class StepRequest:
    """The sum for one step.

    Attributes
    ----------
    coefficients
        Those of the scaled columns.
    spread
        In a linear model, roughly the residuals' SD as a share of the outcome's. Otherwise 1.
    is_robust
        Whether the errors are to be the sandwich's.
    lots
        Into how many lots the records are dealt for the checks of `support`, or 0.
    weightings
        Those for which each lot has a matrix.
    tests_hazards
        Whether the sum also has the parts for the test of proportional hazards.
    """

    design: Design
    look: FirstLook
    coefficients: Reals
    spread: float
    is_robust: bool
    lots: int
    weightings: tuple[Weighting, ...]
    tests_hazards: bool = False

    @property
    def checks_dispersion(self) -> bool:
        """Whether the errors rest on Poisson's variance of counts, which the data may belie."""
        return self.design.model.family == "poisson" and not (self.is_robust or self.look.is_binary)

    @cached_property
    def references(self) -> list[DesignColumn]:
        """The levels without a coefficient. Those of the other levels rest on them too."""
        levels = filter(is_indicator, self.design.candidates)
        return [column for column in levels if column not in self.look.columns]

    @cached_property
    def totals(self) -> Sum:
        """The request to the sites."""
        size = len(self.coefficients)
        triangle = size * (size + 1) // 2
        parts = {
            "digest": Part((), DIGEST_LIMIT),
            "deviance": Part((), _LIMIT, _FINEST),
            "squared residuals": Part((), _LIMIT, _FINEST),
            "score": Part((size,), _LIMIT, _FINEST),
            "information": Part((triangle,), _LIMIT, _FINEST),
        }
        model = self.design.model
        if self.is_robust or self.checks_dispersion:
            parts["score products"] = Part((triangle,), _LIMIT, _FINEST)
        if self.is_robust and model.family == "linear":
            parts["cubed residuals"] = Part((), _LIMIT, _FINEST)
            parts["cubed columns"] = Part((size,), _LIMIT, _FINEST)
            if references := len(self.references):
                parts["powers of references"] = Part((3, references), _LIMIT, _FINEST)
        if model.by_site and (self.is_robust or model.family == "logistic"):
            parts["information per record of its site"] = Part((size,), _LIMIT, _FINEST)
        if self.weightings:
            shape = len(self.weightings), self.lots, triangle
            parts["lots' information"] = Part(shape, _LOT_LIMIT, _LOT_RESOLUTION)
        if self.lots and self.design.model.family == "linear":
            parts["lots' squared residuals"] = Part((self.lots,), _LIMIT, _FINEST)
        if self.tests_hazards:
            parts |= cox_sums.timed_parts(parts)
        return Sum(parts, self._terms)

    def matrix(self, name: str) -> Sealed:
        """Return the symmetric matrices of which a part holds the upper triangles."""
        size = len(self.coefficients)
        places = np.zeros((size, size), np.int64)
        rows, columns = np.triu_indices(size)
        places[rows, columns] = places[columns, rows] = np.arange(len(rows))
        return self.totals[name][..., places]

    def _terms(self, site: SiteCounts) -> dict[str, ArrayLike]:
        own = SiteDesign(self.design, site)
        parts = self.totals.parts
        terms: dict[str, ArrayLike] = {name: np.zeros(part.shape) for name, part in parts.items()}
        terms["digest"] = own.records.digest()
        if not own.bears_on_fit:
            return terms
        with np.errstate(all="ignore"):
            step = _SiteStep(self, own)
            sums = step.sums() if self.design.model.time is None else step.sums_of_cox()
            if self.checks_dispersion:
                # These only feed a verdict, which any such excess has decided.
                for name in ("squared residuals", "score products"):
                    sums[name] /= max(2 * np.abs(sums[name]).max() / _LIMIT, 1)
        if all((np.abs(sums[name]) <= parts[name].limit).all() for name in sums):
            return terms | sums
        # To refuse would say that this step met an extreme record. This just makes it a bad step.
        return terms | {"deviance": _LIMIT}


def in_own_units(design: Design, look: FirstLook) -> Reals:
    """Return the matrix that takes the coefficients of the scaled columns to those of the data."""
    centres, spreads = look.scale
    units = np.array([design.unit(column.term) for column in look.columns])
    combinations = np.diag(1 / (spreads * units))
    if look.columns[0] == INTERCEPT:
        combinations[0, 1:] = -centres[1:] / spreads[1:]
    return combinations


def information_unit(design: Design, look: FirstLook) -> float:
    """Return the information on the intercept of a model without columns, or Cox's events."""
    events = look.events or 0
    if design.model.family == "logistic":
        return events * (look.n - events) / look.n
    return look.n if design.model.family == "linear" else events


class _SiteStep:
    """One site's records under one set of coefficients."""

    def __init__(self, request: StepRequest, own: SiteDesign) -> None:
        self._request = request
        self._own = own
        self._model = request.design.model
        look = request.look
        self._centres = look.scale.centres
        if self._model.by_site:
            # Any origin gives the same sums, and a near one costs no digits.
            self._centres = np.hstack([own.column(column, slice(1)) for column in look.columns])

    def sums(self) -> dict[str, Reals]:
        request = self._request
        own = self._own
        predictor = [request.coefficients @ self._columns(rows) for rows in own.blocks()]
        fit = self._fit(np.concatenate(predictor))
        unit = information_unit(request.design, request.look)
        residuals = fit.residuals / request.spread
        squares = np.square(residuals) / unit
        variances = fit.variances / unit
        means = self._weighted_means(own.weights * variances)
        deal = dealt_records(own, request.lots) if request.lots else None
        by_record = self._weights_by_record(variances)

        size = len(request.coefficients)
        score = np.zeros(size)
        cubes = np.zeros(size)
        information = np.zeros((size, size))
        products = np.zeros((size, size))
        by_lot = {each: np.zeros((request.lots, size, size)) for each in by_record}
        squares_by_lot = np.zeros(request.lots)
        for rows in own.blocks():
            columns = self._columns(rows) - means[:, None]
            weights = own.weights[rows]
            score += columns @ (weights * residuals[rows]) / unit
            information += _gram(columns, weights * variances[rows])
            if "score products" in request.totals.parts:
                products += _gram(columns, weights * squares[rows])
            if "cubed columns" in request.totals.parts:
                cubes += (columns * columns * columns) @ weights / unit
            if deal:
                dealt = deal.in_lot(np.arange(request.lots)[:, None], rows)
                squares_by_lot += dealt @ squares[rows]
                for weighting, lot in product(by_record, range(request.lots)):
                    held = np.flatnonzero(dealt[lot])
                    in_lot = dealt[lot, held] * by_record[weighting][rows][held]
                    by_lot[weighting][lot] += _gram(columns[:, held], in_lot)
        by_lot |= self._by_pair(variances)

        upper = np.triu_indices(size)
        sums = {
            "deviance": own.weights @ fit.deviances / (request.look.n + unit),
            "squared residuals": own.weights @ squares,
            "cubed residuals": own.weights @ (squares * residuals),
            "information per record of its site": information.diagonal() / own.weights.sum(),
            "cubed columns": cubes,
            "score": score,
            "information": information[upper],
            "score products": products[upper],
            "lots' information": [by_lot[each][..., *upper] for each in request.weightings],
            "lots' squared residuals": squares_by_lot,
        }
        if "powers of references" in request.totals.parts:
            sums["powers of references"] = self._powers_of_references()
        return {name: np.asarray(sums[name]) for name in sums.keys() & request.totals.parts.keys()}

    def sums_of_cox(self) -> dict[str, Reals]:
        request = self._request
        unit = information_unit(request.design, request.look)
        site = cox_sums.CoxSums(self._own, self._columns(slice(None)), request.coefficients, unit)
        deviance = np.asarray(site.deviance / (request.look.n + unit))
        return site.sums(request.lots, request.tests_hazards) | {"deviance": deviance}

    def _weights_by_record(self, variances: Reals) -> dict[Weighting, Reals]:
        """Return what each row's records weigh in the lots' matrices by record."""
        request = self._request
        if self._model.by_site and variances.any():
            records = self._own.weights
            variances = variances * raised(variances / (records @ variances), records.sum())
        weights = {
            Weighting.BY_RECORD: variances,
            Weighting.BY_EQUAL_RECORD: np.full(len(variances), 1 / request.look.n),
        }
        return {each: weights[each] for each in weights if each in request.weightings}

    def _by_pair(self, variances: Reals) -> dict[Weighting, Reals]:
        """Return the lots' matrices by pair."""
        request = self._request
        if Weighting.BY_PAIR not in request.weightings:
            return {}
        pairs = RecordPairs(self._own, self._own.records.weights, request.lots)
        weights = {
            Weighting.BY_PAIR: variances,
            Weighting.BY_EQUAL_PAIR: np.full(len(variances), 1 / request.look.n),
        }
        wanted = weights.keys() & request.weightings
        return {each: pairs.information(self._columns, weights[each]) for each in wanted}

    def _powers_of_references(self) -> Reals:
        """Sum the first three powers of each reference's indicator, over the study's records."""
        own = self._own
        n = self._request.look.n
        inside = np.array([own.column(column) @ own.weights for column in self._request.references])
        outside = own.weights.sum() - inside
        centres = inside / own.weights.sum() if self._model.by_site else np.zeros(len(inside))
        powers = np.arange(1, 4)[:, None]
        sums = inside * (1 - centres) ** powers + outside * (-centres) ** powers
        # The check multiplies n by a sixth power. This makes the most of the range it compares.
        scale = (2.0**36 / n) ** (1 / 6)
        return np.asarray(sums * scale**powers / n)

    def _columns(self, rows: slice | Counts) -> Reals:
        """Return the scaled columns of some rows, one column to a line."""
        look = self._request.look
        columns = np.array([self._own.column(column, rows) for column in look.columns])
        columns -= self._centres[:, None]
        columns /= look.scale.spreads[:, None]
        return columns

    def _weighted_means(self, weights: Reals) -> Reals:
        if not self._model.by_site or not weights.any():
            return np.zeros(len(self._centres))
        sums = [self._columns(rows) @ weights[rows] for rows in self._own.blocks()]
        return np.asarray(np.sum(sums, axis=0) / weights.sum())

    def _fit(self, predictor: Reals) -> _Fit:
        own = self._own
        outcome = own.outcome
        by_site = self._model.by_site
        if self._model.family == "linear":
            centre, spread = self._request.look.outcome_scale
            residuals = (outcome - (outcome[0] if by_site else centre)) / spread - predictor
            if by_site:
                residuals -= np.average(residuals, weights=own.weights)
            return _Fit(residuals, np.ones(len(outcome)), np.square(residuals))
        if self._model.family == "poisson":
            return _poisson_fit(own, predictor + np.log(own.exposure), by_site)
        if by_site:
            predictor = predictor + _logistic_intercept(own, predictor)
        # Both are worked out, since 1 - p has no digits left where p is nearly 1.
        with_event = _expit(predictor)
        without = _expit(-predictor)
        deviances = 2 * np.logaddexp(0, np.where(outcome, -predictor, predictor))
        return _Fit(np.where(outcome, without, -with_event), with_event * without, deviances)


def _poisson_fit(own: SiteDesign, logs: Reals, by_site: bool) -> _Fit:
    counts = own.outcome
    if by_site:
        logs = logs - logs.max()
        logs += np.log((own.weights @ counts) / (own.weights @ np.exp(logs)))
    means = np.exp(logs)
    deviances = 2 * (counts * (np.log(np.maximum(counts, 1)) - logs) - (counts - means))
    return _Fit(counts - means, means, deviances)


def _logistic_intercept(own: SiteDesign, predictor: Reals) -> float:
    """Solve for the intercept at which the site expects as many events as it has."""
    events = own.weights @ own.outcome
    log_odds = math.log(events / (own.weights.sum() - events))
    low = log_odds - predictor.max()
    high = log_odds - predictor.min()
    intercept = log_odds - np.average(predictor, weights=own.weights)
    for _ in range(_MOST_ITERATIONS):
        with_event = _expit(predictor + intercept)
        without = _expit(-predictor - intercept)
        shortfall = own.weights @ np.where(own.outcome, without, -with_event)
        if shortfall > 0:
            low = intercept
        else:
            high = intercept
        step = shortfall / (own.weights @ (with_event * without))
        if not abs(step) > 1e-12 * (1 + abs(intercept)):
            break
        # Where Newton's step leaves the bracket, bisection takes over.
        intercept = intercept + step if low < intercept + step < high else (low + high) / 2
    return float(intercept)


def _expit(x: Reals) -> Reals:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gram(columns: Reals, weights: Reals) -> Reals:
    weighted = columns * np.sqrt(weights)
    return weighted @ weighted.T
