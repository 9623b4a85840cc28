"""What becomes of the samples that agents deliver."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest

from ctxcert.v1.run_pb2 import RunEnd
from tests.aggregator.scheduler.steps import record_of
from tests.support.fleet_in_process import samples_for, until


async def test_a_run_survives_a_restart_and_what_is_sent_twice_counts_once(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    for sample in samples_for(run)[:3]:
        await agent.send(sample)
    await fleet.close()
    await fleet.start()

    await agent.connect(spooled_run_id=run.id)
    await agent.carry_out(run)
    await agent.carry_out(run)
    await agent.finish()

    tier = (await record_of(fleet, 1)).record.tiers[0]
    assert (tier.cold.hits, tier.warm.hits) == (1, 3)


async def test_a_run_that_its_agent_has_lost_is_no_evidence(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    lost = await agent.lease()
    *delivered, late = samples_for(lost)
    for sample in delivered:
        await agent.send(sample)

    await agent.connect()
    await agent.finish()

    assert "has ended" in await agent.send(late)
    assert not any(each.startswith(lost.id) for each in (await record_of(fleet, 1)).record.provenance.sample_ids)


@pytest.mark.parametrize("days", [-400, 400])
async def test_a_wrong_clock_is_flagged_and_moves_no_expiry(aggregator, days):
    fleet = await aggregator()
    agent = await fleet.agent()
    wrong = datetime.now(UTC) + timedelta(days=days)
    await agent.report(sent_at=wrong)
    run = await agent.lease()
    for sample in (samples := samples_for(run)):
        sample.started_at.FromDatetime(wrong)
        await agent.send(sample)
    await agent.end(RunEnd(run_id=run.id, sample_count=len(samples)))
    await agent.finish()

    record = (await record_of(fleet, 1)).record
    assert abs(record.expires_at.ToDatetime(UTC) - datetime.now(UTC) - timedelta(days=30)) < timedelta(hours=1)
    assert record.provenance.measured_until.ToDatetime(UTC) <= datetime.now(UTC)
    assert [flag.code for flag in (await fleet.node()).flags] == ["clock"]


async def test_a_sample_that_could_not_be_committed_is_not_acknowledged(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    fleet.rows("ALTER TABLE samples RENAME COLUMN sample TO broken")

    with pytest.raises(grpc.aio.AioRpcError, match=r"failed: .*sample"):
        await agent.send(samples_for(run)[0])

    fleet.rows("ALTER TABLE samples RENAME COLUMN broken TO sample")
    await agent.connect(spooled_run_id=run.id)
    await agent.carry_out(run)
    await agent.finish()
    assert await until(fleet.valid)
