"""One training run: its data, its clients and its server. It runs on any Flower grid."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score

import fedchi2_flwr as fedchi2
from simulations import selection
from simulations.common import Counts, Numbers, data_folder
from simulations.training import model
from simulations.training.partitions import partition

# Flower's strategy, and the clients that the weights favour.
STRATEGIES: dict[str, tuple[Callable[..., flower.Strategy], Any]] = {
    "FedAvg": (flower.FedAvg, None),
    "HWFedAvg": (flower.FedAvg, "homogeneous"),
    "NWFedAvg": (flower.FedAvg, "heterogeneous"),
    "FedYogi": (flower.FedYogi, None),
    "HWFedYogi": (flower.FedYogi, "homogeneous"),
    "FedAdam": (flower.FedAdam, None),
    "FedAdagrad": (flower.FedAdagrad, None),
}


@dataclass(frozen=True)
class Task:
    data: str = "activity"  # or "text"; "digits" and "digit-shades" are their bundled stand-ins
    records: int = 0  # all
    clients: int = 8
    partition: str = "majority-even"
    hidden: str = "437,312"
    rate: float = 0.01
    strategy: str = "FedAvg"
    aggregation: str = "clear"
    features: str = "all"  # or "federated", or "centralized"
    dropout: float = 0.0  # during federated selection
    rounds: int = 10
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Data:
    name: str
    X: Any
    y: Counts
    X_test: Any
    y_test: Counts
    rows: list[Counts]


def data_of(task: Task) -> Data:
    return _data(task.data, task.records, task.clients, task.partition, task.seed)


@lru_cache(maxsize=2)
def _data(kind: str, records: int, clients: int, split: str, seed: int) -> Data:
    rng, path = np.random.default_rng(seed), data_folder() / "har_hapt_windows.npz"
    if kind == "activity" and path.exists():
        with np.load(path) as file:
            X, y, X_test, y_test = (file[f"{v}_{part}"] for part in ("train", "test") for v in "Xy")
        X, X_test = ((part - X.mean(axis=0)) / X.std(axis=0) for part in (X, X_test))
        name = "activity"
    else:
        if kind in ("text", "digit-shades"):
            name, X, y = selection.corpus(bundled=kind != "text")
        else:
            pixels, y = load_digits(n_class=6, return_X_y=True)
            name, X = "digits", (pixels / 16).astype(np.float32)
        test, rest = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
        X, y, X_test, y_test = X[rest], y[rest], X[test], y[test]
    kept = rng.permutation(len(y))[: records or None]
    y = y[kept].astype(np.int64)
    return Data(name, X[kept], y, X_test, y_test, partition(y, clients, split, rng))


def client_app(task: Task, seen: list[model.Weights] | None = None) -> ClientApp:
    """`seen` collects the models that client 0 evaluates, which a Paillier server cannot read."""
    app, data = ClientApp(), data_of(task)

    def own(context: Context) -> Counts:
        return data.rows[int(context.node_config["partition-id"])]

    def unpacked(message: Message, X: Any) -> tuple[model.Weights, Any]:
        chosen = message.content["config"].get("features")
        columns = X if chosen is None else X[:, np.frombuffer(chosen, np.int32)]  # type: ignore[arg-type]
        return message.content.array_records["arrays"].to_numpy_ndarrays(), columns

    @app.train()
    def train(message: Message, context: Context) -> Message:
        rows, number = own(context), int(str(message.content["config"]["server-round"]))
        rng = np.random.default_rng([task.seed, number, int(context.node_config["partition-id"])])
        weights = model.train(*unpacked(message, data.X[rows]), data.y[rows], task.rate, rng)
        metrics = MetricRecord({"num-examples": len(rows)})
        return Message(RecordDict({"arrays": ArrayRecord(weights), "m": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        weights, X = unpacked(message, data.X_test)
        if seen is not None and context.node_config["partition-id"] == 0:
            seen.append(weights)
        guess = model.predict(weights, X)
        f1, accuracy = f1_score(data.y_test, guess, average="macro"), np.mean(guess == data.y_test)
        metrics = MetricRecord({"num-examples": 1, "f1": float(f1), "accuracy": float(accuracy)})
        return Message(RecordDict({"m": metrics}), reply_to=message)

    def presence(context: Context) -> fedchi2.FedChi2Client:
        def counts() -> Counts:
            if int(context.node_config["partition-id"]) < round(task.dropout * task.clients):
                raise ConnectionError
            return selection.pooled_tables(
                data.X[own(context)], data.y[own(context)], data.y.max() + 1
            )

        return fedchi2.FedChi2Client(counts)

    app = fedchi2.with_averaging(
        app, lambda context: np.bincount(data.y[own(context)]), task.aggregation
    )
    return fedchi2.with_fedchi2(app, presence)


def serve(task: Task, grid: Grid) -> Numbers:
    """Select features if the task says so, train, and return the scores of each round."""
    data = data_of(task)
    inputs, classes = data.X.shape[1], int(data.y.max()) + 1
    config, selection_bytes = ConfigRecord(), 0
    if task.features != "all":
        chosen = np.argsort(-selection.centralized_scores(data.X, data.y), kind="stable")[
            : inputs // 4
        ]
        if task.features == "federated":
            settings: Numbers = {
                "shape": (inputs, 2, classes),
                "k": inputs // 4,
                "clients": task.clients,
            }
            found = fedchi2.FedChi2Strategy(analysis="select", **settings).start(grid)
            chosen, selection_bytes = np.array(found.selected), found.bytes_up + found.bytes_down
        config["features"], inputs = np.sort(chosen).astype(np.int32).tobytes(), len(chosen)
    hidden = [int(size) for size in task.hidden.split(",") if size]
    weights = model.initial([inputs, *hidden, classes], np.random.default_rng(task.seed))
    result = _strategy(task).start(
        grid, ArrayRecord(weights), task.rounds, train_config=config, evaluate_config=config
    )
    scores, size = result.evaluate_metrics_clientapp.values(), sum(w.nbytes for w in weights)
    return {
        "data": data.name,
        "f1": [score["f1"] for score in scores],
        "accuracy": [score["accuracy"] for score in scores],
        "parameters": sum(w.size for w in weights),
        "selection MB": selection_bytes / 1e6,
        "model MB per round, down and up": 2 * task.clients * size / 1e6,
    }


def run_locally(task: Task, seen: list[model.Weights] | None = None) -> Numbers:
    # Flower logs every round, and the mod every simulated dropout.
    logging.disable(logging.ERROR)
    try:
        return serve(task, fedchi2.LocalGrid(client_app(task, seen), task.clients))
    finally:
        logging.disable(logging.NOTSET)


def _strategy(task: Task) -> flower.Strategy:
    # Every client holds the same test set, so a few are enough to evaluate.
    evaluating = task.clients if task.aggregation == "paillier" or task.clients <= 8 else 3
    options: Numbers = {"min_train_nodes": task.clients, "min_evaluate_nodes": evaluating}
    options |= {"min_available_nodes": task.clients, "fraction_evaluate": 1e-9}
    kind, favour = STRATEGIES[task.strategy]
    if not favour and task.aggregation == "clear":
        return kind(**options)
    return fedchi2.SecureAggregation(kind(**options), task.aggregation, favour=favour)
