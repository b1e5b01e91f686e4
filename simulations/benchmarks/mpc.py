"""`exact` on a 200×200 table against the same statistic in MPyC. Each party is a process.

CPU is summed over all processes, with transport over loopback and without start-up.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Strategy, LocalGrid
from simulations.benchmarks.remote import remote_client
from simulations.common import Numbers, Options

# Input, opening the marginals, resharing, and opening the statistic.
MPYC_ROUNDS = 4


def ours(parties: int, side: int) -> Numbers:
    app = ClientApp()
    with ExitStack() as stack:
        remotes = [stack.enter_context(remote_client(party, side)) for party in range(parties)]

        @app.train("fedchi2")
        def forward(message: Message, context: Context) -> Message:
            return remotes[context.node_id].ask(message)

        strategy = FedChi2Strategy(shape=(side, side), method="exact", clients=parties)
        start = time.thread_time()
        result = strategy.start(LocalGrid(app, parties))
        seconds = time.thread_time() - start + sum(remote.finish()["CPU s"] for remote in remotes)
    megabytes = sum(remote.bytes_up + remote.bytes_down for remote in remotes) / 1e6
    return {
        "statistic": result.statistic,
        "CPU s": seconds,
        "MB": megabytes,
        "exchanges": result.exchanges,
    }


def mpyc(parties: int, side: int) -> Numbers:
    with ExitStack() as stack:
        probes = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(parties)
        ]
        addresses = [f"-P127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    command = [sys.executable, str(Path(__file__).with_name("mpyc_party.py")), *addresses]
    command += ["-T1", "--no-log", "--no-uvloop"]
    environment = os.environ | {"SIDE": str(side)}
    with ExitStack() as stack:
        processes = [
            subprocess.Popen([*command, f"-I{party}"], env=environment, stdout=subprocess.PIPE)
            for party in range(parties)
        ]
        for process in processes:
            stack.callback(process.kill)
        reports = [json.loads(process.communicate(timeout=600)[0]) for process in processes]
    return {
        "statistic": reports[0]["statistic"],
        "CPU s": sum(report["CPU s"] for report in reports),
        "MB": sum(report["bytes"] for report in reports) / 1e6,
        "rounds": MPYC_ROUNDS,
    }


def run(options: Options) -> Numbers:
    side, numbers = options.size(200, 20), dict[str, Numbers]()
    for parties in (3, 10)[: options.size(2, 1)]:
        pair = {"ours": ours(parties, side), "mpyc": mpyc(parties, side)}
        if abs(pair["ours"]["statistic"] - pair["mpyc"]["statistic"]) > 1e-3:
            raise RuntimeError("the two statistics differ")
        numbers[f"{parties} parties"] = pair | {
            "times less CPU": pair["mpyc"]["CPU s"] / pair["ours"]["CPU s"]
        }
    return numbers
