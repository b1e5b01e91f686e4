"""A table in Markdown, in which users' text stays text."""

import re

from fedchi2_flwr.results.grids import Grid
from fedchi2_flwr.text import printable

_MARKUP = re.compile(r"[\\`*_\[\]|>&~$@]|<(?![ 0-9])|:(?=//)|(?<=www)\.|^[#+-]")


def table(grid: Grid) -> str:
    rows = [list(map(_inert, grid.flat_headings)), [":--", *["--:"] * (len(grid.headings) - 1)]]
    for line in grid.lines:
        name, *cells = map(_inert, line.cells)
        rows.append(["&emsp;" * line.indented + name, *cells])
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = f"**{_inert(grid.caption)}**", body, _inert(" ".join(grid.notes))
    return "\n\n".join(filter(None, parts)) + "\n"


def _inert(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
