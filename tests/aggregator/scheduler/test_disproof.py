"""No record outlives the evidence against it, and no job troubles a host for ever."""

import pytest

from ctxcert.errors import ExpectedError
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.policy.file import load_policy
from tests.support.command import write_policy
from tests.support.fleet_in_process import Aggregator, samples_for, until

A_USER = pb.Error(kind=pb.ERROR_KIND_BUSY, message="a user came")


@pytest.fixture
async def served(tmp_path, new_database):
    """An aggregator, and an agent whose one cell has a valid record."""
    aggregator = Aggregator(tmp_path, database=new_database())
    await aggregator.start()
    agent = await aggregator.agent(check_interval_s=60)
    await agent.finish()
    assert len(await aggregator.valid()) == 1
    yield aggregator, agent
    await aggregator.close()


async def deliver(agent, run, samples, **end):
    assert [await agent.send(sample) for sample in samples] == [""] * len(samples)
    await agent.end(RunEnd(run_id=run.id, sample_count=len(samples), **end))


async def until_stale(aggregator, sequence=1):
    async def reason():
        return aggregator.rows(f"SELECT status_reason FROM records WHERE sequence = {sequence}")[0][0]

    return await until(reason)


async def test_a_run_that_gave_way_to_a_user_still_disproves_a_claim(served):
    aggregator, agent = served
    await aggregator.admin.Recertify(admin_pb.RecertifyRequest())

    run = await agent.lease()
    load, cold = samples_for(run, per_token_ms=100_000)[:2]
    await deliver(agent, run, [load, cold], error=A_USER)  # the warm turns are still to come, so no record follows

    assert "a new run failed: at 1k, answers were written too slowly (gate decode)" in await until_stale(aggregator)


async def test_a_clamp_under_one_profile_ends_the_records_of_the_others(served):
    aggregator, agent = served
    profiles = [load_policy(write_policy(aggregator.folder, {"output_tokens": cap}))["test"] for cap in (16, 24)]
    profiles[1].name = "other"
    await aggregator.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=profiles))

    run = await agent.lease()
    samples = samples_for(run)
    samples[0].window_tokens = 512
    await deliver(agent, run, samples)

    assert "(gate clamp)" in await until_stale(aggregator)
    assert (await agent.lease()).workload.output_tokens == 16  # measured afresh, not issued again


async def test_a_cell_that_could_not_be_read_is_measured_again_when_it_is_back(served):
    aggregator, agent = served
    cells = agent.cells
    agent.cells = []
    await agent.report(problems=[pb.Error(kind=pb.ERROR_KIND_SETUP, message="unreadable")])

    agent.cells = cells
    await agent.report()

    assert await agent.lease()
    assert not await aggregator.valid()


async def test_turns_that_users_disturbed_are_no_progress(served):
    aggregator, agent = served
    await agent.connect(check_interval_s=0.05)  # before there is work, so that no lease goes to the old stream
    await aggregator.admin.Recertify(admin_pb.RecertifyRequest())
    since = []
    for _ in range(2):
        run = await agent.lease()
        load, cold = samples_for(run)[:2]
        cold.disturbance = "another client"
        await deliver(agent, run, [load, cold], error=A_USER)
        since += aggregator.rows("SELECT deferred_since_ms FROM jobs")

    assert since[0] == since[1] != (None,)


async def test_a_job_that_keeps_taking_its_agent_down_backs_off(served):
    aggregator, agent = served
    await aggregator.admin.Recertify(admin_pb.RecertifyRequest(now=True))

    for _ in range(5):
        run = await agent.lease()
        await deliver(agent, run, samples_for(run)[:1], cut_short=True, agent_died=True)

    await aggregator.waiting("went down in each of the last 5 runs")
    assert "failing" in [flag.code for flag in (await aggregator.node()).flags]


async def test_now_does_not_outlast_a_failed_try(served):
    aggregator, agent = served
    await aggregator.admin.Recertify(admin_pb.RecertifyRequest(now=True))

    await deliver(agent, await agent.lease(), [], error=pb.Error(kind=pb.ERROR_KIND_SETUP, message="no contenox"))

    await aggregator.waiting("no contenox")
    assert aggregator.rows("SELECT failures, ignores_windows FROM jobs") == [(1, 0)]


async def test_a_removed_node_cannot_come_back_on_an_older_token(served):
    aggregator, _ = served
    token = await aggregator.token(uses=40)
    await aggregator.join("b", token)
    await aggregator.set_state("b", admin_pb.NODE_STATE_REMOVED)

    with pytest.raises(ExpectedError, match="removed after this token was made"):
        await aggregator.join("b", token)
    assert (await aggregator.join("b")).name == "b"
