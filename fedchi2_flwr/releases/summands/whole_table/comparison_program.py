"""Pearson's test of site × class under `min_cell`.

The first sum opens the class totals, if none is small. With those, each site works out its own
row's term, which the second sum adds up. The statistic would show one site's small count in three
ways, and each has its guard:

- **A site with fewer than k records** would show their classes. It counts in the class totals, and
  is not compared. Its size alone decides that, so the test keeps its level.
- **A record in a cell that expects under 1** adds a term that stands out, such as 100 where 0.01 is
  expected. So the records in all such cells together must not be a small count.
- **With few degrees of freedom**, the totals, the statistic and the sites' sizes leave few tables.
  Then no compared site may have a small count, and the statistic is rounded more coarsely.

Cochran's rule is judged under seal, so nobody learns how many expected counts are small.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    CRUDE_VERDICT,
    MOST_RECORDS,
    ROUNDED_STATISTIC,
    CrudeCheck,
    RoundedStatistic,
    Shortfall,
    Unanswered,
    check_at_least,
    check_cells,
    counts_part,
    step_for,
)
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, stack
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Question, SiteCounts

# Up to this many degrees of freedom, few tables fit a statistic.
FEW_DOF = 4
# More digits than these would help to identify the sites' counts, and no reader needs them.
_FINEST_STEP = 2.0**-6
_FINEST_STEP_WITH_FEW_DOF = 2.0**-3

_COMPARISON = Template(
    "sealed-comparison",
    "the class totals, how many sites have at least {min_cell} records, whether expected counts "
    "are small, and whether the statistic would show a site's small count and so is withheld",
    brief="the class totals",
)
_FEW_SITES = Template(
    "narrows-sites",
    "a range for the counts of single sites if they are few and their sizes are known",
    brief="a range for the counts of few sites",
)


class ComparedSites(Decoded, frozen=True):
    """The answer. With fewer than two classes there is nothing to test, and `sites` is 0."""

    # Of all sites, compared or not.
    class_totals: Counts
    sites: int = 0
    statistic: float = 0.0
    step: float = 0.0
    meets_cochran: bool = False


@dataclass(frozen=True, kw_only=True)
class ComparisonProgram(ProgramSummand):
    """The comparison of the sites in one column. It ends with `ComparedSites` or `Unanswered`."""

    most_sums: ClassVar[int] = 2

    resolution: float

    @property
    @override
    def precision(self) -> float:
        return max(self.resolution, _FINEST_STEP)

    @override
    def check_levels(self, question: Question) -> None:
        block = question.block(self.tables[0])
        if block.layers != 1 or block.rows != 1:
            raise InputError("comparing sites takes the counts of one column")
        check_cells(block.cells, limits.MAX_CELLS_UNDER_SEAL, "comparing sites")

    @override
    def permissions(self, question: Question) -> set[str]:
        # The sites act as strata, and the class totals can be those of another table's rows.
        return {"subgroups"}

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return (
            CRUDE_VERDICT(largest=self.min_cell - 1),
            _COMPARISON(min_cell=self.min_cell),
            ROUNDED_STATISTIC(resolution=self.precision),
            _FEW_SITES(),
        )

    @override
    def program(self, scope: Scope) -> Program[Sequence[object]]:
        parts = {"classes": counts_part(1, scope.cells), "compared": Part((), limit=1)}
        totals = Sum(parts, self._first_terms)
        yield totals

        stage = Stage()
        crude = CrudeCheck(stage, totals["classes"], self.min_cell)
        least = limits.MIN_CLIENTS - 0.5
        has_sites = check_at_least(stage, totals["compared"], least, limits.MAX_CLIENTS, crude.gate)
        sites = stage.open(totals["compared"], 1, limit=None, only_if=[has_sites])
        yield stage

        if crude.unanswered:
            return [crude.unanswered]
        _, class_totals = crude.marginals
        if np.count_nonzero(class_totals) < 2:
            return [ComparedSites(class_totals)]
        if not has_sites.all_passed:
            return [Unanswered(Shortfall.FEW_SITES, int(class_totals.sum()))]
        return [
            (yield from self._compared(class_totals, int(sites.multiples), scope.quorum.started))
        ]

    def _compared(
        self, class_totals: Counts, sites: int, started: int
    ) -> Program[ComparedSites | Unanswered]:
        held = class_totals[class_totals > 0]
        n = int(held.sum())
        cells = sites * len(held)
        has_few_dof = (sites - 1) * (len(held) - 1) <= FEW_DOF
        parts = {
            "term": Part((), limit=MOST_RECORDS**2, resolution=2.0**-40),
            "own": counts_part(len(held)),
            "unexpected records": counts_part(),
            "small counts": counts_part(),
            "below five": counts_part(),
            "below one": counts_part(),
        }
        totals = Sum(parts, partial(self._second_terms, class_totals))
        yield totals

        stage = Stage()
        if has_few_dof:
            gate = stage.check(totals["small counts"], -0.5, 0.5)
        else:
            gate = routines.check_not_small(stage, totals["unexpected records"], self.min_cell, n)
        # Cochran's rule: no expected count below 1, and at most a fifth of them below 5.
        room = stack([-totals["below one"], cells - 5 * totals["below five"]])
        meets_cochran = check_at_least(stage, room, -0.5, cells, gate)
        statistic = totals["term"]
        if sites < started:
            statistic -= _common_deviation(totals["own"], held, sites * self.min_cell)
        step = step_for(self.precision)
        if has_few_dof:
            step = max(step, _FINEST_STEP_WITH_FEW_DOF)
        opened = RoundedStatistic.open(stage, statistic, step, n * len(held), gate)
        yield stage

        if not gate.all_passed:
            return Unanswered(Shortfall.SMALL_COUNT_AT_A_SITE, n)
        return ComparedSites(class_totals, sites, opened.value, step, meets_cochran.all_passed)

    def _first_terms(self, site: SiteCounts) -> dict[str, ArrayLike]:
        own = site.stacks(self.tables)[0][0]
        return {"classes": own, "compared": int(own.sum() >= self.min_cell)}

    def _second_terms(self, class_totals: Counts, site: SiteCounts) -> dict[str, ArrayLike]:
        is_held = class_totals > 0
        own = site.stacks(self.tables)[0][0, 0, is_held]
        if own.sum() < self.min_cell:
            own = np.zeros_like(own)
        expected = own.sum() * class_totals[is_held] / class_totals.sum()
        is_compared = expected > 0
        squares = (own - expected)[is_compared] ** 2
        return {
            "term": (squares / expected[is_compared]).sum(),
            "own": own,
            "unexpected records": own[expected < 1].sum(),
            "small counts": ((own > 0) & (own < self.min_cell)).sum(),
            "below five": (is_compared & (expected < 5)).sum(),
            "below one": (is_compared & (expected < 1)).sum(),
        }


def _common_deviation(compared: Sealed, class_totals: Counts, fewest_records: int) -> Sealed:
    """Return the part of the sites' terms by which they all differ from the shares of all records.

    It is the term that they would have as one site, and so 0 if no record is left out. The rest
    measures only how they differ from each other, with the usual degrees of freedom.
    """
    n = int(class_totals.sum())
    records = compared.sum()
    deviations = compared - records * (class_totals / n)
    squares = (deviations * deviations * (n / class_totals)).sum()
    return squares * routines.reciprocal(records, fewest_records, n, error=1e-15)
