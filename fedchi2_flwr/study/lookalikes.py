"""Labels that look like something else: one another, or a code for a missing value."""

import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from fedchi2_flwr.study.labels import is_number

# These lists only add to the checks by structure, which need no words.
TOTAL_WORDS = frozenset({"total", "totals", "grand total", "sum", "all", "(all)"})
MISSING_WORDS = frozenset(
    {"na", "n/a", "#n/a", "nan", "null", "none", "missing", "?", "-", ".", "-9", "-99", "-999"}
)
_TRUTH_VALUES = [
    pair.split("/")
    for pair in [
        "yes/no",
        "true/false",
        "1/0",
        "y/n",
        "t/f",
        "checked/unchecked",
        "ja/nein",
        "oui/non",
        "sí/no",
        "si/no",
        "sim/não",
        "wahr/falsch",
        "vrai/faux",
        "verdadero/falso",
    ]
]

_MISSING_CODE = re.compile(r"-[1-9]|-?(([6-9])\2+|9+[5-8])|[7-9]")
_RANGE = re.compile(r"([0-9]{1,2}) ?[-–/] ?([0-9]{1,2})")
_MONTH = r"[^\W\d_]{3,9}\.?"
_DATES = (
    re.compile(rf"([0-9]{{1,2}})[-./ ]{{1,2}}{_MONTH}(?:[-./ ]{{1,2}}[0-9]{{2,4}})?"),
    re.compile(rf"{_MONTH}[-./ ]{{1,2}}([0-9]{{1,2}})"),
    re.compile(r"([0-9]{1,2})月([0-9]{1,2})日"),
    re.compile(r"[0-9]{2}([0-9]{2})[-/]([0-9]{1,2})[-/]([0-9]{1,2})"),
    re.compile(r"([0-9]{1,2})[-./]([0-9]{1,2})[-./](?:[0-9]{2})?([0-9]{2})"),
)


def twins(labels: Sequence[str]) -> dict[str, str]:
    """Map each label that almost surely spells another one to that other."""
    found = _truth_values(labels) | _initials(labels) | dict(_ranges_saved_as_dates(labels))
    for key in (_without_punctuation, _as_single_precision, _decoded_again):
        for first, *others in alike(labels, key):
            found |= {other: first for other in others if first not in found}
    return found


