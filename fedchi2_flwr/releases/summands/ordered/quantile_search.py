"""A column's quartiles, by group and overall, from a search that opens only their own digits.

Theory of operation
-------------------
Each number of seven significant digits has a whole *key*, in the same order. All keys begin as one
stretch. In each of four passes, the sites count their values up to each of 160 cuts in the stretch,
and the keepers open for each cut only whether the total has reached the wanted rank. The verdicts
turn from no to yes once, which gives the next stretch. So all of them follow from the answer.

R's type 2 takes the mean of the values at ranks ⌈np⌉ and ⌊np⌋ + 1, which are one rank unless np is
whole. With p = q / 4, a count C has reached the first if 4C - qn ≥ 0, and the second if
4C - qn ≥ 1. So n can stay sealed.

Where n is hidden
-----------------
A median of 54.5 years shows that n is even, and a quartile of 47.5 that 4 divides it. That would
single out one of the candidates for n. So two neighbouring values are found, whatever n is. The
quantile is either their mean, or the one that lies further out::

    quantile    ranks                   the true one is
    Q1, median  ⌈np⌉ and the next       the first, or their mean
    Q3          ⌊np⌋ and the next       their mean, or the second

Under `min_cell`, each value that is found has k others on each side, for every candidate n.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.summands.ordered.value_counts import (
    CountsInSum,
    GroupedColumn,
    GroupedValues,
    ValueCounts,
)
from fedchi2_flwr.secagg.calculator.program import Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Public, Sealed, concatenate
from fedchi2_flwr.stats.tables import Counts

DIGITS = 7
PASSES = 4
CUTS = 160
Q1, MEDIAN, Q3 = QUARTERS = 1, 2, 3

_LEAST_MANTISSA = 10 ** (DIGITS - 1)
_KEYS_IN_A_DECADE = 9 * _LEAST_MANTISSA
# Key 0 stands for 0, and key 1 for 10^-18. The keys reach beyond ±10^18.
_LEAST_EXPONENT = -18
_FIRST_KEY = -(CUTS**PASSES) // 2
# The last digit's worth in each decade. Parsing gives every machine the same bits.
_UNITS = np.array(
    [
        float(f"1e{_LEAST_EXPONENT + decade - (DIGITS - 1)}")
        for decade in range(-_FIRST_KEY // _KEYS_IN_A_DECADE + 1)
    ]
)


class Quantile(NamedTuple):
    """The least and the most that a quantile can be, each to within `rounding`."""

    least: float
    most: float
    rounding: float


class FoundQuartiles(NamedTuple):
    """What the search ends with."""

    counts: ValueCounts
    # By group and quarter, those that may be shown. One group past the last stands for all.
    quantiles: dict[tuple[int, int], Quantile]
    # One of the values in the middle of all groups, if their median may be shown.
    centre: float | None


class RecordsChangedError(Exception):
    """Some site's records changed between two sums. It never leaves the program."""


