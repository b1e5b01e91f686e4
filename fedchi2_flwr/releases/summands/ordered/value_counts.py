"""How many values a column has in each group, opened by the rules of a Table 1's numeric rows.

With k = 5, in a group of 40 records:

    values     n is opened as
    40, 35     40, 35
    38         36 to 39
    3          0 to 40
    0          0

Nothing is opened if some group has from 1 to k - 1 records. A group of 8 records that lacks a few
values is taken for one that has few, since to say both would show that it has 4.
Nothing is opened either if some n would be hidden, and another analysis totals the column again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, RoundedOpening, Stage, Sum
from fedchi2_flwr.secagg.calculator.routines import check_not_small
from fedchi2_flwr.secagg.calculator.sealed_array import Public, Sealed, stack
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.stats.tables import Counts


class GroupedValues(NamedTuple):
    """One site's values of a column, with the group of each and how many records it stands for."""

    values: Public
    groups: Counts
    weights: Counts
    # The records in each group, with those that have no value.
    sizes: Counts

    @property
    def n(self) -> Counts:
        """The records with a value in each group."""
        n = np.zeros_like(self.sizes)
        np.add.at(n, self.groups, self.weights)
        return n


class GroupedColumn(NamedTuple):
    """A numeric column by group. Its `name` keeps its sums apart from those of other columns."""

    name: str
    groups: int
    at_site: Callable[[Any], GroupedValues]
    # The ends of its range, if it has one. Many values may have been clipped to each.
    ends: tuple[float, ...] = ()
    # How many classes its histogram can have beside those of the study's other columns.
    most_classes: int = 20_000
    # Whether another analysis counts its values too, which would give away a hidden number of them.
    is_totalled_again: bool = False


@dataclass(frozen=True, eq=False)
class ValueCounts:
    """Each group's number of values: under seal, and the least and the most that it can be."""

    sealed: Sealed
    least: Counts
    most: Counts

    @property
    def is_hidden(self) -> Bits:
        """For each group, whether only bounds on its number are known."""
        return self.least < self.most

    def check_unchanged(self, stage: Stage, recounted: Sealed) -> Check:
        """Check that a later sum has as many values in each group."""
        return stage.check(recounted - self.sealed, -0.5, 0.5)


class CountsInSum:
    """The part of a column's first sum from which its `ValueCounts` are opened."""

    def __init__(self, column: GroupedColumn, min_cell: int, sites: int) -> None:
        self._column = column
        self._min_cell = min_cell
        self._least_open = least_open_count(min_cell)
        # From this size on, a group that lacks only a few values has more than a few.
        self._ample = 2 * self._least_open - 1
        self._most_capped = self._ample * sites
        self._exact = f"{column.name}:counts"
        self._capped = f"{column.name}:capped counts"

    @property
    def parts(self) -> dict[str, Part]:
        """The groups' sizes and values. The checks take them capped, which changes no verdict."""
        groups = self._column.groups
        parts = {self._exact: Part((2, groups), MAX_RECORDS_PER_CLIENT)}
        if self._min_cell:
            parts[self._capped] = Part((3, groups), self._ample)
        return parts

    def terms(self, own: GroupedValues) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        counts = np.array([own.sizes, own.n, own.sizes - own.n])
        return {self._exact: counts[:2], self._capped: np.minimum(counts, self._ample)}

    def opened(self, totals: Sum) -> Program[ValueCounts | None]:
        """Open the numbers of values in one stage, or end with None if the row is withheld."""
        stage = Stage()
        sizes, n = totals[self._exact][0], totals[self._exact][1]
        kept = stage.keep(f"{self._column.name}:n", n)
        if not self._min_cell:
            opened_n = stage.open(n, 1, limit=None)
            yield stage
            return ValueCounts(kept, _whole(opened_n), _whole(opened_n))

        capped = totals[self._capped]
        gates = [check_not_small(stage, capped[0], self._min_cell, self._most_capped)]
        if self._column.is_totalled_again:
            hides_nothing = check_not_small(
                stage, capped[1:], self._least_open, self._most_capped, only_if=gates
            )
            gates = [*gates, hides_nothing]
        opened_sizes = stage.open(sizes, 1, limit=None, only_if=gates)
        may_open = check_not_small(
            stage, capped[1:].T, self._least_open, self._most_capped, axes=1, only_if=gates
        )
        opened_n = stage.open(n, 1, limit=None, where=may_open)
        lacks_a_few = stage.check(
            stack([capped[0], capped[2]], axis=1),
            low=[self._ample - 0.5, 0.5],
            high=[self._most_capped + 0.5, self._least_open - 0.5],
            axes=1,
            tolerance=0.25,
            only_if=gates,
        )
        yield stage
        if not all(gate.all_passed for gate in gates):
            return None
        size = _whole(opened_sizes)
        cases = [may_open.passed, lacks_a_few.passed]
        least = np.select(cases, [_whole(opened_n), size - (self._least_open - 1)], 0)
        most = np.select(cases, [_whole(opened_n), size - 1], size)
        return ValueCounts(kept, least, most)


def _whole(opening: RoundedOpening) -> Counts:
    return opening.multiples.astype(np.int64)
