"""Many tests from the same rounds: screening, and selecting features."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses import independence, methods
from fedchi2_flwr.protocol.analyses.inference import Inference, Measured, infer
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.question import Block, Question
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats import fdr, montecarlo, tables
from fedchi2_flwr.stats.results import BatchResult, Finding

_EFFORT = 10 * montecarlo.DEFAULT_EFFORT
# A call to the sampler costs about as much as this many cells.
_CELLS_PER_CALL = 10_000


def test(question: Question, run: Run) -> Steps[BatchResult]:
    selecting = run.study.analysis == "select"
    if selecting and (run.study.k or 0) > question.tables:
        raise InputError(f"k={run.study.k} is more than the {question.tables:,} features")
    method = methods.choose_method(run.study, question)
    measured = yield from independence.measure(method, question, run)
    if not run.study.epsilon:
        _warn_of_exposures(measured, run)
    names = [name for block in question.blocks for name in _names(block, question, selecting)]
    result = conclude(names, measured, method, run)
    if not selecting:
        return result
    ranking = np.argsort(-result.statistics, kind="stable")
    return replace(result, selected=tuple(ranking[: run.study.k or 10].tolist()))


def conclude(
    names: Sequence[str], measured: Sequence[Measured], method: str, run: Run
) -> BatchResult:
    """Infer from each table, and adjust the p-values for how many tests there were."""
    study, inferences = run.study, _infer_all(measured, run)
    pvalues = np.array([inference.pvalue for inference in inferences.values()])
    adjusted = dict(zip(inferences, fdr.adjusted(pvalues, study.adjust).tolist(), strict=True))
    tests = [
        _finding(name, table, inferences.get(place), adjusted.get(place, 1.0), study)
        for place, (name, table) in enumerate(zip(names, measured, strict=True))
    ]
    if untestable := len(tests) - len(inferences):
        run.warn(f"{untestable:,} table(s) have a single row or column, and were not tested.")
    if unreliable := sum(not test.reliable for test in tests):
        run.warn(
            f"{unreliable:,} of {len(tests):,} p-values are asymptotic where that is unreliable. "
            "They are marked, and the error rate holds only if they are right."
        )
    floors = [i.simulation.floor for i in inferences.values() if i.simulation]
    if floors and max(floors) > study.alpha / len(inferences):
        run.warn(
            f"Simulated p-values go no lower than {max(floors):.2g}, which can cost discoveries "
            "among this many tests. Raise `simulations`."
        )
    sketched = method in ("sketch", "paper")
    return BatchResult(
        method=method,
        tests=tuple(tests),
        adjust=study.adjust,
        alpha=study.alpha,
        encoding_size=methods.encoding_size(study, method) if sketched else None,
        resolution=study.resolution if any(table.tolerance for table in measured) else None,
        **run.notes(),
    )


def _infer_all(measured: Sequence[Measured], run: Run) -> dict[int, Inference]:
    """Simulate the smallest tables first, until the effort is spent."""
    study, testable = run.study, [i for i, table in enumerate(measured) if table.dof]
    if not testable:
        raise InputError("every table has a single row or column, so there is nothing to test")
    # Enough draws for the smallest p-value to survive the adjustment.
    needed = min(max(math.ceil(2 * len(testable) / study.alpha), 2000), 200_000) - 1
    # A ranking needs no p-values, so selection simulates only on request.
    effort, inferences = 0 if study.analysis == "select" else _EFFORT, {}
    cells = {i: null.cells if (null := measured[i].null) else 0 for i in testable}
    all_cells = max(sum(cells.values()), 1)
    for place in sorted(testable, key=cells.__getitem__):
        draws = study.simulations or needed
        if measured[place].noisy or study.pvalue == "monte-carlo":
            draws = study.simulations or max(
                min(needed, _EFFORT // all_cells), montecarlo.FEWEST_DRAWS
            )
        elif draws * cells[place] > effort:
            draws = 0
        inferences[place] = inference = infer(
            measured[place], run, draws, study.alpha / len(testable)
        )
        if inference.simulation:
            effort -= inference.simulation.draws * cells[place] + _CELLS_PER_CALL
    return dict(sorted(inferences.items()))


def _finding(
    name: str,
    table: Measured,
    inference: Inference | None,
    adjusted: float,
    study: Study,
) -> Finding:
    if inference is None:
        return Finding(name=name, statistic=0.0, pvalue=1.0, dof=0, n=table.n, pvalue_adjusted=1.0)
    has_v = not table.noisy and table.expectation is None
    return Finding(
        name=name,
        statistic=inference.statistic,
        pvalue=inference.pvalue,
        dof=table.dof,
        n=table.n,
        cramers_v=tables.cramers_v(inference.uncorrected, table.n, table.rows, table.columns)
        if has_v
        else None,
        correction=inference.corrected,
        pvalue_method=inference.pvalue_method,
        pvalue_asymptotic=inference.asymptotic,
        pvalue_adjusted=adjusted,
        rejected=adjusted <= study.alpha,
        reliable=inference.is_reliable(study),
    )


def _names(block: Block, question: Question, selecting: bool) -> Sequence[str]:
    if block.x is None or block.y is None:
        return [str(place) for place in range(block.count)]
    x, y = question.variables[block.x], question.variables[block.y]
    return x.vocabulary or [x.name if selecting else f"{x.name} × {y.name}"]


def _warn_of_exposures(measured: Sequence[Measured], run: Run) -> None:
    sealed = [table for table in measured if table.dof and table.tolerance]
    if pinned := sum(independence.pins_down_cells(table, run) for table in sealed):
        run.warn_of_exposure(
            f"{pinned:,} of the {len(measured):,} tables have so few cells, or so regular a "
            "pattern, that their marginals and statistic may determine the pooled cells. No "
            "protocol can avoid that; differential privacy (epsilon) protects records."
        )
    if lone := sum((table.rows == 1).any() or (table.columns == 1).any() for table in measured):
        run.warn_of_exposure(
            f"{lone:,} table(s) have a level that only one record has. Together, the statistics "
            "can narrow down that record's other values. Merge or leave out rare levels."
        )
    empty = any(not (table.rows.all() and table.columns.all()) for table in measured)
    independence.warn_if_dropouts_show_levels(empty, run)
