"""Finding the line of each key in a TOML file, since tomllib keeps no positions."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from typing import Any

Location = tuple[str | int, ...]

# Strings and comments are matched whole, so that the brackets and line breaks in them are not taken for the file's.
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}'''
    r"""|'{3}.*?'{3,5}"""
    r"""|"(?:\\.|[^"\\])*+"|'[^']*'"""
    r"|#[^\n]*|[\[\]{}\n]",
    re.DOTALL,
)


def lines_of_keys(text: str) -> dict[Location, int]:
    """Return the line on which each key of a valid file starts. A value that spans lines counts as on its first."""
    lines: dict[Location, int] = {}
    array_lengths = Counter[Location]()
    table: Location = ()
    for line, statement in _statements(text):
        document = tomllib.loads(statement)
        if statement.lstrip().startswith("["):
            table = _table_opened_by(document, array_lengths)
            locations = [table[:length] for length in range(1, len(table) + 1)]
        else:
            locations = list(_locations_in(document, table))
        for location in locations:
            lines.setdefault(location, line)
    return lines


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield each header, and each key with its value, after the number of its first line."""
    text += "\n"
    line = 1
    start = 0
    open_brackets = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            open_brackets += 1
        elif token[0] in ("]", "}"):
            open_brackets -= 1
        elif token[0] == "\n" and not open_brackets:
            statement = text[start : token.end()]
            if statement.strip():
                yield line, statement
            line += statement.count("\n")
            start = token.end()


def _table_opened_by(header: Any, array_lengths: Counter[Location]) -> Location:
    """Return the place of a header's table. The header of an array of tables adds one to that array's length."""
    table: Location = ()
    while isinstance(header, dict) and header:
        [(key, header)] = header.items()
        table += (key,)
        if isinstance(header, list):
            array_lengths[table] += 1
        if table in array_lengths:
            table += (array_lengths[table] - 1,)
    return table


def _locations_in(value: object, place: Location) -> Iterator[Location]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*place, key)
            yield from _locations_in(inner, (*place, key))
