"""How any one site can have a whole table withheld, without being named.

A round under `min_cell` has three more sealed counts for each table, one for each kind of veto. A
site adds 1 to cast it, and else 0. The keepers ask only whether a sum is zero, so they learn
neither which sites have cast a veto nor how many.

No site knows whether a pooled table has a small count. So two of the vetoes leave that to the
keepers' verdict, and cost nothing where there is nothing to hide. `site.vetoes` says when a site
casts which.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Table


class Vetoes(NamedTuple):
    """The tables that a site has the keepers withhold whole, and when."""

    always: Collection[Table] = ()
    # If the table's own rule would hide anything of it.
    if_hiding: Collection[Table] = ()
    # If any table of the round is withheld by a veto of the second kind.
    with_others: Collection[Table] = ()

    def counts(self, tables: Sequence[Table]) -> Counts:
        """Return what the site adds to the sum, for a round with these tables."""
        return np.array([table in vetoed for vetoed in self for table in tables], np.int64)


@dataclass(frozen=True)
class VetoCount:
    """The `SuppressionRule` that finds the vetoes on so many `tables`. It opens nothing."""

    tables: int
    flag_count = 0
    value_count = 0

    @property
    def block(self) -> Block:
        """A row for each kind of veto, and a column for each table."""
        return Block(1, len(Vetoes._fields), self.tables)

    @property
    def question_counts(self) -> tuple[int, int]:
        """One question for each count, all in the first probe."""
        return self.block.cells, 0

    @property
    def tested_values(self) -> int:
        """A table's three questions take fewer tags than one value does."""
        return self.tables

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask of each count whether it is zero."""
        return _are_zero(cells.ravel(), k)

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask nothing."""
        return _are_zero(np.zeros(0, np.uint64), k)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open nothing. A veto shows only in the flags of its table."""
        return np.zeros(0, bool), np.zeros(0, np.uint64)

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Return an empty block."""
        return SuppressedBlock(flags[None] > 0, np.ones(1, bool), values[None])

    def upheld(self, first: Bits, hides_something: Bits) -> Bits:
        """Say of each table whether it is withheld, given whether its own rule hides something."""
        always, if_hiding, with_others = ~first.reshape(-1, self.tables)
        for_hiding = if_hiding & hides_something
        is_withheld: Bits = always | for_hiding | (with_others & for_hiding.any())
        return is_withheld


def _are_zero(counts: Words, k: int) -> Probe:
    return Probe(
        values=np.zeros(0, np.uint64),
        groups=np.zeros(0, np.int64),
        below=k,
        singles=counts,
        targets=np.zeros_like(counts),
        single_groups=np.arange(len(counts)),
    )
