"""All that a Table 1 states holds the truth, and also holds with another value of each small count.

The analyst knows which values each column can have. Each small count needs a *witness*: a table
in which that count is different. For categories, an integer programme finds one within the counts'
bounds and the groups' sizes. For numbers, a search finds one that fits the group's n, mean and SD,
and that the rule would have withheld or rounded alike. The witness must then pass the same check as
the truth: against the overall mean and SD, the SMD, the p-value, every adjusted p-value, and every
printed cell. `test_small_cells` adds the analyst who also knows the rule for hiding cells.

Set TABLE1_SEEDS to run so many seeds.
"""

import csv
import os
import re
from itertools import combinations, islice

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway

from fedchi2_flwr import table1
from tests.support.counted_patients import yang_dalton
from tests.support.fitting_counts import SHORT_LISTS, opened_of, rivals_of
from tests.support.printed_cells import is_true

CATEGORIES = {"sex": ["a", "b"], "ward": ["a", "b", "c"], "stage": ["a", "b", "c", "d"]}
COLUMNS = SHORT_LISTS | CATEGORIES
MIN_CELLS = (5, 3, 4, 2, 11)
SEEDS = range(int(os.environ.get("TABLE1_SEEDS", "5")))


def random_table(values, sizes, rng):
    """Draw each group's missing values, and then its counts of the values. Many are small."""
    weights = rng.dirichlet([0.1, *[1.5] * len(values)])
    return np.transpose([rng.multinomial(size, weights) for size in sizes])


def records_of(tables, arms, without_group, rng):
    """Return records with these tables. The columns are unrelated, so that no site objects."""
    sizes = next(iter(tables.values())).sum(axis=0)
    frame = pd.DataFrame({"arm": np.repeat(arms, sizes)})
    for name, table in tables.items():
        values = np.array([None, *COLUMNS[name]])
        frame[name] = np.concatenate([rng.permutation(np.repeat(values, own)) for own in table.T])
    frame = frame.astype(dict.fromkeys(SHORT_LISTS, float))
    return pd.concat([frame, frame[:without_group].assign(arm=None)], ignore_index=True)


def holds(bounds, value):
    least, most = bounds
    room = 1e-9 * abs(value) + 1e-12
    return least - room <= value <= most + room


def printed_lines(result):
    """Return each column's lines, each by its name. The column's first line has the name ""."""
    lines = {}
    for name, *cells in csv.reader(result.to_csv().splitlines()):
        if (column := name.partition(", ")[0]) in COLUMNS:
            lines[column] = own = {"": cells}
        elif name.startswith("  "):
            own[name.strip()] = cells
    return lines


def assert_cell_holds(text, *values):
    """Check a cell such as `<5`, `12 (24.0%)` or `45.9–46.1 (20.3)`."""
    if text != "withheld" and re.search(r"\d", text):
        parts = text.rstrip("%)").split(" (")
        assert all(map(is_true, parts, values)), (text, values)


def with_overall(table):
    return np.column_stack([table.sum(axis=1), table])


def assert_numbers_hold(row, lines, table):
    """Return the SMD and the p-value, if the row has a test."""
    overall, *groups = (np.repeat(SHORT_LISTS[row.name], own) for own in with_overall(table)[1:].T)
    for place, group in enumerate(groups):
        if row.sd[place] is not None:
            _, mean_bounds, sd_bounds = opened_of(row, place)
            assert holds(mean_bounds, group.mean())
            assert holds(sd_bounds, group.std(ddof=1))
            assert_cell_holds(lines[""][1 + place], group.mean(), group.std(ddof=1))
    if row.overall_sd is not None:
        assert holds(row.overall_mean_bounds or [row.overall_mean] * 2, overall.mean())
        assert holds(row.overall_sd_bounds or [row.overall_sd] * 2, overall.std(ddof=1))
        assert_cell_holds(lines[""][0], overall.mean(), overall.std(ddof=1))
    filled = [group for group in groups if len(group)]
    if row.pvalue is None or not all(group.std() for group in filled):
        return None
    smds = [
        abs(a.mean() - b.mean()) / np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
        for a, b in combinations(filled, 2)
    ]
    return np.mean(smds), anova_oneway(filled).pvalue


def assert_categories_hold(row, lines, table):
    """Return the SMD and the p-value, if the row has a test."""
    bounds = bounds_of(row)
    assert ((bounds[..., 0] <= table) & (table <= bounds[..., 1])).all()
    counts = with_overall(table)[1:]
    percentages = 100 * counts / np.maximum(counts.sum(axis=0), 1)
    for level, *own in zip(CATEGORIES[row.name], counts, percentages, strict=True):
        for text, count, percentage in zip(lines.get(level, ()), *own, strict=False):
            assert_cell_holds(text, count, percentage)
    if row.pvalue is None:
        return None
    levels = table[1:][np.ix_(table[1:].any(axis=1), table[1:].any(axis=0))]
    smds = [yang_dalton(p, q) for p, q in combinations((levels / levels.sum(axis=0)).T, 2)]
    return np.mean(smds), stats.chi2_contingency(levels).pvalue


def bounds_of(row):
    """Return the bounds in the layout of the table. A level that is not listed has no records."""
    listed = dict(zip(row.levels, row.bounds, strict=True))
    empty = [(0, 0)] * len(row.missing_bounds)
    return np.array([row.missing_bounds, *(listed.get(own, empty) for own in CATEGORIES[row.name])])


