import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, RecordDict
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedchi2_flwr import (
    FedChi2Error,
    FedChi2Strategy,
    InputError,
    ProtocolError,
    chi2_contingency,
    result_from_json,
)
from fedchi2_flwr.research import run_unmasked
from simulations import datasets
from tests.support.grids import grid_of
from tests.support.tables import random_tables, scipy_test, spread

EXACT_METHODS = ["exact", "table", "sketch"]
# The table, and SciPy's statistic and p-value without Yates' correction.
CASES = [
    ([[900, 2], [5, 0]], 0.0111110, 0.916052),
    ([[20, 10], [10, 20]], 6.666667, 0.00982327),
    ([[10, 20], [0, 0], [30, 15]], 8.035714, 0.00458639),
    ([[50, 0], [0, 50]], 100, 1.52397e-23),
    ([[60000, 40000], [59000, 41000]], 20.749040, 5.23578e-06),
    ([[30, 20], [10, 40]], 16.666667, 4.45571e-05),
    ([[20, 0, 20], [0, 40, 0]], 80, 4.24835e-18),
    ([[4, 1], [1, 4]], 3.6, 0.0577796),
]


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize(("table", "statistic", "pvalue"), CASES)
def test_tables_that_trip_other_tools(method, table, statistic, pvalue):
    tables = spread(table).astype(np.int32)
    result = chi2_contingency(tables, method=method, correction=False, pvalue="asymptotic")
    assert result.statistic == pytest.approx(statistic, abs=1e-6 if result.dof == 1 else 1e-4)
    assert result.pvalue == pytest.approx(pvalue, rel=1e-4, abs=0)
    assert (result.dof, result.n, result.correction) == (
        scipy_test(table).dof,
        np.sum(table),
        False,
    )


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize(
    ("table", "statistic", "pvalue"),
    [([[900, 2], [5, 0]], 0, 1), ([[20, 10], [10, 20]], 5.4, 0.0201368)],
)
def test_yates_correction_is_reported_and_does_not_overshoot(method, table, statistic, pvalue):
    result = chi2_contingency(spread(table), method=method)
    assert (result.statistic, result.pvalue) == pytest.approx((statistic, pvalue), abs=1e-6)
    assert result.correction
    assert "Yates" in str(result)


@settings(max_examples=60)
@given(
    st.integers(2, 6), st.integers(2, 6), st.sampled_from([0.5, 4, 1e3, 1e7]), st.integers(0, 999)
)
def test_exact_methods_equal_scipy(rows, columns, mean, seed):
    tables = random_tables(3, (rows, columns), mean, seed) + np.eye(rows, columns, dtype=int)
    pooled = tables.sum(axis=0)
    expected = scipy_test(pooled)
    v = stats.contingency.association(pooled[pooled.any(axis=1)][:, pooled.any(axis=0)])
    for method in EXACT_METHODS:
        result = chi2_contingency(tables, method=method, pvalue="asymptotic", simulations=99)
        assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)
        assert result.dof == expected.dof
        assert result.cramers_v == pytest.approx(v, abs=1e-3)


@pytest.mark.parametrize("name", datasets.NAMES)
def test_the_sixteen_real_pairs(public_data, name):
    tables = spread(datasets.real_tables()[name], 10)
    for method, dropped, tolerance in (
        ("table", (), 1e-8),
        ("exact", (), 1e-4),
        ("exact", (0, 3), 1e-4),
    ):
        expected = scipy_test(np.delete(tables, dropped, axis=0).sum(axis=0))
        result = chi2_contingency(
            tables, method=method, pvalue="asymptotic", dropped=dropped, keepers=range(5)
        )
        assert result.statistic == pytest.approx(expected.statistic, abs=tolerance)
        assert result.pvalue == pytest.approx(expected.pvalue, rel=1e-3, abs=1e-300)
        assert result.dof == expected.dof


@pytest.mark.parametrize(
    ("method", "exchanges"), [("table", 4), ("exact", 7), ("paper", 6), ("sketch", 9)]
)
def test_exchange_counts_and_agreement_with_a_plain_sum(method, exchanges):
    tables = random_tables(8, (6, 7))
    options = {"method": method, "encoding_size": 10, "seed": 3, "dropped": [2, 5]}
    masked, plain = chi2_contingency(tables, **options), run_unmasked(tables, **options)
    assert (masked.exchanges, masked.clients_started, masked.clients_finished) == (exchanges, 8, 6)
    assert masked.statistic == pytest.approx(plain.statistic, abs=1e-4)
    # The keepers blur the sums for a sketch's drift.
    assert masked.pvalue == pytest.approx(plain.pvalue, abs=5e-3 if method == "sketch" else 1e-4)


