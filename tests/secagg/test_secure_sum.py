from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fedchi2_flwr import FedChi2Strategy, SecureSumWorkflow
from fedchi2_flwr.errors import DropoutError, InputError, MessageError, ProtocolError, RefusalError
from fedchi2_flwr.flower.envelope import RECORD, pack, unpack
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.secagg import primitives, shamir, sum_client
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.sum_server import Server
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD, STAGES
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope
from tests.support.grids import editing, grid_of, keeping_states, secure_sum, summing_grid
from tests.support.tables import random_tables, scipy_test


@st.composite
def patterns(draw, beyond):
    clients = draw(st.integers(3, 12) | st.sampled_from([45, 60]))
    tolerated = min(clients // 3, clients - 3)
    lost = tolerated + 1 if beyond else draw(st.integers(0, tolerated) | st.just(tolerated))
    who = draw(st.permutations(range(clients)))[:lost]
    return clients, {node: draw(st.sampled_from(STAGES)) for node in who}


@settings(max_examples=60)
@given(patterns(beyond=False))
def test_the_sum_is_exact_under_any_tolerated_dropouts(pattern):
    clients, leaving = pattern
    values = np.random.default_rng(clients).integers(-(2**50), 2**50, (clients, 7))
    included = [node for node in range(clients) if leaving.get(node, "Unmask") == "Unmask"]
    total = secure_sum(values, [failures_mod(leaving)])
    assert list(total.clients) == included
    assert total.values.tolist() == values[included].sum(axis=0).tolist()


@settings(max_examples=40)
@given(patterns(beyond=True))
def test_one_more_dropout_aborts(pattern):
    clients, leaving = pattern
    values = np.ones((clients, 2), int)
    grid = summing_grid(values, [failures_mod(leaving)])
    with pytest.raises(DropoutError, match="too many clients dropped out"):
        secure_sum(values, grid=grid)
    if "Unmask" not in leaving.values():
        assert not grid.steps(m.Unmask)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[10**9]] * 5, [5 * 10**9]),
        ([[3, 20, 500], [4, 30, 700], [0, 0, 0]], [7, 50, 1200]),
        ([[2**61 - 1, 1 - 2**61]] * 4, [2**63 - 4, 4 - 2**63]),
    ],
)
def test_nothing_is_clipped_or_wrapped(values, expected):
    assert secure_sum(values, bound=int(np.abs(values).max())).values.tolist() == expected


def test_a_long_vector_travels_in_bulk():
    values = np.random.default_rng(0).integers(0, 99, (3, 300_000))
    assert np.array_equal(secure_sum(values).values, values.sum(axis=0))


@pytest.mark.parametrize("bad", [[987654], [-987654], [0.5], [1, 2]])
def test_a_value_past_the_bound_is_refused_and_not_quoted(bad):
    with pytest.raises(RefusalError, match="at some site") as caught:
        secure_sum([[1], [2], bad], bound=100)
    assert "987654" not in str(caught.value)


def test_a_bound_that_could_wrap_is_refused():
    with pytest.raises(InputError, match="bound"):
        secure_sum([[1]] * 4, bound=2**61)


def test_a_silent_node_is_dropped_at_the_timeout():
    values = [[1], [10], [100], [1000], [10_000]]
    grid = summing_grid(values)
    pull = grid.pull_messages
    grid.pull_messages = lambda ids: [r for r in pull(ids) if r.metadata.src_node_id != 3]
    assert secure_sum(values, grid=grid, timeout=0.2).values.tolist() == [10_111]


def test_waiting_for_nodes_ends_at_the_timeout():
    workflow = SecureSumWorkflow(clients=4, timeout=0.2)
    with pytest.raises(DropoutError, match="only 3 of 4 nodes"):
        workflow.sum(summing_grid([[1]] * 3), "query.totals", length=1, bound=1)


