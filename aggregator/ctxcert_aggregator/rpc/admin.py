"""The service that admins call."""

import asyncio
import secrets
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

from ctxcert.rpc.network import checked_name, join_address
from ctxcert.rpc.refusals import REMOVED
from ctxcert.trust.joining import JoinString
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceServicer
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert.v1.certificate_pb2 import Certificate
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_AGENT, ROLE_READER
from ctxcert_aggregator.admin.authority import Authority
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.ladder import climb_ladder
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.policy.profiles import problem_with
from ctxcert_aggregator.rpc.access import Context, peer
from ctxcert_aggregator.rules import queue
from ctxcert_aggregator.rules.flags import node_flags
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import audit, exports, keys, listings, members, policy, records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Refused, Store

_LONGEST_TOKEN = timedelta(days=365)


def _act() -> Act:
    return Act(datetime.now(UTC), peer.get().name)


class Admin(AdminServiceServicer):
    def __init__(
        self, store: Store, sessions: Sessions, scheduler: Scheduler, config: AggregatorConfig, authority: Authority
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._scheduler = scheduler
        self._config = config
        self._authority = authority

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.Token:
        if request.role not in (ROLE_AGENT, ROLE_READER, ROLE_ADMIN):
            raise Refused("the role must be agent, reader or admin")
        if not 0 < request.lifetime_s <= _LONGEST_TOKEN.total_seconds():
            raise Refused(f"a token must last for more than no time, and at most {_LONGEST_TOKEN.days} days")
        if request.uses < 1 or (request.name and request.uses > 1):
            raise Refused("a token needs at least one use, and one with a name has exactly one")
        try:
            name = request.name and checked_name(request.name)
        except ValueError as error:
            raise Refused(str(error)) from None
        secret, act = secrets.token_hex(16), _act()
        expires = act.now + timedelta(seconds=request.lifetime_s)
        token = await members.add_token(self._store, secret, request.role, name, request.uses, expires, act)
        address = join_address(self._config.host, self._config.ports[1])
        token.join_string = str(JoinString(address, self._authority.pin, secret))
        return token

    async def RevokeToken(self, request: pb.RevokeTokenRequest, context: Context) -> pb.Token:
        return await members.revoke_token(self._store, request.id, _act())

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        nodes = await self.nodes()
        return pb.ListNodesResponse(nodes=[n for n in nodes if request.all or n.state != pb.NODE_STATE_REMOVED])

    async def nodes(self) -> list[pb.Node]:
        now, config = datetime.now(UTC), self._config
        fleet = await listings.fleet(self._store, now)
        connected = self._sessions.ready() | fleet.queue.connected_elsewhere
        waiting = queue.plan(fleet.queue, connected, config.windows, config.max_runs, now).waiting
        jobs = defaultdict(list)
        for job in sorted(fleet.queue.jobs, key=lambda job: (job.model, job.profile_name)):
            jobs[job.node].append(job)
        for node, report in fleet.nodes:
            node.connected = node.name in connected
            if node.role == ROLE_AGENT and node.state != pb.NODE_STATE_REMOVED:
                node.flags.extend(node_flags(report, jobs[node.name], now))
            for job in jobs[node.name]:
                what = {"cell_id": job.cell_id, "model": job.model, "latency_tier": job.profile_name}
                node.jobs.add(**what, level=job.level, cause=job.cause, waiting=waiting.get(job.id, ""))
        return [node for node, _ in fleet.nodes]

    async def SetNodeState(self, request: pb.SetNodeStateRequest, context: Context) -> pb.Node:
        await members.set_state(self._store, request.name, request.state, _act())
        if request.state == pb.NODE_STATE_REMOVED:
            self._sessions.hang_up(request.name, f"{request.name} {REMOVED}")
        return next(node for node in await self.nodes() if node.name == request.name)

    async def ListCertificates(
        self, request: pb.ListCertificatesRequest, context: Context
    ) -> pb.ListCertificatesResponse:
        listed = await listings.certificates(self._store, request, datetime.now(UTC))
        return pb.ListCertificatesResponse(certificates=listed)

    async def GetCertificate(self, request: pb.GetCertificateRequest, context: Context) -> pb.GetCertificateResponse:
        return await listings.certificate(self._store, request.sequence, datetime.now(UTC))

    async def RevokeCertificate(self, request: pb.RevokeCertificateRequest, context: Context) -> Certificate:
        if not request.reason.strip():
            raise Refused("a revocation needs a reason")
        await records.revoke(self._store, request.sequence, request.reason.strip(), _act())
        return (await listings.certificate(self._store, request.sequence, datetime.now(UTC))).certificate

    async def Recertify(self, request: pb.RecertifyRequest, context: Context) -> pb.RecertifyResponse:
        cells = await policy.recertify(self._store, request, self._config.fleet_level, _act())
        by_node = Counter[str]()
        for cell in cells:
            by_node[cell.node] += round(cell.estimate_s)
        estimate_s = max(*by_node.values(), by_node.total() / self._config.max_runs)
        return pb.RecertifyResponse(cells=cells, estimate_s=estimate_s)

    async def ApplyPolicy(self, request: pb.ApplyPolicyRequest, context: Context) -> pb.ApplyPolicyResponse:
        profiles, level = list(request.profiles), self._config.fleet_level
        if not profiles or len({profile.name for profile in profiles} - {""}) < len(profiles):
            raise Refused("a policy needs at least one profile, and each needs a name of its own")
        for profile in profiles:
            if problem := problem_with(profile):
                raise Refused(f"profiles.{profile.name}: {problem}")
        affected = await policy.affected(self._store, profiles, datetime.now(UTC))
        for item in affected:
            evidence = await policy.evidence_for(self._store, item, level)
            if evidence and (context_tokens := await asyncio.to_thread(_claim, evidence)) is not None:
                item.change.after_context = context_tokens
        if not request.dry_run:
            await policy.apply(self._store, profiles, level, _act())
            # So that what needs no measuring is valid again when we answer. A cancelled pass could strand a lease.
            await asyncio.shield(self._scheduler.take_pass())
        return pb.ApplyPolicyResponse(changes=[item.change for item in affected])

    async def ListAudit(self, request: pb.ListAuditRequest, context: Context) -> pb.ListAuditResponse:
        return pb.ListAuditResponse(entries=await audit.latest(self._store, request.limit, request.node))

    async def ExportCertificate(self, request: pb.ExportCertificateRequest, context: Context) -> Bundle:
        return await exports.bundle(self._store, request.sequence, self._authority.secret, _act())

    async def RotateKey(self, request: pb.RotateKeyRequest, context: Context) -> SigningKey:
        return await keys.rotate(self._store, self._authority.secret, request.compromised, _act())


def _claim(evidence: Evidence) -> int | None:
    if climb_ladder(evidence).needs:
        return None
    return records.claim_of(issue_record(evidence, "", datetime.now(UTC)))
