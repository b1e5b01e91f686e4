"""Results as plain text. By default: the answer, what calls for action, and what was disclosed."""

import textwrap
from collections.abc import Iterable, Sequence

from fedchi2_flwr.results import grids, text
from fedchi2_flwr.results.fields import ManyTests, OneTest, Result
from fedchi2_flwr.results.finding import Marginal
from fedchi2_flwr.results.grids import Grid
from fedchi2_flwr.text import printable, shortened, width_of

_WIDTH = 96
_ROWS_SHOWN, _TABLES_SHOWN, _LEVELS_SHOWN = 20, 5, 12
_MOST_COLUMNS, _MOST_LINES, _WIDEST_CELL = 14, 400, 40
_BATCH_WIDTHS = (13, 6, 11, 11, 10, 9)


def shown(result: Result, verbose: bool) -> str:
    # A result from version 0.1 does not say which of its warnings call for action.
    verbose = verbose or not result.summary
    if len(result.parts) == 1:
        lines = _part(result, text.run_facts(result, verbose))
    else:
        lines = [line for part in result.parts for line in (*_part(part, []), "")]
        lines += [text.title(result), *_aligned(text.run_facts(result, verbose))]
    if not verbose:
        notes = [note for note in result.notes if note not in text.quiet(result)]
        lines += [*_bullets("Warnings", text.to_act_on(result)), *_bullets("Notes", notes)]
        return "\n".join([*lines, "", f"Disclosure: {printable(result.summary)} See --verbose."])
    lines += [*_bullets("Warnings", result.warnings), *_bullets("Notes", result.notes)]
    return "\n".join([*lines, *_bullets("Disclosure", text.disclosure(result))])


def table(grid: Grid) -> list[str]:
    if len(grid.headings) > _MOST_COLUMNS or len(grid.lines) > _MOST_LINES:
        return [
            "",
            printable(grid.caption),
            "  It is too large to print; --output writes it to a file.",
        ]
    rows = [list(map(_cut, grid.headings))]
    rows += [[*grid.sizes, *[""] * (len(grid.headings) - len(grid.sizes))]] * bool(grid.sizes)
    for line in grid.lines:
        name, *cells = map(_cut, line.cells)
        rows.append(["  " * line.indented + name, *cells])
    # An arrow hangs to the right of its column, so that the numbers stay in line.
    hangs = [
        any(cell.endswith(("↑", "↓")) for cell in column) for column in zip(*rows, strict=True)
    ]
    rows = [
        [
            cell + "  " * (hang and not cell.endswith(("↑", "↓")))
            for cell, hang in zip(row, hangs, strict=True)
        ]
        for row in rows
    ]
    first, *widths = (max(map(width_of, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join(
            ["", name + " " * (first - width_of(name))]
            + [
                " " * (width - width_of(cell)) + cell
                for cell, width in zip(cells, widths, strict=True)
            ]
        ).rstrip()
        for name, *cells in rows
    ]
    notes = textwrap.wrap(" ".join(grid.notes), _WIDTH, initial_indent="  ", subsequent_indent="  ")
    return ["", printable(grid.caption), *lines, *notes]


def _part(result: Result, run: Sequence[tuple[str, str]]) -> list[str]:
    tables = grids.tables_of(result, _TABLES_SHOWN)
    tables += filter(None, [grids.effects_of(result, _ROWS_SHOWN)])
    body = [line for grid in tables for line in table(grid)]
    facts = _aligned([*text.facts(result), *run])
    if isinstance(result, ManyTests):
        head = [text.title(result), text.batch_conclusion(result), "", *_tests(result), "", *facts]
    elif isinstance(result, OneTest):
        head = [text.title(result), *facts]
    else:
        return [text.title(result), *body, "", *facts]
    is_listed = (
        isinstance(result, OneTest)
        and any(len(g.headings) <= _MOST_COLUMNS for g in tables[:1])
        and result.table
    )
    return [*head, *body, *([] if is_listed else _counted(result))]


def _tests(result: ManyTests) -> list[str]:
    tests = text.ranked(result)
    rows = text.batch_rows(tests[:_ROWS_SHOWN])
    width = max(len(row[0]) for row in rows)
    lines = [
        f"  {name:<{width}} {' '.join(map(str.rjust, numbers, _BATCH_WIDTHS))}  {flags}".rstrip()
        for name, *numbers, flags in rows
    ]
    if len(tests) > _ROWS_SHOWN:
        lines.append(f"  and {len(tests) - _ROWS_SHOWN:,} more, which --output writes to a file")
    return lines


def _counted(result: Result) -> list[str]:
    """List each variable's levels with their totals. In a batch, those of its first table."""
    marginals: dict[str, Marginal] = {}
    for finding in grids.shown_findings(result)[:_ROWS_SHOWN]:
        for marginal in finding.marginals:
            marginals.setdefault(marginal.name, marginal)
    named = (marginal for marginal in marginals.values() if marginal.name and marginal.levels)
    return _bullets("Counted", map(_levels, named))


def _levels(marginal: Marginal) -> str:
    levels = list(zip(text.shown_levels(marginal), marginal.totals, strict=True))
    if more := max(len(levels) - _LEVELS_SHOWN, 0):
        levels = sorted(levels, key=lambda level: -(level[1] or 0))[:_LEVELS_SHOWN]
    totals = (
        x if n == 1 else f"{x} ({text.WITHHELD if n is None else f'{n:,}'})" for x, n in levels
    )
    return f"{marginal.name}: {', '.join(totals)}" + f" and {more:,} more" * bool(more)


def _aligned(facts: Sequence[tuple[str, str]]) -> list[str]:
    return [f"  {label:<15}{printable(value)}" for label, value in facts]


def _bullets(heading: str, notes: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="  - ", subsequent_indent="    ")
    lines = [line for note in notes for line in wrapper.wrap(printable(note))]
    return ["", heading, *lines] if lines else []


def _cut(cell: str) -> str:
    return shortened(cell, _WIDEST_CELL)
