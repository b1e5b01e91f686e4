"""One column's part of a Table 1: its numbers, and how they are written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np

from fedchi2_flwr.render.document import TableRow
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import count_ranges, phrases
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.stats import count_bounds, fdr
from fedchi2_flwr.stats.count_bounds import Bounds

_MOST_DECIMALS = 18
# The significant digits to which quartiles are found.
QUARTILE_DIGITS = 7

_Test = Literal[
    "chi-squared",
    "welch-t",
    "welch-anova",
    "wilcoxon",
    "kruskal-wallis",
    "noisy-chi-squared",
    "noisy-means",
]
_Span = tuple[float, float]
_Row = TypeVar("_Row", bound="SummaryRow")


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """One column: its `levels` and `counts`, or its `n`, `mean` and `sd` in each group.

    What is hidden is None, and so are all `counts` of a level that has a hidden one. `bounds`,
    `n_bounds` and `missing_bounds` give the least and the most that each count can be, where n is
    the records that have a value. If the test rests on hidden counts, `pvalue` and `smd` are the
    largest that fit the bounds, and `pvalue_low`, `smd_low` and `statistic` the smallest.

    If some group's mean and SD were rounded under seal, `mean_bounds` and `sd_bounds` hold the true
    ones. `mean` and `sd` are then in their middle. The overall mean and SD, the test and the SMD
    are bounded likewise.

    A row of medians has `median`, `q1` and `q3` in their place. Each is within `precision` of the
    true one, as are the overall ones. Where a hidden n leaves two possible, they are its bounds,
    and the figure is in their middle. Its statistic is the Kruskal–Wallis H, or Wilcoxon's z². If
    that test is withheld, `pvalue_low` is 0.

    Welch's statistic is given as F, which for two groups is t². Only a stored result of an earlier
    release has `merged`, the sum of its withheld levels.
    """

    name: str
    missing: int | None
    missing_by_group: tuple[int | None, ...]
    levels: tuple[str, ...] | None = None
    counts: tuple[tuple[int, ...] | None, ...] | None = None
    bounds: tuple[tuple[Bounds, ...], ...] | None = None
    merged: tuple[int, ...] | None = None
    n: tuple[int | None, ...] | None = None
    n_bounds: tuple[Bounds, ...] | None = None
    missing_bounds: tuple[Bounds, ...] | None = None
    mean: tuple[float | None, ...] | None = None
    sd: tuple[float | None, ...] | None = None
    mean_bounds: tuple[tuple[float, float] | None, ...] | None = None
    sd_bounds: tuple[tuple[float, float] | None, ...] | None = None
    overall_mean: float | None = None
    overall_sd: float | None = None
    overall_mean_bounds: tuple[float, float] | None = None
    overall_sd_bounds: tuple[float, float] | None = None
    median: tuple[float | None, ...] | None = None
    q1: tuple[float | None, ...] | None = None
    q3: tuple[float | None, ...] | None = None
    median_bounds: tuple[_Span | None, ...] | None = None
    q1_bounds: tuple[_Span | None, ...] | None = None
    q3_bounds: tuple[_Span | None, ...] | None = None
    overall_median: float | None = None
    overall_q1: float | None = None
    overall_q3: float | None = None
    overall_median_bounds: _Span | None = None
    overall_q1_bounds: _Span | None = None
    overall_q3_bounds: _Span | None = None
    precision: float | None = None
    smd: float | None = None
    smd_low: float | None = None
    test: _Test | None = None
    statistic: float | None = None
    dof: int | None = None
    denominator_dof: float | None = None
    pvalue: float | None = None
    pvalue_low: float | None = None
    pvalue_adjusted: float | None = None
    pvalue_method: str = "untested"
    correction: bool = False
    reliable: bool = True
    at_floor: bool = False

    @property
    def totals(self) -> list[int]:
        """The records with a value in each group, as far as they are shown."""
        if self.n_bounds:
            return [least for least, _ in self.n_bounds]
        if self.n:
            return [size or 0 for size in self.n]
        opened = [counts for counts in (*(self.counts or ()), self.merged) if counts]
        return [sum(group) for group in zip(*opened, strict=True)]

    @property
    def has_ranges(self) -> bool:
        """Whether some count is known only by its bounds."""
        lines = [*(self.bounds or ()), self.missing_bounds or ()]
        return any(least < most for line in lines for least, most in line)

    @property
    def least_pvalue(self) -> float:
        """The least that the p-value could be with nothing hidden. Without a test, it is 1."""
        if self.pvalue_low is not None:
            return self.pvalue_low
        if self.at_floor or self.merged:
            return 0
        if self.pvalue is not None:
            return self.pvalue
        is_test_withheld = None in (self.counts or self.mean or ())
        return 0 if is_test_withheld else 1

    @property
    def may_lack_values(self) -> bool:
        """Whether some group has missing values, or a hidden count of them."""
        return any(self.missing_by_group) or any(most for _, most in self.missing_bounds or ())

    @property
    def marginal(self) -> Marginal:
        """Each level's count over all groups. A numeric column has no levels."""
        totals = [None if counts is None else sum(counts) for counts in self.counts or ()]
        return Marginal(name=self.name, levels=self.levels or (), totals=tuple(totals))

    def with_test(self, test: _Test, finding: Finding) -> Self:
        """Return the row with the outcome of a test of its table."""
        return replace(
            self,
            test=test,
            statistic=finding.statistic,
            dof=finding.dof,
            pvalue=finding.pvalue,
            pvalue_method=finding.pvalue_method,
            correction=finding.correction and finding.pvalue_method == "asymptotic",
            reliable=finding.reliable,
            at_floor=finding.at_floor,
        )


