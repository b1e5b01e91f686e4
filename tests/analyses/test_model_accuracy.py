"""Sealed models against statsmodels on the pooled records, on paper, and in the long run."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from fedchi2_flwr import regress
from tests.support.models import dealt, fitted_in_clear, patients

FAMILIES = "logistic", "poisson", "linear"
LEVELS = {"group": [0, 1, 2], "sex": [0, 1]}


def assert_agrees(result, estimates, errors):
    """The promise: within 0.01 standard errors, and the errors within 0.5%."""
    ours = np.array([(each.estimate, each.se) for each in result.coefficients])
    assert (ours[:, 0] - estimates) / errors == pytest.approx(0, abs=0.01)
    assert ours[:, 1] == pytest.approx(errors, rel=0.005)


def test_a_two_by_two_table_gives_the_odds_ratio_that_is_worked_out_on_paper():
    # Of 30 exposed, 20 are ill. Of 45 others, 15 are. So the odds are 2 and 1/2, and Woolf's
    # variance of the log odds ratio is 1/20 + 1/10 + 1/15 + 1/30, which is 1/4.
    cells = [(1, 1)] * 20 + [(1, 0)] * 10 + [(0, 1)] * 15 + [(0, 0)] * 30
    sites = dealt(pd.DataFrame(cells, columns=["exposed", "ill"]), 3)
    result = regress(sites, y="ill", columns=["exposed"], min_cell=5)
    assert_agrees(result, np.log([1 / 2, 4]), np.array([math.sqrt(1 / 15 + 1 / 30), 1 / 2]))


def awkward_study(seed):
    """Draw records whose numbers are badly scaled, far from 0 and nearly collinear."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([300, 1000, 5000]))
    family = FAMILIES[seed % 3]
    numbers = rng.normal(size=(n, 3))
    numbers[:, 1] = numbers[:, 0] + 10.0 ** -rng.integers(5) * numbers[:, 1]
    numbers[:, 2] = np.exp(numbers[:, 2] / 2)
    frame = pd.DataFrame((numbers + rng.choice([0, 5, 1e4], 3)) * 10.0 ** rng.integers(-7, 9, 3))
    frame = frame.add_prefix("x").assign(
        group=rng.choice(3, n, p=[0.2, 0.5, 0.3]), sex=rng.integers(2, size=n)
    )
    site = rng.integers(4, size=n)
    predictor = numbers @ [0.5, -0.2, 0.3] + 0.4 * frame.sex - 0.3 * frame.group + 0.2 * site
    settings = {"family": family, "robust": seed % 4 == 1, "stratify_by_site": seed % 5 < 2}
    if family == "logistic":
        frame["y"] = (rng.random(n) < 1 / (1 + np.exp(1 - predictor))).astype(int)
    elif family == "poisson":
        years = rng.lognormal(size=n)
        frame["time"] = years * 10.0 ** rng.integers(-3, 8)
        frame["y"] = rng.poisson(np.exp(predictor) * years * rng.choice([0.3, 300]))
        settings["exposure"] = "time"
    else:
        noise = rng.normal(size=n) * rng.choice([1, 1e-4])
        frame["y"] = (predictor + noise + 1e3) * 10.0 ** rng.integers(-6, 7)
    if seed % 7 < 2:
        settings["interaction"] = "group:sex"
    return frame, site, settings


