"""Tests that repeat a row of their study's Table 1, and would undo what that row hides.

A Table 1 says that 1 to 4 of 150 patients lack a value for smoking. A test of smoking in the same
groups opens its column totals, of which one is 148. So the test is withheld whenever that row hides
a count. The row has a p-value of its own.

A test of smoking by sex opens smoking's totals, and those give the same counts away. It has no
stand-in in the Table 1, so there the row gives way: it is withheld whole if it hides any count.
Models and stratified tests under seal guard their `HiddenCounts` themselves.

A second Table 1, by other groups or by none, opens such totals too: 14 missing values in all, less
10 among the men, leave 4 women. Its rows give way likewise. A row of medians cannot, since the
keepers' check does not reach it, and so that study is refused.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedchi2_flwr.errors import InputError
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
    return by_tests | _rows_in_a_second_table1(releases, question).intersection(rows)


def refuse_medians_totalled_again(releases: Sequence[Release], question: Question) -> None:
    """Refuse medians that can hide missing values, which another Table 1 would count."""
    rows = [
        row
        for release in releases
        if isinstance(release, SealedQuantiles) and release.min_cell
        for row in release.tables
    ]
    if not rows:
        return
    never_missing = {
        canonical(condition.variable.name)
        for condition in question.where
        if all(each.relation != "is missing" for each in condition.singles)
        and len({canonical(each.variable.name) for each in condition.singles}) == 1
    }
    for row in sorted(_rows_in_a_second_table1(releases, question).intersection(rows)):
        name = question.variables[row[0]].name
        if canonical(name) not in never_missing:
            raise InputError(
                f"under min_cell, {name!r} has medians and so can be in only one Table 1: a "
                "second one's count of missing values would give away what the first hides, and "
                "so would a second study's. Keep it in one, or leave out the records that lack it, "
                f'with where = "{name} is present". A Table 1 by groups has an Overall column, and '
                "so needs no Table 1 of the whole cohort beside it"
            )


def _rows_in_a_second_table1(releases: Sequence[Release], question: Question) -> set[Table]:
    """Return the rows whose columns a Table 1 of other groups has, in a row or as its groups."""
    tables = [
        table
        for release in releases
        if isinstance(release, SuppressedTable1 | SealedQuantiles)
        for table in release.tables
    ]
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
