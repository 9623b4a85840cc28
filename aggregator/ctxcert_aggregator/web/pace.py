"""Limiting the dashboard's requests, so that they cannot starve the fleet, which shares this process and the store."""

import asyncio
import time

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from ctxcert import limits

_LONGEST_REST_S = 2


def one_at_a_time() -> Middleware:
    """Return a middleware that answers one request at a time.

    After each answer it rests for as long as the answer took, so that a flood gets half of the time at most.
    """
    lock = asyncio.Lock()
    waiting = 0
    rest_until = 0.0

    @web.middleware
    async def pace(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal waiting, rest_until
        if waiting >= limits.DASHBOARD_WAITING:
            raise web.HTTPServiceUnavailable(text="Too many requests are waiting.\n", headers={"Retry-After": "5"})
        waiting += 1
        try:
            async with lock:
                await asyncio.sleep(rest_until - time.monotonic())
                # Skip a client that has gone. Cancelling its handler instead would not stop the threads' work.
                if request.transport is None:
                    raise web.HTTPRequestTimeout
                started = time.monotonic()
                try:
                    return await handler(request)
                finally:
                    ended = time.monotonic()
                    rest_until = ended + min(ended - started, _LONGEST_REST_S)
        finally:
            waiting -= 1

    return pace
