"""Calling the aggregator as an admin, and printing what it says."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import click
import grpc
from google.protobuf.message import Message

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.messages import to_json
from ctxcert.network import USER_KEY, client_options
from ctxcert.state import ADMIN_SOCKET
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert_aggregator.report.text import printable
from ctxcert_cli.fleet.places import user_name

Reply = TypeVar("Reply", bound=Message)
_LIMIT_S = 600  # a new policy has every cell's evidence judged again
_OUR_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED)


def ask(state_dir: Path, method: str, request: Message, reply: type[Reply]) -> Reply:
    async def call() -> Reply:
        address, channel = await _connect(state_dir)
        try:
            async with channel:
                user = user_name().encode("ascii", "replace").decode()
                rpc: Callable[..., Awaitable[Any]] = getattr(AdminServiceStub(channel), method)
                answer = await rpc(request, timeout=_LIMIT_S, metadata=[(USER_KEY, user)])
        except grpc.aio.AioRpcError as error:
            if error.code() in _OUR_FAULT:
                raise ConfigError(printable(error.details() or "")) from None
            raise CannotMeasure(f"the aggregator at {address} failed: {printable(error.details() or '')}") from None
        assert isinstance(answer, reply)
        return answer

    return asyncio.run(call())


async def _connect(state_dir: Path) -> tuple[str, grpc.aio.Channel]:
    if os.path.lexists(state_dir / "identity.pem"):
        return await _with_identity(state_dir)
    path = state_dir.absolute() / ADMIN_SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as probe:  # gRPC would not say why
            probe.connect(str(path))
    except PermissionError:
        raise ConfigError(f"you may not open {path}; use sudo, or `ctxcert login` with an admin token") from None
    except OSError:
        raise CannotMeasure(
            f"no aggregator is running in {state_dir}; start it, pass --state-dir, or from afar use `ctxcert login`"
        ) from None
    return str(path), grpc.aio.insecure_channel(f"unix:{path}", client_options())


async def _with_identity(folder: Path) -> tuple[str, grpc.aio.Channel]:
    from ctxcert.identity import is_due, load_identity

    remedy = "run `ctxcert login` with a new token"
    identity, now = load_identity(folder, remedy), datetime.now(UTC)
    if identity.certificate.not_valid_after_utc < now:
        raise ConfigError(f"the identity in {folder} has expired; {remedy}")
    if is_due(identity.certificate, now):
        with contextlib.suppress(grpc.aio.AioRpcError, OSError):  # the call itself will say what is wrong
            identity = await identity.renewed(folder)
    return identity.address, identity.channel()


def say(text: str) -> None:
    click.echo(printable(text))


def printed_as_json(message: Message, as_json: bool) -> bool:
    if as_json:
        click.echo(to_json(message))
    return as_json


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Plain columns that are never wrapped or cut, so that grep and awk work on them."""
    cells = [[printable(str(value)) or "-" for value in row] for row in rows]
    if not cells:
        say(empty)
        return
    cells.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(value.ljust(width) for value, width in zip(row, widths, strict=True)).rstrip())
