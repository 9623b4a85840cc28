"""Finding modeld, by its lease or by an address."""

import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.text.files import read_bytes
from ctxcert.text.nesting import parse_json
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.endpoint import Endpoint

LEASE_FILE = "modeld.lease"
_OWN_LEASE_NS = 7 * 24 * 3600 * 10**9  # longer than any run


def usual_lease() -> Path:
    """Return where modeld writes its lease by default."""
    data_root = os.environ.get("CONTENOX_DATA_ROOT") or Path.home() / ".contenox"
    return Path(data_root).absolute() / LEASE_FILE


def lease_for(endpoint: str, instance: str, engine: str) -> str:
    """Return a lease that leads contenox to a modeld at this `host:port`."""
    now = datetime.now(UTC).isoformat()
    meta = {"endpoint": endpoint, "backend": engine}
    return json.dumps({"instance_id": instance, "renewed_at": now, "ttl": _OWN_LEASE_NS, "meta": meta})


@dataclass(frozen=True)
class Address:
    endpoint: Endpoint
    instance: str | None = None  # the daemon that holds the lease, if there is a lease


def locate(url: str, now: datetime) -> Address:
    """Return modeld's address, from `file:///path/to/modeld.lease` or from a URL with a host and port."""
    parts = urlsplit(url)
    if parts.scheme != "file":
        return Address(Endpoint(parts.hostname or "", parts.port or 80))
    path = Path(unquote(parts.path))
    try:
        lease = parse_json(read_bytes(path, limits.SETTINGS_FILE_BYTES))
        lifetime = timedelta(microseconds=lease["ttl"] / 1000)  # the lease counts in nanoseconds
        expiry = datetime.fromisoformat(lease["renewed_at"]) + lifetime
        host, _, port = lease["meta"]["endpoint"].rpartition(":")
        endpoint = Endpoint(host.strip("[]") or "127.0.0.1", int(port))
        address = Address(endpoint, lease["instance_id"])
        expired = expiry < now
    except OSError as error:
        raise Failure(pb.ERROR_KIND_UNREACHABLE, f"cannot read modeld's lease {path}: {error.strerror}") from None
    except ConfigError as error:
        raise Failure(pb.ERROR_KIND_PROTOCOL, error.problem) from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Failure(pb.ERROR_KIND_PROTOCOL, f"{path} is not a modeld lease") from None
    if expired:
        raise Failure(pb.ERROR_KIND_UNREACHABLE, f"modeld's lease {path} ran out at {expiry:%F %T}; start modeld")
    return address
