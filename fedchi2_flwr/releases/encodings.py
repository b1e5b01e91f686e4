"""Methods "sketch" and "paper": each client encodes its table under the pooled marginals."""

import math
import secrets
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.base import MARGINALS, Kind, Opened, Release, Scope
from fedchi2_flwr.releases.cells import Marginals
from fedchi2_flwr.releases.packing import (
    flat_marginals,
    layer_marginals,
    marginals_size,
)
from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats import stable
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom
from fedchi2_flwr.study.common import Resolution, Seed
from fedchi2_flwr.study.question import Question, SiteCounts

KnownMarginals = tuple[tuple[int, ...], tuple[int, ...]]

_FINISHERS_RECORDS = Template("finishers-records", "the finishers' record count")
_SQUARED_NORM = Template("squared-norm", "the squared norm of the pooled sketch")
_SKETCH = Template("sketch", "the pooled sketch, which is {size} linear equations in the cells")
STALE_MARGINALS = (
    "the sites' counts do not add up to the marginals: either the known marginals are wrong, or "
    "a site's data changed between the rounds"
)
# The narrowest noise of five masks is within ±5.
_ABOVE_NOISE = 16


class Encoding(Release, frozen=True, kw_only=True):
    """`marginals` are those that the analyst claims to know. Without them there is a prelude."""

    kind: ClassVar[Kind] = Kind.SKETCH

    size: Annotated[int, Meta(ge=1, le=limits.MAX_ENCODING_SIZE)]
    seed: Seed
    marginals: KnownMarginals | None = None

    def __post_init__(self) -> None:
        check_marginals(self.marginals)

    @property
    def prelude(self) -> Release | None:
        return None if self.marginals else Marginals(tables=self.tables, purpose=self.method)

    def settled(self, question: Question) -> Release:
        block = question.block(self.tables[0])
        if self.marginals and (len(self.tables), *block) != (1, 1, *map(len, self.marginals)):
            raise InputError(
                f"known marginals need one table, with {block.rows} row totals and "
                f"{block.columns} column totals"
            )
        return self

    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return (MARGINALS(),) if self.marginals else super().tells_sites(question)

    def table_marginals(self, scope: Scope) -> list[tuple[Counts, Counts]]:
        return layer_marginals(scope.blocks, self._flat_marginals(scope))

    def _flat_marginals(self, scope: Scope) -> Counts:
        return np.concatenate(self.marginals) if self.marginals else scope.earlier

    def _local_tables(
        self, scope: Scope, stacks: list[Counts]
    ) -> list[tuple[Counts | None, Counts, Counts]]:
        """Pair tables with marginals, without empty levels. None is a table that exceeds them."""
        tables = (table for stack in stacks for table in stack)
        paired: list[tuple[Counts | None, Counts, Counts]] = []
        for table, (rows, columns) in zip(tables, self.table_marginals(scope), strict=True):
            fits = (table.sum(axis=1) <= rows).all() and (table.sum(axis=0) <= columns).all()
            full = rows.all() and columns.all()
            kept = table if full else table[np.ix_(rows > 0, columns > 0)]
            paired.append((kept if fits else None, rows[rows > 0], columns[columns > 0]))
        return paired


