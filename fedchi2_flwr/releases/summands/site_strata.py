"""The sums of the generalised Cochran–Mantel–Haenszel test, with each site as a stratum.

The statistic is dᵀV⁺d, where d sums observed minus expected counts over the strata, and V sums
their covariance matrices. A site knows its own stratum whole, so it computes its terms of both,
blurs them, and adds them in fixed point. If a table has further variables, a site has one stratum
for each combination of their levels.

For each table, a site sends::

    row totals | column totals | d | the upper triangle of V | for 2×2 only: ad/n and bc/n

d and V leave out the last row and column of the table, which the others imply.
"""

import math
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.blurred.blur import Blur, BlurredTerm
from fedchi2_flwr.releases.protections.blurred.blurred_sum import BlurFor, BlurredSummand
from fedchi2_flwr.releases.scope import Scope, Subtotal, split_by_lengths
from fedchi2_flwr.releases.summands.margins import MARGINALS, flat_marginals, layer_marginals
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.stats.mantel_haenszel import OddsTerms, spread
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom, expected_counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table

# How far each site blurs its terms. Together they move the statistic by up to about 0.2% or
# 0.001, and the odds ratio by at most 0.2%. The first two are proportions, and the last is in
# standard deviations.
_VARIANCE_NOISE = 8e-4
_ODDS_NOISE = 9e-4
_DEVIATION_NOISE = 3.5e-4

_DEVIATIONS = Template(
    "deviations",
    "the sum over sites of observed minus expected counts in each cell",
    brief="sums over the sites",
)
_COVARIANCES = Template(
    "covariances", "the sum over sites of their covariance matrices", brief="sums over the sites"
)
_ODDS = Template("odds", "the sums over sites of ad/n and bc/n", brief="sums over the sites")


class StrataSums(Decoded, frozen=True):
    """One table's sums over all strata."""

    rows: Counts
    columns: Counts
    # d and V.
    deviations: Reals
    covariance: Reals
    # Σ ad/n and Σ bc/n for a 2×2 table, and otherwise empty.
    odds: Reals
    # The most by which fixed point has moved any one of these numbers.
    rounding: float
    # The sums of `SiteOdds`, for a 2×2 table whose odds ratio is above 0.
    odds_terms: OddsTerms | None = None


class SiteStrata(BlurredSummand):
    """A site's marginals, and its terms of d and V."""

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(question.shape_of(table)) < 2 or question.is_stack(table):
            raise InputError("the stratified test takes tables of rows and columns")

    @override
    def check_levels(self, question: Question) -> None:
        for table in self.tables:
            check_size(question, table, limits.MAX_STRATIFIED_DOF)

    @override
    def permissions(self, question: Question) -> set[str]:
        # Strata that part all other sites' records would leave one site's sums alone.
        return {"subgroups"} if any(len(table) > 2 for table in self.tables) else set()

    @override
    def fewest_sites(self, question: Question) -> int:
        """Return enough sites for their marginals to outnumber the equations in V two to one."""
        needed = []
        for _, rows, columns in map(question.block, self.tables):
            equations = math.comb(rows, 2) * math.comb(columns, 2)
            unknowns_per_site = max(rows + columns - 1, 1)
            needed.append(math.ceil(2 * equations / unknowns_per_site))
        return max(needed)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        facts = [MARGINALS(), _DEVIATIONS(), _COVARIANCES()]
        if any(may_be_two_by_two(question, table) for table in self.tables):
            facts.append(_ODDS())
        return tuple(facts)

    @override
    def length(self, scope: Scope) -> int:
        return sum(map(_table_length, scope.blocks))

    @override
    def blurred_values(self, scope: Scope, site: SiteCounts, blur_for: BlurFor) -> Counts:
        parts = []
        for block, stack in zip(scope.blocks, site.stacks(self.tables), strict=True):
            terms = np.zeros(sum(_term_lengths(block)))
            for stratum in informative_strata(stack):
                terms += _stratum_terms(stratum, blur_for(stratum))
            parts.append(flat_marginals([stack.sum(axis=0, keepdims=True)]))
            parts.append(fixed_point(scope.clients).encode(terms))
        return np.concatenate(parts)

    @override
    def decode(self, total: Subtotal) -> list[StrataSums]:
        blocks = total.scope.blocks
        encoding = fixed_point(total.scope.clients)
        rounding = total.clients / 2**encoding.bits
        pieces = split_by_lengths(total.plain, list(map(_table_length, blocks)))
        tables = []
        for block, piece in zip(blocks, pieces, strict=True):
            marginals, terms = np.split(piece, [block.rows + block.columns])
            ((rows, columns),) = layer_marginals([block._replace(layers=1)], marginals)
            reals = encoding.decode(terms)
            deviations, triangle, odds = split_by_lengths(reals, _term_lengths(block))
            covariance = np.zeros((block.dof, block.dof))
            covariance[np.triu_indices(block.dof)] = triangle
            covariance += np.triu(covariance, 1).T
            tables.append(StrataSums(rows, columns, deviations, covariance, odds, rounding))
        return tables


def check_size(question: Question, table: Table, most_dof: int) -> None:
    """Refuse a stratified table with too many strata, or over `most_dof` degrees of freedom."""
    block = question.block(table)
    if block.dof > most_dof or block.layers > limits.MAX_STRATA:
        raise InputError(
            f"this stratified test takes at most {most_dof:,} degrees of freedom and "
            f"{limits.MAX_STRATA:,} strata; merge some levels"
        )


