"""A policy and a site's history see through formulas, ranges and conditions to the real columns."""

import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import tomli_w

from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.site import advice
from fedchi2_flwr.site.policy import read_policy
from fedchi2_flwr.study.variables import Variable
from tests.data_issues.support import codes
from tests.support.measured_patients import (
    ARMS,
    BMI,
    BMI_FORMULA,
    FILES,
    PATIENTS,
    TABLE_1,
    derived,
)
from tests.support.protocols import RESULT, Federated, Stock, only_in_format_1, only_on

SUBGROUPS = "subgroups = true\n"
SMALL_COUNTS = "min-cell = 5\nmethods = ['exact', 'table']\n"
SEXES = {"sex": ["f", "m"]}
AT_65 = {"age": {"edges": [65]}}
OTHER_TABLE = "be in no other table"
HEAVY = {"x": "weight", "y": "arm", "variables": ARMS | {"weight": {"edges": [75]}}}
UNAPPROVED_ONLY_HERE = "in a federation, an analyst's own definition always waits for approval"


def pins(variables):
    return tomli_w.dumps({"variables": variables})


def totals(result):
    return list(result.marginals[0].totals)


def test_an_honest_table_1_runs_under_the_default_policy_or_where_subgroups_are_allowed(deploy):
    sites = deploy(FILES, SMALL_COUNTS + SUBGROUPS)
    for site in sites.numbers if sites.has_approvals else ():
        path = sites.policy_path(site)
        path.write_text(path.read_text().replace(SUBGROUPS, "require-approval = true"))
    _, bands, _, bmi = sites.run(**TABLE_1).rows
    assert bmi.mean == pytest.approx(BMI.groupby(PATIENTS["arm"]).mean().tolist())
    expected = pd.crosstab(PATIENTS["age"] >= 55, PATIENTS["arm"])
    assert list(map(list, bands.counts)) == expected.to_numpy().tolist()

    asked = sites.log(0, "asked")[0]
    assert sorted(asked["columns"]) == ["age", "arm", "height", "weight"]
    assert asked["formulas"] == {"age_band": "age", "bmi": BMI_FORMULA}
    assert asked["ranges"] == [["bmi", 10, 80, "stop"]]
    assert sorted(sites.log(0, "answered")[0]["columns"]) == sorted(asked["columns"])


def test_a_site_that_pins_the_whole_table_1_needs_no_permission_and_no_approval(deploy):
    numbers = {name: {"numeric": True} for name in ("age", "weight", "height")}
    variables = TABLE_1["variables"] | numbers
    sites = deploy(FILES, SMALL_COUNTS + pins(variables), approving=False)
    assert sites.outcome(**TABLE_1 | {"variables": variables}) == RESULT
    narrower = variables | {"bmi": {"formula": BMI_FORMULA, "range": [10, 40]}}
    assert "own definition of column 'bmi'" in sites.outcome(**TABLE_1 | {"variables": narrower})


def test_every_column_behind_a_formula_must_be_allowed(deploy):
    sites = deploy(FILES, SUBGROUPS + "columns = ['arm', 'sex', 'age']")
    by_allowed_name = {"x": "sex", "y": "arm", "variables": {"sex": {"formula": "stage"}}}
    for study in (
        derived("age > 50 and stage > 2"),
        derived("late", {"late": {"formula": "stage > 2"}}),
        by_allowed_name,
        {"x": "sex", "y": "arm", "where": "age > 50 or stage is missing"},
    ):
        assert "does not allow column 'stage'" in sites.outcome(**study)


def test_what_can_single_out_a_record_needs_the_permission_for_subgroups(deploy):
    sites = deploy(FILES, approving=False)
    ranges = [
        {"age": {"edges": [65], "range": [0, 87], "outside": outside}}
        for outside in ("clip", "missing")
    ]
    for study in (
        derived("weight if age == 87 else 0", edges=[70]),
        derived("1 / (age - 87)", edges=[0]),
        derived("age", edges=[65], range=[0, 87], outside="clip"),
        derived("age", {"age": {"range": [0, 87], "outside": "missing"}}, edges=[65]),
        *({"x": "age", "y": "arm", "variables": ARMS | bounded} for bounded in ranges),
    ):
        assert sites.unless_approved("does not allow subgroups, and so") in sites.outcome(**study)
        assert not sites.uploaders()


