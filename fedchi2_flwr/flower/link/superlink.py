"""The coordinator's SuperLink. It passes messages on, and launches nothing that is submitted."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

import httpx
from filelock import FileLock, Timeout

from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.federation import storage
from fedchi2_flwr.federation.coordinator import (
    AUTHORITY,
    CERTIFICATE,
    SECRET,
    SERVER_KEY,
    Coordinator,
)
from fedchi2_flwr.federation.member_keys import node_pem
from fedchi2_flwr.federation.roster import ROSTER, Roster, host_and_port
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.link import superlink_client, tether
from fedchi2_flwr.flower.link.obstacles import obstacle_of
from fedchi2_flwr.flower.link.serving_label import ServingLabel
from fedchi2_flwr.flower.link.superlink_log import LOG, SuperLinkLog
from fedchi2_flwr.flower.processes import private_home, running

_LOCK_FILE = ".superlink.lock"
_STARTUP_SECONDS = 90
_STARTUP_POLL_SECONDS = 0.1
_CHARACTERS_QUOTED = 400
_WATCH_SECONDS = 0.5
# Looking at the SuperLink costs a request, so it is done less often than looking at the files.
_REGISTRY_SECONDS = 10
_TIDYING_SECONDS = 60
_WARNING_SECONDS = 24 * 3600
# Flower 1.42 never deletes the record of a run, and each connection of an analyst is one run.
_MOST_RUNS = 1000
_ALL_RUNS = 2**31 - 1


def serve(coordinator: Coordinator, listen: str | None, tell: Callable[[str], None]) -> NoReturn:
    """Keep a SuperLink running. It starts afresh if it ends, loses a site, or its files change."""
    try:
        # The system releases this lock when the process dies, so it is never left stale.
        lock = FileLock(coordinator.folder / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process already serves {coordinator.folder}") from None
    with lock:
        while True:
            reason = _serve_once(coordinator, listen, tell)
            tell(f"Restarting the SuperLink: {reason}")


def _serve_once(coordinator: Coordinator, listen: str | None, tell: Callable[[str], None]) -> str:
    """Run one SuperLink process until it has to start afresh, and return the reason."""
    folder = coordinator.folder.resolve()
    watched = [folder / name for name in (ROSTER, SECRET, CERTIFICATE)]
    stamp = storage.stamp(*watched)
    roster = coordinator.roster()
    lifetime = coordinator.lifetime()
    if lifetime.end < lifetime.now:
        raise InputError(str(lifetime))
    for name in (SECRET, SERVER_KEY):
        # This refuses a file that other users can read.
        storage.read_private(folder / name)
    bound = listen or roster.address
    command = _command(folder, *host_and_port(bound))
    with (
        private_home() as (home, environment),
        closing(SuperLinkLog(folder)) as log,
        running(command, environment, home, log.inlet) as process,
        closing(_Registry(roster, bound)) as registry,
    ):
        if problem := registry.fill(process):
            ending = log.ending()[-_CHARACTERS_QUOTED:]
            raise ProtocolError(f"the SuperLink did not start ({problem}): {ending}")
        tell(f"Serving {len(roster.sites)} sites at {roster.address}")
        tell(f"The certificate is valid until {lifetime.end:%Y-%m-%d}")
        warnings = _Timer(_WARNING_SECONDS)
        registry_checks = _Timer(_REGISTRY_SECONDS)
        tidyings = _Timer(_TIDYING_SECONDS)
        while process.poll() is None:
            if storage.stamp(*watched) != stamp:
                return "its files have changed"
            if warnings.is_due() and (lifetime := coordinator.lifetime()).is_near_its_end:
                tell(f"Warning: {lifetime}")
            if registry_checks.is_due() and registry.lost_a_site():
                return "it has lost a site's key"
            if tidyings.is_due() and _is_full_and_idle(registry.tidy_runs()):
                return "it is idle, and this clears its records of old runs"
            time.sleep(_WATCH_SECONDS)
        return f"it ended with status {process.returncode}; see {folder / LOG}"


class _Timer:
    """Falls due at once, and then at intervals."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = time.monotonic()

    def is_due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + self._seconds
        return True


def _is_full_and_idle(runs: list[Any]) -> bool:
    # A pending run does not count as work: anyone can submit one, and nobody need take it.
    is_working = any(run.status.status in ("starting", "running") for run in runs)
    return len(runs) >= _MOST_RUNS and not is_working


def _command(folder: Path, host: str, port: int) -> list[str]:
    """Return the command for a SuperLink with TLS, which admits only registered nodes.

    With `--isolation process` it starts no app itself, and leaves runs to whoever has the secret.
    It keeps no database, which makes it faster, and means that it starts with no node registered.
    """
    options = {
        "--host": host,
        "--port": port,
        "--isolation": "process",
        "--superexec-auth-secret-file": folder / SECRET,
        "--ssl-ca-certfile": folder / AUTHORITY,
        "--ssl-certfile": folder / CERTIFICATE,
        "--ssl-keyfile": folder / SERVER_KEY,
    }
    # With -P, the modules beside the script cannot stand in for others of the same name.
    command = [sys.executable, "-P", tether.__file__, str(os.getpid()), "--enable-supernode-auth"]
    for flag, value in options.items():
        command += [flag, str(value)]
    return command


class _Registry:
    """The nodes' keys at the SuperLink. In Flower 1.42, anyone who reaches it can remove one."""

    def __init__(self, roster: Roster, bound: str) -> None:
        self._roster = roster
        self._keys = set(map(node_pem, roster.sites.values()))
        self._control = superlink_client.client(flower.ControlHttpClient, roster, bound=bound)

    def fill(self, process: "subprocess.Popen[bytes]") -> str | None:
        """Register every site's key as soon as the new SuperLink answers, or say what failed."""
        deadline = time.monotonic() + _STARTUP_SECONDS
        problem = ""
        while time.monotonic() < deadline:
            if process.poll() is not None:
                return f"it ended with status {process.returncode}"
            try:
                self._register_sites()
                return None
            except httpx.HTTPError as error:
                problem = obstacle_of(error, self._roster, None).cause
                time.sleep(_STARTUP_POLL_SECONDS)
        return problem

    def lost_a_site(self) -> bool:
        """Tell whether a site's key is gone. A SuperLink that gives no answer counts as whole."""
        with suppress(httpx.HTTPError):
            return bool(self._missing_keys())
        return False

    def tidy_runs(self) -> list[Any]:
        """Free what ended runs have left behind, and return all runs.

        Flower 1.42 deletes the messages of an ended run when the run is listed.
        """
        request = flower.control_pb2.ListRunsRequest(limit=_ALL_RUNS)
        with suppress(httpx.HTTPError):
            return list(self._control.ListRuns(request).run_dict.values())
        return []

    def close(self) -> None:
        self._control.close()

    def _register_sites(self) -> None:
        missing = self._missing_keys()
        if not missing:
            # A fresh SuperLink knows no node, so this one was there before.
            raise InputError(f"a SuperLink already serves {self._roster.address}")
        label = str(ServingLabel.own(self._roster))
        for key in missing:
            request = flower.control_pb2.RegisterNodeRequest(public_key=key, name=label)
            self._control.RegisterNode(request)

    def _missing_keys(self) -> set[bytes]:
        nodes = self._control.ListNodes(flower.control_pb2.ListNodesRequest()).nodes_info
        return self._keys - {node.public_key for node in nodes if node.status != "unregistered"}
