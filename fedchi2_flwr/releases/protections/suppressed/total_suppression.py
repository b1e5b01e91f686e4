"""Which totals of records are opened beside the tables, so that no small count is a difference.

All records, less those in a table, are the records that it left out. So a total is opened only if
that difference is not small for any table. With k = 5:

=======  ===================  ==============================================================
Records  In the tables        Opened
=======  ===================  ==============================================================
303      303 and 260          303. The tables left out 0 and 43.
303      301 and 260          Only that some table left out a few: 1 to 4, and so 42 to 45.
303      A table is withheld  Nothing, if that is the only table.
=======  ===================  ==============================================================

One question covers all tables. With an answer for each, tables of 302 and 299 records that both
left out a few would be known to have left out 1 and 4.

The last line matters since an analyst whose table is withheld for a group of two will leave that
group out, and try again. The first run's total, less the second run's table, would be its size.

Nested totals
-------------
There can be several totals, each of some of the records of the one before, as when conditions are
applied in turn. They are decided from the last to the first. One is withheld if it is a few above a
table, or a few above a total that is opened::

    pooled   400   303   302   300        and a table of 260
    opened   400    -     -    300        each 301 to 304

It is not compared with one that is withheld. Otherwise, to open 306 above 301 and 300 would show
that the total between them is not 302, 303 or 304.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import SuppressedBlock, split_by_lengths
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block


class OpenedTotal(NamedTuple):
    """A total's number of records, or else whether it is withheld for being a few above another."""

    records: int | None = None
    is_a_few_above: bool = False


@dataclass(frozen=True)
class TotalSuppression:
    """The `SuppressionRule` for a number of nested `totals`, beside tables of so many `columns`.

    Its values are the number of sites that decline to give their totals, then the totals, and then
    the column totals of each table. Only the totals can be opened.
    """

    totals: int
    columns: tuple[int, ...]

    @property
    def block(self) -> Block:
        """All values, in a single row."""
        return Block(1, 1, 1 + self.totals + sum(self.columns))

    @property
    def question_counts(self) -> tuple[int, int]:
        """One for each table and one for the sites, and then one for each pair of totals."""
        return len(self.columns) + 1, self.totals * (self.totals + 1) // 2

    @property
    def flag_count(self) -> int:
        """Whether the totals were compared at all, and for each whether it is a few above."""
        return 1 + self.totals

    @property
    def value_count(self) -> int:
        """Each total, or 0 in its place."""
        return self.totals

    @property
    def tested_values(self) -> int:
        """The most values that either probe can have."""
        return self.totals * self.block.cells

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask which tables have a small column total, and whether no site declines."""
        declining, _, column_totals = self._parts(cells)
        tables = len(self.columns)
        return Probe(
            values=column_totals,
            groups=np.repeat(np.arange(tables), self.columns),
            below=k,
            singles=declining,
            targets=np.zeros_like(declining),
            single_groups=np.array([tables]),
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask of each total whether it is a few above some table, and above each later total."""
        _, totals, column_totals = self._parts(cells)
        starts = np.cumsum([0, *self.columns[:-1]])
        in_tables = np.add.reduceat(column_totals, starts)
        above_tables = totals[:, None] - in_tables
        earlier, later = np.triu_indices(self.totals, 1)
        differences = np.append(above_tables, totals[earlier] - totals[later])
        table_questions = np.repeat(np.arange(self.totals), len(in_tables))
        # If nothing will be opened, zeros are tested, so that the keepers learn nothing.
        tested = differences * _may_open(first)
        groups = np.append(table_questions, self.totals + np.arange(len(earlier)))
        # At k = 2, "a few" would mean 1, so a difference of 2 is hidden too.
        also_hidden = np.arange(k, least_open_count(k), dtype=np.uint64)
        return Probe(
            values=tested,
            groups=groups,
            below=k,
            singles=np.tile(tested, len(also_hidden)),
            targets=np.repeat(also_hidden, len(tested)),
            single_groups=np.tile(groups, len(also_hidden)),
        )

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open each total that is not a few above anything that is opened."""
        _, totals, _ = self._parts(cells)
        is_close = np.zeros((self.totals, self.totals), bool)
        is_close[np.triu_indices(self.totals, 1)] = second[self.totals :]
        is_a_few_above = second[: self.totals].copy()
        for place in reversed(range(self.totals)):
            is_a_few_above[place] |= (is_close[place] & ~is_a_few_above).any()
        may_open = _may_open(first)
        return np.append(not may_open, is_a_few_above), totals * (~is_a_few_above & may_open)

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values their single layer. `opened_totals` reads them."""
        return SuppressedBlock(
            withheld=flags[None] > 0, cells_checked=np.ones(1, bool), values=values[None]
        )

    def _parts(self, cells: Words) -> list[Words]:
        return split_by_lengths(cells.ravel(), [1, self.totals, sum(self.columns)])


def opened_totals(opened: SuppressedBlock) -> list[OpenedTotal]:
    """Return what the keepers opened of each total."""
    opens_nothing, *are_a_few_above = opened.withheld[0].tolist()
    return [
        OpenedTotal(None if opens_nothing or is_a_few_above else records, is_a_few_above)
        for records, is_a_few_above in zip(opened.values[0].tolist(), are_a_few_above, strict=True)
    ]


def _may_open(first: Bits) -> bool:
    """Say whether no site declines, and some table is not withheld for a small column total."""
    *have_small_column, none_declines = first.tolist()
    return bool(none_declines) and not all(have_small_column)
