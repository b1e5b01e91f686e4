"""What an analysis has once the rounds are over."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.release import Opened
from fedchi2_flwr.results.finding import Marginal
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import as_written
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.study_wide import StudyWideSettings

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """The opened totals from which one analysis concludes, and the warnings that it collects."""

    common: StudyWideSettings
    # Analyses can share a release, so this may cover the tables of others too.
    opened: Opened
    # The analysis's own tables.
    tables: tuple[Table, ...]
    # For simulated p-values. A seed repeats them only if the draws come in the same order.
    rng: np.random.Generator
    # How many sites took part in discovering the levels.
    discoverers: int = 0
    # Whether a table of the analysis is both a row of the study's Table 1 and a test of its own.
    repeats_table1: bool = False
    # The rows of a Table 1 that are withheld whole if they hide a count, for another test's sake.
    rows_totalled_again: frozenset[Table] = frozenset()
    notices: list[Notice] = field(default_factory=list)
    # The same for each other release of the analysis. They all share the list of notices.
    further: tuple["FinishedRun", ...] = ()

    @property
    def all_tables(self) -> tuple[Table, ...]:
        """The analysis's own tables, in this release and the further ones."""
        return tuple(table for run in (self, *self.further) for table in run.tables)

    @property
    def question(self) -> Question:
        """What the sites counted: the variables, with their levels, and the tables."""
        return self.opened.scope.question

    @property
    def largest_hidden_count(self) -> int:
        """Under `min_cell`, the counts to hide run from 1 to this."""
        return (self.common.protection.min_cell or 0) - 1

    def holds(self, kind: type) -> bool:
        """Say whether the release decoded into values of this type."""
        return self.opened.holds(kind)

    def value(self, kind: type[T], table: Table | None = None) -> T:
        """Return the decoded value of one table: unless it is named, the analysis's first."""
        (value,) = self.opened.values(kind, [self.tables[0] if table is None else table])
        return value

    def values(self, kind: type[T]) -> list[T]:
        """Return the decoded value of each of the analysis's own tables."""
        return self.opened.values(kind, self.tables)

    def warn(self, notice: Notice) -> None:
        """Add a warning to those that the result will carry."""
        self.notices.append(notice)

    def names(self, table: Table) -> list[str]:
        """Return the columns of a table, with any strata first. An array has none."""
        return [self.question.variables[axis].name for axis in table]

    def bare_marginals(self) -> tuple[Marginal, ...]:
        """Only name the columns of the analysis's first table, whose totals are withheld."""
        names = self.names(self.tables[0])[-2:]
        return tuple(Marginal(name=name, levels=(), totals=()) for name in names)

    def marginals(self, *totals: Counts, table: Table | None = None) -> tuple[Marginal, ...]:
        """Label a table's row totals and, if given, its column totals. Empty levels are dropped.

        The table is the analysis's first, unless it is named. An array has no variables, so its
        levels are labelled by position.
        """
        # Any axes before the last two are strata.
        axes = (table or self.tables[0])[-2:]
        if not axes:
            return tuple(_marginal("", map(str, range(len(side))), side) for side in totals)
        variables = [self.question.variables[axis] for axis in axes]
        return tuple(
            _marginal(variable.name, variable.labels, side)
            for variable, side in zip(variables, totals, strict=False)
        )


def _marginal(name: str, labels: Iterable[str], totals: Counts) -> Marginal:
    return Marginal(
        name=name,
        levels=tuple(
            as_written(label) for label, total in zip(labels, totals, strict=True) if total
        ),
        totals=tuple(totals[totals > 0].tolist()),
    )
