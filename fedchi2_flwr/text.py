"""Showing users' text safely, and fitting it into messages."""

import csv
import difflib
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable

# A message quotes at most this many characters of a name or a label.
LONGEST_QUOTE = 60
_MOST_CANDIDATES_SHOWN = 12
# Where results use a letter beyond ASCII. In a label, the same letter is escaped.
_OWN_WORDS = re.compile("χ²|Cramér|[εδ] = | × ")
_LETTERS = {"χ": "chi", "ε": "epsilon", "δ": "delta", "²": "2", "é": "e"}
# A word, which may begin with a comparison, as the label "≥ 65" does.
_WORD = re.compile(r"""(?:[<>≤≥]=? )?[^\s,;:'"()]+""")
_BULLET = re.compile(r"^ *- (?=\S)", re.MULTILINE)
# The signs that results use, in ASCII.
_SIGNS = {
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

    Our own words and signs are spelt out, so χ² becomes chi². Any other character is escaped, as in
    \u0416. So is a sign whose spelling would make two labels look the same, as ≤5 beside <=5.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    letters = _stand_ins(_LETTERS, encoding)
    signs = _stand_ins(_SIGNS, encoding)
    text = _OWN_WORDS.sub(lambda word: word[0].translate(letters | signs), text)
    words = set(_WORD.findall(_BULLET.sub("", text)))
    spellings = {word: word.translate(signs) for word in words}
    uses = Counter(spellings.values())
    safe = {word: spelt for word, spelt in spellings.items() if uses[spelt] == 1}
    text = _WORD.sub(lambda word: safe.get(word[0], word[0]), text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _stand_ins(spellings: dict[str, str], encoding: str) -> dict[int, str]:
    """Return a table for `str.translate`, with the symbols that the encoding lacks."""
    return {
        ord(symbol): spelt
        for symbol, spelt in spellings.items()
        if not symbol.encode(encoding, "ignore")
    }
