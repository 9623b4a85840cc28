"""Curves over a row of columns, as inline SVG. This module knows nothing of records."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element

from markupsafe import Markup

from ctxcert_aggregator.report import svg
from ctxcert_aggregator.report.figures import AT_LEAST, Figure

# Each is drawn from its centre.
MARKS = {
    "circle": "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "diamond": "m0-5 5 5-5 5-5-5z",
    "square": "m-3.5-3.5h7v7h-7z",
    "triangle": "m0-5 4.5 8h-9z",
    "bound": "m0 0v-14m-4 5 4-5 4 5",
}
# The styles of series, each with its mark. Two that share a mark differ in whether it is filled, for print.
SERIES_MARKS = {
    "first": "circle",
    "second": "diamond",
    "third": "square",
    "fourth": "triangle",
    "fifth": "diamond",
    "sixth": "circle",
    "seventh": "triangle",
    "eighth": "square",
}
_HEIGHT = 214
# The edges of the area that holds the curves.
_LEFT = 56
_RIGHT = 336
_TOP = 20
_BOTTOM = 178
_WIDTH_FOR_A_NOTE = 44

Scale = Callable[[float], float]  # from a value to its y


@dataclass(frozen=True)
class Point:
    """A mark at `middle`, with a whisker up to `high`."""

    middle: Figure
    high: Figure
    title: str


@dataclass(frozen=True)
class Series:
    style: str  # one of SERIES_MARKS
    points: Sequence[Point | None]  # one for each column


@dataclass(frozen=True)
class ChartColumn:
    name: str
    note: str = ""
    failed: bool = False


class Limit(NamedTuple):
    value: float
    name: str


class _Position(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class LineChart:
    description: str
    columns: Sequence[ChartColumn]
    series: Sequence[Series]
    format_value: Callable[[float], str]
    limit: Limit | None = None
    floor: Sequence[float | None] = ()  # the best that is possible in each column
    top: float | None = None  # where the axis ends; by default it fits the values


def draw_lines(chart: LineChart) -> Markup:
    """Draw a chart. Its axis is linear from 0, so that the distance to the limit is the headroom."""
    root = svg.canvas(_HEIGHT, chart.description)
    ticks = _ticks(chart.top or _highest_value(chart))
    column_width = (_RIGHT - _LEFT) / max(1, len(chart.columns))
    centres = [_LEFT + column_width * (index + 0.5) for index in range(len(chart.columns))]

    def y_of(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(1, value / ticks[-1])

    _add_columns(root, chart.columns, centres, column_width)
    for tick in ticks:
        style = "grid" if tick else "axis"
        text = chart.format_value(tick) if tick else "0"
        svg.add(root, "path", style, d=_across(y_of(tick)))
        svg.add(root, "text", "tick end", text, x=_LEFT - 6, y=y_of(tick) + 4)
    _add_floor(root, chart.floor, centres, y_of)
    if chart.limit:
        svg.add(root, "path", "limit", d=_across(y_of(chart.limit.value)))
    # The series stand side by side in each column. The first is drawn last, so that it is on top.
    gap = min(10, column_width / max(4, 2 * len(chart.series)))
    for index in reversed(range(len(chart.series))):
        shift = gap * (index - (len(chart.series) - 1) / 2)
        _add_series(root, chart.series[index], [x + shift for x in centres], y_of)
    if chart.limit:
        offset = 14 if chart.top else -6  # with a fixed top, the points lie above the limit
        svg.add(root, "text", "limit-name", chart.limit.name, x=_LEFT + 4, y=y_of(chart.limit.value) + offset)
    return svg.as_markup(root)


def _highest_value(chart: LineChart) -> float:
    values = [point.high.value for series in chart.series for point in series.points if point]
    values += [value for value in chart.floor if value is not None]
    if chart.limit:
        values.append(chart.limit.value)
    return max(values, default=0)


def _ticks(highest: float) -> list[float]:
    """Return round values from 0 to at least `highest`, in at most five steps."""
    highest = min(max(highest, 1e-6), 1e15)
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = min(unit * factor for factor in (1, 2, 2.5, 5, 10) if 5 * unit * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _across(y: float) -> str:
    """Return the path of a horizontal line across the chart."""
    return f"M{_LEFT} {y:.1f}H{_RIGHT}"


def _through(positions: Sequence[_Position]) -> str:
    """Return the path of a line through some positions."""
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in positions)


def _add_columns(root: Element, columns: Sequence[ChartColumn], centres: Sequence[float], width: float) -> None:
    label_every = math.ceil(len(columns) / svg.MOST_LABELS)
    for index, column in enumerate(columns):
        x = centres[index]
        if column.failed:
            svg.add(root, "rect", "failed", x=x - width / 2, y=2, width=width, height=_BOTTOM - 2)
        if index % label_every == 0:
            svg.add(root, "text", "middle", column.name, x=x, y=_BOTTOM + 16)
        if column.failed:
            svg.add(root, "text", "middle note bad", column.note, x=x, y=_BOTTOM + 30)
        elif column.note and width > _WIDTH_FOR_A_NOTE:
            svg.add(root, "text", "middle note", column.note, x=x, y=_BOTTOM + 30)


def _add_floor(root: Element, floor: Sequence[float | None], centres: Sequence[float], y_of: Scale) -> None:
    positions = [_Position(x, y_of(value)) for x, value in zip(centres, floor, strict=False) if value is not None]
    if not positions:
        return
    # The line reaches a little past both ends, so that it shows even with one column.
    start = _Position(positions[0].x - 8, positions[0].y)
    end = _Position(positions[-1].x + 8, positions[-1].y)
    svg.add(root, "path", "floor", d=_through([start, *positions, end]))


def _add_series(root: Element, series: Series, centres: Sequence[float], y_of: Scale) -> None:
    group = svg.add(root, "g", series.style)
    stretches: list[list[_Position]] = [[]]  # a missing point breaks the curve
    for x, point in zip(centres, series.points, strict=True):
        if point:
            stretches[-1].append(_Position(x, y_of(point.middle.value)))
        else:
            stretches.append([])
    for stretch in stretches:
        if len(stretch) > 1:
            svg.add(group, "path", "curve", d=_through(stretch))
    mark = MARKS[SERIES_MARKS[series.style]]
    for x, point in zip(centres, series.points, strict=True):
        if point:
            _add_point(group, point, mark, x, y_of)


def _add_point(group: Element, point: Point, mark: str, x: float, y_of: Scale) -> None:
    middle = y_of(point.middle.value)
    high = y_of(point.high.value)
    spot = svg.add(group, "g", "point")
    svg.add(spot, "title", text=point.title)
    svg.add(spot, "path", "whisker", d=f"M{x:.1f} {middle:.1f}V{high:.1f}m-4 0h8")
    if point.high.is_lower_bound:
        svg.add(spot, "path", "whisker bound", d=f"M{x:.1f} {high:.1f}{MARKS['bound']}")
        svg.add(spot, "text", "end", AT_LEAST, x=x - 7, y=high - 5)
    svg.add(spot, "path", "mark", d=f"M{x:.1f} {middle:.1f}{mark}")
