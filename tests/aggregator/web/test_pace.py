"""A flood of requests must not starve the fleet."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from ctxcert import limits
from ctxcert_aggregator.web import pace


async def test_a_flood_is_served_one_at_a_time_and_the_rest_is_turned_away():
    middleware, inside, most = pace.one_at_a_time(), [], []

    async def handler(request):
        inside.append(request)
        await asyncio.sleep(0)
        most.append(len(inside))
        return inside.pop()

    waiting, gone = SimpleNamespace(transport=object()), SimpleNamespace(transport=None)
    answers = await asyncio.gather(*(middleware(waiting, handler) for _ in range(100)), return_exceptions=True)
    with pytest.raises(web.HTTPRequestTimeout):
        await middleware(gone, handler)

    assert most == [1] * limits.DASHBOARD_WAITING
    assert {type(answer) for answer in answers[limits.DASHBOARD_WAITING :]} == {web.HTTPServiceUnavailable}
    assert await middleware(waiting, handler) is waiting