def with_adjusted_pvalues(rows: Sequence[_Row], rule: str | None) -> tuple[_Row, ...]:
    """Adjust the p-values for their number.

    A row's own counts decide whether it has a test, so one without a test still counts, with p = 1.
    Either rule is monotone, so adjusting the largest p-values that fit gives upper bounds again.
    """
    if rule is None:
        return tuple(rows)
    pvalues = np.array([1.0 if row.pvalue is None else row.pvalue for row in rows])
    adjusted = fdr.adjusted(pvalues, rule).tolist()
    return tuple(
        row if row.pvalue is None else replace(row, pvalue_adjusted=pvalue)
        for row, pvalue in zip(rows, adjusted, strict=True)
    )


def adjusted_pvalues(rows: Sequence[SummaryRow], rule: str | None) -> list[str]:
    """Write each row's adjusted p-value, which is a range if other rows' ranges can move it.

    Either rule is monotone, so adjusting the least p-values gives lower bounds.
    """
    if rule is None:
        return [phrases.NOT_APPLICABLE] * len(rows)
    lows = fdr.adjusted(np.array([row.least_pvalue for row in rows], float), rule).tolist()
    return [
        count_ranges.pvalue(low, row.pvalue_adjusted, at_floor=False)
        for low, row in zip(lows, rows, strict=True)
    ]


def printed_rows(
    row: SummaryRow, groups: int, adjusted: str, test_columns: int
) -> Iterator[TableRow]:
    """Write a column as rows of the table: overall, in each group, and then its test.

    `test_columns` is how many of the SMD, the p-value and the `adjusted` p-value the table has.
    """
    test = [*_test_values(row), adjusted][:test_columns]
    if row.median:
        yield TableRow(f"{row.name}, median [Q1, Q3]", [*_medians(row), *test])
    elif row.n:
        yield TableRow(f"{row.name}, mean (SD)", [*_means(row), *test])
    else:
        blanks = [""] * (1 + groups)
        yield TableRow(f"{row.name}, n (%)", [*blanks, *test])
        yield from _bounded_level_rows(row) if row.bounds else _level_rows(row, groups)
    if row.may_lack_values:
        yield TableRow("missing", _missing_counts(row), indented=True)


def unrounded_rows(row: SummaryRow, groups: Sequence[str]) -> Iterator[SheetRow]:
    """Return a spreadsheet's row for each level in each group, or for each group's mean."""
    totals = row.totals
    if row.n_bounds:
        totals = [least if least == most else 0 for least, most in row.n_bounds]
    for level, counts in zip(row.levels or [None], _open_counts(row) or [None], strict=True):
        for place, group in enumerate(groups):
            cell: SheetRow = {"name": row.name, "level": level, "group": group}
            cell |= dict.fromkeys(("n", "percent", "mean", "sd"))
            if row.n and row.mean and row.sd:
                cell |= {"n": row.n[place], "mean": row.mean[place], "sd": row.sd[place]}
            elif row.n:
                cell["n"] = row.n[place]
            elif counts and (count := counts[place]) is not None:
                cell["n"] = count
                if totals[place]:
                    cell["percent"] = 100 * count / totals[place]
            yield cell | {
                "missing": row.missing_by_group[place],
                "smd": row.smd,
                "test": row.test,
                "pvalue": row.pvalue,
                "pvalue_adjusted": row.pvalue_adjusted,
            }