@only_on(Stock, because=UNAPPROVED_ONLY_HERE)
def test_a_second_use_of_a_column_needs_what_the_column_would(deploy):
    sites = deploy(FILES, pins(SEXES))
    assert sites.outcome(**derived("age", edges=[55])) == RESULT
    assert "marks for missing" in sites.outcome(**derived("age", edges=[55], missing=[87]))
    marked_input = derived("age", {"age": {"missing": [87]}}, edges=[55])
    assert "marks for missing" in sites.outcome(**marked_input)
    assert "does not allow subgroups" in sites.outcome(**derived("sex", SEXES))


def test_a_formula_that_is_not_pinned_waits_for_approval_though_its_columns_are(deploy):
    sites = deploy(FILES, SUBGROUPS + pins(ARMS | SEXES), approving=False)
    outcome = sites.outcome(**derived("sex == 'f'", SEXES))
    assert sites.unless_approved(RESULT) in outcome


def test_no_permission_or_approval_lets_a_formula_recut_a_pinned_column(deploy):
    pinned = AT_65 | {"stage": {"levels": [1, 2], "other": "late"}, "weight": {"range": [30, 200]}}
    sites = deploy(FILES, SUBGROUPS + pins(pinned))
    whole_levels = "age >= 65 and stage == 1 and weight is present"
    assert sites.outcome(**derived(whole_levels, pinned)) == RESULT
    recuts = [
        ("age", derived("66 > age", pinned)),
        ("age", derived("age + 0 >= 65", pinned)),
        ("age", derived("age", pinned, edges=[66])),
        ("age", derived("copy > 66", pinned | {"copy": {"formula": "age"}})),
        ("age", derived("age >= 65")),
        ("age", derived("age > 65", pinned) | {"x": "sex", "where": "new == yes"}),
        ("stage", derived("stage >= 4", pinned)),
        ("stage", derived("stage", pinned)),
        ("weight", derived("weight > 70", pinned)),
        ("weight", derived("weight / 2", pinned, edges=[35])),
    ]
    for column, study in recuts:
        assert f"own definition of column {column!r}" in sites.outcome(**study)


def test_a_formula_sees_nothing_that_the_pinned_levels_merge_or_leave_out(deploy):
    pinned = {"stage": {"levels": [1, 2], "aliases": {"3": 2}}}
    sites = deploy(FILES, SUBGROUPS + pins(pinned))
    result = sites.run(**derived("stage * 1", pinned, edges=[2, 3, 4]), drop_undeclared=True)
    stage = PATIENTS["stage"]
    assert list(filter(None, totals(result))) == [sum(stage == 1), sum(stage.isin([2, 3]))]
    result = sites.run(**derived("stage", pinned, edges=[2, 3, 4]), drop_undeclared=True)
    assert list(filter(None, totals(result))) == [sum(stage == 1), sum(stage.isin([2, 3]))]


def test_an_input_that_only_python_takes_for_the_pinned_definition_is_refused(deploy, monkeypatch):
    pinned = {"stage": {"levels": [1, 2], "aliases": {"3": 1}, "other": "late"}}
    lookalike = Variable("stage", levels=(True, 2), aliases={"3": True}, other="late")
    monkeypatch.setattr(PlanBuilder, "_input", lambda _builder, _name: lookalike)
    study = derived("stage == 'True'", pinned) | {"y": "stage"}
    assert "own definition" in deploy(FILES, SUBGROUPS + pins(pinned)).outcome(**study)


def test_a_formula_publishes_no_identifier(deploy):
    rows = "".join(f"{1000 + row},{'AB'[row % 2]}\n" for row in range(60))
    sites = deploy([f"id,arm\n{rows}"] * 3, SUBGROUPS)
    for formula in ("id", "id + 0"):
        assert "identifier" in sites.outcome(**derived(formula))


