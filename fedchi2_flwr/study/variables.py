"""A variable: a column, and how its values become levels."""

import math
from collections.abc import Iterable
from itertools import pairwise

import msgspec
from msgspec import structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.labels import canonical, in_natural_order


class Variable(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A column and its levels: declared, cut at `edges`, or to be discovered if neither.

    A column with a `vocabulary` is text, and makes one table of absence and presence per term.
    `scores` place the levels on a scale, for analyses that use their order. `other` is the
    level for every value that is not declared.
    """

    name: str
    levels: tuple[str | int | float | bool, ...] = ()
    aliases: dict[str, str | int | float | bool] = {}
    edges: tuple[float, ...] = ()
    verbatim: bool = False
    vocabulary: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    other: str | None = None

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
        if self.other is not None and not self.levels:
            raise InputError(f"{name} needs declared levels, for `other` to catch the rest")
        if self.scores and (
            len(self.scores) != len(labels) or not all(map(math.isfinite, self.scores))
        ):
            raise InputError(f"{name} needs declared levels, and one finite score for each")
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
            levels = tuple(map(str, self.levels))
            if self.other is None or self.key(self.other) in map(self.key, levels):
                return levels
            return (*levels, self.other)
        edges = [f"{edge:.12g}" for edge in self.edges]
        return (f"< {edges[0]}", *(f"[{a}, {b})" for a, b in pairwise(edges)), f"≥ {edges[-1]}")

    @property
    def size(self) -> int:
        if self.other is not None:
            return len(self.labels)
        return 2 if self.vocabulary else len(self.edges) + 1 if self.edges else len(self.levels)

    def key(self, label: object) -> str:
        return canonical(str(label), self.verbatim)

    def with_levels(self, found: Iterable[str]) -> "Variable":
        """Declare the levels that were found in the data."""
        if not (levels := set(found)):
            raise InputError(f"no site has a value in column {self.name!r}")
        aliases = {alias: to for alias, to in self.aliases.items() if self.key(to) in levels}
        return structs.replace(self, levels=in_natural_order(levels), aliases=aliases)
