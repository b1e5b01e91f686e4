"""Tests that repeat a row of their study's Table 1, and would undo what that row hides.

A Table 1 says that 1 to 4 of 150 patients lack a value for smoking. A test of smoking in the same
groups opens its column totals, of which one is 148. So the test is withheld whenever that row hides
a count. The row has a p-value of its own.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedchi2_flwr.releases.catalog import SuppressedTable1
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.study.question import Table


def repeats(releases: Sequence[Release]) -> list[tuple[int, int]]:
    """Pair each such test with the row that it repeats, by their places among all the tables."""
    rows = defaultdict(list)
    tests = []
    tables = ((release, table) for release in releases for table in release.tables)
    for place, (release, table) in enumerate(tables):
        # The order of the two columns makes no difference.
        columns = frozenset(table)
        if not isinstance(release, SuppressedTable1):
            tests.append((place, columns))
        elif len(table) > 1:
            rows[columns].append(place)
    return [(place, row) for place, columns in tests for row in rows.get(columns, ())]


def repeated_tables(releases: Sequence[Release]) -> set[Table]:
    """Return the tables of the tests that repeat a row."""
    tables = [table for release in releases for table in release.tables]
    return {tables[test] for test, _ in repeats(releases)}
