"""Two answers that hide a table's counts differently, or count its covers again."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.findings import found
from tests.support.patients import as_files
from tests.support.protocols import Federated, Stock, only_on

RULES = 'min-cell = 5\nmethods = ["exact", "table"]\n'
STAGES = ["I", "II", "IV"]
VARIABLES = {
    "died": ["no", "yes"],
    "sex": ["f", "m"],
    "stage": STAGES,
    "metastatic": ["no", "yes"],
    "early": ["no", "yes"],
}
REORDERED = {"stage": ["IV", "II", "I"]}
RENAMED = {"stage": {"levels": ["a", "b", "c"], "aliases": {"IV": "a", "II": "b", "I": "c"}}}

without_an_operator = only_on(Stock, because="an operator is told instead")
slow = pytest.mark.slow


def cohort(deaths, survivors=(70, 40, 50)):
    """Patients by stage, dealt to three sites in turn."""
    frame = pd.DataFrame({"stage": np.repeat(STAGES * 2, [*survivors, *deaths])})
    frame["died"] = np.repeat(["no", "yes"], [sum(survivors), sum(deaths)])
    frame["site"] = frame.index % 3
    frame["sex"] = np.random.default_rng(0).choice(["f", "m"], len(frame))
    frame["metastatic"] = np.where(frame.stage == "IV", "yes", "no")
    frame["early"] = np.where(frame.stage == "I", "yes", "no")
    return frame


# Two patients died in stage II.
HIDING = cohort((60, 2, 30))
# Six did, which is two at each site.
PLAIN = cohort((60, 6, 30))


def declared(columns, others):
    return {name: VARIABLES[name] for name in (*columns, "died")} | others


def table1(*columns, **others):
    variables = declared(columns, others)
    return {"analysis": "table1", "y": "died", "columns": list(columns), "variables": variables}


def by_death(x, method="table", **others):
    return {"x": x, "y": "died", "min_cell": 5, "method": method} | {
        "variables": declared([x], others)
    }


def screen(*columns, **settings):
    return table1(*columns) | {"analysis": "select", "min_cell": 5} | settings


def shown(result):
    """Say of each row of a Table 1 whether any count of it is opened."""
    return [bool(np.array(row.bounds)[..., 0].any()) for row in result.rows]


def codes(result):
    return {notice.code for notice in result.notices}


def pvalue(frame, column):
    return chi2_contingency(pd.crosstab(frame[column], frame.died), correction=False).pvalue


@pytest.mark.parametrize("order", [REORDERED, pytest.param(RENAMED, marks=slow)])
def test_another_order_of_levels_would_open_the_first_ones_cover(deploy, order):
    sites = deploy(as_files(HIDING), RULES)
    (first,) = sites.run(**table1("stage")).rows
    assert [bounds[1] for bounds in first.bounds] == [(60, 60), (1, 4), (28, 31)]
    if sites.has_approvals:
        # The first site has neither of the two deaths.
        for site in sites.numbers:
            assert "'stage' in another order" in found(sites, site, **table1("stage", **order))
        assert found(sites, **table1("stage", "sex")) == ""
        return
    second = sites.run(**table1("stage", "sex", **order))
    assert shown(second) == [False, True]
    assert "rows-withheld-whole" in codes(second)
    assert sites.run(**table1("sex", "stage")).rows[1].bounds == first.bounds


@only_on(Federated, because="stock Flower has no approvals")
def test_another_order_than_that_of_a_study_that_is_only_approved(deploy):
    sites = deploy(as_files(PLAIN), RULES)
    terms = sites.consortium.analyst().terms(study_from(RawSettings(None, by_death("stage"))))
    sites.consortium.sites["Site0"].approvals.approve(terms, days=1)
    assert "'stage' in another order" in found(sites, **by_death("stage", **REORDERED))


@without_an_operator
@pytest.mark.parametrize("method", ["table", pytest.param("exact", marks=slow)])
def test_another_order_would_merge_other_rows_of_a_test(deploy, method):
    sites = deploy(as_files(HIDING), RULES)
    assert sites.run(**by_death("stage", method)).marginals[0].totals == (130, None, None)
    second = sites.run(**by_death("stage", method, **REORDERED))
    assert (second.n, second.pvalue_method) == (0, "withheld")
    assert "test-withheld-whole" in codes(second)


@slow
@without_an_operator
def test_a_transposed_test_would_merge_other_rows(deploy):
    frame = HIDING.assign(arm=np.where(HIDING.died == "yes", "c", np.array(["a", "b"] * 126)))
    sites = deploy(as_files(frame), RULES + "subgroups = true")
    study = {"min_cell": 5, "variables": {"stage": STAGES, "arm": ["a", "b", "c"]}}
    assert sites.run(x="stage", y="arm", **study).n == 252
    assert sites.run(x="arm", y="stage", **study).n == 0


@slow
@without_an_operator
def test_another_order_of_a_table_that_hides_nothing(deploy):
    sites = deploy(as_files(PLAIN), RULES)
    (first,) = sites.run(**table1("stage")).rows
    (second,) = sites.run(**table1("stage", **REORDERED)).rows
    assert second.counts == first.counts[::-1]


@slow
@without_an_operator
@pytest.mark.parametrize(
    "change",
    [
        {"stage": ["I", "II", "III", "IV"]},
        {"stage": {"levels": ["c", "b", "a"], "aliases": {"IV": "a", "II": "b", "I": "c"}}},
        {"died": ["yes", "no"]},
    ],
    ids=["an empty level", "other names", "another order of the groups"],
)
def test_changes_that_hide_the_same_cells(deploy, change):
    def opened(result):
        return {each for bounds in result.rows[0].bounds for each in bounds} - {(0, 0)}

    sites = deploy(as_files(HIDING), RULES)
    first = sites.run(**table1("stage"))
    assert opened(sites.run(**table1("stage", **change))) == opened(first)


@slow
@without_an_operator
@pytest.mark.parametrize(
    "change",
    [
        {"stage": {"levels": ["I", "II"], "missing": ["IV"]}},
        {"died": {"levels": ["no", "yes"], "aliases": {"unknown": "no"}}},
    ],
    ids=["the cover as missing", "merged groups"],
)
def test_another_definition_of_the_same_table_is_refused(deploy, change):
    frame = HIDING.assign(died=np.where(HIDING.index < 30, "unknown", HIDING.died))
    sites = deploy(as_files(frame), RULES + "subgroups = true")
    groups = {"died": ["no", "yes", "unknown"]}
    sites.run(**table1("stage", **groups))
    assert "an earlier study's definition" in sites.outcome(**table1("stage", **groups | change))


@slow
@without_an_operator
def test_a_pinned_formula_that_reverses_the_levels(deploy):
    backwards = {"formula": "'a' if stage == 'IV' else 'b' if stage == 'II' else 'c'"}
    backwards["levels"] = ["a", "b", "c"]
    pins = f"[variables]\nstage = {STAGES}\n[variables.backwards]\n"
    pins += "".join(f"{key} = {value!r}\n" for key, value in backwards.items())
    sites = deploy(as_files(HIDING), f"{RULES}subgroups = true\n{pins}")
    assert shown(sites.run(**table1("stage"))) == [True]
    second = table1("stage", backwards=backwards) | {"columns": ["backwards"]}
    assert shown(sites.run(**second)) == [False]


@slow
@without_an_operator
def test_one_of_two_close_means_is_given_once_both_were_withheld(deploy):
    frame = PLAIN.assign(ward=np.random.default_rng(2).uniform(1, 30, len(PLAIN)).round(1))
    frame["stay"] = frame.ward + 17 * (frame.index == 3)
    sites = deploy(as_files(frame), RULES)

    def means(*columns):
        study = table1() | {"columns": list(columns), "numeric": list(columns)}
        return [row.mean[0] is not None for row in sites.run(**study).rows]

    assert means("ward", "stay") == [False, False]
    assert means("ward") == [True]
    assert means("stay") == [False]
    assert means("ward", "stay") == [False, False]


def answer_as_the_last_release_did(sites, study):
    """Leave the log's entry and the approval of a Table 1 whose rows were merged."""
    entry = {"plan": "old", "node": 0, "sites": [], "min_cell": 5}
    entry["columns"] = [*study["columns"], "died"]
    entry["checked"] = [[column, "died"] for column in study["columns"]]
    terms = None
    if sites.has_approvals:
        terms = sites.consortium.analyst().terms(study_from(RawSettings(None, dict(study))))
        entry["plan"] = terms.plan.digest
    for site in sites.numbers:
        Journal(sites.log_path(site)).append(run=1, event="answered", **entry)
        if terms:
            until = (datetime.now(UTC) + timedelta(days=1)).isoformat()
            approvals = sites.consortium.sites[sites.label(site)].approvals
            approvals._append("approved", terms, until=until, screen=2)


