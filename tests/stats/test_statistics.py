import numpy as np
import pytest
from scipy import special, stats

from fedchi2_flwr import InputError, chi2_contingency
from fedchi2_flwr.research import paper_matrix, run_unmasked, sketch
from fedchi2_flwr.stats import accuracy, montecarlo, stable
from simulations import datasets, reconstruction
from simulations.common import independent_clients
from tests.support.tables import random_tables, scipy_test, spread


@pytest.mark.parametrize(("shape", "size"), [((5, 7), 10), ((5, 7), 24), ((95, 97), 30)])
def test_the_sketch_is_white_under_independence_and_blind_to_the_marginals(shape, size):
    rng = np.random.default_rng(0)
    rows, columns = (rng.multinomial(10**6, rng.dirichlet(np.full(side, 5))) for side in shape)
    cells = shape[0] * shape[1]
    basis = np.eye(cells, dtype=np.int8).reshape(cells, *shape)
    matrix = np.vstack(
        [sketch(part, rows, columns, size, 1) for part in np.array_split(basis, 9)]
    ).T
    shares = np.outer(rows, columns).ravel() / 1e12
    assert np.allclose(matrix * shares @ matrix.T, np.eye(size))
    assert np.allclose(matrix @ np.outer(rng.random(shape[0]), columns / 1e6).ravel(), 0)
    assert np.allclose(matrix @ np.outer(rows / 1e6, rng.random(shape[1])).ravel(), 0)


@pytest.mark.parametrize(("shape", "size"), [((20, 20), 50), ((34, 34), 1024), ((120, 120), 50)])
def test_the_estimate_is_unbiased_and_its_interval_covers_even_for_one_spike(shape, size):
    table = np.full(shape, 50)
    table[-1, -1] = 900
    truth, dof = scipy_test(table)[:3:2]
    marginals = table.sum(axis=1), table.sum(axis=0)
    squares = [np.square(sketch(table, *marginals, size, seed)).sum() for seed in range(500)]
    estimates = np.array(squares) / table.sum() * dof / size
    assert abs(estimates.mean() - truth) < 4 * stats.sem(estimates)
    intervals = [accuracy.sketch_interval(e, size, dof, 0.95) for e in estimates]
    assert np.mean([low <= truth <= high for low, high in intervals]) > 0.92


def test_public_randomness_has_not_changed():
    """Sites on different NumPy versions must derive the same matrices."""
    table = np.arange(30).reshape(5, 6) ** 2
    assert sketch(table, table.sum(axis=1), table.sum(axis=0), 2, 7) == pytest.approx(
        [-83.250231, -176.632418]
    )
    assert paper_matrix(2, 1, 7)[0] == pytest.approx([0.52306022, 0.67070927])


def test_paper_is_algorithm_2_as_printed():
    tables, size = random_tables(5), 50
    pooled = tables.sum(axis=0)
    expected = stats.contingency.expected_freq(pooled)
    e = (
        paper_matrix(20, size, 9)
        @ sum((t - expected / 5) / np.sqrt(expected) for t in tables[1:]).ravel()
    )
    constant = (
        2 / np.pi * special.gamma(2 / size) * special.gamma(1 - 1 / size) * np.sin(np.pi / size)
    )
    printed = np.prod(np.abs(e) ** (2 / size)) / constant**size
    result = chi2_contingency(tables, "paper", size, dropped=[0], seed=9)
    assert (result.statistic, result.pvalue) == pytest.approx((printed, stats.chi2.sf(printed, 12)))
    assert stats.kstest(paper_matrix(6000, size, 9).ravel() / np.sqrt(2), "norm").pvalue > 0.001


