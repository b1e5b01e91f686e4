"""Keeping users' text as text."""

import csv
import difflib
import unicodedata
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape whatever a terminal would act on: control, line-break and direction characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width_of(text: str) -> int:
    """Count the columns that a text takes in a terminal."""
    letters = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in letters)


def shortened(text: str, width: int) -> str:
    """Make a text printable, and cut out its middle, since labels often differ only at one end."""
    whole = shown = printable(text)
    kept = width // 2
    while width_of(shown) > width:
        shown, kept = f"{whole[:kept]}…{whole[len(whole) - kept :]}", kept - 1
    return shown


def listing(items: Iterable[str], most: int | None = 6) -> str:
    """Quote the first few items, and count the rest. With None, quote all of them in full."""
    names = list(items)
    if most is None:
        return ", ".join(map(repr, names))
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that names the nearest candidate, or else the first few."""
    folded = {candidate.casefold(): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"There are: {listing(folded.values(), 12)}."


def split_names(text: str) -> list[str]:
    """Split a list at its commas. A name that has one is written in double quotes."""
    return next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), None) or [""]


def joined(parts: Iterable[str]) -> str:
    """Join phrases as a sentence would: "a and b", or "a, b, and c"."""
    items = list(parts)
    return " and ".join(items) if len(items) < 3 else f"{', '.join(items[:-1])}, and {items[-1]}"
