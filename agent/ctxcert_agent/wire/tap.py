"""A relay between contenox and its backend. It timestamps bytes and knows no protocol.

Bytes are forwarded first and decoded only after the turn, so decoding costs the timed path nothing.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, cast

from ctxcert_agent.wire.endpoint import Endpoint, unreachable
from ctxcert_agent.wire.reply import Reply


class Decoder(Protocol):
    """Reads one connection. Bytes may be split anywhere; empty data means that the sender closed."""

    def from_client(self, at: float, data: bytes) -> None: ...

    def from_server(self, at: float, data: bytes) -> None: ...

    def take(self) -> list[Reply]:
        """Return the exchanges since the last call, finished or not."""


# Given the tap's address and bytes from a client, returns what that client would have sent straight to the backend.
Readdress = Callable[[str, bytes], bytes]
Feed = Callable[[float, bytes], None]
# What is still to be decoded: who reads it, when it came, and the bytes. Plain tuples keep the timed path short.
Backlog = list[tuple[Feed, float, bytes]]


class _Socket(asyncio.Protocol):
    """One socket of a relayed connection. What it receives goes out on its peer, within the same callback."""

    def __init__(self, feed: Feed, backlog: Backlog, on_open: Callable[["_Socket"], None]) -> None:
        self._feed = feed
        self._backlog = backlog
        self._on_open = on_open
        self.peer: asyncio.Transport | None = None
        self.readdress: Callable[[bytes], bytes] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        at = time.monotonic()
        if self.peer and not self.peer.is_closing():
            self.peer.write(self.readdress(data) if self.readdress else data)
        self._backlog.append((self._feed, at, data))

    def connection_lost(self, error: Exception | None) -> None:
        self._backlog.append((self._feed, time.monotonic(), b""))
        if self.peer:
            self.peer.close()


class _Connection(NamedTuple):
    client: _Socket
    connecting: asyncio.Task[None]  # to the backend


class Tap:
    """Listens on a loopback port, named in `address`, and relays each connection to the backend."""

    def __init__(
        self, upstream: Endpoint, new_decoder: Callable[[], Decoder], readdress: Readdress | None = None
    ) -> None:
        self._readdress = readdress
        self._upstream = upstream
        self._new_decoder = new_decoder
        self._decoders: list[Decoder] = []
        self._backlog: Backlog = []
        self._refusals: list[Reply] = []  # one for each connection that the backend did not take
        self._connections: list[_Connection] = []

    async def __aenter__(self) -> Self:
        self._server = await asyncio.get_running_loop().create_server(self._accept, "127.0.0.1", 0)
        host, port = self._server.sockets[0].getsockname()
        self.address = f"{host}:{port}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        await self.hang_up()

    async def hang_up(self) -> None:
        """Close every connection, so that the backend stops working for a caller that is gone."""
        connections = self._connections
        self._connections = []
        for connection in connections:
            connection.connecting.cancel()
            connection.client.transport.abort()
        await asyncio.gather(*(connection.connecting for connection in connections), return_exceptions=True)

    def take(self) -> list[Reply]:
        """Decode what has been relayed, and return the exchanges since the last call, oldest first."""
        for feed, at, data in self._backlog:
            feed(at, data)
        self._backlog.clear()
        replies = self._refusals
        self._refusals = []
        for decoder in self._decoders:
            replies += decoder.take()
        return sorted(replies, key=lambda reply: reply.sent_at)

    def _accept(self) -> _Socket:
        decoder = self._new_decoder()
        self._decoders.append(decoder)

        def on_open(client: _Socket) -> None:
            if self._readdress:
                client.readdress = functools.partial(self._readdress, self.address)
            connecting = asyncio.create_task(self._connect(client, decoder))
            self._connections.append(_Connection(client, connecting))

        return _Socket(decoder.from_client, self._backlog, on_open)

    async def _connect(self, client: _Socket, decoder: Decoder) -> None:
        """Open a backend connection for this client alone, since a backend may tie state to a connection."""
        # This runs before the first read. Python 3.11.2 would ignore a pause in `connection_made`, and lose a request.
        client.transport.pause_reading()

        def join(server: _Socket) -> None:
            server.peer = client.transport
            client.peer = server.transport
            client.transport.resume_reading()

        try:
            await self._upstream.connect(lambda: _Socket(decoder.from_server, self._backlog, join))
        except OSError as error:
            failure = unreachable(f"{self._upstream.host}:{self._upstream.port}", error)
            self._refusals.append(Reply(time.monotonic(), failure=failure))
            client.transport.close()
