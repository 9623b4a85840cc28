"""A table of plain text, which HTML, Markdown and the terminal can each lay out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Row = Sequence[str]


class Column(NamedTuple):
    heading: str
    is_figure: bool  # figures are aligned to the right


class Stressed(str):
    """A value that should catch the eye."""


class Welcome(str):
    """A value that is good news."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    note: str = ""


def text_columns(*headings: str) -> list[Column]:
    return [Column(heading, is_figure=False) for heading in headings]


def figure_columns(*headings: str) -> list[Column]:
    return [Column(heading, is_figure=True) for heading in headings]
