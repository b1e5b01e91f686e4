"""The Kruskal–Wallis statistic from a sealed histogram. For two groups it is Wilcoxon's z².

Theory of operation
-------------------
Let h[g, c] be group g's values in class c, and t[c] those of all N. The values below a class, less
those above it, are r[c] = 2 (midrank - (N + 1) / 2). With D = h r,

    H = (N - 1) Σ D[g]² / n[g]  /  Σ t[c] r[c]²

which is corrected for ties. The continuity correction of two groups takes 1 off each |D|.

Under `min_cell`
----------------
H is one equation in the histogram, and its digits can solve it. With k = 5:

    the column has                                              H is
    1 to 4 values in a group that differ from its commonest     withheld
    up to 3 different values, and a small cell or a hidden n    withheld
    up to 8, and a small cell or a hidden n                     opened to 1/32 in its root
    a hidden n                                                  opened to one rank
    none of these                                               opened to 13 bits

A rank sum is a whole number, so each candidate for a hidden n allows only some values of H. *To one
rank* means between two rungs that are so far apart that every candidate allows a value between
them. The ladder ends below the least H at which some candidate's groups do not overlap.

The keepers count different values, and look for small cells, among the classes' remainders modulo
several primes. Values that share a remainder seem fewer. A small cell is missed only if it shares
every remainder with a larger one.
"""

import math
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT, MAX_RECORDS_UNDER_SEAL
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import LONGEST_LIST
from fedchi2_flwr.releases.summands.ordered.fine_classes import (
    ClassPrecision,
    FineClasses,
    fine_classes,
)
from fedchi2_flwr.releases.summands.ordered.quantile_search import (
    MEDIAN,
    Q1,
    FoundQuartiles,
    RecordsChangedError,
)
from fedchi2_flwr.releases.summands.ordered.value_counts import GroupedColumn
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.routines import at_least, open_significant, reciprocal
from fedchi2_flwr.secagg.calculator.sealed_array import Array, Public, Sealed
from fedchi2_flwr.stats.tables import Counts

SUMS = 2

_BITS_UNDER_MIN_CELL = 13
_BITS = 32
# A statistic far below this is opened as 0.
_LEAST_STATISTIC = 2.0**-20
_FEW_VALUES = 3
_PRIMES = (11, 13, 17, 19, 23, 29, 31)
# The remainders of the last two primes count the different values.
_COUNTING_PRIMES = _PRIMES[-2:]
# Rungs are apart by at least this, in the statistic's root, and by as large a share of that root.
_FINEST_RUNG = 2.0**-9
_RUNG_OF_A_SHORT_LIST = 2.0**-5


class Untested(Enum):
    """Why a column has no rank test."""

    ONE_GROUP = 0
    SMALL_GROUP = 1
    # Under `min_cell` this includes a column that does not vary.
    FEW_VALUES = 2
    CONSTANT = 3
    TOO_MANY_RECORDS = 4


class RankStatistic(NamedTuple):
    """The least and the most that the statistic can be. They are equal unless it is rounded."""

    least: float
    most: float
    dof: int
    is_corrected: bool
    precision: ClassPrecision


class _Histogram(NamedTuple):
    """The groups that have values, by class, and the bounds on their numbers of values."""

    counts: Sealed
    least: Counts
    most: Counts

    @property
    def records(self) -> int:
        return int(self.most.sum())

    @property
    def has_hidden_n(self) -> bool:
        return bool((self.least < self.most).any())


def rank_statistic(
    column: GroupedColumn, found: FoundQuartiles, min_cell: int, correction: bool
) -> Program[RankStatistic | Untested]:
    """Compare the groups that have values, if each of them shows its median."""
    counts = found.counts
    filled = np.flatnonzero(counts.most)
    if len(filled) < 2:
        return Untested.ONE_GROUP
    if any((group, MEDIAN) not in found.quantiles for group in filled.tolist()):
        return Untested.SMALL_GROUP
    if counts.most.sum() > MAX_RECORDS_UNDER_SEAL:
        return Untested.TOO_MANY_RECORDS

    def numbers(site: object) -> tuple[ArrayLike, ArrayLike]:
        own = column.at_site(site)
        return own.values, own.weights

    classes = yield from fine_classes(
        numbers, name=column.name, min_cell=min_cell, centre=_centre(found, column.groups)
    )
    totals = _sum_of_histogram(column, classes)
    yield totals
    (pooled,) = (totals[name] for name in totals.parts)
    histogram = _Histogram(pooled[filled], counts.least[filled], counts.most[filled])
    is_corrected = correction and len(filled) == 2

    stage = Stage()
    is_unchanged = counts.check_unchanged(stage, pooled.sum(axis=1))
    statistic = stage.keep(f"{column.name}:statistic", _statistic(histogram, is_corrected))
    may_open, may_be_fine = _check_values(stage, histogram, min_cell, is_unchanged)
    yield stage
    if not is_unchanged.all_passed:
        raise RecordsChangedError
    if not may_open.all_passed:
        return Untested.FEW_VALUES if min_cell else Untested.CONSTANT

    if histogram.has_hidden_n or not may_be_fine.all_passed:
        least_step = _FINEST_RUNG if may_be_fine.all_passed else _RUNG_OF_A_SHORT_LIST
        least, most = yield from _between_rungs(statistic, histogram, least_step)
    else:
        stage = Stage()
        bits = _BITS_UNDER_MIN_CELL if min_cell else _BITS
        opened = open_significant(stage, statistic[None], bits, _LEAST_STATISTIC, histogram.records)
        yield stage
        least = most = float(opened.values[0])
    return RankStatistic(least, most, len(filled) - 1, is_corrected, classes.precision)


