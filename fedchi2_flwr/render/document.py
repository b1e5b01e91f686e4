"""What a result has to show, apart from how any medium shows it.

Each analysis fills in one `Chapter`. A `Printout` puts the chapters together for a terminal, and a
`Report` for an HTML page. All text here is raw: nothing is escaped yet.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

_MOST_TERMINAL_COLUMNS = 14


class Room(NamedTuple):
    """How much of a long result a medium has room for."""

    ranked_tests: int
    tests_with_counts: int
    tests_with_effects: int
    plotted_effects: int


TERMINAL = Room(ranked_tests=20, tests_with_counts=5, tests_with_effects=20, plotted_effects=0)
PAGE = Room(ranked_tests=500, tests_with_counts=20, tests_with_effects=50, plotted_effects=40)
MARKDOWN = Room(
    ranked_tests=sys.maxsize,
    tests_with_counts=sys.maxsize,
    tests_with_effects=sys.maxsize,
    plotted_effects=0,
)


class Fact(NamedTuple):
    """A labelled value. A terminal keeps it on one line, unless it `is_prose`."""

    label: str
    value: str
    is_prose: bool = False


class Arrow(Enum):
    """Marks a value that stands out as high or as low."""

    UP = "↑"
    DOWN = "↓"


@dataclass(frozen=True)
class TableRow:
    """A row's name and its values. The table fills up a short row with blank cells."""

    name: str
    values: Sequence[str] = ()
    indented: bool = False
    arrows: Sequence[Arrow | None] = ()


class TableCell(NamedTuple):
    """One value as it is shown. Its `text` ends in its arrow, if it has one."""

    text: str
    arrow: Arrow | None = None


@dataclass(frozen=True)
class TextTable:
    """A table whose numbers are already formatted. The first heading is that of the rows' names."""

    caption: str
    headings: Sequence[str]
    rows: Sequence[TableRow]
    notes: Sequence[str] = ()
    # A second line for the first few headings, such as each group's size.
    subheadings: Sequence[str] = ()

    @property
    def heading_pairs(self) -> list[tuple[str, str]]:
        """Each heading with its subheading, which may be blank."""
        return list(zip_longest(self.headings, self.subheadings, fillvalue=""))

    @property
    def flat_headings(self) -> list[str]:
        """The headings for a medium that has only one line for them."""
        return [f"{first} ({second})" if second else first for first, second in self.heading_pairs]

    @property
    def fits_across_terminal(self) -> bool:
        """Whether it has few enough columns to be printed."""
        return len(self.headings) <= _MOST_TERMINAL_COLUMNS

    def cells(self, row: TableRow) -> list[TableCell]:
        """Return one cell for each column after the row's name."""
        cells = [TableCell(value) for value in row.values]
        for column, arrow in enumerate(row.arrows):
            if arrow:
                cells[column] = TableCell(f"{row.values[column]} {arrow.value}", arrow)
        blanks = len(self.headings) - 1 - len(cells)
        return cells + [TableCell("")] * blanks


class Ranking(NamedTuple):
    """The top of a long list. The table's last column holds remarks, and the others numbers.

    In a terminal the columns of numbers have fixed `widths`, so that runs are easy to compare.
    """

    table: TextTable
    widths: Sequence[int]
    omitted: int


class SvgElement(NamedTuple):
    """One mark of a figure. Only a "text" element has `text`."""

    tag: Literal["path", "polygon", "rect", "text"]
    attributes: Mapping[str, str | float]
    text: str = ""


@dataclass(frozen=True)
class Figure:
    """A drawing, as `charts` makes them. The `description` is for screen readers."""

    description: str
    width: int
    height: int
    elements: Sequence[SvgElement]
    # What a reader must know to read it. It stands below the drawing.
    legend: str = ""


class AppendixFigure(NamedTuple):
    """A figure for the end of a report, for readers who want to see how the answer came about."""

    heading: str
    caption: str
    figure: Figure


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """All that is shown of one analysis. Whatever is left empty takes no space.

    Attributes
    ----------
    conclusion
        The answer in a sentence. A terminal shows it only above a ranking.
    ranking
        The most interesting of many tests.
    main_figures, main_tables
        Drawings and tables that are themselves the answer, as a Table 1 is. They come before the
        facts. Only a page shows drawings.
    facts
        The answer as labelled values.
    tables
        Tables that support the answer, such as the counts behind a test.
    levels_table, levels_list
        The levels that were counted: as a table for a page, and as a line for each variable for a
        terminal.
    figures, effects
        Drawings of the estimates, and their table. A terminal shows only the table.
    warnings, exclusions
        What calls for action, and which records were left out. A page shows them in each chapter.
    """

    title: str
    conclusion: str = ""
    ranking: Ranking | None = None
    main_figures: Sequence[Figure] = ()
    main_tables: Sequence[TextTable] = ()
    facts: Sequence[Fact] = ()
    tables: Sequence[TextTable] = ()
    levels_table: TextTable | None = None
    levels_list: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    effects: TextTable | None = None
    warnings: Sequence[str] = ()
    exclusions: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Printout:
    """A whole result for a terminal. It has the `disclosure` in full, or else its `summary`."""

    title: str
    chapters: Sequence[Chapter]
    run_facts: Sequence[Fact]
    warnings: Sequence[str]
    notes: Sequence[str]
    disclosure: Sequence[str] = ()
    summary: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """A whole result for an HTML page: the answers first, and the protocol last."""

    title: str
    chapters: Sequence[Chapter]
    methods: str
    provenance: Sequence[Fact]
    study: Mapping[str, Any] | None
    run_facts: Sequence[Fact]
    notes: Sequence[str]
    disclosure: Sequence[str]
    appendix: Sequence[AppendixFigure]
