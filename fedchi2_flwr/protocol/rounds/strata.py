"""The parts of the generalised Cochran-Mantel-Haenszel test, with each site as a stratum."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.question import Block, Source, checked_tables
from fedchi2_flwr.protocol.rounds.base import (
    MARGINALS,
    Request,
    Total,
    flat_marginals,
    marginals_size,
)
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts


@dataclass(frozen=True, eq=False)
class Parts:
    """Sums over sites. Deviations leave out the last row and column, which the others imply."""

    marginals: Counts
    deviations: Reals
    covariance: Reals
    odds: Reals  # Σ ad/n and Σ bc/n for a 2×2 table, and otherwise empty
    rounding: float  # the most that any one of them is off


class Strata(Request, frozen=True):
    clients: Annotated[int, Meta(ge=limits.MIN_CLIENTS, le=limits.MAX_CLIENTS)]

    def __post_init__(self) -> None:
        if self.question.tables != 1 or self._dof > limits.MAX_STRATIFIED_DOF:
            raise InputError(
                f"the stratified test takes one table of at most {limits.MAX_STRATIFIED_DOF:,} "
                "degrees of freedom"
            )

    @property
    def method(self) -> str:
        return "stratified"

    @property
    def reveals(self) -> tuple[str, ...]:
        odds = ("the sums over sites of ad/n and bc/n",) if self._dof == 1 else ()
        deviations = "the sum over sites of observed minus expected counts in each cell"
        return MARGINALS, deviations, "the sum over sites of their covariance matrices", *odds

    def layout(self) -> Layout:
        dof = self._dof
        return Layout(marginals_size(self.question) + dof + dof * (dof + 1) // 2 + 2 * (dof == 1))

    def contribute(self, source: Source) -> Vectors:
        stacks = checked_tables(source, self.question)
        marginals, table = flat_marginals(stacks), stacks[0][0]
        values, n = np.zeros(self.layout().plain - len(marginals)), int(table.sum())
        if n > 1:
            rows, columns = table.sum(axis=1), table.sum(axis=0)
            deviations = (table - expected_counts(rows, columns))[:-1, :-1]
            covariance = np.kron(_spread(rows / n), _spread(columns / n)) * (n * n / (n - 1))
            odds = table[0] / n * table[1, ::-1] if self._dof == 1 else np.empty(0)
            values = np.concatenate(
                [deviations.ravel(), covariance[np.triu_indices(self._dof)], odds]
            )
        return Vectors.of(np.concatenate([marginals, self._fixed_point.encode(values)]))

    def parts(self, total: Total) -> Parts:
        dof, start, code = self._dof, marginals_size(self.question), self._fixed_point
        cuts = [dof, dof + dof * (dof + 1) // 2]
        deviations, triangle, odds = np.split(code.decode(total.plain[start:]), cuts)
        covariance = np.zeros((dof, dof))
        covariance[np.triu_indices(dof)] = triangle
        covariance += np.triu(covariance, 1).T
        return Parts(
            total.plain[:start], deviations, covariance, odds, total.clients / 2**code.bits
        )

    @property
    def _dof(self) -> int:
        block: Block = self.question.blocks[0]
        return (block.rows - 1) * (block.columns - 1)

    @property
    def _fixed_point(self) -> FixedPoint:
        # None of a site's parts exceeds its number of records.
        return FixedPoint.for_sum(limits.MAX_RECORDS_PER_STRATUM, self.clients)


def _spread(shares: Reals) -> Reals:
    return (np.diag(shares) - np.outer(shares, shares))[:-1, :-1]
