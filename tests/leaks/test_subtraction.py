"""Two answers that can be subtracted: the operator is told, or else the site does not give both."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.toml_files import read_versioned
from tests.support import ROOT
from tests.support.findings import found
from tests.support.patients import as_files, patients
from tests.support.protocols import RESULT, Federated, Stock, only_on
from tests.support.releases import operate

RULES = 'min-cell = 5\nmethods = ["exact", "table"]\n'
LEVELS = {"died": ["no", "yes"], "sex": ["f", "m"], "arm": ["A", "B"]}
TEST = {"x": "sex", "y": "died", "method": "table", "min_cell": 5, "variables": LEVELS}
TABLE_1 = {"analysis": "table1", "y": "died", "variables": LEVELS}
with_an_operator = only_on(Federated, because="stock Flower has no approval screen")
without_an_operator = only_on(Stock, because="a federation asks its operators instead")


def cohort():
    """Three sites, of which only the first has patients of 65 and of sex X: one and two."""
    frame = patients(size=900, sites=3)
    frame.loc[frame.age == 65, "age"] = 64
    first, second, third, *_ = frame.index[frame.site == 0]
    frame.loc[first, "age"] = 65
    frame["sex3"] = frame.sex
    frame.loc[[second, third], "sex3"] = "X"
    frame["crp"] = np.random.default_rng(1).normal(10, 2, len(frame)).round(2)
    frame.loc[first, "crp"] = 99
    frame["hb"] = frame.age * 0.1 + frame.crp.sample(frac=1, random_state=2).to_numpy().clip(0, 20)
    frame.loc[[first, second, third], "hb"] = np.nan
    return frame


COHORT = cohort()
FIRST = COHORT[COHORT.site == 0]
FILES = as_files(COHORT)


def defining(study, **variables):
    return study | {"variables": LEVELS | variables}


def bands(*edges):
    return defining(TEST | {"x": "age"}, age={"edges": list(edges)})


def mean_of_crp(**definition):
    return defining(TABLE_1 | {"columns": ["crp"]}, crp={"numeric": True, **definition})


AT_65 = (FIRST.age == 65).sum()
CLOSE = {
    "subgroups": (TEST | {"where": "age > 65"}, TEST | {"where": "age >= 65"}, AT_65),
    "edges": (bands(65), bands(66), AT_65),
    "edges of which several make one": (bands(40, 65, 80), bands(66), AT_65),
    "a level marked missing": (
        defining(TEST | {"x": "sex3"}, sex3=["f", "m", "X"]),
        defining(TEST | {"x": "sex3"}, sex3={"levels": ["f", "m"], "missing": ["X"]}),
        (FIRST.sex3 == "X").sum(),
    ),
    "a formula": (
        bands(65),
        defining(TEST | {"x": "old"}, old={"formula": "age > 65"}),
        AT_65,
    ),
    "an edge and a subgroup": (bands(66), TEST | {"where": "age >= 65"}, AT_65),
    "clipping": (
        mean_of_crp(),
        mean_of_crp(range=[0, 30], outside="clip"),
        (FIRST.crp > 30).sum(),
    ),
}


QUICK = "subgroups", "edges of which several make one"


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CLOSE]
)
def test_close_subgroups(deploy, case):
    first, second, between = CLOSE[case]
    sites = deploy(FILES, RULES + "subgroups = true")
    sites.run(**first)
    if not sites.has_approvals:
        assert "two answers could differ by one record" in sites.outcome(**second)
        assert not sites.uploaders()
        return
    assert f"nly {between} of this site's records lie" in found(sites, **second)
    assert "answered on" in found(sites, **second)
    assert "can subtract" not in found(sites, site=1, **second)


@with_an_operator
@pytest.mark.parametrize("twin", [{"y": "died30"}, {"y": "arm", "where": "died30 == yes"}], ids=str)
def test_groups_by_two_columns_that_differ_in_one_patient(deploy, twin):
    frame = COHORT.assign(died30=COHORT.died)
    frame.loc[FIRST.index[FIRST.died == "yes"][0], "died30"] = "no"
    sites = deploy(as_files(frame), RULES + "subgroups = true")
    table = defining(TABLE_1 | {"columns": ["sex"]}, died30=["no", "yes"])
    sites.run(**table)
    assert "nly 1 of this site's records lies" in found(sites, **table | twin)
    assert "can subtract" not in found(sites, site=1, **table | twin)


@with_an_operator
def test_a_study_that_is_approved_and_not_yet_run_counts_too(deploy):
    sites = deploy(FILES, RULES)
    first, second, _ = CLOSE["subgroups"]
    terms = sites.consortium.analyst().terms(study_from(RawSettings(None, first)))
    assert found(sites, **second) == ""
    sites.consortium.sites["Site0"].approvals.approve(terms, days=1)
    assert found(sites, **second) == (
        "The analyst can subtract this study's analysis of 'sex' by 'died' (where age >= 65) and "
        f"the analysis of 'sex' by 'died' (where age > 65), approved as {terms.id}. Only 1 of this "
        "site's records lies between the two, because of the subgroup, and could be shown.\n"
        "Other sites may have more records between such answers, or none.\n"
    )


@with_an_operator
def test_a_models_complete_records_against_a_table_1s(deploy):
    model = {"analysis": "regression", "y": "died", "columns": ["sex", "hb"], "numeric": ["hb"]}
    table = {"analysis": "table1", "y": "died", "columns": ["sex"]}
    said = found(deploy(FILES, RULES), analyses=[table, model], variables=LEVELS, min_cell=5)
    assert "Table 1 by 'died' and its model of 'died' on 'sex', 'hb'" in said
    assert f"Only {FIRST.hb.isna().sum()} of this site's records lie" in said


@pytest.mark.slow
@with_an_operator
def test_subgroups_that_are_far_apart_and_a_table_1s_own_missing_values_raise_nothing(deploy):
    sites = deploy(FILES, RULES)
    table = TABLE_1 | {"columns": ["sex", "hb", "crp"], "numeric": ["hb", "crp"]}
    assert found(sites, **table) == ""
    sites.run(**TEST, where="age < 50")
    assert found(sites, **TEST, where="age >= 50") == found(sites, **TEST) == ""


@pytest.mark.slow
@with_an_operator
def test_one_cell_can_lie_between_subgroups_that_are_far_apart(deploy):
    is_dropped = (COHORT.age >= 50) & (COHORT.sex == "f") & (COHORT.died == "yes")
    frame = pd.concat([COHORT[~is_dropped], COHORT[is_dropped & (COHORT.site == 0)].head(2)])
    sites = deploy(as_files(frame), RULES)
    sites.run(**TEST)
    said = found(sites, **TEST, where="age < 50")
    assert "Where 'sex' is 'f' and 'died' is 'yes', only 2 of" in said


@pytest.mark.slow
@with_an_operator
def test_many_close_answers_take_five_sentences(deploy):
    sites = deploy(FILES, RULES)
    for bound in np.linspace(65.1, 65.9, 9):
        study = study_from(RawSettings(None, TEST | {"where": f"age > {bound:.1f}"}))
        sites.consortium.sites["Site0"].approvals.approve(
            sites.consortium.analyst().terms(study), 1
        )
    *listed, more, _ = found(sites, **TEST, where="age >= 65").splitlines()
    assert len(listed) == 3
    assert more == "For 6 more cause(s), answers differ by under 5 records here."


@pytest.mark.slow
@with_an_operator
def test_an_old_log_is_filled_in_from_the_approvals_or_else_said_to_lack_the_records(deploy):
    first, second, _ = CLOSE["subgroups"]
    sites = deploy(FILES, RULES)
    sites.run(**first)
    approvals = sites.log_path(0).with_name("approvals.jsonl")
    stored = approvals.read_bytes()
    approvals.unlink()
    assert "Only 1 of" in found(sites, **second)

    new_keys = {"encoded_plan", "subgroup", "definitions"}
    old = [{key: entry[key] for key in entry.keys() - new_keys} for entry in sites.log(0)]
    Path(f"{sites.log_path(0)}.end").unlink()
    sites.log_path(0).write_text("".join(f"{json.dumps(entry)}\n" for entry in old))
    assert "cannot tell which records were counted in 1 other" in found(sites, **second)
    approvals.write_bytes(stored)
    assert "Only 1 of" in found(sites, **second)


@pytest.mark.slow
@with_an_operator
def test_a_subgroup_that_a_refresh_changes_by_one_record(deploy, cli):
    study = TEST | {"where": "age >= 80"}
    sites = deploy(FILES, RULES)
    sites.run(**study)
    assert found(sites, **study) == ""
    added = pd.concat([FIRST[FIRST.age < 80].head(40), FIRST[FIRST.age >= 80].head(1)])
    sites.data_path(0).write_text(*as_files(pd.concat([FIRST, added])))
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    assert "answered from data release" in found(sites, **study)
    assert "Only 1 of this site's records" in found(sites, **study)


@pytest.mark.slow
def test_a_table_is_not_given_both_in_a_table_1_and_as_a_test(deploy):
    """The test's totals would give the missing count that the Table 1 hides."""
    sites = deploy(FILES, RULES)
    variables = LEVELS | {"hb": {"edges": [15]}}
    sites.run(**TABLE_1 | {"columns": ["hb"], "variables": variables})
    test = TEST | {"x": "hb", "variables": variables}
    if sites.has_approvals:
        assert f"Only {FIRST.hb.isna().sum()} of" in found(sites, **test)
        assert "'hb' is in a second table" in found(sites, **test)
    else:
        assert "in a Table 1 or in a test" in sites.outcome(**test)


