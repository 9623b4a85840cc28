"""The aggregator's process: one store and one scheduler behind the gRPC services."""

import asyncio
import contextlib
import errno
import os
import resource
import socket
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import structlog

from ctxcert import state
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.network import server_options, split_address
from ctxcert.service import report_to_systemd, run_together
from ctxcert.serving import Health, add_certificate_service, set_health
from ctxcert.v1.admin_service_pb2_grpc import add_AdminServiceServicer_to_server
from ctxcert.v1.agent_service_pb2_grpc import add_AgentServiceServicer_to_server
from ctxcert.v1.control_service_pb2_grpc import add_ControlServiceServicer_to_server
from ctxcert.v1.identity_service_pb2_grpc import add_IdentityServiceServicer_to_server
from ctxcert_aggregator.authority import load_authority
from ctxcert_aggregator.config import AggregatorConfig, Rules
from ctxcert_aggregator.schedule.scheduler import Scheduler
from ctxcert_aggregator.services import access
from ctxcert_aggregator.services.admin import Admin
from ctxcert_aggregator.services.agents import Agents
from ctxcert_aggregator.services.certificates import Directory
from ctxcert_aggregator.services.control import Control
from ctxcert_aggregator.services.identities import Identities
from ctxcert_aggregator.sessions import Sessions
from ctxcert_aggregator.state_dir import is_initialised, store_of
from ctxcert_aggregator.store import jobs, keys, policy, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.core import Store, StoreFailed
from ctxcert_aggregator.store.schema import STORE_FILE
from ctxcert_aggregator.web import server as web

log = structlog.get_logger()

_UPKEEP_S = 3600
_OPEN_FILES = 65_536
_JOIN_LIMITS = [("grpc.max_receive_message_length", 16 * 1024)]  # anyone may call there


async def run(config: AggregatorConfig, state_dir: Path) -> None:
    """Serve a fleet until cancelled."""
    authority = load_authority(state_dir)
    location = store_of(state_dir, config.database)
    _allow_many_connections()
    for port in config.ports:
        _check_free(config.listen_address(port))
    async with _core(state_dir, location, config, authority.secret) as (store, sessions, scheduler):
        await policy.apply(store, None, config.fleet_level, Act(datetime.now(UTC)))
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
            _bind_privately(local, state_dir / state.ADMIN_SOCKET)
        except RuntimeError as error:
            raise CannotMeasure(f"cannot listen: {error}") from None
        async with _serving(fleet, door, local):
            log.info("aggregator ready", address=config.address, join_port=config.ports[1], state_dir=str(state_dir))
            await run_together(
                scheduler.run(),
                directory.announce_expiries(),
                web.run(config, store, admin.nodes),
                _keep_up(store, config),
                _show_health(store, health),
                report_to_systemd(),
            )


async def run_private(path: Path, state_dir: Path) -> None:
    """Serve `ctxcert certify` until cancelled. The socket trusts all comers, so its folder must be private."""
    if is_initialised(state_dir):
        raise ConfigError(f"{state_dir} belongs to a fleet's aggregator; pass another --state-dir")
    async with _core(state_dir, state_dir / STORE_FILE, Rules(), keys.NO_SECRET) as (store, sessions, scheduler):
        await jobs.drop_attended(store)
        server = grpc.aio.server()
        add_AgentServiceServicer_to_server(Agents(store, sessions, scheduler), server)
        add_ControlServiceServicer_to_server(Control(store, sessions, scheduler), server)
        server.add_insecure_port(f"unix:{path}")
        async with _serving(server):
            await scheduler.run()


@contextlib.asynccontextmanager
async def _core(
    state_dir: Path, location: Path | str, rules: Rules, secret: bytes
) -> AsyncIterator[tuple[Store, Sessions, Scheduler]]:
    with state.own(state_dir):
        async with Store(location) as store:
            if isinstance(location, str) and not await policy.profiles(store):
                raise ConfigError("the database holds no fleet; check its URL, or restore a backup into it")
            await keys.prepare(store, secret, Act(datetime.now(UTC)))
            sessions = Sessions()
            yield store, sessions, Scheduler(store, sessions, rules, secret)


@contextlib.asynccontextmanager
async def _serving(*servers: grpc.aio.Server) -> AsyncIterator[None]:
    try:
        for server in servers:
            await server.start()
        yield
    finally:
        await asyncio.gather(*(server.stop(grace=0.2) for server in servers))


def _allow_many_connections() -> None:
    """Each agent holds one, and a service starts with a limit of 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES)), hard)
        )


def _check_free(address: str) -> None:
    """gRPC says only that binding failed."""
    host, port = split_address(address)
    both = host == "::" and socket.has_dualstack_ipv6()
    host = "" if host == "::" else host
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family, dualstack_ipv6=both).close()
    except OSError as error:
        in_use = "address in use; is an aggregator running already?"
        cause = in_use if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise CannotMeasure(f"cannot listen on {address}: {cause}") from None


def _bind_privately(server: grpc.aio.Server, path: Path) -> None:
    if len(os.fsencode(path.absolute())) > state.LONGEST_SOCKET_PATH:
        raise ConfigError(f"the path {path} is too long for a socket; pass a shorter --state-dir")
    before = os.umask(0o077)
    try:
        server.add_insecure_port(f"unix:{path.absolute()}")
    finally:
        os.umask(before)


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
