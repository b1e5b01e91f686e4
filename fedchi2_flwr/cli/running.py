"""What every analysis command does: build the job, run it with progress, and write the outputs."""

import json
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.markup import escape

from fedchi2_flwr.engine.session import Progress, Reporter
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower import launchers
from fedchi2_flwr.flower.jobs import Job
from fedchi2_flwr.results.files import check_writable, write_result
from fedchi2_flwr.results.html import write_report
from fedchi2_flwr.results.ledger import NOT_RECORDED
from fedchi2_flwr.results.types import AnyResult
from fedchi2_flwr.study.given import Given
from fedchi2_flwr.study.origin import Reading

_INPUT_OPTIONS = ("study", "vocabulary", "mapping")
_STAGES = {
    "wait": "Waiting for sites to come online",
    "setup": "exchanging keys",
    "share": "sharing secrets",
    "collect": "adding masked values",
    "unmask": "removing masks",
    "tag": "checking for small counts",
    "judge": "checking for small counts",
    "unseal": "opening what passed",
    "square": "asking the keepers",
}


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    verbose: bool
    output: Path | None
    report: Path | None

    @classmethod
    def take_from(cls, options: dict[str, Any], inputs: Sequence[Path]) -> "Outputs":
        paths = [Path(p) if (p := options.pop(key, None)) else None for key in ("output", "report")]
        taken = {
            os.path.realpath(path)
            for path in (*inputs, *(Path(options.get(key, "")) for key in _INPUT_OPTIONS))
        }
        for path in filter(None, paths):
            check_writable(path)
            if os.path.realpath(path) in taken:
                raise InputError(f"{path} would overwrite an input or another output")
            taken.add(os.path.realpath(path))
        return cls(options.pop("json", False), options.pop("verbose", False), *paths)

    def write(self, result: AnyResult, text: str = "", **extra: Any) -> None:
        # Print first: a file that cannot be written must not cost the result.
        print(
            json.dumps(result.to_dict() | extra)
            if self.as_json
            else result.to_text(self.verbose) + text,
            flush=True,
        )
        if self.output:
            write_result(result, self.output)
        if self.report:
            write_report(result, self.report)
        for notice in result.notices:
            if notice.code == NOT_RECORDED.code:
                raise InputError(notice.values["problem"])


def analyse(files: Sequence[Path] | None, options: dict[str, Any]) -> None:
    outputs = Outputs.take_from(options, files or ())
    if folder := options.pop("federation", None):
        outputs.write(_run_federated(folder, files, options, outputs))
        return
    if connection := options.pop("superlink", None):
        outputs.write(_run_deployed(connection, files, options, outputs))
        return
    if not files:
        raise InputError("name the sites' files, or real sites with --federation or --superlink")
    paths = list(map(os.path.realpath, files))
    for place, path in enumerate(files):
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder; name the files in it, such as {path}/*.csv")
        if paths[place] in paths[:place]:
            raise InputError(f"{path} is named twice, so its records would count twice")
    given = Given(options.pop("study", None), options)
    if len(files) == 1 and not (given.from_file | options).keys() & {"clients", "site_column"}:
        raise InputError(
            "a test needs at least three sites: give one file per site, or split a single file "
            "with --site-column or --clients"
        )
    outputs.write(simulate(given, paths, outputs)[0])


def simulate(given: Given, data: object, outputs: Outputs) -> tuple[AnyResult, Job]:
    on_ray = given.keywords.pop("engine", None) == "flower"
    launch = launchers.run_on_ray if on_ray else launchers.run_in_process
    job = _job(given, data, outputs)
    with _progress() as report:
        return job.run(partial(launch, progress=report)), job


def _run_federated(
    folder: str, files: Sequence[Path] | None, options: dict[str, Any], outputs: Outputs
) -> AnyResult:
    from fedchi2_flwr.flower.link.analyst import ask

    if other := options.keys() & {"superlink", "engine"}:
        raise InputError(f"--federation and --{min(other)} exclude each other")
    job = _job(Given(options.pop("study", None), options), "sites", outputs)
    if files or job.origin.reading != Reading():
        raise InputError("with --federation each site names and reads its own file; pass none here")
    with _progress() as report:
        return job.run(lambda study, _: ask(folder, study, report))


def _run_deployed(
    connection: str, files: Sequence[Path] | None, options: dict[str, Any], outputs: Outputs
) -> AnyResult:
    engine = options.pop("engine", "flower")
    job = _job(Given(options.pop("study", None), options), "sites", outputs)
    if files or job.origin.reading != Reading() or engine != "flower":
        raise InputError("with --superlink each site names and reads its own file; pass none here")
    if connection.startswith("-"):
        raise InputError("--superlink takes the name of a connection in Flower's config.toml")
    print("Submitting the run, and waiting for the nodes", file=sys.stderr)
    with _progress() as report:
        return job.run(partial(launchers.run_on_superlink, progress=report, connection=connection))


def _job(given: Given, data: object, outputs: Outputs) -> Job:
    job = Job.of(given, given.take_origin(data, secrets.randbits(62)))
    written = {os.path.realpath(path) for path in (outputs.output, outputs.report) if path}
    if (ledger := job.study.common.error_rate.ledger) and os.path.realpath(ledger) in written:
        raise InputError(f"an output would overwrite the ledger {ledger}")
    return job


@contextmanager
def _progress() -> Iterator[Reporter]:
    """Show a bar on a terminal, and one line per exchange elsewhere."""
    console = Console(stderr=True)
    columns = (
        bars.SpinnerColumn(),
        "{task.description}",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def report(progress: Progress) -> None:
            number = f"Exchange {progress.exchange}: " * bool(progress.exchange)
            text, awaited = number + _STAGES[progress.stage], _first_few(progress.awaited)
            shown = escape(f"{text} ({awaited})") if awaited else text
            bar.update(task, description=shown, completed=progress.replies, total=progress.asked)
            if not console.is_terminal and not (progress.replies and progress.exchange):
                print(f"{text} ({awaited or f'{progress.asked} clients'})", file=sys.stderr)

        yield report


def _first_few(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
