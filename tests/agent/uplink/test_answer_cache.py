"""What an agent serves on its socket, from what it was told and what it sees."""

import asyncio
import contextlib
from datetime import timedelta
from unittest import mock

import grpc
import pytest

from ctxcert.answers.freshness import with_statement
from ctxcert.errors import ConfigError
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport
from ctxcert.v1.cell_pb2 import UnreadServer
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import Ended, PickRequest, Query, Update, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error
from ctxcert_agent.uplink import answer_cache, answer_socket, cache_files
from tests.support.clocks import DAY_S, Clocks
from tests.support.signed_records import answer, public, record, statement

GET = Query(model_digest="00")
AWAY = [BackendReport(name="url", problems=[Error(kind=ERROR_KIND_UNREACHABLE)])]


def seeing(*records):
    return [BackendReport(name="url", cells=[CellReport(cell=each.cell) for each in records])]


def unread(kind=ERROR_KIND_SETUP, **server):
    return BackendReport(name="other", problems=[Error(kind=kind)], unread=[UnreadServer(address="other", **server)])


def telling(*answers, cursor=1, ended=()):
    return Update(node="a", answers=answers, cursor=cursor, ended=ended, keys=[public()])


@pytest.fixture
async def start(folder):
    """Each call is a restart of the agent."""
    async with contextlib.AsyncExitStack() as stack:

        async def restart(node="a"):
            await stack.aclose()
            cache = answer_cache.AnswerCache(node, folder, folder / "keys.pem")
            await stack.enter_async_context(answer_socket.serving(cache, folder / "s", configured=True))
            options = [("grpc.use_local_subchannel_pool", 1)]
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"unix:{folder}/s", options))
            return cache, CertificateServiceStub(channel)

        yield restart


@pytest.fixture
async def running(start):
    cache, stub = await start()
    cache.update_cells(seeing(record()))
    cache.receive(telling(answer(record())))
    return cache, stub


@pytest.mark.long
async def test_after_a_restart_it_vouches_only_once_it_has_seen_the_backend(running, start, folder, reader):
    cache, stub = await start()
    with pytest.raises(grpc.aio.AioRpcError, match="Deadline"):
        await stub.Get(GET, timeout=0.1)

    got = []
    for reports in (AWAY, AWAY, seeing(record()), AWAY):
        cache.update_cells(reports)
        got.append(await asyncio.to_thread(reader, socket=folder / "s", memory=folder / "seen.json"))

    assert [each[:2] for each in got] == [(0, "stale"), (0, "stale"), (8192, "certified"), (8192, "certified")]
    assert "has not seen its backend since it started" in got[0].reason


async def test_after_a_restart_a_backend_with_the_same_cell_is_not_vouched_for_while_it_loads(running, start):
    running[0].update_cells([*seeing(record()), BackendReport(name="other", cells=[CellReport(cell=record().cell)])])
    cache, stub = await start()

    cache.update_cells([*seeing(record()), BackendReport(name="other", problems=AWAY[0].problems)])
    assert (await stub.Get(GET)).state == pb.STATE_CERTIFIED
    cache.update_cells([*seeing(record()), unread(ERROR_KIND_BUSY)])
    assert (await stub.Get(GET)).state == pb.STATE_AMBIGUOUS


@pytest.mark.parametrize(
    ("server", "question", "state"),
    [
        ({}, {}, pb.STATE_AMBIGUOUS),
        ({}, {"backend": "llama-server", "model": "m", "facts": {"slots": "2"}}, pb.STATE_AMBIGUOUS),
        ({"backend": "llama-server", "model": "m"}, {"backend": "llama-server", "model": "m"}, pb.STATE_AMBIGUOUS),
        ({"backend": "ollama"}, {"backend": "llama-server"}, pb.STATE_CERTIFIED),
        ({"model": "other"}, {"model": "m"}, pb.STATE_CERTIFIED),
        ({}, {"facts": {"backend_settings": "-c 8192"}}, pb.STATE_CERTIFIED),
    ],
)
async def test_a_server_that_was_never_read_does_not_get_its_twins_claim(running, server, question, state):
    cache, stub = running
    known = record(slots=2, backend_settings="-c 8192")
    cache.receive(telling(answer(known)))
    query = Query(model_digest="00", **question)

    cache.update_cells([*seeing(known), unread(**server)])

    got = await stub.Get(query)
    assert (got.state, "never been able to read" in got.reason) == (state, state == pb.STATE_AMBIGUOUS)
    assert len((await stub.Pick(PickRequest())).serving) == 1
    cache.update_cells(
        [*seeing(known), BackendReport(name="other", cells=[CellReport(cell=record(model_digest="ff").cell)])]
    )
    assert (await stub.Get(query)).state == pb.STATE_CERTIFIED
    cache.update_cells([*seeing(known), unread(ERROR_KIND_BUSY)])  # its weights are known by now
    assert (await stub.Get(query)).state == pb.STATE_CERTIFIED


