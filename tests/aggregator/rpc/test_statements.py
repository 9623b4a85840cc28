"""The statements that a real aggregator signs, and what they cost."""

from unittest import mock

import grpc
import pytest

from ctxcert.trust import signing
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.answer_pb2 import STATE_OUTDATED, STATE_PROVISIONAL, STATE_REVOKED, Statement
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert_aggregator.store import published
from ctxcert_aggregator.store.db.core import StoreFailed
from tests.aggregator.rpc.test_certificates import caught_up, revoke, served, weights
from tests.support.clocks import hurry
from tests.support.fleet_in_process import until

__all__ = ["served"]


async def opened(reader, envelope):
    keys = signing.public_keys(await reader.keys())
    return Statement.FromString(signing.open_envelope(envelope, signing.STATEMENT_TYPE, keys))


async def test_a_statement_lists_the_current_records_of_one_node_and_costs_a_read_nothing(served, monkeypatch):
    monkeypatch.setattr("ctxcert_aggregator.rpc.statements._ROUND_S", 3600)
    fleet, _, reader = await served()
    await (await fleet.agent("b", [weights()])).finish()

    first = await reader.get()
    with mock.patch.object(signing, "sign") as sign, mock.patch.object(published, "to_sign") as read:
        again = [await reader.get() for _ in range(20)]

    assert await opened(reader, first.statement) == Statement(node="a", sequences=[1], stated_at=first.stated_at)
    assert (again, sign.call_count, read.call_count) == ([first] * 20, 0, 0)


async def test_statements_are_renewed_without_reading_the_node_and_only_for_watchers_who_ask(served, monkeypatch):
    hurry(monkeypatch)
    fleet, _, reader = await served()
    usual = reader.stub.Watch(WatchRequest(node="a"))
    cursor = (await caught_up(usual))[-1].cursor
    resumed = reader.stub.Watch(WatchRequest(node="a", cursor=cursor, statements=True))
    await resumed.read()
    first = await reader.get()

    with mock.patch.object(published, "to_sign", wraps=published.to_sign) as read:
        renewals = [await resumed.read() for _ in range(5)]
        later = await reader.get()

    assert read.call_count <= 2  # a round that began before the record was issued has each read once more
    assert later.stated_at.ToNanoseconds() > first.stated_at.ToNanoseconds()
    assert [(each.node, each.cursor) for each in renewals] == [("", cursor)] * 5
    assert (await opened(reader, renewals[-1].statement)).sequences == [1]
    await revoke(fleet, 1)
    assert (await usual.read()).answers[0].state == STATE_REVOKED
    while not (await resumed.read()).node:
        pass
    assert (await opened(reader, (await resumed.read()).statement)).sequences == []
    with pytest.raises(grpc.aio.AioRpcError, match="name the node"):
        await reader.stub.Watch(WatchRequest(statements=True)).read()


async def test_a_revocation_whose_announcement_was_lost_gets_no_new_statement(served, monkeypatch):
    hurry(monkeypatch)
    fleet, _, reader = await served()
    await reader.get()

    with mock.patch("ctxcert_aggregator.store.db.core.Store._tell"):
        await revoke(fleet, 1)

        async def is_revoked():
            return (await reader.get()).state == STATE_REVOKED

        await until(is_revoked)


@pytest.mark.long
async def test_an_aggregator_that_cannot_read_its_store_lets_a_watch_grow_outdated(served, monkeypatch):
    hurry(monkeypatch)
    fleet, _, reader = await served()
    cursor = (await caught_up(reader.stub.Watch(WatchRequest(node="a"))))[-1].cursor
    stream = reader.stub.Watch(WatchRequest(node="a", cursor=cursor, max_age_s=1))

    async def says(state):
        while (await stream.read()).answers[0].state != state:
            pass

    await says(STATE_PROVISIONAL)
    with mock.patch.object(published, "revisions", side_effect=StoreFailed("the link is cut")):
        await says(STATE_OUTDATED)
    await says(STATE_PROVISIONAL)

    await fleet.set_state("picker", admin_pb.NODE_STATE_REMOVED)
    with pytest.raises(grpc.aio.AioRpcError, match="was removed"):
        await says(None)
