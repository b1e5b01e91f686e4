"""Goodness of fit of one pooled histogram, to one expected distribution or to many."""

import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses import batch, private
from fedchi2_flwr.protocol.analyses.inference import Measured, result_fields
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.analyses.subject import marginal_of
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.rounds.cells import Cells
from fedchi2_flwr.protocol.rounds.fit import SealedFit
from fedchi2_flwr.stats import montecarlo, tables
from fedchi2_flwr.stats.identifiability import few_histograms
from fedchi2_flwr.stats.results import BatchResult, Chi2Result, Marginal
from fedchi2_flwr.stats.tables import Counts, Reals


def test(question: Question, run: Run) -> Steps[Chi2Result | BatchResult]:
    study, levels = run.study, question.cells
    expected = study.expected or {"uniform": (1.0,) * levels}
    if levels < 2 or any(len(shares) != levels for shares in expected.values()):
        raise InputError(
            f"a fit needs two or more levels and one expected value for each; there are {levels}"
        )
    shares = np.array(list(expected.values()))
    shares /= shares.sum(axis=1, keepdims=True)
    method = "table" if study.epsilon or study.method == "table" else "exact"
    measure = _noisy if study.epsilon else _open if method == "table" else _sealed
    measured, histogram = yield from measure(question, shares, run)
    if not measured[0].n and not study.epsilon:
        raise InputError("the clients that finished hold no records")
    if len(measured) > 1:
        return batch.conclude(list(expected), measured, method, run)
    block = question.blocks[0]
    name = "" if block.y is None else question.variables[block.y].name
    marginal = Marginal(name=name, levels=(), totals=())
    if histogram is not None:
        marginal = marginal_of(question, block.y, histogram)
    fields = result_fields(measured[0], run)[1]
    return Chi2Result(method=method, marginals=(marginal,), **fields, **run.notes())


def _sealed(
    question: Question, shares: Reals, run: Run
) -> Steps[tuple[list[Measured], Counts | None]]:
    resolution = run.study.resolution
    request = SealedFit(
        question=question, expected=tuple(map(tuple, shares.tolist())), resolution=resolution
    )
    total = yield from run.ask(request)
    n, statistics = int(total.plain[0]), request.statistics(total)
    if len(shares) > 1:
        verb = "determine" if request.determines_histogram else "narrow down, and can determine,"
        run.warn_of_exposure(
            f"Many statistics on one histogram {verb} the pooled histogram. Test fewer "
            "distributions, or use differential privacy (epsilon)."
        )
    elif few_histograms(n, shares[0], statistics[0], resolution):
        run.warn_of_exposure(
            "With so few levels or records, the statistic may determine the pooled histogram. "
            "No protocol can avoid that; differential privacy (epsilon) protects records."
        )
    pairs = zip(shares, statistics, strict=True)
    return [_measured(n, *pair, resolution) for pair in pairs], None


def _open(
    question: Question, shares: Reals, run: Run
) -> Steps[tuple[list[Measured], Counts | None]]:
    counts = (yield from run.ask(Cells(question=question))).plain
    n = int(counts.sum())
    statistics = [float(tables.pearson(counts[None], max(n, 1) * row[None])) for row in shares]
    return [_measured(n, *pair, 0.0) for pair in zip(shares, statistics, strict=True)], counts


def _noisy(
    question: Question, shares: Reals, run: Run
) -> Steps[tuple[list[Measured], Counts | None]]:
    (noisy,), variance = yield from private.noisy_tables(question, run)

    def against(row: Reals) -> Measured:
        def model(drawn: Reals) -> private.Model:
            expected = drawn.sum(axis=-1, keepdims=True) * row
            return private.Model(expected, np.maximum(expected, 0))

        return private.bootstrapped(noisy, variance, model, len(row) - 1)

    measured = [against(row) for row in shares]
    return measured, measured[0].columns


def _measured(n: int, shares: Reals, statistic: float, tolerance: float) -> Measured:
    expected = n * shares[None]

    def draw(rng: np.random.Generator, count: int) -> Reals:
        return tables.pearson(rng.multinomial(n, shares, (count, 1)), expected)

    return Measured(
        rows=np.array([n]),
        columns=np.zeros(0, np.int64),
        n=n,
        dof=len(shares) - 1,
        statistic=float(statistic),
        tested=float(statistic),
        reference_dof=len(shares) - 1,
        tolerance=tolerance,
        null=montecarlo.Null(draw, len(shares)),
        expectation=expected,
    )
