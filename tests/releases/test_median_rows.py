"""The program behind a Table 1's medians, against NumPy and SciPy on the pooled values."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr.releases.summands.ordered.median_rows import described
from fedchi2_flwr.releases.summands.ordered.quantile_search import RecordsChangedError
from fedchi2_flwr.releases.summands.ordered.rank_statistic import RankStatistic, Untested
from fedchi2_flwr.releases.summands.ordered.value_counts import GroupedColumn, GroupedValues
from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
from tests.support.calculating import Keepers

SHAPES = {
    "heavy ties": lambda rng, n: rng.poisson(1.5, n).astype(float),
    "tenths": lambda rng, n: rng.normal(37, 1, n).round(1),
    "negatives": lambda rng, n: rng.integers(-40, 15, n) / 4,
    "long tail": lambda rng, n: rng.lognormal(3, 4, n),
    "both tails": lambda rng, n: rng.standard_cauchy(n) * 1e-7,
}


def dealt(groups, missing=0, weights=None, sites=3):
    """Deal the groups' values out to sites. The first site has the records that lack one."""
    values = np.concatenate(groups).astype(float)
    labels = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    weights = np.ones(len(values), np.int64) if weights is None else np.concatenate(weights)
    parts = []
    for site in range(sites):
        own = slice(site, None, sites)
        sizes = np.bincount(labels[own], weights[own], len(groups)).astype(np.int64)
        sizes += np.multiply(missing, site == 0)
        parts.append(GroupedValues(values[own], labels[own], weights[own], sizes))
    return parts


def program(groups, min_cell, correction=False, sites=3, at_site=lambda site: site):
    return partial(described, GroupedColumn("x", len(groups), at_site), min_cell, sites, correction)


def opened(groups, min_cell=0, correction=False, **dealing):
    sites = dealt(groups, **dealing)
    return run_in_clear(program(groups, min_cell, correction, len(sites)), sites)


def true_quartiles(groups):
    return {
        (group, quarter): np.quantile(values, quarter / 4, method="averaged_inverted_cdf")
        for group, values in enumerate([*groups, np.concatenate(groups)])
        for quarter in (1, 2, 3)
        if len(values)
    }


def assert_quartiles_hold(found, groups):
    truth = true_quartiles(groups)
    for key, (least, most, rounding) in found.quantiles.items():
        assert least - rounding <= truth[key] <= most + rounding


def test_a_case_on_paper():
    """The ranks are 1, 2.5, 2.5, 5 and 4, 6.5, 6.5, so U = 1, and its mean is 6.

    Its variance is 4·3/12 · (8 - (6 + 6) / (7·6)) = 54/7. So z² is 25·7/54, or corrected 4.5²·7/54.
    """
    groups = [[1, 2, 2, 5], [3, 8, 8]]
    found = opened(groups)
    assert [found.quantiles[0, quarter].least for quarter in (1, 2, 3)] == [1.5, 2, 3.5]
    assert [found.quantiles[1, quarter].least for quarter in (1, 2, 3)] == [3, 8, 8]
    assert [found.quantiles[2, quarter].least for quarter in (1, 2, 3)] == [2, 3, 8]
    assert found.test.least == pytest.approx(25 * 7 / 54)
    assert opened(groups, correction=True).test.least == pytest.approx(4.5**2 * 7 / 54)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_quartiles_and_tests_are_those_of_the_pooled_values(shape, seed):
    rng = np.random.default_rng(seed)
    groups = [SHAPES[shape](rng, n) for n in rng.integers(1, 60, 2 + seed % 3)]
    found = opened(groups, sites=[3, 12][seed % 2])
    assert found.quantiles.keys() == true_quartiles(groups).keys()
    assert all(each.least == each.most for each in found.quantiles.values())
    assert_quartiles_hold(found, groups)
    expected = stats.kruskal(*groups).statistic
    assert found.test.least - 1e-8 <= expected <= found.test.most + 1e-8
    if shape not in ("long tail", "both tails"):
        assert found.test.least == found.test.most


CROWDED = {
    "normal": lambda rng, n: rng.normal(50, 10, n),
    "two far modes": lambda rng, n: rng.normal(0, 1, n) + 1000 * (rng.random(n) < 0.3),
    "an offset": lambda rng, n: rng.normal(1.7e9, 100, n),
    "250 decades": lambda rng, n: 10 ** rng.uniform(-240, 10, n),
}


@pytest.mark.parametrize(("min_cell", "missing"), [(0, 0), (5, 0), (5, [2, 0, 0])])
@pytest.mark.parametrize("shape", CROWDED)
def test_the_bounds_hold_where_different_values_share_a_class(shape, min_cell, missing):
    rng = np.random.default_rng(2)
    groups = [CROWDED[shape](rng, n) for n in (150, 120, 90)]
    test = opened(groups, min_cell, missing=missing).test
    assert test.least < stats.kruskal(*groups).statistic < test.most
    if shape == "normal":
        assert np.sqrt(test.most) - np.sqrt(test.least) < 0.05


