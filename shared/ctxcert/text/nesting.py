"""Refusing documents that are nested too deeply for the code that walks, copies and prints them."""

import json
from typing import Any

from ctxcert import limits


class TooComplex(ValueError):
    """A document is past a limit. The message is the rest of a sentence that begins with the document's name."""


def too_deep() -> TooComplex:
    return TooComplex(f"is nested more than {limits.NESTING_LEVELS} levels deep")


def check_nesting(document: object) -> None:
    """Raise TooComplex if the document's lists and tables are nested past the limit."""
    level = [document]
    for _ in range(limits.NESTING_LEVELS):
        level = [inner for outer in level for inner in _containers_in(outer)]
        if not level:
            return
    raise too_deep()


def _containers_in(value: object) -> list[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return []
    return [inner for inner in value if isinstance(inner, dict | list)]


def _opening_brackets(text: str | bytes) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")


def parse_json(text: str | bytes) -> Any:
    """Return the value in a JSON text. Raises TooComplex past a limit, and ValueError if the text is not JSON."""
    brackets = _opening_brackets(text)
    if brackets > limits.JSON_BRACKETS:  # in memory an empty list takes twenty times the size of its text
        raise TooComplex(f"has more than {limits.JSON_BRACKETS:,} opening brackets")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    if brackets > limits.NESTING_LEVELS:
        check_nesting(document)
    return document
