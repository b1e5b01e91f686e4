import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway

from fedchi2_flwr import InputError, result_from_json, run_study, table1
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.secagg import range_check
from tests.support.consortium import NAMES, Consortium
from tests.support.patients import by_site, heart, patients

STUDY = {"y": "arm", "columns": ["age", "sex", "ward", "bmi"], "numeric": ["age", "bmi"]}
HEART = Path(__file__).parents[2] / "examples" / "heart-table1.toml"


def distance(p, q):
    """Yang and Dalton's, as they write it."""
    p, q = p[1:], q[1:]
    covariance = (np.diag(p) - np.outer(p, p) + np.diag(q) - np.outer(q, q)) / 2
    return np.sqrt((p - q) @ np.linalg.pinv(covariance) @ (p - q))


def assert_row(row, frame, y):
    groups = [part.dropna() for _, part in frame.groupby(y)[row.name]]
    assert row.missing == frame[row.name].isna().sum()
    if row.n:
        assert row.n == tuple(map(len, groups))
        assert row.mean == pytest.approx([group.mean() for group in groups], rel=1e-9)
        assert row.sd == pytest.approx([group.std() for group in groups], rel=1e-6)
        assert (row.overall_mean, row.overall_sd) == pytest.approx(
            (frame[row.name].mean(), frame[row.name].std())
        )
        test = (
            stats.ttest_ind(*groups, equal_var=False) if len(groups) == 2 else anova_oneway(groups)
        )
        if len(groups) == 2:
            assert row.statistic == pytest.approx(test.statistic**2, rel=1e-5)
        gaps = [
            abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2)
            for a, b in combinations(groups, 2)
        ]
    else:
        table = pd.crosstab(frame[row.name], frame[y]).to_numpy()
        assert np.array_equal(row.counts, table)
        test = stats.chi2_contingency(table)
        gaps = [distance(p, q) for p, q in combinations((table / table.sum(axis=0)).T, 2)]
    assert (row.pvalue, row.smd) == pytest.approx(
        (test.pvalue, np.mean(gaps)), rel=1e-5, abs=1e-300
    )


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from(["AB", "ABCD"]), st.sampled_from([0, 5]))
def test_every_row_equals_the_pooled_analysis(seed, arms, min_cell):
    frame = patients(seed, arms=arms)
    result = table1(by_site(frame), min_cell=min_cell, adjust="holm", **STUDY)
    assert result.group_sizes == tuple(frame.groupby("arm").size())
    for row in result.rows:
        assert_row(row, frame, "arm")
    adjusted = multipletests([row.pvalue for row in result.rows], method="holm")[1]
    assert [row.pvalue_adjusted for row in result.rows] == pytest.approx(adjusted)
    assert result_from_json(result.to_json()) == result


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (-5000, 10), (0, 1e-9)])
def test_large_small_and_negative_numbers_lose_nothing(shift, scale):
    frame = patients()
    frame["bmi"] = frame["bmi"] * scale + shift
    assert_row(
        table1(by_site(frame), y="arm", columns=["bmi"], numeric=["bmi"]).rows[0], frame, "arm"
    )


def test_a_spread_below_the_rounding_gets_no_test():
    frame = patients()
    result = table1(
        by_site(frame.assign(bmi=1 + frame["bmi"] * 1e-6)),
        y="arm",
        columns=["bmi"],
        numeric=["bmi"],
    )
    assert (result.rows[0].pvalue, result.rows[0].sd) == (None, (None, None))
    assert "rounded away" in str(result)


def test_it_takes_the_exchanges_of_one_test():
    sites = by_site(patients())
    one = run_study(sites, x="sex", y="arm", method="table", min_cell=5)
    assert (table1(sites, **STUDY).exchanges, table1(sites, **STUDY).min_cell) == (one.exchanges, 5)


def opened_by_keepers(monkeypatch):
    seen, combine = [], range_check.combine
    monkeypatch.setattr(
        range_check, "combine", lambda *both: seen.append(combine(*both)) or seen[-1]
    )
    return seen


def test_small_counts_and_means_of_few_records_are_never_opened(monkeypatch):
    frame, seen = patients(), opened_by_keepers(monkeypatch)
    frame.loc[:2, "ward"] = "tent"
    frame.loc[frame.index[frame["arm"] == "B"][3:], "bmi"] = np.nan
    result = table1(by_site(frame), **STUDY)
    _, _, ward, bmi = result.rows
    assert [counts is None for counts in ward.counts] == [False, False, True, True]
    assert (bmi.n[1], bmi.mean[1], bmi.sd[1], bmi.missing, bmi.overall_mean, bmi.pvalue) == (
        None,
    ) * 6
    assert bmi.mean[0] == pytest.approx(frame[frame["arm"] == "A"]["bmi"].mean())
    assert not {2, 3, 4} & set(seen[0].tolist())
    assert json.loads(result.to_json())["rows"][3].keys() >= {
        "name",
        "missing",
        "pvalue",
        "n",
        "mean",
        "sd",
    }


