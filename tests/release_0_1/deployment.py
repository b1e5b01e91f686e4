"""The bundled ClientApp on nodes that count as real."""

import pytest

from fedchi2_flwr import FedChi2Strategy, LocalGrid, ProtocolError
from fedchi2_flwr.flower.client_app import app
from tests.release_0_1.workspace import SITES

DECLARED = "studies/declared.toml"


def run_deployed(policy, **settings):
    """Run a study on sites that share a policy, or have none. Site 0 logs to log0.jsonl."""
    configs = {
        node: {"fedchi2-in-process": False, "data-path": path, "log-path": f"log{node}.jsonl"}
        | ({"policy-path": f"policies/{policy}.toml"} if policy else {})
        for node, path in enumerate(SITES)
    }
    grid = LocalGrid(app, len(SITES), configs)
    for context in grid._contexts.values():
        context.run_config["data"] = "sites"
    return FedChi2Strategy(clients=len(SITES), **settings).start(grid)


def log_every_event():
    """Leave a log with a sealed test, a refusal and a spent epsilon of 2."""
    run_deployed(None, x="smoking", y="cough")
    with pytest.raises(ProtocolError):
        run_deployed(None, x="smoking", y="cough", method="table")
    run_deployed("private", study=DECLARED, epsilon=2)
