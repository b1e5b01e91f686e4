"""What keeps a coordinator running for a year: its log, its warnings, and its restarts."""

import subprocess
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.flower import processes
from fedchi2_flwr.flower.link import superlink, superlink_log
from tests.support.stand_ins import issuing_days_ago


def test_the_log_outlasts_restarts_and_stays_within_its_size(monkeypatch):
    monkeypatch.setattr(superlink_log, "_FILE_BYTES", 1000)
    for start in range(40):
        with closing(superlink_log.SuperLinkLog(Path())) as log:
            log.inlet.write(f"start {start} is 100%s {'.' * 200}\n".encode() + b"\xff\n")
    files = sorted(Path().iterdir(), reverse=True)
    assert [path.suffix for path in files] == [".3", ".2", ".1", ".log"]
    assert max(path.stat().st_size for path in files) <= 1000
    text = "".join(path.read_text("utf-8") for path in files)
    assert all(f"start {start} is 100%s" in text for start in range(30, 40))


def serve_for_days(monkeypatch, days, run_states=()):
    """Serve, with no SuperLink, by a clock that leaps half a day. Return what was told, and why."""
    cards = [MemberKeys.fresh("site").card(name) for name in "abc"]
    with issuing_days_ago(350):
        hub = Coordinator.create(Path("hub"), "127.0.0.1:9443", cards, "Ada", ())
    leaps = []
    clock = SimpleNamespace(monotonic=lambda: len(leaps) * 43200, sleep=leaps.append)
    process = SimpleNamespace(poll=lambda: 1 if len(leaps) >= 2 * days else None, returncode=1)
    registry = mock.Mock()
    registry.fill.return_value = None
    registry.lost_a_site.return_value = False
    runs = [SimpleNamespace(status=SimpleNamespace(status=state)) for state in run_states]
    registry.tidy_runs.return_value = runs
    monkeypatch.setattr(superlink, "time", clock)
    monkeypatch.setattr(superlink, "running", lambda *_: nullcontext(process))
    monkeypatch.setattr(superlink, "_Registry", lambda *_: registry)
    told = []
    return told, superlink._serve_once(hub, None, told.append)


def test_a_certificate_near_its_end_is_warned_of_every_day(monkeypatch):
    told, _ = serve_for_days(monkeypatch, 3)
    assert sum("`fedchi2 federation renew DIR`" in line for line in told) == 3


@pytest.mark.parametrize(
    ("finished", "last", "restarts"),
    [(998, "finished", False), (999, "finished", True), (999, "pending", True)]
    + [(5000, state, False) for state in ("starting", "running")],
)
def test_old_runs_are_cleared_only_while_no_analyst_is_there(monkeypatch, finished, last, restarts):
    _, reason = serve_for_days(monkeypatch, 1, ["finished"] * finished + [last])
    assert ("old runs" in reason) == restarts


def test_a_program_beside_the_interpreter_is_found_without_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    environment = processes.quiet_environment()
    with (
        mock.patch.object(subprocess, "Popen") as popen,
        mock.patch.object(processes, "end_tree"),
        processes.running(["flower-superlink"], environment, Path(), subprocess.DEVNULL),
    ):
        (program,) = popen.call_args.args[0]
    assert Path(program).parent == Path(sys.executable).parent
