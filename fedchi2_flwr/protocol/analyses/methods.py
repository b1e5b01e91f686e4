"""The rounds of each method, for any number of tables at once."""

import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.inference import Measured
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.rounds.base import MARGINALS, each_table, split_marginals, split_tables
from fedchi2_flwr.protocol.rounds.cells import Cells, Marginals, SealedCells
from fedchi2_flwr.protocol.rounds.encodings import STALE_MARGINALS, SealedSketch, StableSketch
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats import accuracy, montecarlo, stable, tables
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom

_UNVERIFIED = "The known marginals could not be checked. If they are wrong, so is the p-value."


def choose_method(study: Study, question: Question) -> str:
    """Resolve "auto": "exact" while each table's upload fits the budget, else "sketch"."""
    if study.method != "auto":
        return study.method
    if study.epsilon:
        return "table"
    upload = max(16 * b.rows * b.columns + 8 * (b.rows + b.columns) for b in question.blocks)
    return "exact" if upload <= study.upload_budget else "sketch"


def measure(method: str, question: Question, run: Run) -> Steps[list[Measured]]:
    rounds = {"exact": _exact, "table": _table, "sketch": _sketch, "paper": _paper}[method]
    return rounds(question, run)


def encoding_size(study: Study, method: str) -> int:
    if study.error is None:
        return study.encoding_size
    return accuracy.encoding_size_for(method, study.error, study.confidence)


def _exact(question: Question, run: Run) -> Steps[list[Measured]]:
    resolution = run.study.resolution
    request = SealedCells(question=question, resolution=resolution)
    total = yield from run.ask(request)
    marginals = each_table(split_marginals(question, total.plain))
    return [
        _pearson(rows, columns, statistic, tolerance=resolution)
        for (rows, columns), statistic in zip(marginals, request.statistics(total), strict=True)
    ]


def _table(question: Question, run: Run) -> Steps[list[Measured]]:
    request = Cells(question=question)
    total = yield from run.ask(request)
    measured = []
    for table in split_tables(question, total.plain):
        kept, statistic = tables.without_empty_levels(table), 0.0
        if kept.size:
            expected = tables.expected_counts(kept.sum(axis=1), kept.sum(axis=0))
            statistic = float(tables.pearson(kept, expected))
        measured.append(_pearson(table.sum(axis=1), table.sum(axis=0), statistic, table=kept))
    return measured


def _sketch(question: Question, run: Run) -> Steps[list[Measured]]:
    study, size = run.study, encoding_size(run.study, "sketch")
    marginals, clients = yield from _marginal_round(
        Marginals(question=question, purpose="sketch"), run
    )
    request = SealedSketch(
        question=question,
        marginals=marginals,
        size=size,
        seed=run.seed,
        clients=clients,
        resolution=study.resolution,
        verify=study.marginals is not None,
    )
    total = yield from run.ask(request)
    values = zip(
        request.table_marginals(),
        request.records(total.plain),
        request.tested_values(total),
        strict=True,
    )
    measured = [_sketched(*m, int(n), float(tested), size, run) for m, n, tested in values]
    if total.clients < clients:
        _warn_about_sketch_dropouts(clients, total.clients, run)
    elif any(table.n != table.rows.sum() for table in measured):
        raise InputError(STALE_MARGINALS)
    return measured


def _paper(question: Question, run: Run) -> Steps[list[Measured]]:
    size = encoding_size(run.study, "paper")
    marginals, clients = yield from _marginal_round(
        Marginals(question=question, purpose="paper"), run
    )
    request = StableSketch(
        question=question, marginals=marginals, size=size, seed=run.seed, clients=clients
    )
    total = yield from run.ask(request)
    run.warn(
        "Method 'paper' is Algorithm 2 as printed. Its p-value ignores the sketch's noise and "
        "any dropout, and rejects independent tables far too often. Use 'exact' or 'sketch'."
    )
    run.warn_of_exposure(
        "The server can often rebuild the pooled table from this sketch, and always once the "
        "encoding size reaches the degrees of freedom. Methods 'exact' and 'sketch' hide it."
    )
    if run.study.marginals:
        run.warn(_UNVERIFIED)
    if total.clients < clients:
        run.warn_of_exposure(
            f"{clients - total.clients} client(s) left between the rounds. With the table rebuilt, "
            "the server gets their joint marginals by subtraction. Method 'exact' avoids that."
        )
    pairs = zip(request.table_marginals(), request.encodings(total), strict=True)
    return [estimated(*marginals, encoding, run.study) for marginals, encoding in pairs]


