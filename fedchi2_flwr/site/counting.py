"""Records as the tables and labels that a question asks for."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.limits import MAX_LABEL_BYTES
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.site.reading.grid import too_many_levels
from fedchi2_flwr.site.reading.numbers import plain, plain_numbers
from fedchi2_flwr.site.reading.records import Records, Wanted
from fedchi2_flwr.stats.tables import Counts, presence_tables
from fedchi2_flwr.study.labels import TOTAL_LOOKALIKES, canonical, words
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

MISSING = -1
_IDENTIFIER = re.compile(r"\d{5}|@")
_MERGED = Template(
    "merged-spellings",
    "In {column!r}, {labels:list} count as one level. If they differ, set verbatim = true for the "
    "column in a study file.",
)


def wanted_by(question: Question) -> Wanted:
    variables = question.variables
    return Wanted(
        tuple(v.name for v in variables),
        tuple(v.name for v in variables if v.edges or v.vocabulary),
    )


class RecordSource:
    """Answers questions from records, which it loads when they are asked for."""

    def __init__(self, load: Callable[[Wanted], Records]) -> None:
        self._load = load

    @classmethod
    def holding(cls, records: Records) -> "RecordSource":
        return cls(lambda _: records)

    def tables(self, question: Question, tables: Sequence[Table]) -> list[Counts]:
        if not question.variables:
            raise SiteError("the site holds records, so the study must name columns")
        records = self._load(wanted_by(question))
        codes = {
            place: level_codes(records, variable, question)
            for place, variable in enumerate(question.variables)
            if not variable.vocabulary
        }
        return [_count(table, question, codes, records) for table in tables]

    def labels(self, question: Question, most: int) -> list[set[str]]:
        records = self._load(wanted_by(question))
        return [
            set() if variable.labels else releasable_labels(records, variable, question, most)
            for variable in question.variables
        ]


class ArraySource:
    """Answers with the one array of counts that a site supplies itself."""

    def __init__(self, counts: Callable[[], object]) -> None:
        self._counts = counts

    def tables(self, question: Question, tables: Sequence[Table]) -> list[object]:
        if len(tables) != 1:
            raise SiteError("the site holds one array of counts, and was asked for several")
        return [self._counts()]

    def labels(self, question: Question, most: int) -> list[set[str]]:
        raise SiteError("the site holds counts without labels, so the study must give their shape")


def check_records(records: Records, question: Question, most_levels: int) -> list[Notice]:
    """Raise whatever answering the question would raise, and return notes on what was merged."""
    notes = []
    for variable in question.variables:
        if variable.vocabulary:
            _refuse_identifiers_as_text(variable, question, records)
            continue
        if variable.labels:
            level_codes(records, variable, question)
        else:
            releasable_labels(records, variable, question, most_levels)
        notes += merged_spellings(records, variable)
    return notes


def testable_columns(records: Records, question: Question, most_levels: int) -> dict[str, bool]:
    """Say of each column whether a study could use it without further settings."""
    declared = {canonical(variable.name): variable for variable in question.variables}
    verdicts = {}
    for column in records.columns:
        try:
            variable = declared.get(canonical(column.name)) or Variable(column.name)
            if not variable.labels:
                releasable_labels(records, variable, question, most_levels)
            verdicts[column.name] = True
        except InputError:
            verdicts[column.name] = False
    return verdicts


def merged_spellings(records: Records, variable: Variable) -> list[Notice]:
    """Point out values that differ in case or digits, since they may be different codes."""
    groups: dict[str, set[str]] = {}
    for value in () if variable.edges else records.column(variable.name).values:
        groups.setdefault(variable.key(value), set()).add(canonical(value, verbatim=True))
    return [
        _MERGED(column=variable.name, labels=sorted(group))
        for group in groups.values()
        if len(group) > 1
    ]


def spellings(records: Records, variable: Variable, question: Question) -> list[str]:
    """Return the canonical label for each value of the column, or "" for a missing one."""
    column = records.column(variable.name)
    marks = {"", *map(variable.key, question.missing)}
    # At a site the study's marks must not decide which values settle the decimal mark.
    present = [v for v in column.values if records.at_site or variable.key(v) not in marks]
    numbers = {} if variable.verbatim else plain_numbers(present, records, column.name)
    aliases = {variable.key(alias): variable.key(to) for alias, to in variable.aliases.items()}
    declared = {*map(variable.key, variable.levels), *aliases}
    labels = []
    for value in column.values:
        label = variable.key(value)
        if label not in declared:
            label = variable.key(numbers.get(value, value))
        labels.append("" if label in marks else aliases.get(label, label))
    return labels


def level_codes(records: Records, variable: Variable, question: Question) -> Counts:
    """Return each row's level by position, or MISSING."""
    column, labels = records.column(variable.name), spellings(records, variable, question)
    if variable.edges:
        numbers = {label: plain(label, ".") for label in labels}
        index = {
            label: int(np.searchsorted(variable.edges, float(number), side="right"))
            for label, number in numbers.items()
            if number is not None
        }
    else:
        index = {variable.key(level): place for place, level in enumerate(variable.labels)}
    rest = MISSING if variable.other is None else index[variable.key(variable.other)]
    codes = np.array([index.get(label, rest) if label else MISSING for label in labels], np.int64)
    occurring = np.unique(column.codes[records.weights > 0])
    strangers = [column.values[i] for i in occurring if labels[i] and codes[i] == MISSING]
    # Under epsilon, a refusal would show that one record is there.
    if strangers and not (question.drop_undeclared or question.is_private):
        problem = "are not numbers" if variable.edges else "are not among its levels"
        raise RecordsError(
            Fault.UNDECLARED,
            f"{records.origin}: in column {variable.name!r}, there are values that {problem}: "
            f"{listing(strangers)}. "
            "Add them as levels or aliases, name them with --missing, or set `other`",
            variable.name,
        )
    return codes[column.codes]


