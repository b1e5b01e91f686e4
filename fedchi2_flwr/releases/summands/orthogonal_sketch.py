"""Method "sketch": the squared norm of a short orthogonal sketch of each table, under seal.

Each site applies the linear map of `stats.sketch` to its own table, so the sketches add up to the
sketch e of the pooled table. With N′ the finishers' records, T = ‖e‖² / N′ is about χ² with as many
degrees of freedom as e has numbers. The server learns N′ and T, and not e.

A site sends, with one entry or stretch for each layer of each table::

    plain    records | with known marginals: a 1, which counts the finishers
    sealed   the values of `drift_sums` | sketches | with known marginals: `marginals_gate`

The keepers open, in this order, the sums of the drift, each ‖e‖², and the gate's verdict.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError, MessageError, RecordsError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.protections.sealed import marginals_gate
from fedchi2_flwr.releases.protections.sealed.sealed_sum import SealedSummand
from fedchi2_flwr.releases.scope import Scope, Subtotal, split_by_lengths
from fedchi2_flwr.releases.summands import drift_sums
from fedchi2_flwr.releases.summands.drift_sums import DriftSums
from fedchi2_flwr.releases.summands.margins import Margins, flat_marginals, marginals_size
from fedchi2_flwr.releases.summands.sketching import (
    STALE_MARGINALS,
    SketchSummand,
    largest_norm,
)
from fedchi2_flwr.secagg import squaring, wide
from fedchi2_flwr.secagg.fixedpoint import FixedPoint
from fedchi2_flwr.secagg.primitives import Use, derive
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.tables import Counts, Reals, degrees_of_freedom
from fedchi2_flwr.study.question import Question, SiteCounts, Table
from fedchi2_flwr.study.study_wide import DEFAULT_RESOLUTION, STANDARD_SEED

_FINISHERS_RECORDS = Template("finishers-records", "the finishers' record count")
_SQUARED_NORM = Template(
    "squared-norm",
    "the squared norm of the pooled sketch, with four sums that show how the marginals moved if "
    "clients left",
    brief="one number",
)


class SketchedLayer(NamedTuple):
    """What was opened of one layer's sketch."""

    # The marginals that the sketch was made under. They include any sites that left afterwards.
    rows: Counts
    columns: Counts
    # N′ and T.
    records: int
    tested: float
    # For the rows and for the columns. They mean something only if records were lost.
    drift: tuple[DriftSums, DriftSums]


class SketchValues(Decoded, frozen=True):
    """What was opened of one table's sketches, and the settings that they were made with."""

    layers: Sequence[SketchedLayer]
    size: int
    seed: int
    # The estimate of χ² is rounded, by at most half of this.
    resolution: float
    # Whether the marginals are the analyst's claim, which is verified only if nobody left.
    has_known_marginals: bool


