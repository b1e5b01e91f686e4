"""The ranges that hide a model's counts pin no small count, and cost its p-values little."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import statsmodels.formula.api as smf

from fedchi2_flwr import result_from_json, run_study
from fedchi2_flwr.inference import wald
from fedchi2_flwr.releases.summands.model import dealing, hidden_size, model_fit
from tests.support.models import dealt, patients

LEVELS = {"died": [0, 1], "sex": [0, 1], "ward": [0, 1, 2]}
TABLE1 = {"analysis": "table1", "y": "died", "columns": ["sex"]}


def records(n=303, seed=0):
    frame = patients(n, seed).astype(dict.fromkeys(LEVELS, "Int64"))
    return frame.assign(bmi=np.random.default_rng(seed + 1).normal(27, 4, n).round(1))


def model(*columns, **settings):
    numeric = [name for name in columns if name not in LEVELS]
    usual = {"analysis": "regression", "y": "died", "columns": list(columns), "numeric": numeric}
    return usual | settings


def study(sites, *analyses, levels=LEVELS):
    settings = {"min_cell": 5, "variables": levels, "checks": False}
    return run_study(sites, analyses=list(analyses), **settings).results


@pytest.fixture
def first_looks(monkeypatch):
    """What each model's first stage opened to the analyst's process, by the model's terms."""
    looks = {}
    original = model_fit.first_look

    def watched(design, *rest):
        looks[design.model.terms] = yield from original(design, *rest)
        return looks[design.model.terms]

    monkeypatch.setattr(model_fit, "first_look", watched)
    return looks


@pytest.mark.slow
@pytest.mark.parametrize("robust", [False, True])
def test_sites_without_complete_records_do_not_widen_a_linear_model(robust):
    frame = records(50, 1)
    frame.loc[[0, 1], "sex"] = None
    without_lab = records(108, 2).assign(lab=np.nan)
    linear = model("age", "lab", "sex", y="stay", family="linear", robust=robust)
    _, fitted = study(dealt(frame, 4) + dealt(without_lab, 36), TABLE1, linear)
    expected = smf.ols("stay ~ age + lab + sex", frame.astype(float)).fit(
        cov_type="HC1" if robust else "nonrobust", use_t=True
    )
    least, most = fitted.n_bounds
    assert least <= 48 <= most <= least + 16
    assert [own.se for own in fitted.coefficients] == pytest.approx(list(expected.bse), rel=0.001)
    assert fitted.coefficients[1].pvalue == pytest.approx(expected.pvalues["age"], abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "are_bounds"), [(18, True), (303, False)])
def test_a_linear_model_says_when_its_degrees_of_freedom_matter(n, are_bounds, monkeypatch):
    # So few records pass the check on lots in most shuffles, but not in all.
    monkeypatch.setattr(dealing, "os", SimpleNamespace(urandom=bytes))
    frame = records(n, 1)
    frame.loc[[0, 1], "lab"] = None
    linear = {"y": "stay", "family": "linear"}
    _, fitted = study(dealt(frame, 3), model("age", **linear), model("age", "lab", **linear))
    fitted = result_from_json(fitted.to_json())
    assert ("≤" in fitted.to_markdown()) == are_bounds
    assert any("upper bounds" in warning for warning in fitted.warnings) == are_bounds
    assert fitted.pvalues_are_bounds == are_bounds
    expected = smf.ols("stay ~ age + lab", frame.astype(float)).fit()
    assert fitted.coefficients[2].pvalue > 0.99 * expected.pvalues["lab"]


@pytest.mark.slow
def test_a_third_model_does_not_tell_how_few_records_the_second_lacks():
    """With 297 exact records, the third would be 5 from the second, which so would lack just 1."""
    frame = records()
    deaths = frame.index[frame.died == 1]
    frame.loc[deaths[:1], "lab"] = None
    frame.loc[deaths[1:6], "bmi"] = None
    *_, third = study(
        dealt(frame, 3), model("age"), model("age", "lab"), model("age", "lab", "bmi")
    )
    assert third.n is None
    assert third.n_bounds[0] <= 297 <= third.n_bounds[1]


@pytest.mark.slow
def test_a_saturated_model_does_not_tell_how_few_records_a_smaller_one_lacks():
    frame = records()
    deaths = frame.index[frame.died == 1]
    frame.loc[deaths[:1], "sex"] = None
    frame.loc[deaths[1:6], "ward"] = None
    both = model("sex", "ward", interaction="sex:ward")
    _, *fitted = study(dealt(frame, 3), model("age"), model("sex"), both)
    assert [own.obstruction for own in fitted] == ["close_analysis"] * 2


