"""Contingency tables: checking counts, and what follows from cells or marginals.

A table has cells v, row totals `rows`, column totals `columns` and N records. Under independence a
cell's expected count is E = row total · column total / N. Every test assumes independent records.

References
----------
.. [1] Pearson, "On the Criterion that a Given System of Deviations from the Probable in the Case of
   a Correlated System of Variables is Such that it Can be Reasonably Supposed to have Arisen from
   Random Sampling".
.. [2] Cochran, "Some Methods for Strengthening the Common χ² Tests".
.. [3] Yates, "Contingency Tables Involving Small Numbers and the χ² Test".
.. [4] Haldane, "The Mean and Variance of χ², When Used as a Test of Homogeneity, When Expectations
   are Small".
.. [5] Cramér, "Mathematical Methods of Statistics".
"""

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
    """Return (r - 1)(c - 1), where r and c count only the levels that some record has."""
    filled_rows = int(np.count_nonzero(rows))
    filled_columns = int(np.count_nonzero(columns))
    return max(filled_rows - 1, 0) * max(filled_columns - 1, 0)


def expected_counts(rows: Counts, columns: Counts) -> Reals:
    """Return the table E that independence predicts from the marginals."""
    return np.outer(rows / rows.sum(), columns.astype(np.float64))


def without_empty_levels(table: Counts) -> Counts:
    """Drop the rows and columns that hold no record, whose expected counts would be 0."""
    return table[np.ix_(table.any(axis=1), table.any(axis=0))]


def pearson(tables: Counts, expected: Reals) -> Reals:
    """Return Pearson's statistic Σ (v - E)² / E, for one table or for each table of a stack [1].

    Every E must be positive. Under independence the statistic tends to χ² as the E grow.
    """
    deviations = tables - expected
    statistics: Reals = np.einsum("...ij,...ij->...", deviations, deviations / expected)
    return statistics


def meets_cochran(expected: Reals) -> bool:
    """Whether χ² approximates well: no E is below 1, and at most a fifth are below 5 [2]."""
    return bool(meet_cochran(expected.reshape(1, -1))[0])


def meet_cochran(stack: Reals) -> NDArray[np.bool_]:
    """Say for each table of a stack whether it `meets_cochran`."""
    expected = stack.reshape(len(stack), -1)
    below_five = np.count_nonzero(expected < 5, axis=1)
    return np.asarray((expected.min(axis=1) >= 1) & (below_five <= expected.shape[1] / 5))


def yates(statistic: float, expected: Reals) -> float:
    """Apply Yates' continuity correction to a statistic with one degree of freedom [3].

    All cells then differ from their E by the same amount d, so the statistic is d² Σ 1/E. That
    gives d without the cells, and the corrected statistic is max(d - 1/2, 0)² Σ 1/E.

    >>> round(yates(20.0, np.full((2, 2), 20.0)), 2)  # d is 10
    18.05
    """
    weight = float((1 / expected).sum())
    deviation = math.sqrt(statistic / weight)
    return max(deviation - 0.5, 0.0) ** 2 * weight


def nearest_attainable(statistic: float, expected: Reals) -> float:
    """Undo the keepers' rounding of a statistic with one degree of freedom.

    The statistic is (v - E)² Σ 1/E for the first cell, and v is a whole number. So only separate
    values can occur. This uses nothing but what the server already knows.

    >>> round(nearest_attainable(19.99996, np.full((2, 2), 20.0)), 9)  # v is 10 or 30
    20.0
    """
    weight = float((1 / expected).sum())
    centre = float(expected.flat[0])
    deviation = math.sqrt(statistic / weight)
    first_cells = (round(centre - deviation), round(centre + deviation))
    attainable = [(cell - centre) ** 2 * weight for cell in first_cells]
    return min(attainable, key=lambda value: abs(value - statistic))


