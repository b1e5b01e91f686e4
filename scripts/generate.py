"""Write the files that follow from the declared settings and commands: `make generated`.

Those are the types of the public functions' keywords, the run config's keys in `pyproject.toml`,
and the tables of commands and settings in the reference. A test fails if any is out of date.
"""

import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
import typer

from fedchi2_flwr.analyses import ANALYSES
from fedchi2_flwr.cli.main import app
from fedchi2_flwr.engine.study import SETTINGS, Choice
from fedchi2_flwr.flower.run_config import APP_KEYS
from fedchi2_flwr.study.origin import Origin, Reading
from fedchi2_flwr.study.settings import Declared, Section, declared, without_constraints
from fedchi2_flwr.study.study_wide import Participation, StudyWideSettings

ROOT = Path(__file__).parents[1]
EVERY_SETTING = SETTINGS | declared(Origin)

_KEYWORDS_HEADER = '''\
"""The types of the public functions' keywords. `make generated` writes this file."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike
'''
# A `Fleet` is in a layer above the keywords, which cannot name it.
_IN_PROCESS = {"progress": "Callable[[Any], None] | None", "fleet": "Any"}
_FOR_LOCAL_DATA = {name: EVERY_SETTING[name] for name in ("site_column", "files")}
_STUDY_FILE = {"study": "str | PathLike[str] | None"}
_NAMED_BY_CHI2_CONTINGENCY = [
    "method",
    "encoding_size",
    "correction",
    "pvalue",
    "epsilon",
    "delta",
    "seed",
]
_ONLY_FOR_RECORDS = [
    "x",
    "y",
    "columns",
    "text",
    "vocabulary",
    "variables",
    "missing",
    "drop_undeclared",
    "max_levels",
    "checks",
    "where",
    "strata",
    "numeric",
]
_END_OF_TABLES = "<!-- end -->"


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    return {
        ROOT / "fedchi2_flwr" / "keywords.py": _keywords_module(),
        ROOT / "pyproject.toml": _pyproject(),
        ROOT / "docs" / "reference.md": _reference(),
    }


def _replace_between(text: str, start: str, end: str, replacement: str) -> str:
    first = text.index(start) + len(start)
    last = text.index(end, first)
    return text[:first] + replacement + text[last:]


def _pyproject() -> str:
    """List every run-config key, since Flower refuses one that the app does not declare."""
    settings = [name for name, entry in EVERY_SETTING.items() if entry.setting.in_run_config]
    lines = [f'{key.replace("_", "-")} = ""\n' for key in [*APP_KEYS, *settings]]
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    return _replace_between(text, "[tool.flwr.app.config]\n", "\n[", "".join(lines))


def _keywords_module() -> str:
    classes = [
        _typed_dict("Participation", "who takes part", _annotations(declared(Participation))),
        _typed_dict("Reading", "how a file is read", _annotations(declared(Reading))),
        _typed_dict(
            "Analysis", "one analysis", _annotations(declared(*ANALYSES, StudyWideSettings))
        ),
        _typed_dict(
            "Strategy",
            "a study that a Flower strategy runs",
            _annotations(declared(Choice)),
            base="AnalysisKeywords",
        ),
        _typed_dict(
            "Record",
            "one analysis of records",
            _annotations(declared(*ANALYSES, StudyWideSettings) | _FOR_LOCAL_DATA) | _IN_PROCESS,
            base="ReadingKeywords",
        ),
        _typed_dict(
            "Study", "a study of records", _annotations(declared(Choice)), base="RecordKeywords"
        ),
        _typed_dict(
            "Contingency", "a test on arrays", _for_arrays("test", _NAMED_BY_CHI2_CONTINGENCY)
        ),
        _typed_dict("Fit", "a fit on arrays", _for_arrays("fit", ["expected"])),
        _typed_dict("Compare", "a comparison of the sites' arrays", _for_arrays("heterogeneity")),
        _typed_dict("Screen", "a screen of arrays", _for_arrays("screen")),
    ]
    source = "\n\n".join([_KEYWORDS_HEADER, *classes])
    formatter = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(formatter, input=source, cwd=ROOT, text=True)


def _typed_dict(name: str, subject: str, fields: Mapping[str, str], base: str = "TypedDict") -> str:
    lines = [f"class {name}Keywords({base}, total=False):", f'    """The settings of {subject}."""']
    lines += [f"    {field}: {annotation}" for field, annotation in fields.items()]
    return "\n".join(lines) + "\n"


