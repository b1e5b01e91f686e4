"""The program for survival curves, against statsmodels, SciPy and R on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.releases.summands.ordered.curve_values import CurveShortfall, NoLogRank
from fedchi2_flwr.secagg.calculator.calculation import Calculation
from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
from tests.support.calculating import Keepers
from tests.support.followed import FollowedSite, curves_in_clear, curves_program, followed, records

on_both_routes = pytest.mark.parametrize("by_site", [False, True], ids=["pooled", "within sites"])


def under_seal(frame, **settings):
    return Keepers().run(*curves_program(frame, **settings))[0]


def reference_test(frame, by_site=False):
    rows = frame.loc[frame.index.repeat(frame.weight)]
    strata = rows.site.to_numpy() if by_site else None
    return survdiff(
        rows.time.to_numpy(), rows.event.to_numpy(), rows.group.to_numpy(), strata=strata
    )[0]


def reference_median(fit):
    """Follow `print.survfit` of R."""
    reached = fit.surv_times[fit.surv_prob < 0.5 + 1e-8]
    passed = fit.surv_times[fit.surv_prob < 0.5 - 1e-8]
    if not len(reached):
        return None
    return (reached[0] + passed[0]) / 2 if len(passed) else reached[0]


def assert_curves_agree(found, frame, rel=1e-7):
    assert [curve.level for curve in found.curves] == sorted(set(frame.group))
    for curve in found.curves:
        own = frame[frame.group == curve.level]
        fit = SurvfuncRight(own.time, own.event, freq_weights=own.weight.to_numpy(float))
        assert (curve.n, curve.events) == (own.weight.sum(), own.weight @ own.event)
        median = reference_median(fit)
        assert curve.median == (median and pytest.approx(median, rel=1e-12))
        for time, point in zip(found.times, curve.points, strict=True):
            last = np.searchsorted(fit.surv_times, time, "right")
            survival = np.append(1, fit.surv_prob)[last]
            at_risk = own.weight[own.time >= time].sum()
            assert point.at_risk == (at_risk, at_risk)
            if survival < 1e-12:
                assert point[:2] == (0, None)
            elif not at_risk:
                assert point[:2] == (None, None)
            else:
                assert point.survival == pytest.approx(survival, abs=found.step)
                sums = np.cumsum(fit.n_events / fit.n_risk / (fit.n_risk - fit.n_events + 1e-300))
                assert point.greenwood == pytest.approx(np.append(0, sums)[last], rel=rel)


def test_a_case_on_paper():
    """Group 0 has events at 1 and 3, and a censoring at 2. Group 1 has events at 2 and 4.

    At 1, 2 and 3, group 0 has 3 of 5, 2 of 4 and 1 of 2 at risk. So U = 2 - 3/5 - 1/2 - 1/2 = 0.4,
    and V = 6/25 + 1/4 + 1/4 = 0.74.
    """
    frame = records([1, 2, 3, 2, 4], [1, 0, 1, 1, 1], [0, 0, 0, 1, 1], site=[0, 1, 2])
    found = under_seal(frame, times=[0, 2, 3])
    first, second = found.curves
    assert [point.survival for point in first.points] == pytest.approx([1, 2 / 3, 0])
    assert [point.greenwood for point in first.points] == pytest.approx([0, 1 / 6, None])
    assert [point.at_risk[0] for point in first.points] == [3, 2, 1]
    assert [point.survival for point in second.points] == [1, 0.5, 0.5]
    assert (first.median, second.median) == (3, 3)
    assert found.test.statistic == pytest.approx(0.4**2 / 0.74, abs=found.test.step)
    assert (found.test.dof, found.test.is_sparse) == (1, True)


@pytest.mark.parametrize(("by_site", "statistic"), [(False, 2.699358008), (True, 2.439381533)])
def test_three_groups_under_seal_agree_with_r(by_site, statistic):
    """The figures are from R's `survival`.

    f <- survfit(Surv(time, event) ~ group); print(f); summary(f, times = c(0, 5, 9))
    survdiff(Surv(time, event) ~ group); survdiff(Surv(time, event) ~ group + strata(site))
    """
    frame = records(
        [0, 2, 2, 3, 5, 5, 5, 8, 9, 12, 1, 2, 4, 5, 7, 9, 9, 13, 14, 14, 3, 3, 6, 10, 11, 15],
        [1, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 1, 0, 1, 0, 1, 0, 0, 0],
        np.repeat([0, 1, 2], [10, 10, 6]),
        site=[0, 1],
    )
    found = under_seal(frame, times=[0, 5, 9], by_site=by_site)
    points = found.curves[0].points
    assert [point.at_risk[0] for point in points] == [10, 6, 2]
    assert [point.survival for point in points] == pytest.approx([0.9, 0.4571428571, 0.3047619048])
    errors = [point.survival * point.greenwood**0.5 for point in points]
    assert errors == pytest.approx([0.09486832981, 0.16617809829, 0.16659344034])
    assert [curve.median for curve in found.curves] == [5, 9, None]
    assert (found.test.statistic, found.test.dof) == (pytest.approx(statistic), 2)


@pytest.mark.parametrize(
    ("event", "median"), [([1, 1, 1, 1], 3), ([1, 1, 0, 1], 5), ([1, 1, 0, 0], 2)]
)
def test_a_curve_at_exactly_one_half_has_the_median_that_r_prints(event, median):
    assert under_seal(records([1, 2, 4, 8], event)).curves[0].median == median


def with_a_long_tail(rng):
    frame = followed(rng, 80, scale=3)
    frame.loc[:2, "time"] = rng.integers(50, 250, 3)
    return frame


KINDS = {
    "heavy ties, and time 0": lambda rng: followed(rng, 150, groups=3, scale=2),
    "a long tail": with_a_long_tail,
    "tiny sites": lambda rng: followed(rng, 60, sites=25, scale=6),
    "no censoring": lambda rng: followed(rng, 24, scale=8, censoring=0),
    "a group that dies out": lambda rng: followed(rng, 50, groups=3, scale=10, effect=1.5),
    "a group without events": lambda rng: followed(rng, 60, scale=8).eval("event = event * group"),
    "tenths": lambda rng: followed(rng, 70, scale=10).eval("time = time / 10"),
    "counts": lambda rng: followed(rng, 40, scale=5).assign(weight=rng.integers(1, 60, 40)),
    "many groups": lambda rng: followed(rng, 200, groups=8, scale=4, effect=0.1),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_curves_and_tests_agree_with_statsmodels(kind, seed):
    frame = KINDS[kind](np.random.default_rng(seed))
    by_site = bool(seed % 2)
    times = () if seed < 2 else sorted({0, 0.35, *frame.time[:6], frame.time.max(), 400})
    found = curves_in_clear(frame, times=times, by_site=by_site)
    assert_curves_agree(found, frame)
    assert found.test.statistic == pytest.approx(reference_test(frame, by_site), abs=2e-7)
    assert found.test.dof == frame.group.nunique() - 1


def test_the_error_and_the_test_agree_with_statsmodels_and_scipy():
    frame = followed(np.random.default_rng(0), 300)
    found = curves_in_clear(frame, times=[10])
    samples = [own for _, own in frame.groupby("group")]
    fit = SurvfuncRight(samples[0].time, samples[0].event)
    (point,) = found.curves[0].points
    expected = fit.surv_prob_se[fit.surv_times <= 10][-1]
    assert point.survival * point.greenwood**0.5 == pytest.approx(expected)
    censored = [stats.CensoredData.right_censored(own.time, own.event == 0) for own in samples]
    assert found.test.statistic == pytest.approx(stats.logrank(*censored).statistic ** 2)
    assert not found.test.is_sparse


def test_continuous_times_agree_to_their_stated_precision():
    rng = np.random.default_rng(1)
    frame = followed(rng, 400).assign(time=lambda own: rng.lognormal(-own.group / 2, 2))
    found = curves_in_clear(frame, on_floats=True, times=[0.1, 1, 10])
    assert found.precision.relative <= 1 / 64
    assert found.test.statistic == pytest.approx(reference_test(frame), rel=5e-3)
    for curve, (_, own) in zip(found.curves, frame.groupby("group"), strict=True):
        fit = SurvfuncRight(own.time, own.event)
        assert curve.median == pytest.approx(reference_median(fit), rel=found.precision.relative)
        expected = [fit.surv_prob[fit.surv_times <= time][-1] for time in found.times]
        assert [point.survival for point in curve.points] == pytest.approx(expected, abs=1e-3)


@on_both_routes
def test_rounding_errors_split_no_tie(by_site):
    tenths = followed(np.random.default_rng(2), 90, scale=4)
    noisy = tenths.assign(time=(tenths.time / 10).where(tenths.index % 2 > 0, tenths.time * 0.1))
    assert noisy.time.nunique() > tenths.time.nunique()
    found = curves_in_clear(noisy, times=[0.3, 0.6], by_site=by_site)
    assert found.test.statistic == pytest.approx(reference_test(tenths, by_site), abs=2e-7)
    assert_curves_agree(found, tenths.eval("time = time / 10"))


@on_both_routes
def test_the_most_records_keep_their_digits_under_seal(by_site):
    frame = followed(np.random.default_rng(3), 60, groups=3, scale=3)
    frame.loc[5:, "weight"] = 1_800_000
    found = under_seal(frame, by_site=by_site)
    assert_curves_agree(found, frame)
    # No library takes counts, so these are the textbook's sums.
    deviations, covariance = np.zeros(3), np.zeros((3, 3))
    for _, own in frame.groupby(frame.site * by_site):
        for time in own.time.unique():
            at_risk = np.bincount(own.group, own.weight * (own.time >= time), 3)
            events = np.bincount(own.group, own.weight * own.event * (own.time == time), 3)
            shares = at_risk / at_risk.sum()
            deviations += events - shares * events.sum()
            spread = events.sum() * (at_risk - events).sum() / max(at_risk.sum() - 1, 1)
            covariance += spread * (np.diag(shares) - np.outer(shares, shares))
    expected = deviations[1:] @ np.linalg.solve(covariance[1:, 1:], deviations[1:])
    assert found.test.statistic == pytest.approx(expected, rel=1e-9)
    too_many = curves_in_clear(frame.assign(weight=2_000_000))
    assert too_many.shortfall is CurveShortfall.TOO_MANY_RECORDS


@on_both_routes
def test_a_group_that_is_never_at_risk_takes_a_degree_of_freedom(by_site):
    frame = followed(np.random.default_rng(4), 80, scale=5).eval("time = time + 1")
    lost = records([0, 0, 0], event=0, group=3)
    found = under_seal(pd.concat([frame, lost], ignore_index=True), by_site=by_site)
    assert [curve.level for curve in found.curves] == [0, 1, 3]
    assert found.test.statistic == pytest.approx(reference_test(frame, by_site), abs=2e-7)
    assert (found.test.dof, found.test.is_sparse) == (1, False)


def test_groups_that_share_no_site_add_their_statistics():
    rng = np.random.default_rng(5)
    first, second = followed(rng, 50, scale=5), followed(rng, 50, scale=5)
    second[["group", "site"]] += [2, 3]
    found = under_seal(pd.concat([first, second], ignore_index=True), by_site=True)
    expected = reference_test(first, True) + reference_test(second, True)
    assert (found.test.statistic, found.test.dof) == (pytest.approx(expected, abs=2e-7), 2)


@pytest.mark.parametrize(
    ("frame", "by_site", "reason"),
    [
        (records([3]), False, NoLogRank.ONE_GROUP),
        (records([1, 2, 3, 4], event=0, group=[0, 1]), False, NoLogRank.NO_COMPARISON),
        (records([0, 0, 0, 0], group=[0, 1]), False, NoLogRank.NO_COMPARISON),
        (records([1, 2, 3, 4], group=[0, 1], site=[0, 1]), True, NoLogRank.NO_COMPARISON),
    ],
)
def test_curves_without_a_test(frame, by_site, reason):
    found = curves_in_clear(frame, by_site=by_site)
    assert found.test is reason
    assert_curves_agree(found, frame)


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ([0, 0], [0]),
        ([5, 1022], np.arange(11) * 100),
        ([1, 3], [0, 1, 2, 3]),
        ([0.1, 0.7], np.arange(8) / 10),
        ([0.5, 47.5], np.arange(11) * 5),
    ],
)
def test_round_times_reach_the_end_of_follow_up(time, expected):
    assert curves_in_clear(records(time), on_floats=True).times == tuple(expected)


def test_a_negative_time_is_a_fault():
    with pytest.raises(RecordsError, match="negative") as refusal:
        curves_in_clear(records([3, -1, 4]))
    assert (refusal.value.fault, refusal.value.column) == (Fault.NOT_COUNTS, "time")


CHANGES = {
    "a record less": lambda frame: frame[1:],
    "longer follow-up": lambda frame: frame.eval("time = time + 100"),
    "another outcome": lambda frame: frame.eval("event = abs(event - (index == 0))"),
    "only the order": lambda frame: frame[::-1],
}


@pytest.mark.parametrize("change", CHANGES)
def test_records_that_change_between_the_sums_give_no_answer(monkeypatch, change):
    frame = followed(np.random.default_rng(6), 40, sites=1, scale=3)
    unchanged = curves_in_clear(frame)
    start, sites = curves_program(frame)
    upload = Calculation.upload

    def changing(calculation, site):
        is_changed = calculation.number and site is sites[1]
        return upload(calculation, FollowedSite(CHANGES[change](frame)) if is_changed else site)

    monkeypatch.setattr(Calculation, "upload", changing)
    found = run_in_clear(start, sites)[0]
    if change == "only the order":
        assert found.curves == unchanged.curves
    else:
        assert found.shortfall is CurveShortfall.RECORDS_CHANGED


def test_neither_an_upload_nor_the_exchanges_grow_with_a_sites_records(monkeypatch):
    frame = followed(np.random.default_rng(7), 600, scale=5).eval("site = 1 * (index > 1)")
    sizes = {}
    upload = Calculation.upload

    def measured(calculation, site):
        words = upload(calculation, site)
        sizes.setdefault(calculation.number, set()).add(words.size)
        return words

    monkeypatch.setattr(Calculation, "upload", measured)
    keepers = Keepers()
    keepers.run(*curves_program(frame, times=range(25), min_cell=5))
    assert [len(own) for own in sizes.values()] == [1, 1]
    assert keepers.exchanges <= 40


@pytest.mark.slow
def test_the_lung_data_give_the_published_figures(public_data):
    lung = pd.read_csv(public_data / "lung.csv").dropna(subset="inst")
    frame = records(lung.time, lung.status - 1, lung.sex - 1, lung.inst)
    for by_site, statistic in ((False, 10.205656), (True, 8.524467)):
        found = curves_in_clear(frame, min_cell=5, by_site=by_site)
        assert found.test.statistic == pytest.approx(statistic, abs=1e-6)
    assert [(own.n, own.events, own.median) for own in found.curves] == [
        (137, 111, 269),
        (90, 53, 426),
    ]
    assert [sum(map(bool, curve.points)) for curve in found.curves] == [7, 7]

    lung = lung.dropna(subset="pat.karno")
    scores = (lung["pat.karno"] // 10).astype(int)
    frame = records(lung.time, lung.status - 1, scores, lung.inst)
    test = curves_in_clear(frame, by_site=True).test
    assert (round(test.statistic, 1), test.dof) == (21.4, 7)


@pytest.mark.slow
@pytest.mark.rates
@on_both_routes
def test_the_log_rank_test_rejects_one_true_null_in_twenty(by_site):
    """With 2,000 studies, 4% and 6% lie two standard errors from 5%."""
    rng = np.random.default_rng(8)
    rejected = []
    for study in range(2_000):
        frame = followed(rng, 200, groups=2 + study % 2, scale=6, effect=0)
        test = curves_in_clear(frame, True, times=[5], min_cell=5, by_site=by_site).test
        rejected.append(stats.chi2.sf(test.statistic, test.dof) < 0.05)
    assert 0.04 <= np.mean(rejected) <= 0.06
