"""The report's pictures, as inline SVG and HTML. Every label passes through `escape`."""

import html
from collections.abc import Sequence

import numpy as np
from scipy import stats

from fedchi2_flwr.stats.results import Chi2Result, Marginal, TableDetails
from fedchi2_flwr.text import printable

_LEFT, _RIGHT, _TOP, _BASE = 20, 700, 30, 170
_MOST_BARS = 25
_MOST_CELLS = 2500


def escape(text: str) -> str:
    return html.escape(printable(text))


def null_distribution(result: Chi2Result) -> str:
    """Draw the tested value on the distribution that its p-value comes from."""
    xs, heights = _null_curve(result)
    span = max(xs[-1] - xs[0], 1e-9)
    beyond = result.tested > xs[-1] + span
    low = min(xs[0], result.tested)
    high = xs[-1] + span / 3 if beyond else max(xs[-1], result.tested) + span / 20

    def place(value: float) -> float:
        return float(_LEFT + (_RIGHT - _LEFT) * (min(value, high) - low) / (high - low))

    def area(keep: np.ndarray, style: str) -> str:
        if not keep.any():
            return ""
        tops = _BASE - (_BASE - _TOP) * heights[keep] / heights.max()
        points = [(place(x), y) for x, y in zip(xs[keep], tops, strict=True)]
        outline = [(points[0][0], _BASE), *points, (points[-1][0], _BASE)]
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in outline)
        return f'<polygon class="{style}" points="{corners}"/>'

    mark = place(result.tested)
    label = f"observed {result.tested:,.2f}" + (", far off this scale →" if beyond else "")
    ticks = "".join(
        f'<text x="{place(tick):.1f}" y="{_BASE + 20}" text-anchor="middle">{tick:,.10g}</text>'
        for tick in _round_ticks(low, xs[-1] if beyond else high)
    )
    return (
        f'<svg viewBox="0 0 720 200" role="img" aria-label="Null distribution; {label}">'
        f"{area(np.isfinite(xs), 'null')}{area(xs >= result.tested, 'tail')}"
        f'<path class="axis" d="M{_LEFT} {_BASE}H{_RIGHT}"/>{ticks}'
        f'<path class="mark" d="M{mark:.1f} {_TOP - 6}V{_BASE}"/>'
        f'<text class="marked" x="{mark:.1f}" y="{_TOP - 12}" '
        f'text-anchor="{"end" if mark > 360 else "start"}">{label}</text></svg>'
    )


def bars(labels: Sequence[str], values: Sequence[float], number: str = ",") -> str:
    largest = max(values, default=0) or 1
    rows = (
        f'<tr><th>{escape(label)}</th><td class="number">{value:{number}}</td>'
        f'<td class="wide"><div class="bar" style="width:{value / largest:.1%}"></div></td></tr>'
        for label, value in zip(labels, values, strict=True)
    )
    return f"<table>{''.join(rows)}</table>"


def marginal_bars(marginal: Marginal) -> str:
    order = list(range(len(marginal.levels)))
    note = ""
    if len(order) > _MOST_BARS:
        note = f"<p>The {_MOST_BARS} largest of {len(order):,} levels.</p>"
        order = sorted(order, key=lambda place: -marginal.totals[place])[:_MOST_BARS]
    chart = bars([marginal.levels[i] for i in order], [marginal.totals[i] for i in order])
    return f"<div><h3>{escape(marginal.name)}</h3>{chart}{note}</div>"


def heat_map(details: TableDetails, rows: Marginal, columns: Marginal) -> str:
    if len(rows.levels) * len(columns.levels) > _MOST_CELLS:
        return "<p>The table is too large to draw. The JSON result has its residuals.</p>"
    upright = ' class="upright"' if len(columns.levels) > 8 else ""
    corner = escape(f"{rows.name} ↓  {columns.name} →") if rows.name else ""
    lines = [
        f"<th>{corner}</th>" + "".join(f"<th{upright}>{escape(x)}</th>" for x in columns.levels)
    ]
    for level, residuals, counts in zip(
        rows.levels, details.residuals, details.counts, strict=True
    ):
        cells = (
            f'<td title="{count:,} records" style="background:rgba('
            f'{"214,96,77" if value > 0 else "67,147,195"},{min(abs(value) / 8, 0.85):.2f})">'
            f"{value:.1f}</td>"
            for value, count in zip(residuals, counts, strict=True)
        )
        lines.append(f"<th>{escape(level)}</th>{''.join(cells)}")
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="scroll"><table class="heat">{body}</table></div>'


def _round_ticks(low: float, high: float) -> np.ndarray:
    power = 10 ** np.floor(np.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7)
    return np.asarray(np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step)


def _null_curve(result: Chi2Result) -> tuple[np.ndarray, np.ndarray]:
    if result.simulation:
        heights, edges = np.histogram(result.simulation.percentiles, bins=16)
        return np.repeat(edges, 2)[1:-1], np.repeat(heights, 2)
    null = stats.chi2(result.reference_dof)
    # The density at one degree of freedom has a pole at zero.
    xs = np.linspace(max(null.ppf(0.0005), 0.03), null.ppf(0.9995), 300)
    return xs, null.pdf(xs)
