"""A model on real Flower processes: under `flwr run`, and on a federation."""

import tomllib
from pathlib import Path

import pandas as pd
import pytest

from fedchi2_flwr import result_from_json
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.simulation import demo_data
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.cohort import assert_agrees, pooled_fit
from tests.support.commands import fedchi2

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def test_flwr_run_fits_the_bundled_config(tmp_path):
    output = tmp_path / "result.json"
    config = tomllib.loads((ROOT / "configs" / "regression.toml").read_text())
    pairs = " ".join(f'{key}="{value}"' for key, value in (config | {"output": output}).items())
    with flower_tools.simulation() as flower:
        log = flower.run(ROOT, 3, pairs)
    assert output.exists(), log

    records = demo_data.records(["income", "sex", "race"])
    cells = pd.DataFrame({own.name: [own.values[c] for c in own.codes] for own in records.columns})
    adults = cells.loc[cells.index.repeat(records.weights)].reset_index(drop=True)
    formula = "I(1 * (income == '>50K')) ~ sex + C(race, Treatment('White'))"
    assert_agrees(result_from_json(output.read_text()), pooled_fit(adults, formula))


def test_one_approval_under_the_default_policy_gives_the_adjusted_odds_ratio(public_data):
    files = sorted((public_data / "heart_disease").glob("*.csv"))
    study = ROOT / "examples" / "heart-model.toml"
    finished = fedchi2("federation", "rehearse", *files, "--study", study, "--keep", "members")
    assert finished.returncode == 0, finished.stderr
    # From statsmodels on the pooled rows, with an intercept for each hospital.
    assert "1.39 (0.89 to 2.16)" in finished.stdout
    assert "759 (0 left out)" in finished.stdout
    for file in files:
        site = Path("members", file.stem)
        assert tomllib.loads((site / "policy.toml").read_text())["min-cell"] == 5
        decisions = Journal(site / "approvals.jsonl").entries()
        assert [entry["event"] for entry in decisions] == ["approved"]
