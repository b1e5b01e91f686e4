"""A formula: how a derived variable is worked out from the other values of one record.

A formula is data. It is a tree of the four kinds of node below, whose operators are all listed in
`SIGNATURES`, and no part of it is ever run as code. `weight / height ** 2` is::

    Operation("/", (Reference("weight"), Operation("**", (Reference("height"), Numeral(2.0)))))

`formula_parser` makes the tree from text, on the analyst's side. `derivations` ties its names to
their definitions, and `site.derived` works it out. `str` gives text that parses to the same tree.
"""

import keyword
import math
from collections.abc import Iterator
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import NamedTuple

import msgspec

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.labels import canonical, is_too_long
from fedchi2_flwr.text import LONGEST_QUOTE

ADVICE_ON_BRANCHES = (
    "Every site needs the columns of both branches of a formula's `if`. A site that never takes "
    "one branch can add its columns with empty cells"
)


class ValueType(StrEnum):
    """What a part of a formula stands for. The values are the words that messages use."""

    NUMBER = "a number"
    DATE = "a date"
    LABEL = "text"
    TRUTH = "true or false"


class Signature(NamedTuple):
    """What an operator takes and gives. None stands for whichever type its operands share."""

    fewest: int
    most: int
    takes: ValueType | None
    gives: ValueType | None


class _Precedence(IntEnum):
    """How tightly an operator binds, as in Python."""

    CHOICE = 1
    OR = 2
    AND = 3
    NOT = 4
    COMPARISON = 5
    SUM = 6
    PRODUCT = 7
    SIGN = 8
    POWER = 9
    ATOM = 10


ORDERINGS = ("<", "<=", ">", ">=")
MEMBERSHIPS = ("in", "not in")
PRESENCES = ("is missing", "is present")
RELATIONS = ("==", "!=", *ORDERINGS, *MEMBERSHIPS, *PRESENCES)
# A float has about this many decimal digits.
MOST_DECIMALS = 15

_MANY = limits.MAX_FORMULA_PARTS
_NUMBER = ValueType.NUMBER
_TRUTH = ValueType.TRUTH
FUNCTIONS = {
    **dict.fromkeys(
        ("abs", "sqrt", "exp", "log", "log10", "floor", "ceil"), Signature(1, 1, _NUMBER, _NUMBER)
    ),
    "round": Signature(1, 2, _NUMBER, _NUMBER),
    "min": Signature(2, _MANY, None, None),
    "max": Signature(2, _MANY, None, None),
    "days_between": Signature(2, 2, ValueType.DATE, _NUMBER),
    "year": Signature(1, 1, ValueType.DATE, _NUMBER),
}
SIGNATURES = {
    **FUNCTIONS,
    # With more than two operands these apply from the left, so that a long sum is not deep.
    **dict.fromkeys(("+", "-", "*", "/", "//", "%"), Signature(2, _MANY, _NUMBER, _NUMBER)),
    **dict.fromkeys(("and", "or"), Signature(2, _MANY, _TRUTH, _TRUTH)),
    "**": Signature(2, 2, _NUMBER, _NUMBER),
    "negative": Signature(1, 1, _NUMBER, _NUMBER),
    "not": Signature(1, 1, _TRUTH, _TRUTH),
    **dict.fromkeys(("==", "!=", *ORDERINGS), Signature(2, 2, None, _TRUTH)),
    # The value, and then the constants of the list.
    **dict.fromkeys(MEMBERSHIPS, Signature(2, _MANY, None, _TRUTH)),
    **dict.fromkeys(PRESENCES, Signature(1, 1, None, _TRUTH)),
    # The test, the value if it is true, and the value if it is false.
    "if": Signature(3, 3, None, None),
    **dict.fromkeys(("True", "False"), Signature(0, 0, None, _TRUTH)),
    "None": Signature(0, 0, None, None),
}
_PRECEDENCES = {
    "if": _Precedence.CHOICE,
    "or": _Precedence.OR,
    "and": _Precedence.AND,
    "not": _Precedence.NOT,
    **dict.fromkeys(RELATIONS, _Precedence.COMPARISON),
    **dict.fromkeys(("+", "-"), _Precedence.SUM),
    **dict.fromkeys(("*", "/", "//", "%"), _Precedence.PRODUCT),
    "negative": _Precedence.SIGN,
    "**": _Precedence.POWER,
}


