"""Each sentence of the approval screen has a test of the behaviour that it describes.

For `Sentence.NAME` that is `test_name` in this file, or the tests that `ELSEWHERE` lists. A promise
is tested by trying to break it, and a risk by making it happen.
"""

import ast
import math
import os
import re
import time
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support import ROOT
from tests.support.consortium import NAMES, OPEN_POLICY, Consortium
from tests.support.federation import pinning
from tests.support.patients import as_files, patients
from tests.support.protocols import RESULT, Federated, totals_seen
from tests.support.releases import operate

HERE = "federation/test_screen_sentences.py"
ANSWERS = "federation/test_screen_answers.py"
COLUMNS = "federation/test_screen_columns.py"
MEDIANS = "analyses/test_table1_medians.py"
NUMBERS = "federation/test_screen_numbers.py"
RISKS = "federation/test_screen_risks.py"
CURVES = "federation/test_screen_curves.py"
ELSEWHERE = {
    "CURVE_SKIPS": [f"{CURVES}::test_a_step_of_a_few_events_is_skipped"],
    "CURVE_TIMES": [f"{CURVES}::test_a_median_and_the_skipped_times_show_peoples_days"],
    "MORE_FINDINGS": [
        "federation/test_findings.py::"
        "test_many_findings_are_cut_to_the_worst_and_a_count_of_the_rest"
    ],
    "MISSING_LEFT_OUT": [f"{HERE}::test_all_records"],
    "RELEASE_MISFIT": [f"{HERE}::test_file_misfit"],
    "SMALL_SUBGROUP": [f"{HERE}::test_subtraction", f"{RISKS}::test_a_subgroup_can_be_one_person"],
    "SUBTRACTION": [f"{HERE}::test_absent_records"],
    "MEANS": [
        "leaks/test_means.py::test_a_lone_value_that_is_far_only_from_its_own_group_can_be_read",
        "leaks/test_means.py::test_a_rare_count_at_a_corner_of_its_steps_can_be_read",
    ],
    "EQUATIONS": [f"{RISKS}::test_a_models_errors_give_a_small_count_of_two_of_its_columns"],
    "DATA_CHECKS": [f"{ANSWERS}::test_the_checks_tell_of_records_outside_the_subgroup"],
    "NOISE_REPEATS": [f"{RISKS}::test_repeats_average_the_noise_away"],
    "THIRD_SITE": [f"{HERE}::test_insider"],
    "COLUMN": [f"{COLUMNS}::test_a_phrase_says_what_is_counted"],
    "ANSWER": [
        f"{ANSWERS}::test_an_answer_opens_only_the_listed_facts",
        f"{NUMBERS}::test_the_facts_in_full_are_those_that_the_result_discloses",
    ],
    "CHECKS_OF_THE_FILE": [f"{ANSWERS}::test_the_checks_tell_of_records_outside_the_subgroup"],
    "COX_REFUSED": [f"{NUMBERS}::test_the_most_events_that_coxs_model_refuses"],
    "MODEL_REFUSED": [f"{NUMBERS}::test_the_largest_count_that_is_withheld"],
    "ASKS": [
        "federation/test_cheating.py::test_a_study_needs_a_listed_analysts_signature",
        "federation/test_cheating.py::test_an_approval_covers_its_own_terms_only",
    ],
    "SUBGROUP": [
        f"{COLUMNS}::test_a_column_that_chooses_the_records",
        "study/test_subgroups.py::test_a_subgroup_equals_pandas",
    ],
    "FORMULA_MISSING": [
        f"{COLUMNS}::test_a_formula_is_missing_where_an_input_is_or_it_is_undefined",
        "site/test_derived.py::test_what_has_no_finite_value_is_missing_and_noted",
    ],
    "UNDECLARED": [
        f"{COLUMNS}::test_a_value_outside_the_categories_can_count_as_missing",
        "study/test_variables.py::test_undeclared_values_stop_the_study_unless_it_drops_them",
        "releases/test_noise.py::test_levels_must_be_declared_and_strangers_are_dropped_in_silence",
    ],
    "LEVELS": [
        f"{ANSWERS}::test_finding_the_levels_opens_no_count_of_them",
        "releases/test_discovery.py::test_discovery_finds_exactly_the_union",
    ],
    "FALLBACK": [
        f"{ANSWERS}::test_a_table_that_turns_out_too_large_opens_only_the_facts_listed_for_that",
        "analyses/test_under_min_cell.py::test_the_release_is_chosen_once_the_levels_are_found",
    ],
    "CHECKS": [
        f"{ANSWERS}::test_the_checks_open_only_the_listed_facts",
        "leaks/test_checks_on_the_data.py::test_coding_check",
        "leaks/test_checks_on_the_data.py::test_no_flag_tells_of_the_one_person_in_a_subgroup",
        "releases/test_scale_check.py::test_neither_a_subgroup_nor_a_formula_moves_what_is_opened",
    ],
    "FAULT": [
        "federation/test_analyses.py::"
        "test_records_that_do_not_fit_stop_the_run_without_naming_their_site"
    ],
    "SITES_LEARN_ANSWER": [
        f"{NUMBERS}::test_the_sites_are_said_to_learn_more_just_when_a_request_tells_them_more",
        "site/test_models_at_sites.py::test_the_screen_names_the_answers_that_requests_carry_to_all",
    ],
    "MASKED": [
        "federation/test_cheating.py::test_uploads_without_one_site_are_random",
        "federation/test_analyses.py::test_the_superlink_sees_no_count",
    ],
    "SMALL_CELLS": [
        f"{NUMBERS}::test_the_largest_count_that_is_withheld",
        "leaks/test_small_cells.py::test_an_integer_programme_pins_no_small_count",
        "leaks/test_pattern_of_rows.py::test_pattern_of_rows",
        "releases/test_suppression.py::test_no_small_count_is_opened_or_follows_by_subtraction",
    ],
    "QUANTILE_SIDES": [f"{MEDIANS}::test_the_screen_says_how_many_records_a_quantile_needs"],
    "QUANTILE_VALUES": [f"{MEDIANS}::test_the_screen_warns_that_a_median_is_somebodys_value"],
    "TREND_WITHHELD": [
        f"{NUMBERS}::test_the_largest_count_that_is_withheld",
        "analyses/test_under_min_cell.py::"
        "test_a_small_crude_count_opens_nothing_that_the_plain_test_withholds",
    ],
    "SMALL_SITE_LEFT_OUT": [
        f"{NUMBERS}::test_the_largest_site_that_is_left_out",
        "analyses/test_under_min_cell.py::test_a_site_with_one_record_does_not_show_its_class",
    ],
    "NOISE": [
        f"{NUMBERS}::test_a_run_spends_the_epsilon_and_delta_that_are_stated",
        f"{NUMBERS}::test_the_noise_in_an_answer_suffices_for_the_stated_epsilon",
        "releases/test_noise.py::test_the_noise_is_at_least_the_analytic_gaussian_mechanisms",
        "releases/test_bounded_table1.py::test_two_tables_1_share_the_budget",
    ],
    "BUDGET": [
        "leaks/test_noisy_table1_at_sites.py::"
        "test_the_whole_table_is_charged_once_until_the_budget_is_spent"
    ],
    "FROZEN": [
        f"{NUMBERS}::test_reruns_use_the_frozen_copy_until_a_refresh_ends_the_approval",
        f"{NUMBERS}::test_reruns_keep_the_frozen_copy_when_the_policy_drops_min_cell",
        "leaks/test_reruns.py::test_rerun",
    ],
    "REFRESH_ENDS": [
        f"{NUMBERS}::test_reruns_use_the_frozen_copy_until_a_refresh_ends_the_approval",
        "site/test_data_releases.py::test_a_refresh_ends_the_approvals_whose_columns_change",
    ],
    "OWN_EXPOSURE": [
        "federation/test_exposure.py::"
        "test_a_newcomer_is_told_that_it_accepts_for_other_columns_too",
        "federation/test_exposure.py::test_a_fifth_site_joins_and_the_study_runs_on_five",
        "federation/test_exposure.py::"
        "test_a_site_that_came_back_is_asked_again_for_each_data_release",
    ],
    "OTHER_CHECKS": [
        "federation/test_exposure.py::test_another_min_cell_runs_once_the_operators_have_been_warned"
    ],
    "TWIN_COLUMNS": [
        "leaks/test_twin_columns.py::test_leaving_a_site_out_on_twin_columns_needs_its_acceptance",
        "leaks/test_twin_columns.py::test_two_studies_that_are_approved_before_either_runs",
        "leaks/test_twin_columns.py::test_a_study_on_other_columns_still_leaves_a_site_out",
    ],
    "EXPOSED_SITES": [
        "federation/test_exposure.py::test_a_fifth_site_joins_and_the_study_runs_on_five",
        "federation/test_exposure.py::test_a_forged_acceptance_counts_for_nothing",
    ],
    "ISOLATED_SITES": [
        "federation/test_exposure.py::"
        "test_the_sites_that_stayed_hear_that_a_join_and_a_leave_expose_them"
    ],
    "NOISY_OWN_COUNTS": [
        "federation/test_exposure.py::test_a_newcomer_accepts_nothing_by_answering_within_its_budget"
    ],
    "BUDGET_LEFT": ["cli/test_site_budget.py::test_the_operator_alone_sees_what_is_spent_and_left"],
    "CLOSE_ANSWERS": ["leaks/test_subtraction.py::test_close_subgroups"],
    "MORE_CLOSE_ANSWERS": [
        "leaks/test_subtraction.py::test_many_close_answers_take_five_sentences"
    ],
    "OTHER_SITES_MAY_ADD": ["federation/test_findings.py::test_one_cause_is_one_line"],
    "NO_NEWS": [
        "federation/test_findings.py::test_an_added_column_brings_no_old_finding_back",
        "federation/test_findings.py::test_a_pair_is_news_if_only_one_of_its_tables_was_approved",
    ],
    "RELATED_COLUMNS": ["leaks/test_subtraction.py::test_related_columns"],
    "PARTLY_SEARCHED": ["leaks/test_equations.py::test_the_screen_says_when_it_searched_in_pieces"],
    "OTHER_ORDER": [
        "leaks/test_vetoes.py::test_another_order_of_levels_would_open_the_first_ones_cover"
    ],
    "MERGED_BEFORE": [
        "leaks/test_vetoes.py::test_a_table_1_that_the_last_release_answered_with_merged_rows"
    ],
    "EMPTY_COLUMNS": ["leaks/test_equations.py::test_a_column_that_only_one_site_records"],
    "UNKNOWN_RECORDS": [
        "leaks/test_subtraction.py::"
        "test_an_old_log_is_filled_in_from_the_approvals_or_else_said_to_lack_the_records"
    ],
    "OWN_GROUP_FOUND": [
        "leaks/test_subtraction.py::test_a_group_or_subgroup_that_only_one_site_has"
    ],
    "OWN_GROUP": [
        f"{NUMBERS}::test_a_group_that_one_site_has_shows_its_counts",
        "leaks/test_subtraction.py::test_a_group_or_subgroup_that_only_one_site_has",
    ],
    "OTHER_QUESTIONS": [
        f"{NUMBERS}::test_other_questions_are_those_on_a_shared_column_whether_answered_or_approved",
        "federation/test_approvals.py::test_the_screen_warns_of_another_approved_study_on_a_column",
    ],
    "LOG_GAP": [
        "federation/test_power_cuts.py::test_a_damaged_spend_does_not_bring_the_budget_back"
    ],
    "FILE_CHANGED": [
        "site/test_data_releases.py::test_a_refresh_ends_the_approvals_whose_columns_change"
    ],
    "REBUILT": ["leaks/test_later_data.py::test_a_rebuilt_site_folder"],
    "ACCEPTED": ["leaks/test_later_data.py::test_a_site_is_told_that_its_acceptance_covers_reruns"],
    "SITES_NARROWED": [
        f"{NUMBERS}::test_a_comparison_narrows_down_the_sites_own_counts",
        "site/test_leaks.py::test_the_stratified_sums_leave_a_thousand_candidates_for_the_sites_tables",
    ],
    "RANGE_STOPS": [
        f"{COLUMNS}::test_a_range_stops_the_run_only_for_a_number_outside_it",
        "site/test_misfits.py::"
        "test_at_real_sites_a_range_names_the_column_and_neither_the_site_nor_the_value",
    ],
    "KEEPER_VERDICTS": [
        f"{RISKS}::test_a_keeper_can_tell_a_count_that_the_analyst_cannot",
        f"{NUMBERS}::test_the_keeper_who_is_said_to_learn_most_gives_the_verdicts",
        "secagg/test_checking.py::test_the_server_with_any_one_keeper_learns_only_which_rows_fail",
        "leaks/test_small_cells.py::test_the_screen_says_what_the_keepers_learn_of_cells",
        "analyses/test_table1_mean_guards.py::"
        "test_the_keepers_learn_of_a_rare_value_only_where_that_decides",
    ],
    "TWO_KEEPERS": ["secagg/test_checking.py::test_two_keepers_together_can_open_every_cell"],
    "NOISE_COLLUDERS": [
        f"{RISKS}::test_one_site_too_many_can_take_away_noise_that_is_needed",
        "releases/test_noise.py::test_the_fewest_honest_finishers_add_all_the_noise_that_a_batch_needs",
    ],
    "UNREADABLE_FILE": [
        "leaks/test_noisy_table1_at_sites.py::test_a_file_that_cannot_be_read_still_stops_the_study"
    ],
    "COLLUDERS": [
        "site/test_leaks.py::test_the_threshold_of_the_complete_graph_is_above_the_colluders"
    ],
    "SETTINGS": [
        "federation/test_approvals.py::test_the_screen_shows_the_analysts_choices",
        "federation/test_cheating.py::test_an_approval_covers_its_own_terms_only",
    ],
    "LATER_STUDIES": [
        "site/test_judging.py::test_under_min_cell_the_sites_must_stay_the_same",
        "site/test_judging.py::test_two_checks_that_withhold_different_rows_are_not_both_answered",
    ],
}

