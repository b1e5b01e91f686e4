"""The counts behind tests, for a reader: opened tables, or else each variable's totals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedchi2_flwr.render.document import Arrow, TableRow, TextTable
from fedchi2_flwr.results import phrases
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.stats.cellwise import TableDetails

# Under independence, about one standardised residual in twenty lies beyond this.
STANDS_OUT = 2
_TESTS_WITH_LEVELS = 20
_LEVELS_IN_TABLE = 25
_LEVELS_IN_LIST = 12


def opened_tables(
    findings: Sequence[Finding], stratified_by: Sequence[str], most: int
) -> list[TextTable]:
    """Return the pooled table, and that of the strata, for the first `most` tests that have one."""
    opened = [finding for finding in findings if finding.table and len(finding.marginals) == 2]
    tables: list[TextTable] = []
    for finding in opened[:most]:
        tables += _tables_of(finding, stratified_by)
    return tables


def levels_table(findings: Sequence[Finding]) -> TextTable | None:
    """Tabulate the levels that were counted. In a batch, a variable has those of its first test."""
    rows = []
    for label, marginal, is_rounded in _variables(findings):
        levels, omitted = _largest_levels(marginal, _LEVELS_IN_TABLE)
        # Shares of a total that lacks the withheld levels would mislead.
        total = 0 if None in marginal.totals else sum(filter(None, marginal.totals))
        rows.append(TableRow(label))
        for level, count in levels:
            shown = phrases.WITHHELD if count is None else phrases.count_with_share(count, total)
            if is_rounded and count:
                shown = f"≥{count:,}"
            rows.append(TableRow(level, [shown], indented=True))
        if omitted:
            rows.append(TableRow(f"{omitted:,} smaller levels", indented=True))
    if not rows:
        return None
    return TextTable("Marginals: the levels that were counted", ["", "n (%)"], rows)


def levels_list(findings: Sequence[Finding]) -> list[str]:
    """Return a line for each named variable, such as "sex: f (212), m (188)"."""
    named = (variable for variable in _variables(findings) if variable.marginal.name)
    return [_levels_line(variable.marginal, variable.is_rounded) for variable in named]


def _tables_of(finding: Finding, stratified_by: Sequence[str]) -> Iterator[TextTable]:
    if finding.table is None:
        return
    x, y = finding.marginals
    subject = f"{x.name} by {y.name}" if x.name else "The pooled table"
    headings = [x.name, *y.shown_levels, "Total"]
    rows = _pooled_rows(finding.table, x.shown_levels, len(y.levels))
    notes = _residual_notes(finding.table, rows, is_stratified=bool(stratified_by))
    yield TextTable(f"{subject}, n (% of the row)", headings, rows, notes)
    if finding.strata:
        rows = list(_strata_rows(finding, stratified_by))
        yield TextTable(f"{subject} in each stratum, n (% of the row)", headings, rows)


def _pooled_rows(table: TableDetails, levels: Sequence[str], columns: int) -> list[TableRow]:
    withheld = [phrases.WITHHELD] * (columns + 1)
    rows = []
    all_residuals = table.residuals or [None] * len(levels)
    for level, counts, residuals in zip(levels, table.counts, all_residuals, strict=True):
        if counts is None:
            rows.append(TableRow(level, withheld))
        else:
            arrows = [_arrow(residual) for residual in residuals or ()]
            rows.append(TableRow(level, _shares_and_total(counts), arrows=arrows))
    if table.merged:
        rows.append(TableRow(phrases.MERGED_LEVELS, _shares_and_total(table.merged)))
    opened = [counts for counts in (*table.counts, table.merged) if counts]
    totals = [sum(column) for column in zip(*opened, strict=True)]
    rows.append(TableRow("Total", _shares_and_total(totals) if totals else withheld))
    return rows


def _strata_rows(finding: Finding, stratified_by: Sequence[str]) -> Iterator[TableRow]:
    levels = finding.marginals[0].shown_levels
    for stratum in finding.strata:
        # "site" may end `stratified_by`, and has no level here.
        conditions = zip(stratified_by, stratum.levels, strict=False)
        yield TableRow(", ".join(f"{column} = {level}" for column, level in conditions))
        for level, counts in zip(levels, stratum.counts, strict=True):
            yield TableRow(level, _shares_and_total(counts), indented=True)


def _shares_and_total(counts: Sequence[int]) -> list[str]:
    total = sum(counts)
    return [*(phrases.count_with_share(count, total) for count in counts), f"{total:,}"]


def _arrow(residual: float) -> Arrow | None:
    if residual > STANDS_OUT:
        return Arrow.UP
    if residual < -STANDS_OUT:
        return Arrow.DOWN
    return None


def _residual_notes(
    table: TableDetails, rows: Sequence[TableRow], is_stratified: bool
) -> list[str]:
    if any(any(row.arrows) for row in rows):
        null = "independence within the strata" if is_stratified else "independence"
        return [
            f"↑ ↓ Standardised residuals beyond ±{STANDS_OUT}: more or fewer records than "
            f"{null} predicts."
        ]
    if any(table.residuals):
        return [f"Standardised residuals are all within ±{STANDS_OUT}."]
    return []


class _Variable(NamedTuple):
    label: str
    marginal: Marginal
    # Whether its totals were rounded down.
    is_rounded: bool


def _variables(findings: Sequence[Finding]) -> list[_Variable]:
    """Return a label and the first marginal of each variable. An array's go by their axis."""
    first: dict[str, _Variable] = {}
    for finding in findings[:_TESTS_WITH_LEVELS]:
        for axis, marginal in enumerate(finding.marginals):
            label = marginal.name or f"axis {axis}"
            first.setdefault(label, _Variable(label, marginal, finding.n_is_rounded))
    return [variable for variable in first.values() if variable.marginal.levels]


def _largest_levels(marginal: Marginal, most: int) -> tuple[list[tuple[str, int | None]], int]:
    """Return the levels with their totals, or the `most` largest, and how many that omits."""
    levels = list(zip(marginal.shown_levels, marginal.totals, strict=True))
    if len(levels) <= most:
        return levels, 0
    levels.sort(key=lambda level: level[1] or 0, reverse=True)
    return levels[:most], len(levels) - most


def _levels_line(marginal: Marginal, is_rounded: bool) -> str:
    levels, omitted = _largest_levels(marginal, _LEVELS_IN_LIST)
    bound = "≥" if is_rounded else ""
    # The stand-in for a level with one record already says its total.
    items = [
        level if total == 1 else f"{level} ({bound}{phrases.count(total)})"
        for level, total in levels
    ]
    line = f"{marginal.name}: {', '.join(items)}"
    return f"{line} and {omitted:,} more" if omitted else line
