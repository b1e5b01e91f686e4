"""A Table 1 in which one record's influence is bounded, so that noise can hide it.

Each table is one column against the groups. Its rows are the count of each level or, for numbers,
the sums of their three `range_terms`. A last row counts the records of the group that have neither.

One record is in at most one group. In each table it then adds 1 to one count, or else terms whose
length is at most 1. So adding or removing it moves m tables by at most √m, as for any m tables of
counts. The groups' sizes need no table of their own, since each table adds up to them.
"""

from typing import ClassVar

import numpy as np
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.protections.noisy.noisy_counts import CountSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.stats import range_terms
from fedchi2_flwr.stats.means import LARGEST
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import CompleteRecords, Question, SiteCounts, Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

_TERMS = len(range_terms.TO_MOMENTS)

_NOISY_GROUPS = Template(
    "noisy-groups",
    "each group's counts with noise added, those of missing values included",
    brief="counts with noise",
)
_NOISY_MEANS = Template(
    "noisy-means",
    "each group's mean and SD of {columns} with noise added",
    brief="means and SDs with noise",
)


class BoundedTable1(CountSummand):
    """The counts and the sums of terms of each column, by group."""

    counts_per_record: ClassVar[int] = 1
    unit: ClassVar[int] = range_terms.UNIT

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(table) != 2 or question.is_stack(table) or question.variables[table[1]].numeric:
            raise InputError("a Table 1 takes columns of categories or numbers, against its groups")
        variable = question.variables[table[0]]
        if variable.numeric and max(map(abs, range_of(variable))) > LARGEST:
            raise InputError(
                f"the range of {variable.name!r} must lie within ±{LARGEST:.0e}; use a larger "
                "unit, with a `formula` that divides the column"
            )

    @override
    def permissions(self, question: Question) -> set[str]:
        return {"count_excluded"}

    @override
    def reveals_with_noise(self, question: Question) -> tuple[Notice, ...]:
        described = dict.fromkeys(table[0] for table in self.tables)
        variables = (question.variables[axis] for axis in described)
        if names := [variable.name for variable in variables if variable.numeric]:
            return _NOISY_GROUPS(), _NOISY_MEANS(columns=listing(names, None))
        return (_NOISY_GROUPS(),)

    @override
    def shapes(self, scope: Scope) -> list[tuple[int, ...]]:
        shapes: list[tuple[int, ...]] = []
        for table, block in zip(self.tables, scope.blocks, strict=True):
            rows = _TERMS if scope.question.variables[table[0]].numeric else block.rows
            shapes.append((1, rows + 1, block.columns))
        return shapes

    @override
    def values(self, scope: Scope, site: SiteCounts) -> Counts:
        groupings = {table[1] for table in self.tables}
        sizes = {axis: _group_sizes(scope.question, axis, site) for axis in groupings}
        parts = []
        for table, stack in zip(self.tables, site.stacks(self.tables), strict=True):
            # A numeric column has a single level, which counts all its numbers.
            counts = stack[0]
            if scope.question.variables[table[0]].numeric:
                parts.append(_sums_of_terms(scope.question, table, site.complete(table)))
            else:
                parts.append(self.unit * counts)
            missing = sizes[table[1]] - counts.sum(axis=0)
            parts.append(self.unit * missing)
        return np.concatenate(parts, axis=None)


def range_of(variable: Variable) -> tuple[float, float]:
    """Return a numeric variable's range. Without one, no noise could hide a record."""
    if variable.range is None:
        raise InputError(f"with epsilon, the numbers in {variable.name!r} need a range")
    return variable.range


def _group_sizes(question: Question, axis: int, site: SiteCounts) -> Counts:
    records = site.complete([axis])
    sizes = np.zeros(question.variables[axis].size, np.int64)
    np.add.at(sizes, records.values[axis], records.weights)
    return sizes


def _sums_of_terms(question: Question, table: Table, records: CompleteRecords) -> Counts:
    """Return terms × groups. A site has under 2^40 records, so no sum overflows."""
    numeric, grouping = table
    terms = range_terms.terms(records.values[numeric], *range_of(question.variables[numeric]))
    sums = np.zeros((_TERMS, question.variables[grouping].size), np.int64)
    for row, term in zip(sums, terms, strict=True):
        np.add.at(row, records.values[grouping], term * records.weights)
    return sums
