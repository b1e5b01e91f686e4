"""Whether each number of the release's Table 1 is today's, or lies within today's bounds.

The release merged the levels that had a small count, and opened small counts of missing values.
"""

import re

import numpy as np

# The recordings keep ten digits.
_ROUNDING = 1e-9
_NUMBER_OR_RANGE = re.compile(r"(<?)([\d.]+)(?:–([\d.]+))?")
_MERGED = "withheld levels together"


def are_within(numbers, bounds):
    least, most = np.moveaxis(bounds, -1, 0)
    return bool(np.all((least - _ROUNDING <= numbers) & (numbers <= most + _ROUNDING)))


def filled_in(old, new):
    """Return today's row, with the old value in place of each bound that holds it."""
    if new.get("pvalue_low") is None:
        return new
    row = dict(new)

    def fill(key, bounds):
        if are_within(old[key], bounds):
            row[key] = old[key]

    if new["missing"] is None:
        fill("missing", np.sum(new["missing_bounds"], axis=0))
        fill("missing_by_group", new["missing_bounds"])
    row["counts"] = [
        was if now is None and was and are_within(was, bounds) else now
        for was, now, bounds in zip(old["counts"], new["counts"], new["bounds"], strict=True)
    ]
    fill("pvalue", [new["pvalue_low"], new["pvalue"]])
    if not old["merged"]:
        fill("smd", [new["smd_low"], new["smd"]])
        # Today's statistic is the least that fits the bounds.
        fill("statistic", [new["statistic"], np.inf])
        return row

    merged = [bounds for was, bounds in zip(old["counts"], new["bounds"], strict=True) if not was]
    fill("merged", np.sum(merged, axis=0))
    # Every table within the bounds merges to the old one, and merging can only lower these two.
    fill("smd", [0, new["smd_low"]])
    fill("statistic", [0, new["statistic"]])
    row["dof"] -= len(merged) - 1
    # Unmerged, the table is sparse.
    if new["pvalue_method"] == "monte-carlo":
        row["pvalue_method"] = old["pvalue_method"]
    return row


def cells_amiss(old_lines, new_lines):
    """List the cells of a printed table whose old numbers are outside today's."""
    old_lines = [line for line in old_lines if _MERGED not in line[0]]
    return [
        (old_line[0], old, new)
        for old_line, new_line in zip(old_lines, new_lines, strict=True)
        for old, new in zip(old_line, new_line, strict=True)
        if not (old == new or old == "withheld" or _holds(str(old), str(new)))
    ]


def _holds(old, new):
    numbers = [float(number) for _, number, _ in _NUMBER_OR_RANGE.findall(old)]
    bounds = [
        (1, float(least) - 1) if is_below else (float(least), float(most or least))
        for is_below, least, most in _NUMBER_OR_RANGE.findall(new)
    ]
    return 0 < len(numbers) == len(bounds) and are_within(numbers, bounds)
