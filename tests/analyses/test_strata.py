"""Strata given by columns, with and without the site."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import InputError, result_from_json, run_study
from tests.support.federation import Federation, recording
from tests.support.patients import as_files, by_site, heart, patients, strata_of

PAIR = {"x": "arm", "y": "died"}


def general_association(stack):
    """Landis, Heyman and Koch's statistic, on all the cells with a pseudo-inverse."""
    deviations, covariance = 0, 0
    for table in (table for table in stack if table.sum() > 1):
        n, p, q = table.sum(), table.sum(1) / table.sum(), table.sum(0) / table.sum()
        deviations += (table - n * np.outer(p, q)).ravel()
        covariance += (
            n**2 / (n - 1) * np.kron(np.diag(p) - np.outer(p, p), np.diag(q) - np.outer(q, q))
        )
    return deviations @ np.linalg.pinv(covariance, 1e-10) @ deviations, np.linalg.matrix_rank(
        covariance, 1e-9
    )


def assert_like_statsmodels(result, stack, rel, effects=True):
    peer = StratifiedTable(list(stack))
    test = peer.test_null_odds(correction=True)
    assert (result.statistic, result.pvalue) == pytest.approx(
        (test.statistic, test.pvalue), rel=20 * rel, abs=rel
    )
    if effects:
        (effect,), spread = result.effects, peer.test_equal_odds(adjust=True)
        assert (effect.estimate, effect.low, effect.high) == pytest.approx(
            (peer.oddsratio_pooled, *peer.oddsratio_pooled_confint()), rel=rel
        )
        found = result.homogeneity.statistic, result.homogeneity.pvalue
        assert found == pytest.approx((spread.statistic, spread.pvalue), rel=rel, abs=rel)


@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([["sex"], ["sex", "ward"]]))
def test_two_by_two_tables_equal_statsmodels(seed, strata):
    frame = patients(seed, 2000)
    sites, stack = by_site(frame), strata_of(frame, strata)
    assert_like_statsmodels(run_study(sites, strata=strata, **PAIR), stack, 1e-9, effects=False)
    opened = run_study(sites, strata=strata, method="table", **PAIR)
    assert_like_statsmodels(opened, stack, 1e-9)
    assert np.array_equal([stratum.counts for stratum in opened.strata], stack)
    assert result_from_json(opened.to_json()) == opened
    for own in ([], strata[:1]):
        within = run_study(sites, strata=own, stratify_by_site=True, **PAIR)
        assert_like_statsmodels(within, strata_of(frame, ["site", *own]), 2e-3)


@settings(max_examples=5)
@given(st.integers(0, 999), st.booleans())
def test_larger_tables_equal_the_formula(seed, nested):
    frame = patients(seed, arms="ABCD", outcomes=("a", "b", "c"))
    if nested:
        frame["sex"] = np.where(frame["arm"] > "B", "f", "m")
    statistic, rank = general_association(strata_of(frame, ["sex"]))
    for options in ({}, {"method": "table"}, {"min_cell": 2}):
        result = run_study(by_site(frame), strata="sex", **PAIR, **options)
        assert (result.statistic, result.reference_dof) == pytest.approx(
            (statistic, rank), abs=2**-13
        )
        assert result.pvalue == pytest.approx(stats.chi2.sf(statistic, rank), rel=1e-3)
    assert rank == (4 if nested else 6)


@pytest.mark.parametrize(
    "settings", [{"method": "table", "strata": "sex"}, {"stratify_by_site": True}]
)
def test_the_reference_and_the_outcome_turn_the_common_odds_ratio(settings):
    sites = by_site(patients())
    usual, turned, twice = (
        run_study(sites, **PAIR, **settings, **own).effects[0]
        for own in ({}, {"reference": "B"}, {"reference": "B", "outcome": "no"})
    )
    assert (usual.level, usual.outcome, usual.estimate > 1) == ("b", "yes", True)
    assert (turned.level, twice.outcome) == ("a", "no")
    assert [1 / turned.high, twice.low] == pytest.approx([usual.low] * 2, rel=5e-3)


def test_a_screening_takes_strata_too():
    frame, batch = patients(), {"analysis": "screen", "y": "died", "columns": ["arm", "ward"]}
    for by, options in (
        (["sex"], {}),
        (["sex"], {"method": "table"}),
        (["site", "sex"], {"stratify_by_site": True}),
    ):
        result = run_study(by_site(frame), strata="sex", correction=False, **batch, **options)
        expected = [general_association(strata_of(frame, by, x))[0] for x in ("arm", "ward")]
        assert result.statistics == pytest.approx(expected, rel=3e-3, abs=2e-3)
        assert bool(result.tests[0].effects) == bool(options)


