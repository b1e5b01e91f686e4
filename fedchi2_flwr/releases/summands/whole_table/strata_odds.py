"""For a 2×2 table: the common odds ratio, the variance of its logarithm, and its homogeneity."""

import math
from typing import NamedTuple

from fedchi2_flwr.releases.summands.whole_table.crude_table import RoundedStatistic, check_at_least
from fedchi2_flwr.releases.summands.whole_table.strata_sources import OddsSums, StrataSource
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Program, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.stats import sparse_strata


class CommonOdds(NamedTuple):
    """Mantel and Haenszel's Σ ad/n over Σ bc/n, and Robins, Breslow and Greenland's variance.

    Each is rounded, and its error bounds the logarithm of the factor by which that has moved it.
    """

    ratio: float
    log_variance: float
    ratio_error: float
    variance_error: float


class BreslowDay(NamedTuple):
    """Breslow and Day's statistic with Tarone's correction, and its degrees of freedom."""

    statistic: float
    dof: int
    step: float


class OddsOpening:
    """Adds the odds ratio to a stage, if each of its four cells rests on `min_cell` records.

    Only a stratum that has both a and d adds to Σ ad/n. If those strata had one a between them, the
    variance would show it. The ratio is opened to within `share` of its standard error, and the
    standard error to within a quarter of `share` of itself.
    """

    def __init__(
        self, stage: Stage, sums: OddsSums, n: int, min_cell: int, share: float, gate: Check
    ) -> None:
        self._gate = check_at_least(stage, sums.paired, min_cell - 0.5, n, gate)
        # Each sum is then at least k / n, and at most n / 4.
        reciprocals = routines.reciprocal(sums.products, min_cell / n, n / 4, error=1e-9)
        ratio = sums.products[0] * reciprocals[1]
        outer = reciprocals[:, None] * reciprocals[None, :]
        log_variance = (sums.weighted * outer).sum() / 2

        # The standard error is least in a single balanced table, where it is 4 / √n.
        ratio_bits = _bits_for(share * 4 / math.sqrt(n))
        variance_bits = _bits_for(share / 2)
        self._errors = [1 / (2**bits - 1) for bits in (ratio_bits, variance_bits)]
        self._ratio = routines.open_significant(
            stage, ratio, ratio_bits, 1 / n**2, n**2, [self._gate]
        )
        self._log_variance = routines.open_significant(
            stage, log_variance, variance_bits, 1 / n, 2 * n, [self._gate]
        )

    @property
    def opened(self) -> CommonOdds | None:
        """Once the stage is over: the estimates, or None if they stayed sealed."""
        if not self._gate.all_passed:
            return None
        return CommonOdds(
            float(self._ratio.values), float(self._log_variance.values), *self._errors
        )


def homogeneity(
    source: StrataSource, strata: Sealed, ratio: float, n: int, step: float
) -> Program[BreslowDay | None]:
    """Test that the informative `strata` have one odds ratio.

    Nothing is opened, not even their number, if there is only one, or if they are too sparse for
    the rule of `sparse_strata`.
    """
    # An informative stratum has two records or more. Below this variance, one stratum alone is
    # twice as sparse as all may be together.
    least_variance = min(1 / 64, 0.1 / sparse_strata.most_sparseness(n // 2))
    sums = yield from source.homogeneity_sums(ratio, least_variance)

    stage = Stage()
    # The bound grows with the root of the degrees of freedom, so both sides are squared.
    bound = sparse_strata.most_sparseness(1) ** 2
    room = bound * (strata - 1) - sums.sparseness * sums.sparseness
    is_dense = check_at_least(stage, room, 0, bound * n)
    per_variance = routines.reciprocal(sums.variance, least_variance, n, error=1e-9)
    statistic = sums.squares - (sums.deviation * sums.deviation) * per_variance
    opened = RoundedStatistic.open(stage, statistic, step, n * n / least_variance, is_dense)
    dof = stage.open(strata - 1, 1, limit=None, only_if=[is_dense])
    yield stage
    return BreslowDay(opened.value, int(dof.multiples), step) if is_dense.all_passed else None


def _bits_for(error: float) -> int:
    """Return how many significant bits keep a relative error within `error`."""
    _, exponent = math.frexp(error)
    return max(1 - exponent, 2)
