"""The rule that a column whose rows can be withheld is in one table only.

Blood group by cough withholds the rows B and AB, and opens only their total, 43. Blood
group by sex could withhold A and AB, and open B's total, 40. That leaves 3 for AB.

A second variable of the same columns is such a table too: age cut at 65 and at 66 differ by
the people of 65. A column's mean is counted apart from its bands, since it opens no row's
total. So a Table 1 can have age in both ways.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site.logged_answer import (
    Answer,
    LoggedSide,
    names_of,
    sides_of,
    ways_of_hiding,
    withholding_tables,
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
        if reused := _reused_rows(asked):
            raise _rows_refusal(min(reused), self._clash_within_study(min(reused)))
        # An operator who approves a study has been told of the earlier ones.
        if self._policy.approved:
            return
        self._judge_ways_of_hiding()
        checked = set().union(*(known.checked for known in self._related))
        earlier = {self._as_remembered(self._axes(sides)) for sides in checked}
        others = earlier - set(map(self._as_remembered, asked))
        at_risk = _reused_rows([*asked, *others]) & set(_uses(asked))
        if at_risk:
            # The earlier table may be another analyst's. So it is not described, not even by
            # saying whether a swap of x and y would help.
            own, *_ = self._tables_with(min(at_risk))
            advice = (
                f"The tables are {self._title(own)} and one of an earlier study. Leave this one "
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
        first, *others = self._tables_with(use)
        if not others:
            return (
                f"It is on two sides of the table {self._title(first)}. Take one side from "
                "another column, or have the site's operator set `subgroups = true`"
            )
        advice = "put them in separate study files, and have each approved"
        if not self._policy.approved:
            advice = (
                "leave one out, or have the site's operator set `subgroups = true`. In a "
                f"federation you can also {advice}"
            )
        if swaps := self._tests_to_swap():
            which = f"the test of {self._title(swaps[0])}"
            if len(swaps) > 1:
                variables = self._plan.question.variables
                rows = dict.fromkeys(variables[table[-2]].name for table in swaps)
                which = f"each test whose x is {listing(rows, 2)}"
            advice = f"swap x and y in {which}, or else {advice}"
        titles = f"{self._title(first)} and {self._title(others[0])}"
        return f"The tables are {titles}. To go on, {advice}"

    def _tables_with(self, use: _Use) -> list[Table]:
        """Return the study's checked tables that have a use, first those whose rows it gives."""
        tables = dict.fromkeys(withholding_tables(self._plan))
        having = [table for table in tables if use in _uses([self._axes_asked(table)])]
        return sorted(having, key=lambda table: _axis_of_rows(self._axes_asked(table)).use != use)

    def _tests_to_swap(self) -> list[Table]:
        """Return the tests whose x and y can change places, if the whole study then passes.

        Beside a Table 1 by arm, arm by outcome is refused, and outcome by arm is not.
        """
        reused = _reused_rows(self._checked_tables(self._asked))
        swaps = []
        tables = set()
        for release in self._plan.releases:
            for table in filter(release.withholds_rows, release.tables):
                axes = self._axes_asked(table)
                is_one_test = len(release.tables) == 1 and len(table) > 1
                if is_one_test and _axis_of_rows(axes).use in reused:
                    swaps.append(table)
                    axes = (*axes[:-2], axes[-1], axes[-2])
                tables.add(axes)
        return [] if _reused_rows(tables) else swaps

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


def _reused_rows(tables: Collection[tuple[_Axis, ...]]) -> set[_Use]:
    """Return each use that gives the rows of one of the tables, and appears a second time."""
    uses = _uses(tables)
    return {rows.use for rows in map(_axis_of_rows, tables) if uses[rows.use] > 1}


def _rows_refusal(use: _Use, advice: str) -> SiteError:
    name = listing([" + ".join(use.columns)])
    return refusal(
        f"lets a column that gives the rows of a table, here {name}, be in no other table, since "
        f"the two together could show a withheld count. {advice}"
    )


def _axis_of_rows(table: tuple[_Axis, ...]) -> _Axis:
    """Pick the rows from a table's strata, rows and columns. A histogram has only rows."""
    return table[-2] if len(table) > 1 else table[0]
