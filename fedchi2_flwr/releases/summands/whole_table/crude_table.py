"""What the programs here share: the check of the crude table, its totals, and a statistic's step.

A test can leave records out: those that lack a stratum, those of a stratum that does not count, or
those of a site that is too small to compare. Exact totals would then give them away. A plain table
of 920 records, less a stratified one of 918, is the x and y of two people.

So there is one rule. **If the records left out have a small total, no exact total is opened.** The
totals are then those of the records that the test uses, rounded down.

The same holds if they would give one of the `HiddenCounts` of the study's Table 1. Its exact sizes
could meet the edge of a rounded total, so beside it the heads of some `Coins` are taken off first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import (
    Check,
    Part,
    Program,
    RoundedOpening,
    Stage,
    guard_bits_for,
)
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate, power_of_two_below
from fedchi2_flwr.stats.tables import Counts

MOST_RECORDS = limits.MAX_RECORDS_UNDER_SEAL

# Simple fractions lie on a multiple of the step, where the last bit of the arithmetic would decide
# their rounding. So every boundary lies this much lower, whatever the step.
_SHIFT = 2.0**-32 * 1.0007

CRUDE_VERDICT = Template(
    "crude-verdict",
    "whether the pooled table has a count from 1 to {largest}, and whether the records that the "
    "test leaves out have such a total",
    brief="whether a count is small",
)
TREND_VERDICT = Template(
    "trend-verdict",
    "whether the pooled table has a count from 1 to {largest}, in which case nothing else of it is "
    "opened",
    brief="whether a count is small",
)
ROUNDED_STATISTIC = Template(
    "rounded-statistic",
    "the statistic, rounded to steps of at least {resolution:g}",
    brief="the statistic",
)


class Shortfall(Enum):
    """Why a table has no answer."""

    TOO_MANY_RECORDS = 0
    # The crude table has a small count.
    SMALL_COUNT = 1
    # The answer, or one contrast in it, would rest on a few records.
    FEW_RECORDS = 2
    # The answer would be that of one site, or of two that could each work out the other's.
    FEW_SITES = 3
    # The statistic could be solved for a small count of one site.
    SMALL_COUNT_AT_A_SITE = 4
    # The marginals would give a count that the study's Table 1 hides.
    UNDOES_TABLE1 = 5


class Unanswered(Decoded, frozen=True):
    """What a program ends with for a table that gets no statistic."""

    shortfall: Shortfall
    # The number of records, or 0 if that is withheld too.
    n: int = 0


class Totals(NamedTuple):
    """A table's marginals, as they were opened.

    With a `step` above 1 each is too low by less than that, but not below `min_cell` unless it is
    0. The rows and the columns then need not have the same sum.
    """

    rows: Counts
    columns: Counts
    step: int = 1

    @property
    def most_records(self) -> int:
        """An upper bound on the table's number of records."""
        sides = self.rows, self.columns
        return min(int((side[side > 0] + self.step - 1).sum()) for side in sides)


class CrudeCheck:
    """Checks a pooled table for small counts, and opens its marginals only if it has none.

    A total of counts that are 0 or at least k is itself 0 or at least k, so the cells suffice.
    `left_out` has the totals of any records that the test leaves out. They must pass too, and so
    must the checks in `exact_if`.
    """

    def __init__(
        self,
        stage: Stage,
        table: Sealed,
        min_cell: int,
        left_out: Sealed | None = None,
        only_if: Sequence[Check] = (),
        exact_if: Sequence[Check] = (),
    ) -> None:
        self._in_range = stage.check(
            table.sum(), -0.5, MOST_RECORDS + 0.5, tolerance=0.25, only_if=only_if
        )
        self.gate = routines.check_not_small(
            stage, table, min_cell, MOST_RECORDS, only_if=[self._in_range]
        )
        self._is_exact = self.gate
        if left_out is not None:
            self._is_exact = routines.check_not_small(
                stage, left_out, min_cell, MOST_RECORDS, only_if=[self.gate, *exact_if]
            )
        self._rows = stage.open(table.sum(axis=1), 1, limit=None, only_if=[self._is_exact])
        self._columns = stage.open(table.sum(axis=0), 1, limit=None, only_if=[self._is_exact])

    @property
    def unanswered(self) -> Unanswered | None:
        """Once the stage is over: the table's outcome if it failed, and otherwise None."""
        if not self._in_range.all_passed:
            return Unanswered(Shortfall.TOO_MANY_RECORDS)
        return None if self.gate.all_passed else Unanswered(Shortfall.SMALL_COUNT)

    @property
    def totals(self) -> Totals | None:
        """Once the stage is over: the exact marginals, or None if they stayed sealed."""
        if not self._is_exact.all_passed:
            return None
        rows = self._rows.multiples.astype(np.int64)
        return Totals(rows, self._columns.multiples.astype(np.int64))

    @property
    def n(self) -> int:
        """Once the stage is over: the number of records, or 0 if it stayed sealed."""
        return int(self._rows.multiples.sum())


