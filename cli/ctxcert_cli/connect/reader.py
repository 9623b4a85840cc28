"""Reading certificates from what a state directory holds: an agent, an aggregator, a login or `certify`'s store."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from google.protobuf.message import Message

from ctxcert.answers import choose
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc import dialling
from ctxcert.system import state
from ctxcert.v1 import certificate_service_pb2 as pb
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert_cli.connect import connection

if TYPE_CHECKING:
    from ctxcert_aggregator.store.db.core import Store

T = TypeVar("T")
_LIMIT_S = 20


def is_own_store(folder: Path) -> bool:
    """The store of `ctxcert certify`. A fleet's is only ever read through its aggregator."""
    return os.path.lexists(folder / "ctxcert.db") and not os.path.lexists(folder / "authority.pem")


def in_own_store(folder: Path, work: "Callable[[Store], Awaitable[T]]") -> T:
    from ctxcert_aggregator.store import keys
    from ctxcert_aggregator.store.audit import Act
    from ctxcert_aggregator.store.db.core import Store
    from ctxcert_aggregator.store.db.schema import STORE_FILE

    async def opened() -> T:
        async with Store(folder / STORE_FILE) as store:
            await keys.prepare(store, keys.NO_SECRET, Act(datetime.now(UTC)))
            return await work(store)

    return asyncio.run(opened())


def agent_socket(place: Path) -> Path | None:
    path = place / state.AGENT_SOCKET if place.is_dir() else place
    return path if os.path.lexists(path) else None


def signing_keys(place: Path) -> list[SigningKey]:
    if not is_own_store(place):
        return list(_ask(place, "ListKeys", pb.ListKeysRequest()).keys)

    from ctxcert_aggregator.store import keys

    return in_own_store(place, keys.listed)


def pick(place: Path, request: pb.PickRequest) -> pb.PickResponse:
    if not request.query.node and not (agent_socket(place) or os.path.lexists(place / "node.json")):
        request.query.node = socket.gethostname()  # even in a store of our own, since hosts may share a home
    if not is_own_store(place):
        picked: pb.PickResponse = _ask(place, "Pick", request)
        return picked

    from ctxcert_aggregator.store import published

    known, now = in_own_store(place, published.last_certified), datetime.now(UTC)
    return choose.rank([choose.as_of(each, now) for each in known if each.node == request.query.node], request)


def _ask(place: Path, method: str, request: Message) -> Any:
    def rpc(channel: grpc.Channel, limit_s: float) -> Any:
        return getattr(CertificateServiceStub(channel), method)(request, timeout=limit_s)

    if not (path := agent_socket(place)):
        return connection.call(place, rpc, _LIMIT_S, repeatable=True)
    try:
        return dialling.call([f"unix:{path.absolute()}"], None, rpc, _LIMIT_S)
    except dialling.CallFailed as error:
        if error.code == grpc.StatusCode.INVALID_ARGUMENT:
            raise ConfigError(str(error)) from None
        raise CannotMeasure(f"the agent did not answer: {error}") from None
