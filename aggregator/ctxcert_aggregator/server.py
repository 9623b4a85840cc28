"""The aggregator's process: one store behind the gRPC services."""

import asyncio
import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import grpc

from ctxcert.config import Section
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.v1.agent_service_pb2_grpc import add_AgentServiceServicer_to_server
from ctxcert.v1.control_service_pb2_grpc import add_ControlServiceServicer_to_server
from ctxcert_aggregator.nodes import Nodes
from ctxcert_aggregator.services.agents import Agents
from ctxcert_aggregator.services.control import Control
from ctxcert_aggregator.store.store import Store


class AggregatorConfig(Section):
    socket: Path  # whoever can open it is trusted, so it belongs in a private folder
    state_dir: Path


async def run(config: AggregatorConfig) -> None:
    """Serve until cancelled."""
    with _own(config.state_dir):
        async with Store(config.state_dir / "ctxcert.db") as store:
            nodes = Nodes()
            server = grpc.aio.server()
            add_AgentServiceServicer_to_server(Agents(store, nodes), server)
            add_ControlServiceServicer_to_server(Control(store, nodes), server)
            server.add_insecure_port(f"unix:{config.socket}")
            await server.start()
            try:
                await asyncio.Event().wait()
            finally:
                await server.stop(grace=1)


@contextlib.contextmanager
def _own(state_dir: Path) -> Iterator[None]:
    """Two at once would migrate the same store, and spoil each other's timings."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (state_dir / "lock").open("w")
    except OSError as error:
        raise ConfigError(f"cannot use the state directory {state_dir}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotMeasure(f"another ctxcert is using {state_dir}; wait for it to finish") from None
        yield
