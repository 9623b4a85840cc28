"""The certificate service of a real aggregator, over TLS."""

import asyncio
import contextlib
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ctxcert.trust import signing
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import ListKeysRequest, ListRequest, PickRequest, Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error
from ctxcert_aggregator.judge.record import issue as judge
from tests.support.fleet_in_process import cell


def weights(model="m", **more):
    return cell(model, **{"model_digest": "sha256:00"} | more)


class Reader:
    def __init__(self, channel):
        self.channel, self.stub = channel, CertificateServiceStub(channel)

    async def get(self, **query):
        return await self.stub.Get(Query(**{"node": "a", "model_digest": "00"} | query))

    async def keys(self):
        return (await self.stub.ListKeys(ListKeysRequest())).keys


@pytest.fixture
async def served(aggregator):
    async with contextlib.AsyncExitStack() as stack:

        async def start(cells=None, measured=True):
            fleet = await aggregator()
            agent = await fleet.agent(cells=cells or [weights()])
            if measured:
                await agent.finish()
            identity = await fleet.join("picker", await fleet.token(role=ROLE_READER), as_agent=False)
            return fleet, agent, Reader(await stack.enter_async_context(identity.channel()))

        yield start


async def revoke(fleet, sequence):
    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=sequence, reason="a fan had failed"))


async def caught_up(stream):
    updates = []
    async with asyncio.timeout(30):
        while not updates or not updates[-1].caught_up:
            updates.append(await stream.read())
    return updates


def figures(answer):
    return answer.cold_context, answer.warm_context, answer.certified_context, answer.provisional_context


async def test_each_state_is_an_answer_of_its_own(served):
    fleet, agent, reader = await served(measured=False)
    assert (await reader.get()).state == pb.STATE_NEVER_MEASURED

    await agent.finish()
    got = await reader.get()
    assert (got.state, figures(got)) == (pb.STATE_PROVISIONAL, (1024, 1024, 0, 1024))
    assert (got.latency_tier, got.concurrency, got.warm.decode_ms_per_token.p95) == ("test", 1, 10)
    assert got.provenance.run_ids
    assert signing.open_record(got.envelope, signing.public_keys(await reader.keys())).sequence == got.sequence

    await revoke(fleet, got.sequence)
    got = await reader.get()
    assert (got.state, figures(got), "a fan had failed" in got.reason) == (pb.STATE_REVOKED, (0, 0, 0, 0), True)

    agent.per_token_ms = 2500
    await agent.finish()
    got = await reader.get()
    assert (got.state, figures(got), "decode" in got.reason) == (pb.STATE_FAILED, (0, 0, 0, 0), True)


async def test_a_change_of_versions_alone_keeps_a_provisional_figure_and_no_other_change_does(served):
    _, agent, reader = await served()

    agent.cells = [weights(backend_version="b2")]
    await agent.report()
    got = await reader.get(facts={"backend_version": "b2"})
    assert (got.state, figures(got), got.cell_id) == (pb.STATE_STALE, (0, 0, 0, 1024), agent.cells[0].id)

    agent.cells = [weights(backend_version="b2", kv_precision="q4_0")]
    await agent.report()
    assert ((got := await reader.get()).state, figures(got)) == (pb.STATE_STALE, (0, 0, 0, 0))

    agent.cells = [weights(model_digest="sha256:ff")]
    await agent.report()
    assert (await reader.get(model_digest="ff")).state == pb.STATE_NEVER_MEASURED
    assert ((got := await reader.get()).state, got.current) == (pb.STATE_STALE, False)


@pytest.mark.parametrize("against", ["revocation", "policy"])
async def test_no_provisional_figure_is_offered_once_something_speaks_against_it(served, against):
    fleet, agent, reader = await served()
    agent.cells = [weights(backend_version="b2")]
    await agent.report()

    await (revoke(fleet, 1) if against == "revocation" else fleet.apply({"decode_ms_per_token": 5}))

    assert figures(await reader.get()) == (0, 0, 0, 0)


async def test_a_backend_that_is_away_keeps_its_answer(served):
    _, agent, reader = await served()
    agent.cells = []

    await agent.report([Error(kind=ERROR_KIND_UNREACHABLE, message="refused")])

    assert (await reader.get()).state == pb.STATE_PROVISIONAL


