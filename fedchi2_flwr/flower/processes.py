"""Starting Flower's programs so that they contact no outside host, and ending all of them."""

import os
import shutil
import site
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from fedchi2_flwr.errors import ProtocolError

# Without these, Flower sends telemetry, looks for updates and installs packages for each run, and
# Ray reports usage and finds its own address by routing towards a public DNS server.
OFFLINE_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "UV_OFFLINE": "1",
}
# The name under which `flwr` commands reach the SuperLink of `offline_flower`.
CONNECTION = "fedchi2"
_STARTUP_SECONDS = 90
_PORT_POLL_SECONDS = 0.1
_CHARACTERS_QUOTED = 600
# A process can start another just before it is killed, so the search is repeated.
_KILL_PASSES = 3
_EXIT_SECONDS = 2
_EXIT_POLL_SECONDS = 0.02
# Ray keeps its sockets in its temporary folder, and a socket's path is limited to about 100 bytes.
_LONGEST_RAY_FOLDER = 30


def quiet_environment() -> dict[str, str]:
    """Return this process's environment with the switches set, and this Python's programs first."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return {
        **os.environ,
        **OFFLINE_SWITCHES,
        "PATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


@contextmanager
def private_home() -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a scratch home, and an environment that leaves the user's Flower settings alone."""
    with tempfile.TemporaryDirectory(prefix="fedchi2-", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        # Unless this file exists, Ray probes cloud metadata addresses, even with usage stats off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (home / ".flwr").mkdir()
        environment = quiet_environment() | {
            "HOME": folder,
            "USERPROFILE": folder,
            "FLWR_HOME": str(home / ".flwr"),
            "PYTHONUSERBASE": site.getuserbase(),
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }
        if len(folder) <= _LONGEST_RAY_FOLDER:
            environment["RAY_TMPDIR"] = folder
        yield home, environment


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], cwd: Path, output: IO[bytes] | int
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a program for the length of the block, and then end it with all that it started."""
    # Windows would search this process's PATH for the program, and not that of `environment`.
    program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
    with subprocess.Popen(
        [program, *command[1:]],
        env=environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        # By its session, `end_tree` also finds a descendant whose parent has gone.
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            end_tree(process.pid)


def end_tree(pid: int) -> None:
    """End a session's leader, its descendants, and those of them that lost their parent."""
    for _ in range(_KILL_PASSES):
        members = _living_tree(pid)
        if not members:
            return
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)


@contextmanager
def offline_flower() -> Iterator[tuple[Path, dict[str, str]]]:
    """Run a simulation SuperLink that contacts no outside host, for the length of the block.

    Yield its scratch home, and the environment in which `flwr` commands reach it.
    """
    with private_home() as (home, environment), simulation_superlink(home, environment):
        yield home, environment


@contextmanager
def simulation_superlink(home: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """Run a SuperLink on loopback, as the default connection of the private home.

    Left to itself, Flower 1.42's `flwr run` starts one that outlives it, and that imposes its
    working folder and its environment on every later run.
    """
    port = free_port()
    (home / ".flwr" / "config.toml").write_text(
        f'[superlink]\ndefault = "{CONNECTION}"\n\n'
        f'[superlink.{CONNECTION}]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port)]
    log = home / "superlink.log"
    with log.open("wb") as output, running(command, environment, home, output) as superlink:
        wait_for_port(port, superlink, log)
        yield


def free_port() -> int:
    """Return a port on loopback that nothing is using now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for_port(port: int, process: "subprocess.Popen[bytes]", log: Path) -> None:
    """Wait until `process` listens on loopback. If it never does, quote the end of its log."""
    deadline = time.monotonic() + _STARTUP_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(_PORT_POLL_SECONDS)
    end_of_log = log.read_text(errors="replace")[-_CHARACTERS_QUOTED:].strip()
    raise ProtocolError(f"Flower did not start: {end_of_log}")


def _living_tree(leader: int) -> list[psutil.Process]:
    """Return the living processes of the leader's session, and their descendants."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            # Windows has no sessions, so there only the leader itself matches.
            session = os.getsid(process.pid) if hasattr(os, "getsid") else process.pid
            if session == leader:
                found |= {process, *process.children(recursive=True)}
    return [process for process in found if _is_alive(process)]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
