"""A real aggregator in the test's process, and an agent that answers from a script, over real TLS."""

import asyncio
import contextlib
import secrets
import shutil
import time
from datetime import UTC, datetime

import grpc

from ctxcert import facts
from ctxcert.trust import joining
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.agent_service_pb2 import AgentMessage, BackendReport, CellReport, Hello, Inventory
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceStub
from ctxcert.v1.cell_pb2 import RESULT_CLASS_RAW_BACKEND_CONTROL, Cell
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator import server
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_aggregator.store.audit import Act
from tests.support.command import pause_s, write_policy
from tests.support.fleet_processes import rows
from tests.support.network import free_ports


async def until(condition, limit_s=30):
    """Await `condition` until it gives something true, and return that."""
    started = time.monotonic()
    async with asyncio.timeout(limit_s):
        while not (value := await condition()):
            await asyncio.sleep(pause_s(time.monotonic() - started))
    return value


def cell(model="m", **more):
    values = {"backend": "llama-server", "model_name": model, "device_kind": "cpu", "backend_version": "b1"} | more
    made = Cell(result_class=RESULT_CLASS_RAW_BACKEND_CONTROL, facts=facts.known(FACT_SOURCE_BACKEND, **values))
    made.id = facts.cell_id(made)
    return made


def samples_for(run, per_token_ms=10):
    """Return the samples that a healthy backend would give."""
    taken = []
    cap = run.workload.output_tokens
    prompt = run.tier_tokens - cap
    for step in run.steps:
        turns = run.workload.history_turns if step.kind == pb.TURN_KIND_HISTORY else 1
        for position in [*range(1, turns + 1)] * step.count:
            cold = step.kind == pb.TURN_KIND_COLD
            reused = 0 if cold else prompt - 48
            sample = pb.Sample(
                run_id=run.id,
                index=len(taken),
                tier_tokens=run.tier_tokens,
                kind=step.kind,
                caller=pb.CALLER_RAW,
                nonce="n",
                fresh_nonce=cold,
                history_turn=position if step.kind == pb.TURN_KIND_HISTORY else 0,
                ending=pb.ENDING_LENGTH,
                first_output_ms=100,
                turn_ms=100 + cap * per_token_ms,
                decode_ms_per_token=per_token_ms,
                prompt_tokens=prompt,
                sent_tokens=prompt,
                completion_tokens=cap,
                stable_tokens=prompt - 48,
                new_tokens=48,
                reused_tokens=reused,
                prefilled_tokens=prompt - reused,
                output_cap_tokens=cap,
            )
            sample.started_at.GetCurrentTime()
            taken.append(sample)
    return taken


class Aggregator:
    def __init__(self, folder, **config):
        port, join_port = free_ports(2)
        self.folder = folder
        self.state = folder / "aggregator"
        self.config = AggregatorConfig(
            **{"address": f"127.0.0.1:{port}", "join_port": join_port, "level": "quick"} | config
        )
        self.agents = []
        self._task = None

    async def start(self):
        fresh = not state_dir.is_initialised(self.state)
        if fresh:
            await state_dir.initialise(self.state, Act(datetime.now(UTC)), self.config.database)
        self._task = asyncio.create_task(server.run(self.config, self.state))

        async def listening():
            if self._task.done():
                return self._task.result()  # raises whatever stopped it
            return (self.state / "admin.sock").exists()

        await until(listening)
        self._channel = grpc.aio.insecure_channel(
            f"unix:{self.state}/admin.sock", [("grpc.use_local_subchannel_pool", 1)]
        )
        await self._channel.channel_ready()
        self.admin = AdminServiceStub(self._channel)
        if fresh:
            await self.apply()

    def replica(self):
        """Return another aggregator on the same database, not yet started."""
        shared = self.config.model_dump(include={"database", "level", "max_runs"})
        other = Aggregator(self.folder / secrets.token_hex(2), **shared)
        other.state.mkdir(parents=True)
        shutil.copy(self.state / "authority.pem", other.state)
        return other

    async def close(self):
        for agent in self.agents:
            await agent.hang_up()
        await self._channel.close()
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def apply(self, changes=None, dry_run=False, name="test"):
        profile = load_policy(write_policy(self.folder, changes))["test"]
        profile.name = name
        return (await self.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=[profile], dry_run=dry_run))).changes

    async def token(self, **request):
        request = {"role": ROLE_AGENT, "uses": 1, "lifetime_s": 600} | request
        made = await self.admin.CreateToken(admin_pb.CreateTokenRequest(**request))
        return joining.parse_join_string(made.join_string)

    async def join(self, name, token=None, as_agent=True):
        home = self.folder / secrets.token_hex(4)
        home.mkdir()
        return await joining.join(token or await self.token(), name, home, as_agent=as_agent)

    async def agent(self, name="a", cells=None, **hello):
        """Return a scripted agent that has joined, connected and reported its cells."""
        agent = self.scripted(await self.join(name), cells)
        await agent.connect(**hello)
        return agent

    def scripted(self, identity, cells=None):
        self.agents.append(ScriptedAgent(self, identity, cells or [cell()]))
        return self.agents[-1]

    async def certificates(self, everything=False):
        return (await self.admin.ListCertificates(admin_pb.ListCertificatesRequest(all=everything))).certificates

    async def valid(self):
        return [each for each in await self.certificates() if each.status == STATUS_VALID]

    async def node(self, name="a"):
        listed = await self.admin.ListNodes(admin_pb.ListNodesRequest(all=True))
        return next(node for node in listed.nodes if node.name == name)

    async def waiting(self, words, name="a"):
        async def says():
            return any(words in job.waiting for job in (await self.node(name)).jobs)

        await until(says)

    async def set_state(self, name, state):
        return await self.admin.SetNodeState(admin_pb.SetNodeStateRequest(name=name, state=state))

    async def audit(self):
        return (await self.admin.ListAudit(admin_pb.ListAuditRequest(limit=1000))).entries

    @property
    def location(self):
        return self.config.database or self.state / "ctxcert.db"

    def rows(self, statement, *values):
        return rows(self.location, statement, *values)


