"""Telling a file of counts from a file of records, by its shape.

In a file of counts, some columns cross to form a table, and each cell of that table has one row.
Those columns are the table's dimensions. Among records, many rows share a cell::

    Counts: refused until --weight is given     Records: read
    sex,smokes,deaths                           sex,smokes,age
    f,no,22                                     f,no,34
    f,yes,18                                    f,no,51
    m,no,17                                     f,yes,47
    m,yes,23                                    m,no,62
                                                m,yes,29

Read as records, the file on the left would be a table of four ones. The opposite mistake is to give
survey weights as counts, which `looks_like_survey_weights` finds.
"""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from fedchi2_flwr.reading.preview import PREVIEW_ROWS, Preview, PreviewColumn
from fedchi2_flwr.study.labels import canonical

_COUNT_NAMES = {"count", "counts", "n", "freq", "frequency", "weight", "cases", "total"}
# In a file with more columns than this, "weight" is usually body weight.
_MOST_COLUMNS_BESIDE_WEIGHT = 4
# A file with more varying columns than this is not searched for a table.
_MOST_COLUMNS = 24
_MOST_DIMENSIONS = 8
_FEWEST_CELLS = 4
_FEWEST_ROWS = 3
# Each value of a dimension has at least this many rows, on average.
_ROWS_PER_VALUE = 1.5
# Rows that fill this share of a table's cells, one each, are taken for those cells.
_FULL_TABLE = 0.8
# So are rows that share no cell, where among records this many pairs would: e^-7 is about 0.001.
_PAIRS_BY_CHANCE = 7
# A column of counts may have this many values that are no numbers, such as <5 and *.
_MOST_SUPPRESSION_MARKS = 3

_FEWEST_SURVEY_ROWS = 30
_LEAST_MEDIAN_SURVEY_WEIGHT = 20
_SMALL_COUNT = 3


def unnamed_counts(preview: Preview, tested: Collection[int] | None) -> PreviewColumn | None:
    """Find a column that almost surely holds counts, by its name or by the file's shape.

    `tested` are the indices of the study's columns, or None if it takes them all.
    """
    if column := next(named_like_counts(preview, tested or ()), None):
        return column
    if tested is not None and not tested:
        return None
    for column, dimensions in tables_of_counts(preview, tested or ()):
        others = [other for other in preview.varying if other is not column]
        if _tests_only_dimensions(preview, dimensions, others, tested):
            return column
    return None


def tables_of_counts(
    preview: Preview, tested: Collection[int]
) -> Iterator[tuple[PreviewColumn, list[PreviewColumn]]]:
    """Yield each untested column that could hold the counts of a table, with its dimensions."""
    if len(preview.varying) > _MOST_COLUMNS or len(preview) < _FEWEST_ROWS:
        return
    for column in preview.varying:
        if column.index in tested or not _could_be_counts(column):
            continue
        others = [other for other in preview.varying if other is not column]
        if any(_is_code_for(column, other) for other in others):
            continue
        if dimensions := _dimensions(others, len(preview)):
            yield column, dimensions


def is_among(column: PreviewColumn, dimensions: Sequence[PreviewColumn]) -> bool:
    """Say whether a column is one of a table's dimensions, or a code for one."""
    return any(one is column or _is_code_for(one, column) for one in dimensions)


def possible_counts(preview: Preview, tested: Collection[int]) -> PreviewColumn | None:
    """Find the counts of a table that lacks its empty cells, or is there once for each year.

    All that shows then is that each combination of the tested columns has equally many rows, and
    that the only other column could be counts. A balanced experiment can look the same, so this
    makes a data issue and no refusal.
    """
    others = [column for column in preview.varying if column.index not in tested]
    if len(others) != 1 or len(tested) < 2 or len(preview) <= _FEWEST_CELLS:
        return None
    (candidate,) = others
    if not _could_be_counts(candidate):
        return None
    columns = [preview.column(index) for index in tested]
    rows_in_cell = Counter(zip(*(column.cells for column in columns), strict=True))
    is_even = len(rows_in_cell) >= _FEWEST_CELLS and len(set(rows_in_cell.values())) == 1
    are_dimensions = all(_repeats_its_values(column) for column in columns)
    return candidate if is_even and are_dimensions else None


def looks_like_survey_weights(preview: Preview, weight_index: int) -> bool:
    """Say whether the column given as counts holds survey weights instead.

    Counts of many rows include small ones, unless the rows are the cells of a table. So 40 people
    with weights from 900 to 5,000 are a survey, and the 40 cells of an 8 × 5 table with the same
    numbers are not.
    """
    weights = preview.column(weight_index).whole_numbers
    if len(weights) < _FEWEST_SURVEY_ROWS:
        return False
    if statistics.median(weights) < _LEAST_MEDIAN_SURVEY_WEIGHT:
        return False
    others = [column for column in preview.varying if column.index != weight_index]
    if len(others) <= _MOST_COLUMNS and _dimensions(others, len(preview)):
        return False
    small_weights = sum(weight <= _SMALL_COUNT for weight in weights)
    return small_weights < len(weights) / 100