class _Rank(NamedTuple):
    """The least count C of a group's values for which 4C - `quarter` n ≥ `excess`."""

    group: int
    quarter: int
    excess: int

    def among(self, n: int) -> int:
        return -(-(self.quarter * n + self.excess) // 4)


class _Stretch(NamedTuple):
    """The keys from `start` on, among which one of a group's ranks lies."""

    group: int
    start: int


def quartiles(column: GroupedColumn, min_cell: int, sites: int) -> Program[FoundQuartiles | None]:
    """Find the quartiles that may be shown, or end with None if some group is small."""
    width = CUTS ** (PASSES - 1)
    stretches = [_Stretch(group, _FIRST_KEY) for group in range(column.groups + 1)]
    counting = CountsInSum(column, min_cell, sites)
    totals = _sum_of_pass(column, stretches, width, counting)
    yield totals
    counts = yield from counting.opened(totals)
    if counts is None:
        return None

    pairs = dict(_pairs_of_ranks(counts, min_cell))
    starts = {rank: _FIRST_KEY for pair in pairs.values() for rank in pair}
    while starts:
        starts = yield from _narrowed(starts, stretches, width, totals, column, counts)
        width //= CUTS
        if not width:
            break
        stretches = sorted({_Stretch(rank.group, start) for rank, start in starts.items()})
        totals = _sum_of_pass(column, stretches, width)
        yield totals

    is_hidden = np.append(counts.is_hidden, counts.is_hidden.any())
    quantiles = {
        (group, quarter): _quantile(starts[lower], starts[upper], quarter, is_hidden[group])
        for (group, quarter), (lower, upper) in pairs.items()
    }
    middle = pairs.get((column.groups, MEDIAN))
    centre = float(_value(starts[middle[0]])) if middle else None
    return FoundQuartiles(counts, quantiles, centre)


def least_n(quarter: int, min_cell: int) -> int:
    """Return from how many values on a quantile is shown. A hidden n takes one more for a median.

    >>> least_n(MEDIAN, 5), least_n(Q1, 5)
    (11, 21)
    """
    return (2 if quarter == MEDIAN else 4) * least_open_count(min_cell) + 1


def _pairs_of_ranks(
    counts: ValueCounts, min_cell: int
) -> Iterator[tuple[tuple[int, int], tuple[_Rank, _Rank]]]:
    """Yield the two ranks of each quantile that may be shown, by its group and quarter."""
    on_each_side = least_open_count(min_cell) if min_cell else 0
    bounds = list(zip(counts.least.tolist(), counts.most.tolist(), strict=True))
    # Beside the other groups' quantiles, those of all would show where a few values lie.
    if not any(least == 0 < most for least, most in bounds):
        bounds.append((int(counts.least.sum()), int(counts.most.sum())))
    for group, (least, most) in enumerate(bounds):
        for quarter in QUARTERS:
            if least < most:
                excesses = (-3, 1) if quarter == Q3 else (0, 4)
            else:
                excesses = (0, 0) if quarter * least % 4 else (0, 1)
            lower, upper = (_Rank(group, quarter, excess) for excess in excesses)
            # Neither side loses a value as n grows, so the least candidate decides.
            if min(lower.among(least) - 1, least - upper.among(least)) >= on_each_side:
                yield (group, quarter), (lower, upper)


def _sum_of_pass(
    column: GroupedColumn,
    stretches: Sequence[_Stretch],
    width: int,
    counting: CountsInSum | None = None,
) -> Sum:
    """Ask for the values up to each cut of each stretch. The cuts are `width` keys apart."""
    parts = {
        f"{column.name}:up to cuts": Part((len(stretches), CUTS), MAX_RECORDS_PER_CLIENT),
        f"{column.name}:recounted": Part((column.groups,), MAX_RECORDS_PER_CLIENT),
    }

    def terms(site: object) -> dict[str, ArrayLike]:
        own = column.at_site(site)
        found: dict[str, ArrayLike] = dict(
            zip(parts, (_counts_up_to_cuts(own, stretches, width), own.n), strict=True)
        )
        return found | counting.terms(own) if counting else found

    return Sum(parts | counting.parts if counting else parts, terms)


def _counts_up_to_cuts(own: GroupedValues, stretches: Sequence[_Stretch], width: int) -> Counts:
    order = np.argsort(own.values)
    values, groups, weights = own.values[order], own.groups[order], own.weights[order]
    rows = []
    for group, start in stretches:
        is_member = (groups == group) | (group == len(own.sizes))
        running = np.append(0, np.cumsum(weights[is_member]))
        cuts = _upper_edges(start + width * np.arange(1, CUTS + 1) - 1)
        rows.append(running[np.searchsorted(values[is_member], cuts, side="right")])
    return np.array(rows)


def _narrowed(
    starts: dict[_Rank, int],
    stretches: Sequence[_Stretch],
    width: int,
    totals: Sum,
    column: GroupedColumn,
    counts: ValueCounts,
) -> Program[dict[_Rank, int]]:
    """Open which cut each rank is first reached at, and return where its next stretch starts."""
    places = [stretches.index(_Stretch(rank.group, start)) for rank, start in starts.items()]
    groups, quarters, excesses = np.array(list(starts)).T
    wanted = _with_total(counts.sealed)[groups] * quarters + excesses
    surplus = 4 * totals[f"{column.name}:up to cuts"][places] - wanted[:, None]

    stage = Stage()
    is_unchanged = counts.check_unchanged(stage, totals[f"{column.name}:recounted"])
    most = 4 * int(counts.most.sum()) + 3.5
    is_reached = stage.check(surplus, -0.5, most, axes=2, tolerance=0.25, only_if=[is_unchanged])
    yield stage
    if not is_reached.passed[:, -1].all():
        raise RecordsChangedError
    steps = np.argmax(is_reached.passed, axis=1).tolist()
    return {rank: starts[rank] + step * width for rank, step in zip(starts, steps, strict=True)}


def _with_total(n: Sealed) -> Sealed:
    return concatenate([n, n.sum()[None]])


def _quantile(lower_key: int, upper_key: int, quarter: int, has_hidden_n: bool) -> Quantile:
    lower, upper = _value(lower_key), _value(upper_key)
    least = most = (lower + upper) / 2
    if has_hidden_n and quarter == Q3:
        most = upper
    elif has_hidden_n:
        least = lower
    furthest = max(abs(lower_key), abs(upper_key))
    rounding = _UNITS[(furthest - 1) // _KEYS_IN_A_DECADE] if furthest else 0.0
    return Quantile(float(least), float(most), max(float(rounding), 10.0**_LEAST_EXPONENT) / 2)


def _value(key: int) -> Fraction:
    """Return the number that a key stands for.

    >>> [float(_value(key)) for key in (0, 1, 162_000_001, 162_000_002, -171_000_000)]
    [0.0, 1e-18, 1.0, 1.000001, -9.999999]
    """
    if not key:
        return Fraction(0)
    decade, rest = divmod(abs(key) - 1, _KEYS_IN_A_DECADE)
    size = Fraction(f"{_LEAST_MANTISSA + rest}e{_LEAST_EXPONENT + decade - (DIGITS - 1)}")
    return size if key > 0 else -size


def _upper_edges(keys: Counts) -> Public:
    """Return the greatest number that is rounded to each key's."""
    # A negative key ends where the positive key before its opposite ends, mirrored.
    mirrored = np.where(keys < 0, -keys - 1, keys)
    decades, rests = np.divmod(np.maximum(mirrored - 1, 0), _KEYS_IN_A_DECADE)
    mantissas = np.where(mirrored > 0, _LEAST_MANTISSA + rests + 0.5, _LEAST_MANTISSA / 2)
    return np.asarray(np.where(keys < 0, -1, 1) * mantissas * _UNITS[decades])
