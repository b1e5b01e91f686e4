"""A Table 1: the groups' sizes, a table for each categorical column, and sums for numeric ones.

Every table has one column for each group. Its rows are:

- for the table of the group variable alone, the sizes;
- for a categorical variable, the count of each level. Under `min_cell`, the count of missing
  values comes first;
- for a numeric variable, those that `table1_numbers` describes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.open_sum import OpenSummand
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import (
    CellSuppression,
    HiddenCells,
    least_open_count,
)
from fedchi2_flwr.releases.protections.suppressed.round_suppression import SuppressionRule
from fedchi2_flwr.releases.protections.suppressed.row_suppression import Opening, RowSuppression
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import SuppressibleSummand
from fedchi2_flwr.releases.protections.suppressed.table1_suppression import (
    SmallGroupSuppression,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal, split_by_lengths
from fedchi2_flwr.releases.summands import table1_numbers
from fedchi2_flwr.releases.summands.cells import POOLED_TABLE
from fedchi2_flwr.releases.summands.table1_numbers import ROWS_OF_SUMS, NumbersByGroup, rows_of_sums
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table
from fedchi2_flwr.text import listing

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.program import Program

_GROUPS = Template(
    "group-sizes",
    "the number of records in each group, and how many of them lack each value",
    brief="the groups' sizes",
)
_CHECKED_GROUPS = Template(
    "checked-group-sizes", "the number of records in each group", brief="the groups' sizes"
)
_COHORT = Template(
    "cohort-size",
    "the number of records, and how many of them lack each value",
    brief="the number of records",
)
_CHECKED_COHORT = Template("checked-cohort-size", "the number of records")
_CHECKED_CELLS = Template(
    "checked-cells",
    "each group's counts of levels and of missing values, with only a range for those from 1 to "
    "{largest} and for others that would give them away",
    brief="the pooled counts or ranges for them",
)
_MEANS = Template("means", "each group's count, mean and SD of {columns}", brief="means and SDs")
_SUPPRESSED_MEANS = Template(
    "checked-means",
    "each group's count, mean and SD of {columns}, given {least} records or more",
    brief="means and SDs",
)


class GroupSizes(Decoded, frozen=True):
    """The number of records in each group."""

    sizes: Counts
    # Whether some group is small. The sizes are then zero, as is all else in the Table 1.
    is_withheld: bool


class CountsByGroup(Decoded, frozen=True):
    """A categorical column's table."""

    # Levels × groups. If it was checked, a row of missing values comes first.
    counts: Counts
    # If it was checked, the cells that are hidden. Their counts are zero.
    hidden: HiddenCells | None = None

    def bounds(self, sizes: Counts, min_cell: int) -> Counts:
        """Return (1 + levels) × groups × (least, most), with the missing values first."""
        if self.hidden:
            return self.hidden.bounds(self.counts, sizes, min_cell)
        counts = _with_missing_row(self.counts, sizes)
        return np.stack([counts, counts], axis=-1)


Table1Value = GroupSizes | CountsByGroup | NumbersByGroup


