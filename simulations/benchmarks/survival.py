"""`survival` on the lung data by sex, against the log-rank test alone in MPyC.

CPU is summed over all parties, without start-up. Ours is a whole study under `min_cell`, with its
keys, checks, curves and medians. Its parties share one process, and each message is turned into
Flower's protobuf and back. MPyC's are processes, and are given their counts for each day.
"""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as Proto

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, LocalGrid, secure_sum_mod
from simulations.benchmarks.mpc import mpyc_reports
from simulations.benchmarks.timing import compared
from simulations.common import Numbers, Options, data_folder

# That of `survdiff` in R's `survival`.
_STATISTIC = 10.205656


def ours(frames: Sequence[pd.DataFrame]) -> Numbers:
    """Return the CPU of the server and all sites together."""
    app = ClientApp(
        lambda context: FedChi2Client.from_records(frames[context.node_id]).to_client(),
        mods=[_through_protobuf, secure_sum_mod],
    )
    start = time.process_time()
    result = FedChi2Strategy(
        analysis="survival",
        time="time",
        y="status",
        x="sex",
        variables={"status": [1, 2], "sex": [1, 2]},
        min_cell=5,
        clients=len(frames),
    ).start(LocalGrid(app, len(frames)))
    seconds = time.process_time() - start
    _check(result.statistic)
    return {"CPU s": seconds}


def mpyc(frames: Sequence[pd.DataFrame], way: str) -> Numbers:
    """Return the CPU of all parties together, by "division" or by "table"."""
    days = max(frame["time"].max() for frame in frames) + 1
    histograms = np.zeros((len(frames), 2, 2, days), int)
    for (records, events), frame in zip(histograms, frames, strict=True):
        cells = frame["sex"] - 1, frame["time"]
        np.add.at(records, cells, 1)
        np.add.at(events, cells, frame["status"] - 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "histograms.npy"
        np.save(path, histograms)
        reports = mpyc_reports("mpyc_log_rank.py", len(frames), HISTOGRAMS=str(path), WAY=way)
    _check(reports[0]["statistic"])
    return {"CPU s": sum(report["CPU s"] for report in reports)}


def run(options: Options) -> Numbers:
    """Compare the two with the institutions joined into 3 parties, and with all 18."""
    lung = pd.read_csv(data_folder() / "lung.csv").dropna(subset="inst")
    institutions, _ = lung["inst"].factorize()
    numbers = {}
    for parties, turns in {3: 1}.items() if options.quick else {3: 5, 18: 1}.items():
        frames = [own for _, own in lung.groupby(institutions % parties)]
        # The first study loads the code.
        ours(frames)
        for way in ("division", "table"):
            sides = partial(ours, frames), partial(mpyc, frames, way)
            numbers[f"{parties} parties, by {way}"] = compared(*sides, turns)
    return numbers


def _through_protobuf(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    def carried(own: Message) -> Message:
        return message_from_proto(Proto.FromString(message_to_proto(own).SerializeToString()))

    return carried(call_next(carried(message), context))


def _check(statistic: float | None) -> None:
    if statistic is None or abs(statistic - _STATISTIC) > 1e-3:
        raise RuntimeError("the statistic is not R's")
