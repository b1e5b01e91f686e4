"""Showing users' text safely, and fitting it into messages."""

import csv
import difflib
import sys
import unicodedata
from collections.abc import Iterable

# A message quotes at most this many characters of a name or a label.
LONGEST_QUOTE = 60
_MOST_CANDIDATES_SHOWN = 12
# Each symbol that results use, in ASCII.
_SPELT_OUT = {
    "χ": "chi",
    "ε": "epsilon",
    "δ": "delta",
    "²": "2",
    "é": "e",
    "×": "x",
    "±": "+/-",
    "≤": "<=",
    "≥": ">=",
    "−": "-",
    "–": "-",
    "…": "...",
    "†": "*",
    "‡": "**",
    "↑": "^",
    "↓": "v",
    "→": "->",
}


def printable(text: str) -> str:
    """Escape whatever a terminal would act on: control, line-break and direction characters."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def width_of(text: str) -> int:
    """Count the columns that a text takes in a terminal."""
    width = 0
    for character in text:
        if not unicodedata.combining(character):
            is_wide = unicodedata.east_asian_width(character) in ("W", "F")
            width += 2 if is_wide else 1
    return width


def shortened(text: str, width: int) -> str:
    """Make a text printable, and cut out its middle, since labels often differ only at one end."""
    whole = printable(text)
    shown = whole
    kept = width // 2
    while width_of(shown) > width:
        shown = f"{whole[:kept]}…{whole[len(whole) - kept :]}"
        kept -= 1
    return shown


def listing(items: Iterable[str], most: int | None = 6) -> str:
    """Quote the first few items, and count the rest. With None, quote all of them in full."""
    names = list(items)
    if most is None:
        return ", ".join(map(repr, names))
    shown = ", ".join(repr(name[:LONGEST_QUOTE]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that names the nearest candidate, or else the first few."""
    folded = {candidate.casefold(): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"There are: {listing(folded.values(), _MOST_CANDIDATES_SHOWN)}."


def split_names(text: str) -> list[str]:
    """Split a list at its commas. A name that has one is written in double quotes."""
    line = " ".join(text.splitlines())
    names = next(csv.reader([line], skipinitialspace=True), None)
    return names or [""]


def joined(parts: Iterable[str]) -> str:
    """Join phrases as a sentence would: "a and b", or "a, b, and c"."""
    items = list(parts)
    if len(items) < 3:
        return " and ".join(items)
    return f"{', '.join(items[:-1])}, and {items[-1]}"


def joined_clauses(parts: Iterable[str]) -> str:
    """Join phrases that may have commas or "and" of their own: "a; and b", or "a; b; and c"."""
    items = list(parts)
    if len(items) > 1:
        items[-1] = f"and {items[-1]}"
    return "; ".join(items)


def for_stdout(text: str) -> str:
    r"""Replace what standard output cannot encode, as when Windows redirects it to a file.

    Our own symbols are spelt out, so χ² becomes chi². Any other character is escaped, as in
    \u0416, since question marks would make different labels look the same.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    stand_ins = {
        ord(symbol): spelt
        for symbol, spelt in _SPELT_OUT.items()
        if not symbol.encode(encoding, "ignore")
    }
    return text.translate(stand_ins).encode(encoding, "backslashreplace").decode(encoding)
