"""Options that several commands share. Each defaults to None, so that a study file can set it."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])
Option = tuple[str, Any, str]  # flags, type, help
Group = tuple[str, list[Option]]  # heading in the help, options


def takes(*groups: Group) -> Callable[[Command], Command]:
    """Add groups of options to a command, which receives them as `**options`."""

    def decorate(command: Command) -> Command:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        for panel, options in groups:
            for flags, kind, text in options:
                name = flags.split()[0].split("/")[0].lstrip("-").replace("-", "_")
                option = typer.Option(
                    *flags.split(), help=text, rich_help_panel=panel, show_default=False
                )
                command.__annotations__[name] = annotation = Annotated[kind | None, option]
                keyword = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(name, keyword, default=None, annotation=annotation)
                )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


PAIR: Group = (
    "Columns",
    [("-x", str, "The first column."), ("-y", str, "The second column.")],
)
STRATA: Group = (
    "Method",
    [("--stratify-by-site", bool, "Test within the sites (Cochran–Mantel–Haenszel).")],
)
COLUMN: Group = ("Columns", [("-x", str, "The column.")])
EXPECTED: Group = (
    "Columns",
    [("--expected", str, "Pairs such as a=0.25,b=0.75, or a table file. Default: uniform.")],
)
FEATURES: Group = (
    "Columns",
    [
        ("-y", str, "The label to test each column against."),
        ("--columns", list[str], "Columns, separated by commas. Default: all that can be tested."),
        ("--text", str, "A column of text, to test for the presence of each term."),
        ("--vocabulary", Path, "A file with the terms, one per line."),
    ],
)
ERROR_RATE: Group = (
    "Error rate",
    [
        ("--alpha", float, "The error rate to keep. Default: 0.05."),
        ("--adjust", Literal["bh", "holm"], "Benjamini–Hochberg (default) or Holm."),
        ("--ledger", Path, "Decide by SAFFRON, with one budget for all runs that name this file."),
    ],
)
LEVELS: Group = (
    "Columns",
    [
        ("--study", Path, "A study file (TOML) with levels, aliases, edges and any setting."),
        (
            "--missing",
            list[str],
            "Text that marks a missing value, besides empty cells. Repeatable.",
        ),
        ("--drop-undeclared", bool, "Leave out records outside the declared levels."),
        ("--max-levels", int, "The most levels to discover in a column. Default: 500."),
    ],
)
METHOD: Group = (
    "Method",
    [
        ("--method", Literal["auto", "exact", "sketch", "table", "paper"], "Default: auto."),
        ("--encoding-size", int, "Numbers per client for sketch and paper. Default: 1024."),
        ("--error", float, "Derive the encoding size from this relative error."),
        ("--confidence", float, "Confidence for --error and for intervals. Default: 0.95."),
        ("--upload-budget", int, "Bytes per table past which auto sketches. Default: 1000000."),
        ("--resolution", float, "Precision of a sealed statistic. Default: 0.0001."),
        ("--correction/--no-correction", bool, "Yates' correction for 2×2 tables. Default: on."),
        ("--pvalue", Literal["auto", "asymptotic", "monte-carlo"], "Default: auto."),
        ("--simulations", int, "The most tables to draw for a simulated p-value."),
        ("--epsilon", float, "Protect each record by differential privacy. Needs declared levels."),
        ("--delta", float, "Goes with --epsilon. Default: 1e-6."),
        ("--seed", int, "Fixes sketches and simulations, and never keys or masks."),
    ],
)
SITES: Group = (
    "Sites",
    [
        (
            "--engine",
            Literal["local", "flower"],
            "In this process (default), or `flwr run` on Ray.",
        ),
        ("--superlink", str, "Run on real sites, through this Flower connection. Takes no files."),
        ("--site-column", str, "Make one site of each value in this column of a single file."),
        ("--clients", int, "Deal a single file to this many sites; or wait for this many nodes."),
        ("--skew", float, "Deal unevenly, by Dirichlet shares with this parameter."),
        ("--dropout", float, "Share of simulated sites that vanish before their last upload."),
        ("--max-dropout", float, "Share of sites that the run may lose. Default: a third."),
        ("--min-clients", int, "The fewest sites in any sum. Default: 3."),
        ("--keepers", list[int], "Node id of a keeper; give three to five. Default: at random."),
        ("--allow-refusals", bool, "Go on without sites that refuse."),
        ("--timeout", float, "Seconds to wait for each exchange. Default: 120."),
    ],
)
READING: Group = (
    "Reading files",
    [
        ("--weight", str, "A column that says how many records each row stands for."),
        ("--separator", str, "One character, or 'tab'."),
        ("--encoding", str, "Such as cp1250 or mac-roman."),
        ("--decimal", Literal[".", ","], "The decimal mark."),
        ("--sheet", str, "The sheet of a workbook."),
        ("--header-row", int, "The header's line, from 1."),
        ("--pad-rows", bool, "Read short rows as ending in empty cells."),
    ],
)
POLICY: Group = ("Policy", [("--policy", Path, "The site's policy file. Default: as deployed.")])
OUTPUT: Group = (
    "Output",
    [
        ("--json", bool, "Print the result as one JSON object."),
        ("--output", Path, "Also write the result to this file: JSON, or CSV if so named."),
        ("--report", Path, "Also write a self-contained HTML page."),
    ],
)


def only(group: Group, *flags: str) -> Group:
    return group[0], [option for option in group[1] if option[0] in flags]


def given(options: dict[str, Any]) -> dict[str, Any]:
    if columns := options.get("columns"):
        options["columns"] = [name.strip() for item in columns for name in item.split(",")]
    return {
        name: str(value) if isinstance(value, Path) else value
        for name, value in options.items()
        if value is not None and value != []
    }
