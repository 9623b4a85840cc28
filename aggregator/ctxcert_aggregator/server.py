"""The aggregator's process: one store and one scheduler behind the gRPC services."""

import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import structlog

from ctxcert.answers.servicer import Health, add_certificate_service, set_health
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc.network import server_options
from ctxcert.system import state
from ctxcert.system.service import report_to_systemd, run_together
from ctxcert.v1.admin_service_pb2_grpc import add_AdminServiceServicer_to_server
from ctxcert.v1.agent_service_pb2_grpc import add_AgentServiceServicer_to_server
from ctxcert.v1.identity_service_pb2_grpc import add_IdentityServiceServicer_to_server
from ctxcert_aggregator.admin.authority import Authority, load_authority
from ctxcert_aggregator.admin.state_dir import store_of
from ctxcert_aggregator.config.file import AggregatorConfig, Rules
from ctxcert_aggregator.rpc import access
from ctxcert_aggregator.rpc.admin import Admin
from ctxcert_aggregator.rpc.agents import Agents
from ctxcert_aggregator.rpc.certificates import Directory
from ctxcert_aggregator.rpc.identities import Identities
from ctxcert_aggregator.rpc.listening import allow_many_connections, bind_privately, check_free, serving
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import keys, policy, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store, StoreFailed
from ctxcert_aggregator.web import server as web

log = structlog.get_logger()

_UPKEEP_S = 3600
_JOIN_LIMITS = [("grpc.max_receive_message_length", 16 * 1024)]  # anyone may call there


async def run(config: AggregatorConfig, state_dir: Path) -> None:
    """Serve a fleet until cancelled."""
    authority = load_authority(state_dir)
    location = store_of(state_dir, config.database)
    allow_many_connections()
    for port in config.ports:
        check_free(config.listen_address(port))
    with state.own(state_dir):
        async with Store(location) as store:
            if config.database and not await policy.profiles(store):
                raise ConfigError("the database holds no fleet; check its URL, or restore a backup into it")
            await keys.prepare(store, authority.secret, Act(datetime.now(UTC)))
            await policy.apply(store, None, config.fleet_level, Act(datetime.now(UTC)))
            await _serve(store, authority, config, state_dir)


async def _serve(store: Store, authority: Authority, config: AggregatorConfig, state_dir: Path) -> None:
    sessions = Sessions()
    scheduler = Scheduler(store, sessions, config, authority.secret)
    identities = Identities(store, sessions, authority, config)
    admin = Admin(store, sessions, scheduler, config, authority)
    directory, health = Directory(store), Health()
    fleet = grpc.aio.server(interceptors=[access.Guard(access.by_identity(store))], options=server_options())
    door = grpc.aio.server(
        interceptors=[access.Guard(access.stranger)],
        options=server_options() + _JOIN_LIMITS,
        maximum_concurrent_rpcs=256,
    )
    local = grpc.aio.server(interceptors=[access.Guard(access.local_admin)])
    add_AgentServiceServicer_to_server(Agents(store, sessions, scheduler, config.addresses), fleet)
    for server in (fleet, local):
        add_AdminServiceServicer_to_server(admin, server)
        add_certificate_service(server, directory, health, "ctxcert.v1.AdminService")
    for server in (fleet, door, local):
        add_IdentityServiceServicer_to_server(identities, server)
    lifetime = timedelta(days=config.identity_days)
    try:
        for server, port in zip((fleet, door), config.ports, strict=True):
            credentials = authority.server_credentials(config.host, lifetime, mutual=server is fleet)
            server.add_secure_port(config.listen_address(port), credentials)
        bind_privately(local, state_dir / state.ADMIN_SOCKET)
    except RuntimeError as error:
        raise CannotMeasure(f"cannot listen: {error}") from None
    async with serving(fleet, door, local):
        log.info("aggregator ready", address=config.address, join_port=config.ports[1], state_dir=str(state_dir))
        await run_together(
            scheduler.run(),
            directory.announce_expiries(),
            web.run(config, store, admin.nodes),
            _keep_up(store, config),
            _show_health(store, health),
            report_to_systemd(),
        )


async def _show_health(store: Store, health: Health) -> None:
    changed, shown = asyncio.Event(), None
    store.listeners.append(lambda _: changed.set())
    while True:
        changed.clear()
        if shown != store.hears_all:
            await set_health(health, serving=(shown := store.hears_all))
        await changed.wait()


async def _keep_up(store: Store, rules: Rules) -> None:
    while True:
        try:
            while await upkeep.prune(store, timedelta(days=rules.keep_samples_days), datetime.now(UTC)):
                pass
        except StoreFailed as error:
            log.error("pruning failed", error=str(error))
        await asyncio.sleep(_UPKEEP_S)
