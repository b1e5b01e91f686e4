"""What a stock SuperNode loads. It starts Python afresh for every message, so each module counts.

`python -m simulations.benchmarks.baseline --only messages` measures the time.
"""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import context_to_proto, message_to_proto
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    LocalGrid,
    SecureAggregation,
    with_averaging,
    with_fedchi2,
)
from tests.support import ROOT

# Makes the apps, and gives them the recorded messages in turn. It prints the modules that are
# loaded before the first message, and after each.
NODE = """
import pickle, sys
from flwr.clientapp import ClientApp
from flwr.common.serde import context_from_proto, message_from_proto

import fedchi2_flwr.flower.client_app
from fedchi2_flwr import FedChi2Client, contribute, secure_sum_mod, with_averaging, with_fedchi2

own = ClientApp()
own.query()(lambda message, context: message)
client_fn = lambda context: FedChi2Client(lambda: [[12, 5], [7, 9]])
app = with_averaging(with_fedchi2(own, client_fn))
print(*sys.modules)
for message, context in pickle.load(sys.stdin.buffer):
    assert not app(message_from_proto(message), context_from_proto(context)).has_error()
    print(*sys.modules)
"""


class Recorder(ClientApp):
    """Keeps each of node 0's messages, with the context in which it arrived."""

    def __init__(self, app):
        super().__init__()
        self.app = app
        self.seen = []

    def __call__(self, message, context):
        if context.node_id == 0:
            self.seen.append((message_to_proto(message), context_to_proto(context)))
        return self.app(message, context)


def query():
    recorder = Recorder(ClientApp())
    grid = LocalGrid(recorder, 1)
    grid.send_and_receive([Message(RecordDict(), 0, "query")])
    return recorder.seen[0]


def study_steps():
    recorder = Recorder(with_fedchi2(ClientApp(), lambda _: FedChi2Client(lambda: [[9, 5]] * 2)))
    FedChi2Strategy(shape=(2, 2), method="exact", clients=3).start(LocalGrid(recorder, 3))
    return recorder.seen


def training_steps():
    def train(message, context):
        metrics = MetricRecord({"num-examples": 10})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)

    app = with_averaging(ClientApp())
    app.train()(train)
    recorder = Recorder(app)
    strategy = SecureAggregation(FedAvg(fraction_evaluate=0))
    strategy.start(LocalGrid(recorder, 3), ArrayRecord([np.zeros(3)]), 1)
    return recorder.seen


@pytest.fixture(scope="module")
def loaded():
    """By step, the modules loaded so far. The steps come in the order of what they need."""
    setup, share, collect, unmask, square = study_steps()[:5]
    training = training_steps()
    steps = {
        "not ours": query(),
        "keeper": square,
        "training setup": training[0],
        "training share": training[1],
        "training unmask": training[3],
        "setup": setup,
        "share": share,
        "unmask": unmask,
        "collect": collect,
    }
    output = subprocess.check_output(
        [sys.executable, "-c", NODE],
        input=pickle.dumps(list(steps.values())),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    lines = output.decode().splitlines()
    return {step: set(line.split()) for step, line in zip(["import", *steps], lines, strict=True)}


def ours(modules, folder=""):
    prefix = f"fedchi2_flwr.{folder}"
    return {name.removeprefix(prefix) for name in modules if name.startswith(prefix)}


def test_an_app_and_its_own_messages_load_none_of_the_protocol(loaded):
    modules = ours(loaded["not ours"])
    assert loaded["not ours"] >= loaded["import"] > {"fedchi2_flwr.flower.mod"}
    folders = {name.partition(".")[0] for name in modules if "." in name}
    assert folders == {"flower", "training", "wire"}
    assert len(modules) <= 22, sorted(modules)


def test_a_keeper_loads_no_rules_of_a_policy(loaded):
    assert "secagg.squaring" in ours(loaded["keeper"])
    assert not {"site.gate", "site.judging", "site.history"} & ours(loaded["keeper"])


def test_only_the_step_that_asks_for_an_input_loads_the_code_that_makes_one(loaded):
    modules = ours(loaded["unmask"])
    assert "site.gate" in modules
    assert not {"site.counting", "reading", "training.trainer", "training.averaging"} & modules
    assert len(modules) <= 119, sorted(modules)


def test_a_study_loads_no_other_statistic_and_nothing_of_the_server(loaded):
    summands = ours(loaded["collect"], "releases.summands.")
    assert "pearson" in summands
    assert not {"orthogonal_sketch", "site_strata", "stable_projection", "table1_sums"} & summands
    assert not {"analyses", "cli", "engine", "results", "simulation"} & ours(loaded["collect"])
    assert not {"matplotlib", "pandas", "polars", "scipy"} & loaded["collect"]
