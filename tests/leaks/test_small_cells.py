"""A small count of a Table 1 cannot be worked out from what the Table 1 opens."""

import numpy as np
import pytest
from scipy import optimize, stats

from fedchi2_flwr import table1
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import CellSuppression
from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.secagg import range_check
from fedchi2_flwr.study.question import Block
from tests.support.counted_patients import levels_of, patients_with, yang_dalton
from tests.support.patients import as_files, by_site
from tests.support.protocols import Federated, only_on

POLICY = "min-cell = 5\nmethods = ['table', 'exact']"


@pytest.fixture
def opened(monkeypatch):
    """Everything that the keepers open to the analyst's process, run by run."""
    seen = []
    combine = range_check.combine

    def record(first, second):
        total = combine(first, second)
        seen.append(total.tolist())
        return total

    monkeypatch.setattr(range_check, "combine", record)
    return seen


def study_of(tables):
    arms = list("ABCDEFGH"[: np.shape(next(iter(tables.values())))[1]])
    levels = {name: levels_of(table) for name, table in tables.items()}
    return {"y": "arm", "columns": list(tables), "variables": {"arm": arms, **levels}, "seed": 1}


def row_at(deploy, table):
    tables = {"x": table}
    sites = deploy(as_files(patients_with(tables)), POLICY)
    (row,) = sites.run(analysis="table1", min_cell=5, pvalue="asymptotic", **study_of(tables)).rows
    return row


def test_missing_counts(deploy, opened):
    with_two = row_at(deploy, [[0, 2], [40, 30], [50, 60]])
    seen = opened[-1]
    with_four = row_at(deploy, [[0, 4], [40, 30], [50, 58]])
    assert (with_two, seen) == (with_four, opened[-1])
    assert (with_two.missing, with_two.missing_bounds) == (None, ((0, 0), (1, 4)))


def test_missing_counts_of_a_level_that_is_marked_as_missing(deploy):
    files = as_files(patients_with({"x": [[0, 0], [40, 30], [50, 60], [1, 2]]}))
    variables = {"arm": ["A", "B"], "x": {"levels": ["a", "b"], "missing": ["c"]}}
    study = {"analysis": "table1", "y": "arm", "columns": ["x"], "variables": variables}
    result = deploy(files, POLICY + "\nsubgroups = true").run(min_cell=5, **study)
    (row,) = result.rows
    assert (row.missing_by_group, row.counts) == ((None, None), ((40, 30), None))
    assert result.findings[0].excluded is None


def test_pattern_of_rows(deploy, opened):
    """Two small counts that total 8, and five that total 5."""
    row = row_at(deploy, [[0, 0], [4, 1], [4, 1], [20, 1], [20, 1], [20, 1], [25, 45]])
    seen = opened[-1]
    other = row_at(deploy, [[0, 0], [1, 4], [2, 4], [20, 4], [20, 4], [20, 4], [30, 30]])
    assert (row, seen) == (other, opened[-1])


def random_tables(rng, count):
    """Draw columns whose counts are often small, or just large enough not to be."""
    sizes = rng.choice(
        [6, 9, 14, 25, 60, 200], rng.integers(2, 4), p=[0.05, 0.05, 0.1, 0.2, 0.3, 0.3]
    )
    tables = {}
    for number in range(count):
        weights = rng.dirichlet([0.05, *[0.8] * rng.integers(2, 5)])
        tables[f"x{number}"] = np.transpose([rng.multinomial(size, weights) for size in sizes])
    return tables


def solved(bounds, sizes, costs):
    """Return the cheapest table of whole numbers that fits the bounds and the groups' sizes."""
    rows, groups, _ = bounds.shape
    totals = optimize.LinearConstraint(np.tile(np.eye(groups), rows), sizes, sizes)
    limits = optimize.Bounds(*bounds.reshape(-1, 2).T)
    found = optimize.milp(costs.ravel(), constraints=totals, bounds=limits, integrality=1)
    assert found.success
    return found.x.round().astype(int).reshape(rows, groups)


