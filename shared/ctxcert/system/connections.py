"""Keeping a listener's connections within a number, so that one client can use up neither them nor our open files."""

import asyncio
import contextlib
import resource
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from typing import cast

_OPEN_FILES = 65_536
# A relayed connection takes three files. The rest are left for the store, the backends and the children.
_FILES_PER_CONNECTION = 8
# asyncio accepts up to this many connections before we can close any.
_ACCEPTED_AT_ONCE = 32

ClientOf = Callable[[asyncio.Transport], Hashable]


def allow_many_connections() -> None:
    """Raise the limit on open files. Each peer holds a connection, and a service starts with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


@contextlib.asynccontextmanager
async def accepting(
    listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol], most: int, client_of: ClientOf
) -> AsyncIterator[None]:
    """Serve a bound socket for the length of a block, with at most so many connections.

    A new connection is never refused, or one client could lock the others out. It takes the place of the connection
    that has been silent for longest, among those of the client that holds the most.
    """
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if open_files != resource.RLIM_INFINITY:
        most = min(most, open_files // _FILES_PER_CONNECTION)
    places = _Places(most)
    server = await asyncio.get_running_loop().create_server(
        lambda: _Counted(new_protocol(), places, client_of), sock=listener, backlog=_ACCEPTED_AT_ONCE
    )
    listener.listen(socket.SOMAXCONN)  # asyncio has also made that number the length of the kernel's queue
    try:
        yield
    finally:
        server.close()
        places.close_all()


class _Places:
    """The open connections of each client, the most recently heard last."""

    def __init__(self, most: int) -> None:
        self._free = most
        self._by_client: dict[Hashable, OrderedDict[asyncio.Transport, None]] = {}

    def take(self, client: Hashable, transport: asyncio.Transport) -> None:
        if not self._free:
            greediest = max(self._by_client, key=lambda each: len(self._by_client[each]))
            quietest = next(iter(self._by_client[greediest]))
            self.leave(greediest, quietest)
            quietest.abort()
        self._by_client.setdefault(client, OrderedDict())[transport] = None
        self._free -= 1

    def hear(self, client: Hashable, transport: asyncio.Transport) -> None:
        self._by_client[client].move_to_end(transport)

    def leave(self, client: Hashable, transport: asyncio.Transport) -> None:
        """Free a connection's place, unless it has lost it already."""
        if transport not in self._by_client.get(client, ()):
            return
        del self._by_client[client][transport]
        self._free += 1
        if not self._by_client[client]:
            del self._by_client[client]

    def close_all(self) -> None:
        for transports in self._by_client.values():
            for transport in transports:
                transport.abort()


class _Counted(asyncio.Protocol):
    """Holds a place for a connection, and passes all its events on to the protocol that serves it."""

    def __init__(self, inner: asyncio.Protocol, places: _Places, client_of: ClientOf) -> None:
        self._inner = inner
        self._places = places
        self._client_of = client_of

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client = self._client_of(self._transport)
        self._places.take(self._client, self._transport)
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._places.hear(self._client, self._transport)
        self._inner.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._places.leave(self._client, self._transport)
        self._inner.connection_lost(error)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
