"""The Kaplan–Meier product, Greenwood's sum and the median, from a sealed histogram.

With d events among r records at risk in each class, S is the running product of 1 - d / r. The
classes are laid out as a square of *blocks*. One scan multiplies within each block, and another
across the blocks' ends. Each takes as many exchanges as its length has bits.

The median is found on the same two levels: first the block in which S passes one half, and then
the class within it. For 1,024 classes, that takes 64 comparisons.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.sealed_array import Public, Sealed, concatenate, stack

# This also bounds how far a curve that has fallen to 0 stays above it.
_HAZARD_ERROR = 1e-10
_LIFT_ERROR = 0.01
# R's `survival` takes a curve to be at one half if it is this close.
_NEAR_HALF = 2.0**-26
_HALVES = np.array([[0.5 + _NEAR_HALF], [0.5 - _NEAR_HALF]])
# A curve is flat over many classes, and all their comparisons must agree.
_TOLERANCE = 2.0**-56


class SealedRiskSets(NamedTuple):
    """The events in each class, and the records at risk at its start, as groups × classes."""

    events: Sealed
    at_risk: Sealed

    @classmethod
    def of(cls, histogram: Sealed) -> "SealedRiskSets":
        """Derive them from the total of `FollowedRecords.histogram`."""
        return cls(histogram[1], histogram[0].rearranged(sums_from_each_on))

    @property
    def records(self) -> Sealed:
        """The records in each class, with the event or without."""
        return self.at_risk.rearranged(lambda x: -np.diff(x, append=0 * x[..., :1]))


class SealedMedian(NamedTuple):
    """Each group's median.

    Attributes
    ----------
    is_reached
        1 if the curve falls to one half, and otherwise 0.
    margins
        None of a group's is negative if `min_cell` records rank after the median, or there is none.
        Then at least as many events rank before it, since fewer could not have halved the curve.
    """

    time: Sealed
    is_reached: Sealed
    margins: Sealed


class ProductLimit:
    """The curves of groups that have at most `most` records each."""

    def __init__(self, sets: SealedRiskSets, most: int) -> None:
        self._sets = sets
        self._most = most
        self._hazards = sets.events * routines.reciprocal(sets.at_risk, 1, most, _HAZARD_ERROR)
        classes = sets.events.shape[-1]
        self._block = 2 ** (classes.bit_length() // 2)
        self._within = running_products(1 - self._in_blocks(self._hazards))
        self._ends = running_products(self._within[..., -1])
        self._starts = _shifted(self._ends, first=1)

    def survival(self, classes: NDArray[np.intp]) -> Sealed:
        """Return S at the end of each of these classes."""
        blocks, places = np.divmod(classes, self._block)
        return self._starts[:, blocks] * self._within[:, blocks, places]

    def greenwood(self, classes: NDArray[np.intp], least: int, error: float) -> Sealed:
        """Return Greenwood's sum likewise. It is right where `least` records outlive the class."""
        needed = np.s_[:, : classes.max() + 1]
        survivors = self._sets.at_risk[needed] - self._sets.events[needed]
        per_survivor = routines.reciprocal(survivors, least, max(self._most, least), error)
        terms = self._hazards[needed] * per_survivor
        return terms.rearranged(lambda x: np.cumsum(x, axis=-1)[:, classes])

    def lift_by_ties(self, classes: NDArray[np.intp], is_wide: NDArray[np.bool_]) -> Sealed:
        """Bound likewise by what share of itself the wide classes may have raised S.

        Events that tie with each other change nothing. But the c censored records in their class
        count as at risk, though all may have left first. Then 1 - d / r should be 1 - d / (r - c),
        which is less by the share d c / ((r - c) (r - d)).
        """
        events, at_risk = self._sets
        censored = (self._sets.records - events) * is_wide
        rests = stack([at_risk - censored, at_risk - events])
        per_rest = routines.reciprocal(rests, 1, self._most, _LIFT_ERROR)
        terms = (events * per_rest[0]) * (censored * per_rest[1]) / (1 - _LIFT_ERROR) ** 2
        return terms.rearranged(lambda x: np.cumsum(x, axis=-1)[:, classes])

    def median(self, times: Public, min_cell: int) -> SealedMedian:
        """Find the first of the classes' `times` at which S is at most one half.

        If S is exactly one half there and falls further later, it is midway between the two times.
        So there are two searches, which find the same class unless that is so.
        """
        # From here on the axes are the groups, the two searches, and the blocks or the classes.
        in_block = _first_below_half(self._ends[:, None, :])
        is_found = in_block.sum(axis=-1)
        start = in_block @ self._starts[..., None]
        survival = start * (in_block @ self._within)
        in_class = _first_below_half(survival)

        # A search that finds nothing gives the time 0, and the first then has all the weight.
        shares = np.array([1, 0.5]) - is_found[:, 1:] * np.array([0.5, 0])
        found_times = in_block @ self._in_blocks(Sealed.of(times))
        time = (in_class * (shares[..., None] * found_times)).sum(axis=(1, 2))

        # Among r tied records, S passes one half when r / (2 S) are left.
        before = concatenate([start, survival[..., :-1]], axis=-1)
        margins = in_block @ self._in_blocks(self._sets.at_risk) - 2 * min_cell * before
        return SealedMedian(time, is_found[:, 0], (in_class * margins).sum(axis=-1))

    def _in_blocks(self, values: Sealed) -> Sealed:
        """Split the last axis into blocks, and fill up the last one with zeros."""
        *others, classes = values.shape
        blocks = math.ceil(classes / self._block)
        filling = Sealed.of(np.zeros((*others, blocks * self._block - classes)))
        return concatenate([values, filling], axis=-1).reshape(*others, blocks, self._block)


def sums_from_each_on(counts: NDArray[np.generic]) -> NDArray[np.generic]:
    """Return, along the last axis, the sum of each entry and all later ones."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def running_products(factors: Sealed) -> Sealed:
    """Return `np.cumprod` along the last axis, by Sklansky's scan.

    In each exchange, the second half of each run is multiplied by the end of its first half, and
    the runs double.
    """
    places = np.arange(factors.shape[-1])
    for level in range((len(places) - 1).bit_length()):
        half = 2**level
        second = places[places & half > 0]
        products = factors[..., second] * factors[..., second // half * half - 1]
        sources = places.copy()
        sources[second] = len(places) + np.arange(len(second))
        factors = concatenate([factors, products], axis=-1)[..., sources]
    return factors


def _first_below_half(survival: Sealed) -> Sealed:
    """Return, for each search, a 1 at the first entry of the last axis that is below its half."""
    is_above = routines.at_least(survival, _HALVES, 1, _TOLERANCE)
    return _shifted(is_above, first=1) - is_above


def _shifted(values: Sealed, first: float) -> Sealed:
    """Return each entry's predecessor along the last axis."""
    firsts = Sealed.of(np.full((*values.shape[:-1], 1), first))
    return concatenate([firsts, values[..., :-1]], axis=-1)
