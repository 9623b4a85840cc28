"""One machine as a fleet of one: an aggregator and an agent, over real gRPC on a private socket."""

import asyncio
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import grpc

from ctxcert.errors import CannotMeasure
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress
from ctxcert.v1.control_service_pb2_grpc import ControlServiceStub
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent import local as local_agent
from ctxcert_agent.target import Target
from ctxcert_aggregator import local as local_aggregator

_SOCKET_POLL_S = 0.005
# A socket's path has about 100 bytes at most, and gRPC reads it as a URL.
_FIT_FOR_A_SOCKET = re.compile(r"[A-Za-z0-9_./-]{1,75}")


async def certify(
    target: Target, request: CertifyRequest, state_dir: Path, on_progress: Callable[[Progress], None]
) -> Record:
    """Run an aggregator and an agent in this process until the record is issued, or one of them fails."""
    with tempfile.TemporaryDirectory(prefix="ctxcert-", dir=_place_for_socket()) as folder:
        socket = Path(folder) / "socket"
        address = f"unix:{socket}"
        aggregator = asyncio.create_task(local_aggregator.run(socket, state_dir))
        tasks: list[asyncio.Task[Record | None]] = [aggregator]
        try:
            while not socket.exists() and not aggregator.done():
                await asyncio.sleep(_SOCKET_POLL_S)
            if not aggregator.done():
                tasks.append(asyncio.create_task(local_agent.run(request.node, target, address, state_dir)))
                tasks.append(asyncio.create_task(_follow(address, request, on_progress)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended = [task for task in tasks if task.done()]
            record = ended[0].result()  # in the order of starting, since a service's error explains the client's
        finally:
            for task in reversed(tasks):  # the agent's children end before the store closes
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
    if record is None:
        raise CannotMeasure("the agent stopped before the record was issued")
    return record


def _place_for_socket() -> str:
    usual = tempfile.gettempdir()
    return usual if _FIT_FOR_A_SOCKET.fullmatch(usual) else "/tmp"


async def _follow(address: str, request: CertifyRequest, on_progress: Callable[[Progress], None]) -> Record | None:
    """Ask for a certification, pass its progress on, and return its record."""
    try:
        async with grpc.aio.insecure_channel(address) as channel:
            async for progress in ControlServiceStub(channel).Certify(request, wait_for_ready=True):
                on_progress(progress)
                if progress.HasField("record"):
                    return progress.record
    except grpc.aio.AioRpcError as error:
        raise CannotMeasure(error.details() or "") from None
    return None
