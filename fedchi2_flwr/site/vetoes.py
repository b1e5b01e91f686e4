"""Which tables a site has the keepers withhold whole, where it has no operator to ask.

The rule is that a table may hide counts only if nothing else can undo that. What can is another
count of the same records, by a related column, or the same table hidden in another way.

=================================================  =============================================
The table                                          is withheld
=================================================  =============================================
is related to another, here or earlier             if its pooled counts have something to hide
was answered in another order, or by merging rows  the same
is related to an earlier one that may have hidden  always, since no site knows whether it did.
something                                          If the study has that one again: along with it.
is one of several relatives of one table           along with that one, since together they can
                                                   leave nothing but its small count
is related to a row of medians, which cannot be    always
vetoed, and may hide a few missing values
has nearly the numbers of another mean             always
=================================================  =============================================

A veto is a sealed count, so the analyst learns only that some site has cast it. The site looks for
a small count only in a pair that is related, and goes on whatever it finds. So its time depends on
how the columns go together, and hardly on whether a count is small.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, takewhile

import numpy as np

from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.suppressed.site_veto import Vetoes
from fedchi2_flwr.site import first_use, level_orders
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.counting import RecordSource, wanted_by
from fedchi2_flwr.site.logged_answer import withholding_tables
from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.past import CastVetoes, Past
from fedchi2_flwr.site.related_columns import Relation, Sign, signed_relations
from fedchi2_flwr.study.question import Source, Table
from fedchi2_flwr.text import listing


def vetoes_on(plan: Plan, past: Past, related: set[str], source: Source) -> Vetoes:
    """Return the site's vetoes on a plan, which shares a column with the `related` plans."""
    earlier = _earlier_plans(past, related, plan)
    tally = _Tally(plan, past)
    tally.weigh_plans(earlier)
    has_a_pair = bool(earlier) or sum(len(release.tables) for release in plan.releases) > 1
    if has_a_pair and isinstance(source, RecordSource):
        tally.weigh_records(earlier, source.load)
    return tally.vetoes()


def held_throughout(vetoes: Vetoes, before: CastVetoes | None) -> CastVetoes:
    """Return the vetoes that every answer to a plan has had. `before` is None for the first."""
    withheld = frozenset(vetoes.always)
    guarded = withheld.union(vetoes.if_hiding)
    if before is None:
        return CastVetoes(withheld, guarded)
    return CastVetoes(withheld & before.withheld, guarded & before.guarded)


def in_words(vetoes: Vetoes, plan: Plan) -> str:
    """Tell the operator which tables the site has withheld."""

    def names(tables: set[Table]) -> str:
        variables = plan.question.variables
        return listing(dict.fromkeys(variables[table[-2:][0]].name for table in sorted(tables)))

    parts = []
    if always := set(vetoes.always):
        parts.append(names(always))
    if others := {*vetoes.if_hiding, *vetoes.with_others} - always:
        parts.append(f"{names(others)} if a pooled count is small")
    if not parts:
        return "The site withholds nothing of this study."
    return f"The site withholds {', and '.join(parts)}: another table could show a hidden count."


def _earlier_plans(past: Past, related: set[str], plan: Plan) -> list[Plan]:
    """Return those of the `related` plans that came before this one's first answer.

    Later ones do not count, so that a repeat gives the same answer.
    """
    before = takewhile(plan.digest.__ne__, past.plans)
    plans = (past.plans[digest].plan() for digest in before if digest in related)
    return [earlier for earlier in plans if earlier]


