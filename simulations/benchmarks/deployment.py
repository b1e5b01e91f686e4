"""One question to four sites over TLS on loopback: a federation against stock SuperNodes.

Each time is the median for a whole `fedchi2 test` command, from its start to its exit.
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fedchi2_flwr.research import offline_flower
from simulations.common import Numbers, Options

_QUESTION = 'x = "smoking"\ny = "cough"\n'
_VARIABLES = '[variables]\nsmoking = ["never", "former", "current"]\ncough = ["no", "yes"]\n'
STUDIES = {"exact": _QUESTION + _VARIABLES, "min-cell": _QUESTION + "min-cell = 5\n" + _VARIABLES}
UNDER_DEFAULT_POLICY = "min-cell"
TO_FEDERATION = ("--federation", "hub")
_TO_STOCK = ("--superlink", "stock")

_FEDCHI2 = (sys.executable, "-m", "fedchi2_flwr")
_EXAMPLES = Path(__file__).parents[2] / "examples"
_FILES = sorted((_EXAMPLES / "sites").glob("*.csv"))
_STARTUP_SECONDS = 90


def run(options: Options) -> Numbers:
    """Return each study's time on both kinds of deployment, and what an idle node costs."""
    repeats = options.size(3, 1)
    with offline_flower() as (home, environment):
        with Machine(home, environment) as machine:
            nodes = start_federation(machine)
            ours = {study: _timed(machine, study, TO_FEDERATION, repeats) for study in STUDIES}
            idle = idle_percent(nodes, options.size(20, 2))
        with Machine(home, environment) as machine:
            _start_stock(machine)
            stock = {study: _timed(machine, study, _TO_STOCK, repeats) for study in STUDIES}
    numbers: Numbers = {"idle node, % of a core": idle}
    for study in STUDIES:
        numbers[study] = {
            "federation": ours[study],
            "stock": stock[study],
            "times faster": stock[study]["seconds"] / ours[study]["seconds"],
        }
    return numbers


class Machine(ExitStack):
    """Runs commands in a folder that holds the study files. On exit it ends all that it started."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.home = home
        self._environment = environment
        for study, text in STUDIES.items():
            (home / f"{study}.toml").write_text(text)

    def do(self, *command: object) -> str:
        """Run a command to its end, and return its output."""
        words = [str(word) for word in command]
        finished = subprocess.run(
            words, cwd=self.home, env=self._environment, capture_output=True, text=True
        )
        if finished.returncode != 0:
            raise RuntimeError(f"{' '.join(words)} failed:\n{finished.stderr}")
        return finished.stdout

    def start(self, *command: object) -> psutil.Process:
        """Start a server, and leave it running."""
        process = psutil.Popen(
            [str(word) for word in command],
            cwd=self.home,
            env=self._environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.callback(_end, process)
        return process

    def ask(self, study: str, *where: str, command: str = "test") -> Numbers:
        """Run one of the study files on the sites, and return the result's JSON."""
        options = ("--study", f"{study}.toml", "--clients", len(_FILES), "--json", *where)
        return dict(json.loads(self.do(*_FEDCHI2, command, *options)))


def start_federation(machine: Machine) -> list[psutil.Process]:
    """Start a federation that answers all the `STUDIES`, and return its sites' processes."""
    port = free_port()
    nodes = serve_federation(machine, f"127.0.0.1:{port}", port, default_policy=False)
    machine.ask("exact", *TO_FEDERATION)
    return nodes


class Holdings(NamedTuple):
    """What a federation's sites hold, and the study that they approve under the default policy."""

    files: Sequence[Path] = _FILES
    columns: str = "smoking,cough"
    study: str = UNDER_DEFAULT_POLICY


def serve_federation(
    machine: Machine, address: str, port: int, default_policy: bool, held: Holdings | None = None
) -> list[psutil.Process]:
    """Set up sites that reach the SuperLink on `port` at `address`. Return their processes."""
    held = held or Holdings()
    for path in held.files:
        options = ("--name", path.stem, "--data", path, "--columns", held.columns)
        machine.do(*_FEDCHI2, "site", "init", path.stem, *options)
        if not default_policy:
            # A site that sets its own min-cell would refuse the study that has none.
            policy = machine.home / path.stem / "policy.toml"
            policy.write_text(policy.read_text().replace("min-cell = 5", ""))
    sites = [path.stem for path in held.files]
    cards = [f"{site}/card.toml" for site in sites]
    machine.do(*_FEDCHI2, "federation", "init", "hub", "--address", address, *cards)
    machine.start(*_FEDCHI2, "federation", "serve", "hub", "--listen", f"127.0.0.1:{port}")
    nodes = []
    for site in sites:
        machine.do(*_FEDCHI2, "site", "join", site, "hub/federation.toml", "--yes")
        for study in [held.study] if default_policy else STUDIES:
            machine.do(*_FEDCHI2, "site", "approve", site, f"{study}.toml", "--yes")
        nodes.append(machine.start(*_FEDCHI2, "site", "serve", site))
    return nodes


def _start_stock(machine: Machine) -> None:
    """Start Flower's own SuperLink and a SuperNode for each site, with TLS and authentication."""
    make_credentials = (sys.executable, _EXAMPLES / "deployment" / "make_credentials.py")
    port = free_port()
    machine.do(*make_credentials, "server", "127.0.0.1")
    machine.start(
        *("flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem"),
        *("--ssl-keyfile", "server.key"),
    )
    with (machine.home / ".flwr" / "config.toml").open("a") as config:
        config.write(
            f'\n[superlink.stock]\naddress = "127.0.0.1:{port}"\n'
            f'root-certificates = "{machine.home / "ca.crt"}"\n'
        )
    _wait_for(port)
    for path in _FILES:
        machine.do(*make_credentials, "node", path.stem)
        machine.do("flwr", "supernode", "register", f"{path.stem}.pub", "stock")
        own_port = free_port()
        machine.start(
            *("flower-supernode", "--superlink", f"127.0.0.1:{port}", "--port", own_port),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", f"{path.stem}.key"),
            *("--node-config", f'data-path="{path}" log-path="{machine.home / path.stem}.log"'),
        )
        _wait_for(own_port)


def _timed(machine: Machine, study: str, where: Sequence[str], repeats: int) -> dict[str, float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = machine.ask(study, *where)
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "exchanges": result["exchanges"]}


def idle_percent(nodes: list[psutil.Process], seconds: int) -> float:
    """Return the median share of a core that the nodes use, while nothing is asked."""
    time.sleep(5)  # A node polls quickly for a moment after a question.
    for node in nodes:
        node.cpu_percent()
    time.sleep(seconds)
    return float(statistics.median(node.cpu_percent() for node in nodes))


def free_port() -> int:
    """Return a port on loopback that nothing is using now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_for(port: int) -> None:
    deadline = time.monotonic() + _STARTUP_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.2)
    raise RuntimeError("Flower did not start")


def _end(process: psutil.Process) -> None:
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family, timeout=10)