def test_the_papers_estimator_is_unbiased_and_its_interval_covers():
    encodings = np.random.default_rng(0).normal(0, np.sqrt(2), (4000, 50))
    estimates = [stable.geometric_mean(encoding) for encoding in encodings]
    assert np.mean(estimates) == pytest.approx(1, abs=0.02)
    intervals = [accuracy.paper_interval(estimate, 50, 0.95) for estimate in estimates]
    assert np.mean([low <= 1 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("method", ["sketch", "paper"])
def test_the_encoding_size_follows_from_error_and_confidence(method):
    tables = random_tables(3, (30, 30))
    truth = scipy_test(tables.sum(axis=0)).statistic
    results = [
        run_unmasked(tables, method=method, error=0.4, confidence=0.9, seed=s) for s in range(150)
    ]
    assert np.mean([abs(result.statistic / truth - 1) > 0.4 for result in results]) < 0.15
    # Theorem 3: the size grows as 1 / error².
    sizes = [accuracy.encoding_size_for(method, error, 0.9) for error in (0.1, 0.05)]
    assert sizes[1] / sizes[0] == pytest.approx(4, rel=0.05)
    with pytest.raises(InputError, match="larger error"):
        chi2_contingency(tables, method, error=0.001)


def test_mean_error_on_adult(public_data):
    table = datasets.real_tables()[datasets.ADULT]
    for method, low, high in ("sketch", 0.12, 0.18), ("paper", 0.21, 0.28):
        options = {"method": method, "encoding_size": 50, "pvalue": "asymptotic"}
        estimates = [run_unmasked(spread(table), seed=s, **options).statistic for s in range(400)]
        assert low < np.abs(np.array(estimates) / 2328.2635 - 1).mean() < high


@pytest.mark.slow
def test_sketch_pvalues_are_uniform_when_skewed_clients_drop_out():
    rng = np.random.default_rng(0)
    options = {"method": "sketch", "encoding_size": 10, "dropped": range(6)}
    pvalues = [
        run_unmasked(independent_clients(rng, 30, 30_000, 6, True), seed=seed, **options).pvalue
        for seed in range(400)
    ]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.001


@pytest.mark.parametrize("method", ["exact", "table", "sketch"])
def test_small_expected_counts_get_the_conditional_pvalue(method):
    result = chi2_contingency(spread([[4, 1], [1, 4]]), method, correction=False, seed=0)
    conditional = 2 * stats.hypergeom.sf(3, 10, 5, 5)
    assert result.pvalue == pytest.approx(conditional, abs=4 * result.simulation.standard_error)
    assert (result.pvalue_method, round(result.pvalue_asymptotic, 4)) == ("monte-carlo", 0.0578)
    assert result.simulation.draws < montecarlo.MOST_DRAWS
    assert any("unreliable" in warning for warning in result.warnings)


def test_ties_within_the_resolution_count_as_ties():
    # Every table with these marginals has the same statistic.
    for _ in range(8):
        assert chi2_contingency(spread(np.eye(4, dtype=int))).pvalue == 1


def test_a_simulated_pvalue_has_a_floor_and_can_be_requested():
    result = chi2_contingency(spread([[50, 0], [0, 50]]), pvalue="monte-carlo", simulations=999)
    assert result.pvalue == result.simulation.floor == 0.001
    assert result.pvalue_asymptotic < 1e-20


def test_early_stopping_keeps_the_pvalue_valid():
    rng = np.random.default_rng(0)
    null = montecarlo.Null(lambda rng, count: rng.random(count), cells=1)
    pvalues = np.array([montecarlo.simulate(null, x, 0, 199, rng)[0] for x in rng.random(4000)])
    for level in (0.01, 0.05, 0.2, 0.5):
        assert (pvalues <= level).mean() == pytest.approx(level, abs=4 * np.sqrt(level / 4000))


def test_null_tables_for_many_records_have_the_right_marginals_and_moments():
    rows, columns = np.array([4, 10**8, 3 * 10**8]), np.array([10**8 + 4, 10**8, 2 * 10**8])
    tables = montecarlo.null_tables(rows, columns, np.random.default_rng(0), 3000)
    assert (tables.sum(axis=2) == rows).all()
    assert (tables.sum(axis=1) == columns).all()
    # The statistic's conditional mean is dof * N / (N - 1), whatever the marginals.
    assert np.mean([scipy_test(table).statistic for table in tables]) == pytest.approx(4, abs=0.2)


def test_the_default_pvalue_holds_its_level_on_sparse_marginals(public_data):
    table = datasets.real_tables()[datasets.CREDIT]
    nulls = stats.random_table.rvs(table.sum(axis=1), table.sum(axis=0), size=600, random_state=0)
    results = [run_unmasked(spread(null), simulations=199, seed=i) for i, null in enumerate(nulls)]
    assert np.mean([result.pvalue <= 0.05 for result in results]) < 0.075
    assert np.mean([result.pvalue_asymptotic <= 0.05 for result in results]) > 0.2


def test_a_curious_server_rebuilds_a_sparse_table_only_without_sealing():
    rng = np.random.default_rng(0)
    table = rng.poisson(40, (12, 12)) * (rng.random((12, 12)) < 0.1) + 9 * np.eye(12, dtype=int)
    scores = reconstruction.attack(table)
    assert scores["table"] == scores["paper 50"] == 1
    assert (
        scores["exact"]
        == scores["sketch 50"]
        == scores["sketch 200"]
        == scores["marginals alone"]
        < 0.7
    )
