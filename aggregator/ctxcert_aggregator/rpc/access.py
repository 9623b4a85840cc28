"""Who may call what. Every call passes through here, and a method that is not in the table is refused."""

import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509

from ctxcert.errors import ExpectedError
from ctxcert.messages import label
from ctxcert.rpc.network import USER_KEY
from ctxcert.text.times import format_moment
from ctxcert.trust.identity import subject_part
from ctxcert.v1 import admin_service_pb2
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_AGENT, ROLE_READER, ROLE_UNSPECIFIED, Role
from ctxcert_aggregator.store import members
from ctxcert_aggregator.store.db.core import EVERY_NODE, WORK, Refused, Store, StoreFailed

Context = grpc.aio.ServicerContext[Any, Any]

_MEMBERS = {ROLE_AGENT, ROLE_READER, ROLE_ADMIN}
ROLES = {
    "/ctxcert.v1.IdentityService/Join": {ROLE_UNSPECIFIED},
    "/ctxcert.v1.IdentityService/Renew": _MEMBERS,
    "/ctxcert.v1.IdentityService/WhoAmI": _MEMBERS,
    "/ctxcert.v1.AgentService/Work": {ROLE_AGENT},
    "/grpc.health.v1.Health/Check": _MEMBERS,
    "/grpc.health.v1.Health/Watch": _MEMBERS,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": _MEMBERS,
    **{f"/ctxcert.v1.CertificateService/{name}": _MEMBERS for name in ("Get", "List", "Pick", "Watch", "ListKeys")},
    **{
        f"/ctxcert.v1.AdminService/{method.name}": {ROLE_ADMIN}
        for method in admin_service_pb2.DESCRIPTOR.services_by_name["AdminService"].methods
    },
}


@dataclass(frozen=True)
class Peer:
    name: str = ""
    role: Role.ValueType = ROLE_UNSPECIFIED
    enrolment: str = ""  # empty without an identity
    expires: datetime | None = None


peer: contextvars.ContextVar[Peer] = contextvars.ContextVar("peer")
Identify = Callable[[Context], Awaitable[Peer]]


async def stranger(context: Context) -> Peer:
    return Peer()


async def local_admin(context: Context) -> Peer:
    """Whoever can open the socket in the state directory could as well read the CA's key. The name is their word."""
    user = next((str(value) for key, value in context.invocation_metadata() or () if key == USER_KEY), "")
    return Peer(f"local:{user[:64]}", ROLE_ADMIN)


def by_identity(store: Store) -> Identify:
    """Those who were let in are remembered until the store announces a change to their node."""
    admitted: dict[bytes, Peer] = {}
    changes = 0

    def forget(node: str) -> None:
        nonlocal changes
        if node == WORK:
            return
        changes += 1
        for pem in [pem for pem, caller in admitted.items() if node in (caller.name, EVERY_NODE)]:
            del admitted[pem]

    async def identify(context: Context) -> Peer:
        [pem] = context.auth_context()["x509_pem_cert"]
        if not store.hears_all or not (caller := admitted.get(pem)):
            before, caller = changes, await look_up(pem)
            if before == changes:
                admitted[pem] = caller
        check_expiry(caller)
        return caller

    async def look_up(pem: bytes) -> Peer:
        certificate = x509.load_pem_x509_certificate(pem)
        name = subject_part(certificate, x509.NameOID.COMMON_NAME)
        enrolment = subject_part(certificate, x509.NameOID.SERIAL_NUMBER)
        member = await members.admit(store, name, enrolment)
        return Peer(name, member.role, enrolment, certificate.not_valid_after_utc)

    store.listeners.append(forget)
    return identify


def check_expiry(caller: Peer) -> None:
    """TLS looks only at the handshake, and a connection can outlive its identity."""
    if caller.expires and caller.expires <= datetime.now(UTC):
        raise Refused(f"the identity of {caller.name} expired at {format_moment(caller.expires)}; join again")


async def readmit(store: Store, caller: Peer, context: Context) -> None:
    """For a stream, which can outlast its caller's place in the fleet."""
    try:
        check_expiry(caller)
        if caller.enrolment:
            await members.admit(store, caller.name, caller.enrolment)
    except Refused as refusal:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refusal))


async def _begun(messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Wait for the first message. A client whose write meets our refusal is told "internal error", and not why."""
    first = await anext(messages, None)

    async def whole() -> AsyncIterator[Any]:
        if first is not None:
            yield first
            async for message in messages:
                yield message

    return whole()


class Guard(grpc.aio.ServerInterceptor):
    """Also turns the expected errors into statuses."""

    def __init__(self, identify: Identify) -> None:
        self._identify = identify
        self._guarded: dict[str, Any] = {}  # by method

    async def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if method not in self._guarded and (handler := await continuation(handler_call_details)):
            self._guarded[method] = self._around(method, handler)
        return self._guarded.get(method)

    def _around(self, method: str, handler: Any) -> Any:
        streams = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if each else "unary" for each in streams)

        async def guarded(request: Any, context: Context) -> Any:
            if handler.request_streaming:
                request = await _begun(aiter(request))
            try:
                peer.set(await self._admit(method, context))
                reply = getattr(handler, kind)(request, context)
                if not inspect.isasyncgen(reply):
                    return await reply
                async with contextlib.aclosing(reply):
                    async for message in reply:
                        await context.write(message)
            except StoreFailed as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            except ExpectedError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        return handler._replace(**{kind: guarded})

    async def _admit(self, method: str, context: Context) -> Peer:
        try:
            caller = await self._identify(context)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refusal))
        if caller.role not in ROLES.get(method, ()):
            who = f"{caller.name} has the role {label(Role, caller.role)}, which" if caller.role else "a stranger"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{who} may not call {method.rpartition('/')[2]}")
        return caller
