"""Goodness of fit of one pooled histogram, to one expected distribution or to many.

For n records and expected shares p, the statistic is Σ (count − n·p)² / (n·p) over the levels. The
server gets it in one of five forms, and each becomes a `_Fits` for the same inference:

====================  =====================================================================
`FitValues`           Method "exact": only n and the statistics.
`PooledCounts`        Method "table": the histogram.
`MergedFitValues`     Method "exact" under `min_cell`, with the withheld levels as one.
`SuppressedCounts`    Method "table" under `min_cell`, likewise.
`NoisyValues`         Under `epsilon`: the histogram with noise.
====================  =====================================================================
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.inference import noisy_tables, suppressed_tables
from fedchi2_flwr.inference.batch import batch_result
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import Measurement, single_result
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import Adjust, Measuring, PValues, Shape, X
from fedchi2_flwr.releases.catalog import OpenCells, SealedFit, SuppressedCells, SuppressedFit
from fedchi2_flwr.releases.protections.noisy.noisy_counts import NoisyValues
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.cells import PooledCounts, SuppressedCounts
from fedchi2_flwr.releases.summands.goodness_of_fit import (
    FitValues,
    MergedFitValues,
    check_shares,
    merged_shares,
)
from fedchi2_flwr.results.finding import Finding, Marginal, Wording
from fedchi2_flwr.results.kinds import BatchResult, Chi2Result
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.stats import tables
from fedchi2_flwr.stats.identifiability import few_histograms
from fedchi2_flwr.stats.montecarlo import Null
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.settings import Section, Setting

_MANY_FITS = Template(
    "many-fits",
    "Many statistics on one histogram {verb} the pooled histogram. Test fewer distributions, or "
    "use differential privacy (epsilon).",
    exposure=True,
    brief="So many fits can determine the counts.",
)
_HISTOGRAM_DETERMINED = Template(
    "histogram-determined",
    "With so few levels or records, the statistic may determine the pooled histogram. No protocol "
    "can avoid that; differential privacy (epsilon) protects records.",
    exposure=True,
    brief="These may determine the counts.",
)
_SKEWED_SHARES = Template(
    "skewed-shares",
    "One expected share is so small beside another that the statistic shows its level's count.",
    exposure=True,
    brief="The statistic shows a rare level's count.",
)


class Fit(Analysis, frozen=True):
    """Test whether a column follows an expected distribution, or which of several it follows."""

    name: ClassVar[str] = "fit"
    asked_as: ClassVar[str] = "fit"
    command: ClassVar[str] = "fit"
    relates_columns: ClassVar[bool] = False
    takes_epsilon: ClassVar[bool] = True
    takes_min_cell: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording(
        "χ² goodness of fit",
        "{subject} departs from the expected distribution",
        "the variable",
        "closeness",
        "Pearson's χ² test of goodness of fit",
    )

    x: X = None
    shape: Shape = None
    expected: Annotated[
        dict[str, tuple[Annotated[float, Meta(ge=1e-30, le=1e30)], ...]],
        Setting(
            Section.COUNTING,
            "A fit's expected counts or shares, in the order of the levels: one list, or lists by "
            "name. On the command line, pairs such as a=0.25,b=0.75, or a table file.",
            default="uniform",
            option=str,
            in_run_config=False,
            keyword="ArrayLike | Mapping[str, ArrayLike]",
        ),
    ] = {}
    measuring: Measuring = Measuring()
    pvalues: PValues = PValues()
    adjust: Adjust = None

    def __post_init__(self) -> None:
        if self.measuring.method in ("sketch", "paper"):
            raise InputError("a histogram is short, so a fit has only methods 'exact' and 'table'")

    @property
    @override
    def suits_a_ledger(self) -> bool:
        # Several fits are rival accounts of one histogram, and not separate discoveries.
        return len(self.expected) <= 1

    @override
    def release(self, builder: PlanBuilder) -> Release:
        table = builder.histogram(self.x, self.shape)
        tables = (table,)
        expected = None
        if self.expected:
            builder.need_levels("expected", table)
            levels = self.shape[0] if self.shape else builder.variable(table[0]).size
            expected = tuple(map(tuple, self._shares(levels).tolist()))

        method = self.measuring.method
        min_cell = builder.min_cell
        if builder.is_private:
            return noisy_tables.release_for(tables, method, self.pvalues, builder)
        if method == "table" and min_cell:
            return SuppressedCells(tables=tables, min_cell=min_cell)
        if method == "table":
            return OpenCells(tables=tables)
        resolution = self.measuring.resolution
        if min_cell:
            return SuppressedFit(
                tables=tables, min_cell=min_cell, expected=expected, resolution=resolution
            )
        return SealedFit(tables=tables, expected=expected, resolution=resolution)

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result | BatchResult:
        method = run.opened.release.method
        levels = run.question.block(run.tables[0]).cells
        measured, marginal = _measure(self._shares(levels), run)
        if len(measured) > 1:
            named = list(zip(self.expected, measured, strict=True))
            return batch_result(self.name, method, named, self.pvalues, self.adjust, run)
        (fit,) = measured
        if isinstance(fit, _MergedFit) and not fit.dof:
            result = suppressed_tables.no_result(self.name, method, fit.n)
        else:
            result = single_result(self.name, method, fit, self.pvalues, run)
        return replace(result, marginals=(marginal,))

    def _shares(self, levels: int) -> Reals:
        """Return distributions × levels, with each row scaled to add up to 1."""
        distributions = list(self.expected.values()) or [(1.0,) * levels]
        check_shares(distributions, levels)
        shares: Reals = distributions / np.sum(distributions, axis=1, keepdims=True)
        return shares


@dataclass(frozen=True, kw_only=True, eq=False)
class _Fitted(Measurement):
    """The fit to one distribution. Under the null, the counts are multinomial with its `shares`."""

    shares: Reals

    @property
    @override
    def null(self) -> Null:
        def draw(rng: np.random.Generator, count: int) -> Reals:
            histograms = rng.multinomial(self.n, self.shares, (count, 1))
            return tables.pearson(histograms, self.expected())

        return Null(draw, len(self.shares))

    @override
    def expected(self) -> Reals:
        return self.n * self.shares[None]

    @override
    def untested(self) -> Finding:
        # A fit lacks degrees of freedom only if all its levels are withheld.
        return super().untested() if self.dof else suppressed_tables.no_finding(self.n)

    @override
    def without_noise(self) -> Measurement:
        if self.dof != 1 or not self.resolution:
            return self
        # With two levels, the statistic can take only the values that whole counts give.
        return replace(self, statistic=tables.nearest_attainable(self.statistic, self.expected()))


@dataclass(frozen=True, kw_only=True, eq=False)
class _MergedFit(_Fitted):
    """The fit of a histogram whose withheld levels count as one.

    The counts decide which levels are merged, so the merged histogram's own null would not hold.
    Merging can only lower the statistic, so the null of the `unmerged` shares is conservative.
    """

    unmerged: Reals

    @property
    @override
    def reference_dof(self) -> int:
        return len(self.unmerged) - 1

    @property
    @override
    def null(self) -> Null:
        unmerged = _Fitted(n=self.n, dof=self.reference_dof, statistic=0.0, shares=self.unmerged)
        return unmerged.null


class _Fits(NamedTuple):
    """One measurement for each expected distribution, and what may be shown of the histogram."""

    measured: Sequence[Measurement]
    marginal: Marginal


def _measure(shares: Reals, run: FinishedRun) -> _Fits:
    if run.holds(NoisyValues):
        return _from_noisy_counts(shares, run)
    if run.holds(MergedFitValues):
        return _from_merged_statistics(shares, run)
    if run.holds(SuppressedCounts):
        return _from_merged_counts(shares, run)
    if run.holds(FitValues):
        return _from_statistics(shares, run)
    return _from_counts(shares, run)


def _from_statistics(shares: Reals, run: FinishedRun) -> _Fits:
    fitted = run.value(FitValues)
    n = fitted.records
    if fitted.singles_out_a_level:
        run.warn(_SKEWED_SHARES())
    if len(shares) > 1:
        verb = "determine" if fitted.determines_histogram else "narrow down, and can determine,"
        run.warn(_MANY_FITS(verb=verb))
    elif few_histograms(n, shares[0], fitted.statistics[0], fitted.resolution):
        run.warn(_HISTOGRAM_DETERMINED())
    _need_records(n)
    measured = [
        _Fitted(n=n, dof=len(row) - 1, statistic=value, shares=row, resolution=fitted.resolution)
        for row, value in zip(shares, fitted.statistics, strict=True)
    ]
    # The histogram stays hidden, so the result has only its column's name.
    (unknown,) = run.marginals(np.zeros(len(shares[0]), np.int64))
    return _Fits(measured, unknown)


def _from_counts(shares: Reals, run: FinishedRun) -> _Fits:
    (counts,) = run.value(PooledCounts).counts
    n = int(counts.sum())
    _need_records(n)
    measured = []
    for row in shares:
        statistic = float(tables.pearson(counts, n * row[None]))
        measured.append(_Fitted(n=n, dof=len(row) - 1, statistic=statistic, shares=row))
    (marginal,) = run.marginals(counts[0])
    return _Fits(measured, marginal)


def _from_merged_statistics(shares: Reals, run: FinishedRun) -> _Fits:
    fitted = run.value(MergedFitValues)
    withheld = fitted.withheld
    sealed = fitted.merged
    measured = _merged_fits(shares, withheld, sealed.records, sealed.statistics, sealed.resolution)
    # The server knows which levels are withheld, and no level's count.
    marginal = suppressed_tables.row_marginal(withheld, np.zeros(len(withheld), np.int64), run)
    suppressed_tables.warn_of_rows(marginal, bool(measured[0].dof), sealed.records, run)
    return _Fits(measured, marginal)


def _from_merged_counts(shares: Reals, run: FinishedRun) -> _Fits:
    histogram = run.value(SuppressedCounts)
    withheld = histogram.withheld[0]
    # One count for each level, and a last one for all the withheld levels together.
    counts = histogram.counts[0, :, 0]
    n = int(counts.sum())
    merged = merged_shares(shares, withheld)
    is_tested = merged[0] > 0
    expected = max(n, 1) * merged[:, None, is_tested]
    statistics = tables.pearson(counts[None, is_tested], expected).tolist()
    measured = _merged_fits(shares, withheld, n, statistics, resolution=None)
    marginal = suppressed_tables.row_marginal(withheld, counts[:-1], run)
    suppressed_tables.warn_of_rows(marginal, bool(measured[0].dof), n, run)
    return _Fits(measured, marginal)


def _merged_fits(
    shares: Reals, withheld: Bits, n: int, statistics: Sequence[float], resolution: float | None
) -> list[_MergedFit]:
    if not withheld.any():
        _need_records(n)
    merged = merged_shares(shares, withheld)
    is_tested = merged[0] > 0
    dof = int(is_tested.sum()) - 1
    return [
        _MergedFit(
            n=n,
            dof=dof,
            statistic=statistic,
            shares=merged_row[is_tested],
            unmerged=row,
            resolution=resolution,
        )
        for merged_row, row, statistic in zip(merged, shares, statistics, strict=True)
    ]


def _from_noisy_counts(shares: Reals, run: FinishedRun) -> _Fits:
    (noisy,), variance = noisy_tables.noisy_tables(run)
    measured = [
        noisy_tables.bootstrapped(noisy, variance, partial(_model, row), len(row) - 1)
        for row in shares
    ]
    (marginal,) = run.marginals(measured[0].columns)
    return _Fits(measured, marginal)


def _model(shares: Reals, drawn: Reals) -> noisy_tables.NullModel:
    """Return the counts that the null expects of noisy histograms, whose totals may be negative."""
    expected = drawn.sum(axis=-1, keepdims=True) * shares
    return noisy_tables.NullModel(expected, np.maximum(expected, 0))


def _need_records(n: int) -> None:
    if not n:
        raise TooFewRecordsError("the clients that finished hold no records")