CHECKED = 'min-cell = 5\nmethods = ["exact", "table"]\n'
UNCHECKED = 'methods = ["exact", "table"]\n'
LEVELS = {"died": ["no", "yes"], "sex": ["f", "m"], "arm": ["A", "B"]}
TEST = {"x": "sex", "y": "died", "method": "table", "variables": LEVELS}
CHECKED_TEST = TEST | {"min_cell": 5}
MODEL = {"analysis": "regression", "y": "died", "variables": LEVELS, "min_cell": 5}
COHORT = patients(size=300, sites=3).drop(columns="bmi")
COHORT["weight"] = np.random.default_rng(0).integers(60, 90, len(COHORT))
# One patient is the oldest, and two have a rare condition.
COHORT.loc[0, ["age", "weight"]] = 95, 97
COHORT["hiv"] = np.where(COHORT.index.isin([1, 2]), "yes", "no")
OLDEST = COHORT.loc[0]
TABLES = np.random.default_rng(0).poisson(30, (4, 2, 2))


@cache
def functions_in(path):
    tree = ast.parse((ROOT / "tests" / path).read_text("utf-8"))
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}


def test_every_sentence_has_a_test():
    named_here = {name for name in Sentence.__members__ if f"test_{name.lower()}" in globals()}
    assert named_here | ELSEWHERE.keys() == Sentence.__members__.keys()
    assert all(ELSEWHERE.values())
    listed = [test.split("::") for tests in ELSEWHERE.values() for test in tests]
    assert [name for path, name in listed if name not in functions_in(path)] == []


