"""Pearson's statistic of independence, from cells that stay sealed.

For cells v with row totals r and column totals c, χ² = N (Σ v² / (r c) - 1). The marginals are
opened, so the keepers can weight each square by 2^bits / (r c), rounded to a whole number.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.sealed.sealed_sum import STATISTIC, SealedSummand
from fedchi2_flwr.releases.protections.suppressed.merged_rows import (
    MERGED_STATISTIC,
    RowMerge,
    keeps_cells_hidden,
    merged_marginals,
    on_merged_rows,
)
from fedchi2_flwr.releases.protections.suppressed.row_suppression import Opening
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import (
    WITHHELD_ROWS,
    SuppressibleStatistic,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal, SuppressedBlock, split_by_lengths
from fedchi2_flwr.releases.summands.implied_counts import Packing
from fedchi2_flwr.releases.summands.margins import MARGINALS, Margins, table_marginals
from fedchi2_flwr.secagg import fixedpoint, squaring, wide
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Question, SiteCounts

_MERGED_MARGINALS = Template(
    "merged-marginals", "the pooled marginals with those rows merged", brief="the marginals"
)


class PearsonValues(Decoded, frozen=True):
    """One table's marginals and statistic, each with one entry for every layer."""

    rows: Counts
    columns: Counts
    statistics: Sequence[float]
    # Each statistic is rounded, by at most half of this.
    resolution: float


class MergedPearsonValues(Decoded, frozen=True):
    """The same for a table whose withheld rows are empty, and are summed in one more last row."""

    merged: PearsonValues
    # Layers × rows.
    withheld: Bits
    # For each layer, whether enough is left for a statistic. If not, its statistic means nothing.
    has_statistic: Bits


class PearsonStatistic(SealedSummand, SuppressibleStatistic):
    """The marginals of each table in the open, and its cells under seal."""

    opening: ClassVar[Opening] = "marginals"

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return MARGINALS(), STATISTIC(resolution=self.resolution)

    @override
    def layout(self, scope: Scope) -> Layout:
        packings = _packings(scope)
        return Layout(
            plain=sum(packing.plain_length for packing in packings),
            sealed=sum(packing.sealed_length for packing in packings),
        )

    @override
    def vectors(self, scope: Scope, site: SiteCounts) -> Vectors:
        tables = list(zip(_packings(scope), site.stacks(self.tables), strict=True))
        marginals = [packing.sent_marginals(stack) for packing, stack in tables]
        cells = [packing.sent_cells(stack) for packing, stack in tables]
        return Vectors.of(np.concatenate(marginals), np.concatenate(cells, axis=None))

    @override
    def form(self, scope: Scope, plain: Counts) -> squaring.Form:
        marginals = _pooled_marginals(scope, plain)
        form = _form(marginals, self.resolution)
        packings = _packings(scope)
        if not any(packing.omits_cells for packing in packings):
            return form
        constants = [
            packing.constant_part(rows, columns)
            for packing, (rows, columns) in zip(packings, marginals, strict=True)
        ]
        return replace(
            form,
            length=sum(packing.sealed_length for packing in packings),
            prepare=partial(_linear_parts, packings),
            constant=wide.from_signed(np.concatenate(constants, axis=None)),
        )

    @override
    def decode(self, total: Subtotal) -> list[PearsonValues]:
        marginals = _pooled_marginals(total.scope, total.plain)
        statistics = total.scope.by_table(_statistics(marginals, total.squares, self.resolution))
        return [
            PearsonValues(rows, columns, own, self.resolution)
            for (rows, columns), own in zip(marginals, statistics, strict=True)
        ]

    @override
    def reveals_suppressed(self, question: Question, min_cell: int) -> tuple[Notice, ...]:
        return (
            WITHHELD_ROWS(largest=min_cell - 1),
            _MERGED_MARGINALS(),
            MERGED_STATISTIC(resolution=self.resolution),
        )

    @override
    def form_suppressed(self, scope: Scope) -> squaring.Form:
        merges = [
            RowMerge(block, opened.withheld, _has_statistic(opened))
            for block, opened in zip(scope.blocks, scope.suppressed, strict=True)
        ]
        return on_merged_rows(_form(_tested_marginals(scope), self.resolution), merges)

    @override
    def decode_suppressed(self, total: Subtotal) -> list[MergedPearsonValues]:
        scope = total.scope
        statistics = _statistics(_tested_marginals(scope), total.squares, self.resolution)
        tables = []
        for opened, own in zip(scope.suppressed, scope.by_table(statistics), strict=True):
            rows, columns = merged_marginals(opened)
            merged = PearsonValues(rows, columns, own, self.resolution)
            tables.append(MergedPearsonValues(merged, opened.withheld, _has_statistic(opened)))
        return tables


def _packings(scope: Scope) -> list[Packing]:
    packings = []
    for table, block in zip(scope.tables, scope.blocks, strict=True):
        # The layers of a table of named variables are terms, which all count the same records.
        counts_same_records = bool(table) or scope.question.same_totals
        packings.append(Packing(block, same_totals=block.layers > 1 and counts_same_records))
    return packings


def _pooled_marginals(scope: Scope, plain: Counts) -> list[Margins]:
    packings = _packings(scope)
    if any(packing.same_totals for packing in packings):
        pieces = split_by_lengths(plain, [packing.plain_length for packing in packings])
        plain = np.concatenate(list(map(Packing.all_marginals, packings, pieces)))
    return table_marginals(scope.blocks, plain)