def bound_columns(row: SummaryRow, groups: int) -> Iterator[SheetRow]:
    """Return the bounds that go with each of the `unrounded_rows`."""
    unknown = [(None, None)] * groups
    lines = row.bounds or [row.n_bounds or unknown] * len(row.levels or [None])
    for line in lines:
        for place, count in enumerate(line):
            missing = (row.missing_bounds or unknown)[place]
            mean = (row.mean_bounds or unknown)[place] or (None, None)
            sd = (row.sd_bounds or unknown)[place] or (None, None)
            yield {
                "n_low": count[0],
                "n_high": count[1],
                "missing_low": missing[0],
                "missing_high": missing[1],
                "smd_low": row.smd_low,
                "pvalue_low": row.pvalue_low,
                "mean_low": mean[0],
                "mean_high": mean[1],
                "sd_low": sd[0],
                "sd_high": sd[1],
            }


def quartile_columns(row: SummaryRow, groups: int) -> Iterator[SheetRow]:
    """Return the quartiles that go with each of the `unrounded_rows`, and their bounds."""
    unknown = [None] * groups
    figures = {"median": row.median, "q1": row.q1, "q3": row.q3}
    bounds = {"median": row.median_bounds, "q1": row.q1_bounds, "q3": row.q3_bounds}
    for _ in row.levels or [None]:
        for place in range(groups):
            cell: SheetRow = {name: (own or unknown)[place] for name, own in figures.items()}
            for name, own_bounds in bounds.items():
                low, high = (own_bounds or unknown)[place] or (None, None)
                cell |= {f"{name}_low": low, f"{name}_high": high}
            yield cell | {"precision": row.precision}


def _open_counts(row: SummaryRow) -> Sequence[Sequence[int | None] | None]:
    """Return levels × groups, with the open counts of a level that also has a hidden one."""
    if not row.bounds:
        return row.counts or ()
    return [[least if least == most else None for least, most in line] for line in row.bounds]


def _missing_counts(row: SummaryRow) -> list[str]:
    """Write the missing values, overall and in each group."""
    if not row.missing_bounds:
        return [phrases.count(count) for count in (row.missing, *row.missing_by_group)]
    overall = np.sum(row.missing_bounds, axis=0).tolist()
    return [count_ranges.count(bounds) for bounds in (overall, *row.missing_bounds)]


def _bounded_level_rows(row: SummaryRow) -> Iterator[TableRow]:
    # The overall column only adds up the groups' bounds, since nothing else was opened.
    by_group = np.array(row.bounds)
    bounds = np.concatenate([by_group.sum(axis=1, keepdims=True), by_group], axis=1)
    n_by_group = np.array(row.n_bounds)
    n = np.vstack([n_by_group.sum(axis=0), n_by_group])
    shares = count_bounds.shares(bounds, n)
    for place, level in enumerate(row.marginal.shown_levels):
        cells = zip(bounds[place].tolist(), shares[place].tolist(), n[:, 1] > 0, strict=True)
        values = [
            count_ranges.count_with_share(count, share) if has_values else "0"
            for count, share, has_values in cells
        ]
        yield TableRow(level, values, indented=True)


def _level_rows(row: SummaryRow, groups: int) -> Iterator[TableRow]:
    """Write levels that have no bounds: those of an earlier release, or of a withheld Table 1."""
    levels = list(zip(row.marginal.shown_levels, row.counts or (), strict=True))
    if row.merged:
        levels.append((phrases.MERGED_LEVELS, row.merged))
    totals = row.totals
    for level, counts in levels:
        if counts:
            overall = phrases.count_with_share(sum(counts), sum(totals))
            values = [overall, *map(phrases.count_with_share, counts, totals)]
        else:
            values = [phrases.WITHHELD] * (1 + groups)
        yield TableRow(level, values, indented=True)


