"""What the programs here share: the check of the crude table, and the rounding of a statistic."""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, RoundedOpening, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, power_of_two_below
from fedchi2_flwr.stats.tables import Counts

MOST_RECORDS = limits.MAX_RECORDS_UNDER_SEAL

# Up to this step, rounding to the nearest moves no p-value enough to matter.
_HARMLESS_STEP = 2.0**-6

CRUDE_VERDICT = Template(
    "crude-verdict",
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


class Unanswered(Decoded, frozen=True):
    """What a program ends with for a table that gets no statistic."""

    shortfall: Shortfall
    # The number of records, or 0 if that is withheld too.
    n: int = 0


class CrudeCheck:
    """Checks a pooled table for small counts, and opens its marginals only if it has none.

    A total of counts that are 0 or at least k is itself 0 or at least k, so the cells suffice.
    """

    def __init__(self, stage: Stage, table: Sealed, min_cell: int) -> None:
        self._in_range = stage.check(table.sum(), -0.5, MOST_RECORDS + 0.5, tolerance=0.25)
        self.gate = routines.check_not_small(
            stage, table, min_cell, MOST_RECORDS, only_if=[self._in_range]
        )
        self._rows = stage.open(table.sum(axis=1), 1, limit=None, only_if=[self.gate])
        self._columns = stage.open(table.sum(axis=0), 1, limit=None, only_if=[self.gate])

    @property
    def unanswered(self) -> Unanswered | None:
        """Once the stage is over: the table's outcome if it failed, and otherwise None."""
        if not self._in_range.all_passed:
            return Unanswered(Shortfall.TOO_MANY_RECORDS)
        return None if self.gate.all_passed else Unanswered(Shortfall.SMALL_COUNT)

    @property
    def marginals(self) -> tuple[Counts, Counts]:
        """The row totals and the column totals, of a table that has passed."""
        return self._rows.multiples.astype(np.int64), self._columns.multiples.astype(np.int64)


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
    """A χ² statistic that is opened in whole steps. A repeat gives the very same value."""

    _opening: RoundedOpening

    @classmethod
    def open(
        cls, stage: Stage, statistic: Sealed, step: float, most: float, *only_if: Check
    ) -> "RoundedStatistic":
        """Round to the nearest step, or else down if the step is so coarse that p would be low."""
        rounded = stage.open_nearest if step <= _HARMLESS_STEP else stage.open
        return cls(rounded(statistic, step, limit=2 * most + 1, only_if=only_if))

    @property
    def value(self) -> float:
        """The statistic, or NaN if it stayed sealed."""
        value = float(self._opening.values)
        return value if math.isnan(value) else max(value, 0.0)
