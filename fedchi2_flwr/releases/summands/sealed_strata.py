"""The Cochran–Mantel–Haenszel statistic for strata given by columns, under seal.

Each stratum's marginals are opened. They fix the expected counts and their covariance, so the
statistic is ‖W v‖² for the cells v summed over the strata, and a public whitening matrix W. The
keepers multiply the sealed v by W, rounded to whole numbers, and open the sum of the squares.

Under `min_cell`, sites upload every stratum's cells, so that each can be checked. Merging rows in
some strata would test other contrasts, so a table with any withheld row gets no statistic.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.sealed.sealed_sum import STATISTIC, SealedSummand
from fedchi2_flwr.releases.protections.suppressed.merged_rows import (
    keeps_cells_hidden,
    merged_marginals,
)
from fedchi2_flwr.releases.protections.suppressed.row_suppression import Opening
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import (
    WITHHELD_ROWS,
    SuppressibleStatistic,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal, SuppressedBlock, split_by_lengths
from fedchi2_flwr.releases.summands.margins import (
    Margins,
    flat_marginals,
    marginals_size,
    table_marginals,
)
from fedchi2_flwr.releases.summands.site_strata import check_size
from fedchi2_flwr.secagg import fixedpoint, squaring, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats import mantel_haenszel
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table

_STRATA_MARGINALS = Template(
    "strata-marginals",
    "each stratum's marginals, and so each column's table against the strata",
    brief="each stratum's marginals",
)


class CmhValues(Decoded, frozen=True):
    """One stratified table's statistic, and its marginals with one line for each stratum."""

    rows: Counts
    columns: Counts
    statistic: float
    # The number of contrasts that vary within some stratum.
    dof: int
    # The statistic is rounded, by at most half of this.
    resolution: float
    # Whether suppression left no statistic. The marginals are then all zero.
    is_withheld: bool


