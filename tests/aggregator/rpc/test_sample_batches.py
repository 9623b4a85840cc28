"""In a large fleet, samples wait to share a transaction. Each is still acknowledged in order, and only once stored."""

import grpc
import pytest

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.rpc import sample_batches
from ctxcert_aggregator.scheduler import sessions
from ctxcert_aggregator.store import deliveries
from ctxcert_aggregator.store.db.core import StoreFailed
from tests.support.fleet_in_process import samples_for


@pytest.fixture
def batches(monkeypatch):
    """Make any fleet a large one whose samples wait for an hour, and return the size of each batch that is stored."""
    sizes = []
    add_samples = deliveries.add_samples

    async def counted(store, delivered):
        sizes.append(len(delivered))
        return await add_samples(store, delivered)

    monkeypatch.setattr(sessions, "_FEW_AGENTS", 0)
    monkeypatch.setattr(sample_batches, "_GATHER_S", 3600)
    monkeypatch.setattr(deliveries, "add_samples", counted)
    return sizes


async def write(agent, samples):
    for sample in samples:
        await agent.stream.write(AgentMessage(sample=sample))


async def test_a_runs_end_waits_for_nobody_and_its_samples_share_a_transaction(aggregator, batches):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    first, second, third, _, fifth = samples_for(run)[:5]

    await write(agent, [first, second, second, fifth, third])
    await agent.stream.write(AgentMessage(run_end=RunEnd(run_id=run.id, sample_count=3, cut_short=True)))
    acks = [await agent.read("ack") for _ in range(6)]

    assert [ack.index for ack in acks if ack.HasField("index")] == [0, 1, 1, 4, 2]
    assert [ack.refusal for ack in acks] == ["", "", "", f"sample 2 of run {run.id} is missing", "", ""]
    assert batches == [5]
    assert fleet.rows("SELECT position FROM samples ORDER BY position") == [(0,), (1,), (2,)]


async def test_a_lone_sample_is_stored_and_acknowledged_after_its_wait(aggregator, batches, monkeypatch):
    monkeypatch.setattr(sample_batches, "_GATHER_S", 0.01)
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()

    assert await agent.send(samples_for(run)[0]) == ""
    assert fleet.rows("SELECT run_id FROM samples") == [(run.id,)]


async def test_a_backlog_is_stored_in_small_parts_without_a_wait(aggregator, batches):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()

    await write(agent, samples_for(run)[:1] * 24)

    assert [(await agent.read("ack")).refusal for _ in range(16)] == [""] * 16
    assert max(batches) < 10


async def test_a_failed_write_ends_the_stream_before_a_later_sample_is_refused(aggregator, batches, monkeypatch):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    add_samples = deliveries.add_samples

    async def loses_the_first(store, delivered):
        return [StoreFailed("the disk is full"), *await add_samples(store, delivered[1:])]

    monkeypatch.setattr(deliveries, "add_samples", loses_the_first)

    await write(agent, samples_for(run)[:3])
    await agent.stream.write(AgentMessage(run_end=RunEnd(run_id=run.id, sample_count=3)))

    with pytest.raises(grpc.aio.AioRpcError, match="the disk is full"):
        await agent.read("ack")
    assert fleet.rows("SELECT ending FROM runs") == [(None,)]
    assert fleet.rows("SELECT position FROM samples") == []
