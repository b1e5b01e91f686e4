"""Tables under `min_cell`: what is tested once some rows are withheld, and how that is shown.

A row with a small count is withheld, and the withheld rows are merged into one. With min_cell = 5:

=======  ======  ==============
Level    Pooled  Tested
=======  ======  ==============
A        2, 18
B        3, 17
C        10, 30  10, 30
D        15, 25  15, 25
A and B          5, 35
=======  ======  ==============

>>> tested = np.array([[0, 0], [0, 0], [10, 30], [15, 25], [5, 35]])
>>> table = merged(Pearson.of_table(tested), withheld=np.array([True, True, False, False]))
>>> round(table.statistic, 2), table.dof, table.reference_dof
(6.67, 2, 3)

The merged table has 2 degrees of freedom, which would give p = 0.036. But A and B were merged
because their first counts are low. Their deviations so share a sign and add up, where those of rows
chosen in advance would partly cancel, and χ²(2) would reject too often.

Merging never raises Pearson's statistic, by the Cauchy-Schwarz inequality, however the rows were
chosen. Here the pooled table's is 6.8. So the statistic is looked up in the pooled table's null,
χ²(3). That gives p = 0.083, which is at least the pooled table's own 0.079. The price is power: any
difference among the merged rows goes unseen.

The counts also decide whether a table keeps a statistic at all. So the error rate holds over all
tables asked, and not over those that get one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import NO_BOUND, TailBound
from fedchi2_flwr.inference.two_way import Pearson, TwoWay
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.summands.cells import SuppressedCounts
from fedchi2_flwr.releases.summands.pearson import MergedPearsonValues
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.stats.cellwise import TableDetails
from fedchi2_flwr.stats.montecarlo import Null
from fedchi2_flwr.stats.tables import Counts, degrees_of_freedom
from fedchi2_flwr.study.question import Table

_MERGED = Template(
    "rows-withheld",
    "To hide counts from 1 to {largest}, the levels {labels:list} are withheld. The test is on the "
    "counts with them merged into one level. Their own counts chose them, so the p-value refers to "
    "the unmerged table's degrees of freedom, and errs on the high side.",
)
_NOTHING_LEFT = Template(
    "no-statistic",
    "There is no statistic: too little is left once counts from 1 to {largest} are hidden. "
    "{remedy}",
)
_UNDOES_TABLE1 = Template(
    "test-undoes-table1",
    "A test is withheld if the study's Table 1 hides a count of the same two columns, even that of "
    "the missing values, since the test's totals would give it away. See that row of the Table 1, "
    "or take the column out of the Table 1. Since the row has been opened, the sites must then "
    "approve the study.",
)
_WITHHELD_WHOLE = Template(
    "test-withheld-whole",
    "Not even the totals of a table are shown. Either one of them is small, or some site found "
    "that another table could give away what this one hides, or the reverse: that of a closely "
    "related column, or the same one in another order. If an earlier study had the levels in "
    "another order, use that one. In a federation, ask the sites to approve the study, which lifts "
    "this.",
    informs=True,
)
_MANY_MERGED = Template(
    "tables-merged",
    "To hide counts from 1 to {largest}, {count:,} table(s) were tested with some rows merged. "
    "Their p-values refer to the unmerged degrees of freedom, and err on the high side.",
    quiet=True,
)
_MANY_LOST = Template(
    "tables-withheld",
    "To hide counts from 1 to {largest}, {count:,} table(s) have no statistic.",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Merged(Pearson):
    """Pearson's statistic of a table with merged rows, referred to the unmerged table's null.

    The `withheld` rows are empty, and one more row at the end is their sum. If nothing is withheld,
    the test is the plain one. Without degrees of freedom, the table has no statistic.
    """

    # One flag for each level, and so none for the last row.
    withheld: Bits
    # The opened cells, if any. Unlike `counts`, they include the empty rows and columns.
    cells: Counts | None = None

    @property
    def hides_something(self) -> bool:
        """Whether a row is withheld, or the statistic is."""
        lacks_statistic = self.dof < degrees_of_freedom(self.rows, self.columns)
        return bool(self.withheld.any() or lacks_statistic)

    @property
    def rows_lost(self) -> int:
        """How many fewer rows the table has for the merging."""
        return max(int(self.withheld.sum()) - 1, 0)

    @property
    @override
    def reference_dof(self) -> int:
        _, columns = self.filled
        return self.dof + self.rows_lost * (len(columns) - 1)

    @property
    @override
    def null(self) -> Null | None:
        """The null of an unmerged table in which the withheld rows share their sum evenly.

        Their true totals are hidden, so this is an approximation. Three rows that hold 20 records
        between them are taken to have 6, 7 and 7.
        """
        parts = self.rows_lost + 1
        even_totals = (self.rows[-1] + np.arange(parts)) // parts
        rows = np.append(self.rows[:-1], even_totals)
        return Pearson.sealed(rows, self.columns, self.statistic, 0.0).null

    @override
    def tail(self) -> TailBound:
        # Pearson's tail would be that of the merged table, which is too light.
        return NO_BOUND if self.rows_lost else super().tail()

    @override
    def untested(self) -> Finding:
        if self.hides_something and not self.dof:
            return no_finding(self.n)
        return super().untested()

    @override
    def described(self, finding: Finding) -> Finding:
        return replace(super().described(finding), merged_rows=int(self.withheld.sum()) or None)


def check_method(method: str, known_marginals: object = None) -> None:
    """Refuse a method that cannot go with `min_cell`."""
    if method in ("sketch", "paper") or known_marginals:
        raise InputError(
            "min_cell goes with method 'exact' or 'table', and not with sketches or known "
            "marginals, which need the marginals in the open"
        )


def merged(table: Pearson, withheld: Bits, cells: Counts | None = None) -> Merged:
    """Mark a measured table as one whose last row is the sum of its `withheld` rows."""
    return Merged(**vars(table), withheld=withheld, cells=cells)


def of_counts(table: SuppressedCounts) -> list[Merged]:
    """Measure each layer of a table whose cells were opened, but for the withheld rows."""
    return [
        merged(Pearson.of_table(counts), withheld, cells=counts)
        for counts, withheld in zip(table.counts, table.withheld, strict=True)
    ]


def of_statistics(table: MergedPearsonValues) -> list[Merged]:
    """Measure each layer of a table whose cells stayed sealed."""
    values = table.merged
    measured = []
    for layer, statistic in enumerate(values.statistics):
        sealed = Pearson.sealed(
            values.rows[layer], values.columns[layer], statistic, values.resolution
        )
        if not table.has_statistic[layer]:
            sealed = replace(sealed, dof=0)
        measured.append(merged(sealed, table.withheld[layer]))
    return measured


def no_finding(n: int) -> Finding:
    """Return the finding for a table that is withheld. Its NaN cannot be mistaken for a p-value."""
    return Finding(
        name="",
        statistic=math.nan,
        pvalue=math.nan,
        dof=0,
        n=n,
        pvalue_method="withheld",
        pvalue_adjusted=None,
        reliable=False,
    )


def no_result(analysis: str, method: str, n: int) -> Chi2Result:
    """Return the result of a single test whose table is withheld."""
    return Chi2Result(
        analysis=analysis,
        method=method,
        statistic=math.nan,
        pvalue=math.nan,
        dof=0,
        n=n,
        reliable=False,
        pvalue_method="withheld",
        pvalue_asymptotic=None,
        tested=math.nan,
        reference_dof=0,
    )


def marginals_of(measured: TwoWay, run: FinishedRun, table: Table) -> tuple[Marginal, ...]:
    """Return the labelled marginals of any two-way table. The sum of withheld rows is no level."""
    levels = run.question.block(table).rows
    rows = measured.rows[:levels]
    marginals = run.marginals(rows, measured.columns, table=table)
    if isinstance(measured, Merged):
        return row_marginal(measured.withheld, rows, run, table), marginals[1]
    return marginals


def row_marginal(
    withheld: Bits, totals: Counts, run: FinishedRun, table: Table | None = None
) -> Marginal:
    """Label the first variable's totals, with None for that of each level that is withheld."""
    # A withheld level's total is 0 here. Adding its flag keeps it from being dropped as empty.
    labelled = run.marginals(totals + withheld, table=table)[0]
    shown = [
        None if is_withheld else total
        for total, is_withheld in zip(totals.tolist(), withheld, strict=True)
        if total or is_withheld
    ]
    return replace(labelled, totals=tuple(shown))


