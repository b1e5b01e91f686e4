"""How any one site can have a whole table withheld, without being named.

Each site adds one more sealed count to the table: 1 to withhold it, and else 0. The keepers ask
only whether the sum is zero, so they learn neither which sites asked nor how many.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.round_suppression import SuppressionRule
from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block


def veto_row(has_veto: bool, columns: int) -> Counts:
    """Return the row that a site adds to its table."""
    row = np.zeros(columns, np.int64)
    row[0] = has_veto
    return row


@dataclass(frozen=True)
class SiteVeto:
    """A `SuppressionRule` that applies `inner`, but withholds everything at any site's wish."""

    inner: SuppressionRule

    @property
    def block(self) -> Block:
        """The inner rule's block, with the `veto_row` last."""
        return self.inner.block._replace(rows=self.inner.block.rows + 1)

    @property
    def question_counts(self) -> tuple[int, int]:
        """The first probe ends with one more question."""
        first, second = self.inner.question_counts
        return first + 1, second

    @property
    def flag_count(self) -> int:
        """A veto has no flag of its own, but sets all those of the inner rule."""
        return self.inner.flag_count

    @property
    def value_count(self) -> int:
        """The last row is never opened."""
        return self.inner.value_count

    @property
    def tested_values(self) -> int:
        """The inner rule's values, and the count of vetoes."""
        return self.inner.tested_values + 1

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask the inner rule's questions, and then whether there is no veto."""
        probe = self.inner.first_probe(cells[:, :-1], k)
        return replace(
            probe,
            singles=np.append(probe.singles, cells[0, -1, :1]),
            targets=np.append(probe.targets, np.zeros(1, np.uint64)),
            single_groups=np.append(probe.single_groups, self.inner.question_counts[0]),
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask the inner rule's questions only."""
        return self.inner.second_probe(first[:-1], cells[:, :-1], k)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open what the inner rule opens, or nothing."""
        has_no_veto = first[-1]
        flags, values = self.inner.released(first[:-1], second, cells[:, :-1])
        return flags | ~has_no_veto, values * has_no_veto

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Shape what was opened as the inner rule does."""
        return self.inner.suppressed(flags, values)
