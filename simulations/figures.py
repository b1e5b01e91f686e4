"""Grids of small line plots, in which each method keeps its colour."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {"paper": "#d55e00", "sketch": "#0072b2", "exact": "#009e73", "centralized": "#555555"}
_STYLES = ("-", "--", "-.", ":", (0, (1, 4)))


def lines(
    path: Path,
    panels: Mapping[str, Mapping[str, Any]],
    xs: Sequence[float],
    xlabel: str,
    ylabel: str,
    **axes_settings: Any,
) -> None:
    """Draw one line per entry, coloured by its first word. A single number is a level line."""
    with grid(path, list(panels), xlabel, ylabel) as axes:
        for ax, curves in zip(axes, panels.values(), strict=True):
            used: list[str] = []
            for name, ys in curves.items():
                method = name.replace(",", " ").split()[0]
                style = _STYLES[(used.count(method) + (method == "centralized")) % len(_STYLES)]
                used.append(method)
                colour = COLOURS.get(method)
                ax.plot(xs, np.broadcast_to(ys, len(xs)), label=name, color=colour, linestyle=style)
            ax.set(**axes_settings)


def bands(path: Path, panels: Mapping[str, Mapping[str, Any]], xlabel: str, ylabel: str) -> None:
    """Draw each entry's `mean` by round, within ± its `margin`."""
    with grid(path, list(panels), xlabel, ylabel) as axes:
        for ax, curves in zip(axes, panels.values(), strict=True):
            for name, curve in curves.items():
                mean, margin = np.array(curve["mean"]), np.array(curve["margin"])
                rounds = np.arange(1, len(mean) + 1)
                (line,) = ax.plot(rounds, mean, label=name)
                ax.fill_between(
                    rounds, mean - margin, mean + margin, color=line.get_color(), alpha=0.15, lw=0
                )
            ax.set_ylim(0, 1)


@contextmanager
def grid(path: Path, titles: Sequence[str], xlabel: str, ylabel: str) -> Iterator[list[Axes]]:
    columns = min(len(titles), 4) or 1
    rows = math.ceil(len(titles) / columns) or 1
    figure = Figure(figsize=(3.4 * columns + 2.4, 2.7 * rows + 0.6), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(len(titles))]
    yield axes
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize=10)
        ax.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(xlabel, fontsize=10)
    figure.supylabel(ylabel, fontsize=10)
    if axes:
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
        )
    figure.savefig(path, dpi=110)
