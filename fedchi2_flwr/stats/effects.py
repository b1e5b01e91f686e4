"""How strongly one level differs from a reference, with intervals.

The counts of a 2×2 table are named like this:

===========  =======  ========
Row          Outcome  The rest
===========  =======  ========
Level        a        b
Reference    c        d
===========  =======  ========

The intervals are large-sample ones, for two independent binomial rows. The risks, and so their
ratio and difference, mean nothing if records were sampled by their outcome.

References
----------
.. [1] Agresti, "Categorical Data Analysis".
.. [2] Newcombe, "Interval Estimation for the Difference between Independent Proportions: Comparison
   of Eleven Methods".
.. [3] Wilson, "Probable Inference, the Law of Succession, and Statistical Inference".
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from fedchi2_flwr.stats.tables import Counts

Measure = Literal["odds_ratio", "risk_ratio", "risk_difference"]


@dataclass(frozen=True, kw_only=True)
class Effect:
    """How much more often `outcome` occurs at `level` of x than at its `reference`.

    It is `corrected` if a zero cell made it necessary to add half a record.
    """

    measure: Measure
    estimate: float
    low: float
    high: float
    level: str
    reference: str
    outcome: str
    confidence: float
    corrected: bool = False


@dataclass(frozen=True, kw_only=True)
class Homogeneity:
    """Breslow and Day's test, with Tarone's correction, that all strata have one odds ratio."""

    statistic: float
    pvalue: float
    dof: int
    # If the keepers rounded the statistic down, the step to which they did.
    step: float | None = None


# An estimate, the two ends of its interval, and the confidence.
Interval = tuple[float, float, float, float]


def of_two_by_two(table: Counts, confidence: float) -> Iterator[tuple[Measure, Interval, bool]]:
    """Yield each measure with its interval, and whether a zero cell had to be corrected.

    Both rows must hold records. Both ratios are left out if neither row has the outcome, or if both
    always have it.
    """
    (a, b), (c, d) = table.tolist()
    if a + c > 0 and b + d > 0:
        has_zero = 0 in (a, b, c, d)
        half = 0.5 if has_zero else 0.0
        odds_ratio = _odds_ratio(a + half, b + half, c + half, d + half, confidence)
        yield "odds_ratio", odds_ratio, has_zero

        lacks_outcome = 0 in (a, c)
        half = 0.5 if lacks_outcome else 0.0
        risk_ratio = _risk_ratio(a + half, a + b + half, c + half, c + d + half, confidence)
        yield "risk_ratio", risk_ratio, lacks_outcome
    yield "risk_difference", _risk_difference(a, a + b, c, c + d, confidence), False


def of_ratio(ratio: float, log_variance: float, confidence: float) -> Interval:
    """Return Wald's interval on the log scale: ratio · exp(± z √log_variance)."""
    factor = math.exp(_quantile(confidence) * math.sqrt(log_variance))
    return ratio, ratio / factor, ratio * factor, confidence


def _odds_ratio(a: float, b: float, c: float, d: float, confidence: float) -> Interval:
    """Return ad / bc, with Woolf's variance of its logarithm [1]."""
    log_variance = sum(1 / cell for cell in (a, b, c, d))
    return of_ratio(a * d / (b * c), log_variance, confidence)


def _risk_ratio(a: float, n: float, c: float, m: float, confidence: float) -> Interval:
    """Compare a of n with c of m, with the delta method's variance of the logarithm [1]."""
    log_variance = 1 / a - 1 / n + 1 / c - 1 / m
    return of_ratio((a / n) / (c / m), log_variance, confidence)


def _risk_difference(a: int, n: int, c: int, m: int, confidence: float) -> Interval:
    """Compare a of n with c of m, by Newcombe's hybrid score interval: method 10 of [2]."""
    p = a / n
    q = c / m
    p_low, p_high = _wilson(p, n, confidence)
    q_low, q_high = _wilson(q, m, confidence)
    below = math.hypot(p - p_low, q_high - q)
    above = math.hypot(p_high - p, q - q_low)
    return p - q, p - q - below, p - q + above, confidence


def _wilson(share: float, n: int, confidence: float) -> tuple[float, float]:
    """Return Wilson's score interval: the π for which (share - π)² ≤ z² π (1 - π) / n [3]."""
    shrinkage = _quantile(confidence) ** 2 / n
    centre = share + shrinkage / 2
    half_width = math.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    return (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)


def _quantile(confidence: float) -> float:
    """Return the z of a two-sided interval, such as 1.96 for 0.95."""
    return -NormalDist().inv_cdf((1 - confidence) / 2)
