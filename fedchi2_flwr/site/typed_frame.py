"""A site's records as a question reads them: each column as numbers, as days or as labels.

Tables, sums, conditions, formulas and checks all read from here. So a column means the same
whatever uses it, and is parsed once however often it is asked for.

Reading describes, and does not refuse: a cell that is no number is kept beside the numbers, and one
outside a range that stops the run stays as it is. Whether that matters depends on who is counted,
so the refusals come with `weights` and `counted_levels`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from fedchi2_flwr.reading.column_cells import ListedCells
from fedchi2_flwr.reading.numbers import NumberStyle
from fedchi2_flwr.reading.records import Column, Records
from fedchi2_flwr.reading.value_labels import joined_where_named, unlabelled_where_named
from fedchi2_flwr.site import (
    calendar_days,
    derived,
    levels,
    measurements,
    misfits,
    ranges,
    subgroup,
)
from fedchi2_flwr.site.measurements import Written
from fedchi2_flwr.site.typed_values import MISSING, Dated, Labels, Measured, ReadAs, Truths
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import as_ordinary, as_written, canonical, exact, is_exact
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")


@dataclass
class _Memory:
    """Results that hold as long as the `premise` that they were worked out under."""

    premise: Hashable
    results: dict[Hashable, Any] = field(default_factory=dict, repr=False)


# Only the latest premise is remembered, so a site that answers many studies does not fill up.
_memories: WeakKeyDictionary[Records | Column, dict[str, _Memory]] = WeakKeyDictionary()


def _remembered(owner: Records | Column, topic: str, premise: Hashable) -> dict[Hashable, Any]:
    memories = _memories.setdefault(owner, {})
    if topic not in memories or memories[topic].premise != premise:
        memories[topic] = _Memory(premise)
    return memories[topic].results


def _once(results: dict[Hashable, Any], key: Hashable, work: Callable[[], T]) -> T:
    if key not in results:
        results[key] = work()
    return cast(T, results[key])


class _Counted(NamedTuple):
    weights: Counts
    issues: list[DataIssue]
    # For each name, the weights of the rows that reach the first condition or table to use it.
    first_uses: dict[str, Counts]


class TypedFrame:
    """One site's records, read by a question's definitions.

    Frames of the same records and question share their work, so making one costs nothing. What
    they return is shared too, and must not be changed.
    """

    def __init__(self, records: Records, question: Question) -> None:
        self.records = records
        self.question = question
        self._results = _remembered(records, "question", msgspec.msgpack.encode(question))
        # These refer to the frame. Among the shared results, they would keep the records alive.
        self._evaluations: dict[Hashable, Any] = {}

    def written_numbers(self, variable: Variable) -> "pl.Series":
        """Return each row's number, or null, before its range applies."""
        return _series(self._unbounded(variable).exact)

    def raw_numbers(self, variable: Variable) -> "pl.Series":
        """Return each row's number as the file has it: before marks, aliases, factor and range."""
        if source := self._passed_through(variable):
            return self.raw_numbers(source)
        return _series(self._written(variable).exact)

    def measured(self, variable: Variable) -> Measured:
        """Return the numbers after notation, marks, aliases and range, and what is no number."""
        return self._of(variable, self._bounded)

    def digits(self, variable: Variable, rows: Counts) -> "pl.Series":
        """Spell the numbers of these rows, with all the digits that their cells have."""
        numbers = _series(self.measured(variable).exact[rows])
        cells = self._column(variable).text.gather(rows).str.replace(",", ".", literal=True)
        spells_it = (cells.cast(float, strict=False) == numbers).fill_null(False)
        return cells.zip_with(spells_it, numbers.cast(str))

    def has_date_format(self, variable: Variable) -> bool:
        """Say whether the site's mapping makes the variable's cells dates."""
        return bool(self._column(variable).notation.date_format)

    def dated(self, variable: Variable) -> Dated:
        """Return the days, with the values that are no dates."""
        return self._of(variable, self._dated)

    def labels(self, variable: Variable) -> Labels:
        """Return each row's canonical label, after the missing marks and the aliases."""
        return self._of(variable, self._labels)

    def levels(self, variable: Variable) -> Counts:
        """Return each row's level, or MISSING if it has no value or fits no level."""
        if variable.holds_numbers:
            return measurements.classes(self.measured(variable), variable)
        return levels.places(self.labels(variable), variable)

    def counted_levels(self, variable: Variable) -> Counts:
        """Return each row's level, and refuse a value in the subgroup that fits none."""
        self.refuse_misfits(variable, self.weights)
        return self.levels(variable)

    @property
    def weights(self) -> Counts:
        """How many records each row stands for in the subgroup.

        Nothing is counted without these, so this is where ranges stop the run, and where formulas
        and conditions refuse what they cannot read.
        """
        return _once(self._results, "counted", self._counted).weights

    def inspected_weights(self, variable: Variable) -> Counts:
        """Return the weights of the rows on which the checks on the data judge a variable.

        A column is judged on the whole file, so that no subgroup can aim a check at one record. A
        computed value can be aimed anyway, so it is judged only where it is used, as its range is.
        """
        computed = self.question.first_use(variable)
        if computed.formula is None:
            return self.records.weights
        return _once(self._results, "counted", self._counted).first_uses[canonical(computed.name)]

    @property
    def issues(self) -> list[DataIssue]:
        """What ranges and formulas did to the records that are counted."""
        return _once(self._results, "counted", self._counted).issues

    def refuse_misfits(self, variable: Variable, weights: Counts) -> None:
        """Refuse the values of rows with weight that fit no level, unless the study drops those."""
        # Under epsilon, a refusal would show that one record is there.
        if self.question.drop_undeclared or self.question.is_private:
            return
        labels = self.measured(variable).unread if variable.holds_numbers else self.labels(variable)
        if set(labels.names) <= {"", *(() if variable.numeric else variable.places)}:
            return
        is_misfit = labels.is_present & (self.levels(variable) == MISSING) & (weights > 0)
        if not is_misfit.any():
            return
        values = self._cells(variable, is_misfit)
        if variable.holds_numbers:
            raise misfits.not_numbers(self.records, variable, self._column(variable), values)
        raise misfits.not_among_levels(self.records, variable.name, values)

    def refuse_unread(self, variable: Variable, weights: Counts, read_as: ReadAs) -> None:
        """Refuse the cells of rows with weight that are no exact numbers, or no dates."""
        if self.question.is_private:
            return
        if read_as == "numbers":
            measured = self.measured(variable)
            is_unread = measured.unread.is_present & np.isnan(measured.exact) & (weights > 0)
        else:
            is_unread = self.dated(variable).unread.is_present & (weights > 0)
        if not is_unread.any():
            return
        column = self._column(variable)
        values = self._cells(variable, is_unread)
        if read_as == "numbers":
            raise misfits.not_numbers(self.records, variable, column, values)
        raise misfits.not_dates(self.records, variable.name, column, values)

    def _counted(self) -> _Counted:
        """Apply the conditions in order, and hold each variable to its definition.

        A condition's variable is held to it in the records that the condition decides on. If it
        were only in those that pass, `age >= 18` would silently drop an age of -1. Rows that fail
        stay, without weight, so that no condition changes how a value is read.
        """
        weights = self.records.weights
        issues: list[DataIssue] = []
        first_uses: dict[str, Counts] = {}

        def enforce(users: Sequence[Variable], weights: Counts) -> None:
            variables = (*inputs_of(users, self.question.definition), *users)
            issues.extend(self._enforce(variables, weights))
            for variable in variables:
                first_uses.setdefault(canonical(variable.name), weights)

        for condition in self.question.where:
            enforce([single.variable for single in condition.singles], weights)
            weights = np.where(subgroup.meets(self, condition, weights), weights, 0)
        enforce(self.question.variables, weights)
        return _Counted(weights, list(dict.fromkeys(issues)), first_uses)

    def _enforce(self, variables: Sequence[Variable], weights: Counts) -> list[DataIssue]:
        """Check the ranges and formulas of these variables, each listed after all that it reads."""
        kinds: list[tuple[IssueKind, Variable]] = []
        for variable in variables:
            if variable.second_use_of:
                source = self.question.definition(variable.second_use_of)
                if source.levels:
                    self.refuse_misfits(source, weights)
            elif variable.formula:
                evaluated = self._evaluated(variable)
                evaluated.refuse(weights)
                if weights[evaluated.undefined].any():
                    kinds.append((IssueKind.UNDEFINED, variable))
            if variable.range and self._leaves_its_range(variable, weights):
                kinds.append((IssueKind.OUTSIDE_RANGE, variable))
        spellings = {canonical(name): name for name in self.question.names} if kinds else {}
        return [DataIssue(kind, spellings[canonical(variable.name)]) for kind, variable in kinds]

    def _leaves_its_range(self, variable: Variable, weights: Counts) -> bool:
        """Say whether a row with weight is outside the range. Refuse it if that stops the run."""
        is_outside = ranges.outside_range(self._unbounded(variable), variable) & (weights > 0)
        if not is_outside.any():
            return False
        if variable.outside == "stop":
            values = self._cells(variable, is_outside)
            raise ranges.out_of_range(self.records, variable, values, int(weights @ is_outside))
        return True

    def _of(self, variable: Variable, read: Callable[[Variable], T]) -> T:
        key = (read.__name__, msgspec.msgpack.encode(variable))
        return _once(self._results, key, lambda: read(variable))

    def _passed_through(self, variable: Variable) -> Variable | None:
        """Return the variable that this one is a second use of, unless that declares levels.

        One with levels is seen as those levels only, which `_derived_column` spells out.
        """
        if variable.second_use_of is None:
            return None
        source = self.question.definition(variable.second_use_of)
        return None if source.levels else source

    def _column(self, variable: Variable) -> Column:
        """Return the cells behind a variable: a real column's, or the results of a formula."""
        if variable.formula is None:
            if self.records.holds_classes:
                return self._of(variable, self._with_classes_as_named)
            column = self.records.column(variable.name)
            return self._of(variable, self._with_labels_as_named) if column.order else column
        if source := self._passed_through(variable):
            return self._column(source)
        return self._of(variable, self._derived_column)

    def _with_classes_as_named(self, variable: Variable) -> Column:
        """Let a study name a class, as in missing=["NA"]. That means "NA" alone, and not "na"."""
        column = self.records.column(variable.name)
        if column.is_stored_numbers:
            return column
        named = self.question.spelt_out(variable)
        # A class that was discovered is among the levels as an exact label, and stays one.
        plain = {exact(name): name for name in named if exact(name) not in named}
        return column.recoded(plain.get(value, value) for value in column.values)

    def _with_labels_as_named(self, variable: Variable) -> Column:
        """Let a study name a label that several codes share, and mark a labelled code missing."""
        question = self.question
        name = canonical(variable.name)
        uses = [use for use in question.definitions if canonical(use.second_use_of or "") == name]
        named = set(self._marks(variable)).union(*(use.declared for use in (variable, *uses)))
        names = {canonical(use.name) for use in (variable, *uses)}
        for condition in question.comparisons:
            if canonical(condition.variable.name) in names:
                named.update(map(variable.key, condition.values))
        column = self.records.column(variable.name)
        joined = joined_where_named(column, lambda label: variable.key(label) in named)
        # A mark for the whole study, such as 9, may be an ordinary code in this column.
        unlabelled = unlabelled_where_named(
            joined, variable.marks, lambda label: variable.key(label) in variable.declared
        )
        return column if unlabelled is column else replace(unlabelled, order=column.order)

    def _derived_column(self, variable: Variable) -> Column:
        values: Reals | Labels
        if variable.second_use_of:
            source = self.question.definition(variable.second_use_of)
            values = Labels(["", *source.labels], self.levels(source) - MISSING)
        else:
            values = self._evaluated(variable).values
        if isinstance(values, Labels):
            return Column(variable.name, ListedCells.merging(values.names, values.codes))
        return Column.of(variable.name, values)

    def _evaluated(self, variable: Variable) -> derived.Evaluated:
        key = canonical(variable.name), variable.truth_levels, variable.holds_numbers
        return _once(self._evaluations, key, lambda: derived.evaluate(self, variable))

    def _marks(self, variable: Variable) -> frozenset[str]:
        # The study's marks are for files. A change of -1 that a formula works out is no code.
        if variable.formula:
            return variable.marks
        return levels.missing_marks(variable, self.question)

    def _style(self, variable: Variable) -> NumberStyle:
        if variable.formula:
            return NumberStyle(self.records.origin, variable.name, decimal=".")
        return levels.style_of(self.records, variable, self.question)

    def _named(self, variable: Variable) -> frozenset[str]:
        return self._marks(variable).union(map(variable.key, variable.aliases))

    def _cells(self, variable: Variable, is_chosen: Truths) -> list[str]:
        """Return the distinct values of some rows, as the source spells them."""
        values = self._column(variable).take(np.flatnonzero(is_chosen)).values
        return list(map(as_written, values) if self.records.holds_classes else values)

    def _written(self, variable: Variable) -> Written:
        # This outlasts the question, which changes between rounds as levels are discovered.
        column = self._column(variable)
        style = self._style(variable)
        named = self._named(variable)
        results = _remembered(column, "numbers", (style, named))
        return _once(results, None, lambda: measurements.as_written(column, style, named))

    def _unbounded(self, variable: Variable) -> Measured:
        return self._of(variable, self._defined)

    def _defined(self, variable: Variable) -> Measured:
        if source := self._passed_through(variable):
            return measurements.used_again(self.measured(source), variable)
        factor = self._column(variable).notation.factor
        written = self._written(variable)
        return measurements.as_defined(written, variable, self._marks(variable), factor)

    def _bounded(self, variable: Variable) -> Measured:
        return ranges.within_range(self._unbounded(variable), variable)

    def _dated(self, variable: Variable) -> Dated:
        if variable.holds_numbers:
            # Read as a date, 20240329 would get round the variable's range.
            labels = self.labels(variable)
            return Dated(np.full(len(labels.codes), "NaT", "datetime64[D]"), labels)
        if source := self._passed_through(variable):
            return calendar_days.days_as_defined(self.dated(source), variable, variable.marks)
        column = self._column(variable)
        named = self._named(variable)
        results = _remembered(column, "days", named)
        written = _once(results, None, lambda: calendar_days.days_as_written(column, named))
        return calendar_days.days_as_defined(written, variable, self._marks(variable))

    def _labels(self, variable: Variable) -> Labels:
        if variable.holds_numbers:
            return measurements.as_labels(self.measured(variable))
        marks = self._marks(variable)
        meaning = levels.meaning_of(variable, marks)
        if source := self._passed_through(variable):
            labels = self.labels(source)
            if self.question.is_parsed_as_numbers(source):
                labels = measurements.spelt_as_named(labels, variable)
            return labels.renamed(lambda label: meaning(variable.key(label)))
        column = self._column(variable)
        raw_labels = levels.spelt(column, variable, self._style(variable), marks)
        if not self.records.holds_classes:
            raw_labels = [
                variable.key(as_ordinary(label)) if is_exact(label) else label
                for label in raw_labels
            ]
        return Labels.merging(map(meaning, raw_labels), column.codes)


def _series(numbers: Reals) -> "pl.Series":
    import polars as pl

    return pl.Series(numbers, dtype=pl.Float64, nan_to_null=True)