def _means(row: SummaryRow) -> Iterator[str]:
    sizes = row.n or ()
    decimals = _decimals(row)
    overall_size = None if None in sizes else sum(row.totals)
    exact = (None,) * len(sizes)
    columns = zip(
        (overall_size, *sizes),
        (row.overall_mean, *(row.mean or ())),
        (row.overall_mean_bounds, *(row.mean_bounds or exact)),
        (row.overall_sd, *(row.sd or ())),
        (row.overall_sd_bounds, *(row.sd_bounds or exact)),
        strict=True,
    )
    for size, mean, mean_bounds, sd, sd_bounds in columns:
        if mean is None:
            yield phrases.NOT_APPLICABLE if size == 0 else phrases.WITHHELD
        else:
            yield f"{_number(mean, mean_bounds, decimals)} ({_number(sd, sd_bounds, decimals)})"


def _medians(row: SummaryRow) -> Iterator[str]:
    medians = _spans(row.overall_median, row.median, row.overall_median_bounds, row.median_bounds)
    lower = _spans(row.overall_q1, row.q1, row.overall_q1_bounds, row.q1_bounds)
    upper = _spans(row.overall_q3, row.q3, row.overall_q3_bounds, row.q3_bounds)
    ends = [end for span in (*medians, *lower, *upper) for end in span or ()]
    decimals = _quartile_decimals(ends)
    sizes = row.n or ()
    overall_size = None if None in sizes else sum(row.totals)

    def written(span: _Span | None) -> str:
        if span is None:
            return phrases.WITHHELD
        if decimals < 0:
            return " to ".join(dict.fromkeys(f"{end:.{QUARTILE_DIGITS}g}" for end in span))
        return count_ranges.span(*span, decimals)

    for size, median, q1, q3 in zip((overall_size, *sizes), medians, lower, upper, strict=True):
        if median is None:
            yield phrases.NOT_APPLICABLE if size == 0 else phrases.WITHHELD
        elif q1 is None and q3 is None:
            yield f"{written(median)} [{phrases.WITHHELD}]"
        else:
            yield f"{written(median)} [{written(q1)}, {written(q3)}]"


def _spans(
    overall: float | None,
    by_group: Sequence[float | None] | None,
    overall_bounds: _Span | None,
    bounds: Sequence[_Span | None] | None,
) -> list[_Span | None]:
    """Return the least and the most of one quartile, overall and in each group."""
    if bounds:
        return [overall_bounds, *bounds]
    return [None if value is None else (value, value) for value in (overall, *(by_group or ()))]


def _quartile_decimals(figures: Sequence[float]) -> int:
    """Show the decimals that the figures have, up to three digits of their spread or one decimal.

    The mean of two rounded values can be wrong in its seventh digit, so that is never a decimal.
    The result is negative for figures of over seven whole digits.

    >>> [_quartile_decimals(own) for own in ([48, 61], [47.5, 61], [0.61234, 1.3], [1e9, 2e9])]
    [0, 1, 3, -3]
    """
    largest = max(map(abs, figures), default=0)
    if not largest:
        return 0
    found = QUARTILE_DIGITS - 1 - math.floor(math.log10(largest))
    if found <= 0:
        return found
    most = min(found - 1, _MOST_DECIMALS)
    if spread := max(figures) - min(figures):
        most = min(most, max(2 - math.floor(math.log10(spread)), 1))
    enough = (own for own in range(most) if all(round(each, own) == each for each in figures))
    return next(enough, most)


def _decimals(row: SummaryRow) -> int:
    """Show two digits of the SD, and at least one decimal: 12.3, 1.2, 0.12 and 0.012."""
    sd = row.overall_sd or max(filter(None, row.sd or ()), default=0)
    if not sd:
        return 1
    for_two_digits = 1 - math.floor(math.log10(sd))
    return min(max(for_two_digits, 1), _MOST_DECIMALS)


def _number(value: float | None, bounds: tuple[float, float] | None, decimals: int) -> str:
    if value is None:
        return phrases.NOT_APPLICABLE
    least, most = bounds or (value, value)
    return count_ranges.span(least, most, decimals)


def _test_values(row: SummaryRow) -> list[str]:
    pvalue = count_ranges.pvalue(row.pvalue_low, row.pvalue, row.at_floor)
    # The table's notes explain both marks.
    if row.pvalue_method == "monte-carlo":
        pvalue += "‡"
    if not row.reliable:
        pvalue += "?"
    return [count_ranges.smd(row.smd_low, row.smd), pvalue]