def test_only_a_named_sentence_makes_a_statement_and_each_is_used():
    files = {path.name: path.read_text("utf-8") for path in (ROOT / "fedchi2_flwr").rglob("*.py")}
    del files["screen_sentences.py"]
    source = "".join(files.values())
    assert not re.search(r"\bStatement\(", source)
    assert set(re.findall(r"\bSentence\.([A-Z_]+)", source)) == Sentence.__members__.keys()


@pytest.mark.parametrize(
    ("example", "most"),
    [
        ("federation-study", 40),
        ("paper", 47),
        ("models", 47),
        ("heart-model", 53),
        ("heart-table1", 49),
    ],
)
def test_the_screen_fits_a_page_and_the_details_only_add_to_it(example, most):
    study = study_from(RawSettings(ROOT / f"examples/{example}.toml", {"min_cell": 5}))
    header = ",".join({column.name for column in study.planned().plan.question.columns})
    sites = Federated(Path("sites"), [f"{header}\n"] * 4, CHECKED).consortium
    sections = approval_screen.sections(sites.sites["Site0"], sites.analyst().terms(study))
    # test_findings.py bounds what a site finds. The command adds three lines of its own.
    sections[approval_screen.FOUND] = [Sentence.FILE_FITS(source="site.csv", records=0)]
    short = list(approval_screen.lines(sections, details=False))
    assert len(short) + 3 <= most
    assert max(map(len, short)) <= 100
    full = iter(approval_screen.lines(sections, details=True))
    assert all(line in full for line in short)


