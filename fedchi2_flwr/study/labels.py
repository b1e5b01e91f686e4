"""The one spelling under which sites compare a label.

Sites export the same value in different ways. Each turns its labels into a canonical spelling on
its own, so that equal values meet in one level without anybody comparing the files.

The names of a model's classes are the exception, since "a", "A" and " " may be three of them. They
travel as `exact` labels, which are never respelt.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

from fedchi2_flwr.limits import MAX_LABEL_BYTES

# An exponent needs its sign, since a code such as 2E10 is not a number.
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-][0-9]{1,2})?")
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ Tt][0-9]{2}:[0-9:.+\-Zz]+")
_CLOCK = re.compile(r"([0-9]{2}:[0-9]{2}:[0-9]{2})\.0+")
_WORD = re.compile(r"\w+")
# A letter next to a digit, as in 22K or E11.
_CODE = re.compile(r"[0-9][^\W\d_]|[^\W\d_][0-9]")
_MOST_DIGITS = 18
_DIGITS = re.compile(rf"([0-9]{{1,{_MOST_DIGITS}}})")
# For `str.translate`: drop byte order marks and zero-width spaces.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
# For `str.translate`: turn the minus sign and East Asian full-width forms into ASCII.
_NARROW = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
# Some readers of SAS transport files turn zero into the format's least number, about 5.4e-79.
_SAS_ZERO = 16.0**-65
# Names and labels come up again and again. Free text does not, and would only take up memory.
_LONGEST_REMEMBERED = 100
# This begins an exact label. Unicode reserves it for a program's own use, so no export has it.
_EXACT = "\ufdd0"


def canonical(text: str, verbatim: bool = False) -> str:
    """Ignore Unicode composition and stray spaces; unless `verbatim`, also case and 1.0 vs 1.

    Leading zeros stay, since 01 and 1 are often different codes. Programs choose how to write
    truth values and times, so those have one spelling even under `verbatim`.

    >>> [canonical(text) for text in (" Stage  II", "1.50", "01", "2026-01-31T00:00:00")]
    ['stage ii', '1.5', '01', '2026-01-31']
    >>> [canonical(text, verbatim=True) for text in (" Stage  II", "1.50", "TRUE")]
    ['Stage II', '1.50', 'True']
    """
    if is_digits(text) or is_exact(text):
        return str(text)
    if len(text) <= _LONGEST_REMEMBERED:
        return _remembered(text, verbatim)
    return _canonical(text, verbatim)


def _canonical(text: str, verbatim: bool) -> str:
    visible = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    label = " ".join(visible.split())
    if ":" in label:
        label = _one_time(label)
    if verbatim:
        return label.title() if label.lower() in ("true", "false") else label
    label = label.translate(_NARROW)
    if is_number(label):
        return _one_number(label)
    return unicodedata.normalize("NFC", label.casefold())


_remembered = lru_cache(maxsize=2**15)(_canonical)


def exact(name: str) -> str:
    """Return a label that equals no other spelling of this name. `as_written` undoes it.

    >>> as_written(canonical(exact("Cat ")))
    'Cat '
    """
    return _EXACT + name


def is_exact(label: str) -> bool:
    """Whether the label was made by `exact`."""
    return label.startswith(_EXACT)


def as_written(label: str) -> str:
    """Return a label as a reader should see it, which for an exact one is its name."""
    return label.removeprefix(_EXACT)


def as_ordinary(text: str) -> str:
    """Return text that cannot pass for an exact label, even if a file's cell begins like one."""
    return text.lstrip(_EXACT)


def telling_spelling(text: str) -> str:
    """Return the spelling where it could tell two codes apart, as in 22K or 345.10, or else "".

    Yes and YES, or 1 and 1.0, are only house styles.
    """
    label = canonical(text, verbatim=True)
    if is_number(label):
        return label if "." in canonical(label) else ""
    house_styles = (label.lower(), label.upper(), label.title(), label.capitalize())
    return label if _CODE.search(label) or label not in house_styles else ""


def words(text: str) -> set[str]:
    """Return the runs of letters and digits in a text, without case."""
    return set(_WORD.findall(unicodedata.normalize("NFC", text.casefold())))


def is_digits(text: str) -> bool:
    """Whether it is bare digits, which have one spelling and need no decimal mark."""
    return text.isdigit() and text.isascii()


def is_number(label: str) -> bool:
    """Whether a label is a plain number, such as -1.5 or 2e+3. The codes 01 and 2E10 are not."""
    return _NUMBER.fullmatch(label) is not None


def is_too_long(label: str) -> bool:
    """Whether a name or a label has more bytes of UTF-8 than a plan may carry."""
    return len(label.encode(errors="replace")) > MAX_LABEL_BYTES


def in_natural_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort numbers by value, then text, with "stage 2" before "stage 10"."""
    return tuple(sorted(labels, key=_natural_key))


def _natural_key(label: str) -> tuple[int, float, list[str], str]:
    if is_number(label):
        return 0, float(label), [], label
    # Runs of digits compare by value once they are padded to one length.
    pieces = _DIGITS.split(label)
    padded = [piece.zfill(_MOST_DIGITS) if piece.isdigit() else piece for piece in pieces]
    return 1, 0, padded, label


def _one_number(label: str) -> str:
    """Write a number without an exponent, a plus sign, or zeros at the end of its fraction."""
    if label.endswith("-79") and abs(float(label) / _SAS_ZERO - 1) < 0.01:
        return "0"
    digits = f"{Decimal(label):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def _one_time(label: str) -> str:
    """Write midnight as its date alone, and whole seconds without a fraction."""
    if _TIMESTAMP.fullmatch(label):
        with suppress(ValueError):
            return str(datetime.fromisoformat(label.upper())).removesuffix(" 00:00:00")
    clock = _CLOCK.fullmatch(label)
    return clock[1] if clock else label
