"""The gRPC options of clients and servers, which have to fit each other."""

from ctxcert import limits
from ctxcert.rpc.constants import SERVER_NAME

Options = list[tuple[str, int | str]]

_KEEPALIVE_MS = 20_000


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
        ("grpc.enable_http_proxy", 0),  # a proxy that is set for downloads does not lead to the aggregator
        ("grpc.use_local_subchannel_pool", 1),  # otherwise a new channel inherits the last one's backoff
        ("grpc.max_receive_message_length", -1),
    ]


def tls_options() -> Options:
    """Return the options of a client that reaches the aggregator over TLS."""
    return [*client_options(), ("grpc.ssl_target_name_override", SERVER_NAME)]


def server_options(keepalive_ms: int = _KEEPALIVE_MS) -> Options:
    return [
        *_keepalive(keepalive_ms),
        # Half the client's interval: with equal ones, jitter causes `too_many_pings` (grpc's doc/keepalive.md).
        ("grpc.http2.min_ping_interval_without_data_ms", keepalive_ms // 2),
        ("grpc.so_reuseport", 0),  # otherwise a second aggregator binds the same port, and takes half of the agents
    ]


def call_limits() -> Options:
    """Return the limits that every server of the aggregator has."""
    return [
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.max_concurrent_streams", limits.CONNECTION_CALLS),
        *waiting_calls(limits.WAITING_CALLS),
    ]


def waiting_calls(most: int) -> Options:
    """Return the options that let so many calls wait. By default gRPC cancels anyone's at random once 1,000 do."""
    return [("grpc.server.max_pending_requests", most), ("grpc.server.max_pending_requests_hard_limit", most)]


def fleet_options() -> Options:
    """Return the options of the port for callers with an identity."""
    return [*server_options(), *call_limits(), *_connection_limits(limits.FLEET_CONNECTIONS)]


def join_options() -> Options:
    """Return the options of the port for joining. Anyone may connect, so nobody may stay."""
    return [
        *server_options(),
        *_connection_limits(limits.JOIN_CONNECTIONS),
        ("grpc.max_connection_idle_ms", limits.HANDSHAKE_S * 1000),
    ]


def _connection_limits(most: int) -> Options:
    return [
        ("grpc.max_allowed_incoming_connections", most),
        ("grpc.server_handshake_timeout_ms", limits.HANDSHAKE_S * 1000),
    ]
