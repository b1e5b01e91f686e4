import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp
from scipy import stats

from fedchi2_flwr import FedChi2Client, LocalGrid, secure_sum_mod
from fedchi2_flwr.flower.envelope import Envelope
from fedchi2_flwr.flower.processes import quiet_environment
from fedchi2_flwr.secagg import messages
from simulations.common import deal

ROOT = Path(__file__).parents[1]


def spread(table, clients=3, seed=0):
    return deal(np.array(table), clients, np.random.default_rng(seed))


def random_tables(clients, shape=(4, 5), mean=8, seed=0):
    return np.random.default_rng(seed).poisson(mean, (clients, *shape))


def scipy_test(table, correction=True):
    table = np.asarray(table, float)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    return stats.chi2_contingency(table, correction=correction)


class RecordingGrid(LocalGrid):
    """Keeps every message that the server sends and receives."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sent, self.received = [], []

    def push_messages(self, messages):
        self.sent += messages
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        replies = list(super().pull_messages(message_ids))
        self.received += replies
        return replies

    def steps(self, kind):
        """Return (node, message) for each protocol message of one type, in either direction."""
        sides = (
            (self.sent, messages.INSTRUCTIONS, "dst_node_id"),
            (self.received, messages.REPLIES, "src_node_id"),
        )
        decoded = [
            (getattr(message.metadata, end), decoder.decode(Envelope.unpack(message.content).step))
            for log, decoder, end in sides
            for message in log
            if message.has_content()
        ]
        return [(node, step) for node, step in decoded if isinstance(step, kind)]


def grid_of(tables, mods=(), node_configs=None):
    def client_fn(context):
        return FedChi2Client(lambda: tables[context.node_id]).to_client()

    app = ClientApp(client_fn, mods=[*mods, secure_sum_mod])
    return RecordingGrid(app, len(tables), node_configs)


def write_records(path, table, x="colour", y="size"):
    lines = [f"{x},{y}"]
    for (row, column), count in np.ndenumerate(table):
        lines += [f"r{row},c{column}"] * count
    Path(path).write_text("\n".join(lines) + "\n")
    return str(path)


def site_files(tables):
    return [write_records(f"site{i}.csv", table) for i, table in enumerate(tables)]


def fedchi2(*arguments, environment=None, timeout=300):
    """Run the installed command in a process of its own."""
    return subprocess.run(
        [str(Path(sys.executable).with_name("fedchi2")), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment or quiet_environment(),
    )


def json_of(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)
