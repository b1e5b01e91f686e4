"""The one spelling under which sites compare a label."""

import re
import unicodedata
from collections.abc import Iterable

_NUMBER = re.compile(r"([+-]?)(0|[1-9][0-9]*)(?:\.([0-9]*))?")
_DIGITS = re.compile(r"([0-9]{1,18})")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))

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
    if number := _NUMBER.fullmatch(label.replace("\u2212", "-")):
        sign, whole, fraction = number.groups("")
        digits = f"{whole}.{fraction}".rstrip("0").rstrip(".")
        return f"-{digits}" if sign == "-" and digits != "0" else digits
    return unicodedata.normalize("NFC", label.casefold())


def in_natural_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort numbers by value, then text, with "stage 2" before "stage 10"."""

    def key(label: str) -> tuple[int, float, list[str], str]:
        if _NUMBER.fullmatch(label):
            return 0, float(label), [], label
        return 1, 0, [p.zfill(18) if p.isdigit() else p for p in _DIGITS.split(label)], label

    return tuple(sorted(labels, key=key))
