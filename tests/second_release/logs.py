"""Comparing a site's log with a recorded one.

How many messages a study takes is a matter of the wire protocol, which may change. So each
different entry counts once, in any order.
"""

from tests.second_release.comparison import differences, within_rounding

# They differ from run to run, or follow from the wire protocol. Only their types are kept.
_VARYING = "time", "run", "nonce", "bytes"
_DRAWN_STEPS = "keeper's tags", "keeper's verdict", "keeper's share of what passed"


def distinct(entries):
    """Return each different entry once, with the name of its type for a value that may vary."""
    kept = []
    for entry in entries:
        varying = [key for key in _VARYING if key in entry]
        # "Plan" is documented. The other rounds are named after internal classes.
        if entry.get("round", "Plan") != "Plan":
            varying.append("round")
        steady = entry | {key: type(entry[key]).__name__ for key in varying}
        if steady not in kept:
            kept.append(steady)
    return kept


def absent(recorded_entries, entries):
    """Return the recorded entries for which the log has none with the same keys and values."""
    today = distinct(map(_without_check_of_scale, entries))
    today = list(map(_with_one_sentence, today))
    return [
        old
        for old in recorded_entries
        if all(differences(_with_one_sentence(old), new, within_rounding) for new in today)
    ]


def _with_one_sentence(entry):
    """Join what a plan reveals, since a correction can span several of its items."""
    return entry | {"reveals": ", ".join(entry["reveals"])} if "reveals" in entry else entry


def _without_check_of_scale(entry):
    """A plan's entry lists the checks that it asks for, and the release did not have this one."""
    if "checks" not in entry:
        return entry
    return entry | {"checks": [check for check in entry["checks"] if "magnitudes" not in check]}


def keepers_steps(other_logs):
    """Return the entries that may fall to any keeper, since their roles differ from run to run."""
    return [entry for log in other_logs for entry in log if entry.get("what") in _DRAWN_STEPS]


def plan_hashes(entries):
    return {entry["plan"] for entry in entries if "plan" in entry}