def all_bounds(row, table):
    """Return the bounds in the layout of the table. A level that is not listed has no records."""
    listed = dict(zip(row.levels, row.bounds, strict=True))
    empty = [(0, 0)] * table.shape[1]
    return np.array([row.missing_bounds, *(listed.get(level, empty) for level in levels_of(table))])


def assert_test_holds_truth(row, table):
    levels = table[1:][np.ix_(table[1:].any(axis=1), table[1:].any(axis=0))]
    pvalue = stats.chi2_contingency(levels).pvalue
    assert row.pvalue_low * (1 - 1e-9) <= pvalue <= row.pvalue * (1 + 1e-9)
    if levels.shape[1] == 2 and row.smd is not None:
        assert row.smd_low - 1e-9 <= yang_dalton(*(levels / levels.sum(axis=0)).T) <= row.smd + 1e-9


@pytest.mark.parametrize(("seed", "k"), [(0, 5), (1, 5), (3, 3), (4, 2), (5, 11)])
def test_an_integer_programme_pins_no_small_count(seed, k, opened):
    """The programme finds other tables that fit. The Table 1 of those must be the same one.

    That covers the p-values and SMDs, which are not linear, and the analyst's knowing the rule.
    """
    tables = random_tables(np.random.default_rng(seed), 20)
    settings = study_of(tables) | {"min_cell": k, "pvalue": "asymptotic"}
    result = table1(by_site(patients_with(tables)), **settings)
    seen = opened[-1]
    sizes = result.group_sizes
    largest = max(k - 1, 2)

    others = {}
    for row, (name, table) in zip(result.rows, tables.items(), strict=True):
        bounds = all_bounds(row, table)
        assert ((bounds[..., 0] <= table) & (table <= bounds[..., 1])).all()
        if row.pvalue_low is not None:
            assert_test_holds_truth(row, table)
        is_small = (table > 0) & (table <= largest)
        for cell in np.eye(table.size)[is_small.ravel()]:
            assert cell @ solved(bounds, sizes, cell).ravel() <= 1
            assert cell @ solved(bounds, sizes, -cell).ravel() >= largest

        # Every small count moves on by one. A group that is withheld whole stays as it is:
        # tests/releases/test_cell_suppression.py lists all that can be behind such a one.
        is_withheld = (bounds[..., 0] == 0) & (bounds[..., 1] > 0)
        bounds[is_small] = table[is_small, None] % largest + 1
        bounds[is_withheld] = table[is_withheld, None]
        others[name] = solved(bounds, sizes, np.zeros(table.shape))

    assert sum(not np.array_equal(others[name], tables[name]) for name in tables) >= 5
    again = table1(by_site(patients_with(others)), **settings)
    assert (again.rows, opened[-1]) == (result.rows, seen)


@only_on(Federated, because="only a federation has an approval screen")
def test_the_screen_says_what_the_keepers_learn_of_cells(deploy):
    def verdicts(column):
        suppression = RoundSuppression([CellSuppression(Block(1, 3, 1))], 5)
        values = np.array(column, np.uint64)
        first = suppression.probe([], values).verdict_in_clear()
        return [*first, *suppression.probe([first], values).verdict_in_clear()]

    assert verdicts([1, 7, 33]) != verdicts([0, 7, 34])
    assert verdicts([0, 1, 33]) == verdicts([0, 4, 30])
    assert verdicts([0, 1, 5]) != verdicts([0, 2, 4])
    tables = {"x": [[0, 0], [40, 1], [50, 5]]}
    sites = deploy(as_files(patients_with(tables)), POLICY)
    screen = sites.approval_screen(analysis="table1", **study_of(tables))
    assert "the keepers learn which counts are small or zero. In a group with very few" in screen
