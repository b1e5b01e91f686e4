"""A saved study holds every analysis, in the format that the file's name asks for."""

import csv
import json
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import run_study
from tests.results.samples import SAMPLES, sample

CELLS = {("a", "no"): 30, ("a", "yes"): 12, ("b", "no"): 18, ("b", "yes"): 24}
SITE = pd.DataFrame([cell for cell, n in CELLS.items() for _ in range(n)], columns=["arm", "died"])
SITE["ward"] = ["x", "y", "z"] * 28
POOLED = pd.concat([SITE] * 3, ignore_index=True)


@cache
def study():
    test = {"x": "arm", "y": "died"}
    analyses = [
        test | {"method": "table"},
        {"analysis": "table1", "y": "died", "columns": ["arm"]},
        test | {"stratify_by_site": True},
        test | {"strata": ["ward"]},
        {"x": "ward", "y": "died", "method": "table"},
        {"analysis": "heterogeneity", "x": "died"},
        {"analysis": "regression", "y": "died", "columns": ["arm"]},
    ]
    return run_study([SITE] * 3, analyses=analyses)


def test_markdown_holds_every_analysis():
    _, *sections = study().to_markdown().replace("\\", "").split("## ")
    assert [text.splitlines()[0] for text in sections] == [p.heading for p in study().parts]
    expected = stats.chi2_contingency(pd.crosstab(POOLED.arm, POOLED.died))
    assert f"statistic: {expected.statistic:.4f}" in sections[0]
    assert f"| {24 * 30 / (18 * 12):.2f} (" in sections[0]
    events = (POOLED.died == "yes").sum()
    assert f"- events: {events}" in sections[-1]
    assert f"N = {len(POOLED)}, with {events} events." in study().parts[-1].to_markdown()


def test_csv_keeps_effects_and_strata_without_moving_a_column():
    rows = list(csv.DictReader(study().to_csv().lstrip("\ufeff").splitlines()))
    crude, by_site, by_ward, wards = [r for r in rows if r["analysis"] in ("test", "stratified")]
    assert float(crude["odds_ratio"]) == pytest.approx(24 * 30 / (18 * 12))
    assert float(crude["risk_difference"]) == pytest.approx((24 - 12) / 42)
    assert [row["strata"] for row in (crude, by_site, by_ward)] == ["", "site", "ward"]
    assert {effect["level"] for effect in json.loads(wards["effects"])} == {"y", "z"}
    first = list(dict.fromkeys(name for row in study().sheet_rows() for name in row))
    assert list(crude)[: len(first)] == first
    assert list(study().to_frame().columns) == list(crude)


def test_csv_and_markdown_say_what_was_rounded_and_disclosed():
    sites = [SITE, SITE, SITE, SITE.head(1)]
    result = run_study(sites, x="arm", y="died", stratify_by_site=True, min_cell=5)
    (row,) = csv.DictReader(result.to_csv().lstrip("\ufeff").splitlines())
    assert row["n_is_rounded"].lower() == "true"
    assert float(row["statistic"]) % float(row["statistic_step"]) == 0
    assert "Disclosure: The server learned" in result.to_markdown()


def test_a_screen_in_csv_marks_its_rounded_homogeneity_statistics():
    settings = {"analysis": "screen", "y": "died", "columns": ["arm"], "min_cell": 5}
    result = run_study([SITE] * 3, stratify_by_site=True, **settings)
    (row,) = csv.DictReader(result.to_csv().lstrip("\ufeff").splitlines())
    assert float(row["homogeneity_statistic"]) % float(row["homogeneity_step"]) == 0


def test_a_screen_in_csv_marks_only_the_tests_whose_totals_are_rounded():
    sites = [SITE, SITE, SITE, SITE.head(1).assign(ward=None)]
    settings = {"analysis": "screen", "y": "died", "columns": ["arm", "ward"], "min_cell": 5}
    result = run_study(sites, stratify_by_site=True, **settings)
    arm, ward = csv.DictReader(result.to_csv().lstrip("\ufeff").splitlines())
    assert (arm["n_is_rounded"].lower(), ward["n_is_rounded"]) == ("true", "")
    assert int(ward["n"]) == 3 * len(SITE)


@pytest.mark.parametrize("analysis", ["regression", "table1"])
def test_a_lone_table_in_markdown_keeps_its_warnings(analysis):
    site = SITE.assign(ward=["x", "y", "?"] * 28)
    result = run_study([site] * 3, analysis=analysis, y="died", columns=["ward"])
    assert "'?'" in result.to_markdown().partition("**Warnings**")[2]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_result_is_written_as_the_name_asks(name, cli):
    result = sample(name)
    Path("a.json").write_text(result.to_json())
    forms = {"a.md": result.to_markdown(), "a.CSV": result.to_csv(), "a.txt": result.to_html()}
    for file, text in forms.items():
        assert cli("report", "a.json", file).returncode == 0
        assert Path(file).read_bytes().decode() == text
