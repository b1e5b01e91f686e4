"""Testing tables under differential privacy, with a null that includes the noise.

Each opened cell is its count plus noise of variance σ². Under the null, a cell that expects E
records then varies by about E + σ², and not by E. With E = 25 and σ = 10, Pearson's statistic would
be five times too large, and χ² would reject most independent tables [1]. So the statistic is

    Σ (noisy - E)² / (E + σ²).

That is not χ² either, because E is fitted to noisy marginals, and not with these weights. The
p-value comes from a parametric bootstrap, like the Monte Carlo tests of [1]:

1. Fit the null hypothesis to the noisy table.
2. Draw tables of Poisson counts from the fit. The true marginals and the number of records are
   unknown, so there is nothing to condition on.
3. Add normal noise of variance σ² to each.
4. Fit each afresh, and compute its statistic.

The p-value is approximate, since the fit stands in for the truth. All of this uses only the noisy
table, so it spends no more of the privacy budget.

References
----------
.. [1] Gaboardi, Lim, Rogers and Vadhan, "Differentially Private Chi-Squared Hypothesis Testing:
   Goodness of Fit and Independence Testing".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import Inference
from fedchi2_flwr.inference.two_way import TwoWay
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.releases.catalog import NoisyCells
from fedchi2_flwr.releases.protections.noisy.noisy_counts import NoisyValues
from fedchi2_flwr.releases.summands.sketching import KnownMarginals
from fedchi2_flwr.stats import montecarlo
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Table

_NOISE = Template(
    "noise",
    "Every count carries noise with a standard deviation of {deviation:.3g}. The statistic is "
    "weighted for that, and is not Pearson's. Record counts are noisy too.",
)


class NullModel(NamedTuple):
    """The null hypothesis, fitted to noisy tables: one, or a stack."""

    # What deviations are measured from. Noise can make it negative.
    centre: Reals
    # Counts that are never negative, to weight the cells by and to draw tables from.
    expected: Reals


@dataclass(frozen=True, kw_only=True, eq=False)
class Noisy(TwoWay):
    """A statistic of noisy counts, whose marginals and number of records are noisy too."""

    has_asymptotic_null: ClassVar[bool] = False

    bootstrap: montecarlo.Null

    @property
    @override
    def null(self) -> montecarlo.Null:
        return self.bootstrap

    @override
    def infer(
        self,
        rules: PValues,
        rng: np.random.Generator,
        draws: int | None = None,
        level: float | None = None,
        shared: montecarlo.Draws | None = None,
        enough: int | None = None,
    ) -> Inference:
        """Test by the bootstrap, whatever the counts. There is no other p-value to fall back on."""
        most = draws or rules.simulations or self.null.affordable_draws()
        pvalue, simulation = montecarlo.simulate(
            self.null, self.statistic, self.tolerance, most, rng, enough
        )
        finding = replace(
            self.untested(),
            statistic=self.statistic,
            pvalue=pvalue,
            pvalue_method="bootstrap",
            at_floor=pvalue <= simulation.floor,
        )
        return Inference(finding=finding, tested=self.statistic, simulation=simulation)


def release_for(
    tables: tuple[Table, ...],
    method: str,
    rules: PValues,
    draft: PlanBuilder,
    known: KnownMarginals | None = None,
) -> NoisyCells:
    """Return the release of these tables with noise, or refuse settings that cannot go with it."""
    if method not in ("auto", "table") or known:
        raise InputError(
            "epsilon adds noise to the pooled table, so it goes with method 'auto', 'table' or "
            "'paper', and not with known marginals"
        )
    refuse_asymptotic(rules)
    return NoisyCells(tables=tables, privacy=draft.budget())


def refuse_asymptotic(rules: PValues) -> None:
    """Refuse a study that insists on the usual p-value for noisy counts."""
    if rules.pvalue == "asymptotic":
        raise InputError("the asymptotic p-value ignores the noise, so epsilon needs pvalue='auto'")


def independence(run: FinishedRun) -> list[Noisy]:
    """Measure each noisy table's departure from independence."""
    tables, variance = noisy_tables(run)
    return [independence_of(table, variance) for table in tables]


