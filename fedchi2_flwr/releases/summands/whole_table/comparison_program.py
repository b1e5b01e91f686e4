"""Pearson's test of site × class under `min_cell`.

The first sum opens the class totals of the sites that are compared, if none is small. In the
second, each site adds o² / n for each of its counts o, where n is its size. With S for those sums,
C for the class totals and N for all records, the statistic is N (Σ S / C - 1). It would show one
site's small count in three ways, and each has its guard:

- **A site with fewer than k records** would show their classes, so it is left out of everything.
  Its size alone decides that, and the test is exactly that of the other sites. If such sites have
  a small count of some class between them, the totals are rounded: see `crude_table`.
- **A record in a cell that expects under 1** adds a term that stands out, such as 100 where 0.01 is
  expected. So the records in all such cells together must not be a small count.
- **With few degrees of freedom**, the totals, the statistic and the sites' sizes leave few tables.
  Then no compared site may have a small count, and the statistic is rounded more coarsely.

Cochran's rule is judged under seal, so nobody learns how many expected counts are small. With
rounded totals, it is applied to the least that each cell can expect.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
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
    Totals,
    Unanswered,
    check_at_least,
    check_cells,
    counts_part,
    rounded_totals,
    step_for,
    step_of_totals,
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
    "how many sites have at least {min_cell} records, their class totals, whether expected counts "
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

    # Of the sites that are compared. With a step above 1, they are rounded as in `Totals`.
    class_totals: Counts
    step_of_totals: int = 1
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
        parts = {
            "classes": counts_part(1, scope.cells),
            "left out": counts_part(scope.cells),
            "compared": Part((), limit=1),
        }
        sums = Sum(parts, self._first_terms)
        yield sums

        stage = Stage()
        least = limits.MIN_CLIENTS - 0.5
        # One site's own totals must not be opened.
        has_sites = check_at_least(stage, sums["compared"], least, limits.MAX_CLIENTS)
        crude = CrudeCheck(stage, sums["classes"], self.min_cell, sums["left out"], [has_sites])
        sites = stage.open(sums["compared"], 1, limit=None, only_if=[crude.gate])
        yield stage

        if not has_sites.all_passed:
            return [Unanswered(Shortfall.FEW_SITES)]
        if crude.unanswered:
            return [crude.unanswered]
        totals = crude.totals
        if totals is None:
            classes = yield from rounded_totals(sums["classes"][0], self.min_cell)
            totals = Totals(classes, classes, step_of_totals(self.min_cell))
        if np.count_nonzero(totals.columns) < 2:
            return [ComparedSites(totals.columns, totals.step)]
        answer = yield from self._compared(totals, int(sites.multiples))
        return [answer or Unanswered(Shortfall.SMALL_COUNT_AT_A_SITE, crude.n)]

    def _compared(self, totals: Totals, sites: int) -> Program[ComparedSites | None]:
        classes = int(np.count_nonzero(totals.columns))
        n = totals.most_records
        cells = sites * classes
        has_few_dof = (sites - 1) * (classes - 1) <= FEW_DOF
        parts = {
            "squares": Part((classes,), limit=MOST_RECORDS, resolution=2.0**-90),
            "own": counts_part(classes),
            "unexpected records": counts_part(),
            "small counts": counts_part(),
            "below five": counts_part(),
            "below one": counts_part(),
        }
        sums = Sum(parts, partial(self._second_terms, totals))
        yield sums

        stage = Stage()
        if has_few_dof:
            gate = stage.check(sums["small counts"], -0.5, 0.5)
        else:
            gate = routines.check_not_small(stage, sums["unexpected records"], self.min_cell, n)
        # Cochran's rule: no expected count below 1, and at most a fifth of them below 5.
        room = stack([-sums["below one"], cells - 5 * sums["below five"]])
        meets_cochran = check_at_least(stage, room, -0.5, cells, gate)
        step = step_for(self.precision)
        if has_few_dof:
            step = max(step, _FINEST_STEP_WITH_FEW_DOF)
        statistic = _pearson(sums["squares"], sums["own"], totals)
        opened = RoundedStatistic.open(stage, statistic, step, n * classes, gate)
        yield stage

        if not gate.all_passed:
            return None
        return ComparedSites(
            totals.columns, totals.step, sites, opened.value, step, meets_cochran.all_passed
        )

    def _first_terms(self, site: SiteCounts) -> dict[str, ArrayLike]:
        own = site.stacks(self.tables)[0][0]
        is_compared = own.sum() >= self.min_cell
        compared = own if is_compared else np.zeros_like(own)
        return {"classes": compared, "left out": (own - compared)[0], "compared": int(is_compared)}

    def _second_terms(self, totals: Totals, site: SiteCounts) -> dict[str, ArrayLike]:
        is_held = totals.columns > 0
        own = site.stacks(self.tables)[0][0, 0, is_held]
        if own.sum() < self.min_cell:
            own = np.zeros_like(own)
        size = int(own.sum())
        held = totals.columns[is_held]
        # A class has its least share if all the others are as large as their rounding allows.
        expected = size * held / (totals.most_records - (totals.step - 1))
        is_compared = expected > 0
        return {
            "squares": np.array([Fraction(count**2, max(size, 1)) for count in own.tolist()]),
            "own": own,
            "unexpected records": own[expected < 1].sum(),
            "small counts": ((own > 0) & (own < self.min_cell)).sum(),
            "below five": (is_compared & (expected < 5)).sum(),
            "below one": (is_compared & (expected < 1)).sum(),
        }


def _pearson(squares: Sealed, class_totals: Sealed, opened: Totals) -> Sealed:
    """Return N (Σ S / C - 1) from the sealed class totals. The opened ones start the division."""
    held = opened.columns[opened.columns > 0]
    most = 1 + (opened.step - 1) / int(held.min())
    # The statistic is a small difference, times N, so the quotients need many digits.
    corrections = routines.reciprocal(class_totals / held, 1, most, error=1e-15)
    corrections = corrections * (2 - (class_totals / held) * corrections)
    return class_totals.sum() * ((squares / held) @ corrections - 1)
