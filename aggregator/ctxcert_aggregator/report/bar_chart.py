"""Horizontal bars as inline SVG. This module knows nothing of records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from ctxcert_aggregator.report import svg

_WIDTH = 540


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


def draw_bars(title: str, bars: Sequence[Bar], *, left: int, right: int, ticks: Sequence[str] = ()) -> Markup:
    """Draw bars between two margins. If there are ticks, a length is a number of ticks."""
    if ticks:
        row_height = 28
        axis_height = 20
        longest = float(len(ticks))
    else:
        row_height = 22
        axis_height = 2
        longest = max((bar.length for bar in bars), default=0) or 1
    room = _WIDTH - left - right
    bottom = row_height * len(bars) + 2
    description = " ".join([title, *(f"{bar.name}: {bar.text}." for bar in bars)])
    chart = svg.canvas(_WIDTH, bottom + axis_height, description)

    label_every = math.ceil(len(ticks) / svg.MOST_LABELS)
    for number, name in enumerate(ticks, start=1):
        x = left + room * number / longest
        svg.add(chart, "path", "grid", d=f"M{x:.1f} 0V{bottom}")
        if (len(ticks) - number) % label_every == 0:  # counted from the last, which always has its label
            svg.add(chart, "text", "tick middle", name, x=x, y=bottom + 15)

    for index, bar in enumerate(bars):
        top = row_height * index + 4
        middle = top + row_height / 2
        svg.add(chart, "text", "end", bar.name, x=left - 8, y=middle)
        x = left
        for part in bar.parts:
            if part.length > 0:
                width = max(1, room * part.length / longest)
                svg.add(chart, "rect", part.style, x=x, y=top, width=width, height=row_height - 8)
                x += width
        svg.add(chart, "text", "value", bar.text, x=x + 6, y=middle)
    return svg.as_markup(chart)
