"""What the sites are asked to count. Both sides check it against the limits."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError, RecordsError
from fedchi2_flwr.stats.means import GuardedSums
from fedchi2_flwr.stats.tables import Counts, as_counts
from fedchi2_flwr.study.data_issues import DataReport, RankedColumns
from fedchi2_flwr.study.derivations import Derivations, inputs_of
from fedchi2_flwr.study.formulas import Operation, ValueType
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.subgroups import Condition, meant_as_list
from fedchi2_flwr.study.variables import Variable

# A table names its variables by position. The array that a site supplies itself names none.
Table = tuple[int, ...]

DIGEST_LIMIT = 2**32
# The multipliers of SplitMix64, which spread each bit of a word over all the others.
_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


class Block(NamedTuple):
    """A table as a stack of `layers`: its last two axes are rows and columns."""

    layers: int
    rows: int
    columns: int

    @property
    def cells(self) -> int:
        """The number of cells in all layers."""
        return math.prod(self)

    @property
    def dof(self) -> int:
        """The degrees of freedom of one layer, if every level has records."""
        return (self.rows - 1) * (self.columns - 1)


class Checks(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which checks on the data the sites are asked for, besides the data issues that they saw."""

    records: bool  # whether they add their number of records, with those left out
    coded: tuple[int, ...]  # the variables whose coding is checked


