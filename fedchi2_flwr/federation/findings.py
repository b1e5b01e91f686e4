"""Which of the close answers and related columns an operator is shown, and in which words.

An operator who reads the same warnings on every screen learns to skip them. So:

- One cause is one line. A record that lacks `hb` lies between many pairs of tables, in this study
  and in each earlier one. The line names the closest pair, and its details the others.
- A finding is news only if this study adds one of its two tables. Those that an approved study
  gives anyway are counted in one line, and listed in its details.
- Equations come first, since they hold whatever the other sites have. Then come the differences
  between data releases, and last those to which other sites may add records.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations, product, takewhile
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.screen_sentences import Phrase, Sentence, Statement
from fedchi2_flwr.site import close_records, same_column
from fedchi2_flwr.site.audit import Audit
from fedchi2_flwr.site.close_records import Closeness, closeness_over_time, title
from fedchi2_flwr.site.counted_records import CountedTable
from fedchi2_flwr.site.distinct_tables import DistinctTables
from fedchi2_flwr.site.related_columns import (
    Relation,
    audited_relations,
    relations,
    signed_relations,
)
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.text import joined, listing

_MOST_LISTED = 3
_MOST_IN_DETAILS = 20
_MOST_NAMED = 10


class _ClosePair(NamedTuple):
    """Two tables that are close. `needs` has those of the two that are this study's."""

    found: Closeness
    first: str
    second: str
    cause: Hashable
    needs: frozenset[CountedTable]
    tables: tuple[CountedTable, CountedTable]

    def statement(self) -> Statement:
        found = self.found
        only = "Only"
        if found.part:
            only = f"{found.part[0].upper()}{found.part[1:]}, only"
        statement = Sentence.CLOSE_ANSWERS(
            first=self.first,
            second=self.second,
            only=only,
            records=found.records,
            lie="lies" if found.records == 1 else "lie",
            cause=found.cause,
        )
        return statement.explained(*(Phrase(f"and {words}") for words in found.further))


class _RelatedPair(NamedTuple):
    """Two related columns, by their `names`. `needs` has the tables that are this study's.

    It is left out beside any of the close pairs in `said_better_by`.
    """

    names: frozenset[str]
    phrase: str
    needs: frozenset[CountedTable]
    said_better_by: Sequence[_ClosePair]
    is_for_others: bool