def _for_arrays(family: str, own_parameters: Iterable[str] = ()) -> dict[str, str]:
    """Return the keywords of a function on arrays, without those that it names itself."""
    analyses = [analysis for analysis in ANALYSES if analysis.asked_as == family]
    annotations = _annotations(declared(*analyses, StudyWideSettings))
    left_out = {*own_parameters, *_ONLY_FOR_RECORDS, "shape"}
    kept = {name: annotation for name, annotation in annotations.items() if name not in left_out}
    return kept | _STUDY_FILE | _IN_PROCESS


def _annotations(settings: Mapping[str, Declared]) -> dict[str, str]:
    return {name: _annotation(entry) for name, entry in settings.items()}


def _annotation(entry: Declared) -> str:
    if entry.setting.keyword:
        return entry.setting.keyword
    annotation = _as_source(entry.plain_type)
    if entry.default is None:
        annotation += " | None"
    return annotation


def _as_source(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"Literal[{', '.join(map(repr, get_args(kind)))}]"
    if get_origin(kind) is tuple:
        item = without_constraints(get_args(kind)[0])
        return f"Sequence[{_as_source(item)}]"
    return str(kind.__name__)


def _reference() -> str:
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    for name, lines in [("commands", _command_tables()), ("settings", _setting_tables())]:
        tables = "\n".join(lines) + "\n\n"
        text = _replace_between(text, f"<!-- generated {name} -->\n", _END_OF_TABLES, tables)
    return text


def _command_tables() -> list[str]:
    """List the commands, and then the options that are not settings of a study."""
    commands = dict(_commands(typer.main.get_command(app)))
    study_options = {option.name: option for option in _own_options(commands["run"])}
    lines = ["", "| `fedchi2 …` | What it does |", "|---|---|"]
    for name, command in commands.items():
        options = _own_options(command)
        runs_a_study = "engine" in {option.name for option in options}
        words = [name, *_arguments(command)]
        if not runs_a_study:
            words += map(_usage, options)
        summary = (command.help or "").splitlines()[0]
        lines.append(f"| `{' '.join(words)}` | {summary} |")
    lines += [
        "",
        "The commands that run a study take its [settings](#settings) as options, and `check` and",
        "`site init` take those that concern them. These options say how to run a study:",
        "",
        "| Option | Meaning |",
        "|---|---|",
    ]
    for option in study_options.values():
        flag = option.opts[0]
        if isinstance(option.type, click.Choice):
            flag += "` with `" + "` or `".join(option.type.choices)
        lines.append(f"| `{flag}` | {option.help} |")
    return lines


def _commands(command: click.Command, name: str = "") -> Iterator[tuple[str, click.Command]]:
    """Yield each command that can be run, with its full name, such as "site init"."""
    if not isinstance(command, click.Group):
        yield name, command
        return
    for word, subcommand in command.commands.items():
        yield from _commands(subcommand, f"{name} {word}".strip())


def _arguments(command: click.Command) -> list[str]:
    words = []
    for argument in command.params:
        if isinstance(argument, click.Argument):
            word = argument.metavar or str(argument.name).upper()
            words.append(word if argument.required else f"[{word}]")
    return words


def _own_options(command: click.Command) -> list[click.Option]:
    """Return the options that the settings' tables do not already explain."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    return [option for option in options if option.required or option.name not in EVERY_SETTING]


def _usage(option: click.Option) -> str:
    usage = option.opts[0]
    if not option.is_flag:
        usage += " …"
    return usage if option.required else f"[{usage}]"


def _setting_tables() -> list[str]:
    lines = []
    for section in Section:
        entries = [entry for entry in EVERY_SETTING.values() if entry.setting.section == section]
        lines += ["", f"### {section}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += map(_setting_row, entries)
    return lines


def _setting_row(entry: Declared) -> str:
    name = f"`{entry.name}`"
    if entry.setting.option is False:
        name += " †"
    if not entry.setting.in_run_config:
        name += " ‡"
    meaning = entry.setting.help
    if get_origin(entry.plain_type) is Literal:
        choices = ", ".join(f"`{choice}`" for choice in get_args(entry.plain_type))
        meaning += f" One of {choices}."
    return f"| {name} | {entry.default_in_words} | {meaning} |"


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, "utf-8")
