"""The rules of all tables in a round, joined so that thousands take the exchanges of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.releases.scope import SuppressedBlock, split_by_lengths
from fedchi2_flwr.secagg.range_check import TAG_BYTES, Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

if TYPE_CHECKING:
    from fedchi2_flwr.releases.protections.suppressed.site_veto import VetoCount


class SuppressionRule(Protocol):
    """What to ask about one table, and what to open of it given the answers.

    A keeper calls these methods with its *share* of the pooled `cells`, and never with the counts.
    So a rule may add and subtract cells, and multiply them by the bits of a verdict, but must not
    compare them or branch on them. The size of a probe must not depend on a verdict either, since
    the server sees the size of each message.

    In a `Probe`, the values of one question form a *group*, and a verdict has a bit for each group.
    """

    @property
    def block(self) -> Block:
        """The shape of the sealed values that the rule covers."""

    @property
    def question_counts(self) -> tuple[int, int]:
        """How many questions the first probe asks, and how many the second."""

    @property
    def flag_count(self) -> int:
        """How many flags `released` returns."""

    @property
    def value_count(self) -> int:
        """How many values `released` returns."""

    @property
    def tested_values(self) -> int:
        """About how many values are in the first probe, which is the larger one."""

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask where the counts from 1 to k - 1 are."""

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask whatever else has to be known, given the `first` verdict."""

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Return flags that say what is withheld, and the share of what may be opened."""

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values their shape, at the server."""


@dataclass(frozen=True)
class RoundSuppression:
    """One rule for each table of a round, in the order of the sealed values.

    It is the `Suppression` that `secagg.range_check` runs. Counts from 1 to `k` - 1 are small.
    `follows` has pairs of places in `rules`. The first is withheld whole if the second hides
    anything but the digits of a mean that is always rounded. `vetoes` is one of the `rules`, and
    comes right after those of its tables.
    """

    rules: Sequence[SuppressionRule]
    k: int
    follows: Sequence[tuple[int, int]] = ()
    vetoes: "VetoCount | None" = None

    @property
    def tag_bytes(self) -> int:
        """About how large the keepers' largest message is."""
        # A value takes a tag for each of the k - 1 small counts, and a few for the other questions.
        tags_per_value = self.k + 2
        return TAG_BYTES * tags_per_value * sum(rule.tested_values for rule in self.rules)

    def probe(self, verdicts: Sequence[Bits], values: Words) -> Probe:
        """Return the first probe of all tables or, given its verdict, the second."""
        tables = zip(self.rules, self._cells(values), strict=True)
        if verdicts:
            answers = self._by_table(verdicts[0], step=0)
            probes = [
                rule.second_probe(first, cells, self.k)
                for (rule, cells), first in zip(tables, answers, strict=True)
            ]
        else:
            probes = [rule.first_probe(cells, self.k) for rule, cells in tables]
        # Each rule numbers its questions from zero.
        starts = np.cumsum([0, *self._question_counts(step=len(verdicts))[:-1]])
        numbered = list(zip(probes, starts, strict=True))
        return Probe(
            values=np.concatenate([probe.values for probe in probes]),
            groups=np.concatenate([probe.groups + start for probe, start in numbered]),
            below=self.k,
            singles=np.concatenate([probe.singles for probe in probes]),
            targets=np.concatenate([probe.targets for probe in probes]),
            single_groups=np.concatenate(
                [probe.single_groups + start for probe, start in numbered]
            ),
        )

    def released(self, verdicts: Sequence[Bits], values: Words) -> tuple[Bits, Words]:
        """Return the flags of all tables, and the share of their values that may be opened."""
        firsts = self._by_table(verdicts[0], step=0)
        seconds = self._by_table(verdicts[1], step=1)
        tables = zip(self.rules, firsts, seconds, self._cells(values), strict=True)
        parts = [rule.released(first, second, cells) for rule, first, second, cells in tables]

        def flagged(place: int) -> SuppressedBlock:
            return self._without_values(place, flags=parts[place][0])

        def withhold(place: int) -> None:
            own_flags, own_share = parts[place]
            parts[place] = np.ones_like(own_flags), np.zeros_like(own_share)

        if self.vetoes:
            count = self.vetoes.tables
            are_hiding = np.array([flagged(place).withheld.any() for place in range(count)])
            for place in np.flatnonzero(self.vetoes.upheld(firsts[count], are_hiding)).tolist():
                withhold(place)
        for follower, leader in self.follows:
            led_by = flagged(leader)
            if led_by.withheld.any() and not led_by.is_only_rounded:
                withhold(follower)
        flags, shares = zip(*parts, strict=True)
        return np.concatenate(flags), np.concatenate(shares)

    def suppressed(self, opened: Counts) -> list[SuppressedBlock]:
        """Split what the keepers opened, which is all flags and then all values, by table."""
        flag_counts = [rule.flag_count for rule in self.rules]
        value_counts = [rule.value_count for rule in self.rules]
        if len(opened) != sum(flag_counts) + sum(value_counts) or opened.min() < 0:
            raise MessageError("what the keepers opened does not fit the tables")
        all_flags, all_values = np.split(opened, [sum(flag_counts)])
        tables = zip(
            self.rules,
            split_by_lengths(all_flags, flag_counts),
            split_by_lengths(all_values, value_counts),
            strict=True,
        )
        return [rule.suppressed(flags, values) for rule, flags, values in tables]

    def _without_values(self, place: int, flags: Bits) -> SuppressedBlock:
        rule = self.rules[place]
        no_values = np.zeros(rule.value_count, np.int64)
        return rule.suppressed(flags.astype(np.int64), no_values)

    def _cells(self, values: Words) -> list[Words]:
        blocks = [rule.block for rule in self.rules]
        pieces = split_by_lengths(values, [block.cells for block in blocks])
        return [piece.reshape(block) for piece, block in zip(pieces, blocks, strict=True)]

    def _by_table(self, verdict: Bits, step: int) -> list[Bits]:
        return split_by_lengths(verdict, self._question_counts(step))

    def _question_counts(self, step: int) -> list[int]:
        return [rule.question_counts[step] for rule in self.rules]
