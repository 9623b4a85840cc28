"""The service that agents dial."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

import grpc
import structlog

from ctxcert.abilities import abilities_of
from ctxcert.system.service import run_together
from ctxcert.text.times import stamp
from ctxcert.v1.agent_service_pb2 import Ack, AgentMessage, AggregatorMessage, Hello, Inventory, Welcome
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceServicer
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_CELL_CHANGED, Error, Sample
from ctxcert_aggregator.judge.intake import nonsense_in, problem_with_inventory
from ctxcert_aggregator.rpc.access import Context, Peer, check_expiry, peer, refuse
from ctxcert_aggregator.rpc.sample_batches import Outcome, SampleBatches
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Session, Sessions
from ctxcert_aggregator.scheduler.spot_checker import is_spot_check
from ctxcert_aggregator.store import deliveries, inventories, members, nodes, presence, runs
from ctxcert_aggregator.store.db.core import Refused, Store

log = structlog.get_logger()

_LONGEST_INTERVAL_S = 86_400
_MOST_UNACKNOWLEDGED = 8  # samples of one stream, which are held in memory

# A stream's samples that are being stored, in order. None says that no more will come.
_Unacknowledged = asyncio.Queue[tuple[Sample, Outcome] | None]


class Agents(AgentServiceServicer):
    def __init__(self, store: Store, sessions: Sessions, scheduler: Scheduler, addresses: Sequence[str] = ()) -> None:
        self._addresses = addresses
        self._store = store
        self._sessions = sessions
        self._scheduler = scheduler
        self._samples = SampleBatches(store)

    async def Work(self, request_iterator: AsyncIterator[AgentMessage], context: Context) -> None:  # type: ignore[override]
        messages = aiter(request_iterator)
        first = await anext(messages, None)
        if first is None:
            return  # the agent has gone, and gRPC prints a traceback for a refusal that it cannot deliver
        hello = first.hello
        caller = peer.get(Peer())  # there is none on the private socket of `ctxcert certify`
        session = await self._greet(hello, caller, context)
        receiver = asyncio.create_task(self._receive(hello.node, caller, session, messages))
        receiver.add_done_callback(lambda _: session.outbox.put_nowait(None))
        checking = asyncio.create_task(self._scheduler.spot_checker.keep_checking(hello.node, session))
        try:
            while (outgoing := await session.outbox.get()) is not None:
                if isinstance(outgoing, members.CaReplaced):  # on this code, every release voids its certificates
                    await refuse(context, grpc.StatusCode.UNAUTHENTICATED, outgoing)
                elif isinstance(outgoing, Refused):
                    await refuse(context, grpc.StatusCode.ABORTED, outgoing)
                else:
                    await context.write(outgoing)
            await receiver  # which raises whatever ended it
        finally:
            receiver.cancel()
            checking.cancel()
            self._leave(hello.node, session)
            log.info("agent left", node=hello.node)
            # A read that meets our own refusal fails, and asyncio would print that as a traceback.
            await asyncio.gather(receiver, return_exceptions=True)

    async def _greet(self, hello: Hello, caller: Peer, context: Context) -> Session:
        """Open a session for the agent that sent this hello, or refuse the agent."""
        if not hello.node or not 0 < hello.check_interval_s <= _LONGEST_INTERVAL_S:
            raise Refused("the first message must be a hello with a node and a check interval")
        if caller.name and hello.node != caller.name:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{caller.name} may not speak for {hello.node[:64]}")
        if not caller.name:
            await nodes.add_local(self._store, hello.node)
        session = Session(
            process=hello.process, enrolment=caller.enrolment, abilities=abilities_of(hello), ca=caller.ca
        )
        earlier = self._sessions.get(hello.node)
        has_rival = earlier is not None and earlier.process != hello.process
        if not has_rival:  # the place is taken with no await in between, so that two cannot both find it free
            self._sessions.hang_up(hello.node, "the agent opened another stream")
            self._sessions[hello.node] = session
        now = datetime.now(UTC)
        welcome = Welcome(sent_at=stamp(now), lease_s=runs.LEASE.total_seconds(), addresses=self._addresses)
        session.send(AggregatorMessage(welcome=welcome))
        try:
            if caller.name:  # a removal just before this found no session to hang up on
                await members.admit(self._store, caller.name, caller.enrolment, caller.ca)
            if refusal := await presence.greet(self._store, hello, has_rival, now):
                log.warning("agent refused", node=hello.node, peer=context.peer(), reason=refusal)
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, refusal)
        except BaseException:
            self._leave(hello.node, session)
            raise
        log.info("agent connected", node=hello.node, peer=context.peer())
        return session

    def _leave(self, node: str, session: Session) -> None:
        if self._sessions.get(node) is session:
            del self._sessions[node]
            self._scheduler.wake()

    async def _receive(self, node: str, caller: Peer, session: Session, messages: AsyncIterator[AgentMessage]) -> None:
        """Store what the agent sends, in order, until its stream ends or another takes its place."""
        unacknowledged: _Unacknowledged = asyncio.Queue(_MOST_UNACKNOWLEDGED)
        await run_together(
            self._read(node, caller, session, messages, unacknowledged),
            self._acknowledge(node, session, unacknowledged),
        )

    async def _read(
        self,
        node: str,
        caller: Peer,
        session: Session,
        messages: AsyncIterator[AgentMessage],
        unacknowledged: _Unacknowledged,
    ) -> None:
        """Take each message. In a large fleet a sample is left to wait for others, since its agent measures on."""
        latest: Outcome | None = None
        async for message in messages:
            check_expiry(caller)
            if self._sessions.get(node) is not session:
                break
            if message.HasField("sample") and not is_spot_check(message.sample.run_id):
                latest = self._samples.add(node, message.sample)
                unacknowledged.put_nowait((message.sample, latest))
                if unacknowledged.full() or not self._sessions.are_many():
                    await self._catch_up(latest, unacknowledged)
            else:
                await self._catch_up(latest, unacknowledged)
                await self._take_other(node, session, message)
        await self._catch_up(latest, unacknowledged)
        unacknowledged.put_nowait(None)

    async def _catch_up(self, latest: Outcome | None, unacknowledged: _Unacknowledged) -> None:
        """Return once all of a stream's samples, up to its latest, are stored and acknowledged."""
        if latest and not latest.done():
            self._samples.hurry()
        await unacknowledged.join()

    async def _acknowledge(self, node: str, session: Session, unacknowledged: _Unacknowledged) -> None:
        """Acknowledge each sample once it is stored. Only then is it looked at.

        A failure of the store ends the stream, so the samples after it are not refused for the gap that it left.
        """
        while waiting := await unacknowledged.get():
            sample, outcome = waiting
            result = await outcome
            if isinstance(result, Refused):
                _send_ack(node, session, sample, result)
            elif isinstance(result, Exception):
                raise result
            else:
                _send_ack(node, session, sample)
                if result:
                    await self._scheduler.climber.took_sample(node, sample)
            unacknowledged.task_done()

    async def _take_other(self, node: str, session: Session, message: AgentMessage) -> None:
        if message.HasField("inventory"):
            await self._take_inventory(node, session, message.inventory)
        elif message.HasField("sample"):
            self._take_spot_sample(node, session, message.sample)
        elif message.HasField("run_end"):
            ack = await self._end_run(node, message.run_end)
            session.send(AggregatorMessage(ack=ack))

    async def _take_inventory(self, node: str, session: Session, inventory: Inventory) -> None:
        now = datetime.now(UTC)
        if problem := problem_with_inventory(inventory):
            # Nobody can tell what the node has now, so its records must not stay valid.
            empty = Inventory(hindrance=problem, sent_at=inventory.sent_at)
            await inventories.take_from_fleet(self._store, node, empty, now)
            raise Refused(problem)
        if session.enrolment:
            changed = await inventories.take_from_fleet(self._store, node, inventory, now)
        else:
            changed = await inventories.take_from_certify(self._store, node, inventory, now)
        if changed or not session.reported.is_set():
            session.reported.set()
            self._scheduler.wake()

    def _take_spot_sample(self, node: str, session: Session, sample: Sample) -> None:
        try:
            self._scheduler.spot_checker.take_sample(node, sample)
        except Refused as refusal:
            _send_ack(node, session, sample, refusal)
        else:
            _send_ack(node, session, sample)

    async def _end_run(self, node: str, end: RunEnd) -> Ack:
        if problem := nonsense_in(end):
            end.error.CopyFrom(Error(kind=ERROR_KIND_CELL_CHANGED, message=f"the end of the run has {problem}"))
        try:
            if is_spot_check(end.run_id):
                await self._scheduler.spot_checker.take_end(node, end)
            else:
                await deliveries.end_run(self._store, node, end, datetime.now(UTC))
        except Refused as refusal:
            return Ack(run_id=end.run_id, refusal=str(refusal))
        return Ack(run_id=end.run_id)


def _send_ack(node: str, session: Session, sample: Sample, refusal: Refused | None = None) -> None:
    ack = Ack(run_id=sample.run_id, index=sample.index)
    if refusal:
        ack.refusal = str(refusal)
        log.warning("sample refused", node=node, reason=ack.refusal)
    session.send(AggregatorMessage(ack=ack))
