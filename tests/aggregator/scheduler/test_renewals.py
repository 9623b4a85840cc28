"""Renewals, identical nodes and stored samples, through the scheduler, the store and gRPC."""

import copy
import io
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.curves import MACHINES
from benchmarks.noisy import Noise, NoisyCell
from ctxcert import facts
from ctxcert.tiers import METHOD
from ctxcert.trust import signing
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED, STATUS_VALID
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.run_pb2 import STAGE_SCREEN, RunEnd
from ctxcert_agent.worker.abilities import ABILITIES
from ctxcert_aggregator.admin import bundles, state_dir
from ctxcert_aggregator.judge.samples.probes import PROBE_KINDS
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_aggregator.store import keys, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from tests.aggregator.scheduler.steps import certified, recertify, record_of
from tests.support.command import WITH_QUALITY, write_policy
from tests.support.fleet_in_process import ScriptedAgent, until
from tests.support.simulator import known_cell
from tests.support.unsteady import RESTARTED, fail

POLICY = WITH_QUALITY | {"least_load_s": 20, "output_tokens": 64}
TWO_TIERS = POLICY | {"tiers": [1024, 2048]}
SOUND = Noise(jitter=0.005, usual_recall=1)
FORGETFUL = Noise(jitter=0.005, usual_recall=1, recall=dict.fromkeys(PROBE_KINDS, 0))  # at the top tier
DAY_MS = 86_400_000


class NoisyAgent(ScriptedAgent):
    """An agent of today, on a cell that can be certified."""

    noise = SOUND
    deaths = 0  # the backend goes away in so many of the next warm turns at the top tier

    async def carry_out(self, run=None):
        run = run or await self.lease()
        profile = Profile.FromString(self.aggregator.rows("SELECT profile FROM profiles")[0][0])
        end = RunEnd(run_id=run.id)
        for sample in NoisyCell(MACHINES[3], profile, self.noise, run.id).carry_out(run):
            sample.MergeFrom(pb.Sample(index=end.sample_count, caller=pb.CALLER_ACP, workload=run.workload))
            sample.started_at.GetCurrentTime()
            if self.deaths and (sample.kind, sample.tier_tokens) == (pb.TURN_KIND_WARM, profile.tiers[-1]):
                self.deaths -= 1
                fail(sample, RESTARTED)
                end.error.CopyFrom(RESTARTED)
            assert not await self.send(sample)
            end.sample_count += 1
            if end.HasField("error"):
                break
        assert not await self.end(end)
        if end.HasField("error"):
            self.cells[0].backend_instance = run.id
            await self.report()
        return run


async def join(fleet, name, **declared):
    cell = known_cell(**declared)
    cell.id = facts.cell_id(cell)
    agent = NoisyAgent(fleet, await fleet.join(name), [cell])
    fleet.agents.append(agent)
    await agent.connect(abilities=sorted(ABILITIES), method=METHOD)
    return agent


async def latest(fleet, node):
    [found] = [each for each in await fleet.certificates() if each.node == node]
    return await record_of(fleet, found.sequence)


def borrowed(certificate, what="confirmation"):
    return [(source.node, source.sequence) for source in certificate.record.borrowed if source.what == what]


async def let_days_pass(fleet, days, node, only="test"):
    """Age what the store goes by, and have a node's record under one profile come due."""
    fleet.rows("UPDATE series SET opened_ms = opened_ms - ?", days * DAY_MS)
    fleet.rows("UPDATE borrowings SET confirmed_ms = confirmed_ms - ?", days * DAY_MS)
    fleet.rows("UPDATE records SET renew_ms = 0 WHERE node = ? AND profile_name = ?", node, only)
    await fleet.set_state(node, admin_pb.NODE_STATE_PAUSED)
    await fleet.set_state(node, admin_pb.NODE_STATE_ACTIVE)  # which wakes the scheduler


async def verified(fleet, sequence):
    async with Store(fleet.location) as store:
        trusted = signing.public_keys(await keys.listed(store))
    bundle = await fleet.admin.ExportCertificate(admin_pb.ExportCertificateRequest(sequence=sequence))
    return bundles.verify(bundle, trusted)