class Findings:
    """What a study's `own` tables show together with others, where under `few` records are few."""

    def __init__(self, own: list[CountedTable], few: int) -> None:
        self._own = own
        self._few = few
        self._close: list[_ClosePair] = []
        self._related: list[_RelatedPair] = []
        self._others = DistinctTables()
        self._once_small = DistinctTables()
        self._min_cell = own[0].plan.min_cell
        self._is_audit_complete = True
        # For each of the study's tables that an approved study has too, that study's id.
        self._accepted: dict[CountedTable, str] = {}

    def compare(self, others: list[CountedTable], source: str) -> None:
        """Hold the study's tables against those of one plan, which can be its own."""
        own = self._own
        close = []
        for first, second in combinations(own, 2) if others is own else product(own, others):
            for found in close_records.differences(first, second, self._few):
                close.append(_close_pair(found, first, second, source))
        self._close += close
        min_cell = max(own[0].plan.min_cell, others[0].plan.min_cell)
        for relation in relations(own, others, min_cell):
            if not _undoes_nothing(relation):
                self._note_relation(relation, source, _said_better_by(relation, close))
        if others is not own:
            self._others.add(others, source)
            self._min_cell = max(self._min_cell, min_cell)

    def compare_with_all(self) -> None:
        """Hold the study's tables against those of all plans so far, taken together."""
        once_small = self._once_small.sources
        sources = self._others.sources | once_small
        audit = Audit(self._own, list(sources))
        self._is_audit_complete = (
            audit.is_complete and self._others.has_all and self._once_small.has_all
        )
        for relation in audited_relations(audit, self._min_cell, once_small) if sources else ():
            source = sources.get(relation.hiding) or sources.get(relation.undoing)
            if source and not _undoes_nothing(relation):
                self._note_relation(relation, source)

    def compare_over_time(self, others: list[CountedTable], source: str) -> None:
        """Hold the study's tables against those of a plan on an earlier data release."""
        for first, second in product(self._own, others):
            if found := closeness_over_time(first, second, self._few):
                self._close.append(_close_pair(found, first, second, source))

    def relate_over_time(
        self, now: list[CountedTable], then: list[CountedTable], source: str
    ) -> None:
        """Note what the study undoes of a plan's tables that had a small count when they answered.

        A refresh can fill a small cell and leave its cover as it was. The relation is looked for in
        the present records, since an earlier release keeps only the columns that were answered on.
        """
        hiding = [table for table, old in zip(now, then, strict=True) if _has_a_small_count(old)]
        if not hiding:
            return
        self._once_small.add(hiding, source)
        min_cell = max(self._own[0].plan.min_cell, now[0].plan.min_cell)
        for relation, _ in signed_relations(self._own, now, min_cell):
            if relation.hiding in hiding and not _undoes_nothing(relation):
                self._note_relation(relation, source)

    def note_accepted(self, tables: list[CountedTable], study: str) -> None:
        """Take it that the analyst has these tables of an approved study, or can get them."""
        # A test or a model can show more once the analysis that it had to protect is dropped.
        drops_an_analysis = not set(map(_outline, tables)) <= set(map(_outline, self._own))
        for own, other in product(self._own, tables):
            if (own.kind == "Table 1" or not drops_an_analysis) and _is_the_same(own, other):
                self._accepted.setdefault(own, study)

    def sentences(self) -> Iterator[Statement]:
        """Yield what the study adds, and then one sentence on all that it repeats."""
        related = _phrases(filter(self._is_news, self._related_to_show()))
        if related:
            pairs = "; ".join(_first(related, _MOST_LISTED))
            if related[_MOST_LISTED:]:
                pairs += " (see --details)"
            statement = Sentence.RELATED_COLUMNS(pairs=pairs)
            yield statement.explained(*_first(related[_MOST_LISTED:], _MOST_IN_DETAILS))
        if not self._is_audit_complete:
            yield Sentence.PARTLY_SEARCHED()

        close = _by_cause(pair for pair in self._close if self._is_news(pair))
        yield from close[:_MOST_LISTED]
        if more := close[_MOST_LISTED:]:
            statement = Sentence.MORE_CLOSE_ANSWERS(causes=len(more), few=self._few)
            yield statement.explained(*_with_their_steps(more))
        if close:
            yield Sentence.OTHER_SITES_MAY_ADD()
        yield from self._about_repeats()

    def _about_repeats(self) -> Iterator[Statement]:
        # A pair has just two of an equation's tables, so approving those two does not give it.
        news = {pair.names for pair in self._related if self._is_news(pair)}
        related = [pair for pair in self._related_to_show() if pair.names not in news]
        close = [pair for pair in self._close if not self._is_news(pair)]
        repeated = [Sentence.RELATED_COLUMNS(pairs=phrase).text for phrase in _phrases(related)]
        repeated += [statement.text for statement in _by_cause(close)]
        if repeated:
            tables = set().union(*(pair.needs for pair in related), *(pair.needs for pair in close))
            studies = sorted({self._accepted[table] for table in tables})
            statement = Sentence.NO_NEWS(
                findings=len(repeated), studies=joined(_first(studies, _MOST_LISTED))
            )
            yield statement.explained(*_first(repeated, _MOST_IN_DETAILS))

    def _related_to_show(self) -> Iterator[_RelatedPair]:
        for pair in self._related:
            # A close pair that is only counted among the repeats cannot stand in for news.
            if self._is_news(pair) not in map(self._is_news, pair.said_better_by):
                yield pair

    def _is_news(self, pair: _ClosePair | _RelatedPair) -> bool:
        return not pair.needs <= self._accepted.keys()

    def _what_it_gives(self, relation: Relation) -> str:
        missing = close_records.missing_by_subtraction(relation.hiding, relation.undoing, self._few)
        return f", and subtraction gives {missing}" if missing else ""

    def _note_relation(
        self, relation: Relation, source: str, said_better_by: Sequence[_ClosePair] = ()
    ) -> None:
        hiding, by = relation.hiding, relation.by
        where = f" in a study {source}" if source else ""
        hidden = repr(hiding.rows.name)
        beside = f", counting a study {source}" if source else ""
        if relation.names:
            phrase = f"{listing(relation.names, _MOST_NAMED)} add up{beside}"
        elif _is_also_in_a_model(relation):
            phrase = f"{hidden} is in both a table and a model{beside}"
        elif hiding.rows.columns == by.columns:
            phrase = f"{hidden} is in a second table{where}{self._what_it_gives(relation)}"
        elif hiding in self._own:
            phrase = f"{hidden} is closely related to {by.name!r}{where}"
        else:
            phrase = f"{by.name!r} is closely related to {hidden}{where}"
        needs = frozenset([hiding, relation.undoing]).intersection(self._own)
        names = frozenset([hiding.rows.name, by.name, *relation.names])
        pair = _RelatedPair(names, phrase, needs, said_better_by, relation.is_for_others)
        self._related.append(pair)


def _close_pair(
    found: Closeness, first: CountedTable, second: CountedTable, source: str
) -> _ClosePair:
    if source:
        other = f"the {title(second, names_row=True)}, {source}"
        needs = frozenset([first])
    else:
        other = f"its {title(second, names_subgroup=False, names_row=True)}"
        needs = frozenset([first, second])
    cause: Hashable = found.cause
    if cause == close_records.BY_SUBGROUP:
        # Each other subgroup leaves other records between the two.
        cause = cause, frozenset(second.conditions)
    own = f"this study's {title(first, names_row=True)}"
    return _ClosePair(found, own, other, cause, needs, (first, second))


