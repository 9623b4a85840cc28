"""Horizontal bars as inline SVG. This module knows nothing of records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element

from markupsafe import Markup

from ctxcert_aggregator.report import svg

_LEFT = 1
_ROW_HEIGHT = 35
_LABEL_HEIGHT = 16  # a bar's name and figure stand above it, which leaves the whole width to the bar
_BAR_HEIGHT = 11


class Part(NamedTuple):
    style: str
    length: float


@dataclass(frozen=True)
class Bar:
    name: str
    text: str
    parts: Sequence[Part] = ()  # a bar without parts shows only its text

    @property
    def length(self) -> float:
        return sum(part.length for part in self.parts)


def draw_bars(title: str, bars: Sequence[Bar], *, ticks: Sequence[str] = ()) -> Markup:
    """Draw bars. If there are ticks, a length is a number of ticks."""
    if ticks:
        axis_height = 20
        room = svg.WIDTH - 24  # the last tick's label reaches beyond the bars
        longest = float(len(ticks))
    else:
        axis_height = 0
        room = svg.WIDTH - 2 * _LEFT
        longest = max((bar.length for bar in bars), default=0) or 1
    bottom = _ROW_HEIGHT * len(bars)
    description = " ".join([title, *(f"{bar.name}: {bar.text}." for bar in bars)])
    chart = svg.canvas(bottom + axis_height, description)

    label_every = math.ceil(len(ticks) / svg.MOST_LABELS)
    for number, name in enumerate(ticks, start=1):
        x = _LEFT + room * number / longest
        svg.add(chart, "path", "grid", d=f"M{x:.1f} 0V{bottom}")
        if (len(ticks) - number) % label_every == 0:  # counted from the last, which always has its label
            svg.add(chart, "text", "tick middle", name, x=x, y=bottom + 15)

    for index, bar in enumerate(bars):
        _add_bar(chart, bar, top=_ROW_HEIGHT * index + _LABEL_HEIGHT, scale=room / longest)
    return svg.as_markup(chart)


def _add_bar(chart: Element, bar: Bar, top: float, scale: float) -> None:
    if not bar.parts:
        svg.add(chart, "text", "value", f"{bar.name}:", x=_LEFT, y=top - 4)
        svg.add(chart, "text", "note", bar.text, x=_LEFT, y=top + _BAR_HEIGHT - 1)
        return
    svg.add(chart, "text", "value", f"{bar.name}: {bar.text}", x=_LEFT, y=top - 4)
    x = float(_LEFT)
    for part in bar.parts:
        if part.length > 0:
            width = max(1, scale * part.length)
            svg.add(chart, "rect", part.style, x=x, y=top, width=width, height=_BAR_HEIGHT)
            x += width
