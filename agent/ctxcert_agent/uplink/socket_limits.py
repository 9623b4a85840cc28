"""What keeps the readers on the agent's socket from harming the agent or each other.

gRPC cannot tell which process holds a connection, nor close one. So the agent accepts them itself, and relays each to
a gRPC server on a private socket.
"""

import asyncio
import contextlib
import inspect
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import grpc

from ctxcert import limits
from ctxcert.answers.servicer import Context
from ctxcert.rpc.options import waiting_calls
from ctxcert.system.connections import accepting

_OPTIONS = [
    ("grpc.max_receive_message_length", limits.SOCKET_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", limits.SOCKET_CONNECTION_CALLS),
    *waiting_calls(limits.SOCKET_CALLS),
]
# The socket option whose value begins with the peer's process id. Python has no names for macOS's.
_PEER_PROCESS = (0, 2) if sys.platform == "darwin" else (socket.SOL_SOCKET, socket.SO_PEERCRED)


def new_server() -> grpc.aio.Server:
    """Return a gRPC server with the socket's limits on messages, calls and streams."""
    return grpc.aio.server(interceptors=[_StreamLimit()], options=_OPTIONS, maximum_concurrent_rpcs=limits.SOCKET_CALLS)


@contextlib.asynccontextmanager
async def relaying(public: Path, private: Path) -> AsyncIterator[None]:
    """Listen on a socket that every user may open, and relay its connections to the private one."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(public))
        try:
            public.chmod(0o666)
            async with accepting(listener, lambda: _ReaderEnd(private), limits.SOCKET_CONNECTIONS, _process_of):
                yield
        finally:
            with contextlib.suppress(OSError):
                public.unlink()


def _process_of(transport: asyncio.Transport) -> bytes:
    try:
        return bytes(transport.get_extra_info("socket").getsockopt(*_PEER_PROCESS, 12))
    except OSError:  # it has hung up already
        return b""


class _End(asyncio.Protocol):
    """One socket of a relayed connection. Its peer is not read while it cannot write, so nothing piles up here."""

    def __init__(self, peer: asyncio.Transport | None = None) -> None:
        self.peer = peer

    def data_received(self, data: bytes) -> None:
        if self.peer and not self.peer.is_closing():
            self.peer.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.peer:
            self.peer.close()

    def pause_writing(self) -> None:
        if self.peer:
            self.peer.pause_reading()

    def resume_writing(self) -> None:
        if self.peer:
            self.peer.resume_reading()


class _ReaderEnd(_End):
    """The socket to a reader, which opens the other one."""

    def __init__(self, private: Path) -> None:
        super().__init__()
        self._private = private

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        reader = cast(asyncio.Transport, transport)
        reader.pause_reading()
        self._connecting = asyncio.create_task(self._connect(reader))

    def connection_lost(self, error: Exception | None) -> None:
        self._connecting.cancel()
        if self.peer:
            self.peer.abort()

    async def _connect(self, reader: asyncio.Transport) -> None:
        loop = asyncio.get_running_loop()
        try:
            self.peer, _ = await loop.create_unix_connection(lambda: _End(reader), str(self._private))
        except OSError:
            reader.abort()
        else:
            reader.resume_reading()


class _StreamLimit(grpc.aio.ServerInterceptor):
    """Refuses a stream when too many are open, so that streams leave room for single calls."""

    def __init__(self) -> None:
        self._open = 0

    async def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler.response_streaming:
            return handler
        kind = "stream_stream" if handler.request_streaming else "unary_stream"
        serve = getattr(handler, kind)

        async def counted(request: Any, context: Context) -> None:
            if self._open >= limits.SOCKET_STREAMS:
                refusal = f"{limits.SOCKET_STREAMS:,} streams are open on this socket, which is its limit"
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusal)
            self._open += 1
            try:
                await _send_all(serve(request, context), context)
            finally:
                self._open -= 1

        return handler._replace(**{kind: counted})


async def _send_all(replies: Any, context: Context) -> None:
    """Run a stream's handler, which either yields its replies or writes them itself."""
    if not inspect.isasyncgen(replies):
        await replies
        return
    async with contextlib.aclosing(replies):
        async for reply in replies:
            await context.write(reply)