@pytest.mark.slow
def test_the_verdict_is_the_same_for_every_hidden_count():
    """The Table 1 shows that 8 lack a bmi. To be near the row of lab would say that 4 lack that."""
    verdicts = set()
    for lacking in (1, 4):
        frame = records()
        deaths = frame.index[frame.died == 1]
        frame.loc[deaths[:lacking], "lab"] = None
        frame.loc[deaths[:8], "bmi"] = None
        _, fitted = study(dealt(frame, 3), TABLE1 | {"numeric": ["lab", "bmi"]}, model("bmi"))
        verdicts.add(fitted.n)
    assert len(verdicts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lacking", [0, 40])
def test_the_usual_paper_keeps_its_exact_counts(lacking):
    frame = records()
    frame.loc[frame.index[:lacking], "lab"] = None
    described = TABLE1 | {"numeric": ["age", "lab"]}
    models = model("sex"), model("age"), model("sex", "age", "lab")
    _, *fitted = study(dealt(frame, 3), described, *models)
    assert [own.n for own in fitted] == [303, 303, 303 - lacking]


@pytest.mark.slow
def test_a_sum_of_counts_over_their_mean_does_not_give_the_records(first_looks):
    frame = records()
    frame["stay"] = np.random.default_rng(0).poisson(2500, len(frame)).astype(float)
    frame.loc[frame.index[frame.died == 0][:3], "stay"] = None
    counts = model("age", y="stay", family="poisson", numeric=["age", "stay"])
    _, fitted = study(dealt(frame, 3), TABLE1 | {"numeric": ["stay"]}, counts)
    assert (fitted.events, fitted.events_bounds) == (None, None)
    (look,) = first_looks.values()
    assert abs(look.events - frame.stay.sum()) > 18
    expected = smf.poisson("stay ~ age", frame.astype(float)).fit(disp=0)
    assert [own.se for own in fitted.coefficients] == pytest.approx(list(expected.bse), rel=0.002)
    assert fitted.reliable


@pytest.mark.slow
def test_one_record_less_at_one_site_tosses_all_coins_anew(first_looks):
    """If 15 of 16 sites kept their coins, one record less would move the total by 0 to 2."""

    def with_heads(seed, lacking):
        frame = records(160, seed)
        frame.loc[frame.index[: 16 * lacking : 16], "lab"] = None
        study(dealt(frame, 16), TABLE1, model("lab"))
        (look,) = first_looks.values()
        return look.bounds.n[1]

    assert any(with_heads(seed, 1) - with_heads(seed, 2) not in (0, 1, 2) for seed in range(5))


@pytest.mark.parametrize(
    ("column", "obstruction"),
    [("sex", "close_analysis"), pytest.param("lab", None, marks=pytest.mark.slow)],
)
def test_a_number_with_two_values_saturates_a_model(column, obstruction):
    frame = records()
    frame.loc[frame.index[frame.died == 0][:2], column] = None
    described = TABLE1 | {"columns": ["ward"], "numeric": [column]}
    levels = {name: LEVELS[name] for name in ("died", "ward")}
    _, fitted = study(dealt(frame, 3), described, model(column, numeric=[column]), levels=levels)
    assert (fitted.obstruction, fitted.n) == (obstruction, None)


def with_few_values(column, values):
    """Return records of which one sex has only these values in a column."""
    frame = records()
    arm = frame.index[frame.sex == 1]
    frame.loc[arm, column] = None
    frame.loc[arm[: len(values)], column] = values
    return frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "values"), [("lab", [0.1, 0.5, 0.9]), ("ward", [0, 1, 2]), ("ward", [0] * 5 + [1])]
)
def test_a_model_does_not_tell_how_few_of_a_group_have_a_value(column, values):
    frame = with_few_values(column, values)
    described = model(column, analysis="table1", y="sex")
    table, fitted = study(dealt(frame, 3), described, model("age", column))
    assert table.rows[0].missing_bounds[1] == (0, 153)
    assert fitted.n is None
    assert fitted.n_bounds[0] <= frame[column].count() <= fitted.n_bounds[1]


@pytest.mark.slow
def test_a_stratified_test_does_not_tell_how_few_of_a_group_have_a_stratum():
    frame = with_few_values("ward", [0, 1, 2])
    frame["old"] = (frame.age > 60).astype(int)
    described = {"analysis": "table1", "y": "sex", "columns": ["ward"]}
    stratified = {"x": "old", "y": "died", "strata": ["ward"]}
    _, tested = study(dealt(frame, 3), described, stratified, levels=LEVELS | {"old": [0, 1]})
    assert tested.pvalue is not None
    assert tested.n != frame.ward.count()


@pytest.mark.slow
def test_a_small_group_that_lacks_nothing_leaves_a_model_its_counts():
    frame = records()
    frame["sex"] = [1] * 12 + [0] * 291
    frame.loc[:11, "ward"] = [0, 1] * 6
    described = {"analysis": "table1", "y": "sex", "columns": ["ward"]}
    _, fitted = study(dealt(frame, 3), described, model("age", "ward"))
    assert fitted.n == 303


@pytest.mark.slow
def test_a_saturated_model_with_a_few_more_records_than_a_table_1_gives_a_range():
    frame = records()
    frame.loc[[0, 1], "died"] = None
    described = {"analysis": "table1", "y": "died", "columns": ["age"], "numeric": ["age"]}
    table, fitted = study(dealt(frame, 3), described, model("sex", y="stay", family="linear"))
    assert (table.n, fitted.obstruction, fitted.n) == (301, None, None)
    assert fitted.n_bounds[0] <= 303 <= fitted.n_bounds[1]


def test_weights_are_lost_neither_in_the_mean_of_two_models_nor_in_their_difference():
    def factor(site, places):
        own = SimpleNamespace(
            secret=site.to_bytes(32, "big"),
            records=SimpleNamespace(weights=np.ones(10, int)),
            design=SimpleNamespace(model=SimpleNamespace(places=places)),
        )
        return float(hidden_size.weight_of_a_record(own))

    factors = [[factor(site, places) for site in range(500)] for places in ((0, 1), (0, 2))]
    assert np.corrcoef(factors)[0, 1] == pytest.approx(0.5, abs=0.1)


def test_an_f_test_takes_the_largest_p_value_that_fits():
    linear = model("ward", y="stay", family="linear")
    fitted = run_study(dealt(records(), 3), variables={"ward": [0, 1, 2]}, checks=False, **linear)
    tests = (replace(fitted.tests[0], dof=8, statistic=value) for value in (0.3, 0.7, 3))
    for test in wald.with_bounds(replace(fitted, tests=tuple(tests)), (7, 23)).tests:
        largest = scipy.stats.f.sf(test.statistic, 8, range(4, 21)).max()
        assert test.pvalue == pytest.approx(largest)
