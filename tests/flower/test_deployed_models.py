"""Adjusted answers on real Flower processes: under `flwr run`, and on a federation."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import result_from_json
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.simulation import demo_data
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.cohort import assert_agrees, pooled_fit
from tests.support.commands import fedchi2

pytestmark = [pytest.mark.flower, pytest.mark.slow]

LUNG_PAPER = """
min-cell = 5

[variables]
sex = [1, 2]
status = [1, 2]

[[analyses]]
analysis = "table1"
y = "sex"
medians = ["age"]

[[analyses]]
analysis = "survival"
time = "time"
y = "status"
x = "sex"
times = [180, 365]
columns = ["sex"]
numeric = ["age"]
"""


def adults():
    records = demo_data.records(["income", "sex", "race"])
    cells = pd.DataFrame({own.name: [own.values[c] for c in own.codes] for own in records.columns})
    return cells.loc[cells.index.repeat(records.weights)].reset_index(drop=True)


def flwr_run(config, output):
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    with flower_tools.simulation() as flower:
        log = flower.run(ROOT, 3, f'{pairs} output="{output}"')
    assert output.exists(), log
    return result_from_json(output.read_text())


def test_flwr_run_fits_the_bundled_config(tmp_path):
    config = tomllib.loads((ROOT / "configs" / "regression.toml").read_text())
    result = flwr_run(config, tmp_path / "result.json")
    formula = "I(1 * (income == '>50K')) ~ sex + C(race, Treatment('White'))"
    assert_agrees(result, pooled_fit(adults(), formula))


def test_flwr_run_tests_within_strata_under_min_cell(tmp_path):
    config = {"x": "sex", "y": "income", "strata": "race", "min-cell": 5}
    result = flwr_run(config, tmp_path / "result.json")
    strata = [pd.crosstab(own.sex, own.income).to_numpy() for _, own in adults().groupby("race")]
    assert result.odds_ratio == pytest.approx(StratifiedTable(strata).oddsratio_pooled, rel=4e-3)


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


def test_three_real_nodes_give_medians_curves_and_cox_for_one_approval(public_data):
    lung = pd.read_csv(public_data / "lung.csv").dropna(subset="inst")
    lung["hospital"] = pd.cut(lung.inst, [0, 5, 12, 40], labels=["north", "east", "south"])
    for name, own in lung.groupby("hospital", observed=True):
        own.to_csv(f"{name}.csv", index=False)
    Path("paper.toml").write_text(LUNG_PAPER)
    files = "north.csv", "east.csv", "south.csv"
    finished = fedchi2("federation", "rehearse", *files, "--study", "paper.toml")
    assert finished.returncode == 0, finished.stderr

    for _, ages in lung.age.groupby(lung.sex):
        q1, median, q3 = np.quantile(ages, [0.25, 0.5, 0.75], method="averaged_inverted_cdf")
        assert f"{median:g} [{q1:g}, {q3:g}]" in finished.stdout
    died = lung.status == 2
    for _, own in lung.groupby("sex"):
        curve = SurvfuncRight(own.time, died[own.index])
        assert f"{curve.surv_prob[curve.surv_times <= 365][-1]:.1%}" in finished.stdout
    statistic, _ = survdiff(lung.time, died, lung.sex)
    assert f"χ² = {statistic:.3f}"[:-1] in finished.stdout
    cox = PHReg(lung.time, lung[["age", "sex"]], died, strata=lung.hospital.cat.codes, ties="efron")
    fit = cox.fit()
    low, high = np.exp(fit.conf_int()[1])
    assert f"{np.exp(fit.params[1]):.2f} ({low:.2f} to {high:.2f})" in finished.stdout