def test_the_flag_for_details_is_named_and_records_the_same_approval(cli):
    Consortium(TABLES)
    short, full = (
        approve(cli, name, *flag) for name, flag in (("Chur", []), ("Davos", ["--details"]))
    )
    assert "add --details" in short
    for detail in ("CheckedStatistic(min_cell = 5", "how many tables did, which can tell it"):
        assert detail in full
        assert detail not in short
    (first,), (second,) = (Journal(Path(name, "approvals.jsonl")).entries() for name in NAMES[2:])
    assert first.keys() == second.keys()
    # Each of the two sites has seen its own file.
    assert {key for key in first if first[key] != second[key]} <= {"time", "until", "seen"}


def approve(cli, name, *options):
    Path("study.toml").write_text('x = "x"\ny = "y"\nmin-cell = 5\n' + pinning((2, 2)))
    return " ".join(cli("site", "approve", name, "study.toml", "--yes", *options).stdout.split())


def sites_of(frame=COHORT, rules=CHECKED):
    return Federated(Path(f"sites{len(list(Path().iterdir()))}"), as_files(frame), rules)


def said(sites, sentence, **study):
    """Return what the first site's screen says in this sentence, which it must have."""
    statements = [each for part in sites.screen_sections(**study).values() for each in part]
    texts = [each.text for each in statements if each.sentence is sentence]
    assert texts
    return " ".join(texts)


def run(sites, sentence, **study):
    """Run a study whose screen has this sentence."""
    said(sites, sentence, **study)
    return sites.run(**study)


def table_1(**columns):
    variables = LEVELS | columns
    return {"analysis": "table1", "y": "arm", "columns": list(columns), "variables": variables}


def sum_of(row):
    return sum(n * mean for n, mean in zip(row.n, row.mean, strict=True))


def crosstab(frame):
    return pd.crosstab(frame.sex, frame.died).to_numpy()


# Who asks, and which columns and records