@pytest.mark.slow
def test_what_the_analyst_hears_does_not_depend_on_how_close_the_answers_are(deploy):
    first, second, _ = CLOSE["subgroups"]
    outcomes = set()
    for frame in (COHORT, COHORT[COHORT.age != 65]):
        sites = deploy(as_files(frame), RULES + "subgroups = true")
        sites.run(**first)
        outcomes.add(sites.outcome(**second))
    assert len(outcomes) == 1


@pytest.mark.slow
@without_an_operator
def test_pinning_allows_a_second_subgroup_or_definition(deploy):
    sites = deploy(FILES, RULES + "subgroups = true\n")
    sites.run(**TEST, where="arm == A")
    assert "can pin the levels or edges" in sites.outcome(**TEST, where="arm == B")
    for site in sites.numbers:
        policy = sites.policy_path(site)
        policy.write_text(f"{policy.read_text()}[variables]\narm = ['A', 'B']\n")
    assert sites.run(**TEST, where="arm == B").n == (COHORT.arm == "B").sum()
    sites.run(**bands(65))
    assert "can pin the new one" in sites.outcome(**bands(50))
    for site in sites.numbers:
        policy = sites.policy_path(site)
        policy.write_text(f"{policy.read_text()}age = {{edges = [50]}}\n")
    assert sites.outcome(**bands(50)) == RESULT


