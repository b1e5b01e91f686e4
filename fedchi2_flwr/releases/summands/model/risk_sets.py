"""The sums over one site's risk sets that Cox's partial likelihood needs, with Efron's ties.

Theory of operation
-------------------
A record's risk is r = exp(xβ). At a time with d events, let D be their total risk, and C that of
the others at risk. Efron's rule takes the d events in turn, with the denominators C + u D for
u = 1, (d - 1)/d, …, 1/d. Each turn adds the mean and the variance of x under those risks to the
expected score and to the information.

The event times are numbered from the latest, so that each risk set holds the one before it. Time j
has two *slots*: 2j + 1 for its events, and 2j for the other records that are last at risk then.
So C is a cumulative sum over the slots, and a record's expected events are one in the other
direction. No work is done for each pair of a record and a time.

Each time has its own unit of risk, near the greatest in its set. One unit for all would let a
record that is far out, and has long left, round everyone else's risk to 0.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.stats.tables import Counts, Reals

# Times that are closer than this share of themselves differ by rounding errors alone.
_SAME_TIME = 2.0**-32
# The logarithm of the unit of risk moves in such steps, so that it seldom moves at all.
_UNIT_STEP = 256.0
# Efron's turns are taken in runs, each at most this share of the turns that are still to come.
_LONGEST_RUN = 1 / 64
_BLOCK_ROWS = 2**14


class RiskSets:
    """One site's records under one set of coefficients. At least one must have the event.

    `columns` has one column to a line, and a row stands for `weights` records. Where a method takes
    `factors`, it multiplies all that each event time adds by one of them. None may be negative.

    Attributes
    ----------
    times, events, at_risk
        Each event time, from the latest, with its numbers of events and of records at risk.
    is_at_risk
        Whether a row is in any risk set.
    deviance
        Minus twice the logarithm of the partial likelihood.
    """

    def __init__(
        self, times: Reals, outcome: Reals, weights: Reals, columns: Reals, coefficients: Reals
    ) -> None:
        times = _with_ties_restored(times)
        rising = np.unique(times[(outcome > 0) & (weights > 0)])
        self.times = rising[::-1]
        self.is_at_risk = (times >= rising[0]) & (weights > 0)
        last_time = len(rising) - np.searchsorted(rising, times, side="right")
        self._last_time = np.where(self.is_at_risk, last_time, 0)
        self._outcome = outcome * self.is_at_risk
        self._slots = 2 * self._last_time + (self._outcome > 0)
        self._weights = weights * self.is_at_risk
        records = self._by_slot(self._weights)
        self.events = records[1::2]
        self.at_risk = np.cumsum(records)[1::2]

        logs = np.where(self.is_at_risk, coefficients @ columns, -np.inf)
        self._units = self._units_of_risk(logs)
        logs = logs - self._units[self._slots]
        self._risks = np.exp(logs)
        others, own = self._risk_totals(self._weights)
        turns, shares, counts = _efrons_turns(self.events)
        denominators = others[turns] + shares * own[turns]
        has_event = self._outcome > 0
        self.deviance = 2 * (counts @ np.log(denominators) - weights[has_event] @ logs[has_event])
        # What one unit of risk adds to a record's expected events, without the event and with it.
        self._hazard_of_others = np.bincount(turns, counts / denominators)
        self._hazard_of_own = np.bincount(turns, counts * shares / denominators)

        # Any origin gives the same sums, and a near one costs no digits.
        expected = self._weights * self.expected()
        self.columns = columns - (columns @ expected / expected.sum())[:, None]
        of_others, of_own = self._risk_totals(self._weights * self.columns)
        self._means = (
            of_others * self._hazard_of_others + of_own * self._hazard_of_own
        ) / self.events
        # From turn to turn, the mean moves along this line, as the events' part of the risk falls.
        self._drifts = of_own / np.where(own, own, 1) - of_others / np.where(others, others, 1)
        own_parts = shares * own[turns] / denominators
        usual_parts = own * self._hazard_of_own / self.events
        self._drifted = np.bincount(turns, counts * np.square(own_parts - usual_parts[turns]))

    def observed(self, factors: Reals) -> Reals:
        """Return the events of one record of each row."""
        return np.asarray(self._outcome * factors[self._last_time])

    def expected(self, factors: Reals | float = 1.0) -> Reals:
        """Return the expected events of one record of each row."""
        return np.asarray(self._risks * self._hazards(factors)[self._slots])

    def score(self, factors: Reals) -> Reals:
        """Return the sum over the events of x less its mean in the risk set."""
        residuals = self.observed(factors) - self.expected(factors)
        return np.asarray(self.columns @ (self._weights * residuals))

    def information(self, factors: Reals) -> Reals:
        """Return the sum over the events of the variance of x in the risk set."""
        squares = gram(self.columns, self._weights * self.expected(factors))
        of_means = gram(self._means, factors * self.events)
        return squares - of_means - gram(self._drifts, factors * self._drifted)

    def scatter(self, records: Counts, factors: Reals) -> Reals:
        """Return what so many records of each row add to those variances, by being at risk."""
        rows = np.flatnonzero(records)
        columns = self.columns[:, rows]
        slots = self._slots[rows]
        risks = records[rows] * self._risks[rows]
        squares = gram(columns, risks * self._hazards(factors)[slots])
        products = (columns * risks) @ self._hazards(factors * self._means)[:, slots].T
        others, own = self._risk_totals(records)
        expected = others * self._hazard_of_others + own * self._hazard_of_own
        return np.asarray(squares - products - products.T + gram(self._means, factors * expected))

    def events_among(self, records: Counts) -> Reals:
        """Return each time's events among so many records of each row."""
        return self._by_slot(records)[1::2]

    def _by_slot(self, values: Reals | Counts) -> Reals:
        slots = 2 * len(self.times)
        sums = [np.bincount(self._slots, line, slots) for line in np.atleast_2d(values)]
        return np.reshape(sums, (*values.shape[:-1], slots))

    def _units_of_risk(self, logs: Reals) -> Reals:
        """Return the logarithm of each slot's unit."""
        greatest = np.full(len(self.times), -np.inf)
        np.maximum.at(greatest, self._last_time, logs)
        rises = np.maximum.accumulate(greatest) - greatest[0]
        return np.repeat(greatest[0] + _UNIT_STEP * np.floor(rises / _UNIT_STEP), 2)

    def _risk_totals(self, values: Reals | Counts) -> tuple[Reals, Reals]:
        """Sum values times risks for each time: over the others at risk, and over its events."""
        by_slot = self._by_slot(values * self._risks)
        return _cumulative(by_slot, self._units)[..., ::2], by_slot[..., 1::2]

    def _hazards(self, factors: Reals | float) -> Reals:
        """Return each slot's cumulative hazard, in the inverse of its unit."""
        of_others = factors * self._hazard_of_others
        by_slot = np.zeros((*of_others.shape[:-1], len(self._units)))
        by_slot[..., ::2] = of_others
        hazards = _cumulative(by_slot[..., ::-1], -self._units[::-1])[..., ::-1]
        hazards[..., 1::2] += factors * self._hazard_of_own
        return hazards


