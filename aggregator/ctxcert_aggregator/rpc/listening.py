"""Binding, starting and stopping the aggregator's gRPC servers."""

import asyncio
import contextlib
import errno
import os
import resource
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import grpc

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc.network import split_address
from ctxcert.system import state

_OPEN_FILES = 65_536


@contextlib.asynccontextmanager
async def serving(*servers: grpc.aio.Server) -> AsyncIterator[None]:
    try:
        for server in servers:
            await server.start()
        yield
    finally:
        await asyncio.gather(*(server.stop(grace=0.2) for server in servers))


def allow_many_connections() -> None:
    """Each agent holds one, and a service starts with a limit of 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def check_free(address: str) -> None:
    """gRPC says only that binding failed."""
    host, port = split_address(address)
    both = host == "::" and socket.has_dualstack_ipv6()
    host = "" if host == "::" else host
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family, dualstack_ipv6=both).close()
    except OSError as error:
        in_use = "address in use; is an aggregator running already?"
        cause = in_use if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise CannotMeasure(f"cannot listen on {address}: {cause}") from None


def bind_privately(server: grpc.aio.Server, path: Path) -> None:
    if len(os.fsencode(path.absolute())) > state.LONGEST_SOCKET_PATH:
        raise ConfigError(f"the path {path} is too long for a socket; pass a shorter --state-dir")
    before = os.umask(0o077)
    try:
        server.add_insecure_port(f"unix:{path.absolute()}")
    finally:
        os.umask(before)
