"""The checks on a variable that is read as labels: marks for missing values, and spellings.

The analyst sees the levels of a tested column, and `inference.data_warnings` checks those. Nobody
but the site sees what a condition or a formula reads, so the site applies the same checks to that:

======================  ====================================  ====================================
Check                   Triggered by                          Not triggered by
======================  ====================================  ====================================
A mark for missing      `smoker != yes`, and some NA          `smoker == no`, which NA fails just
                                                              as a missing value does
Two spellings           `sex == female`, and some F           `sex in f, female`
Merged spellings        22K and 22k in one column             The same, under `verbatim`
======================  ====================================  ====================================

Labels are compared as the whole file has them, before marks and aliases. Those can settle a
suspicion, and never raise one.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.site import levels, number_checks
from fedchi2_flwr.site.subgroup import is_on_measurements
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING, Labels
from fedchi2_flwr.study import lookalikes
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.formulas import PRESENCES, Formula, Operation, ValueType, names_in
from fedchi2_flwr.study.labels import canonical, is_number, telling_spelling
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

# A rarer spelling is kept from the analyst, since it could show that one person's record exists.
_FEWEST_WITH_A_SPELLING = 11
# Among more different values, the numbers are measurements, and are not spelt one by one.
_MOST_LABELS = 500


def issues_of_labels(frame: TypedFrame, variable: Variable) -> Iterator[DataIssue]:
    """Refuse a value that is named in one of its spellings only, and report what may mislead."""
    question = frame.question
    uses = _uses_behind(variable, question)
    column = uses[0]
    # What a formula works out has no spellings of its own.
    if column.formula or any(use.holds_numbers for use in uses):
        return
    comparisons = [
        condition
        for condition in question.comparisons
        if condition.variable == variable and condition.compares is ValueType.LABEL
    ]
    named = {label for condition in comparisons for label in condition.labels}
    if variable is column and ValueType.LABEL in question.read_as(variable):
        yield from _merged_spellings(frame, variable, named)

    # With levels and no `other`, a stray label stops the run anyway.
    is_closed = any(use.levels and use.other is None for use in uses)
    marks_matter = _marks_matter(variable, question)
    if is_closed or not (comparisons or marks_matter):
        return
    written = _WrittenLabels(frame, uses, named)
    if comparisons and not any(use.verbatim for use in uses):
        written.refuse_other_spellings()
    if marks_matter and (marks := written.like_missing()):
        yield DataIssue(IssueKind.LOOKS_MISSING, column.name, tuple(marks))


def spellings(frame: TypedFrame, variable: Variable) -> dict[int, set[str]]:
    """Return the levels that the frame counts, each with its spellings for the coding check."""
    row_levels = frame.counted_levels(variable)
    uses = _uses_behind(variable, frame.question)
    if uses[0].formula or any(use.holds_numbers for use in uses):
        is_described = (frame.weights > 0) & (frame.inspected_weights(variable) > 0)
        held = np.unique(row_levels[is_described]).tolist()
        return {level: set() for level in held if level != MISSING}
    column = frame.records.column(uses[0].name)
    value_levels = np.full(len(column.values), MISSING)
    value_levels[column.codes] = row_levels
    counts = Labels(column.values, column.codes).counts(frame.weights)
    # In a level that merges values, a rare spelling would show that its record exists.
    merges_values = any(use.aliases or use.other is not None for use in uses)
    fewest_records = _FEWEST_WITH_A_SPELLING if merges_values else 1
    # Clients with one list of classes code them alike, even if no two hold the same class.
    found: dict[int, set[str]] = {
        level: set()
        for level, label in enumerate(variable.labels)
        if levels.is_public_class(label, frame.records)
    }
    for value, level in zip(column.values, value_levels.tolist(), strict=True):
        if value not in counts or level == MISSING:
            continue
        of_level = found.setdefault(level, set())
        # An alias is meant to be another spelling.
        spells_the_level = variable.key(value) == variable.key(variable.labels[level])
        if spells_the_level and not variable.verbatim and counts[value] >= fewest_records:
            of_level.add(telling_spelling(value))
    return found


def _uses_behind(variable: Variable, question: Question) -> list[Variable]:
    """Return the definitions that a value passes through, if the variable is a second use."""
    uses = [variable]
    while source := uses[0].second_use_of:
        uses.insert(0, question.definition(source))
    return uses


class _WrittenLabels:
    """A column's labels as the file has them, and what a study makes of them.

    `uses` are the column's definition and any second uses that follow it. `named` are the labels
    that the last of these is compared with.
    """

    def __init__(self, frame: TypedFrame, uses: list[Variable], named: set[str]) -> None:
        self._frame = frame
        self._uses = uses
        self._named = named
        self._mentioned = named.union(*(use.declared for use in uses))
        self._variable = variable = uses[0]
        records = frame.records
        column = records.column(variable.name)
        weights = records.weights
        self._has_measurements = column.cells.count_distinct() > _MOST_LABELS
        if self._has_measurements:
            has_number = column.text.cast(float, strict=False).is_finite().fill_null(False)
            rows = np.flatnonzero(~has_number.to_numpy())
            column = column.take(rows)
            weights = weights[rows]
            labels = list(map(variable.key, column.values))
        else:
            labels = levels.raw_labels(records, variable, frame.question)
        self._counts = Labels.merging(labels, column.codes).counts(weights)
        self._counts.pop("", None)

    def like_missing(self) -> list[str]:
        """Return the labels that look like marks for a missing value, and are read as values."""
        suspects = lookalikes.like_no_answer(list(self._counts))
        if ValueType.NUMBER in self._frame.question.read_as(self._variable):
            # The checks on numbers look for the codes.
            suspects = [label for label in suspects if not is_number(label)]
        elif self._has_measurements and not self._variable.verbatim:
            suspects += number_checks.sure_codes(self._frame, self._variable)
        return list(filter(self._is_overlooked, suspects))

    def refuse_other_spellings(self) -> None:
        """Refuse a label that the study overlooks, if it spells one that is named."""
        records = self._frame.records
        # Under epsilon, a refusal would show that one record is there.
        if self._frame.question.is_private and records.at_site:
            return
        # The analyst chooses the names. At a site, "smith." must not test for one record of Smith.
        fewest_records = _FEWEST_WITH_A_SPELLING if records.at_site else 1
        common = [label for label, count in self._counts.items() if count >= fewest_records]
        found = self._twins_in_the_file() | lookalikes.other_spellings(sorted(self._named), common)
        aliases = {label: value for label, value in found.items() if self._is_overlooked(label)}
        if aliases:
            name = self._variable.name
            problem = lookalikes.spelt_in_several_ways(name, aliases)
            raise RecordsError(Fault.TWO_SPELLINGS, f"{records.origin}: {problem}", name)

    def _twins_in_the_file(self) -> dict[str, str]:
        """Map each label to what its twin in the file means, if that is named."""
        twins = lookalikes.twins(list(self._counts))
        level_of = {level: level for level in twins.values()} | twins
        meaning_of_level = {
            level: meaning
            for label, level in level_of.items()
            if (meaning := self._meaning(label)) in self._named
        }
        return {
            label: meaning_of_level[level]
            for label, level in level_of.items()
            if level in meaning_of_level
        }

    def _is_overlooked(self, label: str) -> bool:
        return label not in self._mentioned and self._meaning(label) == label

    def _meaning(self, label: str) -> str:
        """Apply the marks and aliases of each use in turn."""
        if label in levels.missing_marks(self._variable, self._frame.question):
            return ""
        for use in self._uses:
            label = levels.meaning_of(use, use.marks)(use.key(label))
        return label


def _marks_matter(variable: Variable, question: Question) -> bool:
    """Say whether a mark that is taken for a label would change a result, unseen by the analyst."""
    conditions = [condition for condition in question.conditions if condition.variable == variable]
    formulas = [
        user.formula for user in question.definitions if user.formula and not user.second_use_of
    ]

    def is_among(names: Iterable[str]) -> bool:
        return variable in map(question.definition, names)

    if any(condition.relation in PRESENCES for condition in conditions):
        return True
    if any(is_among(_asked_for_presence(formula)) for formula in formulas):
        return True
    # As a number or a date, a word is refused.
    if ValueType.LABEL not in question.read_as(variable):
        return False
    # A formula gives a missing value for a missing one, and false for a label that is not named.
    is_an_input = any(is_among(names_in(formula)) for formula in formulas)
    return is_an_input or any(condition.is_negated for condition in conditions)


def _asked_for_presence(formula: Formula) -> Iterator[str]:
    """Yield the names under each `is missing` and `is present` of a formula."""
    if not isinstance(formula, Operation):
        return
    if formula.operator in PRESENCES:
        yield from names_in(formula)
        return
    for operand in formula.operands:
        yield from _asked_for_presence(operand)


def _is_compared_as_measurements(frame: TypedFrame, variable: Variable) -> bool:
    comparisons = frame.question.comparisons
    return any(is_on_measurements(frame, each) for each in comparisons if each.variable == variable)


def _merged_spellings(
    frame: TypedFrame, variable: Variable, named: set[str]
) -> Iterator[DataIssue]:
    """Values that differ in case or trailing zeros count as one, and may be different codes."""
    question = frame.question
    column = frame.records.column(variable.name)
    if variable not in question.variables and _is_compared_as_measurements(frame, variable):
        return
    # To a condition, all labels that it does not name are alike.
    if variable not in (*question.variables, *question.derivations.inputs):
        column = column.take(np.flatnonzero(frame.labels(variable).where(named.__contains__)))
    spellings_of: dict[str, set[str]] = {}
    for value in column.values:
        spellings_of.setdefault(variable.key(value), set()).add(canonical(value, verbatim=True))
    marks = levels.missing_marks(variable, question)
    for label, of_label in spellings_of.items():
        if len(of_label) > 1 and label not in marks:
            yield DataIssue(IssueKind.MERGED_SPELLINGS, variable.name, tuple(sorted(of_label)))
