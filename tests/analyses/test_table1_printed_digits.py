"""No digit that a Table 1 prints is wrong: a cell is the true value rounded, or a range of it."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from fedchi2_flwr import table1
from fedchi2_flwr.stats import mean_bounds
from fedchi2_flwr.stats.mean_bounds import BoundedMoments
from tests.support.counted_patients import yang_dalton
from tests.support.printed_cells import is_true, printed


def described(frame, **settings):
    return table1([frame[site::3] for site in range(3)], y="arm", seed=1, **settings)


@pytest.mark.parametrize(("size", "apart"), [(14, 0), (14, 100), (50, -200), (400, 3)])
def test_rounded_means_and_sds(size, apart):
    rng = np.random.default_rng(size)
    names = list("uvwx")
    frame = pd.DataFrame(rng.integers(20, 90, (2 * size, 4)), columns=names, dtype=float)
    frame[size:] += apart
    frame[:1] = np.nan
    frame.loc[size : size + 2, ["w", "x"]] = np.nan
    frame["arm"] = np.repeat(["a", "b"], size)
    result = described(frame, columns=names, numeric=names)
    lines = printed(result)
    for row in result.rows:
        everyone = frame[row.name]
        assert row.overall_mean_bounds[0] <= everyone.mean() <= row.overall_mean_bounds[1]
        assert row.overall_sd_bounds[0] <= everyone.std() <= row.overall_sd_bounds[1]
        *cells, smd, pvalue = lines[f"{row.name}, mean (SD)"]
        a, b = everyone[:size].dropna(), everyone[size:].dropna()
        for cell, values in zip(cells, (everyone, a, b), strict=True):
            mean, sd = cell.removesuffix(")").split(" (")
            assert is_true(mean, values.mean())
            assert is_true(sd, values.std())
        assert is_true(smd, abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2))
        assert is_true(pvalue, stats.ttest_ind(a, b, equal_var=False).pvalue)
    first = result.to_frame().iloc[0]
    assert first.mean_low <= frame.u[:size].mean() <= first.mean_high
    assert first.sd_low <= frame.u[:size].std() <= first.sd_high
    assert "are rounded" in list(lines)[-1]


def test_the_overall_bounds_hold_whichever_counts_are_true():
    rng = np.random.default_rng(0)
    for _ in range(300):
        groups = [
            rng.normal(rng.normal(0, 5), rng.uniform(0.1, 9), rng.integers(6, 20))
            for _ in range(rng.integers(1, 5))
        ]
        bounds = [
            BoundedMoments(
                tuple(len(group) - rng.integers(4) + np.array([0, 3])),
                tuple(group.mean() + rng.random(2) * [-0.01, 0.01]),
                tuple(group.var(ddof=1) * (1 + rng.random(2) * [-0.01, 0.01])),
            )
            for group in groups
        ]
        _, mean, variance = mean_bounds.pooled(bounds)
        everyone = pd.Series(np.concatenate(groups))
        assert mean[0] <= everyone.mean() <= mean[1]
        assert variance[0] <= everyone.var() <= variance[1]


def with_a_rare_condition(cases):
    rare = np.repeat(["yes", "no", "yes", "no"], [12, 438, cases, 450 - cases])
    sex = np.repeat(["F", "M", "F", "M"], [240, 210, 200, 250])
    return pd.DataFrame({"arm": np.repeat(["a", "b"], 450), "rare": rare, "sex": sex})


@pytest.mark.parametrize(("rule", "method"), [("bh", "fdr_bh"), ("holm", "holm")])
@pytest.mark.parametrize("cases", [1, 2, 4])
def test_ranges_and_the_adjusted_p_value_of_an_open_row(cases, rule, method):
    """With 1 or 4 cases, the truth lies at an end of each range."""
    frame = with_a_rare_condition(cases)
    lines = printed(described(frame, columns=["rare", "sex"], adjust=rule))
    tables = {name: pd.crosstab(frame[name], frame.arm) for name in ("rare", "sex")}
    pvalues = [stats.chi2_contingency(table).pvalue for table in tables.values()]
    adjusted = multipletests(pvalues, method=method)[1]
    for place, (name, table) in enumerate(tables.items()):
        smd = yang_dalton(*(table / 450).to_numpy().T)
        truths = smd, pvalues[place], adjusted[place]
        assert all(map(is_true, lines[f"{name}, n (%)"][-3:], truths))
    assert is_true(re.search(r"\((.*)%", lines["yes"][2])[1], cases / 4.5)


def test_a_withheld_test_leaves_the_adjusted_p_values_open_too():
    frame = with_a_rare_condition(12)
    frame["x"] = np.where(frame.arm == "a", 100, 0) + np.arange(900) % 7
    frame.loc[0, "x"] = 10**6
    result = described(frame, columns=["sex", "x"], numeric=["x"], adjust="holm")
    sex, x = result.rows
    assert x.pvalue is None
    # A smaller p-value for x would leave that of sex as it is.
    assert is_true(printed(result)["sex, n (%)"][-1], sex.pvalue)


def test_only_a_csv_with_ranges_explains_them():
    hidden, opened = (described(with_a_rare_condition(n), columns=["rare"]) for n in (2, 9))
    assert "Each range holds the true value" in hidden.to_csv().splitlines()[-1]
    assert opened.to_csv().splitlines()[-1].startswith("  yes")