def label_counts(records: Records, variable: Variable, question: Question) -> dict[str, int]:
    """Return how many records have each label. Missing values count under ""."""
    column = records.column(variable.name)
    totals = np.zeros(len(column.values), np.int64)
    np.add.at(totals, column.codes, records.weights)
    counts: dict[str, int] = {}
    for label, total in zip(spellings(records, variable, question), totals.tolist(), strict=True):
        if total:
            counts[label] = counts.get(label, 0) + total
    return counts


def releasable_labels(
    records: Records, variable: Variable, question: Question, most: int
) -> set[str]:
    """Return the labels for discovery, unless they could identify people."""
    counts, name = label_counts(records, variable, question), variable.name
    counts.pop("", None)
    if _looks_like_identifier(counts):
        reason = f"column {name!r} looks like an identifier or a measurement"
        raise RecordsError(
            Fault.UNRELEASABLE,
            f"{records.origin}: {reason} ({len(counts):,} values in {sum(counts.values()):,} "
            "records). To test it, cut it at edges or declare its levels in a study file",
            name,
        )
    for label in TOTAL_LOOKALIKES & counts.keys():
        if 2 * counts[label] == sum(counts.values()):
            reason = f"column {name!r} seems to have rows of totals"
            advice = f"remove them, or pass --missing {label!r}"
            raise RecordsError(Fault.UNRELEASABLE, f"{records.origin}: {reason}; {advice}", name)
    if len(counts) > most:
        raise too_many_levels(records.origin, name, most)
    if any(len(label.encode()) > MAX_LABEL_BYTES for label in counts):
        reason = f"column {name!r} has a label of more than {MAX_LABEL_BYTES} bytes"
        raise RecordsError(Fault.UNRELEASABLE, f"{records.origin}: {reason}", name)
    return set(counts)


def _looks_like_identifier(counts: dict[str, int]) -> bool:
    distinct, records = len(counts), sum(counts.values())
    if records >= 12 and distinct >= 0.9 * records:
        return True
    if distinct >= 50 and distinct >= records / 3:
        return True
    # In a few records anything can be unique, so the labels' form has to decide.
    return distinct > records / 2 and all(map(_IDENTIFIER.search, counts))


def _count(table: Table, question: Question, codes: dict[int, Counts], records: Records) -> Counts:
    shape, first = question.shape_of(table), question.variables[table[0]]
    if first.vocabulary:
        _refuse_identifiers_as_text(first, question, records)
        return _term_tables(first, codes[table[1]], shape[-1], records)
    levels = np.array([codes[axis] for axis in table])
    complete = (levels != MISSING).all(axis=0)
    counts = np.zeros(shape, np.int64)
    np.add.at(counts, tuple(levels[:, complete]), records.weights[complete])
    return counts


def _refuse_identifiers_as_text(text: Variable, question: Question, records: Records) -> None:
    """Guessed ids as terms would give a table for each person. Under epsilon, noise hides those."""
    if not records.at_site or question.is_private:
        return
    counts = label_counts(records, Variable(text.name, verbatim=True), Question())
    counts.pop("", None)
    if not any(" " in label for label in counts) and _looks_like_identifier(counts):
        detail = (
            f"{records.origin}: column {text.name!r} looks like an identifier, and not like text"
        )
        raise RecordsError(Fault.UNRELEASABLE, detail, text.name)


def _term_tables(text: Variable, y: Counts, classes: int, records: Records) -> Counts:
    index = {word: place for place, term in enumerate(text.vocabulary) for word in words(term)}
    column, labelled = records.column(text.name), np.flatnonzero(y != MISSING)
    pairs = [
        (document, index[word])
        for document, row in enumerate(labelled)
        for word in words(column.values[column.codes[row]])
        if word in index
    ]
    documents, terms = np.array(pairs, np.int64).reshape(-1, 2).T
    shape = len(text.vocabulary), classes
    return presence_tables(documents, terms, y[labelled], records.weights[labelled], shape)
