"""Who may call what. Every call passes through here, and a method that is not in the table is refused."""

import contextlib
import contextvars
import inspect
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NoReturn

import grpc
from cryptography import x509

from ctxcert import limits
from ctxcert.errors import ExpectedError
from ctxcert.messages import label
from ctxcert.rpc.constants import USER_KEY
from ctxcert.rpc.refusals import REMOVED_METADATA
from ctxcert.text.times import format_moment
from ctxcert.trust.identity import subject_part
from ctxcert.v1 import admin_service_pb2
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_AGENT, ROLE_READER, ROLE_UNSPECIFIED, Role
from ctxcert_aggregator.rpc.buckets import Buckets, Rate
from ctxcert_aggregator.store import members
from ctxcert_aggregator.store.db.core import EVERY_NODE, WORK, Refused, Store, StoreFailed

Context = grpc.aio.ServicerContext[Any, Any]

_MEMBERS = {ROLE_AGENT, ROLE_READER, ROLE_ADMIN}
_ADMIN_METHODS = admin_service_pb2.DESCRIPTOR.services_by_name["AdminService"].methods
# These change nothing, and show nothing of who may enter the fleet.
_OPEN_TO_READERS = ("ListNodes", "ListCertificates", "GetCertificate", "GetPolicy")
# These are answered from memory, so they may come more often than others.
_QUESTIONS = ("/ctxcert.v1.CertificateService/Get", "/ctxcert.v1.CertificateService/Pick")
ROLES = {
    "/ctxcert.v1.IdentityService/Join": {ROLE_UNSPECIFIED},
    "/ctxcert.v1.IdentityService/Renew": _MEMBERS,
    "/ctxcert.v1.IdentityService/WhoAmI": _MEMBERS,
    "/ctxcert.v1.AgentService/Work": {ROLE_AGENT},
    "/grpc.health.v1.Health/Check": _MEMBERS,
    "/grpc.health.v1.Health/Watch": _MEMBERS,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": _MEMBERS,
    "/ctxcert.v1.CertificateService/Get": _MEMBERS,
    "/ctxcert.v1.CertificateService/List": _MEMBERS,
    "/ctxcert.v1.CertificateService/Pick": _MEMBERS,
    "/ctxcert.v1.CertificateService/Watch": _MEMBERS,
    "/ctxcert.v1.CertificateService/ListKeys": _MEMBERS,
    **{f"/ctxcert.v1.AdminService/{method.name}": {ROLE_ADMIN} for method in _ADMIN_METHODS},
    **{f"/ctxcert.v1.AdminService/{name}": {ROLE_READER, ROLE_ADMIN} for name in _OPEN_TO_READERS},
}


@dataclass(frozen=True)
class Peer:
    """Who is calling. With no role, it is a stranger."""

    name: str = ""
    role: Role.ValueType = ROLE_UNSPECIFIED
    enrolment: str = ""  # empty without an identity
    expires: datetime | None = None
    ca: str = ""  # the issuer of its identity


peer: contextvars.ContextVar[Peer] = contextvars.ContextVar("peer")
Identify = Callable[[Context], Awaitable[Peer]]


async def stranger(context: Context) -> Peer:
    """Identify a caller on the port for joining, where nobody has an identity."""
    return Peer()


async def local_admin(context: Context) -> Peer:
    """Identify a caller on the socket in the state directory as an admin, under the name that it gives.

    Whoever can open that socket could as well read the CA's key.
    """
    metadata = context.invocation_metadata() or ()
    user = next((str(value) for key, value in metadata if key == USER_KEY), "")
    return Peer(name=f"local:{user[:64]}", role=ROLE_ADMIN)


def by_identity(store: Store) -> Identify:
    """Return a function that identifies callers by their TLS certificates."""
    return _Admissions(store).identify


class _Admissions:
    """The callers that were let in. Each is remembered until the store announces a change to its node."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_pem: dict[bytes, Peer] = {}
        self._changes = 0
        store.listeners.append(self._forget)

    def _forget(self, node: str) -> None:
        if node == WORK:
            return
        self._changes += 1
        changed = [pem for pem, caller in self._by_pem.items() if node in (caller.name, EVERY_NODE)]
        for pem in changed:
            del self._by_pem[pem]

    async def identify(self, context: Context) -> Peer:
        [pem] = context.auth_context()["x509_pem_cert"]
        caller = self._by_pem.get(pem)
        if caller is None or not self._store.hears_all:
            changes_before = self._changes
            caller = await self._look_up(pem)
            if self._changes == changes_before:  # otherwise it may have been removed meanwhile
                self._by_pem[pem] = caller
        check_expiry(caller)
        return caller

    async def _look_up(self, pem: bytes) -> Peer:
        certificate = x509.load_pem_x509_certificate(pem)
        name = subject_part(certificate, x509.NameOID.COMMON_NAME)
        enrolment = subject_part(certificate, x509.NameOID.SERIAL_NUMBER)
        ca = certificate.issuer.rfc4514_string()
        member = await members.admit(self._store, name, enrolment, ca)
        return Peer(name=name, role=member.role, enrolment=enrolment, expires=certificate.not_valid_after_utc, ca=ca)


def check_expiry(caller: Peer) -> None:
    """Refuse a caller whose identity has expired. TLS checks only at the handshake, and a connection lasts longer."""
    if caller.expires and caller.expires <= datetime.now(UTC):
        raise Refused(f"the identity of {caller.name} expired at {format_moment(caller.expires)}; join again")


async def refuse(context: Context, code: grpc.StatusCode, error: ExpectedError) -> NoReturn:
    """End a call with an error's text. A removed node also gets the metadata that says so."""
    metadata = REMOVED_METADATA if isinstance(error, members.NodeRemoved) else ()
    await context.abort(code, str(error), metadata)


