"""A question's formulas, with each name tied to its definition and each part given a type.

A column has no type of its own. Its place in a formula says how it is read::

    weight / 2                     weight as a number
    days_between(start, end)       start and end as dates
    sex == 'F'                     as the condition `sex == F` reads it
    min(death, last_visit)         as whatever the result is used for, and else as numbers

The result is a tree of steps, which `site.derived` follows. Both sides build it when they make or
decode a question, so a formula that makes no sense is refused before any record is read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.formulas import (
    NO_VALUE,
    ORDERINGS,
    PRESENCES,
    RELATIONS,
    SIGNATURES,
    Formula,
    Numeral,
    Operation,
    Quoted,
    Reference,
    ValueType,
    is_constant,
    names_in,
    too_large,
)
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.subgroups import Condition, Relation, day_in
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import LONGEST_QUOTE

# The relation that holds with the two sides swapped.
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**", "sqrt", "log", "log10")
_ADVICE = {
    (ValueType.DATE, ValueType.NUMBER): "; count days with days_between(start, end)",
    (ValueType.LABEL, ValueType.NUMBER): "; write a number without quotes, and a name in backticks",
    (ValueType.LABEL, ValueType.DATE): "; write a date as '2026-01-31'",
}


@dataclass(frozen=True)
class Read:
    """A step that gives a variable's value, as one type."""

    variable: Variable
    type: ValueType


@dataclass(frozen=True)
class Fixed:
    """A step that gives a constant. A date is its day's ordinal, and None is a missing value."""

    value: float | str | None
    type: ValueType


@dataclass(frozen=True)
class Applied:
    """A step that applies an operator to the results of other steps."""

    operator: str
    operands: "tuple[FormulaStep, ...]"
    type: ValueType


# A variable compared with constants is a Condition, so that it means what it does in `where`.
FormulaStep = Read | Fixed | Applied | Condition
# A comparison's variable, its relation and its values.
_ComparisonKey = tuple[str, str, tuple[str, ...]]


def inputs_of(users: Iterable[Variable], define: Callable[[str], Variable]) -> list[Variable]:
    """Return the variables that the users' formulas read, directly or through other formulas.

    Each comes after all that it reads itself. Cycles and formulas that are too large are refused.
    """
    search = _InputSearch(define)
    for user in users:
        search.extent(user, ())
    return list(search.found.values())


class _InputSearch:
    """A depth-first search through formulas, which measures them as if they were written out."""

    def __init__(self, define: Callable[[str], Variable]) -> None:
        self.found: dict[str, Variable] = {}
        self._define = define
        self._extents: dict[str, tuple[int, int]] = {}

    def extent(self, variable: Variable, users: tuple[str, ...]) -> tuple[int, int]:
        """Return the size and the depth of a variable's formula. `users` led to the variable."""
        formula = variable.formula
        if formula is None:
            return 0, 0
        key = canonical(variable.name)
        if key in self._extents:
            return self._extents[key]
        path = (*users, variable.name)
        if key in map(canonical, users):
            raise InputError(
                f"{variable.name!r} is derived from itself ({' → '.join(path)}). Give a derived "
                "variable another name than the column that it reads"
            )
        size, depth = (formula.size, formula.depth) if isinstance(formula, Operation) else (1, 1)
        depth_below = 0
        if len(path) > limits.MAX_FORMULA_DEPTH:
            raise _in_formula(path[0], too_large())
        for name in names_in(formula):
            source = self._define(name)
            source_size, source_depth = self.extent(source, path)
            self.found.setdefault(canonical(name), source)
            size += source_size
            depth_below = max(depth_below, source_depth)
        depth += depth_below
        if size > limits.MAX_FORMULA_PARTS or depth > limits.MAX_FORMULA_DEPTH:
            raise _in_formula(variable.name, too_large())
        self._extents[key] = size, depth
        return size, depth


