"""Goodness of fit under seal: one histogram, against any number of expected distributions."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.base import STATISTIC, Kind, Opened, Release, Scope
from fedchi2_flwr.secagg import fixedpoint, sealing, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.common import Resolution
from fedchi2_flwr.study.question import Question, SiteCounts

_RECORDS = Template("records", "the number of records")
_STATISTICS = Template("statistics", "{count} statistics, to within {resolution:g}")


class SealedFit(Release, frozen=True, kw_only=True):
    """The server learns N and, for each distribution π, χ² = Σ v² / (N π) - N."""

    kind: ClassVar[Kind] = Kind.SEALED_STATISTIC
    method: ClassVar[str] = "exact"
    takes_many_tables: ClassVar[bool] = False

    # None stands for the uniform distribution, on however many levels there turn out to be.
    expected: (
        Annotated[tuple[tuple[Annotated[float, Meta(gt=0, le=1)], ...], ...], Meta(min_length=1)]
        | None
    )
    resolution: Resolution

    @property
    def precision(self) -> float:
        return self.resolution

    @property
    def determines_histogram(self) -> bool:
        """Each statistic is a linear equation in the squared counts, and N is one more."""
        return bool(self.expected and len(self.expected) >= max(len(self.expected[0]) - 1, 2))

    def settled(self, question: Question) -> Release:
        check_shares(self.expected or (), question.block(self.tables[0]).cells)
        return self

    def counts_as(self, question: Question) -> str:
        return "table" if self.determines_histogram else self.method

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        if self.expected and len(self.expected) > 1:
            return _RECORDS(), _STATISTICS(count=len(self.expected), resolution=self.resolution)
        return _RECORDS(), STATISTIC(resolution=self.resolution)

    def layout(self, scope: Scope) -> Layout:
        return Layout(1, scope.cells)

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        counts = site.stacks(self.tables)[0].reshape(-1)
        return Vectors.of(counts.sum(keepdims=True), counts)

    def form(self, scope: Scope, plain: Counts) -> sealing.Form:
        n = max(int(plain[0]), 1)
        bits = self._bits(scope, n)
        # Each weight is off by at most one, and Σ v² is at most N².
        if math.ldexp(n, -bits) > self.resolution / 10:
            raise InputError(
                "there are too many records, or too small an expected share, for resolution "
                f"{self.resolution:g}; choose a coarser one"
            )
        weights = []
        for shares in self._distributions(scope):
            whole = sum(map(Fraction, shares)) * 2**bits
            weights.append([whole // Fraction(share) for share in shares])
        noise = sealing.noise_bits(np.full(len(weights), math.ldexp(self.resolution * n, bits)))
        return sealing.Form(
            wide.from_integers(np.array(weights, object)), np.zeros(1, np.int64), noise
        )

    def statistics(self, opened: Opened) -> Reals:
        n = max(int(opened.plain[0]), 1)
        bits = self._bits(opened.scope, n)
        values: Reals = ((opened.squares - (n * n << bits)) / (n << bits)).astype(float)
        if (
            opened.plain[0]
            and (
                (values < -self.resolution) | (values > n * self._largest_weight(opened.scope))
            ).any()
        ):
            raise MessageError("the keepers opened a value that no histogram can have")
        return np.maximum(values, 0)

    def _distributions(self, scope: Scope) -> Sequence[Sequence[float]]:
        return self.expected or [[1.0] * scope.cells]

    def _largest_weight(self, scope: Scope) -> float:
        return max(math.fsum(shares) / min(shares) for shares in self._distributions(scope))

    def _bits(self, scope: Scope, n: int) -> int:
        return fixedpoint.weight_bits(n * n * self._largest_weight(scope))


def check_shares(distributions: Sequence[Sequence[float]], levels: int) -> None:
    if levels < 2 or any(len(shares) != levels for shares in distributions):
        raise InputError(
            f"a fit needs two or more levels and one expected value for each; there are {levels}"
        )
    if levels * len(distributions) > limits.MAX_CELLS:
        raise InputError(f"the expected distributions have over {limits.MAX_CELLS:,} shares in all")
