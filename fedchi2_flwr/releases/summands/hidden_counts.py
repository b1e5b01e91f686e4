"""The counts that a study's Table 1 may hide, and that one of its programs would give away.

A program leaves out the records that lack one of its columns, so its n gives the missing values
that the Table 1 shows as `<5`, or the few values that a group has. If it opens a column's totals,
those give its hidden cells too. The program cannot see the Table 1's verdicts. So the sites add
these counts to its own first sum.

A count of missing values covers for no cell, but it is hidden with a group that runs out of covers.
That takes a *thin* group, with fewer than k values for each level. Where the cells are not checked,
a thin group is taken to be hidden, unless it lacks no value.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import Scope, SetKind
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, SiteCounts, Table


@dataclass(frozen=True)
class HiddenCounts:
    """Some rows of a Table 1, each with the number of its levels whose cells are at stake."""

    question: Question
    rows: dict[Table, int]
    least_open: int
    sites: int
    # Those of the rows that are not in the Table 1, and stand for the program's own records.
    own_rows: frozenset[Table]

    @classmethod
    def of(
        cls, scope: Scope, min_cell: int, needed: Sequence[int], totalled: Sequence[int]
    ) -> Self | None:
        """Find them for a program that needs some variables, and opens the totals of some."""
        question = scope.question
        rows = {}
        own_rows = set()
        for kind, table, _ in scope.record_sets:
            if kind is SetKind.ROW and _share_a_column(question, table[:1], needed):
                variable = question.variables[table[0]]
                has_cells = not variable.numeric and _share_a_column(question, table[:1], totalled)
                rows[table] = variable.size if has_cells else 0
            elif kind is SetKind.GROUPS and table[0] in totalled:
                # The program's own records are like one more row, of which only n is opened.
                others = (place for place in needed if place != table[0])
                own_rows.add((*others, *table))
        only_own = frozenset(own_rows - rows.keys())
        rows |= dict.fromkeys(sorted(only_own), 0)
        if not rows:
            return None
        return cls(question, rows, least_open_count(min_cell), scope.quorum.started, only_own)

    @property
    def part(self) -> Part:
        """The part of a sum that takes them. Each is capped, which changes no verdict."""
        sizes = ((2 + levels) * self._groups(table) for table, levels in self.rows.items())
        ample = self._ample_by_group
        return Part((sum(sizes) + 2 * len(ample),), max([self.least_open, *ample]))

    @property
    def most_margin(self) -> float:
        """An upper bound on the `margins`."""
        largest = max([self.least_open, *self._ample_by_group]) * self.sites
        return largest**2 * (self.sites if self._ample_by_group else 1) + 0.5

    def terms(self, site: SiteCounts) -> Counts:
        """Return one site's array for the part."""
        counts = []
        values = []
        lacks_any = []
        for row, levels in self.rows.items():
            place, group = row[0], row[-1]
            groups = self._groups(row)
            in_a_group = site.complete([group])
            with_value = site.complete(row)
            is_missing = ~with_value.is_row[in_a_group.is_row]
            group_of_missing = in_a_group.values[group][is_missing]
            missing = counted(group_of_missing, in_a_group.weights[is_missing], groups)
            present = counted(with_value.values[group], with_value.weights, groups)
            counts += [missing, present]
            if ample := self._ample(row):
                values.append(np.minimum(present, ample))
                lacks_any.append(np.minimum(missing, 1))
            if levels:
                cells = with_value.values[place].astype(int) * groups + with_value.values[group]
                counts.append(counted(cells, with_value.weights, levels * groups))
        capped = np.minimum(np.concatenate(counts), self.least_open)
        return np.concatenate([capped, *values, *lacks_any])

    def margins(self, totals: Sealed) -> Sealed:
        """Return numbers that are negative for the counts that the Table 1 may hide."""
        ample = np.array(self._ample_by_group)
        if not ample.size:
            return totals * (totals - self.least_open)
        counts, lacks_any = totals[: -ample.size], totals[-ample.size :]
        least = np.append(np.full(counts.size - ample.size, self.least_open), ample)
        margins = counts * (counts - least)
        return concatenate([margins[: -ample.size], margins[-ample.size :] * lacks_any])

    def check(self, stage: Stage, totals: Sealed, only_if: Sequence[Check] = ()) -> Check:
        """Check that the Table 1 hides none of them."""
        most = self.most_margin
        return stage.check(self.margins(totals), -0.5, most, tolerance=0.25, only_if=only_if)

    @property
    def _ample_by_group(self) -> list[int]:
        rows = filter(self._ample, self.rows)
        return [self._ample(row) for row in rows for _ in range(self._groups(row))]

    def _ample(self, row: Table) -> int:
        """Return from how many values on a group is not thin, or 0 if that needs no check."""
        variable = self.question.variables[row[0]]
        if variable.numeric or self.rows[row] or row in self.own_rows:
            return 0
        return variable.size * self.least_open

    def _groups(self, row: Table) -> int:
        return self.question.variables[row[-1]].size


def counted(classes: Counts, weights: Counts, count: int) -> Counts:
    """Return the number of records in each of so many classes."""
    return np.bincount(classes.astype(np.int64), weights, count).astype(np.int64)


def _share_a_column(question: Question, places: Iterable[int], others: Iterable[int]) -> bool:
    """Look behind formulas, since a column and its bands lack the same values."""

    def columns(own: Iterable[int]) -> set[str]:
        sources = (
            source for place in own for source in question.sources(question.variables[place])
        )
        return {canonical(source.name) for source in sources}

    return not columns(places).isdisjoint(columns(others))
