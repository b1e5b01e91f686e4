"""Test whether the clients' classes differ, and then compare three strategies under masks."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvgM

from fedchi2_flwr import FedChi2Strategy, SecureAggregation
from non_iid_app import task, verdicts

# Each strategy, with its name for the server's step size. FedAvgM without momentum is FedAvg.
STRATEGIES = {
    "FedAvg": (FedAvgM, "server_learning_rate", {}),
    "FedAvgM": (FedAvgM, "server_learning_rate", {"server_momentum": 0.5}),
    "FedAdam": (FedAdam, "eta", {}),
}
# Untuned, the strategy whose default happens to suit the task would win.
STEPS = (0.5, 1.0, 2.0)

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Print how far the classes are from IID, and which strategy wins."""
    nodes, rounds = context.run_config["num-nodes"], context.run_config["num-server-rounds"]
    # A real site's default policy allows no finer resolution.
    test = FedChi2Strategy(analysis="heterogeneity", x="label", clients=nodes, resolution=0.01)
    classes = test.start(grid)

    def outcome(name: str, step: float, seed: int, split: str) -> np.ndarray:
        kind, step_option, options = STRATEGIES[name]
        options = options | {step_option: step}
        strategy = kind(fraction_evaluate=0, min_available_nodes=nodes, **options)
        result = SecureAggregation(strategy, max_dropout=0).start(
            grid,
            ArrayRecord([task.initial_weights(seed)]),
            num_rounds=rounds,
            train_config=ConfigRecord({"seed": seed}),
        )
        if result.skipped:
            raise RuntimeError(f"{name} lost rounds, which is unfair: {result.skipped}")
        return task.is_right(*result.arrays.to_numpy_ndarrays(), split)

    # The search has a seed and images of its own, so its luck does not carry over to the test.
    seeds = range(1, context.run_config["num-seeds"] + 1)
    right = {}
    for name in STRATEGIES:
        scores = [outcome(name, step, 0, "validation").mean() for step in STEPS]
        best = STEPS[np.argmax(scores)]
        right[f"{name} (step {best:g})"] = np.array([outcome(name, best, s, "test") for s in seeds])
    print(classes, verdicts.on_classes(classes), verdicts.on_strategies(right), sep="\n\n")
    print(f"That holds only for these partitions, {rounds} rounds and steps among {STEPS}.")
