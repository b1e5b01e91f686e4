"""Running a study: in this process, under `flwr run` on Ray, or on a real SuperLink.

The last two write a Flower app whose run config holds the study, and call `flwr run --stream` on
it. Flower 1.42 returns nothing from a run but its log, so the result is read from there.
"""

import json
import os
import queue
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fedchi2_flwr.engine.session import Reporter
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.errors import ProtocolError
from fedchi2_flwr.flower import processes, run_config
from fedchi2_flwr.flower.fleet import fleet_of
from fedchi2_flwr.flower.in_process import run_sources
from fedchi2_flwr.flower.run_log import LogReader
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.simulation import virtual_sites
from fedchi2_flwr.study.origin import Origin

_PACKAGE = Path(__file__).parents[1]
# Added to the exchange timeout: Flower may be installing, or the server simulating a p-value.
_SILENCE_SECONDS = 600
_MOST_ACTORS = 8
_STOP_SECONDS = 20
# How much of the end of the log explains a run that gave no result.
_LINES_QUOTED = 8
_CHARACTERS_QUOTED = 800
# `flwr run` colours its output, draws boxes round errors, and prints the run's id in a sentence.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BOX_CHARACTERS = "│╭╮╰╯─ "
_STARTED_RUN = re.compile(r"started run (\d+)")
_PYPROJECT = """\
[project]
name = "fedchi2-flwr"
version = "{version}"
description = "A federated chi-squared test"
license = "Apache-2.0"
dependencies = {dependencies}

[tool.flwr.app]
publisher = "fedchi2"

[tool.flwr.app.components]
serverapp = "fedchi2_flwr.flower.server_app:app"
clientapp = "fedchi2_flwr.flower.client_app:app"

[tool.flwr.app.config]
{config}
"""


def run_in_process(study: Study, origin: Origin, progress: Reporter) -> AnyResult:
    """Run on virtual clients in this process, which starts neither Ray nor a SuperLink."""
    clients = study.common.participation.clients or 0
    sources = [virtual_sites.source(origin, client, clients) for client in range(clients)]
    leaving = virtual_sites.leaving(origin, clients)
    return run_sources(study, sources, leaving, progress, fleet=fleet_of(origin))


def run_on_ray(study: Study, origin: Origin, progress: Reporter) -> AnyResult:
    """Call `flwr run` on a SuperLink of our own, and leave no process or file behind."""
    clients = study.common.participation.clients or 0
    actors = min(os.cpu_count() or 1, _MOST_ACTORS, clients)
    federation = f"num-supernodes={clients} client-resources-num-cpus=1 init-args-num-cpus={actors}"
    with processes.offline_flower() as (home, environment):
        arguments = [processes.CONNECTION, "--federation-config", federation]
        return _flwr_run(study, origin, home, arguments, environment, LogReader(progress))


def run_on_superlink(
    study: Study, origin: Origin, progress: Reporter, connection: str
) -> AnyResult:
    """Call `flwr run` on one of the user's connections, and stop the run if we give up on it."""
    environment = processes.quiet_environment()
    reader = LogReader(progress)
    with tempfile.TemporaryDirectory(prefix="fedchi2-") as scratch:
        folder = Path(scratch)
        try:
            return _flwr_run(study, origin, folder, [connection], environment, reader)
        except BaseException:
            _stop_run(reader.other_lines, connection, environment, folder)
            raise


def _stop_run(
    log: Sequence[str], connection: str, environment: Mapping[str, str], folder: Path
) -> None:
    """Stop the run that the log names, if one began. Ending `flwr run` would leave it running."""
    started = _STARTED_RUN.search("\n".join(log))
    if started is None:
        return
    command = ["flwr", "stop", started[1], connection]
    with suppress(subprocess.SubprocessError):
        subprocess.run(
            command, env=environment, cwd=folder, capture_output=True, timeout=_STOP_SECONDS
        )


def _flwr_run(
    study: Study,
    origin: Origin,
    folder: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    reader: LogReader,
) -> AnyResult:
    """Write the app into `folder`, submit it, and follow its log up to the result."""
    app = _write_app(study, origin, folder / "app")
    command = ["flwr", "run", str(app), *arguments, "--stream"]
    longest_silence = study.common.participation.timeout + _SILENCE_SECONDS
    with processes.running(command, environment, folder, subprocess.PIPE) as process:
        for line in _output_lines(process, longest_silence):
            result = reader.feed(line)
            if result is not None:
                return result
    # Flower 1.42's `flwr run` exits with 0 even if the ServerApp raised. So only a result counts.
    raise ProtocolError(f"`flwr run` ended without a result: {_end_of(reader.other_lines)}")


def _output_lines(process: "subprocess.Popen[bytes]", longest_silence: float) -> Iterator[str]:
    """Yield what a process prints, without colours. A thread reads it: a pipe has no timeout."""
    lines: queue.Queue[bytes | None] = queue.Queue()

    def read_to_the_end() -> None:
        # Reading raises ValueError if the pipe is closed meanwhile.
        with suppress(ValueError):
            for line in process.stdout or ():
                lines.put(line)
        lines.put(None)

    threading.Thread(target=read_to_the_end, daemon=True).start()
    while True:
        try:
            line = lines.get(timeout=longest_silence)
        except queue.Empty:
            raise ProtocolError(f"Flower was silent for {longest_silence:g} s") from None
        if line is None:
            return
        yield _COLOUR.sub("", line.decode(errors="replace"))


def _end_of(log: Sequence[str]) -> str:
    """Return the last lines of a log as one line of plain text."""
    unboxed = " ".join(line.strip(_BOX_CHARACTERS) for line in log[-_LINES_QUOTED:])
    return " ".join(unboxed.split())[-_CHARACTERS_QUOTED:]


def _write_app(study: Study, origin: Origin, folder: Path) -> Path:
    """Make a Flower app of the installed package, which need not be a checkout."""
    shutil.copytree(_PACKAGE, folder / _PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    requirements = metadata.requires("fedchi2-flwr") or ()
    without_extras = [requirement for requirement in requirements if "extra ==" not in requirement]
    packed = {run_config.PACKED_STUDY: study, run_config.PACKED_ORIGIN: origin}
    config_lines = [f'{key} = "{run_config.pack(value)}"' for key, value in packed.items()]
    text = _PYPROJECT.format(
        version=metadata.version("fedchi2-flwr"),
        dependencies=json.dumps(without_extras),
        config="\n".join(config_lines),
    )
    (folder / "pyproject.toml").write_text(text)
    return folder