def test_absent():
    sites = Consortium(TABLES, OPEN_POLICY)
    study = {"participants": NAMES[:3], "method": "table"}
    screen = approval_screen.sections(sites.sites["Chur"], sites.approve(**study))
    assert Sentence.ABSENT(sites="Davos") in screen["Who asks"]
    assert Sentence.ABSENT_RECORDS() in screen[approval_screen.NOT_PROMISED]
    result = sites.run(**study)
    assert np.array_equal(result.table.counts, TABLES[:3].sum(axis=0))
    assert TABLES.sum() - result.n == TABLES[3].sum()


@pytest.mark.slow
def test_absent_records():
    """Sites this small cannot tell a copy of a column from chance, so nobody is asked to accept."""
    frame = patients(size=48).assign(gender=lambda f: f.sex, died30=lambda f: f.died)
    sites = sites_of(frame, UNCHECKED)
    everyone = sites.run(**TEST).table.counts
    variables = {"gender": LEVELS["sex"], "died30": LEVELS["died"]}
    renamed = TEST | {"x": "gender", "y": "died30", "variables": variables}
    three = {"participants": ["Site0", "Site1", "Site2"]}
    said(sites, Sentence.ABSENT_RECORDS, **three, **renamed)
    for site in range(3):
        found = sites.screen_sections(site, **three, **renamed)[approval_screen.FOUND]
        assert Sentence.TWIN_COLUMNS not in [each.sentence for each in found]
    others = sites.run(absent=[3], **renamed).table.counts
    assert np.array_equal(np.subtract(everyone, others), crosstab(frame[frame.site == 3]))


@pytest.mark.slow
def test_column():
    ward = {"levels": ["e", "rest"], "aliases": {"east": "e"}, "missing": ["west"], "other": "rest"}
    weight = {"range": [65, 85], "outside": "clip"}
    study = table_1(ward=ward, weight=weight, old={"formula": "age", "edges": [60]})
    sites = sites_of()
    assert said(sites, Sentence.COLUMN, **study).startswith(
        "'ward': the categories 'e' and 'rest'; 'east' counts as 'e'; 'west' counts as missing; "
        "any other value counts as 'rest'. 'weight': numbers, for their mean and SD; a number "
        "outside 65 to 85 is clipped to that range. 'old': derived from the site's 'age', by the "
        "formula 'age'; the categories '< 60' and '≥ 60'."
    )
    wards, weights, ages = sites.run(**study).rows
    assert np.array_equal(wards.counts, pd.crosstab(COHORT.ward, COHORT.arm)[:2])
    clipped = COHORT.weight.clip(65, 85).groupby(COHORT.arm).mean()
    # The keepers round a mean of clipped numbers.
    assert weights.mean == pytest.approx(clipped.tolist(), abs=0.02)
    assert np.array_equal(ages.counts, pd.crosstab(COHORT.age >= 60, COHORT.arm))


def with_gaps():
    frame = COHORT.copy()
    frame.loc[:19, "sex"] = ""
    frame.loc[20:39, "sex"] = "?"
    frame.loc[40:59, "arm"] = ""
    return frame


def test_all_records():
    sites = sites_of(with_gaps())
    study = CHECKED_TEST | {"missing": ["?"]}
    assert "missing if it is empty, or is '?'" in said(sites, Sentence.ALL_RECORDS, **study)
    result = run(sites, Sentence.MISSING_LEFT_OUT, **study)
    assert np.array_equal(result.table.counts, crosstab(COHORT[40:]))


def test_missing_counted():
    study = table_1(sex=LEVELS["sex"]) | {"missing": ["?"]}
    result = run(sites_of(with_gaps()), Sentence.MISSING_COUNTED, **study)
    assert (result.n, result.rows[0].missing) == (len(COHORT) - 20, 40)


# What the analyst gets


def test_answer(monkeypatch):
    totals = totals_seen(monkeypatch)
    sites = sites_of()
    study = CHECKED_TEST | {"method": "exact", "checks": False}
    assert "the row and column totals; the test statistic." in said(sites, Sentence.ANSWER, **study)
    sites.run(**study)
    table = crosstab(COHORT)
    opened = {int(number) for total in totals for number in (*total.plain, *total.checked)}
    assert opened - {0, 1} == {*table.sum(axis=0), *table.sum(axis=1)}


@pytest.mark.slow
def test_sites_learn_study(monkeypatch):
    requests = []
    begin = Round.__init__

    def watched(self, plan, request, *others, **settings):
        requests.append(request)
        begin(self, plan, request, *others, **settings)

    monkeypatch.setattr(Round, "__init__", watched)
    asked = []
    for frame in (COHORT, COHORT[:200]):
        requests.clear()
        run(sites_of(frame), Sentence.SITES_LEARN_STUDY, **CHECKED_TEST)
        asked.append(set(map(repr, requests)))
    assert asked[0] == asked[1] != set()


@pytest.mark.slow
def test_keepers():
    sites = sites_of(patients(size=300, sites=5))
    named = said(sites, Sentence.KEEPERS, **CHECKED_TEST)
    sites.run(**CHECKED_TEST)
    for site in sites.numbers:
        worked = any(entry["what"].startswith("keeper's") for entry in sites.log(site, "released"))
        assert worked == (sites.label(site) in named)