def test_a_formula_cannot_hide_one_identifier_among_categories(deploy):
    rows = "".join(f"person{row},{row},{'AB'[row % 2]}\n" for row in range(60))
    sites = deploy([f"name,age,arm\n{rows}"] * 3, SUBGROUPS)
    aimed = "name if age == 57 else arm"
    cut = {"name": {"edges": [1]}, "copy": {"formula": "name"}}
    for study in (
        derived(aimed),
        derived("inner", {"inner": {"formula": aimed}}),
        derived("copy if age == 57 else arm", cut),
    ):
        outcome = sites.outcome(**study)
        assert "identifier" in outcome
        assert "person" not in outcome
    assert totals(sites.run(**derived("min(age, 2)"))) == [3, 3, 174]
    banded = derived("'first' if arm == 'A' else age", {"age": {"edges": [30]}})
    assert sites.outcome(**banded) == RESULT
    # The site's advice is to declare the levels.
    declared = derived(aimed, levels=["A", "B"], other="rest")
    assert totals(sites.run(**declared)) == [90, 87, 3]


def test_a_common_mark_does_not_disguise_a_column_of_identifiers(deploy):
    rows = "".join(f"{f'person{row}' if row > 40 else 'withheld'},{row},A\n" for row in range(60))
    sites = deploy([f"name,age,arm\n{rows}"] * 3, SUBGROUPS)
    marked = {"name": {"missing": ["withheld"]}}
    assert "identifier" in sites.outcome(**derived("name if age == 57 else arm", marked))


def test_clipping_does_not_disguise_a_column_of_identifiers(deploy):
    rows = "".join(f"{1000 + row},{row},{'AB'[row % 2]}\n" for row in range(60))
    sites = deploy([f"id,age,arm\n{rows}KX20931,97,A\n"] * 3, SUBGROUPS)
    clipped = {"id": {"edges": [1], "range": [0, 2], "outside": "clip"}, "copy": {"formula": "id"}}
    assert "identifier" in sites.outcome(**derived("copy if age > 95 else arm", clipped))


def test_a_pinned_formula_is_not_the_sites_own_once_its_input_is_redefined(deploy):
    pinned = AT_65 | {"new": {"formula": "age + stage", "edges": [65]}}
    sites = deploy(FILES, SUBGROUPS + pins(pinned))
    study = {"x": "new", "y": "arm"}
    assert sites.outcome(**study, variables=pinned) == RESULT
    for stage in ({"aliases": dict.fromkeys("234", 1)}, {"formula": "height * 0"}):
        assert "could show more" in sites.outcome(**study, variables=pinned | {"stage": stage})
    assert "whole levels" in sites.outcome(**study, variables=pinned, where="new > 70")


def test_the_operator_can_follow_the_advice_to_pin_the_formula(deploy):
    weight = {"weight": {"range": [30, 200]}}
    study = derived(BMI_FORMULA, weight, edges=[25])
    assert "can pin 'new' too" in deploy(FILES, pins(weight)).outcome(**study)
    result = deploy(FILES, pins(study["variables"])).run(**study)
    assert totals(result) == [sum(BMI < 25), sum(BMI >= 25)]


def test_the_check_of_named_values_cannot_be_aimed_outside_the_subgroup(deploy):
    oldest = PATIENTS.dropna().nlargest(1, "age").iloc[0]
    study = {
        "x": "sex",
        "y": "arm",
        "variables": {"aimed": {"formula": f"weight if age == {oldest['age']} else None"}},
        "where": ["age < 80", f"aimed is missing or aimed in ({oldest['weight']}, 1234)"],
    }
    result = deploy(FILES, SUBGROUPS + "check-coding = true").run(**study)
    assert not [warning for warning in result.warnings if "1234" in warning]


def test_no_warning_on_a_formula_comes_from_outside_the_subgroup(deploy):
    aimed = {"formula": "weight * 1000 if age == 89 else weight", "numeric": True}
    study = {"analysis": "table1", "y": "arm", "columns": ["w"], "variables": ARMS | {"w": aimed}}
    sites = deploy(FILES, SUBGROUPS + "check-coding = true\nmethods = ['table']")
    assert "implausible" in codes(sites.run(**study))
    assert "implausible" not in codes(sites.run(**study, where="age < 80"))
    # A formula that makes the subgroup is judged in the records that it leaves out too.
    assert "implausible" in codes(sites.run(**study, where="w < 200"))


