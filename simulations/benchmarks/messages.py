"""What the package costs a stock SuperNode, which starts a new process for every message.

`baseline.py` starts this module in an empty folder, with one version of the package first on the
path. It runs a study, a round of plain FedAvg and a masked round. In each, node 0 is a real site
with a log, and `one_message.py` answers for it. The output is the CPU of that node, as JSON.
"""

import json
import logging
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg, Strategy

import fedchi2_flwr as fedchi2
from simulations.benchmarks.one_message import APPS
from simulations.common import Numbers

_NODES = 3
_RECORDS = Path(__file__).resolve().parents[2] / "examples" / "sites" / "north.csv"
_STUDY = """
x = "smoking"
y = "cough"
method = "exact"
[variables]
smoking = ["never", "former", "current"]
cough = ["no", "yes"]
"""
_STEPS = ("setup", "share", "collect", "unmask")


class _Cost(NamedTuple):
    """The seconds of CPU in one process."""

    importing: float
    handling: float


class _Nodes(ClientApp):
    """Node 0 runs the named app in a new process for each message, and the others run `rest`."""

    def __init__(self, name: str, rest: ClientApp) -> None:
        super().__init__()
        self.costs: list[_Cost] = []
        self._command = [sys.executable, "-P", "-m", "simulations.benchmarks.one_message", name]
        self._rest = rest
        site = Context(1, 0, {"data-path": str(_RECORDS)}, RecordDict(), {"data": "sites"})
        self._site = serde.context_to_proto(site)

    def __call__(self, message: Message, context: Context) -> Message:
        if context.node_id != 0:
            return self._rest(message, context)
        asked = pickle.dumps((serde.message_to_proto(message), self._site))
        answer = subprocess.check_output(self._command, input=asked)
        reply_proto, self._site, *seconds = pickle.loads(answer)
        self.costs.append(_Cost(*seconds))
        reply = serde.message_from_proto(reply_proto)
        if reply.has_error():
            raise SystemExit(f"node 0 failed: {reply.error.reason}")
        return reply

    def milliseconds(self, app: str, steps: Sequence[str]) -> Numbers:
        """Return the import's CPU, and for each of the first messages that of import and reply."""
        used = {f"{app}: import": 1e3 * median(cost.importing for cost in self.costs)}
        for step, cost in zip(steps, self.costs[: len(steps)], strict=True):
            used[f"{app}: {step}"] = 1e3 * (cost.importing + cost.handling)
        return used


def _study() -> Numbers:
    """Test a CSV file with the bundled app. There are so few nodes that each is a keeper."""
    rest = fedchi2.with_fedchi2(ClientApp(), lambda _: fedchi2.FedChi2Client.from_records(_RECORDS))
    nodes = _Nodes("bundled", rest)
    Path("study.toml").write_text(_STUDY)
    fedchi2.FedChi2Strategy(study="study.toml", clients=_NODES).start(
        fedchi2.LocalGrid(nodes, _NODES)
    )
    return nodes.milliseconds("bundled app", [*_STEPS, "a keeper's step"])


def _training(app: str, strategy: Strategy, steps: Sequence[str]) -> Numbers:
    nodes = _Nodes(app, APPS[app]())
    model = ArrayRecord([np.zeros(10_000, np.float32)])
    strategy.start(fedchi2.LocalGrid(nodes, _NODES), model, 1)
    return nodes.milliseconds(app, steps)


def _measure() -> Numbers:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    masked = fedchi2.SecureAggregation(FedAvg(fraction_evaluate=0))
    return (
        _study()
        | _training("with_fedchi2", FedAvg(fraction_evaluate=0), ["a message that is not ours"])
        | _training("with_averaging", masked, _STEPS)
    )


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        milliseconds = _measure()
    # An installed version could shadow the one that was meant, so the answer says which this is.
    print(json.dumps({"package": fedchi2.__file__, "ms": milliseconds}))
