"""The result of many tests at once: a screening, a selection or several fits."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from typing_extensions import override

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.render.document import Chapter, Fact, Ranking, Room, TableRow, TextTable
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import count_tables, effect_tables, methods_text, phrases, run_text
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.finding import Finding, RecordBounds, bounds_left_out
from fedchi2_flwr.results.stored_values import (
    effect_columns,
    effects_in_one_row,
    finite_or_none,
    homogeneity_columns,
    with_nan_restored,
)
from fedchi2_flwr.stats.fdr import SaffronStep
from fedchi2_flwr.stats.tables import Reals

_ADJUSTMENTS = {"bh": "Benjamini–Hochberg", "holm": "Holm", "saffron": "SAFFRON"}
# The headings of a ranking's columns, each with its width in a terminal.
_TEST_COLUMNS = {"statistic": 13, "dof": 6, "p-value": 11, "adjusted": 11}
_RECORD_COLUMNS = {"records": 10, "left out": 9}
_BOUNDS_COLUMN = {"left out": 18}
# A batch can have 100,000 tests, so the JSON of each leaves these out unless it has them.
_OPTIONAL_KEYS = (
    "interval",
    "z",
    "odds_ratio",
    "merged_rows",
    "excluded_bounds",
    "notices",
    "marginals",
    "table",
    "strata",
    "effects",
    "homogeneity",
    "at_floor",
    "statistic_step",
    "n_is_rounded",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class BatchResult(ResultPart):
    """The result of many tests at once.

    Attributes
    ----------
    tests
        One `Finding` per table, in the order in which they were asked for.
    adjust, alpha
        The rule by which tests were `rejected`, and the error rate that it keeps.
    selected
        For feature selection, the positions in `tests` of the best k, best first.
    """

    kind: ClassVar[str] = "batch"

    tests: tuple[Finding, ...]
    adjust: str
    alpha: float
    selected: tuple[int, ...] = ()
    encoding_size: int | None = None
    resolution: float | None = None

    @classmethod
    @override
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        tests = [with_nan_restored(test) for test in stored["tests"]]
        return super().from_dict(stored | {"tests": tests})

    @override
    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict()
        for test in stored["tests"]:
            for key in _OPTIONAL_KEYS:
                # A zero is a value, although it equals False.
                value = test.get(key)
                if value is None or value is False or value == []:
                    test.pop(key, None)
        return stored

    @property
    @override
    def findings(self) -> tuple[Finding, ...]:
        return self.tests

    @property
    def statistics(self) -> Reals:
        """Each test's statistic, in the order of `tests`."""
        return np.array([test.statistic for test in self.tests])

    @property
    def pvalues(self) -> Reals:
        """Each test's p-value before adjustment, in the order of `tests`."""
        return np.array([test.pvalue for test in self.tests])

    @override
    def with_excluded(self, records: int) -> Self:
        tests = tuple(replace(test, excluded=test.left_out_of(records)) for test in self.tests)
        counts = {test.excluded for test in tests}
        shared = counts.pop() if len(counts) == 1 else None
        return replace(self, tests=tests, excluded=shared)

    @override
    def with_excluded_bounds(self, records: RecordBounds) -> Self:
        tests = tuple(
            replace(test, excluded_bounds=bounds_left_out(records, test.known_n))
            for test in self.tests
        )
        return replace(super().with_excluded_bounds(records), tests=tests)

    def with_decisions(
        self, steps: Sequence[SaffronStep | None], notices: Sequence[Notice]
    ) -> Self:
        """Return a copy in which a ledger's decisions take the place of the batch's own."""
        tests = [
            replace(test, pvalue_adjusted=None, rejected=step is not None and step.rejected)
            for test, step in zip(self.tests, steps, strict=True)
        ]
        return replace(self, tests=tuple(tests), adjust="saffron").with_notices(notices)

    @override
    def chapter(self, room: Room) -> Chapter:
        ranked = self._ranked()
        tables = count_tables.opened_tables(ranked, self.stratified_by, room.tests_with_counts)
        return Chapter(
            title=self.heading,
            conclusion=self._conclusion(ranked),
            ranking=self._ranking(ranked, room.ranked_tests),
            facts=[Fact("method", self.method)],
            tables=tables,
            levels_table=None if tables else count_tables.levels_table(ranked),
            levels_list=count_tables.levels_list(ranked),
            figures=effect_tables.forest_plots(ranked, room.plotted_effects),
            effects=effect_tables.effects_table(
                ranked, self.stratified_by, room.tests_with_effects
            ),
            exclusions=[run_text.records_left_out(self, self.tests)],
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        yield from methods_text.tests(self, self.tests)
        yield from methods_text.pvalues(self, self.tests, self.adjust)
        yield from methods_text.effects(self, self.tests)

    @override
    def sheet_rows(self) -> list[SheetRow]:
        ranks = {place: rank for rank, place in enumerate(self.selected, 1)}
        has_floor = any(test.at_floor for test in self.tests)
        rows = []
        for place, test in enumerate(self.tests):
            row = _test_columns(test)
            if ranks:
                row["rank"] = ranks.get(place)
            row["excluded"] = test.excluded
            if has_floor:
                row["at_floor"] = test.at_floor
            rows.append(row | _detail_columns(test))
        return rows

    @override
    def appended_columns(self) -> list[SheetRow]:
        rows = [effects_in_one_row(test.effects) | self._strata_column() for test in self.tests]
        for row, test in zip(rows, self.tests, strict=True):
            if test.statistic_step:
                row["statistic_step"] = test.statistic_step
            if test.homogeneity and test.homogeneity.step:
                row["homogeneity_step"] = test.homogeneity.step
            if test.n_is_rounded:
                row["n_is_rounded"] = True
        return rows

    def _ranked(self) -> list[Finding]:
        """Return the tests with the most interesting first."""
        if self.words.ranking == "selection":
            return [self.tests[place] for place in self.selected]
        if self.words.ranking == "closeness":
            return sorted(self.tests, key=lambda test: test.statistic)
        withheld = [test for test in self.tests if math.isnan(test.pvalue)]
        tested = [test for test in self.tests if not math.isnan(test.pvalue)]
        tested.sort(key=lambda test: (not test.rejected, test.pvalue, -test.statistic))
        return tested + withheld

    def _conclusion(self, ranked: Sequence[Finding]) -> str:
        count = len(self.tests)
        if self.words.ranking == "selection":
            return f"Selected the {len(self.selected):,} best of {count:,} features."
        rejected = sum(test.rejected for test in self.tests)
        rule = _ADJUSTMENTS[self.adjust]
        verdict = f"{rejected:,} of {count:,} hypotheses are rejected at {self.alpha:g} ({rule})."
        if self.words.ranking == "closeness" and self.tests[0].dof:
            return f"The best fit is {ranked[0].name!r}. {verdict}"
        return verdict

    def _ranking(self, ranked: Sequence[Finding], most: int) -> Ranking:
        shown = ranked[:most]
        with_records = any(phrases.left_out(test.excluded, test.excluded_bounds) for test in shown)
        columns = _TEST_COLUMNS | _RECORD_COLUMNS if with_records else _TEST_COLUMNS
        if any(test.excluded_bounds for test in shown):
            columns = columns | _BOUNDS_COLUMN
        table = TextTable(
            caption=f"{len(shown):,} of {len(self.tests):,} tests",
            headings=["", *columns, ""],
            rows=[_ranking_row(test, with_records) for test in shown],
        )
        return Ranking(table, widths=list(columns.values()), omitted=len(ranked) - len(shown))


def _ranking_row(test: Finding, with_records: bool) -> TableRow:
    statistic = phrases.WITHHELD
    if not math.isnan(test.statistic):
        statistic = phrases.statistic(test.statistic, test.statistic_step)
    adjusted = ""
    if test.pvalue_adjusted is not None:
        # "≤ 1" would say nothing.
        adjusted = phrases.pvalue(test.pvalue_adjusted, test.at_floor and test.pvalue_adjusted != 1)
    values = [statistic, str(test.dof), phrases.pvalue(test.pvalue, test.at_floor), adjusted]
    if with_records:
        values.append(f"{test.n:,}" if test.n else "")
        values.append(phrases.left_out(test.excluded, test.excluded_bounds))
    return TableRow(test.name, [*values, ", ".join(_remarks(test))])


def _remarks(test: Finding) -> Iterator[str]:
    if test.rejected:
        yield "rejected"
    if test.pvalue_method in ("monte-carlo", "bootstrap"):
        yield "simulated"
    if test.pvalue_method in ("exact", "bound"):
        yield test.pvalue_method
    if not test.dof:
        yield "untested"
    elif not test.reliable:
        yield "unreliable"
    if test.merged_rows:
        yield "rows merged"
    if test.statistic_step:
        yield "rounded down"


def _test_columns(test: Finding) -> SheetRow:
    """Return the columns that every test has."""
    return {
        "name": test.name,
        "statistic": finite_or_none(test.statistic),
        "pvalue": finite_or_none(test.pvalue),
        "dof": test.dof,
        "n": test.n,
        "cramers_v": finite_or_none(test.cramers_v),
        "correction": test.correction,
        "pvalue_method": test.pvalue_method,
        "pvalue_asymptotic": finite_or_none(test.pvalue_asymptotic),
        "pvalue_adjusted": finite_or_none(test.pvalue_adjusted),
        "rejected": test.rejected,
        "reliable": test.reliable,
    }


def _detail_columns(test: Finding) -> SheetRow:
    """Return an opened table as JSON in one cell, and the effects if they fit in one row."""
    row: SheetRow = {}
    if test.table:
        row["counts"] = json.dumps(test.table.counts)
        for name, marginal in zip(("row_levels", "column_levels"), test.marginals, strict=False):
            row[name] = json.dumps(marginal.levels, ensure_ascii=False)
    if len({effect.level for effect in test.effects}) == 1:
        row |= effect_columns(test.effects)
    return row | homogeneity_columns(test.homogeneity)