def _has_a_small_count(table: CountedTable) -> bool:
    """Say whether it may hide one of the site's counts, which can be that of missing values."""
    if not table.can_hide_a_row:
        return False
    rows = table.is_in_a_group
    levels = np.column_stack([side.levels[rows] for side in table.sides])
    _, cells = np.unique(levels, axis=0, return_inverse=True)
    return bool((np.bincount(cells.ravel(), table.subgroup[rows]) < table.plan.min_cell).any())


def _undoes_nothing(relation: Relation) -> bool:
    """Say whether it only opens the totals of a test of two rows, which `row_rule` allows."""
    hiding, undoing, by = relation.hiding, relation.undoing, relation.by
    if not _is_a_test_of_two_rows(hiding) or by.numbers is not None:
        return False
    if by.columns != hiding.rows.columns or not np.array_equal(by.levels, hiding.rows.levels):
        return False
    if hiding.conditions != undoing.conditions:
        return False
    return by is undoing.groups or (
        _is_a_test_of_two_rows(undoing) and hiding.groups.columns != undoing.groups.columns
    )


def _is_also_in_a_model(relation: Relation) -> bool:
    is_one_column = not relation.names and relation.hiding.rows.columns == relation.by.columns
    return is_one_column and relation.undoing.kind == "model"


def _said_better_by(relation: Relation, close: list[_ClosePair]) -> list[_ClosePair]:
    """If a model shows only how many lack a value, return the `close` pairs that say so too."""
    if not _is_also_in_a_model(relation):
        return []
    hiding, model = relation.hiding, relation.undoing
    undoing = same_column.undoing(hiding, model)
    if not (undoing and undoing.only_missing):
        return []
    return [
        pair
        for pair in close
        if model in pair.tables
        and pair.found.cause.startswith("for lack of")
        and repr(hiding.rows.name) in pair.found.cause
    ]


def _is_a_test_of_two_rows(table: CountedTable) -> bool:
    return table.kind == "table" and table.plan.question.shape_of(table.table)[:-1] == (2,)


def _outline(table: CountedTable) -> Hashable:
    return table.kind, tuple(side.columns for side in table.sides)


def _is_the_same(first: CountedTable, second: CountedTable) -> bool:
    """Say whether the plans ask for the same table, and check and open it in the same way."""
    return _outline(first) == _outline(second) and _definition(first) == _definition(second)


def _definition(table: CountedTable) -> tuple[object, ...]:
    plan = table.plan
    question = plan.question
    variables = [*table.variables, *(condition.variable for condition in question.conditions)]
    inputs = list(inputs_of(variables, question.definition))
    records = question.where, question.missing, question.drop_undeclared
    releases = []
    for release in plan.releases:
        if table.use in release.uses():
            # A program's own settings can number the variables, which an added column shifts.
            is_program = release in plan.programs
            settings = release.account(question).settings if is_program else release.settings
            releases.append((release.name, settings))
    return variables, inputs, records, plan.min_cell, releases


def _phrases(pairs: Iterable[_RelatedPair]) -> list[str]:
    """Return one phrase for each two columns, in however many studies they meet.

    Those with a small count here come first, since the screen has room for only a few.
    """
    phrases: dict[frozenset[str], str] = {}
    for pair in sorted(pairs, key=lambda pair: pair.is_for_others):
        phrases.setdefault(pair.names, pair.phrase)
    return list(phrases.values())


def _by_cause(pairs: Iterable[_ClosePair]) -> list[Statement]:
    """Return the closest pair of each cause, with the other pairs as its details."""
    by_cause: dict[Hashable, list[_ClosePair]] = {}
    for pair in sorted(pairs, key=_urgency):
        by_cause.setdefault(pair.cause, []).append(pair)
    statements = []
    for closest, *others in by_cause.values():
        first = closest.statement()
        rest = dict.fromkeys(pair.statement() for pair in others)
        rest.pop(first, None)
        statements.append(first.explained(*_with_their_steps(list(rest))))
    return statements


def _with_their_steps(statements: Sequence[Statement]) -> list[str]:
    """Return the first few as details, each followed by its further steps of curves."""
    details = []
    for statement in statements[:_MOST_IN_DETAILS]:
        details.append(statement.text)
        details += takewhile(lambda detail: isinstance(detail, Phrase), statement.details)
    if more := statements[_MOST_IN_DETAILS:]:
        details.append(f"{len(more):,} more")
    return details


def _urgency(pair: _ClosePair) -> tuple[bool, tuple[float, ...]]:
    # One site's refresh is often the only change between two runs.
    others_may_add = pair.found.cause != close_records.BY_REFRESH
    return others_may_add, pair.found.rank


def _first(items: Sequence[str], most: int) -> list[str]:
    """Return the first few items, and then a count of the rest."""
    if len(items) <= most:
        return list(items)
    return [*items[:most], f"{len(items) - most:,} more"]
