"""From numbers to figures. Places are in SVG's units, with x to the right and y downwards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.render.document import Figure, SvgElement
from fedchi2_flwr.stats.tables import Reals

_WIDTH = 720
_GREY = "#9aa5b1"
_BLUE = "#2b6ca3"

# A forest plot has its labels to the left of the axis, and its numbers to the right.
_FOREST_LEFT = 300
_FOREST_RIGHT = 560
_ROW_HEIGHT = 22

_DENSITY_LEFT = 20
_DENSITY_RIGHT = 700
_DENSITY_TOP = 30
_DENSITY_BASE = 170
_DENSITY_HEIGHT = 200


class ForestRow(NamedTuple):
    """A ratio's lower end, estimate and upper end, and those as text. A heading has neither."""

    label: str
    interval: tuple[float, float, float] | None = None
    value: str = ""


class AxisScale(NamedTuple):
    """Maps values from `low` to `high` to places from `left` to `right`."""

    low: float
    high: float
    left: int
    right: int

    def place(self, value: float) -> float:
        """Return where a value is drawn. One beyond the scale is drawn at its end."""
        share = (min(value, self.high) - self.low) / (self.high - self.low)
        return round(float(self.left + (self.right - self.left) * share), 1)


def forest_plot(rows: Sequence[ForestRow], axis_title: str, description: str) -> Figure:
    """Draw ratios with their intervals on a log scale, with a dashed line at 1."""
    ratios = [ratio for row in rows for ratio in row.interval or ()]
    # The scale always reaches from 0.5 to 2, so that a small effect looks small.
    low = math.log(min(0.5, *ratios)) - 0.1
    high = math.log(max(2, *ratios)) + 0.1
    scale = AxisScale(low, high, _FOREST_LEFT, _FOREST_RIGHT)
    base = _ROW_HEIGHT * len(rows) + 4

    line_at_one = {"stroke": _GREY, "stroke-dasharray": "4 3", "d": f"M{scale.place(0)} 0V{base}"}
    elements = [SvgElement("path", line_at_one)]
    for number, row in enumerate(rows):
        elements += _forest_row(row, _ROW_HEIGHT * number + 12, scale)
    elements.append(_grey_path(f"M{scale.left} {base}H{scale.right}"))
    for tick in _log_ticks(scale):
        x = scale.place(math.log(tick))
        elements += [_grey_path(f"M{x} {base}v4"), _centred_text(f"{tick:g}", x, base + 18)]
    elements.append(_centred_text(axis_title, (scale.left + scale.right) / 2, base + 36))
    return Figure(description, _WIDTH, base + 42, elements)


def null_plot(values: Reals, densities: Reals, observed: float) -> Figure:
    """Draw a null distribution, mark the observed value, and colour the tail beyond it.

    `values` ascend. The colours come from a page's style sheet, so this belongs in its appendix.
    """
    span = max(values[-1] - values[0], 1e-9)
    low = min(values[0], observed)
    label = f"observed {observed:,.2f}"
    if observed > values[-1] + span:
        # To scale, the curve would shrink to a line.
        high = values[-1] + span / 3
        ticks = _round_ticks(low, values[-1])
        label += ", far off this scale →"
    else:
        high = max(values[-1], observed) + span / 20
        ticks = _round_ticks(low, high)
    scale = AxisScale(low, high, _DENSITY_LEFT, _DENSITY_RIGHT)

    tops = _DENSITY_BASE - (_DENSITY_BASE - _DENSITY_TOP) * densities / densities.max()
    in_tail = values >= observed
    tail = _area(values[in_tail], tops[in_tail], scale)
    elements = [
        SvgElement("polygon", {"class": "null", "points": _area(values, tops, scale)}),
        SvgElement("polygon", {"class": "tail", "points": tail}),
        SvgElement("path", {"class": "axis", "d": f"M{scale.left} {_DENSITY_BASE}H{scale.right}"}),
    ]
    for tick in ticks:
        elements.append(_centred_text(f"{tick:,.10g}", scale.place(tick), _DENSITY_BASE + 20))
    x = scale.place(observed)
    anchor = "end" if x > _WIDTH / 2 else "start"
    elements += [
        SvgElement("path", {"class": "mark", "d": f"M{x} 24V{_DENSITY_BASE}"}),
        SvgElement("text", {"class": "marked", "x": x, "y": 18, "text-anchor": anchor}, label),
    ]
    return Figure(f"Null distribution; {label}", _WIDTH, _DENSITY_HEIGHT, elements)


def _forest_row(row: ForestRow, y: int, scale: AxisScale) -> list[SvgElement]:
    baseline = y + 4
    if row.interval is None:
        return [SvgElement("text", {"x": 0, "y": baseline, "font-weight": 600}, row.label)]
    low, estimate, high = (scale.place(math.log(ratio)) for ratio in row.interval)
    return [
        SvgElement("text", {"x": 14, "y": baseline}, row.label),
        SvgElement("path", {"stroke": _BLUE, "stroke-width": 2, "d": f"M{low} {y}H{high}"}),
        SvgElement("rect", {"fill": _BLUE, "x": estimate - 4, "y": y - 4, "width": 8, "height": 8}),
        SvgElement("text", {"x": _WIDTH, "y": baseline, "text-anchor": "end"}, row.value),
    ]


def _log_ticks(scale: AxisScale) -> list[float]:
    """Return ratios such as 0.5, 1, 2, 5 on a short scale, and powers of ten on a long one."""
    decades = (scale.high - scale.low) / math.log(10)
    factors = (1, 2, 5) if decades < 2.4 else (1,)
    step = math.ceil(decades / 6)
    powers = range(-30 * step, 30 * step, step)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    return [tick for tick in ticks if scale.low <= math.log(tick) <= scale.high]


def _round_ticks(low: float, high: float) -> list[float]:
    """Return multiples of 1, 2 or 5 times a power of ten, in at most seven steps."""
    span = high - low
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 7)
    multiples = np.arange(np.ceil(low / step), np.floor(high / step) + 1)
    return list(multiples * step)


def _area(values: Reals, tops: Reals, scale: AxisScale) -> str:
    """Return the corners of the area between a curve and the axis."""
    if not len(values):
        return ""
    places = [scale.place(value) for value in values]
    curve = zip(places, tops, strict=True)
    corners = [(places[0], _DENSITY_BASE), *curve, (places[-1], _DENSITY_BASE)]
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)


def _grey_path(commands: str) -> SvgElement:
    return SvgElement("path", {"stroke": _GREY, "d": commands})


def _centred_text(text: str, x: float, y: int) -> SvgElement:
    return SvgElement("text", {"x": x, "y": y, "text-anchor": "middle"}, text)
