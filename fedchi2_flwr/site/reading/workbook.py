"""Excel and OpenDocument workbooks."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fedchi2_flwr.site.reading import grid, sheet_marks
from fedchi2_flwr.site.reading.header import Row, own_header
from fedchi2_flwr.site.reading.layout import Job
from fedchi2_flwr.site.reading.records import Records, Wanted, unreadable
from fedchi2_flwr.site.reading.values import as_text
from fedchi2_flwr.study.remarks import Remark, Sign


def read(path: Path, job: Job) -> Records:
    name, sheet, header = _sheet_with_the_records(path, job)
    marks, rows = sheet_marks.of(path, name), _rows(sheet)
    if job.reading.hidden_rows == "skip":
        if marks is None:
            raise unreadable(job.origin, "hidden rows can be told only in an xlsx file")
        rows = [row for row in rows if row[0] not in marks.hidden_rows]
    body = grid.body_below(header, rows, job)
    layout, remarks = body.layout, list[Remark]()
    asked = set(layout.places[: layout.asked])
    unfilled = asked - {layout.places[position] for position in layout.filled_down}
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if body.above <= top < bottom and any(left <= place <= right for place in unfilled):
            advice = "unmerge and fill them, or name their column with --fill-down"
            raise unreadable(job.origin, f"cells are merged from row {top + 1}; {advice}")
    if marks and job.reading.hidden_rows is None:
        hidden = (cells for line, cells in rows if line > body.above and line in marks.hidden_rows)
        remarks += [Remark(Sign.HIDDEN_ROWS)] * any(any(cells) for cells in hidden)
    if marks and "blanks" not in job.reading.confirm:
        lines = {line for line, _ in rows if line > body.above}
        places = sorted({place for line, place in marks.errors if line in lines} & asked)
        remarks += [Remark(Sign.ERROR_CELLS, layout.names[place].strip()) for place in places]
    records = layout.records(grid.tally(rows, body))
    note = f"sheet {name!r}, header on row {header[0]}"
    return replace(records, notes=(note,), remarks=(*records.remarks, *remarks))


def _sheet_with_the_records(path: Path, job: Job) -> tuple[str, Any, Row]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            # A hidden sheet is often an older copy, so it is read only by name.
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            available = book.sheet_names
            names = visible if job.reading.sheet is None else {job.reading.sheet} & {*available}
            sheets = {name: book.get_sheet_by_name(name) for name in names}
    except CalamineError:
        raise unreadable(job.origin, "it is not a workbook, or is damaged or encrypted") from None
    count = grid.HEAD_ROWS + (job.reading.header_row or 0)
    heads = {name: _rows(sheet, count) for name, sheet in sheets.items() if sheet.height}
    found = {name: row for name, head in heads.items() if (row := _header_of(head, job))}
    if len(found or heads) != 1:
        choices = ", ".join(map(repr, found or available))
        raise unreadable(job.origin, f"choose the sheet with the records with --sheet: {choices}")
    (name,) = found or heads
    return name, sheets[name], found.get(name) or grid.likely_header(heads[name], job)


def _rows(sheet: Any, most: int | None = None) -> list[Row]:
    rows = islice(sheet.to_python(skip_empty_area=False, nrows=most), most)
    return list(enumerate(([*map(as_text, row)] for row in rows), 1))


def _header_of(head: list[Row], job: Job) -> Row | None:
    """Return a sheet's header if it has the wanted names. At a site, no record is searched."""
    if (row := grid.named_header(head, job)) or job.wanted.own_columns is None:
        return row
    own = None if job.reading.header_row else own_header(head)
    return own and grid.named_header([own], replace(job, wanted=Wanted(job.wanted.names)))
