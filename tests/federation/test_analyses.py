"""Every analysis, over the federation's own protocol."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable, Table

from fedchi2_flwr import InputError, ProtocolError, result_from_json, run_study
from tests.support.consortium import NAMES, OPEN_POLICY, Consortium
from tests.support.federation import records
from tests.support.tables import scipy_test

TABLES = np.random.default_rng(0).poisson(9, (4, 4, 3))
POOLED = TABLES.sum(axis=0)


@pytest.fixture
def sites():
    return Consortium(TABLES, OPEN_POLICY)


@pytest.mark.parametrize(
    ("settings", "exchanges"),
    [
        ({}, 5),
        ({"variables": {}}, 6),
        ({"method": "table"}, 2),
        ({"method": "sketch"}, 6),
        ({"method": "sketch", "variables": {}}, 7),
        ({"min_cell": 5}, 10),
        ({"min_cell": 5, "method": "table"}, 7),
    ],
)
def test_a_test_equals_scipy(sites, settings, exchanges):
    result, expected = sites.run(**settings), scipy_test(POOLED)
    assert (result.statistic, result.pvalue) == pytest.approx(expected[:2], abs=2e-4)
    assert (result.exchanges, result.sites) == (exchanges, NAMES)
    assert "Aarau, Basel, Chur, Davos" in str(result_from_json(result.to_json()))


def test_the_other_analyses_equal_their_references(sites):
    fit = sites.run(analysis="fit", x="x")
    assert fit.statistic == pytest.approx(stats.chisquare(POOLED.sum(axis=1))[0], abs=1e-4)
    compared = sites.run(analysis="heterogeneity", x="x", resolution=0.01)
    assert compared.statistic == pytest.approx(scipy_test(TABLES.sum(axis=2))[0], abs=0.01)
    for analysis, more in (("screen", {}), ("select", {"k": 1})):
        batch = sites.run(analysis=analysis, columns=["x"], y="y", **more)
        assert batch.statistics[0] == pytest.approx(scipy_test(POOLED)[0], abs=1e-4)
    trend = sites.run(trend=True)
    assert trend.pvalue == pytest.approx(Table(POOLED).test_ordinal_association().pvalue)
    assert sites.run(epsilon=5, simulations=99).n == pytest.approx(POOLED.sum(), abs=40)
    assert sites.run(method="paper").interval is not None
    several = sites.run(analyses=[{"trend": True}, {}])
    assert [part.sites for part in several.parts] == [NAMES, NAMES]


def test_the_stratified_test_equals_statsmodels():
    tables = np.random.default_rng(1).poisson(30, (4, 2, 2))
    result = Consortium(tables, OPEN_POLICY).run(stratify_by_site=True)
    expected = StratifiedTable(list(tables)).oddsratio_pooled
    assert result.odds_ratio == pytest.approx(expected, rel=2e-3)


def test_small_cells_are_withheld_under_the_default_policy():
    tables = TABLES.copy()
    tables[:, 1, 0] = [1, 0, 0, 1]
    counts = Consortium(tables).run(method="table", min_cell=5).table.counts
    assert counts == (tuple(tables.sum(axis=0)[0]), None, tuple(tables.sum(axis=0)[2]), None)


def test_a_study_can_leave_a_keeper_out(sites):
    result = sites.run(participants=NAMES[1:])
    assert result.statistic == pytest.approx(scipy_test(TABLES[1:].sum(axis=0))[0], abs=1e-4)
    assert "The keepers were Basel, Chur, and Davos" in result.disclosure
    assert sites.log("Aarau") == []


def test_a_changed_file_is_read_again(sites, tmp_path):
    sites.run()
    (tmp_path / "Davos.csv").write_text(records(TABLES[3] * 2))
    assert sites.run().n == POOLED.sum() + TABLES[3].sum()


def test_records_that_do_not_fit_stop_the_run_without_naming_their_site(sites, tmp_path):
    (tmp_path / "Chur.csv").write_text(records(TABLES[2]) + "secret,c0\n")
    with pytest.raises(ProtocolError, match="at some site") as failure:
        sites.run()
    assert "Chur" not in str(failure.value)
    assert any("secret" in entry.get("detail", "") for entry in sites.log("Chur"))
    assert not any(responder._runs for responder in sites.responders.values())
    assert [entry["event"] for entry in sites.log("Davos")][-1] == "released"


def test_the_superlink_sees_no_count(sites):
    sites.run(method="table")
    uploads = [reply for _, _, reply in sites.traffic[4:]]
    assert len(uploads) == 4
    assert not any(b"upload" in reply for reply in uploads)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"allow_refusals": True}, "does not apply in a federation"),
        ({"keepers": [0, 1, 2]}, "does not apply in a federation"),
        ({"clients": 3}, "the study has 4 sites"),
        ({"participants": ["Aarau", "Basel"]}, "at least 3"),
        ({"participants": ["Aarau", "Basel", "Chr"]}, "Did you mean 'Chur'"),
    ],
)
def test_settings_that_do_not_fit_a_federation_are_refused(sites, settings, reason):
    with pytest.raises(InputError, match=reason):
        sites.inquiry(**settings)


def test_other_engines_refuse_named_sites():
    with pytest.raises(InputError, match="pass --federation"):
        run_study([{"x": ["a", "b"], "y": ["a", "b"]}] * 3, x="x", y="y", participants=NAMES)
