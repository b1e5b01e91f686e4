"""From a measured statistic to its p-value, and whether that p-value can be trusted.

The p-value is normally the upper tail of χ². That is a limit for large expected counts, and can be
far too small without them. Take the table [[1, 0], [0, 19]]. Its statistic is 20, for which χ²
gives 0.000008. But under independence the first row's one record falls in the first column once in
20 times, so the true p-value is 0.05.

A table is *sparse* if it breaks Cochran's rule [1]: no expected count below 1, and at most a fifth
below 5. The setting `pvalue` then decides, and `Finding.pvalue_method` records the outcome:

=============  ===========  ==============================
`pvalue`       Well filled  Sparse
=============  ===========  ==============================
"auto"         χ²           Simulated [2]
"asymptotic"   χ²           χ², marked as unreliable
"monte-carlo"  Simulated    Simulated
=============  ===========  ==============================

Under "auto", a sparse table also keeps its unreliable χ² p-value if it has no null to draw from, or
over a million cells. A batch needs much smaller p-values than a single test. So it checks the far
tail too (`Measurement.is_skewed_in_tail`), and takes an exact tail or a bound in place of a
simulation where it can (`Measurement.tail`).

References
----------
.. [1] Cochran, "Some Methods for Strengthening the Common χ² Tests".
.. [2] Besag and Clifford, "Sequential Monte Carlo p-values".
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.shared_settings import PValues
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats import montecarlo, tables
from fedchi2_flwr.stats.montecarlo import Draws, Null, Simulation
from fedchi2_flwr.stats.tables import Reals

# Past this size, even the fewest draws take too long for a simulation that nobody asked for.
_MOST_CELLS_BY_DEFAULT = 1_000_000
# Cochran's rule vouches for p-values near the usual levels, and not for those below this.
_FAR_TAIL = 0.01
# A cell without skewness is normal, which a gamma distribution reaches only at an infinite shape.
_LEAST_SQUARED_SKEWNESS = 1e-6

_SPARSE = (
    "The asymptotic p-value is unreliable here: {below_five:.0%} of the expected counts are below "
    "5, and the smallest is {smallest:.2g}. "
)
_SIMULATED = Template(
    "sparse-simulated", _SPARSE + "The p-value was simulated instead.", quiet=True
)
_NOT_SIMULATED = Template("sparse", _SPARSE + "Merge rare levels, or use pvalue='monte-carlo'.")
_CANNOT_SIMULATE = Template("sparse-without-null", _SPARSE + "Merge rare levels.")


class TailBound(NamedTuple):
    """An upper bound on a p-value, found without simulation. It may be the p-value itself."""

    pvalue: float
    is_exact: bool


NO_BOUND = TailBound(1.0, is_exact=False)


class _PValue(NamedTuple):
    value: float
    method: str
    simulation: Simulation | None = None

    @property
    def at_floor(self) -> bool:
        """Whether the true p-value may be smaller than this method could show."""
        if self.simulation:
            return self.value <= self.simulation.floor
        return self.method == "bound"


@dataclass(frozen=True, kw_only=True)
class Inference:
    """The test of one table, and how its p-value came about."""

    finding: Finding
    # The value that was looked up in the reference distribution.
    tested: float
    # Whether χ² approximates this table's null poorly, whichever p-value was used.
    sparse: bool = False
    simulation: Simulation | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    """What a release established about one table. Subclasses say how it behaves under the null.

    A subclass must supply `expected`. The other defaults describe a statistic that tends to χ² with
    `dof` degrees of freedom, and cannot be simulated.

    Attributes
    ----------
    n
        The number of records.
    dof
        The degrees of freedom. With none, there is nothing to test.
    statistic
        The statistic, without Yates' correction.
    resolution
        A bound on the keepers' rounding of the statistic, or None if it was not sealed.
    """

    has_asymptotic_null: ClassVar[bool] = True

    n: int
    dof: int
    statistic: float
    resolution: float | None = None

    @property
    def tested(self) -> float:
        """The value to look up in the reference distribution, which need not be the statistic."""
        return self.statistic

    @property
    def reference_dof(self) -> int:
        """The degrees of freedom of the χ² distribution in which `tested` is looked up."""
        return self.dof

    @property
    def tolerance(self) -> float:
        """How near to `tested` a simulated value counts as a tie, given the keepers' rounding."""
        return self.resolution or 0.0

    @property
    def null(self) -> Null | None:
        """The distribution of `tested` under the null hypothesis, if it can be drawn from."""
        return None

    def expected(self) -> Reals:
        """Return the counts that the null hypothesis predicts. All must be positive."""
        raise NotImplementedError

    def is_sparse(self) -> bool:
        """Whether the counts are too small for χ² to give a p-value near the usual levels."""
        return not tables.meets_cochran(self.expected())

    def tail(self) -> TailBound:
        """Return a bound on the p-value that holds however sparse the table is."""
        return NO_BOUND

    def allowance(self) -> float:
        """Return the factor by which `null` may understate the tail of a sparse table."""
        return 1.0

    def skewness(self) -> tuple[Reals, Reals]:
        """Return each cell's skewness under the null, and its share of the degrees of freedom.

        By default the cells are independent Poisson counts, whose skewness is 1/√E.
        """
        expected = self.expected()
        return 1 / np.sqrt(expected), np.ones_like(expected)

    def is_skewed_in_tail(self, statistic: float, asymptotic: float, level: float) -> bool:
        """Whether the `asymptotic` p-value is too far out for these counts, despite Cochran's rule.

        A cell that expects 5 records and has 15 is 4.5 standard deviations out, for which χ² gives
        0.000008. A Poisson count gets that far with probability 0.0002. At a `level` of 0.05 the
        difference changes nothing, but at 0.05/2,000 it makes a false discovery.

        So a table fails if skewness could add half as much again to its p-value, or to the level if
        that is larger. This is a rule of thumb. It applies only if the reference has the table's
        own degrees of freedom, since otherwise the cells are not the terms of that χ².
        """
        if asymptotic >= _FAR_TAIL or self.reference_dof != self.dof:
            return False
        missed = _tail_missed_by_chi2(statistic, self.dof, *self.skewness())
        return missed > max(asymptotic, level) / 2

    def without_noise(self) -> "Measurement":
        """Return the measurement without the keepers' rounding, where that can be told apart."""
        return self

    def corrected(self) -> float | None:
        """Return the statistic with Yates' correction, or None where that does not apply."""
        return None

    def described(self, finding: Finding) -> Finding:
        """Add the estimates that go with the test, such as Cramér's V or an interval."""
        return finding

    def infer(
        self,
        rules: PValues,
        rng: np.random.Generator,
        draws: int | None = None,
        level: float | None = None,
        shared: Draws | None = None,
        enough: int | None = None,
    ) -> Inference:
        """Test a table that has degrees of freedom. Only a batch passes more than two arguments.

        Parameters
        ----------
        rules
            The analyst's settings.
        rng
            The source of the simulated tables.
        draws
            The most tables to draw, where 0 rules out simulation. By default `rules.simulations`,
            or as many as are affordable.
        level
            The smallest level at which the p-value will be judged, for `is_skewed_in_tail`.
        shared
            What has been drawn for other tables, to reuse if their null is the same.
        enough
            How many extreme draws end the simulation. Setting it also lets `tail` take the place
            of a simulation that the analyst did not ask for.
        """
        clean = self.without_noise()
        corrected = clean.corrected() if rules.correction else None
        statistic = clean.statistic if corrected is None else corrected
        tested = clean.tested if corrected is None else corrected
        asymptotic = float(scipy.special.chdtrc(self.reference_dof, tested))
        pvalue = _PValue(asymptotic, "asymptotic")

        sparse = self.is_sparse()
        if level and not sparse:
            sparse = self.is_skewed_in_tail(statistic, asymptotic, level)

        null = None if draws == 0 else _null_to_simulate(self.null, sparse, rules)
        if null:
            # Yates' correction only brings χ² nearer to the discrete null, which is now at hand.
            tested = clean.tested
            most = draws or rules.simulations or null.affordable_draws()
            bound = clean.tail() if enough and rules.pvalue == "auto" else NO_BOUND
            simulation_floor = 1 / (most + 1)
            if bound.is_exact:
                pvalue = _PValue(bound.pvalue, "exact")
            elif bound.pvalue <= simulation_floor:
                pvalue = _PValue(bound.pvalue, "bound")
            else:
                if shared:
                    null = shared.shared(null)
                share, simulation = montecarlo.simulate(
                    null, tested, self.tolerance, most, rng, enough
                )
                pvalue = _with_allowance(share, simulation, self.allowance() if sparse else 1.0)

        finding = replace(
            self.untested(),
            statistic=statistic,
            pvalue=pvalue.value,
            correction=corrected is not None,
            pvalue_method=pvalue.method,
            pvalue_asymptotic=asymptotic,
            at_floor=pvalue.at_floor,
            reliable=not sparse or pvalue.method != "asymptotic",
        )
        return Inference(
            finding=clean.described(finding),
            tested=tested,
            sparse=sparse,
            simulation=pvalue.simulation,
        )

    def untested(self) -> Finding:
        """Return the finding for a table with nothing to test. `infer` starts from it too."""
        return Finding(
            name="", statistic=0.0, pvalue=1.0, dof=self.dof, n=self.n, pvalue_adjusted=1.0
        )


