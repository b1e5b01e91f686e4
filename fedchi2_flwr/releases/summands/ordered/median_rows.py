"""A Table 1's rows of medians as a summand: its program, and what a site is told of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from fedchi2_flwr.errors import Fault, InputError, RecordsError
from fedchi2_flwr.limits import MAX_MESSAGE_BYTES
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.release import ProgramAccount
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.ordered import quantile_search, rank_statistic
from fedchi2_flwr.releases.summands.ordered.quantile_search import Quantile, RecordsChangedError
from fedchi2_flwr.releases.summands.ordered.rank_statistic import RankStatistic, Untested
from fedchi2_flwr.releases.summands.ordered.value_counts import GroupedColumn, GroupedValues
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.secagg.calculator import ring
from fedchi2_flwr.secagg.calculator.program import Program
from fedchi2_flwr.secagg.calculator.routines import side_by_side
from fedchi2_flwr.secagg.vectors import SEALED_BYTES
from fedchi2_flwr.small_counts import Leak
from fedchi2_flwr.stats.count_bounds import Bounds
from fedchi2_flwr.stats.means import LARGEST
from fedchi2_flwr.study.question import Question, SiteCounts, Table
from fedchi2_flwr.text import joined, joined_clauses

# About what one group of one column adds to a keeper's largest message.
_BYTES_OF_A_GROUP = 1_200_000
# The histograms leave a quarter of a message to the rest of the study.
_BYTES_OF_ALL_HISTOGRAMS = MAX_MESSAGE_BYTES * 3 // 4

_VALUES = Template("numbers-of-values", "each group's numbers of records and of values")
_CHECKED_VALUES = Template(
    "checked-numbers-of-values",
    "each group's numbers of records and of values, with only a range where 1 to {largest} have a "
    "value or lack one",
    brief="the numbers of values",
)
_QUARTILES = Template(
    "quartiles",
    "the median and quartiles of each group and of all, by the one or two records' values that "
    "each lies at or between, to {digits} digits",
    brief="medians and quartiles",
)
_CLASSES = Template(
    "rank-classes",
    "for a rank test, the step in which values are recorded, whether they can be negative, and to "
    "a factor of two how near to their median or to 0, and how far from it, they lie",
    brief="the values' rough scale",
)
_RANK_TEST = Template(
    "rank-statistic",
    "the least and the most that the rank test's statistic can be, whose gap shows about how many "
    "pairs of values are too close to be ranked apart, or that a column has only one value",
    brief="rank tests",
)
_CHECKED_RANK_TEST = Template(
    "checked-rank-statistic",
    "rounded bounds on the rank test's statistic, whose gap shows about how many pairs of values "
    "are too close to be ranked apart, and whether a column has so few different values, or such "
    "rare ones, that the bounds are withheld or rounded further",
    brief="rank tests",
)

_SINGLE_VALUES = Leak(
    "medians and quartiles",
    "A median or quartile is the value of one record, or lies between those of two, which are "
    "opened too. It does not say whose they are. Those of a group, beside those of all, narrow "
    "down the other groups' values.",
    (Sentence.QUANTILE_VALUES,),
)
_SMALL_GROUPS = Leak(
    "the quartiles of a small group",
    "In a group of up to four values, the quartiles are opened by all of them.",
    (Sentence.QUANTILE_VALUES,),
)
_EQUATIONS = Leak(
    "quartiles beside a rank test",
    "Quartiles and a rank test's statistic are equations in the groups' counts of each value. In "
    "small groups, where values are few or the groups hardly overlap, or beside a row that cuts "
    "the same column into bands, they can narrow down a hidden count, or give it.",
    (Sentence.EQUATIONS,),
)
_AIMED_ALIASES = Leak(
    "aliases under a median",
    "Where the study counts some values of a column as others, it can move them past the highest "
    "or the lowest value. A median can then be that one extreme value.",
    (Sentence.QUANTILE_VALUES,),
)
_AIMED_FORMULAS = Leak(
    "a formula under a median",
    "A formula can put one chosen person's value in the middle of all others, and the median is "
    "then that value.",
    (Sentence.FORMULAS,),
)


class QuartilesByGroup(Decoded, frozen=True):
    """What was opened of one column."""

    # Bounds on each group's number of values, or None if nothing was opened.
    n: Sequence[Bounds] | None = None
    # By group and quarter, those that were opened. One group past the last stands for all.
    quantiles: dict[tuple[int, int], Quantile] = {}
    test: RankStatistic | Untested = Untested.SMALL_GROUP
    # Whether some site's records changed between two sums.
    has_changed: bool = False


@dataclass(frozen=True, kw_only=True)
class MedianRows(ProgramSummand):
    """Each table is a numeric column against its groups. All share their sums and exchanges."""

    most_sums: ClassVar[int] = quantile_search.PASSES + rank_statistic.SUMS

    correction: bool

    @property
    @override
    def analyses(self) -> int:
        # Every rank test follows the last sum, and sites are told of all that comes before.
        return 1

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        are_numeric = [question.variables[place].numeric for place in table]
        if are_numeric != [True, False] or question.variables[table[-1]].vocabulary:
            raise InputError("medians take a column of numbers, against its groups")

    @override
    def permissions(self, question: Question) -> set[str]:
        return {"count_excluded", "subgroups"}

    @override
    def keepers_bytes(self, question: Question) -> int:
        groups = (question.variables[group].size + 1 for _, group in self.tables)
        return _BYTES_OF_A_GROUP * sum(groups)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        told = self.tells_sites(question)
        if not self._compares_groups(question):
            return told
        return *told, _CHECKED_RANK_TEST() if self.min_cell else _RANK_TEST()

    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        """Say what every site learns, since it needs that for its next sum."""
        counts = _VALUES()
        if self.min_cell:
            counts = _CHECKED_VALUES(largest=least_open_count(self.min_cell) - 1)
        told = counts, _QUARTILES(digits=quantile_search.DIGITS)
        return (*told, _CLASSES()) if self._compares_groups(question) else told

    def account(self, question: Question) -> ProgramAccount:
        """Describe the medians by the names of their columns, with what they promise and risk."""
        leaks = [_SINGLE_VALUES, _EQUATIONS if self.min_cell else _SMALL_GROUPS]
        if any(question.variables[place].aliases for place, _ in self.tables):
            leaks.append(_AIMED_ALIASES)
        if any(each.formula and not each.second_use_of for each in question.definitions):
            leaks.append(_AIMED_FORMULAS)
        headline = Sentence.QUANTILE_SIDES(least=self.min_cell)
        return ProgramAccount(
            subject=self._subject(question),
            settings={"min_cell": self.min_cell, "correction": self.correction},
            answer="the medians and their tests",
            sealed="each group's histogram of a column with medians, and so its single values",
            promise=" ".join([headline.text, *self._promise_on_tests(question)]),
            headline=headline,
            leaks=tuple(leaks),
        )

    def check_records(self, question: Question, site: SiteCounts) -> None:
        """Refuse a number that is too large."""
        for place, _ in self.tables:
            _refuse_too_large(site.complete([place]).values[place], question.variables[place].name)

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        return side_by_side([self._row(scope, table) for table in self.tables])

    def _row(self, scope: Scope, table: Table) -> Program[QuartilesByGroup]:
        numbers, group = (scope.question.variables[place] for place in table)
        ends = tuple(end for end in numbers.range or () if abs(end) <= LARGEST)
        at_site = partial(_at_site, scope.question, table)
        column = GroupedColumn(
            str(table),
            group.size,
            at_site,
            ends,
            self._most_classes(scope),
            is_totalled_again=table in scope.rows_totalled_again,
        )
        try:
            return (
                yield from described(column, self.min_cell, scope.quorum.started, self.correction)
            )
        except RecordsChangedError:
            return QuartilesByGroup(has_changed=True)

    def _most_classes(self, scope: Scope) -> int:
        """Return how many classes each column can have, if all are to fit the messages."""
        groups = [scope.question.variables[group].size for _, group in self.tables]
        # A keeper masks both factors of every product with a histogram in one exchange.
        in_an_exchange = ring.BYTES * sum(5 * count + 8 for count in groups)
        # It is also sent every site's counts, and two sums of fingerprints.
        in_uploads = scope.quorum.started * SEALED_BYTES * sum(count + 2 for count in groups)
        return _BYTES_OF_ALL_HISTOGRAMS // max(in_an_exchange, in_uploads)

    def _compares_groups(self, question: Question) -> bool:
        return not all(question.variables[group].is_whole_cohort for _, group in self.tables)

    def _promise_on_tests(self, question: Question) -> list[str]:
        if not self._compares_groups(question):
            return []
        return [
            "A rank test needs every group's median. It is also withheld if in some group only 1 "
            f"to {self.min_cell - 1} values differ from the commonest, or if the column has at "
            "most three values and some group has so few of one."
        ]

    def _subject(self, question: Question) -> str:
        columns: dict[int, list[str]] = {}
        for place, group in self.tables:
            columns.setdefault(group, []).append(question.variables[place].name)
        subjects = []
        for group, names in columns.items():
            subject = f"the medians of {joined(map(repr, names))}"
            if not question.variables[group].is_whole_cohort:
                subject += f" by {question.variables[group].name!r}"
            subjects.append(subject)
        return joined_clauses(subjects)


def described(
    column: GroupedColumn, min_cell: int, sites: int, correction: bool
) -> Program[QuartilesByGroup]:
    """Open one column's numbers of values, then its quartiles, and then its rank test."""
    found = yield from quantile_search.quartiles(column, min_cell, sites)
    if found is None:
        return QuartilesByGroup()
    test = yield from rank_statistic.rank_statistic(column, found, min_cell, correction)
    n = zip(found.counts.least.tolist(), found.counts.most.tolist(), strict=True)
    return QuartilesByGroup(list(n), found.quantiles, test)


def _at_site(question: Question, table: Table, site: SiteCounts) -> GroupedValues:
    place, group = table
    in_a_group = site.complete([group])
    sizes = np.zeros(question.variables[group].size, np.int64)
    np.add.at(sizes, in_a_group.values[group], in_a_group.weights)
    records = site.complete(table)
    values = np.asarray(records.values[place], float)
    _refuse_too_large(values, question.variables[place].name)
    return GroupedValues(values, records.values[group], records.weights, sizes)


def _refuse_too_large(values: ArrayLike, name: str) -> None:
    if (np.abs(values) > LARGEST).any():
        raise RecordsError(
            Fault.BOUND,
            f"column {name!r} has a number beyond ±{LARGEST:.0e}, the most that a median can take. "
            'Correct it, or give the column a `range` with `outside = "missing"` in a study file; '
            "if all its numbers are so large, use a larger unit at every site, with a `formula` "
            "that divides it",
            name,
        )
