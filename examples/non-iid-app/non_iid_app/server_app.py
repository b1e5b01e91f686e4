"""Test whether the clients' classes differ, and then compare three strategies under masks."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM

from fedchi2_flwr import FedChi2Strategy, SecureAggregation
from non_iid_app import task, verdicts

# These settings are not tuned. Tune yours before you trust their ranking.
STRATEGIES = {FedAvg: {}, FedAvgM: {"server_momentum": 0.5}, FedAdam: {}}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Print how far the classes are from IID, and which strategy wins."""
    nodes = context.run_config["num-nodes"]
    classes = FedChi2Strategy(analysis="heterogeneity", x="label", clients=nodes).start(grid)

    def outcome(kind: type[FedAvg], seed: int) -> np.ndarray:
        strategy = kind(fraction_evaluate=0, min_available_nodes=nodes, **STRATEGIES[kind])
        result = SecureAggregation(strategy, max_dropout=0).start(
            grid,
            ArrayRecord([task.initial_weights(seed)]),
            num_rounds=context.run_config["num-server-rounds"],
            train_config=ConfigRecord({"seed": seed}),
        )
        if result.skipped:
            raise RuntimeError(f"{kind.__name__} lost rounds, which is unfair: {result.skipped}")
        return task.is_right(*result.arrays.to_numpy_ndarrays())

    seeds = range(context.run_config["num-seeds"])
    right = {}
    for kind in STRATEGIES:
        right[kind.__name__] = np.array([outcome(kind, seed) for seed in seeds])
    print(classes, verdicts.on_classes(classes), verdicts.on_strategies(right), sep="\n\n")
