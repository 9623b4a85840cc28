"""The TLS identity that a command calls the aggregator with."""

from datetime import UTC, datetime
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.rpc.dialling import CallFailed
from ctxcert.trust.identity import Identity, load_identity
from ctxcert.trust.renewal import renew_if_needed

_FIX = "run `ctxcert login` with a new token"
_RENEWAL_LIMIT_S = 5


def usable_identity(folder: Path) -> Identity:
    """Return the identity that is kept in a folder, renewed if that is due or the fleet's CA is being replaced."""
    identity = load_identity(folder, _FIX)
    now = datetime.now(UTC)
    if identity.certificate.not_valid_after_utc < now:
        raise ConfigError(f"the identity in {folder} has expired", _FIX)
    try:
        return renew_if_needed(identity, folder, _RENEWAL_LIMIT_S)
    except (CallFailed, OSError):
        return identity  # if it no longer works, the command's own call will say why
