"""The aggregator's process: one store and one scheduler behind the gRPC services."""

import asyncio
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import grpc
import structlog

from ctxcert.answers.servicer import Health, add_certificate_service, set_health
from ctxcert.errors import CannotMeasure
from ctxcert.rpc.options import call_limits, fleet_options, join_options
from ctxcert.system import state
from ctxcert.system.connections import allow_many_connections
from ctxcert.system.service import report_to_systemd, run_together
from ctxcert.v1.admin_service_pb2_grpc import add_AdminServiceServicer_to_server
from ctxcert.v1.agent_service_pb2_grpc import add_AgentServiceServicer_to_server
from ctxcert.v1.identity_service_pb2_grpc import add_IdentityServiceServicer_to_server
from ctxcert_aggregator.admin import decisions
from ctxcert_aggregator.admin.authority import Authority, load_authority, server_credentials
from ctxcert_aggregator.admin.state_dir import check_holds_fleet, store_of
from ctxcert_aggregator.config.file import AggregatorConfig, Rules
from ctxcert_aggregator.rpc import access
from ctxcert_aggregator.rpc.admin import Admin
from ctxcert_aggregator.rpc.agents import Agents
from ctxcert_aggregator.rpc.certificates import StoredAnswers
from ctxcert_aggregator.rpc.fleet_cas import FleetCas, open_cas
from ctxcert_aggregator.rpc.identities import IdentityService
from ctxcert_aggregator.rpc.listening import bind_privately, check_free, serving
from ctxcert_aggregator.rpc.statements import Statements
from ctxcert_aggregator.scheduler.clock import Clock
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import capacity, keys, retention, upgrades, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store, StoreFailed
from ctxcert_aggregator.web import server as web

log = structlog.get_logger()

_PRUNE_EVERY_S = 3600
_CHECK_CAPACITY_EVERY_S = 3600
_REVIEW_AGAIN_S = 5
# While a thread judges, a read waits this long for the interpreter at each of its steps. Python's default is 5 ms.
_THREAD_SLICE_S = 0.0002
_JOIN_LIMITS = [("grpc.max_receive_message_length", 16 * 1024)]  # anyone may call the join port
_MOST_JOINS_AT_ONCE = 1024


class _Servers(NamedTuple):
    fleet: grpc.aio.Server  # for callers with an identity
    join: grpc.aio.Server  # for callers who come to get one
    local: grpc.aio.Server  # the admin socket in the state directory


async def run(config: AggregatorConfig, state_dir: Path) -> None:
    """Serve a fleet until cancelled."""
    authority = load_authority(state_dir)
    location = store_of(state_dir, config.database)
    allow_many_connections()
    sys.setswitchinterval(_THREAD_SLICE_S)
    for port in config.ports:
        check_free(config.listen_address(port))
    try:
        with state.own(state_dir):
            async with Store(location) as store:
                await check_holds_fleet(store, location)
                await keys.prepare(store, authority.secret, Act(datetime.now(UTC)))
                await upgrades.take_over(store, datetime.now(UTC))
                await _serve(store, authority, config, state_dir)
    except StoreFailed:
        if not config.database:
            state.check_disk(state_dir)
        raise


async def _serve(store: Store, authority: Authority, config: AggregatorConfig, state_dir: Path) -> None:
    sessions = Sessions()
    scheduler = Scheduler(store, sessions, config, authority.secret)
    cas = await open_cas(store, sessions, authority)
    identities = IdentityService(store, sessions, cas, config)
    admin = Admin(store, sessions, scheduler, config, cas)
    clock = Clock(store)
    await clock.settle_if_due()  # before anyone is answered, since the clock may have been set while we were down
    statements = Statements(store, clock, authority.secret)
    answers = StoredAnswers(store, clock, statements)
    health = Health()

    servers = _new_servers(store)
    add_AgentServiceServicer_to_server(Agents(store, sessions, scheduler, config.addresses), servers.fleet)
    for server in (servers.fleet, servers.local):
        add_AdminServiceServicer_to_server(admin, server)
        add_certificate_service(server, answers, health, "ctxcert.v1.AdminService")
    for server in servers:
        add_IdentityServiceServicer_to_server(identities, server)
    _bind(servers, cas, config, state_dir)

    async with serving(*servers):
        log.info("aggregator ready", address=config.address, join_port=config.ports.join, state_dir=str(state_dir))
        await run_together(
            scheduler.run(),
            clock.keep_settling(),
            statements.keep_confirming(),
            cas.follow(),
            decisions.keep_copying(store, decisions.file_in(state_dir, authority)),
            web.run(config, store, admin.nodes),
            _review_old_records(store),
            _prune_regularly(store, clock, config),
            _warn_of_low_capacity(store, config),
            _report_health(store, health),
            report_to_systemd(),
        )


