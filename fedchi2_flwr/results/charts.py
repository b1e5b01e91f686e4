"""The numbers behind the report's pictures. The templates turn them into SVG and HTML."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import scipy

from fedchi2_flwr.results import grids, text
from fedchi2_flwr.results.fields import OneTest, Result
from fedchi2_flwr.text import shortened

_LEFT, _RIGHT, _TOP, _BASE = 20, 700, 30, 170
_FOREST_LEFT, _FOREST_RIGHT, _LINE, _MOST_EFFECTS = 300, 560, 22, 40


class NullPlot(NamedTuple):
    caption: str
    label: str
    null: str
    tail: str
    ticks: list[tuple[float, str]]
    mark: float


class ForestRow(NamedTuple):
    """A heading, or an odds ratio with the places of its lower end, estimate and upper end."""

    y: int
    label: str
    interval: tuple[float, ...] = ()
    value: str = ""


class Forest(NamedTuple):
    rows: list[ForestRow]
    ticks: list[tuple[float, str]]
    one: float
    base: int
    height: int
    left: int = _FOREST_LEFT
    right: int = _FOREST_RIGHT


def null_plot(result: OneTest) -> NullPlot:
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


def forest(result: Result) -> Forest | None:
    findings = grids.shown_findings(result)
    pairs = [(f, e) for f in findings for e in f.effects if e.measure == "odds_ratio"][
        :_MOST_EFFECTS
    ]
    if not pairs:
        return None
    low = math.log(min(0.5, *(effect.low for _, effect in pairs))) - 0.1
    high = math.log(max(2, *(effect.high for _, effect in pairs))) + 0.1

    def place(ratio: float) -> float:
        share = (math.log(ratio) - low) / (high - low)
        return round(_FOREST_LEFT + (_FOREST_RIGHT - _FOREST_LEFT) * share, 1)

    rows: list[ForestRow] = []
    for finding, own in groupby(pairs, key=lambda pair: pair[0]):
        name, (x, y) = text.level_names(finding), (m.name for m in finding.marginals)
        outcome = name(1, finding.effects[0].outcome)
        odds = f"{shortened(y or 'column', 18)} = {shortened(outcome, 18)}"
        heading = f"{shortened(x or 'row', 30)}: odds of {odds}"
        rows.append(ForestRow(_LINE * len(rows) + 12, heading))
        for _, effect in own:
            label = " vs ".join(shortened(name(0, x), 16) for x in (effect.level, effect.reference))
            ends = tuple(map(place, (effect.low, effect.estimate, effect.high)))
            rows.append(ForestRow(_LINE * len(rows) + 12, label, ends, text.effect(effect)))
    decades = (high - low) / math.log(10)
    factors, step = ((1, 2, 5) if decades < 2.4 else (1,)), math.ceil(decades / 6)
    ticks = [f * 10.0**power for power in range(-30 * step, 30 * step, step) for f in factors]
    shown = [(place(tick), f"{tick:g}") for tick in ticks if low <= math.log(tick) <= high]
    base = _LINE * len(rows) + 4
    return Forest(rows, shown, place(1), base, base + 42)


def shade(scores: Sequence[float], place: int) -> str:
    """Return a style for a cell that stands out: red for more records, and blue for fewer."""
    score = scores[place] if place < len(scores) else 0
    return (
        ""
        if abs(score) <= grids.STANDS_OUT
        else f";background:{'#f8ddd6' if score > 0 else '#d9e9f5'};color:#1c2733"
    )


def _caption(result: OneTest) -> str:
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


def _null_curve(result: OneTest) -> tuple[np.ndarray, np.ndarray]:
    if result.simulation:
        heights, edges = np.histogram(result.simulation.percentiles, bins=16)
        return np.repeat(edges, 2)[1:-1], np.repeat(heights, 2)
    null = scipy.stats.chi2(result.reference_dof)
    # The density at one degree of freedom has a pole at zero.
    xs = np.linspace(max(null.ppf(0.0005), 0.03), null.ppf(0.9995), 300)
    return xs, null.pdf(xs)
