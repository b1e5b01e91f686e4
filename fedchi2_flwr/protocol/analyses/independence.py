"""Pearson's test of independence on one pooled table."""

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses import methods, private
from fedchi2_flwr.protocol.analyses.inference import Measured, result_fields
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.analyses.subject import marginal_of
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.stats import cellwise, tables
from fedchi2_flwr.stats.identifiability import few_tables
from fedchi2_flwr.stats.results import Chi2Result, Marginal
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import listing


def test(question: Question, run: Run) -> Steps[Chi2Result]:
    method = methods.choose_method(run.study, question)
    (measured,) = yield from measure(method, question, run)
    rows, columns = measured.rows, measured.columns
    if run.study.epsilon:
        block = question.blocks[0]
        marginals = marginal_of(question, block.x, rows), marginal_of(question, block.y, columns)
    else:
        marginals = checked_marginals(question, rows, columns, run)
    if not measured.dof:
        raise InputError("a test needs records, in at least two rows and two columns")
    inference, fields = result_fields(measured, run)
    if measured.tolerance and pins_down_cells(measured, run):
        run.warn_of_exposure(
            "The table has so few cells, or so regular a pattern, that its marginals and the "
            "statistic may determine the pooled cells (for 2×2, up to a sign). No protocol can "
            "avoid that. A coarser `resolution` helps a little; `epsilon` protects each record."
        )
    sizes = {"sketch": measured.reference_dof, "paper": methods.encoding_size(run.study, method)}
    details = None
    if measured.table is not None:
        details = cellwise.describe(measured.table, run.study.correction, run.rng)
    return Chi2Result(
        method=method,
        cramers_v=None
        if run.study.epsilon
        else tables.cramers_v(inference.uncorrected, measured.n, rows, columns),
        encoding_size=sizes.get(method),
        marginals=marginals,
        table=details,
        **fields,
        **run.notes(),
    )


def measure(method: str, question: Question, run: Run) -> Steps[list[Measured]]:
    rounds = private.measure if run.study.epsilon else methods.measure
    return rounds(method, question, run)


def checked_marginals(
    question: Question, rows: Counts, columns: Counts, run: Run
) -> tuple[Marginal, Marginal]:
    """Refuse a table that cannot be tested, and note its empty and single-record levels."""
    block = question.blocks[0]
    marginals = marginal_of(question, block.x, rows), marginal_of(question, block.y, columns)
    for marginal, totals, side in zip(marginals, (rows, columns), ("row", "column"), strict=True):
        name = repr(marginal.name) if marginal.name else f"the {side} variable"
        if len(marginal.levels) < 2:
            raise InputError(
                f"a test needs at least two rows and two columns, but {name} has "
                f"{len(marginal.levels)} level(s) with records"
            )
        if empty := len(totals) - len(marginal.levels):
            run.warn(f"Dropped {empty} level(s) of {name} that no counted record has.")
        warn_about_lone_records(marginal, name, run)
    warn_if_dropouts_show_levels(not (rows.all() and columns.all()), run)
    return marginals


def warn_about_lone_records(marginal: Marginal, name: str, run: Run) -> None:
    lone = [level for level, n in zip(marginal.levels, marginal.totals, strict=True) if n == 1]
    if lone:
        run.warn_of_exposure(
            f"In {name}, only one record has {listing(lone, 3)}. The marginals show that it "
            "exists, and the statistic can narrow down its other value. Merge rare levels with "
            "aliases, or use differential privacy (epsilon)."
        )


def warn_if_dropouts_show_levels(empty_levels: bool, run: Run) -> None:
    if empty_levels and run.discovered and run.totals[1].clients < run.totals[0].clients:
        run.warn_of_exposure(
            "Clients left after the levels were discovered, so the server can guess that the "
            "levels without records were theirs. Declared levels avoid that."
        )


def pins_down_cells(measured: Measured, run: Run) -> bool:
    return few_tables(measured.rows, measured.columns, measured.statistic, run.study.resolution)