def independence_of(noisy: Reals, variance: float) -> Noisy:
    """Measure one table's departure from independence. Each count's noise has this `variance`."""
    # Noise hides which levels are empty, so all of them count.
    dof = math.prod(levels - 1 for levels in noisy.shape)
    return bootstrapped(noisy, variance, _fit_independence, dof)


def noisy_tables(run: FinishedRun) -> tuple[list[Reals], float]:
    """Return the pooled tables with noise, and the noise's variance σ². Warn of the noise."""
    tables = run.values(NoisyValues)
    variance = tables[0].variance
    run.warn(_NOISE(deviation=math.sqrt(variance)))
    return [layer for table in tables for layer in table.values], variance


def bootstrapped(
    noisy: Reals, variance: float, fit: Callable[[Reals], NullModel], dof: int
) -> Noisy:
    """Measure a noisy table's departure from the null hypothesis that `fit` fits.

    `variance` is σ². `dof` is only reported, and plays no part in the p-value.

    >>> noisy = np.array([[35.0, 15.0], [15.0, 35.0]])
    >>> bootstrapped(noisy, 100.0, _fit_independence, dof=1).statistic  # 4 · 10² / (25 + 100)
    3.2
    """

    def statistic(tables: Reals) -> Reals:
        centre, expected = fit(tables)
        values: Reals = ((tables - centre) ** 2 / (expected + variance)).sum(axis=(-2, -1))
        return values

    def draw(rng: np.random.Generator, count: int) -> Reals:
        shape = (count, *noisy.shape)
        counts = rng.poisson(fit(noisy).expected, shape)
        noise = rng.normal(0, math.sqrt(variance), shape)
        return statistic(counts + noise)

    return Noisy(
        rows=_rounded(noisy.sum(axis=1)),
        columns=_rounded(noisy.sum(axis=0)),
        n=max(round(noisy.sum()), 0),
        dof=dof,
        statistic=float(statistic(noisy)),
        bootstrap=montecarlo.Null(draw, noisy.size),
    )


def _fit_independence(tables: Reals) -> NullModel:
    """Fit row total · column total / N to one table, or to each of a stack."""
    rows = tables.sum(axis=-1)
    columns = tables.sum(axis=-2)
    n = np.maximum(rows.sum(axis=-1, keepdims=True), 1)

    def product(rows: Reals, columns: Reals) -> Reals:
        return np.asarray(rows[..., :, None] * (columns / n)[..., None, :])

    # Clipping the marginals at zero would move records from the real levels to empty ones. That
    # misfit would pass for an association, so the centre is left unclipped.
    return NullModel(
        centre=product(rows, columns),
        expected=product(_nearest_counts(rows, n), _nearest_counts(columns, n)),
    )


def _nearest_counts(values: Reals, total: Reals) -> Reals:
    """Return the nearest non-negative vector with this total: the projection onto a simplex.

    All values are lowered by one amount, and stop at 0. If k of them stay positive, that amount is
    (the sum of the k largest - total) / k, and the right k is the one that makes it largest.

    >>> _nearest_counts(np.array([60.0, 46.0, -6.0]), np.array([100.0])).tolist()
    [57.0, 43.0, 0.0]
    """
    descending = -np.sort(-values, axis=-1)
    k = np.arange(1, values.shape[-1] + 1)
    amounts = (descending.cumsum(axis=-1) - total) / k
    nearest: Reals = np.maximum(values - amounts.max(axis=-1, keepdims=True), 0)
    return nearest


def _rounded(values: Reals) -> Counts:
    return np.maximum(np.rint(values), 0).astype(np.int64)
