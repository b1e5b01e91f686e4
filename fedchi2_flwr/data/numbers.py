"""Numbers as people write them: either decimal mark, and optional grouping of thousands."""

import re
from collections.abc import Iterable

from fedchi2_flwr.data.records import Records, unreadable

_PATTERNS = {
    mark: re.compile(
        rf"([+-]?)([0-9]*|[1-9][0-9]{{0,2}}(?:[{group} '’][0-9]{{3}})+)"
        rf"(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, group in ((".", ","), (",", "."))
}


def plain_numbers(values: Iterable[str], records: Records, name: str | None) -> dict[str, str]:
    """Map each value to Python's spelling, or return nothing unless all of them are numbers.

    A column that reads two ways is refused, unless it has no `name` to report it under.
    """
    texts = list(values)
    marks = records.decimal or ".,"
    readings = [reading for mark in marks if (reading := _read_all(texts, mark)) is not None]
    if len(readings) == 2 and name is not None:
        for text in texts:
            settled = records.point_is_decimal and "," not in text
            if readings[0][text] != readings[1][text] and not settled:
                raise unreadable(
                    records.origin,
                    f"in column {name!r}, {text!r} can be a decimal or a number of thousands; "
                    "name the decimal mark with --decimal",
                )
    return readings[0] if readings else {}


def plain(text: str, mark: str) -> str | None:
    match = _PATTERNS[mark].fullmatch(" ".join(text.replace("\u2212", "-").split()))
    if match is None or not (match[2] or match[3]):
        return None
    sign, whole, fraction, exponent = match.groups("")
    return (
        sign + (re.sub(r"\D", "", whole) or "0") + (f".{fraction}" if fraction else "") + exponent
    )


def _read_all(texts: list[str], mark: str) -> dict[str, str] | None:
    numbers = {}
    for text in texts:
        if (number := plain(text, mark)) is None:
            return None
        numbers[text] = number
    return numbers
