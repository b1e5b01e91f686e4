"""Under `min_cell`, what is opened beside the tables shows no small count and no one record."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import result_from_json
from tests.support.protocols import totals_seen

RULES = """
methods = ["exact", "table"]
min-cell = 5
subgroups = true
check-coding = true
count-excluded = true
"""
LEVELS = {"dx": ["F20", "F32"], "stage": ["T1", "T3"], "sex": ["F", "M"], "hiv": ["no", "yes"]}
# Given these first ages, each subgroup is one of the first two patients.
AGES = [93, 94]
SUBGROUPS = ["age >= 90", "age < 94"], ["age >= 94"]


def patients(**changed):
    """Return 80 records. Each keyword gives a column's first values."""
    records = pd.DataFrame(
        {
            "dx": ["F20", "F32"] * 40,
            "stage": ["T1", "T1", "T3", "T3"] * 20,
            "sex": (["F"] * 4 + ["M"] * 4) * 10,
            "hiv": ["no"] * 40 + ["yes"] * 40,
            "age": list(range(40, 80)) * 2,
            "weight": list(range(50, 90)) * 2,
        }
    )
    for column, values in changed.items():
        records.loc[: len(values) - 1, column] = values
    return records


def files(first):
    return [records.to_csv(index=False) for records in (first, patients(), patients())]


def numbers_opened(totals):
    return {int(number) for total in totals for number in (*total.plain, *total.checked)}


