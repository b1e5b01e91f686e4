"""A client that sets `same_message`, against a server that treats clients unequally.

Training runs only on stock Flower, so these tests have no twin in a federation.
"""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx
from msgspec import structs

from fedchi2_flwr import InputError, LocalGrid, ProtocolError, SecureAggregation, with_averaging
from fedchi2_flwr.flower.envelope import pack, unpack
from fedchi2_flwr.secagg.sum_server import Server
from fedchi2_flwr.training import addressing, orders
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from tests.support.grids import RecordingGrid
from tests.support.training import Clients, assert_same

NODES = 5
VICTIM = 2
GRADIENTS = np.random.default_rng(1).normal(size=(NODES, 40))
EVERYONE = set(range(NODES))


def fleet(insisting, tamper=None, metrics=0, nodes=NODES):
    """`tamper(message, context)` changes what reaches a node, as a server of its own could."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        (model,) = message.content["arrays"].to_numpy_ndarrays()
        trained = model - message.content["config"]["lr"] * GRADIENTS[context.node_id % NODES]
        numbers = {"num-examples": 10, "nothing": 0} | {f"m{i}": 0.0 for i in range(metrics)}
        content = {"arrays": ArrayRecord([trained]), "metrics": MetricRecord(numbers)}
        return Message(RecordDict(content), reply_to=message)

    apps = {flag: with_averaging(app, same_message=flag) for flag in (False, True)}

    def node(message, context):
        if tamper:
            tamper(message, context)
        return apps[context.node_id in insisting](message, context)

    return LocalGrid(node, nodes)


class Isolating(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return [
            Message(
                RecordDict({"arrays": arrays, "config": ConfigRecord({"lr": int(node == VICTIM)})}),
                node,
                "train",
            )
            for node in grid.get_node_ids()
        ]


def run(strategy, grid):
    start = ArrayRecord([np.zeros(40)])
    return SecureAggregation(strategy).start(grid, start, 1, train_config=ConfigRecord({"lr": 1}))


@pytest.fixture
def totals(monkeypatch):
    """The totals that a server gets which opens every sum, whatever the clients' digests."""
    opened = []
    total = Server.total
    add = Server._on_masked

    def add_regardless(server, client, reply):
        add(server, client, m.Masked(reply.values, bytes(32 * server.is_bound)))

    def record(server):
        opened.append(total(server))
        return opened[-1]

    monkeypatch.setattr(Server, "_on_masked", add_regardless)
    monkeypatch.setattr(Server, "total", record)
    return opened


def assert_noise(total):
    # Unmasked, most words are small or zero. A uniform word is this small once in 2^33 times.
    assert np.abs(total.plain.view(np.int64)).min() > 2**30


def test_unequal_messages_give_one_clients_update_and_the_disclosure_says_so():
    result = run(Isolating(fraction_evaluate=0), fleet(insisting=()))
    (mean,) = result.arrays.to_numpy_ndarrays()
    np.testing.assert_allclose(-NODES * mean, GRADIENTS[VICTIM], atol=1e-9)
    assert "a learning rate of zero" in " ".join(result.disclosure)


@pytest.mark.parametrize("insisting", [EVERYONE, {VICTIM}, {0}])
def test_unequal_messages_to_a_client_that_insists_give_only_noise(insisting, request):
    with pytest.raises(ProtocolError, match=r"same_message.*different models or configs"):
        run(Isolating(fraction_evaluate=0), fleet(insisting))
    totals = request.getfixturevalue("totals")
    run(Isolating(fraction_evaluate=0), fleet(insisting))
    assert_noise(totals[0])


def test_one_client_that_insists_binds_a_sparse_graph(totals):
    run(Isolating(fraction_evaluate=0), fleet(insisting={40}, nodes=60))
    assert_noise(totals[0])


def change_order(message, **changes):
    order = structs.replace(orders.order_in(message.content), **changes)
    message.content.update(orders.attach(order))


def other_model(message, context):
    message.content["arrays"] = ArrayRecord([np.full(40, 1e-9)])


def no_weight(message, context):
    change_order(message, weighted_by="nothing")


def other_plan(message, context):
    change_order(message, plan=structs.replace(orders.order_in(message.content).plan, bound=1e18))


def other_group(message, context):
    message.metadata.group_id = "1000"


def other_ttl(message, context):
    message.metadata.ttl = 60.0


def other_run_config(message, context):
    context.run_config = {"local-epochs": 0}