class Table1Sums(OpenSummand, SuppressibleSummand):
    """The values of all tables. Each is the group variable alone, or a column against it."""

    opening: ClassVar[Opening] = "cells"

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if table[-1:] not in self.tables:
            raise InputError("a Table 1 needs the sizes of its groups")
        if (
            len(table) not in (1, 2)
            or question.is_stack(table)
            or question.variables[table[-1]].numeric
        ):
            raise InputError("a Table 1 takes columns of categories or numbers, against its groups")

    @override
    def permissions(self, question: Question) -> set[str]:
        # A group's size, less its total in a table, is its number of missing values.
        return {"count_excluded"}

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        sizes = _GROUPS() if self._has_groups(question) else _COHORT()
        facts = [sizes, POOLED_TABLE()]
        if names := self._numeric_names(question):
            facts.append(_MEANS(columns=names))
        return tuple(facts)

    @override
    def length(self, scope: Scope) -> int:
        return sum(block.cells for block in _blocks(scope))

    @override
    def values(self, scope: Scope, site: SiteCounts) -> Counts:
        parts = [_site_values(scope.question, table, site) for table in self.tables]
        return np.concatenate(parts, axis=None)

    @override
    def decode(self, total: Subtotal) -> list[Table1Value]:
        question = total.scope.question
        blocks = _blocks(total.scope)
        pieces = split_by_lengths(total.plain, [block.cells for block in blocks])
        decoded = []
        for table, block, piece in zip(self.tables, blocks, pieces, strict=True):
            values = piece.reshape(block.rows, block.columns)
            decoded.append(_typed_value(question, table, values))
        return decoded

    @override
    def reveals_suppressed(self, question: Question, min_cell: int) -> tuple[Notice, ...]:
        sizes = _CHECKED_GROUPS() if self._has_groups(question) else _CHECKED_COHORT()
        facts = [sizes, _CHECKED_CELLS(largest=least_open_count(min_cell) - 1)]
        if names := self._numeric_names(question):
            facts.append(_SUPPRESSED_MEANS(columns=names, least=min_cell))
        return tuple(facts)

    @override
    def withholds_rows(self, table: Table) -> bool:
        # The groups' sizes are opened whole or not at all.
        return len(table) > 1

    @override
    def rules(self, scope: Scope) -> list[SuppressionRule]:
        rules: list[SuppressionRule] = []
        for table, block in zip(self.tables, _blocks(scope), strict=True):
            if _is_numeric(scope.question, table):
                means = table1_numbers.rule_for(scope.question, table)
                rules.append(SmallGroupSuppression(means))
            elif _is_categorical(scope.question, table):
                cells = CellSuppression(block._replace(rows=1 + block.rows))
                rules.append(SmallGroupSuppression(cells))
            else:
                rules.append(SmallGroupSuppression(RowSuppression(block, self.opening)))
        return rules

    @override
    def values_to_check(self, scope: Scope, site: SiteCounts, min_cell: int) -> Counts:
        parts = []
        for table in self.tables:
            (group_sizes,) = site.stacks([table[-1:]])
            if _is_numeric(scope.question, table):
                values = table1_numbers.rows_to_check(site, table, min_cell)
            else:
                (values,) = site.stacks([table])
            if _is_categorical(scope.question, table):
                values = _with_missing_row(values[0], group_sizes.ravel())
            parts += [values, group_sizes]
        return np.concatenate(parts, axis=None)

    @override
    def sequel(self, scope: Scope, min_cell: int) -> "Program[Sequence[object]]":
        return table1_numbers.rounding(scope, min_cell)

    @override
    def may_have_sequel(self, scope: Scope) -> bool:
        return any(_is_numeric(scope.question, table) for table in self.tables)

    @override
    def needs_sequel(self, scope: Scope) -> bool:
        return self.may_have_sequel(scope) and bool(table1_numbers.groups_to_round(scope).any())

    @override
    def decode_suppressed(self, total: Subtotal) -> list[Table1Value]:
        scope = total.scope
        numbers = table1_numbers.decoded(total)
        decoded: list[Table1Value] = []
        for table, block, opened in zip(self.tables, scope.blocks, scope.suppressed, strict=True):
            values = opened.values.reshape(-1, block.columns)
            if _is_categorical(scope.question, table):
                decoded.append(CountsByGroup(values, HiddenCells.of(opened, block.columns)))
            elif _is_numeric(scope.question, table):
                decoded.append(next(numbers))
            else:
                decoded.append(GroupSizes(values[0], bool(opened.withheld[0, 0])))
        return decoded

    def _has_groups(self, question: Question) -> bool:
        return not all(question.variables[table[-1]].is_whole_cohort for table in self.tables)

    def _numeric_names(self, question: Question) -> str:
        numeric = (table[0] for table in self.tables if _is_numeric(question, table))
        return listing((question.variables[axis].name for axis in numeric), None)


def _is_numeric(question: Question, table: Table) -> bool:
    return question.variables[table[0]].numeric


def _is_categorical(question: Question, table: Table) -> bool:
    return len(table) == 2 and not _is_numeric(question, table)


def _with_missing_row(levels: Counts, sizes: Counts) -> Counts:
    return np.vstack([sizes - levels.sum(axis=0), levels])


def _blocks(scope: Scope) -> list[Block]:
    return [
        block._replace(rows=ROWS_OF_SUMS) if _is_numeric(scope.question, table) else block
        for table, block in zip(scope.tables, scope.blocks, strict=True)
    ]


def _site_values(question: Question, table: Table, site: SiteCounts) -> Counts:
    if _is_numeric(question, table):
        return rows_of_sums(site, table)
    (stack,) = site.stacks([table])
    return stack


def _typed_value(question: Question, table: Table, values: Counts) -> Table1Value:
    if len(table) == 1:
        return GroupSizes(values[0], is_withheld=False)
    return NumbersByGroup.of(values) if _is_numeric(question, table) else CountsByGroup(values)
