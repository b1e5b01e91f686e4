"""Reading a printed Table 1, and judging its cells."""

import csv
import re


def printed(result):
    """Return each line's cells by its name."""
    return {name.strip(): cells for name, *cells in csv.reader(result.to_csv().splitlines())}


def is_true(text, value):
    """Say whether the text is the value rounded, or a range or a limit that holds it."""
    text = text.lstrip("'").replace(",", "")
    # A value that is exactly at an end or a tie may be computed a little to either side.
    least, most = value - 1e-12 * abs(value), value + 1e-12 * abs(value)
    if text[0] in "≤<":
        return least <= float(text[1:])
    if len(ends := re.split("–| to ", text)) == 2:
        return float(ends[0]) <= most and least <= float(ends[1])
    return text in {f"{near:.{len(text.partition('.')[2])}f}" for near in (least, most)}