async def status_of(fleet, sequence):
    return (await record_of(fleet, sequence)).status


async def fleet_with_a_confirmation(aggregator, policy):
    """Return a fleet whose node `a` has certificate 2, fully confirmed at the top tier, and that node's agent."""
    fleet = await aggregator(level="full")
    await fleet.apply(policy)
    agent = await join(fleet, "a")
    await agent.finish()
    first = await latest(fleet, "a")
    assert (first.sequence, list(first.record.borrowed)) == (2, [])
    assert first.certified_context == first.record.profile.tiers[-1]
    return fleet, agent


@pytest.fixture
async def confirmed(aggregator):
    return await fleet_with_a_confirmation(aggregator, POLICY)


@pytest.fixture
async def confirmed_at_2k(aggregator):
    return await fleet_with_a_confirmation(aggregator, TWO_TIERS)


@pytest.mark.long
async def test_renewals_rest_on_the_last_full_confirmation_until_it_is_60_days_old(confirmed):
    fleet, agent = confirmed
    for sequence in (3, 4):
        await let_days_pass(fleet, 15, "a")
        await agent.finish()
        renewed = await latest(fleet, "a")
        assert (renewed.sequence, renewed.certified_context, borrowed(renewed)) == (sequence, 1024, [("a", 2)])
        assert renewed.record.tiers[0].cold.hits == 1
    assert borrowed(renewed, "probes") == [("a", 2), ("a", 3)]

    async with Store(fleet.location) as store:
        assert await upkeep.prune(store, timedelta(days=1), datetime.now(UTC)) == 1  # the confirmation stays
    assert (await verified(fleet, 4)).dossier.basis.record.sequence == 2
    assert fleet.rows("SELECT sequence FROM borrowings WHERE length(lent) > 0") == [(4,)]

    await let_days_pass(fleet, 60, "a")  # each renewal has read the time anew from the signed record
    assert (await agent.lease()).stage == STAGE_SCREEN


@pytest.mark.long
async def test_a_slower_round_leads_to_the_whole_ladder_while_the_old_record_is_served(confirmed):
    fleet, agent = confirmed
    agent.noise = Noise(jitter=0.005, usual_recall=1, slower=1.3)
    await let_days_pass(fleet, 15, "a")

    for _ in range(3):
        await agent.carry_out()
    assert [each.sequence for each in await fleet.valid()] == [2]
    await agent.finish()

    renewed = await latest(fleet, "a")
    assert (renewed.sequence, renewed.certified_context, borrowed(renewed)) == (3, 1024, [])
    await recertify(fleet)
    assert (await agent.lease()).stage == STAGE_SCREEN  # whoever asks for it gets the whole ladder too


@pytest.mark.long
async def test_identical_nodes_borrow_from_the_one_that_confirmed_and_end_with_its_revocation(confirmed):
    fleet, lender = confirmed
    second = await join(fleet, "b")
    await second.finish()
    third = await join(fleet, "c")
    await third.finish()
    await let_days_pass(fleet, 15, "b")
    await second.finish()

    on_b = await latest(fleet, "b")
    on_c = await latest(fleet, "c")
    assert (on_c.certified_context, borrowed(on_c), borrowed(on_c, "probes")) == (
        1024,
        [("a", 2)],
        [("a", 2), ("b", 3)],
    )
    assert on_c.record.tiers[0].load_s >= 20
    assert (borrowed(on_b), borrowed(on_b, "load")) == ([("a", 2)], [("b", 3)])
    for certificate in (on_b, on_c):
        assert (await verified(fleet, certificate.sequence)).dossier.basis.of_other_node

    await lender.hang_up()
    await third.hang_up()
    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=2, reason="a wrong set-up"))
    ended = await record_of(fleet, on_c.sequence)
    assert (ended.status, ended.status_reason) == (STATUS_STALE, "the confirmation that it borrowed from a was revoked")
    assert (await second.lease()).stage == STAGE_SCREEN
    assert fleet.rows("SELECT DISTINCT node FROM probe_scores JOIN series ON id = series_id ORDER BY node") == [
        ("b",),
        ("c",),
    ]


