"""Awkward apps and bad rounds, against what Flower's FedAvg does with them."""

import logging
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import InputError, LocalGrid, ProtocolError, SecureFedAvg, with_averaging
from tests.support.training import START, Clients, arrays_of, assert_same, record


def odd_metrics(node, number, arrays, metrics):
    metrics |= {f"recall of class {i}, with a long name": i / (1 + node) for i in range(40)}
    metrics |= {"history": [node * 0.5] * (30 * number), "none": [], "clock": 1.8e15 + node}
    metrics |= {"flops": -3e18, "short": float(np.float32(0.1 * node))}
    metrics |= {"nan": np.nan if node == 2 else 1.0}
    metrics |= {"up": np.inf if node == 1 else 0.0, "both": [np.inf, -np.inf, 0.0][node % 3]}


def many_examples(node, number, arrays, metrics):
    metrics["num-examples"] = 60_000 + node
    arrays["bias"] += 1e5


def some_arrays(node, number, arrays, metrics):
    arrays.pop("bias", None)


def own_types(node, number, arrays, metrics):
    arrays |= {"weight": arrays["weight"].astype(np.float64), "mask": np.arange(3) == node}


@pytest.mark.parametrize(
    ("change", "start"),
    [
        (odd_metrics, START),
        (many_examples, START),
        (some_arrays, START),
        (own_types, START),
        (None, {}),
    ],
)
def test_an_awkward_app_gets_fedavgs_result_and_trains_once_a_round(change, start):
    clients = Clients(change, start=start)
    result = clients.secure(SecureFedAvg(), 2)
    assert set(clients.calls.values()) == {1}
    assert [dict(context.state) for context in clients.grid._contexts.values()] == [{}] * 8
    assert_same(result, clients.clear(FedAvg(), 2))


def half_fail(node, number, arrays, metrics):
    if number == 2 and node % 2:
        raise MemoryError


def one_diverges(node, number, arrays, metrics):
    if (node, number) == (3, 2):
        arrays["bias"][0] = np.nan


def one_explodes(node, number, arrays, metrics):
    if (node, number) == (3, 2):
        arrays["bias"][0] = 1e30


def one_differs(node, number, arrays, metrics):
    if (node, number) == (3, 2):
        arrays["extra"] = np.zeros(1)


def nobody_has_examples(node, number, arrays, metrics):
    metrics["num-examples"] *= number != 2


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
@pytest.mark.parametrize(
    ("change", "why"),
    [
        (half_fail, "6 are needed"),
        (one_diverges, "array 'bias' has NaN"),
        (one_explodes, "array 'bias' times the weight exceeds"),
        (one_differs, "replies differ"),
        (nobody_has_examples, "add up to zero"),
    ],
)
def test_a_bad_round_is_skipped_with_a_warning_and_the_model_kept(change, why, aggregation, caplog):
    start, saved = {"bias": START["bias"]}, {}
    strategy = SecureFedAvg(aggregation=aggregation, fraction_evaluate=0)
    with caplog.at_level(logging.WARNING, "flwr"):
        result = (clients := Clients(change, start=start)).secure(
            strategy,
            2,
            aggregation=aggregation,
            save_model=lambda a, c: saved.update({c.node_id: a}),
        )
    assert list(result.skipped) == [(2, "train")]
    assert not any(context.state for context in clients.grid._contexts.values())
    assert why in result.skipped[2, "train"]
    assert f"Round 2 keeps the model: {result.skipped[2, 'train']}" in caplog.text
    expected = arrays_of(Clients(start=start).clear(FedAvg(), 1))["bias"]
    models = saved.values() if aggregation == "paillier" else [result.arrays] * 8
    assert np.array([model["bias"].numpy() for model in models]) == pytest.approx(
        np.tile(expected, (8, 1)), abs=1e-6
    )


def test_training_goes_on_after_a_bad_first_round_and_without_an_evaluate_handler():
    clients = Clients(lambda n, number, *rest: one_diverges(n, number + 1, *rest), evaluates=False)
    result = clients.secure(SecureFedAvg(), 3)
    assert set(result.skipped) == {(1, "train"), *((number, "evaluate") for number in (1, 2, 3))}
    expected = arrays_of(Clients().clear(FedAvg(), 2))
    assert arrays_of(result)["weight"] == pytest.approx(expected["weight"], abs=1e-6)


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
def test_complex_arrays_are_named(aggregation):
    def turning(node, number, arrays, metrics):
        arrays["bias"] = arrays["bias"] * 1j

    with pytest.raises(ProtocolError, match="array 'bias' has the type complex64"):
        Clients(turning).secure(SecureFedAvg(aggregation=aggregation), 1, aggregation=aggregation)


def test_a_complex_model_is_refused_before_it_is_sent():
    with pytest.raises(InputError, match="array 'z' has the type complex128"):
        Clients(start={"z": np.ones(2, complex)}).secure(SecureFedAvg(), 1)


@pytest.mark.parametrize("aggregation", ["masked", "paillier", "clear"])
def test_a_forgotten_wrapper_is_named(aggregation):
    with pytest.raises(ProtocolError, match="wrapped in with_averaging"):
        Clients().clear(SecureFedAvg(aggregation=aggregation), 1)


def test_paillier_clients_can_save_the_last_model_without_ever_evaluating():
    def save(arrays, context):
        np.savez(f"model-{context.node_id}.npz", **{k: a.numpy() for k, a in arrays.items()})

    clients = Clients(start={"bias": START["bias"]})
    strategy = SecureFedAvg(aggregation="paillier", fraction_train=0.5, fraction_evaluate=0)
    clients.secure(strategy, 2, aggregation="paillier", save_model=save)
    expected = arrays_of(clients.clear(FedAvg(0.5, 0), 2))["bias"]
    assert len(list(Path().glob("model-*.npz"))) == 8
    assert np.load("model-7.npz")["bias"] == pytest.approx(expected, abs=1e-6)


def peak_bytes(clients, size):
    app = with_averaging(ClientApp())

    @app.train()
    def train(message, context):
        metrics = MetricRecord({"num-examples": 10})
        return Message(RecordDict({**message.content, "metrics": metrics}), reply_to=message)

    model = record({"w": np.ones(size, np.float32)})
    tracemalloc.start()
    try:
        result = SecureFedAvg(fraction_evaluate=0).start(LocalGrid(app, clients), model, 1)
        assert arrays_of(result)["w"] == pytest.approx(1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_clients():
    assert peak_bytes(12, 200_000) < peak_bytes(3, 200_000) + 8 * 200_000
