"""A Table 1 row whose n or sums undo another: the operator is told, or what hides is withheld."""

import numpy as np
import pandas as pd
import pytest

from tests.support.findings import found
from tests.support.patients import as_files

NUMERIC = {"numeric": True}
VARIABLES = {
    "died": ["no", "yes"],
    "sex": ["f", "m"],
    "smoking": ["never", "former", "current"],
    "product": ["cigarettes", "pipe"],
    "stage": ["I", "II", "IV"],
    "shifted": {"formula": "age + 20 * (hiv == 'yes')", **NUMERIC},
}
NUMBERS = "age cigarettes metastases grade ward_days total_days troponin stay crp falls fits"
VARIABLES |= dict.fromkeys(NUMBERS.split(), NUMERIC)
RULES = 'min-cell = 5\nmethods = ["exact", "table"]\n'
POLICY = RULES + "subgroups = true"


def cohort():
    """200 survivors and then 100 deaths, dealt to three sites in turn."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"died": np.repeat(["no", "yes"], [200, 100]), "site": np.arange(300) % 3})
    frame["sex"] = random.choice(["f", "m"], 300)
    frame["age"] = random.integers(20, 90, 300)
    # The first site has one of the two former smokers who survived, and the one death in stage I.
    frame["smoking"] = np.repeat(VARIABLES["smoking"] * 2, [138, 2, 60, 49, 21, 30])
    smokes = frame.smoking == "current"
    frame["cigarettes"] = np.where(smokes, random.integers(1, 40, 300), np.nan)
    frame["product"] = np.where(smokes, np.where(frame.index % 2, "pipe", "cigarettes"), None)
    frame["stage"] = np.repeat(
        ["I", "II", "IV", "II", "I", "II", "IV"], [120, 50, 30, 1, 1, 38, 60]
    )
    frame["metastases"] = (frame.stage == "IV").astype(int)
    frame["grade"] = frame.stage.map({"I": 1, "II": 2, "IV": 4})
    frame["ward_days"] = random.integers(1, 30, 300)
    frame["total_days"] = frame.ward_days + 17 * (frame.index == 3)
    # Many survivors have HIV, so the two ages are close among the deaths only.
    frame["hiv"] = np.where((frame.index < 90) | (frame.index == 201), "yes", "no")
    has_troponin = (frame.died == "yes") | (frame.index == 3)
    frame["troponin"] = np.where(has_troponin, random.normal(50, 12, 300).round(1), np.nan)
    frame["stay"] = np.where(frame.index == 201, 412, random.integers(1, 13, 300))
    frame["crp"] = np.where(frame.index == 3, np.nan, random.normal(10, 2, 300).round(1))
    frame["falls"] = frame.index.isin([0, 3, 201]).astype(int)
    frame["fits"] = frame.index.isin([6, 204]).astype(int)
    return frame


COHORT = cohort()
FILES = as_files(COHORT)


def table1(*columns, y="died"):
    variables = {name: VARIABLES[name] for name in (*columns, y)}
    return {"analysis": "table1", "y": y, "columns": list(columns), "variables": variables}


def is_withheld(row):
    return not any(row.counts or ()) and not any(row.mean or ()) and not any(row.n or ())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("smoking", "cigarettes"),
        ("stage", "metastases"),
        ("ward_days", "total_days"),
        pytest.param("smoking", "product", marks=pytest.mark.slow),
        pytest.param("stage", "grade", marks=pytest.mark.slow),
        pytest.param("age", "shifted", marks=pytest.mark.slow),
    ],
)
def test_two_rows_of_one_table_1(deploy, first, second):
    sites = deploy(FILES, POLICY)
    study = table1(first, second, "sex")
    if sites.has_approvals:
        assert f"{first!r} is closely related to {second!r}" in found(sites, **study)
        return
    result = sites.run(**study)
    hiding, relative, sex = result.rows
    assert is_withheld(hiding)
    # These hide nothing themselves, and the row that they would undo is gone.
    assert is_withheld(relative) != (second in ("cigarettes", "metastases", "product"))
    (notice,) = (each for each in result.notices if each.code == "rows-withheld-whole")
    assert notice.values["columns"] == [row.name for row in result.rows if is_withheld(row)]
    assert np.array_equal(sex.counts, pd.crosstab(COHORT.sex, COHORT.died))


@pytest.mark.parametrize(
    "column",
    ["troponin", *(pytest.param(name, marks=pytest.mark.slow) for name in ("stay", "crp"))],
)
def test_a_second_grouping_of_a_mean_that_hides_something(deploy, column):
    """One survivor has a troponin, one stay is far out, and one CRP is missing."""
    sites = deploy(FILES, POLICY)
    (before,) = sites.run(**table1(column, "age")).rows[:1]
    assert None in (*before.n, *before.mean)
    second = table1(column, "age", y="sex")
    if sites.has_approvals:
        assert f"{column!r} is in a second table" in found(sites, **second)
        assert "'age'" not in found(sites, **second)
        return
    hiding, age = sites.run(**second).rows
    assert is_withheld(hiding)
    assert age.mean == pytest.approx(COHORT.groupby("sex").age.mean().tolist())


@pytest.mark.slow
def test_rare_events_and_values_that_are_missing_together_are_not_related(deploy):
    frame = COHORT.copy()
    frame.loc[150:180, ["smoking", "age", "ward_days"]] = None
    sites = deploy(as_files(frame), POLICY)
    study = table1("age", "ward_days", "smoking", "falls", "fits")
    if sites.has_approvals:
        assert found(sites, **study) == ""
        return
    assert sites.run(**study).rows[0].mean == pytest.approx(
        frame.groupby("died").age.mean().tolist()
    )
    assert not sites.log(0, "noticed")
