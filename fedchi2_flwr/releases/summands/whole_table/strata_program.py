"""The Cochran–Mantel–Haenszel test under `min_cell`, by columns, by site or by both.

No stratum's table or marginals are opened, and neither is d or V. There are up to three steps:

1. Check the crude table. Then check the records that the answer rests on, which are those of the
   informative strata. Their table must have no small count either: if only one stratum is
   informative, the answer is that stratum's table. With sites as strata, at least k of those
   records must lie outside any one site. Open the marginals by the rule of `crude_table`. A large
   table is answered despite a small cell, as in a plain test, but with rounded marginals.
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

Few strata of columns keep the usual step of their statistic if no count in or beside them is small.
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
from fedchi2_flwr.releases.protections.suppressed.row_suppression import SMALL_TABLE_DOF
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.coins import Coins
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts
from fedchi2_flwr.releases.summands.margins import MARGINALS
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    CRUDE_VERDICT,
    MOST_RECORDS,
    ROUNDED_STATISTIC,
    CrudeCheck,
    Shortfall,
    Totals,
    Unanswered,
    check_at_least,
    check_cells,
    rounded_totals,
    sides_of,
    step_for,
    step_of_totals,
)
from fedchi2_flwr.releases.summands.whole_table.strata_odds import (
    BreslowDay,
    CommonOdds,
    OddsOpening,
    homogeneity,
)
from fedchi2_flwr.releases.summands.whole_table.strata_sources import (
    AtSites,
    Census,
    StrataSource,
    UnderSeal,
)
from fedchi2_flwr.releases.summands.whole_table.strata_statistic import CmhTest, least_variances
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Program, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate, stack
from fedchi2_flwr.stats.tables import Counts, degrees_of_freedom
from fedchi2_flwr.study.question import Question, Table

_VERDICTS = Template(
    "strata-verdicts",
    "the degrees of freedom, roughly what share of the table's variance the strata keep, and "
    "whether those that count are few, are sparse, have a small count, are just two, or have too "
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
# With fewer informative strata, the answer may be solved for their totals. The crude marginals
# would then give the records of the other strata, so those count as left out.
_STRATA_THAT_HIDE_THEIR_TOTALS = 10


class StrataAnswer(Decoded, frozen=True):
    """All that was opened of one table. Without two rows and two columns, only its marginals."""

    rows: Counts
    columns: Counts
    # Above 1, the marginals are those of the informative strata, rounded as in `Totals`.
    step_of_totals: int = 1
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
    together would give d and V, so a plan refuses that.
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
        kind = AtSites if self.sites_are_strata else UnderSeal
        programs = []
        for number, table in enumerate(self.tables):
            hidden = HiddenCounts.of(scope, self.min_cell, needed=table, totalled=table[-2:])
            source = kind(f"{number}: ", table, scope.question.block(table), self.min_cell, hidden)
            programs.append(self._of_table(source))
        return routines.side_by_side(programs)

    def _of_table(self, source: StrataSource) -> Program[StrataAnswer | Unanswered]:
        k = self.min_cell
        stage = Stage()
        census = yield from source.census(stage)
        hides_nothing = []
        if source.hidden and census.hidden:
            hides_nothing.append(source.hidden.check(stage, census.hidden))
        crude = CrudeCheck(stage, census.crude, k, _left_out(census), exact_if=hides_nothing)
        has_sites = _check_sites(stage, census, k, crude.gate)
        has_records = routines.check_not_small(
            stage, census.informative, k, MOST_RECORDS, only_if=[has_sites]
        )
        census = census._replace(
            informative=stage.keep(source.label + "informative table", census.informative),
            strata=stage.keep(source.label + "strata", census.strata),
        )
        yield stage

        totals = crude.totals
        if totals and not degrees_of_freedom(totals.rows, totals.columns):
            return StrataAnswer(totals.rows, totals.columns)
        if not has_records.all_passed:
            shortfall = Shortfall.FEW_RECORDS if has_sites.all_passed else Shortfall.FEW_SITES
            unanswered = crude.unanswered or Unanswered(shortfall, crude.n)
            may_be_large = source.block.dof > SMALL_TABLE_DOF
            if not may_be_large or unanswered.shortfall is Shortfall.TOO_MANY_RECORDS:
                return unanswered
            if not (yield from _passes_as_large(census, k)):
                return unanswered
        if totals is None:
            sides = yield from rounded_totals(sides_of(census.informative), k, census.heads)
            rows, columns = np.split(sides, [source.block.rows])
            most_heads = Coins(source.hidden.sites).most_heads if source.hidden else 0
            totals = Totals(rows, columns, step_of_totals(k) + most_heads)
        answer = None
        if totals.rows.any():
            answer = yield from self._answer(source, census.strata, totals)
        return answer or Unanswered(Shortfall.FEW_RECORDS, crude.n)

    def _answer(
        self, source: StrataSource, strata: Sealed, totals: Totals
    ) -> Program[StrataAnswer | None]:
        n = totals.most_records
        cells = int(np.count_nonzero(totals.rows) * np.count_nonzero(totals.columns))
        finest, has_small_count = yield from _rounding(source, strata, n, cells)
        # A site's own table needs the coarse step even if its counts are large.
        has_secrets = has_small_count or totals.step > 1 or self.sites_are_strata
        step = step_for(max(self.resolution, finest.statistic if has_secrets else 0))
        # The odds ratio and its error give a statistic too, which must be no finer than this one.
        share = max(finest.odds, step / 4)
        is_corrected = self.correction and cells == 4

        stage = Stage()
        moments, sums = yield from source.sums(stage, totals, self.with_odds and cells == 4)
        for least in least_variances(self.min_cell, has_small_count):
            test = CmhTest(
                stage, moments, totals, least=least, is_corrected=is_corrected, step=step
            )
            opening = OddsOpening(stage, sums, n, self.min_cell, share, test.gate) if sums else None
            yield stage
            if test.gate.all_passed:
                break
            stage = Stage()
        if not test.gate.all_passed or not test.rank:
            return None

        odds = opening.opened if opening else None
        breslow_day = None
        if odds and finest.homogeneity:
            own_step = max(step, finest.homogeneity)
            breslow_day = yield from homogeneity(source, strata, odds.ratio, n, own_step)
        return StrataAnswer(
            rows=totals.rows,
            columns=totals.columns,
            step_of_totals=totals.step,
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


def _left_out(census: Census) -> Sealed:
    """Return the totals of the records that exact marginals could give away by subtraction."""
    least = _STRATA_THAT_HIDE_THEIR_TOTALS - 0.4
    are_hidden = routines.at_least(census.strata, least, MOST_RECORDS, tolerance=0.25)
    idle = sides_of(census.crude - census.informative)
    return concatenate([sides_of(census.lacking), (1 - are_hidden) * idle])


def _check_sites(stage: Stage, census: Census, min_cell: int, gate: Check) -> Check:
    """Check `gate` and, if sites are strata, that `min_cell` records lie outside any one site."""
    if census.capped_records is None:
        return gate
    most = min_cell * limits.MAX_CLIENTS
    return check_at_least(stage, census.capped_records, 2 * min_cell - 0.5, most, gate)


def _passes_as_large(census: Census, min_cell: int) -> Program[bool]:
    """Say whether the informative table is too large for one statistic to show a small cell.

    Only levels with records count towards its size. And no row or column may lie in one cell but
    for a few records, since the statistic would count those.
    """
    table = census.informative
    rows = table.sum(axis=1)
    columns = table.sum(axis=0)
    held = stack(
        [
            routines.at_least(side, 0.5, MOST_RECORDS, tolerance=0.25).sum()
            for side in (rows, columns)
        ]
    )
    stage = Stage()
    dof = (held[0] - 1) * (held[1] - 1)
    is_large = check_at_least(stage, dof, SMALL_TABLE_DOF + 0.5, table.size)
    beside_a_cell = stack([rows[:, None] - table, columns[None, :] - table])
    counts = concatenate([sides_of(table), beside_a_cell.reshape(-1)])
    is_spread = routines.check_not_small(stage, counts, min_cell, MOST_RECORDS, only_if=[is_large])
    passes = _check_sites(stage, census, min_cell, is_spread)
    yield stage
    return passes.all_passed


def _rounding(
    source: StrataSource, strata: Sealed, n: int, cells: int
) -> Program[tuple[_Rounding, bool]]:
    """Find the rounding by the table at the top, and whether some stratum has a small count."""
    stage = Stage()
    has_many = check_at_least(stage, strata, many_strata(n, cells) - 0.5, n)
    # This holds without the odds ratio too, or a second analysis could add a finer statistic to it.
    has_three = check_at_least(stage, strata, 2.5, n) if cells == 4 else None
    has_no_small_count = source.check_strata(stage, n)
    yield stage

    has_small_count = not has_no_small_count.all_passed
    if has_small_count and has_three and not has_three.all_passed:
        return _WITH_EXPOSED_COUNT, has_small_count
    return _USUAL if has_many.all_passed else _WITH_FEW_STRATA, has_small_count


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
