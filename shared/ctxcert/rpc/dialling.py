"""One call with a deadline, to the first of several addresses that answers."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc

from ctxcert.rpc.network import client_options, tls_options

Reply = TypeVar("Reply")
_CONNECT_LIMIT_S = 3


class CallFailed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


def call(
    addresses: Sequence[str],
    credentials: grpc.ChannelCredentials | None,
    rpc: Callable[[grpc.Channel, float], Reply],
    limit_s: float,
    *,
    repeatable: bool = True,
) -> Reply:
    """A call that is not repeatable goes to the next address only if it was never sent."""
    deadline, problems = time.monotonic() + limit_s, []
    for position, address in enumerate(addresses):
        left_s, untried = max(0, deadline - time.monotonic()), len(addresses) - position
        with _channel(address, credentials) as channel:
            try:
                if not repeatable and untried > 1:
                    grpc.channel_ready_future(channel).result(min(_CONNECT_LIMIT_S, left_s / untried))
                return rpc(channel, left_s / untried if repeatable else left_s)
            except grpc.FutureTimeoutError:
                problems.append(f"{address}: no connection")
            except grpc.RpcError as error:
                code, details = error.code(), error.details() or ""
                if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise CallFailed(code, details) from None
                problems.append(f"{address}: {details}")
                if not repeatable:
                    break
    raise CallFailed(grpc.StatusCode.UNAVAILABLE, "; ".join(problems))


def _channel(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    if credentials:
        return grpc.secure_channel(address, credentials, tls_options())
    return grpc.insecure_channel(address, client_options())
