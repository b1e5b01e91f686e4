"""The commands. They import the engine only when they run, so that `--help` is quick."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedchi2_flwr import __version__
from fedchi2_flwr.cli.options import (
    LEVELS,
    METHOD,
    OUTPUT,
    PAIR,
    POLICY,
    READING,
    SITES,
    given,
    only,
    takes,
)
from fedchi2_flwr.errors import FedChi2Error, InputError
from fedchi2_flwr.text import printable

Files = Annotated[
    list[Path] | None,
    typer.Argument(help="One file per site: CSV, TSV, gzip, xlsx or Parquet.", show_default=False),
]
DEMO_CLIENTS = 100

# Tracebacks with local variables would print a site's values.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def about(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Secure federated χ² tests on Flower."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
@takes(PAIR, LEVELS, METHOD, SITES, READING, OUTPUT)
def test(files: Files = None, **options: Any) -> None:
    """Test whether two columns are related, without pooling the sites' records."""
    _analyse(files, options, analysis="test")


@app.command()
@takes(PAIR, METHOD, only(SITES, "--engine", "--clients", "--skew", "--dropout"), OUTPUT)
def demo(**options: Any) -> None:
    """Test occupation against native country in UCI Adult, on 100 virtual clients under Flower."""
    from fedchi2_flwr.cli.running import Outputs, simulate
    from fedchi2_flwr.flower import preparation
    from fedchi2_flwr.flower.job import DEMO

    options = {**DEMO, "engine": "flower", "clients": DEMO_CLIENTS, **given(options)}
    outputs = Outputs.take_from(options, ())
    result, job = simulate(options)
    answers = preparation.centralized(job, result.clients_started)
    outputs.write(result, f"\n\n{preparation.describe_centralized(answers)}", centralized=answers)


@app.command()
@takes(PAIR, LEVELS, only(METHOD, "--method", "--encoding-size", "--resolution"), POLICY, READING)
def check(file: Path, **options: Any) -> None:
    """Show how a site's file is read and what a study would disclose. Nothing is sent."""
    from fedchi2_flwr.cli.check import check

    check(file, given(options))


@app.command()
def report(result: Path, page: Path) -> None:
    """Turn a stored JSON result into a self-contained HTML page."""
    from fedchi2_flwr.cli.report import write_report
    from fedchi2_flwr.stats.results import result_from_json

    if page.resolve() == result.resolve():
        raise InputError(f"{page} would overwrite the result")
    try:
        write_report(result_from_json(result.read_bytes()), page)
    except OSError as error:
        raise InputError(f"{result}: {error.strerror}") from None


def _analyse(files: list[Path] | None, options: dict[str, Any], **settings: Any) -> None:
    from fedchi2_flwr.cli.running import analyse

    analyse(files, given(options) | settings)


def main() -> None:
    # As an exception, a signal unwinds the blocks that end Flower's processes.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except FedChi2Error as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
