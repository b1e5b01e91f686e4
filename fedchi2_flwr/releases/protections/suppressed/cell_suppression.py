"""Which cells of a pooled table are hidden, so that its counts from 1 to k - 1 stay unknown.

The columns' totals are open, and the rows' totals are not. So each column is protected on its own,
against an analyst who knows this rule. The examples have k = 5.

The rule
--------
The first probe asks of each cell whether it is small, and whether it is empty. A small cell is
hidden. The column's total would give it away, so a cell that is neither small nor empty is hidden
with it, as its *cover*. Covers are taken from the bottom up.

The analyst can work out the sum of the hidden cells. A sum of 6 could only be 1 and 5. So the
second probe asks whether the sum is *tight*: whether m small cells and j covers total no more than
m (k - 1) + j k. If so, another cover is taken::

    pooled   opened          pooled   opened           pooled   opened
      60       60              60     59 to 62            5     withheld
      30     28 to 31           6      5 to 8             1     withheld
       2       <5               2       <5                0     withheld

The third column has run out of covers. Saying which of its cells is small would say that it is 1,
so all its cells are hidden alike.

Why no small count shows
------------------------
Give the small cells any other values from 1 to k - 1, set every cover but the last to k, and let
the last make up the sum. Since the sum was not tight, that cover is still above k. Every shorter
list of covers is tight. So the rule opens just the same of that column as of the true one.

A column that has run out of covers shows only that. Any one of its cells could have any small
value, with the remaining records in cells of k and one for what is left over.

At k = 2 the only small count is 1, and to call a cell small would be to open it. So counts of 2
are then hidden too.

What the keepers learn
----------------------
Keepers a, b and c learn which cells are small or empty, and which sums are tight. That is what the
analyst learns, except in a column that has run out of covers. There, a keeper who is also told the
column's total may be able to work out its cells. Of a column whose total is small, they learn only
that: `table1_suppression` pads the questions, so that each cell seems both small and empty.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.table1_suppression import (
    padding_words,
    words_of_filled_cells,
)
from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

# Covers are added one by one up to this many, and then doubled, to keep the second probe small.
_SINGLE_STEPS = 8
# A target that no count equals, for a question that is asked only to keep the probe's size fixed.
_NEVER = -1
# A cell's tags in the first probe are at most about those of so many values.
_VALUES_OF_A_PADDED_CELL = 6


def least_open_count(min_cell: int) -> int:
    """Return the least count above zero that this rule opens."""
    return max(min_cell, 3)


class HiddenCells(NamedTuple):
    """What is known of each cell of a table, as rows × columns.

    An open cell has neither flag. A small cell has the first, and a cover the second. A cell with
    both can be anything, so to set every flag is to hide the whole table.
    """

    may_be_small: Bits
    may_be_large: Bits

    @classmethod
    def of(cls, opened: SuppressedBlock, columns: int) -> "HiddenCells":
        """Read the flags that the keepers opened."""
        may_be_small, may_be_large = opened.withheld.reshape(2, -1, columns)
        return cls(may_be_small, may_be_large)

    @property
    def is_hidden(self) -> Bits:
        """For each cell, whether it is hidden in any way."""
        return self.may_be_small | self.may_be_large

    @property
    def is_unknown(self) -> Bits:
        """For each cell, whether nothing at all is known of it."""
        return self.may_be_small & self.may_be_large

    def bounds(self, counts: Counts, totals: Counts, min_cell: int) -> Counts:
        """Return rows × columns × (least, most), given the opened counts and the columns' totals.

        >>> hidden = HiddenCells(np.array([[0], [0], [1]]) > 0, np.array([[0], [1], [0]]) > 0)
        >>> hidden.bounds(np.array([[60], [0], [0]]), np.array([92]), 5)[:, 0].tolist()
        [[60, 60], [28, 31], [1, 4]]
        """
        k = least_open_count(min_cell)
        is_small = self.may_be_small & ~self.may_be_large
        is_cover = self.may_be_large & ~self.may_be_small
        smalls = is_small.sum(axis=0)
        covers = is_cover.sum(axis=0)
        hidden_sum = totals - counts.sum(axis=0)

        # The covers of the step before the last made a tight sum, so they are hardly above k.
        steps = np.append(0, _cover_steps(len(counts)))
        tight_covers = steps[np.maximum(np.searchsorted(steps, covers) - 1, 0)]
        is_tight = is_cover & (_turns(is_cover) <= tight_covers)
        is_last_cover = is_cover & ~is_tight & (covers == tight_covers + 1)
        room = smalls * (k - 2)
        most_of_cover = hidden_sum - smalls - (covers - 1) * k

        cases = [self.is_unknown, is_small, is_tight, is_last_cover, is_cover]
        least = np.select(cases, [0, 1, k, most_of_cover - room, k], counts)
        most = np.select(cases, [totals, k - 1, k + room, most_of_cover, most_of_cover], counts)
        return np.stack([least, most], axis=-1)


@dataclass(frozen=True)
class CellSuppression:
    """The `SuppressionRule` that hides single cells, in a block of one layer.

    With `has_missing_row`, the first row counts the records that lack a value. It is hidden like
    any other, but covers for none: a column that is missing in the same records would open it.
    """

    block: Block
    has_missing_row: bool = True

    @property
    def question_counts(self) -> tuple[int, int]:
        """Two questions for each cell, and then one for each step in each column."""
        return 2 * self.block.cells, len(self._steps) * self.block.columns

    @property
    def flag_count(self) -> int:
        """The two flags of `HiddenCells` for each cell."""
        return 2 * self.block.cells

    @property
    def value_count(self) -> int:
        """The whole block is opened, with zeros for what is hidden."""
        return self.block.cells

    @property
    def tested_values(self) -> int:
        """The second probe has about k tags for each cell and step. The first has its padding."""
        return self.block.cells * max(len(self._steps), _VALUES_OF_A_PADDED_CELL)

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask of each cell whether it is small, and then of each whether it is empty."""
        counts = cells.ravel()
        places = np.arange(len(counts))
        padding = padding_words(cells[0], cells[0].sum(axis=0)).ravel()
        # Each is some words, a target, and where their groups begin.
        equalities = [(counts, 0, len(counts))]
        # At k = 2, a count of 2 answers the first question too.
        equalities += [(counts, count, 0) for count in range(k, least_open_count(k))]
        equalities += [(padding, word, len(counts)) for word in words_of_filled_cells(k)]
        words, targets, first_groups = zip(*equalities, strict=True)
        return Probe(
            values=np.append(counts, padding),
            groups=np.tile(places, 2),
            below=k,
            singles=np.concatenate(words),
            targets=np.repeat(targets, len(counts)).astype(np.uint64),
            single_groups=np.add.outer(first_groups, places).ravel(),
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask for each step and column whether the small cells and that many covers are tight."""
        is_small, can_cover = self._read_first(first)
        counts = cells[0]
        takes = can_cover & (_turns(can_cover) <= self._steps[:, None, None])
        sums = (counts * (is_small | takes)).sum(axis=1)

        # A tight sum is one of the numbers from the least that its cells can total. A column that
        # has nothing to hide is compared with none.
        least_open = least_open_count(k)
        smalls = is_small.sum(axis=0)
        least = smalls + least_open * takes.sum(axis=1)
        offsets = np.arange(self.block.rows * (least_open - 2) + 1)
        is_tight = (offsets <= smalls[:, None] * (least_open - 2)) & (smalls[:, None] > 0)
        targets = np.where(is_tight, least[:, :, None] + offsets, _NEVER)
        return Probe(
            values=np.zeros(0, np.uint64),
            groups=np.zeros(0, np.int64),
            below=k,
            singles=np.repeat(sums.ravel(), len(offsets)),
            targets=targets.ravel().astype(np.uint64),
            single_groups=np.repeat(np.arange(sums.size), len(offsets)),
        )

    def hidden(self, first: Bits, second: Bits) -> HiddenCells:
        """Hide the small cells and the fewest covers that suffice, or else the whole column."""
        is_small, can_cover = self._read_first(first)
        is_tight = second.reshape(len(self._steps), self.block.columns)
        covers_needed = self._steps[is_tight.argmin(axis=0)] * is_small.any(axis=0)
        is_cover = can_cover & (_turns(can_cover) <= covers_needed)
        # A small column seems to have only small cells, which leaves it no cover.
        has_run_out = is_tight.all(axis=0) | is_small.all(axis=0)
        return HiddenCells(is_small | has_run_out, is_cover | has_run_out)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open the flags, and the cells that are not hidden."""
        hidden = self.hidden(first, second)
        return np.concatenate(hidden, axis=None), (cells * ~hidden.is_hidden).ravel()

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values their single layer. `HiddenCells.of` reads the flags."""
        return SuppressedBlock(
            withheld=flags[None] > 0, cells_checked=np.ones(1, bool), values=values[None]
        )

    @cached_property
    def _steps(self) -> Counts:
        return _cover_steps(self.block.rows)

    def _read_first(self, verdict: Bits) -> tuple[Bits, Bits]:
        """Return for each cell whether it is small, and whether it can cover."""
        is_small, is_empty = verdict.reshape(2, self.block.rows, self.block.columns)
        can_cover = ~is_small & ~is_empty
        if self.has_missing_row:
            can_cover[0] = False
        return is_small, can_cover


def _cover_steps(rows: int) -> Counts:
    """Return the numbers of covers to try in turn. The last takes all that a small cell can have.

    >>> _cover_steps(3).tolist(), _cover_steps(30).tolist()
    ([1, 2], [1, 2, 3, 4, 5, 6, 7, 8, 16, 32])
    """
    steps = [1]
    while steps[-1] < rows - 1:
        last = steps[-1]
        steps.append(last + 1 if last < _SINGLE_STEPS else 2 * last)
    return np.array(steps)


def _turns(is_chosen: Bits) -> Counts:
    """Number the chosen cells of each column 1, 2, 3 and so on, from the bottom up."""
    return np.asarray(is_chosen[::-1].cumsum(axis=0)[::-1])
