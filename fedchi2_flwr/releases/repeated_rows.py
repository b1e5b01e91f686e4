"""Tests that repeat a row of their study's Table 1, and would undo what that row hides.

A Table 1 says that 1 to 4 of 150 patients lack a value for smoking. A test of smoking in the same
groups opens its column totals, of which one is 148. So the test is withheld whenever that row hides
a count. The row has a p-value of its own.

A test of smoking by sex opens smoking's totals, and those give the same counts away. It has no
stand-in in the Table 1, so there the row gives way: it is withheld whole if it hides any count.
Models and stratified tests under seal guard their `HiddenCounts` themselves.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedchi2_flwr.releases.catalog import SealedModel, SealedQuantiles, SuppressedTable1
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.whole_tables import CmhByColumns, CmhBySite
from fedchi2_flwr.study.question import Table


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


def rows_totalled_again(releases: Sequence[Release]) -> set[Table]:
    """Return the rows whose column has its totals opened by a test of other columns."""
    rows = []
    tests: list[set[int]] = []
    for release in releases:
        if isinstance(release, SuppressedTable1):
            rows += [table for table in release.tables if len(table) > 1]
        elif not isinstance(release, SealedModel | SealedQuantiles | CmhByColumns | CmhBySite):
            tests += map(set, release.tables)
    return {row for row in rows if any(row[0] in test and test != set(row) for test in tests)}


def giving_way(checked: Sequence[Release], releases: Sequence[Release]) -> list[tuple[int, int]]:
    """Pair each of `rows_totalled_again` with itself, by its place among the `checked` tables."""
    rows = rows_totalled_again(releases)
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
