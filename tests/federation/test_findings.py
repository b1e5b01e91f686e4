"""An operator can act on what the site found: it is named, said once, and new with the study."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation.approval_screen import FOUND
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.findings import found, shown
from tests.support.measured_patients import PATIENTS
from tests.support.patients import as_files
from tests.support.protocols import Federated, only_on
from tests.support.releases import operate

pytestmark = only_on(Federated, because="stock Flower has no approvals")

RULES = "require-approval = true\nmin-cell = 5\nmethods = ['exact', 'table']\n"
LEVELS = {"arm": ["A", "B"], "sex": ["f", "m"], "stage": [1, 2, 3, 4], "cough": ["no", "yes"]}
TEST = {"x": "cough", "y": "arm", "method": "table"}
MODEL = {"analysis": "regression", "y": "arm", "columns": ["cough", "sex"]}


def cohort():
    """At the first site, one patient lacks `cough`, and two are in stage 4."""
    frame = PATIENTS.assign(cough=np.random.default_rng(3).choice(["no", "yes"], len(PATIENTS)))
    first = frame[frame.site == 0]
    frame.loc[first.index[0], "cough"] = None
    frame.loc[first.index[first.stage == 4][2:], "stage"] = 3
    return as_files(frame)


FILES = cohort()


def paper(*more_columns, analyses=(TEST, MODEL), **variables):
    columns = ["sex", "stage", *more_columns]
    table = {"analysis": "table1", "y": "arm", "columns": columns}
    numeric = {name: {"numeric": True} for name in more_columns}
    variables = LEVELS | numeric | variables
    return {"min_cell": 5, "variables": variables, "analyses": [table, *analyses]}


def approve(sites, study):
    terms = sites.consortium.analyst().terms(study_from(RawSettings(None, study)))
    sites.consortium.sites["Site0"].approvals.approve(terms, days=1)
    return terms


def statements(sites, study, sentence):
    return [each for each in sites.screen_sections(0, **study)[FOUND] if each.sentence is sentence]


def test_one_cause_is_one_line(deploy):
    sites = deploy(FILES, RULES)
    assert found(sites, **paper()) == (
        "The analyst can subtract this study's Table 1 by 'arm' and its analysis of 'cough' by "
        "'arm'. Only 1 of this site's records lies between the two, for lack of 'cough', and could "
        "be shown.\nOther sites may have more records between such answers, or none.\n"
    )
    (close,) = statements(sites, paper(), Sentence.CLOSE_ANSWERS)
    assert any("its model of 'arm'" in detail for detail in close.details)


def test_an_added_column_brings_no_old_finding_back(deploy):
    sites = deploy(FILES, RULES)
    terms = approve(sites, paper())
    assert found(sites, **paper("height")) == (
        f"This study adds nothing to 1 finding(s) that come with {terms.id} anyway.\n"
    )
    (repeats,) = statements(sites, paper("height"), Sentence.NO_NEWS)
    assert "for lack of 'cough'" in repeats.details[0]


def test_merged_levels_are_named_with_the_other_study_and_equations_come_first(deploy):
    sites = deploy(FILES, RULES)
    terms = approve(sites, paper())
    approve(sites, paper("height"))
    merged = paper(stage={"levels": [1, 2, 3], "aliases": {"4": 3}})
    related, close, *_ = found(sites, **merged).splitlines()
    assert f"'stage' is in a second table in a study approved as {terms.id}" in related
    assert "this study's Table 1 row 'stage' by 'arm' and the Table 1 row 'stage'" in close
    assert "Where 'stage' is '3'" in close
    assert "because of how 'stage' is defined" in close
    assert len(statements(sites, merged, Sentence.CLOSE_ANSWERS)) == 1


@pytest.mark.parametrize("why", ["revoked", "answered without an approval", "an analysis dropped"])
def test_a_finding_is_news_unless_an_approval_gives_the_same_answers(deploy, why):
    sites = deploy(FILES, RULES)
    study = paper("height")
    if why == "revoked":
        sites.consortium.sites["Site0"].approvals.revoke(approve(sites, paper()))
    elif why == "an analysis dropped":
        approve(sites, paper())
        study = paper(analyses=[TEST])
    else:
        sites.run(**paper(analyses=[TEST]))
        sites.log_path(0).with_name("approvals.jsonl").unlink()
        study = paper("height", analyses=[TEST])
    assert "for lack of 'cough'" in found(sites, **study)


def test_a_pair_is_news_if_only_one_of_its_tables_was_approved(deploy):
    sites = deploy(FILES, RULES)
    approve(sites, paper(analyses=[]))
    assert statements(sites, paper(analyses=[TEST]), Sentence.CLOSE_ANSWERS)
    assert not statements(sites, paper(analyses=[TEST]), Sentence.NO_NEWS)


def table1(*columns, y="died"):
    levels = LEVELS | {"died": ["no", "yes"], "metastatic": ["no", "yes"]}
    variables = {name: levels.get(name, {"numeric": True}) for name in (*columns, y)}
    study = {"analysis": "table1", "y": y, "columns": list(columns)}
    return study | {"variables": variables, "min_cell": 5}


def staged():
    """At the first site, one patient died in stage 1, and one survivor was in intensive care."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"stage": np.repeat([1, 2, 3, 4] * 2, [120, 100, 90, 90, 1, 60, 69, 70])})
    size = len(frame)
    frame["site"] = (frame.index + 2) % 3
    frame["died"] = np.repeat(["no", "yes"], [400, 200])
    frame["sex"] = rng.choice(["f", "m"], size)
    frame["metastatic"] = np.where(frame.stage == 4, "yes", "no")
    frame["preop"], frame["postop"] = rng.integers(1, 9, size), rng.integers(2, 25, size)
    frame["icu"] = np.where(frame.died == "yes", rng.integers(12, size=size), 0)
    frame.loc[1, "icu"] = 17
    return frame.assign(stay=frame.preop + frame.postop + frame.icu)


