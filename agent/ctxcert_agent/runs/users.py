"""Noticing the backend's own users, who come first."""

import asyncio
import contextlib
import os
import time

import psutil

from ctxcert_agent.backends.registry import connect
from ctxcert_agent.target import Target

_POLL_S = 0.25


async def becomes_free(target: Target, limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    async with connect(target) as backend:
        while await backend.has_user() or (backend.has_one_slot and await _has_visitor(backend.endpoint.port)):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(1)
    return True


async def newcomer(target: Target) -> None:
    """Returns when another program connects. A backend with one slot turns it away, and tells us nothing of that."""
    async with connect(target) as backend:
        port = backend.endpoint.port
    while not await _has_visitor(port):
        await asyncio.sleep(_POLL_S)


async def _has_visitor(port: int) -> bool:
    """An editor keeps its connection, and could come back on it unseen, so any connection counts as a user."""
    first = await asyncio.to_thread(_strangers, port)
    if not first or any(first.values()):
        return bool(first)
    # One of ours has no owner either, if it was opened while the processes were being read.
    return bool(first.keys() & (await asyncio.to_thread(_strangers, port)).keys())


def _strangers(port: int) -> dict[tuple[str, int], int | None]:
    """The far ends of the connections to a local port that are not ours, each with its process if that shows."""
    try:
        before = psutil.Process().children(recursive=True)
        connections = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_ESTABLISHED and c.raddr]
    except psutil.Error:  # macOS shows them only to root
        return {}
    ours = {os.getpid(), *(child.pid for child in before)}
    with contextlib.suppress(psutil.Error):
        ours |= {child.pid for child in psutil.Process().children(recursive=True)}
    owners = {(c.laddr[0].removeprefix("::ffff:"), c.laddr[1]): c.pid for c in connections if c.laddr}
    ends = [(c.raddr[0].removeprefix("::ffff:"), c.raddr[1]) for c in connections if c.laddr[1:] == (port,) and c.raddr]
    return {end: owners.get(end) for end in ends if owners.get(end) not in ours}