@pytest.mark.parametrize(("change", "offered"), [({"slots": 4}, 0), ({"driver_version": "2"}, 8192)])
async def test_a_change_that_the_aggregator_has_not_heard_of_outlasts_a_restart(running, start, change, offered):
    running[0].update_cells(seeing(record(**change)))
    before = await running[1].Get(GET)
    cache, stub = await start()
    cache.update_cells(AWAY)
    unseen = await stub.Get(GET)
    cache.update_cells(seeing(record(**change)))

    assert (unseen.state, unseen.provisional_context) == (pb.STATE_STALE, 0)
    for got in (before, await stub.Get(GET)):
        assert (got.state, got.certified_context, got.provisional_context) == (pb.STATE_STALE, 0, offered)
        assert next(iter(change)) in got.reason


async def test_a_backend_that_cannot_be_read_is_no_outage(running):
    cache, stub = running

    cache.update_cells([BackendReport(name="url", problems=[Error(kind=ERROR_KIND_SETUP)])])

    assert (await stub.Get(GET)).state == pb.STATE_STALE


async def test_a_twin_that_cannot_be_read_does_not_get_the_others_claim(running):
    cache, stub = running
    twin = record(2, tiers=1, slots=4)
    cache.receive(telling(answer(record()), answer(twin)))

    for report in (
        BackendReport(name="other", cells=[CellReport(cell=twin.cell)]),
        BackendReport(name="other", problems=[Error(kind=ERROR_KIND_SETUP, message="a wrong key")]),
        BackendReport(name="other", problems=[Error(kind=ERROR_KIND_UNREACHABLE)]),
    ):
        cache.update_cells([*seeing(record()), report])
        assert (await stub.Get(GET)).state == pb.STATE_AMBIGUOUS
        own = await stub.Get(Query(model_digest="00", facts={"slots": "4"}))
        assert own.state == (pb.STATE_STALE if report.problems else pb.STATE_CERTIFIED)


async def test_a_twin_that_the_aggregator_has_not_heard_of_does_not_get_the_others_claim(running):
    cache, stub = running

    cache.update_cells([*seeing(record()), BackendReport(name="other", cells=[CellReport(cell=record(slots=4).cell)])])

    assert (await stub.Get(GET)).state == pb.STATE_AMBIGUOUS
    assert (await stub.Get(Query(model_digest="00", facts={"slots": "4"}))).state == pb.STATE_NEVER_MEASURED


@pytest.mark.parametrize(("removed", "state"), [(True, pb.STATE_REVOKED), (False, pb.STATE_STALE)])
async def test_a_node_that_the_aggregator_refuses_serves_nothing_as_valid(running, start, removed, state):
    running[0].void_all("a reason", removed=removed)
    cache, stub = await start()
    cache.update_cells(seeing(record()))

    assert ((await stub.Get(GET)).state, cache.cursor) == (state, 0)


@pytest.mark.parametrize("trouble", ["a changed byte", "another node's", "a full disk"])
async def test_a_cache_that_cannot_be_believed_is_not_served(running, start, folder, monkeypatch, trouble):
    path = folder / cache_files.RECEIVED_FILE
    if trouble == "a changed byte":
        path.write_bytes(path.read_bytes().replace(b"agentic", b"agentiC", 1))
    elif trouble == "a full disk":
        monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(28, "No space left on device")))
        running[0].receive(telling(answer(record(), status=STATUS_REVOKED)))
        assert (await running[1].Get(GET)).state == pb.STATE_REVOKED
    cache, stub = await start("b" if trouble == "another node's" else "a")
    cache.update_cells(seeing(record()))

    with pytest.raises(grpc.aio.AioRpcError, match="not yet heard from the aggregator"):
        await stub.Get(GET)


async def test_a_watch_tells_of_a_revocation_in_its_break_and_of_expiry(running, start):
    cursor = (await running[1].Watch(WatchRequest()).read()).cursor
    running[0].receive(telling(cursor=2, ended=[Ended(sequence=1, status=STATUS_REVOKED, cursor=2)]))
    running[0].receive(telling(answer(record(2, lasts=timedelta(seconds=0.5))), cursor=3))
    cache, stub = await start()
    cache.update_cells(seeing(record()))

    await stub.Get(GET)
    stream = stub.Watch(WatchRequest(cursor=cursor))

    update = await stream.read()
    assert ([each.sequence for each in update.ended], update.cursor) == ([1], 3)
    async with asyncio.timeout(30):
        while update.answers[0].state != pb.STATE_EXPIRED:
            update = await stream.read()
            assert not update.ended
    assert (await stub.Get(GET)).state == pb.STATE_EXPIRED


async def test_the_picker_gets_the_largest_context_first_then_the_fastest_and_what_only_fits_apart(running):
    cache, stub = running
    fast, slow, small, new = (record(n, model_name=name) for n, name in enumerate(["z", "a", "small", "new"], 1))
    fast.tiers[1].warm.turn_ms.p95, small.certified_context, small.fits_context = 100, 4096, 8192
    cache.update_cells(seeing(fast, slow, small, new))
    cache.receive(telling(*map(answer, (slow, small, fast))))

    for needed, groups in ((8192, [["z", "a"], ["small"], ["new"]]), (0, [["z", "a", "small"], [], ["new"]])):
        picked = await stub.Pick(PickRequest(min_context=needed))
        assert [[each.model for each in group] for group in (picked.serving, picked.fitting, picked.others)] == groups


