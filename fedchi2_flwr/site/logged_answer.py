"""What a site's log keeps of each sum that the site helped to open.

An `Answer` holds only what the analyst knows already, so a refusal that rests on it tells nothing
about the records. It sees through a derived variable to its real columns.
"""

import hashlib
from collections.abc import Iterable
from typing import Final

import msgspec

from fedchi2_flwr.releases.catalog import SuppressedTable1
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.site import first_use
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.wire.messages import DataReleaseName

# The `event` of an answer's entry in the log.
EVENT: Final = "answered"
# These stand for the column of a plan that names none. Logs store them, so they cannot change.
_OWN_ARRAY = "(the site's own array)"
_CUSTOM_SUM = "(another app's sum)"
_EQUATION_HASH_LETTERS = 16

# A side of a table as an answer has it: the variable's name, its real columns, and whether it had a
# mean, if the entry says.
LoggedSide = tuple[str, tuple[str, ...], bool | None]


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    """One sum that the site helped to open, as its log keeps it.

    The keys of `every_cell` and `equations` name a table by its sorted columns, such as
    "blood × cough", so that a table and its transpose are the same. A derived variable stands there
    for its real columns, as in "height + weight × sex".
    """

    # The plan's digest.
    plan: str
    # The real columns that were read.
    columns: tuple[str, ...]
    # The site's own id at the time, and those of all sites in the sum, if it was told them.
    node: int
    sites: tuple[int, ...]
    # In a federation, the id of each site that freezes its data, and the release that it announced.
    data_releases: tuple[tuple[int, DataReleaseName], ...] = ()
    min_cell: int = 0
    # For large tables under min_cell, whether every cell was checked or only the marginals.
    every_cell: dict[str, bool] = {}
    # The variables of each table whose rows could be withheld. The last but one gives the rows.
    checked: tuple[tuple[str, ...], ...] = ()
    # For each table, a hash of each sketch or fit of the analyst's own choosing that was opened.
    equations: dict[str, tuple[str, ...]] = {}
    # The real columns of each variable that is derived.
    sources: dict[str, tuple[str, ...]] = {}
    # The variables that had a mean, and no rows. None in an entry that does not say.
    numeric: tuple[str, ...] | None = None
    # The rest is only in the first answer to a plan, and earlier releases wrote none of it.
    # The plan as JSON text, which is decoded only when it is needed.
    encoded_plan: str | None = None
    # What `first_use` and `first_times` need, under min_cell.
    subgroup: tuple[first_use.Selector, ...] | None = None
    definitions: dict[str, tuple[str, ...]] = {}
    # Each table of categories under min_cell, with whether it is part of a Table 1.
    in_table1: tuple[tuple[str, bool], ...] = ()

    @classmethod
    def to(cls, plan: Plan, node: int, sites: Iterable[int]) -> "Answer":
        """Describe the answer of site `node` to a plan, in a sum over `sites`."""
        question = plan.question
        return cls(
            plan=plan.digest,
            columns=_columns_used(plan),
            node=node,
            sites=tuple(sorted(sites)),
            min_cell=plan.min_cell,
            every_cell=dict(checks_of_large_tables(plan)),
            checked=tuple(tuple(names_of(question, table)) for table in withholding_tables(plan)),
            equations=_equations_by_table(plan),
            sources={
                canonical(variable.name): _real_columns(question, variable)
                for variable in question.variables
                if variable.formula
            },
            numeric=tuple(
                canonical(variable.name) for variable in question.variables if variable.numeric
            ),
        )

    def in_full(self, plan: Plan) -> "Answer":
        """Add what it takes to tell later which records the answer counted."""
        # Only a plan's first answer needs this, and a stock node starts afresh for each message.
        from fedchi2_flwr.site import first_times

        question = plan.question
        definitions = first_use.definitions(question) | first_times.described(plan)
        return msgspec.structs.replace(
            self,
            encoded_plan=msgspec.json.encode(plan).decode(),
            subgroup=first_use.selectors(question) if plan.min_cell else None,
            definitions=definitions if plan.min_cell else {},
            in_table1=tuple(ways_of_hiding(plan)),
        )


def sides_of(answer: Answer, names: Iterable[str]) -> tuple[LoggedSide, ...]:
    """Return the sides of one of an answer's tables, from its variables' names."""
    numeric = answer.numeric
    return tuple(
        (name, answer.sources.get(name, (name,)), None if numeric is None else name in numeric)
        for name in names
    )


def _columns_used(plan: Plan) -> tuple[str, ...]:
    names = [canonical(variable.name) for variable in plan.question.columns]
    if names:
        return tuple(dict.fromkeys(names))
    return (_CUSTOM_SUM if plan.is_custom else _OWN_ARRAY,)


def checks_of_large_tables(plan: Plan) -> list[tuple[str, bool]]:
    """Return each large table under min_cell, with whether all its cells are checked."""
    checks = []
    for release in plan.releases:
        for table in release.tables:
            every_cell = release.checks_every_cell(plan.question, table)
            if every_cell is not None:
                checks.append((table_name(plan.question, table), every_cell))
    return checks


def ways_of_hiding(plan: Plan) -> list[tuple[str, bool]]:
    """Return each two-way table of categories that can hide counts, and if a Table 1 has it."""
    question = plan.question
    return [
        (table_name(question, table), isinstance(release, SuppressedTable1))
        for release in plan.releases
        for table in filter(release.withholds_rows, release.tables)
        if len(table) > 1 and not question.variables[table[0]].numeric
    ]


def withholding_tables(plan: Plan) -> list[Table]:
    """Return the plan's tables whose rows can be withheld."""
    return [
        table
        for release in plan.releases
        for table in release.tables
        if release.withholds_rows(table)
    ]


def _equations_by_table(plan: Plan) -> dict[str, tuple[str, ...]]:
    question = plan.question
    hashes: dict[str, tuple[str, ...]] = {}
    for release in plan.releases:
        for table in release.tables:
            equations, _ = equations_in(release, question, table)
            for equation in equations:
                name = table_name(question, table)
                own = _equation_hash(equation, names_of(question, table))
                hashes[name] = (*hashes.get(name, ()), own)
    return hashes


def equations_in(release: Release, question: Question, table: Table) -> tuple[list[str], int]:
    """Return the release's equations in the table's cells, and how many different ones are safe."""
    if not question.block(table).cells:
        # Discovery opens none, and the plan is judged again once it has found the levels.
        return [], 0
    return release.equations(question, table)


def _equation_hash(equation: str, columns: list[str]) -> str:
    """Name an equation for the log. The same sketch of the transposed table is another one."""
    return hashlib.sha256(f"{equation} {columns}".encode()).hexdigest()[:_EQUATION_HASH_LETTERS]


def names_of(question: Question, table: Table) -> list[str]:
    """Return the names of a table's variables, as the log spells them."""
    return [canonical(question.variables[axis].name) for axis in table]


def _real_columns(question: Question, variable: Variable) -> tuple[str, ...]:
    return tuple(sorted(canonical(source.name) for source in question.sources(variable)))


def table_name(question: Question, table: Table) -> str:
    """Name a table by its sorted real columns, so that its transpose has the same name."""
    sides = (_real_columns(question, question.variables[axis]) for axis in table)
    return " × ".join(sorted(map(" + ".join, sides)))
