"""Grambsch and Therneau's test of proportional hazards, as R's `cox.zph(transform = "identity")`.

Theory of operation
-------------------
It is the score test for adding the columns x t to Cox's model, where t is the time. Let g and H be
the model's score and information, and g₁, H₁ and H₂ the same with each event weighted by t or t².
With B = H⁻¹ H₁, the new columns have the score u = g₁ - Bᵀ g and the information S = H₂ - H₁ B. A
term's statistic is uᵀ S⁻¹ u over its own rows, and the overall one is that over all rows.

No statistic depends on the times' unit, but the series for S⁻¹ does. So each site says after which
powers of two it has an event, and the keepers divide the times by the first after which none has.
That unit stays sealed. The series gets its widest bounds at once, since a narrower try that failed
would show how far out the latest event lies.

A late event has the weight t², so a statistic can rest on a few records where no coefficient does.
Under `min_cell`, S must therefore pass the checks of `support` too. A test that fails is withheld,
with the overall one, and the fit stands.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.summands.model import cox_sums, support
from fedchi2_flwr.releases.summands.model.dealing import Weighting
from fedchi2_flwr.releases.summands.model.estimates import (
    ObstructedError,
    Obstruction,
    TermStatistic,
)
from fedchi2_flwr.releases.summands.model.newton import LEAST_EIGENVALUE, MOST_DEVIANCE, Converged
from fedchi2_flwr.releases.summands.model.site_sums import StepRequest, information_unit
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Program, Stage
from fedchi2_flwr.secagg.calculator.routines import SignificantDigits
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate

_STATISTIC_BITS = 10
_STATISTICS = 2.0**-6, 2.0**60
_ERROR = 1e-4
# Times from 0 to 1 have a variance of at most 1/4, so S is at most a quarter of H.
_MOST_EIGENVALUE_A_COLUMN = 64.0
# S can be a small difference, so the inverse of H needs all its digits. Each round doubles them.
_REFINEMENTS = 2
# A late event often has just two at risk, and by record each of them then has all of its share.
_LEVERAGES = {Weighting.BY_RECORD: 1, Weighting.BY_EVENT: 2}


class _NewColumns(NamedTuple):
    """The u and S of the columns x t, and under `min_cell` each lot's part of S."""

    score: Sealed
    information: Sealed
    lots: Sealed | None


def with_timed_sums(fit: Converged, min_cell: int) -> Converged:
    """Return the fit with a request for its last sum again, and for the sums weighted by time."""
    request = replace(
        fit.request,
        tests_hazards=True,
        lots=support.lots_for(min_cell) if min_cell else 0,
        weightings=cox_sums.WEIGHTINGS if min_cell else (),
    )
    return fit._replace(request=request)


def hazards_tests(
    fit: Converged, min_cell: int, most_sites: int
) -> Program[tuple[TermStatistic, ...]]:
    """Open each term's statistic, and last that of all, whose term is empty."""
    request = fit.request
    look = request.look
    stage = Stage()
    has_same_records = stage.check(request.totals["digest"] - look.digest, -0.5, 0.5)
    # A site whose sums exceed their limits sends a vast deviance in their place.
    is_whole = stage.check(
        request.totals["deviance"], -1, MOST_DEVIANCE, only_if=[has_same_records]
    )
    new = _new_columns(fit, most_sites)

    places: dict[Term, list[int]] = {}
    for place, column in enumerate(look.columns):
        places.setdefault(column.term, []).append(place)
    statistics = {}
    passed: list[Check] = []
    for term, own in places.items():
        statistics[term], checks = _statistic(stage, request, new, own, min_cell, [is_whole])
        passed += checks
    places[()] = list(range(len(look.columns)))
    if len(statistics) == 1:
        (statistics[()],) = statistics.values()
    else:
        statistics[()], _ = _statistic(stage, request, new, places[()], min_cell, passed)
    yield stage

    if not has_same_records.all_passed:
        raise ObstructedError(Obstruction.RECORDS_CHANGED)
    values = {term: float(digits.values) for term, digits in statistics.items()}
    return tuple(
        TermStatistic(term, None if math.isnan(value) else max(value, 0.0), len(places[term]))
        for term, value in values.items()
    )


def _new_columns(fit: Converged, most_sites: int) -> _NewColumns:
    request = fit.request
    per_unit = _per_unit_of_time(request.totals["has events after"], most_sites)

    def by_time(name: str) -> tuple[Sealed, Sealed]:
        once, twice = (request.matrix(cox_sums.timed_name(name, power)) for power in (1, 2))
        return once * per_unit, twice * per_unit * per_unit

    inverse = fit.inverse
    for _ in range(_REFINEMENTS):
        inverse = 2 * inverse - inverse @ (request.matrix("information") @ inverse)
    once, twice = by_time("information")
    slopes = inverse @ once
    timed_score = request.totals[cox_sums.timed_name("score", 1)] * per_unit
    score = timed_score[:, None] - slopes.T @ request.totals["score"][:, None]
    information = twice - once @ slopes
    if not request.lots:
        return _NewColumns(score, information, None)
    once, twice = by_time("lots' information")
    products = once @ slopes
    squares = slopes.T @ (request.matrix("lots' information") @ slopes)
    return _NewColumns(score, information, twice - products - products.T + squares)


def _per_unit_of_time(sites_with_later_events: Sealed, most_sites: int) -> Sealed:
    """Return one over the first of the `TIME_UNITS` that no event comes after."""
    is_exceeded = routines.at_least(sites_with_later_events, 0.5, most_sites, 0.25)
    # Counted up from the smallest, these add up to a power of two without losing a digit.
    inverses = 1 / cox_sums.TIME_UNITS
    return ((1 - is_exceeded) * inverses[1:]).sum() + float(inverses[-1])


def _statistic(
    stage: Stage,
    request: StepRequest,
    new: _NewColumns,
    places: list[int],
    min_cell: int,
    only_if: Sequence[Check],
) -> tuple[SignificantDigits, list[Check]]:
    """Open the statistic of the columns at these places. Return it with its checks."""
    size = len(places)
    rows, columns = np.ix_(places, places)
    score = new.score[places]
    right = concatenate([Sealed.of(np.eye(size)), score], axis=1)
    bounds = LEAST_EIGENVALUE, _MOST_EIGENVALUE_A_COLUMN * size
    solved = routines.solve(new.information[rows, columns], right, *bounds, _ERROR / size)
    checks = [stage.check(solved.error, -_ERROR, _ERROR, only_if=only_if)]
    if new.lots is not None:
        inverse = solved.quotient[:, :-1]
        lots = new.lots[..., rows, columns]
        shares = support.LotShares.of(lots, request.weightings, inverse, np.eye(size)[0])
        # One χ² for several columns shows no combination of them alone, as coefficients would.
        leverages = _LEVERAGES if size == 1 else {}
        own = [request.look.columns[place] for place in places]
        largest = 2 / LEAST_EIGENVALUE
        checks = support.SupportChecks(
            stage, shares, largest, own, min_cell, checks, leverages
        ).checks
    unit = information_unit(request.design, request.look)
    statistic = (solved.quotient[:, -1:] * score).sum() * unit
    digits = routines.open_significant(stage, statistic, _STATISTIC_BITS, *_STATISTICS, checks)
    return digits, checks