async def test_any_user_may_ask_and_no_second_agent_takes_the_socket(running, folder):
    assert [(folder / name).stat().st_mode & 0o777 for name in ("s", "keys.pem")] == [0o666, 0o644]
    (folder / "notes").write_text("mine")

    for name, words in (("s", "another program"), ("none/s", "No such file"), ("notes", "in use"), ("s" * 99, "long")):
        with pytest.raises(ConfigError, match=words):
            async with answer_socket.serving(running[0], folder / name, configured=True):
                pass
    assert ((await running[1].Get(GET)).sequence, (folder / "notes").read_text()) == (1, "mine")


def stated(age_s):
    [made] = with_statement([answer(record())], statement(1, age_s=age_s))
    return made


async def test_the_newest_statement_is_relayed_and_outlasts_a_restart(running, start):
    cache, stub = running
    cache.receive(telling(stated(100)))
    newer = statement(1)

    cache.receive(Update(statement=newer))
    cache.receive(Update(statement=statement(1, age_s=-3600)))  # would pass for fresh in an hour

    assert (await stub.Get(GET)).statement == newer
    cache, stub = await start()
    cache.update_cells(seeing(record()))
    assert (await stub.Get(GET)).statement == newer
    cache.receive(telling(stated(-3600)))
    got = await stub.Get(GET)
    assert (got.certified_context, got.HasField("statement")) == (8192, False)


async def test_a_watch_with_a_maximum_age_says_so_when_the_aggregator_falls_silent(running):
    cache, stub = running
    cache.receive(telling(stated(0)))
    stream = stub.Watch(WatchRequest(max_age_s=3600))
    usual = stub.Watch(WatchRequest())
    await usual.read()
    assert (await stream.read()).answers[0].state == pb.STATE_CERTIFIED

    cache.receive(Update(statement=statement(1, age_s=3599.5)))
    while (got := (await stream.read()).answers[0]).state == pb.STATE_CERTIFIED:
        pass
    assert (got.state, got.certified_context) == (pb.STATE_OUTDATED, 0)

    cache.receive(Update(statement=statement(1)))
    assert (await stream.read()).answers[0].certified_context == 8192
    cache.void_all("a reason", removed=True)
    assert (await usual.read()).answers[0].state == pb.STATE_REVOKED  # and it was sent no statements before


@pytest.mark.parametrize(("max_age_s", "state"), [(3600, pb.STATE_OUTDATED), (0, pb.STATE_EXPIRED)])
async def test_a_watch_notices_the_time_that_passed_while_the_host_slept(running, monkeypatch, max_age_s, state):
    clocks = Clocks(monkeypatch)
    monkeypatch.setattr("ctxcert.system.wall_clock._LOOK_EVERY_S", 0.02)
    cache, stub = running
    cache.receive(telling(stated(0)))
    stream = stub.Watch(WatchRequest(max_age_s=max_age_s))
    assert (await stream.read()).answers[0].state == pb.STATE_CERTIFIED
    await stub.Get(GET)  # by now the watch has set its timer

    clocks.wrong_by_s[""] = 7200 if max_age_s else 2 * DAY_S

    async with asyncio.timeout(10):
        assert (await stream.read()).answers[0].state == state


def serving_at(**records):
    return [BackendReport(name=name, cells=[CellReport(cell=each.cell)]) for name, each in records.items()]


@pytest.mark.parametrize("first", ["left", "right"])
async def test_two_backends_of_one_model_each_keep_their_own_past(start, first):
    """They differ only in their versions, so no fact says which became which."""
    cells = {"left": record(1, backend_version="1"), "right": record(2, tiers=1, backend_version="2")}
    upgraded = {"left": record(backend_version="3"), "right": record(backend_version="4")}
    cache, stub = await start()
    cache.update_cells(serving_at(**cells))
    cache.receive(telling(*map(answer, cells.values())))

    cache.update_cells(serving_at(**cells | {first: record(backend_version="5")}))
    cache.update_cells(serving_at(**upgraded))
    cache, stub = await start()
    cache.update_cells(serving_at(**upgraded))

    got = [await stub.Get(Query(model="m", facts={"backend_version": version})) for version in "34"]
    assert [(each.sequence, each.provisional_context) for each in got] == [(1, 8192), (2, 4096)]


@pytest.mark.parametrize(("old_is_configured", "offered"), [(True, 0), (False, 8192)])
async def test_a_figure_passes_to_another_address_only_if_the_server_has_moved(running, old_is_configured, offered):
    cache, stub = running
    old = [BackendReport(name="url")] if old_is_configured else []

    cache.update_cells([*old, *serving_at(other=record(backend_version="3"))])

    assert (await stub.Get(GET)).provisional_context == offered