def single_result(
    analysis: str, method: str, measured: Measurement, rules: PValues, run: FinishedRun
) -> Chi2Result:
    """Test an analysis's only table, and warn if it is sparse."""
    inference = measured.infer(rules, run.rng)
    if inference.sparse:
        if measured.null is None:
            warning = _CANNOT_SIMULATE
        elif inference.simulation:
            warning = _SIMULATED
        else:
            warning = _NOT_SIMULATED
        expected = measured.expected()
        run.warn(warning(below_five=(expected < 5).mean(), smallest=expected.min()))
    return as_result(analysis, method, measured, inference)


def as_result(
    analysis: str, method: str, measured: Measurement, inference: Inference
) -> Chi2Result:
    """Return the result of a single test, with all that a reader needs to check its p-value."""
    return Chi2Result.from_finding(
        inference.finding,
        analysis=analysis,
        method=method,
        tested=inference.tested,
        reference_dof=measured.reference_dof,
        simulation=inference.simulation,
        resolution=measured.resolution,
    )


def _with_allowance(pvalue: float, simulation: Simulation, allowance: float) -> _PValue:
    """Raise a simulated p-value by the factor that its null may understate it."""
    if allowance > 1:
        pvalue = min(allowance * pvalue, 1.0)
        simulation = simulation.scaled(allowance)
    return _PValue(pvalue, "monte-carlo", simulation)


