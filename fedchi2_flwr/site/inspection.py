"""Whether a site's records mean what a question takes them to mean.

The `reading` package checks a file's shape. The checks here need the study's variables too. What
would almost surely give a wrong result is refused, and what only might is a data issue.

A column is checked by how it is read, whether it is tested, makes groups or strata, is named by a
condition or feeds a formula. `number_checks`, `date_checks` and `label_checks` have the checks for
each way of reading. Those here concern several columns, or the subgroup:

======================  ====================================  ====================================
Check                   Triggered by                          Not triggered by
======================  ====================================  ====================================
Rows of totals          A label that `reading.totals` found.  The same, if it is a missing mark.
A subgroup's values     `sex == f`, where 20 or more records  `sex in f, 2`, where some record has
                        have only 1 and 2.                    either.
A mark for all columns  `--missing 9`, with answers of 1, 2   The same, with regions 1, 2 and 9.
                        and 9, and regions from 1 to 12.
======================  ====================================  ====================================
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.reading.records import Records, TotalLabel
from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.site import date_checks, label_checks, levels, number_checks
from fedchi2_flwr.site.subgroup import held_values
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.site.whole_file import WholeFile
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.data_issues import (
    NONE_RANKED,
    Bulk,
    BulkOfTimes,
    DataIssue,
    DataReport,
    IssueKind,
    RankedColumns,
)
from fedchi2_flwr.study.formulas import ValueType
from fedchi2_flwr.study.labels import canonical, is_number
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

# Fewer records may lack a value by chance.
_FEWEST_RECORDS = 20
_MOST_LABELS_IN_ADVICE = 12


def report_issues(
    records: Records,
    question: Question,
    coded: Collection[int] = (),
    min_cell: int = 0,
    ranked: RankedColumns = NONE_RANKED,
) -> DataReport:
    """Check the records against a question. Raise RecordsError if they would surely mislead.

    `coded` are the positions of the variables whose spellings the coding check compares. Under
    `min_cell`, the issues and spellings describe the records that `whole_file` says.
    """
    frame = TypedFrame(records, question)
    record_count = int(frame.weights.sum())
    _refuse_totals(frame)
    if min_cell and question.where:
        frame = WholeFile(records, question, min_cell)
    issues = [*records.issues, *_possible_totals(frame)]
    for variable in question.definitions:
        if variable.vocabulary:
            continue
        if ValueType.NUMBER in question.read_as(variable):
            issues += number_checks.issues_of_numbers(frame, variable, ranked)
        issues += date_checks.issues_of_dates(frame, variable)
        issues += label_checks.issues_of_labels(frame, variable)
    held = held_values(frame)
    if records.weights.sum() >= _FEWEST_RECORDS:
        issues += _lacking_values(question, held)
    issues += _marks_that_are_values(frame)
    issues += frame.issues
    if not frame.weights.any():
        issues.append(DataIssue(IssueKind.NO_RECORDS))
    spellings = {place: label_checks.spellings(frame, question.variables[place]) for place in coded}
    distinct_issues = list(dict.fromkeys(_under_study_names(issues, question)))
    bulks = _bulks(frame, ranked)
    return DataReport(records.origin, record_count, distinct_issues, spellings, held, bulks)


def _under_study_names(issues: list[DataIssue], question: Question) -> Iterator[DataIssue]:
    """Spell each issue's column as the question does, and drop those of any other column."""
    study_names = {canonical(name): name for name in question.names}
    for issue in issues:
        if issue.column is None:
            yield issue
        elif canonical(issue.column) in study_names:
            yield replace(issue, column=study_names[canonical(issue.column)])


def _bulks(frame: TypedFrame, ranked: RankedColumns) -> dict[str, Bulk]:
    """Return the quartiles by which the sites compare their scales."""
    question = frame.question
    bulks = {}
    for name in scale_check.columns(question):
        if bulk := number_checks.bulk(frame, question.definition(name)):
            bulks[name] = BulkOfTimes(*bulk) if canonical(name) in ranked.times else bulk
    return bulks


