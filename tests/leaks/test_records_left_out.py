"""One analysis's records, less a model's in the same study, do not give a small count."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import result_from_json, run_study
from tests.support.models import dealt, patients
from tests.support.protocols import Federated, Stock, only_on

RULES = """
methods = ["exact", "table"]
min-cell = 5
subgroups = true
count-excluded = true
"""
STUDY = {"min_cell": 5, "variables": {"died": [0, 1], "sex": [0, 1], "ward": [0, 1, 2]}}
TABLE1 = {"analysis": "table1", "y": "died", "columns": ["sex", "ward"]}


def model(*columns, **settings):
    numeric = [name for name in columns if name in ("age", "lab")]
    usual = {"analysis": "regression", "y": "died", "columns": list(columns), "numeric": numeric}
    return usual | settings


def lacking(n=303, seed=0, **counts):
    """Return records in which each column lacks its value in so many (survivors, deaths).

    No record lacks two values.
    """
    frame = patients(n, seed).astype({"sex": "Int64", "ward": "Int64", "died": "Int64"})
    unused = [iter(frame.index[frame.died == died]) for died in (0, 1)]
    for name, by_outcome in counts.items():
        for rows, count in zip(unused, by_outcome, strict=True):
            frame.loc[list(itertools.islice(rows, count)), name] = None
    return frame


def study(frame, *analyses, **settings):
    return run_study(dealt(frame, 3), analyses=list(analyses), **STUDY | settings).results


def assert_hidden(fitted, frame):
    complete = frame.dropna(subset=[fitted.y, *fitted.columns])
    assert (fitted.n, fitted.events, fitted.residual_dof, fitted.excluded) == (None,) * 4
    least, most = fitted.n_bounds
    assert least <= len(complete) <= most > least
    if fitted.family != "linear":
        assert fitted.events_bounds[0] <= complete[fitted.y].sum() <= fitted.events_bounds[1]


def assert_equals_statsmodels(fitted, expected):
    found = np.array([(own.estimate, own.se) for own in fitted.coefficients])
    assert (np.abs(found[:, 0] - expected.params) < 0.01 * expected.bse).all()
    assert found[:, 1] == pytest.approx(expected.bse.to_numpy(), rel=0.002)


def test_a_model_does_not_give_the_missing_count_that_a_table1_hides(deploy):
    frame = lacking(sex=(2, 0))
    sites = deploy([part.to_csv(index=False) for part in dealt(frame, 3)], RULES)
    analyses = [TABLE1 | {"numeric": ["age"]}, model("sex", "age")]
    described, fitted = sites.run(analyses=analyses, **STUDY).results
    assert (described.n, described.rows[0].missing_bounds) == (303, ((1, 4), (0, 0)))
    assert_hidden(fitted, frame)
    expected = smf.logit("died ~ sex + age", frame.astype(float)).fit(disp=0)
    assert_equals_statsmodels(fitted, expected)
    assert "299–302" in str(result_from_json(fitted.to_json()))
    assert f"N = 299–302, with {frame.died.sum()} events" in fitted.to_markdown()
    assert "299–302 complete records" in fitted.to_html()


def test_an_adjusted_model_hides_its_counts_and_the_crude_one_keeps_its_own():
    frame = lacking(sex=(23, 20), lab=(1, 1))
    crude, adjusted = study(frame, model("sex"), model("sex", "lab"))
    assert (crude.n, crude.excluded, crude.n_bounds) == (260, 43, None)
    assert_hidden(adjusted, frame)
    assert adjusted.n_bounds[1] <= 260


@pytest.mark.slow
def test_a_repeat_and_a_model_of_the_same_records_get_the_same_coins(tmp_path):
    files = [part.to_csv(index=False) for part in dealt(lacking(lab=(2, 0)), 3)]
    sites = Stock(tmp_path / "sites", files, RULES)
    analyses = [model("sex"), model("lab"), model("lab", "age")]
    runs = [sites.run(analyses=analyses, checks=False, **STUDY).results for _ in range(2)]
    bounds = {(own.n_bounds, own.events_bounds) for results in runs for own in results[1:]}
    assert len(bounds) == 1
    assert runs[0][1].coefficients == runs[1][1].coefficients


@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "beside"),
    [
        pytest.param({"lab": (30, 2)}, model("ward"), id="in one outcome"),
        pytest.param({"lab": (2, 0)}, TABLE1, id="a column that the Table 1 lacks"),
        pytest.param({"sex": (4, 0), "ward": (4, 0), "age": (4, 0)}, TABLE1, id="4 + 4 + 4"),
        pytest.param({"sex": (4, 0), "lab": (20, 20)}, TABLE1, id="a few beside many"),
        pytest.param({"lab": (2, 0)}, {"x": "sex", "y": "died"}, id="a test with more records"),
        pytest.param({"stay": (2, 0)}, {"x": "long", "y": "died"}, id="a test with fewer records"),
    ],
)
def test_a_close_model_hides_its_counts(counts, beside):
    frame = lacking(**counts)
    variables = STUDY["variables"] | {"long": {"formula": "stay > 5"}}
    used = {"variables": variables} if beside.get("x") == "long" else {}
    _, fitted = study(frame, beside, model("sex", "ward", "age", "lab"), **used)
    assert_hidden(fitted, frame)


@pytest.mark.parametrize(
    ("counts", "n"),
    [
        pytest.param({"ward": (2, 0)}, 303, id="another column is incomplete"),
        pytest.param({"sex": (5, 0)}, 298, id="k", marks=pytest.mark.slow),
        pytest.param({"sex": (20, 20), "ward": (1, 1)}, 263, id="many", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_is_close_to_nothing_keeps_its_exact_counts(counts, n):
    frame = lacking(**counts)
    _, fitted = study(frame, TABLE1, model("sex"))
    assert (fitted.n, fitted.n_bounds, fitted.excluded) == (n, None, 303 - n)
    assert fitted.events == frame.dropna(subset="sex").died.sum()


@pytest.mark.slow
def test_a_model_does_not_give_a_hidden_cell_of_its_outcome():
    """Of the deaths, a Table 1 by ward hides the 2 in one ward and opens the others."""
    frame = patients(303)
    frame.loc[frame.index[(frame.ward == 0) & (frame.died == 1)][2:], "died"] = 0
    by_ward = {"analysis": "table1", "y": "ward", "columns": ["died"]}
    _, fitted = study(frame, by_ward, model("age"))
    assert (fitted.events, fitted.events_bounds[1] - fitted.events_bounds[0] > 4) == (None, True)


def test_a_saturated_model_is_withheld_and_the_advice_works():
    """Its intercept is the log of one cell over another, and its errors give both."""
    frame = lacking(sex=(2, 0))
    _, fitted = study(frame, TABLE1, model("sex"))
    assert (fitted.obstruction, fitted.coefficients, fitted.n) == ("close_analysis", (), None)
    assert 'where = ["sex is present"]' in fitted.reason
    described, fitted = study(frame, TABLE1, model("sex"), where=["sex is present"])
    assert (described.n, fitted.n, fitted.excluded) == (301, 301, 0)


@pytest.mark.slow
@pytest.mark.parametrize("robust", [False, True])
def test_a_linear_model_divides_by_its_hidden_degrees_of_freedom(robust):
    """With so few records, one more would move an error by 0.6%. A year is 600 SDs from 0."""
    frame = lacking(90, lab=(2, 0))
    frame["age"] = 2000 + frame.age / 3
    linear = model("ward", "age", "lab", y="stay", family="linear", robust=robust)
    _, fitted = study(frame, TABLE1, linear)
    assert_hidden(fitted, frame)
    complete = frame.astype(float).dropna()
    expected = smf.ols("stay ~ C(ward) + age + lab", complete).fit(
        cov_type="HC1" if robust else "nonrobust", use_t=True
    )
    assert_equals_statsmodels(fitted, expected)
    assert fitted.residual_sd is None
    least, most = fitted.residual_dof_bounds
    assert least == fitted.tests[0].denominator_dof <= expected.df_resid <= most


@pytest.mark.slow
@pytest.mark.parametrize("by_site", [False, True])
def test_a_rate_ratio_with_hidden_counts_equals_statsmodels(by_site):
    frame = lacking(lab=(1, 2))
    frame["stay"] = frame.stay.abs()
    rates = model("lab", family="poisson", exposure="stay", stratify_by_site=by_site)
    _, fitted = study(frame, TABLE1, rates)
    assert_hidden(fitted, frame)
    complete = frame.astype(float).assign(site=frame.index % 3).dropna()
    formula = "died ~ C(site) + lab" if by_site else "died ~ lab"
    expected = smf.poisson(formula, complete, exposure=complete.stay).fit(disp=0)
    found = fitted.coefficients[-1]
    assert found.estimate == pytest.approx(expected.params["lab"], abs=0.01 * found.se)
    assert found.se == pytest.approx(expected.bse["lab"], rel=0.002)


@pytest.mark.parametrize(
    "strata",
    [{"strata": ["ward"]}, pytest.param({"stratify_by_site": True}, marks=pytest.mark.slow)],
    ids=["by column", "by site"],
)
def test_a_stratified_test_does_not_give_the_missing_count_that_a_table1_hides(strata):
    frame = lacking(sex=(0, 1)).assign(site=lambda own: own.index % 3)
    described, tested = study(frame, TABLE1, {"x": "sex", "y": "died", **strata})
    assert described.rows[0].missing_bounds == ((0, 0), (1, 4))
    complete = frame.dropna()
    _, deaths = tested.marginals[1].totals
    assert deaths < complete.died.sum() - 4
    assert tested.findings[0].n_is_rounded
    assert f"1 (≥{deaths})" in str(tested)
    by = "ward" if "strata" in strata else "site"
    tables = [pd.crosstab(part.sex, part.died).to_numpy() for _, part in complete.groupby(by)]
    expected = StratifiedTable(tables).test_null_odds(correction=True).statistic
    assert 0 <= expected - tested.statistic < tested.statistic_step


def test_a_trend_that_repeats_a_row_with_a_hidden_count_is_withheld():
    frame = lacking(ward=(2, 0))
    trend = {"x": "ward", "y": "died", "trend": True}
    _, tested = study(frame, TABLE1, trend)
    assert (tested.n, tested.pvalue_method) == (0, "withheld")
    assert "keep the records that have it, with `where`" in " ".join(tested.warnings)
    _, tested = study(frame, TABLE1, trend, where=["ward is present"])
    assert tested.n == 301


@pytest.mark.slow
def test_records_left_out_are_bounded_by_a_table1_beside_a_stratified_test():
    frame = lacking(lab=(20, 20), ward=(2, 0))
    stratified = {"x": "sex", "y": "died", "strata": ["ward"]}
    frame.loc[frame.ward.isna(), "lab"] = None
    variables = STUDY["variables"] | {"high": {"formula": "lab > 0"}}
    *_, fitted = study(frame, TABLE1, stratified, model("high"), variables=variables)
    assert (fitted.n, fitted.excluded_bounds) == (261, (42, 46))


@pytest.mark.parametrize(
    "other",
    [
        {"x": "sex", "y": "ward"},
        pytest.param({"x": "ward", "y": "sex", "trend": True}, marks=pytest.mark.slow),
        pytest.param({"analysis": "heterogeneity", "x": "sex"}, marks=pytest.mark.slow),
    ],
    ids=["test", "trend", "comparison"],
)
def test_a_row_shows_no_bounds_that_a_test_of_its_column_would_undo(other):
    """The test's 301 records would make each `<5` a 1."""
    frame = lacking(sex=(1, 1))
    described, tested = study(frame, TABLE1, other)
    assert tested.n == 301
    sex, ward = described.rows
    assert sex.missing_bounds == tuple((0, size) for size in described.group_sizes)
    assert None not in ward.counts
    assert "<5" not in str(described)
    assert "keep the records that have a value with `where`" in " ".join(described.warnings)
    described, _ = study(frame, TABLE1, other, where=["sex is present"])
    assert None not in described.rows[0].counts