def test_under_the_default_method_the_server_sees_no_cell(monkeypatch):
    frame, totals = patients(size=9000), recording(monkeypatch, "total")
    result = run_study(by_site(frame), strata="sex", **PAIR)
    stack = strata_of(frame, ["sex"])
    seen = {*totals[-1].plain.tolist(), *totals[-1].sealed.ravel().tolist()}
    assert seen >= set(stack.sum(axis=1).ravel().tolist())
    assert seen.isdisjoint([*stack.ravel().tolist(), *stack.sum(axis=0).ravel().tolist()])
    assert (result.table, result.strata, result.effects) == (None, (), ())


def test_a_small_cell_in_one_opened_stratum_withholds_the_test():
    frame = patients()
    frame.loc[:2, "ward"] = "tent"
    result = run_study(by_site(frame), strata="ward", min_cell=5, method="table", **PAIR)
    assert (result.pvalue_method, result.excluded, result.marginals) == ("withheld", None, ())
    both = [{"x": "arm", "strata": ["ward"]}, {"x": "sex"}]
    with pytest.raises(InputError, match="the same strata"):
        run_study(by_site(frame), y="died", min_cell=5, method="table", analyses=both)


def test_a_site_that_leaves_between_the_rounds_costs_only_the_interval():
    frame = patients(sites=6)
    result = run_study(by_site(frame), stratify_by_site=True, dropped=[5], **PAIR)
    assert_like_statsmodels(result, strata_of(frame, ["site"])[:5], 2e-3, effects=False)
    assert (result.effects, "odds-lost" in {n.code for n in result.notices}) == ((), True)


@pytest.mark.parametrize("size", [180, 900])
def test_three_small_real_sites_give_an_interval_and_no_homogeneity(size):
    frame = patients(size=size, sites=3)
    sites = Federation(as_files(frame), 'methods = ["stratified"]')
    result = sites.run(stratify_by_site=True, **PAIR)
    peer = StratifiedTable(list(strata_of(frame, ["site"])))
    ends = result.effects[0].low, result.effects[0].high
    # At small sites, a variance that is off by 15% moves the half-width by up to 8%.
    allowed = 0.085 * 1.96 * peer.logodds_pooled_se + 0.005 if size == 180 else 0.025
    assert ends == pytest.approx(peer.oddsratio_pooled_confint(), rel=allowed)
    assert (result.homogeneity is None) == ("no Breslow–Day" in str(result)) == (size == 180)
    assert sites.run(stratify_by_site=True, effects=False, **PAIR).exchanges == result.exchanges - 2


def test_adjusting_the_heart_data_for_site(public_data):
    files, pooled = heart(public_data)
    study = {"y": "num", "missing": ["?"], "variables": {"num": {"edges": [1]}}}
    assert run_study(files, x="restecg", **study).pvalue == pytest.approx(0.003, abs=5e-4)
    within = run_study(files, x="restecg", stratify_by_site=True, **study)
    assert within.pvalue == pytest.approx(0.17, abs=5e-3)
    result = run_study(files, x="sex", stratify_by_site=True, **study)
    assert_like_statsmodels(result, strata_of(pooled, ["site"], "sex", "num"), 2e-3)
    result = run_study(files, x="sex", strata="cp", method="table", **study)
    assert_like_statsmodels(result, strata_of(pooled, ["cp"], "sex", "num"), 1e-9)


@pytest.mark.parametrize("method", ["exact", "table"])
@pytest.mark.parametrize(
    ("stratum", "reliable"),
    [([[10, 40], [40, 1210]], False), ([[12, 6], [6, 12]], True)],
    ids=["sparse", "well filled"],
)
@pytest.mark.parametrize(
    "constant",
    [[], [[[900, 0], [0, 0]], [[0, 0], [0, 900]]], [[[0, 0], [500, 500]]], [[[300, 2], [3, 0]]]],
    ids=["none", "two corners", "one row", "nearly constant"],
)
def test_strata_that_hardly_vary_do_not_change_what_is_reliable(
    method, stratum, reliable, constant
):
    """For the sparse stratum χ² gives 1e-8, where Fisher's test gives 9e-6."""
    cells = np.ndenumerate(np.array([stratum, *constant]))
    rows = np.array([place for place, count in cells for _ in range(count)])
    sites = [
        dict(zip(("ward", "arm", "died"), rows[site::3].T.tolist(), strict=True))
        for site in range(3)
    ]
    variables = {"ward": [0, 1, 2]}
    result = run_study(sites, strata=["ward"], method=method, variables=variables, **PAIR)
    assert result.reliable == reliable
