"""The commands. They import Flower only when they run, so that `--help` is quick."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from fedchi2_flwr.analyses import ANALYSES
from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.cli.groups import TopGroup
from fedchi2_flwr.cli.options import (
    DRAFT,
    ENGINE,
    FEDERATION,
    FILE,
    OUTPUT,
    POLICY,
    STUDY,
    SUPERLINK,
    Option,
    given,
    options_for,
    takes,
)
from fedchi2_flwr.errors import FedChi2Error, InputError
from fedchi2_flwr.study.origin import Origin, Reading
from fedchi2_flwr.study.settings import declared
from fedchi2_flwr.study.study_wide import Counting, ProtectionSettings, StudyWideSettings
from fedchi2_flwr.text import printable
from fedchi2_flwr.version import VERSION

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        help="One file per site: CSV, TSV, gzip, Excel, Parquet, SPSS, Stata or SAS.",
        show_default=False,
    ),
]
# Every command that runs a study has these options, besides those of its settings.
_RUN_OPTIONS = (STUDY, FILE, ENGINE, FEDERATION, SUPERLINK, *OUTPUT)
# The plain test of independence, and the analyses that share its command, `fedchi2 test`.
_PLAIN_TEST = ANALYSES[0]
_TESTS = [kind for kind in ANALYSES if kind.asked_as == _PLAIN_TEST.asked_as]
_DEMO_SETTINGS = {
    *declared(_PLAIN_TEST, ProtectionSettings),
    "seed",
    "clients",
    "skew",
    "dropout",
    "fleet",
    "devices",
    "deadline",
}

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_EXIT_RUN_FAILED = 1
_EXIT_BAD_INPUT = 2
# As in a shell, the exit code after a signal is this plus the signal's number.
_EXIT_SIGNALLED = 128

# Tracebacks with local variables would print a site's values.
app = typer.Typer(
    cls=TopGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


@app.callback(invoke_without_command=True)
def about(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Secure federated χ² tests on Flower."""
    if version:
        print(VERSION)
        raise typer.Exit


def _add_command(kind: type[Analysis]) -> None:
    """Give an analysis its command, with the options of all its variants."""
    family = [other for other in ANALYSES if other.asked_as == kind.asked_as]
    settings = dict(declared(*family, StudyWideSettings, Origin))
    unlisted = []
    if not any(other.takes_epsilon for other in family):
        del settings["epsilon"], settings["delta"]
        # The study then says why it is refused, where Typer would only suggest another option.
        unlisted.append(Option("epsilon", float, "", "", hidden=True))
    if not any(other.takes_min_cell for other in family):
        del settings["min_cell"]

    own = [
        option._replace(kind=list[str]) if option.name in kind.repeatable else option
        for option in options_for(settings.values())
    ]
    summary = (kind.__doc__ or "").splitlines()[0]

    @app.command(kind.command, help=summary)
    @takes(*own, *unlisted, *_RUN_OPTIONS)
    def command(files: Files = None, **options: Any) -> None:
        _analyse(files, given(options) | {"analysis": kind.asked_as})


# A variant has no command of its own. Its switch, such as --trend, is an option of its family's.
for _kind in ANALYSES:
    if not _kind.switch:
        _add_command(_kind)


@app.command()
@takes(*options_for(declared(StudyWideSettings, Origin).values()), *_RUN_OPTIONS)
def run(files: Files = None, **options: Any) -> None:
    """Run every analysis in a study file, in the exchanges of one."""
    if not options["study"]:
        raise InputError("name the study file with --study")
    _analyse(files, given(options))


def _demo_options() -> list[Option]:
    settings = declared(_PLAIN_TEST, StudyWideSettings, Origin).values()
    return options_for(setting for setting in settings if setting.name in _DEMO_SETTINGS)


@app.command()
@takes(*_demo_options(), ENGINE, *OUTPUT)
def demo(**options: Any) -> None:
    """Test occupation against native country in UCI Adult, on 100 virtual clients under Flower.

    It compares methods paper, sketch and exact with SciPy, while a tenth of the clients drop out.
    With --method, --json or an output file it gives one result, by default of method sketch.
    """
    from fedchi2_flwr.cli.demo import demo

    demo(given(options))


@app.command()
@takes(
    *options_for(declared(*_TESTS, Counting, ProtectionSettings, Reading).values()),
    STUDY,
    POLICY,
    DRAFT,
)
def check(file: Path, **options: Any) -> None:
    """Show how a site's file is read and what a study would disclose. Nothing is sent."""
    from fedchi2_flwr.cli.check import check

    check(file, given(options))


@app.command()
def report(result: Path, page: Path) -> None:
    """Turn a stored JSON result into a self-contained HTML page, or by its name CSV or Markdown."""
    from fedchi2_flwr.results.files import write_page
    from fedchi2_flwr.results.kinds import result_from_json

    if os.path.realpath(page) == os.path.realpath(result):
        raise InputError(f"{page} would overwrite the result")
    try:
        write_page(result_from_json(result.read_bytes()), page)
    except OSError as error:
        raise InputError(f"{result}: {error.strerror}") from None


def _analyse(files: list[Path] | None, options: dict[str, Any]) -> None:
    from fedchi2_flwr.cli.running import analyse

    if "expected" in options:
        # This loads the readers of files, which a question to real sites does without.
        from fedchi2_flwr.cli.expected import expected

        options |= expected(options["expected"])
    analyse(files, options)


def main() -> None:
    """Run the command line. An expected error is printed without a traceback."""
    # As an exception, a signal unwinds the blocks that end Flower's processes.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _exit_on_signal)
    # A console that cannot show χ², or a site's labels, must still show the result.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Python's last search for garbage, among all imported modules, takes longer than most studies.
    atexit.register(gc.freeze)
    # By default it also searches again and again while Flower and SciPy load, and finds nothing.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app()
    except InputError as error:
        _fail(str(error), _EXIT_BAD_INPUT)
    except FedChi2Error as error:
        _fail(str(error), _EXIT_RUN_FAILED)
    except MemoryError:
        _fail("there is not enough memory for this input", _EXIT_RUN_FAILED)
    except OSError as error:
        # Even asking whether a path exists fails if it is too long, or in a closed folder.
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}", _EXIT_BAD_INPUT)


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    sys.exit(_EXIT_SIGNALLED + number)


def _fail(problem: str, code: int) -> NoReturn:
    print(f"Error: {printable(problem)}", file=sys.stderr)
    sys.exit(code)
