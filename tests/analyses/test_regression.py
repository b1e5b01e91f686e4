"""Models against statsmodels on the pooled rows, by every way of asking for one."""

import io
import json
import math
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError, regress, result_from_json, run_study
from fedchi2_flwr.flower import run_config
from fedchi2_flwr.results.coefficients import Coefficient, as_difference, as_ratio
from tests.support import ROOT
from tests.support.cohort import LEVELS, as_files, assert_agrees, by_site, cohort, pooled_fit

POOLED = cohort()
SITES = by_site(POOLED)
MODEL = {"y": "died", "columns": ["arm", "ward", "age"], "numeric": ["age"]}
TERMS = "arm + ward + age"
STROKE = {
    "y": "ID14",
    "columns": ["RXASP", "AGE", "SEX", "RSBP", "RCONSC"],
    "numeric": ["AGE", "RSBP"],
    "variables": {
        "ID14": [0, 1],
        "RXASP": ["N", "Y"],
        "SEX": ["F", "M"],
        "RCONSC": ["D", "F", "U"],
    },
}
STROKE_FORMULA = "ID14 ~ RXASP + AGE + SEX + RSBP + RCONSC"


def codes(result):
    return {notice.code for notice in result.notices if notice.code.startswith("model-")}


def written(frame=POOLED):
    paths = [Path(f"site{number}.csv") for number in range(frame.site.nunique())]
    for path, text in zip(paths, as_files(frame), strict=True):
        path.write_text(text)
    return paths


@pytest.fixture(scope="module")
def logistic():
    return regress(SITES, **MODEL)


class TestNumbers:
    def test_a_logistic_model_and_its_test_of_a_column(self, logistic):
        fit = pooled_fit(POOLED, f"dead ~ {TERMS}")
        assert_agrees(logistic, fit)
        (test,) = logistic.tests
        expected = fit.wald_test_terms(scalar=True).table.loc["ward"]
        assert (test.name, test.dof) == ("ward", 2)
        assert (test.statistic, test.pvalue) == pytest.approx(list(expected)[:2], rel=0.02)
        assert (logistic.n, logistic.events, logistic.excluded) == (600, POOLED.dead.sum(), 0)
        assert logistic.reliable
        assert not logistic.warnings

    def test_a_case_on_paper(self):
        # The pooled table is [[45, 15], [15, 45]], so Woolf's variance is 2/45 + 2/15.
        site = {"x": [0] * 20 + [1] * 20, "y": [1, 0, 0, 0] * 5 + [1, 1, 1, 0] * 5}
        _, slope = regress([site] * 3, y="y", columns=["x"]).coefficients
        assert slope.estimate == pytest.approx(math.log(9), abs=0.004)
        assert slope.se == pytest.approx(math.sqrt(2 / 45 + 2 / 15), rel=0.005)

    @pytest.mark.parametrize("robust", [False, True])
    def test_a_small_linear_model_uses_t_and_f(self, robust):
        frame = POOLED[:24]
        settings = MODEL | {"y": "pressure", "family": "linear", "robust": robust}
        result = regress(by_site(frame), **settings, confidence=0.9)
        fit = pooled_fit(frame, f"pressure ~ {TERMS}", "linear", robust)
        assert_agrees(result, fit, alpha=0.1)
        expected = fit.f_test("ward[T.b] = 0, ward[T.c] = 0")
        (test,) = result.tests
        assert test.statistic == pytest.approx(expected.fvalue, rel=0.02)
        assert test.pvalue == pytest.approx(expected.pvalue, rel=0.02)
        assert "Difference (90% CI)" in str(result)
        assert result.reliable is not robust
        assert ("model-few-for-robust" in codes(result)) is robust

    def test_rates_with_an_exposure_within_sites(self):
        settings = MODEL | {"y": "visits", "numeric": ["age", "years", "visits"]}
        result = regress(
            SITES, **settings, family="poisson", exposure="years", stratify_by_site=True
        )
        formula = f"visits ~ {TERMS} + C(site)"
        assert_agrees(result, pooled_fit(POOLED, formula, "poisson", exposure="years"))
        assert "Rate ratio (95% CI)" in str(result)

    @pytest.mark.parametrize("y", ["died", "dead"])
    def test_a_yes_or_no_outcome_gives_risk_ratios_with_robust_errors(self, y):
        result = regress(SITES, **MODEL | {"y": y}, family="poisson")
        assert_agrees(result, pooled_fit(POOLED, f"dead ~ {TERMS}", "poisson", robust=True))
        assert (result.measure, result.robust) == ("risk_ratio", True)

    def test_interactions_references_and_the_event(self):
        result = regress(
            SITES,
            **MODEL,
            interaction=["arm:ward", "arm:age"],
            reference={"ward": "c"},
            outcome="no",
        )
        ward = "C(ward, Treatment('c'))"
        formula = f"I(1 - dead) ~ arm + {ward} + age + arm:{ward} + arm:age"
        assert_agrees(result, pooled_fit(POOLED, formula))
        assert [test.name for test in result.tests] == ["ward", "arm:ward"]
        assert result.references == {"arm": "control", "ward": "c"}
        assert "is at its reference level, or at 0" in result.to_markdown()

    def test_a_range_or_a_listing_makes_a_number(self, logistic):
        by_range = regress(SITES, **MODEL | {"numeric": []}, variables={"age": {"range": [0, 120]}})
        joined = regress(SITES, **MODEL | {"columns": ["arm", "ward"]})
        for result in (by_range, joined):
            assert_agrees(result, pooled_fit(POOLED, f"dead ~ {TERMS}"))

    def test_an_outcome_with_several_levels_is_one_against_the_others(self):
        result = regress(SITES, y="ward", columns=["arm"])
        assert_agrees(result, pooled_fit(POOLED, "I(1 * (ward == 'c')) ~ arm"))
        assert "ward = 'c', against 'a', 'b' together" in str(result)
        assert codes(result) == {"model-event-chosen"}
        assert not codes(regress(SITES, y="ward", columns=["arm"], outcome="c"))

    def test_a_site_that_leaves_before_the_first_sum(self):
        frame = cohort(sites=5)
        result = regress(by_site(frame), **MODEL, variables=LEVELS, dropped=[4])
        assert_agrees(result, pooled_fit(frame[frame.site < 4], f"dead ~ {TERMS}"))


