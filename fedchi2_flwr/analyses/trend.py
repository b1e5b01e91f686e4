"""The linear-by-linear test of trend, for two ordered variables: z² = (N - 1) r².

Each level has a score, and r is the correlation of the two scores over all N records. The marginals
give each score's mean and variance, so all that is needed of the cells is one sum: that of row
score times column score. With two columns this is the Cochran–Armitage test, with N - 1 for its N.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import cautions, whole_table_answers
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import single_result
from fedchi2_flwr.inference.two_way import TwoWay
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import Method, PValues, Shape, X, Y
from fedchi2_flwr.releases.catalog import OpenCells, OpenScores, SuppressedCells
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.cells import PooledCounts, SuppressedCounts
from fedchi2_flwr.releases.summands.scores import ScoreValues, whole_scores
from fedchi2_flwr.releases.summands.whole_table.crude_table import Shortfall, Unanswered
from fedchi2_flwr.releases.whole_tables import CheckedTrend
from fedchi2_flwr.results.finding import Finding, Wording
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats import cellwise, montecarlo
from fedchi2_flwr.stats.tables import Counts, Reals, without_empty_levels
from fedchi2_flwr.study.labels import is_number
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.study.variables import Variable

# A simulated statistic this close to the observed one is the same value, computed another way.
_ROUNDING = 1e-9

_CELLS_DETERMINED = Template(
    "trend-shows-cells",
    "With two rows and two columns, or with declared scores, the marginals and the trend can "
    "determine pooled cells.",
    exposure=True,
    brief="These can determine cells.",
)


class Trend(Analysis, frozen=True):
    """Test whether one ordered column rises or falls with another."""

    name: ClassVar[str] = "trend"
    asked_as: ClassVar[str] = "test"
    switch: ClassVar[str] = "trend"
    takes_min_cell: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording(
        "Linear-by-linear test of trend",
        "{subject} follow a trend",
        "the two variables",
        test="the linear-by-linear association test",
    )

    trend: Annotated[
        bool,
        Setting(
            Section.METHOD,
            "Test for a linear trend in ordered levels, scored 0, 1, 2 … unless declared.",
        ),
    ] = False
    x: X = None
    y: Y = None
    shape: Shape = None
    method: Method = "auto"
    pvalues: PValues = PValues()

    def __post_init__(self) -> None:
        if self.method in ("sketch", "paper"):
            raise InputError("a trend is one number, so it has only methods 'exact' and 'table'")

    @override
    def release(self, builder: PlanBuilder) -> Release:
        tables = (builder.pair(self.x, self.y, self.shape),)
        if builder.min_cell and self.method == "table":
            return SuppressedCells(tables=tables, min_cell=builder.min_cell)
        if builder.min_cell:
            return CheckedTrend(tables=tables, min_cell=builder.min_cell)
        if self.method == "table":
            return OpenCells(tables=tables)
        return OpenScores(tables=tables)

    @override
    def check_levels(self, variables: Sequence[Variable]) -> None:
        # Words found in the data are sorted as text, which gives high, low, medium.
        for variable in variables:
            if variable.size > 2 and not all(map(is_number, variable.labels)):
                raise InputError(
                    f"a trend needs to know the order of the levels of {variable.name!r}; declare "
                    "them in that order in a study file"
                )

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result:
        release = run.opened.release
        scores = whole_scores(run.question, run.tables[0])
        if run.holds(Unanswered):
            return whole_table_answers.withheld_result(self.name, run.value(Unanswered), run)
        cells = None
        if run.holds(SuppressedCounts):
            suppressed = run.value(SuppressedCounts)
            # Merged rows have no one score.
            if suppressed.withheld.any():
                outcome = Unanswered(Shortfall.SMALL_COUNT)
                return whole_table_answers.withheld_result(self.name, outcome, run)
            cells = suppressed.counts[0, :-1]
            sums = _sums_of_table(cells, *scores)
        elif run.holds(PooledCounts):
            (cells,) = run.value(PooledCounts).counts
            sums = _sums_of_table(cells, *scores)
        else:
            sums = run.value(ScoreValues)
        marginals = cautions.checked_marginals(sums.rows, sums.columns, run)
        measured = _Correlation.of(sums, *scores)
        result = single_result(self.name, release.method, measured, self.pvalues, run)

        is_two_by_two = all(len(marginal.levels) == 2 for marginal in marginals)
        if cells is not None:
            result = replace(result, table=cellwise.with_residuals(without_empty_levels(cells)))
        elif is_two_by_two or release.counts_as(run.question) == "table":
            run.warn(_CELLS_DETERMINED())
        return replace(result, marginals=marginals)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Correlation(TwoWay):
    """The trend in one table.

    `z` is the root of the statistic, with the trend's sign. `standardised` are the scores of the
    rows and of the columns, with mean 0 and variance 1, for the levels that somebody has.
    """

    z: float
    standardised: tuple[Reals, Reals]

    @classmethod
    def of(cls, sums: ScoreValues, row_scores: Counts, column_scores: Counts) -> "_Correlation":
        n = int(sums.rows.sum())
        row_sum, row_spread = _moments(sums.rows, row_scores)
        column_sum, column_spread = _moments(sums.columns, column_scores)
        if not row_spread or not column_spread:
            raise InputError("a trend needs records at two or more different scores on each side")
        # N² times the covariance. It is a small difference of large numbers, so it is taken in
        # Python's integers.
        covariance = n * sums.product_sum - row_sum * column_sum
        r = covariance / math.sqrt(row_spread * column_spread)
        z = r * math.sqrt(n - 1)
        return cls(
            rows=sums.rows,
            columns=sums.columns,
            n=n,
            dof=1,
            statistic=z * z,
            z=z,
            standardised=(
                _standardised(sums.rows, row_scores),
                _standardised(sums.columns, column_scores),
            ),
        )

    @property
    @override
    def tolerance(self) -> float:
        return _ROUNDING

    @property
    @override
    def null(self) -> montecarlo.Null | None:
        def draw(rng: np.random.Generator, count: int) -> Reals:
            row_scores, column_scores = self.standardised
            drawn = montecarlo.null_tables(*self.filled, rng, count)
            r: Reals = row_scores @ drawn @ column_scores / self.n
            return (self.n - 1) * r * r

        return montecarlo.null_given(self.rows, self.columns, draw)

    @override
    def described(self, finding: Finding) -> Finding:
        return replace(finding, z=self.z)


def _sums_of_table(cells: Counts, row_scores: Counts, column_scores: Counts) -> ScoreValues:
    """Work out from an opened table what the sites would otherwise have summed."""
    product_sum = row_scores.astype(object) @ cells.astype(object) @ column_scores.astype(object)
    return ScoreValues(cells.sum(axis=1), cells.sum(axis=0), product_sum)


def _moments(totals: Counts, scores: Counts) -> tuple[int, int]:
    """Return the scores' sum over all records, and their spread: N² times their variance."""
    # As Python's integers, which cannot overflow.
    counts = totals.astype(object)
    values = scores.astype(object)
    score_sum = int(counts @ values)
    square_sum = int(counts @ values**2)
    return score_sum, int(counts.sum()) * square_sum - score_sum**2


def _standardised(totals: Counts, scores: Counts) -> Reals:
    score_sum, spread = _moments(totals, scores)
    held = scores[totals > 0].astype(float)
    standardised: Reals = (int(totals.sum()) * held - score_sum) / math.sqrt(spread)
    return standardised
