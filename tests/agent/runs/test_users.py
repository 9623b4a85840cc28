"""Noticing the backend's own users."""

import asyncio
import socket
import sys

import pytest

from ctxcert_agent.runs import users
from ctxcert_agent.target import Target
from tests.support.modeld import ScriptedModeld


@pytest.mark.skipif(sys.platform != "linux", reason="other systems hide who is connected")
async def test_an_editor_is_told_from_the_agents_own_connections():
    modeld = ScriptedModeld()
    target = Target(modeld.url, backend="modeld")
    # Started by a shell that then exits, it is no child of ours. It ends when its stdin closes.
    editor = f"import socket, sys; s = socket.create_connection(('127.0.0.1', {modeld.port})); sys.stdin.read()"
    with socket.create_connection(("127.0.0.1", modeld.port)):
        assert await users.becomes_free(target, 0)
        lookout = asyncio.create_task(users.wait_for_newcomer(target))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", sys.executable, "-c", editor]
            await (await asyncio.create_subprocess_exec(*argv, stdin=theirs)).wait()

            await asyncio.wait_for(lookout, 30)
            assert not await users.becomes_free(target, 0)
    modeld.die()
