"""Contingency tables: checking counts, and what follows from cells or marginals."""

import math

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT

Counts = NDArray[np.int64]
Reals = NDArray[np.float64]


def as_counts(values: object) -> Counts:
    """Return whole, non-negative counts. The errors name the rule and never a value."""
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InputError("counts must not be masked")
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError("counts must be a rectangular array of numbers") from None
    if array.dtype.kind not in "iufb" or not array.size:
        raise InputError("counts must be a rectangular array of numbers")
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise InputError("counts must not be NaN or infinite")
        if (array != np.floor(array)).any():
            raise InputError("counts must be whole numbers")
    if array.min() < 0:
        raise InputError("counts must not be negative")
    table_axes = tuple(range(array.ndim))[-2:]
    if array.sum(axis=table_axes, dtype=np.float64).max() > MAX_RECORDS_PER_CLIENT:
        raise InputError(f"a client's table may hold at most {MAX_RECORDS_PER_CLIENT:,} records")
    return array.astype(np.int64, copy=False)


def degrees_of_freedom(rows: Counts, columns: Counts) -> int:
    """Return the degrees of freedom, leaving out levels that nobody has."""
    return max(int(np.count_nonzero(rows)) - 1, 0) * max(int(np.count_nonzero(columns)) - 1, 0)


def expected_counts(rows: Counts, columns: Counts) -> Reals:
    return np.outer(rows / rows.sum(), columns.astype(np.float64))


def without_empty_levels(table: Counts) -> Counts:
    return table[np.ix_(table.any(axis=1), table.any(axis=0))]


def pearson(tables: Counts, expected: Reals) -> Reals:
    """Return Pearson's statistic for one table, or for each table of a stack."""
    deviations = tables - expected
    statistics: Reals = np.einsum("...ij,...ij->...", deviations, deviations / expected)
    return statistics


def meets_cochran(expected: Reals) -> bool:
    """Cochran's rule: no expected count below 1, and at most a fifth of them below 5."""
    return bool(expected.min() >= 1 and np.count_nonzero(expected < 5) <= expected.size / 5)


def yates(statistic: float, expected: Reals) -> float:
    """Correct a statistic with one degree of freedom, where all cells deviate equally."""
    weight = float((1 / expected).sum())
    return max(math.sqrt(statistic / weight) - 0.5, 0.0) ** 2 * weight


def nearest_attainable(statistic: float, expected: Reals) -> float:
    """Remove the keepers' noise from a statistic with one degree of freedom.

    The first cell is a whole number, so only separate values can occur. This uses nothing but
    what the server already knows.
    """
    weight, centre = float((1 / expected).sum()), float(expected.flat[0])
    deviation = math.sqrt(statistic / weight)
    attainable = [(round(centre + side * deviation) - centre) ** 2 * weight for side in (-1, 1)]
    return min(attainable, key=lambda value: abs(value - statistic))


def tail_bound(rows: Counts, columns: Counts, statistic: float) -> float:
    """Bound the p-value by Cantelli's inequality, from the exact mean and variance (Haldane)."""
    n = int(rows.sum())
    if n <= 3 or (excess := statistic - n * degrees_of_freedom(rows, columns) / (n - 1)) <= 0:
        return 1.0
    (even_r, skew_r), (even_c, skew_c) = (
        ((len(s) - 1) * (n - len(s)) / (n - 1), (n * float((1 / s).sum()) - len(s) ** 2) / (n - 2))
        for s in (rows, columns)
    )
    variance = 2 * n / (n - 3) * (even_r - skew_r) * (even_c - skew_c)
    variance = max(variance + n * n / (n - 1) * skew_r * skew_c, 0)
    return variance / (variance + excess**2)


def cramers_v(statistic: float, n: int, rows: Counts, columns: Counts) -> float:
    smaller = min(int(np.count_nonzero(rows)), int(np.count_nonzero(columns)))
    return min(math.sqrt(statistic / (n * (smaller - 1))), 1.0)


def presence_tables(
    documents: Counts, terms: Counts, classes: Counts, weights: Counts, shape: tuple[int, int]
) -> Counts:
    """Return one (absent, present) × class table per term, from distinct (document, term) pairs."""
    tables = np.zeros((shape[0], 2, shape[1]), np.int64)
    np.add.at(tables[:, 1], (terms, classes[documents]), weights[documents])
    totals = np.zeros(shape[1], np.int64)
    np.add.at(totals, classes, weights)
    tables[:, 0] = totals - tables[:, 1]
    return tables
