"""Line and bar charts as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

import numpy as np

from inference.report.markup import el

_WIDTH, _HEIGHT = 340, 250
_RIGHT, _TOP, _BOTTOM = 324, 10, 208
_DIGIT_WIDTH = 7


@dataclass(frozen=True)
class Series:
    """A point is x and y, and a bar its two edges and y. `colour` is a class of the style sheet."""

    name: str
    points: np.ndarray
    colour: Literal["own", "other", "guide"] = "own"
    kind: Literal["line", "dots", "bars"] = "line"


class _Axis:
    """Ends on round numbers, unless the values pass one by very little."""

    def __init__(self, values: np.ndarray, start: int, stop: int, is_whole: bool = False) -> None:
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-6 * max(abs(low), 1e-6):
            margin = 1 if is_whole else abs(low) / 10 or 1
            low, high = low - margin, high + margin
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(size * power for size in (1, 2, 5, 10) if 5.01 * size * power >= high - low)
        self._step = max(step, 1) if is_whole else step
        first, last = math.floor(low / self._step + 0.1), math.ceil(high / self._step - 0.1)
        self.ticks = [count * self._step for count in range(first, last + 1)]
        self._low, self._high = min(low, self.ticks[0]), max(high, self.ticks[-1])
        self._start, self._stop = start, stop

    def __call__(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return float(self._start + share * (self._stop - self._start))

    def label(self, tick: float) -> str:
        for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if tick and self._step >= size / 2:
                return f"{tick / size:g}{suffix}"
        return f"{tick:.8g}"


def chart(
    title: str,
    note: str,
    axes: tuple[str, str],
    series: Sequence[Series],
    counts_on_x: bool = False,
    mark: tuple[str, float] | None = None,
) -> Element:
    """`mark` names a place on the x axis, which gets an upright line."""
    heights = [own.points[:, -1] for own in series] + [np.zeros(1) for own in series if own.kind == "bars"]
    y = _Axis(np.concatenate(heights), _BOTTOM, _TOP)
    left = 26 + _DIGIT_WIDTH * max(len(y.label(tick)) for tick in y.ticks)
    x = _Axis(np.concatenate([own.points[:, :-1].ravel() for own in series]), left, _RIGHT, counts_on_x)
    parts = []
    for tick in y.ticks:
        parts.append(el("line", x1=left, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="rule"))
        parts.append(el("text", y.label(tick), x=left - 6, y=y(tick) + 4, text_anchor="end"))
    for tick in x.ticks:
        parts.append(el("line", x1=x(tick), x2=x(tick), y1=_BOTTOM, y2=_BOTTOM + 4, class_="rule"))
        parts.append(el("text", x.label(tick), x=x(tick), y=_BOTTOM + 17, text_anchor="middle"))
    parts.append(el("text", axes[0], x=(left + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle"))
    upright = f"translate(11 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    parts.append(el("text", axes[1], transform=upright, text_anchor="middle"))
    if mark:
        series = [
            *series,
            Series(mark[0], np.array([[mark[1], y.ticks[0]], [mark[1], y.ticks[-1]]]), "guide"),
        ]
    parts += [el("g", *_marks(own, x, y), class_=own.colour) for own in reversed(series)]
    keys = [el("span", el("i", class_=own.colour), own.name) for own in series if own.name]
    return el(
        "figure",
        el("figcaption", el("h3", title), el("p", note, class_="note")),
        el("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title),
        el("div", *keys, class_="legend"),
        class_="card",
    )


def _marks(series: Series, x: _Axis, y: _Axis) -> list[Element]:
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


def whisker(value: float, low: float, high: float, span: tuple[float, float], mark: float) -> Element:
    """An interval within `span`, against a line at `mark`, for a cell of a table."""

    def at(place: float) -> float:
        return 5 + 130 * (place - span[0]) / (span[1] - span[0] or 1)

    return el(
        "svg",
        el("line", x1=at(mark), x2=at(mark), y1=0, y2=20, class_="mark"),
        el(
            "g",
            el("polyline", points=f"{at(low):.1f},10 {at(high):.1f},10"),
            el("circle", cx=at(value), cy=10, r=3.5),
            class_="own",
        ),
        viewBox="0 0 140 20",
        class_="whisker",
        aria_hidden="true",
    )
