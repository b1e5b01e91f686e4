"""Waiting for nodes to connect, and saying what to change if too few do.

Flower 1.42 can start a ServerApp before the nodes have registered. Real nodes may come at any time,
so they get the whole timeout. Simulated ones register in one burst, and no more come after it.
"""

import time

from flwr.serverapp import Grid

from fedchi2_flwr.errors import DropoutError, InputError
from fedchi2_flwr.flower.fleet_grid import fleet_behind
from fedchi2_flwr.flower.forwarding_grid import innermost
from fedchi2_flwr.flower.local_grid import LocalGrid
from fedchi2_flwr.limits import MIN_CLIENTS

_POLL_SECONDS = 0.1
# Without a number to wait for, a count that holds this long is taken as final.
_SETTLE_SECONDS = 1.5
# Giving up on a simulation ends the run, so that allows for a much longer pause in the burst.
_END_OF_BURST_SECONDS = 5.0


def wait_for_nodes(grid: Grid, expected: int | None, timeout: float) -> list[int]:
    """Wait for `expected` nodes or, without a number, until no more arrive."""
    if expected is None:
        nodes = settled_nodes(grid, timeout)
    else:
        nodes = nodes_once_there_are(expected, grid, timeout)
        if len(nodes) < expected:
            raise too_few(len(nodes), expected, grid, timeout)
    if len(nodes) < MIN_CLIENTS:
        raise InputError(
            f"a secure sum needs at least {MIN_CLIENTS} clients, and {len(nodes)} are connected. "
            'In a simulation, pass --federation-config "num-supernodes=10" to `flwr run`; in a '
            "deployment, start more SuperNodes"
        )
    return nodes


def settled_nodes(grid: Grid, timeout: float) -> list[int]:
    """Return the nodes once no more arrive."""
    return _poll(grid, None, timeout, _SETTLE_SECONDS)


def nodes_once_there_are(needed: int, grid: Grid, timeout: float) -> list[int]:
    """Return the nodes as soon as there are enough, or fewer once waiting is of no more use."""
    patience = _END_OF_BURST_SECONDS if _is_simulated(grid) else timeout
    return _poll(grid, needed, timeout, patience)


def too_few(connected: int, needed: int, grid: Grid, timeout: float) -> DropoutError:
    """Return the error for a wait that ended with too few nodes."""
    if departures := _departures(grid):
        return DropoutError(f"only {connected} of {needed} nodes are still there. {departures}")
    waited = "" if _is_simulated(grid) else f" within {timeout:g} s"
    return DropoutError(
        f"only {connected} of {needed} nodes connected{waited}. In a simulation, pass "
        f'--federation-config "num-supernodes={max(needed, MIN_CLIENTS)}" to `flwr run`; in a '
        "deployment, see the nodes' logs, start more SuperNodes or raise the timeout"
    )


def is_flowers_simulation(grid: Grid) -> bool:
    """Return whether the nodes are those of Flower's simulation engine."""
    # By name, since importing the class would load much of the SuperLink.
    return type(innermost(grid)).__name__ == "InMemoryGrid"


def _is_simulated(grid: Grid) -> bool:
    return is_flowers_simulation(grid) or isinstance(innermost(grid), LocalGrid)


def _departures(grid: Grid) -> str:
    fleet = fleet_behind(grid)
    return fleet.departures() if fleet else ""


def _poll(grid: Grid, needed: int | None, timeout: float, patience: float) -> list[int]:
    """Stop at `needed` nodes, at the timeout, or when some came and then none for `patience`."""
    last_change = time.monotonic()
    deadline = last_change + timeout
    nodes = list(grid.get_node_ids())
    if _departures(grid):
        # The fleet's run is under way, and a device that has left does not come back.
        return nodes
    while needed is None or len(nodes) < needed:
        now = time.monotonic()
        has_settled = bool(nodes) and now - last_change > patience
        if now > deadline or has_settled:
            break
        time.sleep(_POLL_SECONDS)
        count_before = len(nodes)
        nodes = list(grid.get_node_ids())
        if len(nodes) != count_before:
            last_change = time.monotonic()
    return nodes
