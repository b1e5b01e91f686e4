"""What a χ² test costs a fleet of phones, beside one round of FedAvg.

Each client makes up 1,000 records, with two columns of 100 levels. The tests ask whether the
columns are related. FedAvg trains a softmax regression of 100,000 weights, without masking.
"""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, Fleet, with_fedchi2

RECORDS = 1000
LEVELS = 100
FEATURES = 1000
# The paper's usual encoding size, and this package's default.
TESTS = {"paper": {"encoding_size": 50}, "sketch": {"encoding_size": 1024}, "exact": {}}
FLEET = Fleet("weak-phone=20, mid-phone=70, server=10", deadline=20)


def table_of(context):
    """Return a client's counts."""
    with Fleet.uncharged():
        rng = np.random.default_rng(context.node_config["partition-id"])
        rows, columns = rng.integers(LEVELS, size=(2, RECORDS))
    return np.bincount(rows * LEVELS + columns, minlength=LEVELS**2).reshape(LEVELS, LEVELS)


training = ClientApp()


@training.train()
def train(message, context):
    """Take one step of gradient descent on all of the client's records."""
    with Fleet.uncharged():
        rng = np.random.default_rng(context.node_config["partition-id"])
        inputs = rng.random((RECORDS, FEATURES), np.float32)
        labels = rng.integers(LEVELS, size=RECORDS)
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    odds = np.exp(inputs @ weights)
    errors = odds / odds.sum(axis=1, keepdims=True)
    errors[np.arange(RECORDS), labels] -= 1
    weights = weights - 0.01 * inputs.T @ errors / RECORDS
    reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": RECORDS})}
    return Message(RecordDict(reply), reply_to=message)


unmeasured = with_fedchi2(training, lambda context: FedChi2Client(lambda: table_of(context)))
client = FLEET.client_app(unmeasured)


def compare(grid, fleet, nodes):
    """Return the fleet's report on each test, and on a round of FedAvg."""
    reports = {}
    for method, settings in TESTS.items():
        timed = fleet.grid(grid)
        strategy = FedChi2Strategy(
            shape=(LEVELS, LEVELS), method=method, pvalue="asymptotic", clients=nodes, **settings
        )
        strategy.start(timed)
        reports[method] = timed.report()

    timed = fleet.grid(grid)
    model = ArrayRecord([np.zeros((FEATURES, LEVELS), np.float32)])
    FedAvg(fraction_evaluate=0).start(timed, model, num_rounds=1)
    reports["FedAvg"] = timed.report()
    return reports


server = ServerApp()


@server.main()
def main(grid, context):
    """Print the four reports."""
    for name, report in compare(grid, FLEET, context.run_config["nodes"]).items():
        print(f"\n{name}\n{report}", flush=True)
