"""An approval covers only what its screen named."""

import numpy as np
import pytest
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation import approvals
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.protocols import Federated, only_on


@only_on(Federated, because="only a federation has approvals")
def test_the_score_of_sparse_strata_waits_for_an_approval_that_names_it(deploy, monkeypatch):
    tables = np.random.default_rng(0).poisson(100, (3, 2, 2))
    files = [
        "x,y\n" + "".join(f"{x},{y}\n" * count for (x, y), count in np.ndenumerate(table))
        for table in tables
    ]
    deployed = deploy(files, 'methods = ["stratified"]\nrequire-approval = true', approving=False)
    sites = deployed.consortium.sites
    settings = {
        "x": "x",
        "y": "y",
        "stratify_by_site": True,
        "variables": {"x": [0, 1], "y": [0, 1]},
        "participants": list(sites),
    }
    terms = deployed.consortium.analyst().terms(study_from(RawSettings(None, dict(settings))))
    first, *others = sites.values()
    for site in others:
        site.approvals.approve(terms, days=1)
    with monkeypatch.context() as patched:
        patched.setattr(approvals, "_THIRD_SCREEN", approvals._FIRST_SCREEN)
        first.approvals.approve(terms, days=1)

    reference = StratifiedTable(list(tables.astype(float)))
    result = deployed.run(**settings)
    assert result.homogeneity is None
    assert result.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=0.01)
    assert "Ask the sites to approve" in " ".join(str(result).split())

    first.approvals.approve(terms, days=1)
    expected = reference.test_equal_odds(adjust=True).statistic
    assert deployed.run(**settings).homogeneity.statistic == pytest.approx(expected, abs=0.05)
