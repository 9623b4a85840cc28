"""The agent's main loop: report the cells, then carry out one run at a time."""

import asyncio
import tempfile
from pathlib import Path

import grpc
import structlog

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.facts import changed_facts
from ctxcert.v1.agent_service_pb2 import AgentMessage, Inventory
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceStub
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_CELL_CHANGED, ERROR_KIND_SETUP, Error, Sample
from ctxcert_agent.assignment import Assignment
from ctxcert_agent.config import AgentConfig
from ctxcert_agent.failure import Failure
from ctxcert_agent.inventory import Found, find_cell
from ctxcert_agent.supervisor import OnSample, supervise

log = structlog.get_logger()


async def run(config: AgentConfig) -> None:
    """Serve until cancelled, or until the aggregator hangs up."""
    inventory, cells = Inventory(node=config.node), {}
    for target in config.targets:
        try:
            found = await find_cell(target, _cache_dir(config))
        except Failure as failure:
            inventory.problems.append(failure.as_error())
        else:
            inventory.cells.append(found.cell)
            cells[found.cell.id] = found

    try:
        await _work(config, inventory, cells)
    except* grpc.aio.AioRpcError as refusals:
        refusal = refusals.exceptions[0]
        assert isinstance(refusal, grpc.aio.AioRpcError)
        raise CannotMeasure(f"the aggregator hung up: {refusal.details()}") from None


async def _work(config: AgentConfig, inventory: Inventory, cells: dict[str, Found]) -> None:
    async with grpc.aio.insecure_channel(config.aggregator) as channel, asyncio.TaskGroup() as tasks:
        stream = AgentServiceStub(channel).Work(wait_for_ready=True)
        stops: dict[str, asyncio.Event] = {}
        device = asyncio.Lock()

        async def send_sample(sample: Sample) -> None:
            await stream.write(AgentMessage(sample=sample))

        async def carry_out(assigned: Run) -> None:
            async with device:
                log.info("run started", run=assigned.id, tier_tokens=assigned.tier_tokens)
                end = await _measure(config, cells, assigned, send_sample, stops[assigned.id])
                del stops[assigned.id]
                await stream.write(AgentMessage(run_end=end))

        await stream.write(AgentMessage(inventory=inventory))
        async for message in stream:
            if message.HasField("run"):
                stops[message.run.id] = asyncio.Event()
                tasks.create_task(carry_out(message.run))
            elif message.stop_run_id in stops:
                stops[message.stop_run_id].set()


async def _measure(
    config: AgentConfig, cells: dict[str, Found], assigned: Run, on_sample: OnSample, stop: asyncio.Event
) -> RunEnd:
    found = cells.get(assigned.cell_id)
    if found is None:
        return RunEnd(run_id=assigned.id, error=Error(kind=ERROR_KIND_SETUP, message="this node has no such cell"))
    # Not under the state directory: contenox adopts settings from the folders above its own, such as a home.
    with tempfile.TemporaryDirectory(prefix="ctxcert-") as scratch:
        assignment = Assignment(assigned, found.cell, found.target, found.pids, _cache_dir(config), Path(scratch))
        end = await supervise(assignment, on_sample, stop)
    try:
        now = await find_cell(found.target, _cache_dir(config))
    except Failure:
        return end  # gone is not changed
    except ConfigError as error:
        change = str(error)
    else:
        if now.cell.id == found.cell.id:
            cells[now.cell.id] = now  # a restart gives it other processes
            return end
        change = ", ".join(changed_facts(found.cell, now.cell))
    message = f"the cell changed during the measurement: {change}"
    return RunEnd(run_id=assigned.id, error=Error(kind=ERROR_KIND_CELL_CHANGED, message=message))


def _cache_dir(config: AgentConfig) -> Path:
    return config.state_dir / "cache"
