"""A site's data as the tables, labels and sums that a question asks for.

A release takes these from a `study.question.Source`. There are two kinds: `RecordSource` counts
records, and `ArraySource` passes on counts that the site made itself.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.limits import MAX_LEVELS
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases import assurances
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site import class_rules, inspection, moments
from fedchi2_flwr.site.levels import fit_to_release, looks_like_identifier
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING, Labels
from fedchi2_flwr.stats.means import GuardedSums
from fedchi2_flwr.stats.tables import Counts, presence_tables
from fedchi2_flwr.study.data_issues import DataIssue, DataReport, RankedColumns
from fedchi2_flwr.study.derivations import Applied, FormulaStep, Read
from fedchi2_flwr.study.formulas import ValueType
from fedchi2_flwr.study.labels import canonical, words
from fedchi2_flwr.study.question import CompleteRecords, Question, SiteCounts, Table
from fedchi2_flwr.study.subgroups import Condition
from fedchi2_flwr.study.variables import Variable

# A column with more different values than this is no category, however they are spelt.
_MOST_SPELLINGS = 2 * MAX_LEVELS


def wanted_by(question: Question) -> Wanted:
    """Return the columns to read. Only those tested as categories must have few values."""
    categorical = {
        variable.name
        for variable in question.variables
        if not (variable.holds_numbers or variable.vocabulary)
    }
    real = {canonical(variable.name) for variable in question.columns}
    names = tuple(name for name in question.names if canonical(name) in real)
    unbounded = tuple(name for name in names if name not in categorical)
    return Wanted(names, unbounded, in_choices=question.columns_in_choices)


class RecordSource:
    """Answers questions from records, which it loads when they are asked for.

    With `holds_classes`, they are a model's classes, of which only some questions can be asked.
    """

    holds_records: ClassVar[bool] = True

    def __init__(self, load: Callable[[Wanted], Records], holds_classes: bool = False) -> None:
        self._load = load
        self._holds_classes = holds_classes

    @classmethod
    def holding(cls, records: Records) -> "RecordSource":
        """Answer from records that are in memory already."""
        return cls(lambda _: records)

    def for_one_round(self) -> "RecordSource":
        """Return a source that loads the records once, so that a round sees one state of them."""
        return RecordSource(cache(self._load), self._holds_classes)

    def report_issues(
        self, question: Question, coded: Collection[int], min_cell: int, ranked: RankedColumns
    ) -> DataReport:
        """Check the records against the question, as `inspection.report_issues` describes."""
        return inspection.report_issues(self._records(question), question, coded, min_cell, ranked)

    def tables(self, question: Question, tables: Sequence[Table]) -> list[Counts]:
        """Count each table, from the records in the subgroup that have all its variables."""
        if not question.variables:
            raise SiteError("the site holds records, so the study must name columns")
        frame = TypedFrame(self._records(question), question)
        codes = {
            axis: frame.counted_levels(variable)
            for axis, variable in enumerate(question.variables)
            if not variable.vocabulary
        }
        return [_count(table, frame, codes) for table in tables]

    def labels(self, question: Question, most: int) -> list[set[str]]:
        """Return each variable's labels at this site, or none if its levels are declared."""
        records = self._records(question)
        return [
            set() if variable.labels else found_labels(records, variable, question, most)
            for variable in question.variables
        ]

    def sums(self, question: Question, table: Table, min_cell: int) -> list[GuardedSums]:
        """Sum the table's first variable, which is numeric, in each level of its second."""
        frame = TypedFrame(self._records(question), question)
        numeric, grouping = (question.variables[axis] for axis in table)
        return moments.sums_by_group(frame, numeric, grouping, min_cell)

    def complete(self, question: Question, places: Sequence[int]) -> CompleteRecords:
        """Return the records in the subgroup that have all the variables at these places."""
        frame = TypedFrame(self._records(question), question)
        is_complete = frame.weights > 0
        values: dict[int, NDArray[Any]] = {}
        for place in places:
            variable = question.variables[place]
            levels = frame.counted_levels(variable)
            is_complete &= levels != MISSING
            values[place] = frame.measured(variable).exact if variable.numeric else levels
        weights = frame.weights[is_complete]
        left_out = int(frame.weights.sum() - weights.sum())
        if not is_complete.all():
            values = {place: own[is_complete] for place, own in values.items()}
        return CompleteRecords(values, weights, left_out, is_complete)

    def load(self, wanted: Wanted) -> Records:
        """Return the records themselves, for the site's own comparisons."""
        return self._load(wanted)

    def _records(self, question: Question) -> Records:
        # This comes first, or a site that did not refuse would be known to have faulty records.
        if self._holds_classes:
            class_rules.refuse_inexact(question)
        return self._load(wanted_by(question))


