"""Goodness of fit under seal: one histogram, against any number of expected distributions.

For counts v and expected shares π, χ² = Σ v² / (N π) - N. Only N is opened, and the keepers weight
each square by 2^bits / π, rounded to a whole number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.sealed.sealed_sum import STATISTIC, SealedSummand
from fedchi2_flwr.releases.protections.suppressed.merged_rows import (
    MERGED_STATISTIC,
    RowMerge,
    on_merged_rows,
)
from fedchi2_flwr.releases.protections.suppressed.row_suppression import Opening
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import (
    WITHHELD_ROWS,
    SuppressibleStatistic,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal
from fedchi2_flwr.secagg import fixedpoint, squaring, wide
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Question, SiteCounts, Table

Distributions = Annotated[
    tuple[tuple[Annotated[float, Meta(gt=0, le=1)], ...], ...], Meta(min_length=1)
]
# For each distribution, numbers in proportion to the shares of the levels.
_Shares = Sequence[Sequence[float]]

# A level that weighs this many times as much as another makes the statistic a reading of its count.
_MOST_SKEW = 1000

_RECORDS = Template("records", "the number of records")
_STATISTICS = Template("statistics", "{count} statistics, to within {resolution:g}")


class FitValues(Decoded, frozen=True):
    """A histogram's number of records, and its statistic for each expected distribution."""

    records: int
    statistics: Sequence[float]
    # Each statistic is rounded, by at most half of this.
    resolution: float
    # What the expected distributions let the statistics show, as in `FitStatistic`.
    determines_histogram: bool
    singles_out_a_level: bool


class MergedFitValues(Decoded, frozen=True):
    """The same for a histogram whose withheld levels are merged into one."""

    merged: FitValues
    # For each level.
    withheld: Bits


@dataclass(frozen=True, kw_only=True)
class FitStatistic(SealedSummand, SuppressibleStatistic):
    """The number of records in the open, and the histogram under seal."""

    opening: ClassVar[Opening] = "total"

    # None stands for the uniform distribution, on however many levels there turn out to be.
    expected: Distributions | None

    @property
    def determines_histogram(self) -> bool:
        """Whether there are enough statistics to solve for the counts.

        Each is a linear equation in the squared counts, and N is one more equation.
        """
        if not self.expected:
            return False
        levels = len(self.expected[0])
        return len(self.expected) >= max(levels - 1, 2)

    @property
    def singles_out_a_level(self) -> bool:
        """Whether one share is so small that the statistic shows the count of its level."""
        return any(max(shares) > _MOST_SKEW * min(shares) for shares in self.expected or ())

    @override
    def check_shape(self, question: Question, table: Table) -> None:
        if len(question.shape_of(table)) != 1:
            raise InputError("a fit takes the counts of one column")

    @override
    def check_levels(self, question: Question) -> None:
        check_shares(self.expected or (), question.block(self.tables[0]).cells)

    @override
    def shows_cells(self, question: Question) -> bool:
        return self.determines_histogram or self.singles_out_a_level

    @override
    def permissions(self, question: Question) -> set[str]:
        is_uneven = any(min(shares) < max(shares) for shares in self.expected or ())
        return {"expected_shares"} if is_uneven else set()

    @override
    def equations(self, question: Question, table: Table) -> tuple[list[str], int]:
        levels = question.block(table).cells
        names = []
        for shares in self.expected or [[1 / levels] * levels]:
            names.append("fit " + " ".join(f"{share:.12g}" for share in shares))
        return names, max(levels - 2, 1)

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        if self.expected and len(self.expected) > 1:
            return _RECORDS(), _STATISTICS(count=len(self.expected), resolution=self.resolution)
        return _RECORDS(), STATISTIC(resolution=self.resolution)

    @override
    def layout(self, scope: Scope) -> Layout:
        return Layout(plain=1, sealed=scope.cells)

    @override
    def vectors(self, scope: Scope, site: SiteCounts) -> Vectors:
        counts = site.stacks(self.tables)[0].reshape(-1)
        return Vectors.of(counts.sum(keepdims=True), counts)

    @override
    def form(self, scope: Scope, plain: Counts) -> squaring.Form:
        return _form(self._shares(scope), int(plain[0]), self.resolution)

    @override
    def decode(self, total: Subtotal) -> list[FitValues]:
        return [self._values(self._shares(total.scope), int(total.plain[0]), total.squares)]

    @override
    def reveals_suppressed(self, question: Question, min_cell: int) -> tuple[Notice, ...]:
        return (
            WITHHELD_ROWS(largest=min_cell - 1),
            _RECORDS(),
            MERGED_STATISTIC(resolution=self.resolution),
        )

    @override
    def form_suppressed(self, scope: Scope) -> squaring.Form:
        (rule,) = self.rules(scope)
        (opened,) = scope.suppressed
        records = int(opened.values[0, 0])
        form = _form(self._merged_shares(scope), records, self.resolution)
        merge = RowMerge(rule.block, opened.withheld, has_statistic=np.array([records > 0]))
        return on_merged_rows(form, [merge])

    @override
    def decode_suppressed(self, total: Subtotal) -> list[MergedFitValues]:
        (opened,) = total.scope.suppressed
        records = int(opened.values[0, 0])
        merged = self._values(self._merged_shares(total.scope), records, total.squares)
        return [MergedFitValues(merged, opened.withheld[0])]

    def _shares(self, scope: Scope) -> _Shares:
        return self.expected or [[1.0] * scope.cells]

    def _merged_shares(self, scope: Scope) -> _Shares:
        (opened,) = scope.suppressed
        return list(merged_shares(np.array(self._shares(scope)), opened.withheld[0]).tolist())

    def _values(self, distributions: _Shares, records: int, squares: NDArray[Any]) -> FitValues:
        n = max(records, 1)
        bits = _weight_bits(distributions, n)
        statistics = ((squares - (n * n << bits)) / (n << bits)).astype(float)
        largest = n * _largest_weight(distributions)
        if records and ((statistics < -self.resolution) | (statistics > largest)).any():
            raise MessageError("the keepers opened a value that no histogram can have")
        return FitValues(
            records,
            squaring.zero_if_near(statistics, self.resolution).tolist(),
            self.resolution,
            self.determines_histogram,
            self.singles_out_a_level,
        )


