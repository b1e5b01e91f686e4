"""What a site adds so that the keepers can tell whether a group's mean rests on a few records.

`mean_suppression` has the tests, and says what each number is for.
"""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.mean_suppression import (
    BUCKETS,
    FULL_COVER,
    LONGEST_LIST,
    LOWEST_RUNG,
    REMAINDERS,
    RUNGS,
    SORTINGS,
    UNIT_OF_COVER,
)
from fedchi2_flwr.stats.means import DECIMALS
from fedchi2_flwr.stats.tables import Counts, Reals

# So many units of cover make a rung's square. A lone far record then fails the test
# once its square is from 8 to 16 times the sum of all the others'.
_UNITS_IN_A_SQUARE = 16
# Records count as far for this many rungs below their own. One that is further out is judged on a
# higher rung. Without this end, the number of rungs that fail would tell keeper c its size.
_REACH = 4
_SQUARES_OF_RUNGS = 4.0 ** np.arange(LOWEST_RUNG, LOWEST_RUNG + RUNGS)


class CountedNumbers(NamedTuple):
    """A group's different numbers in ascending order, their records, and their remainders."""

    numbers: Reals
    records: Counts
    remainders: Counts

    @classmethod
    def of(cls, wholes: Counts, rests: Counts, weights: Counts) -> "CountedNumbers":
        """Count numbers that are given as their whole parts, and the rest in units."""
        # Only numbers that agree in 15 digits can be one float. Taking them for one withholds more.
        floats = wholes + rests / 10**DECIMALS
        order = np.argsort(floats)
        starts = np.flatnonzero(np.diff(floats[order], prepend=-np.inf))
        firsts = order[starts]
        remainders = (wholes[firsts] * (10**DECIMALS % REMAINDERS) + rests[firsts]) % REMAINDERS
        return cls(floats[firsts], np.add.reduceat(weights[order], starts), remainders)

    @property
    def is_varied(self) -> bool:
        """Whether there are more different numbers than a short list has."""
        return len(self.numbers) > LONGEST_LIST

    @property
    def median(self) -> float:
        """The middle record's number, or the lower of two. It is 0 without records."""
        if not len(self.numbers):
            return 0
        so_far = np.cumsum(self.records)
        return float(self.numbers[np.searchsorted(so_far, so_far[-1] / 2)])

    @property
    def least_gap(self) -> float:
        """The least difference of two numbers, or 0 if there are not two."""
        return float(np.diff(self.numbers).min()) if len(self.numbers) > 1 else 0

    @property
    def wide_gap(self) -> float:
        """The spacing for a short list: the widest gap, plus its excess over the least.

        The excess makes up for the other sites, which may lack the rare number beyond that gap.
        """
        return 2 * float(np.diff(self.numbers).max(initial=0)) - self.least_gap

    @property
    def usual_gap(self) -> float:
        """The average difference of neighbouring numbers, or 0 if there are not two.

        A gap weighs by its width, and by the pairs of records that it parts. So slight jitter does
        not make the average finer, and a long tail hardly makes it wider.
        """
        if len(self.numbers) < 2:
            return 0
        gaps = np.diff(self.numbers)
        below = np.cumsum(self.records, dtype=float)
        pairs = below[:-1] * (below[-1] - below[:-1])
        return float(np.average(gaps, weights=gaps * pairs))


def middle_of(groups: Sequence[CountedNumbers]) -> float:
    """Return the median of the groups' medians, each counted once for every record."""
    medians = np.array([group.median for group in groups])
    order = np.argsort(medians)
    so_far = np.cumsum([groups[place].records.sum() for place in order])
    return float(medians[order[np.searchsorted(so_far, so_far[-1] / 2)]])


def guards(counted: CountedNumbers, middle: float, min_cell: int) -> Counts:
    """Return the rows that a group's numbers give. `middle` is the `middle_of` all groups."""
    rows = [
        np.array([counted.is_varied]),
        np.bincount(counted.remainders, counted.records, REMAINDERS),
        _by_bucket(counted),
    ]
    for origin in counted.median, middle, 0:
        rows.append(_ladder(counted.numbers - origin, counted.records, min_cell))
    return np.concatenate(rows).astype(np.int64)


def _by_bucket(counted: CountedNumbers) -> Counts:
    """Count the records in each bucket of each sorting, unless there are many different numbers."""
    counts = np.zeros((SORTINGS, BUCKETS), np.int64)
    if counted.is_varied:
        return counts.ravel()
    for number, own in zip(counted.numbers, counted.records, strict=True):
        digest = hashlib.sha256(struct.pack(">d", number)).digest()
        buckets = np.frombuffer(digest[:SORTINGS], np.uint8) % BUCKETS
        counts[np.arange(SORTINGS), buckets] += own
    return counts.ravel()


def _ladder(deviations: Reals, records: Counts, min_cell: int) -> Counts:
    """Return each rung's word: its far records, and the cover that the nearer ones give."""
    mantissas, exponents = np.frexp(deviations)
    rungs = np.clip(exponents - 1 - LOWEST_RUNG, 0, RUNGS - 1)
    on_rung = np.bincount(rungs, records * (deviations != 0), RUNGS + _REACH).astype(np.int64)
    from_rung = np.cumsum(on_rung[::-1])[::-1]
    beyond_reach = from_rung[_REACH:]
    far = np.minimum(from_rung[:RUNGS] - beyond_reach, min_cell)

    squares = np.bincount(rungs, records * deviations**2, RUNGS)
    nearer = np.append(0, np.cumsum(squares)[:-1])
    units = nearer * _UNITS_IN_A_SQUARE / _SQUARES_OF_RUNGS
    whole_units = np.maximum(np.floor(units), units > _lot(deviations))
    # A square that is under twice its rung's needs only half the cover, so it brings the rest.
    is_barely_far = np.bincount(rungs, (deviations != 0) & (mantissas**2 < 0.5), RUNGS) > 0
    cover = np.minimum(whole_units + is_barely_far * FULL_COVER // 2, FULL_COVER).astype(np.int64)
    cover[beyond_reach > 0] = FULL_COVER
    return np.asarray(far + cover * UNIT_OF_COVER)


def _lot(deviations: Reals) -> float:
    """Return a fraction from which on cover counts as a whole unit. It is the same in every run.

    Many tiny sites have a sliver of a unit each. If all rounded down, their cover would be lost.
    """
    return zlib.crc32(deviations.tobytes()) / 2**32
