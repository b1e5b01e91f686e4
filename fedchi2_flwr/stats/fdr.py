"""Controlling false discoveries: in a batch of tests, and in a stream of them."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.stats.tables import Reals

_GAMMA_EXPONENT = 1.6


def adjusted(pvalues: Reals, method: str) -> Reals:
    """Return p-values adjusted by Benjamini and Hochberg's rule ("bh") or by Holm's."""
    # SciPy has the first rule, but importing its statistics takes longer than most screens.
    if not ((pvalues >= 0) & (pvalues <= 1)).all():
        raise ValueError("p-values must be between 0 and 1")
    order, ranks = np.argsort(pvalues), np.arange(1, len(pvalues) + 1)
    if method == "bh":
        steps = np.minimum.accumulate((pvalues[order] * (len(pvalues) / ranks))[::-1])[::-1]
    else:
        steps = np.maximum.accumulate(pvalues[order] * ranks[::-1])
    return np.asarray(np.minimum(steps, 1)[np.argsort(order)])


@dataclass(frozen=True, kw_only=True)
class SaffronStep:
    """Test `number` of a stream, counted from 1, was `rejected` if `pvalue` <= `level`."""

    number: int
    pvalue: float
    level: float
    rejected: bool


class SaffronRule:
    """SAFFRON: Algorithm 5 in the appendix of "Fed-χ²: Secure Federated Correlation Test"."""

    def __init__(self, alpha: float, w0: float, lambda_: float) -> None:
        if not (0 < w0 <= alpha < 1 and 0 < lambda_ < 1):
            raise InputError("SAFFRON needs 0 < w0 <= alpha < 1 and 0 < lambda_ < 1")
        self.alpha, self.w0, self.lambda_ = alpha, w0, lambda_
        self.tests = 0
        self._gamma_sum = float(scipy.special.zeta(_GAMMA_EXPONENT))
        # Wealth is spent only on tests that are no candidates, so they are the clock.
        self._clock = 0
        self._rejected_at = np.empty(0, np.int64)

    @property
    def level(self) -> float:
        ages = self._clock + 1 - np.append(0, self._rejected_at)
        wealth = np.full(len(ages), self.alpha)
        wealth[:2] = (self.w0, self.alpha - self.w0)[: len(ages)]
        level = (1 - self.lambda_) * float(wealth @ ages**-_GAMMA_EXPONENT) / self._gamma_sum
        return min(level, self.lambda_)

    def decide(self, pvalue: float) -> SaffronStep:
        if not isinstance(pvalue, Real) or math.isnan(pvalue) or not 0 <= pvalue <= 1:
            raise InputError("a p-value must be a number from 0 to 1")
        level, pvalue = self.level, float(pvalue)
        return SaffronStep(
            number=self.tests + 1, pvalue=pvalue, level=level, rejected=pvalue <= level
        )

    def record(self, step: SaffronStep) -> None:
        self.tests += 1
        self._clock += step.pvalue > self.lambda_
        if step.rejected:
            self._rejected_at = np.append(self._rejected_at, self._clock)