def may_be_two_by_two(question: Question, table: Table) -> bool:
    """Say whether each side has two levels, or has levels that are still to be discovered."""
    return set(question.shape_of(table)[-2:]) <= {0, 2}


def informative_strata(stack: Counts) -> Iterator[Counts]:
    """Yield the strata with records in two rows and two columns. The others add nothing."""
    for stratum in stack:
        if degrees_of_freedom(stratum.sum(axis=1), stratum.sum(axis=0)):
            yield stratum


def fixed_point(clients: int) -> FixedPoint:
    """Return the encoding of the terms. None of them exceeds the site's number of records."""
    return FixedPoint.for_sum(limits.MAX_RECORDS_PER_STRATUM, clients)


def orientation(stratum: Counts) -> int:
    """Return the sign of ad - bc, which tells a 2×2 stratum from the one with its rows swapped."""
    (a, b), (c, d) = stratum.tolist()
    return int(a * d > b * c) - int(a * d < b * c)


def deviation_noise(stratum: Counts, variance: float, most: float, blur: Blur) -> float:
    """Draw the noise for a 2×2 stratum's first cell. Swapping the levels only mirrors it.

    Over three strata it adds up to at most `most` standard deviations of the cells' total. Over any
    number, that is three standard deviations of the noise.
    """
    return orientation(stratum) * most * math.sqrt(variance / 3) * float(blur.uniform(()))


def two_by_two_terms(stratum: Counts, blur: Blur) -> Reals:
    """Return the blurred d, V, ad/n and bc/n of the stratum [[a, b], [c, d]]."""
    rows = stratum.sum(axis=1)
    columns = stratum.sum(axis=0)
    n = int(stratum.sum())
    variance = np.atleast_1d((rows / n).prod() * columns.astype(float).prod() / (n - 1))
    variance = blur.in_proportion(variance, _VARIANCE_NOISE)

    deviation = (stratum - expected_counts(rows, columns))[0, :1]
    deviation += deviation_noise(
        stratum, variance[0], _DEVIATION_NOISE, blur.apart(BlurredTerm.DEVIATION)
    )

    # Earlier releases used the first of these draws at many sizes, so it must stay unused.
    _, heavier, lighter = blur.uniform((3,))
    # The draws go to the diagonals by weight, so that swapping the levels only swaps them.
    by_orientation = {1: (heavier, lighter), 0: (heavier, heavier), -1: (lighter, heavier)}
    noise = np.array(by_orientation[orientation(stratum)])
    diagonals = stratum[0] / n * stratum[1, ::-1] * (1 + _ODDS_NOISE * noise)
    return np.concatenate([deviation, variance, diagonals])


def _stratum_terms(stratum: Counts, blur: Blur) -> Reals:
    """Return a stratum's blurred terms. Empty levels change their places, and not their noise."""
    if stratum.shape == (2, 2):
        return two_by_two_terms(stratum, blur)
    filled = np.ix_(stratum.any(axis=1), stratum.any(axis=0))
    if stratum[filled].shape != (2, 2):
        return _general_terms(stratum, blur)
    deviation, variance, _, _ = two_by_two_terms(stratum[filled], blur)
    signs = np.zeros(stratum.shape)
    signs[filled] = [[1, -1], [-1, 1]]
    free_signs = signs[:-1, :-1].ravel()
    covariance = variance * np.outer(free_signs, free_signs)
    return np.append(deviation * free_signs, covariance[np.triu_indices(len(covariance))])


def _general_terms(stratum: Counts, blur: Blur) -> Reals:
    """Return the blurred d and upper triangle of V, for a stratum that fills more than 2×2.

    V is n² / (n - 1) times the Kronecker product of two multinomial covariances, with the row
    shares p and the column shares q. Those are blurred, and not the entries of V, so that a
    contrast without variance keeps none.
    """
    rows = stratum.sum(axis=1)
    columns = stratum.sum(axis=0)
    n = int(stratum.sum())
    row_noise, column_noise, cell_noise = blur.for_table(stratum)
    # An entry of V has five blurred factors: two of p, two of q, and the size.
    p = rows * (1 + row_noise * _VARIANCE_NOISE / 5)
    q = columns * (1 + column_noise * _VARIANCE_NOISE / 5)
    p = p / p.sum()
    q = q / q.sum()
    size = blur.in_proportion(np.array(n * n / (n - 1)), _VARIANCE_NOISE / 5)
    covariance = np.kron(spread(p), spread(q)) * size

    # The noise of d has a covariance in proportion to V, and _DEVIATION_NOISE is five of its
    # standard deviations. A uniform draw has a variance of 1/3.
    scale = _DEVIATION_NOISE / 5 * np.sqrt(3 * size)
    noise = _multinomial_root(p) @ cell_noise @ _multinomial_root(q).T * scale
    deviations = (stratum - expected_counts(rows, columns) + noise)[:-1, :-1]
    return np.append(deviations, covariance[np.triu_indices(len(covariance))])


def _multinomial_root(shares: Reals) -> Reals:
    """Return a matrix R for which R Rᵀ is diag(shares) - shares sharesᵀ."""
    root: Reals = np.diag(np.sqrt(shares)) - np.outer(shares, np.sqrt(shares))
    return root


def _term_lengths(block: Block) -> tuple[int, int, int]:
    """Return how many numbers d, the triangle of V, and the odds have."""
    dof = block.dof
    return dof, dof * (dof + 1) // 2, 2 if dof == 1 else 0


def _table_length(block: Block) -> int:
    return block.rows + block.columns + sum(_term_lengths(block))
