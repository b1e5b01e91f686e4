"""Whether few tables agree with the marginals and the statistic that the server knows.

Counts are whole numbers, so a precise statistic can give them away. A 2×2 table with known
marginals has one free cell, and its statistic leaves at most two values for it. For larger tables
the number of candidates is estimated, in logarithms. The estimates are rough, and serve only for a
warning: the cells may be exposed even where they find many candidates.

References
----------
.. [1] Good, "On the Application of Symmetric Dirichlet Distributions and their Mixtures to
   Contingency Tables".
"""

import math

import numpy as np
import scipy

from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts, meets_cochran

# The estimates are rough, so a thousand counts as few.
_LOG_FEW = math.log(1000)
_FEW_STRAYS = 20
# The middle of the narrowest step is within a tenth of the resolution of the statistic.
_PRECISION = 0.1


def few_tables(rows: Counts, columns: Counts, statistic: float, resolution: float) -> bool:
    """Whether few tables have these marginals and this statistic, opened at `resolution`."""
    rows = rows[rows > 0]
    columns = columns[columns > 0]
    r = len(rows)
    c = len(columns)
    n = float(rows.sum())
    dof = (r - 1) * (c - 1)
    precision = _PRECISION * resolution

    # Near its maximum the statistic leaves room for only a few records off the main pattern.
    largest = n * (min(r, c) - 1)
    one_stray_record = n / float(np.median(rows if r > c else columns))
    if dof == 1 or largest - statistic < min(_FEW_STRAYS * one_stray_record, largest / 10):
        return True

    # Good's estimate [1]: the tables with these row totals, times the share of all tables of n
    # records that have these column totals.
    log_tables = _log_splits(rows, c) + _log_splits(columns, r) - _log_splits(np.array([n]), r * c)
    if not meets_cochran(expected_counts(rows, columns)):
        # Suppose that their statistics are spread evenly from 0 to the largest.
        return log_tables + math.log(precision / largest) < _LOG_FEW

    # The free cells' covariance has the determinant n^dof (Π p)^(c - 1) (Π q)^(r - 1).
    log_shares = (c - 1) * np.log(rows / n).sum() + (r - 1) * np.log(columns / n).sum()
    log_determinant = dof * math.log(n) + log_shares
    return min(log_tables, _log_shell(dof, log_determinant, statistic, precision)) < _LOG_FEW


def few_histograms(n: int, shares: Reals, statistic: float, resolution: float) -> bool:
    """Whether few histograms of `n` records have this goodness-of-fit statistic for `shares`."""
    dof = len(shares) - 1
    precision = _PRECISION * resolution
    log_determinant = dof * math.log(max(n, 1)) + float(np.log(shares).sum())
    # The shell's volume overstates the count if records are few. This caps it: all histograms, with
    # their statistics spread over a range of 1.
    log_cap = _log_splits(np.array([n]), len(shares)) + math.log(precision)
    return min(log_cap, _log_shell(dof, log_determinant, statistic, precision)) < _LOG_FEW


def _log_shell(dof: int, log_determinant: float, statistic: float, precision: float) -> float:
    """Estimate the log of how many counts have a statistic within `precision` of this one.

    The statistic s is a quadratic form in the free cells. So such counts are the lattice points in
    an ellipsoid's shell, whose volume is √det · π^(dof/2) / Γ(dof/2) · s^(dof/2 - 1) · precision.
    This holds near the null, where the ellipsoid contains no negative counts.
    """
    log_sphere = dof / 2 * math.log(math.pi) - math.lgamma(dof / 2)
    log_radius = (dof / 2 - 1) * math.log(max(statistic, precision))
    return log_determinant / 2 + log_sphere + log_radius + math.log(precision)


def _log_splits(totals: Counts, parts: int) -> float:
    """Return the log of the number of ways to split each total into `parts` counts.

    For one total t, that number is the binomial coefficient C(t + parts - 1, t).
    """
    log_gamma = scipy.special.gammaln
    return float((log_gamma(totals + parts) - log_gamma(totals + 1) - log_gamma(parts)).sum())
