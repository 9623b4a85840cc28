"""What is measured when."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_SUPERSEDED, STATUS_VALID
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, RunEnd
from ctxcert_aggregator.store import jobs, listings, queue
from ctxcert_aggregator.store.db.core import Store
from tests.aggregator.scheduler.steps import certified, recertify, record_of
from tests.support.fleet_in_process import cell, samples_for


def window(start_h, end_h, **more):
    start, end = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (start_h, end_h))
    return {"start": start, "end": end, "timezone": "UTC"} | more


@pytest.mark.long
async def test_every_model_gets_a_quick_pass_before_any_gets_a_full_one(aggregator):
    fleet = await aggregator(level="full")

    runs = await (await fleet.agent(cells=[cell("x"), cell("y")])).finish()

    first_full = next(index for index, run in enumerate(runs) if run.stage == STAGE_CONFIRM)
    assert len({run.cell_id for run in runs[:first_full]}) == 2
    issued = [await record_of(fleet, sequence) for sequence in (1, 2, 3, 4)]
    assert [(each.record.level, each.status) for each in issued] == (
        [(LEVEL_QUICK, STATUS_SUPERSEDED)] * 2 + [(LEVEL_FULL, STATUS_VALID)] * 2
    )
    assert issued[3].record.tiers[0].warm.hits == 65


async def test_recertify_picks_cells_estimates_the_time_and_flags_a_slower_node(aggregator):
    fleet, _ = await certified(aggregator)
    slow = await fleet.agent("b", labels={"rack": "2"})
    await slow.finish()

    dry = await recertify(fleet, dry_run=True)
    assert (len(dry.cells), dry.estimate_s) == (2, round(dry.cells[0].estimate_s))
    assert dry.estimate_s > 2
    assert not (await fleet.node("b")).jobs
    with pytest.raises(grpc.aio.AioRpcError, match="no cell matches"):
        await recertify(fleet, selector={"models": ["other*"]})
    assert [each.node for each in (await recertify(fleet, selector={"labels": {"rack": "2"}})).cells] == ["b"]
    assert len(await fleet.valid()) == 2
    slow.per_token_ms = 20
    await slow.finish()

    assert [flag.code for flag in (await fleet.node("b")).flags] == ["slower_than_peers", "slower_than_before"]
    assert not (await fleet.node("a")).flags


async def test_a_claim_that_a_new_run_has_disproved_does_not_wait_for_the_end_of_the_ladder(aggregator):
    fleet = await aggregator()
    await fleet.apply({"tiers": [1024, 2048]})
    agent = await fleet.agent()
    await agent.finish()
    await recertify(fleet)
    run = await agent.lease()

    for sample in (samples := samples_for(run)):
        sample.first_output_ms = 40_000 if sample.kind == pb.TURN_KIND_WARM else 100
        await agent.send(sample)
    await agent.end(RunEnd(run_id=run.id, sample_count=len(samples)))
    await agent.lease()  # the cold climb goes on

    reason = (await fleet.certificates())[0].status_reason
    assert "a new run failed: at 1k, answers started too late (gate first_output)" in reason


async def test_a_cell_that_keeps_going_stale_backs_off(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()

    for _ in range(4):
        await agent.finish()
        await agent.report(check=pb.Sample(window_tokens=512))

    await fleet.waiting("gone stale 4 times in a day")


async def test_the_fleet_cap_holds_and_a_stale_cell_goes_first(aggregator):
    fleet, old = await certified(aggregator, max_runs=1)
    holder = await fleet.agent("holder")
    run = await holder.lease()
    await fleet.agent("new")
    old.cells = [cell(backend_version="b2")]
    await old.report()
    for name in ("new", "a"):
        await fleet.waiting("the fleet is at max_runs (1)", name)

    await holder.carry_out(run)

    assert (await old.lease()).cell_id == old.cells[0].id
    assert fleet.rows("SELECT node FROM runs WHERE ending IS NULL") == [("a",)]


async def test_windows_hold_runs_back_and_limit_them(aggregator):
    fleet = await aggregator(windows=[window(2, 3, labels={"site": "shut"}), window(-1, 1, labels={"site": "open"})])
    shut = await fleet.agent("shut", labels={"site": "shut"})
    in_window = await fleet.agent(labels={"site": "open"})
    await fleet.agent("mistyped", labels={"site": "Open"})

    assert 3500 < (await in_window.read("lease")).stop_after_s <= 3600
    await fleet.waiting("the next maintenance window opens at", "shut")
    await fleet.waiting("no maintenance window covers the node", "mistyped")
    await recertify(fleet, selector={"nodes": ["sh*"]}, now=True)
    assert not (await shut.read("lease")).HasField("stop_after_s")


async def test_making_way_for_users_is_never_held_against_a_cell(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()

    for ending in [{"error": pb.Error(kind=pb.ERROR_KIND_BUSY, message="in use")}, {"cut_short": True}] * 4:
        run = await agent.lease()
        await agent.send(samples_for(run)[0])
        await agent.end(RunEnd(run_id=run.id, sample_count=1, **ending))
    await agent.finish()

    assert [(each.sequence, each.provisional_context) for each in await fleet.valid()] == [(1, 1024)]


async def test_a_cell_that_cannot_be_measured_backs_off_and_gets_no_record(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()

    await agent.end(RunEnd(run_id=(await agent.lease()).id, error={"kind": pb.ERROR_KIND_SETUP, "message": "broken"}))

    await fleet.waiting("UTC: broken")
    assert [flag.code for flag in (await fleet.node()).flags] == ["failing"]
    assert not await fleet.certificates()


async def test_pausing_stops_the_run_and_resuming_goes_on_from_its_samples(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    for sample in samples_for(run)[:2]:
        await agent.send(sample)

    await fleet.set_state("a", admin_pb.NODE_STATE_PAUSED)
    assert await agent.read("stop_run_id") == run.id
    await agent.end(RunEnd(run_id=run.id, sample_count=2, cut_short=True))
    await fleet.waiting("the node is paused")
    await fleet.set_state("a", admin_pb.NODE_STATE_ACTIVE)

    assert pb.TURN_KIND_COLD not in {step.kind for later in await agent.finish() for step in later.steps}


async def test_renewal_comes_at_half_life_and_an_expired_record_gives_no_figure(aggregator):
    fleet, _ = await certified(aggregator)
    await fleet.close()
    day = {days: datetime.now(UTC) + timedelta(days=days) for days in (14, 16, 31)}

    async with Store(fleet.location) as store:
        causes = []
        for now in (day[14], day[16]):
            await jobs.queue_due(store, LEVEL_QUICK, now)
            causes.append([job.cause for job in (await queue.read_queue(store, now)).jobs])
        [expired] = await listings.certificates(store, admin_pb.ListCertificatesRequest(), day[31])

    assert causes == [[], ["renewal"]]
    assert (expired.status, expired.provisional_context) == (STATUS_EXPIRED, 0)
