"""A passive relay between contenox and its backend. It timestamps bytes and knows no protocol.

Bytes are forwarded first and decoded only after the turn, so decoding costs the timed path nothing.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.failure import Failure
from ctxcert_agent.reply import Reply


class Decoder(Protocol):
    """Reads one connection. Bytes may be split anywhere; empty data means that the sender closed."""

    def from_client(self, at: float, data: bytes) -> None: ...

    def from_server(self, at: float, data: bytes) -> None: ...

    def take(self) -> list[Reply]:
        """The exchanges since the last call, finished or not."""


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: bool = False


Feed = Callable[[float, bytes], None]


class Tap:
    def __init__(self, upstream: Endpoint, new_decoder: Callable[[], Decoder]) -> None:
        self._upstream = upstream
        self._new_decoder = new_decoder
        self._decoders: list[Decoder] = []
        self._backlog: list[tuple[Feed, float, bytes]] = []
        self._refusals: list[Reply] = []
        self._relays: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        await self.hang_up()

    async def hang_up(self) -> None:
        """Close every connection, so that the backend stops working for a caller that is gone."""
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def take(self) -> list[Reply]:
        """The exchanges since the last call, oldest first."""
        backlog, self._backlog = self._backlog, []
        for feed, at, data in backlog:
            feed(at, data)
        replies, self._refusals = self._refusals, []
        replies += [reply for decoder in self._decoders for reply in decoder.take()]
        return sorted(replies, key=lambda reply: reply.sent_at)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        """One upstream connection for each client's, since a backend may tie state to a connection."""
        host, port = self._upstream.host, self._upstream.port
        with contextlib.closing(to_client):
            try:
                from_server, to_server = await asyncio.open_connection(host, port, ssl=self._upstream.tls or None)
            except OSError as error:
                failure = Failure(ERROR_KIND_UNREACHABLE, f"cannot connect to {host}:{port}: {error}")
                self._refusals.append(Reply(time.monotonic(), failure=failure))
                return
            decoder = self._new_decoder()
            self._decoders.append(decoder)
            with contextlib.closing(to_server):
                await asyncio.gather(
                    self._pump(from_client, to_server, decoder.from_client),
                    self._pump(from_server, to_client, decoder.from_server),
                )

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, feed: Feed) -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                at = time.monotonic()
                sink.write(data)
                self._backlog.append((feed, at, data))
                await sink.drain()
        self._backlog.append((feed, time.monotonic(), b""))
        sink.close()