def _tail_missed_by_chi2(statistic: float, dof: int, skewness: Reals, weights: Reals) -> float:
    """Estimate what χ² misses: the chance that one small, skewed count gives such a statistic.

    If the other dof - 1 terms have their mean of 1, that count is z = √(statistic - (dof - 1))
    standard deviations out. Each cell is modelled as a gamma variable of the same skewness γ, which
    has the shape, mean and variance 4/γ². What its two tails beyond z hold over the normal's is
    summed over the cells, by their `weights`.
    """
    z = math.sqrt(max(statistic - (dof - 1), 0))
    shape = 4 / np.maximum(skewness**2, _LEAST_SQUARED_SKEWNESS)
    distance = z * np.sqrt(shape)
    upper_tail = scipy.special.gammaincc(shape, shape + distance)
    lower_tail = scipy.special.gammainc(shape, np.maximum(shape - distance, 0))
    normal_tails = 2 * scipy.special.ndtr(-z)
    return float((weights * (upper_tail + lower_tail - normal_tails)).sum())


def _null_to_simulate(null: Null | None, sparse: bool, rules: PValues) -> Null | None:
    """Return the null to draw from, or None if the p-value stays asymptotic."""
    if rules.pvalue == "monte-carlo":
        if null is None:
            raise InputError(
                f"a simulated p-value is limited to {montecarlo.MAX_RECORDS:,} records; "
                "use pvalue='asymptotic'"
            )
        return null
    if rules.pvalue == "auto" and sparse and null and null.cells <= _MOST_CELLS_BY_DEFAULT:
        return null
    return None