def test_each_alternative_of_a_condition_is_judged(deploy):
    study = {"x": "sex", "y": "arm", "variables": ARMS | SEXES | AT_65}
    sites = deploy(FILES, SUBGROUPS + pins(AT_65))
    for where in ("sex == f or age > 70", "age not in (65, 66)"):
        assert "only whole levels" in sites.outcome(**study, where=where)
    assert sites.outcome(**study, where="sex == f or age >= 65") == RESULT
    strict = deploy(FILES, approving=False)
    outcome = strict.outcome(**study, where="weight is missing")
    assert strict.unless_approved("does not allow subgroups") in outcome


def test_nothing_counts_the_empty_cells_of_a_site_that_will_not_count_them(deploy):
    sites = deploy(FILES, SUBGROUPS + "count-excluded = false")
    pair = {"x": "sex", "y": "arm"}
    for study in (
        pair | {"where": "weight is missing"},
        pair | {"where": "age > 99 or weight is missing"},
        derived("weight is present"),
        derived("weight > 0 or True"),
        derived("1 if weight > 0 or True else height", edges=[1]),
        derived("weight > 1", {"weight": {"aliases": {"": 0}}}),
        derived("weight > 70", levels=["no", "yes", "none"], aliases={"": "none"}),
    ):
        assert "empty cells" in sites.outcome(**study)
    assert sites.outcome(**derived("weight > 80 or age > 70"), where="stage is present") == RESULT


def test_noise_under_a_cap_stands_in_for_the_permission(deploy):
    sites = deploy(FILES, "total-epsilon = 2")
    study = derived(BMI_FORMULA, edges=[25], range=[10, 80], outside="clip")
    assert sites.outcome(**study, epsilon=1, simulations=99) == RESULT


def test_a_range_that_stops_needs_no_permission_and_names_neither_site_nor_value(deploy):
    sites = deploy([FILES[0] + "A,f,1,317,70,170\n", *FILES[1:]])
    variables = ARMS | {"age": {"edges": [65], "range": [0, 110]}}
    said = sites.outcome(x="age", y="arm", variables=variables)
    assert "outside its `range`" in said
    assert "317" not in said
    assert sites.label(0) not in said
    assert sites.uploaders() == set(sites.numbers)


@only_in_format_1
def test_a_site_that_names_an_unfit_file_does_not_answer_a_formula_by_name(deploy):
    sites = deploy([*FILES, FILES[0]], "methods = ['exact', 'table']")
    for study in (
        derived("age // 89", levels=[0, 2]),
        derived("age", edges=[65], range=[0, 60]),
        # This fault is in column sex, but only where someone is so old.
        derived("sex + 0 if age > 88 else age", edges=[60]),
    ):
        assert "does not show which site" in sites.outcome(**study, allow_refusals=True)


def test_a_mean_cannot_give_away_the_withheld_categories_of_its_column(deploy):
    stages = {"stage": [1, 2, 3, 4]}
    score = {"score": {"formula": "stage", "numeric": True}}
    study = {"analysis": "table1", "y": "arm", "variables": ARMS | stages | score}
    sites = deploy(FILES, SMALL_COUNTS + SUBGROUPS)
    assert "not for both" in sites.outcome(**study, columns=["stage", "score"])
    assert sites.outcome(**study, columns=["score"]) == RESULT

    sites = deploy(FILES, SMALL_COUNTS + SUBGROUPS + pins(stages))
    assert "can pin 'score' too" in sites.outcome(**study, columns=["score"])
    sites = deploy(FILES, SMALL_COUNTS + SUBGROUPS + pins(stages | score))
    (row,) = sites.run(**study, columns=["score"]).rows
    assert row.mean == pytest.approx(PATIENTS.groupby("arm")["stage"].mean().tolist())


