"""The numbers behind the report's pictures. The templates turn them into SVG and HTML."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from fedchi2_flwr.results.fields import LONE_LEVEL
from fedchi2_flwr.results.finding import Finding, Marginal
from fedchi2_flwr.results.text import WITHHELD
from fedchi2_flwr.results.types import Chi2Result

_LEFT, _RIGHT, _TOP, _BASE = 20, 700, 30, 170
_MOST_LEVELS, _MOST_FINDINGS, _MOST_CELLS = 25, 15, 2500


class NullPlot(NamedTuple):
    caption: str
    label: str
    null: str
    tail: str
    ticks: list[tuple[float, str]]
    mark: float


class Bar(NamedTuple):
    label: str
    value: str
    width: str


class HeatMap(NamedTuple):
    corner: str
    columns: Sequence[str]
    rows: list[tuple[str, list[dict[str, object]]]]


def null_plot(result: Chi2Result) -> NullPlot:
    """Place the tested value on the distribution that its p-value comes from."""
    xs, heights = _null_curve(result)
    span = max(xs[-1] - xs[0], 1e-9)
    beyond = result.tested > xs[-1] + span
    low = min(xs[0], result.tested)
    high = xs[-1] + span / 3 if beyond else max(xs[-1], result.tested) + span / 20

    def place(value: float) -> float:
        return round(float(_LEFT + (_RIGHT - _LEFT) * (min(value, high) - low) / (high - low)), 1)

    def area(keep: np.ndarray) -> str:
        if not keep.any():
            return ""
        tops = _BASE - (_BASE - _TOP) * heights[keep] / heights.max()
        points = [(place(x), y) for x, y in zip(xs[keep], tops, strict=True)]
        outline = [(points[0][0], _BASE), *points, (points[-1][0], _BASE)]
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in outline)

    ticks = _round_ticks(low, xs[-1] if beyond else high)
    return NullPlot(
        caption=_caption(result),
        label=f"observed {result.tested:,.2f}" + (", far off this scale →" if beyond else ""),
        null=area(np.isfinite(xs)),
        tail=area(xs >= result.tested),
        ticks=[(place(tick), f"{tick:,.10g}") for tick in ticks],
        mark=place(result.tested),
    )


def marginal_bars(marginal: Marginal) -> list[Bar]:
    totals = (math.nan if total is None else total for total in marginal.totals)
    pairs = list(zip(_labels(marginal), totals, strict=True))
    if len(pairs) > _MOST_LEVELS:
        pairs = sorted(pairs, key=lambda pair: -np.nan_to_num(pair[1]))[:_MOST_LEVELS]
    return _bars(pairs, ",")


def statistic_bars(findings: Sequence[Finding]) -> list[Bar]:
    return _bars([(f.name, f.statistic) for f in findings[:_MOST_FINDINGS]], ",.1f")


def heat_map(result: Chi2Result) -> HeatMap | None:
    rows, columns = result.marginals
    if result.table is None or len(rows.levels) * len(columns.levels) > _MOST_CELLS:
        return None
    lines = zip(_labels(rows), result.table.residuals, result.table.counts, strict=True)
    return HeatMap(
        f"{rows.name} ↓  {columns.name} →" if rows.name else "",
        _labels(columns),
        [(level, list(map(_cell, scores or (), counts or ()))) for level, scores, counts in lines],
    )


def _cell(residual: float, count: int) -> dict[str, object]:
    hue = "214,96,77" if residual > 0 else "67,147,195"
    colour = f"rgba({hue},{min(abs(residual) / 8, 0.85):.2f})"
    return {"residual": f"{residual:.1f}", "count": count, "colour": colour}


def _bars(pairs: Sequence[tuple[str, float]], number: str) -> list[Bar]:
    largest = max((value for _, value in pairs if value > 0), default=1)
    return [
        Bar(label, WITHHELD, "0")
        if math.isnan(value)
        else Bar(label, f"{value:{number}}", f"{value / largest:.1%}")
        for label, value in pairs
    ]


def _labels(marginal: Marginal) -> list[str]:
    """A report is meant for sharing, and a label that one record has points to a person."""
    pairs = zip(marginal.levels, marginal.totals, strict=True)
    return [LONE_LEVEL if total == 1 else level for level, total in pairs]


def _caption(result: Chi2Result) -> str:
    null = f"χ² with {result.reference_dof:,} degree(s) of freedom"
    if result.simulation:
        null = f"the middle 98% of {result.simulation.draws:,} simulated tables"
    if result.reference_dof != result.dof and result.interval:
        null += ". The value drawn is the sketch's squared norm, from which the statistic is scaled"
    return null


def _round_ticks(low: float, high: float) -> np.ndarray:
    power = 10 ** np.floor(np.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7)
    return np.asarray(np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step)


def _null_curve(result: Chi2Result) -> tuple[np.ndarray, np.ndarray]:
    if result.simulation:
        heights, edges = np.histogram(result.simulation.percentiles, bins=16)
        return np.repeat(edges, 2)[1:-1], np.repeat(heights, 2)
    null = scipy.stats.chi2(result.reference_dof)
    # The density at one degree of freedom has a pole at zero.
    xs = np.linspace(max(null.ppf(0.0005), 0.03), null.ppf(0.9995), 300)
    return xs, null.pdf(xs)
