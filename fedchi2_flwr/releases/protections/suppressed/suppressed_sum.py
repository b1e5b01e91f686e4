"""The protections under `min_cell`. Everything is sealed until the keepers have checked it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from typing_extensions import override

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Protection, Summand
from fedchi2_flwr.releases.protections.suppressed.round_suppression import SuppressionRule
from fedchi2_flwr.releases.protections.suppressed.row_suppression import (
    SMALL_TABLE_DOF,
    Opening,
    RowSuppression,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal
from fedchi2_flwr.secagg.squaring import Form
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.program import Program

WITHHELD_ROWS = Template(
    "withheld-rows",
    "which rows are withheld to hide counts from 1 to {largest}",
    brief="which rows are withheld",
)


class SuppressibleSummand(Summand):
    """A summand that can do with what is left of its tables once small counts are withheld.

    Unless it says otherwise, sites upload the cells of its tables, and `RowSuppression` applies.
    """

    # What the keepers open of each table after their check.
    opening: ClassVar[Opening]

    def reveals_suppressed(self, question: Question, min_cell: int) -> tuple[Notice, ...]:
        """Say what the server learns under suppression, `WITHHELD_ROWS` included."""
        raise NotImplementedError

    def decode_suppressed(self, total: Subtotal) -> Sequence[object]:
        """Turn `total.scope.suppressed` into one typed value for each table."""
        raise NotImplementedError

    def rules(self, scope: Scope) -> list[SuppressionRule]:
        """Return the rule for each table."""
        rules: list[SuppressionRule] = []
        for table, block in zip(scope.tables, scope.blocks, strict=True):
            # Only rows can be withheld, so the levels of a single variable become rows.
            is_histogram = len(scope.question.shape_of(table)) == 1
            shape = Block(1, block.columns, 1) if is_histogram else block
            rules.append(RowSuppression(shape, self.opening))
        return rules

    def values_to_check(self, scope: Scope, site: SiteCounts, min_cell: int) -> Counts:
        """Return one site's values, as a flat array that fills the block of each rule in turn."""
        return np.concatenate(site.stacks(self.tables), axis=None)

    def withholds_rows(self, table: Table) -> bool:
        """Say whether some rows of a table of named variables can be withheld and others not."""
        return bool(table)

    def may_have_sequel(self, scope: Scope) -> bool:
        """Say whether the check can call for a `sequel`, so that sites must upload its sum."""
        return False

    def needs_sequel(self, scope: Scope) -> bool:
        """Say whether the flags in `scope.suppressed` do call for it."""
        return False

    def sequel(self, scope: Scope, min_cell: int) -> "Program[Sequence[object]]":
        """Start the program that follows the check. What it ends with is the total's `outcome`.

        It has one sum, which does not depend on `scope.suppressed`. If it is needed, it then has
        `secagg.sequel.STAGES` stages, and otherwise none.
        """
        raise NotImplementedError


class SuppressibleStatistic(SuppressibleSummand):
    """A sealed statistic that can be taken of the tables that suppression leaves."""

    def form_suppressed(self, scope: Scope) -> Form:
        """Derive the sums of squares of the sealed cells to open, from `scope.suppressed`."""
        raise NotImplementedError


class Suppressed(Protection, frozen=True):
    """Seal all values, and open those that pass the check for counts from 1 to `min_cell` - 1."""

    summand: SuppressibleSummand
    min_cell: int

    def rules(self, scope: Scope) -> list[SuppressionRule]:
        """Return what the keepers check of each table."""
        return self.summand.rules(scope)

    @override
    def layout(self, scope: Scope) -> Layout:
        return Layout(plain=0, sealed=sum(rule.block.cells for rule in self.rules(scope)))

    @override
    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        values = self.summand.values_to_check(scope, site, self.min_cell)
        return Vectors.of(plain=np.zeros(0, np.int64), sealed=values)

    @override
    def decode(self, total: Subtotal) -> Sequence[object]:
        return self.summand.decode_suppressed(total)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return self.summand.reveals_suppressed(question, self.min_cell)

    @override
    def permissions(self, question: Question) -> set[str]:
        permissions = self.summand.permissions(question)
        if any(len(table) > 2 for table in self.summand.tables):
            # A table without the strata would give away the sum of those that are withheld.
            return permissions | {"subgroups"}
        return permissions

    @override
    def withholds_rows(self, table: Table) -> bool:
        return self.summand.withholds_rows(table)

    @override
    def checks_every_cell(self, question: Question, table: Table) -> bool | None:
        if question.block(table).dof <= SMALL_TABLE_DOF:
            return None
        return self.summand.opening == "cells"


class SuppressedAndSealed(Suppressed, frozen=True):
    """Check the cells as `Suppressed` does, keep them sealed, and open a statistic of them."""

    opens_squares: ClassVar[bool] = True

    summand: SuppressibleStatistic

    @override
    def form(self, scope: Scope, plain: Counts) -> Form:
        return self.summand.form_suppressed(scope)
