"""What the approval screen promises of survival curves holds, and what it warns of can happen."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.screen_sentences import Sentence
from tests.support.protocols import RESULT, Federated, totals_seen

# One person has the event on each day from 1 to 21, and nine are followed to day 30.
COHORT = pd.DataFrame({"days": [*range(1, 22), *[30] * 9], "died": [1] * 21 + [0] * 9})
ARMS = pd.concat([COHORT.assign(arm="A"), COHORT.assign(arm="B")], ignore_index=True)
CHECKED = 'min-cell = 5\nmethods = ["exact"]\n'
ALLOWED = CHECKED + "subgroups = true\ncount-excluded = true\n"
STUDY = {
    "analysis": "survival",
    "time": "days",
    "y": "died",
    "variables": {"died": [0, 1], "arm": ["A", "B"]},
    "min_cell": 5,
}


def files(frame):
    return [frame[site::3].to_csv(index=False) for site in range(3)]


def sites_of(frame=ARMS, rules=CHECKED):
    return Federated(Path(f"sites{len(list(Path().iterdir()))}"), files(frame), rules)


def said(sites, sentence, **settings):
    sections = sites.screen_sections(**STUDY | settings)
    statements = [each for part in sections.values() for each in part]
    return " ".join(each.text for each in statements if each.sentence is sentence)


def test_a_step_of_a_few_events_is_skipped():
    sites = sites_of()
    study = {"x": "arm", "times": [4, 5, 9, 10, 17, 21]}
    assert "1 to 4 events" in said(sites, Sentence.CURVE_SKIPS, **study)
    for curve in sites.run(**STUDY, **study).curves:
        assert list(curve.skipped) == [True, False, True, False, True, False]


def test_a_median_and_the_skipped_times_show_peoples_days():
    frame = ARMS[ARMS.arm == "A"][:-1].eval("days = days + 3")
    sites = sites_of(frame)
    assert said(sites, Sentence.CURVE_TIMES, times=[2, 3, 4, 5])
    (curve,) = sites.run(**STUDY, times=[2, 3, 4, 5]).curves
    assert curve.times[list(curve.skipped).index(True)] == frame.days.min()
    assert curve.median == frame.days.iloc[14]


@pytest.mark.slow
def test_a_median_can_give_the_size_of_a_skipped_step_next_to_it():
    """By day 13, 13 of the 29 have died. The median is the 15th, so just one died by day 17."""
    frame = ARMS[ARMS.arm == "A"][:-1].eval("days = days + 3 * (days > 13)")
    (curve,) = sites_of(frame).run(**STUDY, times=[13, 17]).curves
    assert round(curve.n * (1 - curve.survival[0])) == 13
    assert (list(curve.skipped), curve.median) == ([False, True], 18)


@pytest.mark.slow
def test_a_curve_and_its_error_can_show_that_one_record_was_censored():
    frame = ARMS[ARMS.arm == "A"].eval("died = died * (days != 1)")
    sites = sites_of(frame)
    assert said(sites, Sentence.EQUATIONS, times=[10])
    (curve,) = sites.run(**STUDY, times=[10]).curves
    (survival,), (error,) = curve.survival, curve.se
    assert curve.n - survival * (1 - survival) / error**2 == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_two_curves_show_one_persons_step():
    sites = sites_of()
    assert said(sites, Sentence.SUBTRACTION, x="arm", times=[10])
    first, second = (sites.run(**STUDY, x="arm", times=[day]).curves[0] for day in (10, 11))
    assert first.n * (first.survival[0] - second.survival[0]) == pytest.approx(1, abs=0.01)


def test_the_screen_names_all_that_is_chosen_and_opened():
    study = {"x": "arm", "times": [7, 14.5], "stratify_by_site": True}
    answer = said(sites_of(), Sentence.ANSWER, **study)
    assert (
        "survival curves of 'days' until 'died' is '1', by 'arm' (at the times 7, 14.5; the test "
        "is within sites)"
    ) in answer
    for fact in ("numbers at risk", "median", "log-rank", "records and events", "rough range"):
        assert fact in answer
    assert "log-rank" not in said(sites_of(), Sentence.ANSWER)


@pytest.mark.slow
def test_the_sites_are_told_only_sizes_and_the_rough_scale(monkeypatch):
    """The second cohort differs in all but those."""
    other = ARMS.assign(days=np.where(ARMS.arm == "A", 31 - ARMS.days, ARMS.days))
    other["days"] = other.days.clip(lower=5)
    totals = totals_seen(monkeypatch)
    for frame in (ARMS.assign(days=ARMS.days.clip(lower=5)), other):
        sites_of(frame).run(**STUDY, x="arm")
    told, answer, told_of_other, other_answer = (total.openings for total in totals)
    assert told == told_of_other
    assert answer != other_answer


@pytest.mark.slow
def test_curves_need_an_approval_or_a_policy_with_subgroups(deploy):
    refused = deploy(files(ARMS), CHECKED + "count-excluded = true", approving=False)
    assert refused.unless_approved("`subgroups`") in refused.outcome(**STUDY)
    assert (
        deploy(files(ARMS), CHECKED if refused.has_approvals else ALLOWED).outcome(**STUDY)
        == RESULT
    )


@pytest.mark.slow
def test_a_negative_time_names_no_site_and_the_advice_works(deploy):
    with_one = files(ARMS.eval("days = days - 3 * (index == 0)"))
    sites = deploy(with_one, ALLOWED)
    with pytest.raises((InputError, ProtocolError), match="--where 'days >= 0'") as refusal:
        sites.run(**STUDY)
    assert sites.label(0) not in str(refusal.value)
    assert sites.uploaders() == set(sites.numbers)
    if not sites.has_approvals:
        # Under min-cell, these keep to the subgroup of their first upload until an operator acts.
        sites = deploy(with_one, ALLOWED)
    assert sites.run(**STUDY, where="days >= 0").n == len(ARMS) - 1


@pytest.mark.slow
def test_curves_do_not_give_what_the_studys_table_1_hides():
    frame = ARMS.assign(days=ARMS.days.mask(ARMS.index < 2), age=np.arange(len(ARMS)) + 20)
    table1 = {"analysis": "table1", "y": "arm", "columns": ["age"], "numeric": ["age"]}
    curves = {"analysis": "survival", "time": "days", "y": "died", "x": "arm"}
    study = {"variables": STUDY["variables"], "min_cell": 5, "analyses": [table1, curves]}
    sites = sites_of(frame, 'min-cell = 5\nmethods = ["exact", "table"]\n')
    assert sites.run(**study).results[1].obstruction == "undoes_table1"
    first, second = sites.run(**study, where="days >= 0").results[1].curves
    assert (first.n, second.n) == (28, 30)
