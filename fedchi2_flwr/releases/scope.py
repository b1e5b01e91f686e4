"""What is known of one release before its sum is taken, and what the sum then gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Question, Table

T = TypeVar("T")


class SuppressedBlock(NamedTuple):
    """What the keepers opened of one table, once they had checked it for small counts.

    Every array has one entry for each layer of the table.
    """

    # For each row, whether it is withheld.
    withheld: Bits
    # Whether every cell was checked, and not only the marginals.
    cells_checked: Bits
    # The opened numbers, in the order that the table's rule of suppression gives them.
    values: Counts
    # Whether it is a mean that is rounded whatever the records, and has nothing else hidden.
    is_only_rounded: bool = False


class SetKind(Enum):
    """What opens the number of a set of records."""

    MODEL = 0
    TEST = 1
    # The groups of a Table 1, and one of its rows. The last variable is that of the groups.
    GROUPS = 2
    ROW = 3
    # Survival curves, whose last variable is that of the groups too.
    CURVES = 4

    @property
    def can_hide(self) -> bool:
        """Whether it hides that number itself, if it lacks just a few of another set's records."""
        return self in (SetKind.MODEL, SetKind.ROW)

    @property
    def has_groups(self) -> bool:
        """Whether it opens the number in each group."""
        return self in (SetKind.GROUPS, SetKind.ROW, SetKind.CURVES)


class ComparedModel(Protocol):
    """What one model must know of another, to say whether that one would give a small count."""

    @property
    def family(self) -> str:
        """The kind of model. A linear one has no events."""

    @property
    def outcome(self) -> int:
        """The place of its outcome."""

    @property
    def places(self) -> Table:
        """The variables that a record needs."""

    def event_level(self, question: Question) -> int | None:
        """Return the outcome's level that is the event, or None for a numeric outcome."""


class RecordSet(NamedTuple):
    """The records behind one n of a study: those that have the variables at these `places`."""

    kind: SetKind
    places: Table
    model: ComparedModel | None = None


@dataclass(frozen=True, eq=False)
class Scope:
    """The public facts of one release in one round. The server and every site derive the same."""

    question: Question
    tables: tuple[Table, ...]
    quorum: Quorum
    # How many sites were in the prelude or, without a prelude, how many started.
    clients: int
    # What the server told the sites of the prelude's total. It is empty without a prelude.
    announced: Counts = field(repr=False)
    # Under `min_cell`, one for each table, once the keepers have checked them.
    suppressed: tuple[SuppressedBlock, ...] = field(default=(), repr=False)
    # How often discovery's lookup table has been too small.
    growth: int = 0
    # For a sum in a series, how many values it has.
    length: int = 0
    # Under `min_cell`, if the plan has programs: the `sealed_total.record_sets` of the whole plan.
    record_sets: tuple[RecordSet, ...] = ()
    # Likewise, the plan's `repeated_rows.rows_totalled_again`.
    rows_totalled_again: frozenset[Table] = frozenset()

    @cached_property
    def blocks(self) -> list[Block]:
        """The shape of each table, as layers × rows × columns."""
        return [self.question.block(table) for table in self.tables]

    @property
    def cells(self) -> int:
        """The number of cells in all tables together."""
        return sum(block.cells for block in self.blocks)

    @property
    def layers(self) -> int:
        """The number of layers in all tables together."""
        return sum(block.layers for block in self.blocks)

    def by_table(self, per_layer: Sequence[T]) -> list[Sequence[T]]:
        """Group a sequence that has one entry for each layer by the tables of those layers."""
        groups = []
        start = 0
        for block in self.blocks:
            groups.append(per_layer[start : start + block.layers])
            start += block.layers
        return groups


@dataclass(frozen=True, eq=False)
class Subtotal:
    """One release's stretch of a round's total, as the server has it before decoding."""

    scope: Scope
    # The sum of the values that were not sealed.
    plain: Counts = field(repr=False)
    # The sum of the sealed values, under the keepers' masks. It is uniformly random.
    sealed: Words = field(repr=False)
    # The sums of squares that the keepers opened, as Python integers. It can be empty.
    squares: NDArray[Any] = field(repr=False)
    # How many sites are in the sum.
    clients: int
    # If the release is a program, or its check had a sequel, what that ended with.
    outcome: Sequence[object] = field(default=(), repr=False, kw_only=True)

    @property
    def dropouts(self) -> int:
        """How many sites left since the prelude or, without a prelude, since the start."""
        return self.scope.clients - self.clients


def split_by_lengths(values: NDArray[Any], lengths: Sequence[int]) -> list[NDArray[Any]]:
    """Cut the last axis into consecutive pieces with these lengths.

    >>> import numpy as np
    >>> split_by_lengths(np.arange(5), [2, 3])
    [array([0, 1]), array([2, 3, 4])]
    """
    pieces = []
    start = 0
    for length in lengths:
        pieces.append(values[..., start : start + length])
        start += length
    return pieces