class ArraySource:
    """Answers with the one array of counts that a site supplies itself."""

    holds_records: ClassVar[bool] = False

    def __init__(self, counts: Callable[[], object]) -> None:
        self._counts = counts

    def for_one_round(self) -> "ArraySource":
        """Return this source, since a round asks for the array only once."""
        return self

    def report_issues(
        self, question: Question, coded: Collection[int], min_cell: int, ranked: RankedColumns
    ) -> None:
        """Report nothing: there are no records to check."""
        return

    def tables(self, question: Question, tables: Sequence[Table]) -> list[object]:
        """Return the array as it is. The caller checks its values and its shape."""
        if len(tables) != 1:
            raise SiteError("the site holds one array of counts, and was asked for several")
        return [self._counts()]

    def labels(self, question: Question, most: int) -> list[set[str]]:
        """Refuse, since an array has no labels."""
        raise SiteError("the site holds counts without labels, so the study must give their shape")

    def sums(self, question: Question, table: Table, min_cell: int) -> list[GuardedSums]:
        """Refuse, since an array has no numeric column."""
        raise SiteError("the site holds counts, which have no mean")

    def complete(self, question: Question, places: Sequence[int]) -> CompleteRecords:
        """Refuse, since an array has no records."""
        raise SiteError("the site holds counts, and a model needs records")


def found_labels(records: Records, variable: Variable, question: Question, most: int) -> set[str]:
    """Return the labels that occur in the subgroup, for discovering a variable's levels.

    Whether the column names people is judged on the whole file, which a small subgroup cannot show.
    """
    frame = TypedFrame(records, question)
    labels = releasable(frame, variable, most)
    if not question.where:
        return labels
    return labels.intersection(frame.labels(variable).held(frame.weights))


def check_records(records: Records, plan: Plan) -> Sequence[DataIssue]:
    """Raise the refusals that the plan would meet, and return the data issues."""
    question = plan.question
    most_levels = plan.discovery.max_levels if plan.discovery else 0
    with advised_by(plan):
        issues = inspection.report_issues(records, question, ranked=plan.ranked_columns).issues
        frame = TypedFrame(records, question)
        averaged = assurances.averaged(plan)
        found = []
        for variable in question.variables:
            if variable.vocabulary:
                _refuse_identifiers_as_text(variable, frame)
            elif variable.labels:
                frame.refuse_misfits(variable, frame.weights)
            else:
                found.append(releasable(frame, variable, most_levels))
            if variable in averaged:
                moments.refuse_too_large(frame, variable)
    if plan.programs:
        # The site's own labels stand in for those of discovery. It may have none.
        settled = question.with_levels([labels or {"none"} for labels in found])
        site = SiteCounts(RecordSource.holding(records), settled, (), secret=None)
        with advised_by(plan), _naming_the_file(records):
            for release in plan.programs:
                release.check_records(settled, site)
    return issues


@contextmanager
def _naming_the_file(records: Records) -> Iterator[None]:
    """A release sees only values, so its faults do not say whose they are."""
    try:
        yield
    except RecordsError as error:
        error.args = (f"{records.origin}: {error}",)
        raise


@contextmanager
def advised_by(plan: Plan) -> Iterator[None]:
    """Add the plan's advice to a fault on its way out to whoever holds the records."""
    try:
        yield
    except RecordsError as error:
        error.args = (f"{error}{plan.advice_on([error.fault], [error.column or ''])}",)
        raise


def releasable(frame: TypedFrame, variable: Variable, most: int) -> set[str]:
    """Return the labels that a site offers when levels are discovered, or refuse the column."""
    counts = frame.labels(variable).counts(frame.records.weights)
    labels = fit_to_release(counts, frame.records, variable.name, most)
    if variable.formula:
        _refuse_copied_identifiers(frame, variable)
    return labels


def _refuse_copied_identifiers(frame: TypedFrame, derived: Variable) -> None:
    """The labels of `name if age > 95 else sex` look like categories, yet one is a name.

    Numbers are not followed. Whoever may aim a formula at a record can learn its numbers anyway,
    from a mean or digit by digit, and `min(stay, 3)` is ordinary work.
    """
    records = frame.records
    for column in _copied_columns(frame.question, derived):
        # The column is judged as a table of it would be. A range could make most values look alike.
        as_labels = Variable(
            column.name, aliases=column.aliases, missing=column.missing, verbatim=column.verbatim
        )
        counts = frame.labels(as_labels).counts(records.weights)
        counts.pop("", None)
        if looks_like_identifier(counts):
            detail = (
                f"{records.origin}: the formula of {derived.name!r} copies values from column "
                f"{column.name!r}, which looks like an identifier or a measurement. Cut "
                f"{derived.name!r} at edges, or declare its levels"
            )
            raise RecordsError(Fault.UNRELEASABLE, detail, derived.name)


