"""A table of one cohort opens the totals that cover a grouped table's hidden counts."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import run_study
from tests.support.findings import found
from tests.support.patients import as_files, by_site
from tests.support.protocols import Federated, only_on

# With its columns pinned, a study needs no approval in a federation either.
RULES = """min-cell = 5
methods = ["exact", "table"]
variables = { stage = ["I", "II", "IV"], died = ["no", "yes"], sex = ["f", "m"] }
"""
STAGES = ["I", "II", "IV"]
# Two patients died in stage II. Its total of 42, less the 40 survivors, would show that.
FRAME = pd.DataFrame({"stage": np.repeat(STAGES * 2, [70, 40, 50, 60, 2, 30])})
FRAME["died"] = np.repeat(["no", "yes"], [160, 92])
FRAME["sex"] = np.random.default_rng(0).choice(["f", "m"], len(FRAME))
FRAME["site"] = FRAME.index % 3
VARIABLES = {"stage": STAGES, "died": ["no", "yes"], "sex": ["f", "m"]}

WHOLE = {"analysis": "table1", "columns": ["stage"], "variables": VARIABLES}
GROUPED = WHOLE | {"y": "died"}
BOTH = WHOLE | {"analyses": [{"analysis": "table1", "y": "died"}, {"analysis": "table1"}]}

# Ten survivors and four of the dead lack a sodium. Their total of 14 would show the four.
LACKING = FRAME.assign(sodium=np.random.default_rng(1).integers(50, 99, len(FRAME)).astype(float))
LACKING.loc[[*range(10), 162, 165, 168, 169], "sodium"] = np.nan
BANDS = {"high": {"formula": "sodium", "edges": [75]}}
MEAN = {"columns": ["sodium"], "numeric": ["sodium"]}


def by_death_and(second, **first):
    analyses = [{"analysis": "table1", "y": "died"} | first, {"analysis": "table1"} | second]
    return {"analyses": analyses, "variables": VARIABLES | BANDS}


def opens_counts(result):
    return bool(np.array(result.rows[0].bounds)[..., 0].any())


def test_alone_it_needs_no_permission_and_can_be_repeated(deploy):
    sites = deploy(as_files(FRAME), RULES, approving=False)
    for _ in range(2):
        assert sites.run(**WHOLE).rows[0].counts == ((130,), (42,), (80,))
    assert not any("formulas" in entry for entry in sites.log())


def test_it_is_a_second_table_of_its_columns(deploy):
    sites = deploy(as_files(FRAME), RULES, approving=False)
    refusal = sites.outcome(**BOTH)
    assert "the row 'stage' of the Table 1 without groups" in refusal
    assert "keep each column in one Table 1" in refusal
    assert "separate study files" not in refusal
    sites.run(**GROUPED)
    assert sites.unless_approved("be in no other table") in sites.outcome(**WHOLE)


def test_where_subgroups_are_allowed_the_site_withholds_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    assert opens_counts(sites.run(**GROUPED))
    assert not opens_counts(sites.run(**WHOLE))


@pytest.mark.slow
def test_the_grouped_table_gives_way_if_it_comes_second_or_beside_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    grouped, whole = sites.run(**BOTH).results
    assert not (opens_counts(grouped) and opens_counts(whole))
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    assert opens_counts(sites.run(**WHOLE))
    assert not opens_counts(sites.run(**GROUPED))


def test_a_site_that_counts_no_missing_values_refuses_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "count-excluded = false")
    assert "does not allow count-excluded" in sites.outcome(**WHOLE)


@only_on(Federated, because="stock Flower has no approvals")
def test_the_operator_is_told_what_it_opens_and_what_it_undoes(deploy):
    sites = deploy(as_files(FRAME), RULES)
    screen = sites.approval_screen(**WHOLE)
    assert "a Table 1 of 'stage', with the records as one group" in screen
    assert "formula" not in screen
    assert "(all records)" not in screen
    assert found(sites, **WHOLE) == ""
    sites.run(**GROUPED)
    assert "'stage' is in a second table" in found(sites, 1, **WHOLE)


@only_on(Federated, because="stock Flower has no approvals")
def test_the_operator_is_told_that_its_size_shows_a_few_without_a_group(deploy):
    frame = FRAME.assign(died=FRAME.died.mask(FRAME.index == 0))
    sites = deploy(as_files(frame), RULES)
    sites.run(**GROUPED)
    finding = found(sites, **WHOLE | {"columns": ["sex"]})
    assert "this study's Table 1 without groups and the Table 1 by 'died'" in finding
    assert "for lack of 'died'" in finding


@pytest.mark.parametrize(
    "second",
    [
        {"columns": ["stage"]},
        {"y": "sex", "columns": ["stage"]},
        {"y": "stage", "columns": ["sex"]},
    ],
    ids=["no groups", "other groups", "as groups"],
)
def test_without_a_policy_too_a_row_that_hides_a_cell_gives_way(second):
    grouped, other = run_study(by_site(FRAME), **by_death_and(second, columns=["stage"])).results
    assert not opens_counts(grouped)
    assert "another analysis of the study opens" in " ".join(grouped.warnings)
    assert opens_counts(other)


@pytest.mark.parametrize(
    "second",
    [MEAN, {"y": "sex", "columns": ["high"]}],
    ids=["its mean", "its bands"],
)
def test_and_so_does_a_mean_that_hides_its_missing_values(second):
    grouped, _ = run_study(by_site(LACKING), **by_death_and(second, **MEAN)).results
    assert grouped.rows[0].n == (None, None)
    assert grouped.rows[0].missing_by_group == (None, None)


def test_a_mean_gives_way_to_a_test_of_its_bands_only_if_it_hides_something():
    study = by_death_and({"analysis": "test", "x": "high", "y": "sex"}, **MEAN) | {"min_cell": 5}
    grouped, tested = run_study(by_site(LACKING), **study).results
    assert tested.n == LACKING.sodium.count()
    assert grouped.rows[0].missing_by_group == (None, None)
    grouped, _ = run_study(by_site(LACKING), **study, where="sodium is present").results
    assert grouped.rows[0].n == tuple(LACKING.groupby("died").sodium.count())


@pytest.mark.parametrize("second", [MEAN, {"analysis": "test", "x": "high", "y": "sex"}])
def test_a_clipped_mean_gives_way_only_if_it_hides_a_count(second):
    study = by_death_and(second, **MEAN)
    study["variables"] |= {"sodium": {"range": [55, 95], "outside": "clip"}}
    (row,) = run_study(by_site(LACKING), **study).results[0].rows
    assert row.missing_by_group == (None, None)
    complete = LACKING.dropna()
    (row,) = run_study(by_site(complete), **study).results[0].rows
    means = complete.sodium.clip(55, 95).groupby(complete.died).mean()
    # Rounding is to about a 32nd of the SD, or to the values' spacing.
    assert row.mean == pytest.approx(tuple(means), abs=1)


def test_rows_that_hide_nothing_stay():
    study = by_death_and({"columns": ["sex"]}, columns=["sex"])
    grouped, _ = run_study(by_site(FRAME), **study).results
    assert np.array_equal(grouped.rows[0].counts, pd.crosstab(FRAME.sex, FRAME.died))


@pytest.mark.parametrize(
    "second",
    [
        {"medians": ["sodium"]},
        {"y": "sex", "medians": ["sodium"]},
        MEAN,
        {"y": "high", "columns": ["sex"]},
        {"y": "sex", "numeric": ["ratio"], "columns": ["ratio"]},
        {"analysis": "test", "x": "high", "y": "sex"},
    ],
)
def test_medians_that_hide_a_count_give_way_if_the_column_is_totalled_again(second):
    study = by_death_and(second, medians=["sodium"])
    study["variables"] |= {"ratio": {"formula": "sodium / weight"}}
    table = run_study(by_site(LACKING.assign(weight=70 + LACKING.index % 9)), **study).results[0]
    (row,) = table.rows
    assert (row.median, row.missing_bounds) == ((None, None), None)
    assert "rows-totalled-again" in {notice.code for notice in table.notices}


@pytest.mark.slow
def test_medians_that_hide_nothing_stand_beside_a_test_of_their_bands(deploy):
    study = by_death_and({"analysis": "test", "x": "high", "y": "sex"}, medians=["sodium"])
    frame = LACKING.assign(sodium=LACKING.sodium.mask(LACKING.index == 200))
    sites = deploy(as_files(frame), 'min-cell = 5\nmethods = ["exact", "table"]\nsubgroups = true')
    (row,) = sites.run(**study).results[0].rows
    assert row.missing_by_group == (10, 5)
    assert row.median == tuple(frame.groupby("died").sodium.median())


@pytest.mark.slow
def test_both_ways_out_work_and_give_no_small_count():
    study = by_death_and({"medians": ["sodium"]}, medians=["sodium"])
    (row,) = run_study(by_site(LACKING), **study | {"analyses": study["analyses"][:1]}).rows
    assert row.missing_bounds == ((10, 10), (1, 4))
    assert row.overall_median == LACKING.sodium.median()
    for result in run_study(by_site(LACKING), **study, where="sodium is present").results:
        assert result.rows[0].missing == 0


@only_on(Federated, because="stock Flower has no approvals")
def test_across_studies_the_operator_is_told_which_missing_values_come_out(deploy):
    sites = deploy(as_files(LACKING), RULES)
    whole = WHOLE | MEAN
    sites.run(**whole | {"y": "died"})
    fact = "subtraction gives how many lack it where 'died' is 'yes' (3 at this site)"
    assert fact in found(sites, **whole)


@pytest.mark.slow
def test_curves_by_a_row_with_a_missing_value_are_refused_with_advice_that_works():
    frame = FRAME.assign(stage=FRAME.stage.mask(FRAME.index == 0), days=FRAME.index % 50 + 1)
    curves = {"analysis": "survival", "time": "days", "y": "died", "x": "stage", "times": [25]}

    def curves_beside(row, **settings):
        analyses = [{"analysis": "table1", "y": "sex", "columns": [row]}, curves]
        study = {"analyses": analyses, "variables": VARIABLES} | settings
        return run_study(by_site(frame.assign(odd=frame.index % 2)), **study).results[1]

    reason = curves_beside("stage").reason
    assert '"stage is present"' in reason
    assert "take whichever of 'days', 'died', 'stage' it has" in reason
    assert curves_beside("stage", where="stage is present").n == frame.stage.count()
    assert curves_beside("odd").n == frame.stage.count()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"columns": ["ratio"], "numeric": ["ratio"]}, {"medians": ["sodium"]}),
        (MEAN, {"analysis": "test", "x": "high_ratio", "y": "sex"}),
        ({"columns": ["low"]}, {"analysis": "test", "x": "high", "y": "sex"}),
    ],
)
def test_one_shared_column_is_enough_for_a_row_to_give_way(first, second):
    study = by_death_and(second, **first)
    study["variables"] |= {
        "ratio": {"formula": "sodium / weight"},
        "high_ratio": {"formula": "sodium / weight", "edges": [1]},
        "low": {"formula": "sodium", "edges": [65]},
    }
    table = run_study(by_site(LACKING.assign(weight=70 + LACKING.index % 9)), **study).results[0]
    assert table.rows[0].missing_by_group == (None, None)
    assert "rows-totalled-again" in {notice.code for notice in table.notices}
