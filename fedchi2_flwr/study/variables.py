"""A variable: a column or a formula, and how its values become levels."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.study.formulas import Formula, Quoted, Reference, ValueType, gives, outcomes
from fedchi2_flwr.study.labels import canonical, in_natural_order, is_number, is_too_long
from fedchi2_flwr.text import LONGEST_QUOTE

Value = str | int | float | bool

# The ways to name the levels of a formula that is false or true. The first is the usual one.
_TRUTH_LEVELS = (("no", "yes"), ("False", "True"), ("0", "1"))


class Variable(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, dict=True
):
    """A column and its levels: declared, cut at `edges`, or to be discovered if neither.

    Attributes
    ----------
    levels
        The values that the column may have, in the order of a table's rows or columns.
    aliases
        Other values, each with the level that it stands for. One that leads to "" is missing.
    edges
        Cut points that make intervals of a column of numbers. Each includes its lower edge.
    verbatim
        Whether case and trailing zeros tell two values apart.
    vocabulary
        Terms to look for in a column of text. Each makes one table of absence and presence.
    scores
        The levels' places on a scale, for analyses that use their order.
    other
        The level for every value that is not declared.
    missing
        Values that are left out, in this column alone.
    numeric
        Whether the column gets a mean. It then has a single level, for all its numbers.
    class_names
        Names for the intervals between the `edges`. A study file calls them `labels`.
    formula
        How the value is derived from other variables. No column of this name is then read.
    range
        The least and the greatest plausible number. Without `edges`, it makes the variable numeric.
    outside
        What a number outside the `range` does: it stops the run, is moved to the nearer end of the
        range, or counts as missing.

    Examples
    --------
    >>> Variable("age", edges=(50, 65)).labels
    ('< 50', '[50, 65)', '≥ 65')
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
    formula: Formula | None = None
    range: tuple[float, float] | None = None
    outside: Literal["stop", "clip", "missing"] = "stop"

    def __post_init__(self) -> None:
        name = repr(self.name[:LONGEST_QUOTE])
        self._check_range(name)
        self._fill_in_what_is_implied()
        self._check_limits(name)
        if self.edges or self.class_names:
            self._check_edges(name)
        self._check_combination(name)
        if self.labels:
            self._check_labels(name)
            self._check_aliases(name)
            self._check_outcomes(name)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The levels as text. There are none while they are still to be discovered."""
        if self.vocabulary:
            return "absent", "present"
        if self.numeric:
            return ("a number",)
        labels = tuple(map(str, self.levels))
        if self.edges:
            labels = self.class_names or self.intervals
        if self.other is None or self.key(self.other) in map(self.key, labels):
            return labels
        return (*labels, self.other)

    @property
    def intervals(self) -> tuple[str, ...]:
        """The intervals that the `edges` make, as text."""
        edges = [f"{edge:.12g}" for edge in self.edges]
        between = [f"[{low}, {high})" for low, high in pairwise(edges)]
        return (f"< {edges[0]}", *between, f"≥ {edges[-1]}")

    @cached_property
    def size(self) -> int:
        """The number of levels, or 0 while they are still to be discovered."""
        return len(self.labels)

    @property
    def holds_numbers(self) -> bool:
        """Whether the values are read as numbers: for a mean, or to be cut into intervals."""
        return self.numeric or bool(self.edges)

    @property
    def is_whole_cohort(self) -> bool:
        """Whether it is `WHOLE_COHORT`, which stands in for the groups of a table without any."""
        return self == WHOLE_COHORT

    @property
    def second_use_of(self) -> str | None:
        """The name of the variable that this one reads anew, if its formula is that name alone."""
        return self.formula.name if isinstance(self.formula, Reference) else None

    @property
    def has_numbers_as_levels(self) -> bool:
        """Whether any declared level is a number."""
        return any(is_number(canonical(str(level))) for level in self.levels)

    @cached_property
    def truth_levels(self) -> tuple[str, str]:
        """How false and true are spelt, if the variable's formula gives those."""
        named = (pair for pair in _TRUTH_LEVELS if self.declared & set(map(self.key, pair)))
        return next(named, _TRUTH_LEVELS[0])

    @cached_property
    def marks(self) -> frozenset[str]:
        """The values that this column alone leaves out."""
        dropped = (alias for alias, level in self.aliases.items() if not self.key(level))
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
        """Return the spelling under which this column compares a value. An empty cell's is ""."""
        return canonical(str(label), self.verbatim)

    def with_levels(self, found: Iterable[str]) -> "Variable":
        """Declare the levels that were found in the data."""
        levels = set(found)
        if not levels:
            raise TooFewRecordsError(f"no site has a value in column {self.name!r}")
        # An alias for a level that no site has would lead nowhere.
        targets = levels | {""}
        aliases = {
            alias: level for alias, level in self.aliases.items() if self.key(level) in targets
        }
        return structs.replace(self, levels=in_natural_order(levels), aliases=aliases)

    def refuse_ambiguous_aliases(self) -> None:
        """Refuse one value with two aliases that disagree, such as "f" to female and "F" to fair.

        Their order would decide, and a study's approval does not cover that. It is no check on
        construction, since a policy or an approval with such aliases must still open.
        """
        first_alias: dict[str, str] = {}
        for alias, level in self.aliases.items():
            earlier = first_alias.setdefault(self.key(alias), alias)
            if self.key(self.aliases[earlier]) != self.key(level):
                raise InputError(
                    f"in {self.name!r}, aliases {earlier!r} and {alias!r} are the same value and "
                    "lead to different levels; remove one, or set verbatim = true if case matters"
                )

    def _check_range(self, name: str) -> None:
        if self.range is None:
            if self.outside != "stop":
                raise InputError(f"{name} needs a range, for `outside` to apply")
            return
        low, high = self.range
        if not (math.isfinite(low) and math.isfinite(high) and low < high):
            raise InputError(f"the range of {name} must be two finite numbers, the lower one first")
        if self.levels or self.vocabulary or self.verbatim:
            raise InputError(
                f"{name} has a range, which is for numbers, and not for levels or text"
            )

    def _fill_in_what_is_implied(self) -> None:
        """Write out what a range or a formula implies, so that equal definitions compare equal."""
        if self.range and not self.edges:
            structs.force_setattr(self, "numeric", True)
        if self.levels or not self._outcomes:
            return
        aliases = {self.key(alias): level for alias, level in self.aliases.items()}
        levels: dict[str, Value] = {}
        for outcome in self._outcomes:
            if self.key(outcome) not in self.marks:
                level = aliases.get(self.key(outcome), outcome)
                levels.setdefault(self.key(level), level)
        structs.force_setattr(self, "levels", tuple(levels.values()))
        # What was cached on the way here knew no levels.
        self.__dict__.clear()

    @property
    def _outcomes(self) -> tuple[str, ...]:
        """Every label that the formula can give, if it spells them all out itself."""
        if self.formula is None or self.holds_numbers:
            return ()
        if gives(self.formula, ValueType.TRUTH):
            return self.truth_levels
        choices = list(outcomes(self.formula))
        texts = tuple(choice.value for choice in choices if isinstance(choice, Quoted))
        return texts if len(texts) == len(choices) else ()

    def _check_outcomes(self, name: str) -> None:
        """Refuse levels that lack what the formula gives, unless `other` takes only part of it."""
        lacking = [outcome for outcome in self._outcomes if self.key(outcome) not in self.declared]
        if lacking and (self.other is None or len(lacking) == len(self._outcomes)):
            raise InputError(
                f"the formula of {name} can give {lacking[0]!r}, which is not among its levels; "
                "add it as a level or an alias, or list it under `missing`"
            )

    def _check_limits(self, name: str) -> None:
        if max(len(self.labels), len(self.missing)) > limits.MAX_LEVELS:
            raise InputError(f"{name} has more than {limits.MAX_LEVELS:,} levels")
        values = (*self.aliases, *self.aliases.values(), *self.missing)
        texts = [self.name, *self.labels, *self.vocabulary, *map(str, values)]
        if any(map(is_too_long, texts)):
            raise InputError(f"{name} has a name or label over {limits.MAX_LABEL_BYTES} bytes")

    def _check_edges(self, name: str) -> None:
        if self.edges and self.levels:
            raise InputError(f"{name} can have edges or levels, but not both")
        is_increasing = all(low < high for low, high in pairwise(self.edges))
        if not (is_increasing and all(map(math.isfinite, self.edges))):
            raise InputError(f"the edges of {name} must be finite and increasing")
        if self.class_names and (not self.edges or len(self.class_names) != len(self.edges) + 1):
            raise InputError(f"{name} needs edges, and one label more than it has edges")

    def _check_combination(self, name: str) -> None:
        """Refuse fields that contradict one another, or that need another one."""
        if len({term.casefold() for term in self.vocabulary}) < len(self.vocabulary):
            raise InputError("the vocabulary lists a term twice")
        if self.numeric and (self.levels or self.edges or self.vocabulary or self.verbatim):
            raise InputError(f"{name} is numeric, so it has no levels or edges")
        if self.vocabulary and self.formula:
            raise InputError(f"{name} is text, which a formula cannot give")
        if self.vocabulary and self.missing:
            raise InputError(f"{name} is text, which has no marks for missing values")
        if self.other is not None and not (self.levels or self.edges):
            raise InputError(
                f"{name} needs declared levels, for `other` to catch the rest. A numeric column "
                "takes no `other`: list its values that are no numbers under `missing`"
            )
        are_scores_finite = all(map(math.isfinite, self.scores))
        if self.scores and not (are_scores_finite and len(self.scores) == len(self.labels)):
            raise InputError(f"{name} needs declared levels, and one finite score for each")

    def _check_labels(self, name: str) -> None:
        if len(self.places) < len(self.labels) or "" in self.places:
            raise InputError(
                f"{name} has an empty level, or two that differ only in spelling; "
                "set verbatim = true if case matters"
            )
        if self.marks:
            both = self.marks.intersection(map(self.key, self.levels))
            if both:
                raise InputError(f"in {name}, {min(both)!r} is both a level and missing")

    def _check_aliases(self, name: str) -> None:
        for alias, level in self.aliases.items():
            source = self.key(alias)
            target = self.key(level)
            leads_to_level = target in self.places
            leads_nowhere = target != "" and not leads_to_level
            renames_a_level = source in self.places and source != target
            if self.levels and (leads_nowhere or renames_a_level):
                raise InputError(f"in {name}, alias {alias!r} must lead to one of the levels")
            # A target that is both a number and an interval's label would be ambiguous.
            if self.holds_numbers and target and leads_to_level == is_number(target):
                raise InputError(f"in {name}, alias {alias!r} must lead to a number, or a label")


# A table of one cohort is a table with a single group, so every rule on groups holds for it too.
# This variable puts each record in that group, and reads no column. Plans store it as it is.
WHOLE_COHORT = Variable("(all records)", formula=Quoted("Overall"))
