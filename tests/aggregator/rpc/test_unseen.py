"""The aggregator tells readers no more than a node's agent has seen, and tells each thing once."""

from datetime import UTC, datetime

import pytest

from ctxcert.answers.changes import Receiver
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.agent_service_pb2 import AgentMessage, BackendReport, CellReport, Inventory
from ctxcert.v1.cell_pb2 import UnreadServer
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error
from tests.aggregator.rpc.test_certificates import Reader, caught_up, revoke, served, weights  # noqa: F401
from tests.support.fleet_in_process import until

# ruff: noqa: F811
REFUSED = [Error(kind=ERROR_KIND_UNREACHABLE, message="refused")]


async def reboot(fleet, agent):
    """Connect as a new process, whose backend is not up yet."""

    async def has_left():
        return not (await fleet.node()).connected

    await agent.hang_up()
    await until(has_left)
    agent.process = "new"
    agent.cells = []
    await agent.connect(problems=REFUSED)


async def test_after_a_reboot_the_claim_waits_for_the_backend_and_is_not_lost(served):
    fleet, agent, reader = await served()
    await reboot(fleet, agent)
    await agent.report(REFUSED)
    stream = reader.stub.Watch(WatchRequest())

    for got in (await reader.get(), (await caught_up(stream))[0].answers[0]):
        assert (got.state, got.provisional_context, got.status) == (pb.STATE_STALE, 0, STATUS_VALID)
    assert [flag.code for each in await fleet.valid() for flag in each.flags] == ["unseen"]
    async with agent.identity.channel() as channel:  # the agent keeps the claim, for a time without an aggregator
        assert (await caught_up(Reader(channel).stub.Watch(WatchRequest())))[0].answers[0].provisional_context == 1024

    agent.cells = [weights()]
    await agent.report()

    for got in (await reader.get(), (await caught_up(stream))[0].answers[0]):
        assert (got.state, got.sequence) == (pb.STATE_PROVISIONAL, 1)
    assert [list(each.flags) for each in await fleet.valid()] == [[]]
    assert (fleet.rows("SELECT sum(withdrawn) FROM series"), list((await fleet.node()).jobs)) == ([(0,)], [])


async def test_a_new_stream_of_the_same_process_is_no_reboot(served):
    _, agent, reader = await served()
    agent.cells = []

    await agent.connect(problems=REFUSED)

    assert (await reader.get()).state == pb.STATE_PROVISIONAL


async def test_a_server_that_was_never_read_does_not_get_its_twins_claim(served):
    _, agent, reader = await served()
    known = BackendReport(name="backend", cells=[CellReport(cell=weights())])
    twin = BackendReport(name="twin", problems=[Error(kind=ERROR_KIND_SETUP)], unread=[UnreadServer(address="twin")])
    assert (await reader.get()).state == pb.STATE_PROVISIONAL

    await agent.stream.write(AgentMessage(inventory=Inventory(backends=[known, twin], sent_at=datetime.now(UTC))))
    await agent.end(RunEnd(run_id="none"))

    got = await reader.get()
    assert (got.state, got.provisional_context, "the server at twin" in got.reason) == (pb.STATE_AMBIGUOUS, 0, True)
    await agent.report()
    assert (await reader.get()).state == pb.STATE_PROVISIONAL


@pytest.mark.parametrize(("only_changes", "sent"), [(True, 1), (False, 3)])
async def test_a_watch_repeats_no_answer_to_a_reader_that_asks_for_changes(served, only_changes, sent):
    fleet, _, reader = await served([weights(name) for name in "pqr"])
    stream = reader.stub.Watch(WatchRequest(only_changes=only_changes))
    receiver = Receiver()
    receiver.complete((await caught_up(stream))[0])

    for sequence in (2, 1):
        await revoke(fleet, sequence)

        [update] = await caught_up(stream)
        assert len(update.answers) == sent
        receiver.complete(update)
        [whole] = await caught_up(reader.stub.Watch(WatchRequest()))
        stated = [each.model for each in update.answers if each.HasField("statement")]
        assert sorted(stated) == [each.model for each in whole.answers if each.HasField("statement")] != []
        for each in [*update.answers, *whole.answers]:
            each.ClearField("statement")
            each.ClearField("stated_at")
        assert {each.model: each for each in update.answers} == {each.model: each for each in whole.answers}
