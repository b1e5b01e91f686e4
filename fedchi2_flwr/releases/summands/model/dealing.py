"""How a site deals its records into the lots that `support` compares.

Theory of operation
-------------------
Within sites, information comes from comparing records with each other. If a few differ from the
rest, they move their site's mean, and each of the others gets a share too. At a small site, or in a
small risk set, that would mislead both of `support`'s tests:

- The others' shares would pass for support. So the site also pairs off its records, and a lot has
  the information within its pairs. Any k - 1 records are in at most k - 1 of those lots.
- The few would seem to supply less than all. So shares by record are `raised`.
"""

import math
import os
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.summands.model.design import SiteDesign, is_indicator
from fedchi2_flwr.releases.summands.model.risk_sets import gram
from fedchi2_flwr.secagg.primitives import KEY_BYTES, Use, derive, keystream
from fedchi2_flwr.stats.tables import Counts, Reals

# A row of counts is shuffled in so many pieces, so that its records get various partners.
_PIECES = 16


class Weighting(Enum):
    """One way to divide a model's information among the lots. Each lot has a matrix for it."""

    BY_RECORD = auto()
    BY_PAIR = auto()
    # The same two, as if all records weighed the same in the fit.
    BY_EQUAL_RECORD = auto()
    BY_EQUAL_PAIR = auto()
    # In Cox's model only.
    BY_EVENT = auto()


class DealtRuns(NamedTuple):
    """Runs of equal cards that go round the lots: how long each is, and which lot it starts at."""

    lengths: Counts
    first_lots: Counts
    lots: int

    def in_lot(self, lot: int | Counts, runs: slice = slice(None)) -> Counts:
        """Return how many cards of each run a lot gets."""
        whole_rounds, rest = np.divmod(self.lengths[runs], self.lots)
        turns = (lot - self.first_lots[runs]) % self.lots
        return np.asarray(whole_rounds + (turns < rest))


def dealt_records(own: SiteDesign, lots: int) -> DealtRuns:
    """Shuffle a site's rows, and deal their records. A row of counts has many.

    The records of each of its rarest levels come one after another, so that they land in different
    lots. The shuffle follows from the site's lasting secret, so the same rows are dealt alike.
    """
    weights = own.records.weights
    draws = _draws(own, len(weights) + 1)
    order = np.lexsort((draws[1:], _rarest_levels(own)))
    starts = np.cumsum(weights[order]) - weights[order]
    first_lots = np.empty(len(weights), np.int64)
    first_lots[order] = (starts + draws[0]) % lots
    return DealtRuns(weights, first_lots, lots)


class RecordPairs:
    """So many `records` of each of a site's rows, in random pairs that are dealt into lots."""

    def __init__(self, own: SiteDesign, records: Counts, lots: int) -> None:
        self._first, self._second, self._deal = _dealt_pairs(own, records, lots)

    def information(self, columns_of: Callable[[Counts], Reals], weights: Reals) -> Reals:
        """Return each lot's matrix, from some rows' columns and the weight of each row's records.

        A pair weighs the harmonic mean, so a record without weight gains none from its partner.
        """
        matrices = []
        for lot in range(self._deal.lots):
            dealt = self._deal.in_lot(lot)
            held = np.flatnonzero(dealt)
            first, second = self._first[held], self._second[held]
            both = weights[first] + weights[second]
            means = 2 * weights[first] * weights[second] / np.where(both, both, 1)
            matrices.append(gram(columns_of(first) - columns_of(second), dealt[held] * means))
        return np.array(matrices)


def raised(share: ArrayLike, records: ArrayLike, few: int = 2) -> Reals:
    """Return the factor for a record that has this `share` in the mean of so many `records`.

    A record that alone differs from the others has all but that share of their squared distances
    from the mean. Two of m that weigh alike have a further 1 / (m - 1) less, at worst. So with this
    factor a `few`, one or two, have all of the information. Of three records, some two always do.
    """
    rest = 1 - np.asarray(share)
    m = np.maximum(records, 4)
    for_two = np.where(np.greater(records, 3), (m - 1) / (m - few), 1)
    return np.asarray(for_two / np.where(rest > 0, rest, 1))


def _dealt_pairs(own: SiteDesign, records: Counts, lots: int) -> tuple[Counts, Counts, DealtRuns]:
    """Pair off so many records of each row at random. Return both rows of each run, and the deal.

    No record is in two lots. The shuffled records' first half is laid beside their second. If
    their number is odd, the middle one is in the first pair and in the last, which share a lot.
    """
    pieces = np.minimum(records, _PIECES)
    rows = np.repeat(np.arange(len(records)), pieces)
    numbers = np.arange(len(rows)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    sizes = (records[rows] + numbers) // pieces[rows]
    draws = _draws(own, len(rows) + 1, 1)
    order = np.argsort(draws[1:], kind="stable")
    ends = np.cumsum(sizes[order])
    half = int(ends[-1]) // 2
    pairs = int(ends[-1]) - half
    edges = np.unique(np.clip(np.hstack([0, half, ends, ends - half]), 0, pairs))
    starts = edges[:-1]
    first = rows[order[np.searchsorted(ends, starts, side="right")]]
    second = rows[order[np.searchsorted(ends, starts + half, side="right")]]
    first_lots = (starts % max(half, 1) + draws[0]) % lots
    return first, second, DealtRuns(np.diff(edges), first_lots, lots)


def _draws(own: SiteDesign, count: int, *purpose: int) -> Counts:
    key = derive(own.secret or os.urandom(KEY_BYTES), b"", Use.LOTS, *purpose)
    return np.frombuffer(keystream(key).update(bytes(4 * count)), "<u4").astype(np.int64)


def _rarest_levels(own: SiteDesign) -> Counts:
    """Return, for each row, the rarest of the site's indicator columns that it is in."""
    rarest = np.zeros(len(own.weights), np.int64)
    fewest = np.full(len(own.weights), math.inf)
    for number, column in enumerate(filter(is_indicator, own.design.candidates)):
        is_in = own.column(column)
        records = is_in @ own.weights
        is_rarer = (is_in > 0) & (records < fewest)
        rarest[is_rarer] = number
        fewest[is_rarer] = records
    return rarest
