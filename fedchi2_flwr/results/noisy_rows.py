"""One column's part of a Table 1 under differential privacy, and how it is written.

No noisy number is written like an exact one. It has a ~ before it, and an interval after it::

    sex, n (%)
      F           ~412 (46% [42, 50])
    age, mean     ~54.3 [52.1, 56.4]
      SD          ~9.1 [4.0, 12.3]
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from fedchi2_flwr.render.document import TableRow
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import count_ranges
from fedchi2_flwr.results.table1_rows import SummaryRow

Quantity = Literal["n", "percent", "mean", "sd", "missing", "smd"]

TOO_NOISY = "too noisy"
_MOST_DECIMALS = 18


@dataclass(frozen=True)
class NoisyFigure:
    """A noisy number, and the interval that holds its exact value about 95 times in 100.

    A `group` of None stands for all groups together. An SD that could as well be 0 has no `value`.
    """

    quantity: Quantity
    level: str | None
    group: str | None
    value: float | None
    low: float
    high: float


class Figures:
    """Looks figures up. One that the noise swamps is absent."""

    def __init__(self, figures: Iterable[NoisyFigure]) -> None:
        self._by_key = {(each.quantity, each.group, each.level): each for each in figures}

    def get(
        self, quantity: Quantity, group: str | None = None, level: str | None = None
    ) -> NoisyFigure | None:
        """Return a figure, if there is one."""
        return self._by_key.get((quantity, group, level))

    def value(
        self, quantity: Quantity, group: str | None = None, level: str | None = None
    ) -> float | None:
        """Return a figure's value, if there is one."""
        figure = self.get(quantity, group, level)
        return figure.value if figure else None

    def counts(
        self, quantity: Quantity, groups: Iterable[str | None], level: str | None = None
    ) -> tuple[int, ...]:
        """Return a count in each of these groups. Counts are never absent."""
        return tuple(round(self.value(quantity, group, level) or 0) for group in groups)


@dataclass(frozen=True, kw_only=True)
class NoisyRow(SummaryRow):
    """A row whose numbers are all noisy. What the noise swamps is None.

    Attributes
    ----------
    intervals
        Each of the row's numbers, with its interval.
    swamped
        The groups that have too few records with a value to give percentages or a mean.
    """

    intervals: tuple[NoisyFigure, ...]
    swamped: tuple[str, ...]


def noisy_count(count: int) -> str:
    """Write a noisy count. The table's notes give its margin."""
    return f"~{count:,}"


def printed_rows(
    row: NoisyRow, groups: Sequence[str], adjusted: str, test_columns: int
) -> Iterator[TableRow]:
    """Write a column as rows of the table: overall, in each group, and then its test.

    `test_columns` is how many of the SMD, the p-value and the `adjusted` p-value the table has.
    """
    figures = Figures(row.intervals)
    columns = [None, *groups]
    pvalues = [count_ranges.pvalue(None, row.pvalue, row.at_floor), adjusted]
    if row.pvalue is None and row.swamped:
        pvalues = [TOO_NOISY, TOO_NOISY]
    test = [_with_interval(figures.get("smd"), decimals=2), *pvalues][:test_columns]
    if row.levels is None:
        decimals = _decimals(row)
        means = [_with_interval(figures.get("mean", group), decimals) for group in columns]
        sds = [_with_interval(figures.get("sd", group), decimals) for group in columns]
        yield TableRow(f"{row.name}, mean", [*means, *test])
        yield TableRow("SD", sds, indented=True)
    else:
        yield TableRow(f"{row.name}, n (%)", [*[""] * len(columns), *test])
        for level in row.levels:
            cells = [_count_with_percent(figures, group, level) for group in columns]
            yield TableRow(level, cells, indented=True)
    # Every count is listed. Those that stood out would often be the ones that the noise had raised.
    missing = list(map(noisy_count, figures.counts("missing", columns)))
    yield TableRow("missing", missing, indented=True)


def unrounded_rows(row: NoisyRow, groups: Sequence[str]) -> Iterator[SheetRow]:
    """Return the rows that an exact Table 1 has in a spreadsheet."""
    test = {"test": row.test, "pvalue": row.pvalue, "pvalue_adjusted": row.pvalue_adjusted}
    for level, group, figures in _cells(row, groups):
        values = {name: figure.value if figure else None for name, figure in figures.items()}
        yield {"name": row.name, "level": level, "group": group, **values, **test}


def interval_columns(row: NoisyRow, groups: Sequence[str]) -> Iterator[SheetRow]:
    """Mark each of `unrounded_rows` as noisy, and give the ends of its intervals."""
    for _, _, figures in _cells(row, groups):
        ends: SheetRow = {"noisy": True}
        for name, figure in figures.items():
            ends[f"{name}_low"] = figure.low if figure else None
            ends[f"{name}_high"] = figure.high if figure else None
        yield ends


def _cells(
    row: NoisyRow, groups: Sequence[str]
) -> Iterator[tuple[str | None, str, dict[str, NoisyFigure | None]]]:
    """Yield each level in each group, with its figures by their columns in a spreadsheet."""
    figures = Figures(row.intervals)
    for level, group in product(row.levels or [None], groups):
        by_column = {
            "n": figures.get("n", group, level),
            "percent": figures.get("percent", group, level),
            "mean": figures.get("mean", group),
            "sd": figures.get("sd", group),
            "missing": figures.get("missing", group),
            "smd": figures.get("smd"),
        }
        yield level, group, by_column


def _count_with_percent(figures: Figures, group: str | None, level: str) -> str:
    (count,) = figures.counts("n", [group], level)
    percent = figures.get("percent", group, level)
    if percent is None:
        return f"{noisy_count(count)} ({TOO_NOISY})"
    decimals = 0 if percent.high - percent.low >= 2 else 1
    return f"{noisy_count(count)} ({percent.value:.{decimals}f}% {_interval(percent, decimals)})"


def _with_interval(figure: NoisyFigure | None, decimals: int) -> str:
    if figure is None:
        return TOO_NOISY
    if figure.value is None:
        return _interval(figure, decimals)
    return f"~{figure.value:z,.{decimals}f} {_interval(figure, decimals)}"


def _interval(figure: NoisyFigure, decimals: int) -> str:
    low = count_ranges.rounded_down(figure.low, decimals)
    high = count_ranges.rounded_up(figure.high, decimals)
    return f"[{low}, {high}]"


def _decimals(row: NoisyRow) -> int:
    """Show two digits of the most that any SD can be, and at least one decimal below 100."""
    sd = max((figure.high for figure in row.intervals if figure.quantity == "sd"), default=0)
    if not sd:
        return 1
    for_two_digits = 1 - math.floor(math.log10(sd))
    return min(max(for_two_digits, 1 if sd < 100 else 0), _MOST_DECIMALS)
