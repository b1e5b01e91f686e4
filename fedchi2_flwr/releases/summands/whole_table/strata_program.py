"""The Cochran–Mantel–Haenszel test under `min_cell`, by columns, by site or by both.

No stratum's table or marginals are opened, and neither is d or V. There are up to three steps:

1. Check the crude table, and open its marginals. Then check the records that the answer rests on,
   which are those of the informative strata. Their table must have no small count either: if only
   one stratum is informative, the answer is that stratum's table. With sites as strata, at least k
   of those records must lie outside any one site.
2. Open the statistic and its rank, and for a 2×2 table the odds ratio and its variance.
3. Open the test of homogeneity, which needs that odds ratio.

Rounding
--------
The numbers that are opened are equations in the strata's cells, which are whole numbers. With two
strata and a known crude table there are only four unknowns. The strata [[40, 22], [14, 21]] and
[[30, 12], [2, 9]] are the only ones that fit their statistic to 1/64, their odds ratio to 0.2% and
its variance to 0.8%. So the rounding depends on verdicts about the informative strata:

==================================================  ============================================
They are many, for their size                       `_USUAL`
They are few                                        `_WITH_FEW_STRATA`
They are two 2×2 tables, and one has a small count  `_WITH_EXPOSED_COUNT`, and no homogeneity
==================================================  ============================================
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.margins import MARGINALS
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    CRUDE_VERDICT,
    MOST_RECORDS,
    ROUNDED_STATISTIC,
    CrudeCheck,
    Shortfall,
    Unanswered,
    check_at_least,
    check_cells,
    step_for,
)
from fedchi2_flwr.releases.summands.whole_table.strata_odds import (
    BreslowDay,
    CommonOdds,
    OddsOpening,
    homogeneity,
)
from fedchi2_flwr.releases.summands.whole_table.strata_sources import (
    AtSites,
    StrataSource,
    UnderSeal,
)
from fedchi2_flwr.releases.summands.whole_table.strata_statistic import CmhTest
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Program, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.stats.tables import Counts, degrees_of_freedom
from fedchi2_flwr.study.question import Question, Table

_VERDICTS = Template(
    "strata-verdicts",
    "the degrees of freedom, roughly what share of the table's variance the strata keep, and "
    "whether those that count are few, are sparse, are just two with a small count, or have too "
    "few records for an answer",
    brief="verdicts on the strata",
)
_ODDS = Template(
    "sealed-odds",
    "for a 2×2 table, the rounded common odds ratio and its standard error, and the Breslow–Day "
    "statistic with its number of strata",
    brief="any odds ratio",
)
_NARROWS = Template(
    "narrows-strata",
    "a range for the counts of single {strata} if they are few",
    brief="a range for the counts of few strata",
)


class _Rounding(NamedTuple):
    """The finest steps of two statistics, and the odds ratio's error in standard errors."""

    statistic: float
    homogeneity: float | None
    odds: float


_USUAL = _Rounding(statistic=0, homogeneity=2.0**-6, odds=2.0**-8)
_WITH_FEW_STRATA = _Rounding(statistic=2.0**-6, homogeneity=2.0**-4, odds=2.0**-6)
_WITH_EXPOSED_COUNT = _Rounding(statistic=2.0**-4, homogeneity=None, odds=2.0**-4)
# The usual rounding opens about 32 bits that the crude table does not. Strata are few if about as
# many bits would describe them.
_BITS_OPENED = 32


class StrataAnswer(Decoded, frozen=True):
    """All that was opened of one table. Without two rows and two columns, only its marginals."""

    rows: Counts
    columns: Counts
    statistic: float = 0.0
    step: float = 0.0
    is_corrected: bool = False
    rank: int = 0
    # These three are those of `CmhTest`.
    has_least_variance: bool = False
    has_typical_variance: bool = False
    share_kept: float = 0.0
    has_few_strata: bool = False
    has_exposed_count: bool = False
    # None if it was not asked for, or would rest on a few records.
    odds: CommonOdds | None = None
    homogeneity: BreslowDay | None = None


