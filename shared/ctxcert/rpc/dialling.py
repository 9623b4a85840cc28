"""One call with a deadline, to the first of several addresses that answers."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc

from ctxcert.rpc.options import client_options, tls_options

Reply = TypeVar("Reply")
_CONNECT_LIMIT_S = 3
# The codes of a call that got no answer, as opposed to a refusal.
NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class CallFailed(Exception):
    """A server refused the call, or none answered."""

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
    """Return the reply of the first address that answers. `rpc` is given a channel and its time limit.

    A call that is not repeatable goes to the next address only if it was never sent.
    """
    deadline = time.monotonic() + limit_s
    problems = []
    for position, address in enumerate(addresses):
        untried = len(addresses) - position
        left_s = max(0, deadline - time.monotonic())
        share_s = left_s / untried
        with _channel(address, credentials) as channel:
            try:
                if repeatable:
                    return rpc(channel, share_s)
                if untried > 1:
                    grpc.channel_ready_future(channel).result(min(_CONNECT_LIMIT_S, share_s))
                return rpc(channel, left_s)
            except grpc.FutureTimeoutError:
                problems.append(f"{address}: no connection")
            except grpc.RpcError as error:
                details = error.details() or ""
                if error.code() not in NO_ANSWER:
                    raise CallFailed(error.code(), details) from None
                problems.append(f"{address}: {details}")
                if not repeatable:
                    break
    raise CallFailed(grpc.StatusCode.UNAVAILABLE, "; ".join(problems))


def _channel(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    if credentials:
        return grpc.secure_channel(address, credentials, tls_options())
    return grpc.insecure_channel(address, client_options())