class SealedSketch(Encoding, frozen=True, kw_only=True):
    """The server learns, per table, the finishers' record count and the sketch's squared norm.

    With known marginals, the sum also holds the number of finishers and, under seal, how far the
    true marginals are from the announced ones. The keepers open that distance only if nobody left,
    since it would otherwise describe those who did.
    """

    method: ClassVar[str] = "sketch"

    resolution: Resolution

    @property
    def precision(self) -> float:
        return self.resolution

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return _FINISHERS_RECORDS(), _SQUARED_NORM()

    def sizes(self, scope: Scope) -> list[int]:
        """A table without degrees of freedom sends one zero, so that no segment is empty."""
        return [max(min(self.size, degrees_of_freedom(*m)), 1) for m in self.table_marginals(scope)]

    def layout(self, scope: Scope) -> Layout:
        extra = marginals_size(scope.blocks) if self.marginals else 0
        return Layout(scope.layers + bool(self.marginals), sum(self.sizes(scope)) + extra)

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks, records, parts = site.stacks(self.tables), [], []
        for (table, rows, columns), size in zip(
            self._local_tables(scope, stacks), self.sizes(scope), strict=True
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
                parts.append(self._fixed_point(scope, rows, columns).encode(values))
        if self.marginals:
            records.append(1)
            parts.append(scope.clients * flat_marginals(stacks) - self._flat_marginals(scope))
        return Vectors.of(np.array(records), np.concatenate(parts))

    def form(self, scope: Scope, plain: Counts) -> sealing.Form:
        marginals, sizes, records = (
            self.table_marginals(scope),
            self.sizes(scope),
            self.records(scope, plain),
        )
        if any(not 0 <= n <= rows.sum() for n, (rows, _) in zip(records, marginals, strict=True)):
            raise InputError(STALE_MARGINALS)
        # The resolution applies to the estimate, which is dof / size times the tested value.
        dofs = np.array([max(degrees_of_freedom(*m), 1) for m in marginals])
        noise = sealing.noise_bits(
            self.resolution * np.array(sizes) / dofs / self._units(scope, records)
        )
        weights = np.ones((1, self.layout(scope).sealed), np.int64)
        if self.marginals:
            weights[:, sum(sizes) :] = _ABOVE_NOISE * (plain[-1] == scope.clients)
            sizes, noise = [*sizes, 0], np.append(noise, 1)
        return sealing.Form(wide.from_signed(weights), np.cumsum([0, *sizes[:-1]]), noise)

    def records(self, scope: Scope, plain: Counts) -> Counts:
        return plain[: scope.layers]

    def tested_values(self, opened: Opened) -> Reals:
        """Return T = ‖e‖² / N' for each table."""
        scope = opened.scope
        if self.marginals and abs(opened.squares[-1]) >= _ABOVE_NOISE // 2:
            raise InputError(STALE_MARGINALS)
        squares = opened.squares[: scope.layers].astype(float)
        values: Reals = squares * self._units(scope, self.records(scope, opened.plain))
        largest = np.array([_norm(*m) ** 2 for m in self.table_marginals(scope)])
        if ((values < -self.resolution) | (values > largest + self.resolution)).any():
            raise MessageError("the keepers opened a value that no table can have")
        return np.maximum(values, 0)

    def _units(self, scope: Scope, records: Counts) -> Reals:
        bits = np.array([self._fixed_point(scope, *m).bits for m in self.table_marginals(scope)])
        units: Reals = np.ldexp(1 / np.maximum(records, 1), -2 * bits)
        return units

    def _fixed_point(self, scope: Scope, rows: Counts, columns: Counts) -> FixedPoint:
        return FixedPoint.for_squared_norm(_norm(rows, columns), scope.clients)


class StableSketch(Encoding, frozen=True, kw_only=True):
    """Algorithm 2 as printed. The server learns the sketch itself."""

    method: ClassVar[str] = "paper"

    def settled(self, question: Question) -> Release:
        cells = sum(question.block(table).cells for table in self.tables)
        if self.size * cells > limits.MAX_DENSE_ENTRIES:
            raise InputError(
                f"method 'paper' is limited to {limits.MAX_DENSE_ENTRIES:,} for encoding_size "
                "times cells; lower encoding_size, or use method 'sketch'"
            )
        return super().settled(question)

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return (_SKETCH(size=self.size),)

    def layout(self, scope: Scope) -> Layout:
        return Layout(scope.layers * self.size)

    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        parts = []
        for table, rows, columns in self._local_tables(scope, site.stacks(self.tables)):
            if table is None:
                raise SiteError(STALE_MARGINALS)
            encoding = np.zeros(self.size)
            if degrees_of_freedom(rows, columns):
                vector = stable.local_vector(table, rows, columns, scope.clients)
                encoding = stable.encode(vector, self.size, self.seed)
            parts.append(self._fixed_point(scope, rows, columns).encode(encoding))
        return Vectors.of(np.concatenate(parts))

    def encodings(self, opened: Opened) -> list[Reals]:
        scope, sums = opened.scope, opened.plain.reshape(-1, self.size)
        pairs = zip(self.table_marginals(scope), sums, strict=True)
        return [self._fixed_point(scope, *marginals).decode(values) for marginals, values in pairs]

    def _fixed_point(self, scope: Scope, rows: Counts, columns: Counts) -> FixedPoint:
        # By Cauchy-Schwarz, with ‖u_i‖ at most (norm + N) / sqrt(N).
        cells = max(int(np.count_nonzero(rows)) * int(np.count_nonzero(columns)), 1)
        length = 2 * _norm(rows, columns) / math.sqrt(max(rows.sum(), 1))
        return FixedPoint.for_sum(stable.LARGEST_ENTRY * math.sqrt(cells) * length, scope.clients)


def check_marginals(marginals: KnownMarginals | None) -> None:
    if marginals:
        rows, columns = marginals
        if min((*rows, *columns), default=-1) < 0 or not 0 < sum(rows) == sum(columns) < 2**60:
            raise InputError("marginals must be row and column counts with the same total")


def _norm(rows: Counts, columns: Counts) -> float:
    """Bound the length of v / sqrt(p q) for any v within the marginals, with room for rounding."""
    shorter = min(int(np.count_nonzero(rows)), int(np.count_nonzero(columns)))
    return 1 + float(rows.sum()) * math.sqrt(shorter)
