"""What a new policy does to certificates and their evidence."""

import grpc
import pytest

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert_aggregator.store import policy, records
from tests.aggregator.scheduler.steps import certified, recertify, record_of
from tests.support.fleet_in_process import cell


async def test_a_policy_is_previewed_and_applied_on_stored_evidence(aggregator):
    fleet, agent = await certified(aggregator)
    await agent.hang_up()
    tight = {"warm.first_output_ms": 50}
    wide = {"tiers": [1024, 2048]}

    [lower] = await fleet.apply(tight, dry_run=True)
    [open_question] = await fleet.apply(wide, dry_run=True)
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
    fresh_turns, *others = await agent.finish()  # the claim rises from 0, so the stored samples are checked first
    assert (fresh_turns.tier_tokens, {run.tier_tokens for run in others}) == (1024, {2048})
    assert (await fleet.valid())[0].expires_at == (await record_of(fleet, 1)).expires_at


async def test_a_new_policy_does_not_fall_back_on_samples_that_later_ones_may_contradict(aggregator):
    fleet, agent = await certified(aggregator)
    await recertify(fleet)
    await agent.carry_out()

    [change] = await fleet.apply({"decode_ms_per_token": 3000}, dry_run=True)

    assert not change.HasField("after_context")


async def test_a_revoked_certificate_never_comes_back_on_its_old_evidence(aggregator):
    fleet, agent = await certified(aggregator)

    revoked = await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="a fan failed"))
    await fleet.apply({"decode_ms_per_token": 3000})

    assert (revoked.status, revoked.status_reason, revoked.provisional_context) == (STATUS_REVOKED, "a fan failed", 0)
    assert not await fleet.valid()
    assert await agent.finish()
    with pytest.raises(grpc.aio.AioRpcError, match="has been replaced by 2"):
        await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="again"))


async def test_each_certificate_changes_in_one_step(aggregator, monkeypatch):
    fleet, _ = await certified(aggregator, cells=[cell("m"), cell("n")])
    valid_after_apply = []
    apply = policy.apply

    async def apply_and_look(*arguments):
        await apply(*arguments)
        valid_after_apply.extend(fleet.rows(f"SELECT sequence FROM records WHERE {records.NOT_ENDED}"))

    monkeypatch.setattr(policy, "apply", apply_and_look)

    await fleet.apply({"decode_ms_per_token": 3000})

    assert sorted(valid_after_apply) == [(3,), (4,)]
    assert [(each.sequence, each.provisional_context) for each in await fleet.valid()] == [(3, 1024), (4, 1024)]
    assert (await record_of(fleet, 3)).record.profile.decode_ms_per_token == 3000
    assert not (await fleet.node()).jobs
    assert (await fleet.admin.ExportCertificate(admin_pb.ExportCertificateRequest(sequence=3))).dossier.payload
