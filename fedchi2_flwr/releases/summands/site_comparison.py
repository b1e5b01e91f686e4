"""Pearson's statistic of the table of site × class, as a sum of one term for each site.

A prelude opens the pooled class totals. With those, each site can work out the expected counts of
its own row, and so that row's part of χ². No site's row is ever sent.
"""

import math
from dataclasses import dataclass

import numpy as np
from typing_extensions import override

from fedchi2_flwr.errors import Fault, InputError, MessageError, RecordsError, TooFewRecordsError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.blurred.blur import BlurredTerm
from fedchi2_flwr.releases.protections.blurred.blurred_sum import BlurFor, BlurredSummand
from fedchi2_flwr.releases.protections.sealed.sealed_sum import STATISTIC
from fedchi2_flwr.releases.scope import Scope, Subtotal
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.stats.tables import Counts, expected_counts, pearson
from fedchi2_flwr.study.question import Question, SiteCounts

_SITES_WITH_RECORDS = Template("sites-with-records", "how many sites have records")
_SMALL_EXPECTED = Template("small-expected", "how many expected counts are below 5 and below 1")
_VALUE_COUNT = 4


class SiteComparison(Decoded, frozen=True):
    """The statistic, with what its degrees of freedom and Cochran's rule need."""

    # From the prelude, so they include any sites that left after it.
    class_totals: Counts
    statistic: float
    sites_with_records: int
    # How many cells of site × class have an expected count below 5, and how many below 1.
    expected_below_five: int
    expected_below_one: int


@dataclass(frozen=True, kw_only=True)
class SiteDeviation(BlurredSummand):
    """A site's part of χ², a 1 if it has records, and its numbers of small expected counts."""

    # How finely the server learns the statistic.
    resolution: float

    @property
    @override
    def precision(self) -> float:
        return self.resolution

    @override
    def check_levels(self, question: Question) -> None:
        block = question.block(self.tables[0])
        if block.layers != 1 or block.rows != 1:
            raise InputError("comparing sites takes the counts of one column")

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return STATISTIC(resolution=self.resolution), _SITES_WITH_RECORDS(), _SMALL_EXPECTED()

    @override
    def length(self, scope: Scope) -> int:
        """Return the length, and refuse unusable class totals before any site counts."""
        if len(scope.announced) != scope.cells or scope.announced.min() < 0:
            raise MessageError("the class totals do not fit the question")
        if np.count_nonzero(scope.announced) < 2:
            raise TooFewRecordsError("comparing sites needs at least two classes with records")
        self._fixed_point(scope)
        return _VALUE_COUNT

    @override
    def blurred_values(self, scope: Scope, site: SiteCounts, blur_for: BlurFor) -> Counts:
        (stack,) = site.stacks(self.tables)
        own = stack[0]
        totals = scope.announced
        if (own > totals).any():
            raise RecordsError(Fault.STALE)
        if not own.any():
            return np.zeros(_VALUE_COUNT, np.int64)
        filled = totals > 0
        share_of_records = own.sum() / totals.sum()
        expected = expected_counts(np.ones(1, np.int64), totals[filled]) * share_of_records
        term = np.atleast_1d(pearson(own[:, filled], expected))
        encoding = self._fixed_point(scope)
        half_a_step = 2.0 ** (-encoding.bits - 1)
        blur = blur_for(own).apart(BlurredTerm.COMPARISON, size=encoding.bits)
        (encoded,) = encoding.encode(blur.within(term, half_a_step))
        return np.array([encoded, 1, (expected < 5).sum(), (expected < 1).sum()])

    @override
    def decode(self, total: Subtotal) -> list[SiteComparison]:
        statistic = float(self._fixed_point(total.scope).decode(total.plain[:1])[0])
        sites, below_five, below_one = total.plain[1:].tolist()
        return [SiteComparison(total.scope.announced, statistic, sites, below_five, below_one)]

    def _fixed_point(self, scope: Scope) -> FixedPoint:
        """Keep only the bits that the resolution needs: more would help identify the counts."""
        needed = math.ceil(math.log2(scope.clients / self.resolution))
        # A row's part is below Σ_j N v_j / N_j, which is at most N for each class.
        records = max(sum(scope.announced.tolist()), 1)
        widest = FixedPoint.for_sum(records * scope.cells, scope.clients)
        if widest.bits < needed:
            raise InputError("there are too many records for this resolution; choose a coarser one")
        return FixedPoint(widest.bound, needed)
