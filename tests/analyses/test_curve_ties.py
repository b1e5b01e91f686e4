"""Times on no lattice share classes. The result must say when that moves a curve or the test."""

import re

import numpy as np
import pytest
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from fedchi2_flwr import survival
from fedchi2_flwr.releases.summands.ordered.curve_values import NoLogRank, allowed_lift
from tests.support.calculating import Keepers
from tests.support.followed import curves_in_clear, curves_program, records

DRAWS = {
    "exponential": lambda rng, n: rng.exponential(10, n),
    "Weibull": lambda rng, n: 10 * rng.weibull(3, n),
    "lognormal": lambda rng, n: rng.lognormal(2, 1, n),
    "crowded": lambda rng, n: rng.normal(1000, 1, n),
}


def drawn(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    until_event, until_lost = DRAWS[kind](rng, (2, n))
    time = np.minimum(until_event, until_lost)
    return records(time, (until_event < until_lost).astype(int), [0, 1], [0, 1, 2])


def statistic(frame, time=None):
    time = frame.time if time is None else time
    return survdiff(time.to_numpy(), frame.event.to_numpy(), frame.group.to_numpy())[0]


def study(frame, **settings):
    sites = [own for _, own in frame.groupby("site")]
    return survival(sites, **{"time": "time", "y": "event", "x": "group"} | settings)


@pytest.mark.parametrize("kind", ["exponential", "Weibull", "lognormal"])
@pytest.mark.parametrize("n", [30, 300])
def test_ordinary_times_pass_and_keep_the_stated_precision(kind, n):
    frame = drawn(kind, n)
    found = curves_in_clear(frame, on_floats=True)
    assert not found.ties_matter
    assert not found.test.ties_matter
    assert found.test.statistic**0.5 == pytest.approx(statistic(frame) ** 0.5, abs=0.05)
    for curve, (_, own) in zip(found.curves, frame.groupby("group"), strict=True):
        fit = SurvfuncRight(own.time, own.event)
        true = np.append(1, fit.surv_prob)[np.searchsorted(fit.surv_times, found.times, "right")]
        for point, expected in zip(curve.points, true, strict=True):
            if point.survival is not None:
                assert -1e-7 < point.survival - expected < allowed_lift(curve.n)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "matter"), [("crowded", True), ("exponential", False)])
def test_both_verdicts_under_seal(kind, matter):
    (found, *_) = Keepers().run(*curves_program(drawn(kind, 300), min_cell=5))
    assert (found.ties_matter, found.test.ties_matter) == (matter, matter)


def test_a_censoring_just_before_the_last_event_counts_only_where_it_is_shown():
    """The last event takes a third off the curve if the two tie, and half if not."""
    frame = records([*np.sqrt(np.arange(1, 4)), np.pi, np.pi + 1e-6, 5], [1, 1, 1, 0, 1, 0])
    assert curves_in_clear(frame, on_floats=True, times=[4]).ties_matter
    assert not curves_in_clear(frame, on_floats=True, times=[3]).ties_matter
    assert not curves_in_clear(frame, on_floats=True, times=[4], min_cell=3).ties_matter


def test_true_ties_at_0_and_at_the_end_of_follow_up_do_not_count():
    frame = drawn("exponential", 500)
    frame.loc[frame.time > np.e, ["time", "event"]] = np.e, 0
    frame.loc[:100, "time"] = 0
    found = curves_in_clear(frame, on_floats=True)
    assert (found.ties_matter, found.test.ties_matter) == (False, False)


def test_times_that_all_tie_are_not_taken_for_groups_that_never_meet():
    frame = records(1000 + np.sqrt(np.arange(40)) * 1e-4 + 0.1, group=[0, 1])
    assert curves_in_clear(frame).test is NoLogRank.ALL_TIED


@pytest.mark.slow
def test_crowded_times_are_unreliable_and_the_advice_works():
    frame = drawn("crowded", 300)
    result = study(frame)
    assert not result.reliable
    notices = {notice.code: str(notice) for notice in result.notices}
    assert "curve-ties-matter" in notices
    (formula,) = re.findall("formula '(.*?)'", notices["log-rank-ties-matter"])
    assert formula == "round(time, 1)"

    assert curves_in_clear(frame.round({"time": 1}), on_floats=True).precision.is_exact
    assert study(frame, stratify_by_site=True).reliable


@pytest.mark.slow
def test_an_approximate_test_prints_few_digits_and_its_verdicts_are_disclosed():
    result = study(drawn("exponential", 300))
    assert result.reliable
    expected = statistic(drawn("exponential", 300))
    assert f"χ² ≈ {expected:.1f}, dof = 1, p ≈ {stats.chi2.sf(expected, 1):.1g}\n" in str(result)
    assert "raises no survival shown by more than 0.014" in result.precision
    assert "close ones may have moved" in result.disclosure
    assert "changed between their two sums" in result.disclosure
