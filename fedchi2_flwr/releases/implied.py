"""What a site need not send of a stack of tables, because it follows from the rest.

A table's last row and column follow from its marginals. In a stack of terms, every table has the
same column totals, and so the same sum of row totals.
"""

from dataclasses import dataclass

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

_WHOLE = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Packing:
    """A single table is sent whole, since there is little to save."""

    block: Block
    same_totals: bool

    @property
    def is_short(self) -> bool:
        return self.block.layers > 1 and self.block.dof > 0

    @property
    def plain(self) -> int:
        layers, rows, columns = self.block
        return layers * (rows - 1) + columns if self.same_totals else layers * (rows + columns)

    @property
    def sealed(self) -> int:
        return self.block.layers * self.block.dof if self.is_short else self.block.cells

    def sent_marginals(self, stack: Counts) -> Counts:
        rows, columns = stack.sum(axis=2), stack.sum(axis=1)
        if not self.same_totals:
            return np.concatenate([rows, columns], axis=1).ravel()
        if (columns != columns[0]).any():
            raise RecordsError(Fault.UNEQUAL_TOTALS)
        return np.append(rows[:, :-1], columns[0])

    def sent_cells(self, stack: Counts) -> Counts:
        return stack[:, :-1, :-1] if self.is_short else stack

    def all_marginals(self, sent: Counts) -> Counts:
        if not self.same_totals:
            return sent
        layers, _, width = self.block
        rows, columns = sent[:-width].reshape(layers, -1), np.tile(sent[-width:], (layers, 1))
        return np.column_stack([rows, columns.sum(axis=1) - rows.sum(axis=1), columns]).ravel()

    def linear_part(self, sent: Words) -> Words:
        """Return the cells, as they would be if all marginals were zero."""
        if not self.is_short:
            return sent
        layers, rows, columns = self.block
        cells = np.zeros((2, *self.block), np.uint64)
        cells[:, :, :-1, :-1] = inner = sent.reshape(2, layers, rows - 1, columns - 1)
        wide.subtract_from(cells[:, :, :-1, -1:], wide.segment_sums(inner, _WHOLE))
        for row in range(rows - 1):
            wide.subtract_from(cells[:, :, -1], cells[:, :, row])
        return cells.reshape(2, -1)

    def constant_part(self, rows: Counts, columns: Counts) -> Counts:
        cells = np.zeros(self.block, np.int64)
        if self.is_short:
            cells[:, :-1, -1], cells[:, -1] = rows[:, :-1], columns
            cells[:, -1, -1] -= rows[:, :-1].sum(axis=1)
        return cells
