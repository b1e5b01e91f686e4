"""A Table 1 under differential privacy: its release, and its rows from the noisy sums.

All of it follows from what `bounded_table1` opened, so it spends no more of the budget. What is
left out as too noisy is chosen by the noisy sums too, and shows nothing further.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import noisy_tables
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.releases.catalog import NoisyTable1
from fedchi2_flwr.releases.protections.noisy.noisy_counts import NoisyValues
from fedchi2_flwr.releases.summands.bounded_table1 import range_of
from fedchi2_flwr.results.noisy_rows import Figures, NoisyFigure, NoisyRow, Quantity
from fedchi2_flwr.results.noisy_table1 import NoisyTable1Result
from fedchi2_flwr.results.table1_rows import with_adjusted_pvalues
from fedchi2_flwr.stats import noisy_estimates, noisy_means
from fedchi2_flwr.stats.noisy_estimates import NoisyEstimate, NoisyMoments
from fedchi2_flwr.stats.range_terms import TO_MOMENTS
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

# Where a level has hardly any records, the bootstrap's fitted counts are too rough, and it rejects
# up to 7% of true nulls. So it assumes a little more variance in the noise than there is.
_SPARE_SHARE = 1 / 3
_MOST_SPARE_VARIANCE = 1 / 4

_SWAMPED = Template(
    "rows-swamped",
    "The noise swamps {columns:list} in some group, which has too few records with a value. Fewer "
    "columns or groups, or a larger epsilon, would leave more to see.",
)
_SPREAD_SWAMPED = Template(
    "spread-swamped",
    "The noise swamps some SD of {columns:list}. It grows with a column's range, so make that as "
    "narrow as the numbers allow.",
    informs=True,
)


def release_for(tables: Sequence[Table], rules: PValues, builder: PlanBuilder) -> NoisyTable1:
    """Return the release of these columns by group, unless the study leaves one unbounded."""
    noisy_tables.refuse_asymptotic(rules)
    axes = sorted({axis for table in tables for axis in table})
    variables = list(map(builder.variable, axes))
    advice = []
    if unbounded := [each.name for each in variables if each.numeric and not each.range]:
        advice.append(
            f"give {listing(unbounded)} the least and the greatest plausible number, as in "
            '`{ range = [18, 100], outside = "clip" }`'
        )
    if undeclared := [each.name for each in variables if not each.size]:
        advice.append(
            f'give {listing(undeclared)} levels, as in `["no", "yes"]`, or a range if it has '
            "numbers"
        )
    if advice:
        raise InputError(
            "with epsilon, levels and ranges must be declared, and not taken from the records. "
            f"Under [variables] in a study file, {'; and '.join(advice)}"
        )
    return NoisyTable1(tables=tuple(tables), privacy=builder.budget())


def described(
    run: FinishedRun, analysis: str, rules: PValues, adjust: str | None
) -> NoisyTable1Result:
    """Estimate and test each column. Every declared group is listed, since any may have records."""
    grouping = run.question.variables[run.tables[0][1]]
    variables = [run.question.variables[table[0]] for table in run.tables]
    opened = run.values(NoisyValues)
    variance = opened[0].variance
    tables = [table.values[0] for table in opened]
    sizes = _group_sizes(grouping.labels, variables, tables, variance)

    rows = []
    for variable, table in zip(variables, tables, strict=True):
        by_group = _ByGroup(grouping.labels, table, variance, Figures(sizes))
        if variable.numeric:
            rows.append(_numeric_row(variable, by_group, run.rng))
        else:
            rows.append(_categorical_row(variable, by_group, rules, run.rng))
    if swamped := [row.name for row in rows if row.swamped]:
        run.warn(_SWAMPED(columns=swamped))
    if vague := [row.name for row in rows if not row.swamped and None in (row.sd or ())]:
        run.warn(_SPREAD_SWAMPED(columns=vague))

    return NoisyTable1Result(
        analysis=analysis,
        method=run.opened.release.method,
        y=None if grouping.is_whole_cohort else grouping.name,
        groups=grouping.labels,
        group_sizes=Figures(sizes).counts("n", grouping.labels),
        rows=with_adjusted_pvalues(rows, adjust),
        adjust=adjust,
        noise=math.sqrt(variance),
        intervals=sizes,
    )


class _ByGroup:
    """One column's noisy table, with the missing values apart and the groups added up."""

    def __init__(
        self, groups: Sequence[str], table: Reals, variance: float, sizes: Figures
    ) -> None:
        self.groups = groups
        self.values: Reals = table[:-1]
        self.variance = variance
        self._table = table
        self._sizes = sizes

    def reach(self, group: str | None, count: float, variance: float) -> float | None:
        """Return the `reach` of a group's noisy count of values, if it is enough to divide by.

        A small group's count passes only if its noise happens to be large, and would then mislead.
        So the group's size must pass too, which all columns together give more precisely.
        """
        (size,) = self._sizes.counts("n", [group])
        least = min(count, size)
        if not noisy_estimates.stands_out(least, variance):
            return None
        return noisy_estimates.reach(least, variance)

    def __iter__(self) -> Iterator[tuple[str | None, Reals, float, float]]:
        """Yield each group's name, values, missing values and variance. None is all together."""
        for group, column in zip(self.groups, self._table.T, strict=True):
            yield group, column[:-1], float(column[-1]), self.variance
        overall = self._table.sum(axis=1)
        yield None, overall[:-1], float(overall[-1]), len(self.groups) * self.variance


