"""A question to four sites under the default policy, over TLS, with a delay each way or none.

`baseline` compares two versions with it. Run as a program in a federation's folder, this prints the
time of an exchange: that of a question on an open connection, over its number of exchanges.
"""

import json
import statistics
import sys
import time
from pathlib import Path

from fedchi2_flwr import Federation
from fedchi2_flwr.research import offline_flower
from simulations.benchmarks import deployment
from simulations.common import Numbers, Options
from tests.support.relay import Relay

_STUDY = deployment.UNDER_DEFAULT_POLICY
_ROOT = Path(__file__).resolve().parents[2]
_DELAYS = {"loopback": 0.0, "150 ms each way": 0.15}


def run(options: Options) -> Numbers:
    """Return the median time of a question and of an exchange, and an idle node's cost."""
    numbers: Numbers = {}
    for name, delay in _DELAYS.items():
        with (
            offline_flower() as (home, environment),
            deployment.Machine(home, environment | {"PYTHONPATH": str(_ROOT)}) as machine,
        ):
            federation = Deployed(machine, delay)
            turns = [federation.ask() for _ in range(options.size(3, 1))]
            medians = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
            numbers[name] = medians | federation.idle(options.size(20, 10))
    return numbers


class Deployed:
    """A running federation, which ends with its machine."""

    def __init__(self, machine: deployment.Machine, delay: float) -> None:
        self._machine = machine
        port = deployment.free_port()
        address = f"127.0.0.1:{port}"
        if delay:
            address = machine.enter_context(Relay(port, delay)).address
        self._nodes = deployment.serve_federation(machine, address, port, default_policy=True)
        self.time_command()

    def ask(self) -> Numbers:
        """Time a whole command, and then an exchange."""
        return self.time_command() | self._time_exchange()

    def idle(self, seconds: int) -> Numbers:
        """Measure what a node uses while nothing is asked."""
        return {"idle node, % of a core": deployment.idle_percent(self._nodes, seconds)}

    def time_command(self) -> Numbers:
        """Time a whole command, from its start to its exit."""
        start = time.perf_counter()
        result = self._machine.ask(_STUDY, *deployment.TO_FEDERATION)
        return {"whole question, s": time.perf_counter() - start, "exchanges": result["exchanges"]}

    def _time_exchange(self) -> Numbers:
        # With -P, the machine's own version of the package is the first on the path.
        return dict(json.loads(self._machine.do(sys.executable, "-P", "-m", __name__)))


def main() -> None:
    """Ask twice. The first question connects, and loads what is imported on first use."""
    with Federation("hub") as federation:
        federation.run(f"{_STUDY}.toml")
        start = time.perf_counter()
        result = federation.run(f"{_STUDY}.toml")
        seconds = time.perf_counter() - start
    print(json.dumps({"exchange, ms": 1000 * seconds / result.exchanges}))


if __name__ == "__main__":
    main()