def test_two_cuts_of_a_column_cannot_be_subtracted_within_a_study(deploy):
    sites = deploy(FILES, SMALL_COUNTS)
    variables = ARMS | AT_65 | {"new": {"formula": "age", "edges": [66]}}
    table_1 = {"analysis": "table1", "y": "arm", "columns": ["age", "new"]}
    for study in (table_1, {"x": "age", "y": "new", "min_cell": 5}):
        assert f"here 'age', {OTHER_TABLE}" in sites.outcome(**study, variables=variables)
    by_band = {"analysis": "table1", "y": "new", "columns": ["age", "sex"], "numeric": ["age"]}
    assert sites.outcome(**by_band, variables=SEXES | {"new": variables["new"]}) == RESULT


def test_a_new_name_is_no_fresh_start(deploy):
    stages = {"stage": [1, 2, 3, 4]}
    sites = deploy([*FILES, FILES[0]], SMALL_COUNTS)
    assert sites.outcome(x="stage", y="sex", variables=stages | SEXES, min_cell=5) == RESULT
    renamed = derived("stage", levels=[1, 2, 3, 4])
    assert "has used min_cell 5" in sites.outcome(**renamed, min_cell=7)
    same_table = renamed | {"y": "sex", "variables": renamed["variables"] | SEXES}
    assert "would show too much" in sites.outcome(**same_table, min_cell=5, absent=[3])


@only_on(Stock, because=UNAPPROVED_ONLY_HERE)
@pytest.mark.parametrize("is_older_log", [False, True])
def test_a_renamed_column_gives_the_rows_of_no_second_table(deploy, is_older_log):
    sites = deploy(FILES, SMALL_COUNTS)
    variables = {"stage": [1, 2, 3, 4], **SEXES}
    assert sites.outcome(x="stage", y="sex", variables=variables, min_cell=5) == RESULT
    if is_older_log:
        for site in sites.numbers:
            drop_keys(sites.log_path(site), "sources", "numeric")
    renamed = derived("stage", SEXES, levels=[1, 2, 3, 4]) | {"min_cell": 5}
    assert OTHER_TABLE in sites.outcome(**renamed)
    assert sites.outcome(**renamed | {"y": "sex"}) == RESULT


def test_two_pinned_cuts_of_a_column_cannot_be_subtracted_across_studies(deploy):
    variables = ARMS | AT_65 | {"new": {"formula": "age", "edges": [66]}}
    sites = deploy(FILES, SMALL_COUNTS + pins(variables), approving=False)
    study = {"y": "arm", "variables": variables, "min_cell": 5}
    assert sites.outcome(x="new", **study) == RESULT
    assert sites.unless_approved(OTHER_TABLE) in sites.outcome(x="age", **study)


def drop_keys(path, *keys):
    """Make a file of JSON lines look as it would from a release that lacked these keys."""
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    kept = [{key: value for key, value in entry.items() if key not in keys} for entry in entries]
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in kept))
    # Such a release noted no length either.
    Path(f"{path}.end").unlink()


def test_the_scale_of_a_column_pinned_in_intervals_is_checked_only_with_an_approval(deploy):
    sites = deploy(FILES, "check-coding = true\n" + pins(HEAVY["variables"]))
    assert ("scale-unchecked" not in codes(sites.run(**HEAVY))) == sites.has_approvals


@only_on(Federated, because="stock Flower has no approvals")
def test_an_approval_covers_the_check_of_scale_only_if_its_screen_named_it(deploy):
    sites = deploy(FILES)
    assert "magnitudes of 'weight'" in sites.approval_screen(**HEAVY)
    assert "scale-unchecked" not in codes(sites.run(**HEAVY))
    drop_keys(sites.folder / sites.label(0) / "approvals.jsonl", "screen")
    sites.approving = False
    assert "scale-unchecked" in codes(sites.run(**HEAVY))


def test_a_policy_with_a_pinned_formula_can_be_written_in_format_2():
    Path("old.toml").write_text(pins(TABLE_1["variables"]))
    old = read_policy("old.toml")
    upgraded = advice.in_format_2(old, ["age"])
    assert tomllib.loads(upgraded)["variables"]["bmi"]["formula"] == BMI_FORMULA
    Path("new.toml").write_text(upgraded)
    assert read_policy("new.toml").variables == old.variables
