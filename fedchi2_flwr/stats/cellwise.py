"""What can be said once the pooled table is known: residuals, other divergences, Fisher's test."""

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


@dataclass(frozen=True, kw_only=True)
class Divergence:
    statistic: float
    pvalue_asymptotic: float


@dataclass(frozen=True, kw_only=True)
class TableDetails:
    """What method "table" adds. Residuals are standardised; "log-likelihood" is the G-test.

    Under `min_cell`, a withheld row is None, and `merged` is the sum of all such rows.
    """

    counts: tuple[tuple[int, ...] | None, ...]
    residuals: tuple[tuple[float, ...] | None, ...]
    divergences: dict[str, Divergence | None]
    fisher_pvalue: float | None
    fisher_simulated: bool
    merged: tuple[int, ...] | None = None
    fisher_at_floor: bool = False

    @classmethod
    def of(cls, counts: Counts, residuals: Reals) -> "TableDetails":
        """The counts and residuals, without further tests."""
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
    """In a table of one row or column, no cell can stand out."""
    rows, columns = table.sum(axis=1), table.sum(axis=0)
    expected, n = expected_counts(rows, columns), rows.sum()
    variances = expected * np.outer(1 - rows / n, 1 - columns / n)
    return TableDetails.of(
        table, (table - expected) / np.sqrt(np.where(variances, variances, np.inf))
    )


def describe(table: Counts, correction: bool, rng: np.random.Generator) -> TableDetails:
    """Describe a table that has no empty row or column."""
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
    if table.sum() > montecarlo.MAX_RECORDS or table.size > _MOST_CELLS_FOR_FISHER:
        return None, False
    if table.shape == (2, 2):
        return float(scipy.stats.fisher_exact(table).pvalue), False
    rows, columns = table.sum(axis=1), table.sum(axis=0)
    baseline = scipy.special.gammaln(expected_counts(rows, columns) + 1)

    def rarity(tables: Counts) -> Reals:
        logs: Reals = (scipy.special.gammaln(tables + 1.0) - baseline).sum(axis=(-2, -1))
        return logs

    null = montecarlo.Null(
        lambda rng, count: rarity(montecarlo.null_tables(rows, columns, rng, count)), table.size
    )
    draws = null.affordable_draws(montecarlo.DEFAULT_EFFORT // 4)
    pvalue, simulation = montecarlo.simulate(null, float(rarity(table)), 1e-7, draws, rng)
    return pvalue, pvalue <= simulation.floor