class ScriptedAgent:
    def __init__(self, aggregator, identity, cells):
        self.aggregator = aggregator
        self.identity = identity
        self.cells = cells
        self.generation = 0
        self.process = secrets.token_hex(4)
        self.per_token_ms = 10
        self._channel = None
        self._unread = []

    async def connect(self, problems=(), **hello):
        await self.hang_up()
        self.generation += 1
        self._channel = self.identity.channel()
        self._unread = []
        self.stream = AgentServiceStub(self._channel).Work()
        usual = {"node": self.identity.name, "process": self.process, "generation": self.generation}
        await self.stream.write(AgentMessage(hello=Hello(**usual | {"check_interval_s": 0.05} | hello)))
        await self.read("welcome")
        await self.report(problems)

    async def hang_up(self):
        if self._channel:
            await self._channel.close()

    async def report(self, problems=(), check=None, **inventory):
        reports = [CellReport(cell=each, check=check) for each in self.cells]
        backend = BackendReport(name="backend", cells=reports, problems=problems)
        inventory = {"sent_at": datetime.now(UTC)} | inventory
        await self.stream.write(AgentMessage(inventory=Inventory(backends=[backend], **inventory)))
        await self.end(RunEnd(run_id="none"))  # answered in turn, so the inventory has been stored by then

    async def read(self, kind):
        """Return the next message of this kind. Those of other kinds are kept for later."""
        async with asyncio.timeout(30):
            while True:
                for message in self._unread:
                    if message.HasField(kind):
                        self._unread.remove(message)
                        return getattr(message, kind)
                self._unread.append(await self.stream.read())

    async def lease(self):
        return (await self.read("lease")).run

    async def send(self, sample):
        """Send a sample and return the refusal, which is empty when the sample was stored."""
        await self.stream.write(AgentMessage(sample=sample))
        return (await self.read("ack")).refusal

    async def end(self, end):
        await self.stream.write(AgentMessage(run_end=end))
        return (await self.read("ack")).refusal

    async def carry_out(self, run=None):
        run = run or await self.lease()
        samples = samples_for(run, self.per_token_ms)
        assert [await self.send(sample) for sample in samples] == [""] * len(samples)
        assert not await self.end(RunEnd(run_id=run.id, sample_count=len(samples)))
        return run

    async def finish(self):
        """Carry out runs until nothing is due on this node, and return them."""
        runs = []

        async def next_step():
            jobs = (await self.aggregator.node(self.identity.name)).jobs
            return "done" if not jobs else any(not job.waiting for job in jobs)

        runs.append(await self.carry_out())
        while await until(next_step) != "done":
            runs.append(await self.carry_out())
        return runs
