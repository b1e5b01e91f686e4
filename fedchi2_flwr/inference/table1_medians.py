"""A Table 1's row of medians: quartiles, and Wilcoxon's or the Kruskal–Wallis test.

Where a group's n is hidden, only bounds on its quartiles and on the test are known. The row then
has the middle of each quartile's bounds, and the largest p-value that fits. The test also has
bounds under `min_cell`, and where values are too close to be ranked apart.
"""

from collections.abc import Sequence
from dataclasses import replace

import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.table1_means import with_counts
from fedchi2_flwr.limits import MAX_RECORDS_UNDER_SEAL
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.catalog import SealedQuantiles
from fedchi2_flwr.releases.summands.ordered.median_rows import QuartilesByGroup
from fedchi2_flwr.releases.summands.ordered.quantile_search import (
    DIGITS,
    MEDIAN,
    Q1,
    Q3,
    QUARTERS,
    Quantile,
    least_n,
)
from fedchi2_flwr.releases.summands.ordered.rank_statistic import RankStatistic, Untested
from fedchi2_flwr.results.table1_rows import SummaryRow

# Below this many values in a group, χ² is too rough for a rank test.
_FEWEST_FOR_CHI_SQUARED = 5
# A range of p-values that is wider than this gets advice.
_WIDE_RANGE = 0.005
# Quartiles that lie within so many units of their last digit print nearly alike.
_FEW_UNITS = 10

_WITHHELD = Template(
    "quartiles-withheld",
    "Some medians or quartiles of {columns:list} are withheld. A median needs {for_median} values "
    "and a quartile {for_quartile}, so that {least} lie on each side. Where the number of values "
    "is hidden, the least that it could be counts, and a median needs one more. A rank test needs "
    "the median of every group.",
    informs=True,
)
_FEW_VALUES = Template(
    "ranks-of-few-values",
    "The rank test of {columns:list} is withheld. There are so few different values that its "
    "statistic could show a small or hidden count. To count them instead, leave the column out of "
    "`medians`, and give it `levels`.",
    informs=True,
)
_TOO_MANY_RECORDS = Template(
    "ranks-of-too-many",
    "There is no rank test of {columns:list}, since one takes at most {most:,} records.",
)
_ALWAYS_CORRECTED = Template(
    "ranks-always-corrected",
    "Under `min_cell`, Wilcoxon's test keeps its continuity correction, since answers with and "
    "without it could show a hidden count. `correction` applies to the other rows.",
    informs=True,
)
_CLOSE_VALUES = Template(
    "ranks-of-close-values",
    "The p-values for {columns:list} are ranges, since some values are too close to be ranked "
    "apart. To narrow them, take the medians of a variable whose `formula` rounds the column to "
    "at most 1,000 steps, as `round(x, 1)` does from 0 to 100. The test is then that of the "
    "rounded values. If many values lie at a detection limit, give the column a `range` that ends "
    "there.",
    informs=True,
)
_LARGE_OFFSET = Template(
    "quartiles-alike",
    "The quartiles of {columns:list} agree in nearly all of the {digits} digits that are found. "
    "To tell them apart, take the medians of a variable whose `formula` subtracts the median.",
    informs=True,
)
_FEW_RECORDS = Template(
    "ranks-of-few-records",
    "The p-values for {columns:list} are rough, since a group has fewer than {least} values.",
)


def median_rows(run: FinishedRun, shown: Sequence[int], sizes: Sequence[int]) -> list[SummaryRow]:
    """Describe each column in the groups at the positions `shown`, which have these `sizes`."""
    names = [run.names(table)[0] for table in run.tables]
    columns = dict(zip(names, run.values(QuartilesByGroup), strict=True))
    if any(opened.has_changed for opened in columns.values()):
        raise InputError(
            "some site's records changed during the search for the medians. Run the study again "
            "while no site's file is being written"
        )
    _explain_gaps(run, columns)
    return [_row(name, opened, shown, sizes) for name, opened in columns.items()]