def pooled_fit(frame, site, settings):
    """Return statsmodels' estimates and covariance. It needs the columns scaled."""
    groups = [frame.group == 1, frame.group == 2]
    columns = [*groups, frame.sex, frame.x0, frame.x1, frame.x2]
    if "interaction" in settings:
        columns += [group * frame.sex for group in groups]
    columns = np.array(columns, float).T
    means = columns.mean(axis=0)
    spreads = columns.std(axis=0)
    by_site = settings["stratify_by_site"]
    intercepts = np.eye(4)[site] if by_site else np.ones((len(frame), 1))
    design = np.hstack([intercepts, (columns - means) / spreads])
    if settings["family"] == "linear":
        fit = sm.OLS(frame.y, design).fit(cov_type="HC1" if settings["robust"] else "nonrobust")
    else:
        family = sm.families.Poisson() if "exposure" in settings else sm.families.Binomial()
        model = sm.GLM(frame.y, design, family, exposure=frame.get("time"))
        fit = model.fit(cov_type="HC0" if settings["robust"] else "nonrobust", tol=1e-11)
    back = np.hstack([np.zeros((len(spreads), intercepts.shape[1])), np.diag(1 / spreads)])
    if not by_site:
        back = np.vstack([np.append(1, -means / spreads), back])
    return back @ fit.params.to_numpy(), back @ fit.cov_params().to_numpy() @ back.T


def assert_awkward_study_agrees(seed, fit):
    frame, site, settings = awkward_study(seed)
    levels = LEVELS | ({"y": [0, 1]} if settings["family"] == "logistic" else {})
    result = fit(
        [frame[site == own] for own in range(4)],
        y="y",
        columns=["group", "sex", "x0", "x1", "x2"],
        numeric=["x0", "x1", "x2"],
        variables=levels,
        min_cell=[None, 3][seed % 2],
        **settings,
    )
    estimates, covariance = pooled_fit(frame, site, settings)
    assert_agrees(result, estimates, np.sqrt(np.diag(covariance)))
    own = slice(0, 2) if settings["stratify_by_site"] else slice(1, 3)
    wald = estimates[own] @ np.linalg.solve(covariance[own, own], estimates[own])
    divisor = 2 if settings["family"] == "linear" else 1
    assert result.tests[0].statistic == pytest.approx(wald / divisor, rel=0.005, abs=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_a_sealed_model_of_awkward_columns_is_the_pooled_one(seed):
    assert_awkward_study_agrees(seed, regress)


@pytest.mark.parametrize("seed", range(6, 42))
def test_so_is_its_program_on_plain_floats(seed):
    assert_awkward_study_agrees(seed, fitted_in_clear)


def test_the_keepers_open_just_what_the_program_gives_on_plain_floats():
    settings = {"y": "died", "columns": ["ward", "age"], "numeric": ["age"], "min_cell": 5}
    settings["variables"] = {"died": [0, 1], "ward": [0, 1, 2]}
    sites = dealt(patients())
    plain = fitted_in_clear(sites, **settings).coefficients
    assert regress(sites, **settings).coefficients == plain
    assert regress(sites[::-1], **settings).coefficients == plain


def test_a_rate_ratio_in_the_thousands_keeps_its_digits():
    frame = patients().assign(outbreak=lambda own: (own.index < 12).astype(int))
    frame["cases"] = np.random.default_rng(1).poisson(np.where(frame.outbreak, 3000, 1))
    columns = ["outbreak", "age"]
    result = regress(dealt(frame), y="cases", columns=columns, numeric=["age"], family="poisson")
    fit = sm.GLM(frame.cases, sm.add_constant(frame[columns]), sm.families.Poisson()).fit()
    assert_agrees(result, fit.params.to_numpy(), fit.bse.to_numpy())


@pytest.mark.parametrize(
    ("rare", "min_cell"), [(1, None), (10, None), (12, 3), (100, None), (100, 5)]
)
def test_robust_errors_are_trusted_only_for_a_level_with_enough_records(rare, min_cell):
    frame = patients().assign(rare=lambda own: (own.index < rare).astype(int))
    settings = {"family": "linear", "robust": True, "min_cell": min_cell}
    result = regress(dealt(frame), y="stay", columns=["sex", "rare"], **settings)
    named = [
        each.values["columns"] for each in result.notices if each.code == "model-thin-for-robust"
    ]
    assert (result.reliable, named) == ((True, []) if rare == 100 else (False, [["rare"]]))


@pytest.mark.parametrize("seed", range(12))
def test_robust_errors_of_a_few_large_counts_are_statsmodels(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"dose": rng.lognormal(size=40), "years": rng.uniform(1e3, 1e5, 40)})
    frame["cases"] = rng.poisson(frame.years * np.exp(0.1 * frame.dose - 5))
    settings = {"numeric": ["dose"], "family": "poisson", "exposure": "years", "robust": True}
    result = fitted_in_clear(dealt(frame), y="cases", **settings)
    design = sm.add_constant(frame.dose)
    fit = sm.GLM(frame.cases, design, sm.families.Poisson(), exposure=frame.years).fit(
        cov_type="HC0"
    )
    assert_agrees(result, fit.params.to_numpy(), fit.bse.to_numpy())


