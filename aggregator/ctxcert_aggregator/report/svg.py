"""Two kinds of chart as inline SVG. They know nothing of records.

Colours and dashes are classes in style.css. Shape, dash, hatching or a word says whatever a colour says.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

from ctxcert_aggregator.report.figures import AT_LEAST, Figure
from ctxcert_aggregator.report.text import printable

# Each is drawn from its centre.
MARKS = {
    "circle": "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "diamond": "m0-5 5 5-5 5-5-5z",
    "bound": "m0 0v-14m-4 5 4-5 4 5",
}
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _FLOOR = 340, 214, 50, 336, 20, 178
_MOST_LABELS = 8


@dataclass(frozen=True)
class Point:
    middle: Figure
    high: Figure
    title: str


@dataclass(frozen=True)
class Series:
    style: str  # "first" or "second"
    points: Sequence[Point | None]  # one for each column


@dataclass(frozen=True)
class Column:
    name: str
    note: str = ""
    failed: bool = False


@dataclass(frozen=True)
class Curves:
    description: str
    columns: Sequence[Column]
    series: Sequence[Series]
    form: Callable[[float], str]
    limit: tuple[float, str] | None = None
    floor: Sequence[float | None] = ()  # the best that is possible in each column
    top: float | None = None


@dataclass(frozen=True)
class Bar:
    name: str
    text: str
    parts: Sequence[tuple[str, float]] = ()  # style and length


def _add(parent: Element, tag: str, style: str = "", text: str = "", **attributes: float | str) -> Element:
    values = {name: value if isinstance(value, str) else f"{value:.1f}" for name, value in attributes.items()}
    child = SubElement(parent, tag, values | ({"class": style} if style else {}))
    child.text = printable(text)
    return child


def _canvas(width: int, height: float, description: str) -> Element:
    attributes = {"viewBox": f"0 0 {width} {height:.0f}", "role": "img", "aria-label": printable(description)}
    return Element("svg", attributes | {"class": "chart"})


def _ticks(highest: float) -> list[float]:
    highest = min(max(highest, 1e-6), 1e15)
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * each for each in (1, 2, 2.5, 5, 10) if 5 * unit * each >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def curves(chart: Curves) -> Markup:
    """The axis is linear from 0, so that the distance to the limit is the headroom."""
    svg = _canvas(_WIDTH, _HEIGHT, chart.description)
    values = [point.high.value for series in chart.series for point in series.points if point]
    ticks = _ticks(chart.top or max([*values, *filter(None, chart.floor), chart.limit[0] if chart.limit else 0]))
    step = (_RIGHT - _LEFT) / max(1, len(chart.columns))
    centres = [_LEFT + step * (index + 0.5) for index in range(len(chart.columns))]

    def y(value: float) -> float:
        return _FLOOR - (_FLOOR - _TOP) * min(1, value / ticks[-1])

    _columns(svg, chart.columns, centres, step)
    for tick in ticks:
        _add(svg, "path", "grid" if tick else "axis", d=f"M{_LEFT} {y(tick):.1f}H{_RIGHT}")
        _add(svg, "text", "tick end", chart.form(tick) if tick else "0", x=_LEFT - 6, y=y(tick) + 4)
    if floor := [(x, y(value)) for x, value in zip(centres, chart.floor, strict=False) if value is not None]:
        _add(svg, "path", "floor", d=_line([(floor[0][0] - 8, floor[0][1]), *floor, (floor[-1][0] + 8, floor[-1][1])]))
    if chart.limit:
        _add(svg, "path", "limit", d=f"M{_LEFT} {y(chart.limit[0]):.1f}H{_RIGHT}")
    for index, series in reversed(list(enumerate(chart.series))):
        shift = min(10, step / 4) * (index - (len(chart.series) - 1) / 2)
        _series(svg, series, [x + shift for x in centres], y)
    if chart.limit:
        _add(svg, "text", "limit-name", chart.limit[1], x=_LEFT + 4, y=y(chart.limit[0]) + (14 if chart.top else -6))
    return Markup(tostring(svg, "unicode"))


def _columns(svg: Element, columns: Sequence[Column], centres: Sequence[float], step: float) -> None:
    every = math.ceil(len(columns) / _MOST_LABELS)
    for index, (column, x) in enumerate(zip(columns, centres, strict=True)):
        if column.failed:
            _add(svg, "rect", "failed", x=x - step / 2, y=2, width=step, height=_FLOOR - 2)
        if index % every == 0:
            _add(svg, "text", "middle", column.name, x=x, y=_FLOOR + 16)
        if column.failed or (column.note and step > 44):
            _add(svg, "text", "middle note" + " bad" * column.failed, column.note, x=x, y=_FLOOR + 30)


def _line(places: Sequence[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in places)


def _series(svg: Element, series: Series, centres: Sequence[float], y: Callable[[float], float]) -> None:
    group = _add(svg, "g", series.style)
    placed = list(zip(centres, series.points, strict=True))
    for _, stretch in itertools.groupby(placed, lambda pair: pair[1] is None):  # a gap is not bridged
        if len(places := [(x, y(point.middle.value)) for x, point in stretch if point]) > 1:
            _add(group, "path", "curve", d=_line(places))
    for x, point in placed:
        if point is None:
            continue
        spot, middle, high = _add(group, "g", "point"), y(point.middle.value), y(point.high.value)
        _add(spot, "title", text=point.title)
        _add(spot, "path", "whisker", d=f"M{x:.1f} {middle:.1f}V{high:.1f}m-4 0h8")
        if point.high.is_lower_bound:
            _add(spot, "path", "whisker bound", d=f"M{x:.1f} {high:.1f}{MARKS['bound']}")
            _add(spot, "text", "end", AT_LEAST, x=x - 7, y=high - 5)
        _add(
            spot, "path", "mark", d=f"M{x:.1f} {middle:.1f}{MARKS['circle' if series.style == 'first' else 'diamond']}"
        )


def bars(description: str, rows: Sequence[Bar], ticks: Sequence[str] = (), left: int = 150, right: int = 150) -> Markup:
    """With ticks, a length is a number of them. A bar without parts is only its text."""
    width, pitch = 540, 28 if ticks else 22
    room, foot = width - left - right, pitch * len(rows) + 2
    svg = _canvas(width, foot + (20 if ticks else 2), description)
    longest = len(ticks) or max((sum(length for _, length in row.parts) for row in rows), default=0) or 1
    for index, name in enumerate(ticks, 1):
        x = left + room * index / longest
        _add(svg, "path", "grid", d=f"M{x:.1f} 0V{foot}")
        if (len(ticks) - index) % math.ceil(len(ticks) / _MOST_LABELS) == 0:
            _add(svg, "text", "tick middle", name, x=x, y=foot + 15)
    for index, row in enumerate(rows):
        x, top = float(left), pitch * index + 4
        _add(svg, "text", "end", row.name, x=left - 8, y=top + pitch / 2)
        for style, length in row.parts:
            if length > 0:
                _add(svg, "rect", style, x=x, y=top, width=max(1, room * length / longest), height=pitch - 8)
                x += max(1, room * length / longest)
        _add(svg, "text", "value", row.text, x=x + 6, y=top + pitch / 2)
    return Markup(tostring(svg, "unicode"))
