import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import compare_sites
from tests.support.commands import json_of
from tests.support.tables import random_tables, scipy_test, site_files


def test_comparing_sites_equals_scipy_in_two_sums(cli):
    counts = random_tables(7, (5,), mean=30)
    counts[2], counts[:, 3] = 0, 0
    result, expected = compare_sites(counts), scipy_test(counts)
    assert (result.statistic, result.pvalue) == pytest.approx(expected[:2], abs=1e-4)
    assert (result.dof, result.exchanges, result.warnings) == (expected.dof, 6, ())
    tables = random_tables(3)
    command = json_of(
        cli("compare", *site_files(tables), "-x", "size", "--json", "--report", "r.html")
    )
    assert command["statistic"] == pytest.approx(scipy_test(tables.sum(axis=1)).statistic, abs=1e-4)


def test_comparing_sites_warns_of_dropouts_and_small_counts():
    result = compare_sites(random_tables(6, (4,), mean=3), dropped=[0])
    assert (result.dof, result.reference_dof) == (12, 15)
    assert "conservative" in result.warnings[0]
    assert "unreliable" in result.warnings[1]


def dealt_at_random(rng, sizes, totals, count):
    return stats.random_table(sizes, totals).rvs(count, random_state=rng).astype(int)


def test_the_skew_is_zero_by_chance_and_one_when_sorted():
    (table,) = dealt_at_random(np.random.default_rng(0), [150] * 10, [15] * 100, 1)
    by_chance = compare_sites(table)
    assert by_chance.cramers_v == pytest.approx(stats.contingency.association(table))
    assert by_chance.skew < 0.08 < 0.24 < by_chance.cramers_v
    assert compare_sites(20 * np.eye(4, dtype=int)).skew == pytest.approx(1, abs=1e-5)
    assert compare_sites([[1, 0], [0, 1], [1, 0]]).skew is None
    assert compare_sites(np.kron(np.eye(3, dtype=int), [1, 1, 1])).skew is None


def test_the_skew_of_a_table_worked_by_hand():
    # χ² is 20, of at most 120, and chance gives 120 · 2 / 119.
    result = compare_sites([[30, 10], [20, 20], [10, 30]])
    assert result.skew == pytest.approx(((20 - 240 / 119) / (120 - 240 / 119)) ** 0.5, abs=1e-5)
    assert "skew           0.39" in str(result)
    assert result.pvalue_bound is None


@pytest.mark.parametrize("sizes", [[1, 1, 1, 2, 35], [8] * 5, [1, 3, 6, 10, 20]])
@pytest.mark.parametrize("totals", [[1, 1, 38], [13, 13, 14], [1, 2, 3, 4, 30]])
@pytest.mark.parametrize("dropped", [[], [0]])
def test_the_bound_holds_whatever_the_sites_sizes(sizes, totals, dropped):
    tables = dealt_at_random(np.random.default_rng(0), sizes, totals, 20_000)
    expected = np.outer(sizes, totals) / 40
    statistics = ((tables - expected) ** 2 / expected)[:, len(dropped) :].sum(axis=(1, 2))
    extreme = np.argsort(statistics)[-200]
    result = compare_sites(tables[extreme], dropped=dropped)
    assert np.mean(statistics >= statistics[extreme] - 1e-9) <= result.pvalue_bound


def test_small_and_very_skewed_sites_get_a_firm_answer():
    rng = np.random.default_rng(0)
    result = compare_sites([rng.multinomial(12, rng.dirichlet([0.1] * 10)) for _ in range(10)])
    assert not result.reliable
    assert result.pvalue_bound < 0.05
    assert f"the exact one is at most {result.pvalue_bound:.4g}" in str(result)


@pytest.mark.parametrize(("sites", "classes"), [(9, 2), (2, 10), (9, 10)])
@pytest.mark.parametrize("odd", [1, 3, 12])
def test_a_few_odd_records_give_no_skew(sites, classes, odd):
    table = np.zeros((sites + 1, classes + 1), int)
    table[:-1, :-1] = 100
    table[-1, -1] = odd
    result = compare_sites(table)
    assert result.cramers_v == pytest.approx(stats.contingency.association(table))
    assert result.skew is None
    assert "due to a few records" in str(result)
    assert result.sheet_rows()[0]["pvalue_bound"] == result.pvalue_bound


def test_a_rare_class_does_not_hide_a_wide_skew():
    table = 100 * np.eye(10, 11, dtype=int) + np.eye(10, 11, 10, dtype=int)
    assert compare_sites(table).skew == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        ([[1, 0], [4, 26], [3, 27]], "leave it undecided"),
        ([[140, 60, 2], [100, 100, 1], [125, 75, 0]], "leave it undecided"),
        ([[1, 0], [14, 16], [15, 15]], "give no clear evidence"),
        (4 * np.eye(6, dtype=int), "give evidence"),
    ],
)
def test_a_small_pvalue_on_a_sparse_table_needs_a_small_bound(table, verdict):
    assert verdict in compare_sites(table).to_html()


def test_sites_that_stayed_are_not_said_to_differ_because_of_one_that_left():
    result = compare_sites([[3000, 0, 0], *[[100, 100, 100]] * 9], dropped=[0])
    assert result.skew is None
    assert "may mean only that they differed from the rest" in result.warnings[0]
    assert "5,700 records from 9 sites and those that left" in result.to_html()
