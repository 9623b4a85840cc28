"""The service that gives out identities."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import grpc
import structlog

from ctxcert import __version__
from ctxcert.text.times import stamp
from ctxcert.trust.identity import pin_of
from ctxcert.v1.identity_service_pb2 import Grant, JoinRequest, RenewRequest, WhoAmIRequest, WhoAmIResponse
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceServicer
from ctxcert_aggregator.admin.authority import requested_key
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.rpc.access import Context, Peer, peer
from ctxcert_aggregator.rpc.fleet_cas import FleetCas
from ctxcert_aggregator.rpc.join_rates import JoinRates
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import members, tokens
from ctxcert_aggregator.store.db.core import Refused, Store

log = structlog.get_logger()


class IdentityService(IdentityServiceServicer):
    def __init__(self, store: Store, sessions: Sessions, cas: FleetCas, config: AggregatorConfig) -> None:
        self._store = store
        self._sessions = sessions
        self._cas = cas
        self._address, *self._fallbacks = config.addresses
        self._lifetime = timedelta(days=config.identity_days)
        self._join_rates = JoinRates()
        # Joins queue here, so that the fleet's own calls never wait in the store behind more than one of them.
        self._one_look_up = asyncio.Lock()
        self._one_join = asyncio.Lock()

    async def Join(self, request: JoinRequest, context: Context) -> Grant:
        async with self._one_look_up:
            token_id = await tokens.live_id(self._store, request.secret, datetime.now(UTC))
        if not self._join_rates.allows(token_id, context.peer(), time.monotonic()):
            cause = "with this token" if token_id else "with unknown or expired tokens, of which this is one"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"too many joins {cause}")
        async with self._one_join:
            return await self._enrol(request, context)

    async def _enrol(self, request: JoinRequest, context: Context) -> Grant:
        key = requested_key(request.signing_request)
        await self._cas.refresh()
        signer = self._cas.shown  # the only CA that the caller is known to trust
        now = datetime.now(UTC)
        try:
            member = await members.enrol(self._store, request, pin_of(key), signer.name, now + self._lifetime, now)
        except Refused as refusal:
            log.warning("join refused", name=request.name[:64], peer=context.peer(), reason=str(refusal))
            raise
        log.info("joined", name=member.name, peer=context.peer())
        self._sessions.hang_up(member.name, f"this identity of {member.name} was replaced by a later join")
        return self._grant(signer.client_identity(key, member.name, member.enrolment, now, self._lifetime))

    async def Renew(self, request: RenewRequest, context: Context) -> Grant:
        key = requested_key(request.signing_request)
        now = datetime.now(UTC)
        caller = peer.get()
        if not caller.enrolment:
            raise Refused("a call on the local socket has no identity to renew")
        await self._cas.refresh()
        if request.saves_cas:
            signer = self._cas.target  # this is noted once the caller shows it, since the grant may be lost
        else:
            signer = self._cas.shown
            await members.note_ca(self._store, caller.name, signer.name)
        await members.note_renewal(self._store, caller.name, now + self._lifetime, now)
        since = self._issued_at(caller, now)
        return self._grant(signer.client_identity(key, caller.name, caller.enrolment, now, self._lifetime, since))

    def _issued_at(self, caller: Peer, now: datetime) -> datetime:
        """Return when the caller's identity was issued. Its successor is valid from then.

        If our clock has jumped ahead, an identity that started now would not yet be valid once the clock is put right.
        """
        assert caller.expires
        return min(caller.expires - self._lifetime, now)

    def _grant(self, certificate: str) -> Grant:
        return Grant(
            certificate=certificate, address=self._address, fallbacks=self._fallbacks, trusted_cas=self._cas.trusted_pem
        )

    async def WhoAmI(self, request: WhoAmIRequest, context: Context) -> WhoAmIResponse:
        caller = peer.get()
        await self._cas.refresh()
        if caller.enrolment:
            await members.note_ca(self._store, caller.name, caller.ca)
        return WhoAmIResponse(
            name=caller.name,
            role=caller.role,
            sent_at=stamp(datetime.now(UTC)),
            version=__version__,
            trusted_cas=self._cas.trusted_pem,
            ca_is_retiring=not self._cas.rotation.has_moved(caller.ca),
        )
