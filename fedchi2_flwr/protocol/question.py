"""What the sites are asked to count. Both sides check it against the limits."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import msgspec

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.protocol.labels import canonical
from fedchi2_flwr.stats.tables import Counts, as_counts


class Variable(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A column and its levels: declared, cut at `edges`, or to be discovered if neither.

    A column with a `vocabulary` is text, and makes one table of absence and presence per term.
    """

    name: str
    levels: tuple[str | int | float | bool, ...] = ()
    aliases: dict[str, str | int | float | bool] = {}
    edges: tuple[float, ...] = ()
    verbatim: bool = False
    vocabulary: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        name, labels = repr(self.name[:60]), self.labels
        if len(labels) > limits.MAX_LEVELS:
            raise InputError(f"{name} has more than {limits.MAX_LEVELS:,} levels")
        texts = [
            self.name,
            *labels,
            *self.vocabulary,
            *self.aliases,
            *map(str, self.aliases.values()),
        ]
        if any(len(text.encode(errors="replace")) > limits.MAX_LABEL_BYTES for text in texts):
            raise InputError(f"{name} has a name or label over {limits.MAX_LABEL_BYTES} bytes")
        if self.edges and (self.levels or self.aliases):
            raise InputError(f"{name} can have edges or levels, but not both")
        if not all(map(math.isfinite, self.edges)) or any(a >= b for a, b in pairwise(self.edges)):
            raise InputError(f"the edges of {name} must be finite and increasing")
        if len({term.casefold() for term in self.vocabulary}) < len(self.vocabulary):
            raise InputError("the vocabulary lists a term twice")
        known = {self.key(label) for label in labels}
        if len(known) < len(labels) or "" in known:
            raise InputError(
                f"{name} has an empty level, or two that differ only in spelling; "
                "set verbatim = true if case matters"
            )
        for alias, level in self.aliases.items():
            if self.levels and (
                self.key(level) not in known or self.key(alias) in known - {self.key(level)}
            ):
                raise InputError(f"in {name}, alias {alias!r} must lead to one of the levels")

    @property
    def labels(self) -> tuple[str, ...]:
        """The levels as text. An interval includes its lower edge."""
        if self.vocabulary:
            return "absent", "present"
        if not self.edges:
            return tuple(map(str, self.levels))
        edges = [f"{edge:.12g}" for edge in self.edges]
        return (f"< {edges[0]}", *(f"[{a}, {b})" for a, b in pairwise(edges)), f"≥ {edges[-1]}")

    @property
    def size(self) -> int:
        return 2 if self.vocabulary else len(self.edges) + 1 if self.edges else len(self.levels)

    def key(self, label: object) -> str:
        return canonical(str(label), self.verbatim)


class Block(msgspec.Struct, frozen=True, array_like=True):
    """A stack of tables of one shape. `x` and `y` index the question's variables, if it has any."""

    count: int
    rows: int
    columns: int
    x: int | None = None
    y: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.columns

    @property
    def cells(self) -> int:
        return self.count * self.rows * self.columns


class Question(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    blocks: tuple[Block, ...] = ()
    variables: tuple[Variable, ...] = ()
    missing: tuple[str, ...] = ()
    drop_undeclared: bool = False

    def __post_init__(self) -> None:
        for block in self.blocks:
            if min(block.shape) < 1 or max(block.rows, block.columns) > limits.MAX_LEVELS:
                raise InputError(f"a table needs 1 to {limits.MAX_LEVELS:,} levels on each side")
            self._check_shape(block)
        # Asking twice would let the server average away the keepers' noise, or slice a column.
        names = {canonical(variable.name) for variable in self.variables}
        pairs = {frozenset((block.x, block.y)) for block in self.blocks}
        if len(names) < len(self.variables) or len(pairs) < len(self.blocks):
            raise InputError("a question may name each column and each table only once")
        if self.cells > limits.MAX_CELLS:
            raise InputError(
                f"{self.cells:,} cells are more than the limit of {limits.MAX_CELLS:,}"
            )

    def _check_shape(self, block: Block) -> None:
        if not self.variables and block.x is None and block.y is None:
            return
        known = range(len(self.variables))
        if block.y is None or block.y not in known or not (block.x is None or block.x in known):
            raise InputError("a table refers to an unknown variable")
        if block != self.block_of(self.variables, block.x, block.y):
            raise InputError("a table's shape does not match its variables' levels")

    @staticmethod
    def block_of(variables: Sequence[Variable], x: int | None, y: int) -> Block:
        if x is None:
            return Block(1, 1, variables[y].size, x, y)
        return Block(len(variables[x].vocabulary) or 1, variables[x].size, variables[y].size, x, y)

    @property
    def cells(self) -> int:
        return sum(block.cells for block in self.blocks)

    @property
    def tables(self) -> int:
        return sum(block.count for block in self.blocks)


class Source(Protocol):
    """One site's data."""

    def tables(self, question: Question) -> Sequence[object]:
        """Return the counts for each block."""

    def labels(self, question: Question, most: int) -> list[set[str]]:
        """Return, for each variable without levels, the canonical labels that occur."""


def checked_tables(source: Source, question: Question) -> list[Counts]:
    """Return the site's counts as one 3-D array per block."""
    stacks = []
    for block, values in zip(question.blocks, source.tables(question), strict=True):
        try:
            counts = as_counts(values)
        except InputError as error:
            raise SiteError(str(error)) from None
        if (1,) * (3 - counts.ndim) + counts.shape != block.shape:
            wanted = block.shape if block.count > 1 else block.shape[1:]
            raise SiteError(f"the site's counts do not have the shape {wanted}")
        stacks.append(counts.reshape(block.shape))
    return stacks
