"""Seeded mixes of faults. After each, no reader may take a withdrawn record for valid beyond the age that it asked for.

The aggregator, its store, the agent's cache, feed and socket, and both clients are real. The samples are scripted.
"""

import asyncio
import contextlib
import random

import grpc
import pytest

from ctxcert import facts
from ctxcert.answers.freshness import AHEAD_TOLERANCE_S
from ctxcert.reader.client import Client
from ctxcert.tiers import METHOD
from ctxcert.v1.admin_service_pb2 import RecertifyRequest, RevokeCertificateRequest, RotateKeyRequest, Selector
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, STATE_EXPIRED, Answer
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.certificate_service_pb2_grpc import (
    CertificateServiceServicer,
    CertificateServiceStub,
    add_CertificateServiceServicer_to_server,
)
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from ctxcert_agent.uplink import answer_socket
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.answer_feed import follow_answers
from ctxcert_agent.worker.abilities import ABILITIES
from ctxcert_aggregator.scheduler.clock import Clock
from tests.aggregator.scheduler.test_renewals import POLICY, NoisyAgent
from tests.support.clocks import DAY_S, Clocks, hurry
from tests.support.fleet_in_process import until
from tests.support.simulator import known_cell

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

MAX_AGE_S = 300
STEPS = 40
QUERY = Query(node="a", model_digest="00", backend="llama-server")


def cell_with(version):
    cell = known_cell(model_digest="sha256:00", driver_version=str(version))
    cell.facts["backend"].text = "llama-server"
    cell.id = facts.cell_id(cell)
    return cell


class Replayer(CertificateServiceServicer):
    says = Answer()

    async def Get(self, request, context):
        return self.says


