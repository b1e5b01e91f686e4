"""A small app in Flower's style, whose clients can be made to misbehave in any round."""

import random
from collections import Counter

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedchi2_flwr import LocalGrid, with_averaging

CLIENTS = 8
COUNTS = np.random.default_rng(0).integers(5, 400, (CLIENTS, 3))
START = {
    "weight": np.zeros((60, 50), np.float32),
    "bias": np.zeros(5, np.float32),
    "steps": np.array(20_000),
}


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def arrays_of(result):
    return {name: array.numpy() for name, array in result.arrays.items()}


class Clients:
    """`change(node, round, arrays, metrics)` can edit a training reply, or raise."""

    def __init__(self, change=None, mods=(), evaluates=True, start=START):
        self.app, self.calls, self._start = ClientApp(), Counter(), start

        @self.app.train(mods=list(mods))
        def train(message, context):
            node, config = context.node_id, message.content["config"]
            self.calls[node, number := config["server-round"]] += 1
            rng, sent = np.random.default_rng(node), message.content["arrays"] or record(START)
            arrays = {name: array.numpy() for name, array in sent.items()}
            for name, own in arrays.items():
                step = (rng.normal(size=own.shape) - own) / (2 + config.get("proximal-mu", 0))
                arrays[name] = (own + step).astype(np.float32) if own.ndim else own + node
            metrics = {"num-examples": int(COUNTS[node].sum()), "loss": 1 / (1 + node + number)}
            if change:
                change(node, number, arrays, metrics)
            content = {"arrays": record(arrays), "metrics": MetricRecord(metrics)}
            return Message(RecordDict(content), reply_to=message)

        def evaluate(message, context):
            size = float(
                np.abs(
                    next(iter(message.content["arrays"].values()), Array(np.ones(1))).numpy()
                ).mean()
            )
            metrics = {"num-examples": 10 + context.node_id, "size": [size, context.node_id / 2]}
            return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

        if evaluates:
            self.app.evaluate()(evaluate)

    def clear(self, strategy, rounds):
        return self._run(strategy, LocalGrid(self.app, CLIENTS), rounds)

    def secure(self, strategy, rounds, grid=LocalGrid, aggregation="masked", **options):
        wrapped = with_averaging(self.app, lambda c: COUNTS[c.node_id], aggregation, **options)
        self.grid = grid(wrapped, CLIENTS)
        return self._run(strategy, self.grid, rounds)

    def _run(self, strategy, grid, rounds):
        # Flower samples with `random`, and draws its noise from NumPy's global generator.
        random.seed(0)
        np.random.seed(0)
        self.calls.clear()
        return strategy.start(grid, record(self._start), rounds)


def assert_same(secure, clear, tolerance=2e-6):
    ours, theirs = arrays_of(secure), arrays_of(clear)
    assert list(ours) == list(theirs) != []
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype
        np.testing.assert_allclose(ours[name], expected, rtol=tolerance, atol=tolerance)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        ours, theirs = getattr(secure, kind), getattr(clear, kind)
        assert ours.keys() == theirs.keys()
        for number, metrics in theirs.items():
            assert set(ours[number]) == set(metrics)
            for name, value in metrics.items():
                np.testing.assert_allclose(
                    ours[number][name], value, rtol=tolerance, atol=tolerance
                )