async def test_of_several_cells_none_answers_for_another(served):
    _, agent, reader = await served([weights(kv_precision="f16")])
    agent.cells += [weights(kv_precision="q4_0"), weights(backend="ollama", kv_precision="f16")]
    await agent.report()

    got = await reader.get()
    assert (got.state, figures(got), got.HasField("envelope")) == (pb.STATE_AMBIGUOUS, (0, 0, 0, 0), False)
    assert "backend (llama-server or ollama); kv_precision (f16 or q4_0)" in got.reason
    assert (await reader.get(backend="llama-server")).state == pb.STATE_AMBIGUOUS
    assert (await reader.get(backend="llama-server", facts={"kv_precision": "f16"})).provisional_context == 1024
    assert (await reader.get(facts={"kv_precision": "q4_0"})).state == pb.STATE_NEVER_MEASURED
    for query, words in [
        ({"backend": "modeld"}, "only with other settings: backend"),
        ({"facts": {"offload": "full"}}, "only with other settings: offload"),
        ({"latency_tier": "tset"}, "no profile 'tset'; there is test"),
        ({"model_digest": "ff"}, "no such model"),
        ({"node": "b"}, "Nothing is known"),
    ]:
        got = await reader.get(**query)
        assert (got.state, words in got.reason) == (pb.STATE_NEVER_MEASURED, True), got.reason


async def test_a_twin_that_cannot_be_read_does_not_get_the_others_claim(served):
    fleet, agent, reader = await served([weights("m"), weights("twin")])
    both, agent.cells = agent.cells, agent.cells[:1]

    for _ in range(2):
        await agent.report([Error(kind=ERROR_KIND_SETUP, message="twin: a wrong key")])
        assert [(await reader.get(model=name)).state for name in ("", "twin")] == [pb.STATE_AMBIGUOUS, pb.STATE_STALE]
    await fleet.waiting("cannot be read: twin: a wrong key")

    agent.cells = both
    await agent.report()
    await agent.finish()
    assert (await reader.get(model="twin")).sequence == 3