class Question(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
    dict=True,
):
    """The variables of a study, or else the `shape` of the arrays that its sites supply.

    Attributes
    ----------
    missing
        Marks for a missing value in every column, besides an empty cell.
    drop_undeclared
        Whether a record outside the declared levels is left out. Otherwise it is a fault.
    is_private
        Whether the study is under differential privacy.
    checks
        The checks on the data, or None if they are off.
    where
        The conditions that a record must meet to be counted.
    same_totals
        Whether all tables of the sites' array have the same column totals.
    inputs
        The definitions under which formulas read columns and other derived variables. Like those
        in `where`, they stay as they are when discovery fills in the levels of `variables`.
    """

    variables: tuple[Variable, ...] = ()
    shape: tuple[int, ...] = ()
    missing: tuple[str, ...] = ()
    drop_undeclared: bool = False
    is_private: bool = False
    checks: Checks | None = None
    where: tuple[Condition, ...] = ()
    same_totals: bool = False
    inputs: tuple[Variable, ...] = ()

    def __post_init__(self) -> None:
        if self.shape and (self.variables or min(self.shape) < 1):
            raise InputError("a question has either variables or the shape of an array")
        if max(self.shape[-2:], default=0) > limits.MAX_LEVELS:
            raise InputError(f"a table needs 1 to {limits.MAX_LEVELS:,} levels on each side")
        # A second definition of a column would slice the first.
        if len({canonical(variable.name) for variable in self.variables}) < len(self.variables):
            raise InputError("a question may name each column only once")
        if self.variables and not self.named_variables:
            raise InputError("a question on a whole cohort must name a column")
        if len(self.conditions) > limits.MAX_CONDITIONS or (self.where and not self.variables):
            raise InputError(f"where takes up to {limits.MAX_CONDITIONS} conditions, on records")
        if self.checks:
            self._check_coded(self.checks.coded)
        self._check_formulas()
        if self.is_private:
            self._refuse_ranges_that_stop()

    def _check_formulas(self) -> None:
        """Refuse a name with two meanings, an input that nothing reads, and a senseless formula."""
        declared = self._declared
        if not self.inputs and not any(variable.formula for variable in declared):
            return
        for variable in declared:
            if variable.formula != self.definition(variable.name).formula:
                raise InputError(f"{variable.name!r} stands for two different things")
        given = [canonical(variable.name) for variable in self.inputs]
        read = {canonical(variable.name) for variable in self.derivations.inputs}
        if len(set(given)) < len(given) or not read.issuperset(given):
            raise InputError("a question's inputs are those that its formulas read, each once")

    def _refuse_ranges_that_stop(self) -> None:
        for variable in self._declared:
            if variable.range and variable.outside == "stop":
                raise InputError(
                    f"with epsilon, a value outside the range of {variable.name!r} cannot stop the "
                    'run, since that would show one record. Set outside = "clip" or "missing"'
                )

    def _check_coded(self, coded: tuple[int, ...]) -> None:
        categories = {
            place
            for place, variable in enumerate(self.variables)
            if not (variable.holds_numbers or variable.vocabulary)
        }
        is_increasing = all(first < second for first, second in pairwise(coded))
        is_valid = is_increasing and categories.issuperset(coded)
        if self.is_private or not self.variables or not is_valid:
            raise InputError("checks on the data are exact, and need columns of categories")

    @cached_property
    def undeclared(self) -> tuple[Variable, ...]:
        """The variables whose levels discovery has still to fill in."""
        return tuple(variable for variable in self.variables if not variable.size)

    @cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """Every single condition of the subgroup, with those that `or` joins taken apart."""
        return tuple(single for condition in self.where for single in condition.singles)

    @cached_property
    def comparisons(self) -> tuple[Condition, ...]:
        """The `conditions`, and then each comparison in a formula that is read as they are."""
        return *self.conditions, *self.derivations.conditions

    def spelt_out(self, variable: Variable) -> set[str]:
        """Return the values of a variable that the study itself names, as it writes them."""
        values = {*variable.levels, *variable.aliases, *variable.aliases.values()}
        values.update(variable.missing, self.missing)
        for condition in self.comparisons:
            if canonical(condition.variable.name) == canonical(variable.name):
                values.update(condition.values)
        return set(map(str, values))

    @cached_property
    def derivations(self) -> Derivations:
        """The formulas, as steps that a site can follow."""
        return Derivations(self.variables, self.conditions, self.definition)

    def definition(self, name: str) -> Variable:
        """Return the definition under which a formula reads a name."""
        return self._by_name.get(canonical(name)) or Variable(name)

    @property
    def named_variables(self) -> tuple[Variable, ...]:
        """The `variables` that the analyst named, which are all but the group of a whole cohort."""
        return tuple(variable for variable in self.variables if not variable.is_whole_cohort)

    @cached_property
    def definitions(self) -> tuple[Variable, ...]:
        """Every variable, real or derived: those of tables, of conditions, and of formulas."""
        users = (*self.named_variables, *(condition.variable for condition in self.conditions))
        inputs = self.derivations.inputs
        # Encoded, since to Python the levels 1, 1.0 and True are equal.
        encoded = set(map(msgspec.msgpack.encode, users))
        return *users, *(own for own in inputs if msgspec.msgpack.encode(own) not in encoded)

    @property
    def columns(self) -> tuple[Variable, ...]:
        """The definition of every real column that is read, for a table, condition or formula."""
        return tuple(variable for variable in self.definitions if variable.formula is None)

    def sources(self, variable: Variable) -> tuple[Variable, ...]:
        """Return the real columns that a variable's value comes from. A column's is itself."""
        behind = (*inputs_of([variable], self.definition), variable)
        return tuple(source for source in behind if source.formula is None)

    @property
    def columns_in_choices(self) -> tuple[str, ...]:
        """The real columns behind each formula of the form `a if test else b`."""
        choices = [
            variable
            for variable in self.definitions
            if isinstance(variable.formula, Operation) and variable.formula.operator == "if"
        ]
        return tuple(source.name for choice in choices for source in self.sources(choice))

    def first_use(self, variable: Variable) -> Variable:
        """Return the column or formula of which the variable is a second use, or else itself."""
        while variable.second_use_of:
            variable = self.definition(variable.second_use_of)
        return variable

    def is_parsed_as_numbers(self, variable: Variable) -> bool:
        """Say whether the variable holds numbers, or is a second use of one that does."""
        while variable.second_use_of and not variable.holds_numbers:
            variable = self.definition(variable.second_use_of)
        return variable.holds_numbers

    def read_as(self, variable: Variable) -> set[ValueType]:
        """Return the types as which the variable's name is read, in any role."""
        return self.derivations.read_as(variable)

    @property
    def _declared(self) -> tuple[Variable, ...]:
        conditioned = (condition.variable for condition in self.conditions)
        return *self.inputs, *self.variables, *conditioned

    @cached_property
    def _by_name(self) -> dict[str, Variable]:
        """Of several definitions of a name, the first holds."""
        return {canonical(variable.name): variable for variable in reversed(self._declared)}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each name once, of a column or a derived variable, beginning with the `variables`."""
        names: dict[str, str] = {}
        for variable in self.definitions:
            names.setdefault(canonical(variable.name), variable.name)
        return tuple(names.values())

    @property
    def named_values(self) -> list[tuple[Condition, str]]:
        """The values that are asked for with ==, != or a list, and that are no declared level.

        Nothing vouches for their spelling, so the checks ask whether any record has each. They ask
        it of the whole file, and so not of a computed value, which could be aimed at one record.
        """
        named = []
        for condition in (*self.conditions, *self.derivations.comparisons):
            is_computed = self.first_use(condition.variable).formula is not None
            if not (condition.is_ordering or condition.by_level or is_computed):
                named += [(condition, value) for value in condition.values]
        return named

    @property
    def advice_on_or(self) -> str:
        """What to add to the message that the subgroup is empty, if `sex == F or M` may be why."""
        for _, value in self.named_values:
            if listed := meant_as_list(value):
                return f". {value!r} is read as one value; for several, write `in {listed}`"
        return ""

    def is_stack(self, table: Table) -> bool:
        """Whether its layers are separate tables, of terms or from an array, and not strata."""
        return len(self.shape_of(table)) > max(len(table), 2)

    def with_levels(self, found: Sequence[Iterable[str]]) -> "Question":
        """Fill in the levels of the undeclared variables, in their order."""
        if len(found) != len(self.undeclared):
            raise InputError("the levels do not match the variables that were left to discover")
        levels = iter(found)
        variables = tuple(
            variable if variable.size else variable.with_levels(next(levels))
            for variable in self.variables
        )
        return structs.replace(self, variables=variables)

    def check(self, table: Table) -> None:
        """Refuse a table that cannot be counted from this question's variables."""
        # A table names variables exactly if the sites count records, and supply no array.
        suits_the_data = bool(table) != bool(self.shape)
        if not (suits_the_data and all(0 <= axis < len(self.variables) for axis in table)):
            raise InputError("a table refers to an unknown variable")
        if len(set(table)) < len(table):
            raise InputError("the study must name different columns, but names one twice")
        texts = [place for place, axis in enumerate(table) if self.variables[axis].vocabulary]
        if texts and not (texts == [0] and len(table) == 2):
            raise InputError("a column of text can only be tested against one other column")

    def shape_of(self, table: Table) -> tuple[int, ...]:
        """Return the table's shape, with 0 for a variable whose levels are not yet known."""
        if not table:
            return self.shape
        terms = len(self.variables[table[0]].vocabulary)
        sizes = tuple(self.variables[axis].size for axis in table)
        return (terms, *sizes) if terms else sizes

    def block(self, table: Table) -> Block:
        """Return the table's shape as layers, rows and columns. A histogram is a single row."""
        if table not in self._blocks:
            shape = (1, *self.shape_of(table))
            *stacked, rows, columns = shape
            self._blocks[table] = Block(math.prod(stacked), rows, columns)
        return self._blocks[table]

    @cached_property
    def _blocks(self) -> dict[Table, Block]:
        return {}


