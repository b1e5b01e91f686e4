"""Whether this code is slower than an earlier commit. Both do the same work in turn, in one run.

Prints a table and writes baseline.json. A ratio is the commit's use over this code's, so below 1
this code is slower. The range is that of the turns. Needs the git history, and a quiet machine.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

import psutil

from fedchi2_flwr.research import offline_flower
from simulations.benchmarks import deployment, models, network
from simulations.benchmarks.timing import Turn, compared, summary, take_turn
from simulations.benchmarks.workloads import ADULT, WORKLOADS
from simulations.common import (
    Numbers,
    Options,
    argument_parser,
    as_json,
    data_folder,
    options_from,
)

DEFAULT_COMMIT = "cc6886d"
ROOT = Path(__file__).resolve().parents[2]
FEDERATION = "federation"
MESSAGES = "messages"
EXCHANGE = "exchange"
MODEL = "model"
# These take minutes for one turn, so they run only when they are named.
LONG = ("reuters", "many-clients")

_PACKAGE = "fedchi2_flwr"
_LOG_TAIL = 2000


def compare(names: Sequence[str], commit: str, turns: int, options: Options) -> Numbers:
    """Return, for each workload and measure, what this code and the commit ("peer") used."""
    numbers: Numbers = {}
    if "adult-screen" in names and not (data_folder() / ADULT).exists():
        numbers["adult-screen"] = {"skipped": f"{ADULT} is absent"}
    in_process = [name for name in names if name in WORKLOADS and name not in numbers]
    with tempfile.TemporaryDirectory() as scratch:
        earlier = _check_out(commit, Path(scratch, "earlier"))
        # Otherwise one version might have to compile its modules whenever it starts.
        for tree in (ROOT, earlier):
            compileall.compile_dir(tree / _PACKAGE, quiet=1)
        if in_process:
            numbers |= _in_process(in_process, earlier, Path(scratch), turns, options)
        if MESSAGES in names:
            numbers |= _on_a_stock_node(earlier, Path(scratch), turns)
        if FEDERATION in names:
            numbers |= _in_a_federation(earlier, turns)
        if EXCHANGE in names:
            numbers[EXCHANGE] = _an_exchange(earlier, turns)
        if MODEL in names:
            numbers[MODEL] = _a_model(earlier, turns)
    return numbers


def part(name: str, options: Options) -> Numbers:
    """Compare one workload with the default commit, as a part of `simulations.benchmarks`."""
    turns = 1 if name in LONG else options.size(5, 1)
    return dict(compare([name], DEFAULT_COMMIT, turns, options)[name])


def _check_out(commit: str, tree: Path) -> Path:
    archive = tree.with_suffix(".zip")
    command = ["git", "archive", "--output", str(archive), "--end-of-options", commit, _PACKAGE]
    if subprocess.run(command, cwd=ROOT).returncode != 0:
        raise SystemExit(f"git cannot give the package as it was at {commit!r}")
    shutil.unpack_archive(archive, tree)
    return tree


def _using(tree: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment that imports the package from `tree`, and the workloads from here."""
    return {**environment, "PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)])}


class _Worker:
    """A process that runs workloads with one version of the package; see `workloads`."""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self._requests = cast(IO[str], process.stdin)
        self._answers = cast(IO[str], process.stdout)
        self._log = log

    def run(self, name: str, folder: Path, quick: bool) -> Numbers:
        """Return what a workload used."""
        request = {"name": name, "folder": str(folder), "quick": quick}
        print(json.dumps(request), file=self._requests, flush=True)
        return self.next_answer()

    def next_answer(self) -> Numbers:
        """Wait for the worker's next line."""
        line = self._answers.readline()
        if not line:
            raise RuntimeError(f"a worker failed:\n{self._log.read_text('utf-8')[-_LOG_TAIL:]}")
        return dict(json.loads(line))


@contextmanager
def _worker(tree: Path, log: Path) -> Iterator[_Worker]:
    # With -P, the current folder does not come before `tree` on the path.
    command = [sys.executable, "-P", "-m", "simulations.benchmarks.workloads"]
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            command,
            env=_using(tree, os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        worker = _Worker(process, log)
        package = Path(worker.next_answer()["package"])
        if not package.is_relative_to(tree / _PACKAGE):
            raise RuntimeError(f"the worker for {tree} imported {package}")
        yield worker


def _in_process(
    names: Sequence[str], earlier: Path, scratch: Path, turns: int, options: Options
) -> Numbers:
    """Each turn has two new workers, so that no process's luck decides a median."""
    warm_up = _prepared(names, scratch / "warm-up", Options(quick=True))
    timed = _prepared(names, scratch / "timed", options)
    taken: dict[str, list[Turn]] = {name: [] for name in names}
    for number in range(turns):
        print(f"Turn {number + 1} of {turns}", file=sys.stderr)
        with (
            _worker(ROOT, scratch / "ours.log") as ours,
            _worker(earlier, scratch / "earlier.log") as peer,
        ):
            for name in names:
                # A small run first loads the modules that are imported on first use.
                ours.run(name, warm_up, quick=True)
                peer.run(name, warm_up, quick=True)
                run_ours = partial(ours.run, name, timed, options.quick)
                run_peer = partial(peer.run, name, timed, options.quick)
                taken[name].append(take_turn(run_ours, run_peer, number))
    return {name: summary(taken[name]) for name in names}


def _prepared(names: Sequence[str], folder: Path, options: Options) -> Path:
    folder.mkdir()
    for name in names:
        prepare = WORKLOADS[name].prepare
        if prepare:
            prepare(folder, options)
    return folder


def _on_a_stock_node(earlier: Path, scratch: Path, turns: int) -> Numbers:
    """Compare the CPU of each message, in a new process, with and without the package's bytecode.

    An app bundle has no bytecode. A SuperNode's first message leaves some for the later ones,
    unless PYTHONDONTWRITEBYTECODE is set.
    """
    copies = scratch / "our-bundle", scratch / "earlier-bundle"
    for tree, copy in zip((ROOT, earlier), copies, strict=True):
        without_bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(tree / _PACKAGE, copy / _PACKAGE, ignore=without_bytecode)
    ours, peer = (partial(_message_costs, copy) for copy in copies)
    numbers = {f"{MESSAGES}, no bytecode, ms": compared(ours, peer, turns)}
    for copy in copies:
        compileall.compile_dir(copy, quiet=1)
    return numbers | {f"{MESSAGES}, cached bytecode, ms": compared(ours, peer, turns)}


def _message_costs(tree: Path) -> Numbers:
    command = [sys.executable, "-P", "-m", "simulations.benchmarks.messages"]
    environment = _using(tree, os.environ) | {"PYTHONDONTWRITEBYTECODE": "1"}
    environment.pop("PYTHONPYCACHEPREFIX", None)
    # The site's log starts empty each time.
    with tempfile.TemporaryDirectory() as folder:
        answer = json.loads(subprocess.check_output(command, cwd=folder, env=environment))
    if not Path(answer["package"]).is_relative_to(tree):
        raise RuntimeError(f"the worker for {tree} imported {answer['package']}")
    return dict(answer["ms"])


def _in_a_federation(earlier: Path, turns: int) -> Numbers:
    """Each version sets up and serves a federation of its own, and one is asked at a time."""
    print("Setting up two federations", file=sys.stderr)
    with offline_flower() as (home, environment), ExitStack() as stack:
        federations = []
        for name, tree in (("ours", ROOT), ("earlier", earlier)):
            folder = home / name
            folder.mkdir()
            machine = stack.enter_context(deployment.Machine(folder, _using(tree, environment)))
            federations.append(partial(_ask, machine, deployment.start_federation(machine)))
        ours, peer = federations
        return {
            f"{FEDERATION}, {study}": compared(partial(ours, study), partial(peer, study), turns)
            for study in deployment.STUDIES
        }


def _an_exchange(earlier: Path, turns: int) -> Numbers:
    """As above, under the default policy, with the time of an exchange."""
    print("Setting up two federations", file=sys.stderr)
    with offline_flower() as (home, environment), ExitStack() as stack:
        federations = []
        for side, tree in (("ours", ROOT), ("earlier", earlier)):
            folder = home / side
            folder.mkdir()
            machine = stack.enter_context(deployment.Machine(folder, _using(tree, environment)))
            federations.append(network.Deployed(machine, delay=0))
        ours, peer = federations
        return compared(ours.ask, peer.ask, turns)


def _a_model(earlier: Path, turns: int) -> Numbers:
    """Set a sealed model in this code against one plain question at the commit."""
    if not models.heart_files():
        return {"skipped": "the heart data are absent"}
    print("Setting up two federations", file=sys.stderr)
    with offline_flower() as (home, environment), ExitStack() as stack:
        machines = []
        for side, tree in (("ours", ROOT), ("earlier", earlier)):
            folder = home / side
            folder.mkdir()
            machines.append(deployment.Machine(folder, _using(tree, environment)))
        ours, peer = map(stack.enter_context, machines)
        return compared(models.on_a_federation(ours), network.Deployed(peer, 0).time_command, turns)


def _ask(machine: deployment.Machine, sites: list[psutil.Process], study: str) -> Numbers:
    """Time a whole command. Much of it is waiting, so the sites' CPU shows a change sooner."""
    cpu_before = _cpu_seconds(sites)
    start = time.perf_counter()
    result = machine.ask(study, *deployment.TO_FEDERATION)
    return {
        "wall s": time.perf_counter() - start,
        "sites' CPU s": _cpu_seconds(sites) - cpu_before,
        "exchanges": result["exchanges"],
    }


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return float(sum(each.user + each.system for each in times))


def table(numbers: Numbers, commit: str) -> str:
    """Return a comparison as a Markdown table of medians, with their ranges."""
    lines = [f"| Work | Measure | This code | {commit} | Ratio |", "|---|---|---|---|---|"]
    for name, measures in numbers.items():
        if "skipped" in measures:
            lines.append(f"| {name} | skipped: {measures['skipped']} | | | |")
            continue
        for measure, sides in measures.items():
            cells = [_with_range(sides[side]) for side in ("ours", "peer", "ratio")]
            lines.append(f"| {name} | {measure} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _with_range(spread: Numbers) -> str:
    median, least, most = (_rounded(spread[key]) for key in ("median", "least", "most"))
    return median if least == most else f"{median} ({least}–{most})"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    """Compare the workloads that the command line names, or all but the long ones."""
    known = [*WORKLOADS, MESSAGES, FEDERATION, EXCHANGE, MODEL]
    parser = argument_parser(__doc__)
    parser.add_argument("--commit", default=DEFAULT_COMMIT, help="default: %(default)s")
    parser.add_argument("--turns", type=int, help="default: 5, or 1 with --quick")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=known,
        default=[name for name in known if name not in LONG],
        help=f"default: all but {' and '.join(LONG)}",
    )
    arguments = parser.parse_args()
    if arguments.turns is not None and arguments.turns < 1:
        parser.error("--turns must be at least 1")
    options = options_from(arguments)
    turns = arguments.turns or options.size(5, 1)
    numbers = compare(arguments.only, arguments.commit, turns, options)
    saved = {"commit": arguments.commit, "turns": turns, "workloads": numbers}
    (options.output / "baseline.json").write_text(as_json(saved) + "\n", "utf-8")
    print(table(numbers, arguments.commit))


if __name__ == "__main__":
    main()