@pytest.mark.parametrize(
    ("kind", "edit", "reason"),
    [
        (m.Unmask, lambda s: replace(s, dropped=(1,)), "listed once"),
        (m.Unmask, lambda s: replace(s, included=(0, 1), dropped=(2, 3, 4)), "too few neighbours"),
        (
            m.Unmask,
            lambda s: replace(s, included=(1, 2, 3, 4), dropped=(0,)),
            "this client as dropped",
        ),
        (m.Unmask, lambda s: replace(s, clients=2), "at least 3"),
        (m.Collect, lambda s: replace(s, neighbours=(1,)), "too few neighbours"),
        (m.Collect, lambda s: replace(s, neighbours=(1, 1, 1)), "shared no secrets"),
        (m.Collect, lambda s: replace(s, index=1), "does not match the plan"),
        (
            m.Collect,
            lambda s: replace(s, boxes=m.Boxes({1: s.boxes.shares[2]}, {})),
            "authentication",
        ),
        (m.Peers, lambda s: replace(s, threshold=1), "unsafe"),
        (m.Peers, lambda s: replace(s, channels={**s.channels, 1: bytes(32)}), "invalid"),
        (m.Setup, lambda s: replace(s, nonce=b"short"), "malformed"),
    ],
)
def test_a_client_refuses_unsafe_instructions(kind, edit, reason):
    with pytest.raises(RefusalError, match=reason):
        secure_sum([[1]] * 5, [editing(kind, edit)])


@pytest.mark.parametrize(
    ("kind", "edit", "reason"),
    [
        (m.Revealed, lambda r: m.Revealed(bytes(len(r.shares))), "corrupt"),
        (m.Revealed, lambda r: m.Revealed(r.shares[:-1]), "wrong number"),
        (m.Masked, lambda r: m.Masked(r.values * 2), "bytes of values"),
        (m.Masked, lambda r: m.Revealed(r.values), "unexpected Revealed"),
        (m.Boxes, lambda r: m.Boxes({}, {}), "wrong set"),
        (m.Keys, lambda r: replace(r, commitments=()), "wrong number"),
        (m.Boxes, lambda r: replace(r, escrows=()), "wrong number"),
    ],
)
def test_a_bad_reply_gives_an_error_and_never_a_wrong_sum(kind, edit, reason):
    with pytest.raises(MessageError, match=reason):
        secure_sum([[1]] * 3, [editing(kind, edit, outgoing=True)])


def test_a_client_with_few_neighbours_counts_the_sum_for_itself():
    Path("policy.toml").write_text("min-clients = 50")
    lies = [editing(kind, lambda step: replace(step, clients=50)) for kind in (m.Setup, m.Unmask)]
    grid = summing_grid([[1]] * 3, lies)
    grid._contexts[0].node_config["policy-path"] = "policy.toml"
    with pytest.raises(RefusalError, match="at least 50 clients"):
        secure_sum([[1]] * 3, grid=grid)


def test_another_protocol_version_is_named():
    def newer(message, context, call_next):
        reply = call_next(message, context)
        reply.content[RECORD] = ConfigRecord({"version": 2})
        return reply

    with pytest.raises(MessageError, match="version 2, and this side 3"):
        secure_sum([[1]] * 3, [newer])


# From docs/internals/wire-format.md, and not from the code's own table.
MAY_FOLLOW = {
    "KEYS_SENT": {"Peers"},
    "SHARED": {"Collect"},
    "MASKED": {"Unmask"},
    "UNMASKED": {"Collect", "Tag", "Judge", "Unseal", "Square", "Cut", "Resolve"},
    "KEEPING": {"Tag", "Judge", "Unseal", "Square", "Cut", "Resolve"},
    "KEPT": {"Collect"},
}


