"""The agent's spool, drain commands and eye for users."""

import asyncio
import socket
import sys

import pytest

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert_agent.cells.poller import Watch
from ctxcert_agent.config import Settings, Source
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs import users
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.target import Target
from tests.support.modeld import ScriptedModeld


def filled(folder):
    spool = Spool(folder)
    spool.begin("run", "cell")
    for index in range(3):
        spool.add(AgentMessage(sample={"run_id": "run", "index": index}))
    return spool


def test_the_spool_gives_back_what_was_written_until_it_is_cleared(folder):
    spool = filled(folder)

    again = Spool(folder)
    spool.clear(refused=True)

    assert (again.run_id, again.messages[2].sample.index, again.is_damaged) == ("run", 2, False)
    assert Spool(folder).run_id == ""
    assert len(list((folder / "refused").glob("*.pb"))) == 3


@pytest.mark.parametrize("content", [None, b"", b"\xff\xff"])
def test_a_spool_with_a_sample_missing_or_torn_says_so(folder, content):
    filled(folder)
    path = folder / "spool" / "000001.pb"

    path.unlink() if content is None else path.write_bytes(content)

    assert Spool(folder).is_damaged


async def test_a_failed_drain_is_still_restored_and_a_failed_restore_stays_owed(folder):
    drain, flag = Drain(folder), folder / "flag"
    source = Source(Target(""), drain=("false",), restore=("rmdir", str(flag)))

    with pytest.raises(Failure, match="the drain command ended with status 1"):
        await drain.prepare_for(source)
    with pytest.raises(Failure, match="still drained: the restore command ended with status 1"):
        await drain.prepare_for(Source(Target("")))
    flag.mkdir()
    await drain.restore()

    assert (drain.hindrance, drain.is_owed, flag.exists()) == ("", False, False)


async def test_discovery_follows_the_patterns_and_loads_nothing(folder, scripted):
    backend = scripted(dialect="ollama", models=("qwen:8b", "qwen-embed:1b", "llama:8b"))
    watch = Watch(Source(Target(backend.url), ("qwen*",), ("*embed*",)), Settings(folder, [], {}))

    await watch.check()

    assert [found.target.model for found in watch.found.values()] == ["qwen:8b"]
    assert (backend.loaded, backend.turns) == (False, [])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems hide who is connected")
async def test_an_editor_is_told_from_the_agents_own_connections():
    modeld = ScriptedModeld()
    target = Target(modeld.url, backend="modeld")
    # Started by a shell that then exits, it is no child of ours. It ends when its stdin closes.
    editor = f"import socket, sys; s = socket.create_connection(('127.0.0.1', {modeld.port})); sys.stdin.read()"
    with socket.create_connection(("127.0.0.1", modeld.port)):
        assert await users.becomes_free(target, 0)
        lookout = asyncio.create_task(users.newcomer(target))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", sys.executable, "-c", editor]
            await (await asyncio.create_subprocess_exec(*argv, stdin=theirs)).wait()

            await asyncio.wait_for(lookout, 30)
            assert not await users.becomes_free(target, 0)
    modeld.die()
