"""Which of a site's records each table of a plan counts, and in which categories.

Two answers can be subtracted where they count nearly the same records, however their studies are
worded. So `close_records` and `related_columns` compare these sets, and never the definitions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import RecordUse
from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING, Truths
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.labels import canonical, in_natural_order
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.variables import Variable


@dataclass(frozen=True, eq=False)
class Side:
    """One variable of a table: its real `columns`, and each row's level or MISSING.

    A numeric variable has one level, and each row's number among its `numbers`. In a row of medians
    they are `ranked` instead, since nothing sums them.
    """

    name: str
    columns: frozenset[str]
    levels: Counts = field(repr=False)
    numbers: Reals | None = field(repr=False)
    ranked: Reals | None = field(default=None, repr=False)

    @property
    def values(self) -> Reals | None:
        """Each row's number, whether it is summed or ranked. Categories have none."""
        return self.ranked if self.numbers is None else self.numbers

    @cached_property
    def has_a_level(self) -> Truths:
        """Whether each row has a value."""
        has_a_level: Truths = self.levels != MISSING
        return has_a_level


class CurveSteps(NamedTuple):
    """Where curves are opened, if not at round times, and whether each row has the event."""

    times: tuple[float, ...]
    is_event: Truths


@dataclass(frozen=True, eq=False)
class CountedTable:
    """A table, a model or a set of curves, on this site's records.

    Attributes
    ----------
    plan, use
        Where it is asked for, and what its release says of it.
    records, subgroup
        What was read, and how many records each row stands for in the study's subgroup.
    """

    plan: Plan = field(repr=False)
    use: RecordUse
    sides: tuple[Side, ...]
    records: Records = field(repr=False)
    subgroup: Counts = field(repr=False)
    steps: CurveSteps | None = field(default=None, repr=False)

    @property
    def table(self) -> Table:
        """The places of its variables."""
        return self.use.places

    @property
    def kind(self) -> str:
        """One of the kinds of `RecordUse`."""
        return self.use.kind

    @property
    def opens_cells(self) -> bool:
        """Whether the counts of its cells are opened. Curves open each group's events."""
        return self.use.opens_cells

    @property
    def variables(self) -> list[Variable]:
        """The definitions of its variables."""
        return [self.plan.question.variables[place] for place in self.table]

    @property
    def weights(self) -> Counts:
        """How many records each row stands for here, which is 0 for a row that is left out."""
        return self.subgroup * self.is_counted

    @cached_property
    def is_counted(self) -> Truths:
        """Whether each row is in the subgroup, and has all the variables."""
        is_counted = self.subgroup > 0
        for side in self.sides:
            is_counted &= side.has_a_level
        return is_counted

    @cached_property
    def is_in_a_group(self) -> Truths:
        """Whether each row is counted, if only as one that lacks a value in a row of a Table 1."""
        if not self.is_row_of_table1:
            return self.is_counted
        return self.groups.has_a_level & (self.subgroup > 0)

    @cached_property
    def size(self) -> int:
        """The number of records that it counts."""
        return int(self.weights.sum())

    @cached_property
    def columns(self) -> frozenset[str]:
        """The real columns of its sides."""
        return frozenset().union(*(side.columns for side in self.sides))

    @cached_property
    def conditions(self) -> dict[str, frozenset[str]]:
        """The real columns of each condition of its subgroup, by the condition's text."""
        question = self.plan.question
        return {str(each): _columns(question, each.variable) for each in question.conditions}

    @cached_property
    def chosen_by(self) -> frozenset[str]:
        """The real columns of all its conditions."""
        return frozenset().union(*self.conditions.values())

    def chosen_apart_from(self, other: "CountedTable") -> frozenset[str]:
        """Return the real columns of the conditions that it has, and the other has not."""
        own = self.conditions.keys() - other.conditions.keys()
        return frozenset().union(*(self.conditions[condition] for condition in own))

    @cached_property
    def subgroup_as_a_side(self) -> Side:
        """A side with one level, which the records of its subgroup have."""
        levels = np.where(self.subgroup > 0, 0, MISSING)
        return Side(" and ".join(self.conditions), self.chosen_by, levels, None)

    @property
    def opened_sides(self) -> list[Side]:
        """The sides whose records it counts, or whose numbers it sums.

        A model's estimates and errors come close to giving the size of each of its categories.
        """
        opens_strata = self.opens_cells or self.kind == "model"
        sides = self.sides if opens_strata else self.sides[-2:]
        return [side for side in sides if side.numbers is None or self.is_row_of_table1]

    @property
    def can_hide_a_row(self) -> bool:
        """Whether it can open some counts or means, and hide others."""
        # A small group of a Table 1 is not hidden among the others, but withholds everything.
        is_of_groups = self.kind == "Table 1" and not self.is_row_of_table1
        # The rows of a text's tables are its terms, which are not compared.
        has_all_sides = len(self.sides) == len(self.table)
        return self.use.hides_counts and has_all_sides and not is_of_groups

    @property
    def rows(self) -> Side:
        """The side whose levels are the table's rows."""
        return self.sides[-2] if len(self.sides) > 1 else self.sides[0]

    @property
    def groups(self) -> Side:
        """The side whose levels are the table's columns."""
        return self.sides[-1]

    def has_groups_of(self, other: "CountedTable") -> bool:
        """Say whether the two put each row in the same group, in whatever order they list those."""
        if self.groups is other.groups:
            return True
        if self.groups.columns != other.groups.columns:
            return False
        own, theirs = self.groups.levels, other.groups.levels
        if not np.array_equal(own == MISSING, theirs == MISSING):
            return False
        return CrossedLevels(own, theirs, np.ones_like(own)).is_one_to_one

    @property
    def is_row_of_table1(self) -> bool:
        """Whether it describes one column of a Table 1, and not its groups alone."""
        return self.kind == "Table 1" and len(self.table) > 1

    @property
    def is_a_whole_cohort(self) -> bool:
        """Whether it is the number of records of a Table 1 without groups."""
        return not self.columns

    def levels(self, side: Side) -> Counts:
        """Return each row's level, or MISSING if the table leaves the row out."""
        if side not in self._levels:
            self._levels[side] = np.where(self.is_counted, side.levels, MISSING)
        return self._levels[side]

    @cached_property
    def _levels(self) -> dict[Side, Counts]:
        return {}

    def cells(self) -> Counts:
        """Return a number for each row's cell, or MISSING if the table leaves the row out."""
        cells = np.zeros(len(self.subgroup), np.int64)
        for side in self.sides:
            cells = cells * (side.levels.max(initial=0) + 1) + side.levels
        return np.where(self.is_counted, cells, MISSING)