def _marginal_round(request: Marginals, run: Run) -> Steps[tuple[bytes, int]]:
    """Return the pooled marginals, and how many clients they cover."""
    run.clients_learned(MARGINALS)
    if run.study.marginals:
        rows, columns = run.study.marginals
        block = request.question.blocks[0]
        if (1, len(rows), len(columns)) != block.shape or len(request.question.blocks) > 1:
            raise InputError(
                f"known marginals need one table, with {block.rows} row totals and "
                f"{block.columns} column totals"
            )
        return np.array([*rows, *columns], "<i8").tobytes(), run.quorum.started
    total = yield from run.ask(request)
    return total.plain.astype("<i8").tobytes(), total.clients


def _pearson(
    rows: Counts,
    columns: Counts,
    statistic: float,
    tolerance: float = 0.0,
    table: Counts | None = None,
) -> Measured:
    def draw(rng: np.random.Generator, count: int) -> Reals:
        r, c = rows[rows > 0], columns[columns > 0]
        drawn = montecarlo.null_tables(r, c, rng, count)
        return tables.pearson(drawn, tables.expected_counts(r, c))

    dof = degrees_of_freedom(rows, columns)
    return Measured(
        rows=rows,
        columns=columns,
        n=int(rows.sum()),
        dof=dof,
        statistic=float(statistic),
        tested=float(statistic),
        reference_dof=dof,
        tolerance=tolerance,
        null=montecarlo.null_given(rows, columns, draw),
        table=table,
    )


def _sketched(
    rows: Counts, columns: Counts, n: int, tested: float, size: int, run: Run
) -> Measured:
    def draw(rng: np.random.Generator, count: int) -> Reals:
        r, c = rows[rows > 0], columns[columns > 0]
        drawn = montecarlo.null_tables(r, c, rng, count)
        if n < r.sum():
            # The finishers' marginals stay hidden, so the null loses records at random.
            drawn = rng.binomial(drawn, n / r.sum())
        squares = np.square(sketch(drawn, r, c, size, run.seed)).sum(axis=1)
        values: Reals = squares / np.maximum(drawn.sum(axis=(1, 2)), 1)
        return values

    dof = degrees_of_freedom(rows, columns) if n else 0
    size = max(min(size, dof), 1)
    estimate, confidence = tested * dof / size, run.study.confidence
    return Measured(
        rows=rows,
        columns=columns,
        n=n,
        dof=dof,
        statistic=estimate,
        tested=tested,
        reference_dof=size,
        exact=size == dof and n == rows.sum(),
        tolerance=run.study.resolution * size / max(dof, 1),
        interval=accuracy.sketch_interval(estimate, size, dof, confidence) if size < dof else None,
        null=montecarlo.null_given(rows, columns, draw),
    )


def estimated(rows: Counts, columns: Counts, encoding: Reals, study: Study) -> Measured:
    estimate, dof = stable.geometric_mean(encoding), degrees_of_freedom(rows, columns)
    return Measured(
        rows=rows,
        columns=columns,
        n=int(rows.sum()),
        dof=dof,
        statistic=estimate,
        tested=estimate,
        reference_dof=dof,
        exact=False,
        interval=accuracy.paper_interval(estimate, len(encoding), study.confidence),
    )


def _warn_about_sketch_dropouts(before: int, after: int, run: Run) -> None:
    run.warn(
        "Clients left after the marginals were fixed, so the statistic is approximate, and any "
        "interval covers the sketch's noise only. If they were large and unlike the rest in both "
        "variables, the p-value can be far too small. Method 'exact' has no such error."
    )
    if run.study.marginals:
        run.warn(_UNVERIFIED)
    who = "One client" if before - after == 1 else f"{before - after} clients"
    run.warn_of_exposure(
        f"{who} left between the rounds. The server can work out the number of records that "
        "left and, if the table is small, their marginals too. Method 'exact' avoids that."
    )