def test_an_approved_part_of_an_equation_is_not_said_to_give_it(deploy):
    sites = deploy(as_files(staged()), RULES)
    approve(sites, table1("icu", "preop"))
    text = found(sites, **table1("icu", "preop", "postop", "stay"))
    assert "'icu', 'preop', 'postop', 'stay' add up" in text
    assert "adds nothing" not in text


@pytest.mark.slow
def test_a_count_that_was_small_when_it_was_answered_is_still_guarded(cli, deploy):
    frame = staged()
    sites = deploy(as_files(frame), RULES)
    sites.run(**table1("stage"))
    deaths = frame[(frame.died == "yes") & (frame.stage == 2)].head(6).assign(stage=1, site=0)
    sites.data_path(0).write_text(as_files(pd.concat([frame, deaths]))[0])
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    related = "'metastatic' is closely related to 'stage' in a study answered from data release"
    assert related in found(sites, **table1("metastatic"))
    assert related in found(sites, **table1("metastatic", y="sex"))
    assert found(sites, **table1("sex")) == ""


@pytest.mark.slow
@pytest.mark.parametrize("y", ["arm", "died"])
def test_women_and_men_give_the_cover_of_a_count_that_was_small(cli, deploy, y):
    frame = staged().assign(arm=np.random.default_rng(2).choice(["A", "B"], 600))
    sites = deploy(as_files(frame), RULES)
    sites.run(**table1("stage"))
    deaths = frame[(frame.died == "yes") & (frame.stage == 2)].head(30).assign(stage=1, site=0)
    sites.data_path(0).write_text(as_files(pd.concat([frame, deaths]))[0])
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    approve(sites, table1("stage", y=y) | {"where": ["sex == f"]})
    text = found(sites, **table1("stage", y=y) | {"where": ["sex == m"]})
    assert "'stage' is in a second table in a study answered from data release" in text


def test_a_relation_with_a_small_count_comes_before_those_with_an_empty_cell(deploy):
    frame = staged()
    rng = np.random.default_rng(2)
    copies = {}
    for pair in range(3):
        frame[f"x{pair}"] = frame[f"y{pair}"] = rng.choice(["no", "yes"], len(frame))
        copies |= {f"x{pair}": ["no", "yes", "unknown"], f"y{pair}": ["no", "yes"]}
    sites = deploy(as_files(frame), RULES)
    approve(sites, table1("stage"))
    study = table1(*copies, "metastatic")
    study["variables"] |= copies
    text = found(sites, **study)
    assert "another hides: 'metastatic' is closely related to 'stage'" in text
    assert "; 1 more (see --details)." in text


@pytest.mark.parametrize("model_is_first", [False, True])
def test_a_model_that_shows_only_who_lacks_a_value_is_one_finding(deploy, model_is_first):
    frame = staged()
    frame.loc[4, "preop"] = None
    sites = deploy(as_files(frame), RULES)
    studies = [table1("preop"), table1("preop") | {"analysis": "regression"}]
    first, second = studies[::-1] if model_is_first else studies
    approve(sites, first)
    text = found(sites, **second)
    assert "Only 1 of this site's records lies between the two, for lack of 'preop'" in text
    assert "One table can give away" not in text


def test_a_model_that_opens_a_hidden_count_is_called_a_model(deploy):
    frame = staged()
    frame.loc[4, "stage"] = None
    sites = deploy(as_files(frame.astype({"stage": "Int64"})), RULES)
    terms = approve(sites, table1("stage"))
    text = found(sites, **table1("stage", y="sex") | {"analysis": "regression"})
    assert (
        f"'stage' is in both a table and a model, counting a study approved as {terms.id}" in text
    )


def test_many_findings_are_cut_to_the_worst_and_a_count_of_the_rest(deploy):
    sites = deploy(FILES, RULES)
    approve(sites, paper())
    study = paper(stage={"levels": [1, 2, 3], "aliases": {"4": 3}}, analyses=[MODEL, TEST])
    findings = sites.screen_sections(0, **study)[FOUND]
    related, worst, *rest = findings
    assert (related.sentence, worst.sentence) == (Sentence.RELATED_COLUMNS, Sentence.CLOSE_ANSWERS)
    findings += [Sentence.EMPTY_COLUMNS(names="'hb'"), Sentence.PARTLY_SEARCHED()]

    height, items = shown(findings)
    assert height <= 8
    assert items[:2] == [related.text, worst.text]
    left_out = len(rest) + 2 - len(items[2:-1])
    assert items[-1] == Sentence.MORE_FINDINGS(points=left_out).text
    _, in_full = shown(findings, details=True)
    assert all(each.text in " ".join(in_full) for each in findings)
