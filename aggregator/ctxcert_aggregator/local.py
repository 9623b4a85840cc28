"""The aggregator inside `ctxcert certify`: one attended job, and no fleet."""

from datetime import UTC, datetime
from pathlib import Path

import grpc

from ctxcert.errors import ConfigError
from ctxcert.rpc.options import call_limits
from ctxcert.system import state
from ctxcert.v1.agent_service_pb2_grpc import add_AgentServiceServicer_to_server
from ctxcert.v1.control_service_pb2_grpc import add_ControlServiceServicer_to_server
from ctxcert_aggregator.admin.file_names import is_initialised
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.rpc.agents import Agents
from ctxcert_aggregator.rpc.control import Control
from ctxcert_aggregator.rpc.listening import serving
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import jobs, keys, policy, upgrades
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.db.schema import STORE_FILE


async def run(socket_path: Path, state_dir: Path) -> None:
    """Serve until cancelled. The socket trusts every caller, so its folder must be private."""
    owned_by_a_fleet = ConfigError(f"{state_dir} belongs to a fleet's aggregator; pass another --state-dir")
    if is_initialised(state_dir):  # the fleet's store may be in PostgreSQL, so do not create one here
        raise owned_by_a_fleet
    with state.own(state_dir):
        async with Store(state_dir / STORE_FILE) as store:
            if await policy.profiles(store):
                raise owned_by_a_fleet
            await keys.prepare(store, keys.NO_SECRET, Act(datetime.now(UTC)))
            await jobs.drop_attended(store)
            await upgrades.take_over(store, datetime.now(UTC))
            await upgrades.review(store, datetime.now(UTC))
            sessions = Sessions()
            scheduler = Scheduler(store, sessions, Rules(), keys.NO_SECRET)
            server = grpc.aio.server(options=call_limits())
            add_AgentServiceServicer_to_server(Agents(store, sessions, scheduler), server)
            add_ControlServiceServicer_to_server(Control(store, sessions, scheduler), server)
            server.add_insecure_port(f"unix:{socket_path}")
            async with serving(server):
                await scheduler.run()
