"""Signs that a group or a subgroup is peculiar to this site, so that its counts are the site's own.

A site cannot see whether others have a category. But a column that follows the site, such as a
region or a ward, looks alike from inside: the site has only a few of its categories. And a column
that only one site records is empty at each of the others.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.text import listing

_MOST_LEVELS_NAMED = 3


def signs(tables: Sequence[CountedTable], few: int) -> Iterator[str]:
    """Yield phrases about one plan's tables. They go on from "At this site"."""
    question = tables[0].plan.question
    keeps_everyone = tables[0].subgroup.sum() == tables[0].records.weights.sum() >= few
    if keeps_everyone and not _asks_for_complete_records(question):
        yield "every record is in the subgroup"
    for table in tables:
        if table.size < few or len(table.sides) < len(table.table):
            continue
        for place, side in zip(table.table, table.sides, strict=True):
            variable = question.variables[place]
            # A yes-or-no column with no case at one site is ordinary, unless it makes the groups.
            makes_groups = table.kind != "model" and place == table.table[-1]
            most_held = variable.size // 2 if makes_groups else variable.size // 3
            held = np.unique(side.levels[table.subgroup > 0])
            labels = [variable.labels[level] for level in held if 0 <= level < variable.size]
            if not variable.holds_numbers and 0 < len(labels) <= most_held:
                yield f"{variable.name!r} is only ever {listing(labels, _MOST_LEVELS_NAMED)}"


def _asks_for_complete_records(question: Question) -> bool:
    """Say whether the conditions, if any, only ask for a value in the study's own columns.

    That is ordinary. But a further column may be one that only this site records, and a formula, a
    mark or a range can make the other sites' values missing.
    """
    counted = {canonical(variable.name) for variable in question.variables}
    return all(
        each.relation == "is present"
        and canonical(each.variable.name) in counted
        and not (each.variable.formula or each.variable.marks or each.variable.outside == "missing")
        for each in question.conditions
    )


def empty_columns(tables: Sequence[CountedTable], few: int) -> list[str]:
    """Return the variables of one plan's tables that no record of the subgroup has a value of."""
    subgroup = tables[0].subgroup
    if subgroup.sum() < few:
        return []
    sides = dict.fromkeys(side for table in tables for side in table.sides)
    return list(dict.fromkeys(side.name for side in sides if not subgroup @ side.has_a_level))
