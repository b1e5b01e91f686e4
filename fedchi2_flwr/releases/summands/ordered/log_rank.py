"""The log-rank test, from sealed risk sets or from the sites' own.

At a time with D events among R records at risk, of which group g has d and r,

    U_g  adds  d - r D / R,        V_gh  adds  -r_g r_h D (R - D) / (R² (R - 1))   for g ≠ h.

Each row of V adds up to 0, so only the *overlaps* -V_gh are summed, and V is singular to the last
bit. The statistic is U V⁺ U, with the rank of V as its degrees of freedom. U and V stay sealed.

U_g is also a sum of its records' scores. If different times share a class, a record may lie before
or after each other event there, so its score is uncertain by their number over R. The squares of
these, times 1 - r / R, add up to the group's *blur*. The root of blur / V_gg is about the most that
the ties move z, unless the order within classes follows the groups. Only a verdict on it is opened.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.releases.summands.ordered.class_edges import noise_at
from fedchi2_flwr.releases.summands.ordered.curve_values import LogRank, NoLogRank
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowedRecords
from fedchi2_flwr.releases.summands.ordered.product_limit import SealedRiskSets, sums_from_each_on
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    RoundedStatistic,
    check_at_least,
    step_for,
)
from fedchi2_flwr.releases.summands.whole_table.strata_statistic import weigh_contrasts
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate, power_of_two_below
from fedchi2_flwr.stats.tables import Counts

_ERROR = 1e-10
_RESOLUTION_AT_SITES = 2.0**-64
# A weaker contrast takes millions of records, and its series would magnify the last bit too much.
_WEAKEST_VARIANCE = 2.0**-24
# The variance of a small group is about the events that it expects. With less than this, the test
# rejects too many true nulls. It is no simple fraction, as variances often are.
_TRUSTED_VARIANCE = 2.5007
# The most blur, as a share of the variance.
_TRUSTED_BLUR = 0.01
# A group that is never compared has neither, and passes by this much.
_SLACK_OF_BLUR = 1e-4


class LogRankSums(NamedTuple):
    """U, the overlaps, and counts of events that must not be small.

    Attributes
    ----------
    spread
        Within sites, the sum of each site's events that count, capped at `min_cell`.
    blur
        For each group, if the times are not ordered exactly.
    """

    deviations: Sealed
    overlaps: Sealed
    events: Sealed
    spread: Sealed | None = None
    blur: Sealed | None = None


def pooled_sums(sets: SealedRiskSets, n: int, is_wide: NDArray[np.bool_] | None) -> LogRankSums:
    """Work out the sums for n records under seal, with one reciprocal for each class.

    `is_wide` marks the classes that can tie different times, unless the order is exact.
    """
    events = sets.events.sum(axis=0)
    at_risk = sets.at_risk.sum(axis=0)
    # With values below 1, the series' public factors keep their digits in fixed point.
    unit = 2 * float(power_of_two_below(n * n))
    pairs = at_risk * (at_risk - 1) / unit
    per_pair = routines.reciprocal(pairs, 2 / unit, n * (n - 1) / unit, _ERROR) / unit
    # This is 1 / R, but 0 where a single record is at risk, which adds nothing to U or to V.
    per_record = (at_risk - 1) * per_pair
    deviations = sets.events @ (at_risk * per_record) - sets.at_risk @ (events * per_record)
    weights = (events * (at_risk - events) * per_pair) * per_record
    overlaps = (weights * sets.at_risk) @ sets.at_risk.T
    blur = None if is_wide is None else _blur(sets, per_record * is_wide)
    return LogRankSums(deviations, overlaps, sets.events.sum(axis=1), blur=blur)


def _blur(sets: SealedRiskSets, per_record: Sealed) -> Sealed:
    events = sets.events.sum(axis=0)
    # A censored record has D other events in its class, and one with the event has D - 1.
    squares = sets.records * (events * events) - sets.events * (2 * events - 1)
    others_at_risk = sets.at_risk.sum(axis=0) - sets.at_risk
    return (squares * others_at_risk * per_record) @ (per_record * per_record)


def parts_within_sites(groups: int, min_cell: int) -> dict[str, Part]:
    """Return the parts of a sum that take each site's own terms."""
    most = limits.MAX_RECORDS_PER_CLIENT
    return {
        "deviations": Part((groups,), most, _RESOLUTION_AT_SITES),
        "overlaps": Part((groups, groups), most, _RESOLUTION_AT_SITES),
        "compared events": Part((groups + 1,), max(min_cell, 1)),
    }


