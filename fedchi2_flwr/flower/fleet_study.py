"""A study on a simulated fleet, whose result also says what it cost the devices."""

from dataclasses import replace

from flwr.serverapp import Grid

from fedchi2_flwr.engine.runner import gathered
from fedchi2_flwr.flower.fleet import Fleet
from fedchi2_flwr.flower.strategy import FedChi2Strategy
from fedchi2_flwr.results.kinds import AnyResult


def start_on_fleet(
    strategy: FedChi2Strategy[AnyResult], grid: Grid, fleet: Fleet | None
) -> AnyResult:
    """Run the strategy on the fleet's clock or, without a fleet, on the grid as it is."""
    if fleet is None:
        return strategy.start(grid)
    timed = fleet.grid(grid)
    result = strategy.start(timed)
    report = timed.report()
    return gathered([replace(part, fleet=report) for part in result.parts])
