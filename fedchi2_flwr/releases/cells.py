"""Releases that add up counts: the marginals, the cells, and the cells under seal."""

from typing import ClassVar

import numpy as np

from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.base import MARGINALS, STATISTIC, Kind, Opened, Release, Scope
from fedchi2_flwr.releases.packing import flat_marginals, marginals_size, split_marginals
from fedchi2_flwr.secagg import fixedpoint, sealing, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.common import Resolution
from fedchi2_flwr.study.question import Block, Question, SiteCounts

_TABLE = Template("table", "the whole pooled table")


class Marginals(Release, frozen=True, kw_only=True):
    """The prelude of "sketch" and "paper". The server learns the pooled marginals."""

    kind: ClassVar[Kind] = Kind.MARGINALS

    purpose: str

    def counts_as(self, question: Question) -> str:
        return self.purpose

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return (MARGINALS(),)

    def layout(self, scope: Scope) -> Layout:
        return Layout(marginals_size(scope.blocks))

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        return Vectors.of(flat_marginals(site.stacks(self.tables)))


class Cells(Release, frozen=True, kw_only=True):
    """The server learns the pooled tables."""

    kind: ClassVar[Kind] = Kind.TABLE
    method: ClassVar[str] = "table"

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return (_TABLE(),)

    def layout(self, scope: Scope) -> Layout:
        return Layout(scope.cells)

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        return Vectors.of(np.concatenate(site.stacks(self.tables), axis=None))


class SealedCells(Release, frozen=True, kw_only=True):
    """The server learns each table's marginals and χ² = N (Σ w v² - 1), with w = 1 / (r c)."""

    kind: ClassVar[Kind] = Kind.SEALED_STATISTIC
    method: ClassVar[str] = "exact"

    resolution: Resolution

    @property
    def precision(self) -> float:
        return self.resolution

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return MARGINALS(), STATISTIC(resolution=self.resolution)

    def layout(self, scope: Scope) -> Layout:
        return Layout(marginals_size(scope.blocks), scope.cells)

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks = site.stacks(self.tables)
        return Vectors.of(flat_marginals(stacks), np.concatenate(stacks, axis=None))

    def form(self, scope: Scope, plain: Counts) -> sealing.Form:
        weights, sizes, units = [], [], []
        marginals = split_marginals(scope.blocks, plain)
        for block, (rows, columns) in zip(scope.blocks, marginals, strict=True):
            unit = np.ldexp(np.maximum(rows.sum(axis=1), 1.0), -_weight_bits(block))
            self._check_rounding(rows, columns, unit)
            weights.append(_weights(rows, columns, _weight_bits(block)))
            sizes += [block.rows * block.columns] * block.layers
            units.append(unit)
        return sealing.Form(
            np.concatenate(weights, axis=1)[:, None, :],
            np.cumsum([0, *sizes[:-1]]),
            sealing.noise_bits(self.resolution / np.concatenate(units)),
        )

    def statistics(self, opened: Opened) -> Reals:
        statistics, start = [], 0
        marginals = split_marginals(opened.scope.blocks, opened.plain)
        for block, (rows, _) in zip(opened.scope.blocks, marginals, strict=True):
            one, n = 1 << _weight_bits(block), rows.sum(axis=1)
            values = n * ((opened.squares[start : start + block.layers] - one) / one).astype(float)
            largest = n * (min(block.rows, block.columns) - 1.0) * (1 + 1e-12)
            if ((values < -self.resolution) | (values > largest + self.resolution)).any():
                raise MessageError("the keepers opened a value that no table can have")
            statistics.append(np.maximum(values, 0))
            start += block.layers
        return np.concatenate(statistics)

    def _check_rounding(self, rows: Counts, columns: Counts, unit: Reals) -> None:
        # Each weight is off by at most a half, and Σ v² is at most either side's Σ total².
        squares = np.minimum(
            *(np.square(side, dtype=float).sum(axis=1) for side in (rows, columns))
        )
        if (squares / 2 * unit > self.resolution / 10).any():
            raise InputError(
                f"there are too many records for method 'exact' at resolution {self.resolution:g}; "
                "choose a coarser resolution, or method 'sketch'"
            )


def _weight_bits(block: Block) -> int:
    # Σ v² / (r c) is 1 + χ²/N, which is at most the shorter side of the table.
    return fixedpoint.weight_bits(min(block.rows, block.columns))


def _weights(rows: Counts, columns: Counts, bits: int) -> wide.Words:
    """Return 2^bits / (r c), rounded, for every cell. Cells of an empty level hold nothing."""
    # Python integers are slow, so tables that share their marginals share the work.
    distinct, inverse = np.unique(np.hstack([rows, columns]), axis=0, return_inverse=True)
    r, c = np.hsplit(np.maximum(distinct, 1).astype(object), [rows.shape[1]])
    products = r[:, :, None] * c[:, None, :]
    weights = wide.from_integers(((2 << bits) // products + 1) >> 1)
    return weights[:, inverse.reshape(-1)].reshape(2, -1)
