"""What is measured when, and when a certificate stops being valid."""

import io
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from ctxcert.errors import ConfigError
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED, STATUS_VALID
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, RunEnd
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.store import jobs, listings, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from tests.support.fleet_in_process import cell, samples_for, until

GIB = 2**30


def window(start_h, end_h, **more):
    start, end = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (start_h, end_h))
    return {"start": start, "end": end, "timezone": "UTC"} | more


async def certified(aggregator, cells=None, **config):
    fleet = await aggregator(**config)
    agent = await fleet.agent(cells=cells)
    await agent.finish()
    return fleet, agent


async def record_of(fleet, sequence):
    return (await fleet.admin.GetCertificate(admin_pb.GetCertificateRequest(sequence=sequence))).certificate


async def recertify(fleet, **request):
    return await fleet.admin.Recertify(admin_pb.RecertifyRequest(**request))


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


async def test_a_changed_cell_is_stale_by_the_same_report_and_is_measured_again(aggregator):
    fleet, agent = await certified(aggregator)
    agent.cells = [cell(backend_version="b2")]

    await agent.report()

    [stale] = await fleet.certificates()
    assert (stale.status, stale.provisional_context) == (STATUS_STALE, 0)
    assert stale.status_reason == "the cell changed: backend_version"
    await agent.finish()
    assert [(each.sequence, each.cell_id) for each in await fleet.certificates()] == [(2, agent.cells[0].id)]
    assert [entry.action for entry in await fleet.audit()][-3:] == [
        "certificate.issue",
        "certificate.stale",
        "certificate.issue",
    ]


@pytest.mark.parametrize(("kind", "status"), [("UNREACHABLE", STATUS_VALID), ("SETUP", STATUS_STALE)])
async def test_a_backend_that_is_down_has_not_changed_but_one_that_cannot_be_read_may_have(aggregator, kind, status):
    fleet, agent = await certified(aggregator)
    agent.cells = []

    await agent.report(problems=[pb.Error(kind=f"ERROR_KIND_{kind}", message="trouble")])

    assert [each.status for each in await fleet.certificates()] == [status]
    assert "trouble" in str((await fleet.node()).flags)


async def test_a_backend_that_claims_the_gpu_while_the_driver_shows_it_empty_goes_stale(aggregator):
    fleet, agent = await certified(aggregator, [cell(backend="ollama", device_kind="gpu", offload="full")])
    claim = {"accelerator_share": 1, "accelerator_bytes": 7 * GIB}
    for healthy in ({"placement": claim, "reading": {"backend_memory_bytes": 7 * GIB}}, {"reading": {}}):
        await agent.report(check=pb.Sample(**healthy))
        assert await fleet.valid()

    await agent.report(check=pb.Sample(placement=claim, reading={"backend_memory_bytes": 169 * 2**20}))

    [stale] = await fleet.certificates()
    assert "a check between runs failed: The driver shows 169.0 MiB" in stale.status_reason
    await agent.finish()
    old, new = [set((await record_of(fleet, number)).record.provenance.sample_ids) for number in (1, 2)]
    assert not old & new


async def test_a_revoked_certificate_never_comes_back_on_its_old_evidence(aggregator):
    fleet, agent = await certified(aggregator)

    revoked = await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="a fan failed"))
    await fleet.apply({"decode_ms_per_token": 3000})

    assert (revoked.status, revoked.status_reason, revoked.provisional_context) == (STATUS_REVOKED, "a fan failed", 0)
    assert not await fleet.valid()
    assert await agent.finish()
    with pytest.raises(grpc.aio.AioRpcError, match="has been replaced by 2"):
        await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="again"))