def _lacking_values(question: Question, held: list[bool]) -> Iterator[DataIssue]:
    """Report a column that has none of the values which one condition, or the formulas, ask for.

    `held` says of each of the question's `named_values` whether some record has it.
    """
    named = list(zip(question.named_values, held, strict=True))
    groups = [
        *(condition.singles for condition in question.where),
        question.derivations.comparisons,
    ]
    for comparisons in groups:
        members = set(map(id, comparisons))
        has_any: dict[str, bool] = {}
        for (comparison, _), is_held in named:
            if id(comparison) in members:
                name = comparison.variable.name
                has_any[name] = has_any.get(name, False) or is_held
        yield from (
            DataIssue(IssueKind.LACKS_VALUES, name) for name in has_any if not has_any[name]
        )


def _marks_that_are_values(frame: TypedFrame) -> Iterator[DataIssue]:
    """Report a missing mark for the whole study that is an ordinary value in one of its columns."""
    question = frame.question
    marks = sorted(set(filter(is_number, map(canonical, question.missing))))
    if not marks:
        return
    numbers_of = {
        canonical(column.name): _numbers_in(frame, column)
        for column in question.columns
        if not column.vocabulary and question.read_as(column) != {ValueType.DATE}
    }
    for mark in marks:
        with_the_mark = [name for name, numbers in numbers_of.items() if float(mark) in numbers]
        # If only one column has the mark, it was meant for that one.
        if len(with_the_mark) < 2:
            continue
        for name in with_the_mark:
            numbers = numbers_of[name]
            others = numbers[~np.isin(numbers, list(map(float, marks)))]
            if len(others) and others.min() - 1 <= float(mark) <= others.max() + 1:
                yield DataIssue(IssueKind.MARK_IS_CODE, name, (mark,))


def _numbers_in(frame: TypedFrame, column: Variable) -> Reals:
    """Return the numbers that a column holds, as the file has them."""
    if ValueType.NUMBER in frame.question.read_as(column):
        return frame.raw_numbers(column).drop_nulls().to_numpy()
    labels = levels.raw_labels(frame.records, column, frame.question)
    return np.array([float(label) for label in labels if is_number(label)])


def _counted_totals(frame: TypedFrame) -> list[TotalLabel]:
    """Return the labels of the rows of totals that the question would count."""
    variables = {
        canonical(variable.name): variable for variable in reversed(frame.question.columns)
    }
    counted = []
    for total in frame.records.totals:
        variable = variables.get(canonical(total.column))
        if variable is None or not _is_left_out(frame, total, variable):
            counted.append(total)
    return counted


def _refuse_totals(frame: TypedFrame) -> None:
    records = frame.records
    used = {canonical(variable.name) for variable in frame.question.columns}
    if sure := [total for total in _counted_totals(frame) if total.is_sure]:
        first = sure[0]
        labels = list(dict.fromkeys(total.label for total in sure))[:_MOST_LABELS_IN_ADVICE]
        options = " ".join(f"--totals {label!r}" for label in labels)
        raise RecordsError(
            Fault.TOTALS,
            f"{records.origin}: the rows with {first.label!r} in column {first.column!r} are the "
            "totals of other rows, so records would count twice. If they are rows of totals, leave "
            f"them out with {options}; if they are a level whose sums agree by chance, pass "
            "--confirm totals",
            # The analyst must not learn the name of a column that the study does not use.
            first.column if canonical(first.column) in used else None,
        )


def _possible_totals(frame: TypedFrame) -> Iterator[DataIssue]:
    if labels := [total.label for total in _counted_totals(frame) if not total.is_sure]:
        yield DataIssue(IssueKind.MAYBE_TOTALS, labels=tuple(dict.fromkeys(labels)))


def _is_left_out(frame: TypedFrame, total: TotalLabel, variable: Variable) -> bool:
    """Rows of totals do no harm if they are outside the subgroup, missing, or undeclared."""
    question = frame.question
    label = variable.key(total.label)
    is_total = frame.records.column(variable.name).where(lambda value: variable.key(value) == label)
    is_counted = is_total & (frame.weights > 0)
    # A condition or a formula may well take in a row whose value is missing. A table does not.
    if variable in question.variables:
        drops_misfits = variable.size and question.drop_undeclared
        if drops_misfits:
            is_counted &= frame.levels(variable) != MISSING
        else:
            is_counted &= frame.labels(variable).is_present
    return not is_counted.any()