class World:
    def __init__(self, fleet, clocks, go_reader, seed):
        self.fleet = fleet
        self.clocks = clocks
        self.go_reader = go_reader
        self.random = random.Random(seed)
        self.home = fleet.folder / "host"
        self.keys = self.home / "keys.pem"
        self.version = 1
        self.agent_process = contextlib.AsyncExitStack()
        self.link = contextlib.AsyncExitStack()
        self.is_linked = False
        self.has_started_ahead = False
        self.withdrawn_at = {}  # by sequence number, in true time
        self.expired = set()
        self.overheard = []
        self.history = []
        self.seen = set()
        self.last_reason = ""

    async def begin(self, stack):
        self.home.mkdir()
        await self.fleet.apply(POLICY)
        self.agent = NoisyAgent(self.fleet, await self.fleet.join("a"), [cell_with(self.version)])
        self.fleet.agents.append(self.agent)
        login = await self.fleet.join("picker", await self.fleet.token(role=ROLE_READER), as_agent=False)
        (self.home / "login").mkdir()
        login.save(self.home / "login")
        self.replayer = Replayer()
        server = grpc.aio.server()
        add_CertificateServiceServicer_to_server(self.replayer, server)
        server.add_insecure_port(f"unix:{self.home}/replay.sock")
        await server.start()
        stack.push_async_callback(server.stop, 0)
        stack.push_async_callback(self.agent_process.aclose)
        stack.push_async_callback(self.link.aclose)
        self.sources = {
            "agent": {"socket": self.home / "agent.sock"},
            "aggregator": {"identity": self.home / "login", "node": "a"},
            "replay": {"socket": self.home / "replay.sock"},
        }
        await self.restart_reader()
        await self.restart_agent()
        await self.heal()

    # The steps

    async def revoke(self):
        for (sequence,) in self.fleet.rows("SELECT sequence FROM records WHERE latest = 1 AND status = 1"):
            await self.fleet.admin.RevokeCertificate(RevokeCertificateRequest(sequence=sequence, reason="a test"))

    async def change_cell(self):
        self.version += 1
        self.agent.cells = [cell_with(self.version)]
        self.check_cells()
        if self.is_linked:
            with self.clocks.on("agent"):
                await self.agent.report()

    async def rotate_key(self):
        await self.fleet.admin.RotateKey(RotateKeyRequest())

    async def cut_link(self):
        await self.link.aclose()
        await self.agent.hang_up()
        self.is_linked = False

    async def mend_link(self):
        await self.cut_link()
        with self.clocks.on("agent"):
            await self.agent.connect(abilities=sorted(ABILITIES), method=METHOD)
            channel = await self.link.enter_async_context(self.agent.identity.channel())
            self.link.push_async_callback(stop, asyncio.create_task(follow_answers(channel, self.cache)))
        self.is_linked = True

    async def restart_agent(self):
        await self.cut_link()
        await self.agent_process.aclose()
        with self.clocks.on("agent"):
            self.cache = AnswerCache("a", self.home, self.keys)
            serving = answer_socket.serving(self.cache, self.home / "agent.sock", configured=True)
            await self.agent_process.enter_async_context(serving)
        self.check_cells()

    async def restart_aggregator(self):
        await self.cut_link()
        await self.fleet.close()
        with self.clocks.on("aggregator"):
            await self.fleet.start()
        self.has_started_ahead = self.clocks.wrong_by_s["aggregator"] > 0

    async def restart_reader(self):
        self.clients = {
            name: Client(**where, keys=self.keys, max_age_s=MAX_AGE_S, timeout_s=60)
            for name, where in self.sources.items()
        }

    async def jump_clock(self):
        """Make one host's clock wrong, and the other's right."""
        host = self.random.choice(["aggregator", "aggregator", "agent"])
        seconds = self.random.choice([1200, 1200, -1200, 40 * DAY_S, -40 * DAY_S, 0])
        self.clocks.wrong_by_s |= {"aggregator": 0, "agent": 0, host: seconds}

    async def pass_time(self):
        self.clocks.skip(self.random.choice([100, 400, 400, 1200]))

    async def heal(self):
        """Undo every fault. Every reader must then get a certificate again, unaided."""
        self.clocks.wrong_by_s |= {"aggregator": 0, "agent": 0}
        await self.cut_link()
        if (await self.raw("aggregator")).cell_id != self.agent.cells[0].id:
            await self.mend_link()
            await self.cut_link()
        if (await self.raw("aggregator")).state != STATE_CERTIFIED:
            await self.fleet.admin.Recertify(RecertifyRequest(selector=Selector(nodes=["a"])))  # ends any back-off
            await self.mend_link()
            await self.agent.finish()
        await self.mend_link()

        async def all_is_well():
            await self.agent.report()
            tokens = [await self.ask("python", name) for name in ("agent", "aggregator")]
            return all(tokens)

        try:
            await until(all_is_well)
        except TimeoutError:
            pytest.fail(f"no certificate, although all is well: {self.last_reason} {self.history}")
        assert [await self.ask("go", name) for name in ("agent", "aggregator")] == [1024, 1024]

    def check_cells(self):
        self.cache.update_cells([BackendReport(name="backend", cells=[CellReport(cell=self.agent.cells[0])])])

    # The check

    async def raw(self, name):
        sockets = {"aggregator": self.fleet.state / "admin.sock"}
        path = sockets.get(name) or self.sources[name]["socket"]
        async with grpc.aio.insecure_channel(f"unix:{path}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
            return await CertificateServiceStub(channel).Get(QUERY)

    async def ask(self, language, name):
        """Return the tokens that a reader is given, and fail if it may not have them."""
        asked_at = self.clocks.time()
        if language == "python":
            advice = await asyncio.to_thread(self.clients[name].context, "00", backend="llama-server")
            sequence = advice.record.sequence if advice.record else None
        else:
            # The Go program goes by the machine's clock, so to it every statement looks that much older.
            max_age = f"{MAX_AGE_S + self.clocks.spare_s}s"
            advice = await asyncio.to_thread(self.go_reader, **self.sources[name], keys=self.keys, max_age=max_age)
            sequence = (await self.raw(name)).sequence
        self.seen.add((name, advice.state))
        if not advice.tokens:
            self.last_reason = advice.reason
        if advice.tokens and sequence in self.withdrawn_at:
            late_s = asked_at - self.withdrawn_at[sequence]
            assert late_s <= MAX_AGE_S + AHEAD_TOLERANCE_S, (
                f"{language} took withdrawn record {sequence} from the {name} after {late_s:.0f} s: {self.history}"
            )
        return advice.tokens

    async def check(self):
        told = await self.raw("aggregator")
        assert not (told.state == STATE_CERTIFIED and told.sequence in self.expired), self.history
        if told.state == STATE_EXPIRED:
            self.expired.add(told.sequence)
        for (sequence,) in self.fleet.rows("SELECT sequence FROM records WHERE status <> ?", STATUS_VALID):
            self.withdrawn_at.setdefault(sequence, self.clocks.time())
        for name in ("agent", "aggregator"):
            await self.ask("python", name)
            await self.ask("go", name)
        # An aggregator that starts with its clock ahead cannot know that. Agents drop its statements; a thief need not.
        if told.state == STATE_CERTIFIED and not self.has_started_ahead:
            self.overheard.append(told)
        last_of_each = list({answer.sequence: answer for answer in self.overheard}.values())
        for old in last_of_each:
            spliced = Answer()
            spliced.CopyFrom(old)
            spliced.statement.CopyFrom(self.overheard[-1].statement)
            bare = Answer()
            bare.CopyFrom(old)
            bare.ClearField("statement")
            for self.replayer.says in (old, spliced, bare):
                await self.ask("python", "replay")
        if last_of_each:
            self.replayer.says = self.random.choice(last_of_each)
            await self.ask("go", "replay")

    async def take(self, *steps):
        for step in steps:
            self.history.append(step)
            await getattr(self, step)()
            await self.check()


async def stop(task):
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


WEIGHTS = {
    "revoke": 3,
    "change_cell": 2,
    "rotate_key": 1,
    "cut_link": 3,
    "mend_link": 1,
    "restart_agent": 2,
    "restart_aggregator": 2,
    "restart_reader": 3,
    "jump_clock": 4,
    "pass_time": 7,
    "heal": 4,
}


@pytest.fixture
async def world(aggregator, go_reader, monkeypatch):
    hurry(monkeypatch)
    clocks = Clocks(monkeypatch, spare_s=DAY_S)
    async with contextlib.AsyncExitStack() as stack:

        async def begin(seed):
            with clocks.on("aggregator"):
                fleet = await aggregator(level="full")
            made = World(fleet, clocks, go_reader, seed)
            await made.begin(stack)
            return made

        yield begin


@pytest.mark.parametrize(("new_database", "seed"), [("sqlite", 2), ("postgres", 3)], indirect=["new_database"])
async def test_no_reader_takes_a_withdrawn_record_beyond_its_age(world, seed):
    made = await world(seed)

    await made.take(*made.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS), "heal")

    assert {("agent", "outdated"), ("replay", "outdated"), ("replay", "untrusted")} <= made.seen, made.history


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
@pytest.mark.parametrize("broken", ["age", "date"])
async def test_the_check_fails_when_the_product_is_broken(world, monkeypatch, broken):
    made = await world(0)
    if broken == "age":
        monkeypatch.setattr("ctxcert.reader.advice.why_outdated", lambda *_: None)
    else:
        monkeypatch.setattr(Clock, "_jump_s", lambda _: 0)
        made.clocks.wrong_by_s["aggregator"] = 1200

        async def is_dated_ahead():
            return (await made.raw("aggregator")).stated_at.seconds > made.clocks.time() + 600

        await until(is_dated_ahead)
    await made.take("cut_link", "revoke")
    made.clocks.skip(1200)

    with pytest.raises(AssertionError, match="python took withdrawn record"):
        await made.check()
