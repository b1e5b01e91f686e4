"""One run: test whether the sites differ, select features, and train on them under masks."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    HWFedAvg,
    SecureFedAvg,
    with_averaging,
    with_fedchi2,
)

SYMPTOMS = [f"symptom {number}" for number in range(12)]
LEVELS = {name: [0, 1] for name in [*SYMPTOMS, "ill"]}
RECORDS = 300


def load(context: Context) -> dict[str, np.ndarray]:
    """Made-up patients. Sites differ in how many are ill, and symptoms 2, 5 and 7 tell who is."""
    site = int(context.node_config["partition-id"])
    rng = np.random.default_rng(site)
    ill = rng.binomial(1, 0.2 + 0.15 * (site % 5), RECORDS)
    rates = [0.15 + 0.7 * ill if number in (2, 5, 7) else 0.4 for number in range(len(SYMPTOMS))]
    return {"ill": ill} | {
        n: rng.binomial(1, r, RECORDS) for n, r in zip(SYMPTOMS, rates, strict=True)
    }


def problem(message: Message, context: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, chosen = load(context), message.content["config"]["features"]
    inputs = np.column_stack([np.ones(RECORDS), *(2 * data[name] - 1 for name in chosen)])
    return inputs, data["ill"], message.content.array_records["arrays"].to_numpy_ndarrays()[0]


client = ClientApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    inputs, ill, weights = problem(message, context)
    for _ in range(5):
        weights = weights - inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - ill) / RECORDS
    reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": RECORDS})}
    return Message(RecordDict(reply), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    inputs, ill, weights = problem(message, context)
    accuracy = float(np.mean((inputs @ weights > 0) == ill))
    metrics = MetricRecord({"num-examples": RECORDS, "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


client = with_averaging(client, lambda context: np.bincount(load(context)["ill"]), "masked")
client = with_fedchi2(client, lambda context: FedChi2Client.from_records(load(context)))

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    nodes = int(context.run_config["nodes"])
    study = {"variables": LEVELS, "clients": nodes}
    sites = FedChi2Strategy(analysis="heterogeneity", x="ill", **study).start(grid)
    print(sites)

    ranking = FedChi2Strategy(analysis="select", columns=SYMPTOMS, y="ill", k=3, **study).start(
        grid
    )
    features = sorted(ranking.tests[place].name for place in ranking.selected)

    kind = HWFedAvg if sites.pvalue < 0.05 else SecureFedAvg
    config = ConfigRecord({"features": features})
    trained = kind(aggregation="masked", min_train_nodes=nodes).start(
        grid, ArrayRecord([np.zeros(4)]), num_rounds=3, train_config=config, evaluate_config=config
    )
    accuracy = trained.evaluate_metrics_clientapp[3]["accuracy"]
    print(f"{kind.__name__} on {features}: accuracy {accuracy:.4f}")