@pytest.mark.parametrize(("min_cell", "missing"), [(0, 0), (5, [2, 0])])
def test_values_that_tie_at_a_quartile_leave_the_bounds_close(min_cell, missing):
    """Three in ten lie at a detection limit, and one just above it."""
    values = np.maximum(np.random.default_rng(0).lognormal(0, 1, 200), 0.6)
    values[0] = 0.600001
    groups = np.split(values, 2)
    test = opened(groups, min_cell, correction=True, missing=missing).test
    largest, smallest = stats.chi2.sf([test.least, test.most], 1)
    assert smallest - 1e-8 <= stats.mannwhitneyu(*groups).pvalue <= largest + 1e-8
    assert largest - smallest < 0.02


@pytest.mark.parametrize("order", [1, -1])
def test_two_far_values_in_one_class_may_be_in_either_order(order):
    groups = [np.append(np.arange(20), 1e12 + order), np.append(np.arange(20) + 3, 1e12)]
    test = opened(groups, min_cell=5).test
    expected = stats.chi2.isf(stats.mannwhitneyu(*groups, method="asymptotic").pvalue, 1)
    assert test.least <= expected <= test.most


@pytest.mark.parametrize("min_cell", [0, 5])
def test_true_ties_do_not_widen_the_bounds(min_cell):
    """Logarithms lie on no lattice, so their classes could hold other values too."""
    rng = np.random.default_rng(4)
    groups = [np.log1p(rng.poisson(mean, 200)) for mean in (6, 6.5)]
    test = opened(groups, min_cell, correction=True).test
    expected = stats.chi2.isf(stats.mannwhitneyu(*groups).pvalue, 1)
    assert test[:2] == pytest.approx((expected, expected), rel=2**-12)


def test_under_min_cell_the_correction_gives_no_second_equation():
    groups = [np.arange(23), np.arange(30) + 0.5]
    with_it, without = (opened(groups, 5, each, missing=[1, 0]) for each in (True, False))
    assert with_it.test == without.test
    assert without.test.is_corrected


@pytest.mark.parametrize("seed", range(10))
def test_under_min_cell_the_bounds_hold_the_truth(seed):
    rng = np.random.default_rng(seed)
    shape = list(SHAPES.values())[seed % 3]
    groups = [shape(rng, n) for n in rng.integers(30, 90, 2)]
    found = opened(groups, min_cell=5, correction=True, missing=rng.choice([0, 2, 7], 2))
    assert len(found.quantiles) == 9
    assert_quartiles_hold(found, groups)
    pvalue = stats.mannwhitneyu(*groups, method="asymptotic").pvalue
    expected = stats.chi2.isf(pvalue, 1)
    assert found.test.least <= expected <= found.test.most


@pytest.mark.parametrize("value", [0, -1e15, 1e15, 1e-18, 9.9999996, -0.3, 0.1 + 0.2, 1234567.4])
def test_a_value_is_found_to_seven_digits(value):
    found = opened([[value]])
    assert found.quantiles[0, 2].least == float(f"{value:.7g}")
    assert found.test is Untested.ONE_GROUP


def test_counts_weigh_as_so_many_records():
    groups = [np.array([1.0, 2, 3, 9]), np.array([2.0, 3, 4])]
    weights = [np.array([500, 1, 499, 1000]), np.array([70, 900, 30])]
    pooled = list(map(np.repeat, groups, weights))
    found = opened(groups, weights=weights)
    assert_quartiles_hold(found, pooled)
    assert found.test.least == pytest.approx(stats.kruskal(*pooled).statistic, rel=1e-8)

    many = opened(groups, weights=[own * 10**8 for own in weights])
    assert many.quantiles == found.quantiles
    assert many.test is Untested.TOO_MANY_RECORDS


def test_empty_groups_and_constant_columns():
    found = opened([[1, 2, 3], [], [4, 5]], missing=[0, 9, 0])
    assert found.n == [(3, 3), (0, 0), (2, 2)]
    assert (found.test.dof, found.test.least) == (1, pytest.approx(3))
    assert opened([[7, 7], [7]]).test is Untested.CONSTANT
    assert opened([[], []], missing=[3, 3]).quantiles == {}


@pytest.mark.parametrize(("min_cell", "missing"), [(0, 0), (5, [2, 0])])
def test_real_keepers_open_the_same(min_cell, missing):
    rng = np.random.default_rng(1)
    groups = [np.append(rng.poisson(9, 30), 1e9), np.append(rng.poisson(11, 25), 1e9 + 1)]
    sites = dealt(groups, missing)
    start = program(groups, min_cell, correction=True)
    sealed, plain = Keepers().run(start, sites), run_in_clear(start, sites)
    assert (sealed.n, sealed.quantiles) == (plain.n, plain.quantiles)
    assert sealed.test[:2] == pytest.approx(plain.test[:2], rel=1e-8)


