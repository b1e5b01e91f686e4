"""Deciding, from a header and a preview of the rows below it, which rows and columns to read.

Every format's reader calls `layout_of`, so this is where the heuristics on the preview become
refusals and data issues.

A column has two numbers here. Its *index* is where it stands in the file. Its *position* is where
it stands among the columns that are read.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.limits import MAX_LEVELS
from fedchi2_flwr.reading import counts_shape, extra_headers, row_patterns, shape_signs
from fedchi2_flwr.reading.column_cells import Cells
from fedchi2_flwr.reading.mapping import SiteMapping
from fedchi2_flwr.reading.preview import Preview
from fedchi2_flwr.reading.records import Column, Names, Records, ShapeSign, Wanted, unreadable
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.formulas import ADVICE_ON_BRANCHES
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading

# The columns of one text file that have been parsed: by how it was parsed, and then by index.
ParsedColumns = dict[Hashable, dict[int, Cells]]

# Several spellings can make one level.
MOST_VALUES = 2 * MAX_LEVELS


class TooManyLevelsError(RecordsError):
    """A column has more different values than a variable may have levels."""


def too_many_levels(origin: str, name: str, most: int) -> TooManyLevelsError:
    """Make the error for a column with over `most` different values."""
    return TooManyLevelsError(
        Fault.UNRELEASABLE,
        f"{origin}: column {name!r} has more than {most:,} different values. If it is numeric, "
        "cut it at edges; an identifier cannot be tested",
        name,
    )


@dataclass(frozen=True)
class ReadRequest:
    """What to read from one source, and how. `origin` is what messages call the source."""

    origin: str
    wanted: Wanted
    reading: Reading
    mapping: SiteMapping
    parsed: ParsedColumns = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class FileLayout:
    """Which rows and columns of a source to read.

    Attributes
    ----------
    request
        The request that this layout answers.
    header
        The header as the file has it.
    names
        The header as the study calls the columns.
    indices
        The columns to read. The wanted ones and the column of counts come first, and then any that
        are read only to find rows of totals.
    asked_count
        How many of `indices` are of the first kind.
    skipped_rows
        How many rows below the header are no records.
    issues
        The data issues that the preview shows.
    signs
        If the columns are read for any study, what the preview shows that concerns only some.
    """

    request: ReadRequest
    header: list[str]
    names: list[str]
    indices: list[int]
    asked_count: int
    skipped_rows: int
    issues: tuple[DataIssue, ...]
    signs: tuple[ShapeSign, ...]

    @property
    def bounded_positions(self) -> list[int]:
        """The positions of the columns whose different values must stay few."""
        wanted = self.request.wanted
        if wanted.names is None and not wanted.chooses_columns:
            return []
        unbounded = set(map(canonical, (*wanted.unbounded, self.request.reading.weight or "")))
        return [
            position
            for position, index in enumerate(self.indices[: self.asked_count])
            if canonical(self.names[index]) not in unbounded
        ]

    @property
    def fill_down_positions(self) -> list[int]:
        """The positions of the columns in which a blank repeats the value above it."""
        fill_down = self.request.reading.fill_down
        if not fill_down:
            return []
        filled = set(map(Names(self.names, self.request.origin).locate, fill_down))
        return [position for position, index in enumerate(self.indices) if index in filled]

    def refuse_many_values(self, position: int, distinct: int) -> None:
        """Refuse a bounded column once it has shown too many `distinct` values to be categories."""
        if distinct > MOST_VALUES:
            name = self.names[self.indices[position]].strip()
            raise too_many_levels(self.request.origin, name, MAX_LEVELS)

    def refuse_identifiers(self, columns: Sequence[Cells]) -> None:
        """Refuse any bounded one among these whole columns that has too many values."""
        for position in self.bounded_positions:
            self.refuse_many_values(position, columns[position].count_distinct())

    def filled_down(self, columns: Sequence[Cells]) -> list[Cells]:
        """Replace each blank by the last value above it, in the columns of `--fill-down`."""
        filled = list(columns)
        for position in self.fill_down_positions:
            cells = columns[position]
            has_value = np.array([bool(value.strip()) for value in cells.values], bool)[cells.codes]
            # Above the first value, a blank repeats the blank in row 0.
            own_rows = np.where(has_value, np.arange(len(cells)), 0)
            filled[position] = cells.take(np.maximum.accumulate(own_rows))
        return filled

    def records(
        self,
        columns: Sequence[Cells],
        orders: Sequence[tuple[str, ...]] = (),
        weights: Counts | None = None,
    ) -> Records:
        """Turn the cells of these columns into records, in the study's names and codes.

        If the format has ordered categories, `orders` holds each column's, or () for a plain one.
        Without `weights`, each row is one record.
        """
        if weights is None:
            weights = np.ones(len(columns[0]) if columns else 0, np.int64)
        named = []
        for position, (index, cells) in enumerate(zip(self.indices, columns, strict=True)):
            name = " ".join(self.names[index].split())
            column = Column(name, cells, orders[position] if orders else ())
            named.append(self.request.mapping.recoded(column, self.header[index]))
        return Records(
            self.request.origin,
            columns=named[: self.asked_count],
            weights=weights,
            unasked_columns=named[self.asked_count :],
            issues=self.issues,
            signs=self.signs,
        )


def layout_of(request: ReadRequest, header: list[str], rows: Sequence[Sequence[str]]) -> FileLayout:
    """Decide what to read, from the header and the first `rows` below it that are not blank."""
    reading = request.reading
    request.mapping.refuse_absent(header, request.origin)
    names = request.mapping.renamed(header)
    columns = Names(names, request.origin)
    wanted = request.wanted
    tested = [_place(name, columns, wanted) for name in _wanted_names(wanted, names)]

    issues = []
    signs: list[ShapeSign] = []
    preview = Preview(names, rows)
    skipped_rows = _extra_header_rows(request, preview)
    if skipped_rows and reading.skip_rows is None:
        issues.append(DataIssue(IssueKind.HEADER_SKIPPED))
    preview = preview.below(skipped_rows)

    if reading.weight:
        weight_index = columns.locate(reading.weight)
        _refuse_survey_weights(request, preview, weight_index)
        issues.append(DataIssue(IssueKind.WEIGHTED))
        asked = [*tested, weight_index]
        unasked = counts_shape.columns_for_totals(preview, weight_index)
    else:
        if request.wanted.for_any_study:
            signs += _signs(reading, preview, tested)
        else:
            issues += _unnamed_counts(request, preview, tested)
            issues += _repeated_ids(request, preview, tested)
        asked = tested
        unasked = []
    issues += _merged_cells(request, preview, tested)

    return FileLayout(
        request,
        header,
        names,
        indices=list(dict.fromkeys([*asked, *unasked])),
        asked_count=len(set(asked)),
        skipped_rows=skipped_rows,
        issues=tuple(issues),
        signs=tuple(signs),
    )


def _place(name: str, columns: Names, wanted: Wanted) -> int:
    try:
        return columns.locate(name)
    except RecordsError as error:
        if name in columns or name not in wanted.in_choices:
            raise
        raise RecordsError(error.fault, f"{error} {ADVICE_ON_BRANCHES}.", name) from None


def _wanted_names(wanted: Wanted, names_in_file: list[str]) -> list[str]:
    if wanted.names is None:
        names = [name.strip() for name in names_in_file if name.strip()]
    else:
        names = [name.strip() for name in wanted.names]
    return [name for name in names if name not in wanted.skipped_columns]


def _extra_header_rows(request: ReadRequest, preview: Preview) -> int:
    """Count the rows to skip. A guess is refused, so that no record decides how another is read."""
    if request.reading.skip_rows is not None:
        return request.reading.skip_rows
    if count := extra_headers.certain_rows(preview):
        return count
    if count := extra_headers.likely_rows(preview):
        raise unreadable(
            request.origin,
            f"the first {count} row(s) below the header look like a second header, such as "
            f"question texts or units. If they are, pass --skip-rows {count}; if they are "
            "records, pass --skip-rows 0",
            Fault.SECOND_HEADER,
        )
    return 0


def _refuse_survey_weights(request: ReadRequest, preview: Preview, weight_index: int) -> None:
    if "weights" in request.reading.confirm:
        return
    if counts_shape.looks_like_survey_weights(preview, weight_index):
        raise unreadable(
            request.origin,
            f"column {request.reading.weight!r} looks like survey weights: none is small, and the "
            "rows are not the cells of a table. Each weight would count as that many records, and "
            "make any p-value tiny. If they are counts of records, pass --confirm weights",
            Fault.SURVEY_WEIGHTS,
        )


def _signs(reading: Reading, preview: Preview, usable: list[int]) -> Iterator[ShapeSign]:
    """Find what `_unnamed_counts` and `_repeated_ids` would, for a study of any usable columns."""
    if reading.weight is None:
        yield from shape_signs.signs_of_counts(preview, usable)
    if "repeated-ids" not in reading.confirm:
        yield from shape_signs.signs_of_repeated_ids(preview)


def _unnamed_counts(request: ReadRequest, preview: Preview, tested: list[int]) -> list[DataIssue]:
    """Refuse what is almost surely a file of counts, and report what only may be one."""
    # With --weight '' the operator has said that the rows are records.
    if request.reading.weight is not None:
        return []
    takes_all = request.wanted.names is None
    if column := counts_shape.unnamed_counts(preview, None if takes_all else tested):
        raise shape_signs.looks_like_counts(request.origin, column.name)
    if column := counts_shape.possible_counts(preview, tested):
        return [DataIssue(IssueKind.MAYBE_COUNTS, labels=(column.name,))]
    return []


def _repeated_ids(request: ReadRequest, preview: Preview, tested: list[int]) -> list[DataIssue]:
    if "repeated-ids" in request.reading.confirm:
        return []
    column = row_patterns.repeated_id(preview)
    if column is None:
        return []
    # A column that the study asks for by name is a variable, which is meant to repeat.
    if request.wanted.names is not None and column.index in tested:
        return []
    return [DataIssue(IssueKind.REPEATED_IDS, labels=(column.name,))]


def _merged_cells(request: ReadRequest, preview: Preview, tested: list[int]) -> list[DataIssue]:
    if "blanks" in request.reading.confirm:
        return []
    exempt = set(map(canonical, request.reading.fill_down))
    if not request.wanted.for_any_study:
        exempt.update(map(canonical, request.wanted.unbounded))
    indices = [index for index in tested if canonical(preview.names[index]) not in exempt]
    merged = row_patterns.merged_columns(preview, indices)
    return [DataIssue(IssueKind.MERGED_CELLS, column.name) for column in merged]
