"""An ordinary Flower client. The last two lines add masking and the test of its classes."""

import numpy as np
from datasets import Dataset
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Client, with_averaging, with_fedchi2
from non_iid_app import task

app = ClientApp()


def load_partition(context: Context) -> Dataset:
    """Return this node's share of the training images."""
    run, node = context.run_config, context.node_config
    partitioner = task.load_partitioner(run["partitioner"], run["alpha"], node["num-partitions"])
    return partitioner.load_partition(node["partition-id"])


@app.train()
def train(msg: Message, context: Context) -> Message:
    """Train the global model. Under one seed, every strategy meets the same batches."""
    config = msg.content["config"]
    seeds = [config["seed"], config["server-round"], context.node_config["partition-id"]]
    partition = load_partition(context)
    (weights,) = msg.content["arrays"].to_numpy_ndarrays()
    weights = task.train(weights, partition, np.random.default_rng(seeds))
    metrics = MetricRecord({"num-examples": len(partition)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=msg)


app = with_averaging(app, same_message=True)
app = with_fedchi2(app, lambda context: FedChi2Client.from_labels(load_partition(context)))
