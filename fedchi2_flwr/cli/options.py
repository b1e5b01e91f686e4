"""Options, made from the settings' declarations. Each is None unless given, so files can set it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import typer

from fedchi2_flwr.study.own_settings import from_file_options
from fedchi2_flwr.study.settings import Declared, Section, without_constraints
from fedchi2_flwr.text import split_names

Command = TypeVar("Command", bound=Callable[..., None])

# A longer list of choices would squeeze the help into a narrow column, so it goes into the text.
_MOST_CHOICES_BESIDE_FLAG = 2
# These take names, as in `--columns age,sex --columns blood`.
_NAME_LISTS = ("columns", "numeric", "medians", "participants")


class Option(NamedTuple):
    """One option of a command. `kind` is its value's type, and `panel` its heading in the help."""

    name: str
    kind: Any
    help: str
    panel: str
    on_by_default: bool = False
    hidden: bool = False

    @property
    def flag(self) -> str:
        """How Typer is told to spell it: `-x`, `--min-cell` or `--checks/--no-checks`."""
        dashed = self.name.replace("_", "-")
        if len(self.name) == 1:
            return f"-{dashed}"
        return f"--{dashed}/--no-{dashed}" if self.on_by_default else f"--{dashed}"


# These say how to run a study, and are not part of one.
STUDY = Option("study", Path, "A study file (TOML). Options win over it.", Section.COUNTING)
ENGINE = Option(
    "engine",
    Literal["local", "flower"],
    "In this process (default), or `flwr run` on Ray.",
    Section.SIMULATION,
)
SUPERLINK = Option(
    "superlink", str, "Run on real sites, through this Flower connection.", Section.SITES
)
FEDERATION = Option(
    "federation", Path, "Run on a federation's sites. Name the analyst's folder.", Section.SITES
)
FILE = Option(
    "file",
    list[str],
    "A reading setting for one local file, as in `east.csv:decimal=,`. Repeatable.",
    Section.READING,
)
POLICY = Option("policy", Path, "The site's policy file. Default: as deployed.", "Policy")
DRAFT = Option(
    "draft", Path, "Write a first draft of a study file, for the sites to agree on.", "Output"
)
OUTPUT = (
    Option("verbose", bool, "Print every warning, the traffic and the whole disclosure.", "Output"),
    Option("json", bool, "Print the result as one JSON object.", "Output"),
    Option(
        "output",
        Path,
        "Also write the result to this file: JSON, or by its name CSV or Markdown.",
        "Output",
    ),
    Option(
        "report",
        Path,
        "Also write a self-contained HTML page, or by its name CSV or Markdown.",
        "Output",
    ),
)


def options_for(settings: Iterable[Declared]) -> list[Option]:
    """Return the options of those settings that the command line offers."""
    return [_option(declared) for declared in settings if declared.setting.option is not False]


def takes(*options: Option) -> Callable[[Command], Command]:
    """Add options to a command, which receives them as `**options`.

    Typer learns a command's options from its signature. So this replaces the last parameter there,
    `**options`, by one keyword parameter for each option.
    """

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for option in options:
            parameter = _parameter(option)
            parameters.append(parameter)
            command.__annotations__[option.name] = parameter.annotation
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user gave, with paths as text and lists of names split."""
    settings = {}
    for name, value in options.items():
        if name in _NAME_LISTS and value:
            value = [part.strip() for item in value for part in split_names(item)]
        if isinstance(value, Path):
            value = str(value)
        if value is not None and value != []:
            settings[name] = value
    if FILE.name in settings:
        settings["files"] = from_file_options(settings.pop(FILE.name))
    return settings


def _parameter(option: Option) -> inspect.Parameter:
    description = typer.Option(
        option.flag,
        metavar="NAME" if _has_many_choices(option.kind) else None,
        help=option.help,
        rich_help_panel=str(option.panel),
        show_default=False,
        hidden=option.hidden,
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[option.kind | None, description],
    )


def _option(declared: Declared) -> Option:
    """Make a setting's option, whose help also gives the choices and the default."""
    setting = declared.setting
    kind = declared.plain_type
    text = setting.help
    if setting.option is not True:
        # The setting names another type for the command line.
        kind = setting.option
    elif get_origin(kind) is tuple:
        item = without_constraints(get_args(kind)[0])
        kind = list[item]  # type: ignore[valid-type]
        text += " Repeatable."
    elif _has_many_choices(kind):
        text += f" One of {', '.join(get_args(kind))}."
    # That a flag is off unless it is given goes without saying.
    is_plain_flag = declared.default is False and not setting.default
    if declared.default_in_words and not is_plain_flag:
        text += f" Default: {declared.default_in_words}."
    return Option(declared.name, kind, text, setting.section, declared.default is True)


def _has_many_choices(kind: Any) -> bool:
    return len(get_args(kind)) > _MOST_CHOICES_BESIDE_FLAG
