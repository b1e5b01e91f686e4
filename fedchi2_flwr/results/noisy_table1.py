"""A Table 1 under differential privacy. It has the fields of an exact one, and the noise's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from typing_extensions import override

from fedchi2_flwr.render.document import Chapter, Fact, Room, TableRow, TextTable
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import methods_text
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.results.noisy_rows import (
    Figures,
    NoisyFigure,
    NoisyRow,
    interval_columns,
    noisy_count,
    printed_rows,
    unrounded_rows,
)
from fedchi2_flwr.results.table1_result import ADJUSTMENTS, Table1Result
from fedchi2_flwr.results.table1_rows import SummaryRow, adjusted_pvalues
from fedchi2_flwr.stats.noisy_estimates import Z
from fedchi2_flwr.text import joined

_TESTS = {
    "noisy-chi-squared": "a χ²-type test with a parametric bootstrap for categories",
    "noisy-means": "a score test of equal means for numbers",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class NoisyTable1Result(Table1Result):
    """Each column, described by group, with noise in every number.

    Attributes
    ----------
    noise
        The standard deviation of the noise in one level's count in one group.
    intervals
        The groups' sizes, with their intervals. Each row has those of its own numbers.
    """

    rows: tuple[NoisyRow, ...]
    noise: float
    intervals: tuple[NoisyFigure, ...]

    @property
    @override
    def n(self) -> int:
        """The noisy number of records that are in a group."""
        (overall,) = Figures(self.intervals).counts("n", [None])
        return overall

    @override
    def chapter(self, room: Room) -> Chapter:
        exclusions = [
            *self._records_without_a_group(),
            "Each row leaves out the records that lack its value, or have an undeclared one.",
        ]
        return Chapter(
            title=self.heading,
            main_tables=[self._table()],
            facts=[Fact("records", noisy_count(self.n))],
            exclusions=exclusions,
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        estimated = ["Counts", "percentages", "means", "SDs"]
        if self.y:
            estimated.append("absolute standardised differences")
        yield (
            f"We describe the variables{self._by_group(' overall and')}. {joined(estimated)} were "
            "estimated from noisy sums, with 95% intervals for the noise alone."
        )
        if tests := self._test_names():
            yield f"Groups were compared by {tests}, allowing for the noise."
        yield from methods_text.pvalues(self, self.findings, self.adjust)

    @override
    def sheet_rows(self) -> list[SheetRow]:
        return [cell for row in self.rows for cell in unrounded_rows(row, self.groups)]

    @override
    def appended_columns(self) -> list[SheetRow]:
        return [ends for row in self.rows for ends in interval_columns(row, self.groups)]

    @override
    def _finding(self, row: SummaryRow) -> Finding:
        # A noisy total of 1 is no lone record, so the marginals only name the columns.
        names = filter(None, (row.name, self.y))
        marginals = tuple(Marginal(name=name, levels=(), totals=()) for name in names)
        return replace(super()._finding(row), marginals=marginals, excluded=None)

    @override
    def _table_with_groups(self) -> TextTable:
        test_headings = self._test_headings
        sizes = Figures(self.intervals).counts("n", [None, *self.groups])
        rows: list[TableRow] = []
        for row, adjusted in zip(self.rows, adjusted_pvalues(self.rows, self.adjust), strict=True):
            rows += printed_rows(row, self.groups, adjusted, len(test_headings))
        return TextTable(
            caption=f"Characteristics{self._by_group()}, with noise",
            headings=["", "Overall", *self.groups, *test_headings],
            subheadings=["", *(f"N = {noisy_count(size)}" for size in sizes)],
            rows=rows,
            notes=[*self._notes_on_marks(), *self._table_notes()],
        )

    @override
    def _notes_on_marks(self) -> Iterator[str]:
        in_a_group = Z * self.noise
        overall = in_a_group * math.sqrt(len(self.groups))
        size = max(figure.high - (figure.value or 0) for figure in self.intervals)
        margin = f"±{math.ceil(in_a_group):,} of the exact one"
        if self.y:
            margin += f" (±{math.ceil(overall):,} overall)"
        yield (
            f"~ Noise was added, for ε = {self.epsilon or 0:g}, so counts need not add up. 95 "
            f"times in 100, a count is within {margin}, and an N within ±{math.ceil(size):,}."
        )
        yield "[ ] holds the exact value as often. It allows for the noise, and not for sampling."
        yield "Undeclared values count as missing. A count within its margin of 0 may well be 0."

    @override
    def _table_notes(self) -> Iterator[str]:
        if any(row.levels for row in self.rows):
            yield "Percentages are of the records that have a value."
        if len(self.groups) > 1:
            pairs = ", averaged over all pairs of groups" if len(self.groups) > 2 else ""
            yield f"SMD: absolute standardised difference{pairs}. Noise tends to raise a small one."
        if tests := self._test_names():
            yield f"p allows for the noise: {tests}."
        if self.adjust:
            yield f"Adjusted by {ADJUSTMENTS[self.adjust]}."

    @override
    def _test_names(self) -> str:
        used = {row.test for row in self.rows}
        return joined(name for test, name in _TESTS.items() if test in used)
