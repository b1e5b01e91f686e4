"""What an xlsx sheet's XML says and its values do not: hidden rows, and cells with an error."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from fedchi2_flwr.site.reading.records import unreadable

_BOOK = "xl/workbook.xml"
_BLOCK_BYTES = 2**20
_ROW = re.compile(rb"<(?:\w+:)?row\b([^>]*)>")
_HIDDEN = re.compile(rb"""\shidden=["'](?:1|true)["']""")
_ERROR = re.compile(rb"""\st=["']e["']""")
_PLACE = re.compile(rb"""\sr=["']([A-Z]{0,3})([0-9]{1,7})["']""")


@dataclass
class Marks:
    """Rows count from 1, and columns from 0."""

    hidden_rows: set[int] = field(default_factory=set)
    errors: set[tuple[int, int]] = field(default_factory=set)


def of(path: Path, sheet: str) -> Marks | None:
    """Return None for a workbook in another format."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if _BOOK not in archive.namelist():
                return None
            with archive.open(_part(archive, sheet)) as xml:
                return _marks(xml)
    except (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, LookupError, EOFError):
        raise unreadable(str(path), "the workbook is damaged") from None


def _part(archive: zipfile.ZipFile, sheet: str) -> str:
    sheets = ElementTree.fromstring(archive.read(_BOOK)).iterfind(".//{*}sheet")
    attributes = {element.get("name"): element.attrib for element in sheets}[sheet]
    link = {name.rpartition("}")[2]: value for name, value in attributes.items()}["id"]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {element.get("Id"): element.attrib["Target"] for element in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _marks(xml: IO[bytes]) -> Marks:
    marks, line = Marks(), 0
    for block in _whole_tags(xml):
        for attributes in _ROW.findall(block):
            place = _PLACE.search(attributes)
            line = int(place[2]) if place else line + 1
            if _HIDDEN.search(attributes):
                marks.hidden_rows.add(line)
        for error in _ERROR.finditer(block):
            start, end = block.rfind(b"<", 0, error.start()), block.find(b">", error.end())
            if place := _PLACE.search(block, max(start, 0), end):
                column = sum((c - 64) * 26**i for i, c in enumerate(reversed(place[1]))) - 1
                marks.errors.add((int(place[2]), column))
    return marks


def _whole_tags(xml: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while block := xml.read(_BLOCK_BYTES):
        whole, end, rest = (rest[-_BLOCK_BYTES:] + block).rpartition(b">")
        yield whole + end
