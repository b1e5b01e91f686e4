"""What dropouts do to a sketch, and how its p-value and interval allow for that.

The sketch is centred on the shares p and q of all clients, but adds up those that finish, whose
shares are p′ and q′. Under independence it then has a mean, and another covariance.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from fedchi2_flwr.stats.tables import Counts

# A sketch keeps a random share of the mean's squared length. It keeps more this rarely.
_RARELY = 1e-3


@dataclass(frozen=True)
class Side:
    """How far one variable's shares moved, and bounds on the variances of its contrasts."""

    distance: float  # Σ (p′ - p)² / p
    mean: float
    mean_square: float
    least: float
    most: float

    @classmethod
    def of(cls, totals: Counts, records: int, squares: float, shares: float) -> "Side":
        """With r the finishers' totals, `squares` is Σ r² / total and `shares` is Σ r / total."""
        whole, dof = int(totals.sum()), len(totals) - 1
        distance = max(squares * whole / records**2 - 1, 0.0)
        # Σ (p′/p - 1), and a bound on Σ (p′/p - 1)².
        excess = shares * whole / records - len(totals)
        # By Cauchy and Schwarz. This is the tighter one if the shares are even.
        unevenness = max(whole * float((1 / totals).sum()) - len(totals) ** 2, 0)
        excess = min(excess, math.sqrt(distance * unevenness))
        spread = distance * whole / int(totals.min())
        most = min(1 + math.sqrt(spread), whole / records)
        mean = min(max(1 + (excess - distance) / dof, 0.0), most)
        mean_square = min(1 + max(2 * excess + spread, 0) / dof, most * mean)
        # A level that the finishers have at all has at least one record.
        least = np.maximum(1 - np.sqrt(distance * whole / totals), whole / records / totals).min()
        return cls(distance, mean, mean_square, float(least), most)


@dataclass(frozen=True)
class Drift:
    rows: Side
    columns: Side
    records: int

    @property
    def bias(self) -> float:
        """What the drift alone adds to the statistic."""
        return self.records * self.rows.distance * self.columns.distance

    def without(self, tested: float, size: int, dof: int) -> float:
        """Return the value that is as rare under χ² as `tested` is, at worst, under the drift."""
        a, b = self.rows, self.columns
        kept = (
            1.0 if size >= dof else scipy.special.betainccinv(size / 2, (dof - size) / 2, _RARELY)
        )
        bias, excess, most = (
            self.bias * float(kept),
            tested - size * a.mean * b.mean,
            a.most * b.most,
        )
        squares = size * max(a.mean_square * b.mean_square, 1)
        variance = 2 * squares + 4 * bias * most
        stretch = variance / (2 * bias + math.sqrt(4 * bias**2 + 2 * size * variance))
        # Two noncentral χ² with the right mean. One has the variance, and one the heaviest tail.
        return min(
            tested,
            _as_central(excess / stretch + size, size, bias / stretch, size),
            _as_central(excess / most + squares / most**2, squares / most**2, bias / most, size),
        )

    def widened(self, low: float, high: float, largest: float) -> tuple[float, float]:
        """Turn bounds on the sketched statistic into bounds on the finishers' own."""
        a, b, reach = self.rows, self.columns, math.sqrt(self.bias)
        lower = max(math.sqrt(low) - reach, 0) ** 2 / (a.most * b.most)
        upper = (math.sqrt(high) + reach) ** 2 / (a.least * b.least)
        return lower, min(upper, max(largest, high))


def _as_central(value: float, dof: float, centre: float, size: int) -> float:
    """Return what is as rare under χ² with `size` as `value` is under the noncentral one."""
    pvalue = float(scipy.stats.ncx2.sf(max(value, 0), dof, centre))
    if pvalue < 1e-250:
        return (math.sqrt(value) - math.sqrt(centre)) ** 2
    return float(scipy.special.chdtri(size, pvalue))