def alike(labels: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """Return the groups of labels that share a key, each with the shortest first."""
    groups: dict[Hashable, list[str]] = {}
    for label in labels:
        groups.setdefault(key(label), []).append(label)
    return [sorted(group, key=len) for group in groups.values() if len(group) > 1]


def without_accents(label: str) -> str:
    """Marks on other scripts' letters often make another letter, so only Latin ones go."""
    parts = (unicodedata.normalize("NFD", letter) for letter in label)
    return "".join(part[0] if part[0].isascii() else part for part in parts)


def missing_codes(labels: Collection[str]) -> list[str]:
    """Return numbers such as -77 or 999 that lie at one end, far from all the others."""
    if not any(map(_MISSING_CODE.fullmatch, labels)):
        return []
    numbers = sorted((float(label), label) for label in labels if is_number(label))
    # The most codes that leave a gap, so that 97, 98 and 99 are found together.
    for low, high in sorted(((a, b) for a in range(5) for b in range(5)), key=sum, reverse=True):
        rest = [value for value, _ in numbers[low : max(len(numbers) - high, 0)]]
        below, above = numbers[:low], numbers[low + len(rest) :]
        if len(rest) < 2 or not all(_MISSING_CODE.fullmatch(x) for _, x in below + above):
            continue
        steps = [b - a for a, b in pairwise(rest)]
        is_far = not above or above[0][0] - rest[-1] > max(3 * max(steps), rest[-1] / 2)
        if is_far and (not below or _are_negative_codes([v for v, _ in below], rest, min(steps))):
            return [label for _, label in below + above]
    return []


def is_like_a_code(label: str) -> bool:
    """Whether it is a number such as -99, 888 or 99.9. A single digit could be anything."""
    whole, _, fraction = label.partition(".")
    return bool(_MISSING_CODE.fullmatch(whole) and abs(int(whole)) > 9 and not fraction.strip("9"))


def _are_negative_codes(codes: Sequence[float], rest: Sequence[float], step: float) -> bool:
    """A scale from -2 to 2 is no such thing, with or without its zero."""
    if not codes[-1] < 0 <= rest[0] or -codes[0] == rest[-1]:
        return False
    return codes[-1] <= -66 or rest[0] - codes[-1] > step


def _truth_values(labels: Sequence[str]) -> dict[str, str]:
    pairs = [pair for pair in _TRUTH_VALUES if set(pair) <= set(labels)]
    # Among other numbers, 0 and 1 are counts or grades.
    if sum(map(is_number, labels)) - len(missing_codes(labels)) > 2:
        pairs = [pair for pair in pairs if not is_number(pair[0])]
    # Among other letters, t, f, y and n are initials.
    if sum(len(label) == 1 and label.isalpha() for label in labels) > 3:
        pairs = [pair for pair in pairs if len(pair[0]) > 1 or is_number(pair[0])]
    return {a: b for pair in pairs[1:] for a, b in zip(pair, pairs[0], strict=True) if a != b}


def _initials(labels: Sequence[str]) -> dict[str, str]:
    """Male and female beside m and f. If any letter is left over, the letters are grades."""
    letters = [label for label in labels if len(label) == 1 and label.isalpha()]
    words = [
        [x for x in labels if x[0] == letter and len(x) > 2 and x.isalpha()] for letter in letters
    ]
    is_scale = {"a", "b"} <= set(letters) or {"i", "ii"} <= set(labels)
    if is_scale or len(letters) < 2 or any(len(own) != 1 for own in words):
        return {}
    return {letter: word for letter, (word,) in zip(letters, words, strict=True)}


def _ranges_saved_as_dates(labels: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A spreadsheet reads 1-4 as 4 January or 1 April, and 10-14 as October 2014."""
    ranges = {x: set(map(int, m.groups())) for x in labels if (m := _RANGE.fullmatch(x))}
    ranges = {label: ends for label, ends in ranges.items() if min(ends) <= 12}
    for label in labels if ranges else ():
        date = next(filter(None, (pattern.fullmatch(label) for pattern in _DATES)), None)
        parts = set(map(int, date.groups())) if date else set()
        # With a month's name there is one number, and "under 5" or "12 plus" look the same.
        if len(parts) == 1 and not re.search(r"[-./]|^0", label):
            continue
        for other, ends in ranges.items():
            if parts and (ends <= parts or parts < ends):
                yield label, other


def _without_punctuation(label: str) -> str:
    """Signs, and marks between digits, carry meaning: A+ and A-, or 1.5 and 15."""
    inner = re.sub(r" ?[-‐‑‒–—] ?", "-", label)
    inner = re.sub(r"(?<=[^\W\d_]{2})[-_ ](?=[^\W\d_]{2})", "", inner)
    # A diagnosis is written with or without its point, as in E11.9.
    inner = re.sub(r"^([a-z][0-9]{2})\.(?=[0-9]+$)", r"\1", inner)
    return inner.strip(" \"'").rstrip(".,;:") or label


def _as_single_precision(label: str) -> Hashable:
    """0.1 and 0.10000000149 are one number, stored with more or fewer bits."""
    if is_number(label) and "." in label:
        short = float(f"{float(label):.6g}")
        if len(label) > 10 and abs(short - float(label)) < 1e-7 * abs(short):
            return short
        return float(label)
    return label


def _decoded_again(label: str) -> str:
    """UTF-8 that was once read as Windows-1252 has Ã, or in lower case ã, before each accent."""
    with suppress(UnicodeError):
        return label.replace("ã", "Ã").encode("cp1252").decode().casefold()
    return label
