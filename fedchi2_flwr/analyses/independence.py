"""Pearson's test of independence on one pooled table.

The method decides whether the server sees the table, only its statistic, or a sketch.
`inference.methods` chooses the release for each, and turns any of them into a `TwoWay`.
"""

from dataclasses import replace
from typing import ClassVar

from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import cautions, methods, suppressed_tables
from fedchi2_flwr.inference.contrasts import Contrast
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import single_result
from fedchi2_flwr.inference.two_way import Pearson, Sketched, TwoWay
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import Marginals, Measuring, PValues, Shape, X, Y
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.sketching import check_marginals
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats import cellwise
from fedchi2_flwr.study.question import Question, Table

# For a methods section. Ledgers store a hash of these words, so they must not change.
TEST = "Pearson's χ² test of independence"

_CELLS_DETERMINED = Template(
    "cells-determined",
    "The table has so few cells, or so regular a pattern, that its marginals and the statistic "
    "may determine the pooled cells (for 2×2, up to a sign). No protocol can avoid that. A "
    "coarser `resolution` helps a little; `epsilon` protects each record.",
    exposure=True,
    brief="On so small a table, these may determine the cells.",
)


class Independence(Analysis, frozen=True):
    """Test whether two columns are related, without pooling the sites' records."""

    name: ClassVar[str] = "test"
    asked_as: ClassVar[str] = "test"
    command: ClassVar[str] = "test"
    takes_epsilon: ClassVar[bool] = True
    takes_min_cell: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording(
        "χ² test of independence", "{subject} are related", "the two variables", test=TEST
    )

    x: X = None
    y: Y = None
    shape: Shape = None
    measuring: Measuring = Measuring()
    marginals: Marginals = None
    pvalues: PValues = PValues()
    contrast: Contrast = Contrast()

    def __post_init__(self) -> None:
        methods.check(self.measuring, self.pvalues)
        check_marginals(self.marginals)

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return self.measuring.method != "paper"

    @property
    @override
    def scipy_correction(self) -> bool:
        return self.pvalues.correction

    @override
    def release(self, builder: PlanBuilder) -> Release:
        table = builder.pair(self.x, self.y, self.shape)
        if self.marginals:
            builder.need_levels("marginals", table)
        return methods.release_for((table,), self.measuring, self.pvalues, builder, self.marginals)

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        self.contrast.check(question, tables[0])

    @override
    def conclude(self, run: FinishedRun) -> Chi2Result:
        method, (table,), encoding_size = methods.measure(self.measuring, run)
        if isinstance(table, suppressed_tables.Merged) and table.hides_something:
            result = self._with_rows_withheld(method, table, run)
        else:
            result = self._with_all_rows(method, table, encoding_size, run)
        effects = self.contrast.crude(run, run.tables[0], table, self.measuring.confidence)
        return replace(result, effects=effects)

    def _with_all_rows(
        self, method: str, table: TwoWay, encoding_size: int | None, run: FinishedRun
    ) -> Chi2Result:
        is_noisy = run.opened.release.budget is not None
        # Under `min_cell` there is a further row for the withheld ones, which is empty here.
        row_levels = run.question.block(run.tables[0]).rows
        rows = table.rows[:row_levels]
        if is_noisy:
            marginals = run.marginals(rows, table.columns)
        else:
            marginals = cautions.checked_marginals(rows, table.columns, run)
        if not table.dof:
            raise InputError("a test needs records, in at least two rows and two columns")
        result = self._tested(method, table, run)
        return replace(
            result,
            cramers_v=None if is_noisy else result.cramers_v,
            confidence=self.measuring.confidence if result.interval else None,
            encoding_size=table.size if isinstance(table, Sketched) else encoding_size,
            marginals=marginals,
        )

    def _tested(self, method: str, table: TwoWay, run: FinishedRun) -> Chi2Result:
        result = single_result(self.name, method, table, self.pvalues, run)
        if cautions.pins_down_cells(table):
            run.warn(_CELLS_DETERMINED())
        if isinstance(table, Pearson) and table.counts is not None:
            details = cellwise.describe(table.counts, self.pvalues.correction, run.rng)
            return replace(result, table=details)
        return result

    def _with_rows_withheld(
        self, method: str, table: suppressed_tables.Merged, run: FinishedRun
    ) -> Chi2Result:
        # The last row is that of the withheld ones together, and has no level.
        row_totals = table.rows[:-1]
        rows = suppressed_tables.row_marginal(table.withheld, row_totals, run)
        _, columns = run.marginals(row_totals, table.columns)
        suppressed_tables.warn_of_rows(rows, bool(table.dof), table.n, run)
        if table.dof:
            result = self._tested(method, table, run)
        else:
            result = suppressed_tables.no_result(self.name, method, table.n)
        details = suppressed_tables.details(table, result.table)
        return replace(result, marginals=(rows, columns), table=details)
