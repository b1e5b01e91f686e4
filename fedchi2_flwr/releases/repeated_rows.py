"""Tests that repeat a row of their study's Table 1, and would undo what that row hides.

A Table 1 says that 1 to 4 of 150 patients lack a value for smoking. A test of smoking in the same
groups opens its column totals, of which one is 148. So the test is withheld whenever that row hides
a count. The row has a p-value of its own.

A test of smoking by sex opens smoking's totals, and those give the same counts away. It has no
stand-in in the Table 1, so there the row gives way: it is withheld whole if it hides any count.
Models and stratified tests under seal guard their `HiddenCounts` themselves.

A second Table 1, by other groups or by none, opens such totals too: 14 missing values in all, less
10 among the men, leave 4 women. Its rows give way likewise, and so do rows of medians.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from fedchi2_flwr.releases.catalog import SealedModel, SealedQuantiles, SuppressedTable1
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.whole_tables import CmhByColumns, CmhBySite
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table


def repeats(releases: Sequence[Release]) -> list[tuple[int, int]]:
    """Pair each such test with the row that it repeats, by their places among all the tables."""
    rows = defaultdict(list)
    tests = []
    tables = ((release, table) for release in releases for table in release.tables)
    for place, (release, table) in enumerate(tables):
        # The order of the two columns makes no difference.
        columns = frozenset(table)
        if not release.counts_missing:
            tests.append((place, columns))
        elif isinstance(release, SuppressedTable1) and len(table) > 1:
            rows[columns].append(place)
    return [(place, row) for place, columns in tests for row in rows.get(columns, ())]


def rows_totalled_again(releases: Sequence[Release], question: Question) -> set[Table]:
    """Return the rows that share a real column with another test, or a Table 1 of other groups."""
    if not any(isinstance(release, SuppressedTable1 | SealedQuantiles) for release in releases):
        return set()
    rows = []
    # For each real column: the groups of the Tables 1 that have it, and the tests that have it.
    groupings = defaultdict(set)
    tests = defaultdict(set)
    for release in releases:
        for table in release.tables:
            if isinstance(release, SuppressedTable1 | SealedQuantiles):
                if len(table) > 1:
                    rows.append(table)
                for column in _columns(question, table[0]):
                    groupings[column].add(table[-1])
            elif not isinstance(release, SealedModel | CmhByColumns | CmhBySite):
                for column in chain.from_iterable(_columns(question, place) for place in table):
                    tests[column].add(frozenset(table))

    totalled = set()
    for row in rows:
        columns = _columns(question, row[0])
        is_regrouped = any(groupings[column] - {row[-1]} for column in columns)
        is_tested = any(tests[column] - {frozenset(row)} for column in columns)
        if is_regrouped or is_tested:
            totalled.add(row)
    return totalled


def _columns(question: Question, place: int) -> frozenset[str]:
    """Return a variable's real columns, since a column and its bands lack the same values."""
    sources = question.sources(question.variables[place])
    return frozenset(canonical(source.name) for source in sources)


def giving_way(
    checked: Sequence[Release], releases: Sequence[Release], question: Question
) -> list[tuple[int, int]]:
    """Pair each of `rows_totalled_again` with itself, by its place among the `checked` tables."""
    rows = rows_totalled_again(releases, question)
    tables = ((release, table) for release in checked for table in release.tables)
    return [
        (place, place)
        for place, (release, table) in enumerate(tables)
        if isinstance(release, SuppressedTable1) and table in rows
    ]


def repeated_tables(releases: Sequence[Release]) -> set[Table]:
    """Return the tables of the tests that repeat a row."""
    tables = [table for release in releases for table in release.tables]
    return {tables[test] for test, _ in repeats(releases)}
