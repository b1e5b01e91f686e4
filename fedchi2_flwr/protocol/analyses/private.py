"""Measuring tables under differential privacy, with a null that includes the noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.protocol.analyses import methods
from fedchi2_flwr.protocol.analyses.inference import Measured
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.noise import Privacy
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.rounds.base import split_tables
from fedchi2_flwr.protocol.rounds.private import NoisyCells, NoisyMarginals, NoisyStableSketch
from fedchi2_flwr.stats import montecarlo
from fedchi2_flwr.stats.tables import Counts, Reals


class Model(NamedTuple):
    """The null hypothesis, fitted to noisy tables: one, or a stack."""

    centre: Reals  # what deviations are measured from; noise can make it negative
    expected: Reals  # counts that a table can be drawn from


def measure(method: str, question: Question, run: Run) -> Steps[list[Measured]]:
    if method == "paper":
        return (yield from _appendix_e(question, run))
    noisy, variance = yield from noisy_tables(question, run)
    dofs = [(table.shape[0] - 1) * (table.shape[1] - 1) for table in noisy]
    return [
        bootstrapped(t, variance, _independence, dof) for t, dof in zip(noisy, dofs, strict=True)
    ]


def noisy_tables(question: Question, run: Run) -> Steps[tuple[list[Reals], float]]:
    """Return the pooled tables with noise, and the noise's variance in each cell."""
    request = NoisyCells(question=question, privacy=_budget(run, share=1))
    total = yield from run.ask(request)
    variance = request.variance(total)
    run.warn(
        f"Every count carries noise with a standard deviation of {math.sqrt(variance):.3g}. The "
        "statistic is weighted for that, and is not Pearson's. Record counts are noisy too."
    )
    return split_tables(question, request.values(total)), variance


def bootstrapped(
    noisy: Reals, variance: float, fit: Callable[[Reals], Model], dof: int
) -> Measured:
    """Weight each cell by its whole variance, and refit the model to every simulated table."""

    def statistic(tables: Reals) -> Reals:
        centre, expected = fit(tables)
        values: Reals = ((tables - centre) ** 2 / (expected + variance)).sum(axis=(-2, -1))
        return values

    def draw(rng: np.random.Generator, count: int) -> Reals:
        shape = (count, *noisy.shape)
        counts = rng.poisson(fit(noisy).expected, shape)
        return statistic(counts + rng.normal(0, math.sqrt(variance), shape))

    observed = float(statistic(noisy))
    return Measured(
        rows=_rounded(noisy.sum(axis=1)),
        columns=_rounded(noisy.sum(axis=0)),
        n=max(round(noisy.sum()), 0),
        dof=dof,
        statistic=observed,
        tested=observed,
        reference_dof=dof,
        exact=False,
        noisy=True,
        null=montecarlo.Null(draw, noisy.size),
    )


def _independence(tables: Reals) -> Model:
    # Clipping the marginals at zero would move records from the real levels to empty ones. That
    # misfit would pass for an association, so the centre is left unclipped.
    rows, columns = tables.sum(axis=-1), tables.sum(axis=-2)
    n = np.maximum(rows.sum(axis=-1, keepdims=True), 1)

    def product(rows: Reals, columns: Reals) -> Reals:
        return np.asarray(rows[..., :, None] * (columns / n)[..., None, :])

    return Model(
        product(rows, columns), product(_nearest_counts(rows, n), _nearest_counts(columns, n))
    )


def _nearest_counts(values: Reals, total: Reals) -> Reals:
    """Project onto the non-negative vectors with this total, by lowering all values alike."""
    descending = -np.sort(-values, axis=-1)
    cuts = (descending.cumsum(axis=-1) - total) / np.arange(1, values.shape[-1] + 1)
    nearest: Reals = np.maximum(values - cuts.max(axis=-1, keepdims=True), 0)
    return nearest


def _appendix_e(question: Question, run: Run) -> Steps[list[Measured]]:
    # The appendix leaves the marginals exact. Here they get half of the budget.
    privacy, size = _budget(run, share=0.5), methods.encoding_size(run.study, "paper")
    first = NoisyMarginals(question=question, privacy=privacy)
    total = yield from run.ask(first)
    run.clients_learned(*first.reveals)
    rows, columns = np.split(
        np.maximum(_rounded(first.values(total)), 1), [question.blocks[0].rows]
    )
    # Noise makes the two grand totals differ, so the smaller side's largest level takes the rest.
    smaller = rows if rows.sum() < columns.sum() else columns
    smaller[smaller.argmax()] += abs(rows.sum() - columns.sum())
    request = NoisyStableSketch(
        question=question,
        marginals=np.concatenate([rows, columns]).astype("<i8").tobytes(),
        size=size,
        seed=run.seed,
        clients=total.clients,
        privacy=privacy,
        clip=run.study.clip or 2 * math.sqrt(question.cells / total.clients),
    )
    (encoding,) = request.encodings((yield from run.ask(request)))
    run.warn(
        "Method 'paper' follows Appendix E. Its statistic includes the noise and its p-value "
        "ignores that, so independent tables are rejected far too often. Use method 'auto'."
    )
    return [methods.estimated(rows, columns, encoding, run.study)]


def _budget(run: Run, share: float) -> Privacy:
    privacy = Privacy(
        epsilon=share * (run.study.epsilon or 0),
        delta=share * run.study.delta,
        clients=run.quorum.started,
        fewest=run.quorum.fewest,
        colluders=max(run.quorum.colluders, 1),
    )
    # Fail here, and not at every site, if OpenDP is missing.
    privacy.share(1)
    return privacy


def _rounded(values: Reals) -> Counts:
    return np.maximum(np.rint(values), 0).astype(np.int64)
