"""A categorical column's row of a Table 1: its counts or their bounds, and its test."""

from dataclasses import replace

import numpy as np

from fedchi2_flwr.inference.bounded_tables import BoundedTable
from fedchi2_flwr.inference.two_way import Pearson
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.results.table1_rows import SummaryRow
from fedchi2_flwr.stats import means, tables
from fedchi2_flwr.stats.count_bounds import Bounds
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.variables import Variable


def withheld_row(variable: Variable, groups: int) -> SummaryRow:
    """Return the row of a Table 1 in which not even the groups' sizes were opened."""
    return SummaryRow(
        name=variable.name,
        levels=tuple(variable.labels),
        counts=(None,) * len(variable.labels),
        missing=None,
        missing_by_group=(None,) * groups,
    )


def categorical_row(
    variable: Variable, bounds: Counts, sizes: Counts, rules: PValues, rng: np.random.Generator
) -> SummaryRow:
    """Describe a column from `bounds` on its missing values and then on each level, by group."""
    missing = bounds[0]
    listed = np.flatnonzero(bounds[1:].any(axis=(1, 2)))
    levels = bounds[1:][listed]
    row = SummaryRow(
        name=variable.name,
        levels=tuple(variable.labels[level] for level in listed),
        counts=tuple(map(_unless_hidden, levels)),
        bounds=tuple(map(_as_tuples, levels)),
        n_bounds=_as_tuples(sizes[:, None] - missing[:, ::-1]),
        missing=_exact(missing.sum(axis=0)),
        missing_by_group=tuple(map(_exact, missing)),
        missing_bounds=_as_tuples(missing),
    )

    least, most = levels[..., 0], levels[..., 1]
    if np.array_equal(least, most):
        return _with_test(row, least, rules, rng)
    # A group of which nothing was opened might agree with the others, or differ in any way.
    has_unknown_group = ((least == 0) & (most > 0)).any()
    filled = least.any(axis=0)
    if has_unknown_group or len(levels) < 2 or filled.sum() < 2:
        return row
    table = BoundedTable(levels[:, filled], missing[filled], sizes[filled])
    return replace(row, test="chi-squared", **table.compared(rules, rng)._asdict())


def _with_test(
    row: SummaryRow, counts: Counts, rules: PValues, rng: np.random.Generator
) -> SummaryRow:
    table = Pearson.of_table(counts)
    if not table.dof:
        return row
    smd = means.difference_of_shares(tables.without_empty_levels(counts))
    return replace(row, smd=smd).with_test("chi-squared", table.infer(rules, rng).finding)


def _exact(bounds: Counts) -> int | None:
    least, most = bounds.tolist()
    return int(least) if least == most else None


def _unless_hidden(level: Counts) -> tuple[int, ...] | None:
    least, most = level.T.tolist()
    return tuple(least) if least == most else None


def _as_tuples(bounds: Counts) -> tuple[Bounds, ...]:
    return tuple((least, most) for least, most in bounds.tolist())