def gram(columns: Reals, weights: Reals) -> Reals:
    """Return the weighted sums of the products of each two columns."""
    rows = np.flatnonzero(weights)
    total = np.zeros((len(columns), len(columns)))
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        weighted = columns[:, block] * np.sqrt(weights[block])
        total += weighted @ weighted.T
    return total


def _with_ties_restored(times: Reals) -> Reals:
    """Make 0.1 + 0.2 the same time as 0.3."""
    distinct, places = np.unique(times, return_inverse=True)
    is_new: NDArray[np.bool_] = np.diff(distinct, prepend=-np.inf) > _SAME_TIME * distinct
    return np.asarray(distinct[is_new][np.cumsum(is_new) - 1][places])


def _cumulative(values: Reals, units: Reals) -> Reals:
    """Return running sums along the last axis. `units` has the logarithms of their rising units."""
    sums = np.empty(values.shape)
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(units)) + 1), len(units)]):
        sums[..., start:end] = np.cumsum(values[..., start:end], axis=-1)
        if start:
            sums[..., start:end] += sums[..., start - 1, None] * np.exp(
                units[start - 1] - units[start]
            )
    return sums


def _efrons_turns(events: Reals) -> tuple[Counts, Reals, Reals]:
    """Return, for turns that stand for all of Efron's: their time, their u, and for how many.

    A row of counts can have a billion events. So a run of turns is replaced by the two points of
    Gauss's rule, which have its first three moments. That is exact for up to 192 events at a time,
    and otherwise good to nine digits.
    """
    ends = [0]
    while ends[-1] < events.max():
        ends.append(ends[-1] + max(int(ends[-1] * _LONGEST_RUN), 1))
    edges = np.array(ends, float)
    runs = np.searchsorted(edges, events)
    times = np.repeat(np.arange(len(events)), runs)
    places = np.arange(len(times)) - np.repeat(np.cumsum(runs) - runs, runs)
    lengths = np.minimum(edges[places + 1], events[times]) - edges[places]
    middles = edges[places] + (lengths + 1) / 2
    spreads = np.sqrt((lengths * lengths - 1) / 12)
    shares = np.array([middles - spreads, middles + spreads]) / events[times]
    return np.tile(times, 2), shares.ravel(), np.tile(lengths / 2, 2)
