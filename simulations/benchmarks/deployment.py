"""One question to four sites over TLS on loopback: a federation against stock SuperNodes.

Each time is the median for a whole `fedchi2 test` command, from its start to its exit.
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from fedchi2_flwr.research import offline_flower
from simulations.common import Numbers, Options

_EXAMPLES = Path(__file__).parents[2] / "examples"
_FILES = sorted((_EXAMPLES / "sites").glob("*.csv"))
_VARIABLES = '[variables]\nsmoking = ["never", "former", "current"]\ncough = ["no", "yes"]\n'
_STUDIES = {"exact": "", "min-cell": "min-cell = 5\n"}
_STARTUP_SECONDS = 90


def run(options: Options) -> Numbers:
    repeats = options.size(3, 1)
    with offline_flower() as (home, environment):
        for name, setting in _STUDIES.items():
            (home / f"{name}.toml").write_text(f'x = "smoking"\ny = "cough"\n{setting}{_VARIABLES}')
        with _Machine(home, environment) as machine:
            nodes = _start_federation(machine)
            ours = {s: machine.ask(s, repeats, "--federation", "hub") for s in _STUDIES}
            idle = _idle_percent(nodes, options.size(20, 2))
        with _Machine(home, environment) as machine:
            _start_stock(machine)
            stock = {s: machine.ask(s, repeats, "--superlink", "stock") for s in _STUDIES}
    return {"idle node, % of a core": idle} | {
        study: {
            "federation": ours[study],
            "stock": stock[study],
            "times faster": stock[study]["seconds"] / ours[study]["seconds"],
        }
        for study in _STUDIES
    }


class _Machine(ExitStack):
    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.home, self._environment = home, environment

    def do(self, *command: object) -> str:
        return subprocess.check_output(
            list(map(str, command)),
            cwd=self.home,
            env=self._environment,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def start(self, *command: object) -> psutil.Process:
        quiet = subprocess.DEVNULL
        process = psutil.Popen(
            list(map(str, command)),
            cwd=self.home,
            env=self._environment,
            stdout=quiet,
            stderr=quiet,
        )
        self.callback(_end, process)
        return process

    def ask(self, study: str, repeats: int, *where: str) -> dict[str, float]:
        command = "fedchi2", "test", "--study", f"{study}.toml", "--clients", 4, "--json", *where
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = json.loads(self.do(*command))
            times.append(time.perf_counter() - start)
        return {"seconds": statistics.median(times), "exchanges": result["exchanges"]}


def _start_federation(machine: _Machine) -> list[psutil.Process]:
    names, port = [path.stem for path in _FILES], _free_port()
    for name, path in zip(names, _FILES, strict=True):
        columns = "--columns", "smoking,cough"
        machine.do("fedchi2", "site", "init", name, "--name", name, "--data", path, *columns)
        policy = machine.home / name / "policy.toml"
        policy.write_text(policy.read_text().replace("min-cell = 5", ""))
    cards = (f"{name}/card.toml" for name in names)
    machine.do("fedchi2", "federation", "init", "hub", "--address", f"127.0.0.1:{port}", *cards)
    machine.start("fedchi2", "federation", "serve", "hub")
    nodes = []
    for name in names:
        machine.do("fedchi2", "site", "join", name, "hub/federation.toml", "--yes")
        for study in _STUDIES:
            machine.do("fedchi2", "site", "approve", name, f"{study}.toml", "--yes")
        nodes.append(machine.start("fedchi2", "site", "serve", name))
    machine.ask("exact", 1, "--federation", "hub")
    return nodes


def _start_stock(machine: _Machine) -> None:
    script, port = _EXAMPLES / "deployment" / "make_credentials.py", _free_port()
    machine.do(sys.executable, script, "server", "127.0.0.1")
    tls = (
        "--ssl-ca-certfile",
        "ca.crt",
        "--ssl-certfile",
        "server.pem",
        "--ssl-keyfile",
        "server.key",
    )
    machine.start(
        "flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth", *tls
    )
    with (machine.home / ".flwr" / "config.toml").open("a") as config:
        config.write(
            f'\n[superlink.stock]\naddress = "127.0.0.1:{port}"\n'
            f'root-certificates = "{machine.home / "ca.crt"}"\n'
        )
    _wait_for(port)
    for path in _FILES:
        machine.do(sys.executable, script, "node", path.stem)
        machine.do("flwr", "supernode", "register", f"{path.stem}.pub", "stock")
        own_port = _free_port()
        machine.start(
            *("flower-supernode", "--superlink", f"127.0.0.1:{port}", "--port", own_port),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", f"{path.stem}.key"),
            *("--node-config", f'data-path="{path}" log-path="{machine.home / path.stem}.log"'),
        )
        _wait_for(own_port)


def _idle_percent(nodes: list[psutil.Process], seconds: int) -> float:
    time.sleep(5)  # A node polls quickly for a moment after a question.
    for node in nodes:
        node.cpu_percent()
    time.sleep(seconds)
    return float(statistics.median(node.cpu_percent() for node in nodes))


def _free_port() -> int:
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
