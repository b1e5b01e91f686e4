"""Tables and chapters in Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable

from fedchi2_flwr.render.document import Chapter, TextTable
from fedchi2_flwr.text import printable

_MARKUP = re.compile(
    r"""
      [\\`*_\[\]|>&~$@]     # emphasis, links, cell borders, entities, formulas and mentions
    | <(?![ 0-9])           # a tag, but not "<0.001" or "< 55"
    | :(?=//) | (?<=www)\.  # addresses, which some viewers turn into links
    | ^[#+-] | \#$          # a heading or a list, and the end of a heading
    """,
    re.VERBOSE,
)


def markdown_chapter(chapter: Chapter) -> str:
    """Return all that a chapter says under its title, without the figures."""
    blocks = [f"## {_inert(chapter.title)}\n"]
    if chapter.conclusion:
        blocks.append(f"{_inert(chapter.conclusion)}\n")
    if chapter.ranking:
        blocks.append(markdown_table(chapter.ranking.table))
    blocks += map(markdown_table, chapter.main_tables)
    blocks.append(_bullets(f"{fact.label}: {fact.value}" for fact in chapter.facts))
    supporting = [*chapter.tables, chapter.levels_table, chapter.effects]
    blocks += [markdown_table(table) for table in supporting if table]
    blocks.append(markdown_list("Warnings", chapter.warnings))
    blocks.append(markdown_list("Exclusions", chapter.exclusions))
    return "\n".join(filter(None, blocks))


def markdown_list(caption: str, items: Iterable[str]) -> str:
    """Return the caption in bold and a bullet for each item, or nothing if there are none."""
    bullets = _bullets(items)
    return f"**{_inert(caption)}**\n\n{bullets}" if bullets else ""


def markdown_table(table: TextTable) -> str:
    """Return the caption in bold, the table, and its notes."""
    alignments = [":--"] + ["--:"] * (len(table.headings) - 1)
    lines = [_line(map(_inert, table.flat_headings)), _line(alignments)]
    for row in table.rows:
        indent = "&emsp;" if row.indented else ""
        values = [_inert(cell.text) for cell in table.cells(row)]
        lines.append(_line([indent + _inert(row.name), *values]))
    paragraphs = [f"**{_inert(table.caption)}**", "\n".join(lines)]
    if table.notes:
        paragraphs.append(_inert(" ".join(table.notes)))
    return "\n\n".join(paragraphs) + "\n"


def _bullets(items: Iterable[str]) -> str:
    return "".join(f"- {_inert(item)}\n" for item in items)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _inert(text: str) -> str:
    """Put a backslash before whatever Markdown would act on."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