def _categorical_row(
    variable: Variable, table: _ByGroup, rules: PValues, rng: np.random.Generator
) -> NoisyRow:
    figures = []
    swamped = []
    reaches = []
    for group, counts, missing, variance in table:
        total = float(counts.sum())
        reach = table.reach(group, total, len(counts) * variance)
        if reach:
            reaches.append(reach)
        elif group is not None:
            swamped.append(group)
        figures += _figures(group, {"missing": noisy_estimates.count(missing, variance)})
        for level, count in zip(variable.labels, counts.tolist(), strict=True):
            found: dict[Quantity, NoisyEstimate | None] = {
                "n": noisy_estimates.count(count, variance)
            }
            if reach:
                share = noisy_estimates.share(count, total, variance, len(counts), reach)
                found["percent"] = _rescaled(share, 0, 100)
            figures += _figures(group, found, level)
    if len(table.groups) > 1 and not swamped:
        smd = noisy_estimates.smd_of_shares(table.values, table.variance, max(reaches), rng)
        figures += _figures(None, {"smd": smd})

    row = _row(variable, table.groups, figures, swamped)
    shown = Figures(figures)
    counts_by_level = tuple(shown.counts("n", table.groups, level) for level in variable.labels)
    row = replace(row, levels=variable.labels, counts=counts_by_level)
    if len(table.groups) - len(swamped) < 2 or variable.size < 2:
        return row
    variance = noisy_estimates.variance_for_a_test(table.variance, max(reaches))
    variance += min(_SPARE_SHARE * variance, _MOST_SPARE_VARIANCE)
    noisy = noisy_tables.independence_of(table.values, variance)
    return row.with_test("noisy-chi-squared", noisy.infer(rules, rng).finding)


def _numeric_row(variable: Variable, table: _ByGroup, rng: np.random.Generator) -> NoisyRow:
    low, high = range_of(variable)
    half_width = (high - low) / 2
    figures = []
    swamped = []
    reaches = []
    for group, terms, missing, variance in table:
        moments = NoisyMoments.of(terms, variance)
        found: dict[Quantity, NoisyEstimate | None] = {
            "n": noisy_estimates.count(moments.n, moments.covariance[0, 0]),
            "missing": noisy_estimates.count(missing, variance),
        }
        if reach := table.reach(group, moments.n, moments.covariance[0, 0]):
            reaches.append(reach)
            found["mean"] = _rescaled(moments.mean(reach), low + half_width, half_width)
            found["sd"] = _rescaled(moments.sd(reach), 0, half_width)
        elif group is not None:
            swamped.append(group)
        figures += _figures(group, found)
    if len(table.groups) > 1 and not swamped:
        smd = noisy_estimates.smd_of_means(table.values, table.variance, max(reaches), rng)
        figures += _figures(None, {"smd": smd})

    shown = Figures(figures)
    row = replace(
        _row(variable, table.groups, figures, swamped),
        n=shown.counts("n", table.groups),
        mean=tuple(shown.value("mean", group) for group in table.groups),
        sd=tuple(shown.value("sd", group) for group in table.groups),
        overall_mean=shown.value("mean"),
        overall_sd=shown.value("sd"),
    )
    if len(table.groups) - len(swamped) < 2:
        return row
    variance = noisy_estimates.variance_for_a_test(table.variance, max(reaches))
    statistic = noisy_means.statistic([NoisyMoments.of(own, variance) for own in table.values.T])
    dof = len(table.groups) - 1
    return replace(
        row,
        test="noisy-means",
        statistic=statistic,
        dof=dof,
        pvalue=float(scipy.special.chdtrc(dof, statistic)),
        pvalue_method="asymptotic",
    )


def _row(
    variable: Variable,
    groups: Sequence[str],
    figures: Sequence[NoisyFigure],
    swamped: Sequence[str],
) -> NoisyRow:
    """Return what a row has whether its column holds categories or numbers."""
    shown = Figures(figures)
    (missing,) = shown.counts("missing", [None])
    return NoisyRow(
        name=variable.name,
        missing=missing,
        missing_by_group=shown.counts("missing", groups),
        smd=shown.value("smd"),
        intervals=tuple(figures),
        swamped=tuple(swamped),
    )


def _group_sizes(
    groups: Sequence[str], variables: Sequence[Variable], tables: Sequence[Reals], variance: float
) -> tuple[NoisyFigure, ...]:
    """Each table adds up to the sizes. Average those totals, weighted by their precision."""
    totals = []
    precisions = []
    for variable, table in zip(variables, tables, strict=True):
        weights = np.append(TO_MOMENTS[0], 1) if variable.numeric else np.ones(len(table))
        totals.append(weights @ table)
        precisions.append(1 / (variance * float(weights @ weights)))
    sizes = np.average(totals, axis=0, weights=precisions)
    of_one = 1 / sum(precisions)
    figures = []
    for group, size in zip(groups, sizes.tolist(), strict=True):
        figures += _figures(group, {"n": noisy_estimates.count(size, of_one)})
    overall = noisy_estimates.count(float(sizes.sum()), len(groups) * of_one)
    return *figures, *_figures(None, {"n": overall})


def _figures(
    group: str | None, found: Mapping[Quantity, NoisyEstimate | None], level: str | None = None
) -> list[NoisyFigure]:
    return [
        NoisyFigure(quantity, level, group, *estimate)
        for quantity, estimate in found.items()
        if estimate is not None
    ]


def _rescaled(estimate: NoisyEstimate | None, origin: float, unit: float) -> NoisyEstimate | None:
    if estimate is None:
        return None
    value = None if estimate.value is None else origin + unit * estimate.value
    return NoisyEstimate(value, origin + unit * estimate.low, origin + unit * estimate.high)
