"""The test of trend under `min_cell`: the marginals and Σ a·b·v, if no cell is small.

With the marginals, that sum can be solved for cells: in a 2×2 table, or with scores such as 0, 0, 1
or 0, 1, 1000. Rounding the statistic would not prevent it, since the sum is a whole number. So
every cell is checked, however large the table, and whatever can be solved for is 0 or at least k.
Declared scores count as method "table", as they do without `min_cell`.

Like a plain test, it is withheld if it repeats a row of its study's Table 1 that hides a count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts
from fedchi2_flwr.releases.summands.scores import ScoreProducts, ScoreValues, whole_scores
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    TREND_VERDICT,
    CrudeCheck,
    Shortfall,
    Unanswered,
    check_cells,
    counts_part,
)
from fedchi2_flwr.secagg.calculator.program import Program, Stage, Sum
from fedchi2_flwr.study.question import Question, SiteCounts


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
        hidden = self._repeated_row(scope)
        if hidden:
            parts["hidden counts"] = hidden.part

        def terms(site: SiteCounts) -> dict[str, ArrayLike]:
            own: dict[str, ArrayLike] = {"cells": site.stacks(self.tables)[0][0]}
            if hidden:
                own["hidden counts"] = hidden.terms(site)
            return own

        totals = Sum(parts, terms)
        yield totals

        stage = Stage()
        hides_nothing = [hidden.check(stage, totals["hidden counts"])] if hidden else []
        crude = CrudeCheck(stage, totals["cells"], self.min_cell, only_if=hides_nothing)
        weights = np.outer(*whole_scores(scope.question, self.tables[0]))
        weighted = (totals["cells"] * weights).sum()
        product_sum = stage.open(weighted, 1, limit=None, only_if=[crude.gate])
        yield stage
        if not all(check.all_passed for check in hides_nothing):
            return [Unanswered(Shortfall.UNDOES_TABLE1)]
        if crude.totals is None:
            return [crude.unanswered]
        rows, columns, _ = crude.totals
        return [ScoreValues(rows, columns, int(product_sum.multiples))]

    def _repeated_row(self, scope: Scope) -> HiddenCounts | None:
        (table,) = self.tables
        same = tuple(other for other in scope.record_sets if set(other.places) == set(table))
        return HiddenCounts.of(replace(scope, record_sets=same), self.min_cell, table, table)