# What is promised


def with_a_small_cell(count):
    """Return the cohort with so many women who died, all at the other sites than the first."""
    is_in_cell = (COHORT.sex == "f") & (COHORT.died == "yes")
    return pd.concat([COHORT[~is_in_cell], COHORT[is_in_cell & (COHORT.site > 0)].head(count)])


@pytest.mark.parametrize(("count", "is_opened"), [(1, False), (2, True)])
def test_cells_of_one(count, is_opened):
    sites = sites_of(with_a_small_cell(count), CHECKED.replace("5", "2"))
    result = run(sites, Sentence.CELLS_OF_ONE, **TEST, min_cell=2)
    assert math.isnan(result.pvalue) != is_opened


@pytest.mark.slow
def test_model_refused():
    sites = sites_of(with_a_small_cell(4))
    assert "from 1 to 4" in said(sites, Sentence.MODEL_REFUSED, **MODEL, columns=["sex"])
    with pytest.raises(InputError, match="from 1 to 4"):
        sites.run(**MODEL, columns=["sex"])


@pytest.mark.slow
def test_strata_withheld():
    """Sex is the same throughout each ward but the last, which has four records."""
    frame = COHORT.assign(ward=COHORT.sex)
    frame.loc[COHORT.groupby(["sex", "died"]).head(1).index, "ward"] = "mixed"
    study = CHECKED_TEST | {"strata": ["ward"], "method": "exact"}
    study["variables"] = LEVELS | {"ward": ["f", "m", "mixed"]}
    assert math.isnan(run(sites_of(frame), Sentence.STRATA_WITHHELD, **study).pvalue)


# What this site found


def test_file_fits(cli):
    sites = Consortium(TABLES)
    assert f"Chur.csv has {TABLES[2].sum()} records, and fits." in approve(cli, "Chur")
    assert sites.run(min_cell=5).n == TABLES.sum()


@pytest.mark.slow
def test_file_misfit(cli):
    sites = Consortium(TABLES)
    sound = Path("Chur.csv").read_text()
    Path("Chur.csv").write_text(sound + "stranger,c0\n" * 5)
    screen = approve(cli, "Chur")
    assert "The site's file does not fit the study, which will fail" in screen
    with pytest.raises(ProtocolError, match="'x'"):
        sites.run(min_cell=5)

    # Once the records are frozen, it is not enough to mend the file.
    assert cli("site", "refresh", "Chur", "--yes").returncode == 0
    Path("Chur.csv").write_text(sound)
    assert "A change takes effect with a refresh." in approve(cli, "Chur")
    with pytest.raises(ProtocolError, match="'x'"):
        sites.run(min_cell=5)
    assert cli("site", "refresh", "Chur", "--yes").returncode == 0
    assert sites.run(min_cell=5).n == TABLES.sum()


@pytest.mark.slow
def test_not_compared(cli):
    sites = Consortium(TABLES)
    Path("Chur.csv").write_text("x,z\nr0,c0\n")
    assert Sentence.NOT_COMPARED().text in approve(cli, "Chur")
    with pytest.raises(ProtocolError):
        sites.run(min_cell=5)


@pytest.mark.slow
def test_file_issue(cli):
    Consortium(TABLES)
    rows = "".join(f"{row // 2},r{row % 2},c{row // 2 % 2}\n" for row in range(80))
    Path("Chur.csv").write_text(f"patient_id,x,y\n{rows}")
    (setting,) = re.findall(r"put (confirm = \[.*?\]) in", approve(cli, "Chur"))
    with Path("Chur/site.toml").open("a") as settings:
        settings.write(f"{setting}\n")
    assert "confirm" not in approve(cli, "Chur")


@pytest.mark.slow
def test_reading_settings(cli):
    sites = Consortium(TABLES)
    Path("Chur.csv").write_text("x,y,count\nr0,c0,20\nr0,c1,30\nr1,c0,40\nr1,c1,50\n")
    assert "A site sets 'weight' in Chur/site.toml" in approve(cli, "Chur")
    with Path("Chur/site.toml").open("a") as settings:
        settings.write('weight = "count"\n')
    assert sites.run(min_cell=5).n == TABLES.sum() - TABLES[2].sum() + 140


# What is not promised


@pytest.mark.slow
def test_no_check():
    result = run(sites_of(with_a_small_cell(1), UNCHECKED), Sentence.NO_CHECK, **TEST)
    assert result.table.counts[0][1] == 1


def tables_with(rows, columns):
    """Return every 2×2 table with these totals and no empty cell."""
    firsts = range(max(1, rows[0] - columns[1] + 1), min(rows[0], columns[0]))
    return [[[a, rows[0] - a], [columns[0] - a, columns[1] - rows[0] + a]] for a in firsts]


