"""Seeded records for a model of each family, and statsmodels' fit to them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

LEVELS = {"arm": ["control", "drug"], "ward": ["a", "b", "c"], "died": ["no", "yes"]}
_FAMILIES = {"logistic": sm.families.Binomial, "poisson": sm.families.Poisson}


def cohort(records=600, sites=3, seed=1):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": np.arange(records) % sites,
            "arm": rng.choice(LEVELS["arm"], records),
            "ward": rng.choice(LEVELS["ward"], records),
            "age": rng.normal(60, 10, records).round(1),
            "years": rng.uniform(0.5, 3, records).round(2),
        }
    )
    predictor = 0.04 * (frame.age - 60) - 0.5 * (frame.arm == "drug") + 0.4 * (frame.ward == "c")
    predictor += 0.2 * (frame.site % 3)
    frame["dead"] = (rng.random(records) < 1 / (1 + np.exp(0.5 - predictor))).astype(int)
    frame["died"] = np.where(frame.dead, "yes", "no")
    frame["visits"] = rng.poisson(frame.years * np.exp(predictor))
    frame["pressure"] = (130 + 10 * predictor + rng.normal(0, 8, records)).round(1)
    return frame


def by_site(frame):
    return [own for _, own in frame.groupby("site")]


def as_files(frame):
    return [own.to_csv(index=False) for own in by_site(frame)]


def pooled_fit(frame, formula, family="logistic", robust=False, exposure=None):
    if family == "linear":
        return smf.ols(formula, frame).fit(cov_type="HC1" if robust else "nonrobust", use_t=True)
    model = smf.glm(
        formula, frame, family=_FAMILIES[family](), exposure=frame[exposure] if exposure else None
    )
    return model.fit(cov_type="HC0" if robust else "nonrobust")


def assert_agrees(result, fit, alpha=0.05):
    """Hold every coefficient to 0.01 standard errors, and every error to 0.5%."""
    names = [name for name in fit.params.index if not name.startswith("C(site)")]
    if result.stratified_by:
        names.remove("Intercept")
    assert sorted(map(_patsy_name, result.coefficients)) == sorted(map(_plain, names))
    intervals = fit.conf_int(alpha)
    by_name = {_plain(name): name for name in names}
    for own in result.coefficients:
        name = by_name[_patsy_name(own)]
        se = fit.bse[name]
        assert own.estimate == pytest.approx(fit.params[name], abs=0.01 * se)
        assert own.se == pytest.approx(se, rel=0.005)
        assert [own.low, own.high] == pytest.approx(list(intervals.loc[name]), abs=0.02 * se)
        assert own.pvalue == pytest.approx(fit.pvalues[name], abs=0.01, rel=0)
        if 1e-6 < own.pvalue < 0.05:
            assert own.pvalue == pytest.approx(fit.pvalues[name], rel=0.1)


def _patsy_name(coefficient):
    return coefficient.name, coefficient.level or ""


def _plain(name):
    """Turn "C(arm, Treatment('drug'))[T.control]:age" into ("arm:age", "control")."""
    if name == "Intercept":
        return "intercept", ""
    factors = [factor.partition("[T.") for factor in name.split(":")]
    columns = [column.removeprefix("C(").split(",")[0].rstrip(")") for column, _, _ in factors]
    return ":".join(columns), ":".join(level[:-1] for _, _, level in factors if level)
