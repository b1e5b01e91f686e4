"""Options, made from the settings' declarations. Each is None unless given, so files can set it."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import typer

from fedchi2_flwr.study.settings import Declared, Section, without_constraints
from fedchi2_flwr.text import split_names

Command = TypeVar("Command", bound=Callable[..., None])


class Option(NamedTuple):
    name: str
    kind: Any
    help: str
    panel: str
    on_by_default: bool = False

    @property
    def flag(self) -> str:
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
        "Also write the result to this file: JSON, or by its name CSV, or Markdown for a Table 1.",
        "Output",
    ),
    Option("report", Path, "Also write a self-contained HTML page.", "Output"),
)


def options_for(settings: Iterable[Declared]) -> list[Option]:
    return [_option(declared) for declared in settings if declared.setting.option is not False]


def takes(*options: Option) -> Callable[[Command], Command]:
    """Add options to a command, which receives them as `**options`."""

    def decorate(command: Command) -> Command:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        for option in options:
            name, panel = option.name, str(option.panel)
            # A long list of choices would squeeze the help into a narrow column.
            metavar = "NAME" if len(get_args(option.kind)) > 2 else None
            info = typer.Option(
                option.flag,
                metavar=metavar,
                help=option.help,
                rich_help_panel=panel,
                show_default=False,
            )
            command.__annotations__[name] = annotation = Annotated[option.kind | None, info]
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    for key in ("columns", "numeric", "participants"):
        if items := options.get(key):
            options[key] = [name.strip() for item in items for name in split_names(item)]
    return {
        name: str(value) if isinstance(value, Path) else value
        for name, value in options.items()
        if value is not None and value != []
    }


def _option(declared: Declared) -> Option:
    setting, kind, text = declared.setting, declared.plain_type, declared.setting.help
    if setting.option is not True:
        kind = setting.option
    elif get_origin(kind) is tuple:
        item = without_constraints(get_args(kind)[0])
        kind, text = list[item], f"{text} Repeatable."  # type: ignore[valid-type]
    elif len(get_args(kind)) > 2:
        text += f" One of {', '.join(get_args(kind))}."
    if declared.default_in_words not in ("", "false"):
        text += f" Default: {declared.default_in_words}."
    return Option(declared.name, kind, text, setting.section, declared.default is True)
