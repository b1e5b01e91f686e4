"""What Cox's model names when it cannot be fitted, and what it withholds under min_cell."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import regress, survival
from fedchi2_flwr.errors import Fault, InputError, RecordsError
from fedchi2_flwr.results.kinds import result_from_json
from tests.support.cox_models import cox_in_clear, cox_study, followed_up

COHORT = followed_up(200, sites=3)
NUMBERS = {"columns": ["age", "x"], "numeric": ["age", "x"]}
AGE_AND_SEX = {"columns": ["age", "sex"], "numeric": ["age"]}


def sites_of(frame):
    return [own for _, own in frame.groupby("site")]


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"died": COHORT.died * (COHORT.ward < 2)}, {"columns": ["ward"]}, "'ward' never go with"),
        ({"sex": (COHORT.time < 200) * 1}, AGE_AND_SEX, "of 'sex' never.*monotone likelihood"),
        pytest.param(
            {"x": -COHORT.time}, NUMBERS, "of 'x' never.*monotone", marks=pytest.mark.slow
        ),
        ({"x": COHORT.site / 10}, NUMBERS, "no variation in 'x' within any site"),
        ({"x": 3 * COHORT.age + COHORT.site}, NUMBERS, "collinearity.*one of 'age', 'x'"),
        ({"died": 0}, AGE_AND_SEX, "no complete record has the event 'died' = '1'"),
    ],
)
def test_a_model_that_has_no_finite_estimates_is_named(changes, settings, reason):
    with pytest.raises(InputError, match=reason):
        cox_in_clear(COHORT.assign(**changes), **settings)


def test_a_negative_time_is_a_fault_of_the_time_column():
    with pytest.raises(RecordsError, match="negative time") as refusal:
        cox_in_clear(COHORT.assign(time=COHORT.time - 20), **AGE_AND_SEX)
    assert (refusal.value.fault, refusal.value.column) == (Fault.NOT_COUNTS, "time")


def test_regress_does_not_offer_it():
    with pytest.raises(InputError, match="family"):
        regress(sites_of(COHORT), y="died", columns=["sex"], family="cox")


def test_the_time_cannot_be_a_column_too():
    with pytest.raises(InputError, match="names 'time' twice"):
        cox_study(columns=["sex", "time"]).planned()


def test_a_cohort_without_censoring_is_fitted_under_min_cell():
    model = cox_in_clear(COHORT.assign(died=1), min_cell=5, **AGE_AND_SEX)
    assert (model.n, model.events) == (200, 200)


def with_censored_in_a_level(count):
    others = COHORT.index[COHORT.sex == 1][count:]
    return COHORT.assign(died=COHORT.died.mask(COHORT.sex == 1, 0) | COHORT.index.isin(others))


def test_so_is_a_level_with_a_few_censored_records():
    frame = with_censored_in_a_level(2)
    model = cox_in_clear(frame, min_cell=5, **AGE_AND_SEX)
    assert (model.n, model.events) == (200, frame.died.sum())


def test_but_not_if_the_events_share_one_time_so_that_the_model_is_their_table():
    with pytest.raises(InputError, match=r"a level of 'sex' has .* so few records that are cens"):
        cox_in_clear(with_censored_in_a_level(2).assign(time=30), min_cell=5, **AGE_AND_SEX)


@pytest.mark.parametrize(("censored", "min_cell"), [(1, 5), (4, 5), (2, 2)])
def test_a_few_censored_records_in_all_do_not_follow_from_the_counts(censored, min_cell):
    frame = COHORT.assign(died=(COHORT.index >= censored) * 1)
    model = cox_in_clear(frame, min_cell=min_cell, **AGE_AND_SEX)
    assert (model.n, model.events) == (None, None)
    least, most = model.events_bounds
    assert least <= 200 - censored <= most <= model.n_bounds[1]
    assert most - least >= 4
    assert len(model.coefficients) == 2


@pytest.mark.parametrize("time", [0, 7.3])
def test_events_at_one_time_have_no_test_of_proportional_hazards(time):
    model = cox_in_clear(COHORT.assign(time=time), **AGE_AND_SEX)
    assert [test.pvalue for test in model.proportional_hazards] == [None, None]
    assert any("needs events at different times" in warning for warning in model.warnings)


def test_a_level_with_a_few_events_is_refused():
    few = COHORT.index[(COHORT.ward == 2) & (COHORT.died == 1)][:4]
    frame = COHORT.assign(died=COHORT.died * ((COHORT.ward < 2) | COHORT.index.isin(few)))
    with pytest.raises(InputError, match="a level of 'ward' has from 1 to 4 events"):
        cox_in_clear(frame, columns=["ward"], min_cell=5)


@pytest.mark.parametrize(("differing", "site_size"), [(1, 5), (1, 60), (3, 14), (4, 20)])
def test_columns_that_differ_in_a_few_records_are_refused_however_small_their_site(
    differing, site_size
):
    """The others at their site are compared with them, and must not pass for their support."""
    frame = COHORT.assign(site=np.where(COHORT.index < site_size, 9, COHORT.site), x=COHORT.age)
    frame.loc[: differing - 1, ["age", "x", "time", "died"]] = 60, 63, 250, 1
    assert cox_in_clear(frame, **NUMBERS).coefficients
    with pytest.raises(InputError, match="would rest on about 5 records or events"):
        cox_in_clear(frame, min_cell=5, **NUMBERS)


@pytest.mark.parametrize("days", [1e-6, 500])
@pytest.mark.parametrize("site_size", [6, 12, 30])
def test_so_is_a_combination_that_rests_on_two_records_of_a_small_site(site_size, days):
    frame = COHORT.assign(site=np.where(COHORT.index < site_size, 9, COHORT.site))
    frame = frame.assign(time=frame.time // days, x=np.random.default_rng(0).normal(60, 10, 200))
    frame.loc[:1, ["age", "x", "died"]] = 3000, 3000, 1
    with pytest.raises(InputError, match="a combination of coefficients would rest on"):
        cox_in_clear(frame, min_cell=5, **NUMBERS)


def test_so_it_is_if_their_events_are_tied_with_a_third_among_four_at_risk():
    frame = COHORT.assign(site=np.where(COHORT.index < 4, 9, COHORT.site))
    frame["x"] = np.random.default_rng(0).normal(60, 10, 200)
    frame.loc[:3, "time"] = 100
    frame.loc[:3, "died"] = 1, 1, 1, 0
    frame.loc[:1, ["age", "x"]] = 3000
    with pytest.raises(InputError, match="a combination of coefficients would rest on"):
        cox_in_clear(frame, min_cell=5, **NUMBERS)


def test_so_are_columns_that_differ_in_many_records_at_risk_of_just_two_events():
    others = followed_up(300, seed=1).assign(site=9, died=0)
    others["x"] = others.age + np.random.default_rng(0).normal(0, 5, 300)
    others.loc[:1, ["time", "died"]] = 0, 1
    frame = pd.concat([COHORT.assign(x=COHORT.age), others])
    assert cox_in_clear(frame, **NUMBERS).coefficients
    with pytest.raises(InputError, match="would rest on about 5 records or events"):
        cox_in_clear(frame, min_cell=5, **NUMBERS)


def test_a_test_of_proportional_hazards_that_rests_on_one_late_event_is_withheld():
    frame = COHORT.copy()
    frame.loc[:39, ["site", "time", "died"]] = 0, 1e5, 0
    frame.loc[0, "died"] = 1
    assert cox_in_clear(frame, **AGE_AND_SEX).proportional_hazards_overall.pvalue
    model = cox_in_clear(frame, min_cell=5, **AGE_AND_SEX)
    tests = *model.proportional_hazards, model.proportional_hazards_overall
    assert [(test.statistic, test.pvalue) for test in tests] == [(None, None)] * 3
    assert len(model.coefficients) == 2
    assert any("end the follow-up earlier" in warning for warning in model.warnings)

    ended = frame.assign(time=frame.time.clip(upper=1500), died=frame.died * (frame.time <= 1500))
    assert cox_in_clear(ended, min_cell=5, **AGE_AND_SEX).proportional_hazards_overall.pvalue


def test_a_file_with_a_few_rows_of_counts_passes_the_checks():
    cells = pd.MultiIndex.from_product(
        [range(3), [1, 2], [0, 1], [0, 1]], names=["site", "time", "sex", "died"]
    )
    model = cox_in_clear(cells.to_frame(index=False).assign(count=500), columns=["sex"], min_cell=5)
    assert model.coefficients[0].estimate == pytest.approx(0, abs=1e-4)
    assert model.proportional_hazards_overall.pvalue == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_model_that_lacks_a_few_of_the_curves_records_hides_its_counts():
    frame = COHORT.assign(age=COHORT.age.mask(COHORT.index < 2))
    result = survival(sites_of(frame), time="time", y="died", x="sex", min_cell=5, **AGE_AND_SEX)
    model = result.model
    assert (model.n, model.events) == (None, None)
    assert model.n_bounds[0] <= 198 <= model.n_bounds[1]
    alone = cox_in_clear(frame.dropna(), **AGE_AND_SEX)
    for ours, expected in zip(model.coefficients, alone.coefficients, strict=True):
        assert ours.estimate == pytest.approx(expected.estimate, abs=0.01 * expected.se)
        assert ours.se == pytest.approx(expected.se, rel=0.005)
    overall = alone.proportional_hazards_overall
    assert model.proportional_hazards_overall.pvalue == pytest.approx(overall.pvalue, rel=0.01)
    assert result_from_json(result.to_json()).model == model