async def readmit(store: Store, caller: Peer, context: Context) -> None:
    """Check the caller of a stream again, and end the call if it is no longer a member."""
    try:
        check_expiry(caller)
        if caller.enrolment:
            await members.admit(store, caller.name, caller.enrolment, caller.ca)
    except Refused as refusal:
        await refuse(context, grpc.StatusCode.UNAUTHENTICATED, refusal)


async def _once_begun(messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Wait for the first message, and return all the messages, that one included.

    A client whose first write meets our refusal is told "internal error", and not why.
    """
    first = await anext(messages, None)

    async def all_messages() -> AsyncIterator[Any]:
        if first is not None:
            yield first
            async for message in messages:
                yield message

    return all_messages()


class Guard(grpc.aio.ServerInterceptor):
    """Checks the caller's role before each call, and turns expected errors into statuses."""

    def __init__(self, identify: Identify) -> None:
        self._identify = identify
        self._guarded: dict[str, Any] = {}  # handlers by method
        self._open = Counter[tuple[str, str]]()  # by the caller's name, and "calls" or "streams"
        self._buckets = Buckets()

    async def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if method not in self._guarded:
            handler = await continuation(handler_call_details)
            if handler:
                self._guarded[method] = self._guard(method, handler)
        return self._guarded.get(method)

    def _guard(self, method: str, handler: Any) -> Any:
        """Return a handler that admits the caller before it calls this one."""
        request_kind = "stream" if handler.request_streaming else "unary"
        response_kind = "stream" if handler.response_streaming else "unary"
        kind = f"{request_kind}_{response_kind}"
        serve = getattr(handler, kind)

        async def guarded(request: Any, context: Context) -> Any:
            if handler.request_streaming:
                request = await _once_begun(aiter(request))
            try:
                peer.set(await self._admit(method, context))
                await self._check_rate(peer.get(), method, context)
                async with self._counted(peer.get(), context, is_stream=handler.response_streaming):
                    reply = serve(request, context)
                    if not inspect.isasyncgen(reply):
                        return await reply
                    async with contextlib.aclosing(reply):
                        async for message in reply:
                            await context.write(message)
            except StoreFailed as error:
                await refuse(context, grpc.StatusCode.UNAVAILABLE, error)
            except ExpectedError as error:
                await refuse(context, grpc.StatusCode.INVALID_ARGUMENT, error)

        return handler._replace(**{kind: guarded})

    async def _check_rate(self, caller: Peer, method: str, context: Context) -> None:
        """Refuse a member that calls too often. Strangers have no name to count by, so `Join` has its own limits."""
        if not caller.role:
            return
        if method in _QUESTIONS:
            what = "Get and Pick calls"
            per_s = limits.MEMBER_GETS_PER_S
        else:
            what = "calls other than Get and Pick"
            per_s = limits.MEMBER_CALLS_PER_S
        rate = Rate(burst=per_s * limits.MEMBER_BURST_S, per_s=per_s)
        if not self._buckets.take({(caller.name, what): rate}, time.monotonic()):
            refusal = f"{caller.name} makes over {per_s:,} {what} a second, which is the limit for one identity"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusal)

    @contextlib.asynccontextmanager
    async def _counted(self, caller: Peer, context: Context, *, is_stream: bool) -> AsyncIterator[None]:
        """Count a call while it is open, or refuse it. Streams count apart, so that they leave room for calls."""
        what = "streams" if is_stream else "calls"
        most = limits.MEMBER_STREAMS if is_stream else limits.MEMBER_CALLS
        key = (caller.name, what)
        if self._open[key] >= most:
            refusal = f"{caller.name} has {most:,} {what} open, which is the limit for one identity"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusal)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

    async def _admit(self, method: str, context: Context) -> Peer:
        try:
            caller = await self._identify(context)
        except Refused as refusal:
            await refuse(context, grpc.StatusCode.UNAUTHENTICATED, refusal)
        if caller.role not in ROLES.get(method, ()):
            who = f"{caller.name} has the role {label(Role, caller.role)}, which" if caller.role else "a stranger"
            _, _, method_name = method.rpartition("/")
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{who} may not call {method_name}")
        return caller
