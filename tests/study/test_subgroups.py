import msgspec
import pandas as pd
import pytest

from fedchi2_flwr import InputError, run_study
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.subgroups import parsed
from fedchi2_flwr.study.variables import Variable
from tests.support.consortium import OPEN_POLICY, Consortium
from tests.support.federation import Federation
from tests.support.patients import as_files, by_site, patients
from tests.support.tables import random_tables, scipy_test

FRAME = patients().assign(day=[f"2026-01-{n % 28 + 1:02}" for n in range(900)])
PAIR = {"x": "arm", "y": "died"}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("age>=55", ("age", ">=", ("55",))),
        ("sex = F", ("sex", "==", ("F",))),
        ("days in ward < 3.5", ("days in ward", "<", ("3.5",))),
        ("income == <=50K", ("income", "==", ("<=50K",))),
        ("income in <=50K,>50K", ("income", "in", ("<=50K", ">50K"))),
        ('town in "St. Gallen, Ost", Bern', ("town", "in", ("St. Gallen, Ost", "Bern"))),
        ("`a<b` != 'x and y = z'", ("a<b", "!=", ("x and y = z",))),
        ("x == __import__('os')", ("x", "==", ("__import__('os')",))),
    ],
)
def test_conditions_are_parsed(text, parts):
    condition = parsed(text, Variable)
    assert (condition.variable.name, condition.relation, condition.values) == parts


