"""Ways in which a Table 1's mean and SD gave away a small count, or one person's value."""

import numpy as np
import pandas as pd
import pytest

RULES = "methods = ['table']\nmin-cell = 5\ncount-excluded = true"
FORMULAS = "\nsubgroups = true"
# Five values, each with six records.
VARIED = np.repeat(np.arange(5), 6)


def row_of(deploy, controls, cases=VARIED, **variable):
    """Deal the numbers out among three sites, and return their row of a Table 1."""
    arms = ["control"] * len(controls) + ["case"] * len(cases)
    frame = pd.DataFrame({"arm": arms, "x": [*controls, *cases]})
    sites = deploy([frame[site::3].to_csv(index=False) for site in range(3)], RULES)
    variables = {"arm": ["control", "case"], "x": {"numeric": True, **variable}}
    return sites.run(analysis="table1", y="arm", columns=["x"], variables=variables).rows[0]


def test_few_values_in_a_group(deploy):
    row = row_of(deploy, [0] * 70 + [1] * 19 + [2])
    assert (row.n, row.mean, row.overall_mean) == ((None, 30), (None, 2), None)
    assert row.sd == (None, pytest.approx(VARIED.std(ddof=1)))


def test_one_large_value(deploy):
    row = row_of(deploy, [*np.resize(np.arange(1, 13), 99), 412])
    assert (row.mean, row.sd[0], row.overall_sd) == ((None, 2), None, None)


def test_numeric_aliases(deploy):
    labels = np.repeat(["low", "odd", "mid", "high"], [30, 2, 20, 40])
    aliases = {"low": 1, "odd": 1000, "mid": 10**6, "high": 10**9}
    row = row_of(deploy, labels[labels != "mid"], labels, aliases=aliases)
    assert row.mean[0] is None
    # With four numbers the mean passes its guards, but its digits no longer count the rare ones.
    assert round(92 * row.mean[1]) // 1000 % 1000 != 2
    least, most = row.mean_bounds[1]
    assert least < np.mean([aliases[label] for label in labels]) < most
    assert 92 * (most - least) > 10**7


def test_numeric_aliases_by_a_formula(deploy):
    ages = np.random.default_rng(0).integers(20, 90, 120)
    rows = []
    for positive in 1, 3:
        frame = pd.DataFrame({"arm": "a", "age": ages, "hiv": np.arange(120) < positive})
        sites = deploy([frame[site::3].to_csv(index=False) for site in range(3)], RULES + FORMULAS)
        variables = {"arm": ["a"], "x": {"formula": "age + (hiv == 'True') / 1000"}}
        study = {"y": "arm", "columns": ["x"], "numeric": ["x"], "variables": variables}
        rows += sites.run(analysis="table1", **study).rows
    assert rows[0] == rows[1]
    assert rows[0].mean[0] == pytest.approx(ages.mean(), abs=0.05)


def test_missing_counts_of_numbers(deploy):
    ages = np.random.default_rng(0).integers(20, 90, 200).astype(float)
    row = row_of(deploy, [*ages, np.nan, np.nan])
    assert (row.n, row.missing, row.missing_by_group) == ((None, 30), None, (None, 0))
    assert (row.n_bounds[0], row.missing_bounds[0]) == ((198, 201), (1, 4))
    assert (row.mean[0], row.sd[0]) == pytest.approx((ages.mean(), ages.std(ddof=1)), abs=0.03)
    least, most = row.mean_bounds[0]
    assert all(np.ceil(n * least) <= n * most for n in range(198, 202))