def _centre(found: FoundQuartiles, groups: int) -> float | None:
    """Return where the classes are finest: at the median, or at 0 if many values crowd near it."""
    q1 = found.quantiles.get((groups, Q1))
    if q1 and found.centre and 0 <= q1.least < found.centre / 2:
        return 0.0
    return found.centre


def _sum_of_histogram(column: GroupedColumn, classes: FineClasses) -> Sum:
    name = f"{column.name}:histogram"
    shape = column.groups, classes.size

    def terms(site: object) -> dict[str, ArrayLike]:
        own = column.at_site(site)
        counts = np.zeros(shape, np.int64)
        np.add.at(counts, (own.groups, classes.of(own.values)), own.weights)
        return {name: counts}

    return Sum({name: Part(shape, MAX_RECORDS_PER_CLIENT)}, terms)


def _statistic(histogram: _Histogram, is_corrected: bool) -> Sealed:
    """Return H. It means nothing if all values share one class."""
    counts, least, most = histogram
    records = histogram.records
    n = counts.sum(axis=1)
    pooled = counts.sum(axis=0)
    ranks = 2 * pooled.rearranged(np.cumsum) - pooled - n.sum()
    deviations = (counts @ ranks[:, None])[:, 0]
    if is_corrected:
        signs = at_least(deviations, 0.5, records**2, 0.25)
        # The two deviations are opposites, so at most one is positive.
        deviations = deviations - signs + signs[::-1]
    by_n = reciprocal(n / most, float((least / most).min()), 1) / most
    between = (deviations * deviations * by_n).sum()

    # The sum of squares is least if just one value differs, and greatest without any ties.
    scale = float(records) * records
    squares = (pooled[None] @ (ranks * ranks)[:, None]).sum() / scale
    fewest = int(least.sum())
    by_squares = reciprocal(squares, fewest * (fewest - 1) / scale, records / 3 + 1)
    return between * (n.sum() - 1) / scale * by_squares


def _check_values(
    stage: Stage, histogram: _Histogram, min_cell: int, is_unchanged: Check
) -> tuple[Check, Check]:
    """Check whether the statistic may be opened at all, and then whether finely."""
    counts = histogram.counts
    most_pairs = histogram.records**2

    def reaches(values: Sealed, least: int) -> Sealed:
        return at_least(values, least - 0.5, most_pairs + least, 0.25)

    def is_zero(value: Sealed, gate: Check) -> Check:
        return stage.check(value, -0.5, 0.5, only_if=[gate])

    is_constant = 1 - reaches(_differing_pairs(counts.sum(axis=0)[None]), 1).sum()
    if not min_cell:
        varies = is_zero(is_constant, is_unchanged)
        return varies, varies

    k = least_open_count(min_cell)
    pairs = _differing_pairs(counts)
    # Values that differ from the commonest do so from at most all others. In a small group with
    # few different values, k or more of them can make as few pairs, which only withholds more.
    most_of_a_few = (k - 1) * (counts.sum(axis=1) - k / 2)
    few_differ = reaches(pairs, 1) - reaches(pairs - most_of_a_few, 1)

    cells = counts.rearranged(_by_remainder)
    occupied = reaches(cells[:, -sum(_COUNTING_PRIMES) :].sum(axis=0), 1).sum()
    at_stake = Sealed.of(1.0)
    if not histogram.has_hidden_n:
        at_stake = (reaches(cells, 1) - reaches(cells, k)).sum()

    def has_at_most(values: int) -> Sealed:
        return 1 - at_least(occupied, len(_COUNTING_PRIMES) * values + 0.5, sum(_PRIMES), 0.25)

    faults = is_constant + few_differ.sum() + at_stake * has_at_most(_FEW_VALUES)
    may_open = is_zero(faults, is_unchanged)
    return may_open, is_zero(at_stake * has_at_most(LONGEST_LIST), may_open)


def _differing_pairs(counts: Sealed) -> Sealed:
    """Return for each row of a histogram how many pairs of its values lie in different classes."""
    n = counts.sum(axis=1)
    return (n * n - (counts[:, None, :] @ counts[:, :, None])[:, 0, 0]) / 2


def _by_remainder(counts: Array) -> Array:
    """Add up each row's classes by their remainder, for one prime after another."""
    sums = [counts[:, rest::prime].sum(axis=1) for prime in _PRIMES for rest in range(prime)]
    return np.stack(sums, axis=1)


def _between_rungs(
    statistic: Sealed, histogram: _Histogram, least_step: float
) -> Program[tuple[float, float]]:
    """Open which two rungs the statistic lies between. No statistic reaches the last."""
    rungs = _rungs(histogram.least, least_step)
    stage = Stage()
    is_above = stage.check(
        statistic.broadcast_to(rungs.shape), rungs, histogram.records, axes=1, tolerance=2.0**-30
    )
    yield stage
    ends = [0.0, *rungs.tolist(), float(histogram.records)]
    place = int(is_above.passed.sum())
    return ends[place], ends[place + 1]


def _rungs(n: Counts, least_step: float) -> Public:
    """Return the ladder for groups of at least `n` values."""
    sizes = sorted(n.tolist())
    total = sum(sizes)
    # Moving one rank from one group to another moves the root of H by at most this.
    one_rank = math.sqrt(12 / (total * (total + 1)) * (1 / sizes[0] + 1 / sizes[1]))
    step = max(one_rank, least_step)
    without_overlap = (total**3 - sum(size**3 for size in sizes)) / (total * (total + 1))
    # The last step is left off, for the continuity correction.
    top = math.sqrt(without_overlap) - step
    roots = [step]
    while (following := roots[-1] + max(step, roots[-1] * _FINEST_RUNG)) < top:
        roots.append(following)
    return np.square(roots)
