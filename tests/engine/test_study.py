"""Study files: one for every command, and several analyses in the exchanges of one."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, InputError, Saffron, result_from_json, run_study
from tests.support.commands import Page, json_of
from tests.support.tables import scipy_test

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.integers(0, 3, (600, 3)), columns=list("abc")).assign(
    n=RNG.integers(1, 4, 600)
)
RECORDS = FRAME.loc[FRAME.index.repeat(FRAME["n"])]
SHARED = """
x = "a"
y = "c"
columns = ["a", "b"]
k = 1
method = "exact"
weight = "n"
separator = ";"
ledger = "ledger.jsonl"
"""
SEVERAL = """
weight = "n"

[[analyses]]
x = "a"
y = "c"

[[analyses]]
analysis = "screen"
columns = ["a", "b"]
y = "c"

[[analyses]]
analysis = "fit"
x = "b"

[[analyses]]
analysis = "heterogeneity"
x = "b"

[[analyses]]
x = "b"
y = "a"
method = "sketch"
"""


@pytest.fixture
def files():
    for site in range(3):
        FRAME[site::3].to_csv(f"site{site}.csv", sep=";", index=False)
    return [f"site{site}.csv" for site in range(3)]


def study(text):
    Path("study.toml").write_text(text)
    return "study.toml"


def pearson(x, y):
    return scipy_test(pd.crosstab(RECORDS[x].to_numpy(), RECORDS[y].to_numpy())).statistic


def uniform_fit(x):
    return stats.chisquare(RECORDS[x].value_counts()).statistic


def between_sites(x):
    return scipy_test(pd.crosstab(RECORDS.index % 3, RECORDS[x].to_numpy())).statistic


def test_one_study_file_serves_every_command(cli, files):
    def statistics(command):
        finished = cli(command, *files, "--study", study(SHARED), "--json")
        json_of(finished)
        return [finding.statistic for finding in result_from_json(finished.stdout).findings]

    pairs = [pearson("a", "c"), pearson("b", "c")]
    expected = {"test": pairs[:1], "screen": pairs, "select": pairs, "run": pairs[:1]}
    expected |= {"fit": [uniform_fit("a")], "compare": [between_sites("a")]}
    for command, values in expected.items():
        assert statistics(command) == pytest.approx(values, abs=1e-4)
    assert cli("check", files[0], "--study", "study.toml").returncode == 0
    # A selection stays out of the ledger, and a test goes in once: two pairs, a fit, a comparison.
    assert Saffron(ledger="ledger.jsonl").test(0.5).number == 2 + 1 + 1 + 1


def test_a_files_ledger_is_beside_the_file(files):
    Path("elsewhere").mkdir()
    Path("elsewhere/study.toml").write_text(SHARED)
    assert run_study(files, "elsewhere/study.toml").online.number == 1
    assert Path("elsewhere/ledger.jsonl").exists()


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("epsilon = 1.0", {"analysis": "heterogeneity", "x": "a"}, "epsilon does not apply"),
        (
            "stratify-by-site = true",
            {"analysis": "select", "columns": ["a"], "y": "b"},
            "does not apply",
        ),
        ("", {"x": "a", "y": "b", "k": 2}, "k does not apply"),
        ("k = 0", {"x": "a", "y": "b"}, "k: expected"),
        ("weight = 'n'", {"x": "a", "y": "b"}, "each site names its own"),
        ("[[analyses]]\nx = 'a'\ny = 'b'\nepsilon = 1.0", {}, "holds for a whole study"),
        ("[[analyses]]\nx = 'a'\ny = 'b'\nk = 1", {}, "k does not apply"),
        ("[[analyses]]\nx = 'a'\nz = 'b'", {}, "unknown setting 'z'"),
    ],
)
def test_a_setting_that_would_change_the_answer_is_never_ignored(text, settings, message):
    with pytest.raises(InputError, match=message):
        FedChi2Strategy(study(text), **settings)


def test_several_analyses_share_their_sums(cli, files):
    outputs = "--json", "--output", "out.csv", "--report", "out.html"
    finished = cli("run", *files, "--study", study(SEVERAL), *outputs)
    json_of(finished)
    result = result_from_json(finished.stdout)
    expected = [pearson("a", "c"), pearson("a", "c"), pearson("b", "c"), uniform_fit("b")]
    expected += [between_sites("b"), pearson("b", "a")]
    assert [finding.statistic for finding in result.findings] == pytest.approx(expected, abs=1e-4)
    # The test and the screening open one number for their common table, not two noisy ones.
    assert result.findings[0].statistic == result.findings[1].statistic
    assert result.exchanges == run_study(files, x="b", y="a", method="sketch", weight="n").exchanges
    assert result_from_json(result.to_json()) == result
    with open("out.csv", encoding="utf-8-sig") as file:
        assert [float(row["statistic"]) for row in csv.DictReader(file)] == pytest.approx(
            expected, abs=1e-4
        )
    for title in ("χ² screening", "χ² goodness of fit: b", "χ² test of site × class: b"):
        assert title in Page("out.html").text
        assert title in str(result)


def test_a_command_runs_its_own_analyses_of_the_file(cli, files):
    result = json_of(cli("fit", *files, "--study", study(SEVERAL), "--json"))
    assert result["statistic"] == pytest.approx(uniform_fit("b"), abs=1e-4)


def test_several_analyses_share_one_privacy_budget(files):
    analyses = [{"x": "a", "y": "b"}, {"analysis": "fit", "x": "c"}]
    settings = {"variables": dict.fromkeys("abc", (0, 1, 2)), "epsilon": 1, "weight": "n"}
    alone = run_study(files, **analyses[0], **settings)
    both = run_study(files, analyses=analyses, **settings)
    deviations = [result.notices[0].values["deviation"] for result in (alone, *both.results)]
    assert deviations[1:] == pytest.approx([deviations[0] * np.sqrt(2)] * 2)
