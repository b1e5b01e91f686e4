"""Which tables two plans have in different orders, and so would hide differently.

Covers are taken from the bottom up. So another order of the rows chooses other covers, and opens
those of the first::

    pooled    opened          reversed, and opened
      60        60              58 to 61
       2        <5                <5
      30     28 to 31             30             92 - 60 - 30 is 2

A test merges other rows in the same way, and also if x and y change places. The names of the
levels, empty levels and the order of the groups change nothing. Only the plans are compared, since
the small count can be at another site.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fedchi2_flwr.releases.catalog import SuppressedTable1
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.logged_answer import table_name
from fedchi2_flwr.site.past import Past
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.study.variables import Variable


class PlannedTable(NamedTuple):
    """A table of categories that can hide some counts and open others."""

    plan: Plan
    table: Table
    # Its real columns, in no particular order.
    name: str
    is_in_table1: bool

    @property
    def rows(self) -> Variable:
        """The variable whose levels are its rows."""
        return self.plan.question.variables[self.table[-2:][0]]


def planned_tables(plan: Plan) -> Iterator[PlannedTable]:
    """Yield those of a plan. A program opens all of its answer or nothing, and so has none."""
    variables = plan.question.variables
    programs = plan.programs
    for release in plan.releases:
        if release in programs:
            continue
        for table in filter(release.withholds_rows, release.tables):
            first = variables[table[0]]
            if not (first.numeric or first.vocabulary):
                name = table_name(plan.question, table)
                yield PlannedTable(plan, table, name, isinstance(release, SuppressedTable1))


def reordered(plan: Plan, others: Iterable[PlannedTable]) -> list[PlannedTable]:
    """Return the plan's tables that it, or one of the `others`, has in another order too."""
    own = list(planned_tables(plan))
    alike = defaultdict(list)
    for other in (*own, *others):
        alike[other.name, other.is_in_table1].append(other)
    return [
        table
        for table in own
        if any(_differ(table, other) for other in alike[table.name, table.is_in_table1])
    ]


def merged_before(plan: Plan, past: Past) -> list[PlannedTable]:
    """Return the plan's tables that an earlier release has answered, with other rows hidden.

    It merged the rows of a Table 1 as it did those of a test, and opened their sum. That sum, less
    the cells that are opened today, is a hidden count. A test merges as it did, if it has the same
    order. But those releases logged no plans, so only a repeat is known to have it.
    """
    if not past.merged_rows:
        return []
    return [
        table
        for table in planned_tables(plan)
        if (plans := past.merged_rows.get(table.name))
        and (table.is_in_table1 or plan.digest not in plans)
    ]


def _differ(first: PlannedTable, second: PlannedTable) -> bool:
    if first is second:
        return False
    one, other = first.plan.question, second.plan.question
    if table_name(one, first.table[-2:][:1]) != table_name(other, second.table[-2:][:1]):
        return True
    places = first_use.matched_levels(one, first.rows, other, second.rows) or []
    return places != sorted(places)
