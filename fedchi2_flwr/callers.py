"""Advice in the words of whoever reads it.

Messages name a setting as the command line spells it, and are stored that way. Where one reaches
another kind of caller, `reworded` respells its options:

    Command line                Python                              Run config
    --missing                   missing=...                         missing=...
    --skip-rows 1               skip_rows=1                         skip-rows=1
    --no-value-labels           value_labels=False                  value-labels=false
    --totals 'a' --totals 'b'   totals=["a", "b"]                   totals="a,b"
    --file x.csv:decimal=,      files={"x.csv": {"decimal": ","}}   (in a study file)
"""

import ast
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from fedchi2_flwr.errors import FedChi2Error


class Caller(Enum):
    """The way in which someone gives settings."""

    COMMAND_LINE = auto()
    PYTHON = auto()
    RUN_CONFIG = auto()


# The options that messages name. Any other is left alone, since it may be one of Flower's.
_SWITCHES = ("pad-rows", "no-value-labels")
_WITH_A_WORD = ("confirm", "hidden-rows", "method")
_OTHERS = (
    *("clients", "decimal", "encoding", "fill-down", "header-row", "mapping", "missing"),
    *("outcome", "reference", "resolution", "separator", "sheet", "skip-rows", "totals", "weight"),
)
_LISTS = ("confirm", "fill-down", "missing", "totals")

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_VALUE = rf"(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?\b|{_QUOTED})"
_WORD = rf"[a-z-]+(?::{_QUOTED})?"
_FOR_ONE_FILE = r"""(?:'[^']*'|"'")+|\S+:[a-z-]+=(?:\w+|[.,])"""
_MENTION = re.compile(
    # A user's label and a whole command are matched first, so that nothing in them is changed.
    rf"(?<![\w-])(?:{_QUOTED}|`[^`]*`"
    rf"|--(?P<switch>{'|'.join(_SWITCHES)})"
    rf"|--(?P<choice>{'|'.join(_WITH_A_WORD)})(?: (?P<word>{_WORD}))?"
    rf"|--(?P<other>{'|'.join(_OTHERS)})(?P<values> {_VALUE}(?: --(?P=other) {_VALUE})*)?"
    rf"|--(?P<file>file)(?: (?P<own>{_FOR_ONE_FILE}))?"
    r")(?![\w-])"
)


def reworded(text: str, caller: Caller) -> str:
    """Spell the options in a message as this caller would give them.

    >>> reworded("pass --skip-rows 1, or name it with --missing", Caller.PYTHON)
    'pass `skip_rows=1`, or name it with `missing=...`'
    """
    if caller is Caller.COMMAND_LINE:
        return text
    return _MENTION.sub(lambda mention: _respelt(mention, caller), text)


@contextmanager
def errors_worded_for(caller: Caller) -> Iterator[None]:
    """Reword an error on its way out to the caller. It keeps its type and its traceback."""
    try:
        yield
    except FedChi2Error as error:
        error.args = (reworded(str(error), caller),)
        raise


def _respelt(mention: re.Match[str], caller: Caller) -> str:
    if mention["file"]:
        return _for_one_file(mention["own"], caller)
    if switch := mention["switch"]:
        is_on = not switch.startswith("no-")
        return _setting(switch.removeprefix("no-"), [is_on], caller)
    if mention["choice"]:
        words = [re.sub(_QUOTED, _unquoted, mention["word"])] if mention["word"] else []
        return _setting(mention["choice"], words, caller)
    if mention["other"]:
        values = re.findall(_VALUE, mention["values"] or "")
        return _setting(mention["other"], list(map(ast.literal_eval, values)), caller)
    return mention[0]


def _unquoted(quoted: re.Match[str]) -> str:
    return str(ast.literal_eval(quoted[0]))


def _setting(option: str, values: Sequence[object], caller: Caller) -> str:
    name = option.replace("-", "_") if caller is Caller.PYTHON else option
    if not values:
        return f"`{name}=...`"
    value = values[0]
    if option in _LISTS:
        value = values if caller is Caller.PYTHON else ",".join(map(_list_item, values))
    return f"`{name}={_literal(value, caller)}`"


def _list_item(value: object) -> str:
    """Quote an item of a run config's list, if it would otherwise be split, trimmed or unquoted."""
    text = str(value)
    needs_quotes = "," in text or text != text.strip() or text.startswith('"')
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def _literal(value: object, caller: Caller) -> str:
    # Apart from Python's truth values, JSON's literals are those of both Python and TOML.
    if isinstance(value, bool) and caller is Caller.PYTHON:
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _for_one_file(argument: str | None, caller: Caller) -> str:
    """Respell `--file`. A run config has no such key, so its caller needs a study file."""
    if argument is None:
        return "`files=...`" if caller is Caller.PYTHON else "a study file's `files`"
    (unquoted,) = shlex.split(argument)
    source, _, setting = unquoted.rpartition(":")
    option, _, value = setting.partition("=")
    name = _literal(source, caller)
    shown = {"VALUE": "...", "true": _literal(True, caller)}.get(value, _literal(value, caller))
    if caller is Caller.PYTHON:
        return f'`files={{{name}: {{"{option.replace("-", "_")}": {shown}}}}}`'
    return f"`files.{name}.{option} = {shown}` in a study file"
