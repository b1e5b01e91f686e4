"""Kaplan–Meier curves, drawn from their values at a few times.

A curve is a staircase whose steps are people's times, and those were never opened. So each value
gets a mark, and straight lines only lead the eye from one mark to the next. A line is dotted where
it passes a skipped time. Groups differ in their marks as well as in colour, for the sake of print.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fedchi2_flwr.render.charts import AxisScale
from fedchi2_flwr.render.document import Figure, SvgElement
from fedchi2_flwr.text import printable, shortened, width_of

SKIPPED_MARK = "×"

_WIDTH = 720
_RIGHT = 690
_PLOT_HEIGHT = 260
_ROW_HEIGHT = 19
_GREY = "#9aa5b1"
_PALE = "#e4e7eb"
# More bands than this hide each other, so each then gets a panel of its own.
_MOST_BANDS_TOGETHER = 3
_PANELS_IN_A_ROW = 3
_PANEL_HEIGHT = 110
# A page's font is not known, so these are generous widths at its size: a digit's, and a letter's.
_DIGIT_WIDTH = 8
_LETTER_WIDTH = 7.5
_MORE_FOR_A_WIDE_LETTER = 5.5
_NARROW = re.compile(r"[a-ln-vx-z0-9 .,:()\[\]-]")
_KEY_WIDTH = 30
_WIDEST_ROW_NAME = 150
_WIDEST_TITLE = 320

# Okabe and Ito's colours, which colour-blind readers can tell apart. Yellow is too pale for a line.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#1c2733", "#e69f00", "#56b4e9")
# Outlines around a point: a circle, a square, a triangle and a diamond.
_CIRCLE = "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0z"
_SQUARE = "m-3.5 -3.5h7v7h-7z"
_TRIANGLE = "m0 -5l4.5 8h-9z"
_DIAMOND = "m0 -5l5 5l-5 5l-5 -5z"
_MARKS = (
    (_CIRCLE, True),
    (_SQUARE, False),
    (_TRIANGLE, True),
    (_DIAMOND, False),
    (_SQUARE, True),
    (_CIRCLE, False),
    (_DIAMOND, True),
    (_TRIANGLE, False),
)


class PlottedPoint(NamedTuple):
    """A curve at one time. Without `survival`, the time was skipped or is past the follow-up."""

    time: float
    at_risk: str
    survival: float | None = None
    interval: tuple[float, float] | None = None
    is_skipped: bool = False


class PlottedCurve(NamedTuple):
    """One group's points. All curves of a figure have the same times, in ascending order."""

    label: str
    points: Sequence[PlottedPoint]


class _Pen(NamedTuple):
    """How one group is drawn."""

    colour: str
    outline: str
    is_filled: bool

    @classmethod
    def numbered(cls, number: int) -> "_Pen":
        return cls(_COLOURS[number % len(_COLOURS)], *_MARKS[number % len(_MARKS)])

    def mark(self, x: float, y: float) -> SvgElement:
        fill = self.colour if self.is_filled else "#fff"
        style = {"stroke": self.colour, "stroke-width": "1.4", "fill": fill}
        return SvgElement("path", {**style, "d": f"M{x} {y}{self.outline}"})

    def line(self, commands: str, is_dotted: bool = False) -> SvgElement:
        style = {"stroke": self.colour, "stroke-width": "1.6", "fill": "none"}
        if is_dotted:
            style["stroke-dasharray"] = "1.6 3.4"
        return SvgElement("path", {**style, "d": commands})

    def key(self, label: str, x: float, baseline: int, room: float) -> list[SvgElement]:
        """Draw a sample of the line, and as much of the label as the room takes."""
        y = baseline - 4
        text = _fitted(label, room - _KEY_WIDTH)
        label_text = _text(text, x + _KEY_WIDTH, baseline, anchor="start")
        return [self.line(f"M{x} {y}h24"), self.mark(x + 12, y), label_text]


class _Frame(NamedTuple):
    """Where a plot lies. Survival runs from 0 at the bottom to 1 at the top."""

    times: AxisScale
    top: int
    bottom: int

    def height_of(self, survival: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * survival, 1)


def survival_plots(
    curves: Sequence[PlottedCurve], time_title: str, groups_title: str, level: str
) -> list[Figure]:
    """Draw the curves above their numbers at risk. `level` is the bands' confidence, as text."""
    if len(curves) <= _MOST_BANDS_TOGETHER:
        bands = f"Bands join the {level} confidence intervals at those times."
        return [_together(curves, time_title, groups_title, bands)]
    bands = "The next figure has the confidence bands."
    return [_together(curves, time_title, groups_title, bands), _apart(curves, time_title, level)]