def terms_within_site(own: FollowedRecords, levels: Counts, min_cell: int) -> dict[str, ArrayLike]:
    """Return one site's terms for the groups at these `levels`, at its own exact times."""
    times, places = np.unique(own.times, return_inverse=True)
    is_new = np.diff(times, prepend=times[:1]) > noise_at(times, 0)
    classes = np.cumsum(is_new).astype(np.int64)[places]
    records, events = own.histogram(classes, int(is_new.sum()) + 1)[:, levels]
    at_risk = sums_from_each_on(records).astype(float)
    is_compared = np.count_nonzero(at_risk, axis=0) > 1
    at_risk = at_risk[:, is_compared]
    events = events[:, is_compared]

    hazards = events.sum(axis=0) / at_risk.sum(axis=0)
    weights = hazards * (1 - hazards) / (at_risk.sum(axis=0) - 1)
    overlaps = np.triu((weights * at_risk) @ at_risk.T, 1)
    compared = np.append(events.sum(axis=1), events.sum())
    return {
        "deviations": (events - at_risk * hazards).sum(axis=1),
        "overlaps": overlaps + overlaps.T,
        "compared events": np.minimum(compared, min_cell),
    }


def sums_within_sites(totals: Sum, sets: SealedRiskSets) -> LogRankSums:
    """Read the totals of `parts_within_sites`."""
    compared = totals["compared events"]
    events = concatenate([sets.events.sum(axis=1), compared[:-1]])
    return LogRankSums(totals["deviations"], totals["overlaps"], events, compared[-1])


class LogRankOpening:
    """Adds the test of n records to a stage."""

    def __init__(
        self, stage: Stage, sums: LogRankSums, n: int, min_cell: int, resolution: float, gate: Check
    ) -> None:
        groups = sums.deviations.size
        self._has_events = self._has_sites = gate
        if min_cell:
            self._has_events = self._has_sites = routines.check_not_small(
                stage, sums.events, min_cell, n, only_if=[gate]
            )
        if min_cell and sums.spread is not None:
            # No site adds more than k, so 2 k means that k lie outside any one site.
            self._has_sites = routines.check_not_small(
                stage, sums.spread, 2 * min_cell, n, only_if=[self._has_events]
            )

        covariance = sums.overlaps.rearranged(lambda x: np.diag(x.sum(axis=1)) - x)
        # An event adds at most 1/2 to the variance of a contrast of unit length, and at least
        # 1 / n to that of any contrast between the groups at risk.
        least = max((min_cell - 1) / 2, 1 / (n * groups * groups), _WEAKEST_VARIANCE)
        statistic, rank, self._is_solved = weigh_contrasts(
            stage, sums.deviations, covariance, least, n, only_if=[self._has_sites]
        )
        self._step = step_for(resolution)
        # |U| is at most n √2.
        most = 2 * n * n / least
        self._statistic = RoundedStatistic.open(stage, statistic, self._step, most, self._is_solved)
        self._rank = stage.open_nearest(rank, 1, limit=groups, only_if=[self._is_solved])

        variances = covariance.diagonal()
        # A group that is never compared does not count, so it gets a variance that passes.
        is_compared = routines.at_least(variances, least / 4, n + least, tolerance=least / 8)
        filled_in = variances + (1 - is_compared) * 2 * _TRUSTED_VARIANCE
        self._is_trusted = check_at_least(stage, filled_in, _TRUSTED_VARIANCE, n, self._is_solved)
        self._is_sharp = self._is_solved
        if sums.blur is not None:
            margins = _TRUSTED_BLUR * variances - sums.blur
            self._is_sharp = stage.check(
                margins, -_SLACK_OF_BLUR, n, tolerance=_SLACK_OF_BLUR / 2, only_if=[self._is_solved]
            )

    @property
    def opened(self) -> LogRank | NoLogRank:
        """The test, once the stage is over."""
        if not self._has_events.all_passed:
            return NoLogRank.FEW_EVENTS
        if not self._has_sites.all_passed:
            return NoLogRank.FEW_SITES
        if not self._is_solved.all_passed:
            return NoLogRank.WEAK_CONTRAST
        ties_matter = not self._is_sharp.all_passed
        if not self._rank.multiples:
            return NoLogRank.ALL_TIED if ties_matter else NoLogRank.NO_COMPARISON
        is_sparse = not self._is_trusted.all_passed
        dof = int(self._rank.multiples)
        return LogRank(self._statistic.value, dof, self._step, is_sparse, ties_matter)
