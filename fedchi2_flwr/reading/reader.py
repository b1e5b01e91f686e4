"""The way in: any file or DataFrame as records. A format's library loads only when it is needed."""

import os
from dataclasses import replace
from pathlib import Path

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.reading import delimited, frames, hugging_face, polars_frames, statistical, totals
from fedchi2_flwr.reading.count_column import weighted
from fedchi2_flwr.reading.layout import ParsedColumns, ReadRequest, TooManyLevelsError
from fedchi2_flwr.reading.mapping import SiteMapping, names_of
from fedchi2_flwr.reading.records import Records, Wanted, unreadable
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.origin import Reading

# The first bytes of each format.
_PARQUET = b"PAR1"
_ZIPPED_WORKBOOK = b"PK\x03\x04"
_BINARY_WORKBOOK = b"\xd0\xcf\x11\xe0"


def read(
    source: object,
    wanted: Wanted,
    reading: Reading,
    name: str | None = None,
    parsed: ParsedColumns | None = None,
) -> Records:
    """Read the wanted columns of a path, a DataFrame, a Hugging Face Dataset, or a dict of columns.

    `name` is that of the source's site, under which a mapping file may list it. A source that
    cannot be read, or would almost surely give a wrong result, raises InputError.

    A caller that reads one unchanged file twice, first to choose its columns, can pass the same
    dict as `parsed` both times. The text is then parsed once, and checked for each `wanted`.
    """
    origin = str(source) if isinstance(source, str | os.PathLike) else name or "the DataFrame"
    mapping = SiteMapping.read(reading.mapping, names_of(source, name), wanted.at_site)
    request = ReadRequest(origin, wanted, reading, mapping, {} if parsed is None else parsed)
    # A study that chooses its columns starts again without each one that has too many values.
    while True:
        try:
            records = _read_once(source, replace(request, wanted=wanted))
            return replace(records, skipped_columns=wanted.skipped_columns)
        except TooManyLevelsError as error:
            column = error.column
            if not wanted.chooses_columns or column is None or column in wanted.skipped_columns:
                raise
            wanted = replace(wanted, skipped_columns=(*wanted.skipped_columns, column))


def read_at_site(
    data: object,
    reading: Reading,
    wanted: Wanted,
    own_columns: tuple[str, ...] | None,
    name: str | None = None,
) -> Records:
    """Read for a node that answers a study, so that every failure is a SiteError.

    `own_columns` are the names in the site's policy, as `Wanted` describes them.
    """
    try:
        return read(data, replace(wanted, own_columns=own_columns), reading, name)
    except SiteError:
        raise
    except Exception as error:
        # As a dropout, a file that trips a parser would point to its site.
        raise RecordsError(
            Fault.UNREADABLE, f"reading failed with {type(error).__name__}"
        ) from None


def seeks_footer(reading: Reading) -> bool:
    """Say whether a source with these settings is searched for a footer."""
    return not reading.weight and "totals" not in reading.confirm


def with_any_footer(records: Records) -> Records:
    """Add a data issue if one row of a study's columns looks like a footer."""
    if footer := totals.odd_row(records) or totals.row_of_sums(records):
        return records.with_issues([DataIssue(IssueKind.ODD_ROW, labels=footer)])
    return records


def _read_once(source: object, request: ReadRequest) -> Records:
    reading = request.reading
    if isinstance(source, str | os.PathLike):
        records = _read_file(Path(request.origin), request)
    elif type(source).__module__.startswith("polars"):
        records = polars_frames.read(source, request)
    elif hugging_face.is_dataset(source):
        records = hugging_face.read(source, request)
    elif hasattr(source, "keys"):
        records = frames.read(source, request)
    else:
        raise InputError("a site's data must be a path, a DataFrame or a dict of columns")

    records = replace(
        records, decimal=reading.decimal, at_site=request.wanted.at_site, confirmed=reading.confirm
    )
    if reading.weight:
        # The search for totals takes a row that is there twice for one with twice the count.
        records = records.tallied()
    records = totals.without_totals(records, reading.totals, reading.weight)
    if reading.weight:
        records = weighted(records, reading.weight)
        labels = totals.total_labels(records) if "totals" not in reading.confirm else []
        return replace(records, totals=labels, unasked_columns=())
    if seeks_footer(reading) and not request.wanted.for_any_study:
        return with_any_footer(records)
    return records


def _read_file(path: Path, request: ReadRequest) -> Records:
    """Tell the format by the file's first bytes, since a suffix is often wrong."""
    try:
        if path.exists() and not path.is_file():
            raise unreadable(request.origin, "it is not a regular file")
        with path.open("rb") as file:
            start = file.read(statistical.MAGIC_BYTES)
        if start.startswith(_PARQUET):
            return polars_frames.read_parquet(path, request)
        if start.startswith((_ZIPPED_WORKBOOK, _BINARY_WORKBOOK)):
            # Its XML parsers would be imported for nothing by every site that has a CSV.
            from fedchi2_flwr.reading import workbook

            return workbook.read(path, request)
        if file_format := statistical.format_of(path, start):
            return statistical.read(path, file_format, request)
        return delimited.read(path, request)
    except OSError as error:
        raise unreadable(request.origin, error.strerror or "it cannot be opened") from None