@only_on(Federated, because="only a federation has an approval screen")
@pytest.mark.slow
def test_the_operator_is_told_of_a_test_that_lacks_a_few_records(deploy):
    sites = deploy([part.to_csv(index=False) for part in dealt(lacking(sex=(6, 0))[3:], 3)], RULES)
    analyses = [TABLE1 | {"columns": ["ward"]}, {"x": "sex", "y": "died"}]
    screens = [sites.approval_screen(site, analyses=analyses, **STUDY) for site in range(3)]
    assert any("can subtract" in screen for screen in screens)


LEVELS = {"died": [0, 1], "sex": [0, 1, None], "ward": [0, 1, 2, None], "unit": [0, 1]}
CELLS = pd.DataFrame(itertools.product(*LEVELS.values()), columns=list(LEVELS))
TESTS = [{"x": "sex", "y": "unit"}, {"x": "sex", "y": "died", "strata": ["unit"]}]
# Beside a Table 1 of three sites, a rounded total is too low by up to 7 and 18 heads.
ROUNDING = 25


def all_that_is_said(described, tested, fitted):
    """Yield the cells of the joint table behind each count of a study, and that count's bounds."""
    for group, size in enumerate(described.group_sizes):
        in_group = CELLS.died == group
        yield in_group, (size, size)
        for row in described.rows:
            yield in_group & CELLS[row.name].isna(), row.missing_bounds[group]
            for level, bounds in zip(row.levels, row.bounds, strict=True):
                yield in_group & (CELLS[row.name] == int(level)), bounds[group]
    in_test = CELLS[[marginal.name for marginal in tested.marginals]].notna().all(axis=1)
    for marginal in tested.marginals:
        for level, total in zip(marginal.levels, marginal.totals, strict=True):
            slack = ROUNDING if tested.findings[0].n_is_rounded else 0
            if total is not None:
                yield in_test & (CELLS[marginal.name] == int(level)), (total, total + slack)
    in_model = CELLS.notna().all(axis=1)
    yield in_model, fitted.n_bounds or (fitted.n,) * 2
    yield in_model & (CELLS.died == 1), fitted.events_bounds or (fitted.events,) * 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_an_integer_programme_pins_no_count_that_a_study_shows_as_small(seed):
    """The study has a Table 1, a test and a model, and the counts are often the least or most."""
    rng = np.random.default_rng(seed)
    counts = {name: rng.choice([0, 1, 1, 4, 4, 12], 2) for name in ("sex", "ward")}
    frame = lacking(296 + seed, seed, **counts).assign(unit=lambda own: own.index // 3 % 2)
    analyses = TABLE1, TESTS[seed % 2], model("sex", "ward", "age")
    results = study(frame, *analyses, variables=STUDY["variables"] | {"unit": [0, 1]})
    rows, bounds = map(np.array, zip(*all_that_is_said(*results), strict=True))
    joint = frame[list(LEVELS)].astype(float).value_counts(dropna=False).rename("n").reset_index()
    truth = CELLS.astype(float).merge(joint, how="left").n.fillna(0).to_numpy()
    assert ((bounds[:, 0] <= rows @ truth) & (rows @ truth <= bounds[:, 1])).all()

    said = optimize.LinearConstraint(rows, *bounds.T)
    small = rows[(bounds == (1, 4)).all(axis=1)].astype(float)
    assert len(small)
    for cells in small:
        least, most = (
            sign * optimize.milp(sign * cells, constraints=said, integrality=1).fun
            for sign in (1, -1)
        )
        assert most - least > 0.5