def _row(
    name: str, opened: QuartilesByGroup, shown: Sequence[int], sizes: Sequence[int]
) -> SummaryRow:
    unknown = (None,) * len(shown)
    row = SummaryRow(name=name, n=unknown, missing=None, missing_by_group=unknown)
    if opened.n is None:
        return replace(row, median=unknown, q1=unknown, q3=unknown, pvalue_low=0.0)

    row = with_counts(row, tuple(opened.n[place] for place in shown), sizes)
    q1, median, q3 = (
        [opened.quantiles.get((place, quarter)) for place in shown] for quarter in QUARTERS
    )
    overall = {quarter: opened.quantiles.get((len(opened.n), quarter)) for quarter in QUARTERS}
    errors = ((each.most - each.least) / 2 + each.rounding for each in opened.quantiles.values())
    row = replace(
        row,
        median=tuple(map(_middle, median)),
        q1=tuple(map(_middle, q1)),
        q3=tuple(map(_middle, q3)),
        overall_median=_middle(overall[MEDIAN]),
        overall_q1=_middle(overall[Q1]),
        overall_q3=_middle(overall[Q3]),
        precision=max(errors, default=None),
    )
    if any(each.least < each.most for each in opened.quantiles.values()):
        row = replace(
            row,
            median_bounds=tuple(map(_bounds, median)),
            q1_bounds=tuple(map(_bounds, q1)),
            q3_bounds=tuple(map(_bounds, q3)),
            overall_median_bounds=_bounds(overall[MEDIAN]),
            overall_q1_bounds=_bounds(overall[Q1]),
            overall_q3_bounds=_bounds(overall[Q3]),
        )
    if isinstance(opened.test, RankStatistic):
        return _with_test(row, opened.test)
    if opened.test in (Untested.ONE_GROUP, Untested.CONSTANT):
        return row
    # The test exists, and its p-value could be any.
    return replace(row, pvalue_low=0.0)


def _with_test(row: SummaryRow, test: RankStatistic) -> SummaryRow:
    largest, smallest = scipy.special.chdtrc(test.dof, [test.least, test.most]).tolist()
    return replace(
        row,
        test="wilcoxon" if test.dof == 1 else "kruskal-wallis",
        statistic=test.least,
        dof=test.dof,
        pvalue=largest,
        pvalue_low=smallest if test.least < test.most else None,
        pvalue_method="asymptotic",
        correction=test.is_corrected,
    )


def _middle(quantile: Quantile | None) -> float | None:
    return None if quantile is None else (quantile.least + quantile.most) / 2


def _bounds(quantile: Quantile | None) -> tuple[float, float] | None:
    return None if quantile is None else (quantile.least, quantile.most)


def _explain_gaps(run: FinishedRun, columns: dict[str, QuartilesByGroup]) -> None:
    min_cell = run.common.protection.min_cell or 0
    if names := [name for name, opened in columns.items() if _withholds_quantiles(opened)]:
        for_median, for_quartile = least_n(MEDIAN, min_cell), least_n(Q1, min_cell)
        least = for_median // 2
        run.warn(
            _WITHHELD(columns=names, for_median=for_median, for_quartile=for_quartile, least=least)
        )
    if names := [name for name in columns if columns[name].test is Untested.FEW_VALUES]:
        run.warn(_FEW_VALUES(columns=names))
    if names := [name for name in columns if columns[name].test is Untested.TOO_MANY_RECORDS]:
        run.warn(_TOO_MANY_RECORDS(columns=names, most=MAX_RECORDS_UNDER_SEAL))
    release = run.opened.release
    declines_correction = isinstance(release, SealedQuantiles) and not release.correction
    if declines_correction and any(map(_is_corrected, columns.values())):
        run.warn(_ALWAYS_CORRECTED())
    if names := [name for name, opened in columns.items() if _has_wide_range(opened.test)]:
        run.warn(_CLOSE_VALUES(columns=names))
    if names := [name for name, opened in columns.items() if _has_large_offset(opened)]:
        run.warn(_LARGE_OFFSET(columns=names, digits=DIGITS))
    if names := [name for name, opened in columns.items() if _tests_a_tiny_group(opened)]:
        run.warn(_FEW_RECORDS(columns=names, least=_FEWEST_FOR_CHI_SQUARED))


def _withholds_quantiles(opened: QuartilesByGroup) -> bool:
    filled = [group for group, (_, most) in enumerate(opened.n or ()) if most]
    return any((group, quarter) not in opened.quantiles for group in filled for quarter in QUARTERS)


def _has_wide_range(test: RankStatistic | Untested) -> bool:
    if not (isinstance(test, RankStatistic) and test.has_close_values):
        return False
    largest, smallest = scipy.special.chdtrc(test.dof, [test.least, test.most]).tolist()
    return bool(largest - smallest > _WIDE_RANGE)


def _has_large_offset(opened: QuartilesByGroup) -> bool:
    """Say whether rounding hides the spread. Smaller figures that agree are usually true ties."""
    quantiles = opened.quantiles.values()
    unit = 2 * max((each.rounding for each in quantiles), default=0)
    if unit < 1 or len(quantiles) < len(QUARTERS):
        return False
    spread = max(each.most for each in quantiles) - min(each.least for each in quantiles)
    return spread <= _FEW_UNITS * unit


def _is_corrected(opened: QuartilesByGroup) -> bool:
    return isinstance(opened.test, RankStatistic) and opened.test.is_corrected


def _tests_a_tiny_group(opened: QuartilesByGroup) -> bool:
    has_tiny_group = any(0 < most < _FEWEST_FOR_CHI_SQUARED for _, most in opened.n or ())
    return has_tiny_group and isinstance(opened.test, RankStatistic)
