from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedchi2_flwr import InputError, chisquare, write_report
from simulations import caesar
from tests.support.commands import Page, json_of
from tests.support.tables import random_tables, site_files, spread

COUNTS = spread([30, 50, 20])


@pytest.mark.parametrize("method", ["auto", "exact", "table"])
@pytest.mark.parametrize("expected", [[0.25, 0.5, 0.25], [25, 50, 25], np.array([1, 2, 1])])
def test_expected_as_shares_or_counts(method, expected):
    result = chisquare(COUNTS, expected, method=method)
    assert (result.statistic, result.pvalue, result.dof) == pytest.approx(
        (2, 0.367879, 2), abs=1e-4
    )
    assert ("pooled table" in result.disclosure) == (method == "table")
    write_report(result, "fit.html")
    assert "no clear evidence that the variable departs" in Page("fit.html").text


@settings(max_examples=40)
@given(st.integers(2, 30), st.sampled_from([10, 1e4, 1e7]), st.integers(0, 999))
def test_many_distributions_equal_scipy_on_the_finishers(levels, mean, seed):
    counts = random_tables(4, (levels,), mean, seed)
    shares = np.random.default_rng(seed).dirichlet(np.full(levels, 5), 3)
    result = chisquare(counts, shares, dropped=[0], pvalue="asymptotic")
    pooled = counts[1:].sum(axis=0)
    expected = [stats.chisquare(pooled, pooled.sum() * row).statistic for row in shares]
    assert result.statistics == pytest.approx(expected, abs=1e-4, rel=1e-12)
    assert result.exchanges == 7
    assert "Many statistics on one histogram" in result.disclosure


def test_a_single_fit_warns_only_if_few_histograms_share_its_statistic():
    shares = [0.3712, 0.2871, 0.1693, 0.1109, 0.0615]
    assert "may determine" in chisquare(spread([40, 25, 20, 9, 6]), shares).disclosure
    assert not chisquare(random_tables(3, (12,), mean=500)).warnings


def test_a_sparse_fit_is_simulated():
    result = chisquare(spread([3, 0]), [0.3, 0.7], seed=0)
    assert result.pvalue == pytest.approx(0.3**3, abs=4 * result.simulation.standard_error)


@pytest.mark.parametrize(
    ("expected", "options", "message"),
    [
        ([1, 1], {}, "one expected value for each"),
        ([1, 0, 1], {}, "expected"),
        ([1, -1, 1], {}, "expected"),
        ([1, np.nan, 1], {}, "expected"),
        ([[1, 1, 1], [1, 1]], {}, "expected"),
        ([1, 1, 1e-30], {}, "coarser"),
        ([1, 1, 1], {"method": "sketch"}, "only methods 'exact' and 'table'"),
    ],
)
def test_bad_expectations_are_refused(expected, options, message):
    with pytest.raises(InputError, match=message):
        chisquare(COUNTS, expected, **options)


def test_fit_command(cli):
    tables = random_tables(3, (3, 2))
    pooled, command = (
        tables.sum(axis=(0, 2)),
        ("fit", *site_files(tables), "-x", "colour", "--json"),
    )
    uniform = stats.chisquare(pooled).statistic
    skewed = stats.chisquare(pooled, pooled.sum() * np.array([0.2, 0.3, 0.5])).statistic
    assert json_of(cli(*command))["statistic"] == pytest.approx(uniform, abs=1e-4)
    inline = json_of(cli(*command, "--expected", "r2=0.5, r0=0.2, r1=0.3"))
    assert inline["statistic"] == pytest.approx(skewed, abs=1e-4)
    Path("shares.csv").write_text("colour;flat;skewed\nr2;1;0,5\nr0;1;0,2\nr1;1;0,3\n")
    many = json_of(cli(*command, "--expected", "shares.csv"))
    statistics = {test["name"]: test["statistic"] for test in many["tests"]}
    assert statistics == pytest.approx({"flat": uniform, "skewed": skewed}, abs=1e-4)
    Path("shares.csv").write_text("colour,n\nr0,2\nr1,3\nr2,5\nTotal,10\n")
    assert "remove the row 'Total'" in cli(*command, "--expected", "shares.csv").stderr
    assert "not among its levels: 'r1'" in cli(*command, "--expected", "r0=1,r2=1").stderr


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_caesar_is_cracked(dropout):
    text, shares = caesar.corpus()
    assert caesar.crack((text[:1000] + 11) % 26, shares, clients=10, dropout=dropout) == 11
