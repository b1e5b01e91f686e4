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

from fedchi2_flwr.releases.catalog import SealedModel, SealedQuantiles, SuppressedTable1
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.whole_tables import CmhByColumns, CmhBySite
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.made_up_numbers import is_made_up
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
    """Return the rows whose column has its totals opened by another test or another Table 1."""
    rows = []
    tests: list[set[int]] = []
    for release in releases:
        if isinstance(release, SuppressedTable1):
            rows += [table for table in release.tables if len(table) > 1]
        elif not isinstance(release, SealedModel | SealedQuantiles | CmhByColumns | CmhBySite):
            tests += map(set, release.tables)
    by_tests = {row for row in rows if any(row[0] in test and test != set(row) for test in tests)}
    # A test of a number's bands counts those who have it. A made-up mean is always rounded, which
    # the keepers take for hiding, and so it is left to the sites' vetoes.
    tested = {_columns(question, place) for test in tests for place in test}
    by_tests |= {
        row
        for row in rows
        if (variable := question.variables[row[0]]).numeric
        and _columns(question, row[0]) in tested
        and not is_made_up(question, variable)
    }
    by_tables1 = _rows_in_a_second_table1(releases, question).intersection(rows)
    return by_tests | by_tables1 | _medians_totalled_again(releases, question, tests)


def _medians_totalled_again(
    releases: Sequence[Release], question: Question, tests: Sequence[set[int]]
) -> set[Table]:
    """Return the rows of medians that share a column with a test, or a Table 1 of other groups."""
    rows = [row for own in releases if isinstance(own, SealedQuantiles) for row in own.tables]
    in_tables1 = _in_tables1(releases)
    totalled = set()
    for row in rows:
        places = {place for test in tests for place in test}
        places |= {table[0] for table in in_tables1 if table[-1] != row[-1]}
        if any(_columns(question, row[0]) & _columns(question, place) for place in places):
            totalled.add(row)
    return totalled


def _in_tables1(releases: Sequence[Release]) -> list[Table]:
    """Return every Table 1's rows, and the table of its groups alone."""
    tables1 = (own for own in releases if isinstance(own, SuppressedTable1 | SealedQuantiles))
    return [table for release in tables1 for table in release.tables]


def _rows_in_a_second_table1(releases: Sequence[Release], question: Question) -> set[Table]:
    """Return the rows whose columns a Table 1 of other groups has, in a row or as its groups."""
    tables = _in_tables1(releases)
    if len({table[-1] for table in tables}) < 2:
        return set()
    groupings = defaultdict(set)
    for table in tables:
        groupings[_columns(question, table[0])].add(table[-1])
    rows = (table for table in tables if len(table) > 1)
    return {row for row in rows if len(groupings[_columns(question, row[0])]) > 1}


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