@dataclass(frozen=True, eq=False, repr=False)
class CompleteRecords:
    """The rows of a site's subgroup that have a value in each of some variables.

    Attributes
    ----------
    values
        By a variable's place: each row's number if it is numeric, and otherwise each row's level.
    weights
        How many records each row stands for. None is 0.
    left_out
        How many records of the subgroup lack one of the values.
    is_row
        For each row of the site's data, whether it is among these.
    """

    values: Mapping[int, NDArray[Any]]
    weights: Counts
    left_out: int
    is_row: NDArray[np.bool_]

    def digest(self) -> int:
        """Return a number below `DIGEST_LIMIT` that changes with any record, but not their order.

        On stock Flower a site reads its file anew for each sum, and this notices an update. It is
        no defence against a site that cheats, and must stay sealed.
        """
        words = np.ones(len(self.weights), np.uint64)
        for place in sorted(self.values):
            words += np.asarray(self.values[place], float).view(np.uint64)
            for mixer in _MIXERS:
                words ^= words >> 32
                words *= mixer
        return int((words >> 32) @ self.weights.astype(np.uint64)) % DIGEST_LIMIT


class Source(Protocol):
    """One site's data."""

    # Whether it can count any table, and not just give one array.
    holds_records: ClassVar[bool]

    def for_one_round(self) -> "Source":
        """Return a source that reads its records at most once."""

    def report_issues(
        self, question: Question, coded: Collection[int], min_cell: int, ranked: RankedColumns
    ) -> DataReport | None:
        """Refuse records that cannot be right, and report the data issues of the rest.

        `coded` are the variables whose spellings are wanted. Under `min_cell`, nothing but the
        number of records tells of a small subgroup. Ready counts give None.
        """

    def tables(self, question: Question, tables: Sequence[Table]) -> Sequence[object]:
        """Return the counts of each table."""

    def labels(self, question: Question, most: int) -> list[set[str]]:
        """Return, for each variable without levels, the canonical labels that occur."""

    def sums(self, question: Question, table: Table, min_cell: int) -> list[GuardedSums]:
        """Return the sums of the table's first variable, for each level of its second.

        Without `min_cell`, the counts that come with them are 0.
        """

    def complete(self, question: Question, places: Sequence[int]) -> CompleteRecords:
        """Return the records that have all the variables at these places."""


