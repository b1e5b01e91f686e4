"""The Kruskal–Wallis statistic from a sealed histogram. For two groups it is Wilcoxon's z².

Theory of operation
-------------------
Let h[g, c] be group g's values in class c, and t[c] those of all N. The values below a class, less
those above it, are r[c] = 2 (midrank - (N + 1) / 2). With D = h r,

    H = (N - 1) Σ D[g]² / n[g]  /  Σ t[c] r[c]²

which is corrected for ties. The continuity correction of two groups takes 1 off each |D|.

Different values can share a class. Each such pair across two groups moves their D by 1, one way or
the other. So the keepers work out the least and the most that H can be, and open those.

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

The continuity correction is always made. It is half a rank, so an answer without it would split the
space between two rungs.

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
from fedchi2_flwr.releases.summands.ordered.fine_classes import fine_classes
from fedchi2_flwr.releases.summands.ordered.quantile_search import (
    MEDIAN,
    Q1,
    QUARTERS,
    FoundQuartiles,
    RecordsChangedError,
)
from fedchi2_flwr.releases.summands.ordered.rank_classes import (
    RankClasses,
    UnorderedPairs,
    within_room,
)
from fedchi2_flwr.releases.summands.ordered.value_counts import GroupedColumn
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.routines import at_least, open_significant, reciprocal
from fedchi2_flwr.secagg.calculator.sealed_array import Array, Public, Sealed, stack
from fedchi2_flwr.stats.tables import Counts

SUMS = 2

_BITS_UNDER_MIN_CELL = 13
_BITS = 32
# A statistic far below this is opened as 0.
_LEAST_STATISTIC = 2.0**-20
_MOST_OF_A_FINGERPRINT_SUM = 2.0**60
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
    """The least and the most that the statistic can be. They are equal if it is exact."""

    least: float
    most: float
    dof: int
    is_corrected: bool
    # Whether the two were opened apart, which only different values in one class bring about.
    has_close_values: bool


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

    centre = _centre(found, column.groups)
    cuts = [*column.ends, *_likely_ties(found)]
    fine = yield from fine_classes(
        numbers, name=column.name, min_cell=min_cell, centre=centre, cuts=cuts
    )
    classes = RankClasses(
        within_room(fine, cuts, column.most_classes),
        _pooled_quartiles(found, column.groups),
        int(counts.most.sum()),
        column.most_classes,
    )
    totals = _sum_of_histogram(column, classes)
    yield totals
    pooled = totals[f"{column.name}:histogram"]
    histogram = _Histogram(pooled[filled], counts.least[filled], counts.most[filled])
    unordered = UnorderedPairs(Sealed.of(np.zeros(len(filled))), Sealed.of(0.0))
    if len(classes.wide):
        unordered = classes.unordered_pairs(histogram.counts, totals[f"{column.name}:fingerprints"])
    is_corrected = (correction or min_cell > 0) and len(filled) == 2

    stage = Stage()
    is_unchanged = counts.check_unchanged(stage, pooled.sum(axis=1))
    ends = stage.keep(f"{column.name}:statistic", _ends(histogram, unordered, is_corrected))
    may_open, may_be_fine = _check_values(stage, histogram, min_cell, is_unchanged)
    yield stage
    if not is_unchanged.all_passed:
        raise RecordsChangedError
    if not may_open.all_passed:
        return Untested.FEW_VALUES if min_cell else Untested.CONSTANT

    if histogram.has_hidden_n or not may_be_fine.all_passed:
        least_step = _FINEST_RUNG if may_be_fine.all_passed else _RUNG_OF_A_SHORT_LIST
        least, most, differ = yield from _between_rungs(ends, histogram, least_step)
    else:
        least, most, differ = yield from _to_significant_bits(ends, histogram, min_cell)
    return RankStatistic(least, most, len(filled) - 1, is_corrected, differ)


def _centre(found: FoundQuartiles, groups: int) -> float | None:
    """Return where the classes are finest: at the median, or at 0 if many values crowd near it."""
    q1 = found.quantiles.get((groups, Q1))
    if q1 and found.centre and 0 <= q1.least < found.centre / 2:
        return 0.0
    return found.centre


def _likely_ties(found: FoundQuartiles) -> list[float]:
    """Return the opened quartiles. A value that many share, as a detection limit, is often one."""
    return [each.least for each in found.quantiles.values() if each.least == each.most]


def _pooled_quartiles(found: FoundQuartiles, groups: int) -> tuple[float, float, float] | None:
    if any((groups, quarter) not in found.quantiles for quarter in QUARTERS):
        return None
    q1, median, q3 = (found.quantiles[groups, quarter].least for quarter in QUARTERS)
    return q1, median, q3


def _sum_of_histogram(column: GroupedColumn, classes: RankClasses) -> Sum:
    histogram, fingerprints = f"{column.name}:histogram", f"{column.name}:fingerprints"
    parts = {histogram: Part((column.groups, classes.size), MAX_RECORDS_PER_CLIENT)}
    if len(classes.wide):
        parts[fingerprints] = Part((2, len(classes.wide)), _MOST_OF_A_FINGERPRINT_SUM)

    def terms(site: object) -> dict[str, ArrayLike]:
        own = column.at_site(site)
        found = {histogram: classes.histogram(own), fingerprints: classes.fingerprint_sums(own)}
        return {name: found[name] for name in parts}

    return Sum(parts, terms)


def _ends(histogram: _Histogram, unordered: UnorderedPairs, is_corrected: bool) -> Sealed:
    """Return the least and the most that H can be. They mean nothing if there is just one class."""
    counts, least, most = histogram
    records = histogram.records
    n = counts.sum(axis=1)
    pooled = counts.sum(axis=0)
    ranks = 2 * pooled.rearranged(np.cumsum) - pooled - n.sum()

    def positive_part(values: Sealed) -> Sealed:
        return values * at_least(values, 0.5, 2 * records**2, 0.25)

    deviations = (counts @ ranks[:, None])[:, 0]
    distances = 2 * positive_part(deviations) - deviations
    if is_corrected:
        distances = distances - 1
    distances = positive_part(stack([distances - unordered.across, distances + unordered.across]))
    by_n = reciprocal(n / most, float((least / most).min()), 1) / most
    between = (distances * distances * by_n).sum(axis=1)

    # To order a class of t adds (t³ - t) / 3 to the sum of squares, or 2 (t + 1) / 3 for each pair.
    as_tied = (pooled[None] @ (ranks * ranks)[:, None]).sum()
    as_ordered = as_tied + unordered.in_all * (n.sum() + 1) * (2 / 3)
    # That sum is least if just one value differs. Neither of its two terms exceeds N³ / 3.
    scale = float(records) * records
    fewest = int(least.sum())
    by_squares = reciprocal(
        stack([as_ordered, as_tied]) / scale, fewest * (fewest - 1) / scale, 2 * records / 3 + 1
    )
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


def _to_significant_bits(
    ends: Sealed, histogram: _Histogram, min_cell: int
) -> Program[tuple[float, float, bool]]:
    """Open both ends, and say if they differ. Under `min_cell`, move them out by the rounding."""
    bits = _BITS_UNDER_MIN_CELL if min_cell else _BITS
    stage = Stage()
    opened = open_significant(stage, ends, bits, _LEAST_STATISTIC, histogram.records)
    yield stage
    # No statistic reaches the number of records. An upper end far beyond that stays sealed.
    least, most = np.fmin(opened.values, histogram.records).tolist()
    if not min_cell:
        return least, most, least < most
    error = 2.0**-bits
    return least * (1 - error), max(most * (1 + error), _LEAST_STATISTIC * error), least < most


def _between_rungs(
    ends: Sealed, histogram: _Histogram, least_step: float
) -> Program[tuple[float, float, bool]]:
    """Open which rungs the two ends lie between, and say if those differ. None reaches the last."""
    rungs = _rungs(histogram.least, least_step)
    stage = Stage()
    repeated = ends[:, None].broadcast_to((2, len(rungs)))
    is_below = stage.check(repeated, -1, rungs, axes=2, tolerance=2.0**-30)
    yield stage
    ladder = [0.0, *rungs.tolist(), float(histogram.records)]
    lower, upper = (~is_below.passed).sum(axis=1).tolist()
    return ladder[lower], ladder[upper + 1], lower < upper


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
