"""From sealed d and V to the Cochran–Mantel–Haenszel statistic, its rank and its reliability.

**No contrast may rest on a few records.** A stratum of m records gives a contrast of unit length a
variance of at most m / 2. So one whose variance is above (k - 1) / 2 rests on k records or more,
and every eigenvalue of V must be above that, or else 0. In a 2×2 table the one contrast has four
times the variance of a cell. If no stratum has a small count, there is nothing to protect, and the
bound serves only to judge the p-value.

**The rank.** The series that inverts V takes each large eigenvalue to 1, and leaves 0 where it is.
One in between ends in between. So if the result is a projection, no contrast is weak, its trace is
the rank, and the quotient is V⁺d.

**Reliability** is the rule of `stats.sparse_strata`. Only its verdicts are opened.
"""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    RoundedStatistic,
    Totals,
    check_at_least,
)
from fedchi2_flwr.releases.summands.whole_table.strata_sources import Moments
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, power_of_two_below, stack
from fedchi2_flwr.stats import sparse_strata, tables
from fedchi2_flwr.stats.tables import Counts

# Variances are often simple fractions, which a check must not have at its ends.
_NUDGE = 1e-5
# A cell whose variance is below this cannot vary, but for rounding.
_NO_VARIANCE = 1e-9

_SERIES_ERROR = 1e-12
_PROJECTION_ERROR = 1e-9
# With those two errors, an eigenvalue below this share of the series' bound fails for certain.
_SHARE_THAT_FAILS = 0.55

# A verdict for each says whether the strata keep that share of every cell's variance.
_SHARES_KEPT = np.array([15 / 16, 3 / 4, 1 / 2, 1 / 4, 1 / 16])

# Where no small count is at stake, a contrast this weak still gets an answer, marked as unreliable.
_WEAKEST_VARIANCE = 2.0**-10


def least_variances(min_cell: int, has_small_count: bool) -> tuple[float, ...]:
    """Return the bounds on a contrast's variance with which to try the test, one after another."""
    if has_small_count:
        return (max((min_cell - 1) / 2, sparse_strata.LEAST_VARIANCE),)
    return sparse_strata.LEAST_VARIANCE, _WEAKEST_VARIANCE


def weigh_contrasts(
    stage: Stage,
    deviations: Sealed,
    covariance: Sealed,
    least: float,
    most: int,
    only_if: Sequence[Check] = (),
) -> tuple[Sealed, Sealed, Check]:
    """Return d V⁺ d, the rank of V, and the check that its eigenvalues are 0 or above `least`."""
    # With eigenvalues below 1, the series' public factors keep their digits in fixed point.
    unit = 2 * float(power_of_two_below(most))
    solved = routines.solve(
        covariance / unit,
        deviations[:, None] / unit,
        low=least / _SHARE_THAT_FAILS / unit,
        high=1,
        error=_SERIES_ERROR,
    )
    projection = np.eye(deviations.size) - solved.residual
    # Σ λ (1 - λ) over the eigenvalues of what should be a projection.
    defect = (projection * solved.residual.T).sum()
    gate = stage.check(defect, -_PROJECTION_ERROR, _PROJECTION_ERROR, only_if=only_if)
    return deviations @ solved.quotient[:, 0], projection.diagonal().sum(), gate


class CmhTest:
    """Adds the test to a stage. Its properties have their values once the stage is over.

    Attributes
    ----------
    gate
        Whether every contrast has the variance `least`. Nothing else is opened unless it does.
    """

    gate: Check

    def __init__(
        self,
        stage: Stage,
        moments: Moments,
        marginals: Totals,
        *,
        least: float,
        is_corrected: bool,
        step: float,
    ) -> None:
        rows, columns = (totals[totals > 0] for totals in (marginals.rows, marginals.columns))
        self._n = marginals.most_records
        self._stage = stage
        self._admits_weak_contrasts = least < sparse_strata.LEAST_VARIANCE
        least += _NUDGE
        if len(rows) == len(columns) == 2:
            statistic, rank = self._of_one_contrast(moments, least / 4, is_corrected)
        else:
            statistic, rank, self.gate = weigh_contrasts(
                stage, moments.deviations, moments.covariance, least, self._n
            )
        most = self._n * min(len(rows), len(columns))
        self.statistic = RoundedStatistic.open(stage, statistic, step, most, self.gate)
        self._rank = stage.open_nearest(rank, 1, limit=moments.deviations.size, only_if=[self.gate])
        self._judge_variances(moments.covariance.diagonal(), rows, columns, is_corrected)

    @property
    def rank(self) -> int:
        """The degrees of freedom."""
        return int(self._rank.multiples)

    @property
    def has_least_variance(self) -> bool:
        """Whether each cell and contrast that varies is known to have `LEAST_VARIANCE`."""
        return self._has_least.all_passed and not self._admits_weak_contrasts

    @property
    def has_typical_variance(self) -> bool:
        """Whether the harmonic mean of those variances is high enough too."""
        return self._has_typical.all_passed

    @property
    def share_kept(self) -> float:
        """A lower bound on each such variance, as a share of what it would be without strata."""
        return float(_SHARES_KEPT[self._keeps_share.passed].max(initial=0))

    def _of_one_contrast(
        self, moments: Moments, least: float, is_corrected: bool
    ) -> tuple[Sealed, Sealed]:
        deviation = moments.deviations[0]
        variance = moments.covariance[0, 0]
        self.gate = check_at_least(self._stage, variance, least, self._n)
        if is_corrected:
            # max(|d| - 1/2, 0) is whichever of these two is positive, if either is.
            excess = stack([deviation, -deviation]) - 0.5
            deviation = excess @ routines.at_least(excess, 0, self._n + 1, tolerance=1e-7)
        per_variance = routines.reciprocal(variance, least, self._n)
        return deviation * deviation * per_variance, Sealed.of(1)

    def _judge_variances(
        self, variances: Sealed, rows: Counts, columns: Counts, is_corrected: bool
    ) -> None:
        stage = self._stage
        n = self._n
        varies = routines.at_least(variances, _NO_VARIANCE, n, tolerance=_NO_VARIANCE / 2)
        # A cell that cannot vary does not count, so it gets a variance that passes every check.
        filled_in = variances + n * (1 - varies)
        least = sparse_strata.LEAST_VARIANCE
        self._has_least = check_at_least(stage, filled_in, least - _NUDGE, n, self.gate)

        typical = sparse_strata.typical_variance_needed(is_corrected)
        reciprocals = routines.reciprocal(filled_in, least / 2, 2 * n, error=1e-7)
        room = varies.sum() - typical * (varies @ reciprocals)
        self._has_typical = check_at_least(stage, room, -_NUDGE, varies.size, self._has_least)

        others = np.outer(1 - rows / rows.sum(), 1 - columns / columns.sum())
        pooled = tables.expected_counts(rows, columns) * others
        shares = np.outer(_SHARES_KEPT, pooled) - _NUDGE
        self._keeps_share = check_at_least(stage, filled_in, shares, n, self._has_least, axes=1)
