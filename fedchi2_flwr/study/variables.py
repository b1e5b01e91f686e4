"""A variable: a column, and how its values become levels."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise

import msgspec
from msgspec import structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.labels import canonical, in_natural_order, is_number

Value = str | int | float | bool


class Variable(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, dict=True
):
    """A column and its levels: declared, cut at `edges`, or to be discovered if neither.

    A column with a `vocabulary` is text, and makes one table of absence and presence per term.
    `scores` place the levels on a scale, for analyses that use their order. `other` is the
    level for every value that is not declared. `class_names` are what a study file calls `labels`.
    A `numeric` column has a mean, and a single level for all its numbers.
    """

    name: str
    levels: tuple[Value, ...] = ()
    aliases: dict[str, Value] = {}
    edges: tuple[float, ...] = ()
    verbatim: bool = False
    vocabulary: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    other: str | None = None
    missing: tuple[Value, ...] = ()
    numeric: bool = False
    class_names: tuple[str, ...] = msgspec.field(default=(), name="labels")

    def __post_init__(self) -> None:
        name, labels = repr(self.name[:60]), self.labels
        if max(len(labels), len(self.missing)) > limits.MAX_LEVELS:
            raise InputError(f"{name} has more than {limits.MAX_LEVELS:,} levels")
        values = (*self.aliases, *self.aliases.values(), *self.missing)
        texts = [self.name, *labels, *self.vocabulary, *map(str, values)]
        if any(len(text.encode(errors="replace")) > limits.MAX_LABEL_BYTES for text in texts):
            raise InputError(f"{name} has a name or label over {limits.MAX_LABEL_BYTES} bytes")
        if self.edges or self.class_names:
            self._check_edges(name)
        if len({term.casefold() for term in self.vocabulary}) < len(self.vocabulary):
            raise InputError("the vocabulary lists a term twice")
        if self.numeric and (self.levels or self.edges or self.vocabulary or self.verbatim):
            raise InputError(f"{name} is numeric, so it has no levels or edges")
        if self.vocabulary and self.missing:
            raise InputError(f"{name} is text, which has no marks for missing values")
        if self.other is not None and not (self.levels or self.edges):
            raise InputError(f"{name} needs declared levels, for `other` to catch the rest")
        if self.scores and (
            len(self.scores) != len(labels) or not all(map(math.isfinite, self.scores))
        ):
            raise InputError(f"{name} needs declared levels, and one finite score for each")
        if labels:
            self._check_labels(name)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The levels as text. An interval includes its lower edge."""
        if self.vocabulary:
            return "absent", "present"
        if self.numeric:
            return ("a number",)
        levels = (self.class_names or self.intervals) if self.edges else (*map(str, self.levels),)
        if self.other is None or self.key(self.other) in map(self.key, levels):
            return levels
        return (*levels, self.other)

    @property
    def intervals(self) -> tuple[str, ...]:
        edges = [f"{edge:.12g}" for edge in self.edges]
        return (f"< {edges[0]}", *(f"[{a}, {b})" for a, b in pairwise(edges)), f"≥ {edges[-1]}")

    @cached_property
    def size(self) -> int:
        if self.other is not None or self.numeric:
            return len(self.labels)
        return 2 if self.vocabulary else len(self.edges) + 1 if self.edges else len(self.levels)

    @property
    def holds_numbers(self) -> bool:
        return self.numeric or bool(self.edges)

    @cached_property
    def marks(self) -> frozenset[str]:
        """The values that this column alone leaves out."""
        dropped = (alias for alias, to in self.aliases.items() if not self.key(to))
        return frozenset(map(self.key, (*self.missing, *dropped))) - {""}

    @cached_property
    def declared(self) -> frozenset[str]:
        """The values that the definition names: as a level, as an alias or as missing."""
        return frozenset(map(self.key, (*self.levels, *self.aliases, *self.missing)))

    @cached_property
    def places(self) -> Mapping[str, int]:
        """Each level's position, by its canonical label."""
        return {self.key(label): place for place, label in enumerate(self.labels)}

    def key(self, label: object) -> str:
        return canonical(str(label), self.verbatim)

    def with_levels(self, found: Iterable[str]) -> "Variable":
        """Declare the levels that were found in the data."""
        if not (levels := set(found)):
            raise InputError(f"no site has a value in column {self.name!r}")
        aliases = {a: to for a, to in self.aliases.items() if self.key(to) in {*levels, ""}}
        return structs.replace(self, levels=in_natural_order(levels), aliases=aliases)

    def _check_edges(self, name: str) -> None:
        if self.edges and self.levels:
            raise InputError(f"{name} can have edges or levels, but not both")
        if not all(map(math.isfinite, self.edges)) or any(a >= b for a, b in pairwise(self.edges)):
            raise InputError(f"the edges of {name} must be finite and increasing")
        if self.class_names and (not self.edges or len(self.class_names) != len(self.edges) + 1):
            raise InputError(f"{name} needs edges, and one label more than it has edges")

    def _check_labels(self, name: str) -> None:
        known = self.places.keys()
        if len(known) < len(self.labels) or "" in known:
            raise InputError(
                f"{name} has an empty level, or two that differ only in spelling; "
                "set verbatim = true if case matters"
            )
        if self.marks and (both := sorted(self.marks & {*map(self.key, self.levels)})):
            raise InputError(f"in {name}, {both[0]!r} is both a level and missing")
        for alias, level in self.aliases.items():
            target = self.key(level)
            if self.levels and (target not in {*known, ""} or self.key(alias) in known - {target}):
                raise InputError(f"in {name}, alias {alias!r} must lead to one of the levels")
            if self.holds_numbers and target and (target in known) == is_number(target):
                raise InputError(f"in {name}, alias {alias!r} must lead to a number, or a label")
