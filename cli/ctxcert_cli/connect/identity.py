"""The TLS identity that a command calls the aggregator with."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

import grpc

from ctxcert.errors import ConfigError
from ctxcert.trust.identity import Identity, is_due, load_identity

_FIX = "run `ctxcert login` with a new token"


def usable_identity(folder: Path) -> Identity:
    """Return the identity that is kept in a folder, renewed if that is due."""
    identity = load_identity(folder, _FIX)
    now = datetime.now(UTC)
    if identity.certificate.not_valid_after_utc < now:
        raise ConfigError(f"the identity in {folder} has expired", _FIX)
    if is_due(identity.certificate, now):
        return _try_to_renew(identity, folder)
    return identity


def _try_to_renew(identity: Identity, folder: Path) -> Identity:
    """Ask each replica in turn. If all fail, return the old identity: the call itself will say what is wrong."""
    for _ in identity.addresses:
        try:
            return asyncio.run(identity.renewed(folder))
        except (grpc.aio.AioRpcError, OSError):
            identity = identity.at_next_address()
    return identity
