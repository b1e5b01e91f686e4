"""The test of trend under `min_cell`: the marginals and Σ a·b·v, if no cell is small.

With the marginals, that sum can be solved for cells: in a 2×2 table, or with scores such as 0, 0, 1
or 0, 1, 1000. Rounding the statistic would not prevent it, since the sum is a whole number. So
every cell is checked, however large the table, and whatever can be solved for is 0 or at least k.
Declared scores count as method "table", as they do without `min_cell`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.scores import ScoreProducts, ScoreValues, whole_scores
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    TREND_VERDICT,
    CrudeCheck,
    check_cells,
    counts_part,
)
from fedchi2_flwr.secagg.calculator.program import Program, Stage, Sum
from fedchi2_flwr.study.question import Question


@dataclass(frozen=True, kw_only=True)
class TrendProgram(ProgramSummand):
    """What `ScoreProducts` opens, behind a check. It ends with `ScoreValues` or `Unanswered`."""

    @property
    @override
    def precision(self) -> float:
        return ScoreProducts(self.tables).precision

    @override
    def check_levels(self, question: Question) -> None:
        ScoreProducts(self.tables).check_levels(question)
        cells = question.block(self.tables[0]).cells
        check_cells(cells, limits.MAX_CELLS_UNDER_SEAL, "a trend")

    @override
    def shows_cells(self, question: Question) -> bool:
        return ScoreProducts(self.tables).shows_cells(question)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        opened = ScoreProducts(self.tables).reveals(question)
        return TREND_VERDICT(largest=self.min_cell - 1), *opened

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        (block,) = scope.blocks
        parts = {"cells": counts_part(block.rows, block.columns)}
        totals = Sum(parts, lambda site: {"cells": site.stacks(self.tables)[0][0]})
        yield totals

        stage = Stage()
        crude = CrudeCheck(stage, totals["cells"], self.min_cell)
        weights = np.outer(*whole_scores(scope.question, self.tables[0]))
        weighted = (totals["cells"] * weights).sum()
        product_sum = stage.open(weighted, 1, limit=None, only_if=[crude.gate])
        yield stage
        if crude.totals is None:
            return [crude.unanswered]
        rows, columns, _ = crude.totals
        return [ScoreValues(rows, columns, int(product_sum.multiples))]
