"""How strongly one level differs from a reference, with intervals."""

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


# An estimate, the two ends of its interval, and the confidence.
Interval = tuple[float, float, float, float]


def of_two_by_two(table: Counts, confidence: float) -> Iterator[tuple[Measure, Interval, bool]]:
    """The rows are the level and the reference, and the columns the outcome and the rest.

    A ratio is left out if neither row has the outcome, and the odds ratio if both always have it.
    """
    (a, b), (c, d) = table.tolist()
    if a + c and b + d:
        half = 0.5 * (not table.all())
        cells = a + half, b + half, c + half, d + half
        odds = cells[0] * cells[3] / (cells[1] * cells[2])
        yield "odds_ratio", of_ratio(odds, sum(1 / v for v in cells), confidence), bool(half)
        half = 0.5 * (not (a and c))
        own, n, other, m = a + half, a + b + half, c + half, c + d + half
        variance = 1 / own - 1 / n + 1 / other - 1 / m
        yield "risk_ratio", of_ratio(own / n / (other / m), variance, confidence), bool(half)
    p, q = a / (a + b), c / (c + d)
    (p_low, p_high), (q_low, q_high) = _wilson(p, a + b, confidence), _wilson(q, c + d, confidence)
    below, above = math.hypot(p - p_low, q_high - q), math.hypot(p_high - p, q - q_low)
    yield "risk_difference", (p - q, p - q - below, p - q + above, confidence), False


def of_ratio(ratio: float, log_variance: float, confidence: float) -> Interval:
    reach = math.exp(_quantile(confidence) * math.sqrt(log_variance))
    return ratio, ratio / reach, ratio * reach, confidence


def _wilson(share: float, n: int, confidence: float) -> tuple[float, float]:
    pull = _quantile(confidence) ** 2 / n
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


def _quantile(confidence: float) -> float:
    return -NormalDist().inv_cdf((1 - confidence) / 2)