def details(table: Merged, described: TableDetails | None) -> TableDetails | None:
    """Lay out the cells for the reader: withheld rows in their places as None, and their sum apart.

    `described` holds the details of the merged table, if it has any. Sealed cells give None.
    """
    if table.cells is None:
        return None
    if described:
        filled_rows = np.flatnonzero(table.rows)
        residuals = dict(zip(filled_rows, described.residuals, strict=True))
    else:
        residuals = {}
        described = TableDetails(
            counts=(), residuals=(), divergences={}, fisher_pvalue=None, fisher_simulated=False
        )
    if table.rows_lost:
        # These tests would take the merged rows for a level that was fixed in advance.
        left_blank = dict.fromkeys(described.divergences)
        described = replace(
            described, divergences=left_blank, fisher_pvalue=None, fisher_simulated=False
        )
    cells = table.cells[:, table.columns > 0]
    shown = np.flatnonzero(table.withheld | (table.rows[:-1] > 0))

    def bounds_of(row: int) -> tuple[tuple[int, int], ...]:
        # A withheld row is zero here, and could hold anything up to the merged row.
        most = cells[-1] if table.withheld[row] else cells[row]
        return tuple(zip(cells[row].tolist(), most.tolist(), strict=True))

    return replace(
        described,
        counts=tuple(None if table.withheld[row] else tuple(cells[row].tolist()) for row in shown),
        residuals=tuple(residuals.get(row) for row in shown),
        merged=tuple(cells[-1].tolist()) if table.rows[-1] else None,
        bounds=tuple(map(bounds_of, shown.tolist())) if cells.any() else None,
    )