def _together(
    curves: Sequence[PlottedCurve], time_title: str, groups_title: str, about_bands: str
) -> Figure:
    pens = [_Pen.numbered(number) for number in range(len(curves))]
    times = [point.time for point in curves[0].points]
    widths = _column_widths(curves)
    widest_label = max(_label_width(curve.label) for curve in curves)
    names_width = _KEY_WIDTH + min(widest_label, _WIDEST_ROW_NAME)
    left = max(names_width + 12 + math.ceil(widths[0] / 2), 90)

    elements, top = _keys(curves, pens, groups_title, left) if groups_title else ([], 0)
    scale = AxisScale(0, times[-1] or 1, left, min(_RIGHT, _WIDTH - math.ceil(widths[-1] / 2)))
    frame = _Frame(scale, top + 12, top + 12 + _PLOT_HEIGHT)
    labelled = _with_room(times, widths, scale)
    elements += _axes(frame, times, labelled, shares=(0, 0.25, 0.5, 0.75, 1))
    turned = f"rotate(-90 {left - 52} {frame.height_of(0.5)})"
    elements.append(_text("Survival", left - 52, frame.height_of(0.5), transform=turned))
    title = _fitted(time_title, scale.right - left)
    elements.append(_text(title, (left + scale.right) / 2, frame.bottom + 38))
    if len(curves) <= _MOST_BANDS_TOGETHER:
        for curve, pen in zip(curves, pens, strict=True):
            elements += _band(curve, pen, frame)
    for curve, pen in zip(curves, pens, strict=True):
        elements += _line_with_marks(curve, pen, frame)

    baseline = frame.bottom + 58
    heading: dict[str, str | float] = {"x": 0, "y": baseline, "font-weight": 600}
    elements.append(SvgElement("text", heading, "Number at risk"))
    for curve, pen in zip(curves, pens, strict=True):
        baseline += _ROW_HEIGHT
        elements += pen.key(curve.label, 0, baseline, names_width)
        for point in curve.points:
            if point.time in labelled:
                elements.append(_text(_at_risk(point), scale.place(point.time), baseline))

    legend = " ".join(_legend(curves, about_bands, has_all_columns=labelled == times))
    description = f"Kaplan–Meier curves over {time_title}, with the numbers at risk"
    return Figure(description, _WIDTH, baseline + 8, elements, legend)


def _apart(curves: Sequence[PlottedCurve], time_title: str, level: str) -> Figure:
    """Draw each curve with its band in a small panel."""
    times = [point.time for point in curves[0].points]
    widths = [_number_width(written_time(time)) for time in times]
    across = _WIDTH // _PANELS_IN_A_ROW
    down = _PANEL_HEIGHT + 58
    elements = []
    for number, curve in enumerate(curves):
        row, column = divmod(number, _PANELS_IN_A_ROW)
        x = column * across
        y = row * down
        pen = _Pen.numbered(number)
        scale = AxisScale(0, times[-1] or 1, x + 46, x + across - 22)
        frame = _Frame(scale, y + 30, y + 30 + _PANEL_HEIGHT)
        elements += pen.key(curve.label, x + 8, y + 16, across - 12)
        elements += _axes(frame, times, _with_room(times, widths, scale), shares=(0, 0.5, 1))
        elements += _band(curve, pen, frame)
        elements += _line_with_marks(curve, pen, frame)
    legend = (
        f"Each group's survival over {time_title}, with a band that joins its {level} confidence "
        "intervals."
    )
    height = math.ceil(len(curves) / _PANELS_IN_A_ROW) * down
    return Figure(f"Each group's survival over {time_title}", _WIDTH, height, elements, legend)


def written_time(time: float) -> str:
    """Write a time with just the digits that it needs."""
    return f"{time:,.10g}"


def _legend(
    curves: Sequence[PlottedCurve], about_bands: str, has_all_columns: bool
) -> Iterator[str]:
    yield (
        "Survival is known only at the marks. Straight lines join them, and do not show the "
        "curve's steps in between."
    )
    yield about_bands
    if any(point.is_skipped for curve in curves for point in curve.points):
        yield f"{SKIPPED_MARK} is a skipped time, and a line that passes one is dotted."
    if not has_all_columns:
        yield "Where times lie close together, only the table has all the numbers at risk."