def test_a_small_group_withholds_everything(monkeypatch):
    frame, seen = patients(), opened_by_keepers(monkeypatch)
    frame.loc[:1, ["arm", "sex"]] = "C", None
    result = table1(by_site(frame), **STUDY)
    assert (result.group_sizes, result.excluded) == ((None,) * 3, None)
    assert set(seen[0].tolist()) <= {0, 1}
    assert "Everything is withheld" in str(result)


def test_a_mean_is_no_way_around_the_check():
    sites = by_site(patients().assign(rare=[1] * 8 + [0] * 892))
    assert table1(sites, y="arm", columns=["rare"], numeric=["rare"]).rows[0].overall_mean is None
    assert (
        table1(sites, y="arm", columns=["rare"], numeric=["rare"], min_cell=0).rows[0].overall_mean
        == 8 / 900
    )


@pytest.mark.parametrize("usual", [0, 7])
def test_a_group_that_is_nearly_constant_has_no_mean(usual):
    frame = patients()
    frame["stays"] = np.where(frame["arm"] == "A", usual, frame["age"] % 6)
    frame.loc[frame.index[frame["arm"] == "A"][:2], "stays"] = usual + 1
    (row,) = table1(by_site(frame), y="arm", columns=["stays"], numeric=["stays"]).rows
    assert row.mean == (None, pytest.approx(frame[frame["arm"] == "B"]["stays"].mean()))


@pytest.mark.parametrize(
    ("of_arm_a", "mean"),
    [
        ([[7] * 30 + [8], *[[7]] * 6], None),
        ([[7] * 30, *[[7]] * 5, [8]], None),
        ([[7] * 9] * 7, 7),
        ([[*range(30)], *[[7]] * 6], (435 + 42) / 36),
    ],
)
def test_sites_with_few_records_do_not_let_a_nearly_constant_group_pass(of_arm_a, mean):
    sites = [
        {"arm": ["A"] * len(own) + ["B"] * 6, "stays": [*own, *range(1, 7)]} for own in of_arm_a
    ]
    (row,) = table1(sites, y="arm", columns=["stays"], numeric=["stays"]).rows
    assert row.mean == (mean and pytest.approx(mean), 3.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"y": "arm", "columns": ["age"]}, "numeric|measurement"),
        ({"y": "arm", "columns": ["sex"], "numeric": ["sex"]}, "not numbers"),
        ({"y": "arm", "columns": ["arm"]}, "one twice"),
        ({"columns": ["sex", "Sex"]}, "one twice"),
        ({**STUDY, "stratify_by_site": True}, "does not apply"),
        ({**STUDY, "drop_undeclared": True}, "use `other`"),
        ({**STUDY, "epsilon": 1}, "levels and ranges must be declared"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        table1(by_site(patients()), **settings)


def test_the_heart_data_on_a_federation_with_the_default_policy(public_data):
    (files, pooled), sites = heart(public_data), Consortium(np.ones((4, 2, 2), int))
    for name, file in zip(NAMES, files, strict=True):
        Path(f"{name}.csv").write_text(file.read_text())
        policy = Path(name, "policy.toml").read_text().split("columns =")[0]
        Path(name, "policy.toml").write_text(f"{policy}columns = {list(pooled)[:-1]}")
    terms = sites.approve(study=HEART)
    assert "mean and SD of 'age', 'trestbps'" in str(
        approval_screen.sections(sites.sites["Chur"], terms)
    )
    result = sites.run(study=HEART)
    assert (len(result.rows), result.n, result.excluded) == (13, 920, 0)
    assert [row.name for row in result.rows if row.pvalue_low is not None] == ["restecg", "ca"]
    for row in result.rows:
        if not row.has_ranges:
            assert_row(row, pooled, "num")


@pytest.mark.parametrize("small_site", [[1, 1, 2], [0, 1, 1], [2, 2, 2]])
def test_exceptions_at_a_small_site_withhold_the_mean(small_site):
    sites = [
        {"arm": ["A"] * len(own) + ["B"] * 10, "stays": [*own, *range(10)]}
        for own in ([1] * 50, [1] * 40, small_site)
    ]
    (row,) = table1(sites, y="arm", columns=["stays"], numeric=["stays"]).rows
    assert row.mean == (None, pytest.approx(4.5))