class _Node(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """A part of a formula."""


class Reference(_Node, frozen=True, tag="name"):
    """The value of a column, or of another derived variable."""

    name: str

    def __post_init__(self) -> None:
        # With a backtick in it, one name could be shown as several.
        if not canonical(self.name) or is_too_long(self.name) or "`" in self.name:
            raise InputError(
                f"a name in a formula has 1 to {limits.MAX_LABEL_BYTES} bytes, and no backtick"
            )

    def __str__(self) -> str:
        is_plain = self.name.isidentifier() and not keyword.iskeyword(self.name)
        return self.name if is_plain else f"`{self.name}`"


class Numeral(_Node, frozen=True, tag="number"):
    """A constant number."""

    value: float

    def __post_init__(self) -> None:
        if not math.isfinite(self.value):
            raise InputError("a number in a formula must be finite")

    def __str__(self) -> str:
        return repr(float(self.value)).removesuffix(".0")


class Quoted(_Node, frozen=True, tag="text"):
    """A constant in quotes: a label, or a date such as '2026-01-31'."""

    value: str

    def __post_init__(self) -> None:
        if not canonical(self.value):
            raise InputError("empty text is a missing value; write `x is missing`, or None")
        if is_too_long(self.value):
            raise InputError(f"text in a formula has at most {limits.MAX_LABEL_BYTES} bytes")

    def __str__(self) -> str:
        return repr(self.value)


class Operation(_Node, frozen=True, tag="operation"):
    """One of the operators in `SIGNATURES`, applied to its operands."""

    operator: str
    operands: "tuple[Formula, ...]"

    def __post_init__(self) -> None:
        if self.operator not in SIGNATURES:
            raise InputError(f"a formula has no operator {self.operator[:LONGEST_QUOTE]!r}")
        if self.size > limits.MAX_FORMULA_PARTS or self.depth > limits.MAX_FORMULA_DEPTH:
            raise too_large()
        self._check_operands()

    @cached_property
    def size(self) -> int:
        """The number of nodes in the tree."""
        return 1 + sum(node.size if isinstance(node, Operation) else 1 for node in self.operands)

    @cached_property
    def depth(self) -> int:
        """The number of operations on the longest way down the tree."""
        below = [node.depth for node in self.operands if isinstance(node, Operation)]
        return 1 + max(below, default=0)

    @property
    def alternatives(self) -> "tuple[Formula, ...]":
        """The operands of which the result is one: those of min and max, or the branches of if."""
        if self.operator == "if":
            return self.operands[1:]
        return self.operands if self.operator in ("min", "max") else ()

    def __str__(self) -> str:
        operator = self.operator
        if operator in FUNCTIONS:
            return f"{operator}({', '.join(map(str, self.operands))})"
        if not self.operands:
            return operator
        own = _PRECEDENCES[operator]
        first, *rest = (_bracketed(operand, own + 1) for operand in self.operands)
        if operator == "if":
            return f"{rest[0]} if {first} else {_bracketed(self.operands[2], own)}"
        if operator == "negative":
            return f"-{first}"
        if operator == "not":
            return f"not {first}"
        if operator in PRESENCES:
            return f"{first} {operator}"
        if operator in MEMBERSHIPS:
            return f"{first} {operator} [{', '.join(rest)}]"
        if own in (_Precedence.SUM, _Precedence.PRODUCT):
            first = _bracketed(self.operands[0], own)
        return f" {operator} ".join([first, *rest])

    def _check_operands(self) -> None:
        fewest, most, _, _ = SIGNATURES[self.operator]
        later = self.operands[1:]
        if self.operator in MEMBERSHIPS and not (later and all(map(is_constant, later))):
            raise InputError("`in` takes a list of numbers, or of text in quotes")
        if not fewest <= len(self.operands) <= most:
            raise InputError(
                f"{self.operator} takes {_in_words(fewest, most)}, and not {len(self.operands)}"
            )
        if self.operator == "round" and not all(map(_is_count_of_decimals, later)):
            raise InputError(
                f"round takes a whole number of decimals, from -{MOST_DECIMALS} to {MOST_DECIMALS}"
            )


Formula = Reference | Numeral | Quoted | Operation

NO_VALUE = Operation("None", ())


def too_large() -> InputError:
    """Return the error for a formula beyond the limits."""
    return InputError(
        f"a formula has at most {limits.MAX_FORMULA_PARTS:,} parts, nested at most "
        f"{limits.MAX_FORMULA_DEPTH} deep, with those of the derived variables that it uses"
    )


def is_constant(node: Formula) -> bool:
    """Whether the node is a number, text, True or False."""
    if isinstance(node, Operation):
        return node.operator in ("True", "False")
    return not isinstance(node, Reference)


def names_in(formula: Formula) -> Iterator[str]:
    """Yield each name that the formula reads, as often as it occurs."""
    if isinstance(formula, Reference):
        yield formula.name
    elif isinstance(formula, Operation):
        for operand in formula.operands:
            yield from names_in(operand)


def outcomes(formula: Formula) -> Iterator[Formula]:
    """Yield the parts that the formula chooses its value from, other than None."""
    if isinstance(formula, Operation) and formula.operator == "if":
        for branch in formula.alternatives:
            yield from outcomes(branch)
    elif formula != NO_VALUE:
        yield formula


def gives(formula: Formula | None, value_type: ValueType) -> bool:
    """Whether a formula shows by its own operators, whatever its inputs, that it has this type."""
    if formula is None:
        return False
    types = {
        SIGNATURES[outcome.operator].gives if isinstance(outcome, Operation) else None
        for outcome in outcomes(formula)
    }
    return types == {value_type}


def _in_words(fewest: int, most: int) -> str:
    if most == _MANY:
        return f"{fewest} or more values"
    if fewest < most:
        return f"{fewest} or {most} values"
    return "1 value" if most == 1 else f"{most} values"


def _is_count_of_decimals(node: Formula) -> bool:
    return isinstance(node, Numeral) and node.value % 1 == 0 and abs(node.value) <= MOST_DECIMALS


def _bracketed(node: Formula, loosest: int) -> str:
    """Write an operand, in brackets if it binds more loosely than its place allows."""
    precedence = _Precedence.ATOM
    if isinstance(node, Operation):
        precedence = _PRECEDENCES.get(node.operator, _Precedence.ATOM)
    elif isinstance(node, Numeral) and str(node).startswith("-"):
        precedence = _Precedence.SIGN
    return str(node) if precedence >= loosest else f"({node})"
