"""Under min_cell, what survival curves open gives no small count by subtraction."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

from fedchi2_flwr.releases.summands.ordered.curve_values import CurveShortfall, NoLogRank
from tests.support.calculating import Keepers
from tests.support.followed import curves_in_clear, curves_program, followed, records


def shown(curve):
    return [point is not None for point in curve.points]


def steps(*events, censored=0, group=0):
    """Return so many events at the times 1, 2, 3 and so on, and the censored records after them."""
    weights = [*events, censored]
    flags = [1] * len(events) + [0]
    return records(range(1, len(weights) + 1), flags, group, site=[0, 1, 2], weight=weights)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (steps(0, 3, 6, 9, 3, censored=9), [1, 0, 1, 0, 1]),
        # Each step counts from the last time shown, and not from the time before.
        (steps(2, 2, 2, 0, 5, censored=9), [0, 0, 1, 1, 1]),
        (steps(5, 4, 1, 4, 5, censored=9), [1, 0, 1, 0, 1]),
        # With only a few events, no time tells where they lie.
        (steps(0, 0, 3, 0, 0, censored=30), [0, 0, 0, 0, 0]),
        (steps(0, 0, 0, 0, 0, censored=30), [1, 1, 1, 1, 1]),
        (steps(5, 5, 5, 0, 0, censored=4), [1, 1, 0, 0, 0]),
        (steps(5, 5, 5, 0, 0), [1, 1, 0, 0, 0]),
    ],
)
def test_the_times_that_are_shown_under_seal(frame, expected):
    found = Keepers().run(*curves_program(frame, times=[1, 2, 3, 4, 5], min_cell=5))[0]
    assert shown(found.curves[0]) == expected


@pytest.mark.parametrize("seed", range(24))
def test_no_small_count_follows_and_no_time_is_skipped_needlessly(seed):
    rng = np.random.default_rng(seed)
    k = int(rng.choice([3, 5, 7]))
    frame = followed(rng, int(rng.integers(50, 150)), scale=8, censoring=rng.choice([0, 0.1, 1]))
    times = np.sort(rng.choice(25, 10, replace=False))
    found = curves_in_clear(frame, on_floats=True, times=times, min_cell=k)

    def is_small(count):
        return 0 < count < k

    for curve, (_, own) in zip(found.curves, frame.groupby("group"), strict=True):
        fit = SurvfuncRight(own.time, own.event)
        if curve.events is not None:
            assert not any(map(is_small, (curve.events, curve.n - curve.events)))
        before = 0
        for earlier, time, point in zip([0, *times], times, curve.points, strict=False):
            by_then = own.event[own.time <= time].sum()
            at_risk = (own.time >= time).sum()
            left = at_risk - own.event[own.time == time].sum()
            pieces = by_then - before, own.event.sum() - by_then
            is_close_and_flat = 5 * earlier > 4 * time and not pieces[0] and pieces[1] > 0
            assert (point is None) == (any(map(is_small, pieces)) or left < k or is_close_and_flat)
            if point:
                before = by_then
                survival = np.append(1, fit.surv_prob)[(fit.surv_times <= time).sum()]
                assert point.survival == pytest.approx(survival, abs=2.0**-15)
                least, most = point.at_risk
                assert least <= at_risk <= most
                # Less any count that is known, the range holds 0 or a count that is not small.
                assert most == curve.n or most - least + 1 > k


@pytest.mark.parametrize("before", [0, 10], ids=["the first event", "a later one"])
def test_close_times_do_not_tell_whether_someone_had_the_event_on_a_day(before):
    def at_90_and_91(day):
        frame = records([30, day, 200, 365], [1, 1, 1, 0], weight=[before, 1, 10, 20])
        return Keepers().run(*curves_program(frame, times=[90, 91], min_cell=5))[0].curves

    assert at_90_and_91(91) == at_90_and_91(150)
    assert shown(at_90_and_91(91)[0]) == [True, False]


def test_a_flat_stretch_is_shown_if_it_is_long_or_the_curves_last():
    frame = records([20, 100, 365], [1, 1, 0], weight=[6, 7, 20])
    times = [0, 1, 7, 30, 72, 90, 180, 360, 365]
    assert all(shown(curves_in_clear(frame, times=times, min_cell=5).curves[0]))


def test_at_two_a_skipped_step_need_not_be_one_event():
    (curve,) = curves_in_clear(steps(2, 1, 3, censored=9), times=[1, 2], min_cell=2).curves
    assert shown(curve) == [False, True]


def test_a_small_group_is_named_and_nothing_else_is_opened():
    frame = pd.concat([steps(9, 9), steps(2, 2, group=1), steps(5, group=3)])
    found = curves_in_clear(frame, min_cell=5)
    assert (found.shortfall, found.levels) == (CurveShortfall.SMALL_GROUPS, (1,))


@pytest.mark.parametrize(
    ("second", "has_test"),
    [(steps(2, 2, censored=30, group=1), False), (steps(15, 15, censored=1, group=1), True)],
    ids=["few events", "few censored"],
)
def test_one_small_count_of_events_withholds_those_of_all_groups(second, has_test):
    found = curves_in_clear(pd.concat([steps(9, 9, censored=20), second]), min_cell=5)
    assert [curve.events for curve in found.curves] == [None, None]
    assert (found.test is not NoLogRank.FEW_EVENTS) == has_test


def test_a_group_without_events_has_its_curve_and_its_test():
    frame = pd.concat([steps(9, 9, censored=20), steps(0, 0, censored=30, group=1)])
    found = curves_in_clear(frame, times=[2], min_cell=5)
    assert (found.curves[1].events, found.curves[1].points[0].survival) == (0, 1)
    assert found.test.statistic == curves_in_clear(frame).test.statistic


@pytest.mark.parametrize(
    ("frame", "median", "is_withheld"),
    [
        (records(range(1, 11)), 5.5, False),
        (records(range(1, 10)), None, True),
        # Ties count on both sides.
        (records([7] * 10), 7, False),
        # Most are lost early, so the curve passes one half with four records left.
        (records([0, *range(1, 9)], [0] + [1] * 8, weight=[30] + [1] * 8), None, True),
        # The curve rests at one half, and the time that ends the rest is among the last few.
        (records([1, 2, 3], [1, 0, 1], weight=[10, 8, 2]), None, True),
        (steps(5, censored=20), None, False),
        # In a group of eight, to reach one half or not would tell 4 events from 3.
        (steps(4, censored=4), None, True),
        (steps(3, censored=5), None, True),
    ],
)
def test_a_median_needs_records_on_each_side(frame, median, is_withheld):
    (curve,) = Keepers().run(*curves_program(frame, times=[1], min_cell=5))[0].curves
    assert (curve.median, curve.is_median_withheld) == (median, is_withheld)


def test_a_test_that_rests_on_one_event_is_withheld():
    """The second group is lost after the first event."""
    frame = pd.concat([steps(1, 0, 20), steps(0, censored=20, group=1)])
    assert curves_in_clear(frame, min_cell=5).test is NoLogRank.WEAK_CONTRAST
    assert curves_in_clear(frame).test.dof == 1


def test_a_test_within_sites_is_not_that_of_one_site():
    frame = followed(np.random.default_rng(0), 200, scale=5)
    # Only the first site has both groups, but for four records at the second.
    frame["site"] = np.where(frame.index < 100, 0, 2 + frame.group)
    frame.loc[100:103, "site"] = 1
    assert curves_in_clear(frame, min_cell=5, by_site=True).test is NoLogRank.FEW_SITES
    frame.loc[100:130, "site"] = 1
    assert curves_in_clear(frame, min_cell=5, by_site=True).test.dof == 1
