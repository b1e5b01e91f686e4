"""P-values for a batch, with the simulation spent where a decision hangs on it.

A table that is far from significant stops after a few dozen draws. Only one that stays at its floor
without being rejected is drawn again, and further.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.analyses.common.inference import Inference, Measurement
from fedchi2_flwr.analyses.common.options import PValues
from fedchi2_flwr.stats import fdr, montecarlo
from fedchi2_flwr.stats.montecarlo import Draws

EFFORT = montecarlo.DEFAULT_EFFORT
# Second tries may cost this many times the effort.
_FOR_DECISIONS = 100
_USUAL_DRAWS, _MOST_DRAWS = 2000, 2_000_000
_FEWEST_EXTREME = 20


def infer_all(
    measured: Sequence[Measurement],
    rules: PValues,
    adjust: str,
    alpha: float,
    family: int,
    rng: np.random.Generator,
    effort: int,
) -> dict[int, Inference]:
    level, draws = alpha / family, Draws()
    found = {
        i: t.infer(rules, rng, 0, level)
        for i, t in enumerate(measured)
        if t.dof and t.has_asymptotic_null
    }
    always = rules.pvalue == "monte-carlo"
    wanted = always or (rules.pvalue == "auto" and effort > 0)
    due = [
        i
        for i, t in enumerate(measured)
        if t.dof and (i not in found or always or (wanted and found[i].sparse))
    ]
    cells = {i: null.cells if (null := measured[i].null) else 0 for i in due}
    due.sort(key=cells.__getitem__)
    # Enough draws for the smallest p-value to survive the adjustment.
    needed = min(max(math.ceil(2 / level), _USUAL_DRAWS), _MOST_DRAWS) - 1
    affordable = max(effort, EFFORT) // max(sum(cells.values()), 1)
    first = rules.simulations or max(min(needed, affordable), montecarlo.FEWEST_DRAWS)
    enough = None if rules.simulations else _FEWEST_EXTREME + min(first // 20, 80)
    for place in due:
        found[place] = measured[place].infer(rules, rng, first, level, draws, enough)
    # A table that could not have been rejected has had no chance yet, so a second try is no second
    # look at it.
    left = 0 if rules.simulations or first >= needed else _FOR_DECISIONS * EFFORT
    for most in (min(20 * first, needed), needed) if left else ():
        values, draws = adjusted(found, adjust, family), Draws()
        bar = (
            alpha * (1 + sum(v <= alpha for v in values.values())) / family
            if adjust == "bh"
            else level
        )
        for place in due:
            simulation = found[place].simulation
            is_near = simulation and found[place].finding.pvalue < 4 * simulation.floor
            if (
                simulation
                and is_near
                and simulation.floor > bar
                and most > simulation.draws
                and most * cells[place] <= left
            ):
                found[place] = measured[place].infer(
                    rules, rng, most, level, draws, _FEWEST_EXTREME
                )
                left -= cells[place] * (again.draws if (again := found[place].simulation) else 0)
    return dict(sorted(found.items()))


def adjusted(found: dict[int, Inference], rule: str, family: int) -> dict[int, float]:
    """An unreliable p-value counts as 1, so that it neither rejects nor helps another to."""
    pvalues = [i.finding.pvalue if i.finding.reliable else 1.0 for i in found.values()]
    values = fdr.adjusted(np.array(pvalues + [1.0] * (family - len(pvalues))), rule)
    return dict(zip(found, values.tolist(), strict=False))
