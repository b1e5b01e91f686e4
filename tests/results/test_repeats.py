"""A ledger knows a test that it has, and no other."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import Saffron, chi2_contingency, chisquare, run_study, screen
from tests.support.tables import scipy_test, spread

RNG = np.random.default_rng(0)
LEDGER = Path("ledger.jsonl")
XY = {"x": "a", "y": "b"}


def sites_of(size):
    columns = ({name: RNG.integers(3, size=size) for name in "abc"} for _ in range(3))
    return [
        own | {"copy": own["b"], "two": own["a"] % 2, "arm": own["c"] % 2, "note": own["c"]}
        for own in columns
    ]


SITES = sites_of(150)
VARIABLES = {name: [0, 1, 2] for name in ("a", "b", "c", "copy")} | {"two": [0, 1], "arm": [0, 1]}


def entries():
    return [json.loads(line) for line in LEDGER.read_text().splitlines()]


def codes(result):
    return [notice.code for notice in result.notices if notice.code.startswith("ledger")]


def ask(sites=SITES, **settings):
    return run_study(sites, **{"variables": VARIABLES, "ledger": LEDGER} | settings)


@pytest.mark.parametrize(
    ("first", "others"),
    [
        (
            XY,
            [
                XY,
                {"x": "B", "y": "a", "method": "table"},
                XY | {"method": "sketch", "seed": 1},
                XY | {"pvalue": "monte-carlo", "simulations": 99},
                {"analysis": "screen", "columns": ["b"], "y": "a"},
            ],
        ),
        ({"x": "two", "y": "arm"}, [{"x": "arm", "y": "two", "correction": False}]),
        (XY | {"where": ["c in 0,1", "arm = 0"]}, [XY | {"where": ["arm in 0", "c in 1,0"]}]),
        (XY | {"strata": ["arm"]}, [{"x": "b", "y": "a", "strata": ["arm"], "method": "table"}]),
        ({"analysis": "fit", "x": "a"}, [{"analysis": "fit", "x": "a", "method": "table"}]),
    ],
)
def test_a_repeat_keeps_its_decision_and_costs_nothing(first, others):
    step = ask(**first).online
    for settings in others:
        result = ask(**settings)
        assert codes(result) == ["ledger-repeat"], settings
        assert getattr(result, "online", step) == step
    assert len(entries()) == 1


def test_other_columns_subgroups_analyses_and_records_are_new():
    for more in ({}, {"y": "copy"}, {"where": "c < 9"}, {"strata": ["arm"]}, {"trend": True}):
        assert codes(ask(**XY | more)) == []
    assert codes(ask(sites_of(100), **XY)) == ["ledger-same-columns"]
    for shares in ([1, 1, 1], [1, 2, 3]):
        ask(analysis="fit", x="a", expected=shares)
    assert [entry["number"] for entry in entries()] == list(range(1, 9))


def test_terms_with_equal_counts_are_different_tests():
    site = {"note": ["red green", "blue", "blue", "red green", "blue"] * 20, "b": [0, 1] * 50}
    settings = {"analysis": "screen", "text": "note", "vocabulary": ["red", "green"], "y": "b"}
    assert codes(ask([site] * 3, **settings, method="table")) == []
    assert codes(ask([site] * 3, **settings)) == ["ledger-repeat"]
    assert len(entries()) == 2


def test_arrays_with_equal_totals_differ_by_their_statistic():
    # The two statistics differ by 0.4%.
    first, second = (5000 + d * np.array([[1, -1], [-1, 1]]) for d in (500, 501))
    for table in (first, second, first.T):
        chi2_contingency(spread(table), ledger=LEDGER)
    assert codes(chi2_contingency(spread(first), "table", correction=False, ledger=LEDGER))
    expected = [scipy_test(table).pvalue for table in (first, second)]
    assert [entry["pvalue"] for entry in entries()] == pytest.approx(expected, rel=1e-3, abs=0)
    for _ in range(2):
        screen([[first, first]] * 3, ledger=LEDGER)
        chisquare([[10, 20, 30]] * 3, ledger=LEDGER)
    assert len(entries()) == 5


def test_a_sketched_array_that_may_be_a_repeat_gets_no_decision():
    tables = RNG.poisson(20, (3, 5, 5))
    chi2_contingency(tables, "sketch", ledger=LEDGER)
    again = chi2_contingency(tables, "sketch", ledger=LEDGER)
    assert (again.online, codes(again), len(entries())) == (None, ["ledger-unsure"], 1)


def test_a_test_whose_counts_are_hidden_never_inherits_a_decision():
    private = XY | {"epsilon": 5, "simulations": 99}
    assert ask(**private).online
    other = ask(sites_of(100), **private)
    assert (other.online, codes(other), len(entries())) == (None, ["ledger-unsure"], 1)


def test_stored_entries_keep_their_meaning():
    Saffron(ledger=LEDGER).test(0.9, "without a fingerprint")
    assert ask(**XY).online.number == 2
    # If this changes, existing ledgers no longer know their tests.
    assert entries()[1]["fingerprint"]["question"] == "626d11be93de2cfb05a7bf79bc138b8e"