def columns_for_totals(preview: Preview, weight_index: int) -> list[int]:
    """Return the indices of the columns in which a row of totals could have its label."""
    most_values = max(len(preview) / 2, 3)
    columns = [
        column
        for column in preview.varying
        if column.distinct <= most_values and column.index != weight_index
    ]
    if len(preview) == PREVIEW_ROWS:
        # In a long sorted file, the outermost dimensions have not changed yet.
        leading = preview.first_columns(_MOST_COLUMNS)
        columns += [column for column in leading if column.distinct == 1]
    # A label such as "Total" is text, so columns of nothing but numbers come last.
    columns.sort(key=lambda column: len(column.numeric_values) == column.distinct)
    return [column.index for column in columns[:_MOST_DIMENSIONS]]


def named_like_counts(preview: Preview, tested: Collection[int]) -> Iterator[PreviewColumn]:
    """Yield each untested column of whole numbers that has a name such as "n" or "count"."""
    if len(preview) < 2:
        return
    count_names = _COUNT_NAMES
    if sum(map(bool, preview.names)) > _MOST_COLUMNS_BESIDE_WEIGHT:
        count_names = _COUNT_NAMES - {"weight"}
    for index, name in enumerate(preview.names):
        if canonical(name) in count_names and index not in tested:
            column = preview.column(index)
            if _holds_whole_numbers(column):
                yield column


def _dimensions(columns: Sequence[PreviewColumn], rows: int) -> list[PreviewColumn]:
    """Return the fewest columns that give each row a cell of its own, or [] if that is chance."""
    dimensions = list(filter(_repeats_its_values, columns))
    if not _tell_rows_apart(dimensions, rows):
        # A table of one dimension has a label of its own in each row, and little else.
        if len(columns) > 2:
            return []
        labels = [one for one in columns if one.distinct == rows and not one.numeric_values]
        return labels[:1]

    # Numbers and long lists of values are the likeliest to be no dimension, so they go first.
    def dispensability(column: PreviewColumn) -> tuple[bool, int]:
        return bool(column.numeric_values), column.distinct

    for column in sorted(dimensions, key=dispensability, reverse=True):
        rest = [other for other in dimensions if other is not column]
        if _tell_rows_apart(rest, rows):
            dimensions = rest
    cells = math.prod(column.distinct for column in dimensions)
    is_full = rows > _FULL_TABLE * cells
    # Among records, rows² / (2 cells) pairs would share a cell.
    is_no_chance = rows**2 > 2 * cells * _PAIRS_BY_CHANCE
    return dimensions if rows >= _FEWEST_CELLS and (is_full or is_no_chance) else []


def _tests_only_dimensions(
    preview: Preview,
    dimensions: Sequence[PreviewColumn],
    others: Sequence[PreviewColumn],
    tested: Collection[int] | None,
) -> bool:
    """Patients by visits form a table too, but the columns to test are not its dimensions."""
    if tested is None:
        tested = [column.index for column in others if not column.numeric_values]
    varying = [column for column in map(preview.column, tested) if column.distinct > 1]
    return bool(varying) and all(is_among(column, dimensions) for column in varying)


def _repeats_its_values(column: PreviewColumn) -> bool:
    return column.distinct <= len(column.cells) / _ROWS_PER_VALUE


def _is_code_for(column: PreviewColumn, other: PreviewColumn) -> bool:
    """Say whether the two are one variable, as a region's number and its name are."""
    repeats = column.distinct < len(column.cells)
    return repeats and column.distinct == other.distinct and column.determines(other)


def _tell_rows_apart(columns: Sequence[PreviewColumn], rows: int) -> bool:
    combinations = set(zip(*(column.cells for column in columns), strict=True))
    return len(combinations) == rows


def _holds_whole_numbers(column: PreviewColumn) -> bool:
    """Say whether most cells are whole numbers, and the rest could be suppressed counts."""
    whole_cells = len(column.whole_numbers)
    numeric_cells = sum(column.counts[value] for value in column.numeric_values)
    filled_cells = len(column.cells) - column.counts[""]
    marks = column.counts.keys() - column.numeric_values
    return (
        numeric_cells == whole_cells
        and whole_cells > filled_cells / 2
        and len(marks) <= _MOST_SUPPRESSION_MARKS
    )


def _could_be_counts(column: PreviewColumn) -> bool:
    """Say whether it holds whole numbers that are neither zeros and ones nor row numbers."""
    if not _holds_whole_numbers(column):
        return False
    numbers = column.whole_numbers
    mean_is_below_two = sum(numbers) < 2 * len(numbers)
    are_consecutive = len(set(numbers)) == len(numbers) == max(numbers) - min(numbers) + 1
    return not (mean_is_below_two or are_consecutive)
