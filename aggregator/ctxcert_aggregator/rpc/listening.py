"""Binding, starting and stopping the aggregator's gRPC servers."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import grpc

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc.addresses import split_address
from ctxcert.system import state
from ctxcert_aggregator.config.ports import open_port, why_not_opened


@contextlib.asynccontextmanager
async def serving(*servers: grpc.aio.Server) -> AsyncIterator[None]:
    """Run some servers for the length of a block."""
    try:
        for server in servers:
            await server.start()
        yield
    finally:
        await asyncio.gather(*(server.stop(grace=0.2) for server in servers))


def check_free(address: str) -> None:
    """Raise with the cause if an address cannot be bound. gRPC itself says only that binding failed."""
    host, port = split_address(address)
    if host == "::" and not socket.has_dualstack_ipv6():
        host = ""  # all IPv4 addresses, as gRPC does on a host without IPv6
    try:
        open_port(host, port).close()
    except OSError as error:
        cause = why_not_opened(error, if_in_use="is an aggregator running already?")
        raise CannotMeasure(f"cannot listen on {address}: {cause}") from None


def bind_privately(server: grpc.aio.Server, path: Path) -> None:
    """Add a Unix socket to a server. Only this user may open it."""
    if len(os.fsencode(path.absolute())) > state.LONGEST_SOCKET_PATH:
        raise ConfigError(f"the path {path} is too long for a socket; pass a shorter --state-dir")
    old_umask = os.umask(0o077)
    try:
        server.add_insecure_port(f"unix:{path.absolute()}")
    finally:
        os.umask(old_umask)