def test_auto_is_exact_within_the_upload_budget_and_sketches_above_it():
    assert chi2_contingency(random_tables(3, (200, 200))).method == "exact"
    assert chi2_contingency(random_tables(3, (300, 300))).method == "sketch"
    assert chi2_contingency(random_tables(3), upload_budget=300).method == "sketch"


@pytest.mark.parametrize(("method", "exchanges"), [("paper", 4), ("sketch", 7)])
def test_known_marginals_skip_the_first_round(method, exchanges):
    tables = random_tables(4)
    marginals = tables.sum(axis=(0, 2)), tables.sum(axis=(0, 1))
    result = chi2_contingency(tables, method, 6, seed=1, marginals=marginals)
    assert result.exchanges == exchanges
    assert result.statistic == pytest.approx(
        chi2_contingency(tables, method, 6, seed=1).statistic, abs=2e-4
    )


@pytest.mark.parametrize("total", [5, 100, 10_000])
def test_wrong_known_marginals_give_no_result(total):
    with pytest.raises(InputError, match="known marginals"):
        chi2_contingency(random_tables(4, (4, 4)), "sketch", marginals=([total] * 4, [total] * 4))


def test_known_marginals_with_the_right_total_are_checked_unless_clients_leave():
    tables = random_tables(6, (4, 4))
    swapped = tables.sum(axis=(0, 2))[::-1], tables.sum(axis=(0, 1))
    with pytest.raises(InputError, match="known marginals"):
        chi2_contingency(tables, "sketch", marginals=swapped)
    for options in ({"method": "sketch", "dropped": [0]}, {"method": "paper"}):
        result = chi2_contingency(tables, marginals=swapped, **options)
        assert any("could not be checked" in warning for warning in result.warnings)


def test_an_unsafe_graph_is_admitted():
    result = chi2_contingency(random_tables(12), unsafe_sharing=(2, 2))
    assert "unsafe_sharing" in result.disclosure


def test_table_adds_residuals_divergences_and_fisher():
    table = np.array([[12, 5, 9], [3, 14, 6]])
    details = chi2_contingency(spread(table), method="table", seed=0).table
    assert np.array_equal(details.counts, table)
    # A squared standardised residual is the statistic of its cell against the rest.
    for column in range(3):
        collapsed = np.c_[table[:, column], table.sum(axis=1) - table[:, column]]
        assert details.residuals[0][column] ** 2 == pytest.approx(
            scipy_test(collapsed, False).statistic
        )
    assert details.residuals[0][0] > 0 > details.residuals[0][1]
    for name, divergence in details.divergences.items():
        assert divergence.statistic == pytest.approx(
            stats.chi2_contingency(table, lambda_=name).statistic
        )
    method = stats.MonteCarloMethod(n_resamples=50_000, rng=np.random.default_rng(0))
    assert details.fisher_pvalue == pytest.approx(
        stats.fisher_exact(table, method=method).pvalue, abs=0.003
    )


def test_fisher_is_exact_for_two_by_two_and_undefined_divergences_are_none():
    details = chi2_contingency(spread([[9, 0], [2, 7]]), method="table", correction=False).table
    assert details.fisher_pvalue == pytest.approx(stats.fisher_exact([[9, 0], [2, 7]]).pvalue)
    assert details.divergences["neyman"] is None


@pytest.mark.parametrize(
    ("table", "options", "phrase"),
    [
        ([[10, 20], [0, 0], [30, 15]], {}, "Dropped 1 level"),
        ([[20, 10], [10, 20]], {}, "may determine the pooled cells"),
        ([[3, 1, 2], [1, 4, 1], [2, 2, 3]], {}, "may determine the pooled cells"),
        (np.eye(9, dtype=int) * 900, {}, "may determine the pooled cells"),
        ([[90, 80, 0], [70, 95, 1]], {}, "only one record"),
        (np.full((9, 9), 90), {"method": "paper"}, "rebuild the pooled table"),
        (np.full((9, 9), 90), {"method": "sketch", "dropped": [1]}, "their marginals too"),
        (np.full((9, 9), 90), {"method": "paper", "dropped": [1]}, "their joint marginals"),
        (np.diag([211, 340, 157, 423, 290]) + np.eye(5, k=4, dtype=int), {}, "may determine"),
    ],
)
def test_the_result_warns(table, options, phrase):
    result = chi2_contingency(spread(table, 5), **options)
    assert any(phrase in warning for warning in result.warnings)
    assert phrase in result.disclosure or phrase.startswith("Dropped")