def warnings_of(frame, **settings):
    result = regress(frame, y="y", columns=["x"], **settings)
    codes = [notice.code for notice in result.notices if notice.code.startswith("model-")]
    assert result.reliable == (not codes)
    return codes


@pytest.mark.parametrize(("shape", "codes"), [(0.7, ["model-overdispersed"]), (1e6, [])])
def test_counts_that_vary_too_much_in_one_group_are_noticed(shape, codes):
    rng = np.random.default_rng(0)
    exposed = np.arange(2000) < 60
    counts = rng.poisson(2 * np.where(exposed, rng.gamma(shape, 1 / shape, 2000), 1))
    frame = pd.DataFrame({"x": exposed * 1, "y": counts})
    assert warnings_of(dealt(frame), family="poisson") == codes


@pytest.mark.parametrize("numeric", [[], ["x"]])
@pytest.mark.parametrize(
    ("spread", "exposed", "codes"), [(1.5, 60, ["model-skewed"]), (0.2, 60, []), (1.5, 250, [])]
)
def test_robust_errors_of_a_skewed_outcome_need_large_or_equal_groups(
    spread, exposed, codes, numeric
):
    outcome = np.random.default_rng(0).lognormal(0, spread, 500)
    frame = pd.DataFrame({"x": (np.arange(500) < exposed) * 1, "y": outcome})
    assert warnings_of(dealt(frame), family="linear", robust=True, numeric=numeric) == codes


@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.parametrize(("rare", "is_skewed"), [(45, True), (200, False)])
def test_a_skewed_outcome_needs_a_large_reference_level_too(rare, is_skewed, by_site):
    outcome = np.random.default_rng(1).lognormal(0, 1, 600)
    levels = np.where(np.arange(600) < rare, 0, 1 + np.arange(600) % 2)
    sites = dealt(pd.DataFrame({"x": levels, "y": outcome}))
    codes = warnings_of(sites, family="linear", robust=True, stratify_by_site=by_site)
    # How the lots fall decides whether 45 records are also found too few for robust errors.
    assert ("model-skewed" in codes) == is_skewed


def test_vast_overdispersed_counts_are_fitted_and_distrusted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=200), "y": rng.lognormal(20, 2, 200).round()})
    assert warnings_of(dealt(frame), family="poisson") == ["model-overdispersed"]


def test_one_large_site_does_not_hide_that_the_information_comes_from_pairs():
    rng = np.random.default_rng(0)
    pairs = [pd.DataFrame({"x": [0, 1], "y": rng.permutation([0, 1])}) for _ in range(20)]
    large = pd.DataFrame({"x": 0, "y": rng.integers(2, size=1000)})
    assert warnings_of([large, *pairs], stratify_by_site=True) == ["model-small-sites"]


def test_a_number_that_lies_far_out_is_not_taken_for_separation():
    frame = patients()
    frame.loc[frame.died.idxmax(), "age"] = 20_000
    result = regress(dealt(frame), y="died", numeric=["age"])
    fit = sm.Logit(frame.died, sm.add_constant(frame.age)).fit(disp=0)
    assert_agrees(result, fit.params.to_numpy(), fit.bse.to_numpy())


