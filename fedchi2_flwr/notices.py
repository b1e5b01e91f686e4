"""What a run has to say, as a code and values. The words are added only when someone reads it."""

from dataclasses import dataclass, field
from string import Formatter
from typing import Any

import msgspec

from fedchi2_flwr.text import listing


@dataclass(frozen=True)
class Notice:
    """A warning, or a fact that a party learns. Programs can rely on `code` and `values`."""

    code: str
    values: dict[str, Any] = field(default_factory=dict, hash=False)
    # Whether it is a warning or a note, and whether the short form of a result leaves it out.
    is_note: bool = False
    is_quiet: bool = False


@dataclass(frozen=True)
class Template:
    """The words for one code. An `exposure` also belongs in a result's disclosure.

    One that only `informs` is a note and not a warning. The short form of a result leaves out what
    is `quiet`, and puts what has a `brief` into its one line of disclosure.
    """

    code: str
    text: str
    exposure: bool = False
    informs: bool = False
    quiet: bool = False
    brief: str = ""

    def __post_init__(self) -> None:
        if _TEMPLATES.setdefault(self.code, self) != self:
            raise ValueError(f"two notices have the code {self.code!r}")

    def __call__(self, **values: Any) -> Notice:
        # As JSON types, so that a stored notice equals the original.
        encoded = msgspec.json.encode(values, enc_hook=lambda value: value.tolist())
        return Notice(
            self.code, msgspec.json.decode(encoded), self.informs, self.quiet or bool(self.brief)
        )


_TEMPLATES: dict[str, Template] = {}


class _Words(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        """`list|text` falls back on the text, and an `aside` on nothing."""
        kind, _, fallback = format_spec.partition("|")
        if kind == "groups":
            return "; ".join(map(listing, value[:6])) + "; and more" * (len(value) > 6)
        if kind == "aside":
            return f" ({listing(value)})" if value else ""
        return (listing(value) or fallback) if kind == "list" else format(value, format_spec)


def worded(notice: Notice) -> str:
    return _Words().format(_TEMPLATES[notice.code].text, **notice.values)


def is_exposure(notice: Notice) -> bool:
    return _TEMPLATES[notice.code].exposure


def brief(notice: Notice) -> str:
    return _TEMPLATES[notice.code].brief
