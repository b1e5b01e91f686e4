"""Ways in which a Table 1's mean and SD gave away a small count, or one person's value."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from tests.support.fitting_counts import opened_of, rivals_of, with_another_count

RULES = "methods = ['table']\nmin-cell = 5\ncount-excluded = true"
FORMULAS = "\nsubgroups = true"
# Five values, each with six records.
VARIED = np.repeat(np.arange(5), 6)


def row_of(deploy, controls, cases=VARIED, rules=RULES, min_cell=5, **variable):
    """Deal the numbers out among three sites, and return their row of a Table 1."""
    arms = ["control"] * len(controls) + ["case"] * len(cases)
    frame = pd.DataFrame({"arm": arms, "x": [*controls, *cases]})
    sites = deploy([frame[site::3].to_csv(index=False) for site in range(3)], rules)
    variables = {"arm": ["control", "case"], "x": {"numeric": True, **variable}}
    study = {"y": "arm", "columns": ["x"], "variables": variables, "min_cell": min_cell}
    return sites.run(analysis="table1", **study).rows[0]


def test_few_values_in_a_group(deploy):
    row = row_of(deploy, [0] * 70 + [1] * 19 + [2])
    assert (row.n, row.mean, row.overall_mean) == ((90, 30), (None, 2), None)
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


def test_a_clip_bound_counts_nobody(deploy):
    ages = np.random.default_rng(0).integers(20, 88, 200)
    # Exact sums would end in .7 for three people of 90 or more, and in .9 for one.
    clipped = {"range": [0, 89.9], "outside": "clip"}
    row = row_of(deploy, [*ages, 93, 91, 97], rules=RULES + FORMULAS, **clipped)
    least, most = row.mean_bounds[0]
    assert least < np.mean([*ages, 89.9, 89.9, 89.9]) < most
    assert 203 * (most - least) > 1


def test_unevenly_spaced_values(deploy):
    doses = np.array([10, 20, 40, 80])
    row = row_of(deploy, np.repeat(doses, [3, 2, 40, 30]))
    counts = np.array([(*own, 75 - sum(own)) for own in product(range(12), range(12), range(54))])
    means = counts @ doses / 75
    sds = np.sqrt((counts @ doses**2 - 75 * means**2) / 74)
    (least, most), (least_sd, most_sd) = row.mean_bounds[0], row.sd_bounds[0]
    fitting = counts[(least <= means) & (means <= most) & (least_sd <= sds) & (sds <= most_sd)]
    assert [3, 2, 40, 30] in fitting.tolist()
    assert set(fitting[:, 0]) & set(fitting[:, 1]) >= {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("values", "counts", "k"),
    [
        pytest.param([0, 10, 20, 40], [30, 6, 5, 2], 5, id="doses that nearly fill their steps"),
        pytest.param([0, 1, 2, 3, 4], [40, 2, 2, 1, 40], 5, id="even values, mostly at the ends"),
        pytest.param([0, 1, 2, 3], [30, 2, 1, 30], 3, id="even values at a low min_cell"),
        pytest.param([10, 20, 40, 80], [3, 4, 4, 3], 5, id="no site has k of one value"),
    ],
)
def test_a_short_list_of_known_values(deploy, values, counts, k):
    rules = RULES.replace("5", str(k))
    row = row_of(deploy, np.repeat(values, counts), rules=rules, min_cell=k)
    for place, count in enumerate(counts):
        if count < k:
            assert with_another_count(values, opened_of(row, 0), place, count) is not None


def test_a_count_whose_only_rival_would_be_withheld(deploy):
    """The counts 53, 2, 11, 0 have the same sums. But they are few values, so the rule tells."""
    doses = [0, 10, 20, 40]
    at_sites = [16, 10, 4, 1], [17, 0, 1, 0], [17, 0, 0, 0]
    frames = [pd.DataFrame({"arm": "a", "x": np.repeat(doses, own)}) for own in at_sites]
    sites = deploy([frame.to_csv(index=False) for frame in frames], RULES)
    study = {"y": "arm", "columns": ["x"], "numeric": ["x"], "variables": {"arm": ["a"]}}
    (row,) = sites.run(analysis="table1", **study).rows
    least, most = row.mean_bounds[0]
    assert least < 240 / 66 < most


def test_a_far_value_that_is_its_sites_only_one_in_the_group(deploy):
    temperatures = np.random.default_rng(0).normal(37, 0.3, 111).round(1)
    frame = pd.DataFrame({"arm": np.repeat(["a", "b"], [90, 21]), "x": temperatures})
    frame.loc[110, "x"] = 27.4
    places = np.r_[np.arange(90) % 3, np.arange(20) % 2, 2]
    sites = deploy([part.to_csv(index=False) for _, part in frame.groupby(places)], RULES)
    study = {"y": "arm", "columns": ["x"], "numeric": ["x"], "variables": {"arm": ["a", "b"]}}
    (row,) = sites.run(analysis="table1", **study).rows
    assert row.mean == (pytest.approx(temperatures[:90].mean()), None)


def test_a_lone_value_that_is_far_only_from_its_own_group_can_be_read(deploy):
    """Its site has no other record of the group to measure from. The screen warns of this."""
    rng = np.random.default_rng(0)
    numbers = np.r_[rng.normal(20, 5, 90), rng.normal(400, 5, 40), 31.7].round(1)
    frame = pd.DataFrame({"arm": np.repeat(["a", "b"], [90, 41]), "x": numbers})
    places = np.r_[np.arange(90) % 3, np.arange(40) % 2, 2]
    sites = deploy([part.to_csv(index=False) for _, part in frame.groupby(places)], RULES)
    study = {"y": "arm", "columns": ["x"], "numeric": ["x"], "variables": {"arm": ["a", "b"]}}
    (row,) = sites.run(analysis="table1", **study).rows
    assert row.mean[1] - row.sd[1] * 40 / np.sqrt(41) == pytest.approx(31.7, abs=2)


@pytest.mark.slow
def test_a_rare_count_at_a_corner_of_its_steps_can_be_read(deploy):
    """With no 40 the group would not be rounded, and two would not fit. The screen warns."""
    doses, counts = [0, 10, 20, 40], [43, 12, 4, 1]
    frame = pd.DataFrame({"arm": "a", "x": np.repeat(doses, counts)})
    sites = deploy([frame[site::4].to_csv(index=False) for site in range(4)], RULES)
    study = {"y": "arm", "columns": ["x"], "numeric": ["x"], "variables": {"arm": ["a"]}}
    (row,) = sites.run(analysis="table1", **study).rows
    with_missing = np.array([0, *counts])
    assert not list(rivals_of(doses, with_missing, 4, opened_of(row, 0), 5))
    assert list(rivals_of(doses, with_missing, 3, opened_of(row, 0), 5))


def test_a_value_that_is_rare_only_at_each_site_hides_nothing(deploy):
    row = row_of(deploy, [0] * 188 + [1] * 12)
    assert (row.n, row.mean, row.mean_bounds) == ((200, 30), (0.06, 2), None)


def test_a_withheld_mean_keeps_its_n_unless_that_is_small(deploy):
    row = row_of(deploy, [0] * 74 + [1] * 23 + [2] * 3, [7, 8, *[None] * 28])
    assert row.mean == (None, None)
    assert row.n_bounds == ((100, 100), (0, 30))
    assert row.missing_by_group == (0, None)