def test_an_ample_table_gets_no_warning_and_a_plain_disclosure():
    result = chi2_contingency(random_tables(6, (6, 6)))
    assert result.warnings == ()
    assert result.disclosure.startswith("The server learned the pooled marginals and the statistic")
    assert "The 5 keepers" in result.disclosure


@pytest.mark.parametrize("method", [*EXACT_METHODS, "paper"])
def test_the_result_is_frozen_and_survives_json(method):
    result = chi2_contingency(random_tables(3, mean=1), method=method, encoding_size=5)
    assert result_from_json(result.to_json()) == result
    assert json.loads(result.to_json())["format"] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.pvalue = 0


GOOD = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([GOOD, GOOD, [[1, -2], [3, 4]]], {}, "client 2: .*negative"),
        ([GOOD, GOOD, [[1, 2.5], [3, 4]]], {}, "whole numbers"),
        ([GOOD, GOOD, [[1, np.nan], [3, 4]]], {}, "NaN"),
        ([GOOD, GOOD, [[1, 2], [3]]], {}, "rectangular"),
        ([GOOD, GOOD, [["1", "2"], ["3", "4"]]], {}, "numbers"),
        ([GOOD, GOOD, [[1, 2, 3], [4, 5, 6]]], {}, "same shape"),
        ([GOOD, GOOD, [[2**62, 2**62], [2**62, 2**62]]], {}, "at most"),
        ([GOOD, GOOD], {}, "at least 3 clients"),
        ([], {}, "at least 3 clients"),
        ([[1, 2], [3, 4], [5, 6]], {}, "2-D array"),
        ([[[1, 2]]] * 3, {}, "two rows and two columns"),
        ([[[1, 2], [0, 0]]] * 3, {}, "two rows and two columns"),
        ([[[0, 0], [0, 0]]] * 3, {"method": "sketch"}, "two rows and two columns"),
        ([[[0, 0], [0, 0]]] * 3, {"method": "paper"}, "two rows and two columns"),
        ([[[0, 0], [0, 0]]] * 3, {"method": "table"}, "two rows and two columns"),
        ([np.ones((2, 10_001), int)] * 3, {}, "10,000 levels"),
        ([np.ones((999, 999), int)] * 3, {"method": "paper"}, "lower encoding_size"),
        ([pd.DataFrame(GOOD, index=list(x)) for x in ("ab", "ab", "ba")], {}, "different labels"),
        ([GOOD] * 6, {"dropped": [0, 1, 2]}, "too many dropouts"),
        ([GOOD] * 6, {"dropped": [6]}, "from 0 to 5"),
        ([GOOD] * 3, {"method": "fast"}, "choose from auto, exact"),
        ([GOOD] * 3, {"encoding_size": 0}, "encoding_size"),
        ([GOOD] * 3, {"resolution": float("nan")}, "resolution"),
        ([GOOD] * 3, {"resolutoin": 1}, "Did you mean 'resolution'"),
        ([GOOD] * 3, {"keepers": [0, 1]}, "three to five"),
    ],
)
def test_bad_input_gets_one_clear_error(tables, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        chi2_contingency(tables, **options)
    assert isinstance(caught.value, FedChi2Error)


def test_the_strategy_runs_as_fit_rounds_of_flowers_default_workflow():
    tables = random_tables(4)
    strategy = FedChi2Strategy(shape=(4, 5), method="sketch", clients=4)
    config = ServerConfig(num_rounds=strategy.num_rounds)
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), config, strategy)
    DefaultWorkflow(fit_workflow=strategy.fit_workflow)(grid_of(tables), context)
    assert strategy.result.statistic == pytest.approx(
        scipy_test(tables.sum(axis=0)).statistic, abs=1e-4
    )


def test_the_strategy_refuses_a_workflow_without_the_secure_sum():
    grid, strategy = grid_of(random_tables(4)), FedChi2Strategy(shape=(4, 5))
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(), strategy)
    with pytest.raises(ProtocolError, match="only through the secure sum"):
        DefaultWorkflow()(grid, context)
    assert not grid.sent
