"""Nodes that count as real sites: they read their own file, obey a policy and keep a log."""

from pathlib import Path

from fedchi2_flwr import FedChi2Strategy
from fedchi2_flwr.flower.client_app import app
from fedchi2_flwr.flower.nodes import IN_PROCESS
from fedchi2_flwr.journal import Journal
from tests.support.grids import RecordingGrid
from tests.support.tables import random_tables, site_files

TABLES = random_tables(4, (3, 4))
LEVELS = {"colour": ["r0", "r1", "r2"], "size": ["c0", "c1", "c2", "c3"]}
COLUMNS = ("-x", "colour", "-y", "size")


def deployed(policy=None, data="sites", **config):
    """The bundled app on four nodes that do not count as simulated. Node 0 gets the extras."""
    configs = {
        node: {IN_PROCESS: False, "data-path": path, "log-path": f"log{node}.jsonl"}
        for node, path in enumerate(site_files(TABLES))
    }
    if policy is not None:
        Path("policy.toml").write_text(policy)
        config["policy-path"] = "policy.toml"
    configs[0].update(config)
    grid = RecordingGrid(app, 4, configs)
    for context in grid._contexts.values():
        context.run_config["data"] = data
    return grid


def run(grid, **settings):
    return FedChi2Strategy(**{"x": "colour", "y": "size", "clients": 4, **settings}).start(grid)


def log(node=0):
    return Journal(Path(f"log{node}.jsonl")).entries()
