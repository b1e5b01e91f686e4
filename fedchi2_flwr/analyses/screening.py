"""Many tests of independence from the same rounds, with the error rate kept.

A screening tests each feature against a label or, without a label, all pairs of features. A feature
is a column or a term of a vocabulary. All terms of one vocabulary share a table, with a layer for
each, so there can be more tests than tables.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, ClassVar, Self

from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.analyses.independence import TEST
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import batch, cautions, methods, suppressed_tables
from fedchi2_flwr.inference.batch_pvalues import EFFORT
from fedchi2_flwr.inference.contrasts import Contrast
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.two_way import Pearson, TwoWay
from fedchi2_flwr.limits import MAX_COLUMNS_IN_PAIRS
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder, check_column_count
from fedchi2_flwr.planning.shared_settings import Adjust, Columns, Measuring, PValues, Shape, Y
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.results.finding import Finding, Wording
from fedchi2_flwr.results.kinds import BatchResult
from fedchi2_flwr.stats import cellwise
from fedchi2_flwr.stats.effects import Effect
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Section, Setting

_TABLES_DETERMINED = Template(
    "tables-determined",
    "{count:,} of the {tables:,} tables have so few cells, or so regular a pattern, that their "
    "marginals and statistic may determine the pooled cells. No protocol can avoid that; "
    "differential privacy (epsilon) protects records.",
    exposure=True,
    brief="On small tables, these may determine the cells.",
)
_LONE_RECORDS = Template(
    "lone-records",
    "{count:,} table(s) have a level that only one record has. Together, the statistics can "
    "narrow down that record's other values. Merge or leave out rare levels.",
    exposure=True,
    brief="Some levels have only one record.",
)


class Screening(Analysis, frozen=True):
    """Test all pairs of columns, or with -y each column against one, and control the error rate."""

    name: ClassVar[str] = "screen"
    asked_as: ClassVar[str] = "screen"
    command: ClassVar[str] = "screen"
    takes_epsilon: ClassVar[bool] = True
    takes_min_cell: ClassVar[bool] = True
    wording: ClassVar[Wording] = Wording("χ² screening", test=TEST)

    y: Y = None
    columns: Columns = ()
    text: Annotated[
        str | None,
        Setting(
            Section.COUNTING,
            "A column of text, to test for the presence of each term.",
        ),
    ] = None
    vocabulary: Annotated[
        tuple[str, ...],
        Setting(
            Section.COUNTING,
            "The terms: a file with one on each line or, in Python and study files, a list.",
            option=Path,
            keyword="Sequence[str] | PathLike[str]",
        ),
    ] = ()
    shape: Shape = None
    same_totals: Annotated[
        bool,
        Setting(
            Section.COUNTING,
            "All tables of a site's array have the same column totals, which it then sends once.",
            option=False,
            in_run_config=False,
            stray="ignored",
        ),
    ] = False
    measuring: Measuring = Measuring()
    pvalues: PValues = PValues()
    adjust: Adjust = None
    contrast: Contrast = Contrast()

    def __post_init__(self) -> None:
        methods.check(self.measuring, self.pvalues)
        if bool(self.text) != bool(self.vocabulary):
            raise InputError("text and vocabulary go together")

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return self.measuring.method != "paper"

    @override
    def with_default_columns(self, available: Callable[[str | None], tuple[str, ...]]) -> Self:
        if self.columns or self.text:
            return self
        return structs.replace(self, columns=available(self.y))

    @override
    def release(self, builder: PlanBuilder) -> Release:
        if builder.is_private and self.measuring.method == "paper":
            raise InputError("method 'paper' takes epsilon only for a single test")
        return methods.release_for(self.tables(builder), self.measuring, self.pvalues, builder)

    def tables(self, builder: PlanBuilder) -> tuple[Table, ...]:
        """Return the tables to test, or the sites' own stack of arrays."""
        if self.shape is not None:
            builder.same_totals = self.same_totals
            names_columns = bool(self.y or self.columns or self.text)
            return (builder.array(self.shape, 3, names_columns),)
        check_column_count(len(self.columns))
        features = [builder.text(self.text, self.vocabulary)] if self.text else []
        features += [builder.column(name, may_be_text=True) for name in self.columns]
        if len(set(features)) < len(features):
            raise InputError("the study must name different columns, but names one twice")
        if self.y and features:
            return tuple((feature, builder.column(self.y)) for feature in features)
        if self.text or len(features) < 2:
            raise InputError("name the columns, and with y the label to test them against")
        if len(features) > MAX_COLUMNS_IN_PAIRS:
            raise InputError(
                f"all pairs are screened for at most {MAX_COLUMNS_IN_PAIRS} columns, and there are "
                f"{len(features):,}; name a label with y, or fewer columns with `columns`"
            )
        return tuple(combinations(features, 2))

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        if self.contrast == Contrast():
            return
        for table in tables:
            self.contrast.check(question, table)

    @override
    def conclude(self, run: FinishedRun) -> BatchResult:
        return self.tested(run, self.pvalues, EFFORT)

    def tested(self, run: FinishedRun, rules: PValues, effort: int) -> BatchResult:
        """Test every layer of every table. `effort` limits the simulation of p-values unasked."""
        method, measured, encoding_size = methods.measure(self.measuring, run)
        if not run.opened.release.budget:
            _warn_of_exposures(measured, run)
        suppressed_tables.warn_of_batch(measured, run)

        # Like `measured`, these have one entry for each layer.
        names: list[str] = []
        tables: list[Table] = []
        for table in run.tables:
            names += self._layer_names(run.question, table)
            tables += [table] * run.question.block(table).layers
        named = list(zip(names, measured, strict=True))
        result = batch.batch_result(self.name, method, named, rules, self.adjust, run, effort)
        tests = tuple(
            self._described(run, test, layer, table)
            for test, layer, table in zip(result.tests, measured, tables, strict=True)
        )
        return replace(result, tests=tests, encoding_size=encoding_size)

    def _described(
        self, run: FinishedRun, test: Finding, measured: TwoWay, table: Table
    ) -> Finding:
        """Add to a test whatever was opened of its table: marginals, cells and effects."""
        details = None
        if isinstance(measured, Pearson) and measured.counts is not None and measured.n:
            details = cellwise.with_residuals(measured.counts)
        if isinstance(measured, suppressed_tables.Merged):
            details = suppressed_tables.details(measured, details)
        # Sealed, a vocabulary's thousands of rows would do little but repeat the label's totals.
        if details is None and run.question.is_stack(table):
            return test
        effects: tuple[Effect, ...] = ()
        if self.y and not self.text:
            effects = self.contrast.crude(run, table, measured, self.measuring.confidence)
        marginals = suppressed_tables.marginals_of(measured, run, table)
        return replace(test, marginals=marginals, table=details, effects=effects)

    def row_name(self, x: str, y: str) -> str:
        """Return what the result calls the test of two columns."""
        return f"{x} × {y}"

    def _layer_names(self, question: Question, table: Table) -> Sequence[str]:
        if not table:
            # The layers of the sites' own array have only their positions.
            return [str(place) for place in range(question.block(table).layers)]
        x, y = (question.variables[axis] for axis in table)
        return x.vocabulary or [self.row_name(x.name, y.name)]


def _warn_of_exposures(tables: Sequence[TwoWay], run: FinishedRun) -> None:
    determined = sum(map(cautions.pins_down_cells, tables))
    if determined:
        run.warn(_TABLES_DETERMINED(count=determined, tables=len(tables)))
    with_lone_record = sum(
        (table.rows == 1).any() or (table.columns == 1).any() for table in tables
    )
    if with_lone_record:
        run.warn(_LONE_RECORDS(count=with_lone_record))
    # A withheld row has a total of 0 without being empty.
    unmerged = [table for table in tables if not isinstance(table, suppressed_tables.Merged)]
    all_levels_held = all(table.rows.all() and table.columns.all() for table in unmerged)
    cautions.warn_if_dropouts_show_levels(not all_levels_held, run)
