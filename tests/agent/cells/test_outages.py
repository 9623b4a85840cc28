"""What counts as an outage, what as a change, and what as a server that was never read."""

import asyncio
import contextlib
import errno
import os
import resource
import socket
import struct

import pytest

from ctxcert.rpc.problems import OUTAGES
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_PROTOCOL
from ctxcert_agent.cells import poller as poller_module
from ctxcert_agent.cells.poller import BackendPoller, as_error
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.processes import local
from ctxcert_agent.target import Target
from tests.agent.cells.folders import facts, gguf, sha256_of
from tests.support.fleet_in_process import until
from tests.support.forwarder import pump
from tests.support.network import free_port


def page(status, body=""):
    return f"HTTP/1.1 {status} x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


AWAY = {
    "closed": b"",
    "reset": "reset",
    "cut short": page(200, '{"data": []}')[:-4],
    "an empty 502": page(502),
    "502 as text": page(502, "Bad Gateway"),
    "503": page(503, "no healthy upstream"),
    "504 as JSON": page(504, '{"message": "upstream timed out"}'),
    "521 as a page": page(521, "<html>Web server is down</html>"),
}


class Front:
    """A proxy. `trouble` is given each request's number and head, and returns what to answer in the backend's place."""

    def __init__(self, port):
        self.trouble = lambda number, head: None
        self.requests = 0
        self._port = port

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            trouble = self.trouble(self.requests, head)
            self.requests += 1
            if trouble == "reset":
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif trouble is not None:
                writer.write(trouble)
            else:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
                far_writer.write(head)
                await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))


@pytest.fixture
def poller_of(folder):
    return lambda url, **target: BackendPoller(CellSource(Target(url, **target)), Settings(folder, [], {}))


@pytest.fixture
async def fronted(scripted, poller_of, no_process):
    """Return a proxy before a llama-server, and a poller of it."""
    front = Front(scripted().server_port)
    async with await asyncio.start_server(front.serve, "127.0.0.1", 0) as server:
        yield front, poller_of(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")


def is_outage(report):
    return not report.cells and [problem.kind in OUTAGES for problem in report.problems] == [True]


@pytest.mark.parametrize("kind", [None, "llama-server"])
@pytest.mark.parametrize("away", AWAY)
async def test_a_backend_that_is_down_behind_a_proxy_is_an_outage(fronted, poller_of, away, kind):
    front, poller = fronted
    poller = poller_of(poller.source.target.url, backend=kind)
    front.trouble = lambda *_: AWAY[away]

    await poller.check()

    assert is_outage(poller.report), poller.report


async def test_modeld_behind_a_forwarder_is_an_outage_too(host, poller_of):
    poller = poller_of(host.forward(free_port()).url, backend="modeld")

    await poller.check()

    assert is_outage(poller.report), poller.report


@pytest.mark.parametrize("goes", ["down", "up"])
async def test_a_backend_that_goes_down_or_up_in_mid_check_is_never_another_cell(fronted, goes):
    front, poller = fronted
    await poller.check()
    known = poller.found.keys()
    assert known

    for moment in range(front.requests + 1):
        front.requests = 0
        front.trouble = lambda number, _, moment=moment: b"" if (number >= moment) == (goes == "down") else None
        await poller.check()

        assert poller.found.keys() == known or is_outage(poller.report), (moment, poller.report)


async def test_a_proxy_that_closes_on_routes_that_it_does_not_pass_is_no_outage(fronted):
    front, poller = fronted
    front.trouble = lambda _, head: None if b" /v1/" in head else b""

    await poller.check()

    assert [facts(each.cell, "backend") for each in poller.report.cells] == [["openai"]]


async def test_another_program_at_the_address_is_no_outage(fronted):
    front, poller = fronted
    front.trouble = lambda _, head: page(200, "<html>Welcome</html>") if head.startswith(b"GET") else b""

    await poller.check()

    assert [problem.kind for problem in poller.report.problems] == [ERROR_KIND_PROTOCOL]


async def test_a_backend_that_is_away_is_checked_again_long_before_the_interval_ends(fronted, monkeypatch):
    monkeypatch.setattr(poller_module, "_AWAY_INTERVAL_S", 0.01)
    front, poller = fronted
    front.trouble = lambda *_: page(502)
    await poller.check()
    front.trouble = lambda *_: None

    async def is_found():
        return poller.found

    checking = asyncio.create_task(poller.keep_checking(lambda: None))
    try:
        await until(is_found, poller.settings.check_interval_s / 2)
    finally:
        checking.cancel()


@contextlib.contextmanager
def spare_files(count):
    """Let this process open only so many more files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(512, limits[0]), limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


@pytest.fixture
def local_server(host, tmp_path):
    model = gguf(tmp_path / "models" / "scripted.gguf")
    return host.scripted(f"llama-server -m {model}", model_path=model), model


@pytest.mark.long
async def test_an_agent_that_is_short_of_files_reports_an_outage_and_then_the_same_cell(
    local_server, poller_of, stand_in
):
    poller = poller_of(local_server[0].url, contenox=stand_in)
    await poller.check()
    known = poller.found.keys()

    for spare in (0, 1, 2, 4, 8):
        with spare_files(spare):
            await poller.check()
        assert is_outage(poller.report), poller.report
        assert "Too many open files" in poller.report.problems[0].message

    await poller.check()
    assert poller.found.keys() == known


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "full"), MemoryError(), RuntimeError("can't start new thread")]
)
def test_other_shortages_are_outages_too(error):
    assert as_error(error).kind == ERROR_KIND_BUSY


async def test_one_bad_reading_changes_no_cell(local_server, poller_of, monkeypatch):
    poller = poller_of(local_server[0].url)
    await poller.check()
    known = poller.found.keys()

    def miss_the_process_once(*_):
        monkeypatch.undo()

    monkeypatch.setattr("ctxcert_agent.backends.http.find_server", miss_the_process_once)
    await poller.check()

    assert poller.found.keys() == known


async def test_only_a_change_of_content_changes_a_model_file(local_server, cell_of, monkeypatch):
    server, model = local_server
    original = model.read_bytes()
    before = await cell_of(server)
    assert facts(before, "model_digest") == [sha256_of(model)]
    monkeypatch.setattr(local, "_START_TIME_SLACK_S", -3600)  # whatever happens now comes after the server's start

    model.chmod(model.stat().st_mode)
    model.touch()
    model.with_name("link").hardlink_to(model)
    assert (await cell_of(server)).id == before.id

    times = model.stat()
    for content in (original[:-1] + b"x", original + bytes(32)):
        model.write_bytes(content)
        os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
        changed = await cell_of(server)
        assert facts(changed, "model_digest") == [None]
        assert any("file changed after the server started" in note for note in changed.notes)


async def test_what_may_be_serving_and_gives_no_cell_is_reported_as_unread(scripted, poller_of, tmp_path, no_process):
    async def unread(url, **target):
        poller = poller_of(url, **target)
        await poller.check()
        assert poller.report.problems
        return [(server.backend, server.model) for server in poller.report.unread]

    embedder = scripted(dialect="ollama", more_routes={"/api/show": lambda: {"capabilities": ["embedding"]}})

    assert await unread(scripted(api_key="k").url) == [("", "")]
    assert await unread(scripted(api_key="k").url, backend="vllm") == [("vllm", "")]
    assert await unread(scripted().url, contenox=tmp_path / "missing") == [("llama-server", "scripted")]
    assert await unread(f"http://127.0.0.1:{free_port()}") == []
    assert await unread(embedder.url) == []
    assert await unread(scripted(dialect="openai", models=()).url) == []
