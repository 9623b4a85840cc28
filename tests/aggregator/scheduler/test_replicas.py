"""Two aggregators on one PostgreSQL database."""

import asyncio
import contextlib
import os
import signal
from datetime import UTC, datetime

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from ctxcert.rpc.refusals import REMOVED_METADATA
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.answer_pb2 import STATE_PROVISIONAL, STATE_REVOKED
from ctxcert.v1.certificate_service_pb2 import Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.store import ladders
from ctxcert_aggregator.store.db.core import Store, StoreFailed
from tests.support.campaign import campaign
from tests.support.fleet_in_process import Aggregator, samples_for, until
from tests.support.postgres import Postgres
from tests.support.tools import need

REVOKE = admin_pb.RevokeCertificateRequest(sequence=1, reason="wrong")


@pytest.fixture
async def pair(folder, postgres):
    async with contextlib.AsyncExitStack() as stack:
        one = Aggregator(folder, database=postgres.new_database(), max_runs=2)
        await one.start()
        stack.push_async_callback(one.close)
        other = one.replica()
        await other.start()
        stack.push_async_callback(other.close)
        yield one, other


def moved(agent, to):
    """Return the same agent process, dialling another replica."""
    again = to.scripted(agent.identity.at([to.config.address]), agent.cells)
    again.generation = agent.generation
    again.process = agent.process
    return again


async def reader_of(replica):
    return await replica.join("picker", await replica.token(role=ROLE_READER), as_agent=False)


async def test_the_cap_holds_across_replicas_and_a_free_place_passes_between_them(pair):
    agents = await asyncio.gather(*(pair[n % 2].agent(f"n{n}") for n in range(6)))
    open_runs = []

    async def watch():
        while True:
            open_runs.append(await asyncio.to_thread(pair[0].rows, "SELECT id FROM runs WHERE ending IS NULL"))

    watching = asyncio.create_task(watch())
    runs = [run.id for each in await asyncio.gather(*(agent.finish() for agent in agents)) for run in each]
    watching.cancel()

    assert max(map(len, open_runs)) == 2
    assert sorted(runs) == sorted(run for (run,) in pair[0].rows("SELECT id FROM runs"))
    assert pair[1].rows("SELECT sequence FROM records ORDER BY 1") == [(n,) for n in range(1, 7)]
    assert [(await replica.node("n1")).connected for replica in pair] == [True, True]


async def test_writers_on_many_connections_cannot_lease_past_the_cap(pair):
    """The scheduler's own plan would already keep to it, so this goes to the store directly."""
    one, _ = pair
    for name in "abcdef":
        agent = await one.agent(name)
        await agent.hang_up()
    await until(lambda: _none_connected(one))
    one.rows("DELETE FROM runs")
    async with contextlib.AsyncExitStack() as stack:
        leases = []
        for job, node in one.rows("SELECT id, node FROM jobs"):
            store = await stack.enter_async_context(Store(one.location))
            await store.transact(lambda sql, n=node: sql("UPDATE nodes SET replica = ? WHERE name = ?", sql.replica, n))
            await ladders.evidence(store, job, datetime.now(UTC))
            leases.append(ladders.lease(store, job, Run(cell_id=agent.cells[0].id), 2, datetime.now(UTC)))

        assert sum(map(bool, await asyncio.gather(*leases))) == 2


async def _none_connected(replica):
    return not any(node.connected for node in (await replica.admin.ListNodes(admin_pb.ListNodesRequest())).nodes)


async def test_a_run_goes_on_at_another_replica_and_the_first_lets_go(pair):
    agent = await pair[0].agent()
    run = await agent.lease()
    samples = samples_for(run)
    assert [await agent.send(sample) for sample in samples[:3]] == [""] * 3

    again = moved(agent, pair[1])
    await again.connect(spooled_run_id=run.id)
    await again.carry_out(run)
    await again.finish()

    with pytest.raises(grpc.aio.AioRpcError, match="no longer answers for the node"):
        await agent.read("lease")
    assert pair[0].rows(f"SELECT count(*) FROM samples WHERE run_id = '{run.id}'") == [(len(samples),)]
    assert pair[0].rows("SELECT count(*), max(void) FROM records, runs WHERE position = 0") == [(1, 0)]


async def test_a_copy_of_an_agent_is_refused_at_another_replica(pair):
    agent = await pair[0].agent()
    await agent.lease()
    copy = moved(agent, pair[1])
    copy.process = "another"

    with pytest.raises(grpc.aio.AioRpcError, match="another agent is connected"):
        await copy.connect()


async def test_evidence_left_by_a_replica_that_stopped_is_judged_by_another(pair):
    one, other = pair
    third = one.replica()
    await third.start()
    await (await third.agent()).finish()
    await third.close()

    await other.apply({"decode_ms_per_token": 1000})

    assert [each.sequence for each in await until(other.valid)] == [2]


