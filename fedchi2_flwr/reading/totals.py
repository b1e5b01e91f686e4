"""Rows of totals, which would count records twice, and footers.

In a file of counts, totals are found by their arithmetic, whatever their label or language::

    Refused until --totals is given      Read: a 2:1:1 trial
    arm,outcome,n                        arm,outcome,n
    a,ill,30                             a,ill,30
    a,well,70                            a,well,70
    b,ill,31                             b,ill,31
    b,well,69                            b,well,69
    Gesamt,ill,61                        c,ill,62
    Gesamt,well,139                      c,well,138

On the left, one level is the sum of the others in each outcome. A real level of that size would fit
so closely about once in 1,200 times. On the right it is nearly as close, but short in one outcome
by what it has over in the other. A total may exceed its parts, and is seldom short of them.

A file of records has no such arithmetic. There, `odd_row` looks for a footer, and `row_of_sums`
for a last row that adds up a column of measurements.
"""

import math
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.reading.count_column import weighted
from fedchi2_flwr.reading.records import Column, Records, TotalLabel, unreadable
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.lookalikes import MISSING_WORDS, TOTAL_WORDS

if TYPE_CHECKING:
    import polars as pl

_MOST_FOOTERS = 3
# Among fewer records, any row may be unlike all others.
_FEWEST_RECORDS = 20
_ROUNDING_OF_A_SUM = 1e-6

# A total and two parts.
_FEWEST_LEVELS = 3
# These three bound the time that the search takes.
_MOST_LEVELS = 400
_MOST_GROUPS = 1000
_LONGEST_SUBTOTAL = 30
# A total may include records that have no row, or be rounded.
_SLACK_RECORDS = 3
_SLACK_SHARE = 0.05
# The arithmetic is sure if a real level with half the records would fit it less often than this.
_CHANCE = 0.02
# The approximation in `_fit` exceeds 1 for small counts, and is capped here.
_MOST_CHANCE_PER_GROUP = 0.7


class _Certainty(Enum):
    NO_TOTAL = auto()
    POSSIBLE = auto()
    SURE = auto()


class _SumFit(NamedTuple):
    """How well one level's counts equal the sums of other levels."""

    # How likely a real level is to fit so closely, or infinity if this one does not fit.
    chance: float
    is_never_short: bool

    @property
    def holds(self) -> bool:
        return self.chance < math.inf


_NO_FIT = _SumFit(math.inf, is_never_short=False)


def without_totals(records: Records, labels: Collection[str], weight: str | None) -> Records:
    """Leave out the rows with one of the `labels` that the operator gave with `--totals`.

    `weight` names the column of counts, if any. Rows that cannot be totals or footers are refused,
    since real records would vanish without being reported as left out.
    """
    if not labels:
        return records
    named = set(map(canonical, labels))
    is_total = np.zeros(len(records.weights), bool)
    for column in records.all_columns:
        if canonical(column.name) != canonical(weight or ""):
            for label in named:
                is_total |= column.cells.has_label(label)
    rows = int(records.weights[is_total].sum())
    if weight and rows and _are_too_low(records, is_total, weight):
        raise unreadable(
            records.origin,
            "--totals names rows whose counts are too low to be totals of the others. If they are "
            "no records, list their label under the column's `missing`",
        )
    if not weight and rows > _MOST_FOOTERS:
        raise unreadable(
            records.origin,
            f"--totals would leave out {rows:,} rows, which are too many for footers. If they are "
            "no records, list their label under the column's `missing`",
        )
    return records.where(~is_total)


def odd_row(records: Records) -> tuple[str, ...]:
    """Return the values of a row that may be a footer in a file of records, or else ().

    It is the one row that has the only unique value of every column::

        A data issue                None: "no" is an ordinary answer
        sex,smokes                  sex,smokes
        f,no                        f,no
        ... 40 records in all       ... 40 records in all
        Gesamt,40                   other,no
    """
    if len(records.columns) < 2 or records.weights.sum() < _FEWEST_RECORDS:
        return ()
    rows = set()
    for column in records.columns:
        # With so many values, as measurements have, several must be unique.
        if 2 * column.cells.count_distinct() > records.weights.sum() + 1:
            return ()
        records_with_value = np.bincount(column.codes, records.weights)
        unique_rows = np.flatnonzero(records_with_value[column.codes] == 1)
        if len(unique_rows) != 1:
            return ()
        rows.add(int(unique_rows[0]))
    if len(rows) != 1:
        return ()
    (row,) = rows
    values = tuple(str(column.values[column.codes[row]]) for column in records.columns)
    is_filled = all(canonical(value) not in {"", *MISSING_WORDS} for value in values)
    return values if is_filled else ()


