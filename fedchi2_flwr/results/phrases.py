"""How numbers are written, so that every kind of result writes them alike."""

import math
from fractions import Fraction

from fedchi2_flwr.results.finding import RecordBounds
from fedchi2_flwr.stats.effects import Effect

WITHHELD = "withheld"
# For a value that does not exist, as against one that is withheld.
NOT_APPLICABLE = "–"
# The row in which suppression adds up the rows that it withholds.
MERGED_LEVELS = "withheld levels together"
# Near this, floating point runs out, and a p-value may have been rounded to zero.
_LEAST_PVALUE = 1e-300


def pvalue(value: float, at_floor: bool = False) -> str:
    """Write a p-value to four digits. One `at_floor` is only an upper bound."""
    if math.isnan(value):
        return WITHHELD
    if value < _LEAST_PVALUE:
        return f"< {_LEAST_PVALUE:g}"
    return f"≤ {value:.4g}" if at_floor else f"{value:.4g}"


def pvalue_clause(value: float, at_floor: bool) -> str:
    """Write a p-value for use in a sentence, as in "p = 0.03" or "p ≤ 0.001"."""
    if at_floor or value < _LEAST_PVALUE:
        return f"p {pvalue(value, at_floor)}"
    return f"p = {pvalue(value)}"


def statistic(value: float, step: float | None) -> str:
    """Write a statistic to four decimals, or to fewer if it is only known to a `step`.

    >>> statistic(58.875, 1 / 8), statistic(58.875, None)
    ('58.8', '58.8750')
    """
    if not step:
        return f"{value:.4f}"
    decimals = min(max(math.ceil(-math.log10(step)), 0), 4)
    # It is shown as rounded down, so it must not lie above the exact statistic.
    return f"{math.floor(value * 10**decimals) / 10**decimals:.{decimals}f}"


def rounding(step: float) -> str:
    """Say how the keepers rounded a statistic. Their steps are powers of two."""
    return f"rounded down in steps of {Fraction(step)}"


def percent(share: float) -> str:
    """Write a level such as 0.05 or 0.975 with just the digits that it needs."""
    return f"{100 * share:.10g}%"


def count(number: int | None) -> str:
    """Write a count, which is None if it is withheld."""
    return WITHHELD if number is None else f"{number:,}"


def count_with_share(number: int, total: int) -> str:
    """Write "12 (30.0%)", or the count alone if the total is zero."""
    return f"{number:,} ({number / total:.1%})" if total else f"{number:,}"


def records(counted: int, excluded: int | None, bounds: RecordBounds | None = None) -> str:
    """Write how many records were counted and, as far as it is known, how many were left out."""
    others = left_out(excluded, bounds)
    return f"{counted:,} ({others} left out)" if others else f"{counted:,}"


def left_out(excluded: int | None, bounds: RecordBounds | None) -> str:
    """Write the number of records left out, or else its bounds, or else nothing."""
    if excluded is not None:
        return f"{excluded:,}"
    if bounds is None:
        return ""
    least, most = bounds
    return f"{least:,} or more" if most is None else f"{least:,} to {most:,}"


def effect(found: Effect) -> str:
    """Write an estimate with its interval, and a dagger if a zero cell had to be corrected."""
    write = _difference if found.measure == "risk_difference" else _ratio
    dagger = "†" if found.corrected else ""
    return f"{write(found.estimate)} ({write(found.low)} to {write(found.high)}){dagger}"


def _difference(share: float) -> str:
    return f"{share:+.1%}".replace("-", "−")


def _ratio(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"
