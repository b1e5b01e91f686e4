"""Under epsilon, a Table 1's intervals cover among those that are shown, however few those are."""

from collections import defaultdict

import numpy as np
import pytest

from fedchi2_flwr.releases.protections.noisy import noisy_counts
from fedchi2_flwr.research import run_unmasked
from fedchi2_flwr.stats.noisy_estimates import Z, smd_of_shares
from tests.support.counted_patients import yang_dalton

STAY = {"range": [0, 100], "outside": "clip"}


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The real sampler takes no seed."""
    rng = np.random.default_rng(0)

    def with_noise(values, sigma):
        return values + np.rint(rng.normal(0, sigma, len(values))).astype(np.int64)

    monkeypatch.setattr(noisy_counts, "with_noise", with_noise)


def stays(sizes, shift):
    """Return two groups of skewed numbers, their definition, and the second's exact figures."""
    rng = np.random.default_rng(1)
    a = rng.lognormal(1.3, 0.8, sizes[0]).round().clip(0, 100)
    b = rng.lognormal(1.3 + shift, 0.8, sizes[1]).round().clip(0, 100)
    smd = abs(a.mean() - b.mean()) / np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
    return (a, b), STAY, {"mean": b.mean(), "sd": b.std(ddof=1), "smd": smd}


def scores_at_the_ends(size):
    """The same for a score of which everyone has the least or the most."""
    scores = np.resize([0.0, 100.0], size)
    return (scores, scores), STAY, {"mean": 50, "sd": scores.std(ddof=1)}


def conditions(*counts):
    """The same for two levels, with these counts in each group."""
    p, q = (np.divide(group, sum(group)) for group in counts)
    groups = [np.repeat([0.0, 1.0], group) for group in counts]
    return groups, [0, 1], {"percent": 100 * q[1], "smd": yang_dalton(p, q)}


def noisy_row(groups, definition, epsilon, seed):
    arm = np.repeat([0.0, 1.0], list(map(len, groups)))
    x = np.concatenate(groups)
    sites = [{"arm": arm[site::3], "x": x[site::3]} for site in range(3)]
    study = {"y": "arm", "columns": ["x"], "variables": {"arm": [0, 1], "x": definition}}
    study |= {"epsilon": epsilon, "simulations": 99, "seed": seed}
    return run_unmasked(sites, analysis="table1", **study).rows[0]


def covered(groups, definition, exact, epsilon, runs):
    """Return for each quantity whether each interval that was shown holds its exact value."""
    found = defaultdict(list)
    for seed in range(runs):
        for figure in noisy_row(groups, definition, epsilon, seed).intervals:
            is_wanted = figure.quantity == "smd" or (figure.group == "1" and figure.level != "0")
            if is_wanted and figure.quantity in exact:
                found[figure.quantity].append(figure.low <= exact[figure.quantity] <= figure.high)
    return found


def assert_few_miss(found):
    for outcomes in found.values():
        expected = 0.05 * len(outcomes)
        # Three standard deviations of the number of misses.
        assert outcomes.count(False) <= expected + 3 * np.sqrt(expected)


def test_an_smd_is_not_shown_just_because_noise_raised_the_variance():
    assert_few_miss(covered(*stays((500, 500), 0.8), epsilon=1, runs=150))


def test_an_sd_in_a_group_of_30_allows_for_the_noise_in_its_count():
    assert_few_miss(covered(*scores_at_the_ends(30), epsilon=5, runs=40))


@pytest.mark.parametrize(
    ("counts", "deviation"),
    [
        pytest.param([[441, 441], [9, 9]], 4.6, id="equal shares"),
        pytest.param([[833, 50], [17, 0]], 0.45, id="none in the smaller group"),
    ],
)
def test_the_smd_of_a_level_that_2_percent_have(counts, deviation):
    rng = np.random.default_rng(0)
    exact = yang_dalton(*(counts / np.sum(counts, axis=0)).T)
    noisy_tables = rng.normal(counts, deviation, (1000, 2, 2))
    found = [smd_of_shares(table, deviation**2, Z, rng) for table in noisy_tables]
    share = np.mean([low <= exact <= high for _, low, high in found])
    print(share)
    assert share >= 0.94


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize(
    ("sizes", "definition", "epsilon", "runs"),
    [
        pytest.param((30, 30), [0, 1], 12, 2000, id="a rare level in small groups"),
        pytest.param((500, 26), [0, 1], 1, 1000, id="categories that are seldom tested"),
        pytest.param((500, 22), STAY, 1, 1000, id="numbers that are seldom tested"),
    ],
)
def test_true_nulls_are_seldom_rejected_among_the_rows_tested(sizes, definition, epsilon, runs):
    rng = np.random.default_rng(0)

    def draw(size):
        return rng.lognormal(1.3, 0.8, size) if definition is STAY else rng.random(size) < 0.02

    rows = (noisy_row(list(map(draw, sizes)), definition, epsilon, seed) for seed in range(runs))
    rejected = [row.pvalue <= 0.05 for row in rows if row.pvalue is not None]
    print(sum(rejected), len(rejected))
    assert len(rejected) > 20
    assert np.mean(rejected) <= 0.05


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize(
    ("records", "epsilon", "borderline"),
    [
        pytest.param(stays((500, 500), 0.8), 3, "smd", id="a variance near its noise"),
        pytest.param(stays((2000, 200), 0), 20, "smd", id="the same without a difference"),
        pytest.param(stays((500, 30), 0), 1, "mean", id="few numbers"),
        pytest.param(conditions((490, 10), (25, 1)), 1, "percent", id="few categories"),
    ],
)
def test_intervals_that_are_seldom_shown_cover_too(records, epsilon, borderline):
    runs = 500
    found = covered(*records, epsilon, runs)
    print({quantity: (outcomes.count(True), len(outcomes)) for quantity, outcomes in found.items()})
    assert 20 < len(found[borderline]) < runs / 2
    assert_few_miss(found)
