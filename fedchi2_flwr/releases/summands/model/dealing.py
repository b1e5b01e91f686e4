"""How a site deals its records into the lots that `support` compares."""

import math
import os
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.summands.model.design import SiteDesign, is_indicator
from fedchi2_flwr.secagg.primitives import KEY_BYTES, Use, derive, keystream
from fedchi2_flwr.stats.tables import Counts

# A row of counts is shuffled in so many pieces, so that its records get various partners.
_PIECES = 16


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


def dealt_pairs(own: SiteDesign, records: Counts, lots: int) -> tuple[Counts, Counts, DealtRuns]:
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
