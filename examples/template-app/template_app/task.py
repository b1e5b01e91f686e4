"""Made-up data, and a classifier behind a batch norm, whose state dict has an integer buffer."""

import numpy as np
from flwr.app import Array, ArrayRecord

FEATURES, BATCH, MOMENTUM = 4, 50, 0.1


def load_data(partition_id):
    rng = np.random.default_rng(partition_id)
    features = rng.normal(3, 2, (200 + 100 * partition_id, FEATURES)).astype(np.float32)
    return features, (features[:, 0] > features[:, 1]).astype(np.float32)


class Net:
    def __init__(self):
        self.state = {
            "norm.running_mean": np.zeros(FEATURES, np.float32),
            "norm.running_var": np.ones(FEATURES, np.float32),
            "norm.num_batches_tracked": np.array(20_000),
            "linear.weight": np.zeros((1, FEATURES), np.float32),
        }

    def state_dict(self):
        return ArrayRecord({name: Array(value) for name, value in self.state.items()})

    def load_state_dict(self, arrays):
        for name, value in self.state.items():
            value[...] = arrays[name].numpy()

    def normalized(self, features):
        mean, variance = self.state["norm.running_mean"], self.state["norm.running_var"]
        return (features - mean) / np.sqrt(variance)

    def chances(self, features):
        return 1 / (1 + np.exp(-self.normalized(features) @ self.state["linear.weight"][0]))


def train(net, features, labels, rate):
    state = net.state
    for start in range(0, len(labels), BATCH):
        batch, truth = features[start : start + BATCH], labels[start : start + BATCH]
        state["norm.running_mean"] += MOMENTUM * (batch.mean(0) - state["norm.running_mean"])
        state["norm.running_var"] += MOMENTUM * (batch.var(0) - state["norm.running_var"])
        state["norm.num_batches_tracked"] += 1
        state["linear.weight"] -= (
            rate * (net.chances(batch) - truth) @ net.normalized(batch) / BATCH
        )
    return float(np.abs(net.chances(features) - labels).mean())


def accuracy(net, features, labels):
    return float(((net.chances(features) > 0.5) == labels).mean())