class Derivations:
    """The steps of each derived variable, and the types as which each name is read.

    Parameters
    ----------
    variables, conditions
        What the question counts, and each single condition of its subgroup.
    define
        Gives the definition under which formulas read a name.
    """

    def __init__(
        self,
        variables: Iterable[Variable],
        conditions: Iterable[Condition],
        define: Callable[[str], Variable],
    ) -> None:
        self._define = define
        self._uses: dict[str, set[ValueType]] = defaultdict(set)
        self._steps: dict[str, FormulaStep] = {}
        self._own_types: dict[str, ValueType | None] = {}
        self._conditions: dict[_ComparisonKey, Condition] = {}
        self._on_numbers: dict[_ComparisonKey, Condition] = {}
        self._calculated_with: set[str] = set()

        users = []
        for variable in variables:
            users.append(variable)
            self._note(variable, ValueType.NUMBER if variable.holds_numbers else ValueType.LABEL)
        for condition in conditions:
            users.append(condition.variable)
            self._note(condition.variable, condition.compares)
        self.inputs = inputs_of(users, define)

        # A formula's type can depend on its uses, so each is taken after all that read it.
        input_names = {canonical(variable.name) for variable in self.inputs}
        outermost = [user for user in users if canonical(user.name) not in input_names]
        derived = [variable for variable in (*self.inputs, *outermost) if variable.formula]
        if len({canonical(variable.name) for variable in derived}) > limits.MAX_DERIVED_VARIABLES:
            raise InputError(f"a study has at most {limits.MAX_DERIVED_VARIABLES} formulas")
        for variable in reversed(derived):
            try:
                self._derive(variable)
            except InputError as error:
                raise _in_formula(variable.name, error) from None

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """Each comparison within a formula that means what it does in `where`, once."""
        return tuple(self._conditions.values())

    @property
    def comparisons(self) -> tuple[Condition, ...]:
        """The `conditions`, and those such as `sex == 2`, whose numbers may be a site's codes.

        Left out is a guard such as `b != 0` beside `a / b`, for which no record needs a 0.
        """
        on_codes = [
            comparison
            for key, comparison in self._on_numbers.items()
            if key not in self._conditions
            and not (comparison.values == ("0",) and key[0] in self._calculated_with)
        ]
        return *self.conditions, *on_codes

    def steps(self, variable: Variable) -> FormulaStep:
        """Return the last step of a derived variable, which holds the earlier ones."""
        return self._steps[canonical(variable.name)]

    def read_as(self, variable: Variable) -> set[ValueType]:
        """Return the types as which tables, conditions and formulas read the variable's name.

        There are none for a column of which they only ask whether it is missing.
        """
        return self._uses.get(canonical(variable.name), set())

    def _note(self, variable: Variable, use: ValueType | None) -> None:
        if use is not None:
            self._uses[canonical(variable.name)].add(use)

    def _derive(self, variable: Variable) -> None:
        formula = variable.formula
        key = canonical(variable.name)
        if formula is None or key in self._steps:
            return
        if not (any(names_in(formula)) or variable.is_whole_cohort):
            raise _names_no_column(formula)
        uses = self.read_as(variable)
        if isinstance(formula, Reference):
            # A second use of a column passes its cells on, whatever they are read as.
            source = self._source(formula)
            for use in uses:
                self._note(source, use)
            self._steps[key] = Read(source, ValueType.LABEL)
            return
        value_type = self._type_of(formula) or _type_by_use(formula, uses)
        if variable.holds_numbers and value_type is ValueType.DATE:
            raise _mismatch(formula, value_type, ValueType.NUMBER)
        if ValueType.DATE in uses and value_type in (ValueType.NUMBER, ValueType.TRUTH):
            raise _mismatch(formula, value_type, ValueType.DATE)
        self._steps[key] = self._step(formula, value_type)

    def _source(self, reference: Reference) -> Variable:
        source = self._define(reference.name)
        if source.vocabulary:
            raise InputError(f"{source.name!r} has a vocabulary, so only a screening can read it")
        return source

    def _type_of(self, node: Formula) -> ValueType | None:
        """Return the type that a part has wherever it stands, or None if its place decides."""
        if isinstance(node, Numeral):
            return ValueType.NUMBER
        if isinstance(node, Quoted):
            return ValueType.DATE if day_in(node.value) else ValueType.LABEL
        if isinstance(node, Reference):
            return self._own_type(self._define(node.name))
        return SIGNATURES[node.operator].gives or self._shared_type(node.alternatives)

    def _own_type(self, variable: Variable) -> ValueType | None:
        if variable.numeric:
            return ValueType.NUMBER
        if variable.formula is None or variable.edges:
            return None
        key = canonical(variable.name)
        if key not in self._own_types:
            self._own_types[key] = self._type_of(variable.formula)
        # Under other names than `truth_levels`, true and false are labels like any others.
        is_renamed = variable.aliases or variable.other is not None or variable.second_use_of
        if self._own_types[key] is ValueType.TRUTH and is_renamed:
            return ValueType.LABEL
        return self._own_types[key]

    def _shared_type(self, nodes: Iterable[Formula]) -> ValueType | None:
        """Return the type of parts that must have the same. Among numbers, true counts as 1."""
        types = set(map(self._type_of, nodes))
        in_order = (ValueType.NUMBER, ValueType.LABEL, ValueType.DATE, ValueType.TRUTH)
        return next((value_type for value_type in in_order if value_type in types), None)

    def _step(self, node: Formula, wanted: ValueType) -> FormulaStep:
        """Return the step that gives a part's value as the wanted type."""
        if isinstance(node, Reference):
            return self._read(node, wanted)
        if isinstance(node, Quoted) and wanted is ValueType.LABEL:
            return Fixed(node.value, wanted)
        own = self._type_of(node)
        if own is not None and not _serves_as(own, wanted):
            raise _mismatch(node, own, wanted)
        if isinstance(node, Numeral):
            return Fixed(node.value, wanted)
        if isinstance(node, Quoted):
            return Fixed(day_in(node.value), wanted)
        if not node.operands:
            return Fixed({"True": 1.0, "False": 0.0, "None": None}[node.operator], wanted)
        if node.operator in RELATIONS:
            return self._comparison(node)
        return self._applied(node, wanted)

    def _read(self, reference: Reference, wanted: ValueType) -> Read:
        source = self._source(reference)
        own = self._own_type(source)
        # A column of labels may hold truth values, which only its site can tell.
        may_be_truth = own is ValueType.TRUTH or not (source.formula or source.holds_numbers)
        if wanted is ValueType.TRUTH and not may_be_truth:
            raise InputError(
                f"{reference} is not true or false by itself. Compare it with a value, as in "
                f"{reference} == 'yes' or {reference} == 1"
            )
        if own is ValueType.TRUTH and wanted is ValueType.NUMBER:
            wanted = ValueType.TRUTH
        # Any variable has labels, and labels may spell numbers or dates.
        elif own and ValueType.LABEL not in (own, wanted) and own is not wanted:
            raise _mismatch(reference, own, wanted)
        self._note(source, ValueType.LABEL if wanted is ValueType.TRUTH else wanted)
        return Read(source, wanted)

    def _applied(self, node: Operation, wanted: ValueType) -> Applied:
        _, _, takes, gives = SIGNATURES[node.operator]
        types = [takes or wanted] * len(node.operands)
        if node.operator in _ARITHMETIC:
            sources = self._sources_among(node.operands)
            self._calculated_with.update(canonical(source.name) for source in sources)
        if node.operator == "if":
            types[0] = ValueType.TRUTH
        elif node.alternatives and wanted is ValueType.LABEL:
            raise InputError(f"{node.operator} takes numbers or dates, and not text")
        return Applied(node.operator, tuple(map(self._step, node.operands, types)), gives or wanted)

    def _comparison(self, node: Operation) -> FormulaStep:
        relation = node.operator
        operands = node.operands
        if NO_VALUE in operands:
            raise InputError("nothing can be compared with None; write `x is missing`")
        if not any(names_in(node)):
            raise _names_no_column(node)
        if relation in _MIRRORED and is_constant(operands[0]):
            relation = _MIRRORED[relation]
            operands = operands[::-1]
        left, *others = operands
        if isinstance(left, Reference) and self._is_condition(left, relation, others):
            return self._condition(self._source(left), relation, others)
        if isinstance(left, Reference) and all(isinstance(other, Numeral) for other in others):
            self._note_codes(self._source(left), relation, others)
        value_type = self._shared_type(operands)
        if value_type is None:
            is_cut = any(self._define(name).edges for name in names_in(node))
            is_ordered = relation in ORDERINGS or is_cut or any(map(_is_extreme, operands))
            value_type = ValueType.NUMBER if is_ordered else ValueType.LABEL
        if relation in ORDERINGS and value_type is ValueType.LABEL:
            raise InputError(f"{_quote(node)} puts text in order, which has none")
        if relation in ORDERINGS:
            self._refuse_ordering_words(operands)
        if relation in ("==", "!="):
            self._refuse_unquoted_level(operands)
        steps = tuple(self._step(operand, value_type) for operand in operands)
        return Applied(relation, steps, ValueType.TRUTH)

    def _is_condition(self, left: Reference, relation: str, others: list[Formula]) -> bool:
        """Say whether a comparison means what it would in `where`."""
        if not all(map(is_constant, others)):
            return False
        if relation in PRESENCES or any(isinstance(other, Quoted) for other in others):
            return True
        source = self._define(left.name)
        if self._own_type(source) is ValueType.TRUTH:
            return False
        # In `y != 0`, y is a number. In `where` it may be a code, since text has no quotes there.
        names_numbers = all(isinstance(other, Numeral) for other in others)
        return bool(source.levels or source.edges) or relation in ORDERINGS or not names_numbers

    def _condition(self, source: Variable, relation: str, constants: list[Formula]) -> Condition:
        values = tuple(node.value if isinstance(node, Quoted) else str(node) for node in constants)
        condition = Condition(source, cast(Relation, relation), values)
        self._note(source, condition.compares)
        self._conditions.setdefault((canonical(source.name), relation, values), condition)
        return condition

    def _note_codes(self, source: Variable, relation: str, numerals: list[Formula]) -> None:
        """Note numbers that a column must equal, for the check that each site has them."""
        if not (source.formula or source.holds_numbers):
            values = tuple(map(str, numerals))
            comparison = Condition(source, cast(Relation, relation), values)
            self._on_numbers.setdefault((canonical(source.name), relation, values), comparison)

    def _refuse_ordering_words(self, operands: Iterable[Formula]) -> None:
        for source in self._sources_among(operands):
            is_truth = self._own_type(source) is ValueType.TRUTH
            if source.levels and not (is_truth or source.has_numbers_as_levels):
                raise InputError(
                    f"the levels of {source.name!r} are no numbers, so it can be put in order only "
                    "against one of them, in quotes"
                )

    def _refuse_unquoted_level(self, operands: tuple[Formula, ...]) -> None:
        """Refuse sex == F, which reads a column F, if F is a level of sex."""
        sources = list(self._sources_among(operands))
        for source, other in zip(sources, reversed(sources), strict=True):
            is_level = other is not source and source.key(other.name) in source.places
            if is_level and other == Variable(other.name):
                raise InputError(f"put the level {other.name!r} of {source.name!r} in quotes")

    def _sources_among(self, operands: Iterable[Formula]) -> Iterator[Variable]:
        return (self._define(node.name) for node in operands if isinstance(node, Reference))


