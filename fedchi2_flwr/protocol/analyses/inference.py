"""From a measured statistic to a p-value that can be trusted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.run import Run
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats import montecarlo, tables
from fedchi2_flwr.stats.results import Simulation
from fedchi2_flwr.stats.tables import Counts, Reals

# Past this size even the fewest draws take too long to make unasked.
_MOST_CELLS_BY_DEFAULT = 1_000_000
# Cochran's rule vouches for p-values near the usual levels, and not for those below this.
_TAIL = 0.01


@dataclass(frozen=True, kw_only=True, eq=False)
class Measured:
    """What the rounds established about one table."""

    rows: Counts
    columns: Counts
    n: int
    dof: int
    statistic: float  # without Yates' correction; an estimate unless `exact`
    tested: float
    reference_dof: int
    exact: bool = True
    tolerance: float = 0.0
    interval: tuple[float, float] | None = None
    null: montecarlo.Null | None = None
    table: Counts | None = None
    noisy: bool = False
    expectation: Reals | None = None  # where a hypothesis fixes it, and not the marginals

    def expected(self) -> Reals:
        if self.expectation is not None:
            return self.expectation
        rows, columns = self.rows[self.rows > 0], self.columns[self.columns > 0]
        return tables.expected_counts(rows, columns) * (self.n / int(rows.sum()))


@dataclass(frozen=True, kw_only=True)
class Inference:
    statistic: float
    uncorrected: float
    tested: float
    corrected: bool
    pvalue: float
    asymptotic: float | None
    sparse: bool
    simulation: Simulation | None = None

    def is_reliable(self, study: Study) -> bool:
        return study.method != "paper" and (not self.sparse or self.simulation is not None)

    @property
    def pvalue_method(self) -> str:
        if self.asymptotic is None:
            return "bootstrap"
        return "monte-carlo" if self.simulation else "asymptotic"


def infer(
    measured: Measured, run: Run, draws: int | None = None, level: float | None = None
) -> Inference:
    """Infer from one table with degrees of freedom.

    `draws=0` rules out simulation. `level` is the smallest at which the p-value will be judged.
    """
    if measured.noisy and measured.null:
        return _bootstrap(measured.tested, measured.null, run, draws)
    study, expected = run.study, measured.expected()
    statistic, tested, corrected = measured.statistic, measured.tested, False
    if measured.exact and measured.dof == 1 and measured.tolerance:
        statistic = tested = tables.nearest_attainable(statistic, expected)
    uncorrected = statistic
    # A ranking compares tables of all shapes, so selection leaves 2×2 uncorrected too.
    if (
        measured.exact
        and expected.shape == (2, 2)
        and study.correction
        and study.analysis != "select"
    ):
        statistic, corrected = tables.yates(statistic, expected), True
    asymptotic = float(special.chdtrc(measured.reference_dof, statistic if corrected else tested))
    sparse = not tables.meets_cochran(expected)
    if level and not sparse and asymptotic < _TAIL and measured.reference_dof == measured.dof:
        sparse = _skew_in_tail(statistic, measured.dof, expected) > max(asymptotic, level) / 2
    pvalue, simulation = asymptotic, None
    if draws != 0 and (null := _null_to_simulate(measured, sparse, run)):
        most = draws or study.simulations or null.affordable_draws()
        pvalue, simulation = montecarlo.simulate(null, tested, measured.tolerance, most, run.rng)
    return Inference(
        statistic=statistic,
        uncorrected=uncorrected,
        tested=statistic if corrected and not simulation else tested,
        corrected=corrected,
        pvalue=pvalue,
        asymptotic=asymptotic,
        sparse=sparse,
        simulation=simulation,
    )


def result_fields(measured: Measured, run: Run) -> tuple[Inference, dict[str, Any]]:
    """Infer from a study's only table, warn if it is sparse, and return the result's fields."""
    inference = infer(measured, run)
    if inference.sparse:
        expected = measured.expected()
        advice = "The p-value was simulated instead."
        if not inference.simulation:
            advice = "Merge rare levels" + (
                ", or use pvalue='monte-carlo'." if measured.null else "."
            )
        run.warn(
            f"The asymptotic p-value is unreliable here: {(expected < 5).mean():.0%} of the "
            f"expected counts are below 5, and the smallest is {expected.min():.2g}. {advice}"
        )
    return inference, {
        "statistic": inference.statistic,
        "pvalue": inference.pvalue,
        "dof": measured.dof,
        "n": measured.n,
        "interval": measured.interval,
        "confidence": run.study.confidence if measured.interval else None,
        "correction": inference.corrected,
        "reliable": inference.is_reliable(run.study),
        "pvalue_method": inference.pvalue_method,
        "pvalue_asymptotic": inference.asymptotic,
        "tested": inference.tested,
        "reference_dof": measured.reference_dof,
        "simulation": inference.simulation,
        "resolution": run.study.resolution if measured.tolerance else None,
    }


def _skew_in_tail(statistic: float, dof: int, expected: Reals) -> float:
    """Estimate what χ² misses: the chance that one small, skewed count gives such a statistic."""
    z = math.sqrt(max(statistic - (dof - 1), 0))
    poisson = special.gammainc(expected + z * np.sqrt(expected), expected)
    return float((poisson - special.ndtr(-z)).sum())


def _bootstrap(observed: float, null: montecarlo.Null, run: Run, draws: int | None) -> Inference:
    most = draws or run.study.simulations or null.affordable_draws()
    pvalue, simulation = montecarlo.simulate(null, observed, 0, most, run.rng)
    return Inference(
        statistic=observed,
        uncorrected=observed,
        tested=observed,
        corrected=False,
        pvalue=pvalue,
        asymptotic=None,
        sparse=False,
        simulation=simulation,
    )


def _null_to_simulate(measured: Measured, sparse: bool, run: Run) -> montecarlo.Null | None:
    null = measured.null
    if run.study.pvalue == "monte-carlo":
        if null is None:
            raise InputError(
                f"a simulated p-value is limited to {montecarlo.MAX_RECORDS:,} records; "
                "use pvalue='asymptotic'"
            )
        return null
    wanted = run.study.pvalue == "auto" and sparse
    return null if wanted and null and null.cells <= _MOST_CELLS_BY_DEFAULT else None
