"""Roughly how many tables agree with the marginals and the statistic that the server knows."""

import math

import numpy as np
from scipy.special import gammaln

from fedchi2_flwr.stats.tables import Counts, expected_counts, meets_cochran

_FEW_STRAYS = 20


def log10_candidates(rows: Counts, columns: Counts, statistic: float, precision: float) -> float:
    """Estimate the number of such tables, as a power of ten. The marginals must be positive."""
    r, c, n = len(rows), len(columns), float(rows.sum())
    dof, largest = (r - 1) * (c - 1), n * (min(r, c) - 1)
    # Near its maximum the statistic leaves room for only a few records off the main pattern.
    one_stray_record = n / float(np.median(rows if r > c else columns))
    if dof == 1 or largest - statistic < min(_FEW_STRAYS * one_stray_record, largest / 10):
        return 0.0
    # Good's estimate of the number of tables, spread evenly over the statistic's range.
    tables = _log_splits(rows, c) + _log_splits(columns, r) - _log_splits(np.array([n]), r * c)
    log_count = tables + math.log(precision / largest)
    if meets_cochran(expected_counts(rows, columns)):
        # Near independence, tables with one statistic are lattice points in an ellipsoid's shell.
        determinant = (
            dof * math.log(n)
            + (c - 1) * np.log(rows / n).sum()
            + (r - 1) * np.log(columns / n).sum()
        )
        sphere = dof / 2 * math.log(math.pi) - math.lgamma(dof / 2)
        radius = (dof / 2 - 1) * math.log(max(statistic, precision))
        log_count = min(tables, determinant / 2 + sphere + radius + math.log(precision))
    return max(log_count / math.log(10), 0.0)


def _log_splits(totals: Counts, parts: int) -> float:
    """Log of the number of ways to split each total into `parts` counts."""
    return float((gammaln(totals + parts) - gammaln(totals + 1) - gammaln(parts)).sum())
