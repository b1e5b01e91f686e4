"""The study that the page on survival gives for a skipped late time, run as it is printed."""

import re
from pathlib import Path

import pandas as pd
import pytest

from fedchi2_flwr import run_study
from tests.support import ROOT

PAGE = ROOT / "docs" / "reference" / "survival.md"


@pytest.mark.slow
def test_ending_the_follow_up_shows_two_year_survival_of_the_lung_data(public_data):
    """R: summary(survfit(Surv(time, status) ~ sex, subset(lung, !is.na(inst))), times = 730)."""
    _, section = PAGE.read_text("utf-8").split("### A late time is skipped")
    recipe = re.findall(r"```toml\n(.*?)```", section, re.DOTALL)[0]
    Path("study.toml").write_text(recipe, "utf-8")
    lung = pd.read_csv(public_data / "lung.csv").dropna(subset="inst")
    sites = [own for _, own in lung.groupby(lung.inst % 3)]

    whole = run_study(sites, "study.toml", time="time", y="status")
    ended = run_study(sites, "study.toml")

    assert [curve.skipped[-1] for curve in whole.curves] == [True, True]
    assert "A late time is skipped" in whole.to_markdown()
    # R prints four decimals, and survival is rounded to steps of 2⁻¹⁴.
    survival = [curve.survival[-1] for curve in ended.curves]
    assert survival == pytest.approx([0.0791, 0.1872], abs=2e-4)
