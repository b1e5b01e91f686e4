"""Least squares by FedAvg, in clear. The test adds masking with one line on each side."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, Result

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    site = context.node_config["partition-id"]
    rng = np.random.default_rng(site)
    inputs = rng.normal(size=(40 + 10 * site, 60))
    targets = inputs[:, :50] + rng.normal(size=(len(inputs), 50))
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    gradient = inputs.T @ (inputs @ model - targets) / len(inputs)
    trained = model - message.content["config"]["lr"] * gradient
    metrics = MetricRecord({"num-examples": len(inputs)})
    content = RecordDict({"arrays": ArrayRecord([trained]), "metrics": metrics})
    return Message(content, reply_to=message)


class Saving(FedAvg):
    def save_to(self, folder):
        self.folder = folder

    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600):
        arrays = initial_arrays
        for number in range(1, num_rounds + 1):
            config = ConfigRecord({"lr": 0.5 / number})
            messages = self.configure_train(number, arrays, config, grid)
            replies = grid.send_and_receive(messages, timeout=timeout)
            arrays, _ = self.aggregate_train(number, replies)
            np.save(self.folder / f"round-{number}.npy", arrays.to_numpy_ndarrays()[0])
        return Result(arrays)


@server.main()
def main(grid, context):
    strategy = Saving(min_train_nodes=context.run_config["nodes"])
    strategy.save_to(Path(context.run_config["folder"]))
    result = strategy.start(grid, ArrayRecord([np.zeros((60, 50))]))
    print("precision:", getattr(result, "precision", None))