class TestWaysToAsk:
    def test_the_command_with_every_output(self, cli):
        options = shlex.split("-y died --columns arm,ward --numeric age --interaction arm:age")
        options += shlex.split("--reference arm=drug --reference ward=b --robust")
        done = cli(
            "regress", *written(), *options, "--json", "--output", "m.md", "--report", "m.html"
        )
        result = result_from_json(done.stdout)
        arm = "C(arm, Treatment('drug'))"
        formula = f"dead ~ {arm} + C(ward, Treatment('b')) + age + {arm}:age"
        assert_agrees(result, pooled_fit(POOLED, formula, robust=True))
        first, *_ = json.loads(done.stdout)["coefficients"]
        assert list(first) == ["name", "level", "estimate", "se", "low", "high", "pvalue"]
        assert (first["name"], first["level"]) == ("intercept", None)
        assert "| &emsp;drug | reference |" in Path("m.md").read_text()
        page = Path("m.html").read_text()
        assert "<svg" in page
        assert "We fitted a logistic regression of died = yes on arm, ward, age, and the" in page

    def test_the_command_takes_a_text_outcome_for_poisson(self, cli):
        done = cli("regress", *written(), *shlex.split("-y died --columns arm --family poisson"))
        assert "Risk ratios for died = yes" in done.stdout

    def test_a_study_file_with_models_and_other_analyses(self, cli):
        Path("study.toml").write_text(
            """
            y = "died"
            reference = { arm = "drug", ward = "b" }
            [[analyses]]
            x = "arm"
            method = "table"
            [[analyses]]
            analysis = "regression"
            columns = ["arm"]
            [[analyses]]
            analysis = "regression"
            y = "pressure"
            family = "linear"
            columns = ["ward"]
            """
        )
        done = cli("run", *written(), "--study", "study.toml", "--json", "--output", "all.csv")
        test, crude, linear = result_from_json(done.stdout).results
        assert_agrees(crude, pooled_fit(POOLED, "dead ~ C(arm, Treatment('drug'))"))
        assert_agrees(linear, pooled_fit(POOLED, "pressure ~ C(ward, Treatment('b'))", "linear"))
        odds_ratio = math.exp(crude.effects[0].estimate)
        assert test.effects[0].estimate == pytest.approx(odds_ratio, rel=0.002)
        assert set(pd.read_csv("all.csv").model.dropna()) == {"died ~ arm", "pressure ~ ward"}

    def test_the_example_study(self):
        files = sorted((ROOT / "examples" / "sites").glob("*.csv"))
        crude, adjusted = run_study(files, ROOT / "examples" / "models.toml").results
        frame = pd.concat(
            pd.read_csv(file, sep=None, engine="python").assign(site=file.stem) for file in files
        )
        frame = frame.dropna(subset="cough").reset_index()
        formula = "I(1 * (cough.str.lower() == 'yes')) ~ C(smoking, Treatment('never'))"
        assert_agrees(crude, pooled_fit(frame, formula))
        assert_agrees(adjusted, pooled_fit(frame, f"{formula} + age + sex + C(site)"))

    def test_the_command_says_why_it_takes_no_epsilon(self, cli):
        done = cli("regress", *written(), "-y", "died", "--columns", "arm", "--epsilon", "1")
        assert "epsilon does not apply to analysis 'regression'" in done.stderr

    def test_odds_and_risks_of_one_column_of_0_and_1_need_its_levels(self):
        analyses = [{"analysis": "regression", "family": name} for name in ("logistic", "poisson")]
        study = {"y": "dead", "columns": ["arm"], "analyses": analyses}
        with pytest.raises(InputError, match=r"declare its levels, such as \[0, 1\]"):
            run_study(SITES, **study)
        both = run_study(SITES, **study, variables={"dead": [0, 1]})
        assert [part.measure for part in both.results] == ["odds_ratio", "risk_ratio"]

    def test_a_difference_in_risks_needs_a_formula(self):
        model = {"columns": ["arm"], "family": "linear"}
        with pytest.raises(InputError, match="`1 if died == 'yes' else 0`"):
            regress(SITES, y="died", **model, variables=LEVELS)
        risk = {"risk": {"formula": "1 if died == 'yes' else 0"}}
        result = regress(SITES, y="risk", **model, variables=LEVELS | risk)
        assert_agrees(result, pooled_fit(POOLED, "dead ~ arm", "linear"))

    def test_a_test_takes_a_reference_by_its_column_too(self):
        result = run_study(SITES, x="arm", y="died", method="table", reference="arm=drug")
        assert result.effects[0].reference == "drug"

    def test_a_stored_study_runs_again(self, logistic):
        again = run_study(SITES, **logistic.study)
        assert again.coefficients == logistic.coefficients

    def test_a_run_config_has_lists_as_text(self):
        config = {"interaction": "a:b,a:c", "reference": "a=[50, 65);b=x"}
        _, given = run_config.settings_of(config, run_id=1)
        assert given.keywords == {"interaction": ["a:b", "a:c"], "reference": ["a=[50, 65)", "b=x"]}

    @pytest.mark.parametrize("reference", ["drug", "arm=drug", ["arm=drug"]])
    def test_one_reference(self, reference):
        result = regress(SITES, y="died", columns=["arm"], reference=reference)
        assert result.references == {"arm": "drug"}

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"numeric": []}, "'age' .* `numeric`"),
            ({"y": "pressure"}, "'pressure' .* `family` 'linear' or 'poisson'"),
            ({"columns": [], "numeric": []}, "at least one of `columns`"),
            ({"columns": ["arm", "died"]}, "names 'died' twice"),
            ({"epsilon": 1}, "epsilon does not apply to analysis 'regression'"),
            ({"method": "table"}, "its method is 'exact', not 'table'"),
            ({"exposure": "years"}, "an exposure needs `family` 'poisson'"),
            ({"interaction": "arm:years"}, "must name two different ones"),
            ({"interaction": "arm:arm"}, "must name two different ones"),
            ({"reference": "drug"}, "must name one of the model's columns"),
            ({"reference": {"wrad": "b"}}, "Did you mean 'ward'"),
            ({"reference": "ward=z"}, "'ward' has no level 'z'"),
            ({"reference": ["ward=a", "ward=b"]}, "one for each column"),
            ({"outcome": "maybe"}, "'died' has no level 'maybe'"),
            ({"strata": "ward"}, "strata does not apply"),
            ({"y": "years", "family": "poisson"}, "'years' has a negative number or a fraction"),
        ],
    )
    def test_refusals(self, settings, message):
        with pytest.raises(InputError, match=message):
            regress(SITES, **MODEL | settings)


