"""Three χ² tests beside a round of FedAvg, on modelled phones and servers.

The work is that of `examples/fleet-app`, in this process. No real device was measured.
"""

import runpy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from fedchi2_flwr import Fleet, LocalGrid
from simulations.common import Numbers, Options

_APP = Path(__file__).parents[2] / "examples" / "fleet-app" / "fleet_app.py"
_MIX = "weak-phone=20, mid-phone=70, server=10"
# Whoever leaves costs the server a whole deadline, which hides how fast the others are.
_FLEETS: dict[str, dict[str, Any]] = {
    "some leave, deadline 20 s": {"deadline": 20},
    "all stay, deadline 120 s": {"devices": "weak-phone: leaving=0; mid-phone: leaving=0"},
}


def run(options: Options) -> Numbers:
    """Return, for each fleet and method, the medians over several draws of the devices."""
    app = runpy.run_path(str(_APP))
    clients = options.size(100, 20)
    numbers = {}
    for name, settings in _FLEETS.items():
        runs = []
        for seed in range(options.size(5, 1)):
            fleet = Fleet(_MIX, seed=seed, **settings)
            grid = LocalGrid(fleet.client_app(app["unmeasured"]), clients)
            runs.append(app["compare"](grid, fleet, clients))
        numbers[name] = {method: _medians([run[method] for run in runs]) for method in runs[0]}
    return numbers


def _medians(reports: Sequence[Any]) -> Numbers:
    numbers: Numbers = {
        "s": median(report.seconds for report in reports),
        "server s": median(report.server_seconds for report in reports),
        "exchanges": median(len(report.exchange_seconds) for report in reports),
        "finished": median(len(report.finishers) for report in reports),
    }
    for same_kind in zip(*(report.kinds for report in reports), strict=True):
        figures = [asdict(each) for each in same_kind]
        numbers[same_kind[0].kind] = {
            name: median(each[name] for each in figures if each[name] is not None)
            for name in figures[0]
            if name != "kind"
        }
    return numbers
