"""Rows of plain values as a CSV file or a DataFrame."""

import csv
import io
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.render.document import TextTable
from fedchi2_flwr.text import printable

# A row's values by the names of their columns. A row may lack columns that others have.
SheetRow = dict[str, Any]

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
# It makes Excel read the file as UTF-8.
_BYTE_ORDER_MARK = "\ufeff"


class Sheet(NamedTuple):
    """Rows, and the order of their columns."""

    header: list[str]
    rows: list[SheetRow]

    @classmethod
    def of(cls, rows: Sequence[SheetRow], appended: Sequence[SheetRow]) -> "Sheet":
        """Order the columns as the rows first name them, and add `appended` values to each row.

        Formulas refer to columns by position, so those that only `appended` names come last.
        """
        header = list(dict.fromkeys(name for row in (*rows, *appended) for name in row))
        return cls(header, [row | more for row, more in zip(rows, appended, strict=True)])


def data_frame(sheet: Sheet, library: Literal["pandas", "polars"]) -> Any:
    """Return the rows as a DataFrame of the library, which is only imported now."""
    if library == "polars":
        return import_module("polars").DataFrame(sheet.rows, infer_schema_length=None)[sheet.header]
    try:
        return import_module("pandas").DataFrame(sheet.rows, columns=sheet.header)
    except ImportError:
        raise InputError("to_frame needs pandas; install it, or pass 'polars'") from None


def csv_of_sheet(sheet: Sheet) -> str:
    """Return a CSV file in which a value that a row lacks is an empty cell."""
    lines = [list(map(row.get, sheet.header)) for row in sheet.rows]
    return _csv([sheet.header, *lines])


def csv_of_table(table: TextTable, footnote: str | None = None) -> str:
    """Return a CSV file that reads like the printed table. A footnote makes its last row."""
    lines = [table.flat_headings]
    for row in table.rows:
        indent = "  " if row.indented else ""
        lines.append([indent + row.name, *(cell.text for cell in table.cells(row))])
    if footnote:
        lines.append([footnote, *[""] * (len(table.headings) - 1)])
    return _csv(lines)


def _csv(lines: Iterable[Sequence[object]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows(map(_inert, line) for line in lines)
    return _BYTE_ORDER_MARK + file.getvalue()


def _inert(value: object) -> object:
    """Keep a spreadsheet from running a label as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
