import tomllib
from dataclasses import asdict, replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import (
    HWFedAvg,
    InputError,
    NWFedAvg,
    ProtocolError,
    SecureFedAvg,
    homogeneity_weights,
    with_averaging,
)
from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import key_sharing
from fedchi2_flwr.secagg.paillier import PrivateKey
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.averaging import Averaging, Update, shapes_of
from fedchi2_flwr.training.encrypted import EncryptedSums
from simulations.training.partitions import KINDS, partition
from simulations.training.task import Task, run_locally
from tests.support import ROOT
from tests.support.grids import RecordingGrid, received_bytes, spellings

COUNTS = np.array(
    [[9_000_001, 1_000_000], [4_000_000, 4_000_003], [0, 2_000_007], [3_000_000, 500_009]]
)
MODELS = np.random.default_rng(0).normal(0, 3, (4, 2, 5))
AGGREGATIONS = ["clear", "masked", "paillier"]


@pytest.fixture(scope="module")
def key():
    return PrivateKey.generate(2048)


def test_weights_match_a_worked_example():
    # P = (0.6, 0.4), so s = (0.25, 0.6, 0.24), and N / s = (400, 83.33, 208.33).
    counts = [[50, 50], [50, 0], [20, 30]]
    assert homogeneity_weights(counts) == pytest.approx([0.578313, 0.120482, 0.301205], abs=1e-6)
    assert homogeneity_weights(counts, "heterogeneous") == pytest.approx(
        np.array([25, 30, 12]) / 67
    )


@pytest.mark.parametrize("favour", ["homogeneous", "heterogeneous"])
def test_weights_are_fedavgs_when_class_shares_are_equal(favour):
    counts = np.outer([1, 2, 0, 7], [5, 3, 0, 2])
    assert homogeneity_weights(counts, favour) == pytest.approx([0.1, 0.2, 0, 0.7])


def test_paillier_is_the_textbook_scheme(key):
    n, phi = key.public.n, (key.p - 1) * (key.q - 1)
    ciphertext = int.from_bytes(key.encrypt(np.array([5, -1])))
    assert (pow(ciphertext, phi, n * n) - 1) // n * pow(phi, -1, n) % n == (5 - 2**64) % n
    textbook = pow(n + 1, 7 + (9 << 64), n * n) * pow(123456789, n, n * n) % (n * n)
    assert key.decrypt(textbook.to_bytes(512), 2).tolist() == [7, 9]
    assert key.encrypt(np.array([5])) != key.encrypt(np.array([5]))
    assert str(key.p) not in repr(key)


def test_slots_hold_sums_up_to_the_edge_of_their_headroom(key):
    values = np.resize([2**61 - 1, -(2**61), 0, -1, 2**61 - 1], 70)
    total = one = key.encrypt(values)
    for _ in range(3):
        total = key.public.add(total, one)
    assert key.decrypt(total, 70).tolist() == (4 * values).tolist()
    with pytest.raises(MessageError, match="another key"):
        PrivateKey.generate(2048).decrypt(total, 70)


def test_numpy_values_survive_fifty_rounds_of_weighting(key):
    arrays = {"whole": np.array(np.int64(7)), "half": np.array([[0.5, -3.25]], np.float32)}
    plan = Averaging(shapes=shapes_of(arrays), clients=3, is_encrypted=True, metric_room=0)
    for number in range(50):
        total = sum(
            plan.encode(Update(weight + number, arrays, {}), 1, {})[0]
            for weight in (np.int64(7), np.float32(0.5), 999)
        )
        # Encryption is slow, and the sums between its uses are the same integers.
        total = key.decrypt(key.encrypt(total), plan.length) if number % 10 == 0 else total
        arrays = plan.decode(total, {}).arrays
    assert arrays["whole"] == pytest.approx(7, abs=1e-8)
    assert (arrays["half"].tolist(), arrays["half"].dtype) == ([[0.5, -3.25]], np.float32)


def grid_for(aggregation, seen=None, models=MODELS, failing=()):
    app = ClientApp()

    @app.train()
    def train(message, context):
        if context.node_id in failing:
            raise ValueError("secret text")
        metrics = MetricRecord({"num-examples": int(COUNTS[context.node_id].sum()), "loss": 1.0})
        arrays = ArrayRecord(list(models[context.node_id]))
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        if seen is not None:
            seen.append(message.content["arrays"].to_numpy_ndarrays())
        metrics = {"num-examples": int(COUNTS[context.node_id].sum()), "score": context.node_id}
        return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    return RecordingGrid(with_averaging(app, lambda c: COUNTS[c.node_id], aggregation), 4)


def train(strategy, grid, rounds=1, **options):
    return strategy.start(grid, ArrayRecord(list(0 * MODELS[0])), rounds, **options)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        (SecureFedAvg, COUNTS.sum(axis=1)),
        (HWFedAvg, homogeneity_weights(COUNTS)),
        (NWFedAvg, homogeneity_weights(COUNTS, "heterogeneous")),
    ],
)
def test_every_strategy_and_aggregation_gives_the_weighted_mean(kind, weights, aggregation):
    seen = []
    result = train(kind(aggregation=aggregation), grid_for(aggregation, seen), rounds=2)
    # A hidden weight that depends on class counts is blurred by up to 0.05%.
    exact = aggregation == "clear" or kind is SecureFedAvg
    assert np.array(seen) == pytest.approx(
        np.tile(np.average(MODELS, 0, weights), (8, 1, 1)),
        abs=1e-9 if exact else 5e-4 * np.ptp(MODELS, axis=0).max(),
    )
    assert np.array(seen[0]) == pytest.approx(np.array(seen[-1]), abs=1e-9)
    score = np.average(range(4), weights=COUNTS.sum(axis=1))
    assert dict(result.evaluate_metrics_clientapp[2]) == pytest.approx({"score": score})
    if aggregation != "paillier":
        assert dict(result.train_metrics_clientapp[2]) == pytest.approx({"loss": 1})


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_only_clear_aggregation_shows_a_clients_model_or_weight(aggregation):
    grid = grid_for(aggregation)
    train(HWFedAvg(aggregation=aggregation), grid)
    view = received_bytes(grid)
    assert (MODELS[0, 0].tobytes() in view) == (b"num-examples" in view) == (aggregation == "clear")
    assert not any(spelling in view for spelling in spellings(int(COUNTS[0, 0])))


