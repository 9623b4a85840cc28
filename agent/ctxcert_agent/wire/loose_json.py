"""Reading other programs' JSON, where any field may be missing, null or of another type."""

from typing import Any

from ctxcert.text.nesting import parse_json


def parse(data: bytes | str) -> Any:
    """Return the JSON value, or None if the data is not JSON or is past a limit."""
    try:
        return parse_json(data)
    except ValueError:
        return None


def dig(value: Any, *path: str | int) -> Any:
    """Return a nested JSON value, or None where the server left it out or sent another shape."""
    for key in path:
        if isinstance(value, str):  # a number as the key would pick one of its characters
            return None
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def text_at(value: Any, *path: str | int) -> str | None:
    """Return the nested value if it is a string."""
    found = dig(value, *path)
    return found if isinstance(found, str) else None


def list_at(value: Any, *path: str | int) -> list[Any]:
    """Return the nested value if it is a list, or else an empty list."""
    found = dig(value, *path)
    return found if isinstance(found, list) else []


def number_at(value: Any, *path: str | int) -> float | None:
    """Return the nested value if it is a number that can be a count or a size."""
    return as_number(dig(value, *path), below=2**63)


def as_number(value: object, below: int) -> float | None:
    """Return the value if it is a number from 0 up to the limit. JSON's true and false are not numbers."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value < below else None