@pytest.mark.slow
def test_small_table():
    result = run(sites_of(), Sentence.SMALL_TABLE, **CHECKED_TEST | {"method": "exact"})
    candidates = tables_with(*(marginal.totals for marginal in result.marginals))
    fitting = [t for t in candidates if abs(stats.chi2_contingency(t)[0] - result.statistic) < 1e-3]
    assert crosstab(COHORT).tolist() in fitting
    assert len(fitting) <= 2


@pytest.mark.slow
def test_chosen_weights():
    ward = {"levels": ["east", "north", "west"], "scores": [0, 0, 1]}
    study = {"x": "ward", "y": "died", "trend": True, "variables": LEVELS | {"ward": ward}}
    result = run(sites_of(rules=UNCHECKED), Sentence.CHOSEN_WEIGHTS, **study)
    (*_, west), (alive, dead) = (marginal.totals for marginal in result.marginals)
    n = alive + dead
    covariance = result.z / math.sqrt(n - 1) * math.sqrt(west * (n - west) * alive * dead)
    cell = (covariance + west * dead) / n
    assert cell == pytest.approx(((COHORT.ward == "west") & (COHORT.died == "yes")).sum())


@pytest.mark.slow
def test_means():
    added = {"formula": "weight + 20 * (hiv == 'yes')", "numeric": True}
    sites = sites_of(COHORT[:120])
    (plain,) = run(sites, Sentence.MEANS, **table_1(weight={"numeric": True})).rows
    (raised,) = run(sites, Sentence.FORMULAS, **table_1(added=added)).rows
    assert round((sum_of(raised) - sum_of(plain)) / 20) == 2


@pytest.mark.slow
def test_formulas():
    """The formula asks for one patient's weight, and the other patients' hide that it does."""
    aimed = {"formula": "age + weight * (age == 95) / 4", "numeric": True}
    sites = sites_of(COHORT[:60])
    (plain,) = sites.run(**table_1(age={"numeric": True})).rows
    (raised,) = run(sites, Sentence.FORMULAS, **table_1(aimed=aimed)).rows
    assert (sum_of(raised) - sum_of(plain)) * 4 == pytest.approx(OLDEST.weight, rel=0.25)


@pytest.mark.slow
def test_unguarded_means():
    frame = COHORT.assign(stay=np.where(COHORT.index == 0, 4120, COHORT.index % 12))
    study = table_1(stay={"numeric": True}) | {"min_cell": 0}
    (row,) = run(sites_of(frame, UNCHECKED), Sentence.UNGUARDED_MEANS, **study).rows
    n, mean, sd = (values["AB".index(OLDEST.arm)] for values in (row.n, row.mean, row.sd))
    assert mean + sd * (n - 1) / math.sqrt(n) == pytest.approx(4120, abs=1)


@pytest.mark.slow
def test_recoded_means():
    study = table_1(hiv={"numeric": True, "aliases": {"no": 0, "yes": 1000}}) | {"min_cell": 0}
    (row,) = run(sites_of(rules=UNCHECKED), Sentence.RECODED_MEANS, **study).rows
    assert sum_of(row) == pytest.approx(2000)


@pytest.mark.slow
def test_equations():
    """A model of one column opens no table, but its estimates and errors leave only one."""
    result = run(sites_of(), Sentence.EQUATIONS, **MODEL, columns=["sex"])
    women = result.coefficients[0]
    odds = math.exp(women.estimate)
    alive = (1 + 1 / odds) / women.se**2
    assert [alive, alive * odds] == pytest.approx(crosstab(COHORT)[0], abs=0.5)


@pytest.mark.slow
def test_model_values():
    """The value is far out, but not so far that the model is refused for resting on it."""
    frame = COHORT.assign(weight=np.where(COHORT.index == 0, 180, COHORT.weight))
    study = MODEL | {"family": "linear", "y": "weight", "columns": ["arm"]}
    result = run(sites_of(frame), Sentence.MODEL_VALUES, **study)
    intercept = result.coefficients[0]
    variance = intercept.se**2 * (COHORT.arm == "A").sum()
    guess = intercept.estimate + math.sqrt((variance - COHORT.weight.var()) * len(COHORT))
    assert guess == pytest.approx(180, rel=0.05)


@pytest.mark.slow
def test_data_checks():
    sites = sites_of(COHORT.assign(sex=COHORT.sex.mask(COHORT.index == 0, "x")))
    said(sites, Sentence.DATA_CHECKS, **CHECKED_TEST)
    assert "'sex'" in sites.outcome(**CHECKED_TEST)
    assert sites_of().outcome(**CHECKED_TEST) == RESULT


@pytest.mark.slow
def test_range_alters():
    sites = sites_of()
    (plain,) = sites.run(**table_1(weight={"numeric": True})).rows
    clipped = table_1(weight={"range": [0, 90], "outside": "clip"})
    (row,) = run(sites, Sentence.RANGE_ALTERS, **clipped).rows
    # The clipped mean is rounded, so the number shows only roughly.
    assert 90 + sum_of(plain) - sum_of(row) == pytest.approx(OLDEST.weight, abs=2)


