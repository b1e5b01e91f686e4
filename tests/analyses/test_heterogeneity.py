import pytest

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
