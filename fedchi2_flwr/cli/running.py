"""What every analysis command does: build the job, run it with progress, and write the outputs."""

import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from fedchi2_flwr.cli.report import write_report
from fedchi2_flwr.data.output import check_writable, write_result
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower import engines, preparation
from fedchi2_flwr.flower.job import Job, job_from_settings
from fedchi2_flwr.flower.workflow import Progress
from fedchi2_flwr.stats.results import Result

_INPUT_OPTIONS = ("study", "ledger", "vocabulary")
_STAGES = {
    "setup": "exchanging keys",
    "share": "sharing secrets",
    "collect": "adding masked values",
    "unmask": "removing masks",
    "square": "asking the keepers",
}


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    output: Path | None
    report: Path | None

    @classmethod
    def take_from(cls, options: dict[str, Any], inputs: Sequence[Path]) -> "Outputs":
        paths = [Path(p) if (p := options.pop(key, None)) else None for key in ("output", "report")]
        taken = {
            path.resolve()
            for path in (*inputs, *(Path(options.get(key, "")) for key in _INPUT_OPTIONS))
        }
        for path in filter(None, paths):
            check_writable(path)
            if path.resolve() in taken:
                raise InputError(f"{path} would overwrite an input or another output")
            taken.add(path.resolve())
        return cls(options.pop("json", False), *paths)

    def write(self, result: Result, text: str = "", **extra: Any) -> None:
        # Print first: a file that cannot be written must not cost the result.
        print(
            json.dumps(result.to_dict() | extra) if self.as_json else f"{result}{text}", flush=True
        )
        if self.output:
            write_result(result, self.output)
        if self.report:
            write_report(result, self.report)


def analyse(files: Sequence[Path] | None, options: dict[str, Any]) -> None:
    outputs = Outputs.take_from(options, files or ())
    if connection := options.pop("superlink", None):
        outputs.write(_run_deployed(connection, files, options))
        return
    if not files:
        raise InputError("name the sites' files, or a Flower connection with --superlink")
    paths = [str(path.resolve()) for path in files]
    for place, path in enumerate(files):
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the files in it, such as {path}/*.csv")
        if paths[place] in paths[:place]:
            raise InputError(f"{path} is named twice, so its records would count twice")
    if len(files) == 1 and not options.keys() & {"clients", "site_column"}:
        raise InputError(
            "a test needs at least three sites: give one file per site, or split a single file "
            "with --site-column or --clients"
        )
    outputs.write(simulate({**options, "data": paths})[0])


def simulate(options: dict[str, Any]) -> tuple[Result, Job]:
    run = engines.run_on_ray if options.pop("engine", None) == "flower" else engines.run_in_process
    job = preparation.prepared(job_from_settings(dict(options), secrets.randbits(62)))
    clients = job.settings["clients"]
    if options.get("clients", clients) != clients:
        raise InputError(
            f"--clients {options['clients']} does not match the {clients} sites in the data"
        )
    preparation.ledger_of(job)
    notes = preparation.check_simulation(job, clients)
    with _progress() as report:
        result = run(job, clients, report)
    return preparation.finished(result, job, notes), job


def _run_deployed(connection: str, files: Sequence[Path] | None, options: dict[str, Any]) -> Result:
    job = job_from_settings({**options, "data": "sites"}, 0)
    local = files or job.origin.reading != type(job.origin.reading)()
    if local or job.settings.pop("engine", "flower") != "flower":
        raise InputError("with --superlink each site names and reads its own file; pass none here")
    if connection.startswith("-"):
        raise InputError("--superlink takes the name of a connection in Flower's config.toml")
    job = preparation.prepared(job)
    preparation.ledger_of(job)
    print("Submitting the run, and waiting for the nodes", file=sys.stderr)
    with _progress() as report:
        result = engines.run_on_superlink(job, connection, report)
    return preparation.finished(result, job, ())


@contextmanager
def _progress() -> Iterator[engines.Reporter]:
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
            text = f"Exchange {progress.exchange}: {_STAGES[progress.stage]}"
            bar.update(task, description=text, completed=progress.replies, total=progress.asked)
            if not console.is_terminal and not progress.replies:
                print(f"{text} ({progress.asked} clients)", file=sys.stderr)

        yield report
