"""Readers must not starve the fleet, which shares this process and the store's one thread with them."""

import asyncio
import time

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

MOST_WAITING = 32
_LONGEST_REST_S = 2


def one_at_a_time() -> Middleware:
    """After each answer comes a rest of the same length, so that a flood gets half of the time at most."""
    turn, waiting, rested_at = asyncio.Lock(), 0, 0.0

    @web.middleware
    async def pace(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal waiting, rested_at
        if waiting >= MOST_WAITING:
            raise web.HTTPServiceUnavailable(text="Too many requests are waiting.\n", headers={"Retry-After": "5"})
        waiting += 1
        try:
            async with turn:
                await asyncio.sleep(rested_at - time.monotonic())
                if request.transport is None:  # cancelling on a hang-up instead would not stop the threads' work
                    raise web.HTTPRequestTimeout
                started = time.monotonic()
                try:
                    return await handler(request)
                finally:
                    rested_at = time.monotonic() + min(time.monotonic() - started, _LONGEST_REST_S)
        finally:
            waiting -= 1

    return pace