@pytest.mark.long
async def test_a_lender_that_fails_leaves_its_borrowers_served_but_due(confirmed):
    fleet, lender = confirmed
    second = await join(fleet, "b")
    await second.finish()
    await second.hang_up()
    lender.noise = Noise(slower=100)
    await let_days_pass(fleet, 15, "a")

    await lender.carry_out()  # the short probes
    await lender.carry_out()

    async def is_due():
        return (await fleet.node("b")).jobs

    await until(is_due)
    assert (await record_of(fleet, 2)).status != STATUS_VALID
    assert (await record_of(fleet, 3)).status == STATUS_VALID


@pytest.mark.long
async def test_one_restart_in_a_round_costs_more_turns_and_not_the_tier(confirmed_at_2k):
    fleet, agent = confirmed_at_2k
    agent.deaths = 1
    await let_days_pass(fleet, 15, "a")

    await agent.finish()

    renewed = await latest(fleet, "a")
    tier = renewed.record.tiers[-1]
    assert (renewed.certified_context, borrowed(renewed), dict(tier.errors)) == (2048, [("a", 2)], {"backend": 1})
    assert await status_of(fleet, 2) == STATUS_SUPERSEDED
    assert tier.warm.hits + tier.history.hits + tier.quality.total.count >= 290
    await verified(fleet, renewed.sequence)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "runs", "gate"), [({"deaths": 2}, 3, "stability"), ({"noise": FORGETFUL}, 2, "quality")]
)
async def test_a_round_that_fails_a_gate_ends_the_record_before_the_ladder_is_climbed(
    confirmed_at_2k, fault, runs, gate
):
    fleet, agent = confirmed_at_2k
    vars(agent).update(fault)
    await let_days_pass(fleet, 15, "a")

    for _ in range(runs):
        await agent.carry_out()
    first_of_ladder = await agent.lease()

    assert (first_of_ladder.tier_tokens, first_of_ladder.stage) == (1024, STAGE_SCREEN)
    reason = (await record_of(fleet, 2)).status_reason
    assert reason.startswith("a new run failed: at 2k, ")
    assert f"(gate {gate})" in reason
    await agent.carry_out(first_of_ladder)
    await agent.finish()
    lower = await latest(fleet, "a")
    assert (lower.certified_context, lower.record.tiers[-1].failed_gates) == (1024, [gate])
    await verified(fleet, lower.sequence)


@pytest.mark.long
async def test_a_lender_that_comes_to_claim_less_does_not_take_its_borrowers_down(confirmed_at_2k):
    fleet, lender = confirmed_at_2k
    second = await join(fleet, "b")
    await second.finish()
    await fleet.set_state("b", admin_pb.NODE_STATE_PAUSED)
    lender.noise = FORGETFUL
    await let_days_pass(fleet, 15, "a")
    await lender.finish()

    await fleet.set_state("b", admin_pb.NODE_STATE_ACTIVE)
    await second.finish()

    on_b = await latest(fleet, "b")
    assert (await latest(fleet, "a")).certified_context == 1024
    assert (on_b.sequence, on_b.certified_context, borrowed(on_b)) == (5, 2048, [])


@pytest.mark.long
@pytest.mark.parametrize("still_offered", [True, False])
async def test_removing_a_lender_ends_its_borrowers_even_if_its_own_record_has_ended(confirmed, still_offered):
    fleet, lender = confirmed
    second = await join(fleet, "b")
    await second.finish()
    await second.hang_up()
    if not still_offered:
        lender.cells = []
        await lender.report()
    assert await status_of(fleet, 3) == STATUS_VALID

    await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)

    assert await status_of(fleet, 3) == STATUS_STALE
    assert fleet.rows("SELECT node FROM probe_scores JOIN series ON id = series_id") == [("b",)]
    assert fleet.rows("SELECT node FROM spots") == [("b",)]