def test_a_table_1_that_the_last_release_answered_with_merged_rows(deploy):
    """It merged the stages I and II as (110, 62). Less the 60 that are open today, that is 2."""
    study = table1("stage", "sex", stage=["IV", "II", "I"])
    sites = deploy(as_files(HIDING), RULES, approving=False)
    answer_as_the_last_release_did(sites, study)
    for _ in range(2):
        result = sites.run(**study)
        assert shown(result) == [False, True]
        assert np.array_equal(result.rows[1].counts, pd.crosstab(HIDING.sex, HIDING.died))
    if sites.has_approvals:
        assert "an earlier release's merged rows" in found(sites, **study)
        sites.approving = True
        assert shown(sites.run(**study)) == [True, True]


@without_an_operator
def test_related_rows_are_opened_if_no_pooled_count_is_small(deploy):
    result = deploy(as_files(PLAIN), RULES).run(**table1("stage", "metastatic", "early"))
    for row in result.rows:
        assert np.array_equal(row.counts, pd.crosstab(PLAIN[row.name], PLAIN.died))


@without_an_operator
def test_the_relative_of_a_withheld_row_is_given_then_and_later(deploy):
    sites = deploy(as_files(HIDING), RULES)
    assert shown(sites.run(**table1("stage", "metastatic"))) == [False, True]
    assert shown(sites.run(**table1("metastatic"))) == [True]
    assert shown(sites.run(**table1("stage"))) == [False]


