"""Which rows of a Table 1 a site has the keepers withhold, where it has no operator to ask.

These are the rows whose column is related to another, of this study or of an earlier one. The veto
is a sealed count in the site's upload, so the analyst learns only that some site has asked for it.
The site looks for a small count only in a pair that is related, and goes on whatever it finds. So
its time depends on how the columns go together, and hardly on whether a count is small.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.counting import wanted_by
from fedchi2_flwr.site.past import Past
from fedchi2_flwr.site.related_columns import relations
from fedchi2_flwr.study.question import Table


def earlier_plans(past: Past, related: set[str], plan: Plan) -> list[Plan]:
    """Return those of the `related` plans that came before this one's first answer.

    Later ones do not count, so that a repeat gives the same answer.
    """
    before = takewhile(plan.digest.__ne__, past.plans)
    plans = (past.plans[digest].plan() for digest in before if digest in related)
    return [earlier for earlier in plans if earlier]


def vetoed_tables(
    plan: Plan, earlier: Sequence[Plan], load: Callable[[Wanted], Records]
) -> frozenset[Table]:
    """Return the plan's rows of a Table 1 that would undo another table, or be undone by one."""

    def load_once(wanted: Wanted) -> Records:
        # With no other plan to match, the records that are being counted will do.
        return load(wanted if earlier else wanted_by(plan.question))

    own, *others = tables_of_each([plan, *earlier], load_once)
    if own is None:
        # Counting is about to meet the same fault, and to report it.
        return frozenset()
    involved: set[CountedTable] = set()
    for tables in (own, *filter(None, others)):
        for relation in relations(own, tables, plan.min_cell):
            involved.update([relation.hiding, relation.undoing])
    return frozenset(table.table for table in own if table in involved and table.is_row_of_table1)
