"""A federation of real processes, behind a relay that delays and loses things."""

import json
import random
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest

from fedchi2_flwr import Federation
from fedchi2_flwr.federation.asking import TURNED_AWAY
from fedchi2_flwr.flower import internals
from fedchi2_flwr.flower.link import packets
from fedchi2_flwr.flower.link.pieces import LARGEST_PIECE, Call, Piece
from tests.support import bad_network
from tests.support.relay import Loss
from tests.support.relayed_federation import NAMES, RelayedFederation, assert_right, wait_until

pytestmark = [pytest.mark.flower, pytest.mark.slow]
PARTS = ["request", "response"]
# The node's reply to bytes that reached it whole, and are no message of a study.
ARRIVED = b"a message is malformed"


def test_studies_at_150_ms_outlast_a_random_reset(tmp_path):
    bad_network.endure(tmp_path, studies=2, idle_seconds=8, seed=1)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with RelayedFederation(tmp_path_factory.mktemp("network"), read_requests=True) as running:
        yield running


def logged(network):
    """Count the events in each site's log."""
    counts = Counter()
    for name in NAMES:
        lines = (network.root / name / "fedchi2-log.jsonl").read_text().splitlines()
        counts.update((name, json.loads(line)["event"]) for line in lines)
    return counts


def ask(network, **settings):
    """Ask on a new connection, check the answer, and return what the sites logged meanwhile."""
    before = logged(network)
    with Federation(network.hub) as federation:
        assert_right(federation.run(network.study, **settings))
    return logged(network) - before


@pytest.fixture(scope="module")
def usual_log(network):
    # The first question also leaves the entries that a site makes only once.
    ask(network)
    return ask(network)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("call", "after"),
    [
        ("control/start-run", 0),
        ("runtime/acquire-task", 0),
        ("runtime/pull-task-input", 0),
        ("runtime/get-nodes", 0),
        ("runtime/push-messages", 1),
        ("runtime/pull-messages", 3),
        ("fleet/pull-messages", 5),
        ("fleet/push-messages", 5),
        ("control/stop-run", 0),
    ],
)
def test_a_lost_call_costs_a_retry_and_is_logged_once(network, usual_log, call, after, part):
    loss = network.relay.lose(Loss(call, part, after))
    assert ask(network) == usual_log
    assert loss.happened.is_set()


def test_lost_heartbeats_take_nobody_offline(network, usual_log):
    states = network.times_offline()
    calls = "fleet/send-node-heartbeat", "runtime/send-task-heartbeat"
    with Federation(network.hub) as federation:
        federation.status()
        runs_started = network.relay.calls["control/start-run"]
        losses = [
            network.relay.lose(Loss(call, part, silent=True)) for call in calls for part in PARTS
        ]
        # One of the analyst's calls dies silently too, and is noticed well within the timeout.
        losses.append(network.relay.lose(Loss("runtime/push-messages", "request", 1, silent=True)))
        assert_right(federation.run(network.study, timeout=20))
        wait_until(lambda: all(loss.happened.is_set() for loss in losses))
        assert all(site.online for site in federation.status())
    assert network.relay.calls["control/start-run"] == runs_started
    assert network.times_offline() == states


def test_a_study_outlasts_a_restart_of_the_superlink_and_lost_activations(network, usual_log):
    losses = [network.relay.lose(Loss("fleet/activate-node", part)) for part in PARTS]
    restarts = []

    def restart_once(progress):
        if progress.exchange == 3 and progress.replies and not restarts:
            restarts.append(progress)
            network.kill("hub")
            network.start("hub")

    assert ask(network, progress=restart_once) == usual_log
    assert restarts
    assert all(loss.happened.is_set() for loss in losses)


def test_a_site_that_stalls_is_connected_and_is_not_flooded(network):
    node = psutil.Process(network.pid("west"))
    with network.transport() as transport:
        transport.online()
        pushes_before = network.relay.calls["runtime/push-messages"]
        node.suspend()
        resuming = threading.Timer(4, node.resume)
        resuming.start()
        replies = list(transport.deliver({"west": b"hello"}, 30))
        resuming.join()
        assert [site for site, reply in replies if ARRIVED in reply] == ["west"]
        assert network.relay.calls["runtime/push-messages"] - pushes_before == 2
        # The answer to the spare call is not taken for that to the next message.
        assert dict(transport.deliver({"west": b"again"}, 30))["west"] != replies[0][1]


@pytest.mark.parametrize("ending", ["failed", "abandoned"])
def test_what_an_unanswered_call_left_in_the_superlink_is_freed(network, ending):
    node = psutil.Process(network.pid("west"))
    with network.transport() as transport, network.transport() as witness:
        witness.online()
        transport.online()
        node.suspend()
        try:
            assert list(transport.deliver({"west": b"never read"}, 0.5)) == []
            (message_id,) = transport._posted
            request = internals.message_pb2.PullObjectRequest(
                node=internals.Node(node_id=packets.SUPERLINK_NODE), object_id=message_id
            )
            if ending == "abandoned":
                # This leaves the run as a minute without heartbeats would.
                failed = internals.runtime_pb2.PushTaskOutputRequest(sub_status="failed")
                transport._run._runtime.PushTaskOutput(failed)
            assert witness._run._runtime.PullObject(request).object_found
            if ending == "abandoned":
                with network.transport() as next_analyst:
                    next_analyst.online()
            else:
                transport.online()
            wait_until(lambda: not witness._run._runtime.PullObject(request).object_found, 5)
        finally:
            node.resume()


def test_a_node_does_not_read_an_oversized_message_and_goes_on(network):
    call = Call(Piece(bytes(32), 2**23, 0, bytes(2**23)), 0, 1)
    with network.transport() as transport:
        transport.online()
        before = logged(network)
        transport._run.push([transport._run.packet(call, transport._node_ids["west"], 30)])
        assert ARRIVED in dict(transport.deliver({"west": b"after it"}, 30))["west"]
    assert ("west", "foreign") not in logged(network) - before


def test_an_earlier_versions_message_is_turned_away(network, monkeypatch):
    monkeypatch.setattr(packets, "MESSAGE_TYPE", packets.EARLIER_MESSAGE_TYPE)
    with network.transport() as transport:
        assert list(transport.deliver({"west": b"hello"}, 30)) == [("west", TURNED_AWAY)]
    assert "earlier version" in network.output("west")


@pytest.fixture(scope="module")
def echoing(network):
    """From here on, north answers no study."""
    network.kill("north")
    network.start("north", [sys.executable, str(Path(__file__).with_name("echoing_node.py"))])
    return "north"


def test_a_message_of_many_pieces_loses_only_a_piece_to_each_loss(network, echoing):
    message = random.Random(0).randbytes(8 * LARGEST_PIECE)
    losses = [
        network.relay.lose(Loss("runtime/push-messages", "request", after=6)),
        network.relay.lose(Loss("fleet/pull-messages", "response", after=10)),
        network.relay.lose(Loss("fleet/push-messages", "request", after=17)),
        network.relay.lose(Loss("runtime/pull-messages", "response", after=20)),
    ]
    carried_before = network.relay.bytes_carried
    with network.transport() as transport:
        assert dict(transport.deliver({echoing: message}, 60)) == {echoing: message[::-1]}
    assert all(loss.happened.is_set() for loss in losses)
    # Each byte passes the relay four times, and a piece that is lost passes at most twice.
    most_bytes = 4 * len(message) + 2 * len(losses) * LARGEST_PIECE
    assert network.relay.bytes_carried - carried_before < most_bytes