def _new_servers(store: Store) -> _Servers:
    fleet = grpc.aio.server(interceptors=[access.Guard(access.by_identity(store))], options=fleet_options())
    join = grpc.aio.server(
        interceptors=[access.Guard(access.stranger)],
        options=join_options() + _JOIN_LIMITS,
        maximum_concurrent_rpcs=_MOST_JOINS_AT_ONCE,
    )
    local = grpc.aio.server(interceptors=[access.Guard(access.local_admin)], options=call_limits())
    return _Servers(fleet=fleet, join=join, local=local)


def _bind(servers: _Servers, cas: FleetCas, config: AggregatorConfig, state_dir: Path) -> None:
    lifetime = timedelta(days=config.identity_days)
    mutual_tls = server_credentials(lambda: cas.server_trust, config.host, lifetime, mutual=True)
    server_only_tls = server_credentials(lambda: cas.server_trust, config.host, lifetime, mutual=False)
    try:
        servers.fleet.add_secure_port(config.listen_address(config.ports.fleet), mutual_tls)
        servers.join.add_secure_port(config.listen_address(config.ports.join), server_only_tls)
        bind_privately(servers.local, state_dir / state.ADMIN_SOCKET)
    except RuntimeError as error:
        state.check_disk(state_dir)
        raise CannotMeasure(f"cannot listen: {error}") from None


async def _report_health(store: Store, health: Health) -> None:
    """Keep the health service up to date: this replica serves while it hears of every change to the store."""
    changed = asyncio.Event()
    store.listeners.append(lambda _: changed.set())
    reported = None
    while True:
        changed.clear()
        if reported != store.hears_all:
            reported = store.hears_all
            await set_health(health, serving=reported)
        await changed.wait()


async def _review_old_records(store: Store) -> None:
    """Hold the samples of an earlier judge's records against today's gates, until all have been."""
    while True:
        try:
            errors = await upgrades.review(store, datetime.now(UTC))
            break
        except StoreFailed as failure:
            log.error("reviewing failed", error=str(failure))
            await asyncio.sleep(_REVIEW_AGAIN_S)
    for series_id, error in errors.items():
        log.error("old samples could not be judged", series=series_id, exc_info=error)


async def _prune_regularly(store: Store, clock: Clock, rules: Rules) -> None:
    """Delete old samples and records every hour, in small transactions, until none are left."""
    keep_for = timedelta(days=rules.keep_samples_days)
    while True:
        try:
            while await upkeep.prune(store, keep_for, clock.cautious_now()):
                pass
            if rules.keep_records_days:
                await retention.prune_records(store, timedelta(days=rules.keep_records_days), clock.cautious_now())
        except StoreFailed as error:
            log.error("pruning failed", error=str(error))
        await asyncio.sleep(_PRUNE_EVERY_S)


async def _warn_of_low_capacity(store: Store, rules: Rules) -> None:
    """Log a warning every hour for as long as the cap on runs is too low."""
    while True:
        try:
            load = await capacity.read(store, rules.max_runs, rules.windows, datetime.now(UTC))
            if load.warning:
                log.warning("too few runs", reason=load.warning)
        except StoreFailed as error:
            log.error("capacity not checked", error=str(error))
        await asyncio.sleep(_CHECK_CAPACITY_EVERY_S)