@pytest.mark.slow
def test_subtraction():
    sites = sites_of()
    everyone = run(sites, Sentence.SUBTRACTION, **CHECKED_TEST)
    others = run(sites, Sentence.SMALL_SUBGROUP, **CHECKED_TEST, where="age < 95")
    difference = np.subtract(everyone.table.counts, others.table.counts)
    cells = product(LEVELS["sex"], LEVELS["died"])
    assert difference.ravel().tolist() == [cell == (OLDEST.sex, OLDEST.died) for cell in cells]


@pytest.mark.slow
def test_shared_column():
    cuts = {"old": {"formula": "age >= 80"}, "older": {"formula": "age >= 80 and age < 95"}}
    study = table_1(**cuts) | {"min_cell": 0}
    old, older = run(sites_of(rules=UNCHECKED), Sentence.SHARED_COLUMN, **study).rows
    assert np.subtract(old.counts[1], older.counts[1]).sum() == 1


@pytest.mark.slow
def test_records_left_out():
    frame = COHORT.assign(sex=COHORT.sex.mask(COHORT.index < 2))
    analyses = [{"analysis": "table1", "columns": ["arm"]}, {"x": "sex"}]
    study = {"y": "died", "analyses": analyses, "variables": LEVELS, "min_cell": 5}
    described, tested = run(sites_of(frame), Sentence.RECORDS_LEFT_OUT, **study).results
    assert described.n - tested.n == 2


@pytest.mark.slow
def test_live_file():
    sites = sites_of(rules=UNCHECKED + "require-approval = true")
    before = run(sites, Sentence.LIVE_FILE, **TEST)
    first = COHORT[COHORT.site == 0]
    sites.data_path(0).write_text(*as_files(pd.concat([first, first[:1]])))
    sites.approving = False
    assert sites.run(**TEST).n == before.n + 1


@pytest.mark.slow
def test_refresh_unasked(cli):
    pins = "".join(f"{name} = {levels}\n" for name, levels in LEVELS.items())
    sites = sites_of(rules=f"{CHECKED}[variables]\n{pins}")
    assert Sentence.REFRESH_ENDS().text not in sites.approval_screen(**CHECKED_TEST)
    before = run(sites, Sentence.REFRESH_UNASKED, **CHECKED_TEST)
    first = COHORT[COHORT.site == 0]
    sites.data_path(0).write_text(*as_files(pd.concat([first, first[:9]])))
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    sites.approving = False
    assert sites.run(**CHECKED_TEST).n == before.n + 9


@pytest.mark.slow
def test_answered_live(cli):
    sites = sites_of(rules=UNCHECKED)
    before = sites.run(**TEST)
    sites.policy_path(0).write_text(sites.policy_path(0).read_text() + "frozen-data = true")
    (study,) = sites.consortium.sites["Site0"].approvals.entries().values()
    warning = Sentence.ANSWERED_LIVE().text
    assert warning not in operate(cli, sites, "approve", study.terms.id, "--yes")[1]

    first = COHORT[COHORT.site == 0]
    sites.data_path(0).write_text(*as_files(pd.concat([first, first[:1]])))
    # The log has whole seconds, and the test may take less than one.
    os.utime(sites.data_path(0), (time.time() + 2,) * 2)
    assert warning in operate(cli, sites, "approve", study.terms.id, "--yes")[1]
    difference = np.subtract(sites.run(**TEST).table.counts, before.table.counts)
    assert difference.sum() == difference.max() == 1


def test_insider():
    sites = sites_of()
    pooled = run(sites, Sentence.INSIDER, **CHECKED_TEST).table.counts
    said(sites, Sentence.THIRD_SITE, **CHECKED_TEST)
    first, second, third = (crosstab(own) for _, own in COHORT.groupby("site"))
    assert np.array_equal(pooled - first, second + third)
    assert np.array_equal(pooled - first - second, third)


def test_made_up_records():
    frame = with_a_small_cell(1)
    assert math.isnan(sites_of(frame).run(**CHECKED_TEST).pvalue)
    made_up = COHORT.groupby(["sex", "died"]).head(7).assign(site=0)
    result = run(sites_of(pd.concat([frame, made_up])), Sentence.MADE_UP_RECORDS, **CHECKED_TEST)
    assert np.array_equal(np.subtract(result.table.counts, 7), crosstab(frame))


@pytest.mark.slow
def test_noisy_small_counts():
    sites = sites_of(with_a_small_cell(2), 'methods = ["table", "private"]')
    study = table_1(sex=LEVELS["sex"]) | {"y": "died", "epsilon": 100}
    (row,) = run(sites, Sentence.NOISY_SMALL_COUNTS, **study).rows
    assert row.counts[0][1] == pytest.approx(2, abs=1)