async def test_a_policy_is_previewed_and_applied_on_stored_evidence(aggregator):
    fleet, agent = await certified(aggregator)
    await agent.hang_up()
    tight, wide = {"warm.first_output_ms": 50}, {"tiers": [1024, 2048]}

    [lower], [open_question] = await fleet.apply(tight, dry_run=True), await fleet.apply(wide, dry_run=True)
    dropped, added = await fleet.apply(name="other", dry_run=True)

    assert (lower.before_context, lower.after_context, lower.HasField("after_context")) == (1024, 0, True)
    assert not open_question.HasField("after_context")
    assert (dropped.dropped, added.after_context) == (True, 1024)
    assert not await fleet.apply()
    assert [each.sequence for each in await fleet.valid()] == [1]
    await fleet.apply(tight)
    assert [(each.sequence, each.provisional_context) for each in await fleet.valid()] == [(2, 0)]
    await fleet.apply(wide)
    assert not await fleet.valid()
    await agent.connect()
    assert {run.tier_tokens for run in await agent.finish()} == {2048}
    assert (await fleet.valid())[0].expires_at == (await record_of(fleet, 1)).expires_at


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

    assert "a new run failed: 1k first_output" in (await fleet.certificates())[0].status_reason


async def test_a_new_policy_does_not_fall_back_on_samples_that_later_ones_may_contradict(aggregator):
    fleet, agent = await certified(aggregator)
    await recertify(fleet)
    await agent.carry_out()

    [change] = await fleet.apply({"decode_ms_per_token": 3000}, dry_run=True)

    assert not change.HasField("after_context")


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
    shut, in_window = await fleet.agent("shut", labels={"site": "shut"}), await fleet.agent(labels={"site": "open"})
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


async def test_renewal_comes_at_half_life_and_an_expired_record_gives_no_figure(aggregator):
    fleet, _ = await certified(aggregator)
    await fleet.close()
    day = {days: datetime.now(UTC) + timedelta(days=days) for days in (14, 16, 31)}

    async with Store(fleet.location) as store:
        causes = []
        for now in (day[14], day[16]):
            await jobs.queue_due(store, LEVEL_QUICK, now)
            causes.append([job.cause for job in (await jobs.read_queue(store, now)).jobs])
        [expired] = await listings.certificates(store, admin_pb.ListCertificatesRequest(), day[31])

    assert causes == [[], ["renewal"]]
    assert (expired.status, expired.provisional_context) == (STATUS_EXPIRED, 0)


async def test_retention_spares_the_evidence_of_a_current_certificate(aggregator):
    fleet, agent = await certified(aggregator)
    await recertify(fleet)
    await agent.finish()
    current = (await record_of(fleet, 2)).record.provenance.sample_ids
    await fleet.close()

    async with Store(fleet.location) as store:
        assert await upkeep.prune(store, timedelta(days=1), datetime.now(UTC)) == 0
        assert await upkeep.prune(store, timedelta(days=1), datetime.now(UTC) + timedelta(days=2)) == 1

    assert {f"{run}/{index}" for run, index in fleet.rows("SELECT run_id, position FROM samples")} == set(current)
    assert fleet.rows("SELECT count(*) FROM records") == [(2,)]


async def test_a_restored_backup_forgets_no_revocation_and_reuses_no_number(aggregator, new_database):
    fleet, agent = await certified(aggregator)
    act, archive, token = Act(datetime.now(UTC)), fleet.folder / "backup.tar.gz", await fleet.token()
    state_dir.back_up(fleet.state, archive, act, fleet.config.database)
    await fleet.join("late", token)
    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="wrong"))
    await agent.finish()
    await recertify(fleet)
    unknown_run = await agent.lease()
    await fleet.close()
    whole = archive.read_bytes()

    with pytest.raises(ConfigError, match="holds an aggregator already"):
        await state_dir.restore(fleet.state, io.BytesIO(whole), act)
    fleet.state = fleet.folder / "restored"
    for damaged in (whole[:-20], whole[:-8] + bytes(8), b"text"):
        with pytest.raises(ConfigError, match="not a whole backup"):
            await state_dir.restore(fleet.state, io.BytesIO(damaged), act)
    fleet.config = fleet.config.model_copy(update={"database": new_database()})
    await state_dir.restore(fleet.state, io.BytesIO(whole), act, fleet.config.database)
    await fleet.start()

    assert not await fleet.valid()
    with pytest.raises(ConfigError, match="unknown or was revoked"):
        await fleet.join("thief", token)
    await agent.connect(spooled_run_id=unknown_run.id)
    assert "never assigned" in await agent.send(samples_for(unknown_run)[0])
    await agent.finish()
    assert (await fleet.valid())[0].sequence > 2
    assert archive.stat().st_mode & 0o077 == 0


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