@pytest.mark.slow
@without_an_operator
def test_mending_a_definition_that_stopped_the_run_is_no_second_one(deploy):
    sites = deploy(FILES, RULES)
    study = TEST | {"x": "sex3"}
    assert "not among its levels" in sites.outcome(**defining(study, sex3=["f", "m"]))
    mended = {"levels": ["m", "f"], "aliases": {"X": "f"}}
    assert sites.run(**defining(study, sex3=mended)).n == len(COHORT)


@pytest.mark.slow
@with_an_operator
def test_a_study_on_the_policy_alone_waits_while_an_approved_one_has_not_run(deploy):
    pins = "[variables]\nsex = ['f', 'm']\ndied = ['no', 'yes']"
    sites = deploy(FILES, RULES + pins, approving=False)
    study = study_from(RawSettings(None, TEST | {"where": "crp < 99"}))
    sites.consortium.sites["Site0"].approvals.approve(sites.consortium.analyst().terms(study), 1)
    assert sites.outcome(**TEST).startswith("Site0 refused: study")


STAGES = {"I": (60, 1), "II": (55, 9), "III": (40, 17), "IV": (14, 31)}
STAGED = defining(
    TABLE_1 | {"columns": ["stage", "metastatic", "sex"]}, stage=[*STAGES], metastatic=["no", "yes"]
)


