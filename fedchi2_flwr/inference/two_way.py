"""The test of independence in a two-way table, as each method measures it.

A table has cells v, N records, row shares p and column shares q. Independence predicts the counts
E = N p q. Pearson's statistic is Σ (v - E)² / E, which tends to χ² with (r - 1)(c - 1) degrees of
freedom as the E grow. `stats.tables` has the formulas and their sources.

On a sparse table, the reference is the statistic's distribution given both marginals, as in
Fisher's exact test. That holds at any sample size and has no unknown parameter. It also needs only
the marginals, so it serves when the cells stay sealed.

References
----------
.. [1] Wang, Pang, Wang and Song, "Fed-χ²: Secure Federated Correlation Test".
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
from typing_extensions import override

from fedchi2_flwr.inference.pvalues import NO_BOUND, Measurement, TailBound
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.stats import accuracy, montecarlo, tables
from fedchi2_flwr.stats.montecarlo import Null
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.sketch_drift import Drift
from fedchi2_flwr.stats.tables import Counts, Reals

# In records. It keeps floating-point error from leaving the observed count out of its own tail.
_COUNT_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class TwoWay(Measurement):
    """A measurement of a table whose marginals are known, including levels that nobody has."""

    rows: Counts
    columns: Counts

    @property
    def filled(self) -> tuple[Counts, Counts]:
        """The row totals and column totals of the levels that some record has."""
        return self.rows[self.rows > 0], self.columns[self.columns > 0]

    @override
    def expected(self) -> Reals:
        # A sketch's marginals include the sites that left, and `n` does not.
        share_counted = self.n / int(self.rows.sum())
        return tables.expected_counts(*self.filled) * share_counted

    @override
    def described(self, finding: Finding) -> Finding:
        strength = tables.cramers_v(self.statistic, self.n, self.rows, self.columns)
        return replace(finding, cramers_v=strength)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pearson(TwoWay):
    """Pearson's statistic itself, from methods "exact" and "table"."""

    # The pooled cells without the empty levels, if they were opened.
    counts: Counts | None = None

    @property
    def all_counts(self) -> Counts | None:
        """The opened cells, with zeros for the levels that nobody has."""
        if self.counts is None:
            return None
        table = np.zeros((len(self.rows), len(self.columns)), np.int64)
        table[np.ix_(self.rows > 0, self.columns > 0)] = self.counts
        return table

    @classmethod
    def sealed(cls, rows: Counts, columns: Counts, statistic: float, resolution: float) -> Self:
        """Measure a table of which only the marginals and the statistic were opened."""
        return cls(
            rows=rows,
            columns=columns,
            n=int(rows.sum()),
            dof=tables.degrees_of_freedom(rows, columns),
            statistic=statistic,
            resolution=resolution,
        )

    @classmethod
    def of_table(cls, table: Counts) -> Self:
        """Measure a table whose cells were opened.

        >>> measured = Pearson.of_table(np.array([[30, 10], [0, 0], [10, 30]]))
        >>> measured.statistic, measured.dof  # 4 · 10² / 20, and the empty row does not count
        (20.0, 1)
        """
        counts = tables.without_empty_levels(table)
        statistic = 0.0
        if counts.size:
            expected = tables.expected_counts(counts.sum(axis=1), counts.sum(axis=0))
            statistic = float(tables.pearson(counts, expected))
        without_cells = cls.sealed(table.sum(axis=1), table.sum(axis=0), statistic, 0.0)
        return replace(without_cells, resolution=None, counts=counts)

    @property
    @override
    def null(self) -> Null | None:
        def draw(rng: np.random.Generator, count: int) -> Reals:
            drawn = montecarlo.null_tables(*self.filled, rng, count)
            return tables.pearson(drawn, self.expected())

        null = montecarlo.null_given(self.rows, self.columns, draw)
        if null is None:
            return None
        # The statistic ignores the order of the levels, so tables whose marginals differ only in
        # order can share their draws.
        return replace(null, key=tuple(np.sort(side).tobytes() for side in self.filled))

    @override
    def tail(self) -> TailBound:
        """Return the exact p-value of a 2×2 table, or Cantelli's bound for a larger one.

        In a 2×2 table the first cell v fixes the others, and the statistic is (v - E)² Σ 1/E. Given
        the marginals, v is hypergeometric. So the p-value is the chance that v is at least as far
        from E, on either side. Fisher's test orders the tables by probability, and can differ.

        >>> tail = Pearson.of_table(np.array([[1, 0], [0, 19]])).tail()
        >>> round(tail.pvalue, 9), tail.is_exact
        (0.05, True)
        """
        rows, columns = self.filled
        # The least that the statistic can be without the keepers' rounding.
        least = self.statistic - self.tolerance
        if self.dof != 1:
            return TailBound(tables.tail_bound(rows, columns, least), is_exact=False)
        expected = self.expected()
        centre = expected.flat[0]
        distance = math.sqrt(max(least, 0) / (1 / expected).sum()) - _COUNT_TOLERANCE
        urn = (rows.sum(), rows[0], columns[0])
        lower_tail = scipy.stats.hypergeom.cdf(math.floor(centre - distance), *urn)
        upper_tail = scipy.stats.hypergeom.sf(math.ceil(centre + distance) - 1, *urn)
        return TailBound(min(float(lower_tail + upper_tail), 1.0), is_exact=True)

    @override
    def skewness(self) -> tuple[Reals, Reals]:
        """Return the hypergeometric skewness for large N, (1 - 2p)(1 - 2q) / √(E (1 - p)(1 - q)).

        A cell's share is (1 - p)(1 - q). Over all cells, those add up to the degrees of freedom.
        """
        rows, columns = self.filled
        p = rows / rows.sum()
        q = columns / columns.sum()
        weights = np.outer(1 - p, 1 - q)
        variances = self.expected() * weights
        return np.outer(1 - 2 * p, 1 - 2 * q) / np.sqrt(variances), weights

    @override
    def without_noise(self) -> Measurement:
        if self.dof != 1 or not self.resolution:
            return self
        return replace(self, statistic=tables.nearest_attainable(self.statistic, self.expected()))

    @override
    def corrected(self) -> float | None:
        return tables.yates(self.statistic, self.expected()) if self.dof == 1 else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Sketched(Pearson):
    """An estimate of Pearson's statistic from a sketch of ℓ numbers, for method "sketch".

    The statistic is the squared length of dof coordinates, which under independence tend to
    independent standard normals. The sketch keeps ℓ orthonormal directions of them, so its own
    squared length T tends to χ² with ℓ degrees of freedom. `statistic` is the estimate T · dof / ℓ,
    but the p-value comes from T.

    For example, let dof = 100, ℓ = 10 and T = 15. The estimate is 150, and χ²(100) would give it
    p = 0.0009. But under the null the estimate has ten times the variance of χ²(100). The valid
    p-value is that of 15 under χ²(10), which is 0.13.

    The estimate is exact if ℓ = dof and nobody left. After dropouts, `tested` and the interval
    allow for the `drift` of the marginals, as `stats.sketch_drift` explains.
    """

    # ℓ, which is at most the degrees of freedom.
    size: int
    # It fixes the sketch's directions.
    seed: int
    confidence: float
    drift: Drift | None = None

    @property
    @override
    def tested(self) -> float:
        squared_length = self.statistic * self.size / self.dof
        if self.drift:
            return self.drift.without(squared_length, self.size, self.dof)
        return squared_length

    @property
    @override
    def reference_dof(self) -> int:
        return self.size

    @property
    @override
    def tolerance(self) -> float:
        return super().tolerance * self.size / self.dof

    @property
    @override
    def null(self) -> Null | None:
        """The distribution of T: tables with these marginals, each sketched with the run's seed."""

        def draw(rng: np.random.Generator, count: int) -> Reals:
            drawn = montecarlo.null_tables(*self.filled, rng, count)
            if self._lost_records:
                # The finishers' marginals stay hidden, so the null loses records at random.
                drawn = rng.binomial(drawn, self.n / self.rows.sum())
            sketches = sketch(drawn, *self.filled, self.size, self.seed)
            records = np.maximum(drawn.sum(axis=(1, 2)), 1)
            squared_lengths: Reals = np.square(sketches).sum(axis=1) / records
            return squared_lengths

        return montecarlo.null_given(self.rows, self.columns, draw)

    @override
    def tail(self) -> TailBound:
        is_only_an_estimate = self.drift or self.size < self.dof
        return NO_BOUND if is_only_an_estimate else super().tail()

    @override
    def allowance(self) -> float:
        """Allow for rare levels that all stayed, although `null` loses records at random.

        If half of the records left, a rare row and a rare column may each have doubled their share.
        A record in their nearly empty cell is then up to 4 times likelier than `null` has it, and
        two records there are up to 16 times likelier. So the p-value is multiplied by 16, or by
        less if the drift rules out such a change. Stopping at two records is a rule of thumb.
        """
        if not self.drift:
            return 1.0
        for_one_record = self.drift.rows.most * self.drift.columns.most
        return for_one_record**2

    @override
    def without_noise(self) -> Measurement:
        return self if self._lost_records else super().without_noise()

    @override
    def corrected(self) -> float | None:
        return None if self._lost_records else super().corrected()

    @override
    def described(self, finding: Finding) -> Finding:
        """Add an interval for the statistic. It covers sketch and drift, and not sampling error."""
        finding = super().described(finding)
        interval = None
        if self.size < self.dof:
            interval = accuracy.sketch_interval(
                self.statistic, self.size, self.dof, self.confidence
            )
        if self.drift:
            low, high = interval or (self.statistic, self.statistic)
            # No table's statistic exceeds N (min(r, c) - 1).
            largest = self.n * (min(map(len, self.filled)) - 1)
            interval = self.drift.widened(low, high, largest)
            # Cramér's V has no interval that could show how much of it is drift.
            if self.drift.bias > self.statistic / 10:
                finding = replace(finding, cramers_v=None)
        return replace(finding, interval=interval)

    @property
    def _lost_records(self) -> bool:
        """Whether the marginals count records that the sketch lacks, because sites left."""
        return bool(self.n < self.rows.sum())


@dataclass(frozen=True, kw_only=True, eq=False)
class PaperEstimate(TwoWay):
    """The geometric mean estimate of Algorithm 2 in [1], from a projection to `size` numbers.

    As in the paper, the estimate is looked up in χ² as if it were the statistic. That ignores its
    noise, as the example under `Sketched` shows, so the p-value is always marked as unreliable.
    """

    size: int
    confidence: float

    @override
    def described(self, finding: Finding) -> Finding:
        interval = accuracy.paper_interval(self.statistic, self.size, self.confidence)
        return replace(super().described(finding), interval=interval, reliable=False)
