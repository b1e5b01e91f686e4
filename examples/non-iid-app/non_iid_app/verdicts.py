"""The answers in words. Neither claims a difference that chance could explain."""

import numpy as np
from scipy import stats

from fedchi2_flwr import Chi2Result


def on_classes(test: Chi2Result) -> str:
    """Say whether the clients' classes are non-IID, and by how much."""
    # Where clients have few examples for each class, only the bound can be trusted.
    pvalue = test.pvalue if test.reliable else test.pvalue_bound
    if pvalue > 0.05:
        return f"Classes: no evidence that they are non-IID (skew {test.skew:.2f})."
    degree = "slightly" if test.skew < 0.2 else "moderately" if test.skew < 0.5 else "strongly"
    return f"Classes: {degree} non-IID (skew {test.skew:.2f})."


def on_strategies(right: dict[str, np.ndarray]) -> str:
    """Rank the strategies. Each has an array, seeds × test images, of which answers were right."""
    best, *others = sorted(right, key=lambda name: right[name].mean(), reverse=True)
    lines = [f"{best:8} {right[best].mean():.1%}"]
    tied = []
    for name in others:
        leads = right[best].astype(int) - right[name]
        lead, noise = leads.mean(), margin(leads)
        lines.append(f"{name:8} {right[name].mean():.1%}, behind by {lead:.1%} ± {noise:.1%}")
        if lead <= noise:
            tied.append(name)
    if tied:
        lines.append(f"Winner: none. {best} is within noise of {' and '.join(tied)}.")
    else:
        lines.append(f"Winner: {best}.")
    return "\n".join(lines)


def margin(leads: np.ndarray) -> float:
    """Return the 95% margin of the mean lead, which other seeds or test images would move."""
    means = leads.mean(axis=1), leads.mean(axis=0)
    return np.hypot(*(stats.t.ppf(0.975, len(each) - 1) * stats.sem(each) for each in means))