@dataclass(frozen=True, kw_only=True)
class StrataProgram(ProgramSummand):
    """Strata that are given by columns. It ends with `StrataAnswer` or `Unanswered` for each table.

    A 2×2 table's statistic is opened either with the continuity `correction` or without. Both
    together would give d and V.
    """

    sites_are_strata: ClassVar[bool] = False

    resolution: float
    correction: bool
    with_odds: bool

    @property
    @override
    def precision(self) -> float:
        return self.resolution

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(table) < 3:
            raise InputError("a stratified table has at least three variables")

    @override
    def check_levels(self, question: Question) -> None:
        work = 0
        for layers, rows, columns in map(question.block, self.tables):
            cells = rows * columns
            check_cells(cells, limits.MAX_STRATIFIED_CELLS_UNDER_SEAL, "a stratified test")
            if layers > limits.MAX_STRATA:
                raise InputError(f"a test takes at most {limits.MAX_STRATA:,} strata; merge some")
            work += limits.WORK_OF_A_TABLE_UNDER_SEAL + cells**3
            if not self.sites_are_strata:
                work += layers * (limits.WORK_OF_A_STRATUM_UNDER_SEAL + cells**2)
        if work > limits.MAX_STRATIFIED_WORK_UNDER_SEAL:
            raise InputError(
                "under min_cell, these are too many tables, levels and strata for the keepers; "
                "merge some levels, or screen fewer columns at a time"
            )

    @override
    def permissions(self, question: Question) -> set[str]:
        # A stratum can be missing for chosen records, and then it leaves a subgroup.
        return {"subgroups"}

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        facts = [
            CRUDE_VERDICT(largest=self.min_cell - 1),
            MARGINALS(),
            ROUNDED_STATISTIC(resolution=self.resolution),
            _VERDICTS(),
        ]
        # Levels without records can leave any table 2×2.
        if self.with_odds:
            facts.append(_ODDS())
        return *facts, _NARROWS(strata="sites" if self.sites_are_strata else "strata")

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        source = AtSites if self.sites_are_strata else UnderSeal
        programs = [
            self._of_table(source(f"{number}: ", table, scope.question.block(table), self.min_cell))
            for number, table in enumerate(self.tables)
        ]
        return routines.side_by_side(programs)

    def _of_table(self, source: StrataSource) -> Program[StrataAnswer | Unanswered]:
        k = self.min_cell
        stage = Stage()
        census = yield from source.census(stage)
        crude = CrudeCheck(stage, census.crude, k)
        has_sites = crude.gate
        if census.capped_records is not None:
            most = k * limits.MAX_CLIENTS
            has_sites = check_at_least(stage, census.capped_records, 2 * k - 0.5, most, crude.gate)
        has_records = routines.check_not_small(
            stage, census.informative, k, MOST_RECORDS, only_if=[has_sites]
        )
        strata = stage.keep(source.label + "strata", census.strata)
        yield stage

        if crude.unanswered:
            return crude.unanswered
        rows, columns = crude.marginals
        if not degrees_of_freedom(rows, columns):
            return StrataAnswer(rows, columns)
        if not has_sites.all_passed:
            return Unanswered(Shortfall.FEW_SITES, int(rows.sum()))
        if not has_records.all_passed:
            return Unanswered(Shortfall.FEW_RECORDS, int(rows.sum()))
        return (yield from self._answer(source, strata, rows, columns))

    def _answer(
        self, source: StrataSource, strata: Sealed, rows: Counts, columns: Counts
    ) -> Program[StrataAnswer | Unanswered]:
        n = int(rows.sum())
        cells = int(np.count_nonzero(rows) * np.count_nonzero(columns))
        with_odds = self.with_odds and cells == 4
        finest = yield from _rounding(source, strata, n, cells)
        step = step_for(max(self.resolution, finest.statistic))
        is_corrected = self.correction and cells == 4
        stage = Stage()
        moments, sums = yield from source.sums(stage, rows, columns, with_odds)
        marginals = rows, columns
        test = CmhTest(
            stage, moments, marginals, min_cell=self.min_cell, is_corrected=is_corrected, step=step
        )
        # The odds ratio and its error give a statistic too, which must be no finer than this one.
        share = max(finest.odds, step / 4)
        opening = OddsOpening(stage, sums, n, self.min_cell, share, test.gate) if sums else None
        yield stage

        if not test.gate.all_passed or not test.rank:
            return Unanswered(Shortfall.FEW_RECORDS, n)
        odds = opening.opened if opening else None
        breslow_day = None
        if odds and finest.homogeneity:
            own_step = max(step, finest.homogeneity)
            breslow_day = yield from homogeneity(source, strata, odds.ratio, n, own_step)
        return StrataAnswer(
            rows=rows,
            columns=columns,
            statistic=test.statistic.value,
            step=step,
            is_corrected=is_corrected,
            rank=test.rank,
            has_least_variance=test.has_least_variance,
            has_typical_variance=test.has_typical_variance,
            share_kept=test.share_kept,
            has_few_strata=finest != _USUAL,
            has_exposed_count=finest == _WITH_EXPOSED_COUNT,
            odds=odds,
            homogeneity=breslow_day,
        )


@dataclass(frozen=True, kw_only=True)
class SiteStrataProgram(StrataProgram):
    """The sites as strata, each divided further by any columns in front of a table's last two."""

    most_sums: ClassVar[int] = 3
    sites_are_strata: ClassVar[bool] = True

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(question.shape_of(table)) < 2 or question.is_stack(table):
            raise InputError("the stratified test takes tables of rows and columns")


def _rounding(source: StrataSource, strata: Sealed, n: int, cells: int) -> Program[_Rounding]:
    """Find how finely the answer may be opened, by the table at the top of this module."""
    stage = Stage()
    has_many = check_at_least(stage, strata, many_strata(n, cells) - 0.5, n)
    # This holds without the odds ratio too, or a second analysis could add a finer statistic to it.
    has_three = check_at_least(stage, strata, 2.5, n) if cells == 4 else None
    yield stage

    if has_three and not has_three.all_passed:
        stage = Stage()
        has_no_small_count = source.check_strata(stage, n)
        yield stage
        if not has_no_small_count.all_passed:
            return _WITH_EXPOSED_COUNT
    return _USUAL if has_many.all_passed else _WITH_FEW_STRATA


def many_strata(n: int, cells: int) -> int:
    """Return how many informative strata are not few, in a table of so many records and cells.

    The crude table fixes one stratum. In each other one of m records, all cells but one are free,
    and each has about √m likely values.

    >>> [many_strata(n, cells=4) for n in (100, 200, 1_000, 10_000)]
    [7, 6, 4, 3]
    """
    # Each stratum with two records or more adds to the bits, so the search need not go far.
    for strata in range(2, 2 * _BITS_OPENED + 2):
        if (n // strata) ** ((cells - 1) * (strata - 1)) >= 4**_BITS_OPENED:
            return strata
    return n + 1