def tail_bound(rows: Counts, columns: Counts, statistic: float) -> float:
    """Bound the p-value from above, however sparse the table. The marginals must be positive.

    Given the marginals, Pearson's statistic has the exact mean μ = N dof / (N - 1), and the exact
    variance of Haldane [4]:

        σ² = 2N / (N - 3) · (ν_r - τ_r)(ν_c - τ_c) + N² / (N - 1) · τ_r τ_c

    `_haldane_terms` gives ν and τ for the rows and for the columns. By Cantelli's inequality, the
    statistic exceeds μ by t > 0 with probability at most σ² / (σ² + t²).
    """
    n = int(rows.sum())
    if n <= 3:
        return 1.0
    excess = statistic - n * degrees_of_freedom(rows, columns) / (n - 1)
    if excess <= 0:
        return 1.0
    nu_r, tau_r = _haldane_terms(rows, n)
    nu_c, tau_c = _haldane_terms(columns, n)
    variance = 2 * n / (n - 3) * (nu_r - tau_r) * (nu_c - tau_c)
    variance = max(variance + n * n / (n - 1) * tau_r * tau_c, 0)
    return variance / (variance + excess**2)


def tail_bound_for_any_rows(row_count: int, columns: Counts, statistic: float) -> float:
    """Return the largest `tail_bound` over all ways to share the records among that many rows.

    The row totals enter the variance only through Σ 1/total, and linearly. So the largest is at
    one of the extremes: where the totals are even, or where all rows but one have a single record.
    """
    n = int(columns.sum())
    even = np.full(row_count, n // row_count)
    even[: n % row_count] += 1
    lopsided = np.ones(row_count, np.int64)
    lopsided[0] = n - (row_count - 1)
    return max(tail_bound(rows, columns, statistic) for rows in (even, lopsided))


def _haldane_terms(totals: Counts, n: int) -> tuple[float, float]:
    """Return ν and τ for one side's totals. τ is 0 if they are all equal."""
    levels = len(totals)
    nu = (levels - 1) * (n - levels) / (n - 1)
    tau = (n * float((1 / totals).sum()) - levels**2) / (n - 2)
    return nu, tau


def cramers_v(statistic: float, n: int, rows: Counts, columns: Counts) -> float:
    """Return Cramér's V = √(χ² / (N (min(r, c) - 1))), from the uncorrected statistic [5].

    It is capped at 1, which an estimated statistic could exceed.
    """
    smaller = min(int(np.count_nonzero(rows)), int(np.count_nonzero(columns)))
    return min(math.sqrt(statistic / (n * (smaller - 1))), 1.0)


def cramers_v_beyond_chance(
    statistic: float, n: int, row_count: int, column_count: int
) -> float | None:
    """Return Cramér's V on a scale whose 0 is what chance gives, and not perfect agreement.

    Under independence the statistic has the mean μ = N dof / (N - 1), and its greatest value is
    M = N (min(r, c) - 1). V is √(χ² / M), and this is √((χ² - μ) / (M - μ)), or 0 below μ.
    It is None if M = μ, as when no two records share a column: chance then sorts them perfectly.

    Deal 1,500 records of 100 classes to 10 sites at random, and χ² is near its 891 dof:

    >>> round(math.sqrt(891 / (1500 * 9)), 2), cramers_v_beyond_chance(891, 1500, 10, 100)
    (0.26, 0.0)
    """
    by_chance = n * (row_count - 1) * (column_count - 1) / (n - 1)
    greatest = n * (min(row_count, column_count) - 1)
    if max(row_count, column_count) >= n:
        return None
    if statistic <= by_chance:
        return 0.0
    return min(math.sqrt((statistic - by_chance) / (greatest - by_chance)), 1.0)


def presence_tables(
    documents: Counts, terms: Counts, classes: Counts, weights: Counts, shape: tuple[int, int]
) -> Counts:
    """Return one (absent, present) × class table for each term.

    `documents` and `terms` list the distinct (document, term) pairs. `classes` and `weights` have
    one entry for each document. `shape` is the number of terms and the number of classes.
    """
    term_count, class_count = shape
    tables = np.zeros((term_count, 2, class_count), np.int64)
    present = tables[:, 1]
    np.add.at(present, (terms, classes[documents]), weights[documents])
    totals = np.zeros(class_count, np.int64)
    np.add.at(totals, classes, weights)
    tables[:, 0] = totals - present
    return tables