def warn_of_rows(marginal: Marginal, tested: bool, n: int, run: FinishedRun) -> None:
    """Say which levels of a table of `n` records are withheld, or that too little is left."""
    levels = zip(marginal.levels, marginal.totals, strict=True)
    withheld = [label for label, total in levels if total is None]
    if not tested and run.repeats_table1:
        run.warn(_UNDOES_TABLE1())
    elif not tested:
        run.warn(_NOTHING_LEFT(largest=run.largest_hidden_count, remedy=_remedy(run)))
        if withheld and not n:
            run.warn(_WITHHELD_WHOLE())
    elif withheld:
        run.warn(_MERGED(largest=run.largest_hidden_count, labels=withheld))


def warn_of_batch(tables: Sequence[TwoWay], run: FinishedRun) -> None:
    """Say how many tables of a batch were tested with rows merged, and how many not at all."""
    suppressed = [table for table in tables if isinstance(table, Merged)]
    with_merged_rows = sum(bool(table.withheld.any()) for table in suppressed if table.dof)
    if with_merged_rows:
        run.warn(_MANY_MERGED(largest=run.largest_hidden_count, count=with_merged_rows))
    without_statistic = sum(math.isnan(table.untested().pvalue) for table in suppressed)
    if without_statistic:
        run.warn(_MANY_LOST(largest=run.largest_hidden_count, count=without_statistic))
        if run.repeats_table1:
            run.warn(_UNDOES_TABLE1())
        elif any(table.withheld.all() and not table.n for table in suppressed):
            run.warn(_WITHHELD_WHOLE())


def _remedy(run: FinishedRun) -> str:
    """Advise from the table's shape alone, so that the advice shows nothing of the counts."""
    shape = run.question.shape_of(run.tables[0])
    if max(shape) <= 2:
        return (
            "Two levels cannot be merged, so it takes more records of the rare one: widen any "
            "subgroup in `where`, or move the cut-off that defines the levels."
        )
    merge = "Merge rare levels with aliases or `other`"
    # After a swap, only two rows would be left to merge.
    if len(shape) == 1 or shape[-1] <= 2:
        return f"{merge}."
    return f"{merge}, or swap x and y, since only rows can be withheld."