class TestResult:
    def test_it_is_stored_and_loaded(self, logistic):
        assert result_from_json(logistic.to_json()) == logistic

    def test_its_frame_has_the_unrounded_ratios(self, logistic):
        expected = np.exp(pooled_fit(POOLED, f"dead ~ {TERMS}").params.to_numpy())
        for frame in (logistic.to_frame(), pd.read_csv(io.StringIO(logistic.to_csv()))):
            assert list(frame.odds_ratio) == pytest.approx(expected, rel=0.01)
        assert logistic.to_frame("polars")["level"].to_list() == [None, "drug", "b", "c", None]

    @pytest.mark.parametrize(
        ("estimate", "se", "ratio", "difference"),
        [
            (0.033666, 0.002674, "1.0342 (1.0288 to 1.0397)", "0.0337 (0.0284 to 0.0389)"),
            (2.5, 1.1, "12 (1.4 to 110)", "2.5 (0.3 to 4.7)"),
            (-5400, 120, "exp(−5,400 (−5,640 to −5,160))", "−5,400 (−5,640 to −5,160)"),
            (3e-12, 1e-12, "exp(3.0e-12 (1.0e-12 to 5.0e-12))", "3.0e-12 (1.0e-12 to 5.0e-12)"),
        ],
    )
    def test_it_shows_the_digits_that_are_accurate(self, estimate, se, ratio, difference):
        ends = {"low": estimate - 1.96 * se, "high": estimate + 1.96 * se}
        coefficient = Coefficient(name="x", level=None, estimate=estimate, se=se, pvalue=0, **ends)
        assert as_difference(coefficient) == difference
        assert as_ratio(coefficient) == ratio

    @pytest.mark.parametrize(("missing", "shown"), [(3, "(<5 left out)"), (7, "(7 left out)")])
    def test_a_small_count_of_records_left_out_is_withheld(self, missing, shown):
        frame = POOLED.assign(age=POOLED.age.mask(POOLED.index < missing))
        result = regress(by_site(frame), **MODEL, variables=LEVELS, min_cell=5)
        assert f"{600 - missing} {shown}" in str(result)
        assert result.excluded == (None if missing < 5 else missing)


