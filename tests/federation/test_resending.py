"""A network that loses, repeats and delays messages, and senders who never stop."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.federation import allowance, approvals, kept_replies
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.federation_messages import SIGNED, Encrypted
from tests.support.consortium import OPEN_POLICY, Consortium

TABLES = np.random.default_rng(0).poisson(30, (4, 3, 2))
STATISTIC = chi2_contingency(TABLES.sum(axis=0), correction=False).statistic
TABLE = {"method": "table"}


@pytest.fixture
def sites():
    return Consortium(TABLES, OPEN_POLICY)


@pytest.fixture
def clock(monkeypatch):
    """Let `time.sleep` move the clock and return at once. The list has each sleep."""
    sleeps = []
    monotonic = time.monotonic
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(sleeps))
    return sleeps


def events(sites, name="Aarau"):
    return [entry["event"] for entry in sites.log(name)]


def reason(sites, data, name="Aarau"):
    return sites.analyst().refusal(name, data, codec.decode(SIGNED, sites.relay(name, data)))


def lose_everything_once(sites):
    """Lose each request, then its reply, and bring all earlier messages again before each."""
    answered = []

    def repeat_all():
        for site, data, reply in answered:
            assert sites.responders[site].answer(data, 3) == reply

    def deliver(messages, timeout):
        for site, data in messages.items():
            # The request is lost. The other sites go ahead, and only stale messages reach this one.
            repeat_all()
            lost_reply = sites.responders[site].answer(data, 1)
            answered.append((site, data, lost_reply))
            yield site, sites.responders[site].answer(data, 2)
        repeat_all()

    sites.deliver = deliver


@pytest.mark.parametrize(
    ("policy", "settings"),
    [(None, {"min_cell": 5}), (OPEN_POLICY, {"variables": {}}), (OPEN_POLICY, {"epsilon": 4})],
    ids=["default policy", "discovery", "epsilon"],
)
def test_a_study_survives_a_loss_at_every_exchange_and_is_logged_once(policy, settings):
    sites = Consortium(TABLES, policy)
    undisturbed = sites.run(**settings)
    first = {name: events(sites, name) for name in sites.sites}
    lose_everything_once(sites)
    result = sites.inquiry(**settings).run()

    assert result.exchanges == undisturbed.exchanges
    assert {name: events(sites, name) for name in sites.sites} == {
        # Only a study's first run makes a data release, and notes what it has answered.
        name: logged + [event for event in logged if event not in ("frozen", "counted")]
        for name, logged in first.items()
    }
    if "epsilon" in settings:
        assert [site.node().past().epsilon for site in sites.sites.values()] == [8] * 4
        # At this epsilon, noise of 30 in the total is all but impossible.
        assert result.n == pytest.approx(TABLES.sum(), abs=30)
    else:
        assert result.keepers
        assert result.statistic == pytest.approx(STATISTIC, abs=1e-3)


def test_a_refusal_repeats_even_once_the_study_is_approved(sites):
    data, _ = sites.analyst().request("run", sites.inquiry().terms, 5)
    first = sites.relay("Aarau", data)
    logged = events(sites)
    sites.approve()
    assert (sites.relay("Aarau", data), events(sites)) == (first, logged)


@pytest.mark.parametrize("loss", ["time", "room", "restart"])
def test_a_reply_that_is_gone_is_never_made_again(sites, clock, monkeypatch, loss):
    if loss == "room":
        monkeypatch.setattr(kept_replies, "MOST_BYTES", 1)
    sites.run(epsilon=1)
    sent = [data for site, data, _ in sites.traffic if site == "Aarau"]
    sites.relay("Aarau", sites.analyst().request("status", None, 5)[0])
    logged = events(sites)
    if loss == "time":
        time.sleep(3601)
    if loss == "restart":
        sites.responders["Aarau"] = Responder(sites.sites["Aarau"])
    assert all(reason(sites, data) for data in sent)
    assert events(sites) == logged


def test_a_revocation_lets_a_released_reply_repeat_and_nothing_new_leave(sites):
    terms = sites.approve()
    relay = sites.relay

    def revoking_after_the_upload(site, data):
        reply = relay(site, data)
        if len(sites.traffic) == 4:
            sites.sites[site].approvals.revoke(terms)
            assert relay(site, data) == reply
        return reply

    sites.relay = revoking_after_the_upload
    with pytest.raises(ProtocolError, match="Aarau refused: the site has revoked"):
        sites.inquiry().run()
    assert events(sites).count("released") == 1


def test_a_stranger_neither_ends_a_run_nor_fills_the_log(sites, clock, monkeypatch):
    monkeypatch.setattr(allowance, "REPORTS_AT_ONCE", 5)
    monkeypatch.setattr(kept_replies, "MOST_REPLIES", 8)
    told = []
    responder = sites.responders["Aarau"] = Responder(sites.sites["Aarau"], told.append)
    sites.approve()
    inquiry = sites.inquiry()
    relay = sites.relay

    def among_garbage(site, data):
        reply = relay(site, data)
        if site == "Aarau":
            for number in range(10):
                garbage = b"%d %d" % (len(sites.traffic), number)
                relay(site, garbage)
                relay(site, codec.encode(Encrypted(inquiry._run_hash, garbage)))
                responder.note_foreign("train", 1)
            assert relay(site, data) == reply
        return reply

    sites.relay = among_garbage
    result = inquiry.run()
    assert result.statistic == pytest.approx(STATISTIC, abs=1e-3)
    counted = Counter(events(sites))
    assert (counted["refused"], counted["foreign"], len(told)) == (2, 1, 7)
    time.sleep(60)
    responder.note_foreign("train", 1)
    # Aarau is keeper a, and has no part in the last exchange.
    assert sites.log("Aarau")[-1]["omitted"] == 30 * (result.exchanges - 1) - 5


def test_an_analyst_over_the_limit_waits_and_slows_nobody_else(sites, clock, monkeypatch):
    monkeypatch.setattr(allowance, "REQUESTS_AT_ONCE", 1)
    card = Member.create(Path("bo"), MemberKeys.fresh("analyst"), "Bo").card
    sites.coordinator.add([card], replace=False)
    sites.join()
    Member("bo", "analyst").join(sites.coordinator.roster())
    for _ in range(3):
        assert sites.run(**TABLE).statistic == pytest.approx(STATISTIC)
    assert len(clock) == 2
    assert (events(sites).count("received"), events(sites).count("slowed")) == (3, 1)

    with pytest.raises(ProtocolError, match=r"rate limit; ask again in \d s"):
        sites.run(timeout=0.5, **TABLE)
    assert reason(sites, sites.analyst().request("status", None, 5)[0]) is None
    assert reason(sites, sites.analyst("bo").request("run", None, 5)[0]) is None
    time.sleep(allowance.SECONDS_PER_REQUEST)
    sites.run(timeout=0.5, **TABLE)


def test_a_run_too_many_waits_for_one_that_was_left(sites, clock, monkeypatch):
    monkeypatch.setattr(allowance, "RUNS_AT_ONCE", 1)
    sites.approve(**TABLE)
    sites.inquiry(timeout=3, **TABLE)._invite()
    assert sites.run(**TABLE).statistic == pytest.approx(STATISTIC)
    assert 0 < sum(clock) <= 4


def test_the_waiting_list_is_bounded_and_a_study_can_still_be_approved(sites, monkeypatch):
    monkeypatch.setattr(approvals, "MOST_WAITING", 1)
    with pytest.raises(ProtocolError, match="waits"):
        sites.inquiry().run()
    with pytest.raises(ProtocolError, match="Send its operator the study file"):
        sites.inquiry(**TABLE).run()
    assert len(sites.sites["Aarau"].approvals.entries()) == 1
    assert sites.run(**TABLE).statistic == pytest.approx(STATISTIC)


def test_a_refusal_at_setup_frees_the_run_at_the_other_sites(sites):
    sites.sites["Chur"].approvals.revoke(sites.approve())
    with pytest.raises(ProtocolError, match="Chur refused"):
        sites.inquiry().run()
    last = [events(sites, name)[-1] for name in sites.sites]
    assert last == ["closed", "closed", "refused", "closed"]
    assert not any(responder._runs for responder in sites.responders.values())


def test_an_abandoned_run_is_freed(sites, clock):
    sites.approve()
    sites.inquiry(timeout=10)._invite()
    time.sleep(31)
    sites.responders["Aarau"].forget_stale()
    assert not sites.responders["Aarau"]._runs