@pytest.mark.long
@pytest.mark.parametrize("revoked", ["renewed", "other"])
async def test_a_revocation_reaches_the_other_profiles_through_the_confirmation(aggregator, revoked):
    fleet = await aggregator(level="full")
    profile = load_policy(write_policy(fleet.folder, POLICY))["test"]
    profiles = [copy.deepcopy(profile), profile]
    profiles[0].name, profiles[1].name = "renewed", "other"
    await fleet.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=profiles))
    agent = await join(fleet, "a")
    await agent.finish()
    await let_days_pass(fleet, 15, "a", only="renewed")
    await agent.finish()
    await agent.hang_up()
    numbers = {each.latency_tier: each.sequence for each in await fleet.valid()}
    assert borrowed(await record_of(fleet, numbers["renewed"]))

    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=numbers[revoked], reason="wrong"))

    assert [await status_of(fleet, number) for number in numbers.values()] == [STATUS_REVOKED] * 2


@pytest.mark.long
async def test_a_copy_has_what_was_borrowed_and_a_restored_store_lends_nothing(confirmed, new_database):
    fleet, _ = confirmed
    second = await join(fleet, "b")
    await second.finish()
    await fleet.close()
    archive = fleet.folder / "backup.tar.gz"
    act = Act(datetime.now(UTC))
    state_dir.back_up(fleet.state, archive, act, fleet.config.database)

    fleet.state = fleet.folder / "restored"
    fleet.config = fleet.config.model_copy(update={"database": new_database()})
    await state_dir.restore(fleet.state, io.BytesIO(archive.read_bytes()), act, fleet.config.database)
    await fleet.start()
    await second.connect(abilities=sorted(ABILITIES), method=METHOD)

    dossier = (await verified(fleet, 3)).dossier
    assert (dossier.basis.record.sequence, len(dossier.pool), dossier.status) == (2, 1, STATUS_STALE)
    assert fleet.rows("SELECT * FROM probe_scores") == []
    assert (await second.lease()).stage == STAGE_SCREEN


async def test_a_cell_that_comes_back_slower_is_measured_afresh(aggregator):
    fleet, agent = await certified(aggregator)
    cells = agent.cells
    agent.cells = []
    await agent.report()
    agent.cells = cells
    agent.per_token_ms = 100

    await agent.report()
    await agent.finish()

    first, second = [(await record_of(fleet, sequence)).record for sequence in (1, 2)]
    assert second.tiers[0].warm.decode_ms_per_token.p50 == 100
    assert not set(first.provenance.run_ids) & set(second.provenance.run_ids)
    assert fleet.rows("SELECT withdrawn FROM series ORDER BY opened_ms") == [(1,), (0,)]


@pytest.mark.long
async def test_a_refined_certificate_is_served_renewed_and_verified(aggregator):
    fleet = await aggregator(level="full")
    await fleet.apply(TWO_TIERS | {"refine": True, "least_load_s": 0})
    agent = await join(fleet, "a", window_tokens="1300")
    await agent.finish()
    assert (await verified(fleet, 2)).record.certified_context == 1280

    await let_days_pass(fleet, 15, "a")
    await agent.finish()

    renewed = await latest(fleet, "a")
    assert (renewed.status, renewed.certified_context, borrowed(renewed)) == (STATUS_VALID, 1280, [("a", 2)])
    assert [tier.tokens for tier in (await verified(fleet, 3)).record.tiers] == [1024, 1280, 1536, 1792, 2048]
    assert await fleet.apply(TWO_TIERS | {"refine": True, "least_load_s": 0}, dry_run=True) == []


@pytest.mark.long
async def test_a_fleet_that_is_lowered_to_quick_does_not_trade_a_certificate_for_a_provisional_record(confirmed):
    fleet, agent = confirmed
    await fleet.close()
    fleet.config = fleet.config.model_copy(update={"level": "quick"})
    await fleet.start()
    await agent.connect(abilities=sorted(ABILITIES), method=METHOD)

    await let_days_pass(fleet, 15, "a")
    await agent.finish()

    renewed = await latest(fleet, "a")
    assert (renewed.sequence, renewed.certified_context) == (3, 1024)
