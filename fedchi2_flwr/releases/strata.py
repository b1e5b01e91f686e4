"""The parts of the generalised Cochran-Mantel-Haenszel test, with each site as a stratum."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.base import MARGINALS, Kind, Opened, Release, Scope
from fedchi2_flwr.releases.blur import Blur
from fedchi2_flwr.releases.packing import (
    flat_marginals,
    marginals_size,
)
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom, expected_counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts

# How far each site blurs its parts. Together they move the statistic by at most 0.2% or 0.001,
# and the odds ratio by at most 0.2%.
_VARIANCE_NOISE, _ODDS_NOISE = 8e-4, 9e-4
_DEVIATION_NOISE = 3.5e-4  # in standard deviations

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

    def fewest_sites(self, question: Question) -> int:
        """The covariances are equations in the sites' marginals, which must be twice as many."""
        _, rows, columns = question.block(self.tables[0])
        equations = math.comb(rows, 2) * math.comb(columns, 2)
        return math.ceil(2 * equations / (rows + columns - 1)) if equations else 0

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks = site.stacks(self.tables)
        marginals, table = flat_marginals(stacks), stacks[0][0]
        values = np.zeros(self.layout(scope).plain - len(marginals))
        if degrees_of_freedom(table.sum(axis=1), table.sum(axis=0)):
            blur = Blur(site.secret, table)
            small = table.size == 4
            values = _two_by_two(table, scope.clients, blur) if small else _larger(table, blur)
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


def _two_by_two(table: Counts, clients: int, blur: Blur) -> Reals:
    rows, columns, n = table.sum(axis=1), table.sum(axis=0), int(table.sum())
    variance = np.atleast_1d((rows / n).prod() * columns.astype(float).prod() / (n - 1))
    variance = blur.in_proportion(variance, _VARIANCE_NOISE)
    # The noise is drawn for the heavier diagonal, so that swapping the levels only mirrors it.
    odds = table[0] / n * table[1, ::-1]
    sign = 1 if odds[0] >= odds[1] else -1
    deviation = sign * (table - expected_counts(rows, columns))[0, :1]
    # The roots of the sites' variances add up to at most the root of `clients` times their sum.
    deviation = sign * blur.by(deviation, _DEVIATION_NOISE * math.sqrt(variance[0] / clients))
    odds = blur.in_proportion(odds[::sign], _ODDS_NOISE)[::sign]
    return np.concatenate([deviation, variance, odds])


def _larger(table: Counts, blur: Blur) -> Reals:
    """Blur the marginals and not the entries, so that a contrast without variance keeps none."""
    rows, columns, n = table.sum(axis=1), table.sum(axis=0), int(table.sum())
    of_rows, of_columns, of_cells = blur.over(table)
    p, q = (
        rows * (1 + of_rows * _VARIANCE_NOISE / 5),
        columns * (1 + of_columns * _VARIANCE_NOISE / 5),
    )
    p, q = p / p.sum(), q / q.sum()
    size = blur.in_proportion(np.array(n * n / (n - 1)), _VARIANCE_NOISE / 5)
    covariance = np.kron(_spread(p), _spread(q)) * size
    # Noise in proportion to the covariance. _DEVIATION_NOISE is five of its standard deviations.
    left, right = (np.diag(np.sqrt(s)) - np.outer(s, np.sqrt(s)) for s in (p, q))
    noise = left @ of_cells @ right.T * (_DEVIATION_NOISE / 5 * np.sqrt(3 * size))
    deviations = (table - expected_counts(rows, columns) + noise)[:-1, :-1]
    return np.append(deviations, covariance[np.triu_indices(len(covariance))])


def _spread(shares: Reals) -> Reals:
    return (np.diag(shares) - np.outer(shares, shares))[:-1, :-1]
