"""How a result of survival is stored, written and drawn. No protocol runs here."""

import io
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError, SurvivalResult, result_from_json
from fedchi2_flwr.results.coefficients import Coefficient, HazardsTest
from fedchi2_flwr.results.regression_result import RegressionResult
from fedchi2_flwr.results.study_result import StudyResult
from fedchi2_flwr.results.survival_curve import SurvivalCurve
from fedchi2_flwr.stats.log_log import log_log_interval

CURVE = SurvivalCurve(
    group="control",
    n=137,
    events=111,
    median=269,
    times=(100, 200, 300, 400),
    survival=(0.8, None, 0.4, None),
    se=(0.03, None, 0.04, None),
    low=(0.73, None, 0.32, None),
    high=(0.86, None, 0.48, None),
    at_risk=(110, None, 45, 0),
    at_risk_high=(114, None, 49, 0),
    skipped=(False, True, False, False),
)
RESULT = SurvivalResult(
    analysis="survival",
    method="exact",
    time="days",
    y="status",
    x="arm",
    event="2",
    censored=("1",),
    curves=(CURVE, replace(CURVE, group="treated", events=None, median=None)),
    statistic=10.2,
    dof=1,
    pvalue=0.0014,
    n=274,
    min_cell=5,
    survival_step=2**-14,
    precision="Times are ordered exactly.",
)
MODEL = RegressionResult(
    analysis="survival",
    method="exact",
    family="cox",
    time="days",
    y="status",
    event="2",
    columns=("age",),
    stratified_by=("site",),
    measure="hazard_ratio",
    coefficients=(
        Coefficient(name="age", level=None, estimate=0.2, se=0.05, low=0.1, high=0.3, pvalue=1e-4),
    ),
    proportional_hazards=(HazardsTest(name="age", statistic=1.5, dof=1, pvalue=0.22),),
    proportional_hazards_overall=HazardsTest(name=None, statistic=1.5, dof=1, pvalue=0.22),
    n_bounds=(264, 274),
)
WITH_MODEL = replace(RESULT, model=MODEL)
STUDY = StudyResult.of(
    [
        WITH_MODEL,
        replace(RESULT, stratified_by=("site",)),
        RESULT,
        replace(RESULT, x="stage", precision="Times are ordered exactly, in steps of 1."),
    ]
)


def drawings(result):
    return [
        ElementTree.fromstring(svg) for svg in re.findall(r"(?s)<svg.*?</svg>", result.to_html())
    ]


def with_groups(*labels):
    return replace(RESULT, curves=tuple(replace(CURVE, group=label) for label in labels))


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.999])
def test_the_interval_is_scipys(confidence):
    # Of ten records, the third and the last are censored.
    sample = stats.CensoredData(uncensored=[1, 2, 4, 5, 6, 7, 8, 9], right=[3, 10])
    interval = stats.ecdf(sample).sf.confidence_interval(confidence, method="log-log")
    at_risk = np.array([10, 9, 7, 6])
    found = log_log_interval(
        np.prod(1 - 1 / at_risk), np.sum(1 / (at_risk * (at_risk - 1))), confidence
    )
    assert found == pytest.approx([float(end.evaluate(5)) for end in (interval.low, interval.high)])


def test_certain_survival_has_no_interval():
    assert log_log_interval(1, 0, 0.95) is None
    assert log_log_interval(0, 1, 0.95) is None


def test_json_has_the_curves_and_reads_back():
    stored = json.loads(RESULT.to_json())
    assert (stored["kind"], stored["pvalue"], stored["coefficients"]) == ("survival", 0.0014, [])
    assert stored["curves"][0]["survival"] == [0.8, None, 0.4, None]
    assert result_from_json(RESULT.to_json()) == RESULT


def test_a_stored_curve_needs_a_value_for_each_time():
    stored = RESULT.to_dict()
    stored["curves"][0]["low"].pop()
    with pytest.raises(InputError, match="one value for each of its times"):
        result_from_json(json.dumps(stored))


@pytest.mark.parametrize("write", [SurvivalResult.to_text, SurvivalResult.to_markdown])
def test_the_text_says_what_is_missing_and_why(write):
    text = " ".join(write(RESULT).replace("|", " ").replace("&emsp;", "").split())
    assert "status = '2'; censored: '1'" in text
    assert "100 110–114 80.0% (73.0% to 86.0%) 200 skipped 300" in text
    assert "treated 137 withheld not reached" in text
    assert "A time is skipped if 1 to 4 events" in text
    assert "Past the last follow-up" in text
    assert "Times are ordered exactly. Survival is rounded to steps of 1/16384." in text


def test_the_spreadsheet_has_a_row_for_each_time_and_for_the_test():
    sheet = pd.read_csv(io.StringIO(RESULT.to_csv()))
    assert list(sheet.part) == ["curve"] * 8 + ["log-rank"]
    assert list(sheet.skipped[:4]) == list(CURVE.skipped)
    assert sheet.pvalue.dropna().tolist() == [0.0014]
    assert RESULT.to_frame("polars").shape == sheet.shape


