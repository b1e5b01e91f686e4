"""The checks for small counts in a Table 1, whose columns are always the same groups."""

from dataclasses import dataclass, replace

import numpy as np

from fedchi2_flwr.releases.sieve import Part, Sifted
from fedchi2_flwr.secagg.checking import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

# A group's values, those that are not zero, and those that stand out from a common one.
TESTED_ROWS = 3


@dataclass(frozen=True)
class MeanSieve:
    """Each column is a group: three counts, then its sums. If one is small, the group is withheld.

    The sums of a column that is nearly constant would give the number of the exceptions.
    """

    block: Block

    @property
    def group_counts(self) -> tuple[int, int]:
        return self.block.columns, 0

    @property
    def flag_count(self) -> int:
        return self.block.columns

    @property
    def value_count(self) -> int:
        return self.block.cells

    @property
    def tested_values(self) -> int:
        return TESTED_ROWS * self.block.columns

    def sifted(self, flags: Counts, values: Counts) -> Sifted:
        return Sifted(flags[None] > 0, np.ones(1, bool), values[None])

    def first_probe(self, cells: Words, k: int) -> Probe:
        groups = np.tile(np.arange(self.block.columns), TESTED_ROWS)
        return _probe(cells[0, :TESTED_ROWS].ravel(), groups, k)

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        return _probe(cells[0, 0, :0], np.zeros(0, np.int64), k)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        opened = cells * ~first
        opened[:, 1:TESTED_ROWS] = 0
        return first, opened.ravel()


@dataclass(frozen=True)
class ByGroup:
    """One more row holds the groups' sizes. If one is small, nothing is opened.

    Otherwise the number of all records, less the other groups, would show that size.
    """

    inner: Part

    @property
    def block(self) -> Block:
        return self.inner.block._replace(rows=self.inner.block.rows + 1)

    @property
    def group_counts(self) -> tuple[int, int]:
        first, second = self.inner.group_counts
        return first + 1, second

    @property
    def flag_count(self) -> int:
        return self.inner.flag_count

    @property
    def value_count(self) -> int:
        return self.inner.value_count

    @property
    def tested_values(self) -> int:
        return self.inner.tested_values + self.block.columns

    def sifted(self, flags: Counts, values: Counts) -> Sifted:
        return self.inner.sifted(flags, values)

    def first_probe(self, cells: Words, k: int) -> Probe:
        probe, sizes = self.inner.first_probe(cells[:, :-1], k), cells[0, -1]
        last = np.full(len(sizes), self.inner.group_counts[0])
        return replace(
            probe, values=np.append(probe.values, sizes), groups=np.append(probe.groups, last)
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        return self.inner.second_probe(first[:-1], cells[:, :-1], k)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        flags, values = self.inner.released(first[:-1], second, cells[:, :-1])
        return flags | first[-1], values * ~first[-1]


def _probe(values: Words, groups: Counts, k: int) -> Probe:
    none = np.zeros(0, np.uint64)
    return Probe(values, groups, k, none, none, np.zeros(0, np.int64))
