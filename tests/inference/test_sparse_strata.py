"""A stratified p-value that is given as reliable holds its level."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import chi2_contingency, run_study

# Two sites that fill the pooled table, and add nothing to the test.
CORNERS = [[[900, 0], [0, 0]], [[0, 0], [0, 900]]]


def rare_stratum(first, others):
    return [[first, 50 - first], [50 - first, others + first]]


@pytest.mark.parametrize(
    ("others", "correction", "reliable"),
    [(2000, True, False), (800, False, False), (800, True, True), (350, False, True)],
)
def test_a_reliable_two_by_two_pvalue_holds_its_level(others, correction, reliable):
    firsts = np.arange(18)
    results = [
        chi2_contingency(
            [rare_stratum(first, others), *CORNERS], stratify_by_site=True, correction=correction
        )
        for first in firsts
    ]
    assert {result.reliable for result in results} == {reliable}
    null = stats.hypergeom(others + 100, 50, 50)
    for level, factor in ((0.05, 1.5), (0.01, 2), (0.001, 4)):
        rejected = firsts[[result.reliable and result.pvalue < level for result in results]]
        assert null.pmf(rejected).sum() + null.sf(firsts[-1]) < factor * level


def test_sites_that_cannot_vary_do_not_fill_a_larger_table():
    rare = [[6, 1, 33], [1, 1, 38], [33, 38, 1000]]
    constant = [900 * np.diag(line) for line in np.eye(3, dtype=int)]
    assert not chi2_contingency([rare, *constant], stratify_by_site=True).reliable


@pytest.mark.parametrize(
    "table", [[[3, 2, 2], [2, 2, 3]], [[30, 30, 30, 2], [30, 30, 30, 1]]], ids=["small", "one rare"]
)
def test_an_ordinary_larger_table_stays_reliable(table):
    assert chi2_contingency([table] * 4, stratify_by_site=True).reliable


def by_site(stack):
    return chi2_contingency(stack, stratify_by_site=True)


def by_column(stack):
    rows = np.array([place for place, count in np.ndenumerate(stack) for _ in range(count)])
    sites = [dict(zip("sxy", rows[site::3].T.tolist(), strict=True)) for site in range(3)]
    return run_study(sites, x="x", y="y", strata=["s"], method="table")


FULL = [[[60, 40], [40, 60]]] * 3


@pytest.mark.parametrize("test", [by_site, by_column])
@pytest.mark.parametrize(
    "sparse",
    [[[[1, 1], [1, 200]]], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]] * 10],
    ids=["one rare cell", "matched pairs"],
)
def test_sparse_strata_beside_full_ones_get_no_test_of_homogeneity(test, sparse):
    stack = np.array([*FULL, *sparse])
    result = test(stack)
    assert (result.homogeneity, result.reliable, len(result.effects)) == (None, True, 1)
    assert "sparse-homogeneity" in {notice.code for notice in result.notices}


@pytest.mark.parametrize("test", [by_site, by_column])
def test_a_small_but_balanced_stratum_keeps_the_test_of_homogeneity(test):
    stack = np.array([*FULL, [[2, 3], [3, 2]]])
    expected = StratifiedTable(list(stack)).test_equal_odds(adjust=True)
    assert test(stack).homogeneity.pvalue == pytest.approx(expected.pvalue, rel=0.01)
