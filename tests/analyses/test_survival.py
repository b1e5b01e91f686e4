"""Survival against SciPy, statsmodels and R on the pooled rows, by every way of asking for it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import survdiff

from fedchi2_flwr import InputError, result_from_json, run_study, survival
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.flower import run_config
from tests.support import ROOT

FILES = sorted((ROOT / "examples" / "trial").glob("*.csv"))
STUDY_FILE = ROOT / "examples" / "survival.toml"
SITES = [pd.read_csv(file) for file in FILES]
POOLED = pd.concat([frame.assign(site=site) for site, frame in enumerate(SITES)], ignore_index=True)
CURVES = {"time": "days", "y": "died", "x": "arm"}
LEVELS = {"died": ["no", "yes"], "arm": ["control", "treated"]}
# As `fedchi2 site init` writes it, but for the approvals, which only a federation has.
DEFAULT_POLICY = "min-cell = 5\nmethods = ['exact', 'table']"
# Each site has the same four records, of which the second is censored.
TINY = {"t": [1, 2, 3, 4], "status": [2, 1, 2, 2]}


def in_years(sites):
    """Coarse times make few classes, and so a quick run."""
    return [frame.assign(days=np.ceil(frame.days / 365)) for frame in sites]


def codes(result):
    return {notice.code for notice in result.notices}


def assert_curves_agree(result, pooled=POOLED):
    for curve in result.curves:
        own = pooled[pooled.arm == curve.group]
        sample = stats.CensoredData.right_censored(own.days, own.died == "no")
        estimate = stats.ecdf(sample).sf
        interval = estimate.confidence_interval(result.confidence, method="log-log")
        assert (curve.n, curve.events) == (len(own), sum(own.died == "yes"))
        shown = [place for place, low in enumerate(curve.low) if low is not None]
        assert shown
        for place in shown:
            time = curve.times[place]
            found = curve.survival[place], curve.low[place], curve.high[place]
            expected = [float(f.evaluate(time)) for f in (estimate, interval.low, interval.high)]
            assert found == pytest.approx(expected, abs=3e-4)
            assert curve.at_risk[place] <= sum(own.days >= time) <= curve.at_risk_high[place]


def assert_test_agrees(result, pooled=POOLED):
    strata = pooled.site.to_numpy() if result.stratified_by else None
    died = (pooled.died == "yes").to_numpy()
    statistic, pvalue = survdiff(pooled.days.to_numpy(), died, pooled.arm.to_numpy(), strata=strata)
    assert result.statistic == pytest.approx(statistic, abs=2 * result.statistic_step)
    assert result.pvalue == pytest.approx(pvalue, rel=0.01)


def assert_model_agrees(result, pooled=POOLED):
    columns = np.c_[pooled.arm == "treated", pooled.age].astype(float)
    died = pooled.died == "yes"
    fit = PHReg(pooled.days, columns, died, strata=pooled.site.to_numpy(), ties="efron").fit()
    for found, estimate, se in zip(result.coefficients, fit.params, fit.bse, strict=True):
        assert found.estimate == pytest.approx(estimate, abs=0.01 * se)
        assert found.se == pytest.approx(se, rel=0.005)


class TestNumbers:
    def test_a_curve_on_paper_with_rs_coding_of_the_event(self):
        result = survival([TINY] * 3, time="t", y="status", times=[0.5, 1, 3, 4, 5])
        (curve,) = result.curves
        # 3 of 12 die at time 1, 3 of the 6 left at time 3, and the last 3 at time 4.
        assert curve.survival == pytest.approx([1, 3 / 4, 3 / 8, 0, 0], abs=result.survival_step)
        assert curve.at_risk == (12, 12, 6, 3, 0)
        assert curve.se[1] == pytest.approx(3 / 4 * (3 / (12 * 9)) ** 0.5, rel=1e-3)
        assert (curve.group, curve.events, curve.median) == ("Overall", 9, 3)
        assert (result.event, result.censored, result.pvalue) == ("2", ("1",), None)
        assert not result.warnings
        assert "tied" not in result.precision

    @pytest.mark.slow
    def test_continuous_times_say_what_their_ties_do(self):
        times = np.random.default_rng(0).lognormal(5, 1, (3, 21))
        result = survival([{"t": own, "e": [1] * 21} for own in times], time="t", y="e", outcome=1)
        width = int(re.search(r"less than 1/(\d+) of their size", result.precision)[1])
        median = result.curves[0].median
        assert median == pytest.approx(np.median(times), rel=1 / width)
        assert median == round(median, 1)
        assert "The curves are those of the times so tied" in result.precision
        sites = [{"t": own, "e": [1] * 21, "g": [0, 1, 1] * 7} for own in times]
        compared = survival(sites, time="t", y="e", x="g", outcome=1)
        assert "ties moved the root of χ²" in compared.precision

    @pytest.mark.slow
    def test_round_times_and_the_test_within_sites(self):
        result = survival(SITES, **CURVES, stratify_by_site=True, confidence=0.9)
        assert_curves_agree(result)
        assert_test_agrees(result)
        times = result.curves[0].times
        assert 5 <= len(times) <= 16
        assert not any(time % 50 for time in times)
        assert "log-rank test within sites" in result.to_html()

    @pytest.mark.slow
    def test_the_lung_data_over_their_18_sites(self, public_data):
        lung = pd.read_csv(public_data / "lung.csv").dropna(subset="inst")
        sites = [own for _, own in lung.groupby("inst")]
        shared = {"time": "time", "y": "status", "x": "sex", "min_cell": 5}
        result = survival(
            sites, **shared, times=[90, 180, 365], columns=["age", "sex"], numeric=["age"]
        )
        men, women = result.curves
        # summary(survfit(Surv(time, status == 2) ~ sex, conf.type = "log-log"), times = ...) in R
        assert men.survival == pytest.approx([0.846715, 0.641865, 0.340140], abs=1e-4)
        assert men.low == pytest.approx([0.774666, 0.555412, 0.256214], abs=2e-4)
        assert women.high == pytest.approx([0.969484, 0.903504, 0.635316], abs=2e-4)
        assert (men.median, women.median, result.n, result.event) == (269, 426, 227, "2")
        # These are from statsmodels.
        assert result.statistic == pytest.approx(10.205656, abs=2 * result.statistic_step)
        age, sex = result.coefficients
        assert (age.estimate, age.se) == pytest.approx([0.019205, 0.009873], abs=1e-4)
        assert (sex.estimate, sex.se) == pytest.approx([-0.492352, 0.181563], abs=2e-3)
        assert not [notice for notice in result.notices if not notice.is_quiet]
        within = survival(sites, **shared, stratify_by_site=True)
        assert within.statistic == pytest.approx(8.524467, abs=2 * within.statistic_step)


class TestWaysOfAsking:
    def test_the_command(self, cli):
        (pooled,) = in_years([POOLED])
        pooled.to_csv("all.csv", index=False)
        command = "survival all.csv --site-column site --time days -y died -x arm"
        options = "--times 3,1 --times 2 --json --report r.html"
        result = result_from_json(cli(*command.split(), *options.split()).stdout)
        assert result.curves[0].times == (1, 2, 3)
        assert_curves_agree(result, pooled)
        assert_test_agrees(result, pooled)
        assert "Number at risk" in Path("r.html").read_text("utf-8")

    @pytest.mark.slow
    def test_a_study_file_with_two_dates_and_coxs_model(self, cli):
        printed = cli("run", *FILES, "--study", STUDY_FILE, "--output", "r.json").stdout
        stored = Path("r.json").read_text("utf-8")
        result = result_from_json(stored)
        assert_curves_agree(result)
        assert_model_agrees(result)
        assert json.loads(stored) == result.to_dict()
        assert [each["level"] for each in json.loads(stored)["coefficients"]] == ["treated", None]
        assert "Hazard ratio (95% CI)" in printed
        assert "Test of proportional hazards" in printed
        assert set(result.to_frame().part) == {"curve", "log-rank", "cox", "proportional-hazards"}

    @pytest.mark.parametrize(("times", "expected"), [("90, 30.5", (30.5, 90)), (365, (365,))])
    def test_a_run_config(self, times, expected):
        config = {"data": "sites", "analysis": "survival", **CURVES, "times": times}
        _, given = run_config.settings_of(config, run_id=1)
        (release,) = study_from(given).planned().plan.releases
        assert release.follow_up.times == expected

    def test_a_site_checks_its_file(self, cli):
        with_file = cli("check", FILES[0], "--study", STUDY_FILE)
        assert with_file.returncode == 0, with_file.stderr
        assert "The file fits" in with_file.stdout
        SITES[0].assign(last_seen="2020-01-01").to_csv("wrong.csv", index=False)
        complaint = cli("check", "wrong.csv", "--study", STUDY_FILE).stderr
        assert "wrong.csv: column 'follow_up' has a negative time" in complaint

    @pytest.mark.slow
    def test_deployed_beside_a_table_1_and_a_regression(self, deploy):
        files = [frame.to_csv(index=False) for frame in in_years(SITES)]
        (pooled,) = in_years([POOLED])
        sites = deploy(files, DEFAULT_POLICY)
        if not sites.has_approvals:
            assert "sets `subgroups`" in sites.outcome(analysis="survival", min_cell=5, **CURVES)
            rules = DEFAULT_POLICY.replace("'table'", "'table', 'stratified'")
            sites = deploy(files, f"{rules}\nsubgroups = true")
        model = {"columns": ["arm", "age"], "numeric": ["age"]}
        study = sites.run(
            min_cell=5,
            variables=LEVELS,
            analyses=[
                {"analysis": "table1", "y": "arm", "columns": ["age"], "numeric": ["age"]},
                {"analysis": "regression", "y": "died", **model},
                {"analysis": "survival", **CURVES, **model, "times": [1, 2]},
            ],
        )
        table, regression, result = study.results
        assert table.n == regression.n == result.n == result.model.n == len(pooled)
        assert_curves_agree(result, pooled)
        assert_test_agrees(result, pooled)
        assert_model_agrees(result, pooled)
        assert result_from_json(study.to_json()).to_html() == study.to_html()
        assert set(study.to_frame().analysis) == {"table1", "regression", "survival"}


class TestBadSettings:
    @pytest.mark.parametrize(
        ("settings", "complaint"),
        [
            ({"time": None}, "needs the column of times"),
            ({"x": "died"}, "must be different columns"),
            ({"times": [30, -1]}, "count from 0 and are finite, unlike -1"),
            ({"times": ["nan"]}, "unlike nan"),
            ({"times": [30, 60, 30]}, "has 30 twice"),
            ({"times": range(26)}, "has 26 times, and the limit is 25"),
            ({"times": "30,1y"}, "plain numbers .* unlike '1y'"),
            ({"times": "365,1,095"}, "write 1095 for 1,095"),
            ({"times": [[1, 2], [3, 4]]}, r"times\[0\]: expected float"),
            ({"interaction": "arm:age"}, "needs at least one of `columns`"),
            ({"method": "table"}, "its method is 'exact'"),
            ({"epsilon": 1}, "epsilon does not apply"),
            ({"robust": True}, "robust does not apply"),
            ({"outcome": "dead"}, "has no level 'dead'; it has 'no', 'yes'"),
            ({"x": "age"}, "45 levels, and the limit is 20 curves"),
        ],
    )
    def test_it_is_named(self, settings, complaint):
        with pytest.raises(InputError, match=complaint):
            survival(SITES, **CURVES | settings)

    def test_another_analysis_takes_no_time(self):
        with pytest.raises(InputError, match="time does not apply to analysis 'test'"):
            run_study(SITES, **CURVES)


class TestBadData:
    def test_a_negative_time_stops_the_run_and_the_advice_works(self):
        sites = [TINY, TINY, TINY | {"t": [1, 2, 3, -4]}]
        with pytest.raises(InputError, match="'t' has a negative time") as refusal:
            survival(sites, time="t", y="status")
        condition = re.search(r"t >= 0", str(refusal.value))[0]
        assert survival(sites, time="t", y="status", where=condition).n == 11

    def test_a_missing_time_is_left_out_and_counted(self):
        result = survival([TINY, TINY, TINY | {"t": [1, 2, 3, None]}], time="t", y="status")
        assert "11 (1 left out)" in str(result)

    @pytest.mark.slow
    def test_a_small_count_left_out_is_said_only_of_the_part_that_has_it(self):
        def left_out(column, **settings):
            sites = [SITES[0].assign(**{column: SITES[0][column].shift(2)}), *SITES[1:]]
            return survival(in_years(sites), **CURVES, times=[1], min_cell=5, **settings)

        assert "298 (<5 left out)" in str(left_out("days"))
        beside_a_model = left_out("age", columns=["arm"], numeric=["age"])
        assert (beside_a_model.n, beside_a_model.excluded) == (300, None)
        assert "<5 left out" not in str(beside_a_model)
        assert beside_a_model.model.n_bounds[0] <= 298 <= beside_a_model.model.n_bounds[1] <= 300

    def test_three_levels_need_the_event_named(self):
        sites = [TINY | {"status": [0, 1, 2, 2]}] * 3
        with pytest.raises(InputError, match="'status' has '0', '1', '2'"):
            survival(sites, time="t", y="status")
        result = survival(sites, time="t", y="status", outcome=1)
        assert (result.curves[0].events, result.censored) == (3, ("0", "2"))
        assert "several-levels-censored" in codes(result)

    def test_one_level_is_not_taken_for_the_event(self):
        sites = [TINY | {"status": [1] * 4}] * 3
        with pytest.raises(InputError, match="'status' has '1'"):
            survival(sites, time="t", y="status")
        assert survival(sites, time="t", y="status", outcome=1).curves[0].events == 12

    @pytest.mark.parametrize(
        ("y", "values"), [("vital", ["dead", "living"]), ("CNSR", [0, 1])], ids=["words", "name"]
    )
    def test_a_last_level_that_may_mean_censored_is_warned_of(self, y, values):
        sites = [{"t": TINY["t"], y: values * 2}] * 3
        assert "event-in-doubt" in codes(survival(sites, time="t", y=y))
        assert not survival(sites, time="t", y=y, outcome=values[0]).warnings

    def test_a_time_of_dates_is_told_the_formula(self):
        with pytest.raises(InputError, match="days_between"):
            survival(SITES, **CURVES | {"time": "last_seen"})

    def test_a_time_of_text_is_named(self):
        with pytest.raises(InputError, match=r"'arm'.*number"):
            survival(SITES, time="arm", y="died")

    @pytest.mark.slow
    def test_times_like_codes_and_a_long_tail_are_ordinary(self):
        days = np.ceil(np.random.default_rng(0).lognormal(5, 1.5, (3, 40)))
        days[:, :2] = 99, 999
        sites = [{"t": own, "status": [0, 1] * 20} for own in days]
        assert not survival(sites, time="t", y="status", times=[99]).warnings

    def test_times_in_another_unit_are_warned_of(self):
        result = survival([TINY] * 3, time="t", y="status", times=[365])
        assert "times-past-follow-up" in codes(result)


class TestOnePartWithoutTheOther:
    def test_a_group_without_events_has_a_curve_and_a_test_but_no_hazard_ratio(self):
        sites = [own.assign(died=own.died.where(own.arm == "control", "no")) for own in SITES]
        sites = in_years(sites)
        result = survival(sites, **CURVES, columns=["arm"], times=[1])
        assert "In 'arm', 'treated' has no record with the event" in " ".join(result.warnings)
        assert (result.curves[1].survival, result.curves[1].low) == ((1,), (None,))
        assert_test_agrees(result, pd.concat(sites))
        assert (result.coefficients, result.model.obstruction) == ((), "separation")
        assert "The model was not fitted" in result.to_html()

    def test_a_group_without_events_is_named_beside_one_with_a_few(self):
        site = {"t": [1, 3, 3] * 4, "e": [1] + [0] * 11, "g": ["few"] * 6 + ["none"] * 6}
        result = survival([site] * 3, time="t", y="e", x="g", times=[1, 2], min_cell=5)
        warnings = " ".join(result.warnings)
        assert result.events is None
        assert "'none' has no record with the event 'e' = '1' up to time 2," in warnings
        assert "'few' has no record" not in warnings
        assert "skipped for 'few'" in warnings

    def test_a_small_group_costs_the_curves_and_not_the_model(self):
        sites = [SITES[0].assign(arm=["rare"] * 2 + list(SITES[0].arm[2:])), *SITES[1:]]
        with pytest.raises(InputError, match="group 'rare' of 'arm' has from 1 to 4"):
            survival(sites, **CURVES, min_cell=5)
        result = survival(sites, **CURVES, numeric=["age"], min_cell=5)
        assert (result.curves, result.obstruction) == ((), "small_groups")
        assert [each.name for each in result.coefficients] == ["age"]
        assert {"curves-refused", "groups-not-in-model"} <= codes(result)
        assert result_from_json(result.to_json()).to_html() == result.to_html()

    def test_few_events_make_the_test_unreliable(self):
        sites = [TINY | {"g": ["a", "b", "a", "b"]}, *[{"t": [2], "status": [1], "g": ["a"]}] * 2]
        result = survival(sites, time="t", y="status", x="g")
        assert not result.reliable
        assert "log-rank-sparse" in codes(result)
        assert "(unreliable)" in str(result)
