"""Sealed logistic models: on a federation of the heart hospitals, and at a very large site."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.serde import message_to_proto

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, LocalGrid, secure_sum_mod
from simulations.benchmarks import deployment
from simulations.benchmarks.timing import TimedWork, compared
from simulations.common import Numbers, Options, data_folder

_HEART_COLUMNS = "num,age,sex,cp,thalach,exang,oldpeak,restecg,fbs"
# It has twelve coefficients.
_HEART_MODEL = """\
analysis = "regression"
y = "disease"
columns = ["age", "sex", "cp", "thalach", "exang", "oldpeak", "restecg", "fbs"]
numeric = ["age", "thalach", "oldpeak"]
missing = ["?"]
min-cell = 5

[variables]
disease = { formula = "num > 0" }
sex = [0, 1]
cp = [1, 2, 3, 4]
exang = [0, 1]
restecg = [0, 1, 2]
fbs = [0, 1]
"""
_SLOPES = 49
# The site that is measured is no keeper, and the three keepers have this many records each.
_KEEPERS = (0, 1, 2)
_KEEPERS_RECORDS = 1000


def heart_files() -> list[Path]:
    """Return the four hospitals' files, or none if the data sets are absent."""
    return sorted((data_folder() / "heart_disease").glob("*.csv"))


def on_a_federation(machine: deployment.Machine) -> TimedWork:
    """Start the hospitals under the default policy. Return what times a whole `fedchi2 regress`."""
    (machine.home / "model.toml").write_text(_HEART_MODEL)
    port = deployment.free_port()
    held = deployment.Holdings(heart_files(), _HEART_COLUMNS, "model")
    deployment.serve_federation(machine, f"127.0.0.1:{port}", port, True, held)

    def ask() -> Numbers:
        start = time.perf_counter()
        result = machine.ask("model", *deployment.TO_FEDERATION, command="regress")
        return {"whole question, s": time.perf_counter() - start, "exchanges": result["exchanges"]}

    ask()
    return ask


def scale(options: Options) -> Numbers:
    """Measure one site's CPU and upload for 50 coefficients, against statsmodels on its records."""
    sizes = (10_000, 100_000, 1_000_000)[: options.size(3, 1)]
    return {f"{records:,} records": _at_size(records, options.size(3, 1)) for records in sizes}


def _at_size(records: int, turns: int) -> Numbers:
    frame = _drawn(records, seed=len(_KEEPERS))
    used: Numbers = {}

    def ours() -> Numbers:
        used.update(_sealed_fit(frame))
        return {"CPU s": used.pop("CPU s")}

    def peer() -> Numbers:
        start = time.process_time()
        sm.Logit(frame["y"], sm.add_constant(frame.drop(columns="y"))).fit(disp=0)
        return {"CPU s": time.process_time() - start}

    return compared(ours, peer, turns) | used


def _drawn(records: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(records, _SLOPES))
    risk = 1 / (1 + np.exp(-columns.sum(axis=1) / 7))
    return pd.DataFrame(columns).add_prefix("x").assign(y=(rng.random(records) < risk).astype(int))


def _sealed_fit(frame: pd.DataFrame) -> Numbers:
    """Fit the model under `min_cell`. The site reads its records anew for each step."""
    frames = [*(_drawn(_KEEPERS_RECORDS, seed) for seed in _KEEPERS), frame]
    seconds: Counter[int] = Counter()
    sent: Counter[int] = Counter()

    def metered(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        start = time.process_time()
        reply = call_next(message, context)
        seconds.update({context.node_id: time.process_time() - start})
        sent[context.node_id] += message_to_proto(reply).ByteSize()
        return reply

    app = ClientApp(
        lambda context: FedChi2Client.from_records(frames[context.node_id]).to_client(),
        mods=[metered, secure_sum_mod],
    )
    columns = list(frame.columns[:-1])
    result = FedChi2Strategy(
        analysis="regression",
        y="y",
        columns=columns,
        numeric=columns,
        variables={"y": [0, 1]},
        min_cell=5,
        clients=len(frames),
        keepers=_KEEPERS,
    ).start(LocalGrid(app, len(frames)))
    site = len(_KEEPERS)
    return {
        "CPU s": seconds[site],
        "upload, MB": sent[site] / 1e6,
        "busiest keeper's CPU s": max(seconds[keeper] for keeper in _KEEPERS),
        "busiest keeper's upload, MB": max(sent[keeper] for keeper in _KEEPERS) / 1e6,
        "exchanges": result.exchanges,
    }
