"""How a column's values become labels, and labels the levels of a variable.

A *value* is a cell's text. Its *label* is the one spelling under which sites compare it. A *level*
is a position among the variable's declared levels.

With levels no and yes, the alias y for yes, and NA as a missing mark::

    value       "No"    "YES "    "y"      "NA"
    raw label   "no"    "yes"     "y"      "na"        `spelt`
    label       "no"    "yes"     "yes"    ""          `meaning_of`
    level       0       1         1        MISSING     `places`

Each step works on a column's distinct values. `measurements` does the like for numbers.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.limits import MAX_LABEL_BYTES
from fedchi2_flwr.reading.dates import days_of
from fedchi2_flwr.reading.layout import too_many_levels
from fedchi2_flwr.reading.notation import Notation
from fedchi2_flwr.reading.numbers import NumberStyle, spellings_of
from fedchi2_flwr.reading.records import Column, Records
from fedchi2_flwr.reading.values import StoredNumber
from fedchi2_flwr.site.measurements import times
from fedchi2_flwr.site.typed_values import MISSING, Labels
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical, exact, is_digits
from fedchi2_flwr.study.lookalikes import TOTAL_WORDS
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

_NUMBER_OR_ADDRESS = re.compile(r"\d{5}|@")


def missing_marks(variable: Variable, question: Question) -> frozenset[str]:
    """Return the raw labels that mean a missing value: the column's own, and the study's."""
    if not question.missing:
        return variable.marks
    return variable.marks | (set(map(variable.key, question.missing)) - {""})


def style_of(records: Records, variable: Variable, question: Question) -> NumberStyle:
    """Return how the numbers in a column's text are read."""
    # At a site the study's marks must not decide which values settle the decimal mark.
    ignored = frozenset() if records.at_site else missing_marks(variable, question)
    style = NumberStyle.of(records, variable.name)
    return replace(style, ignored=ignored, is_private=question.is_private)


def raw_labels(records: Records, variable: Variable, question: Question) -> list[str]:
    """Return one spelling for each value of the column, before missing marks and aliases apply."""
    style = style_of(records, variable, question)
    return spelt(records.column(variable.name), variable, style, missing_marks(variable, question))


def meaning_of(variable: Variable, marks: Collection[str]) -> Callable[[str], str]:
    """Return what turns a raw label into a label, by the missing marks and the aliases."""
    aliases = {variable.key(alias): variable.key(to) for alias, to in variable.aliases.items()}
    return lambda label: "" if label in marks else aliases.get(label, label)


def spelt(
    column: Column, variable: Variable, style: NumberStyle, marks: Collection[str]
) -> list[str]:
    """Return the raw label of each of the column's values. Numbers and dates get one spelling."""
    values = column.values
    if column.notation == Notation() and is_digits("".join(values)) and not variable.verbatim:
        return list(map(str, values))
    keys = list(map(variable.key, values))
    if variable.verbatim and column.notation == Notation():
        # A stored number has no spelling of its own, so 1 is the level that is declared as 1.0.
        declared_as = {canonical(label): label for label in variable.declared}
        return [
            declared_as.get(key, key)
            if isinstance(value, StoredNumber) and key not in variable.declared
            else key
            for value, key in zip(values, keys, strict=True)
        ]
    named = {*marks, *map(variable.key, variable.aliases)}
    # A level is in the study's notation. It can be taken as it stands only if the column is too.
    if column.notation.factor == 1:
        named |= variable.declared
    rewritten = _in_one_notation(column, style, named)
    return [
        key if key in named else variable.key(rewritten.get(value, value))
        for value, key in zip(values, keys, strict=True)
    ]


def places(labels: Labels, variable: Variable) -> Counts:
    """Return each row's position among the variable's declared levels, or MISSING."""
    other = MISSING if variable.other is None else variable.places[variable.key(variable.other)]
    by_label = [variable.places.get(name, other) if name else MISSING for name in labels.names]
    return np.array(by_label, np.int64)[labels.codes]


def _in_one_notation(column: Column, style: NumberStyle, named: Collection[str]) -> dict[str, str]:
    """Spell the values that are numbers as Python does, and those that are dates in ISO form."""
    notation = column.notation
    if notation.date_format:
        import polars as pl

        cells = pl.Series(list(map(str, column.values)), dtype=pl.String)
        days = zip(column.values, days_of(cells, notation.date_format), strict=True)
        return {value: day.isoformat() for value, day in days if day}
    spellings = spellings_of(column.values, style)
    if notation.factor == 1:
        return spellings
    return {
        value: number if canonical(number) in named else times(float(number), notation.factor)
        for value, number in spellings.items()
    }


def fit_to_release(counts: dict[str, int], records: Records, name: str, most: int) -> set[str]:
    """Return the labels of a column with these counts, unless they must not leave the site.

    Refuse a column that could identify people, seems to hold totals, or has over `most` labels.
    """
    counts = {label: count for label, count in counts.items() if label}
    record_count = sum(counts.values())

    def refusal(problem: str) -> RecordsError:
        detail = f"{records.origin}: column {name!r} {problem}"
        return RecordsError(Fault.UNRELEASABLE, detail, name)

    # By their counts alone, 150 examples of 100 classes cannot be told from the visits of patients.
    is_public = all(is_public_class(label, records) for label in counts)
    if not is_public and looks_like_identifier(counts):
        advice = "To test it, cut it at edges or declare its levels in a study file"
        if records.holds_classes:
            advice = "If these are classes that anyone may know, pass all of them as `classes`"
        raise refusal(
            f"looks like an identifier or a measurement ({len(counts):,} values in "
            f"{record_count:,} records). {advice}"
        )
    if "totals" not in records.confirmed:
        for label in TOTAL_WORDS & counts.keys():
            # A total has as many records as all other labels together.
            if 2 * counts[label] == record_count:
                raise refusal(
                    f"seems to have rows of totals; pass --missing {label!r} to leave them out, "
                    "or else --confirm totals"
                )
    if len(counts) > most:
        raise too_many_levels(records.origin, name, most)
    if any(len(label.encode()) > MAX_LABEL_BYTES for label in counts):
        raise refusal(f"has a label of more than {MAX_LABEL_BYTES} bytes")
    return set(counts)


def is_public_class(label: str, records: Records) -> bool:
    """Say whether a label is a class that is known without seeing any of these records."""
    return label in records.public_classes or exact(label) in records.public_classes


def looks_like_identifier(counts: dict[str, int]) -> bool:
    """Say whether labels with these counts are so nearly unique that they could name people.

    >>> looks_like_identifier({"p20931": 1, "p20932": 1, "p20940": 1})
    True
    >>> looks_like_identifier({"mild": 1, "moderate": 1, "severe": 1})
    False
    """
    distinct = len(counts)
    records = sum(counts.values())
    nearly_all_differ = records >= 12 and distinct >= 0.9 * records
    many_with_few_records_each = distinct >= 50 and distinct >= records / 3
    if nearly_all_differ or many_with_few_records_each:
        return True
    # In a few records anything can be unique, so the labels' form has to decide.
    return distinct > records / 2 and all(map(_NUMBER_OR_ADDRESS.search, counts))
