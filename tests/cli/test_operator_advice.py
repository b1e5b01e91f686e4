"""`fedchi2 check` judges as a site does, and the advice in a site's refusals can be followed."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy import stats

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import InputError, RefusalError
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.findings import found
from tests.support.measured_patients import ARMS, BMI, BMI_FORMULA, FILES, PATIENTS
from tests.support.patients import as_files
from tests.support.protocols import RESULT, Federated, Stock, only_on

in_a_federation = only_on(Federated, because="stock Flower has no approvals")

MIN_CELL = "min-cell = 5\nmethods = ['exact', 'table']\n"
APPROVING = f"require-approval = true\n{MIN_CELL}"
LEVELS = {**ARMS, "sex": ["f", "m"], "stage": [1, 2, 3, 4]}
TABLE_1 = {"analysis": "table1", "y": "arm", "columns": ["sex"]}


def study_of(*analyses, **variables):
    return {"min_cell": 5, "variables": LEVELS | variables, "analyses": list(analyses)}


def check(cli, sites, study):
    Path("study.toml").write_text(tomli_w.dumps(study), "utf-8")
    policy = sites.policy_path(0)
    return cli("check", sites.data_path(0), "--study", "study.toml", "--policy", policy)


def approve(cli, sites):
    return cli("site", "approve", sites.folder / "Site0", "study.toml", "--yes")


def words(text):
    return " ".join(text.split())


def assert_is_test_of(result, x, y):
    expected = stats.chi2_contingency(pd.crosstab(PATIENTS[x], PATIENTS[y]))
    assert result.statistic == pytest.approx(expected.statistic, abs=1e-3)


def test_a_trial_of_two_arms_runs_as_written_beside_its_table_1(deploy):
    sites = deploy(FILES, MIN_CELL)
    table_1 = TABLE_1 | {"columns": ["stage"]}
    test = {"x": "arm", "y": "sex", "method": "table"}
    result = sites.run(**study_of(table_1, test)).results[1]
    assert_is_test_of(result, "arm", "sex")
    risks = (PATIENTS.sex == "m").groupby(PATIENTS.arm).mean()
    assert f"{risks['B'] / risks['A']:.2f} (" in str(result)


def test_a_test_of_two_rows_is_withheld_whole_and_needs_no_warning_beside_their_totals(deploy):
    frame = PATIENTS.copy()
    frame.loc[frame.index[(frame.arm == "A") & (frame.stage == 4)][2:], "stage"] = 3
    sites = deploy(as_files(frame), MIN_CELL)
    study = study_of(TABLE_1, {"x": "arm", "y": "stage", "method": "table"})
    if sites.has_approvals:
        assert found(sites, **study) == ""
    table_1, test = sites.run(**study).results
    assert np.isnan(test.pvalue)
    assert test.marginals[0].totals == (None, None)
    assert table_1.group_sizes == tuple(frame.groupby("arm").size())
    assert "withheld" not in str(table_1).split("\n\n")[0]


@in_a_federation
@pytest.mark.parametrize(
    "other",
    [
        {"x": "older", "y": "sex"},
        TABLE_1 | {"y": "older"},
        TABLE_1 | {"columns": ["old"]},
        {"analysis": "fit", "x": "old"},
    ],
    ids=["another cut", "groups by another cut", "a row of a Table 1", "a fit"],
)
def test_two_rows_are_still_kept_from_a_table_that_could_be_undone(deploy, other):
    cuts = {"old": {"formula": "stage > 2"}, "older": {"formula": "stage > 3"}}
    if "older" not in other.values():
        del cuts["older"]
    study = study_of({"x": "old", "y": "sex"}, other, **cuts)
    assert "in no other table" in deploy(FILES, APPROVING).outcome(**study)


@in_a_federation
def test_a_swap_is_advised_only_for_a_test_without_effects_and_then_works(deploy, cli):
    sites = deploy(FILES, APPROVING)
    table_1 = TABLE_1 | {"y": "stage"}
    with_effects = sites.outcome(**study_of(table_1, {"x": "stage", "y": "arm", "method": "table"}))
    assert "To go on, put them in separate study files" in with_effects
    assert "Do not swap x and y" in with_effects

    checked = check(cli, sites, study_of(table_1, {"x": "stage", "y": "arm"}))
    assert "would take part" not in checked.stdout
    for refused in (checked, approve(cli, sites)):
        assert refused.returncode == 2
        assert "The tables are 'stage' by 'arm' and the Table 1 by 'stage'" in refused.stderr
        assert "swap x and y in the test of 'stage' by 'arm'" in refused.stderr
    swapped = study_of(table_1, {"x": "arm", "y": "stage"})
    assert "would take part" in check(cli, sites, swapped).stdout
    assert_is_test_of(sites.run(**swapped).results[1], "stage", "arm")


@in_a_federation
def test_where_no_swap_helps_separate_approved_studies_do(deploy):
    sites = deploy(FILES, APPROVING)
    test = {"x": "sex", "y": "stage"}
    said = sites.outcome(**study_of(TABLE_1, test))
    assert "the row 'sex' of the Table 1 by 'arm' and 'sex' by 'stage'" in said
    assert "To go on, put them in separate study files" in said
    assert sites.outcome(**study_of(TABLE_1)) == RESULT
    assert_is_test_of(sites.run(min_cell=5, variables=LEVELS, **test), "sex", "stage")


@only_on(Stock, because="in a federation, such a study waits for approval")
def test_a_refusal_says_nothing_of_the_earlier_table(deploy):
    study = {"min_cell": 5, "variables": LEVELS, "x": "stage", "y": "arm"}
    said = set()
    for earlier in ({"x": "sex", "y": "stage"}, {"x": "stage", "y": "sex"}):
        sites = deploy(FILES, MIN_CELL)
        sites.run(**study | earlier)
        said.add(sites.outcome(**study))
    (refusal,) = said
    assert "'stage' by 'arm' and one of an earlier study" in refusal
    assert "sex" not in refusal
    for site in sites.numbers:
        policy = sites.policy_path(site)
        policy.write_text(f"{policy.read_text()}subgroups = true\n")
    assert sites.outcome(**study) == RESULT


@in_a_federation
@pytest.mark.parametrize(
    ("rules", "settings", "reason"),
    [
        ("total-epsilon = 0.5", {"epsilon": 1}, "too little of its privacy budget"),
        ("min-clients = 4", {"participants": ["Site0", "Site1", "Site2"]}, "at least 4"),
        ("", {"allow_refusals": True}, "does not apply in a federation"),
    ],
)
def test_check_refuses_what_an_approval_would(deploy, cli, rules, settings, reason):
    sites = deploy(FILES, f"require-approval = true\n{rules}")
    study = {"x": "sex", "y": "arm", "variables": LEVELS, **settings}
    assert reason in check(cli, sites, study).stderr
    assert reason in approve(cli, sites).stderr


@in_a_federation
def test_the_operator_gets_all_needed_pins_at_once_and_the_analyst_none(deploy, cli):
    sites = deploy(FILES, f"{APPROVING}[variables]\nweight = {{ range = [31, 299] }}\n")
    odd_name = 'o"bese\x1b[2J\u202e\x85'
    variables = {
        "weight": {"range": [30, 300]},
        "height": {"range": [120, 230], "missing": [999]},
        "bmi": {"formula": BMI_FORMULA, "range": [10, 80]},
        odd_name: {"formula": "bmi >= 28"},
    }
    study = study_of(TABLE_1 | {"columns": ["bmi", odd_name]}, **variables)
    assert "299" not in sites.outcome(**study)
    blocks = set()
    for refused in (check(cli, sites, study), approve(cli, sites)):
        assert refused.returncode == 2
        assert all(line.isprintable() for line in refused.stdout.split("\n"))
        difference = "policy has `range = [31, 299]`, and the study has `range = [30, 300]`"
        assert difference in words(refused.stdout)
        blocks.add(refused.stdout.partition("end the file with:\n\n")[2].partition("\n\n")[0])
    (block,) = blocks
    assert tomllib.loads(block)["variables"].keys() == variables.keys()
    for site in sites.numbers:
        policy = sites.policy_path(site)
        policy.write_text(policy.read_text().partition("[variables]")[0] + block, "utf-8")
    assert sites.run(**study).findings[0].n == BMI.count()


@in_a_federation
def test_a_site_is_told_where_to_name_its_mapping_and_that_works(deploy, cli):
    sites = deploy(FILES, APPROVING)
    records = pd.read_csv(sites.data_path(0))
    records.assign(age=records.age.astype(str) + " y").to_csv(sites.data_path(0), index=False)
    study = study_of(TABLE_1 | {"columns": ["age"]}, age={"numeric": True})
    Path("study.toml").write_text(tomli_w.dumps(study))
    assert "the setting `mapping` (in site.toml" in words(approve(cli, sites).stdout)
    folder = sites.folder / "Site0"
    (folder / "mapping.toml").write_text('format = 1\n[columns.age]\nsuffix = "y"\n')
    settings = folder / "site.toml"
    settings.write_text(f'{settings.read_text()}mapping = "mapping.toml"\n')
    assert "and fits" in words(approve(cli, sites).stdout)


@in_a_federation
def test_the_screen_marks_a_counted_column_that_chooses_records_and_warns_once(deploy):
    variables = {
        "old": {"formula": "age >= 65"},
        "tall": {"formula": "height >= 170"},
        **{name: {"numeric": True} for name in ("age", "height")},
    }
    study = study_of(TABLE_1 | {"columns": list(variables)}, **variables)
    screen = deploy(FILES, APPROVING).approval_screen(**study, where="age >= 40")
    assert "'age': numbers, for their mean and SD; also used to choose the records" in screen
    assert screen.count("can be compared") == 1
    assert "'height' goes into each of 'tall', 'height'" in screen


def test_without_a_policy_a_good_table_1_passes_the_check(cli):
    Path("site.csv").write_text(FILES[0])
    Path("study.toml").write_text(tomli_w.dumps(study_of(TABLE_1)))
    done = cli("check", "site.csv", "--study", "study.toml")
    assert done.returncode == 0
    assert "No policy was checked" in done.stdout
    assert "would take part, unless" not in done.stdout


def test_the_overview_names_numbers_and_dates_and_how_to_read_their_notation(cli):
    days = pd.date_range("2024-01-01", periods=len(PATIENTS))
    frame = PATIENTS.assign(
        number=range(len(PATIENTS)),
        seen=days,
        left=days.strftime("%d.%m.%Y"),
        height=PATIENTS.height.astype(int).astype(str) + " cm",
    )
    frame.to_csv("site.csv", index=False)
    shown = words(cli("check", "site.csv").stdout)
    weight = PATIENTS.weight
    assert f"weight: numbers, {weight.nunique()} different, {weight.isna().sum()} missing" in shown
    assert "seen: dates, 240 different" in shown
    assert "stage: 4 levels" in shown
    assert shown.count("looks like an identifier") == shown.count("'number' looks like") == 1
    mapping = "format = 1\n"
    for column, setting in (("height", 'suffix = "cm"'), ("left", 'date-format = "%d.%m.%Y"')):
        assert f"`{setting}` under `[columns.{column}]`" in shown
        mapping += f"[columns.{column}]\n{setting}\n"
    Path("mapping.toml").write_text(mapping)
    shown = words(cli("check", "site.csv", "--mapping", "mapping.toml").stdout)
    assert "needs a mapping" not in shown
    assert f"left 240 2024-01-01 {days[-1]:%Y-%m-%d}" in shown


def test_codes_that_all_have_labels_get_no_quartiles(cli):
    pyreadstat = pytest.importorskip("pyreadstat")
    labels = {"stage": {1: "I", 2: "II", 3: "III", 4: "IV"}, "age": {30: "30 or less"}}
    pyreadstat.write_sav(PATIENTS[["stage", "age"]], "site.sav", variable_value_labels=labels)
    numbers = cli("check", "site.sav").stdout.partition("Numbers:")[2]
    assert "age" in numbers.split()
    assert "stage" not in numbers.split()


@in_a_federation
def test_the_screen_says_where_a_site_confirms_an_issue_and_that_works(deploy, cli):
    zeros = PATIENTS.assign(age=0).to_csv(index=False)
    sites = deploy([zeros, *FILES[1:]], APPROVING)
    study = study_of(TABLE_1 | {"columns": ["age"], "numeric": ["age"]})
    Path("study.toml").write_text(tomli_w.dumps(study), "utf-8")
    line = 'confirm = ["missing-codes:age"]'
    assert f"if not, put {line} in" in words(approve(cli, sites).stdout)
    settings = sites.folder / "Site0" / "site.toml"
    settings.write_text(f"{line}\n{settings.read_text()}")
    screen = words(approve(cli, sites).stdout)
    assert "and fits" in screen
    assert "is 0" not in screen


@in_a_federation
def test_a_model_on_a_column_for_the_site_is_pointed_to_stratify_by_site(deploy):
    sites = deploy(FILES, APPROVING)
    model = {"analysis": "regression", "y": "sex", "columns": ["arm"]}
    by_column = study_of(model | {"columns": ["arm", "site"]}, site=["a", "b"])
    assert "set stratify-by-site instead" in sites.outcome(**by_column)
    assert sites.outcome(**study_of(model | {"stratify_by_site": True})) == RESULT


def test_settings_that_exclude_each_other_are_named_with_their_analysis():
    trend = {"x": "stage", "y": "arm", "trend": True}
    with pytest.raises(InputError, match=r"stratify_by_site asks for.*\(in analysis 2 of 2\)"):
        study_from(RawSettings(None, study_of(TABLE_1, trend | {"stratify_by_site": True})))
    assert study_from(RawSettings(None, study_of(TABLE_1, trend)))


def test_a_command_that_runs_part_of_an_approved_file_points_to_run(cli, monkeypatch):
    def ask(*_):
        raise RefusalError("Site0 refused: study 0123 waits for the site's approval")

    monkeypatch.setattr("fedchi2_flwr.flower.link.analyst.ask", ask)
    Path("study.toml").write_text(tomli_w.dumps(study_of(TABLE_1, {"x": "stage", "y": "arm"})))
    options = "--study", "study.toml", "--federation", "analyst"
    said = words(cli("table1", *options).stderr)
    assert "1 of the file's 2 analyses" in said
    assert "use `fedchi2 run`" in said
    assert words(cli("run", *options).stderr).endswith("waits for the site's approval")
