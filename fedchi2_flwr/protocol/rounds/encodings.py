"""Round 2 of "sketch" and "paper": each client encodes its table under the pooled marginals."""

import math
import secrets
from typing import Annotated

import numpy as np
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.protocol.question import Source, checked_tables
from fedchi2_flwr.protocol.rounds.base import (
    Request,
    Total,
    each_table,
    flat_marginals,
    marginals_size,
    split_marginals,
)
from fedchi2_flwr.protocol.study import Resolution, Seed
from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats import stable
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom

STALE_MARGINALS = (
    "the sites' counts do not add up to the marginals: either the known marginals are wrong, or "
    "a site's data changed between the rounds"
)
# The narrowest noise of five masks is within ±5.
_ABOVE_NOISE = 16


class _Encoding(Request, frozen=True, kw_only=True):
    marginals: bytes
    size: Annotated[int, Meta(ge=1, le=limits.MAX_ENCODING_SIZE)]
    seed: Seed
    clients: Annotated[int, Meta(ge=limits.MIN_CLIENTS, le=limits.MAX_CLIENTS)]

    def table_marginals(self) -> list[tuple[Counts, Counts]]:
        return each_table(split_marginals(self.question, np.frombuffer(self.marginals, "<i8")))

    def _local_tables(self, stacks: list[Counts]) -> list[tuple[Counts | None, Counts, Counts]]:
        """Pair tables with marginals, without empty levels. None is a table that exceeds them."""
        tables = (table for stack in stacks for table in stack)
        paired: list[tuple[Counts | None, Counts, Counts]] = []
        for table, (rows, columns) in zip(tables, self.table_marginals(), strict=True):
            fits = (table.sum(axis=1) <= rows).all() and (table.sum(axis=0) <= columns).all()
            full = rows.all() and columns.all()
            kept = table if full else table[np.ix_(rows > 0, columns > 0)]
            paired.append((kept if fits else None, rows[rows > 0], columns[columns > 0]))
        return paired


class SealedSketch(_Encoding, frozen=True):
    """The server learns, per table, the finishers' record count and the sketch's squared norm.

    With `verify`, the sum also holds the number of finishers and, under seal, how far the true
    marginals are from the announced ones. The keepers open that distance only if nobody left,
    since it would otherwise describe those who did.
    """

    resolution: Resolution
    verify: bool = False

    @property
    def method(self) -> str:
        return "sketch"

    @property
    def reveals(self) -> tuple[str, ...]:
        return "the finishers' record count", "the squared norm of the pooled sketch"

    def sizes(self) -> list[int]:
        """A table without degrees of freedom sends one zero, so that no segment is empty."""
        return [max(min(self.size, degrees_of_freedom(*m)), 1) for m in self.table_marginals()]

    def layout(self) -> Layout:
        extra = marginals_size(self.question) if self.verify else 0
        return Layout(self.question.tables + self.verify, sum(self.sizes()) + extra)

    def contribute(self, source: Source) -> Vectors:
        stacks, records, parts = checked_tables(source, self.question), [], []
        for (table, rows, columns), size in zip(
            self._local_tables(stacks), self.sizes(), strict=True
        ):
            if table is None:
                # An impossible count stops the run without showing which site is affected.
                records.append(int(rows.sum()) + 1 + secrets.randbits(41))
            else:
                records.append(int(table.sum()))
            if table is None or not degrees_of_freedom(rows, columns):
                parts.append(np.zeros(size, np.int64))
            else:
                values = sketch(table, rows, columns, self.size, self.seed)
                parts.append(self._fixed_point(rows, columns).encode(values))
        if self.verify:
            records.append(1)
            parts.append(
                self.clients * flat_marginals(stacks) - np.frombuffer(self.marginals, "<i8")
            )
        return Vectors.of(np.array(records), np.concatenate(parts))

    def form(self, plain: Counts) -> sealing.Form:
        marginals, sizes, records = self.table_marginals(), self.sizes(), self.records(plain)
        if any(not 0 <= n <= rows.sum() for n, (rows, _) in zip(records, marginals, strict=True)):
            raise InputError(STALE_MARGINALS)
        # The resolution applies to the estimate, which is dof / size times the tested value.
        dofs = np.array([max(degrees_of_freedom(*m), 1) for m in marginals])
        noise = sealing.noise_bits(self.resolution * np.array(sizes) / dofs / self._units(records))
        weights = np.ones((1, self.layout().sealed), np.int64)
        if self.verify:
            weights[:, sum(sizes) :] = _ABOVE_NOISE * (plain[-1] == self.clients)
            sizes, noise = [*sizes, 0], np.append(noise, 1)
        return sealing.Form(wide.from_signed(weights), np.cumsum([0, *sizes[:-1]]), noise)

    def records(self, plain: Counts) -> Counts:
        return plain[: self.question.tables]

    def tested_values(self, total: Total) -> Reals:
        """Return T = ‖e‖² / N' for each table."""
        if self.verify and abs(total.squares[-1]) >= _ABOVE_NOISE // 2:
            raise InputError(STALE_MARGINALS)
        squares = total.squares[: self.question.tables].astype(float)
        values: Reals = squares * self._units(self.records(total.plain))
        largest = np.array([_norm(*m) ** 2 for m in self.table_marginals()])
        if ((values < -self.resolution) | (values > largest + self.resolution)).any():
            raise MessageError("the keepers opened a value that no table can have")
        return np.maximum(values, 0)

    def _units(self, records: Counts) -> Reals:
        bits = np.array([self._fixed_point(*m).bits for m in self.table_marginals()])
        units: Reals = np.ldexp(1 / np.maximum(records, 1), -2 * bits)
        return units

    def _fixed_point(self, rows: Counts, columns: Counts) -> FixedPoint:
        return FixedPoint.for_squared_norm(_norm(rows, columns), self.clients)