def row_of_sums(records: Records) -> tuple[str, ...]:
    """Return the last row's number, if it is the sum of many above it, or else ()."""
    for column in records.columns:
        cells = column.text if column.stored is None else column.stored
        if len(cells) <= _FEWEST_RECORDS or (last := _as_numbers(cells[-1:])[0]) is None:
            continue
        # Most last rows are ruled out by the first few, which spares parsing a long column.
        if (_as_numbers(cells[:_FEWEST_RECORDS]) >= last).any():
            continue
        above = _as_numbers(cells[:-1])
        is_the_sum = math.isclose(above.sum(), last, rel_tol=_ROUNDING_OF_A_SUM)
        if is_the_sum and (above > 0).sum() >= _FEWEST_RECORDS:
            return (f"{last:.15g}",)
    return ()


def _as_numbers(cells: "pl.Series") -> "pl.Series":
    return cells.cast(float, strict=False)


def total_labels(records: Records) -> list[TotalLabel]:
    """Find the labels that seem to mark totals, in records that were weighted by their counts."""
    return [*_single_rows_of_totals(records), *_levels_of_totals(records)]


def _are_too_low(records: Records, is_total: NDArray[np.bool_], weight: str) -> bool:
    try:
        in_totals = weighted(records.where(is_total), weight).weights.sum()
        in_the_rest = weighted(records.where(~is_total), weight).weights.sum()
    except InputError:
        # A footer need not hold a number, and the other rows are checked later.
        return False
    return bool(0 < in_totals < in_the_rest / 2)


def _single_rows_of_totals(records: Records) -> Iterator[TotalLabel]:
    """Find totals whose label is in one row only, such as "Gesamt,Gesamt,200" or "a,Sum a,100".

    Such a row may sum all ordinary rows, or those between it and the nearest row of its kind.
    """
    candidates = _rows_with_a_unique_label(records)
    rows = sorted(candidates)
    ordinary = records.weights.copy()
    ordinary[rows] = 0

    # For each row that is some sum, whether it is the grand total, to within a few records.
    sums: dict[int, bool] = {}
    bounds = [-1, *rows, len(ordinary)]
    for previous, row, following in zip(bounds, rows, bounds[2:], strict=False):
        count = int(records.weights[row])
        above = ordinary[previous + 1 : row]
        below = ordinary[row + 1 : following]
        if _is_sum_of(count, ordinary):
            sums[row] = 0 <= count - int(ordinary.sum()) <= _SLACK_RECORDS
        elif _is_sum_of(count, above) or _is_sum_of(count, below):
            sums[row] = False

    most_are_sums = len(sums) > max(1, len(rows) / 2)
    for row, is_grand_total in sums.items():
        column = candidates[row]
        label = str(column.values[column.codes[row]])
        # A real level has a single row too if its other cells are empty. So it takes more: a
        # second unique label in the row, a word such as "total", or other rows that are sums.
        unique_labels = sum(_has_unique_value(other, row) for other in records.all_columns)
        if unique_labels > 1 or canonical(label) in TOTAL_WORDS or len(sums) > 1:
            yield TotalLabel(column.name, label, is_sure=is_grand_total or most_are_sums)


def _rows_with_a_unique_label(records: Records) -> dict[int, Column]:
    """Return each such row with the first column in which it has one."""
    rows: dict[int, Column] = {}
    if len(records.all_columns) < 2:
        return rows
    for column in records.all_columns:
        is_unique = np.bincount(column.codes)[column.codes] == 1
        # Where half the labels are unique, being so means nothing.
        if 2 * is_unique.sum() < len(is_unique):
            for row in np.flatnonzero(is_unique).tolist():
                rows.setdefault(row, column)
    return rows


def _has_unique_value(column: Column, row: int) -> bool:
    return bool((column.codes == column.codes[row]).sum() == 1)


def _is_sum_of(count: int, parts: NDArray[np.int64]) -> bool:
    slack = max(_SLACK_RECORDS, _SLACK_SHARE * count)
    # Beside a count of 9 or less, the slack is so wide that a fit means nothing.
    is_large_enough = slack < count / 3
    has_parts = np.count_nonzero(parts) > 1
    return bool(is_large_enough and has_parts and abs(count - int(parts.sum())) <= slack)


