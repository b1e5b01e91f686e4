"""A paper's Table 1: each column described by group, with a test of whether the groups differ.

The first table of the release has the sizes of the groups. Each further one gives a row of the
result: a categorical column's counts by group, with Pearson's test, or a numeric column's means
and SDs, with Welch's. The rows of medians come from a second release. Without `y`, all records make
one group, and nothing is tested.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Self

import numpy as np
from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.inference import noisy_summary
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.table1_categories import categorical_row, withheld_row
from fedchi2_flwr.inference.table1_means import is_too_fine, numeric_row
from fedchi2_flwr.inference.table1_medians import median_rows
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import (
    Adjust,
    Columns,
    Numeric,
    PValues,
    Y,
    refuse_numbers_as_levels,
)
from fedchi2_flwr.releases.catalog import OpenTable1, SealedQuantiles, SuppressedTable1
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.ordered.median_rows import QuartilesByGroup
from fedchi2_flwr.releases.summands.table1_numbers import NumbersByGroup
from fedchi2_flwr.releases.summands.table1_sums import CountsByGroup, GroupSizes
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import Table1Result
from fedchi2_flwr.results.table1_rows import SummaryRow, with_adjusted_pvalues
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.study.variables import Variable

_MOST_GROUPS = 50

_SMALL_GROUP = Template(
    "small-group",
    "Everything is withheld, because a group of {column!r} has from 1 to {largest} records. Merge "
    "it with another by aliases, or list it under the column's `missing`.",
)
_SMALL_COHORT = Template(
    "small-cohort", "Everything is withheld, because there are only 1 to {largest} records."
)
_UNTESTED = Template(
    "rows-untested",
    "There is no p-value for {columns:list}: too much is withheld, or too little varies.",
)
_ROWS_WITHHELD = Template(
    "rows-withheld-whole",
    "Nothing of {columns:list} is shown. Either no group can be described, or some site found that "
    "another table could give away what this row hides, or the reverse: that of a closely related "
    "column, the same one in another order, or an answer from before the site's upgrade. If an "
    "earlier study had the levels in another order, use that one. In a federation, ask the sites "
    "to approve the study, which lifts this.",
)
_ROWS_GIVE_WAY = Template(
    "rows-totalled-again",
    "Nothing of {columns:list} is shown. Such a row is withheld if it would hide a count, even of "
    "missing values, and another analysis of the study opens that column's totals, which give "
    "the count away. Merge rare levels, keep the records that have a value with `where`, or leave "
    "the column, and any that it is made from, out of that analysis. A mean of clipped, recoded "
    "or computed numbers also counts as hiding one if some group has few different values.",
)
_MEANS_WITHHELD = Template(
    "means-withheld",
    "Means of {columns:list} are withheld, since they could show a small count or one person's "
    "number. Either a group has few numbers, or nearly all are one of two, or a few lie far from "
    "the rest. For those far out, list the column under `medians`, or give it a `range` with "
    '`outside = "clip"`. To count its different numbers instead, give it `levels` and no `range`, '
    "and leave it out of `numeric`.",
    informs=True,
)
_MEANS_UNAPPROVED = Template(
    "means-unapproved",
    "Means of {columns:list} are withheld, since the keepers must now round them, and some site's "
    "approval is from before that. Ask the sites to approve the study again.",
)
_UNRELIABLE = Template(
    "rows-unreliable",
    "The p-values for {columns:list} are asymptotic on sparse tables, and so unreliable.",
)
_TOO_FINE = Template(
    "spread-too-fine",
    "The numbers in {column!r} differ only in digits that are rounded away, so it has no SD or "
    "test. Give them in a smaller unit, or subtract a constant.",
)


class Table1(Analysis, frozen=True):
    """Describe columns by group, as in a paper's Table 1: n (%), means, medians and p-values."""

    name: ClassVar[str] = "table1"
    asked_as: ClassVar[str] = "table1"
    command: ClassVar[str] = "table1"
    takes_epsilon: ClassVar[bool] = True
    takes_min_cell: ClassVar[bool] = True
    usual_min_cell: ClassVar[int] = 5
    wording: ClassVar[Wording] = Wording("Table 1")

    y: Y = None
    columns: Columns = ()
    numeric: Numeric = ()
    medians: Annotated[
        tuple[str, ...],
        Setting(
            Section.COUNTING,
            "The columns of numbers that get median [Q1, Q3] and a rank test in a Table 1, and no "
            "mean. On the command line, separate them by commas.",
        ),
    ] = ()
    pvalues: PValues = PValues()
    adjust: Adjust = None

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return False

    @override
    def with_default_columns(self, available: Callable[[str | None], tuple[str, ...]]) -> Self:
        if self.columns or self.medians:
            return self
        return structs.replace(self, columns=available(self.y))

    @override
    def releases(self, builder: PlanBuilder) -> tuple[Release, ...]:
        names = self._names
        if not names:
            raise InputError("a Table 1 needs its columns")
        all_names = [canonical(name) for name in (*names, self.y or "")]
        if len(set(all_names)) < len(all_names):
            raise InputError("the study must name different columns, but names one twice")
        if builder.common.counting.drop_undeclared:
            raise InputError("a Table 1 would count undeclared values as missing; use `other`")
        if self.medians and builder.is_private:
            raise InputError(
                "a median is a record's own value, so `medians` cannot be had with epsilon; list "
                "those columns under `numeric` for noisy means, or leave epsilon out"
            )

        numeric = set(map(canonical, (*self.numeric, *self.medians)))
        rows = []
        for name in names:
            if canonical(name) in numeric or builder.common.counting.variable(name).numeric:
                rows.append(builder.numbers(name))
            else:
                rows.append(builder.column(name))
        group = builder.groups(self.y)
        with_medians = [builder.numbers(name) for name in self.medians]
        by_group = [(row, group) for row in rows if row not in with_medians]
        if builder.is_private:
            return (noisy_summary.release_for(by_group, self.pvalues, builder),)
        all_tables = ((group,), *by_group)
        sums: Release = OpenTable1(tables=all_tables)
        if builder.min_cell:
            sums = SuppressedTable1(tables=all_tables, min_cell=builder.min_cell)
        if not self.medians:
            return (sums,)
        quantiles = SealedQuantiles(
            tables=tuple((row, group) for row in rows if row in with_medians),
            min_cell=builder.min_cell,
            correction=self.pvalues.correction,
        )
        return sums, quantiles

    @property
    def _names(self) -> list[str]:
        """The columns in the order of their rows. Those that `columns` lacks come last."""
        names = list(self.columns)
        for further in (self.numeric, self.medians):
            listed = set(map(canonical, names))
            names += [name for name in further if canonical(name) not in listed]
        return names

    @override
    def check_levels(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            is_group = canonical(variable.name) == canonical(self.y or "")
            if is_group and variable.size > _MOST_GROUPS:
                raise InputError(
                    f"{variable.name!r} makes over {_MOST_GROUPS} groups; cut it at edges"
                )
            if not is_group:
                refuse_numbers_as_levels(variable)

    @override
    def conclude(self, run: FinishedRun) -> Table1Result:
        # A study file's top-level `adjust` may be meant for its other analyses.
        adjust = self.adjust if self.y else None
        if run.opened.release.budget:
            return noisy_summary.described(run, self.name, self.pvalues, adjust)
        group = run.question.variables[run.tables[0][0]]
        groups = run.value(GroupSizes)
        if groups.is_withheld:
            largest = (run.common.protection.min_cell or 0) - 1
            if self.y:
                run.warn(_SMALL_GROUP(column=group.name, largest=largest))
            else:
                run.warn(_SMALL_COHORT(largest=largest))
            # Which groups are empty is withheld too, so all are listed.
            shown = np.arange(len(groups.sizes))
        elif groups.sizes.any():
            shown = np.flatnonzero(groups.sizes)
        elif self.y:
            raise TooFewRecordsError(f"no record has a value in {group.name!r}")
        else:
            raise TooFewRecordsError(f"there is no record to describe{run.question.advice_on_or}")
        sizes = groups.sizes[shown]

        rows = [self._row(table, shown, sizes, run) for table in run.tables[1:]]
        for medians in run.further:
            rows += median_rows(medians, shown.tolist(), sizes.tolist())
            order = list(map(canonical, self._names))
            rows.sort(key=lambda row: order.index(canonical(row.name)))
        untested = [row.name for row in rows if row.pvalue is None]
        if untested and np.count_nonzero(sizes) > 1:
            run.warn(_UNTESTED(columns=untested))
        if not groups.is_withheld:
            _explain_withheld_rows(run)
            _explain_withheld_means(run)
        unreliable = [row.name for row in rows if not row.reliable]
        if unreliable:
            run.warn(_UNRELIABLE(columns=unreliable))
        return Table1Result(
            analysis=self.name,
            method=run.opened.release.method,
            y=group.name if self.y else None,
            groups=tuple(group.labels[place] for place in shown),
            group_sizes=tuple(None if groups.is_withheld else n for n in sizes.tolist()),
            rows=with_adjusted_pvalues(rows, adjust),
            adjust=adjust,
        )

    def _row(self, table: Table, shown: Counts, sizes: Counts, run: FinishedRun) -> SummaryRow:
        """Describe one column in the groups at the positions `shown`, which have these `sizes`."""
        variable = run.question.variables[table[0]]
        groups = run.value(GroupSizes)
        if variable.numeric:
            opened = run.value(NumbersByGroup, table)
            numbers = [opened.groups[place] for place in shown.tolist()]
            counts = [opened.n_of_withheld.get(place) for place in shown.tolist()]
            if is_too_fine(numbers):
                run.warn(_TOO_FINE(column=variable.name))
            return numeric_row(
                variable.name, numbers, None if groups.is_withheld else sizes.tolist(), counts
            )
        if groups.is_withheld:
            return withheld_row(variable, len(shown))
        min_cell = run.common.protection.min_cell or 0
        bounds = run.value(CountsByGroup, table).bounds(groups.sizes, min_cell)
        return categorical_row(variable, bounds[:, shown], sizes, self.pvalues, run.rng)


def _explain_withheld_rows(run: FinishedRun) -> None:
    """Name the rows of which nothing was opened. A site's veto has no flag that could say more."""
    withheld = []
    giving_way = []
    for table in run.tables[1:]:
        variable = run.question.variables[table[0]]
        if variable.numeric:
            numbers = run.value(NumbersByGroup, table)
            has_no_mean = all(group is None for group in numbers.groups)
            is_blank = has_no_mean and not (numbers.n_of_withheld or numbers.lacks_approval)
        else:
            hidden = run.value(CountsByGroup, table).hidden
            is_blank = bool(hidden and hidden.is_unknown.all())
        if is_blank and table in run.rows_totalled_again:
            giving_way.append(variable.name)
        elif is_blank:
            withheld.append(variable.name)
    for medians in run.further:
        for table in sorted(run.rows_totalled_again.intersection(medians.tables)):
            if medians.value(QuartilesByGroup, table).n is None:
                giving_way.append(run.question.variables[table[0]].name)
    if giving_way:
        run.warn(_ROWS_GIVE_WAY(columns=giving_way))
    if withheld:
        run.warn(_ROWS_WITHHELD(columns=withheld))


def _explain_withheld_means(run: FinishedRun) -> None:
    variables = run.question.variables
    columns = {
        variables[table[0]].name: run.value(NumbersByGroup, table)
        for table in run.tables
        if variables[table[0]].numeric
    }
    unapproved = [name for name, numbers in columns.items() if numbers.lacks_approval]
    if unapproved:
        run.warn(_MEANS_UNAPPROVED(columns=unapproved))
    withheld = [name for name in columns if None in columns[name].groups and name not in unapproved]
    if withheld:
        run.warn(_MEANS_WITHHELD(columns=withheld))
