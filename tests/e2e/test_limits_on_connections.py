"""A client that opens too much harms neither the service nor the other clients."""

import asyncio
import contextlib
import socket
import stat
import subprocess
import sys

import grpc
import pytest

from ctxcert import limits
from ctxcert.system.connections import allow_many_connections
from ctxcert.trust.identity import tls_channel
from ctxcert.v1.admin_service_pb2 import ListNodesRequest
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.certificate_service_pb2 import ListKeysRequest, ListRequest, Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from ctxcert_agent.uplink import answer_cache, answer_socket
from ctxcert_aggregator.rpc.admin import Admin
from tests.agent.uplink.test_answer_cache import GET, seeing, telling
from tests.support.command import DECLARED_TOML, wait_until
from tests.support.dashboard import Dashboard
from tests.support.fleet_in_process import until
from tests.support.signed_records import answer, record

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
# Holds idle connections until its stdin closes.
HOARDER = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
held = [socket.socket(socket.AF_UNIX) for _ in range(int(sys.argv[2]))]
for each in held:
    each.connect(sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def hoarder(path, count):
    argv = [sys.executable, "-S", "-c", HOARDER, path, str(count)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


@contextlib.asynccontextmanager
async def agents_socket(folder):
    """Serve one certificate. Gives the cache, and a function that opens a new connection."""
    cache = answer_cache.AnswerCache("a", folder, folder / "keys.pem")
    cache.update_cells(seeing(record()))
    cache.receive(telling(answer(record())))
    async with answer_socket.serving(cache, folder / "s", configured=True), contextlib.AsyncExitStack() as stack:

        def connect():
            channel = grpc.aio.insecure_channel(f"unix:{folder}/s", [("grpc.use_local_subchannel_pool", 1)])
            stack.push_async_callback(channel.close)
            return CertificateServiceStub(channel)

        yield cache, connect


async def refusal_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await call
    assert refusal.value.code() == EXHAUSTED
    return refusal.value.details()


async def test_a_process_that_hoards_connections_loses_only_its_own(folder, monkeypatch):
    monkeypatch.setattr(limits, "SOCKET_CONNECTIONS", 8)
    async with agents_socket(folder) as (cache, connect):
        watch = connect().Watch(WatchRequest())
        await watch.read()
        with hoarder(folder / "s", 100) as process:
            await asyncio.to_thread(process.stdout.readline)

            assert (await connect().Get(GET)).state == STATE_CERTIFIED
            cache.receive(telling(answer(record()), cursor=2))
            assert (await watch.read()).cursor == 2


async def test_only_the_agent_may_go_round_the_limits(folder):
    async with agents_socket(folder):
        assert [stat.S_IMODE((folder / name).stat().st_mode) for name in ("s", ".s")] == [0o666, 0o600]
    assert not (folder / "s").exists()


@pytest.mark.parametrize("most", [4, pytest.param(limits.SOCKET_STREAMS, marks=pytest.mark.long)])
async def test_watchers_up_to_the_limit_are_served_and_leave_room_for_calls(folder, monkeypatch, most):
    monkeypatch.setattr(limits, "SOCKET_STREAMS", most)
    async with agents_socket(folder) as (_, connect):
        stubs = [connect() for _ in range(4)]
        watches = [stubs[number % 4].Watch(WatchRequest()) for number in range(most)]
        assert all(update.answers for update in await asyncio.gather(*(watch.read() for watch in watches)))

        other = connect()
        assert "streams are open on this socket" in await refusal_of(other.Watch(WatchRequest()).read())
        assert (await other.Get(GET)).state == STATE_CERTIFIED

        watches[0].cancel()
        await until(lambda: can_watch(other))


async def can_watch(stub):
    with contextlib.suppress(grpc.aio.AioRpcError):
        return (await stub.Watch(WatchRequest()).read()).caught_up
    return False


async def test_the_socket_refuses_a_large_request(folder):
    async with agents_socket(folder) as (_, connect):
        await refusal_of(connect().Get(Query(node="x" * limits.SOCKET_MESSAGE_BYTES)))


@pytest.mark.long
def test_1100_idle_connections_leave_an_agent_with_1024_files_at_work(fleet, scripted):
    fleet.start()
    backend = scripted()
    agent = fleet.agent("a", backend.url, backend=f"raw = true\n{DECLARED_TOML}")
    agent.real_process = True
    agent.start(prefix=["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"])
    [certificate] = wait_until(fleet.valid, 200)
    path = agent.state / "agent.sock"

    with hoarder(path, 1100) as process, grpc.insecure_channel(f"unix:{path}") as channel:
        process.stdout.readline()
        asked_before = len(backend.paths)
        wait_until(lambda: len(backend.paths) > asked_before + 20)  # the agent goes on checking its backend
        stub = CertificateServiceStub(channel)
        wait_until(lambda: stub.Get(Query(model_digest="00"), timeout=60).sequence == certificate.sequence)

        assert stub.Get(Query(model_digest="00"), timeout=60).status == STATUS_VALID
        assert fleet.valid() == [certificate]
    assert not agent.said("Too many open files")


async def reader_of(fleet, name):
    identity = await fleet.join(name, await fleet.token(role=ROLE_READER), as_agent=False)
    return tls_channel(identity.address, identity.ca, identity.pem)


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
async def test_one_identity_cannot_take_the_aggregators_calls_or_streams(aggregator, monkeypatch):
    monkeypatch.setattr(limits, "MEMBER_STREAMS", 2)
    monkeypatch.setattr(limits, "MEMBER_CALLS", 1)
    entered = asyncio.Event()

    async def stall(self, request, context):
        entered.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Admin, "ListNodes", stall)
    fleet = await aggregator()
    async with await reader_of(fleet, "greedy") as channel, await reader_of(fleet, "modest") as other_channel:
        greedy = CertificateServiceStub(channel)
        watches = [greedy.Watch(WatchRequest()) for _ in range(2)]
        await asyncio.gather(*(watch.read() for watch in watches))
        assert "greedy has 2 streams open" in await refusal_of(greedy.Watch(WatchRequest()).read())
        assert (await greedy.ListKeys(ListKeysRequest())).keys

        stalled = AdminServiceStub(channel).ListNodes(ListNodesRequest())
        await entered.wait()
        assert "greedy has 1 calls open" in await refusal_of(greedy.ListKeys(ListKeysRequest()))
        modest = CertificateServiceStub(other_channel)
        assert await can_watch(modest)
        assert (await modest.ListKeys(ListKeysRequest())).keys
        await refusal_of(modest.List(ListRequest(page_token="x" * limits.MESSAGE_BYTES)))

        stalled.cancel()
        watches[0].cancel()
        await until(lambda: can_watch(greedy))


@pytest.mark.alone
@pytest.mark.long
@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
async def test_the_join_port_closes_surplus_connections_at_once_and_silent_ones_later(aggregator, monkeypatch):
    monkeypatch.setattr(limits, "JOIN_CONNECTIONS", 3)
    monkeypatch.setattr(limits, "HANDSHAKE_S", 3)
    fleet = await aggregator()
    streams = [await asyncio.open_connection("127.0.0.1", fleet.config.ports.join) for _ in range(5)]
    endings = [asyncio.create_task(reader.read()) for reader, _ in streams]

    closed_at_once, _ = await asyncio.wait(endings, timeout=1)
    await asyncio.wait_for(asyncio.gather(*endings), 15)
    for _, writer in streams:
        writer.close()

    assert len(closed_at_once) == 2
    assert (await fleet.join("a")).name == "a"


def test_idle_connections_do_not_lock_the_dashboard(tmp_path):
    allow_many_connections()
    with Dashboard(tmp_path) as dashboard, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", dashboard.port)
        count = limits.DASHBOARD_CONNECTIONS
        idle = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(count)]

        assert dashboard.get("/api/fleet").status == 200
        assert idle[0].recv(1) == b""
        idle[1].sendall(b"GET /api/fleet HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert idle[1].recv(12) == b"HTTP/1.1 200"
        assert dashboard.get("/" + "a" * 8000).status == 404
        assert dashboard.get("/" + "a" * limits.DASHBOARD_LINE_BYTES).status == 400
