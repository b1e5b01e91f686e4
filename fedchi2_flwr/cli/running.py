"""What every analysis command does: prepare the study, run it, and write the outputs.

Each way to run imports its own machinery. A question to a federation would otherwise wait for the
simulator, the readers of files and all that a site does.
"""

import json
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import progress as bars
from rich.console import Console
from rich.markup import escape

from fedchi2_flwr.callers import Caller
from fedchi2_flwr.engine.finishing import finished, open_ledger
from fedchi2_flwr.engine.session import Progress, Reporter
from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.errors import InputError, RefusalError
from fedchi2_flwr.results.files import check_writable, write_page, write_result
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.results.ledger import NOT_RECORDED
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.raw_settings import RawSettings

if TYPE_CHECKING:
    from fedchi2_flwr.flower.prepared_study import PreparedStudy

# The options that name a file to read, which no output may overwrite.
_INPUT_OPTIONS = ("study", "vocabulary", "mapping")
_SEED_BITS = 62
_SITES_SHOWN = 6
_STAGES = {
    "wait": "Waiting for sites to come online",
    "calculate": "calculating under seal",
    "setup": "exchanging keys",
    "share": "sharing secrets",
    "collect": "adding masked values",
    "unmask": "removing masks",
    "tag": "checking for small counts",
    "judge": "checking for small counts",
    "unseal": "opening what passed",
    "square": "asking the keepers",
    "cut": "rounding the statistic",
    "resolve": "rounding the statistic",
}


@dataclass(frozen=True)
class Outputs:
    """Where a result goes and in which form, as the options of that name say."""

    as_json: bool
    verbose: bool
    output: Path | None
    report: Path | None

    @classmethod
    def take_from(cls, options: dict[str, Any], inputs: Sequence[Path]) -> "Outputs":
        """Remove the output options from `options`, and refuse files that must not be written."""
        output = options.pop("output", None)
        report = options.pop("report", None)
        outputs = cls(
            as_json=options.pop("json", False),
            verbose=options.pop("verbose", False),
            output=Path(output) if output else None,
            report=Path(report) if report else None,
        )
        named_inputs = [options[name] for name in _INPUT_OPTIONS if name in options]
        for own in options.get("files", {}).values():
            named_inputs += [own[name] for name in _INPUT_OPTIONS if name in own]
        taken = {os.path.realpath(path) for path in (*inputs, *named_inputs)}
        for path in outputs.files:
            check_writable(path)
            if os.path.realpath(path) in taken:
                raise InputError(f"{path} would overwrite an input or another output")
            taken.add(os.path.realpath(path))
        return outputs

    @property
    def files(self) -> list[Path]:
        """The files that will be written."""
        return [path for path in (self.output, self.report) if path]

    def write(self, result: AnyResult, text: str = "", **extra: Any) -> None:
        """Print the result, followed by `text` or with `extra` keys, and write its files.

        If the ledger could not record the result, that is raised once the result is safe.
        """
        # Print first: a file that cannot be written must not cost the result.
        if self.as_json:
            print(json.dumps(result.to_dict() | extra), flush=True)
        else:
            print(result.text_for(Caller.COMMAND_LINE, self.verbose) + text, flush=True)
        if self.output:
            write_result(result, self.output)
        if self.report:
            write_page(result, self.report)
        for notice in result.notices:
            if notice.code == NOT_RECORDED.code:
                raise InputError(notice.values["problem"])


def analyse(files: Sequence[Path] | None, options: dict[str, Any]) -> None:
    """Run an analysis command: in a federation, on stock SuperNodes, or on local files."""
    outputs = Outputs.take_from(options, files or ())
    if folder := options.pop("federation", None):
        result = _run_federated(folder, files, options, outputs)
    elif connection := options.pop("superlink", None):
        result = _run_deployed(connection, files, options, outputs)
    else:
        result = _run_on_files(files, options, outputs)
    outputs.write(result)


def simulate(
    given: RawSettings, data: object, outputs: Outputs
) -> tuple[AnyResult, "PreparedStudy"]:
    """Run a study on virtual sites that hold `data`. Return its result, and what was run."""
    from fedchi2_flwr.flower import launchers

    on_ray = given.keywords.pop("engine", None) == "flower"
    launch = launchers.run_on_ray if on_ray else launchers.run_in_process
    prepared = _prepare(given, data, outputs)
    with _progress() as report:
        return prepared.run(partial(launch, progress=report)), prepared