class StableSketch(_Encoding, frozen=True):
    """Algorithm 2 as printed. The server learns the sketch itself."""

    def __post_init__(self) -> None:
        if self.size * self.question.cells > limits.MAX_DENSE_ENTRIES:
            raise InputError(
                f"method 'paper' is limited to {limits.MAX_DENSE_ENTRIES:,} for encoding_size "
                "times cells; lower encoding_size, or use method 'sketch'"
            )

    @property
    def method(self) -> str:
        return "paper"

    @property
    def reveals(self) -> tuple[str, ...]:
        return (f"the pooled sketch, which is {self.size} linear equations in the cells",)

    def layout(self) -> Layout:
        return Layout(self.question.tables * self.size)

    def contribute(self, source: Source) -> Vectors:
        parts = []
        for table, rows, columns in self._local_tables(checked_tables(source, self.question)):
            if table is None:
                raise SiteError(STALE_MARGINALS)
            encoding = np.zeros(self.size)
            if degrees_of_freedom(rows, columns):
                vector = stable.local_vector(table, rows, columns, self.clients)
                encoding = stable.encode(vector, self.size, self.seed)
            parts.append(self._fixed_point(rows, columns).encode(encoding))
        return Vectors.of(np.concatenate(parts))

    def encodings(self, total: Total) -> list[Reals]:
        sums = total.plain.reshape(-1, self.size)
        pairs = zip(self.table_marginals(), sums, strict=True)
        return [self._fixed_point(*marginals).decode(values) for marginals, values in pairs]

    def _fixed_point(self, rows: Counts, columns: Counts) -> FixedPoint:
        # By Cauchy-Schwarz, with ‖u_i‖ at most (norm + N) / sqrt(N).
        cells = max(int(np.count_nonzero(rows)) * int(np.count_nonzero(columns)), 1)
        length = 2 * _norm(rows, columns) / math.sqrt(max(rows.sum(), 1))
        return FixedPoint.for_sum(stable.LARGEST_ENTRY * math.sqrt(cells) * length, self.clients)


def _norm(rows: Counts, columns: Counts) -> float:
    """Bound the length of v / sqrt(p q) for any v within the marginals, with room for rounding."""
    shorter = min(int(np.count_nonzero(rows)), int(np.count_nonzero(columns)))
    return 1 + float(rows.sum()) * math.sqrt(shorter)