def staged(stages):
    """Deal the patients to three sites in turn. The one death in stage I is at the first."""
    rows = [
        (stage, died)
        for stage, counts in stages.items()
        for died, count in zip(("no", "yes"), counts, strict=True)
        for _ in range(count)
    ]
    frame = pd.DataFrame(rows, columns=["stage", "died"])
    return frame.assign(
        metastatic=np.where(frame.stage == "IV", "yes", "no"),
        sex=np.where(frame.index // 3 % 2, "f", "m"),
        site=frame.index % 3,
    )


def test_related_columns(deploy):
    frame = staged(STAGES)
    sites = deploy(as_files(frame), RULES)
    if sites.has_approvals:
        assert found(sites, **STAGED) == (
            "One table can give away a small count that another hides: 'stage' is closely related "
            "to 'metastatic'. The count may be this site's or another's.\n"
        )
        return
    result = sites.run(**STAGED)
    stage, metastatic, sex = result.rows
    assert set(stage.counts) == {None}
    # It hides nothing itself, and the row that it would undo is gone.
    assert np.array_equal(metastatic.counts, pd.crosstab(frame.metastatic, frame.died))
    assert np.array_equal(sex.counts, pd.crosstab(frame.sex, frame.died))
    assert "'stage'" in sites.log(0, "noticed")[-1]["detail"]

    (notice,) = (notice for notice in result.notices if notice.code == "rows-withheld-whole")
    assert notice.values == {"columns": ["stage"]}
    assert not any(sites.run(**STAGED | {"columns": ["stage", "sex"]}).rows[0].counts)


@pytest.mark.slow
@pytest.mark.parametrize("order", [("stage", "metastatic"), ("metastatic", "stage")])
def test_related_columns_in_two_studies(deploy, order):
    sites = deploy(as_files(staged(STAGES)), RULES)
    first, second = (STAGED | {"columns": [name]} for name in order)
    (before,) = sites.run(**first).rows
    assert any(before.counts)
    if sites.has_approvals:
        assert f"{order[1]!r} is closely related to {order[0]!r} in a study" in found(
            sites, **second
        )
        return
    assert not any(sites.run(**second).rows[0].counts)
    assert sites.run(**first).rows[0].counts == before.counts


@pytest.mark.slow
@with_an_operator
def test_an_approval_whose_screen_could_not_name_related_columns_does_not_open_them(deploy):
    sites = deploy(as_files(staged(STAGES)), RULES + "require-approval = true")
    assert any(sites.run(**STAGED).rows[0].counts)
    approvals = sites.log_path(0).with_name("approvals.jsonl")
    approvals.write_text(re.sub(r'"screen": \d', '"screen": 2', approvals.read_text()))
    sites.approving = False
    withheld = sites.run(**STAGED)
    assert not any(withheld.rows[0].counts)
    assert "ask the sites to approve the study" in " ".join(withheld.warnings)
    sites.approving = True
    assert any(sites.run(**STAGED).rows[0].counts)


@pytest.mark.slow
def test_related_columns_do_not_matter_where_nothing_is_hidden(deploy):
    frame = staged(STAGES | {"I": (60, 30), "II": (55, 30), "IV": (30, 31)})
    sites = deploy(as_files(frame), RULES)
    if sites.has_approvals:
        assert found(sites, **STAGED) == ""
    assert np.array_equal(sites.run(**STAGED).rows[0].counts, pd.crosstab(frame.stage, frame.died))


@with_an_operator
def test_an_ordinary_table_1_of_the_heart_data_raises_no_false_alarm(deploy, public_data):
    files = [path.read_text() for path in sorted((public_data / "heart_disease").glob("*.csv"))]
    _, study = read_versioned(ROOT / "examples/heart-table1.toml", (1,))
    sites = deploy(files, RULES)
    cleveland, hungary, switzerland, long_beach = (found(sites, site, **study) for site in range(4))
    assert cleveland == hungary == long_beach == ""
    # Switzerland recorded no cholesterol, and cannot know how many of the others did.
    (line,) = switzerland.splitlines()
    assert line.startswith("This site has no value of 'chol'.")


@with_an_operator
def test_a_group_or_subgroup_that_only_one_site_has(deploy):
    frame = COHORT.assign(region=np.where(COHORT.site == 0, "alps", COHORT.ward))
    sites = deploy(as_files(frame), RULES)
    study = defining(TEST | {"y": "region"}, region=["alps", "east", "north", "west"])
    assert "At this site, 'region' is only ever 'alps'." in found(sites, **study)
    assert found(sites, site=1, **study) == ""
    assert "every record is in the subgroup" in found(sites, **TEST, where="region == alps")
    own = pd.crosstab(FIRST.sex, FIRST.died)
    assert np.array_equal(sites.run(**TEST, where="region == alps").table.counts, own)
