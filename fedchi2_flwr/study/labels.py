"""The one spelling under which sites compare a label."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

# An exponent needs its sign, since a code such as 2E10 is not a number.
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-][0-9]{1,2})?")
_WORD = re.compile(r"\w+")
_DIGITS = re.compile(r"([0-9]{1,18})")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
_NARROW = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}

TOTAL_LOOKALIKES = frozenset({"total", "totals", "grand total", "sum", "all", "(all)"})
MISSING_LOOKALIKES = frozenset(
    {"na", "n/a", "#n/a", "nan", "null", "none", "missing", "?", "-", ".", "-9", "-99", "-999"}
)


def canonical(text: str, verbatim: bool = False) -> str:
    """Ignore Unicode composition and stray spaces; unless `verbatim`, also case and 1.0 vs 1.

    Leading zeros stay, since 01 and 1 are often different codes.
    """
    label = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    if verbatim:
        return label
    label = label.translate(_NARROW)
    if is_number(label):
        digits = f"{Decimal(label):f}"
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    return unicodedata.normalize("NFC", label.casefold())


def words(text: str) -> set[str]:
    """Return the runs of letters and digits in a text, without case."""
    return set(_WORD.findall(unicodedata.normalize("NFC", text.casefold())))


def is_number(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def in_natural_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort numbers by value, then text, with "stage 2" before "stage 10"."""

    def key(label: str) -> tuple[int, float, list[str], str]:
        if is_number(label):
            return 0, float(label), [], label
        return 1, 0, [p.zfill(18) if p.isdigit() else p for p in _DIGITS.split(label)], label

    return tuple(sorted(labels, key=key))