@pytest.mark.parametrize("stage", sum_client.ClientStage)
def test_every_out_of_order_message_is_refused(stage):
    state = replace(sum_client.setup(m.Setup(bytes(16), 1, 3), 0, 1, b"")[0], stage=stage)
    moves = {
        m.Peers: lambda: sum_client.share(state, m.Peers(2, {}, {}, 3), m.Conditions()),
        m.Collect: lambda: sum_client.mask(state, m.Collect(0, (), None), Vectors.zeros(Layout(1))),
        m.Unmask: lambda: sum_client.unmask(state, m.Unmask(0, (), (), 3, ())),
        m.Tag: lambda: sum_client.keep(state, m.Tag((0, 1, 2), b"", b""), None),
        m.Judge: lambda: sum_client.keep(state, m.Judge((0, 1, 2), (b"", b"")), None),
        m.Unseal: lambda: sum_client.keep(state, m.Unseal((0, 1, 2), b""), None),
        m.Square: lambda: sum_client.keep(state, m.Square((0, 1, 2), b""), None),
        m.Cut: lambda: sum_client.keep(state, m.Cut((0, 1, 2), b""), None),
        m.Resolve: lambda: sum_client.keep(state, m.Resolve((0, 1, 2), (b"", b"")), None),
    }
    for kind, move in moves.items():
        # Every one of these messages is refused, but a legal one for what it holds.
        with pytest.raises(MessageError) as caught:
            move()
        assert ("out of order" in str(caught.value)) == (
            kind.__name__ not in MAY_FOLLOW[stage.name]
        )


def test_a_client_unmasks_once_and_stays_failed():
    grid = summing_grid([[1]] * 3)
    secure_sum([[1]] * 3, grid=grid)
    last, (_, unmask) = grid.sent[-1], grid.steps(m.Unmask)[-1]
    other = pack(Envelope(codec.encode(replace(unmask, included=(0, 2), dropped=(1,)))))
    for content in (other, last.content):
        (reply,) = grid.send_and_receive([Message(content, 2, "query.totals")])
        assert "out of order" in m.REPLIES.decode(unpack(reply.content).step).reason


def test_an_aborted_server_cannot_be_resumed():
    server = Server(range(3), Quorum(3, 3, 1), sums=1, run_id=1)
    server.setup()
    with pytest.raises(DropoutError):
        server.share()
    with pytest.raises(ProtocolError, match="cannot follow 'failed'"):
        server.share()


def test_a_dropouts_shares_open_its_pair_keys_for_one_sum_only():
    states = {}
    grid = grid_of(random_tables(6), [keeping_states(states), failures_mod({5: LAST_UPLOAD})])
    FedChi2Strategy(shape=(4, 5), method="sketch", clients=6).start(grid)
    shares = [reply.shares[-32:] for _, reply in sorted(grid.steps(m.Revealed)[-5:])]
    seed, salt = shamir.combine(range(1, 6), shares), states[5].salt
    first, second = dict(grid.steps(m.Boxes))[5].escrows
    opened = primitives.decrypt(sum_client.escrow_key(seed, salt, 1, 5), second)
    assert opened == b"".join(states[5].pair_keys[1].values())
    assert not any(key in opened for key in states[5].pair_keys[0].values())
    for index in (0, 1):
        with pytest.raises(MessageError, match="authentication"):
            primitives.decrypt(sum_client.escrow_key(seed, salt, index, 5), first)


@pytest.mark.parametrize("method", ["exact", "table", "sketch"])
def test_an_instruction_that_comes_twice_gets_the_same_reply(method):
    pairs, tables = [], random_tables(4)

    def twice(message, context, call_next):
        first, second = call_next(message, context), call_next(message, context)
        pairs.append((unpack(first.content), unpack(second.content)))
        return second

    # The second run's last instruction has the same bytes as the first's, and needs a new reply.
    for _ in range(2):
        strategy = FedChi2Strategy(shape=(4, 5), method=method, clients=4)
        result = strategy.start(grid_of(tables, [twice]))
        assert result.statistic == pytest.approx(scipy_test(tables.sum(axis=0)).statistic, abs=1e-3)
    assert all(first == second for first, second in pairs)


def test_a_large_upload_is_never_computed_twice():
    replies = []

    def twice(message, context, call_next):
        first = call_next(message, context)
        replies.append(call_next(message, context))
        return first

    assert secure_sum(np.ones((3, 150_000), int), [twice]).values.tolist() == [3] * 150_000
    assert sum(reply.has_error() for reply in replies) == 3


def test_a_reply_from_another_sum_is_named():
    earlier = summing_grid([[1]] * 3)
    secure_sum([[1]] * 3, grid=earlier)
    stale = editing(m.Masked, lambda _: earlier.steps(m.Masked)[0][1], outgoing=True)
    with pytest.raises(MessageError, match="belongs to another sum"):
        secure_sum([[1]] * 3, [stale])
