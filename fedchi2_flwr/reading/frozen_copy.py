"""A copy of some columns of a source, from which a study gets what it would from the source.

The copy is taken after reading: in the names and codes of the site's mapping, without rows of
totals, and with each row's count. So no later change to the file, the mapping or the settings can
alter it. The cells are still unparsed, since each study says how it reads them.

Reading checks some things for the study in hand. The copy keeps what they need, and `select` makes
them: a column that cannot be read or has too many values, `shape_signs`, and a footer.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.limits import MAX_LEVELS
from fedchi2_flwr.reading import reader, shape_signs
from fedchi2_flwr.reading.layout import MOST_VALUES, too_many_levels
from fedchi2_flwr.reading.records import Column, Records, TotalLabel, Wanted
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading


class ColumnFault(NamedTuple):
    """Why a column could not be read. `fault` is the name of a `Fault`."""

    fault: str
    detail: str
    names_column: bool


@dataclass(frozen=True)
class FrozenCopy:
    """The records in the columns that a site allows.

    Attributes
    ----------
    records
        Those columns that could be read.
    faults
        For each other one, by its canonical name, the refusal that a study of it meets.
    seeks_footer
        Whether a study's columns are searched for a footer.
    totals
        For each row or level of totals, its label in every column that marks it.
    """

    records: Records
    faults: dict[str, ColumnFault] = field(default_factory=dict, repr=False)
    seeks_footer: bool = False
    totals: Sequence[Sequence[TotalLabel]] = field(default=(), repr=False)

    @classmethod
    def read(
        cls,
        source: object,
        reading: Reading,
        allowed: tuple[str, ...],
        needed: Sequence[str] = (),
        name: str | None = None,
    ) -> Self:
        """Copy the `allowed` columns of a site's source, whose site has this `name`.

        A fault in one column harms only the studies of that column, as it does without a copy.
        RecordsError is raised if no column can be read, or one of those that are `needed` now.
        """

        def read(names: Sequence[str]) -> Records:
            wanted = Wanted(tuple(names), tuple(names), for_any_study=True)
            return reader.read_at_site(source, reading, wanted, allowed, name)

        faults: dict[str, ColumnFault] = {}
        try:
            records = read(allowed)
        except RecordsError:
            # This spares a file that cannot be read at all one attempt for each column.
            if needed:
                read(needed)
            faults = _faults_by_column(read, allowed)
            readable = [column for column in allowed if canonical(column) not in faults]
            if not readable:
                raise
            records = read(readable)
        totals = [_labels_of(total, records) for total in records.totals]
        return cls(replace(records, totals=()), faults, reader.seeks_footer(reading), totals)

    @property
    def columns(self) -> list[str]:
        """The canonical names of the columns that hold records."""
        return [canonical(column.name) for column in self.records.columns]

    def select(self, wanted: Wanted) -> Records:
        """Return what reading the source would have given a study, or raise as that would have."""
        records = self.records
        names = self.columns if wanted.names is None else wanted.names
        columns = list(dict.fromkeys(map(self._column, names)))
        issues = [issue for issue in records.issues if _concerns(issue, names, wanted.unbounded)]
        issues += shape_signs.issues_for(records.signs, names, records.origin)

        unbounded = set(map(canonical, wanted.unbounded))
        for column in columns:
            is_bounded = canonical(column.name) not in unbounded
            if is_bounded and column.cells.count_distinct() > MOST_VALUES:
                raise too_many_levels(records.origin, column.name, MAX_LEVELS)

        # A study can leave a row of totals out by its label, but only in one of its own columns.
        own = {column.name for column in columns}
        totals = [
            next((label for label in labels if label.column in own), labels[0])
            for labels in self.totals
        ]
        selected = replace(
            records,
            columns=columns,
            issues=tuple(issues),
            totals=totals,
            signs=(),
            is_tallied=False,
        )
        return reader.with_any_footer(selected) if self.seeks_footer else selected

    def only(self, names: Collection[str]) -> "FrozenCopy":
        """Return a copy of just the columns with these canonical names."""
        columns = [column for column in self.records.columns if canonical(column.name) in names]
        return replace(self, records=replace(self.records, columns=columns), faults={})

    def _column(self, name: str) -> Column:
        if found := self.faults.get(canonical(name)):
            column = name if found.names_column else None
            raise RecordsError(Fault[found.fault], found.detail, column)
        return self.records.column(name)


def _faults_by_column(
    read: Callable[[Sequence[str]], Records], names: Sequence[str]
) -> dict[str, ColumnFault]:
    faults = {}
    for name in names:
        try:
            read([name])
        except RecordsError as error:
            names_column = error.column is not None
            faults[canonical(name)] = ColumnFault(error.fault.name, str(error), names_column)
    return faults


def _labels_of(total: TotalLabel, records: Records) -> list[TotalLabel]:
    """Return a total's label and, if that marks one row, the others that only this row has."""
    labels = [total]
    column = next((one for one in records.columns if one.name == total.column), None)
    if column is None:
        return labels
    rows = np.flatnonzero(column.where(lambda value: str(value) == total.label))
    if len(rows) != 1:
        return labels
    for other in records.columns:
        code = int(other.codes[rows[0]])
        if other is not column and np.count_nonzero(other.codes == code) == 1:
            labels.append(total._replace(column=other.name, label=str(other.values[code])))
    return labels


def _concerns(issue: DataIssue, names: Collection[str], unbounded: Collection[str]) -> bool:
    if issue.column is None:
        return True
    column = canonical(issue.column)
    # Numbers with gaps between them are no merged cells.
    if issue.kind is IssueKind.MERGED_CELLS and column in map(canonical, unbounded):
        return False
    return column in map(canonical, names)
