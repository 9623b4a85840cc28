"""The service that admins call. Readers may call the parts that list."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from ctxcert.rpc.addresses import checked_name, join_address
from ctxcert.trust.joining import JoinString
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceServicer
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert.v1.certificate_pb2 import Certificate
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_AGENT, ROLE_READER
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.policy.profiles import problem_with
from ctxcert_aggregator.rpc.access import Context, peer
from ctxcert_aggregator.rpc.fleet_cas import FleetCas
from ctxcert_aggregator.rules import queue
from ctxcert_aggregator.rules.flags import label_flags, node_flags
from ctxcert_aggregator.scheduler import policy_changes
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import (
    audit,
    capacity,
    coverage,
    exports,
    keys,
    listings,
    members,
    policy,
    records,
    requests,
    tokens,
)
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Refused, Store

_LONGEST_TOKEN = timedelta(days=365)


def _act() -> Act:
    """Return the present time and the caller, for the audit log."""
    return Act(datetime.now(UTC), peer.get().name)


class Admin(AdminServiceServicer):
    def __init__(
        self, store: Store, sessions: Sessions, scheduler: Scheduler, config: AggregatorConfig, cas: FleetCas
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._scheduler = scheduler
        self._config = config
        self._cas = cas

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.Token:
        _check_token_request(request)
        secret = secrets.token_hex(16)
        act = _act()
        expires = act.now + timedelta(seconds=request.lifetime_s)
        token = await tokens.add(
            self._store, secret, act, role=request.role, name=request.name, uses=request.uses, expires=expires
        )
        _, join_port = self._config.ports
        address = join_address(self._config.host, join_port)
        token.join_string = str(JoinString(address, self._cas.shown.pin, secret))
        return token

    async def RotateCa(self, request: pb.RotateCaRequest, context: Context) -> pb.CaRotation:
        return await self._cas.rotate(request, _act())

    async def ListTokens(self, request: pb.ListTokensRequest, context: Context) -> pb.ListTokensResponse:
        return pb.ListTokensResponse(tokens=await tokens.usable(self._store, datetime.now(UTC)))

    async def RevokeToken(self, request: pb.RevokeTokenRequest, context: Context) -> pb.Token:
        return await tokens.revoke(self._store, request.id, _act())

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        nodes = await self.nodes()
        if not request.all:
            nodes = [node for node in nodes if node.state != pb.NODE_STATE_REMOVED]
        if peer.get().role != ROLE_ADMIN:
            nodes = [node for node in nodes if node.role == ROLE_AGENT]
        load = await capacity.read(self._store, self._config.max_runs, self._config.windows, datetime.now(UTC))
        return pb.ListNodesResponse(nodes=nodes, capacity_warning=load.warning)

    async def nodes(self, names: Sequence[str] = ()) -> list[pb.Node]:
        """Return the named nodes, or else all. Each comes with its flags and its jobs, and why each job waits."""
        now = datetime.now(UTC)
        fleet = await listings.fleet(self._store, now, names)
        profiles = await policy.profiles(self._store)
        connected = self._sessions.ready() | fleet.queue.connected_elsewhere
        waiting = queue.plan(fleet.queue, connected, self._config.windows, self._config.max_runs, now).waiting
        jobs_by_node = defaultdict(list)
        for job in sorted(fleet.queue.jobs, key=lambda job: (job.model, job.profile_name)):
            jobs_by_node[job.node].append(job)
        for node, last_report in fleet.nodes:
            jobs = jobs_by_node[node.name]
            node.connected = node.name in connected
            if node.role == ROLE_AGENT and node.state != pb.NODE_STATE_REMOVED:
                node.flags.extend(node_flags(last_report, jobs, now))
                if last_report.seen:
                    node.flags.extend(label_flags(node.labels, profiles))
            for job in jobs:
                node.jobs.add(
                    cell_id=job.cell_id,
                    model=job.model,
                    latency_tier=job.profile_name,
                    level=job.level,
                    cause=job.cause,
                    waiting=waiting.get(job.id, ""),
                )
        return [listed.node for listed in fleet.nodes]

    async def SetNodeState(self, request: pb.SetNodeStateRequest, context: Context) -> pb.Node:
        await members.set_state(self._store, request.name, request.state, _act())
        if request.state == pb.NODE_STATE_REMOVED:
            self._sessions.hang_up_removed(request.name)
        [node] = await self.nodes([request.name])
        return node

    async def ListCertificates(
        self, request: pb.ListCertificatesRequest, context: Context
    ) -> pb.ListCertificatesResponse:
        listed = await listings.certificates(self._store, request, datetime.now(UTC))
        return pb.ListCertificatesResponse(certificates=listed)

    async def GetCertificate(self, request: pb.GetCertificateRequest, context: Context) -> pb.GetCertificateResponse:
        return await listings.certificate(self._store, request.sequence, datetime.now(UTC))

    async def RevokeCertificate(self, request: pb.RevokeCertificateRequest, context: Context) -> Certificate:
        reason = request.reason.strip()
        if not reason:
            raise Refused("a revocation needs a reason")
        await records.revoke(self._store, request.sequence, reason, _act())
        revoked = await listings.certificate(self._store, request.sequence, datetime.now(UTC))
        return revoked.certificate

    async def Recertify(self, request: pb.RecertifyRequest, context: Context) -> pb.RecertifyResponse:
        if request.dry_run:
            cells = await requests.preview(self._store, request.selector)
        else:
            cells = await requests.recertify(self._store, request, self._config.fleet_level, _act())
        return pb.RecertifyResponse(cells=cells, estimate_s=_estimate_s(cells, self._config.max_runs))

    async def GetPolicy(self, request: pb.GetPolicyRequest, context: Context) -> pb.GetPolicyResponse:
        return pb.GetPolicyResponse(profiles=await policy.profiles(self._store))

    async def ApplyPolicy(self, request: pb.ApplyPolicyRequest, context: Context) -> pb.ApplyPolicyResponse:
        profiles = list(request.profiles)
        _check_policy(profiles)
        level = self._config.fleet_level
        affected = await policy.affected(self._store, profiles, datetime.now(UTC))
        successors = await policy_changes.judge_again(self._store, affected, level, dry_run=request.dry_run)
        if not request.dry_run:
            await policy.apply(self._store, profiles, level, _act(), successors, self._cas.secret)
            # After this pass, whatever needs no measuring is valid again. It is shielded, since a cancelled pass
            # could leave a run leased and never sent.
            await asyncio.shield(self._scheduler.take_pass())
        unmatched = await coverage.unmatched(self._store, profiles)
        return pb.ApplyPolicyResponse(changes=[item.change for item in affected], unmatched_profiles=unmatched)

    async def ListAudit(self, request: pb.ListAuditRequest, context: Context) -> pb.ListAuditResponse:
        return pb.ListAuditResponse(entries=await audit.latest(self._store, request.limit, request.node))

    async def ExportCertificate(self, request: pb.ExportCertificateRequest, context: Context) -> Bundle:
        return await exports.bundle(self._store, request.sequence, self._cas.secret, _act())

    async def RotateKey(self, request: pb.RotateKeyRequest, context: Context) -> SigningKey:
        return await keys.rotate(self._store, self._cas.secret, request.compromised, _act())


def _check_token_request(request: pb.CreateTokenRequest) -> None:
    if request.role not in (ROLE_AGENT, ROLE_READER, ROLE_ADMIN):
        raise Refused("the role must be agent, reader or admin")
    if not 0 < request.lifetime_s <= _LONGEST_TOKEN.total_seconds():
        raise Refused(f"a token must last for more than no time, and at most {_LONGEST_TOKEN.days} days")
    if request.uses < 1 or (request.name and request.uses > 1):
        raise Refused("a token needs at least one use, and one with a name has exactly one")
    if request.name:
        try:
            checked_name(request.name)
        except ValueError as error:
            raise Refused(str(error)) from None


def _check_policy(profiles: Sequence[Profile]) -> None:
    names = {profile.name for profile in profiles if profile.name}
    if not profiles or len(names) < len(profiles):
        raise Refused("a policy needs at least one profile, and each needs a name of its own")
    for profile in profiles:
        if problem := problem_with(profile):
            raise Refused(f"profiles.{profile.name}: {problem}")


def _estimate_s(cells: Sequence[pb.Recertification], max_runs: int) -> float:
    """Return how long the cells take. A node measures one at a time, and the fleet `max_runs` at a time."""
    seconds_by_node = Counter[str]()
    for cell in cells:
        seconds_by_node[cell.node] += round(cell.estimate_s)
    slowest_node_s = max(seconds_by_node.values())
    return max(slowest_node_s, seconds_by_node.total() / max_runs)