def _type_by_use(formula: Formula, uses: set[ValueType]) -> ValueType:
    """Choose the type of a formula that only picks among columns, such as `a if c else b`."""
    if ValueType.DATE in uses:
        return ValueType.DATE
    if ValueType.NUMBER in uses or _is_extreme(formula):
        return ValueType.NUMBER
    return ValueType.LABEL


def _is_extreme(node: Formula) -> bool:
    """Whether the value can be that of a min or a max, which text does not have."""
    if not isinstance(node, Operation):
        return False
    return node.operator in ("min", "max") or any(map(_is_extreme, node.alternatives))


def _serves_as(own: ValueType, wanted: ValueType) -> bool:
    return own is wanted or (own, wanted) == (ValueType.TRUTH, ValueType.NUMBER)


def _names_no_column(node: Formula) -> InputError:
    return InputError(f"{_quote(node)} names no column. Put a name in backticks, and not in quotes")


def _mismatch(node: Formula, own: ValueType, wanted: ValueType) -> InputError:
    advice = _ADVICE.get((own, wanted), "")
    return InputError(f"{_quote(node)} is {own}, where {wanted} is needed{advice}")


def _quote(node: Formula) -> str:
    return str(node)[:LONGEST_QUOTE]


def _in_formula(name: str, error: InputError) -> InputError:
    return InputError(f"in the formula of {name!r}: {error}")
