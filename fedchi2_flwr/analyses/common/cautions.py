"""Warnings about levels and about what a result gives away, for any analysis."""

import re
from collections.abc import Sequence

from fedchi2_flwr.analyses.common.run import Run
from fedchi2_flwr.analyses.common.two_way import TwoWay
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.results.fields import LONE_LEVEL, Marginal, Result
from fedchi2_flwr.stats.identifiability import few_tables
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import MISSING_LOOKALIKES, canonical, is_number
from fedchi2_flwr.study.variables import Variable

_LOOKS_MISSING = Template(
    "looks-missing",
    "In {column!r}, {labels:list} counted as a level, but looks like a mark for a missing value. "
    "If it is one, name it with --missing.",
)
_SAME_NUMBER = Template(
    "same-number",
    "In {column!r}, {labels:list} counted as separate levels, but some spell the same number. If "
    "they are the same, join them with aliases in a study file.",
)
_EMPTY_LEVELS = Template(
    "empty-levels", "Dropped {count} level(s) of {variable} that no counted record has."
)
_LONE_RECORD = Template(
    "lone-record",
    "In {variable}, {count} level(s) have only one record. The marginals show that it exists, "
    "and the statistic can narrow down its other value. Merge rare levels with aliases, or "
    "use min_cell or epsilon.",
    exposure=True,
)
_LEAVERS_LEVELS = Template(
    "leavers-levels",
    "Clients left after the levels were discovered, so the server can guess that the levels "
    "without records were theirs. Declared levels avoid that.",
    exposure=True,
)


def about_labels(variable: Variable) -> list[Notice]:
    labels = [canonical(label) for label in variable.labels]
    suspects = [label for label in labels if label in MISSING_LOOKALIKES]
    texts = [label for label in labels if not re.match(r"[<>≤≥\[(+-]? ?[0-9]", label)]
    if len(texts) <= 2 <= sum(map(is_number, labels)):
        suspects += [text for text in texts if text not in suspects]
    by_digits: dict[str, list[str]] = {}
    for label in variable.labels:
        if label.replace(",", "").replace(".", "").isdecimal():
            number = canonical(label.replace(",", ".").lstrip("0") or "0")
            by_digits.setdefault(number, []).append(label)
    twins = [label for group in by_digits.values() if len(group) > 1 for label in group]
    found = (_LOOKS_MISSING, [] if variable.edges else suspects), (_SAME_NUMBER, twins)
    return [template(column=variable.name, labels=named) for template, named in found if named]


def without_lone_labels(notices: Sequence[Notice], result: Result) -> list[Notice]:
    """Warnings go into reports that are shared, so none quotes a label that one record has."""
    lone = {
        (marginal.name, canonical(level))
        for marginal in getattr(result, "marginals", ())
        for level, total in zip(marginal.levels, marginal.totals, strict=True)
        if total == 1
    }

    def masked(notice: Notice) -> Notice:
        column, labels = notice.values.get("column"), notice.values.get("labels")
        if not labels:
            return notice
        shown = [LONE_LEVEL if (column, canonical(x)) in lone else x for x in labels]
        return Notice(notice.code, notice.values | {"labels": shown})

    return list(map(masked, notices))


def checked_marginals(rows: Counts, columns: Counts, run: Run) -> tuple[Marginal, ...]:
    """Refuse a table that cannot be tested, and note its empty and single-record levels."""
    marginals = run.marginals(rows, columns)
    for marginal, totals, side in zip(marginals, (rows, columns), ("row", "column"), strict=True):
        name = repr(marginal.name) if marginal.name else f"the {side} variable"
        if len(marginal.levels) < 2:
            raise InputError(
                f"a test needs at least two rows and two columns, but {name} has "
                f"{len(marginal.levels)} level(s) with records"
            )
        if empty := len(totals) - len(marginal.levels):
            run.warn(_EMPTY_LEVELS(count=empty, variable=name))
        if lone := marginal.totals.count(1):
            run.warn(_LONE_RECORD(variable=name, count=lone))
    warn_if_dropouts_show_levels(not (rows.all() and columns.all()), run)
    return marginals


def warn_if_dropouts_show_levels(empty_levels: bool, run: Run) -> None:
    opened = run.opened
    counted = opened.scope.clients if opened.release.prelude else opened.clients
    if empty_levels and counted < run.discoverers:
        run.warn(_LEAVERS_LEVELS())


def pins_down_cells(table: TwoWay) -> bool:
    if not (table.dof and table.resolution):
        return False
    return few_tables(table.rows, table.columns, table.statistic, table.resolution)
