"""The check that no coefficient rests on fewer than k records.

Theory of operation
-------------------
A coefficient is a weighted sum of the records' outcomes, and each record supplies a share of its
information. If two columns differ in one person, that person supplies all the information on their
difference, and the coefficient is that person's outcome. No table of counts shows this.

Nobody can work out a record's share, since that takes both the record and the sealed inverse V. So
each site deals its records into some dozens of *lots*, and uploads the information matrix H of each
lot apart. A lot's share in coefficient j is then vᵀ H v / Vⱼⱼ, where v is column j of V.

A coefficient passes if at least k lots each supply a tenth of an even share. Any k - 1 records lie
in at most k - 1 lots, so this never passes a coefficient that rests on them alone. It can fail one
with only a few more than k records, if some of those land in the same lot.

A combination of coefficients can rest on one or two records although none of them does, as when
only two patients are diabetic and untreated. Their mean and its robust error would give both
values. If H is the sum of their two lots, V H then has an eigenvalue of 1, where all would usually
be near the pair's even share. So for each pair of lots, the eigenvalues' squared distances from an
even share must add up to less than one eigenvalue of 1 would give.

With an exposure, or within sites, records begin with unequal weights. One with almost no weight
supplies no information, yet its outcome moves a coefficient like any other's. So there the shares
must also pass with every record weighted alike.

Within sites, the shares must also pass by the pairs of `dealing`. In Cox's model, both events and
records at risk supply information, and `cox_sums` has its weightings.

The keepers learn one verdict for each term, and one on the leverages.

Robust errors need more: they estimate a coefficient's variance from the residuals of the records
that it rests on, and come out too small unless those are some dozens. With m such records, the
lots' squared shares add up to about 1/m, plus an even share. That gives `RobustSupport` its test.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.summands.model.dealing import Weighting
from fedchi2_flwr.releases.summands.model.estimates import (
    DesignColumn,
    ObstructedError,
    Obstruction,
)
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate, stack
from fedchi2_flwr.stats.tables import Reals

_FEWEST_LOTS = 32
_LOTS_PER_RECORD = 4
# A lot counts if this many times its share is an even share.
_SLACK = 10
# An eigenvalue of 1 lies 15/16 from the usual. The inverse's error can take 2% off it.
_MOST_SQUARED_DISTANCE = 0.83
# Records of one site spread more evenly over the lots than by chance, so as few as 16 can pass.
# A robust 95% interval for the mean of 16 covers 92%, and for that of 30, 94%.
_RECORDS_FOR_ROBUST = 30
# A comparison can tell apart sizes that differ by up to this factor.
_SPAN = 2.0**60
# With equal weights, the lots' total can exceed the fit's own variance.
_HEADROOM = 2.0**8
# The weightings whose leverages a fit checks, each with how many lots are taken together.
_LEVERAGES = {Weighting.BY_RECORD: 2, Weighting.BY_EVENT: 2}
# Two records that differ from all others can happen to be each other's pair. What the other pairs
# supply is then even, but next to nothing. So half of their whole is that by record.
_UNPAIRED = {
    Weighting.BY_PAIR: Weighting.BY_RECORD,
    Weighting.BY_EQUAL_PAIR: Weighting.BY_EQUAL_RECORD,
}


def lots_for(min_cell: int) -> int:
    """Return into how many lots the records are dealt: a multiple of the fewest."""
    return _FEWEST_LOTS * max(math.ceil(_LOTS_PER_RECORD * min_cell / _FEWEST_LOTS), 1)


class LotShares(NamedTuple):
    """What each lot supplies, for each weighting.

    Attributes
    ----------
    projected
        H V, by weighting and lot.
    supplied
        vᵀ H v, by lot, coefficient and weighting.
    whole
        What a lot's share is a share of, by coefficient and weighting.
    """

    weightings: tuple[Weighting, ...]
    projected: Sealed
    supplied: Sealed
    whole: Sealed

    @classmethod
    def of(
        cls, lots: Sealed, weightings: tuple[Weighting, ...], inverse: Sealed, first: Reals
    ) -> "LotShares":
        """Work them out from the lots' matrices, by weighting and lot.

        The first coefficient that is printed is this combination of those in the `inverse`. For an
        intercept, that undoes the centring of the other columns.
        """
        projected = lots @ inverse
        direction = first[:, None] / math.hypot(*first)

        def printed(columns: Sealed) -> Sealed:
            return concatenate([columns @ direction, columns[..., 1:]], axis=-1)

        supplied = (printed(inverse) * printed(projected)).sum(axis=-2)
        supplied = supplied.rearranged(lambda parts: np.moveaxis(parts, 0, -1))
        totals = supplied.sum(axis=0)
        unpaired = [weightings.index(_UNPAIRED.get(own, own)) for own in weightings]
        return cls(weightings, projected, supplied, (totals + totals[:, unpaired]) / 2)


class RobustSupport:
    """The check that each coefficient rests on enough records for a robust error."""

    def __init__(self, stage: Stage, shares: LotShares, only_if: Sequence[Check]) -> None:
        supplied = shares.supplied[..., 0]
        total = supplied.sum(axis=0)
        most = 1 / supplied.shape[0] + 1 / _RECORDS_FOR_ROBUST
        spare = most * (total * total) - (supplied * supplied).sum(axis=0)
        # No one comparison could find the sign of a number of unknown size, so there are two.
        low, high = np.array([[0, 2.0**33], [2.0**34, 2.0**80]])
        self._check = stage.check(
            spare[:, None], low, high, axes=2, tolerance=2.0**30, only_if=only_if
        )

    def thin_terms(self, columns: Sequence[DesignColumn]) -> tuple[Term, ...]:
        """Return the terms, other than the intercept, with a coefficient that has failed."""
        thin = np.flatnonzero(~self._check.passed.any(axis=1)).tolist()
        return tuple(filter(None, dict.fromkeys(columns[place].term for place in thin)))


class SupportChecks:
    """The checks under `min_cell`. They expect the inverse's entries to be below `largest`."""

    def __init__(
        self,
        stage: Stage,
        shares: LotShares,
        largest: float,
        columns: Sequence[DesignColumn],
        min_cell: int,
        only_if: Sequence[Check],
        leverages: Mapping[Weighting, int] = _LEVERAGES,
    ) -> None:
        margins = _margins(shares.supplied, shares.whole, largest * _HEADROOM, min_cell)
        self._of_terms = {}
        for term in dict.fromkeys(column.term for column in columns):
            own = [place for place, column in enumerate(columns) if column.term == term]
            self._of_terms[term] = stage.check(margins[:, own], 0, 1, only_if=only_if)
        self.checks = list(self._of_terms.values())
        distances = [
            _squared_distances(shares.projected[place], min(leverages[weighting], min_cell - 1) > 1)
            for place, weighting in enumerate(shares.weightings)
            if weighting in leverages
        ]
        if distances:
            most = _MOST_SQUARED_DISTANCE
            self.checks.append(stage.check(concatenate(distances), -0.5, most, only_if=only_if))

    def refuse_few(self) -> None:
        """Raise ObstructedError if a check has failed."""
        if not all(check.all_passed for check in self.checks):
            failed = (term for term, check in self._of_terms.items() if not check.all_passed)
            raise ObstructedError(Obstruction.FEW_RECORDS, *failed)