def test_coding_check(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    for where in SUBGROUPS:
        sites = deploy(files(patients(age=AGES)), RULES)
        result = sites.run(x="dx", y="stage", variables=LEVELS, where=where, min_cell=5)
        assert result.pvalue_method == "withheld"
    first, second = totals
    assert np.flatnonzero(first.plain).tolist() == np.flatnonzero(second.plain).tolist()
    assert np.array_equal(first.checked, second.checked)


def test_coding_check_of_a_formula_cannot_be_aimed_outside_the_subgroup(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    for age in AGES:
        sites = deploy(files(patients(age=AGES)), RULES)
        aimed = {
            "formula": f"dx if age == {age} else stage",
            "levels": ["F20", "T1"],
            "other": "rest",
        }
        variables = LEVELS | {"aimed": aimed}
        sites.run(x="aimed", y="sex", variables=variables, where="age < 90", min_cell=5)
    first, second = totals
    assert np.flatnonzero(first.plain).tolist() == np.flatnonzero(second.plain).tolist()


def test_coding_check_still_finds_other_codes_within_a_subgroup(deploy):
    numbered = patients().replace({"sex": {"F": "1", "M": "2"}})
    variables = LEVELS | {"sex": {"levels": ["F", "M", "1"], "other": "2"}}
    study = {"x": "sex", "y": "hiv", "where": ["age >= 50"], "min_cell": 5}
    result = deploy(files(numbered), RULES).run(variables=variables, **study)
    assert "coded-apart" in [notice.code for notice in result.notices]


def test_no_flag_tells_of_the_one_person_in_a_subgroup(deploy):
    variables = LEVELS | {
        "clipped": {"formula": "weight * 2", "range": [0, 200], "outside": "clip", "edges": [150]},
        "divided": {"formula": "1 / (weight - 120)", "edges": [0]},
    }
    study = {"analysis": "table1", "y": "sex", "columns": ["clipped", "divided"]}

    def codes(where):
        sites = deploy(files(patients(age=AGES, weight=[120])), RULES)
        result = sites.run(variables=variables, where=where, **study)
        return {notice.code for notice in result.notices}

    first, second = map(codes, SUBGROUPS)
    assert first == second
    assert {"outside-range", "undefined"} <= codes("age >= 70")


def test_missing_counts_do_not_give_the_size_of_a_group_that_is_marked_missing(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    sites = deploy(files(patients(sex=["X", "X"])), RULES)
    study = {"analysis": "table1", "y": "sex", "columns": ["hiv"]}
    assert sites.run(variables=LEVELS | {"sex": ["F", "M", "X"]}, **study).n is None
    sites = deploy(files(patients(sex=["X", "X"])), RULES)
    marked = {"levels": ["F", "M"], "missing": ["X"]}
    result = sites.run(variables=LEVELS | {"sex": marked}, **study)
    assert 240 not in numbers_opened(totals)
    assert (result.n, result.excluded, result.excluded_bounds) == (238, None, (1, 4))
    assert "238 (1 to 4 left out)" in str(result)


@pytest.mark.parametrize("method", ["exact", "table"])
def test_many_records_left_out_are_told_beside_a_few(deploy, monkeypatch, method):
    totals = totals_seen(monkeypatch)
    first = patients(dx=[""] * 2, stage=[""] * 40)
    sites = deploy(files(first), RULES)
    study = {"analysis": "screen", "y": "sex", "method": method, "min_cell": 5, "variables": LEVELS}
    result = sites.run(columns=["dx", "stage"], **study)
    assert 240 not in numbers_opened(totals)
    assert [test.excluded for test in result.tests] == [None, None]
    assert [test.excluded_bounds for test in result.tests] == [(1, 4), (39, 42)]
    assert "39 to 42" in str(result_from_json(result.to_json()))
    pooled = pd.concat([first[2:], patients(), patients()])
    expected = stats.chi2_contingency(pd.crosstab(pooled.dx, pooled.sex))
    assert result.tests[0].pvalue == pytest.approx(expected.pvalue, abs=1e-3)

    exact = sites.run(columns=["hiv", "stage"], **study)
    assert [test.excluded for test in exact.tests] == [0, 40]


def test_a_model_does_not_give_the_records_that_a_table1_leaves_out(deploy):
    """The model's 200 records, with its 40 left out, would show that 2 have no group."""
    sites = deploy(files(patients(sex=[""] * 2, stage=[""] * 40)), RULES)
    table1 = {"analysis": "table1", "y": "sex", "columns": ["hiv"]}
    model = {"analysis": "regression", "y": "dx", "columns": ["stage"]}
    described, fitted = sites.run(analyses=[table1, model], variables=LEVELS, min_cell=5).results
    assert (described.n, described.excluded) == (238, None)
    assert (fitted.n, fitted.excluded, fitted.excluded_is_small) == (200, None, False)
    assert "200 (39 to 42 left out)" in str(fitted)


def test_a_site_that_withholds_its_number_of_records_withholds_the_total(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    rules = [RULES, RULES, RULES.replace("count-excluded = true", "count-excluded = false")]
    sites = deploy(files(patients(dx=[""] * 9)), rules)
    result = sites.run(x="dx", y="sex", variables=LEVELS, min_cell=5)
    assert (result.n, result.excluded, result.excluded_bounds) == (231, None, None)
    assert not {160, 240} & numbers_opened(totals)


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_test_beside_a_table1_does_not_give_its_hidden_counts(deploy, lacking):
    records = files(patients(dx=["F99"] * (2 - lacking) + [""] * lacking))
    sites = deploy(records, RULES)
    test = {"x": "dx", "y": "sex", "method": "table"}
    table1 = {"analysis": "table1", "y": "sex", "columns": ["dx"]}
    study = {"variables": LEVELS | {"dx": ["F99", "F20", "F32"]}, "min_cell": 5}
    _, beside = sites.run(analyses=[table1, test], **study).results
    assert (beside.n, beside.pvalue_method) == (0, "withheld")
    assert "take the column out of the Table 1" in " ".join(beside.warnings)
    without = [table1 | {"columns": ["hiv"]}, test]
    if not sites.has_approvals:
        # The row has been opened, and the test would undo it in a later study too.
        assert sites.run(analyses=without, **study).results[1].n == 0
        sites = deploy(records, RULES)
    _, apart = sites.run(analyses=without, **study).results
    assert (apart.n, apart.pvalue_method != "withheld") == (240 - lacking, True)