class TestCautions:
    def test_overdispersion_is_mended_by_robust_errors(self):
        frame = POOLED.assign(visits=POOLED.visits**2)
        settings = MODEL | {"y": "visits", "family": "poisson"}
        plain = regress(by_site(frame), **settings)
        assert (codes(plain), plain.reliable) == ({"model-overdispersed"}, False)
        robust = regress(by_site(frame), **settings, robust=True)
        assert (codes(robust), robust.reliable) == (set(), True)
        assert_agrees(robust, pooled_fit(frame, f"visits ~ {TERMS}", "poisson", robust=True))

    def test_few_events_are_mended_by_fewer_columns(self):
        sites = by_site(POOLED[:42])
        result = regress(sites, **MODEL)
        assert (codes(result), result.reliable) == ({"model-few-events"}, False)
        assert not any(finding.reliable for finding in result.findings)
        assert not codes(regress(sites, y="died", columns=["arm"]))

    def test_tiny_sites_bias_a_logistic_model(self):
        sites = by_site(cohort(records=120, sites=15))
        settings = {"y": "died", "columns": ["arm"], "variables": LEVELS}
        result = regress(sites, **settings, stratify_by_site=True)
        assert (codes(result), result.reliable) == ({"model-small-sites"}, False)
        assert regress(sites, **settings).reliable

    def test_a_level_without_records_gets_a_note(self):
        result = regress(SITES, **MODEL, variables={"ward": ["a", "b", "c", "d"]})
        assert any("no coefficient for 'ward = d'" in note for note in result.notes)


class TestPublicData:
    def test_the_heart_example(self, public_data):
        files = sorted((public_data / "heart_disease").glob("*.csv"))
        result = regress(files, ROOT / "examples" / "heart-model.toml")
        assert "1.39 (0.89 to 2.16)" in str(result)
        assert result.n == 759

    def test_the_stroke_trial(self, public_data):
        frame = pd.read_csv(public_data / "ist.csv.gz")
        result = regress([frame[start::3] for start in range(3)], **STROKE)
        assert_agrees(result, pooled_fit(frame, STROKE_FORMULA))
        aspirin = result.effects[0]
        assert (aspirin.estimate, aspirin.se) == pytest.approx((-0.052389, 0.053034), abs=3e-4)

    @pytest.mark.slow
    def test_the_stroke_trial_within_its_466_hospitals(self, public_data):
        frame = pd.read_csv(public_data / "ist.csv.gz").rename(columns={"HOSPNUM": "site"})
        result = regress(by_site(frame), **STROKE, stratify_by_site=True)
        # A hospital with one outcome has an infinite intercept, and adds nothing to the rest.
        varies = frame.groupby("site").ID14.transform("nunique") > 1
        assert_agrees(result, pooled_fit(frame[varies], f"{STROKE_FORMULA} + C(site)"))
        assert (result.sites_with_records, result.n, result.reliable) == (466, 19_435, True)
