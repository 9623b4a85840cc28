"""A spot check is taken only where it can disturb nobody."""

import math
import subprocess
import sys

import pytest

from ctxcert.v1.run_pb2 import Run, SpotCheck
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY
from ctxcert_agent.backends.registry import connect
from ctxcert_agent.config import load_settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs import users
from ctxcert_agent.runs.idleness import Idleness
from ctxcert_agent.target import Target
from ctxcert_agent.wire.reply import Message
from ctxcert_agent.worker.idle import busy_limit_ms
from tests.support.spot_checks import Node

IDLE_S = {"llama-server": 7200, "ollama": 7200, "vllm": 600}


class Host:
    """A scripted backend, and an agent's view of it on a clock that the test moves."""

    def __init__(self, backend):
        self.backend = backend
        backend.loaded = True
        self.target = Target(backend.url, backend=backend.script.dialect, model="scripted")
        self.now = 0
        self.idleness = Idleness(lambda: self.now)

    async def why_skipped(self, after_s=0, idle_s=None, window_tokens=4096):
        self.now += after_s
        try:
            await self.idleness.require(self.target, SpotCheck(window_tokens=window_tokens), idle_s)
        except Failure as failure:
            return str(failure) if failure.kind == ERROR_KIND_BUSY else failure
        return ""

    async def serve_a_request(self):
        async with connect(self.target) as backend:
            await backend.raw_turn([Message(role="user", content="Hello")], 4, lambda _: None)


@pytest.mark.parametrize("dialect", IDLE_S)
@pytest.mark.long
async def test_a_check_waits_until_the_last_request_is_long_past(scripted, dialect):
    host = Host(scripted(dialect=dialect))
    idle_s = IDLE_S[dialect]

    assert "has not been idle" in await host.why_skipped()  # nothing is known of the time before
    assert await host.why_skipped(after_s=idle_s) == ""
    await host.serve_a_request()
    assert "has not been idle" in await host.why_skipped(after_s=idle_s)
    assert "has not been idle" in await host.why_skipped(after_s=idle_s - 1)
    assert await host.why_skipped(after_s=1) == ""
    assert len(host.backend.turns) == 1


@pytest.mark.parametrize("dialect", IDLE_S)
@pytest.mark.long
async def test_a_checks_own_turns_are_no_use_of_the_backend(scripted, dialect):
    host = Host(scripted(dialect=dialect))
    await host.why_skipped()
    assert await host.why_skipped(after_s=7200) == ""

    await host.serve_a_request()
    await host.idleness.discount_own_turns(host.target)

    assert await host.why_skipped(after_s=1) == ""


@pytest.mark.long
async def test_a_request_in_progress_starts_the_wait_again(scripted):
    host = Host(scripted())
    await host.why_skipped()
    host.backend.script.busy = True
    assert await host.why_skipped(after_s=7200, idle_s=0) == "llama-server is in use"

    host.backend.script.busy = False

    assert "has not been idle" in await host.why_skipped(after_s=7200)


async def test_a_model_that_is_not_loaded_stays_so(scripted):
    host = Host(scripted(dialect="ollama"))
    host.backend.loaded = False

    assert await host.why_skipped(idle_s=0) == "the model is not loaded"
    assert not host.backend.loaded


async def test_a_model_that_will_unload_is_not_kept_from_it(scripted):
    host = Host(scripted(dialect="ollama", expires_in_year=2027))

    assert "keep the model from unloading" in await host.why_skipped(idle_s=0)


async def test_a_model_that_a_user_loaded_with_another_window_is_not_loaded_again(scripted):
    host = Host(scripted(dialect="ollama", window=8192))

    assert "a window of 8192 tokens" in await host.why_skipped(idle_s=0)


async def test_a_connection_counts_where_requests_do_not_show(scripted, monkeypatch):
    monkeypatch.setattr(users, "_our_pids", set)  # so that a child of the test is another program
    host = Host(scripted(dialect="ollama"))
    connect_and_wait = f"import socket; s = socket.create_connection({host.backend.server_address}); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    with subprocess.Popen([sys.executable, "-S", "-u", "-c", connect_and_wait], **pipes) as user:
        user.stdout.readline()
        why = await host.why_skipped(idle_s=0)
        user.communicate(b"\n")

    assert why == "another program is connected to ollama"


async def test_a_server_that_shows_nothing_is_never_checked(scripted):
    host = Host(scripted(dialect="openai"))

    assert "does not show whether it is in use" in await host.why_skipped(idle_s=0)


async def test_modeld_is_not_even_asked():
    with pytest.raises(Failure, match="locks modeld's users out"):
        await Idleness().require(Target("file:///nonexistent/modeld.lease", backend="modeld"), SpotCheck(), 0)


async def test_an_operator_can_keep_checks_from_one_backend(scripted, tmp_path):
    host = Host(scripted())
    (tmp_path / "agent.toml").write_text(f'[[backends]]\nurl = "{host.backend.url}"\nspot_idle_s = inf')
    [source] = load_settings(tmp_path / "agent.toml", tmp_path).sources

    assert source.spot_idle_s == math.inf
    assert "spot_idle_s is inf" in await host.why_skipped(idle_s=source.spot_idle_s)


def test_the_worker_does_not_wait_for_a_user_to_finish():
    """Its turn would come right after the user's, and evict that user's context."""
    assert busy_limit_ms(Run(untimed_limit_ms=5000)) == 5000
    assert busy_limit_ms(Run(untimed_limit_ms=5000, spot_check=SpotCheck())) == 0


@pytest.mark.long
@pytest.mark.parametrize("dialect", IDLE_S)
async def test_a_check_is_two_small_turns_and_drains_nothing(scripted, folder, dialect):
    backend = scripted(dialect=dialect)
    backend.loaded = True
    drained = folder / "drained"
    node = Node(backend.url, folder, drain=("touch", str(drained)), restore=("true",))

    assert "has not been idle" in await node.check(4096)
    assert backend.turns == []
    assert await node.check(4096) is None  # which also counts the tokens that a ladder would have counted
    before = len(backend.turns)
    assert await node.check(4096) is None

    assert [(turn.cap, len(turn.prompt) < 200) for turn in backend.turns[before:]] == [(16, True)] * 2
    assert not drained.exists()
