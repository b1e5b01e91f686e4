"""The parts of the generalised Cochran-Mantel-Haenszel test, with each site as a stratum."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.base import MARGINALS, Kind, Opened, Release, Scope
from fedchi2_flwr.releases.packing import (
    flat_marginals,
    marginals_size,
)
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts

_DEVIATIONS = Template(
    "deviations", "the sum over sites of observed minus expected counts in each cell"
)
_COVARIANCES = Template("covariances", "the sum over sites of their covariance matrices")
_ODDS = Template("odds", "the sums over sites of ad/n and bc/n")


@dataclass(frozen=True, eq=False)
class Parts:
    """Sums over sites. Deviations leave out the last row and column, which the others imply."""

    marginals: Counts
    deviations: Reals
    covariance: Reals
    odds: Reals  # Σ ad/n and Σ bc/n for a 2×2 table, and otherwise empty
    rounding: float  # the most that any one of them is off


class Strata(Release, frozen=True, kw_only=True):
    kind: ClassVar[Kind] = Kind.PER_SITE_SUMS
    method: ClassVar[str] = "stratified"
    takes_many_tables: ClassVar[bool] = False

    def settled(self, question: Question) -> Release:
        block = question.block(self.tables[0])
        if block.layers != 1 or _dof(block) > limits.MAX_STRATIFIED_DOF:
            raise InputError(
                f"the stratified test takes one table of at most {limits.MAX_STRATIFIED_DOF:,} "
                "degrees of freedom"
            )
        return self

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        # A side that is still to be discovered may turn out to have two levels.
        may_be_two_by_two = set(question.shape_of(self.tables[0])) <= {0, 2}
        return MARGINALS(), _DEVIATIONS(), _COVARIANCES(), *[_ODDS()] * may_be_two_by_two

    def layout(self, scope: Scope) -> Layout:
        dof = _dof(scope.blocks[0])
        return Layout(marginals_size(scope.blocks) + dof + dof * (dof + 1) // 2 + 2 * (dof == 1))

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks, dof = site.stacks(self.tables), _dof(scope.blocks[0])
        marginals, table = flat_marginals(stacks), stacks[0][0]
        values, n = np.zeros(self.layout(scope).plain - len(marginals)), int(table.sum())
        if n > 1:
            rows, columns = table.sum(axis=1), table.sum(axis=0)
            deviations = (table - expected_counts(rows, columns))[:-1, :-1]
            covariance = np.kron(_spread(rows / n), _spread(columns / n)) * (n * n / (n - 1))
            odds = table[0] / n * table[1, ::-1] if dof == 1 else np.empty(0)
            values = np.concatenate([deviations.ravel(), covariance[np.triu_indices(dof)], odds])
        return Vectors.of(np.concatenate([marginals, _fixed_point(scope).encode(values)]))

    def parts(self, opened: Opened) -> Parts:
        scope = opened.scope
        dof, start, code = _dof(scope.blocks[0]), marginals_size(scope.blocks), _fixed_point(scope)
        cuts = [dof, dof + dof * (dof + 1) // 2]
        deviations, triangle, odds = np.split(code.decode(opened.plain[start:]), cuts)
        covariance = np.zeros((dof, dof))
        covariance[np.triu_indices(dof)] = triangle
        covariance += np.triu(covariance, 1).T
        return Parts(
            opened.plain[:start], deviations, covariance, odds, opened.clients / 2**code.bits
        )


def _dof(block: Block) -> int:
    return (block.rows - 1) * (block.columns - 1)


def _fixed_point(scope: Scope) -> FixedPoint:
    # None of a site's parts exceeds its number of records.
    return FixedPoint.for_sum(limits.MAX_RECORDS_PER_STRATUM, scope.clients)


def _spread(shares: Reals) -> Reals:
    return (np.diag(shares) - np.outer(shares, shares))[:-1, :-1]
