"""A document as plain text, with nothing in it that a terminal would act on."""

import textwrap
from collections.abc import Iterable, Sequence

from fedchi2_flwr.callers import Caller, reworded
from fedchi2_flwr.render.document import Chapter, Fact, Printout, Ranking, TableCell, TextTable
from fedchi2_flwr.text import printable, shortened, width_of

_LINE_WIDTH = 96
_LABEL_WIDTH = 15
_WIDEST_CELL = 40
_MOST_ROWS = 400
_INDENT = "  "
_COLUMN_GAP = "  "
# As wide as an arrow and the space before it.
_NO_ARROW = "  "
# How each caller gets what the text leaves out: the details of the run, and a whole table.
_FOR_DETAILS = {
    Caller.COMMAND_LINE: "See --verbose.",
    Caller.PYTHON: "See to_text(verbose=True).",
    Caller.RUN_CONFIG: "For more, set verbose=true in the run config.",
}
_FOR_ALL_ROWS = {
    Caller.COMMAND_LINE: "--output writes to a file",
    Caller.PYTHON: "to_csv() returns",
    Caller.RUN_CONFIG: "the run config's `output` writes to a file",
}
_FOR_WHOLE_TABLE = {
    Caller.COMMAND_LINE: "--output writes it to a file",
    Caller.PYTHON: "to_csv() returns it",
    Caller.RUN_CONFIG: "the run config's `output` writes it to a file",
}


def plain_text(printout: Printout, caller: Caller) -> str:
    """Lay out the answers, then what calls for action, and last what was disclosed."""
    lines = []
    if len(printout.chapters) == 1:
        lines += _chapter(printout.chapters[0], printout.run_facts, caller)
    else:
        for chapter in printout.chapters:
            lines += [*_chapter(chapter, (), caller), ""]
        lines += [printable(printout.title), *_facts(printout.run_facts)]
    remarks = {
        "Warnings": printout.warnings,
        "Notes": printout.notes,
        "Disclosure": printout.disclosure,
    }
    for heading, texts in remarks.items():
        lines += _bullets(heading, [reworded(text, caller) for text in texts])
    if printout.summary:
        lines += ["", f"Disclosure: {printable(printout.summary)} {_FOR_DETAILS[caller]}"]
    return "\n".join(lines)


def aligned_rows(table: TextTable) -> list[str]:
    """Return a line for the headings and for each row: names to the left, values to the right."""
    heading_rows = [table.headings]
    if table.subheadings:
        heading_rows.append([subheading for _, subheading in table.heading_pairs])
    names = [_cut(headings[0]) for headings in heading_rows]
    cells = [[TableCell(heading) for heading in headings[1:]] for headings in heading_rows]
    for row in table.rows:
        indent = _INDENT if row.indented else ""
        names.append(indent + _cut(row.name))
        cells.append(table.cells(row))
    columns = [_left_aligned(names), *map(_right_aligned, zip(*cells, strict=True))]
    return [(_INDENT + _COLUMN_GAP.join(row)).rstrip() for row in zip(*columns, strict=True)]


def _chapter(chapter: Chapter, run_facts: Sequence[Fact], caller: Caller) -> list[str]:
    lines = [printable(chapter.title)]
    if chapter.ranking:
        lines += [printable(chapter.conclusion), "", *_ranking(chapter.ranking, caller)]
    for table in chapter.main_tables:
        lines += _table(table, caller)
    if chapter.ranking or chapter.main_tables:
        lines.append("")
    lines += _facts([*chapter.facts, *run_facts])
    for table in chapter.tables:
        lines += _table(table, caller)
    if chapter.effects:
        lines += _table(chapter.effects, caller)
    return lines + _bullets("Counted", chapter.levels_list)


def _facts(facts: Iterable[Fact]) -> list[str]:
    lines = []
    for fact in facts:
        label = _INDENT + printable(fact.label).ljust(_LABEL_WIDTH)
        if fact.is_prose:
            lines += _wrapped(fact.value, label)
        else:
            lines.append(label + printable(fact.value))
    return lines


def _ranking(ranking: Ranking, caller: Caller) -> list[str]:
    rows = [ranking.table.headings, *([row.name, *row.values] for row in ranking.table.rows)]
    names = [printable(row[0]) for row in rows]
    name_width = max(map(len, names))
    lines = []
    for name, row in zip(names, rows, strict=True):
        *numbers, remarks = map(printable, row[1:])
        columns = " ".join([name.ljust(name_width), *map(str.rjust, numbers, ranking.widths)])
        lines.append(f"{_INDENT}{columns}{_COLUMN_GAP}{remarks}".rstrip())
    if ranking.omitted:
        lines.append(f"{_INDENT}and {ranking.omitted:,} more, which {_FOR_ALL_ROWS[caller]}")
    return lines


def _table(table: TextTable, caller: Caller) -> list[str]:
    opening = ["", printable(table.caption)]
    if not table.fits_across_terminal or len(table.rows) > _MOST_ROWS:
        return [*opening, f"{_INDENT}It is too large to print; {_FOR_WHOLE_TABLE[caller]}."]
    return [*opening, *aligned_rows(table), *_wrapped(" ".join(table.notes), _INDENT)]


def _left_aligned(texts: Sequence[str]) -> list[str]:
    width = max(map(width_of, texts))
    return [text + " " * (width - width_of(text)) for text in texts]


def _right_aligned(cells: Sequence[TableCell]) -> list[str]:
    # An arrow hangs to the right of its column, so that the numbers stay in line.
    filler = _NO_ARROW if any(cell.arrow for cell in cells) else ""
    texts = [_cut(cell.text) + ("" if cell.arrow else filler) for cell in cells]
    width = max(map(width_of, texts))
    return [" " * (width - width_of(text)) + text for text in texts]


def _bullets(heading: str, items: Iterable[str]) -> list[str]:
    lines = [line for item in items for line in _wrapped(item, f"{_INDENT}- ")]
    return ["", heading, *lines] if lines else []


def _wrapped(text: str, opening: str) -> list[str]:
    """Wrap a text that follows `opening`, so that every line starts in the same column."""
    return textwrap.wrap(
        printable(text), _LINE_WIDTH, initial_indent=opening, subsequent_indent=" " * len(opening)
    )


def _cut(text: str) -> str:
    return shortened(text, _WIDEST_CELL)