def sides_of(table: Sealed) -> Sealed:
    """Return a table's row totals, followed by its column totals."""
    return concatenate([table.sum(axis=1), table.sum(axis=0)])


def step_of_totals(min_cell: int) -> int:
    """Return the step of rounded totals, which is the least power of two above `min_cell`.

    >>> step_of_totals(5), step_of_totals(8)
    (8, 16)
    """
    return int(step_for(min_cell + 1))


def rounded_totals(totals: Sealed, min_cell: int, heads: Sealed | None = None) -> Program[Counts]:
    """Open totals that are known not to be small, less any `heads`, as `Totals` describes."""
    step = step_of_totals(min_cell)
    stage = Stage()
    has_records = check_at_least(stage, totals, 0.5, MOST_RECORDS, axes=1)
    opened = stage.open(totals if heads is None else totals - heads, step, limit=None)
    yield stage
    rounded = np.maximum(opened.multiples.astype(np.int64) * step, min_cell)
    return np.where(has_records.passed, rounded, 0)


def counts_part(*shape: int) -> Part:
    """Return the part of a sum that takes any counts that a site can have."""
    return Part(shape, limit=limits.MAX_RECORDS_PER_CLIENT)


def check_cells(cells: int, most: int, what: str) -> None:
    """Refuse a table that is too large for the keepers. `what` names the analysis."""
    if cells > most:
        raise InputError(f"under min_cell, {what} takes at most {most:,} cells; merge some levels")


def check_at_least(
    stage: Stage, value: Sealed, least: ArrayLike, most: float, *only_if: Check, axes: int = 0
) -> Check:
    """Check that the entries, which cannot exceed `most`, are at least `least`, to many digits."""
    high = 2 * (most + np.abs(least).max()) + 1
    return stage.check(value, least, high, axes=axes, tolerance=high / 2**56, only_if=only_if)


def step_for(resolution: float) -> float:
    """Return the least power of two that is no finer than `resolution`.

    >>> step_for(0.01), step_for(0.25)
    (0.015625, 0.25)
    """
    below = float(power_of_two_below(resolution))
    return below if below == resolution else 2 * below


@dataclass(frozen=True, eq=False)
class RoundedStatistic:
    """A χ² statistic that is rounded down to whole steps, so that its p-value is never too small.

    A repeat gives the very same value, and a coarser one follows from a finer one.
    """

    _steps: RoundedOpening
    _step: float

    @classmethod
    def open(
        cls, stage: Stage, statistic: Sealed, step: float, most: float, *only_if: Check
    ) -> "RoundedStatistic":
        """Add the opening of a statistic that cannot exceed `most` to a stage."""
        # `Stage.open` would shift each step's boundaries differently, so it gets a whole number.
        steps = (statistic + _SHIFT).floor(step, guard_bits_for(step, _SHIFT / 256))
        return cls(stage.open(steps, 1, limit=(2 * most + 1) / step, only_if=only_if), step)

    @property
    def value(self) -> float:
        """The statistic, or NaN if it stayed sealed."""
        value = float(self._steps.values) * self._step
        return value if math.isnan(value) else max(value, 0.0)