def _linear_parts(packings: Sequence[Packing], sent: Words) -> Words:
    pieces = split_by_lengths(sent, [packing.sealed_length for packing in packings])
    return np.hstack(list(map(Packing.linear_part, packings, pieces)))


def _has_statistic(opened: SuppressedBlock) -> Bits:
    rows, columns = merged_marginals(opened)
    has_two_rows = (rows > 0).sum(axis=1) > 1
    has_two_columns = (columns > 0).sum(axis=1) > 1
    return np.asarray(has_two_rows & has_two_columns & keeps_cells_hidden(opened))


def _tested_marginals(scope: Scope) -> list[Margins]:
    """Return the merged marginals, as if each layer that gets no statistic were empty."""
    marginals = []
    for opened in scope.suppressed:
        rows, columns = merged_marginals(opened)
        is_tested = _has_statistic(opened)[:, None]
        marginals.append((rows * is_tested, columns * is_tested))
    return marginals


def _form(marginals: Sequence[Margins], resolution: float) -> squaring.Form:
    """Return the form that opens one weighted sum of squares for each layer of each table."""
    weights = []
    units = []
    sizes: list[int] = []
    points: list[int] = []
    for rows, columns in _joined_by_shape(marginals):
        bits = _weight_bits(rows, columns)
        # What 1 in the opened sum is worth in χ².
        unit = np.ldexp(np.maximum(rows.sum(axis=1), 1.0), -bits)
        if (_rounding_error(rows, columns) * unit > resolution / 10).any():
            raise InputError(
                f"there are too many records for method 'exact' at resolution {resolution:g}; "
                "choose a coarser resolution, or method 'sketch'"
            )
        units.append(unit)
        points += [bits] * len(rows)
        weights.append(_weights(rows, columns, bits))
        sizes += [rows.shape[1] * columns.shape[1]] * len(rows)
    joined = weights[0] if len(weights) == 1 else np.concatenate(weights, axis=1)
    return squaring.Form(
        weights=joined[:, None, :],
        starts=np.cumsum([0, *sizes[:-1]]),
        step_bits=squaring.step_bits(resolution / np.concatenate(units)),
        point_bits=np.array(points),
    )


def _statistics(
    marginals: Sequence[Margins], squares: NDArray[Any], resolution: float
) -> list[float]:
    """Turn the opened sums of squares into χ², for each layer of each table."""
    joined = _joined_by_shape(marginals)
    pieces = split_by_lengths(squares, [len(rows) for rows, _ in joined])
    statistics: list[float] = []
    for (rows, columns), piece in zip(joined, pieces, strict=True):
        one = 1 << _weight_bits(rows, columns)
        records = rows.sum(axis=1)
        values = records * ((piece - one) / one).astype(float)
        shorter_side = min(rows.shape[1], columns.shape[1])
        largest = records * (shorter_side - 1.0) * (1 + 1e-12)
        if ((values < -resolution) | (values > largest + resolution)).any():
            raise MessageError("the keepers opened a value that no table can have")
        statistics += squaring.zero_if_near(values, resolution).tolist()
    return statistics


def _rounding_error(rows: Counts, columns: Counts) -> NDArray[np.float64]:
    """Bound what the rounding of the weights does to each layer's sum of squares."""
    # Each weight is off by at most a half, and Σ v² is at most either side's Σ total².
    by_rows = np.square(rows, dtype=float).sum(axis=1)
    by_columns = np.square(columns, dtype=float).sum(axis=1)
    return np.asarray(np.minimum(by_rows, by_columns) / 2)


def _weight_bits(rows: Counts, columns: Counts) -> int:
    # Σ v² / (r c) is 1 + χ²/N, which is at most the shorter side of the table.
    return fixedpoint.weight_bits(min(rows.shape[1], columns.shape[1]))


def _weights(rows: Counts, columns: Counts, bits: int) -> Words:
    """Return 2^bits / (r c), rounded, for every cell. Cells of an empty level hold nothing."""
    # Dividing by r and then by c rounds down as dividing by r c does. One more bit is carried, so
    # that halving at the end rounds to the nearest.
    over_rows = wide.from_integers((2 << bits) // np.maximum(rows, 1).ravel().astype(object))
    divisors = np.maximum(columns, 1).astype(np.uint64)
    layer_of_row = np.arange(rows.size) // rows.shape[1]
    weights = np.empty((2, rows.size, columns.shape[1]), np.uint64)
    # A few rows at a time stay in the processor's cache.
    step = max(wide.BLOCK // columns.shape[1], 1)
    for start in range(0, rows.size, step):
        some_rows = slice(start, start + step)
        doubled = wide.divide(over_rows[:, some_rows, None], divisors[layer_of_row[some_rows]])
        weights[:, some_rows] = wide.halved_up(doubled)
    return weights.reshape(2, -1)


def _joined_by_shape(marginals: Sequence[Margins]) -> list[Margins]:
    """Stack neighbouring tables of one shape, so that hundreds cost the NumPy calls of one."""
    joined = []
    for _, run in groupby(marginals, lambda pair: (pair[0].shape[1], pair[1].shape[1])):
        rows, columns = zip(*run, strict=True)
        joined.append((np.vstack(rows), np.vstack(columns)))
    return joined