@pytest.mark.parametrize(
    "text",
    ["age", "age >= ", "age >= old", "sex == F and age > 3", "40 < age < 60", "age => 3", "a in ,"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError):
        parsed(text, Variable)


@pytest.mark.parametrize(
    ("where", "variables", "query"),
    [
        ("age >= 55", {}, "age >= 55"),
        (["age > 30", "age <= 70", "sex != M"], {}, "30 < age <= 70 and sex == 'f'"),
        ("ward in East, west", {}, "ward != 'north'"),
        ("bmi < 26", {}, "bmi < 26"),
        ("bmi != 26", {}, "bmi < 26 or bmi > 26"),
        ("age < 60", {"age": {"missing": [20, 21]}}, "21 < age < 60"),
        ("day >= 2026-01-10", {}, "day >= '2026-01-10'"),
        ("ward >= north", {"ward": ["west", "north", "east"]}, "ward != 'west'"),
        ("age == old", {"age": {"edges": [50], "labels": ["young", "old"]}}, "age >= 50"),
        ("ward == far", {"ward": {"aliases": {"east": "far", "west": "far"}}}, "ward != 'north'"),
    ],
)
def test_a_subgroup_equals_pandas(where, variables, query):
    result, chosen = (
        run_study(by_site(FRAME), where=where, variables=variables, **PAIR),
        FRAME.query(query),
    )
    expected = scipy_test(pd.crosstab(chosen["arm"], chosen["died"]))
    assert (result.n, result.excluded, result.pvalue) == pytest.approx(
        (len(chosen), 0, expected.pvalue)
    )
    assert "subgroup" in str(result)


def test_a_misspelt_value_and_a_value_that_cannot_be_compared_are_named():
    sites = by_site(FRAME)
    assert "No record has 'wets'" in str(run_study(sites, where="ward in east,wets", **PAIR))
    with pytest.raises(InputError, match="Did you mean 'west'"):
        run_study(sites, where="ward == wets", variables={"ward": ["west", "east"]}, **PAIR)
    with pytest.raises(InputError, match="cannot be told whether '>60'"):
        run_study(by_site(FRAME.replace({"age": {70: ">60"}})), where="age > 65", **PAIR)
    assert (
        run_study(by_site(FRAME.replace({"age": {70: ">60"}})), where="age > 55", **PAIR).n
        == (FRAME["age"] > 55).sum()
    )


def test_a_small_subgroup_publishes_no_identifier_and_no_count():
    frame = FRAME.assign(name=[f"person {n}" for n in range(900)])
    sites = Federation(
        as_files(frame), 'format = 2\ncolumns = ["name", "died", "bmi"]\nsubgroups = true'
    )
    assert "identifier" in sites.outcome(x="name", y="died", where="bmi == 25.5")
    declared = {"arm": ["A", "B"], "died": ["no", "yes"]}
    result = run_study(
        by_site(frame), where="name == person 7", min_cell=5, variables=declared, **PAIR
    )
    assert (result.n, result.excluded) == (0, None)
    assert "number of records" not in result.disclosure


def test_a_subgroup_is_part_of_what_a_site_approves():
    tables = random_tables(4, (3, 2))
    sites, where = Consortium(tables, OPEN_POLICY), "x != r0"
    terms = sites.approve(where=where)
    assert "Only the subgroup with x != r0" in str(
        approval_screen.sections(sites.sites["Chur"], terms)
    )
    assert sites.inquiry(where=where).run().n == tables[:, 1:].sum()
    with pytest.raises(Exception, match="waits for the site's approval"):
        sites.inquiry(where="x != r1").run()


def test_a_site_that_does_not_know_a_field_refuses():
    with pytest.raises(msgspec.ValidationError, match="unknown field"):
        msgspec.convert({"having": []}, Question)


def test_a_subgroups_own_column_is_checked_too():
    first, *others = by_site(FRAME)
    spelt_out = first.replace({"sex": {"f": "2", "m": "1"}})
    assert "spells them in another way" in str(
        run_study([spelt_out, *others], where="sex != f", **PAIR)
    )
    zeros = by_site(FRAME.assign(chol=(FRAME["age"] + 180) * (FRAME.index % 6 > 0)))
    assert "code for a missing value" in " ".join(
        run_study(zeros, where="chol < 230", **PAIR).warnings
    )
    counts = FRAME.groupby(["ward", "arm", "died"]).size().rename("k").reset_index()
    counts = pd.concat(
        [counts, counts.groupby(["arm", "died"])["k"].sum().reset_index().assign(ward="Σ")]
    )
    study = {"weight": "k", "variables": {"ward": {"levels": ["east"], "other": "rest"}}, **PAIR}
    with pytest.raises(InputError, match="totals of other rows"):
        run_study([counts] * 3, where="ward == rest", **study)


def test_a_bound_cannot_single_out_an_undeclared_value():
    sites = by_site(FRAME.assign(grade=FRAME.index % 4 + 1))
    with pytest.raises(InputError, match="not among its levels"):
        run_study(sites, where="grade >= 3.5", variables={"grade": [1, 2, 3]}, **PAIR)


@pytest.mark.parametrize("weight", [None, "k"])
def test_totals_do_not_drop_records_that_share_the_label(weight):
    frame = FRAME.assign(arm=FRAME["arm"].where(FRAME.index >= 10, "Total"))
    if weight:
        frame = frame.groupby(["arm", "died"]).size().rename("k").reset_index()
    frame.to_csv("site.csv", index=False)
    with pytest.raises(InputError, match=r"`totals=...` (would leave out|names rows)"):
        run_study(["site.csv"] * 3, totals=["Total"], weight=weight, **PAIR)


def test_the_direction_holds_without_an_interval():
    study = {"stratify_by_site": True, "reference": "B", **PAIR}
    whole = run_study(by_site(FRAME), **study)
    bare = run_study(by_site(FRAME), effects=False, **study)
    assert bare.odds_ratio == pytest.approx(whole.effects[0].estimate, rel=0.02)


@pytest.mark.parametrize("condition", ["age >= 18", "age < 18", "age <= 80", "age > 90"])
def test_clipping_moves_nobody_into_a_subgroup(condition):
    people = pd.DataFrame({"age": range(100), "sex": ["f", "m"] * 50, "arm": list("aabb") * 25})

    def run(low, high):
        clipped = {"age": {"range": [low, high], "outside": "clip"}}
        return run_study([people] * 3, x="sex", y="arm", where=condition, variables=clipped)

    with pytest.raises(InputError, match="Widen the range"):
        run(18, 80)
    assert run(10, 95).n == 3 * len(people.query(condition))


def test_a_formula_in_place_of_a_column_is_advised_a_variable():
    people = pd.DataFrame({"seen": ["2023-05-01", "2024-05-01", "2025-05-01"] * 40})
    people = people.assign(sex=["f", "m"] * 60, arm=list("aabb") * 30)
    study = {"x": "sex", "y": "arm"}
    with pytest.raises(InputError, match="define a variable"):
        run_study([people] * 3, **study, where="year(seen) in (2023, 2024)")
    with pytest.raises(InputError, match="with a date such as"):
        run_study([people] * 3, **study, where="seen >= 2023")
    year = {"year": {"formula": "year(seen)"}}
    assert run_study([people] * 3, **study, where="year in (2023, 2024)", variables=year).n == 240
