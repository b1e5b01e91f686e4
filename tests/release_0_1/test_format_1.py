"""Files stored in format 1 must open whole in every later version. Never edit tests/format_1."""

import json
import shutil

import pytest

from fedchi2_flwr import Saffron, result_from_json, run_study
from fedchi2_flwr.site.policy import read_policy
from tests.support import ROOT
from tests.support.sites import LEVELS, deployed, run

STORED = ROOT / "tests" / "format_1"


@pytest.mark.parametrize("name", ["test.json", "batch.json"])
def test_results(name):
    text = (STORED / name).read_text()
    assert json.loads(text).items() <= result_from_json(text).to_dict().items()


def test_study_and_policy():
    result = run_study((ROOT / "examples" / "sites").glob("*.csv"), STORED / "study.toml")
    assert [marginal.levels[0] for marginal in result.marginals] == ["never", "< 40"]
    assert read_policy(STORED / "policy.toml").min_clients == 4


def test_ledger():
    ledger = shutil.copy(STORED / "ledger.jsonl", ".")
    assert Saffron(ledger=ledger).test(0.5).number == 4


def test_a_sites_log_still_counts_against_its_budget():
    shutil.copy(STORED / "site-log.jsonl", "log0.jsonl")
    result = run(deployed("total-epsilon = 1.5"), epsilon=1, variables=LEVELS, allow_refusals=True)
    assert any("too little of its privacy budget" in warning for warning in result.warnings)
