"""Draws line and bar charts as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

import numpy as np

from inference.report.markup import el

_WIDTH, _HEIGHT = 340, 250
# The edges of the plot within the chart. The left one depends on the width of the y axis's labels.
_RIGHT, _TOP, _BOTTOM = 324, 10, 208
_DIGIT_WIDTH = 7

SeriesKind = Literal["line", "dots", "bars"]


@dataclass(frozen=True)
class Series:
    """One line, or one set of bars, in a chart."""

    name: str
    # Each row is a point's x and y, or a bar's two edges and its height.
    points: np.ndarray
    # A class of the style sheet.
    colour: Literal["primary", "secondary", "guide"] = "primary"
    kind: SeriesKind = "line"


class _Axis:
    """An axis that maps values to positions from `start` to `stop`, with ticks at round numbers.

    It ends on a tick, unless the values pass the tick by very little.
    """

    def __init__(self, values: np.ndarray, start: int, stop: int, is_integer: bool = False) -> None:
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-6 * max(abs(low), 1e-6):
            margin = 1 if is_integer else abs(low) / 10 or 1
            low, high = low - margin, high + margin
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(size * power for size in (1, 2, 5, 10) if 5.01 * size * power >= high - low)
        self._step = max(step, 1) if is_integer else step
        first, last = math.floor(low / self._step + 0.1), math.ceil(high / self._step - 0.1)
        self.ticks = [count * self._step for count in range(first, last + 1)]
        self._low, self._high = min(low, self.ticks[0]), max(high, self.ticks[-1])
        self._start, self._stop = start, stop

    def __call__(self, value: float) -> float:
        """The position of a value along the axis."""
        share = (value - self._low) / (self._high - self._low)
        return float(self._start + share * (self._stop - self._start))

    def label(self, tick: float) -> str:
        """A tick's text, such as `0.25` or `20k`."""
        for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if tick and self._step >= size / 2:
                return f"{tick / size:g}{suffix}"
        return f"{tick:.8g}"


def chart(
    title: str,
    note: str,
    axes: tuple[str, str],
    series: Sequence[Series],
    integer_x: bool = False,
    mark: tuple[str, float] | None = None,
) -> Element:
    """Draws series as a figure with a title, a note, axes and a legend.

    `axes` are the titles of x and y. `mark` is the name and the x of a vertical line.
    """
    heights = [item.points[:, -1] for item in series]
    if any(item.kind == "bars" for item in series):
        heights.append(np.zeros(1))
    y = _Axis(np.concatenate(heights), _BOTTOM, _TOP)
    left = 26 + _DIGIT_WIDTH * max(len(y.label(tick)) for tick in y.ticks)
    x = _Axis(np.concatenate([item.points[:, :-1].ravel() for item in series]), left, _RIGHT, integer_x)
    parts = []
    for tick in y.ticks:
        parts.append(el("line", x1=left, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="rule"))
        parts.append(el("text", y.label(tick), x=left - 6, y=y(tick) + 4, text_anchor="end"))
    for tick in x.ticks:
        parts.append(el("line", x1=x(tick), x2=x(tick), y1=_BOTTOM, y2=_BOTTOM + 4, class_="rule"))
        parts.append(el("text", x.label(tick), x=x(tick), y=_BOTTOM + 17, text_anchor="middle"))
    parts.append(el("text", axes[0], x=(left + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle"))
    rotation = f"translate(11 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    parts.append(el("text", axes[1], transform=rotation, text_anchor="middle"))
    if mark:
        name, mark_x = mark
        series = [*series, Series(name, np.array([[mark_x, y.ticks[0]], [mark_x, y.ticks[-1]]]), "guide")]
    parts += [el("g", *_shapes(item, x, y), class_=item.colour) for item in reversed(series)]
    legend = [el("span", el("i", class_=item.colour), item.name) for item in series if item.name]
    return el(
        "figure",
        el("figcaption", el("h3", title), el("p", note, class_="note")),
        el("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title),
        el("div", *legend, class_="legend"),
        class_="card",
    )


def _shapes(series: Series, x: _Axis, y: _Axis) -> list[Element]:
    """The SVG shapes of one series."""
    points = series.points.tolist()
    if series.kind == "bars":
        return [
            el(
                "rect",
                el("title", f"{low:.4g} to {high:.4g}: {share:.1f}%"),
                x=x(low),
                y=y(share),
                width=max(x(high) - x(low) - 0.6, 0.2),
                height=y(0) - y(share),
            )
            for low, high, share in points
        ]
    line = el("polyline", points=" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in points))
    dots = points if series.kind == "dots" or len(points) == 1 else []
    return [line, *(el("circle", el("title", f"{a:.6g}, {b:.4g}"), cx=x(a), cy=y(b), r=3) for a, b in dots)]


def interval_bar(value: float, low: float, high: float, span: tuple[float, float], mark: float) -> Element:
    """Draws a value and its interval for a table's cell, on an axis over `span` with a line at `mark`."""

    def x_of(point: float) -> float:
        return 5 + 130 * (point - span[0]) / (span[1] - span[0] or 1)

    return el(
        "svg",
        el("line", x1=x_of(mark), x2=x_of(mark), y1=0, y2=20, class_="mark"),
        el(
            "g",
            el("polyline", points=f"{x_of(low):.1f},10 {x_of(high):.1f},10"),
            el("circle", cx=x_of(value), cy=10, r=3.5),
            class_="primary",
        ),
        viewBox="0 0 140 20",
        class_="interval",
        aria_hidden="true",
    )
