"""A frozen copy as one file, of which a study reads only its own columns.

The file is an uncompressed ZIP archive, so each member has a checksum that shows damage:

==============  ====================================================================================
`copy.json`     The format, and all but the cells: `_Contents`.
`about.json`    Whatever the owner of the copy says about it.
`weights.npy`   How many records each row stands for. It is absent if each stands for one.
`N.npy`         Column N: its numbers, or each row's position among its listed values.
`N.empty.npy`   For a column of numbers, which rows have none.
`N.json`        The listed values.
`N.arrow`       For a column of many different texts, each row's text, in Arrow's IPC format.
==============  ====================================================================================

Nothing is pickled, so a file that was tampered with cannot run code.
"""

import io
import zipfile
from collections.abc import Collection
from typing import IO, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.reading.column_cells import Cells, ListedCells, NumberCells, TextCells
from fedchi2_flwr.reading.frozen_copy import ColumnFault, FrozenCopy
from fedchi2_flwr.reading.layout import MOST_VALUES
from fedchi2_flwr.reading.notation import Notation
from fedchi2_flwr.reading.records import Column, Records, ShapeSign, TotalLabel
from fedchi2_flwr.reading.values import LabelledCode, StoredNumber
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.labels import canonical

FORMAT = 1
# All that a damaged archive, or one in another format, makes the libraries raise.
DAMAGE = (zipfile.BadZipFile, EOFError, LookupError, ValueError, RuntimeError, msgspec.MsgspecError)

# Plain text is itself. A stored number is [text, null], and a value label is [label, its code].
_StoredValue = str | tuple[str, str | None]
_Form = Literal["numbers", "listed", "text"]
_ISSUE_KINDS = {kind.code: kind for kind in IssueKind}


class _StoredColumn(msgspec.Struct):
    name: str
    form: _Form
    order: list[_StoredValue]
    notation: Notation


class _Contents(msgspec.Struct, forbid_unknown_fields=True):
    """The fields of a `FrozenCopy` and of its `Records`, and the number of rows."""

    format: int
    rows: int
    columns: list[_StoredColumn]
    faults: dict[str, ColumnFault]
    seeks_footer: bool
    origin: str
    decimal: str | None
    point_is_decimal: bool
    notes: tuple[str, ...]
    # Each with the code of its kind, its column and its labels.
    issues: list[tuple[str, str | None, tuple[str, ...]]]
    signs: tuple[ShapeSign, ...]
    confirmed: tuple[str, ...]
    totals: list[list[TotalLabel]]
    public_classes: frozenset[str]
    has_weights: bool


def write(file: IO[bytes], copy: FrozenCopy, about: bytes) -> None:
    """Write a copy, and some JSON about it."""
    records = copy.records
    has_weights = bool((records.weights != 1).any())
    with zipfile.ZipFile(file, "w") as archive:
        columns = []
        for number, column in enumerate(records.columns):
            form = _write_cells(archive, number, column.cells)
            order = list(map(_stored_value, column.order))
            columns.append(_StoredColumn(str(column.name), form, order, column.notation))
        if has_weights:
            _write_array(archive, "weights.npy", records.weights)
        contents = _Contents(
            format=FORMAT,
            rows=len(records.weights),
            columns=columns,
            faults=copy.faults,
            seeks_footer=copy.seeks_footer,
            origin=records.origin,
            decimal=records.decimal,
            point_is_decimal=records.point_is_decimal,
            notes=records.notes,
            issues=[(issue.kind.code, issue.column, issue.labels) for issue in records.issues],
            signs=records.signs,
            confirmed=records.confirmed,
            totals=list(map(list, copy.totals)),
            public_classes=records.public_classes,
            has_weights=has_weights,
        )
        # A header's cell can be a stored number, which is text of a type of its own.
        archive.writestr("copy.json", msgspec.json.encode(contents, enc_hook=str))
        archive.writestr("about.json", about)


def read_about(file: IO[bytes]) -> bytes:
    """Return what the copy's owner said about it. Damage raises one of DAMAGE."""
    with zipfile.ZipFile(file) as archive:
        return archive.read("about.json")


def read(file: IO[bytes], names: Collection[str] | None = None) -> FrozenCopy:
    """Read the columns with these names, or all. Damage raises one of DAMAGE."""
    wanted = None if names is None else set(map(canonical, names))
    with zipfile.ZipFile(file) as archive:
        contents = msgspec.json.decode(archive.read("copy.json"), type=_Contents)
        if contents.format != FORMAT:
            raise ValueError(f"it is in format {contents.format}, and not {FORMAT}")
        columns = []
        for number, stored in enumerate(contents.columns):
            if wanted is None or canonical(stored.name) in wanted:
                cells = _read_cells(archive, number, stored.form)
                order = tuple(map(_value, stored.order))
                columns.append(Column(stored.name, cells, order, stored.notation))
        if contents.has_weights:
            weights = _read_array(archive, "weights.npy")
        else:
            weights = np.ones(contents.rows, np.int64)
    issues = [DataIssue(_ISSUE_KINDS[code], name, labels) for code, name, labels in contents.issues]
    records = Records(
        contents.origin,
        columns,
        weights,
        decimal=contents.decimal,
        point_is_decimal=contents.point_is_decimal,
        notes=contents.notes,
        at_site=True,
        issues=tuple(issues),
        signs=contents.signs,
        confirmed=contents.confirmed,
        public_classes=contents.public_classes,
    )
    return FrozenCopy(records, contents.faults, contents.seeks_footer, contents.totals)


def _write_cells(archive: zipfile.ZipFile, number: int, cells: Cells) -> _Form:
    numbers = cells.as_array()
    if numbers is not None:
        _write_array(archive, f"{number}.npy", numbers)
        _write_array(archive, f"{number}.empty.npy", cells.is_empty())
        return "numbers"
    if cells.count_distinct() > MOST_VALUES and cells.stored is None:
        buffer = io.BytesIO()
        # A new Series, since a part of a longer one can carry the other rows' bytes along.
        (cells.text + "").to_frame("text").write_ipc(buffer)
        archive.writestr(f"{number}.arrow", buffer.getvalue())
        return "text"
    codes = cells.codes.astype(np.min_scalar_type(len(cells.values)))
    _write_array(archive, f"{number}.npy", codes)
    archive.writestr(f"{number}.json", msgspec.json.encode(list(map(_stored_value, cells.values))))
    return "listed"


def _read_cells(archive: zipfile.ZipFile, number: int, form: _Form) -> Cells:
    if form == "text":
        import polars as pl

        return TextCells(pl.read_ipc(archive.read(f"{number}.arrow")).to_series())
    array = _read_array(archive, f"{number}.npy")
    if form == "numbers":
        return NumberCells(array, _read_array(archive, f"{number}.empty.npy"))
    values = msgspec.json.decode(archive.read(f"{number}.json"), type=list[_StoredValue])
    return ListedCells(list(map(_value, values)), array.astype(np.int64))


def _write_array(archive: zipfile.ZipFile, name: str, array: NDArray[Any]) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    # The member is read whole, so that its checksum is verified before NumPy sees it.
    array: NDArray[Any] = np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
    return array


def _stored_value(value: str) -> _StoredValue:
    if isinstance(value, LabelledCode):
        return str(value), repr(value.code)
    if isinstance(value, StoredNumber):
        return str(value), None
    return str(value)


def _value(stored: _StoredValue) -> str:
    if isinstance(stored, str):
        return stored
    text, code = stored
    return StoredNumber(text) if code is None else LabelledCode(text, float(code))
