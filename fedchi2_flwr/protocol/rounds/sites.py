"""The test of site × class, as a sum of one number per site."""

import math
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MAX_CLIENTS, MIN_CLIENTS
from fedchi2_flwr.protocol.question import Source, checked_tables
from fedchi2_flwr.protocol.rounds.base import Request, Total
from fedchi2_flwr.protocol.study import Resolution
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import expected_counts, pearson


class _OneColumn(Request, frozen=True, kw_only=True):
    def __post_init__(self) -> None:
        if [block.shape[:2] for block in self.question.blocks] != [(1, 1)]:
            raise InputError("comparing sites takes the counts of one column")

    @property
    def method(self) -> str:
        return "heterogeneity"


class ClassTotals(_OneColumn, frozen=True):
    final: ClassVar[bool] = False

    @property
    def reveals(self) -> tuple[str, ...]:
        return ("the pooled class totals",)

    def layout(self) -> Layout:
        return Layout(self.question.cells)

    def contribute(self, source: Source) -> Vectors:
        return Vectors.of(checked_tables(source, self.question)[0].reshape(-1))


class Deviations(_OneColumn, frozen=True):
    """Each site adds its row's part of χ², and what the server needs for dof and Cochran's rule."""

    totals: tuple[Annotated[int, Meta(ge=0, le=2**60)], ...]
    clients: Annotated[int, Meta(ge=MIN_CLIENTS, le=MAX_CLIENTS)]
    resolution: Resolution

    @property
    def reveals(self) -> tuple[str, ...]:
        return (
            f"the statistic, to within {self.resolution:g}",
            "how many sites have records",
            "how many expected counts are below 5 and below 1",
        )

    def layout(self) -> Layout:
        return Layout(4)

    def contribute(self, source: Source) -> Vectors:
        own, totals = checked_tables(source, self.question)[0][0], np.array(self.totals)
        code = self.fixed_point()
        if (own > totals).any():
            # An impossible number of sites stops the run without showing which site changed.
            return Vectors.of(np.array([0, self.clients + 1, 0, 0]))
        if not own.any():
            return Vectors.zeros(self.layout())
        expected = expected_counts(np.ones(1, np.int64), totals[totals > 0]) * (
            own.sum() / totals.sum()
        )
        statistic = code.encode(np.atleast_1d(pearson(own[:, totals > 0], expected)))
        return Vectors.of(np.array([*statistic, 1, (expected < 5).sum(), (expected < 1).sum()]))

    def statistic(self, total: Total) -> float:
        return float(self.fixed_point().decode(total.plain[:1])[0])

    def fixed_point(self) -> FixedPoint:
        """Keep only the bits that the resolution needs: more would help identify the counts."""
        needed = math.ceil(math.log2(self.clients / self.resolution))
        # A row's part is below Σ_j N v_j / N_j, which is at most N for each class.
        widest = FixedPoint.for_sum(max(sum(self.totals), 1) * len(self.totals), self.clients)
        if widest.bits < needed:
            raise InputError("there are too many records for this resolution; choose a coarser one")
        return FixedPoint(widest.bound, needed)