def check_residuals(
    stage: Stage, squares: Sealed, largest: float, min_cell: int, only_if: Sequence[Check]
) -> Check:
    """Check in the same way that the sum of squared residuals does not rest on a few records."""
    margins = _margins(squares, squares.sum(axis=0), largest, min_cell)
    return stage.check(margins, 0, 1, only_if=only_if)


def _squared_distances(projected: Sealed, in_pairs: bool) -> Sealed:
    """Sum the squared distances of V H's eigenvalues from the usual, for each lot or each pair."""
    *_, size = projected.shape
    # More lots are joined first, since their pairs would be too many.
    joined = projected.reshape(-1, _FEWEST_LOTS, size, size).sum(axis=0)
    excess = joined - np.eye(size) / _FEWEST_LOTS
    # The trace of the product of each two.
    traces = excess.reshape(_FEWEST_LOTS, -1) @ excess.T.reshape(_FEWEST_LOTS, -1).T
    if not in_pairs:
        return traces.diagonal()
    first, second = np.triu_indices(_FEWEST_LOTS, 1)
    return traces[first, first] + traces[second, second] + 2 * traces[first, second]


def _margins(parts: Sealed, total: Sealed, largest: float, min_cell: int) -> Sealed:
    """Return two numbers for each `total` of the lots' `parts`, which lie along the first axis.

    Both lie from 0 to 1 exactly if enough lots supply their share, and the total is not so much
    larger than expected that the lots could not be compared.
    """
    lots = parts.shape[0]
    limit = _SLACK * lots * largest
    # The threshold lies a little above 0, so that a lot with nothing never counts.
    tolerance = limit / _SPAN
    supplies = routines.at_least(_SLACK * lots * parts - total, 2 * tolerance, limit, tolerance)
    to_spare = (supplies.sum(axis=0) - (min_cell - 0.5)) / lots
    return stack([to_spare, (total / largest + 1) / 2])
