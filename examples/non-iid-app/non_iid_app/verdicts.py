"""The answers in words. Neither claims a difference that chance could explain."""

import numpy as np
from scipy import stats

from fedchi2_flwr import Chi2Result


def on_classes(test: Chi2Result) -> str:
    """Say whether the clients' classes are non-IID, and by how much."""
    # Where clients have few examples of some class, only the bound can show that they differ.
    is_shown = (test.pvalue if test.reliable else test.pvalue_bound) <= 0.05
    if not is_shown and test.pvalue <= 0.05:
        return "Classes: undecided, since some have too few examples."
    if not is_shown:
        return "Classes: no evidence that they are non-IID."
    if test.skew is None:
        return "Classes: non-IID, but this run cannot say by how much."
    degree = "slightly" if test.skew < 0.2 else "moderately" if test.skew < 0.5 else "strongly"
    return f"Classes: {degree} non-IID (skew {test.skew:.2f})."


def on_strategies(right: dict[str, np.ndarray]) -> str:
    """Rank the strategies. Each has an array, seeds × test images, of which answers were right."""
    best, *others = sorted(right, key=lambda name: right[name].mean(), reverse=True)
    lines = [f"{best:18} {right[best].mean():.1%}"]
    tied = []
    for name in others:
        leads = right[best].astype(int) - right[name]
        lead, noise = leads.mean(), margin(leads)
        lines.append(f"{name:18} {right[name].mean():.1%}, behind by {lead:.1%} ± {noise:.1%}")
        if lead <= noise:
            tied.append(name)
    if tied:
        lines.append(f"Winner: none. The lead over {' and '.join(tied)} may be noise.")
    else:
        lines.append(f"Winner: {best}.")
    return "\n".join(lines)


def margin(leads: np.ndarray) -> float:
    """Return the 95% margin of the mean lead, which other seeds or test images would move."""
    means = leads.mean(axis=1), leads.mean(axis=0)
    return np.hypot(*(stats.t.ppf(0.975, len(each) - 1) * stats.sem(each) for each in means))
