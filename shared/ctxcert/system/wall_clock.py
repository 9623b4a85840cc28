"""Waiting for a time of day. asyncio's timers stand still while the host sleeps, and ignore a clock that is set."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

_LOOK_EVERY_S = 5


def after(now: datetime, seconds: float | None) -> datetime | None:
    """Return the moment so many seconds from now. None means never."""
    if seconds is None:
        return None
    return now + timedelta(seconds=seconds)


async def wait_until(moment: datetime | None, wait: Callable[[], Awaitable[object]]) -> None:
    """Return once `wait` does, or once the clock has passed a moment. `wait` may be cancelled and called again."""
    if moment is None:
        await wait()
        return
    while (left_s := (moment - datetime.now(UTC)).total_seconds()) > 0:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(left_s, _LOOK_EVERY_S)):
                await wait()
                return
