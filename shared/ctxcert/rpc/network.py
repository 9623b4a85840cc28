"""Addresses, names, and the gRPC options that both ends have to agree on."""

import re
from urllib.parse import urlsplit

from ctxcert.v1 import sample_pb2
from ctxcert.v1.agent_service_pb2 import BackendReport

Options = list[tuple[str, int | str]]

DEFAULT_PORT = 7461
# The aggregator is known by its CA and this name, so that it can move to any address.
SERVER_NAME = "aggregator.ctxcert.invalid"
CLOCK_TOLERANCE_S = 60
USER_KEY = "ctxcert-user"  # metadata on the local socket: whom the audit log should name
# A backend that is away for these reasons has not changed. After any other problem, nobody can vouch for its cells.
OUTAGES = (sample_pb2.ERROR_KIND_UNREACHABLE, sample_pb2.ERROR_KIND_BUSY, sample_pb2.ERROR_KIND_TIMEOUT)
_KEEPALIVE_MS = 20_000


def problems_of(backend: BackendReport, model: str) -> list[sample_pb2.Error]:
    """Those that explain why the report has no cell of this model."""
    return [
        problem
        for problem in backend.problems
        if problem.kind in OUTAGES or not backend.cells or problem.message.startswith(f"{model}: ")
    ]


def _keepalive(interval_ms: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS),
        ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def client_options(keepalive_ms: int = _KEEPALIVE_MS) -> Options:
    return [
        *_keepalive(keepalive_ms),
        ("grpc.enable_http_proxy", 0),  # a proxy meant for downloads is no way to the aggregator
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the last one's backoff
        ("grpc.max_receive_message_length", -1),
    ]


def tls_options() -> Options:
    return [*client_options(), ("grpc.ssl_target_name_override", SERVER_NAME)]


def server_options(keepalive_ms: int = _KEEPALIVE_MS) -> Options:
    return [
        *_keepalive(keepalive_ms),
        # Half the client's interval: with equal ones, jitter earns a `too_many_pings` (grpc's doc/keepalive.md).
        ("grpc.http2.min_ping_interval_without_data_ms", keepalive_ms // 2),
        ("grpc.so_reuseport", 0),  # or a second aggregator binds the same port, and takes half of the agents
    ]


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip()}")
        host, port = parts.hostname or "", DEFAULT_PORT if parts.port is None else parts.port
        if re.fullmatch(r"[a-z0-9_.:-]+", host) and port and not (parts.path or parts.username or parts.query):
            return host, port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not an address; write it as HOST or HOST:PORT, with an IPv6 host in brackets")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normal_address(address: str) -> str:
    return join_address(*split_address(address))


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}", name):
        raise ValueError(f"{name!r} is not a name: use up to 64 letters, digits and . _ @ -, a letter or digit first")
    return name
