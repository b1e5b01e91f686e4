"""`exact` on a 200×200 table against the same statistic in MPyC. Each party is a process.

CPU is summed over all processes, with transport over loopback and without start-up: on both
sides, each process has already tested a 3×3 table.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, LocalGrid
from simulations.benchmarks.remote import remote_client, table_of
from simulations.benchmarks.timing import compared
from simulations.common import Numbers, Options


def ours(parties: int, side: int) -> Numbers:
    """Return the CPU and the traffic of `exact`, for the server and all parties together."""
    app = ClientApp()
    with ExitStack() as stack:
        remotes = [
            stack.enter_context(remote_client(party, side, warm=True)) for party in range(parties)
        ]

        @app.train("fedchi2")
        def forward(message: Message, context: Context) -> Message:
            return remotes[context.node_id].ask(message)

        strategy = FedChi2Strategy(shape=(side, side), method="exact", clients=parties)
        start = time.thread_time()
        result = strategy.start(LocalGrid(app, parties))
        seconds = time.thread_time() - start + sum(remote.finish()["CPU s"] for remote in remotes)
    megabytes = sum(remote.bytes_up + remote.bytes_down for remote in remotes) / 1e6
    _check(result.statistic, parties, side)
    return {"CPU s": seconds, "MB": megabytes}


def mpyc_reports(script: str, parties: int, **variables: str) -> list[Numbers]:
    """Run one of the scripts beside this file as each party, and return what each printed."""
    # The probes find free ports, and give them up again.
    with ExitStack() as stack:
        probes = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(parties)
        ]
        addresses = [f"-P127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    command = [sys.executable, str(Path(__file__).with_name(script)), *addresses]
    command += ["-T1", "--no-log", "--no-uvloop"]
    environment = os.environ | variables
    with ExitStack() as stack:
        processes = [
            subprocess.Popen([*command, f"-I{party}"], env=environment, stdout=subprocess.PIPE)
            for party in range(parties)
        ]
        for process in processes:
            stack.callback(process.kill)
        return [json.loads(process.communicate(timeout=600)[0]) for process in processes]


def mpyc(parties: int, side: int) -> Numbers:
    """Return the CPU and the traffic of MPyC, for all parties together."""
    reports = mpyc_reports("mpyc_party.py", parties, SIDE=str(side))
    _check(reports[0]["statistic"], parties, side)
    return {
        "CPU s": sum(report["CPU s"] for report in reports),
        "MB": sum(report["bytes"] for report in reports) / 1e6,
    }


def run(options: Options) -> Numbers:
    """Compare the two with 3 parties and with 10."""
    side = options.size(200, 20)
    party_counts = (3,) if options.quick else (3, 10)
    return {
        f"{parties} parties": compared(
            partial(ours, parties, side), partial(mpyc, parties, side), options.size(5, 1)
        )
        for parties in party_counts
    }


def _check(statistic: float, parties: int, side: int) -> None:
    pooled = np.sum([table_of(party, side) for party in range(parties)], axis=0)
    if abs(statistic - stats.chi2_contingency(pooled).statistic) > 1e-3:
        raise RuntimeError("the statistic is not SciPy's")