def wanted_by_all(plans: Iterable[Plan]) -> Wanted:
    """Return the columns of several plans, as unbounded ones, so that no rows are merged."""
    names: dict[str, str] = {}
    for plan in plans:
        for column in plan.question.columns:
            names.setdefault(canonical(column.name), column.name)
    return Wanted(tuple(names.values()), unbounded=tuple(names.values()))


def tables_of_each(
    plans: Sequence[Plan], load: Callable[[Wanted], Records]
) -> Iterator[list[CountedTable] | None]:
    """Yield each plan's tables on the same rows, or None if the records do not fit that plan."""
    try:
        all_records = load(wanted_by_all(plans))
    except InputError:
        # One plan's column may be absent, which must not keep the others from being compared.
        all_records = None
    for plan in plans:
        try:
            yield counted_tables(plan, all_records or load(wanted_by_all([plan])))
        except InputError:
            yield None


def counted_tables(plan: Plan, records: Records) -> list[CountedTable]:
    """Return the plan's tables and models, or raise RecordsError if the records do not fit it."""
    frame = TypedFrame(records, plan.question)
    # Whatever terms a text has, its record is counted.
    sides = {
        place: _side(frame, variable)
        for place, variable in enumerate(plan.question.variables)
        if not variable.vocabulary
    }
    tables = []
    for use in dict.fromkeys(use for release in plan.releases for use in release.uses()):
        own = [sides[place] for place in use.places if place in sides]
        if use.kind == "Table 1" and use.ranked is not None:
            own[0] = replace(own[0], numbers=None, ranked=own[0].numbers)
        steps = _steps(frame, use) if use.kind == "curves" else None
        tables.append(CountedTable(plan, use, tuple(own), records, frame.weights, steps))
    return tables


def _steps(frame: TypedFrame, curves: RecordUse) -> CurveSteps:
    status = frame.question.variables[curves.places[1]]
    labels = frame.labels(status)
    event = curves.event
    if event is None:
        # Of levels that are yet to be discovered, the site knows only its own.
        event = (status.labels or in_natural_order(set(labels.names) - {""}) or [""])[-1]
    if status.size:
        is_event = frame.levels(status) == status.places.get(status.key(event), status.size)
    else:
        is_event = np.array([name == status.key(event) for name in labels.names])[labels.codes]
    return CurveSteps(curves.times, is_event)


def _side(frame: TypedFrame, variable: Variable) -> Side:
    if variable.size:
        levels = frame.levels(variable)
    else:
        labels = frame.labels(variable)
        levels = np.where(labels.is_present, labels.codes, MISSING)
    numbers = frame.measured(variable).exact if variable.numeric else None
    return Side(variable.name, _columns(frame.question, variable), levels, numbers)


def _columns(question: Question, variable: Variable) -> frozenset[str]:
    return frozenset(canonical(source.name) for source in question.sources(variable))
