"""A relay between contenox and its backend. It timestamps bytes and knows no protocol.

Bytes are forwarded first and decoded only after the turn, so decoding costs the timed path nothing.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, cast

from ctxcert import limits
from ctxcert.v1.sample_pb2 import ERROR_KIND_CALLER
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.failure import Failure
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
# Keeping a piece costs about this much memory, however small it is.
_LEAST_PIECE_BYTES = 128


class _Socket(asyncio.Protocol):
    """One socket of a relayed connection. What it receives goes out on its peer, within the same callback."""

    def __init__(self, keep: Feed, on_open: Callable[["_Socket"], None]) -> None:
        self._keep = keep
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
        self._keep(at, data)

    def connection_lost(self, error: Exception | None) -> None:
        self._keep(time.monotonic(), b"")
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
        # What is still to be decoded: who reads it, when it came, and the bytes. Tuples keep the timed path short.
        self._backlog: list[tuple[Feed, float, bytes]] = []
        self._request_bytes = 0  # in the backlog
        self._answers = Allowance()
        self._overflow: Failure | None = None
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
        """Decode what has been relayed, and return the exchanges since the last call, oldest first.

        If they went past a limit, they were dropped, and one failed reply stands for them.
        """
        self._request_bytes = 0
        self._answers = Allowance()
        if overflow := self._overflow:
            self._overflow = None
            self._decoders.clear()
            self._refusals.clear()
            return [Reply(time.monotonic(), failure=overflow)]
        for feed, at, data in self._backlog:
            feed(at, data)
        self._backlog.clear()
        replies = self._refusals
        self._refusals = []
        for decoder in self._decoders:
            replies += decoder.take()
        return sorted(replies, key=lambda reply: reply.sent_at)

    def _keep_request(self, feed: Feed, at: float, data: bytes) -> None:
        self._request_bytes += max(len(data), _LEAST_PIECE_BYTES)
        if self._request_bytes > limits.REQUEST_BYTES:
            limit = limits.in_mib(limits.REQUEST_BYTES)
            self._cut_off(Failure(ERROR_KIND_CALLER, f"contenox sent more than {limit} in one turn"))
        self._keep(feed, at, data)

    def _keep_answer(self, feed: Feed, at: float, data: bytes) -> None:
        try:
            self._answers.spend(max(len(data), _LEAST_PIECE_BYTES))
        except Failure as failure:
            self._cut_off(failure)
        self._keep(feed, at, data)

    def _keep(self, feed: Feed, at: float, data: bytes) -> None:
        if self._overflow is None:
            self._backlog.append((feed, at, data))

    def _cut_off(self, failure: Failure) -> None:
        """Drop what was relayed, and close every connection, so that the turn ends and the backend stops."""
        self._overflow = self._overflow or failure
        self._backlog.clear()
        for connection in self._connections:
            connection.connecting.cancel()
            connection.client.transport.abort()
            if connection.client.peer:
                connection.client.peer.abort()

    def _accept(self) -> _Socket:
        decoder = self._new_decoder()
        self._decoders.append(decoder)

        def on_open(client: _Socket) -> None:
            if self._readdress:
                client.readdress = functools.partial(self._readdress, self.address)
            connecting = asyncio.create_task(self._connect(client, decoder))
            self._connections.append(_Connection(client, connecting))

        return _Socket(functools.partial(self._keep_request, decoder.from_client), on_open)

    async def _connect(self, client: _Socket, decoder: Decoder) -> None:
        """Open a backend connection for this client alone, since a backend may tie state to a connection."""
        # This runs before the first read. Python 3.11.2 would ignore a pause in `connection_made`, and lose a request.
        client.transport.pause_reading()

        def join(server: _Socket) -> None:
            server.peer = client.transport
            client.peer = server.transport
            client.transport.resume_reading()

        keep = functools.partial(self._keep_answer, decoder.from_server)
        try:
            await self._upstream.connect(lambda: _Socket(keep, join))
        except OSError as error:
            failure = unreachable(f"{self._upstream.host}:{self._upstream.port}", error)
            self._refusals.append(Reply(time.monotonic(), failure=failure))
            client.transport.close()