@dataclass(frozen=True, kw_only=True)
class OrthogonalSketch(SketchSummand, SealedSummand):
    """Each layer's number of records in the open, and its sketch under seal."""

    @override
    def permissions(self, question: Question) -> set[str]:
        permissions = super().permissions(question)
        is_standard = self.seed == STANDARD_SEED and self.size == limits.DEFAULT_ENCODING_SIZE
        # A sketch that keeps every coordinate gives the statistic, whatever its seed.
        keeps_all = all(0 < _declared_dof(question, table) <= self.size for table in self.tables)
        return permissions if is_standard or keeps_all else permissions | {"free_seeds"}

    @override
    def equations(self, question: Question, table: Table) -> tuple[list[str], int]:
        dof = _declared_dof(question, table)
        names = [f"sketch {self.seed} {self.size}"] if self.size < dof else []
        return names, max(dof // 4, 1)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return _FINISHERS_RECORDS(), _SQUARED_NORM()

    @override
    def layout(self, scope: Scope) -> Layout:
        marginals = self.marginals(scope)
        plain = scope.layers
        sealed = drift_sums.length(marginals) + sum(self._sizes(marginals))
        if self.known_marginals:
            plain += 1
            sealed += marginals_gate.length(marginals_size(scope.blocks))
        return Layout(plain, sealed)

    @override
    def vectors(self, scope: Scope, site: SiteCounts) -> Vectors:
        stacks = site.stacks(self.tables)
        marginals = self.marginals(scope)
        layers = self.site_layers(scope, stacks)
        sealed = [drift_sums.values(marginals, [table for stack in stacks for table in stack])]
        for (counts, rows, columns), size in zip(layers, self._sizes(marginals), strict=True):
            if counts is None or not degrees_of_freedom(rows, columns):
                sealed.append(np.zeros(size, np.int64))
            else:
                sealed.append(self._encoded(counts, (rows, columns), scope.clients, site.secret))
        records = np.concatenate([stack.sum(axis=(1, 2)) for stack in stacks])
        fits = all(layer.counts is not None for layer in layers)
        if not self.known_marginals:
            if not fits:
                raise RecordsError(Fault.STALE)
            return Vectors.of(records, np.concatenate(sealed))
        claimed = self.flat_marginals(scope)
        gate = marginals_gate.values(flat_marginals(stacks), claimed, scope.clients, fits)
        return Vectors.joined(
            [Vectors.of(records, np.concatenate(sealed)), Vectors(np.ones(1, np.uint64), gate)]
        )

    @override
    def form(self, scope: Scope, plain: Counts) -> squaring.Form:
        marginals = self.marginals(scope)
        records = plain[: scope.layers]
        totals = np.array([rows.sum() for rows, _ in marginals])
        is_gated = bool(self.known_marginals) and bool(plain[-1] == scope.clients)
        is_possible = (records >= 0) & (records <= totals)
        if not is_possible.all() or (is_gated and (records != totals).any()):
            raise InputError(STALE_MARGINALS)

        sizes = self._sizes(marginals)
        weights = np.ones(sum(sizes), np.int64)
        units = _units(marginals, records, scope.clients)
        step_bits = squaring.step_bits(self._resolutions(marginals) / units)
        point_bits = _point_bits(marginals, scope.clients)
        starts = np.cumsum([0, *sizes[:-1]])
        if self.known_marginals:
            # There is one sketch. The gate's first terms join its segment, and the rest is another.
            count = marginals_size(scope.blocks)
            weights = np.append(weights, marginals_gate.weights(count, is_gated))
            starts = np.append(starts, sizes[0] + marginals_gate.terms_in_statistic(count))
            step_bits = np.append(step_bits, marginals_gate.VERDICT_STEP_BITS)
            point_bits = np.append(point_bits, 0)

        drift = drift_sums.form(marginals, records)
        return squaring.Form(
            weights=np.concatenate([drift.weights, wide.from_signed(weights[None])], axis=2),
            starts=np.append(drift.starts, drift_sums.length(marginals) + starts),
            step_bits=np.append(drift.step_bits, step_bits),
            point_bits=np.append(drift.point_bits, point_bits),
        )

    @override
    def decode(self, total: Subtotal) -> list[SketchValues]:
        scope = total.scope
        if self.known_marginals and marginals_gate.refutes_claim(total.squares[-1]):
            raise InputError(STALE_MARGINALS)
        marginals = self.marginals(scope)
        records = total.plain[: scope.layers]
        drift_squares, squared_norms = split_by_lengths(
            total.squares, [drift_sums.OUTPUTS * scope.layers, scope.layers]
        )
        tested = squared_norms.astype(float) * _units(marginals, records, scope.clients)
        largest = np.array([largest_norm(rows, columns) ** 2 for rows, columns in marginals])
        if ((tested < -self.resolution) | (tested > largest + self.resolution)).any():
            raise MessageError("the keepers opened a value that no table can have")
        opened = zip(
            marginals,
            records.tolist(),
            squaring.zero_if_near(tested, self._resolutions(marginals)).tolist(),
            drift_sums.decode(marginals, records, drift_squares),
            strict=True,
        )
        layers = [
            SketchedLayer(rows, columns, n, value, drift)
            for (rows, columns), n, value, drift in opened
        ]
        return [
            SketchValues(own, self.size, self.seed, self.resolution, bool(self.known_marginals))
            for own in scope.by_table(layers)
        ]

    def _resolutions(self, marginals: Sequence[Margins]) -> Reals:
        """Return that of each T. The setting is for the estimate of χ², which is T · dof / size."""
        dofs = np.array([max(degrees_of_freedom(rows, columns), 1) for rows, columns in marginals])
        resolutions: Reals = self.resolution * np.array(self._sizes(marginals)) / dofs
        return resolutions

    def _sizes(self, marginals: Sequence[Margins]) -> list[int]:
        """Return each sketch's length. It is at least 1, since a form has no empty segments."""
        dofs = (degrees_of_freedom(rows, columns) for rows, columns in marginals)
        return [max(min(self.size, dof), 1) for dof in dofs]

    def _encoded(
        self, counts: Counts, margins: Margins, clients: int, secret: bytes | None
    ) -> Counts:
        """Return one layer's sketch in fixed point, with noise that covers its rounding errors.

        Two keepers could otherwise see those errors, which are a fingerprint of the site's table.
        The same sketch gets the same noise, so that repeats are rounded alike.
        """
        if self.size >= degrees_of_freedom(*margins):
            counts, margins = _in_order_of_size(counts, margins)
        rows, columns = margins
        values = sketch(counts, rows, columns, self.size, self.seed)
        encoding = _fixed_point(rows, columns, clients)
        width = self._noise_width(margins, clients)
        encoded = encoding.encode(values)
        digest = hashlib.sha256(encoded.astype("<i8").tobytes() + width.hex().encode()).digest()
        blur = Blur(derive(secret, digest, Use.SKETCH_BLUR) if secret else None)
        return encoded + np.rint(blur.uniform(values.shape) * width).astype(np.int64)

    def _noise_width(self, margins: Margins, clients: int) -> float:
        """Return how far the noise may move each encoded value.

        Each width is a fresh draw, and many draws would show how near a boundary the statistic is.
        So the width follows the step, and all steps from the default one upwards share a width.
        """
        rows, columns = margins
        dof = degrees_of_freedom(rows, columns)
        resolution = min(self.resolution, DEFAULT_RESOLUTION) * min(self.size, dof) / dof
        (unit,) = _units([margins], rows.sum(keepdims=True), clients)
        step = math.ldexp(unit, int(squaring.widest_step_bits(resolution / unit)))
        # This moves the estimate by about a hundredth of the resolution, at the very most.
        damping = 40 * math.sqrt(min(len(rows), len(columns)) * clients)
        return math.ldexp(step / damping, _fixed_point(rows, columns, clients).bits)


def _in_order_of_size(counts: Counts, margins: Margins) -> tuple[Counts, Margins]:
    """Arrange a table by its pooled totals, so that its sketch ignores how it was asked for.

    A sketch that keeps every coordinate has the same norm in every order of the levels, and when
    transposed. Each arrangement would otherwise be the same statistic with other noise.
    """
    rows, columns = margins
    counts = counts[np.ix_(np.argsort(rows, kind="stable"), np.argsort(columns, kind="stable"))]
    rows = np.sort(rows)
    columns = np.sort(columns)
    if columns.tolist() < rows.tolist():
        return np.ascontiguousarray(counts.T), (columns, rows)
    return np.ascontiguousarray(counts), (rows, columns)


def _fixed_point(rows: Counts, columns: Counts, clients: int) -> FixedPoint:
    return FixedPoint.for_squared_norm(largest_norm(rows, columns), clients)


def _point_bits(marginals: Sequence[Margins], clients: int) -> Counts:
    """Return, for each layer, the binary places of the opened ‖e‖²."""
    return np.array([2 * _fixed_point(rows, columns, clients).bits for rows, columns in marginals])


def _units(marginals: Sequence[Margins], records: Counts, clients: int) -> Reals:
    """Return, for each layer, what 1 in the opened ‖e‖² is worth in T."""
    units: Reals = np.ldexp(1 / np.maximum(records, 1), -_point_bits(marginals, clients))
    return units


def _declared_dof(question: Question, table: Table) -> int:
    """Return the degrees of freedom of the declared levels, or 0 while some are unknown."""
    block = question.block(table)
    return max(block.rows - 1, 0) * max(block.columns - 1, 0)
