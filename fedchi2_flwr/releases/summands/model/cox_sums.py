"""What a site adds up for Cox's model: in each step, and for the test of proportional hazards.

Theory of operation
-------------------
Each site is a stratum, so its risk sets are its own, and its sums have a size that follows from
the columns alone. The steps use only the order of its times.

Information comes from comparing an event with those at risk, so it has more than one owner. For
the checks of `support`, each lot has three matrices:

By record
    What its records add by being at risk, `raised` for the size of each risk set.
By event
    The variances in the risk sets of its events. A thousand records at risk tell of one person, if
    only one has the event.
By pair
    As `dealing` explains. A record weighs as much as the mean of its observed and expected events,
    so one with a very early event is not overlooked.

The test of proportional hazards needs the same sums with each event weighted by its time, and by
the square of that. Those are in the data's own unit, since the times' scale is never opened.
"""

from collections.abc import Callable

import numpy as np

from fedchi2_flwr.releases.summands.model.dealing import (
    RecordPairs,
    Weighting,
    dealt_records,
    raised,
)
from fedchi2_flwr.releases.summands.model.design import LARGEST_NUMBER, SiteDesign
from fedchi2_flwr.releases.summands.model.risk_sets import RiskSets
from fedchi2_flwr.secagg.calculator.program import Part
from fedchi2_flwr.stats.tables import Counts, Reals

WEIGHTINGS = Weighting.BY_RECORD, Weighting.BY_EVENT, Weighting.BY_PAIR
# The powers of two among which the keepers find a unit for the times.
TIME_UNITS = np.ldexp(1.0, np.arange(-20, 47))
# The lots' matrices are only compared, so these take two limbs and three.
_LOT_RESOLUTIONS = 2.0**-68, 2.0**-80


def timed_parts(parts: dict[str, Part]) -> dict[str, Part]:
    """Return what the test of proportional hazards needs, besides these parts of a step."""
    timed = {"has events after": Part((len(TIME_UNITS) - 1,), 1)}
    for name, power in ("score", 1), ("information", 1), ("information", 2):
        part = parts[name]
        limit = part.limit * LARGEST_NUMBER**power
        timed[timed_name(name, power)] = Part(part.shape, limit, part.resolution)
    if lots := parts.get("lots' information"):
        for power, resolution in enumerate(_LOT_RESOLUTIONS, 1):
            limit = lots.limit * LARGEST_NUMBER**power
            timed[timed_name("lots' information", power)] = Part(lots.shape, limit, resolution)
    return timed


def timed_name(name: str, power: int) -> str:
    """Name the part in which each event is weighted by a power of its time."""
    return f"{name} by time^{power}" if power else name


class CoxSums:
    """One site's sums for the scaled `columns`, in a `unit` of information."""

    def __init__(self, own: SiteDesign, columns: Reals, coefficients: Reals, unit: float) -> None:
        self._own = own
        self._unit = unit
        self._sets = RiskSets(own.times, own.outcome, own.weights, columns, coefficients)
        self._upper = np.triu_indices(len(coefficients))
        # An event with nobody else at risk adds nothing. Its time must add no rounding error.
        self._is_compared = self._sets.at_risk > 1

    @property
    def deviance(self) -> float:
        """Minus twice the logarithm of the site's partial likelihood."""
        return float(self._sets.deviance)

    def sums(self, lots: int, tests_hazards: bool) -> dict[str, Reals]:
        """Return the score and the information, with any lots and any weighting by time."""
        sets = self._sets
        # By record, the test of proportional hazards checks single lots, and the fit each two.
        few = 1 if tests_hazards else 2
        by_lot = _LotMatrices(self._own, sets, lots, few) if lots else None
        sums = {}
        for power in range(3 if tests_hazards else 1):
            factors = self._is_compared * sets.times**power / self._unit
            if power < 2:
                sums[timed_name("score", power)] = sets.score(factors)
            sums[timed_name("information", power)] = sets.information(factors)[self._upper]
            if by_lot:
                sums[timed_name("lots' information", power)] = by_lot.of(factors)[..., *self._upper]
        if tests_hazards:
            latest = sets.times[self._is_compared].max(initial=0)
            sums["has events after"] = (latest > TIME_UNITS[:-1]).astype(float)
        return sums


class _LotMatrices:
    """Each lot's matrices, for the `WEIGHTINGS`. Those by record are raised for a `few` records."""

    def __init__(self, own: SiteDesign, sets: RiskSets, lots: int, few: int) -> None:
        self._sets = sets
        self._records = dealt_records(own, lots)
        self._pairs = RecordPairs(own, own.records.weights * sets.is_at_risk, lots)
        # By Efron's rule, tied events leave the risk set in turn.
        in_the_mean = np.maximum(sets.at_risk - (sets.events - 1) / 2, 2)
        self._raised = raised(1 / in_the_mean, sets.at_risk, few)

    def of(self, factors: Reals) -> Reals:
        """Return them by weighting and lot, with each event time multiplied by its factor."""
        sets = self._sets
        weights = (sets.observed(factors) + sets.expected(factors)) / 2

        def by_record(records: Counts) -> Reals:
            return sets.scatter(records, factors * self._raised)

        def by_event(records: Counts) -> Reals:
            return sets.information(factors * sets.events_among(records) / sets.events)

        by_pair = self._pairs.information(lambda rows: sets.columns[:, rows], weights)
        return np.array([self._by_lot(by_record), self._by_lot(by_event), by_pair])

    def _by_lot(self, matrix: Callable[[Counts], Reals]) -> Reals:
        size = len(self._sets.columns)
        matrices = np.zeros((self._records.lots, size, size))
        for lot in range(self._records.lots):
            dealt = self._records.in_lot(lot)
            if dealt.any():
                matrices[lot] = matrix(dealt)
        return matrices
