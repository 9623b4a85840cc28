"""The service that gives out identities."""

from datetime import UTC, datetime, timedelta

import structlog

from ctxcert import __version__
from ctxcert.text.times import stamp
from ctxcert.trust.identity import pin_of
from ctxcert.v1.identity_service_pb2 import Grant, JoinRequest, RenewRequest, WhoAmIRequest, WhoAmIResponse
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceServicer
from ctxcert_aggregator.admin.authority import Authority, requested_key
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.rpc.access import Context, peer
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import members
from ctxcert_aggregator.store.db.core import Refused, Store

log = structlog.get_logger()


class IdentityService(IdentityServiceServicer):
    def __init__(self, store: Store, sessions: Sessions, authority: Authority, config: AggregatorConfig) -> None:
        self._store = store
        self._sessions = sessions
        self._authority = authority
        self._address, *self._fallbacks = config.addresses
        self._lifetime = timedelta(days=config.identity_days)

    async def Join(self, request: JoinRequest, context: Context) -> Grant:
        key = requested_key(request.signing_request)
        now = datetime.now(UTC)
        try:
            member = await members.enrol(self._store, request, pin_of(key), now + self._lifetime, now)
        except Refused as refusal:
            log.warning("join refused", name=request.name[:64], peer=context.peer(), reason=str(refusal))
            raise
        log.info("joined", name=member.name, peer=context.peer())
        self._sessions.hang_up(member.name, f"this identity of {member.name} was replaced by a later join")
        certificate = self._authority.client_identity(key, member.name, member.enrolment, now, self._lifetime)
        return Grant(certificate=certificate, address=self._address, fallbacks=self._fallbacks)

    async def Renew(self, request: RenewRequest, context: Context) -> Grant:
        key = requested_key(request.signing_request)
        now = datetime.now(UTC)
        caller = peer.get()
        if not caller.enrolment:
            raise Refused("a call on the local socket has no identity to renew")
        await members.note_renewal(self._store, caller.name, now + self._lifetime, now)
        certificate = self._authority.client_identity(key, caller.name, caller.enrolment, now, self._lifetime)
        return Grant(certificate=certificate, address=self._address, fallbacks=self._fallbacks)

    async def WhoAmI(self, request: WhoAmIRequest, context: Context) -> WhoAmIResponse:
        caller = peer.get()
        return WhoAmIResponse(name=caller.name, role=caller.role, sent_at=stamp(datetime.now(UTC)), version=__version__)