def not_told_to_bind(message, context):
    envelope = unpack(message.content)
    step = structs.replace(m.INSTRUCTIONS.decode(envelope.step), is_bound=False)
    message.content.update(pack(codec.Envelope(codec.encode(step), envelope.request)))


@pytest.mark.parametrize(
    "change",
    [
        other_model,
        no_weight,
        other_plan,
        other_group,
        other_ttl,
        other_run_config,
        not_told_to_bind,
    ],
)
def test_any_difference_that_a_server_can_make_gives_noise(change, totals):
    def tamper(message, context):
        if context.node_id != VICTIM and addressing.RECORD in message.content:
            change(message, context)

    run(FedAvg(fraction_evaluate=0), fleet({VICTIM}, tamper))
    assert_noise(totals[0])


def test_a_client_that_insists_refuses_a_sum_that_is_not_bound():
    def tamper(message, context):
        if context.node_id == VICTIM and addressing.RECORD in message.content:
            not_told_to_bind(message, context)

    with pytest.raises(ProtocolError, match="node 2 refused: this client has set same_message"):
        run(FedAvg(fraction_evaluate=0), fleet({VICTIM}, tamper))


def test_a_reply_that_is_held_from_an_unequal_message_is_not_sent_under_an_equal_one(
    totals, monkeypatch
):
    # Forty metrics do not fit the first plan, so each client holds its reply for a wider one.
    def tamper(message, context):
        is_first_sum = len(totals) == 0 and addressing.RECORD in message.content
        if is_first_sum and context.node_id != VICTIM:
            message.content["config"] = ConfigRecord({"lr": 0, "server-round": 1})

    run(FedAvg(fraction_evaluate=0), fleet(EVERYONE, metrics=40))
    with_outline = totals[0]
    totals.clear()
    open_sum = Server.total

    def knowing_the_outline(server):
        """The first total is noise, but this server widens the plan and asks again regardless."""
        total = open_sum(server)
        return with_outline if len(totals) == 1 else total

    monkeypatch.setattr(Server, "total", knowing_the_outline)
    result = run(FedAvg(fraction_evaluate=0), fleet(EVERYONE, tamper, metrics=40))
    (mean,) = result.arrays.to_numpy_ndarrays()
    np.testing.assert_allclose(mean, -GRADIENTS.mean(axis=0), atol=1e-9)


def leaves(node, number, arrays, metrics):
    metrics |= {f"recall of class {i}": i / (1 + node) for i in range(40)}
    if (node, number) in {(3, 1), (5, 2), (6, 2)}:
        raise ConnectionError


@pytest.mark.parametrize(
    "strategy", [FedAvg, FedAdam, lambda: FedProx(proximal_mu=0.5)], ids=["avg", "adam", "prox"]
)
def test_honest_strategies_work_with_dropouts_and_a_wider_plan(strategy):
    clients = Clients(leaves)
    secure = clients.secure(SecureAggregation(strategy()), 3, same_message=True)
    assert secure.skipped == {}
    # Node 3 fails in the first sum, and so is asked again with the wider plan.
    assert {key for key, calls in clients.calls.items() if calls > 1} <= {(3, 1)}
    assert_same(secure, clients.clear(strategy(), 3), tolerance=2e-5)


@pytest.mark.parametrize("aggregation", ["clear", "paillier"])
def test_it_needs_masks(aggregation):
    with pytest.raises(InputError, match="same_message works through the masks"):
        with_averaging(ClientApp(), aggregation=aggregation, same_message=True)


def test_a_client_that_is_given_another_dealers_key_does_not_cancel():
    class OtherDealer(RecordingGrid):
        def push_messages(self, messages):
            dealt = {node: boxes.common for node, boxes in self.steps(m.Boxes)}
            for message in messages:
                envelope = unpack(message.content)
                step = m.INSTRUCTIONS.decode(envelope.step)
                if message.metadata.dst_node_id == VICTIM and isinstance(step, m.Collect):
                    other = next(d for d in dealt if dealt[d] and d not in step.boxes.common)
                    boxes = structs.replace(step.boxes, common={other: dealt[other][VICTIM]})
                    step = codec.encode(structs.replace(step, boxes=boxes))
                    message.content.update(pack(codec.Envelope(step, envelope.request)))
            return super().push_messages(messages)

    with pytest.raises(ProtocolError, match="masks do not cancel"):
        Clients().secure(SecureAggregation(FedAvg()), 1, OtherDealer, same_message=True)