def test_a_range_lets_a_model_take_numbers_of_any_size():
    frame = patients()
    fit = sm.OLS(frame.stay, sm.add_constant(frame[["age", "lab"]])).fit()
    factors = np.array([1, 1e20, 1e-20])
    scaled = frame.assign(age=frame.age * 1e20, lab=frame.lab * 1e-20)
    ranges = {"age": {"range": [0, 1e23]}, "lab": {"range": [-1e-19, 1e-19]}}
    result = regress(
        dealt(scaled), y="stay", columns=list(ranges), family="linear", variables=ranges
    )
    assert_agrees(result, fit.params.to_numpy() / factors, fit.bse.to_numpy() / factors)


@pytest.mark.parametrize("min_cell", [None, 5])
def test_twelve_coefficients_on_the_heart_data_take_at_most_sixty_exchanges(public_data, min_cell):
    columns = ["sex", "cp", "exang", "site", "age", "thalach", "oldpeak"]
    sites = []
    for number, path in enumerate(sorted((public_data / "heart_disease").glob("*.csv"))):
        frame = pd.read_csv(path, na_values="?").assign(site=number)
        sites.append(frame.assign(ill=frame.num.clip(upper=1))[["ill", *columns]].dropna())
    levels = {
        "ill": [0, 1],
        "sex": [0, 1],
        "cp": [1, 2, 3, 4],
        "exang": [0, 1],
        "site": [0, 1, 2, 3],
    }
    result = regress(
        sites, y="ill", columns=columns, numeric=columns[4:], variables=levels, min_cell=min_cell
    )
    pooled = pd.concat(sites)
    dummies = pd.get_dummies(pooled[columns[:4]], columns=columns[:4], drop_first=True)
    design = sm.add_constant(np.hstack([dummies, pooled[columns[4:]]]).astype(float))
    fit = sm.Logit(pooled.ill.to_numpy(), design).fit(disp=0)
    assert_agrees(result, fit.params, fit.bse)
    assert len(result.coefficients) == 12
    assert result.exchanges <= 60


def _simulated_outcome(rng, kind, predictor, sex):
    if kind == "logistic":
        return (rng.random(len(sex)) < 1 / (1 + np.exp(-predictor))).astype(int)
    if kind == "risk":
        return (rng.random(len(sex)) < np.exp(predictor - 1.5)).astype(int)
    if kind == "poisson":
        return rng.poisson(np.exp(predictor))
    return predictor + rng.normal(size=len(sex)) * (1 + 2 * sex * (kind == "uneven"))


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("logistic", {"stratify_by_site": True}),
        ("poisson", {"family": "poisson"}),
        ("risk", {"family": "poisson"}),
        ("linear", {"family": "linear", "stratify_by_site": True}),
        ("uneven", {"family": "linear", "robust": True}),
    ],
)
def test_intervals_cover_the_truth_95_times_in_100(kind, settings):
    """With 1,000 intervals of a slope and a level, chance moves the share by about 0.7%."""
    rng = np.random.default_rng(0)
    truth = {"sex": 0.5, "dose": -0.4}
    levels = {"sex": [0, 1]} | ({"y": [0, 1]} if kind == "logistic" else {})
    covered = []
    for _ in range(500):
        frame = pd.DataFrame({"sex": (rng.random(400) < 0.3) * 1, "dose": rng.random(400) * 2})
        predictor = frame[list(truth)].to_numpy() @ list(truth.values())
        if settings.get("stratify_by_site"):
            predictor += frame.index % 4 / 3
        frame["y"] = _simulated_outcome(rng, kind, predictor, frame.sex)
        result = fitted_in_clear(
            dealt(frame), y="y", columns=list(truth), numeric=["dose"], variables=levels, **settings
        )
        covered += [each.low < truth[each.name] < each.high for each in result.coefficients[-2:]]
    assert 0.93 <= np.mean(covered) <= 0.97
