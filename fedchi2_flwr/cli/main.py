"""The commands. They import the engine only when they run, so that `--help` is quick."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedchi2_flwr import __version__
from fedchi2_flwr.cli import options as o
from fedchi2_flwr.cli.options import given, only, takes
from fedchi2_flwr.errors import FedChi2Error, InputError
from fedchi2_flwr.text import printable

Files = Annotated[
    list[Path] | None,
    typer.Argument(help="One file per site: CSV, TSV, gzip, xlsx or Parquet.", show_default=False),
]
COMMON = o.LEVELS, o.METHOD, o.SITES, o.READING, o.OUTPUT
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
@takes(o.PAIR, *COMMON, o.STRATA, only(o.ERROR_RATE, "--alpha", "--ledger"))
def test(files: Files = None, **options: Any) -> None:
    """Test whether two columns are related, without pooling the sites' records."""
    if not options["study"] and not (options["x"] and options["y"]):
        raise InputError("name two columns with -x and -y, or pass a study file with --study")
    _analyse(files, options, analysis="test")


@app.command()
@takes(o.FEATURES, *COMMON, o.ERROR_RATE)
def screen(files: Files = None, **options: Any) -> None:
    """Test all pairs of columns, or with -y each column against one, and control the error rate."""
    _analyse(files, options, analysis="screen")


@app.command()
@takes(o.FEATURES, ("Columns", [("-k", int, "How many features to select. Default: 10.")]), *COMMON)
def select(files: Files = None, **options: Any) -> None:
    """Select the k columns or terms with the largest χ² against the label -y."""
    _analyse(files, options, analysis="select")


@app.command()
@takes(o.COLUMN, o.LEVELS, only(o.METHOD, "--resolution", "--seed"), o.SITES, o.READING, o.OUTPUT)
def compare(files: Files = None, **options: Any) -> None:
    """Test whether the sites differ in one column, without showing any site's counts."""
    _analyse(files, options, analysis="heterogeneity")


@app.command()
@takes(o.COLUMN, o.EXPECTED, *COMMON, o.ERROR_RATE)
def fit(files: Files = None, **options: Any) -> None:
    """Test whether a column follows an expected distribution, or which of several it follows."""
    from fedchi2_flwr.cli import lists

    expected = options.pop("expected")
    _analyse(files, options, analysis="fit", **(lists.expected(expected) if expected else {}))


@app.command()
@takes(o.PAIR, o.METHOD, only(o.SITES, "--engine", "--clients", "--skew", "--dropout"), o.OUTPUT)
def demo(**options: Any) -> None:
    """Test occupation against native country in UCI Adult, on 100 virtual clients under Flower.

    Unless you say otherwise, it uses method sketch, and a tenth of the clients drop out.
    """
    from fedchi2_flwr.cli.running import Outputs, simulate
    from fedchi2_flwr.flower import preparation
    from fedchi2_flwr.flower.job import DEMO

    options = given(options)
    method = {"method": "auto"} if "epsilon" in options else {}
    options = {**DEMO, **method, "engine": "flower", "clients": DEMO_CLIENTS, **options}
    outputs = Outputs.take_from(options, ())
    print(
        f"Demo: UCI Adult on {options['clients']} virtual clients, method {options['method']}, "
        f"{options['dropout']:.0%} dropping out. Only --method exact matches SciPy after dropouts.",
        file=sys.stderr,
    )
    result, job = simulate(options)
    answers = preparation.centralized(job, result.clients_started)
    outputs.write(result, f"\n\n{preparation.describe_centralized(answers)}", centralized=answers)


@app.command()
@takes(
    o.PAIR,
    o.LEVELS,
    only(o.METHOD, "--method", "--encoding-size", "--resolution", "--epsilon", "--delta"),
    o.STRATA,
    o.POLICY,
    o.READING,
)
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
