"""A model's coefficients and tests, and how they are written to the digits that are accurate."""

import math
from dataclasses import dataclass
from typing import Literal

from fedchi2_flwr.results import phrases

ModelMeasure = Literal["odds_ratio", "rate_ratio", "risk_ratio", "hazard_ratio", "difference"]

INTERCEPT_NAME = "intercept"
# Above this standard error, a ratio's interval is so lopsided that each end needs its own decimals.
_WIDE_ERROR = 1
# A ratio is written as a power of e if its logarithm is beyond the first, or known to the second.
_LARGEST_LOG_RATIO = 12
_LEAST_ERROR_OF_RATIO = 1e-7
# With more decimals than this, or more zeros in front of the point, a number gets an exponent.
_MOST_DECIMALS = 8
_MOST_ZEROS = 3
_LEAST_PVALUE = 0.001


@dataclass(frozen=True, kw_only=True)
class Coefficient:
    """One coefficient with its interval and its test, on the scale of the link.

    Attributes
    ----------
    name
        The column, "intercept", or for an interaction both columns, as in "sex:age".
    level
        The level that is compared with the reference, or None for a number. In an interaction it
        has the level of each categorical column, as in "M:severe".
    estimate, se, low, high
        A log odds ratio, rate, risk or hazard ratio, or a difference, for one unit of a number.
    """

    name: str
    level: str | None
    estimate: float
    se: float
    low: float
    high: float
    pvalue: float


@dataclass(frozen=True, kw_only=True)
class ColumnTest:
    """Wald's test that all `dof` coefficients of a column or an interaction are 0.

    The `statistic` is F if there is a `denominator_dof`, and otherwise χ². It is None if the
    coefficients' covariance could not be inverted.
    """

    name: str
    statistic: float | None
    dof: int
    denominator_dof: int | None
    pvalue: float | None


@dataclass(frozen=True, kw_only=True)
class HazardsTest:
    """Grambsch and Therneau's score test that hazard ratios do not change with time.

    It tests the `dof` coefficients of the term with this `name`, or if that is None, all of the
    model's. The `statistic` is χ². It is None if the test is withheld or cannot be made, and a
    warning then says why.
    """

    name: str | None
    statistic: float | None
    dof: int
    pvalue: float | None


def is_plain_ratio(coefficient: Coefficient) -> bool:
    """Say whether e to its power can be read: it is neither vast nor all but exactly 1."""
    largest = max(abs(coefficient.low), abs(coefficient.high))
    return largest <= _LARGEST_LOG_RATIO and coefficient.se >= _LEAST_ERROR_OF_RATIO


def as_ratio(coefficient: Coefficient) -> str:
    """Write e to the power of a coefficient, with its interval.

    >>> fbs = dict(estimate=0.3281, se=0.2262, low=-0.1152, high=0.7714, pvalue=0.147)
    >>> as_ratio(Coefficient(name="fbs", level="1", **fbs))
    '1.39 (0.89 to 2.16)'
    """
    if not is_plain_ratio(coefficient):
        return f"exp({as_difference(coefficient)})"
    ratio, low, high = map(math.exp, (coefficient.estimate, coefficient.low, coefficient.high))
    # A ratio's error is its logarithm's, times the ratio. The low end keeps at least two digits.
    shared_error = min(ratio * coefficient.se, low)
    texts = [
        to_its_accuracy(number, number if coefficient.se > _WIDE_ERROR else shared_error)
        for number in (ratio, low, high)
    ]
    return "{} ({} to {})".format(*texts)


def as_difference(coefficient: Coefficient) -> str:
    """Write a coefficient as it is, with its interval."""
    numbers = coefficient.estimate, coefficient.low, coefficient.high
    return "{} ({} to {})".format(*(to_its_accuracy(number, coefficient.se) for number in numbers))


def to_its_accuracy(number: float, error: float) -> str:
    """Write a number down to the second digit of its error, since a fit is good to 1% of that.

    >>> to_its_accuracy(-1.23456, 0.031), to_its_accuracy(123456, 2100)
    ('−1.235', '123,500')
    """
    decimals = 1 - math.floor(math.log10(error))
    # Adding 0 turns a negative zero into 0.
    rounded = round(number, decimals) + 0.0
    if -_MOST_ZEROS <= decimals <= _MOST_DECIMALS:
        text = f"{rounded:,.{max(decimals, 0)}f}"
    elif rounded:
        digits = decimals + math.floor(math.log10(abs(rounded)))
        text = f"{rounded:.{max(digits, 0)}e}"
    else:
        text = "0"
    return "−" + text[1:] if text.startswith("-") else text


def short_pvalue(pvalue: float | None) -> str:
    """Write a p-value to the two digits that the fit's rounding leaves."""
    if pvalue is None:
        return phrases.NOT_APPLICABLE
    if pvalue < _LEAST_PVALUE:
        return f"<{_LEAST_PVALUE}"
    return f"{pvalue:.2f}" if pvalue >= 0.1 else f"{pvalue:.3f}"