@pytest.mark.parametrize("calls", [3, 15])
def test_records_that_change_between_sums_give_no_answer(calls):
    groups = [np.arange(9), np.arange(7)]
    seen = []

    def at_site(site):
        seen.append(site)
        return site if len(seen) <= calls else site._replace(weights=2 * site.weights)

    with pytest.raises(RecordsChangedError):
        run_in_clear(program(groups, 0, at_site=at_site), dealt(groups))


# Under min_cell


@pytest.mark.parametrize(
    ("n", "missing", "quarters"),
    [
        (10, 0, set()),
        (11, 0, {2}),
        (20, 0, {2}),
        (21, 0, {1, 2, 3}),
        # A hidden n counts as the least that it can be, whatever it is.
        (14, 1, set()),
        (12, 4, {2}),
        (23, 1, {2}),
        (21, 4, {1, 2, 3}),
    ],
)
def test_a_value_that_is_opened_has_five_on_each_side(n, missing, quarters):
    found = opened([np.arange(n), np.arange(40)], min_cell=5, missing=[missing, 0])
    assert {quarter for group, quarter in found.quantiles if group == 0} == quarters
    for quarter in quarters:
        least, most, _ = found.quantiles[0, quarter]
        assert 5 <= np.floor(least) <= np.ceil(most) <= n - 1 - 5
    assert isinstance(found.test, RankStatistic) == bool(quarters)


@pytest.mark.parametrize(
    ("n", "missing", "bounds"),
    [(35, 5, (35, 35)), (38, 2, (36, 39)), (3, 37, (0, 40)), (0, 40, (0, 0)), (4, 4, (0, 8))],
)
def test_the_number_of_values_is_hidden_as_beside_a_mean(n, missing, bounds):
    found = opened([np.arange(n), np.arange(40)], min_cell=5, missing=[missing, 0])
    assert found.n == [bounds, (40, 40)]
    # The quartiles of all would show on which side a few values lie.
    assert ((2, 2) in found.quantiles) == (bounds[0] > 0 or n == 0)


def test_a_small_group_withholds_everything():
    found = opened([np.arange(4), np.arange(40)], min_cell=5)
    assert (found.n, found.quantiles) == (None, {})


def test_the_quartiles_of_every_candidate_for_a_hidden_n_look_alike():
    """Each candidate has the same two neighbours at its own ranks, and type 2 would tell them."""
    answers = []
    for n in range(36, 40):
        lower_ranks = [-(-n // 4), -(-n // 2), 3 * n // 4]
        values = np.searchsorted(lower_ranks, np.arange(1, n + 1)) * 10
        found = opened([values], min_cell=5, missing=40 - n)
        assert_quartiles_hold(found, [values])
        answers.append((found.n, found.quantiles))
    assert answers == [answers[0]] * 4


@pytest.mark.parametrize("shift", [0, 0.3, 1, 2, 50])
def test_the_statistic_allows_every_candidate_for_a_hidden_n(shift):
    """Without ties, z² follows from n and a whole number U. Its digits would single n out."""
    rng = np.random.default_rng(5)
    groups = [rng.normal(shift, 1, 23), rng.normal(0, 1, 30)]
    test = opened(groups, min_cell=5, missing=[1, 0]).test
    for n in range(20, 24):
        distances = np.abs(np.arange(30 * n + 1) - 15 * n)
        possible = np.maximum(distances - 0.5, 0) ** 2 / (30 * n * (n + 31) / 12)
        assert ((test.least <= possible) & (possible < test.most)).any()


@pytest.mark.parametrize(
    ("first", "second", "missing", "fate"),
    [
        ([60, 2], [50, 9], 0, "withheld"),
        ([60, 5], [50, 9], 0, "exact"),
        ([60, 5], [50, 9], 1, "withheld"),
        ([60, 0], [50, 0], 0, "withheld"),
        ([70, 19, 1], [60, 30, 0], 0, "withheld"),
        ([70, 19, 5], [60, 30, 0], 0, "exact"),
        ([30, 40, 19, 1], [30, 30, 30, 0], 0, "rounded"),
        ([30, 40, 19, 5], [30, 30, 30, 0], 0, "exact"),
        ([60, 1, 1, 1, 1] + [0] * 8, [20] + [1] * 12, 0, "withheld"),
        ([60, 1, 1, 1, 1, 1] + [0] * 7, [20] + [1] * 12, 0, "exact"),
    ],
)
def test_a_statistic_that_could_give_a_small_count(first, second, missing, fate):
    groups = [np.repeat(np.arange(len(counts)), counts) for counts in (first, second)]
    test = opened(groups, min_cell=5, missing=[missing, 0]).test
    if fate == "withheld":
        assert test is Untested.FEW_VALUES
        return
    expected = stats.chi2.isf(stats.mannwhitneyu(*groups, method="asymptotic").pvalue, 1)
    assert test.least <= expected <= test.most
    if fate == "exact":
        assert test.least == pytest.approx(test.most, rel=2**-11)
    else:
        assert np.sqrt(test.most) - np.sqrt(test.least) == pytest.approx(1 / 32)
