"""A Table 1: the patients' characteristics by group, as a paper's first table has them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from typing_extensions import override

from fedchi2_flwr.render import spreadsheet
from fedchi2_flwr.render.document import Chapter, Fact, Room, TableRow, TextTable
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import count_ranges, methods_text, phrases, run_text
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.results.table1_rows import (
    QUARTILE_DIGITS,
    SummaryRow,
    adjusted_pvalues,
    bound_columns,
    printed_rows,
    quartile_columns,
    unrounded_rows,
)
from fedchi2_flwr.text import joined

ADJUSTMENTS = {"bh": "Benjamini and Hochberg's rule", "holm": "Holm's rule"}
# In JSON, a row has only the keys of its own type of column.
_KEYS_OF_CATEGORIES = ("levels", "counts", "bounds", "merged")
_KEYS_OF_MEANS = (
    "mean",
    "sd",
    "overall_mean",
    "overall_sd",
    "denominator_dof",
    "mean_bounds",
    "sd_bounds",
    "overall_mean_bounds",
    "overall_sd_bounds",
)
_KEYS_OF_MEDIANS = (
    *(
        f"{scope}{figure}{bounds}"
        for scope in ("", "overall_")
        for figure in ("median", "q1", "q3")
        for bounds in ("", "_bounds")
    ),
    "precision",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Table1Result(ResultPart):
    """Each column, described by group.

    Attributes
    ----------
    y, groups, group_sizes
        The column of the groups, its levels that have records, and how many each has. A table
        of one cohort has no `y`, and the one group "Overall".
    rows
        For each column its `name`, `missing`, `smd` and `pvalue`, and either its `levels` and
        `counts` (levels × groups) or its `n`, `mean` and `sd` in each group. None is withheld.
        A row of medians has `median`, `q1` and `q3` for the last two, and their `precision`.
        `bounds` has the least and the most of each count. Where one is hidden, `pvalue` and
        `pvalue_low` are the largest and the smallest p-value that fit.
    adjust
        The rule behind each row's `pvalue_adjusted`, if one was asked for.
    """

    kind: ClassVar[str] = "table1"

    y: str | None
    groups: tuple[str, ...]
    group_sizes: tuple[int | None, ...]
    rows: tuple[SummaryRow, ...]
    adjust: str | None = None

    @property
    def n(self) -> int | None:
        """The records that are in a group, or None if a group's size is withheld."""
        return None if None in self.group_sizes else sum(filter(None, self.group_sizes))

    @property
    @override
    def findings(self) -> tuple[Finding, ...]:
        return tuple(map(self._finding, self.rows))

    @override
    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict()
        for row, stored_row in zip(self.rows, stored["rows"], strict=True):
            for key in _unused_keys(row):
                stored_row.pop(key, None)
            if not row.at_floor:
                stored_row.pop("at_floor", None)
        return stored | {"n": self.n}

    @property
    @override
    def records_counted(self) -> tuple[int | None]:
        return (self.n,)

    @override
    def with_excluded(self, records: int) -> Self:
        return replace(self, excluded=records - self.n if self.n else self.n)

    @override
    def to_markdown(self) -> str:
        """Return the table with its caption and notes, and then any warnings."""
        return run_text.markdown_with_warnings(run_text.standing_alone(self._table(), self), self)

    @override
    def to_csv(self) -> str:
        """Return the table as it is printed, and last what any ranges or marks mean.

        `to_frame` has the unrounded numbers.
        """
        notes = list(self._notes_on_marks())
        if self.where:
            notes.append(f"Subgroup: {joined(self.where)}")
        return spreadsheet.csv_of_table(self._table(), " ".join(notes))

    @override
    def chapter(self, room: Room) -> Chapter:
        records = phrases.WITHHELD
        if self.n is not None:
            records = phrases.records(self.n, self.excluded, self.excluded_bounds)
        exclusions = self._records_without_a_group()
        if any(row.may_lack_values for row in self.rows):
            exclusions.append(
                "Each row leaves out the records that lack its value, and gives their number."
            )
        return Chapter(
            title=self.heading,
            main_tables=[self._table()],
            facts=[Fact("records", records)],
            exclusions=exclusions,
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        described = []
        if any(row.counts for row in self.rows):
            described.append("categorical variables as n (%)")
        if any(row.mean for row in self.rows):
            described.append("numeric variables as mean (SD)")
        if with_medians := [row.name for row in self.rows if row.median]:
            described.append(f"{joined(with_medians)} as median [Q1, Q3]")
        yield f"We describe {joined(described)}{self._by_group(', overall and')}."
        if with_medians:
            yield (
                "Quartiles are those of the pooled records, by Hyndman and Fan's definition 2 (R's "
                f"type 2), to {QUARTILE_DIGITS} significant digits."
            )
        if tests := self._test_names():
            differences = ""
            if len(with_medians) < len(self.rows):
                differences = (
                    ", and by absolute standardised differences (Yang and Dalton's for categories)"
                )
            yield f"Groups were compared by {tests}{differences}."
        if any(row.median and row.test for row in self.rows):
            yield "Rank tests are corrected for ties, and their p-values are asymptotic."
        if any(row.has_ranges for row in self.rows):
            yield (
                "Where counts were hidden, we give bounds that hold for every table that fits what "
                "was opened. To judge a p-value by its upper bound is conservative."
            )
        # Only a stored result of an earlier release can show such a count.
        missing = (count for row in self.rows for count in row.missing_by_group if count)
        if any(count < (self.min_cell or 0) for count in missing):
            yield "Small counts of missing values were not withheld."
        yield from methods_text.pvalues(self, self.findings, self.adjust)

    @override
    def sheet_rows(self) -> list[SheetRow]:
        return [cell for row in self.rows for cell in unrounded_rows(row, self.groups)]

    @override
    def appended_columns(self) -> list[SheetRow]:
        groups = len(self.groups)
        cells = [cell for row in self.rows for cell in bound_columns(row, groups)]
        if not any(row.median for row in self.rows):
            return cells
        quartiles = (cell for row in self.rows for cell in quartile_columns(row, groups))
        return [own | bounds for own, bounds in zip(quartiles, cells, strict=True)]

    @property
    def _group_marginal(self) -> Marginal:
        return Marginal(name=self.y or "", levels=self.groups, totals=self.group_sizes)

    def _by_group(self, lead: str = "") -> str:
        """Return words such as " by arm" to follow the `lead`, or nothing for one cohort."""
        return f"{lead} by {self.y}" if self.y else ""

    def _records_without_a_group(self) -> list[str]:
        if not self.y:
            return []
        return [run_text.records_left_out(self, self.findings, f"have no group in {self.y}")]

    def _finding(self, row: SummaryRow) -> Finding:
        excluded = None
        if row.missing is not None and self.excluded is not None:
            excluded = row.missing + self.excluded
        # In a finding, a level without a total is one that was merged for the test.
        marginal = _open_levels(row.marginal) if row.bounds else row.marginal
        return Finding(
            name=f"{row.name} × {self.y}" if self.y else row.name,
            statistic=math.nan if row.statistic is None else row.statistic,
            pvalue=math.nan if row.pvalue is None else row.pvalue,
            pvalue_adjusted=row.pvalue_adjusted,
            pvalue_method=row.pvalue_method,
            dof=row.dof or 0,
            n=sum(row.totals),
            correction=row.correction,
            reliable=row.reliable,
            at_floor=row.at_floor or None not in (row.pvalue_low, row.pvalue),
            marginals=(marginal, self._group_marginal) if self.y else (marginal,),
            excluded=excluded,
        )

    @property
    def _test_headings(self) -> list[str]:
        if len(self.groups) < 2:
            return []
        return ["SMD", "p", "Adjusted p"] if self.adjust else ["SMD", "p"]

    def _table(self) -> TextTable:
        table = self._table_with_groups()
        if self.y:
            return table
        # The one group would only repeat the overall column.
        return replace(
            table,
            headings=table.headings[:2],
            subheadings=table.subheadings[:2],
            rows=[replace(row, values=row.values[:1]) for row in table.rows],
        )

    def _table_with_groups(self) -> TextTable:
        test_headings = self._test_headings
        sizes = [
            phrases.WITHHELD if size is None else f"N = {size:,}"
            for size in (self.n, *self.group_sizes)
        ]
        rows: list[TableRow] = []
        for row, adjusted in zip(self.rows, adjusted_pvalues(self.rows, self.adjust), strict=True):
            rows += printed_rows(row, len(self.groups), adjusted, len(test_headings))
        return TextTable(
            caption=f"Characteristics{self._by_group()}",
            headings=["", "Overall", *self._group_marginal.shown_levels, *test_headings],
            subheadings=["", *sizes],
            rows=rows,
            notes=list(self._table_notes()),
        )

    def _table_notes(self) -> Iterator[str]:
        if any(row.counts for row in self.rows):
            yield "Percentages are of the records that have a value."
        if any(row.median for row in self.rows):
            yield f"Quartiles are of R's type 2, from values to {QUARTILE_DIGITS} digits."
        if len(self.groups) == 2:
            yield "SMD: absolute standardised difference."
        elif len(self.groups) > 2:
            yield "SMD: absolute standardised difference, averaged over all pairs of groups."
        if tests := self._test_names():
            yield f"p: {tests}."
        if self.adjust:
            yield f"Adjusted by {ADJUSTMENTS[self.adjust]}."
        if any(row.pvalue_method == "monte-carlo" for row in self.rows):
            yield "‡ Simulated, because the table is sparse."
        if not all(row.reliable for row in self.rows):
            yield "? Unreliable, because the table is sparse."
        yield from self._notes_on_marks()
        yield from self._notes_on_withheld_levels()

    def _notes_on_marks(self) -> Iterator[str]:
        """Explain the cells that are not plain numbers. Even a CSV file needs that."""
        has_hidden_counts = any(row.has_ranges for row in self.rows)
        rounded = [row.name for row in self.rows if row.mean_bounds]
        if has_hidden_counts:
            yield "Small counts are hidden, and so are counts that would give them away."
        if rounded:
            yield (
                f"Means and SDs of {joined(rounded)} are rounded, since their last digits could "
                "show a count."
            )
        bounded = [row.name for row in self.rows if _has_bounded_ranks(row)]
        if bounded:
            reason = "some values are too close to be ranked apart"
            if self.min_cell:
                reason = f"exact ones could show a count, or {reason}"
            yield f"Quartiles or tests of {joined(bounded)} are ranges, since {reason}."
        if has_hidden_counts or rounded or bounded:
            yield "Each range holds the true value. Judge a p-value by its upper end."

    def _notes_on_withheld_levels(self) -> Iterator[str]:
        has_withheld = any(None in (row.counts or row.n or ()) for row in self.rows)
        if has_withheld and not any(row.has_ranges for row in self.rows):
            yield f"Withheld to hide counts from 1 to {(self.min_cell or 0) - 1}."
        if any(row.merged for row in self.rows):
            yield (
                "The SMD and the test then take the withheld levels as one, and the p-value errs "
                "on the high side."
            )

    def _test_names(self) -> str:
        """Name the tests that the rows used, or return nothing if none was tested."""
        pearson = "Pearson's χ² test"
        if any(row.correction for row in self.rows if not row.median):
            pearson += " (with Yates' correction for 2×2 tables)"
        wilcoxon = "Wilcoxon's rank-sum test"
        if any(row.correction for row in self.rows if row.median):
            wilcoxon += " (with continuity correction)"
        names = {
            "chi-squared": pearson,
            "welch-t": "Welch's t-test",
            "welch-anova": "Welch's ANOVA",
            "wilcoxon": wilcoxon,
            "kruskal-wallis": "the Kruskal–Wallis test",
        }
        used = {row.test for row in self.rows}
        return joined(name for test, name in names.items() if test in used)


def _unused_keys(row: SummaryRow) -> tuple[str, ...]:
    if row.median:
        return *_KEYS_OF_CATEGORIES, *_KEYS_OF_MEANS
    if row.n:
        return *_KEYS_OF_CATEGORIES, *_KEYS_OF_MEDIANS
    return "n", *_KEYS_OF_MEANS, *_KEYS_OF_MEDIANS


def _has_bounded_ranks(row: SummaryRow) -> bool:
    """Say whether a row of medians has a range to print. Narrow bounds give one p-value."""
    with_bounds = count_ranges.pvalue(row.pvalue_low, row.pvalue, at_floor=False)
    without = count_ranges.pvalue(None, row.pvalue, at_floor=False)
    return bool(row.median_bounds or (row.median and with_bounds != without))


def _open_levels(marginal: Marginal) -> Marginal:
    pairs = zip(marginal.levels, marginal.totals, strict=True)
    totals = {level: total for level, total in pairs if total is not None}
    return replace(marginal, levels=tuple(totals), totals=tuple(totals.values()))
