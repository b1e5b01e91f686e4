"""The check that no coefficient rests on fewer than k records.

Theory of operation
-------------------
A coefficient is a weighted sum of the records' outcomes, and each record supplies a share of its
information. If two columns differ in one person, that person supplies all the information on their
difference, and the coefficient is that person's outcome. No table of counts shows this.

Nobody can work out a record's share, since that takes both the record and the sealed inverse V. So
each site deals its records into some dozens of *lots*, and uploads the information matrix H of each
lot apart. A lot's share in coefficient j is then vᵀ H v / Vⱼⱼ, where v is column j of V.

A coefficient passes if at least k lots each supply a fifth of an even share. Any k - 1 records lie
in at most k - 1 lots, so this never passes a coefficient that rests on them alone. It can fail one
with only a few more than k records, if some of those land in the same lot.

A combination of coefficients can rest on one record although none of them does. That record then
has a leverage near 1, so V H has an eigenvalue near 1 for its lot. This is checked too, by the sum
of the squared eigenvalues.

The keepers learn one verdict for each term, and one on the leverages.
"""

from collections.abc import Sequence

from fedchi2_flwr.releases.summands.model.estimates import (
    DesignColumn,
    ObstructedError,
    Obstruction,
)
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed

_FEWEST_LOTS = 32
_LOTS_PER_RECORD = 4
# A lot counts if this many times its share is an even share.
_SLACK = 5
_MOST_SQUARED_LEVERAGE = 0.9
# A comparison can tell apart sizes that differ by up to this factor.
_SPAN = 2.0**58


def lots_for(min_cell: int) -> int:
    """Return into how many lots the records are dealt, or 0 if nothing is checked."""
    return max(_FEWEST_LOTS, _LOTS_PER_RECORD * min_cell) if min_cell else 0


class SupportChecks:
    """The checks of one stage. `inverse` must be good if `only_if` passes, and below `largest`."""

    def __init__(
        self,
        stage: Stage,
        lots: Sealed,
        inverse: Sealed,
        largest: float,
        columns: Sequence[DesignColumn],
        min_cell: int,
        only_if: Sequence[Check],
    ) -> None:
        projected = lots @ inverse
        supplies = _supplying_lots((inverse * projected).sum(axis=1), largest)
        self._of_terms = {}
        for term in dict.fromkeys(column.term for column in columns):
            own = [place for place, column in enumerate(columns) if column.term == term]
            self._of_terms[term] = _check_enough(stage, supplies[own], min_cell, only_if)
        squared_leverages = (projected * projected.T).sum(axis=(1, 2))
        of_leverages = stage.check(squared_leverages, -0.5, _MOST_SQUARED_LEVERAGE, only_if=only_if)
        self.checks = [*self._of_terms.values(), of_leverages]

    def refuse_few(self) -> None:
        """Raise ObstructedError if a check has failed."""
        if not all(check.all_passed for check in self.checks):
            failed = (term for term, check in self._of_terms.items() if not check.all_passed)
            raise ObstructedError(Obstruction.FEW_RECORDS, *failed)


def check_residuals(
    stage: Stage, squares: Sealed, largest: float, min_cell: int, only_if: Sequence[Check]
) -> Check:
    """Check in the same way that the sum of squared residuals does not rest on a few records."""
    return _check_enough(stage, _supplying_lots(squares, largest), min_cell, only_if)


def _supplying_lots(parts: Sealed, largest: float) -> Sealed:
    """Count the lots, along the first axis, that supply their share of a total up to `largest`."""
    factor = _SLACK * parts.shape[0]
    limit = factor * largest
    surplus = factor * parts - parts.sum(axis=0)
    # The threshold lies a little above 0, so that a lot with nothing never counts.
    tolerance = limit / _SPAN
    return routines.at_least(surplus, 2 * tolerance, limit, tolerance).sum(axis=0)


def _check_enough(stage: Stage, lots: Sealed, min_cell: int, only_if: Sequence[Check]) -> Check:
    return stage.check(lots, min_cell - 0.5, lots_for(min_cell) + 0.5, only_if=only_if)
