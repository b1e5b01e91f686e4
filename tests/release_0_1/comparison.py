"""Whether today's values still hold all that was recorded. New keys are allowed."""

from math import isclose

# A released sentence, and the one that deliberately replaces it.
CORRECTIONS = {
    # After dropouts the sketch's p-value was wrong, and is now corrected from further sums.
    "norm of the pooled sketch": "norm of the pooled sketch, with four sums that show how "
    "the marginals moved if clients left",
    ", and any interval covers the sketch's noise only. If they were large and unlike the rest in "
    "both variables, the p-value can be far too small. Method 'exact' has no such error.": ". The "
    "p-value and the interval allow for that, at a loss of power if those clients were large and "
    "unlike the rest. Method 'exact' has no such loss.",
    "if the table is small, their marginals too.": "if the table is small or a variable has few "
    "levels, their marginals too. It may also see roughly how many had a rare level.",
    "show how many records left.": "show how many records left, and something of their marginals.",
    # The sites that stayed could be alike, and the p-value tiny.
    "and the p-value is conservative.": "and the p-value is conservative. The records of those "
    "that left are in no term of the statistic, but they are in the shares. So a small p-value may "
    "mean only that they differed from the rest.",
    # An unreliable p-value could reject.
    "and the error rate holds only if they are right.": "and never reject.",
    # The warning quoted a label that one person has.
    "only one record has 'Holand-Netherlands'.": "1 level(s) have only one record.",
    "aliases, or use differential privacy (epsilon).": "aliases, or use min_cell or epsilon.",
    # Among three clients, two keepers can subtract their own counts and get the third's.
    "and never one client's part.": "and so the sum of all other clients.",
}

# How a line begins that the disclosure has gained, because runs now open or say more.
ADDED_LINES = ("From the checks on the data it learned", "The keepers were nodes")

_PROSE = {"warnings", "disclosure"}
# The wire protocol may change.
_TRAFFIC = {"bytes_up", "bytes_down"}
# A sketch that keeps everything passed for exact even after dropouts.
_ESTIMATE_ONLY = {"interval", "confidence"}
_RESOLUTION = 1e-4
_FROM_STATISTIC = {"pvalue", "pvalue_asymptotic", "pvalue_adjusted", "cramers_v", "interval"}


def same_exchanges(old, new):
    """A sealed statistic now takes two more, in which the keepers round it."""
    return new in (old, old + 2)


def same_account(old, new):
    """Compare what a run says of itself: a warning, or the disclosure."""
    if isinstance(old, str):
        for released, corrected in CORRECTIONS.items():
            old = old.replace(released, corrected)
        new = "\n".join(line for line in new.split("\n") if not line.startswith(ADDED_LINES))
    return old == new


def within_keepers_noise(key, old, new):
    if key in ("statistic", "tested"):
        # The record and today's run each carry noise of their own.
        return abs(old - new) <= 2 * _RESOLUTION
    if key in _FROM_STATISTIC:
        return isclose(old, new, rel_tol=1e-3)
    return isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)


def within_stratified_rounding(_key, old, new):
    return isclose(old, new, rel_tol=2e-3, abs_tol=1e-3)


def within_weight_rounding(_key, old, new):
    return isclose(old, new, rel_tol=2e-3)


def identical(_key, old, new):
    return old == new


def differences(old, new, close=within_keepers_noise, random=()):
    """List what differs. Below a key in `random`, only keys, lengths and types count."""
    by_type = _TRAFFIC | set(random)

    def walk(old, new, path):
        keys = [step for step in path if isinstance(step, str)]
        place, key = "/".join(map(str, path)), keys[-1] if keys else ""
        if old is None and key in _ESTIMATE_ONLY & by_type:
            return
        if type(old) is not type(new) or (isinstance(old, list) and len(old) != len(new)):
            yield f"{place}: {old!r} became {new!r}"
        elif isinstance(old, dict):
            yield from (f"{place}/{name} is gone" for name in old if name not in new)
            for name in filter(new.__contains__, old):
                yield from walk(old[name], new[name], (*path, name))
        elif isinstance(old, list):
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from walk(*pair, (*path, index))
        elif by_type.isdisjoint(keys) and not same(key, old, new):
            yield f"{place}: {old!r} became {new!r}"

    def same(key, old, new):
        if key == "exchanges":
            return same_exchanges(old, new)
        if key in _PROSE:
            return same_account(old, new)
        return close(key, old, new) if isinstance(old, float) else old == new

    return list(walk(old, new, ()))