def _keys(
    curves: Sequence[PlottedCurve], pens: Sequence[_Pen], title: str, left: int
) -> tuple[list[SvgElement], int]:
    """Name the groups above the plot, in as many rows as they need. Also return that height."""
    baseline = 14
    title = _fitted(title, _WIDEST_TITLE)
    elements = [SvgElement("text", {"x": left, "y": baseline, "font-weight": 600}, title)]
    # Bold letters are wider.
    x = left + round(_label_width(title) * 1.15) + 16
    for curve, pen in zip(curves, pens, strict=True):
        room = min(_KEY_WIDTH + _label_width(curve.label), _WIDTH - left)
        if x + room > _WIDTH:
            x = left
            baseline += _ROW_HEIGHT
        elements += pen.key(curve.label, x, baseline, room)
        x += room + 16
    return elements, baseline + 4


def _axes(
    frame: _Frame, times: Sequence[float], labelled: Sequence[float], shares: Sequence[float]
) -> Iterator[SvgElement]:
    scale = frame.times
    for share in shares:
        y = frame.height_of(share)
        yield SvgElement("path", {"stroke": _PALE, "d": f"M{scale.left} {y}H{scale.right}"})
        yield _text(f"{share:.0%}", scale.left - 8, y + 4, anchor="end")
    corner = f"M{scale.left} {frame.top}V{frame.bottom}H{scale.right}"
    ticks = "".join(f"M{scale.place(time)} {frame.bottom}v5" for time in times)
    yield SvgElement("path", {"stroke": _GREY, "fill": "none", "d": corner + ticks})
    for time in labelled:
        yield _text(written_time(time), scale.place(time), frame.bottom + 19)


def _band(curve: PlottedCurve, pen: _Pen, frame: _Frame) -> Iterator[SvgElement]:
    """Shade between the intervals' ends. A bar at each time says where the band is known."""
    lows = []
    highs = []
    bars = ""
    for point in curve.points:
        x = frame.times.place(point.time)
        if point.interval:
            low, high = map(frame.height_of, point.interval)
            bars += f"M{x} {low}V{high}M{x - 3} {low}h6M{x - 3} {high}h6"
        elif point.survival == 1:
            low = high = frame.top
        else:
            continue
        lows.append(f"{x},{low}")
        highs.append(f"{x},{high}")
    if bars:
        corners = " ".join([*highs, *reversed(lows)])
        yield SvgElement("polygon", {"fill": pen.colour, "fill-opacity": 0.14, "points": corners})
        yield SvgElement("path", {"stroke": pen.colour, "stroke-opacity": 0.55, "d": bars})


def _line_with_marks(curve: PlottedCurve, pen: _Pen, frame: _Frame) -> Iterator[SvgElement]:
    known = [
        (place, frame.times.place(point.time), frame.height_of(point.survival))
        for place, point in enumerate(curve.points)
        if point.survival is not None
    ]
    for (first, x, y), (second, next_x, next_y) in pairwise(known):
        yield pen.line(f"M{x} {y}L{next_x} {next_y}", is_dotted=second > first + 1)
    for _, x, y in known:
        yield pen.mark(x, y)


def _at_risk(point: PlottedPoint) -> str:
    return SKIPPED_MARK if point.is_skipped else point.at_risk


def _column_widths(curves: Sequence[PlottedCurve]) -> list[float]:
    """Return the room that each time needs, for its own label and its numbers at risk."""
    columns = zip(*(curve.points for curve in curves), strict=True)
    return [
        max(map(_number_width, [written_time(points[0].time), *map(_at_risk, points)]))
        for points in columns
    ]


def _with_room(times: Sequence[float], widths: Sequence[float], scale: AxisScale) -> list[float]:
    """Return the times whose labels do not run into the one before."""
    kept = []
    free_from = -math.inf
    for time, width in zip(times, widths, strict=True):
        if scale.place(time) - width / 2 >= free_from:
            kept.append(time)
            free_from = scale.place(time) + width / 2
    return kept


def _number_width(text: str) -> float:
    return (len(text) + 1) * _DIGIT_WIDTH


def _label_width(label: str) -> int:
    """Bound a label's width. Capitals, m, w and signs can be far wider than most letters."""
    text = printable(label)
    wide = sum(not _NARROW.match(character) for character in text)
    return math.ceil(width_of(text) * _LETTER_WIDTH + wide * _MORE_FOR_A_WIDE_LETTER)


def _fitted(label: str, room: float) -> str:
    """Cut out as much of a label's middle as keeps it within the room."""
    letters = int(room / _LETTER_WIDTH)
    while _label_width(shortened(label, letters)) > room:
        letters -= 1
    return shortened(label, letters)


def _text(text: str, x: float, y: float, anchor: str = "middle", **more: str) -> SvgElement:
    return SvgElement("text", {"x": x, "y": y, "text-anchor": anchor, **more}, text)
