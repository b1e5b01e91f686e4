"""What a policy says about subgroups, strata, scores, Table 1 and the checks on the data."""

import numpy as np
import pytest

from fedchi2_flwr import result_from_json
from tests.data_issues.support import TABLE, codes
from tests.support.federation import levels, pinning, records
from tests.support.patients import as_files, patients
from tests.support.protocols import RESULT, in_both_formats, only_in_format_1, totals_seen

PATIENTS = as_files(patients())
PAIR = {"x": "arm", "y": "died"}
DECLARED = {"arm": ["A", "B"], "died": ["no", "yes"]}
SOME_COLUMNS = 'columns = ["arm", "died", "age"]\n'
TABLE_1 = {
    "analysis": "table1",
    "y": "arm",
    "columns": ["age", "sex", "ward", "bmi"],
    "numeric": ["age", "bmi"],
}

LEVELS = levels((3, 2))
PINS = "\n" + pinning((3, 2))
CLEAN = records(TABLE)
TWO_LEFT_OUT = CLEAN + "r0,\n,c1\n"
CAPITALS = CLEAN.replace("r0", "R0")


@in_both_formats
@pytest.mark.parametrize("rules", [None, 'methods = ["exact", "table"]'])
def test_a_subgroup_needs_a_permission_or_an_approval(deploy, rules):
    sites = deploy(PATIENTS, rules, approving=False)
    outcome = sites.outcome(where="age > 50", **PAIR)
    assert sites.unless_approved("does not allow subgroups") in outcome
    assert sites.log(0, "asked")[0]["where"] == ["age > 50"]


@pytest.mark.parametrize(
    ("pins", "where", "outcome"),
    [
        ("", "sex == f", "does not allow column 'sex'"),
        ("[variables.age]\nedges = [5]", "age > 50", "own definition"),
        ("", "age > 50", RESULT),
    ],
)
def test_a_subgroups_column_is_under_the_policy_and_is_logged(deploy, pins, where, outcome):
    sites = deploy(PATIENTS, SOME_COLUMNS + "subgroups = true\n" + pins)
    assert outcome in sites.outcome(where=where, **PAIR)
    assert sites.log(0, "asked")[0]["where"] == [where]


def test_a_subgroup_cannot_cut_through_a_pinned_level(deploy):
    sites = deploy(PATIENTS, "subgroups = true\n[variables.age]\nedges = [65]")
    study = {"variables": DECLARED | {"age": {"edges": [65]}}, **PAIR}
    assert "only whole levels" in sites.outcome(where="age < 70", **study)
    assert sites.outcome(where="age < 65", **study) == RESULT


def test_a_mark_cannot_part_what_a_pin_joins(deploy):
    records = patients().assign(illness=["hiv"] * 3 + ["flu", "cold", "cough"] * 299)
    illness = {"levels": ["flu", "cold", "cough"], "aliases": {"HIV": "flu"}}
    pin = '[variables.illness]\nlevels = ["flu", "cold", "cough"]\naliases = {HIV = "flu"}'
    study = {"x": "illness", "y": "died", "variables": {"illness": illness}}
    sites = deploy(as_files(records), "subgroups = true\n" + pin, approving=False)
    for mark in ("hiv", "flu"):
        assert sites.unless_approved("only whole levels") in sites.outcome(missing=[mark], **study)
    sites.approving = True
    assert sites.run(missing=["hiv", "flu", "NA"], **study).n == 2 * 299
    study["variables"]["died"] = {"missing": ["hiv"]}
    assert sites.run(**study).n == len(records)

    listing = deploy(as_files(records), 'subgroups = true\nmissing = ["HIV"]\n' + pin)
    assert listing.run(missing=["HIV"], **study).n == 3 * 299


@pytest.mark.parametrize("where", ["age in 30,31,103", "age != 103"])
def test_without_discovery_only_an_approved_subgroup_tells_whether_a_value_exists(deploy, where):
    sites = deploy(PATIENTS, "subgroups = true\ndiscovery = false")
    result = sites.run(where=where, variables=DECLARED, **PAIR)
    assert ("'103'" in " ".join(result.warnings)) == sites.has_approvals


def test_a_small_subgroup_publishes_no_identifier(deploy):
    named = patients().assign(name=[f"person {number}" for number in range(900)])
    sites = deploy(as_files(named), "subgroups = true")
    assert "identifier" in sites.outcome(x="name", y="died", where="bmi == 25.5")


@in_both_formats
def test_strata_show_tables_so_they_need_a_permission_or_an_approval(deploy):
    sites = deploy(PATIENTS, approving=False)
    assert sites.unless_approved("does not allow subgroups") in sites.outcome(strata="sex", **PAIR)


@only_in_format_1
def test_format_1_allows_strata_where_it_allows_tables(deploy):
    assert deploy(PATIENTS, 'methods = ["exact", "table"]').outcome(strata="sex", **PAIR) == RESULT


@pytest.mark.parametrize("rules", ["subgroups = true", 'methods = ["exact", "table"]'])
def test_strata_are_allowed_where_subgroups_or_tables_are(deploy, rules):
    variables = DECLARED | {"sex": ["f", "m"]}
    pins = "".join(f"{name} = {own}\n" for name, own in variables.items())
    sites = deploy(PATIENTS, f"{rules}\n[variables]\n{pins}", approving=False)
    assert sites.outcome(strata="sex", variables=variables, **PAIR) == RESULT