@slow
@without_an_operator
def test_two_relatives_that_leave_only_the_small_count(deploy):
    sites = deploy(as_files(HIDING), RULES)
    result = sites.run(**table1("stage", "metastatic", "early", "sex"))
    assert shown(result) == [False, False, False, True]


@slow
@without_an_operator
@pytest.mark.parametrize(("frame", "is_shown"), [(PLAIN, True), (HIDING, False)])
def test_a_relative_that_is_added_to_an_earlier_table_1(deploy, frame, is_shown):
    sites = deploy(as_files(frame), RULES)
    assert shown(sites.run(**table1("stage"))) == [True]
    assert shown(sites.run(**table1("stage", "metastatic"))) == [is_shown] * 2


@without_an_operator
def test_a_small_count_at_a_site_that_is_too_small_to_see_the_relation(deploy):
    frame = HIDING.assign(site=HIDING.index % 2)
    frame.loc[(frame.stage == "II") & (frame.died == "yes"), "site"] = 2
    sites = deploy(as_files(frame), RULES)
    assert shown(sites.run(**table1("stage"))) == [True]
    assert shown(sites.run(**table1("metastatic"))) == [False]


@pytest.mark.parametrize("method", ["table", pytest.param("exact", marks=slow)])
def test_a_test_after_that_of_a_related_column(deploy, method):
    sites = deploy(as_files(HIDING), RULES)
    assert sites.run(**by_death("stage", method)).n == 252
    if sites.has_approvals:
        assert "closely related" in found(sites, 1, **by_death("metastatic", method))
        return
    assert sites.run(**by_death("metastatic", method)).n == 0
    assert sites.run(**by_death("sex", method)).n == 252
    assert sites.run(**by_death("stage", method)).n == 252


@slow
@without_an_operator
@pytest.mark.parametrize("first", [by_death("metastatic"), table1("metastatic")])
def test_a_test_after_an_answer_that_opened_its_cover(deploy, first):
    sites = deploy(as_files(HIDING), RULES)
    sites.run(**first)
    assert sites.run(**by_death("stage")).n == 0


@without_an_operator
@pytest.mark.parametrize("method", ["exact", pytest.param("table", marks=slow)])
def test_related_columns_in_one_screen(deploy, method):
    study = screen("stage", "metastatic", "sex", method=method)
    tests = {each.name: each for each in deploy(as_files(HIDING), RULES).run(**study).findings}
    assert (tests["stage"].n, tests["stage"].pvalue_method) == (0, "withheld")
    for column in ("metastatic", "sex"):
        assert tests[column].n == 252
    for finding in deploy(as_files(PLAIN), RULES).run(**study).findings:
        assert finding.pvalue == pytest.approx(pvalue(PLAIN, finding.name), abs=1e-3)


@slow
def test_a_federation_that_runs_on_its_policy_alone(deploy):
    pins = "".join(f"{name} = {levels}\n" for name, levels in VARIABLES.items())
    rules = f"{RULES}require-approval = false\n[variables]\n{pins}"
    sites = deploy(as_files(HIDING), rules, approving=False)
    assert sites.run(**by_death("stage")).n == 252
    assert sites.run(**by_death("metastatic")).n == 0