def test_no_column_of_the_spreadsheet_holds_both_a_survival_and_a_coefficient():
    sheet = WITH_MODEL.to_frame().set_index("part")
    assert sheet[["se", "low", "high"]].dropna(how="all").index.tolist() == ["cox"]
    assert sheet.survival_low.dropna().tolist() == [0.73, 0.32] * 2
    alone = MODEL.to_frame().iloc[0].dropna()
    assert sheet.loc["cox", alone.index].tolist() == alone.tolist()


def test_the_spreadsheet_has_the_overall_test_of_proportional_hazards_and_names_its_model():
    row = STUDY.to_frame().set_index("part").loc["proportional-hazards"]
    assert (row.statistic, row.dof, row.pvalue) == (1.5, 1, 0.22)
    assert (row["name"], row.model, row.strata) == ("all terms", MODEL.formula, "site")


def test_the_text_explains_the_models_range_of_records_and_its_precision():
    text = " ".join(WITH_MODEL.to_text().split())
    assert "Cox records 264–274" in text
    assert "only the records with all its columns. Their exact number is withheld" in text
    assert "within 0.01 standard errors" in text
    exact = replace(RESULT, model=replace(MODEL, n=274, n_bounds=None))
    assert "Cox ranges" not in exact.to_text()


def test_headings_tell_a_studys_analyses_apart():
    headings = re.findall(r"(?m)^## (.*)", STUDY.to_markdown())
    assert len(set(headings)) == len(STUDY.results)


def test_the_methods_say_each_thing_once():
    (methods,) = re.findall(r"Data from \d+ sites.*?We used", STUDY.to_html(), re.DOTALL)
    for phrase in ("The event was status = 2", "Kaplan–Meier", "count as tied", "by stage"):
        assert methods.count(phrase) == 1
    assert methods.count("were compared by the log-rank test") == 3


def test_only_a_skipped_last_time_points_to_the_recipe():
    late = replace(RESULT, curves=(replace(CURVE, skipped=(False, True, False, True)),))
    assert "A late time is skipped" in late.to_markdown()
    assert "A late time is skipped" not in RESULT.to_markdown()


def test_the_figure_marks_only_what_was_opened():
    (svg,) = drawings(with_groups("control"))
    x_of = {text.text: float(text.get("x")) for text in svg.iter("text")}
    # The numbers at risk, and the mark of the skipped time, stand under their times.
    assert [x_of[text] for text in ("137", "110", "×", "45")] == pytest.approx(
        np.linspace(x_of["137"], x_of["400"], 5)[:4], abs=0.1
    )
    assert (x_of["110"], x_of["×"]) == (x_of["100"], x_of["200"])
    y_of = {text.text: float(text.get("y")) - 4 for text in svg.iter("text")}
    lines = [path for path in svg.iter("path") if "L" in path.get("d")]
    ends = [list(map(float, path.get("d").split("L")[1].split())) for path in lines]
    heights = np.interp([0.8, 0.4], [0, 1], [y_of["0%"], y_of["100%"]])
    assert np.array(ends) == pytest.approx(np.c_[[x_of["100"], x_of["300"]], heights], abs=0.1)
    assert [bool(path.get("stroke-dasharray")) for path in lines] == [False, True]
    assert len(list(svg.iter("polygon"))) == 1


def test_eight_groups_differ_without_colour_and_each_has_its_band():
    together, apart = drawings(with_groups(*"abcdefgh"))
    marks = [path for path in together.iter("path") if path.get("d").endswith("z")]
    shapes = {(mark.get("d").split("m")[1], mark.get("fill") == "#fff") for mark in marks}
    assert len(shapes) == 8
    assert len(list(apart.iter("polygon"))) == 8


def test_labels_stay_text():
    result = with_groups("<script>x</script>", "\u202e" + "W" * 120, "=1+1")
    assert "<script" not in result.to_html()
    assert "\u202e" not in result.to_html() + result.to_text() + result.to_markdown()
    assert "'=1+1" in result.to_csv()
    (svg,) = drawings(result)
    assert max(len(text.text) for text in svg.iter("text")) < 60


def test_the_label_of_a_single_record_is_not_shown():
    result = replace(RESULT, curves=(CURVE, replace(CURVE, group="Ms Smith", n=1)))
    assert "Smith" not in result.to_html() + result.to_text()


def test_numbers_at_risk_do_not_run_into_each_other():
    crowded = replace(CURVE, times=(1, 2, 3, 400))
    result = replace(RESULT, curves=(crowded,))
    (svg,) = drawings(result)
    assert not {"110", "45"} & {text.text for text in svg.iter("text")}
    assert "only the table has all the numbers at risk" in result.to_html()
