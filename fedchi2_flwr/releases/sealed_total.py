"""The number of all records under `min_cell`, where it is a count like any other.

It leaves the checks on the data, which are opened at once, and ends the sealed values instead. The
keepers check it with the tables, in the same exchanges, by the rule in `total_suppression`.

Layout
------
=========  =================================================================================
Value      Content
=========  =================================================================================
0          1 if the site withholds its number of records, and otherwise 0
1          The number of records in the subgroup, with those that lack a value; 0 if withheld
from 2     The column totals of each compared table. A histogram has just its total.
=========  =================================================================================

Every table is compared, in the order of the releases, except the rows of a Table 1 and the tests
that repeat one. A Table 1 guards what its rows leave out, so only its groups' sizes are compared.

A plan with a model has no such total. The model's records, with those that it left out, add up to
it, so the model makes the same comparison with all the `record_sets` of its study.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fedchi2_flwr.releases import assurances, repeated_rows
from fedchi2_flwr.releases.catalog import (
    SealedCurves,
    SealedModel,
    SealedQuantiles,
    SuppressedTable1,
)
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.suppressed.total_suppression import (
    OpenedTotal,
    TotalSuppression,
    opened_totals,
)
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.scope import RecordSet, SetKind, SuppressedBlock
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataReport
from fedchi2_flwr.study.question import Question, SiteCounts, Table

_DECLINES, _RECORDS = range(2)


class _Compared(NamedTuple):
    """A table that the total is compared with."""

    table: Table
    # Its levels are withheld as rows are, so it counts as a single column.
    is_histogram: bool


class SealedTotal:
    """What a site adds for the number of all records, and the `rule` by which it is opened."""

    def __init__(self, question: Question, releases: Sequence[Release]) -> None:
        self._compared = _compared_tables(releases)
        columns = tuple(
            1 if is_histogram else question.block(table).columns
            for table, is_histogram in self._compared
        )
        self.rule = TotalSuppression(totals=1, columns=columns)

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """Return the total of a plan under `min_cell` that asks for one, if it can be guarded.

        Most programs, and a table with strata, can open the number of just some of their records,
        which the rule does not know. An honest study with either asks for no total.
        """
        if not assurances.checks_total(plan):
            return None
        return cls(plan.question, plan.releases)

    @property
    def size(self) -> int:
        """How many sealed values it takes."""
        return self.rule.block.cells

    def contribute(self, report: DataReport | None, site: SiteCounts) -> Vectors:
        """Return a site's values. `report` is None at a site that supplies ready counts."""
        parts: list[Counts] = [np.array([0, report.records] if report else [1, 0])]
        for table, is_histogram in self._compared:
            (stack,) = site.stacks([table])
            # Several layers are the terms of a vocabulary, which all count the same documents.
            column_totals = stack[0].sum(axis=0)
            parts.append(column_totals.sum(keepdims=True) if is_histogram else column_totals)
        return Vectors.of(plain=np.zeros(0, np.int64), sealed=np.concatenate(parts))

    def withhold(self, sealed: Words) -> None:
        """Take the site's number of records out of its `sealed` values, in place."""
        low_words = sealed[0, -self.size :]
        low_words[_DECLINES] = 1
        low_words[_RECORDS] = 0

    def opened(self, block: SuppressedBlock) -> OpenedTotal:
        """Read what the keepers opened by the `rule`."""
        (total,) = opened_totals(block)
        return total


def record_sets(plan: Plan) -> tuple[RecordSet, ...]:
    """Return the records behind each n that a plan under `min_cell` can open."""
    repeats = repeated_rows.repeated_tables(plan.releases)
    variables = plan.question.variables
    sets = []
    for release in plan.releases:
        if isinstance(release, SealedModel):
            model = release.model
            sets.append(RecordSet(SetKind.MODEL, tuple(sorted(model.places)), model))
        elif isinstance(release, SealedCurves):
            sets.append(RecordSet(SetKind.CURVES, release.follow_up.places))
        elif isinstance(release, SuppressedTable1 | SealedQuantiles):
            for table in release.tables:
                sets.append(RecordSet(SetKind.ROW if len(table) > 1 else SetKind.GROUPS, table))
        else:
            for table in release.tables:
                if table in repeats and release not in plan.programs:
                    continue
                # A document counts even if its text is empty.
                needed = [place for place in table if not variables[place].vocabulary]
                # A stratified test has two: that of its crude table, and that of its strata.
                for places in (needed, needed[-2:]):
                    sets.append(RecordSet(SetKind.TEST, tuple(sorted(places))))
    return tuple(dict.fromkeys(sets))


def _compared_tables(releases: Sequence[Release]) -> list[_Compared]:
    repeats = repeated_rows.repeated_tables(releases)
    compared = []
    for release in releases:
        if release.counts_missing:
            groups = (_Compared(table[-1:], is_histogram=False) for table in release.tables)
            compared += [each for each in dict.fromkeys(groups) if each not in compared]
        else:
            own = [table for table in release.tables if table not in repeats]
            compared += [_Compared(table, is_histogram=len(table) == 1) for table in own]
    return compared