def _run_on_files(
    files: Sequence[Path] | None, options: dict[str, Any], outputs: Outputs
) -> AnyResult:
    if not files:
        raise InputError("name the sites' files, or real sites with --federation or --superlink")
    paths = list(map(os.path.realpath, files))
    for place, path in enumerate(files):
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder; name the files in it, such as {path}/*.csv")
        if paths[place] in paths[:place]:
            raise InputError(f"{path} is named twice, so its records would count twice")
    given = RawSettings(options.pop("study", None), options)
    settings = given.from_file | options
    is_split = "clients" in settings or "site_column" in settings
    if len(files) == 1 and not is_split:
        raise InputError(
            "a test needs at least three sites: give one file per site, or split a single file "
            "with --site-column or --clients"
        )
    result, _ = simulate(given, paths, outputs)
    return result


def _run_federated(
    folder: str, files: Sequence[Path] | None, options: dict[str, Any], outputs: Outputs
) -> AnyResult:
    from fedchi2_flwr.flower.link.analyst import ask

    if other := options.keys() & {"superlink", "engine"}:
        raise InputError(f"--federation and --{min(other)} exclude each other")
    given = RawSettings(options.pop("study", None), options)
    origin = given.take_origin("sites", secrets.randbits(_SEED_BITS))
    study = study_from(given)
    # This refuses a study that cannot be planned, before any site is asked.
    study.planned()
    _check_ledger(study, outputs)
    if files or origin.reading != Reading():
        raise InputError("with --federation each site names and reads its own file; pass none here")
    open_ledger(study)
    with _progress() as report:
        try:
            return finished(ask(folder, study.without_ledger(), report), study)
        except RefusalError as error:
            in_file = len(given.from_file.get("analyses", ()))
            if len(study.analyses) >= in_file or "approv" not in str(error):
                raise
            raise RefusalError(
                f"{str(error).removesuffix('.')}. This command asks for {len(study.analyses)} of "
                f"the file's {in_file} analyses, which is a study of its own. If the sites "
                "approved the whole file, use `fedchi2 run`"
            ) from None


def _run_deployed(
    connection: str, files: Sequence[Path] | None, options: dict[str, Any], outputs: Outputs
) -> AnyResult:
    from fedchi2_flwr.flower import launchers

    engine = options.pop("engine", "flower")
    prepared = _prepare(RawSettings(options.pop("study", None), options), "sites", outputs)
    if files or prepared.origin.reading != Reading() or engine != "flower":
        raise InputError("with --superlink each site names and reads its own file; pass none here")
    if connection.startswith("-"):
        raise InputError("--superlink takes the name of a connection in Flower's config.toml")
    print("Submitting the run, and waiting for the nodes", file=sys.stderr)
    with _progress() as report:
        return prepared.run(
            partial(launchers.run_on_superlink, progress=report, connection=connection)
        )


def _prepare(given: RawSettings, data: object, outputs: Outputs) -> "PreparedStudy":
    from fedchi2_flwr.flower.prepared_study import PreparedStudy

    prepared = PreparedStudy.of(given, given.take_origin(data, secrets.randbits(_SEED_BITS)))
    _check_ledger(prepared.study, outputs)
    return prepared


def _check_ledger(study: Study, outputs: Outputs) -> None:
    ledger = study.common.error_rate.ledger
    if ledger and os.path.realpath(ledger) in map(os.path.realpath, outputs.files):
        raise InputError(f"an output would overwrite the ledger {ledger}")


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
            step = _STAGES[progress.stage]
            if progress.exchange:
                step = f"Exchange {progress.exchange}: {step}"
            awaited = _first_few(progress.awaited)
            description = escape(f"{step} ({awaited})") if awaited else step
            bar.update(
                task, description=description, completed=progress.replies, total=progress.asked
            )
            # Exchange 0 is the wait for sites, in which each arrival is worth a line.
            is_under_way = progress.exchange > 0 and progress.replies > 0
            if not console.is_terminal and not is_under_way:
                asked = awaited or f"{progress.asked} clients"
                print(f"{step} ({asked})", file=sys.stderr)

        yield report


def _first_few(sites: Sequence[str]) -> str:
    shown = ", ".join(sites[:_SITES_SHOWN])
    omitted = len(sites) - _SITES_SHOWN
    return f"{shown} and {omitted} more" if omitted > 0 else shown
