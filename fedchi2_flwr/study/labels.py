"""The one spelling under which sites compare a label."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

# An exponent needs its sign, since a code such as 2E10 is not a number.
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-][0-9]{1,2})?")
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ Tt][0-9]{2}:[0-9:.+\-Zz]+")
_CLOCK = re.compile(r"([0-9]{2}:[0-9]{2}:[0-9]{2})\.0+")
_WORD = re.compile(r"\w+")
_CODE = re.compile(r"[0-9][^\W\d_]|[^\W\d_][0-9]")
_DIGITS = re.compile(r"([0-9]{1,18})")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
_NARROW = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
# Some readers of SAS transport files turn zero into the format's least number.
_SAS_ZERO = 16.0**-65
# Names and labels come up again and again. Free text does not, and would only take up memory.
_LONGEST_REMEMBERED = 100


def canonical(text: str, verbatim: bool = False) -> str:
    """Ignore Unicode composition and stray spaces; unless `verbatim`, also case and 1.0 vs 1.

    Leading zeros stay, since 01 and 1 are often different codes. Programs choose how to write
    truth values and times, so those have one spelling even under `verbatim`.
    """
    if is_digits(text):
        return str(text)
    return (_remembered if len(text) <= _LONGEST_REMEMBERED else _canonical)(text, verbatim)


def _canonical(text: str, verbatim: bool) -> str:
    label = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    if ":" in label:
        label = _one_time(label)
    if verbatim:
        return label.title() if label.lower() in ("true", "false") else label
    label = label.translate(_NARROW)
    if is_number(label):
        return _one_number(label)
    return unicodedata.normalize("NFC", label.casefold())


_remembered = lru_cache(maxsize=2**15)(_canonical)


def telling_spelling(text: str) -> str:
    """Return the spelling where it could tell two codes apart, as in 22K or 345.10, or else "".

    Yes and YES, or 1 and 1.0, are only house styles.
    """
    label = canonical(text, verbatim=True)
    if is_number(label):
        return label if "." in canonical(label) else ""
    usual = label.lower(), label.upper(), label.title(), label.capitalize()
    return label if _CODE.search(label) or label not in usual else ""


def words(text: str) -> set[str]:
    """Return the runs of letters and digits in a text, without case."""
    return set(_WORD.findall(unicodedata.normalize("NFC", text.casefold())))


def is_digits(text: str) -> bool:
    """Whether it is bare digits, which have one spelling and need no decimal mark."""
    return text.isdigit() and text.isascii()


def is_number(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def in_natural_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort numbers by value, then text, with "stage 2" before "stage 10"."""

    def key(label: str) -> tuple[int, float, list[str], str]:
        if is_number(label):
            return 0, float(label), [], label
        return 1, 0, [p.zfill(18) if p.isdigit() else p for p in _DIGITS.split(label)], label

    return tuple(sorted(labels, key=key))


def _one_number(label: str) -> str:
    if label.endswith("-79") and abs(float(label) / _SAS_ZERO - 1) < 0.01:
        return "0"
    digits = f"{Decimal(label):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def _one_time(label: str) -> str:
    if _TIMESTAMP.fullmatch(label):
        with suppress(ValueError):
            return str(datetime.fromisoformat(label.upper())).removesuffix(" 00:00:00")
    return clock[1] if (clock := _CLOCK.fullmatch(label)) else label
