"""Keeping the identity of a reader or an admin current: renewing it, and following a rotation of the CA."""

import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from ctxcert.rpc import dialling
from ctxcert.trust.identity import Identity, new_key, renew_request
from ctxcert.v1.identity_service_pb2 import WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub

_LOOK_EVERY_S = 600


def renew_if_needed(identity: Identity, folder: Path, limit_s: float) -> Identity:
    """Ask the aggregator how an identity stands, and renew it if it needs that. Raise CallFailed or OSError."""
    deadline = time.monotonic() + limit_s
    if not identity.needs_renewal(_call(identity, "WhoAmI", WhoAmIRequest(), deadline)):
        return identity
    if not os.access(folder, os.W_OK):  # checked first, or the aggregator would note a renewal that nobody has
        raise PermissionError(f"{folder} cannot be written")
    key = new_key()
    renewed = identity.save_renewal(folder, key, _call(identity, "Renew", renew_request(key), deadline))
    _call(renewed, "WhoAmI", WhoAmIRequest(), deadline)  # a rotation waits until the new identity has been shown
    return renewed


def _call(identity: Identity, method: str, request: Message, deadline: float) -> Any:
    def rpc(channel: grpc.Channel, limit_s: float) -> Any:
        return getattr(IdentityServiceStub(channel), method)(request, timeout=limit_s)

    return dialling.call(identity.addresses, identity.credentials, rpc, deadline - time.monotonic())


class Renewer:
    """Looks after the identity of a long-running reader. Threads may share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_look_s = 0.0

    def look_if_due(self, identity: Identity, folder: Path, deadline: float) -> None:
        """Renew if needed, on the first call and then every ten minutes. A failure is logged, and costs no answer.

        It takes at most half of the time that is left.
        """
        now_s = time.monotonic()
        with self._lock:
            if now_s < self._next_look_s:
                return
            self._next_look_s = now_s + _LOOK_EVERY_S
        try:
            renew_if_needed(identity, folder, (deadline - now_s) / 2)
        except (dialling.CallFailed, OSError) as error:
            logging.getLogger("ctxcert").warning("the identity in %s could not be kept current: %s", folder, error)
