"""A subgroup: conditions that a record must meet. They are parsed, and never run as code."""

import csv
import re
from collections.abc import Callable
from typing import Literal, cast

import msgspec

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.labels import canonical, is_number
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing, suggestion

Relation = Literal["==", "!=", "<", "<=", ">", ">=", "in"]

DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SYMBOL = r"==|!=|<=|>=|=(?![<>])|<(?!>)|>"
_QUOTED = r"""`[^`]+`|"[^"]+"|'[^']+'"""
# A column's name can hold " in ", and a value can begin with "<". Spaces tell which is meant.
_FORMS = [
    re.compile(form)
    for form in (
        rf"({_QUOTED}) ?({_SYMBOL}|in )(.+)",
        rf"([^<>=!]+) ({_SYMBOL}) (.+)",
        r"([^<>=!]+?) (in) (.+)",
        rf"([^<>=!]+)({_SYMBOL})(.+)",
    )
]
_SECOND_CONDITION = re.compile(rf"( and | or |[&|]).*({_SYMBOL}| in )", re.IGNORECASE)


class Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """It applies after the column's marks and aliases. A missing value meets no condition."""

    variable: Variable
    relation: Relation
    values: tuple[str, ...]

    def __post_init__(self) -> None:
        variable, name = self.variable, repr(self.variable.name[:60])
        if not 0 < len(self.values) <= (limits.MAX_LEVELS if self.relation == "in" else 1):
            raise InputError(f"the condition on {name} has too few or too many values")
        if any(len(v.encode(errors="replace")) > limits.MAX_LABEL_BYTES for v in self.values):
            raise InputError(f"the condition on {name} has a value that is too long")
        if variable.vocabulary or not all(map(variable.key, self.values)):
            raise InputError(f"the condition on {name} needs a value, and a column that is no text")
        for value in () if self.by_level or not variable.levels else self.values:
            if not (self.is_ordering and is_number(canonical(value))):
                raise InputError(
                    f"{name} has no level {value!r}. {suggestion(value, variable.labels)}"
                )
        bound = canonical(self.values[0])
        if self.is_ordering and not (self.by_level or is_number(bound) or DATE.fullmatch(bound)):
            raise InputError(
                f"{name} can be compared with a number, a date such as 2026-01-31, or one of its "
                f"declared levels, and not with {self.values[0]!r}"
            )

    @property
    def is_ordering(self) -> bool:
        return self.relation not in ("==", "!=", "in")

    @property
    def by_level(self) -> bool:
        """Whether the values name levels. A number is compared as one, whatever their order."""
        variable, keys = self.variable, set(map(self.variable.key, self.values))
        if (self.is_ordering or variable.edges) and any(map(is_number, keys)):
            return False
        return keys <= set(map(variable.key, variable.labels))

    @property
    def keeps_levels_whole(self) -> bool:
        if self.by_level or not self.variable.edges:
            return self.by_level or self.variable.other is None
        bound = canonical(self.values[0])
        return (
            self.relation in ("<", ">=")
            and is_number(bound)
            and float(bound) in self.variable.edges
        )

    def __str__(self) -> str:
        values = [v if re.fullmatch(r"[\w.+-]+", v) else listing([v], None) for v in self.values]
        return f"{self.variable.name} {self.relation} {', '.join(values)}"


def parsed(text: str, variable: Callable[[str], Variable]) -> Condition:
    """`variable` gives a column's definition."""
    line = " ".join(text.split())
    match = next(filter(None, (form.fullmatch(line) for form in _FORMS)), None)
    if match is None or (_SECOND_CONDITION.search(match[3]) and not _is_quoted(match[3].strip())):
        raise InputError(
            f"where: {text[:200]!r} is not one condition such as 'age >= 55' or 'ward in A,B'. "
            "Repeat the setting for several, and quote a name or value that holds an operator"
        )
    name, relation, rest = (part.strip() for part in match.groups())
    values = [rest]
    if relation == "in":
        quote = "'" if re.search(r"(^|, ?)'", rest) else '"'
        values = next(csv.reader([rest], quotechar=quote, skipinitialspace=True))
    return Condition(
        variable(_bare(name)),
        cast(Relation, "==" if relation == "=" else relation),
        tuple(_bare(value.strip()) for value in values),
    )


def _is_quoted(text: str) -> bool:
    return re.fullmatch(_QUOTED, text) is not None


def _bare(text: str) -> str:
    return text[1:-1] if _is_quoted(text) else text