def _copied_columns(question: Question, variable: Variable) -> Iterator[Variable]:
    """Yield the real columns whose labels or dates can become a variable's value as they are."""
    if variable.formula is None:
        yield variable
    elif variable.second_use_of:
        source = question.definition(variable.second_use_of)
        # A second use sees its source's declared levels, or else its cells, whatever the edges.
        if not source.levels:
            yield from _copied_columns(question, source)
    else:
        for source in _picked_from(question.derivations.steps(variable)):
            yield from _copied_columns(question, source)


def _picked_from(step: FormulaStep) -> Iterator[Variable]:
    """Yield the variables whose labels or dates a step can give, other than declared ones."""
    if isinstance(step, Condition) or step.type is ValueType.NUMBER:
        return
    if isinstance(step, Applied) and step.operator in ("if", "min", "max"):
        candidates = step.operands[1:] if step.operator == "if" else step.operands
        for candidate in candidates:
            yield from _picked_from(candidate)
    elif isinstance(step, Read):
        is_declared = step.variable.levels or step.variable.edges
        if step.type is ValueType.DATE or not is_declared:
            yield step.variable


def testable_columns(records: Records, question: Question, most_levels: int) -> dict[str, bool]:
    """Say of each column and derived variable whether a study could use it as it is."""
    frame = TypedFrame(records, question)
    names = [*records.skipped_columns, *(column.name for column in records.columns)]
    derived = [variable.name for variable in question.variables if variable.formula]
    # A derived variable hides a column of the same name.
    hidden = set(map(canonical, derived))
    names = [name for name in names if canonical(name) not in hidden]
    return {name: _is_testable(frame, name, most_levels) for name in (*names, *derived)}


def _is_testable(frame: TypedFrame, name: str, most_levels: int) -> bool:
    try:
        variable = frame.question.definition(name)
        columns = [frame.records.column(source.name) for source in frame.question.sources(variable)]
        if variable.labels:
            return True
        # Spelling every value of a measurement would take long, only to find too many.
        if variable.formula is None and columns[0].cells.count_distinct() > _MOST_SPELLINGS:
            return False
        releasable(frame, variable, most_levels)
    except InputError:
        return False
    return True


def _count(table: Table, frame: TypedFrame, codes: dict[int, Counts]) -> Counts:
    """Count one table. `codes` holds each row's level, for each variable that is no text."""
    shape = frame.question.shape_of(table)
    first = frame.question.variables[table[0]]
    if first.vocabulary:
        _refuse_identifiers_as_text(first, frame)
        return _term_tables(first, codes[table[1]], shape[-1], frame)
    levels = np.array([codes[axis] for axis in table])
    is_complete = (levels != MISSING).all(axis=0)
    # NumPy adds far faster along one axis than along several. An incomplete row is clipped into
    # some cell, to which it adds nothing.
    cells = np.ravel_multi_index(tuple(levels), shape, mode="clip")
    counts = np.zeros(shape, np.int64)
    np.add.at(counts.reshape(-1), cells, frame.weights * is_complete)
    return counts


def _refuse_identifiers_as_text(text: Variable, frame: TypedFrame) -> None:
    """Guessed ids as terms would give a table for each person. Under epsilon, noise hides those."""
    records = frame.records
    if not records.at_site or frame.question.is_private:
        return
    column = records.column(text.name)
    texts = (canonical(value, verbatim=True) for value in column.values)
    counts = Labels.merging(texts, column.codes).counts(frame.weights)
    counts.pop("", None)
    has_phrases = any(" " in label for label in counts)
    if not has_phrases and looks_like_identifier(counts):
        detail = (
            f"{records.origin}: column {text.name!r} looks like an identifier, and not like text"
        )
        raise RecordsError(Fault.UNRELEASABLE, detail, text.name)


def _term_tables(text: Variable, classes: Counts, class_count: int, frame: TypedFrame) -> Counts:
    """Cross each term's absence and presence with the rows' `classes`. A row is a document."""
    term_of = {}
    for position, term in enumerate(text.vocabulary):
        term_of.update(dict.fromkeys(words(term), position))
    column = frame.records.column(text.name)
    rows = np.flatnonzero(classes != MISSING)
    occurrences = []
    for document, row in enumerate(rows):
        for word in words(column.values[column.codes[row]]):
            if word in term_of:
                occurrences.append((document, term_of[word]))
    documents, terms = np.array(occurrences, np.int64).reshape(-1, 2).T
    shape = (len(text.vocabulary), class_count)
    return presence_tables(documents, terms, classes[rows], frame.weights[rows], shape)
