"""How a number is written that is known only to lie between two bounds."""

from collections.abc import Sequence

from fedchi2_flwr.results import phrases

# Below this, a Table 1 gives no digits of a p-value.
_LEAST_PVALUE = 0.001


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
    least, most = (f"{share:.1%}".removesuffix("%") for share in shares)
    return f"{written} ({_span(least, most)}%)"


def smd(least: float | None, most: float | None) -> str:
    """Write an SMD. Without `least` it is exact, and without `most` unbounded."""
    if most is None:
        return phrases.NOT_APPLICABLE if least is None else f"≥{least:.2f}"
    return _span(f"{most if least is None else least:.2f}", f"{most:.2f}")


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
        return _span(f"{least:.3f}", f"{most:.3f}")
    is_upper_bound = least is not None or (at_floor and most < 1)
    return f"≤{most:.3f}" if is_upper_bound else f"{most:.3f}"


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least}–{most}"
