"""Readings that the models of one backend share in one check, such as its list of models and its process.

Nothing is shared outside a `using` block, so a run always reads afresh.
"""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Readings = dict[Hashable, Any]

_readings: ContextVar[Readings | None] = ContextVar("readings", default=None)


@contextlib.contextmanager
def using(readings: Readings | None) -> Iterator[None]:
    """Keep this task's readings in `readings`, and reuse those that it has. With None, nothing is shared."""
    token = _readings.set(readings)
    try:
        yield
    finally:
        _readings.reset(token)


def once(key: Hashable, read: Callable[[], T]) -> T:
    """Return what `read` gives, or what it gave for this key before. The caller must not change the result."""
    readings: dict[Hashable, T] | None = _readings.get()
    if readings is None:
        return read()
    if key not in readings:
        readings[key] = read()
    return readings[key]


async def await_once(key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
    """Do as `once` does, for a reading that is awaited."""
    readings: dict[Hashable, T] | None = _readings.get()
    if readings is None:
        return await read()
    if key not in readings:
        readings[key] = await read()
    return readings[key]
