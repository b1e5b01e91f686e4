"""Goodness of fit under seal: one histogram, against any number of expected distributions."""

import math
from fractions import Fraction
from typing import Annotated

import numpy as np
from msgspec import Meta

from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.limits import MAX_CELLS
from fedchi2_flwr.protocol.question import Source, checked_tables
from fedchi2_flwr.protocol.rounds.base import Request, Total
from fedchi2_flwr.protocol.study import Resolution
from fedchi2_flwr.secagg import fixedpoint, sealing, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals


class SealedFit(Request, frozen=True):
    """The server learns N and, for each distribution π, χ² = Σ v² / (N π) - N."""

    expected: Annotated[
        tuple[tuple[Annotated[float, Meta(gt=0, le=1)], ...], ...], Meta(min_length=1)
    ]
    resolution: Resolution

    def __post_init__(self) -> None:
        levels = self.question.cells
        if any(len(shares) != levels for shares in self.expected) or self.question.tables != 1:
            raise InputError("each expected distribution needs one share per level")
        if levels * len(self.expected) > MAX_CELLS:
            raise InputError(f"the expected distributions have over {MAX_CELLS:,} shares in all")

    @property
    def determines_histogram(self) -> bool:
        """Each statistic is a linear equation in the squared counts, and N is one more."""
        return len(self.expected) >= max(self.question.cells - 1, 2)

    @property
    def method(self) -> str:
        return "table" if self.determines_histogram else "exact"

    @property
    def reveals(self) -> tuple[str, ...]:
        count = len(self.expected)
        statistics = "the statistic" if count == 1 else f"{count} statistics"
        return "the number of records", f"{statistics}, to within {self.resolution:g}"

    def layout(self) -> Layout:
        return Layout(1, self.question.cells)

    def contribute(self, source: Source) -> Vectors:
        counts = checked_tables(source, self.question)[0].reshape(-1)
        return Vectors.of(counts.sum(keepdims=True), counts)

    def form(self, plain: Counts) -> sealing.Form:
        n = max(int(plain[0]), 1)
        bits = self._bits(n)
        # Each weight is off by at most one, and Σ v² is at most N².
        if math.ldexp(n, -bits) > self.resolution / 10:
            raise InputError(
                "there are too many records, or too small an expected share, for resolution "
                f"{self.resolution:g}; choose a coarser one"
            )
        weights = []
        for shares in self.expected:
            whole = sum(map(Fraction, shares)) * 2**bits
            weights.append([whole // Fraction(share) for share in shares])
        noise = sealing.noise_bits(np.full(len(weights), math.ldexp(self.resolution * n, bits)))
        return sealing.Form(
            wide.from_integers(np.array(weights, object)), np.zeros(1, np.int64), noise
        )

    def statistics(self, total: Total) -> Reals:
        n = max(int(total.plain[0]), 1)
        bits = self._bits(n)
        values: Reals = ((total.squares - (n * n << bits)) / (n << bits)).astype(float)
        if (
            total.plain[0]
            and ((values < -self.resolution) | (values > n * self._largest_weight)).any()
        ):
            raise MessageError("the keepers opened a value that no histogram can have")
        return np.maximum(values, 0)

    @property
    def _largest_weight(self) -> float:
        return max(math.fsum(shares) / min(shares) for shares in self.expected)

    def _bits(self, n: int) -> int:
        return fixedpoint.weight_bits(n * n * self._largest_weight)
