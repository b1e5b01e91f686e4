"""Ways in which a Table 1's mean and SD gave away a small count, or one person's value."""

import numpy as np
import pandas as pd
import pytest

RULES = "methods = ['table']\nmin-cell = 5\ncount-excluded = true"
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
