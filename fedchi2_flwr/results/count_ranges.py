"""How a number is written that is known only to lie between two bounds.

No written digit may be wrong. So one number is written only if both bounds round to it, and
otherwise the ends are rounded outward.
"""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal, localcontext

from fedchi2_flwr.results import phrases

# Below this, a Table 1 gives no digits of a p-value.
_LEAST_PVALUE = 0.001


def span(least: float, most: float, decimals: int) -> str:
    """Write a number, or a range if its bounds leave a digit open.

    >>> span(55.66, 55.74, 1), span(55.64, 55.74, 1), span(-1.26, -0.81, 1)
    ('55.7', '55.6–55.8', '-1.3 to -0.8')
    """
    nearest = f"{least:,.{decimals}f}"
    if nearest == f"{most:,.{decimals}f}":
        return nearest
    # Beside a minus sign, a dash would read as another.
    between = " to " if least < 0 else "–"
    return rounded_down(least, decimals) + between + rounded_up(most, decimals)


def rounded_down(value: float, decimals: int) -> str:
    """Write a lower bound."""
    return _rounded(value, decimals, ROUND_FLOOR)


def rounded_up(value: float, decimals: int) -> str:
    """Write an upper bound.

    >>> rounded_up(0.0771, 3), rounded_up(100 * 0.07, 1)
    ('0.078', '7.0')
    """
    return _rounded(value, decimals, ROUND_CEILING)


def count(bounds: Sequence[int]) -> str:
    """Write a count. A hidden one that could even be zero is one of which nothing was opened.

    >>> [count(bounds) for bounds in [(12, 12), (1, 4), (1440, 1443), (0, 7)]]
    ['12', '<5', '1,440–1,443', 'withheld']
    """
    least, most = bounds
    if least == most:
        return phrases.count(least)
    if least == 0:
        return phrases.WITHHELD
    return f"<{most + 1:,}" if least == 1 else f"{least:,}–{most:,}"


def count_with_share(bounds: Sequence[int], shares: Sequence[float]) -> str:
    """Write a count and its percentage.

    >>> count_with_share((1, 4), (0.01, 0.04)), count_with_share((12, 12), (0.2401, 0.2404))
    ('<5 (1.0–4.0%)', '12 (24.0%)')
    """
    written = count(bounds)
    if written == phrases.WITHHELD:
        return written
    least, most = shares
    return f"{written} ({span(100 * least, 100 * most, 1)}%)"


def smd(least: float | None, most: float | None) -> str:
    """Write an SMD. Without `least` it is exact, and without `most` unbounded."""
    if most is None:
        return phrases.NOT_APPLICABLE if least is None else f"≥{rounded_down(least, 2)}"
    return span(most if least is None else least, most, 2)


def pvalue(least: float | None, most: float | None, at_floor: bool) -> str:
    """Write a p-value to three decimals. Without `least`, it is not a range.

    >>> pvalue(0.005, 0.077, False), pvalue(1e-5, 0.02, False), pvalue(None, 0.02, False)
    ('0.005–0.077', '≤0.020', '0.020')
    """
    if most is None:
        return phrases.NOT_APPLICABLE
    if most < _LEAST_PVALUE:
        return f"<{_LEAST_PVALUE}"
    if least is not None and least >= _LEAST_PVALUE:
        return span(least, most, 3)
    is_upper_bound = least is not None or (at_floor and most < 1)
    return f"≤{rounded_up(most, 3)}" if is_upper_bound else f"{most:.3f}"


def _rounded(value: float, decimals: int, rounding: str) -> str:
    # A float's digits after the fifteenth are error, which must not push an exact end outward.
    digits = Decimal(f"{value:.15g}")
    with localcontext(rounding=rounding):
        return f"{digits:z,.{decimals}f}"
