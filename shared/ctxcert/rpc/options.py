"""The gRPC options of clients and servers, which have to fit each other."""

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
