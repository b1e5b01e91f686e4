"""The Gaussian mechanism on counts.

A share of noise that is narrower than `NARROWEST_SHARE` would not add up to a Gaussian. So sites
first multiply their counts by a whole number, and the server divides by it again. For a share of
1.5, they send 3 times each count, with noise of 4.5.
"""

import math
from typing import ClassVar

from typing_extensions import override

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.composition import Decoded, Protection
from fedchi2_flwr.releases.protections.noisy.budget import (
    NARROWEST_SHARE,
    TAIL_DEVIATIONS,
    Budget,
    with_noise,
)
from fedchi2_flwr.releases.protections.open_sum import OpenSummand
from fedchi2_flwr.releases.scope import Scope, Subtotal, split_by_lengths
from fedchi2_flwr.secagg.fixedpoint import encode_integers
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import Block, Question, SiteCounts


class NoisyValues(Decoded, frozen=True):
    """One table's pooled counts with noise added, so that they can be fractional or negative."""

    # The first axis is the table's layers.
    values: Reals
    # The variance of the noise in each value.
    variance: float


class CountSummand(OpenSummand):
    """Counts of records, so that one record's influence on them is known."""

    # How many of the values of one layer a record changes, each by one.
    counts_per_record: ClassVar[int]
    # The whole number that stands for one. With more than 1, a record may instead add fractions to
    # several values, if their Euclidean length is no greater.
    unit: ClassVar[int] = 1

    def shape(self, block: Block) -> tuple[int, ...]:
        """Return the shape of one table's values, with its layers first."""
        raise NotImplementedError

    def shapes(self, scope: Scope) -> list[tuple[int, ...]]:
        """Return the shape of every table's values."""
        return [self.shape(block) for block in scope.blocks]

    def reveals_with_noise(self, question: Question) -> tuple[Notice, ...]:
        """Say what the server learns if the counts are noisy."""
        raise NotImplementedError

    @override
    def length(self, scope: Scope) -> int:
        return sum(map(math.prod, self.shapes(scope)))


class NoisyCounts(Protection, frozen=True):
    """Have each site add its share of the noise to every count, and open the total."""

    summand: CountSummand
    budget: Budget

    @override
    def layout(self, scope: Scope) -> Layout:
        # If OpenDP is missing, this fails before the round and not at every site.
        self._share(scope)
        return Layout(self.summand.length(scope))

    @override
    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        counts = self.summand.values(scope, site)
        scale = self._scale(scope)
        deviation = self._share(scope) * scale
        # The scaled counts of all sites, with their noise, must not wrap the sum.
        room = 2**62 // scope.quorum.started - math.ceil(TAIL_DEVIATIONS * deviation)
        scaled = encode_integers(counts, len(counts), room // scale) * scale
        return Vectors.of(with_noise(scaled, deviation))

    @override
    def decode(self, total: Subtotal) -> list[NoisyValues]:
        scope = total.scope
        # Every finisher adds a share, so there is more noise than privacy alone needs.
        variance = total.clients * (self._share(scope) / self.summand.unit) ** 2
        shapes = self.summand.shapes(scope)
        values = total.plain / (self._scale(scope) * self.summand.unit)
        pieces = split_by_lengths(values, list(map(math.prod, shapes)))
        return [
            NoisyValues(piece.reshape(shape), variance)
            for piece, shape in zip(pieces, shapes, strict=True)
        ]

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return self.summand.reveals_with_noise(question)

    def _share(self, scope: Scope) -> float:
        """Return each site's standard deviation. One record can be in every layer."""
        sensitivity = self.summand.unit * math.sqrt(self.summand.counts_per_record * scope.layers)
        return self.budget.share(sensitivity, scope.quorum)

    def _scale(self, scope: Scope) -> int:
        return math.ceil(NARROWEST_SHARE / self._share(scope))