async def test_a_wrong_question_is_refused_with_its_cause(served):
    _, _, reader = await served(measured=False)

    for call, words in [
        (reader.get(node=""), "name the node"),
        (reader.get(model_digest=""), "name the model"),
        (reader.get(model_digest="llama3"), "in hex"),
        (reader.get(facts={"kv_presicion": "f16"}), "nearest is 'kv_precision'"),
        (reader.stub.List(ListRequest(page_token="2")), "page_token"),
        (reader.stub.Pick(PickRequest(query=Query(node="a", latency_tier="x"))), "there is test"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=words) as refusal:
            await call
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_paging_skips_nothing_when_an_earlier_answer_goes(served):
    fleet, agent, reader = await served([weights(name) for name in "pqr"], measured=False)
    await fleet.agent("b", [weights(name) for name in "pq"])
    listed, token = [], None

    while token != "":
        page = await reader.stub.List(ListRequest(page_size=2, page_token=token))
        listed, token = [*listed, [each.node + each.model for each in page.answers]], page.next_page_token
        agent.cells = [weights(name) for name in "qr"]
        await agent.report()

    assert listed == [["ap", "aq"], ["ar", "bp"], ["bq"]]
    assert [each.node for each in (await reader.stub.List(ListRequest(query=Query(model="p")))).answers] == ["b"]


async def test_a_revocation_reaches_a_watcher(served):
    fleet, _, reader = await served()
    stream = reader.stub.Watch(WatchRequest())
    assert [each.state for each in (await caught_up(stream))[0].answers] == [pb.STATE_PROVISIONAL]

    await revoke(fleet, 1)

    [update] = await caught_up(stream)
    assert (update.answers[0].state, update.ended[0].sequence) == (pb.STATE_REVOKED, 1)


async def test_a_watch_resumes_anywhere_without_missing_a_revocation_that_has_been_replaced(served):
    fleet, agent, reader = await served()
    await (await fleet.agent("c", [weights()])).finish()
    cursor = (await caught_up(stream := reader.stub.Watch(WatchRequest())))[-1].cursor
    stream.cancel()
    await revoke(fleet, 1)
    await fleet.agent("b", [weights()])
    await agent.finish()

    first = await reader.stub.Watch(WatchRequest(cursor=cursor)).read()  # and the stream breaks again
    rest = await caught_up(reader.stub.Watch(WatchRequest(cursor=first.cursor)))

    assert (first.node, rest[-1].node, rest[-1].answers[0].sequence) == ("b", "a", 3)
    assert [(each.sequence, each.status) for each in rest[-1].ended] == [(1, STATUS_REVOKED)]
    assert "c" not in [each.node for each in rest]
    assert [each.node for each in await caught_up(reader.stub.Watch(WatchRequest(cursor=rest[-1].cursor)))] == [""]


async def test_expiry_reaches_a_watcher_and_a_reader(served, monkeypatch):
    monkeypatch.setattr(judge, "LIFETIME", timedelta(seconds=1.5))
    monkeypatch.setattr("ctxcert_aggregator.store.records.LIFETIME", timedelta(0))  # so that it is not renewed early
    monkeypatch.setattr("ctxcert_aggregator.scheduler.clock._SETTLE_EVERY_S", 0.1)
    _, agent, reader = await served(measured=False)
    measuring = asyncio.create_task(agent.finish())
    stream = reader.stub.Watch(WatchRequest(node="a"))

    while (state := (await caught_up(stream))[0].answers[0].state) != pb.STATE_EXPIRED:
        if state != pb.STATE_NEVER_MEASURED:
            measuring.cancel()
    measuring.cancel()

    assert ((got := await reader.get()).state, figures(got)) == (pb.STATE_EXPIRED, (0, 0, 0, 0))


async def test_an_agent_reads_only_its_own_node_and_a_removed_reader_loses_its_watch(served):
    fleet, agent, reader = await served(measured=False)
    await fleet.agent("b")
    async with agent.identity.channel() as channel:
        own = Reader(channel)
        assert {each.node for each in (await own.stub.List(ListRequest())).answers} == {"a"}
        for call in (own.get(node="b"), own.stub.Watch(WatchRequest(node="b")).read()):
            with pytest.raises(grpc.aio.AioRpcError, match="only ask about itself"):
                await call
    check = await health_pb2_grpc.HealthStub(reader.channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING
    await caught_up(stream := reader.stub.Watch(WatchRequest(node="a")))

    await fleet.set_state("picker", admin_pb.NODE_STATE_REMOVED)

    for call in (caught_up(stream), reader.get()):
        with pytest.raises(grpc.aio.AioRpcError, match="was removed"):
            await call


async def test_after_a_rotation_old_keys_verify_new_records_and_new_keys_verify_old_ones(served):
    fleet, agent, reader = await served()
    old_keys, old = signing.public_keys(await reader.keys()), await reader.get()

    made = await fleet.admin.RotateKey(admin_pb.RotateKeyRequest())
    await revoke(fleet, 1)
    await agent.finish()

    new = await reader.get()
    assert new.envelope.signatures[0].keyid == made.id not in old_keys
    assert signing.open_record(new.envelope, signing.with_endorsed(old_keys, new.endorsements)).sequence == 2
    assert signing.open_record(old.envelope, signing.public_keys(await reader.keys())).sequence == 1
    assert fleet.rows("SELECT count(private) FROM signing_keys") == [(1,)]


async def test_a_compromised_key_is_dropped_and_only_sound_records_are_signed_again(served):
    fleet, _, reader = await served([weights(), weights("n", model_digest="sha256:01")])
    old_keys, old = signing.public_keys(await reader.keys()), await reader.get()
    damaged = (await reader.get(model_digest="01")).envelope.payload.replace(b"test", b"tost")
    fleet.rows("UPDATE records SET record = ? WHERE model = 'n'", damaged)

    await fleet.admin.RotateKey(admin_pb.RotateKeyRequest(compromised=True))

    keys, new = signing.public_keys(await reader.keys()), await reader.get()
    assert signing.open_record(new.envelope, keys).sequence == old.sequence
    listed = await reader.stub.List(ListRequest(query=Query(model="n")))
    for envelope, trusted in (
        (old.envelope, keys),
        (listed.answers[0].envelope, keys),
        (new.envelope, signing.with_endorsed(old_keys, new.endorsements)),
    ):
        with pytest.raises(signing.Untrusted, match="unknown key"):
            signing.open_record(envelope, trusted)