async def test_a_revocation_and_a_removal_reach_those_on_the_other_replica(pair):
    agent = await pair[1].agent()
    await agent.finish()
    async with (await reader_of(pair[1])).channel() as channel:
        stub = CertificateServiceStub(channel)
        stream = stub.Watch(WatchRequest(node="a"), timeout=30)
        assert (await stream.read()).answers[0].state == STATE_PROVISIONAL

        await pair[0].admin.RevokeCertificate(REVOKE)
        assert (await stream.read()).ended[0].sequence == 1
        assert (await stub.Get(Query(node="a", model="m"))).state == STATE_REVOKED

        for name, open_stream in (("picker", stream), ("a", agent.stream)):
            await pair[0].set_state(name, admin_pb.NODE_STATE_REMOVED)
            with pytest.raises(grpc.aio.AioRpcError, match=f"{name} was removed from the fleet") as refusal:
                await _drain(open_stream)
            assert REMOVED_METADATA[0] in list(refusal.value.trailing_metadata())


async def _drain(stream):
    async with asyncio.timeout(30):
        while True:
            await stream.read()


async def test_a_replica_that_cannot_hear_does_not_answer_from_memory(pair, monkeypatch):
    await (await pair[0].agent()).finish()
    monkeypatch.setattr("ctxcert_aggregator.store.db.postgres._RETRY_S", 1)
    async with (await reader_of(pair[1])).channel() as channel:
        stub = CertificateServiceStub(channel)
        query = Query(node="a", model="m")
        stream = stub.Watch(WatchRequest(node="a"), timeout=30)
        assert (await stream.read()).answers[0].state == (await stub.Get(query)).state == STATE_PROVISIONAL
        ours = "datname = current_database() AND application_name = 'ctxcert'"
        pair[0].rows(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {ours}")

        await pair[0].admin.RevokeCertificate(REVOKE)

        assert (await stub.Get(query)).state == STATE_REVOKED
        assert (await stream.read()).ended[0].sequence == 1


@contextlib.contextmanager
def listeners_hung(replica):
    """Freeze the sessions that pass on announcements, which are processes of this test's own server."""
    ours = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    pids = [pid for (pid,) in replica.rows(f"SELECT pid FROM pg_locks WHERE mode = 'ShareLock' AND {ours}")]
    assert len(pids) == 2
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


async def test_a_watch_that_opens_before_the_announcement_arrives_gets_no_old_answer(pair):
    await (await pair[0].agent()).finish()
    async with (await reader_of(pair[1])).channel() as channel:
        stub = CertificateServiceStub(channel)
        assert (await stub.Get(Query(node="a", model="m"))).state == STATE_PROVISIONAL
        with listeners_hung(pair[0]):
            await pair[0].admin.RevokeCertificate(REVOKE)

            assert (await stub.Watch(WatchRequest(node="a"), timeout=30).read()).answers[0].state == STATE_REVOKED


async def test_a_replica_whose_listener_hangs_says_so_and_polls_for_its_watchers(quick_pings, pair, monkeypatch):
    await (await pair[0].agent()).finish()
    async with (await reader_of(pair[1])).channel() as channel:
        health = HealthStub(channel).Watch(HealthCheckRequest(), timeout=30)
        stream = CertificateServiceStub(channel).Watch(WatchRequest(node="a"), timeout=30)
        await stream.read()
        monkeypatch.setattr("ctxcert_aggregator.store.db.postgres._RETRY_S", 600)
        with listeners_hung(pair[0]):
            while (await health.read()).status != HealthCheckResponse.NOT_SERVING:
                pass
            await pair[0].admin.RevokeCertificate(REVOKE)

            assert (await stream.read()).answers[0].state == STATE_REVOKED


@pytest.fixture
def quick_pings(monkeypatch):
    monkeypatch.setattr("ctxcert_aggregator.store.db.postgres._PING_S", 1)
    monkeypatch.setattr("ctxcert_aggregator.rpc.certificates._DEAF_WAIT_S", 0.1)


async def test_a_lease_whose_commit_was_never_confirmed_does_not_strand_its_node(pair, monkeypatch):
    lease = ladders.lease

    async def unconfirmed(*arguments):
        monkeypatch.setattr(ladders, "lease", lease)
        await lease(*arguments)
        raise StoreFailed("the connection was lost")

    monkeypatch.setattr(ladders, "lease", unconfirmed)
    agent = pair[0].scripted(await pair[0].join("a"))
    with pytest.raises((grpc.aio.AioRpcError, asyncio.InvalidStateError)):
        await _connect_and_lease(agent)

    await agent.connect()
    await agent.finish()

    assert await until(pair[1].valid)


async def _connect_and_lease(agent):
    await agent.connect()
    await agent.lease()


@pytest.mark.long
def test_a_replica_killed_in_mid_run_and_a_database_crash_lose_nothing(folder, scripted):
    with Postgres(need("initdb")) as database:
        seen = campaign(folder, database, scripted, agents=2, rounds=1)

    assert seen["records"] >= 2