class _Tally:
    """Collects the vetoes on one plan, by the module's table."""

    def __init__(self, plan: Plan, past: Past) -> None:
        self._plan = plan
        self._past = past
        self._always: set[Table] = set()
        self._if_hiding: set[Table] = set()
        self._with_others: set[Table] = set()

    def vetoes(self) -> Vetoes:
        """Return them, for the tables that can be withheld. The groups of a Table 1 cannot."""
        tables = set(withholding_tables(self._plan))
        return Vetoes(self._always & tables, self._if_hiding & tables, self._with_others & tables)

    def weigh_plans(self, earlier: Sequence[Plan]) -> None:
        """Cast the vetoes on tables that were hidden in another way."""
        may_have_hidden = []
        for plan in earlier:
            guarded = self._cast_on(plan).guarded
            tables = level_orders.planned_tables(plan)
            may_have_hidden += [planned for planned in tables if planned.table not in guarded]
        reordered = level_orders.reordered(self._plan, may_have_hidden)
        merged = level_orders.merged_before(self._plan, self._past)
        self._if_hiding.update(planned.table for planned in (*reordered, *merged))

    def weigh_records(self, earlier: Sequence[Plan], load: Callable[[Wanted], Records]) -> None:
        """Cast the vetoes on related columns."""

        def load_once(wanted: Wanted) -> Records:
            # With no other plan to match, the records that are being counted will do.
            return load(wanted if earlier else wanted_by(self._plan.question))

        own, *of_others = tables_of_each([self._plan, *earlier], load_once)
        if own is None:
            # Counting is about to meet the same fault, and to report it.
            return
        opened = []
        for plan, tables in zip(earlier, of_others, strict=True):
            withheld = self._cast_on(plan).withheld
            opened += [table for table in tables or () if table.table not in withheld]
        min_cell = self._plan.min_cell
        relatives = defaultdict(list)
        within = signed_relations(own, own, min_cell)
        for relation, sign in chain(within, signed_relations(own, opened, min_cell)):
            if sign is not Sign.OTHER_ORDER and _is_allowed_by_subgroups(relation):
                continue
            self._weigh(relation, sign, own)
            if relation.hiding.plan is self._plan and sign.may_hide:
                relatives[relation.hiding].append(relation)
        for found in relatives.values():
            if len({relation.by.name for relation in found}) > 1:
                self._with_others.update(self._own(*(relation.undoing for relation in found)))

    def _weigh(self, relation: Relation, sign: Sign, own: Sequence[CountedTable]) -> None:
        hiding, undoing = relation.hiding, relation.undoing
        if sign is Sign.CLOSE_SUMS:
            self._always.update(self._own(hiding, undoing))
        elif sign is Sign.OTHER_ORDER:
            if not (self._is_guarded(hiding) or self._is_guarded(undoing)):
                self._if_hiding.update(self._own(hiding, undoing))
        elif hiding.plan is self._plan and hiding.use.ranked is None:
            # A mean that the study made up is always rounded, which the keepers take for hiding.
            if hiding.rows.numbers is None or sign.may_hide:
                self._if_hiding.add(hiding.table)
        elif sign.may_hide and not self._is_guarded(hiding):
            if again := [table.table for table in own if _is_repeat(table, hiding)]:
                self._if_hiding.update(again)
                self._with_others.update(self._own(undoing))
            else:
                self._always.update(self._own(undoing))

    def _own(self, *tables: CountedTable) -> list[Table]:
        return [table.table for table in tables if table.plan is self._plan]

    def _is_guarded(self, table: CountedTable) -> bool:
        """Say whether the table is an earlier one that was opened, if at all, hiding nothing."""
        if table.plan is self._plan:
            return False
        # A test of two rows has no third to open, if it withholds one and its cover.
        rows = table.plan.question.variables[table.table[0]].size
        has_two_rows = table.kind == "table" and len(table.table) <= 2 and rows <= 2
        return has_two_rows or table.table in self._cast_on(table.plan).guarded

    def _cast_on(self, plan: Plan) -> CastVetoes:
        # A line that a repair took out may have been an answer without them.
        if self._past.has_gap:
            return CastVetoes()
        return self._past.vetoes.get(plan.digest, CastVetoes())


def _is_allowed_by_subgroups(relation: Relation) -> bool:
    """Say whether two tests have the same categories, which only `subgroups = true` lets by."""
    hiding, undoing, by = relation.hiding, relation.undoing, relation.by
    if "Table 1" in (hiding.kind, undoing.kind):
        return False
    if hiding.rows.columns != by.columns:
        return False
    return CrossedLevels(hiding.rows.levels, by.levels, np.ones_like(by.levels)).is_one_to_one


def _is_repeat(table: CountedTable, earlier: CountedTable) -> bool:
    """Say whether the plans alone show that the two have the same pooled counts and check."""
    one, other = table.plan.question, earlier.plan.question

    def check_of(own: CountedTable) -> tuple[object, ...]:
        columns = [side.columns for side in own.sides]
        return columns, own.kind, own.opens_cells, own.plan.min_cell, len(own.table)

    if check_of(table) != check_of(earlier) or table.table not in withholding_tables(table.plan):
        return False
    sides = zip(table.table, earlier.table, strict=True)
    return first_use.selectors(one) == first_use.selectors(other) and all(
        first_use.matched_levels(one, one.variables[now], other, other.variables[then]) is not None
        for now, then in sides
    )
