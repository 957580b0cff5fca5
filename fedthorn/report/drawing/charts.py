"""Charts as inline SVG with HTML labels, so that they stay legible at any width.

A plotting library would take longer to import than a small run takes to train.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from markupsafe import Markup

from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.pages import render

COLOURS = ("#2a6fdb", "#e8590c", "#12966f", "#a43fc4", "#c99700", "#0ca5c4", "#d6336c", "#6b7a2b")
GREY = "#8a919c"
MOST_MARKERS = 16
"""A line with more points than this is drawn without a dot on each."""


@dataclass(frozen=True)
class Series:
    """One line. Points whose `y` is None are left out. `x` holds numbers or names."""

    name: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float | None]
    spread: Sequence[float | None] | None = None
    """Half the height of a band round each point."""
    reference: bool = False
    """Drawn dashed and grey: a control, or a line to beat."""
    twin: bool = False
    """Drawn dashed, in the colour of the line before it."""


@dataclass(frozen=True)
class Bar:
    """One bar, for a share between 0 and 1."""

    name: str
    value: float | None
    spread: float | None = None
    reference: float | None = None
    """Marked by a tick across the bar: a control, or a published figure."""


def line_chart(
    title: str,
    lines: Sequence[Series],
    *,
    x_label: str,
    note: str = "",
    percent: bool = True,
    y_range: tuple[float, float] | None = None,
    log_x: bool = False,
) -> Markup:
    """A figure of lines over shared axes, or nothing if no line has a point."""
    names = list(dict.fromkeys(x for line in lines for x in line.x if isinstance(x, str)))
    traces = [_points(line, {name: i for i, name in enumerate(names)}) for line in lines]
    points = [point for trace in traces for point in trace]
    if not points:
        return Markup()
    x_axis = Axis.of_names(names) if names else Axis.along((x for x, _, _ in points), log_x)
    y_axis = Axis.around(y_range or _extent(points, percent), percent)
    drawn, coloured = [], -1
    for line, trace in zip(lines, traces, strict=True):
        coloured += not (line.reference or line.twin)
        if trace:
            drawn.append(
                {
                    "name": line.name,
                    "colour": GREY if line.reference else COLOURS[coloured % len(COLOURS)],
                    "dashed": line.reference or line.twin or coloured >= len(COLOURS),
                    **_shapes(trace, x_axis, y_axis, percent),
                }
            )
    return render("lines.html", title=title, note=note, lines=drawn, x=x_axis, y=y_axis, by=x_label)


def bar_chart(title: str, bars: Sequence[Bar], *, note: str = "") -> Markup:
    """A figure of horizontal bars from 0 to 100%."""
    return render("bars.html", title=title, note=note, bars=bars, axis=Axis(0, 1, ()))


Point = tuple[float, float, float]


def _points(line: Series, positions: Mapping[Any, float]) -> list[Point]:
    spreads = line.spread or [None] * len(line.y)
    return [
        (positions[x] if positions else cast(float, x), y, spread or 0.0)
        for x, y, spread in zip(line.x, line.y, spreads, strict=True)
        if y is not None and math.isfinite(y)
    ]


def _extent(points: Sequence[Point], percent: bool) -> tuple[float, float]:
    """The range of the lines and their bands. A band alone takes no share past 0 or 100%."""
    low = min(y - spread for _, y, spread in points)
    high = max(y + spread for _, y, spread in points)
    if percent and all(0 <= y <= 1 for _, y, _ in points):
        return max(low, 0), min(high, 1)
    return low, high


def _shapes(trace: Sequence[Point], across: Axis, up: Axis, percent: bool) -> dict[str, Any]:
    """A line's path, band and dots, in a 100 × 100 box whose origin is at the top left."""

    def path(points: Sequence[Point], side: int = 0) -> str:
        return " ".join(
            f"{across.place(x):g},{100 - up.place(y + side * spread):g}" for x, y, spread in points
        )

    trace = sorted(trace)
    banded = any(spread for _, _, spread in trace)
    dots = [
        (across.place(x), up.place(y), f"{y:.1%}" if percent else f"{y:.3g}") for x, y, _ in trace
    ]
    return {
        "path": path(trace),
        "band": f"{path(trace, 1)} {path(trace[::-1], -1)}" if banded else "",
        "dots": dots if len(dots) <= MOST_MARKERS else [],
    }
