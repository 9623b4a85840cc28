"""Reading other programs' JSON, where any field may be missing, null or of another type."""

import json
from typing import Any


def parse(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def dig(value: Any, *path: str | int) -> Any:
    """A nested JSON value, or None where the server left it out or sent another shape."""
    for key in path:
        try:
            value = None if isinstance(value, str) else value[key]
        except (LookupError, TypeError):
            return None
    return value


def text_at(value: Any, *path: str | int) -> str | None:
    found = dig(value, *path)
    return found if isinstance(found, str) else None


def list_at(value: Any, *path: str | int) -> list[Any]:
    found = dig(value, *path)
    return found if isinstance(found, list) else []


def number_at(value: Any, *path: str | int) -> float | None:
    found = dig(value, *path)
    return found if isinstance(found, int | float) and not isinstance(found, bool) and 0 <= found < 2**63 else None
