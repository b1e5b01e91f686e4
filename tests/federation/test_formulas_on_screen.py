"""What an operator reads of formulas, ranges and conditions, and what an analyst is advised."""

import pytest

from tests.support.measured_patients import ARMS, BMI_FORMULA, FILES, TABLE_1, derived
from tests.support.protocols import Federated, only_on

pytestmark = only_on(Federated, because="stock Flower has no approvals")

DEFAULT_POLICY = "require-approval = true\nmin-cell = 5\nmethods = ['exact', 'table']"


def test_the_screen_shows_each_formula_with_its_columns_and_its_risks(deploy):
    screen = deploy(FILES, DEFAULT_POLICY).approval_screen(**TABLE_1)
    expected = [
        f"'bmi': derived from the site's 'weight' and 'height', by the formula '{BMI_FORMULA}'",
        "a number outside 10 to 80 stops the run",
        "'age_band': derived from the site's 'age', by the formula 'age'; the categories '< 55'",
        "'height': read by a formula.",
        "Read the formula of 'bmi' with care",
        "The column 'age' goes into each of 'age', 'age_band'",
        "One number outside the range of 'bmi' stops the run",
        "whether a few lie far out",
        "needs a missing input, or is undefined",
    ]
    assert [words for words in expected if words not in screen] == []


def test_it_shows_what_is_done_to_an_input_at_any_depth(deploy):
    inputs = {
        "inner": {"formula": "weight + stage"},
        "weight": {"range": [0.1, 87.000000000001], "outside": "clip", "missing": [70]},
        "stage": {"aliases": {"4": 1000}},
    }
    study = {"analysis": "table1", "y": "arm", "columns": ["new"], "min_cell": 0}
    variables = derived("inner * 2", inputs, numeric=True)["variables"]
    screen = deploy(FILES, "methods = ['table']").approval_screen(**study, variables=variables)
    expected = [
        "'new': derived from the site's 'weight' and 'stage', by the formula 'inner * 2'",
        "by the formula 'weight + stage'; read by a formula",
        "'70' counts as missing; a number outside 0.1 to 87.000000000001 is clipped",
        "'4' counts as '1000'",
        "turns values of 'stage' into numbers of its own choosing",
        "under another range of 'weight'",
    ]
    assert [words for words in expected if words not in screen] == []


@pytest.mark.parametrize("where", ["weight is missing", "age < 40 or weight > 90"])
def test_it_does_not_say_that_missing_values_are_left_out_where_they_are_kept(deploy, where):
    screen = deploy(FILES).approval_screen(x="sex", y="arm", where=[where, "stage not in (3, 4)"])
    shown = f"({where})" if " or " in where else where
    assert f"Only the subgroup with {shown} and stage not in 3, 4." in screen
    assert "'weight' and 'stage': used to choose the records." in screen
    assert "leaves out the records that lack one of its own variables" in screen


def test_a_formula_and_its_name_stay_text(deploy):
    name = "age >= 18 or sex"
    variables = {**ARMS, name: {"formula": r"sex == 'f\x1b[2J\u202e'"}}
    screen = deploy(FILES).approval_screen(
        x="sex", y="arm", variables=variables, where=f"`{name}` == yes"
    )
    assert all(line.isprintable() for line in screen.splitlines())
    assert f"subgroup with {name}" not in screen


def test_another_study_on_a_formulas_column_is_counted(deploy):
    sites = deploy(FILES)
    sites.run(x="stage", y="sex", variables={"stage": [1, 2, 3, 4], "sex": ["f", "m"]})
    assert "1 other question" in sites.approval_screen(**derived("stage > 2"))


def test_an_analyst_is_told_what_the_operator_can_set_and_that_works(deploy):
    rows = "".join(f"{row // 2},{'ab'[row % 2]},{'cd'[row // 2 % 2]}\n" for row in range(80))
    sites = deploy([f"patient_id,x,y\n{rows}"] * 3)
    said = " ".join(sites.run().warnings)
    assert "add repeated-ids to `confirm`" in said
    assert "--confirm" not in said
    for site in sites.numbers:
        settings = sites.folder / sites.label(site) / "site.toml"
        settings.write_text(f'{settings.read_text()}confirm = ["repeated-ids"]\n')
    assert "one person" not in " ".join(sites.run().warnings)
