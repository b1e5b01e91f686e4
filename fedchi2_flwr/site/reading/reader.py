"""Any file or DataFrame as records. Parsing libraries load only when they are needed."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.site.reading import delimited, grid
from fedchi2_flwr.site.reading.header import Row, own_header
from fedchi2_flwr.site.reading.numbers import plain_numbers
from fedchi2_flwr.site.reading.records import Records, Wanted, unreadable
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read(source: object, wanted: Wanted, reading: Reading) -> Records:
    """Read a path, a pandas or Polars DataFrame, or a dict of columns."""
    if isinstance(source, str | os.PathLike):
        records = _read_file(Path(source), wanted, reading)
    elif type(source).__module__.startswith("polars"):
        records = _read_polars("the DataFrame", source, wanted, reading)
    elif hasattr(source, "keys"):
        records = _read_columns(source, wanted, reading)
    else:
        raise InputError("a site's data must be a path, a DataFrame or a dict of columns")
    records = replace(records, decimal=reading.decimal, at_site=wanted.own_columns is not None)
    if reading.weight:
        return _weighted(records, reading.weight)
    if reading.weight is None:
        _refuse_unnamed_counts(records, wanted)
    return records


def read_at_site(
    data: object, reading: Reading, wanted: Wanted, own_columns: tuple[str, ...] | None
) -> Records:
    try:
        return read(data, replace(wanted, own_columns=own_columns), reading)
    except SiteError:
        raise
    except Exception as error:
        # As a dropout, a file that trips a parser would point to its site.
        raise RecordsError(
            Fault.UNREADABLE, f"reading failed with {type(error).__name__}"
        ) from None


def _read_file(path: Path, wanted: Wanted, reading: Reading) -> Records:
    try:
        if path.exists() and not path.is_file():
            raise unreadable(str(path), "it is not a regular file")
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            import polars as pl

            return _read_polars(str(path), pl.scan_parquet(path, glob=False), wanted, reading)
        if magic in _WORKBOOKS:
            return _read_workbook(path, wanted, reading)
        return delimited.read(path, wanted, reading)
    except OSError as error:
        raise unreadable(str(path), error.strerror or "it cannot be opened") from None


def _read_polars(origin: str, frame: Any, wanted: Wanted, reading: Reading) -> Records:
    import polars as pl

    try:
        schema = frame.lazy().collect_schema()
        header = grid.header_from(origin, (0, schema.names()), wanted, reading)
        columns = [
            (pl.nth(place).fill_nan(None) if schema.dtypes()[place].is_float() else pl.nth(place))
            .cast(pl.String)
            .fill_null("")
            .alias(str(place))
            for place in header.places
        ]
        groups = frame.lazy().group_by(columns).len().sort(pl.all()).collect()
    except pl.exceptions.PolarsError:
        raise unreadable(origin, "it is damaged, or a wanted column holds nested values") from None
    return Records.from_tally(origin, header.names, {row[:-1]: row[-1] for row in groups.rows()})


def _read_columns(frame: Any, wanted: Wanted, reading: Reading) -> Records:
    names = list(frame.keys())
    header = grid.header_from("the DataFrame", (0, list(map(str, names))), wanted, reading)
    columns = []
    for place in header.places:
        column = frame[names[place]]
        if hasattr(column, "fillna"):
            columns.append(column.astype("string").fillna("").tolist())
        else:
            # Only NaN differs from itself.
            columns.append(["" if v is None or v != v else str(v) for v in column])
    if len(set(map(len, columns))) > 1:
        raise unreadable(header.origin, "its columns differ in length")
    return Records.from_tally(header.origin, header.names, Counter(zip(*columns, strict=True)))


def _read_workbook(path: Path, wanted: Wanted, reading: Reading) -> Records:
    from python_calamine import CalamineError, CalamineWorkbook

    origin = str(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [n for n in book.sheet_names if reading.sheet in (None, n)]
            sheets = {name: book.get_sheet_by_name(name) for name in names}
            available = book.sheet_names
    except CalamineError:
        raise unreadable(origin, "it is not a workbook, or is damaged or encrypted") from None
    rows = {
        name: list(enumerate(([*map(str, r)] for r in sheet.to_python(skip_empty_area=False)), 1))
        for name, sheet in sheets.items()
        if sheet.height
    }
    heads = {
        name: lines[: grid.HEAD_ROWS + (reading.header_row or 0)] for name, lines in rows.items()
    }
    found = {n: row for n, head in heads.items() if (row := _header_of(head, wanted, reading))}
    if len(found or rows) != 1:
        choices = ", ".join(map(repr, found or available))
        raise unreadable(origin, f"choose the sheet with the records with --sheet: {choices}")
    (name,) = found or rows
    row = found.get(name) or grid.likely_header(origin, heads[name], wanted, reading)
    header = grid.header_from(origin, row, wanted, reading)
    for (top, left), (bottom, right) in sheets[name].merged_cell_ranges or ():
        if top >= header.line and bottom > top and any(left <= p <= right for p in header.places):
            raise unreadable(origin, f"cells are merged from row {top + 1}; unmerge and fill them")
    records = Records.from_tally(origin, header.names, grid.tally(rows[name], header, reading))
    note = f"sheet {name!r}, header on row {header.line}"
    return replace(records, notes=(note,))


def _header_of(head: list[Row], wanted: Wanted, reading: Reading) -> Row | None:
    """Return a sheet's header if it has the wanted names. At a site, no record is searched."""
    if (row := grid.named_header(head, wanted, reading)) or wanted.own_columns is None:
        return row
    own = None if reading.header_row else own_header(head)
    return own and grid.named_header([own], Wanted(wanted.names), reading)


def _weighted(records: Records, name: str) -> Records:
    # A row without any value is a blank line, not a record without a count.
    used = np.zeros(len(records.weights), bool)
    for other in records.columns:
        used |= np.array([bool(value.strip()) for value in other.values], bool)[other.codes]
    records = records.take(np.flatnonzero(used), records.weights[used])
    column = records.column(name)
    numbers = plain_numbers(column.values, records, column.name)
    values = np.array([float(number) for number in numbers.values()])
    if len(values) < len(column.values) or (values < 0).any() or (values % 1).any():
        problem = f"the weight column {name!r} must hold a whole number of records in every row"
        raise unreadable(records.origin, problem)
    weights = values[column.codes] * records.weights
    if not weights.sum() <= MAX_RECORDS_PER_CLIENT:
        raise unreadable(records.origin, f"it counts over {MAX_RECORDS_PER_CLIENT:,} records")
    others = [other for other in records.columns if other is not column]
    return replace(records, columns=others, weights=weights.astype(np.int64))


def _refuse_unnamed_counts(records: Records, wanted: Wanted) -> None:
    """Read as records, a file of counts would give every cell a count of about one."""
    place = grid.count_like([column.name for column in records.columns])
    if place is None or len(records.weights) < 2:
        return
    suspect = records.columns[place]
    if canonical(suspect.name) in map(canonical, wanted.names or ()):
        return
    values = [value for value in suspect.values if value.strip()]
    numbers = [float(n) for n in plain_numbers(values, records, None).values()]
    if len(numbers) == len(values) > 0 and all(
        number >= 0 and number.is_integer() for number in numbers
    ):
        raise RecordsError(
            Fault.UNREADABLE,
            f"{records.origin}: column {suspect.name!r} looks like counts. If each row stands "
            f"for that many records, pass --weight {suspect.name!r}; if not, pass --weight ''",
        )
