"""The rule for the groups of a Table 1, which are the columns of all its tables.

If a whole group is small, the number of all records less the other groups would show its size. So
every table of a Table 1 carries the groups' sizes as one more row, and opens nothing if one of them
is small.

The keepers must not learn a small group's records either. In a group of one, the only cell that is
small is that person's level. Both probes are taken, so the first cannot wait for the sizes. Instead
each of its questions about a count is *padded* with one about a word that joins the count to the
group's size. In a small group exactly one of the two is a hit, and keeper c cannot tell which::

                                   is it small?        is it empty?
    count   size   word            count    word       count    word
      1       1    2³² + 1          hit                          hit
      0       1    1                         hit        hit
      0      40    40                                   hit

The second probe is asked of zeros if some group is small.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.round_suppression import SuppressionRule
from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

_SHIFT = 2**32
# The targets grow with the square of this. A larger small group shows which of its cells are empty.
_LARGEST_PADDED = 10


def padding_words(counts: Words, sizes: Words) -> Words:
    """Join counts to their groups' sizes. A word is small if its count is 0 in a small group."""
    return counts * np.uint64(_SHIFT) + sizes


def words_of_filled_cells(k: int) -> list[int]:
    """Return the `padding_words` that a count above 0 can have in a small group."""
    sizes = range(1, min(k, _LARGEST_PADDED + 1))
    return [count * _SHIFT + size for size in sizes for count in range(1, size + 1)]


@dataclass(frozen=True)
class SmallGroupSuppression:
    """A `SuppressionRule` that applies `inner`, but withholds everything if a group is small."""

    inner: SuppressionRule

    @property
    def block(self) -> Block:
        """The inner rule's block, with the groups' sizes as a last row."""
        return self.inner.block._replace(rows=self.inner.block.rows + 1)

    @property
    def question_counts(self) -> tuple[int, int]:
        """The first probe ends with one more question."""
        first, second = self.inner.question_counts
        return first + 1, second

    @property
    def flag_count(self) -> int:
        """A small group has no flag of its own, but sets all those of the inner rule."""
        return self.inner.flag_count

    @property
    def value_count(self) -> int:
        """The last row is only tested, and never opened."""
        return self.inner.value_count

    @property
    def tested_values(self) -> int:
        """The inner rule's values, and the size of each group."""
        return self.inner.tested_values + self.block.columns

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask the inner rule's questions, and then whether any group is small."""
        probe = self.inner.first_probe(cells[:, :-1], k)
        sizes = cells[0, -1]
        last_question = np.full(len(sizes), self.inner.question_counts[0])
        return replace(
            probe,
            values=np.append(probe.values, sizes),
            groups=np.append(probe.groups, last_question),
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask the inner rule's questions only, and of zeros if nothing will be opened."""
        has_small_group = first[-1]
        return self.inner.second_probe(first[:-1], cells[:, :-1] * ~has_small_group, k)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open what the inner rule opens, or nothing."""
        has_small_group = first[-1]
        flags, values = self.inner.released(first[:-1], second, cells[:, :-1])
        return flags | has_small_group, values * ~has_small_group

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Shape what was opened as the inner rule does."""
        return self.inner.suppressed(flags, values)
