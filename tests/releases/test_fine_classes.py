"""The classes of a sealed histogram: their stated precision, and what is opened to choose them."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from statsmodels.duration.survfunc import survdiff

from fedchi2_flwr.releases.summands.ordered.fine_classes import fine_classes
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator.calculation import Calculation
from fedchi2_flwr.secagg.calculator.plain_run import PlainCalculator, run_in_clear
from tests.support.calculating import Keepers

ON_A_LATTICE = {
    "days": lambda rng, n: rng.integers(0, 10_958, n),
    "tenths": lambda rng, n: rng.normal(3, 2, n).round(1),
    "fives": lambda rng, n: 5 * rng.integers(16, 40, n),
    "years": lambda rng, n: rng.integers(0, 10_958, n) / 365.25,
    "months": lambda rng, n: rng.integers(0, 3000, n) / 30.44,
    "weeks": lambda rng, n: rng.integers(0, 3000, n) * (1 / 7),
    "thousands": lambda rng, n: 1000 * rng.integers(50, 600, n),
    "yes or no": lambda rng, n: np.arange(n) % 2,
    "negative": lambda rng, n: -rng.integers(200, 300, n) / 4,
}
OTHERS = {
    "normal": lambda rng, n: rng.normal(0, 1, n),
    "offset": lambda rng, n: rng.normal(1000, 1, n),
    "mostly zero": lambda rng, n: rng.exponential(3, n) * (rng.random(n) < 0.3),
    "lognormal": lambda rng, n: rng.lognormal(0, 3, n),
    "long-tailed counts": lambda rng, n: rng.lognormal(6, 3, n).round(),
    "both tails": lambda rng, n: rng.standard_cauchy(n),
    "huge": lambda rng, n: rng.lognormal(0, 1, n) * 1e30,
    "tiny": lambda rng, n: rng.lognormal(0, 1, n) * 1e-30,
    "p-values": lambda rng, n: 10 ** -rng.uniform(0, 250, n),
    "constant": lambda rng, n: np.full(n, 0.37),
}
KINDS = ON_A_LATTICE | OTHERS


def program(**settings):
    return partial(fine_classes, lambda site: site.T, name="x", **settings)


def at_sites(values, weights=None):
    weights = np.ones(len(values)) if weights is None else weights
    return np.array_split(np.column_stack([values, weights]), 3)


def classes_of(values, min_cell=0, weights=None, **settings):
    return run_in_clear(program(min_cell=min_cell, **settings), at_sites(values, weights))


def opened(values, **settings):
    calculation = Calculation([program(**settings)], ())
    limbs = sum(wide.to_integers(calculation.upload(site)) for site in at_sites(values))
    return PlainCalculator(on_floats=True).calculate(calculation, limbs)


def assert_precision_holds(classes, values):
    stated = classes.precision
    values = np.sort(values)
    assert (values < stated.low - 1e-12 * abs(stated.low)).sum() <= stated.few
    assert (values > stated.high + 1e-12 * abs(stated.high)).sum() <= stated.few
    places = classes.of(values)
    for place in np.unique(places):
        own = values[places == place]
        if own[0] > stated.high or own[-1] < stated.low:
            continue
        ends = np.array([own[0], own[-1], classes.values[place]])
        allowed = stated.absolute + stated.relative * np.abs(ends[:2] - stated.centre).min()
        assert np.ptp(ends) <= allowed + 2e-12 * np.abs(ends).max()
    assert (classes.of(classes.values) == np.arange(classes.size)).all()


def test_a_case_on_paper():
    # Whole numbers, of which the greatest lies between 4 and 8.
    classes = classes_of([1, 2, 2, 3, 7], cuts=[2, 2.5])
    assert classes.precision.words("times") == "Times are ordered exactly, in steps of 1."
    assert classes.scale == 8
    assert classes.values[classes.of([1, 2, 3, 7])].tolist() == [1, 2, 3, 7]
    assert classes.before(2) == classes.of(2) == classes.below(2) - 1
    assert classes.of(2) < classes.before(2.5) < classes.below(2.5) <= classes.of(3)


@pytest.mark.parametrize("kind", ON_A_LATTICE)
@pytest.mark.parametrize("min_cell", [0, 5])
def test_each_point_of_a_lattice_has_its_own_class(kind, min_cell):
    values = ON_A_LATTICE[kind](np.random.default_rng(1), 300).astype(float)
    centre = np.median(values) if values.min() < 0 else None
    classes = classes_of(values, min_cell, centre=centre)
    assert classes.precision.relative == 0
    assert classes.precision.is_exact == (min_cell == 0)
    assert (stats.rankdata(classes.of(values)) == stats.rankdata(values)).all()
    assert classes.values[classes.of(values)] == pytest.approx(values, rel=1e-15)


@pytest.mark.parametrize("kind", KINDS)
def test_the_stated_precision_holds_for_every_record(kind):
    rng = np.random.default_rng(2)
    for case in range(8):
        values = KINDS[kind](rng, rng.choice([3, 6, 12, 200])).astype(float)
        # Slips of the unit, of the sign and of the last digit.
        slips = rng.choice([1e3, 1e9, -1, 1e-4, 1.003], rng.integers(0, 7))
        values = np.append(values, slips * rng.choice(values, len(slips)))
        centre = np.median(values) if case % 4 else None
        classes = classes_of(values, rng.choice([0, 2, 5]), centre=centre, cuts=values[:2])
        assert_precision_holds(classes, values)
        assert classes.size < 17_500


@pytest.mark.parametrize("kind", sorted(OTHERS.keys() - {"constant", "p-values"}))
def test_a_rank_test_on_the_classes_is_close_to_the_exact_one(kind):
    rng = np.random.default_rng(3)
    values = OTHERS[kind](rng, 1000)
    places = classes_of(values, 5, centre=np.median(values)).of(values)
    on_classes, exact = (stats.kruskal(*np.split(own, 2)).statistic for own in (places, values))
    # The root of H is a z-score, whose own standard error is 1.
    assert np.sqrt(on_classes) == pytest.approx(np.sqrt(exact), abs=0.01)


@pytest.mark.parametrize("kind", ["lognormal", "long-tailed counts", "mostly zero", "tiny"])
def test_a_log_rank_test_on_the_classes_is_close_to_the_exact_one(kind):
    rng = np.random.default_rng(4)
    times = OTHERS[kind](rng, 1000)
    events = rng.random(1000) < 0.7
    groups = np.arange(1000) % 2
    places = classes_of(times, 5).of(times)
    on_classes, exact = (survdiff(own, events, groups)[0] for own in (places, times))
    assert np.sqrt(on_classes) == pytest.approx(np.sqrt(exact), abs=0.03)


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize(("n", "for_ranks", "for_times"), [(30, 0.05, 0.3), (300, 0.02, 0.07)])
def test_ties_within_classes_move_a_z_score_this_little(n, for_ranks, for_times):
    rng = np.random.default_rng(9)
    groups = np.arange(n) % 2
    for kind in ("days", "mostly zero", "lognormal", "long-tailed counts", "huge"):
        for min_cell in [0, 5] * 10:
            values = KINDS[kind](rng, n).astype(float)
            places = classes_of(values, min_cell, centre=np.median(values)).of(values)
            on_classes, exact = (stats.kruskal(own[::2], own[1::2])[0] for own in (places, values))
            assert np.sqrt(on_classes) == pytest.approx(np.sqrt(exact), abs=for_ranks)

            events = rng.random(n) < 0.7
            places = classes_of(values, min_cell).of(values)
            on_classes, exact = (survdiff(own, events, groups)[0] for own in (places, values))
            assert np.sqrt(on_classes) == pytest.approx(np.sqrt(exact), abs=for_times)


@pytest.mark.parametrize("min_cell", [0, 5])
@pytest.mark.parametrize("others", [np.arange(50) / 10, np.random.default_rng(5).random(50)])
def test_rounding_errors_split_no_tie(others, min_cell):
    twins = np.array([[0.3, 0.1 + 0.2], [0.3, 64.3 - 64], [0.5, 0.7 - 0.2], [1, 0.1 * 3 / 0.3]])
    values = np.append(others, twins)
    for settings in ({}, {"centre": 0.3}, {"cuts": [0.3, 0.1 + 0.2, 1]}):
        first, second = classes_of(values, min_cell, **settings).of(twins.T)
        assert (first == second).all()


def test_a_difference_that_should_be_zero_ties_with_zero():
    values = np.append(np.arange(20) / 10, 0.1 + 0.2 - 0.3)
    classes = classes_of(values)
    assert classes.precision.step == 0.1
    assert classes.of(values[-1]) == classes.of(0)


@pytest.mark.parametrize("kind", ["days", "years", "lognormal", "mostly zero"])
def test_classes_count_the_values_on_each_side_of_a_cut(kind):
    values = KINDS[kind](np.random.default_rng(6), 200).astype(float)
    cuts = [0, values[0], values[1] + 1e-6, 4, 1e12]
    classes = classes_of(values, 5).with_cuts(cuts)
    for cut in cuts:
        assert (classes.of(values) < classes.below(cut)).sum() == (values <= cut).sum()
        assert (classes.of(values) < classes.before(cut)).sum() == (values < cut).sum()


def test_a_few_odd_values_keep_their_ranks():
    values = np.append(np.arange(100), [0.5, 7.25, 150, 170, 99_999])
    classes = classes_of(values, 5)
    assert (stats.rankdata(classes.of(values)) == stats.rankdata(values)).all()
    assert classes.precision.words("times") == (
        "Times are ordered exactly, but any unusual ones may count as tied: at most 4 that are not "
        "whole numbers, and at most 4 past each end of the range 0 to 128."
    )


def test_the_precision_of_widening_classes_is_put_into_words():
    values = 1000 + np.array([-3.9, -np.sqrt(2), 0, 1 / np.pi, np.e])
    assert classes_of(values, centre=1000).precision.words() == (
        "Values count as tied only if they differ by less than 1/256 of their distance from 1000."
    )


def test_a_weight_counts_as_that_many_records():
    values = np.array([1, 2, 3.5, 900, 0.123, 1e6])
    weights = np.array([7, 1, 5, 5, 0, 4])
    assert classes_of(values, 5, weights).facts == classes_of(values.repeat(weights), 5).facts


def test_the_largest_floats_and_no_values_at_all_are_no_fault():
    values = np.array([-1.7e308, 5e-324, 1, 2, 1.7e308])
    assert (np.diff(classes_of(values, centre=1).of(values)) > 0).all()
    assert classes_of(np.zeros(0), 5).precision.step is None


@pytest.mark.parametrize("farthest", [[40, 41, 42, 43], [70, 1e3 + 0.37, 1e9, 1e200]])
def test_nothing_opened_tells_where_the_farthest_few_lie(farthest):
    values = np.arange(1, 40)
    usual = opened(np.append(values, [39] * 4), min_cell=5)
    assert opened(np.append(values, farthest), min_cell=5) == usual


def test_nothing_opened_tells_the_greatest_of_exactly_k_values():
    first, second = (opened([0] * 20 + [3, 7, 9, 11, last], min_cell=5) for last in (13, 5000))
    assert first == second


def test_nothing_is_opened_about_fewer_than_k_values():
    assert opened([100, -13, 0.77, 1e9], min_cell=5) == opened(np.zeros(0), min_cell=5)


def test_cuts_change_nothing_that_is_opened():
    values = np.random.default_rng(7).lognormal(0, 1, 30)
    assert opened(values, min_cell=5, cuts=np.sort(values)) == opened(values, min_cell=5)


@pytest.mark.parametrize(("kind", "min_cell"), [("years", 5), ("both tails", 0), ("fives", 1000)])
def test_the_keepers_choose_the_same_classes(kind, min_cell):
    values = KINDS[kind](np.random.default_rng(8), 3000)
    start = program(min_cell=min_cell, centre=np.median(values))
    keepers = Keepers()
    sealed = keepers.run(start, at_sites(values))
    assert sealed.facts == run_in_clear(start, at_sites(values)).facts
    assert keepers.exchanges == 2