@in_both_formats
def test_chosen_scores_can_pick_out_a_cell_so_a_site_treats_them_as_the_table(deploy):
    sites = deploy([CLEAN] * 3)
    assert sites.run(trend=True, variables=LEVELS).n == 3 * TABLE.sum()
    picking = LEVELS | {"x": {"levels": LEVELS["x"], "scores": [0, 0, 1]}}
    assert "does not allow method 'table'" in sites.outcome(trend=True, variables=picking)


@in_both_formats
@pytest.mark.parametrize(
    ("rules", "outcome"),
    [
        (None, "does not allow method 'table'"),
        ('methods = ["table"]', RESULT),
        ('methods = ["table"]\n[variables.age]\nedges = [50]', "only its own definition"),
        ('methods = ["table"]\n[variables.age]\nnumeric = true', RESULT),
    ],
)
def test_a_table_1_counts_as_the_table(deploy, rules, outcome):
    assert outcome in deploy(PATIENTS, rules).outcome(**TABLE_1)


def test_a_table_1_counts_the_records_left_out(deploy):
    sites = deploy(PATIENTS, 'methods = ["table"]\ncount-excluded = false')
    assert "count-excluded" in sites.outcome(**TABLE_1)


def checks_under(deploy, rules, **options):
    """Return the number of records left out, and whether the coding was checked."""
    lenient = "count-excluded = true\ncheck-coding = true" + PINS
    sites = deploy([TWO_LEFT_OUT, CAPITALS, CLEAN], [lenient, lenient, rules], **options)
    return checks_in(sites.run(variables=LEVELS))


def checks_in(result):
    assert result.n == 3 * TABLE.sum()
    assert result_from_json(result.to_json()) == result
    assert codes(result) in ({"merged-spellings"}, {"coding-unchecked"})
    return result.excluded, codes(result) == {"merged-spellings"}


@pytest.mark.parametrize(
    ("rules", "checks"),
    [
        ("count-excluded = false\ncheck-coding = true", (None, True)),
        ("count-excluded = true\ncheck-coding = false", (2, False)),
        ("count-excluded = false\ncheck-coding = false", (None, False)),
    ],
)
def test_one_sites_policy_withholds_a_check_and_the_study_goes_on(deploy, rules, checks):
    assert checks_under(deploy, rules) == checks


def test_a_check_that_the_policy_does_not_name_needs_an_approval(deploy):
    assert checks_under(deploy, PINS, approving=False) == (None, False)
    assert checks_under(deploy, "count-excluded = true" + PINS, approving=False) == (2, False)
    # Without pins the analyst could count the empty cells anyway, so stock Flower counts them.
    has_approvals = deploy([CLEAN] * 3).has_approvals
    assert checks_under(deploy, "") == (2, has_approvals)


@only_in_format_1
@pytest.mark.parametrize(
    ("rules", "checks"), [(None, (2, True)), ("", (2, False)), (PINS, (None, False))]
)
def test_the_checks_of_a_node_without_a_policy_and_in_format_1(deploy, rules, checks):
    sites = deploy([TWO_LEFT_OUT, CAPITALS, CLEAN], [None, None, rules])
    assert checks_in(sites.run(variables=LEVELS)) == checks


def test_a_withheld_check_leaves_only_random_numbers(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    rules = [None, None, "count-excluded = false\ncheck-coding = false"]
    sites = deploy([TWO_LEFT_OUT, CLEAN, CLEAN], rules)
    for _ in range(2):
        sites.run(variables=LEVELS)
    # Two flags, the records, and for each variable four words a level and its square.
    first, second = (total.plain[-(3 + 21 + 12) :] for total in totals)
    assert np.all(first != second)


@in_both_formats
def test_under_epsilon_a_site_logs_what_it_noticed_and_says_nothing(deploy):
    sites = deploy([CLEAN.replace("r0", "R0", 3), TWO_LEFT_OUT, CLEAN], "total-epsilon = 1")
    result = sites.run(variables=LEVELS, epsilon=1, simulations=99)
    assert result.excluded is None
    assert "merged-spellings" not in codes(result)
    assert sites.log(0, "noticed")


@pytest.mark.parametrize("definition", [{"missing": ["r0"]}, {"aliases": {"r0": ""}}])
def test_a_columns_own_marks_are_under_the_policy(deploy, definition):
    study = {"variables": {"x": definition}}
    sites = deploy([CLEAN] * 3, approving=False)
    assert sites.unless_approved("marks for missing") in sites.outcome(**study)
    assert deploy([CLEAN] * 3, 'missing = ["r0"]').outcome(**study) == RESULT


@pytest.mark.parametrize(
    ("rules", "issues"), [("", {"maybe-missing"}), ("check-coding = false", set())]
)
def test_no_check_shows_a_rare_record_to_which_the_policy_objects(deploy, rules, issues):
    ages = "x,y\n" + "".join(f"{age},c{age % 2}\n" for age in [*range(20, 80)] * 2)
    sites = deploy([ages + "-1,c0\n" * 2, ages, ages], rules)
    result = sites.run(variables={"x": {"edges": [50]}, "y": ["c0", "c1"]})
    assert codes(result) - {"coding-unchecked", "scale-unchecked"} == issues


def test_an_alias_cannot_count_the_records_that_a_site_will_not_count(deploy):
    sites = deploy([TWO_LEFT_OUT] * 3, "count-excluded = false")
    assert "empty cells" in sites.outcome(variables={"y": {"aliases": {"": "c0"}}})
