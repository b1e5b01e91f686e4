"""Whether few tables agree with the marginals and the statistic that the server knows."""

import math

import numpy as np
import scipy

from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts, meets_cochran

# The estimates are rough, so a thousand counts as few.
_LOG_FEW = math.log(1000)
_FEW_STRAYS = 20
# Against the server and one keeper, a single mask's noise is left: a tenth of the resolution.
_PRECISION = 0.1


def few_tables(rows: Counts, columns: Counts, statistic: float, resolution: float) -> bool:
    rows, columns, precision = rows[rows > 0], columns[columns > 0], _PRECISION * resolution
    r, c, n = len(rows), len(columns), float(rows.sum())
    dof, largest = (r - 1) * (c - 1), n * (min(r, c) - 1)
    # Near its maximum the statistic leaves room for only a few records off the main pattern.
    one_stray_record = n / float(np.median(rows if r > c else columns))
    if dof == 1 or largest - statistic < min(_FEW_STRAYS * one_stray_record, largest / 10):
        return True
    # Good's estimate of the number of tables.
    tables = _log_splits(rows, c) + _log_splits(columns, r) - _log_splits(np.array([n]), r * c)
    if not meets_cochran(expected_counts(rows, columns)):
        return tables + math.log(precision / largest) < _LOG_FEW
    shares = (c - 1) * np.log(rows / n).sum() + (r - 1) * np.log(columns / n).sum()
    return min(tables, _log_shell(dof, dof * math.log(n) + shares, statistic, precision)) < _LOG_FEW


def few_histograms(n: int, shares: Reals, statistic: float, resolution: float) -> bool:
    dof, precision = len(shares) - 1, _PRECISION * resolution
    determinant = dof * math.log(max(n, 1)) + float(np.log(shares).sum())
    everything = _log_splits(np.array([n]), len(shares)) + math.log(precision)
    return min(everything, _log_shell(dof, determinant, statistic, precision)) < _LOG_FEW


def _log_shell(dof: int, log_determinant: float, statistic: float, precision: float) -> float:
    """Near the null, counts with one statistic are lattice points in an ellipsoid's shell."""
    sphere = dof / 2 * math.log(math.pi) - math.lgamma(dof / 2)
    radius = (dof / 2 - 1) * math.log(max(statistic, precision))
    return log_determinant / 2 + sphere + radius + math.log(precision)


def _log_splits(totals: Counts, parts: int) -> float:
    """Log of the number of ways to split each total into `parts` counts."""
    return float(
        (
            scipy.special.gammaln(totals + parts)
            - scipy.special.gammaln(totals + 1)
            - scipy.special.gammaln(parts)
        ).sum()
    )