def _levels_of_totals(records: Records) -> Iterator[TotalLabel]:
    """Find totals that are a level of one column, with a row in each group of the others."""
    for column in records.all_columns:
        if not _FEWEST_LEVELS <= column.cells.count_distinct() <= _MOST_LEVELS:
            continue
        tables = [
            _running_sums(records, column, other)
            for other in records.all_columns
            if other is not column and 1 < other.cells.count_distinct() <= _MOST_GROUPS
        ]
        if not tables:
            tables = [_running_sums(records, column, None)]
        for level, label in enumerate(map(str, column.values)):
            certainty = _certainty(tables, level, is_named=canonical(label) in TOTAL_WORDS)
            if certainty is not _Certainty.NO_TOTAL:
                yield TotalLabel(column.name, label, is_sure=certainty is _Certainty.SURE)


def _running_sums(records: Records, column: Column, other: Column | None) -> Reals:
    """Cross the levels of `column` with the groups of `other`, and accumulate over the levels.

    Row i holds the sum of the first i levels, in the order of the file. So the sum of any run of
    levels is the difference of two rows.
    """
    group_count = len(other.values) if other else 1
    groups = other.codes if other else np.zeros_like(column.codes)
    table = np.zeros((len(column.values) + 1, group_count))
    np.add.at(table, (column.codes + 1, groups), records.weights)
    return table.cumsum(axis=0)


def _certainty(tables: list[Reals], level: int, is_named: bool) -> _Certainty:
    """Judge whether a level is a total or a subtotal. It `is_named` if its label says "total"."""
    levels = len(tables[0]) - 1
    groups = max(table.shape[1] for table in tables)
    is_last = level == levels - 1
    fit = _fit(tables, level, 0, levels)
    if fit.holds:
        if is_named:
            return _Certainty.SURE
        if groups == 1:
            # One sum alone says little: 50, 25 and 25 are an ordinary histogram.
            if not (is_last and fit.is_never_short):
                return _Certainty.NO_TOTAL
            return _Certainty.SURE if fit.chance < _CHANCE * levels / 2 else _Certainty.POSSIBLE
        # In a 2:1:1 trial, one arm is short in one outcome by what it has over in the other.
        if fit.chance < _CHANCE and (fit.is_never_short or groups > 2):
            return _Certainty.SURE
        if fit.is_never_short and (level == 0 or is_last):
            return _Certainty.POSSIBLE
    if groups > 1 and _is_subtotal(tables, level, levels):
        return _Certainty.SURE
    return _Certainty.NO_TOTAL


def _is_subtotal(tables: list[Reals], level: int, levels: int) -> bool:
    """Say whether a level is the sum of some levels directly before it, or directly after it."""
    # Many runs of levels are tried, so the fit must be closer than for the total of all.
    threshold = _CHANCE / (2 * levels)
    for parts in range(2, min(levels - 1, _LONGEST_SUBTOTAL + 1)):
        for start, end in ((level - parts, level + 1), (level, level + parts + 1)):
            if start >= 0 and end <= levels and _fit(tables, level, start, end).chance < threshold:
                return True
    return False


def _fit(tables: list[Reals], level: int, start: int, end: int) -> _SumFit:
    """Compare a level with the sum of the other levels in range(start, end), in every group.

    If both were independent Poisson counts with mean m, their difference would be about normal with
    variance 2m. So it would lie within ±d with a chance of about (2d + 1) / √(4πm). The groups'
    chances multiply, and the table with the least product counts.
    """
    chance = math.inf
    is_never_short = True
    for table in tables:
        own = table[level + 1] - table[level]
        others = table[end] - table[start] - own
        if abs(own.sum() - others.sum()) > own.sum() / 2 + _SLACK_RECORDS:
            return _NO_FIT
        # A file need not have the total, or the parts, in every group.
        has_both = (own > 0) & (others > 0)
        excess = (own - others)[has_both]
        own = own[has_both]
        if (abs(excess) > np.maximum(_SLACK_RECORDS, _SLACK_SHARE * own)).any():
            return _NO_FIT
        if has_both.any():
            by_group = (2 * abs(excess) + 1) / np.sqrt(4 * math.pi * own)
            chance = min(chance, float(np.minimum(by_group, _MOST_CHANCE_PER_GROUP).prod()))
            is_never_short &= bool((excess >= 0).all())
    return _SumFit(chance, is_never_short)
