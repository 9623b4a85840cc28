"""What a new inventory does to a node's certificates."""

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_VALID
from tests.aggregator.scheduler.steps import certified, record_of
from tests.support.fleet_in_process import cell

GIB = 2**30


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