class CmhStatistic(SealedSummand, SuppressibleStatistic):
    """Each stratum's marginals in the open, and the cells, summed over the strata, under seal."""

    opening: ClassVar[Opening] = "marginals"

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(table) < 3:
            raise InputError("a stratified table has at least three variables")

    @override
    def check_levels(self, question: Question) -> None:
        work = 0
        for table in self.tables:
            check_size(question, table, limits.MAX_SEALED_STRATIFIED_DOF)
            block = question.block(table)
            # W takes a covariance matrix for each stratum, and one factorisation.
            work += block.dof**2 * (block.layers + block.dof)
        if work > limits.MAX_SEALED_STRATIFIED_WORK:
            raise InputError(
                "the tables have too many levels and strata to stay sealed; merge some"
            )

    @override
    def permissions(self, question: Question) -> set[str]:
        return {"subgroups"}

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return _STRATA_MARGINALS(), STATISTIC(resolution=self.resolution)

    @override
    def layout(self, scope: Scope) -> Layout:
        cells = sum(block.rows * block.columns for block in scope.blocks)
        return Layout(plain=marginals_size(scope.blocks), sealed=cells)

    @override
    def vectors(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks = site.stacks(self.tables)
        over_strata = np.concatenate([stack.sum(axis=0) for stack in stacks], axis=None)
        return Vectors.of(flat_marginals(stacks), over_strata)

    @override
    def form(self, scope: Scope, plain: Counts) -> squaring.Form:
        sealed_blocks = [block._replace(layers=1) for block in scope.blocks]
        return _form(table_marginals(scope.blocks, plain), sealed_blocks, self.resolution)

    @override
    def decode(self, total: Subtotal) -> list[CmhValues]:
        marginals = table_marginals(total.scope.blocks, total.plain)
        return [
            self._values(margins, square, is_withheld=False)
            for margins, square in zip(marginals, total.squares, strict=True)
        ]

    @override
    def reveals_suppressed(self, question: Question, min_cell: int) -> tuple[Notice, ...]:
        return WITHHELD_ROWS(largest=min_cell - 1), *self.reveals(question)

    @override
    def form_suppressed(self, scope: Scope) -> squaring.Form:
        marginals = [_tested_marginals(opened) for opened in scope.suppressed]
        return _form(marginals, scope.blocks, self.resolution)

    @override
    def decode_suppressed(self, total: Subtotal) -> list[CmhValues]:
        return [
            self._values(_tested_marginals(opened), square, is_withheld=not _is_testable(opened))
            for opened, square in zip(total.scope.suppressed, total.squares, strict=True)
        ]

    def _values(self, margins: Margins, square: int, is_withheld: bool) -> CmhValues:
        statistic = square / 4 ** _matrix_bits(margins)
        if not -self.resolution <= statistic <= _largest_statistic(margins) + self.resolution:
            raise MessageError("the keepers opened a value that no table can have")
        rows, columns = margins
        dof = len(mantel_haenszel.whitening(rows, columns))
        statistic = float(squaring.zero_if_near(statistic, self.resolution))
        return CmhValues(rows, columns, statistic, dof, self.resolution, is_withheld)


def _is_testable(opened: SuppressedBlock) -> bool:
    return not opened.withheld.any() and bool(keeps_cells_hidden(opened).all())


def _tested_marginals(opened: SuppressedBlock) -> Margins:
    """Return the marginals without the merged row. A table without a statistic gets zeros.

    Its W is then zero too, so the keepers open zero.
    """
    rows, columns = merged_marginals(opened)
    if _is_testable(opened):
        return rows[:, :-1], columns
    return np.zeros_like(rows[:, :-1]), np.zeros_like(columns)


def _form(
    marginals: Sequence[Margins], blocks: Sequence[Block], resolution: float
) -> squaring.Form:
    """Return the form that opens ‖W v‖² for each table. `blocks` are the sealed values' shapes."""
    matrices = [_whole_matrix(margins, resolution) for margins in marginals]
    sizes = [matrix.shape[1] for matrix in matrices]
    square_bits = [2 * _matrix_bits(margins) for margins in marginals]
    return squaring.Form(
        weights=wide.from_signed(np.ones((1, sum(sizes)), np.int64)),
        starts=np.cumsum([0, *sizes[:-1]]),
        step_bits=squaring.step_bits(np.ldexp(resolution, square_bits)),
        point_bits=np.array(square_bits),
        length=sum(block.cells for block in blocks),
        prepare=partial(_whitened, matrices, blocks),
    )


def _whole_matrix(margins: Margins, resolution: float) -> Words:
    """Return W in units of 2^-bits, rounded to the nearest."""
    exact: NDArray[Any] = mantel_haenszel.whitening(*margins)
    bits = _matrix_bits(margins)
    records = int(margins[0].sum())
    # Each coefficient is off by at most a half. Its error must be small beside the resolution.
    error = records / 2 * (len(exact) ** 0.5) / 2**bits
    if error * (2 * _largest_statistic(margins) ** 0.5 + error) > resolution / 10:
        raise InputError(
            f"there are too many records for sealed strata at resolution {resolution:g}; choose a "
            "coarser resolution, or method 'table'"
        )
    if not len(exact):
        # A form cannot have an empty segment.
        exact = np.zeros((1, exact.shape[1]), object)
    doubled = exact >> (mantel_haenszel.EXACT_BITS - bits - 1)
    return wide.from_integers((doubled + 1) >> 1)


def _whitened(matrices: Sequence[Words], blocks: Sequence[Block], values: Words) -> Words:
    """Sum each table's sealed cells over its strata, and multiply them by its W, modulo 2^128."""
    pieces = split_by_lengths(values, [block.cells for block in blocks])
    one_segment = np.zeros(1, np.int64)
    products = []
    for matrix, block, piece in zip(matrices, blocks, pieces, strict=True):
        strata_last = piece.reshape(2, block.layers, -1).swapaxes(1, 2)
        cells = wide.segment_sums(strata_last, one_segment).swapaxes(1, 2)
        products.append(wide.segment_sums(wide.multiply(matrix, cells), one_segment))
    return np.hstack(products).reshape(2, -1)


def _largest_statistic(margins: Margins) -> int:
    """Bound the statistic, which is at most the sum of the strata's own."""
    rows, columns = margins
    return max(int(rows.sum()), 1) * int(min(rows.shape[1], columns.shape[1]))


def _matrix_bits(margins: Margins) -> int:
    # W is squared, so it gets half of the bits that a weight could have.
    return fixedpoint.weight_bits(8 * _largest_statistic(margins)) // 2
