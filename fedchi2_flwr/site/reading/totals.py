"""Rows of totals in a file of counts, found by their arithmetic."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.reading.records import Column, Records
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.lookalikes import TOTAL_WORDS

_MOST_LEVELS = 400
_MOST_GROUPS = 1000
_LONGEST_SUBTOTAL = 30
# A total may include records that have no row, or be rounded.
_SLACK_RECORDS, _SLACK_SHARE = 3, 0.05
# The arithmetic is sure if a real level with half the records would fit it less often than this.
_CHANCE = 0.02


class Total(NamedTuple):
    column: Column
    label: str
    is_sure: bool


def totals_in(records: Records, dimensions: Collection[Column]) -> Iterator[Total]:
    for column in dimensions:
        size = len(column.values)
        if not 3 <= size <= _MOST_LEVELS:
            continue
        others = [o for o in dimensions if o is not column and 1 < len(o.values) <= _MOST_GROUPS]
        tables = [_table(records, column, other) for other in others]
        tables = tables or [_table(records, column, None)]
        for level, label in enumerate(column.values):
            if (is_sure := _verdict(tables, level, canonical(label) in TOTAL_WORDS)) is not None:
                yield Total(column, label, is_sure)


def _table(records: Records, column: Column, other: Column | None) -> Reals:
    """Return running sums over the levels, which stand in the order of the file."""
    table = np.zeros((len(column.values) + 1, len(other.values) if other else 1))
    groups = other.codes if other else np.zeros_like(column.codes)
    np.add.at(table, (column.codes + 1, groups), records.weights)
    return table.cumsum(axis=0)


def _verdict(tables: list[Reals], level: int, is_named: bool) -> bool | None:
    size = len(tables[0]) - 1
    is_outermost = level in (0, size - 1)
    chance, is_never_short = _fit(tables, level, 0, size)
    # One sum alone says little: 50, 25 and 25 are an ordinary histogram.
    is_one_sum = max(table.shape[1] for table in tables) == 1
    if is_one_sum and chance < math.inf and not is_named:
        return chance < _CHANCE * size / 2 if level == size - 1 and is_never_short else None
    if chance < _CHANCE or (is_named and chance < math.inf):
        return True
    if chance < math.inf and is_outermost and is_never_short:
        return False
    # A subtotal stands before or after its parts. Many runs are tried, so it must fit better.
    reach = range(2, min(size - 1, _LONGEST_SUBTOTAL + 1))
    runs = [(level - n, level + 1) for n in reach] + [(level, level + n + 1) for n in reach]
    fits = (_fit(tables, level, *run)[0] for run in runs if run[0] >= 0 and run[1] <= size)
    return True if not is_one_sum and min(fits, default=1) < _CHANCE / (2 * size) else None


def _fit(tables: list[Reals], level: int, start: int, end: int) -> tuple[float, bool]:
    """Return how likely so close a fit is by chance, or infinity, and whether none falls short."""
    chance, is_never_short = math.inf, True
    for table in tables:
        own = table[level + 1] - table[level]
        rest = table[end] - table[start] - own
        if abs(own.sum() - rest.sum()) > own.sum() / 2 + _SLACK_RECORDS:
            return math.inf, False
        used = (own > 0) & (rest > 0)
        excess, own = (own - rest)[used], own[used]
        if (abs(excess) > np.maximum(_SLACK_RECORDS, _SLACK_SHARE * own)).any():
            return math.inf, False
        if used.any():
            chances = np.minimum((2 * abs(excess) + 1) / np.sqrt(4 * math.pi * own), 0.7)
            chance = min(chance, float(chances.prod()))
            is_never_short &= bool((excess >= 0).all())
    return chance, is_never_short
