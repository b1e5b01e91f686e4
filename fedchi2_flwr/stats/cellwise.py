"""What can be said once the pooled table is known: residuals, other divergences, Fisher's test.

The symbols are those of `tables`.

References
----------
.. [1] Haberman, "The Analysis of Residuals in Cross-Classified Tables".
.. [2] Cressie and Read, "Multinomial Goodness-of-Fit Tests".
.. [3] Freeman and Halton, "Note on an Exact Treatment of Contingency, Goodness of Fit and Other
   Problems of Significance".
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from fedchi2_flwr.stats import montecarlo
from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts

CRESSIE_READ_POWERS = {
    "pearson": 1.0,
    "cressie-read": 2 / 3,
    "log-likelihood": 0.0,
    "freeman-tukey": -1 / 2,
    "mod-log-likelihood": -1.0,
    "neyman": -2.0,
}
_MOST_CELLS_FOR_FISHER = 50_000
# Tables whose log-probabilities are this close count as equally likely.
_FISHER_TOLERANCE = 1e-7


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A Cressie-Read statistic, and its p-value from χ² with the table's degrees of freedom.

    For the power λ it is 2 / (λ (λ + 1)) · Σ v ((v / E)^λ - 1). λ = 1 gives Pearson's statistic,
    and the limit at λ = 0 gives the G-test. The p-value needs large expected counts.
    """

    statistic: float
    pvalue_asymptotic: float


@dataclass(frozen=True, kw_only=True)
class TableDetails:
    """What method "table" adds. Residuals are standardised; "log-likelihood" is the G-test.

    Under `min_cell`, a withheld row is None, and `merged` is the sum of all such rows. `bounds`
    then has the least and the most of each cell, unless the whole table is withheld.
    """

    counts: tuple[tuple[int, ...] | None, ...]
    residuals: tuple[tuple[float, ...] | None, ...]
    divergences: dict[str, Divergence | None]
    fisher_pvalue: float | None
    fisher_simulated: bool
    merged: tuple[int, ...] | None = None
    fisher_at_floor: bool = False  # the simulation could give no smaller p-value
    bounds: tuple[tuple[tuple[int, int], ...], ...] | None = None

    @classmethod
    def of(cls, counts: Counts, residuals: Reals) -> "TableDetails":
        """Return the counts and residuals, without further tests."""
        return cls(
            counts=tuple(map(tuple, counts.tolist())),
            residuals=tuple(map(tuple, residuals.tolist())),
            divergences={},
            fisher_pvalue=None,
            fisher_simulated=False,
        )


@dataclass(frozen=True)
class Stratum:
    """One stratum's level of each stratifying column, and its table."""

    levels: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]


def with_residuals(table: Counts) -> TableDetails:
    """Return a table with its standardised residuals [1].

    A cell's residual is (v - E) / √(E (1 - p)(1 - q)), where p and q are its row's and its column's
    share of the records. Under independence it is nearly standard normal if E is large.
    """
    rows = table.sum(axis=1)
    columns = table.sum(axis=0)
    n = rows.sum()
    expected = expected_counts(rows, columns)
    variances = expected * np.outer(1 - rows / n, 1 - columns / n)
    # In a table of one row or column no cell can vary, and all residuals are 0.
    standard_errors = np.sqrt(np.where(variances, variances, np.inf))
    return TableDetails.of(table, (table - expected) / standard_errors)


def describe(table: Counts, correction: bool, rng: np.random.Generator) -> TableDetails:
    """Return the residuals and all further tests of a table that has no empty row or column."""
    fisher, at_floor = _fisher(table, rng)
    return replace(
        with_residuals(table),
        divergences={
            name: _divergence(table, power, correction)
            for name, power in CRESSIE_READ_POWERS.items()
        },
        fisher_pvalue=fisher,
        fisher_at_floor=at_floor,
        fisher_simulated=table.shape != (2, 2),
    )


def _divergence(table: Counts, power: float, correction: bool) -> Divergence | None:
    with np.errstate(divide="ignore", invalid="ignore"):
        test = scipy.stats.chi2_contingency(
            table.astype(float), correction=correction, lambda_=power
        )
    # SciPy gives no finite value for a negative power when a cell is empty.
    if not np.isfinite(test.statistic):
        return None
    return Divergence(statistic=float(test.statistic), pvalue_asymptotic=float(test.pvalue))


def _fisher(table: Counts, rng: np.random.Generator) -> tuple[float | None, bool]:
    """Return Fisher's p-value, or None if the table is too large, and whether it is at its floor.

    It is the probability, given the marginals, of the tables that are no likelier than this one.
    That is summed exactly for 2×2, and simulated for larger tables [3].
    """
    if table.sum() > montecarlo.MAX_RECORDS or table.size > _MOST_CELLS_FOR_FISHER:
        return None, False
    if table.shape == (2, 2):
        return float(scipy.stats.fisher_exact(table).pvalue), False
    rows = table.sum(axis=1)
    columns = table.sum(axis=0)
    # Subtracting a constant from each cell's term keeps the sum small, and so precise.
    baseline = scipy.special.gammaln(expected_counts(rows, columns) + 1)

    def rarity(tables: Counts) -> Reals:
        """Return Σ log v!, which is minus a table's log-probability, up to a constant."""
        logs: Reals = (scipy.special.gammaln(tables + 1.0) - baseline).sum(axis=(-2, -1))
        return logs

    def draw(rng: np.random.Generator, count: int) -> Reals:
        return rarity(montecarlo.null_tables(rows, columns, rng, count))

    null = montecarlo.Null(draw, table.size)
    draws = null.affordable_draws(montecarlo.DEFAULT_EFFORT // 4)
    observed = float(rarity(table))
    pvalue, simulation = montecarlo.simulate(null, observed, _FISHER_TOLERANCE, draws, rng)
    return pvalue, pvalue <= simulation.floor
