"""Many tests from the same release, and the adjustment for how many there were."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedchi2_flwr.analyses.common.inference import Inference, Measurement
from fedchi2_flwr.analyses.common.options import PValues
from fedchi2_flwr.analyses.common.run import Run
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Template
from fedchi2_flwr.results.types import BatchResult
from fedchi2_flwr.stats import fdr, montecarlo

EFFORT = 10 * montecarlo.DEFAULT_EFFORT
# A call to the sampler costs about as much as this many cells.
_CELLS_PER_CALL = 10_000

_UNTESTED = Template(
    "untested", "{count:,} table(s) have a single row or column, and were not tested."
)
_UNRELIABLE = Template(
    "unreliable",
    "{count:,} of {tests:,} p-values are asymptotic where that is unreliable. They are marked, "
    "and the error rate holds only if they are right.",
)
_FLOOR = Template(
    "simulation-floor",
    "Simulated p-values go no lower than {floor:.2g}, which can cost discoveries among this many "
    "tests. Raise `simulations`.",
)


def batch_result(
    analysis: str,
    method: str,
    named: Sequence[tuple[str, Measurement]],
    rules: PValues,
    adjust: str | None,
    run: Run,
    effort: int = EFFORT,
) -> BatchResult:
    """`effort` is how many cells may be drawn for p-values that were not asked to be simulated."""
    alpha, measured = run.common.error_rate.alpha, [table for _, table in named]
    adjust = adjust or "bh"
    inferences = _infer_all(measured, rules, run, effort)
    tests = [replace(table.untested(), name=name) for name, table in named]
    withheld = sum(math.isnan(test.pvalue) for test in tests)
    if not inferences and not withheld:
        raise InputError("every table has a single row or column, so there is nothing to test")
    # A table's own counts decide whether it is withheld, so it stays in the family, with p = 1.
    pvalues = np.array([*(i.finding.pvalue for i in inferences.values()), *[1.0] * withheld])
    for place, adjusted in zip(inferences, fdr.adjusted(pvalues, adjust).tolist(), strict=False):
        tests[place] = replace(
            inferences[place].finding,
            name=tests[place].name,
            pvalue_adjusted=adjusted,
            rejected=adjusted <= alpha,
        )
    if untestable := len(tests) - len(inferences) - withheld:
        run.warn(_UNTESTED(count=untestable))
    if unreliable := sum(not test.reliable for test in tests) - withheld:
        run.warn(_UNRELIABLE(count=unreliable, tests=len(tests)))
    floors = [i.simulation.floor for i in inferences.values() if i.simulation]
    if floors and max(floors) > alpha / len(pvalues):
        run.warn(_FLOOR(floor=max(floors)))
    return BatchResult(
        analysis=analysis,
        method=method,
        tests=tuple(tests),
        adjust=adjust,
        alpha=alpha,
        resolution=measured[0].resolution,
    )


def _infer_all(
    measured: Sequence[Measurement], rules: PValues, run: Run, effort: int
) -> dict[int, Inference]:
    """Simulate the smallest tables first, until the effort is spent."""
    alpha, testable = run.common.error_rate.alpha, [i for i, t in enumerate(measured) if t.dof]
    # Enough draws for the smallest p-value to survive the adjustment.
    needed = min(max(math.ceil(2 * len(testable) / alpha), 2000), 200_000) - 1
    cells = {i: null.cells if (null := measured[i].null) else 0 for i in testable}
    affordable = max(min(needed, EFFORT // max(sum(cells.values()), 1)), montecarlo.FEWEST_DRAWS)
    inferences = {}
    for place in sorted(testable, key=cells.__getitem__):
        table, draws = measured[place], rules.simulations or needed
        if not table.has_asymptotic_null or rules.pvalue == "monte-carlo":
            draws = rules.simulations or affordable
        elif draws * cells[place] > effort:
            draws = 0
        inferences[place] = inference = table.infer(rules, run.rng, draws, alpha / len(testable))
        if inference.simulation:
            effort -= inference.simulation.draws * cells[place] + _CELLS_PER_CALL
    return dict(sorted(inferences.items()))
