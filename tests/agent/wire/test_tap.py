import asyncio
import random
import socket

import pytest

from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.tap import Tap


class Keeper:
    def __init__(self):
        self.client, self.server = b"", b""

    def from_client(self, at, data):
        self.client += data

    def from_server(self, at, data):
        self.server += data

    def take(self):
        return []


async def send_in_pieces(writer, data, rng):
    while data:
        size = rng.choice([1, 2, 9, 1500, 70_000])
        writer.write(data[:size])
        await writer.drain()
        await asyncio.sleep(0)
        data = data[size:]


@pytest.mark.parametrize("seed", range(10))
async def test_bytes_pass_unchanged_however_they_are_split(seed):
    rng = random.Random(seed)
    request, response, received = rng.randbytes(300_000), rng.randbytes(300_000), []

    async def serve(reader, writer):
        _, got = await asyncio.gather(send_in_pieces(writer, response, rng), reader.readexactly(len(request)))
        received.append(got)
        writer.close()

    keeper = Keeper()
    async with (
        await asyncio.start_server(serve, "127.0.0.1", 0) as server,
        Tap(Endpoint(*server.sockets[0].getsockname()), lambda: keeper) as tap,
    ):
        reader, writer = await asyncio.open_connection(*tap.address.split(":"))
        _, answered = await asyncio.gather(send_in_pieces(writer, request, rng), reader.read())
        writer.close()
        tap.take()

    assert (received, answered) == ([request], response)
    assert (keeper.client, keeper.server) == (request, response)


async def test_a_request_that_comes_before_the_backend_is_connected_is_relayed(monkeypatch):
    """Python 3.11.2, as in Debian 12, starts to read from a new connection even if that has just been paused."""

    def add_reader(transport, *arguments):
        transport._loop._add_reader(*arguments)

    monkeypatch.setattr(asyncio.selector_events._SelectorTransport, "_add_reader", add_reader)
    received = asyncio.get_running_loop().create_future()

    async def serve(reader, writer):
        received.set_result(await reader.read())
        writer.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1", 0) as server,
        Tap(Endpoint(*server.sockets[0].getsockname()), Keeper) as tap,
    ):
        with socket.create_connection(tuple(tap.address.split(":"))) as client:  # the loop does not run meanwhile
            client.sendall(b"request")

        assert await asyncio.wait_for(received, 30) == b"request"


async def test_a_client_that_leaves_closes_its_upstream_connection():
    """modeld frees its one session only then."""
    closed = asyncio.Event()

    async def serve(reader, writer):
        await reader.read()
        closed.set()
        writer.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1", 0) as server,
        Tap(Endpoint(*server.sockets[0].getsockname()), Keeper) as tap,
    ):
        _, writer = await asyncio.open_connection(*tap.address.split(":"))
        writer.close()

        assert await asyncio.wait_for(closed.wait(), 30)


async def test_a_backend_that_is_away_is_told_from_one_that_broke_off(unused_tcp_port):
    async with Tap(Endpoint("127.0.0.1", unused_tcp_port), Keeper) as tap:
        reader, writer = await asyncio.open_connection(*tap.address.split(":"))
        await reader.read()
        writer.close()

        assert [reply.failure.kind for reply in tap.take()] == [ERROR_KIND_UNREACHABLE]
