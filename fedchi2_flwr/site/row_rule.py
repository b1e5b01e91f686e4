"""The rule that a column whose rows can be withheld is in one table only.

Blood group by cough withholds the rows B and AB, and opens only their total, 43. Blood
group by sex could withhold A and AB, and open B's total, 40. That leaves 3 for AB.

A second variable of the same columns is such a table too: age cut at 65 and at 66 differ by
the people of 65. A column's mean is counted apart from its bands, since it opens no row's
total. So a Table 1 can have age in both ways.

A test of two rows, such as a trial's arm by outcome, is withheld whole or not at all. Its rows are
then as safe as its columns: no table opens a small total of either, and totals that are not small
leave each hidden cell open to doubt. So those two rows can be in other tables, if cut the same way.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.releases.catalog import SuppressedPearson, SuppressedTable1
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.site.logged_answer import (
    Answer,
    LoggedSide,
    names_of,
    sides_of,
    ways_of_hiding,
)
from fedchi2_flwr.site.past import KnownOfColumn
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.text import listing


class _Use(NamedTuple):
    """What a variable shows: the categories, or else the mean, of some real columns."""

    columns: tuple[str, ...]
    is_mean: bool


class _Axis(NamedTuple):
    """One side of a table. `cut` tells apart two variables that make categories of one use."""

    use: _Use
    cut: str


class RowRule:
    """The rule, as it bears on one plan.

    `asked` is the answer that the plan would get, and `related` is what the site has answered on
    its columns.
    """

    def __init__(
        self, policy: Policy, plan: Plan, asked: Answer, related: Collection[KnownOfColumn]
    ) -> None:
        self._policy = policy
        self._plan = plan
        self._asked = asked
        self._related = related
        self._is_repeat = any(asked.plan in known.plans for known in related)

    def judge(self) -> None:
        """Refuse a second table of a column that gives the rows of one."""
        asked = self._checked_tables(self._asked)
        # The study alone is judged first, since that verdict tells nothing of anyone's earlier one.
        whole = self._tests_of_two_rows()
        if reused := _reused_rows(asked, whole):
            raise _rows_refusal(min(reused), self._clash_within_study(min(reused)))
        # An operator who approves a study has been told of the earlier ones.
        if self._policy.approved:
            return
        self._judge_ways_of_hiding()
        checked = set().union(*(known.checked for known in self._related))
        earlier = {self._as_remembered(self._axes(sides)) for sides in checked}
        remembered = list(map(self._as_remembered, asked))
        others = earlier - set(remembered)
        # The log does not say how many rows an earlier test had, so only this study's are whole.
        whole = set(map(self._as_remembered, whole))
        at_risk = _reused_rows([*remembered, *others], whole) & set(_uses(asked))
        if at_risk:
            # The earlier table may be another analyst's. So it is not described, not even by
            # saying whether a swap of x and y would help.
            own, *_ = self._titles_with(min(at_risk))
            advice = (
                f"The tables are {own} and one of an earlier study. Leave this one "
                "out, or have the site's operator approve the study or set `subgroups = true`"
            )
            raise _rows_refusal(min(at_risk), advice)

    def _judge_ways_of_hiding(self) -> None:
        """Refuse a table in one study's Table 1 and another's test, whose totals undo the first."""
        if self._is_repeat:
            return
        for table, in_table1 in ways_of_hiding(self._plan):
            if any((table, not in_table1) in known.in_table1 for known in self._related):
                raise refusal(
                    f"answers {table} in a Table 1 or in a test, but not in both, since they hide "
                    "different counts. In a federation, its operator can approve the study"
                )

    def _clash_within_study(self, use: _Use) -> str:
        """Name two of the study's tables that share a column, and say how to have both."""
        first, *others = self._titles_with(use)
        if not others:
            return (
                f"It is on two sides of {first}. Take one side from "
                "another column, or have the site's operator set `subgroups = true`"
            )
        if self._is_only_in_tables_1(use):
            return (
                f"The tables are {first} and {others[0]}. To go on, keep each column in one "
                "Table 1, since separate studies would show the same. A Table 1 by groups has an "
                "Overall column, and so needs no Table 1 of the whole cohort beside it"
            )
        advice = "put them in separate study files, and have each approved"
        if not self._policy.approved:
            advice = (
                "leave one out, or have the site's operator set `subgroups = true`. In a "
                f"federation you can also {advice}"
            )
        swaps = self._tests_to_swap()
        caution = ""
        if not all(isinstance(release, SuppressedPearson) for release, _ in swaps):
            caution = ". Do not swap x and y: any risk ratio would then be that of the wrong column"
        elif swaps:
            tables = [table for _, table in swaps]
            which = f"the test of {self._title(tables[0])}"
            if len(tables) > 1:
                variables = self._plan.question.variables
                rows = dict.fromkeys(variables[table[-2]].name for table in tables)
                which = f"each test whose x is {listing(rows, 2)}"
            advice = f"swap x and y in {which}, which keeps its p-value, or else {advice}"
        return f"The tables are {first} and {others[0]}. To go on, {advice}{caution}"

    def _is_only_in_tables_1(self, use: _Use) -> bool:
        return all(
            isinstance(release, SuppressedTable1)
            for release, table in self._withholding()
            if use in _uses([self._axes_asked(table)])
        )

    def _titles_with(self, use: _Use) -> list[str]:
        """Name the study's checked tables that have a use, first those whose rows it gives."""
        having: dict[Table, str] = {}
        for release, table in self._withholding():
            if use in _uses([self._axes_asked(table)]):
                title = self._title(table)
                if isinstance(release, SuppressedTable1):
                    title = self._title_in_table1(table, use)
                having.setdefault(table, title)
        in_order = sorted(
            having, key=lambda table: _axis_of_rows(self._axes_asked(table)).use != use
        )
        return [having[table] for table in in_order]

    def _title_in_table1(self, table: Table, use: _Use) -> str:
        row, groups = (self._title((axis,)) for axis in table)
        if self._plan.question.variables[table[-1]].is_whole_cohort:
            return f"the row {row} of the Table 1 without groups"
        if _axis_of_rows(self._axes_asked(table)).use == use:
            return f"the row {row} of the Table 1 by {groups}"
        return f"the Table 1 by {groups}"

    def _withholding(self) -> list[tuple[Release, Table]]:
        return [
            (release, table)
            for release in self._plan.releases
            for table in filter(release.withholds_rows, release.tables)
        ]

    def _tests_of_two_rows(self) -> set[tuple[_Axis, ...]]:
        """Return the tables that are withheld whole or not at all. A Table 1 hides single cells."""
        whole = set()
        in_parts = set()
        for release, table in self._withholding():
            has_two_rows = len(table) == 2 and self._plan.question.shape_of(table)[:-1] == (2,)
            if has_two_rows and not isinstance(release, SuppressedTable1):
                whole.add(self._axes_asked(table))
            else:
                in_parts.add(self._axes_asked(table))
        return whole - in_parts

    def _tests_to_swap(self) -> list[tuple[Release, Table]]:
        """Return the tests whose x and y can change places, if the whole study then passes.

        Beside a Table 1 by three arms, arm by outcome is refused, and outcome by arm is not.
        """
        whole = self._tests_of_two_rows()
        reused = _reused_rows(self._checked_tables(self._asked), whole)
        swaps = []
        tables = set()
        for release, table in self._withholding():
            axes = self._axes_asked(table)
            is_one_test = len(release.tables) == 1 and len(table) > 1
            if is_one_test and _axis_of_rows(axes).use in reused:
                swaps.append((release, table))
                axes = (*axes[:-2], axes[-1], axes[-2])
            tables.add(axes)
        return [] if _reused_rows(tables, whole) else swaps

    def _title(self, table: Table) -> str:
        variables = self._plan.question.variables
        return " by ".join(listing([variables[axis].name]) for axis in table)

    def _axes_asked(self, table: Table) -> tuple[_Axis, ...]:
        return self._axes(sides_of(self._asked, names_of(self._plan.question, table)))

    def _checked_tables(self, answer: Answer) -> set[tuple[_Axis, ...]]:
        """Return an answer's tables whose rows could be withheld, by their real columns."""
        return {self._axes(sides_of(answer, table)) for table in answer.checked}

    def _axes(self, sides: Iterable[LoggedSide]) -> tuple[_Axis, ...]:
        axes = []
        for name, columns, is_mean in sides:
            # An entry that does not say is taken to have used a name as the present study does.
            if is_mean is None:
                is_mean = name in (self._asked.numeric or ())
            axes.append(_Axis(_Use(columns, is_mean), cut="" if is_mean else name))
        return tuple(axes)

    def _as_remembered(self, table: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
        """Forget the names that are not pinned.

        From one study to the next, an analyst can cut such a variable anew and keep its name. So a
        new name says nothing either, and only the columns make it the same table or another.
        """
        return tuple(
            axis if self._policy.pinned(axis.cut) else axis._replace(cut="") for axis in table
        )


def _uses(tables: Iterable[tuple[_Axis, ...]]) -> Counter[_Use]:
    return Counter(axis.use for table in tables for axis in table)


def _reused_rows(
    tables: Collection[tuple[_Axis, ...]], whole: Collection[tuple[_Axis, ...]]
) -> set[_Use]:
    """Return each use that gives the rows of one of the tables, and appears a second time.

    For a table that is withheld `whole`, only another cut of that use is a second time.
    """
    uses = _uses(tables)
    axes = Counter(axis for table in tables for axis in set(table))
    reused = set()
    for table in tables:
        rows = _axis_of_rows(table)
        allowed = axes[rows] if table in whole else 1
        if uses[rows.use] > allowed:
            reused.add(rows.use)
    return reused


def _rows_refusal(use: _Use, advice: str) -> SiteError:
    name = listing([" + ".join(use.columns)])
    return refusal(
        f"lets a column that gives the rows of a table, here {name}, be in no other table, since "
        f"the two together could show a withheld count. {advice}"
    )


def _axis_of_rows(table: tuple[_Axis, ...]) -> _Axis:
    """Pick the rows from a table's strata, rows and columns. A histogram has only rows."""
    return table[-2] if len(table) > 1 else table[0]
