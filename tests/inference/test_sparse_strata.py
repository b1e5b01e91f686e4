"""A stratified p-value that is given as reliable holds its level."""

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import chi2_contingency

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
