"""Reaching the aggregator from a state directory: by its local socket, or with the identity that is kept there."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc import dialling
from ctxcert.system.state import ADMIN_SOCKET

if TYPE_CHECKING:
    from ctxcert.trust.identity import Identity

Reply = TypeVar("Reply")
_OUR_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED)


def call(state_dir: Path, rpc: Callable[[grpc.Channel, float], Reply], limit_s: float, *, repeatable: bool) -> Reply:
    identity = _identity(state_dir) if os.path.lexists(state_dir / "identity.pem") else None
    addresses = identity.addresses if identity else [f"unix:{_socket(state_dir)}"]
    try:
        return dialling.call(addresses, identity.credentials if identity else None, rpc, limit_s, repeatable=repeatable)
    except dialling.CallFailed as error:
        if error.code in _OUR_FAULT:
            raise ConfigError(str(error)) from None
        raise CannotMeasure(f"the aggregator failed: {error}") from None


def _socket(state_dir: Path) -> Path:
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
    return path


def _identity(folder: Path) -> "Identity":
    from ctxcert.trust.identity import is_due, load_identity

    remedy = "run `ctxcert login` with a new token"
    identity, now = load_identity(folder, remedy), datetime.now(UTC)
    if identity.certificate.not_valid_after_utc < now:
        raise ConfigError(f"the identity in {folder} has expired; {remedy}")
    for _ in identity.addresses if is_due(identity.certificate, now) else ():
        with contextlib.suppress(grpc.aio.AioRpcError, OSError):  # the call itself will say what is wrong
            return asyncio.run(identity.renewed(folder))
        identity = identity.at_next_address()
    return identity