def assert_row_holds(row, lines, table):
    """Check all that a row states against a table. Return the table's p-value, or 1 if untested."""
    assert all(map(holds, row.missing_bounds, table[0]))
    assert all(map(holds, row.n_bounds, table[1:].sum(axis=0)))
    for text, count in zip(lines.get("missing", ()), with_overall(table)[0], strict=False):
        assert_cell_holds(text, count)
    tested = (assert_numbers_hold if row.n else assert_categories_hold)(row, lines, table)
    if tested is None:
        return row.pvalue or 1
    smd, pvalue = tested
    assert holds((row.pvalue if row.pvalue_low is None else row.pvalue_low, row.pvalue), pvalue)
    assert_cell_holds(lines[""][-2].rstrip("?"), pvalue)
    if row.smd is not None:
        assert holds((row.smd if row.smd_low is None else row.smd_low, row.smd), smd)
        assert_cell_holds(lines[""][-3], smd)
    return pvalue


def assert_adjusted_hold(result, lines, pvalues):
    method = {"bh": "fdr_bh", "holm": "holm"}[result.adjust]
    for row, adjusted in zip(result.rows, multipletests(pvalues, method=method)[1], strict=True):
        if row.pvalue is not None:
            assert holds((0, row.pvalue_adjusted), adjusted)
            assert_cell_holds(lines[row.name][""][-1], adjusted)


def other_counts(row, table, place, group, k):
    """Return counts of a group that fit, with another count at `place`. None means it is pinned."""
    count = table[place, group]
    size = table[:, group].sum()
    if row.bounds:
        return other_counts_of_levels(bounds_of(row)[:, group], size, place, count)
    rivals = rivals_of(SHORT_LISTS[row.name], table[:, group], place, opened_of(row, group), k)
    return next(rivals, None)


def other_counts_of_levels(bounds, size, place, count):
    total = optimize.LinearConstraint(np.ones(len(bounds)), size, size)
    for sign in 1, -1:
        costs = sign * np.eye(len(bounds))[place]
        found = optimize.milp(costs, constraints=total, bounds=tuple(bounds.T), integrality=1)
        if round(found.x[place]) != count:
            return found.x.round().astype(int)
    return None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_small_count_is_pinned_and_every_bound_holds(seed):
    rng = np.random.default_rng(seed)
    k = MIN_CELLS[seed % len(MIN_CELLS)]
    sizes = rng.choice([14, 25, 60, 150], rng.integers(2, 5), p=[0.15, 0.3, 0.35, 0.2])
    arms = list("ABCD"[: len(sizes)])
    tables = {name: random_table(values, sizes, rng) for name, values in COLUMNS.items()}
    without_group = rng.integers(k + 1)
    frame = records_of(tables, arms, without_group, rng)
    places = rng.permutation(len(frame)) % rng.choice([3, 4, 8])
    result = table1(
        [part for _, part in frame.groupby(places)],
        y="arm",
        columns=list(COLUMNS),
        numeric=list(SHORT_LISTS),
        variables={"arm": arms, **CATEGORIES},
        min_cell=k,
        pvalue="asymptotic",
        adjust=str(rng.choice(["bh", "holm"])),
    )
    assert result.group_sizes == tuple(sizes)
    least, most = result.excluded_bounds or (result.excluded, result.excluded)
    assert least <= without_group <= most
    assert least < most or not 0 < without_group < k

    lines = printed_lines(result)
    pvalues = [assert_row_holds(row, lines[row.name], tables[row.name]) for row in result.rows]
    assert_adjusted_hold(result, lines, pvalues)

    for position, row in enumerate(result.rows):
        table = tables[row.name]
        for place, group in np.argwhere((table > 0) & (table < k)):
            counts = other_counts(row, table, place, group, k)
            assert counts is not None, (row.name, table[:, group], place)
            witness = table.copy()
            witness[:, group] = counts
            with_witness = list(pvalues)
            with_witness[position] = assert_row_holds(row, lines[row.name], witness)
            assert_adjusted_hold(result, lines, with_witness)


@pytest.mark.parametrize(
    ("counts", "k"), [((50, 10, 5, 1), 5), ((60, 4, 4, 1), 5), ((68, 1, 42, 39), 2)]
)
def test_a_rare_dose_has_a_witness_that_gets_the_very_same_row(counts, k):
    def row_of(own):
        frame = pd.DataFrame({"arm": "A", "dose": np.repeat(SHORT_LISTS["dose"], own[1:])})
        sites = [frame[site::3] for site in range(3)]
        return table1(sites, y="arm", columns=["dose"], numeric=["dose"], min_cell=k).rows[0]

    truth = np.array([0, *counts])
    row = row_of(truth)
    rivals = rivals_of(SHORT_LISTS["dose"], truth, counts.index(1) + 1, opened_of(row, 0), k)
    assert row.mean[0] is not None
    assert any(row_of(rival) == row for rival in islice(rivals, 10))


def test_at_a_min_cell_of_2_one_record_without_a_group_could_be_two():
    for without_group, bounds in (1, (1, 2)), (2, (1, 2)), (3, None):
        arms = ["A", "B"] * 30 + [None] * without_group
        frame = pd.DataFrame({"arm": arms, "sex": np.resize(["a", "a", "b", "b"], len(arms))})
        result = table1([frame[site::3] for site in range(3)], y="arm", columns=["sex"], min_cell=2)
        assert (result.excluded, result.excluded_bounds) == (None if bounds else 3, bounds)