class SiteCounts:
    """A site's tables for one round. They are counted once, however many releases use them.

    `secret` is the site's own, from which it derives noise that must not change between runs.
    `tells_sparseness` is whether it may say how sparse its strata are, in a sum that is not sealed.
    """

    def __init__(
        self,
        source: Source,
        question: Question,
        tables: Iterable[Table],
        secret: bytes | None,
        tells_sparseness: bool = True,
    ) -> None:
        self.secret = secret
        self.tells_sparseness = tells_sparseness
        # Whether the keepers may round a Table 1's means, and so learn them.
        self.tells_rounded_means = True
        self._sums: dict[tuple[Table, int], list[GuardedSums]] = {}
        self._source = source
        self._question = question
        self._tables = list(dict.fromkeys(tables))

    def stacks(self, tables: Iterable[Table]) -> list[Counts]:
        """Return each table as a 3-D array in the shape of its block."""
        return [self._stacks[table] for table in tables]

    def lacking_a_stratum(self, table: Table) -> Counts:
        """Return the rows × columns of the records that have x and y, but are in no stratum."""
        in_strata: Counts = self._stacks[table].sum(axis=0)
        if len(table) <= 2 or not self._source.holds_records:
            return np.zeros_like(in_strata)
        return np.asarray(self._without_strata[table[-2:]][0] - in_strata)

    def labels(self, most: int) -> list[set[str]]:
        """Return the labels that occur in each variable whose levels are to be discovered."""
        return self._source.labels(self._question, most)

    def sums(self, table: Table, min_cell: int) -> list[GuardedSums]:
        """Return the sums of the table's numeric variable, for each group."""
        if (table, min_cell) not in self._sums:
            self._sums[table, min_cell] = self._source.sums(self._question, table, min_cell)
        return self._sums[table, min_cell]

    def complete(self, places: Sequence[int]) -> CompleteRecords:
        """Return the records that have all the variables at these places."""
        return self._source.complete(self._question, places)

    @cached_property
    def _stacks(self) -> dict[Table, Counts]:
        return self._counted(self._tables)

    @cached_property
    def _without_strata(self) -> dict[Table, Counts]:
        pairs = dict.fromkeys(table[-2:] for table in self._tables if len(table) > 2)
        return self._counted(list(pairs))

    def _counted(self, tables: Sequence[Table]) -> dict[Table, Counts]:
        counted = zip(tables, self._source.tables(self._question, tables), strict=True)
        return {table: self._checked(table, values) for table, values in counted}

    def _checked(self, table: Table, values: object) -> Counts:
        try:
            counts = as_counts(values)
        except InputError as error:
            raise RecordsError(Fault.COUNTS, str(error)) from None
        shape = self._question.shape_of(table)
        block = self._question.block(table)
        as_stack = (1,) * (len(block) - counts.ndim) + counts.shape
        if counts.shape != shape and as_stack != block:
            raise RecordsError(Fault.COUNTS, f"the site's counts do not have the shape {shape}")
        return counts.reshape(block)