def check_shares(distributions: _Shares, levels: int) -> None:
    """Refuse expected distributions that do not suit a histogram with this many levels."""
    if levels < 2 or any(len(shares) != levels for shares in distributions):
        raise InputError(
            f"a fit needs two or more levels and one expected value for each; there are {levels}"
        )
    if levels * len(distributions) > limits.MAX_CELLS:
        raise InputError(f"the expected distributions have over {limits.MAX_CELLS:,} shares in all")


def merged_shares(shares: Reals, withheld: Bits) -> Reals:
    """Set the withheld levels' shares to zero, and append one share for all of them together.

    >>> merged_shares(np.array([[0.25, 0.5, 0.25]]), np.array([True, False, True])).tolist()
    [[0.0, 0.5, 0.0, 0.5]]

    All keepers must get the same weights to the last bit, in any language. So the sum is rounded
    only once, and does not depend on the order of its additions:

    >>> merged_shares(np.array([[0.1, 0.2, 0.3, 0.4]]), np.arange(4) < 3).tolist()
    [[0.0, 0.0, 0.0, 0.4, 0.6]]
    """
    together = [math.fsum(distribution) for distribution in shares[:, withheld].tolist()]
    return np.column_stack([shares * ~withheld, together])


def _form(distributions: _Shares, records: int, resolution: float) -> squaring.Form:
    """Return the form that opens one weighted sum of squares for each distribution."""
    n = max(records, 1)
    bits = _weight_bits(distributions, n)
    # Each weight is off by at most one, and Σ v² is at most N².
    if math.ldexp(n, -bits) > resolution / 10:
        raise InputError(
            "there are too many records, or too small an expected share, for resolution "
            f"{resolution:g}; choose a coarser one"
        )
    weights = []
    for shares in distributions:
        whole = sum(map(Fraction, shares)) * 2**bits
        # A share is zero only for a level that merging has emptied.
        weights.append([whole // Fraction(share) if share else 0 for share in shares])
    return squaring.Form(
        weights=wide.from_integers(np.array(weights, object)),
        starts=np.zeros(1, np.int64),
        step_bits=squaring.step_bits(np.full(len(weights), math.ldexp(resolution * n, bits))),
        point_bits=np.full(len(weights), bits),
    )


def _largest_weight(distributions: _Shares) -> float:
    """Return the largest 1 / π of any level whose share is not zero."""
    return max(math.fsum(shares) / min(filter(None, shares)) for shares in distributions)


def _weight_bits(distributions: _Shares, n: int) -> int:
    return fixedpoint.weight_bits(n * n * _largest_weight(distributions))