def test_a_paillier_server_sees_neither_the_key_nor_the_mean(monkeypatch):
    grid = grid_for("paillier", seen := [])
    # The clients would forget their secrets when the run ends.
    monkeypatch.setattr(EncryptedSums, "close", lambda _: None)
    result = train(SecureFedAvg(aggregation="paillier"), grid)
    order = orders.order_in(grid.sent[5].content)
    node, parcel = grid.sent[5].metadata.dst_node_id, order.parcel
    state = grid._contexts[node].state["fedchi2.paillier"]
    key = key_sharing.unwrap(node, state["secret"], state["salt"], parcel)
    view = received_bytes(grid) + b"".join(array.data for array in result.arrays.values())
    assert not any(
        x in view for x in (key.p.to_bytes(128), key.q.to_bytes(128), seen[0][0].tobytes())
    )
    with pytest.raises(InputError, match="cannot read the model"):
        train(SecureFedAvg(aggregation="paillier"), grid, evaluate_fn=print)


@pytest.mark.parametrize("client", ["masked", "paillier"])
def test_a_server_cannot_talk_a_client_down(client):
    grid = grid_for(client)
    for strategy in (FedAvg(), SecureFedAvg(aggregation="clear")):
        assert train(strategy, grid).train_metrics_clientapp == {}
    with pytest.raises(ProtocolError, match=f"only with aggregation='{client}'"):
        train(SecureFedAvg(aggregation="paillier" if client == "masked" else "masked"), grid)
    for kind in ("get_parameters", "train.finetune", "evaluate"):
        (reply,) = grid.send_and_receive([Message(RecordDict(), 0, kind)])
        assert "only with aggregation" in reply.error.reason
    assert MODELS[0, 0].tobytes() not in received_bytes(grid)


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
def test_a_failing_client_is_left_out_and_too_many_skip_the_round(aggregation):
    grid = grid_for(aggregation, seen := [], failing=[3])
    train(SecureFedAvg(aggregation=aggregation), grid)
    assert seen[0] == pytest.approx(np.average(MODELS[:3], 0, COUNTS[:3].sum(axis=1)))
    assert b"secret text" not in received_bytes(grid)
    result = train(SecureFedAvg(aggregation=aggregation), grid_for(aggregation, failing=[2, 3]))
    assert "3 are needed" in result.skipped[1, "train"]


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
def test_values_past_the_bound_are_refused_and_never_clipped(aggregation):
    with pytest.raises(ProtocolError, match=r"array '0', '1' .* public bound .* raise `bound`"):
        train(SecureFedAvg(aggregation=aggregation), grid_for(aggregation, models=MODELS * 1e7))


def test_a_mean_that_would_be_imprecise_is_refused():
    plan = Averaging(shapes={"w": (1, 1)}, clients=3, bound=2.0**50)
    with pytest.raises(ProtocolError, match="lower the strategy's bound"):
        plan.decode(3 * plan.encode(Update(1.0, {"w": np.ones((1, 1))}, {}), 1, {})[0], {})


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
def test_ten_rounds_follow_the_clear_run(aggregation):
    task = Task(
        data="digits", hidden="", rate=0.1, strategy="FedAvg", clients=3, partition="pick-two"
    )
    clear, hidden = [], []
    expected = run_locally(task, clear)["f1"]
    assert run_locally(replace(task, aggregation=aggregation), hidden)["f1"] == pytest.approx(
        expected, abs=1e-7
    )
    assert expected[-1] > 0.9
    for ours, theirs in zip(hidden, clear, strict=True):
        assert all(np.abs(a - b).max() < 1e-6 for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_partitions(kind):
    labels = np.random.default_rng(0).choice(6, 8000, p=[0.2, 0.15, 0.15, 0.15, 0.15, 0.2])
    rows = partition(labels, 8, kind, np.random.default_rng(0))
    assert sorted(np.concatenate(rows)) == list(range(8000))
    sizes = np.array([len(own) for own in rows])
    assert (np.ptp(sizes) <= 6) == (kind != "majority")
    majorities = [
        np.flatnonzero(np.bincount(labels[own]) > 0.28 * len(own)).tolist() for own in rows
    ]
    expected = {"random": [], "pick-two": [[0, 1], [2, 3], [4, 5]]}.get(
        kind, [[c] for c in range(6)]
    )
    assert majorities == expected + [[]] * (8 - len(expected))


def test_the_comparison_app_declares_every_setting():
    app = tomllib.loads((ROOT / "simulations/training/pyproject.toml").read_text())
    assert app["tool"]["flwr"]["app"]["config"] == asdict(Task())
    for path in (ROOT / "configs" / "training").glob("*.toml"):
        assert tomllib.loads(path.read_text()).keys() <= asdict(Task()).keys()
