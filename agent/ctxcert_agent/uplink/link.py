"""The stream to the aggregator: inventories and the spool go out, leases and acknowledgements come in."""

import asyncio
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import grpc
import structlog
import tenacity

from ctxcert import __version__
from ctxcert.errors import CannotMeasure
from ctxcert.rpc.refusals import REMOVED
from ctxcert.v1.agent_service_pb2 import Ack, AgentMessage, AggregatorMessage, Hello, Inventory, Lease
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceStub
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.runner import Task
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import Certificates
from ctxcert_agent.uplink.credentials import Credentials

log = structlog.get_logger()

Stream = grpc.aio.StreamStreamCall[AgentMessage, AggregatorMessage]
_LONGEST_BACKOFF_S = 60
_WELCOME_LIMIT_S = 60
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.ALREADY_EXISTS)


class HungUp(CannotMeasure):
    pass


class _Renewed(Exception):
    """A channel's identity is fixed, so the new one needs a new stream."""


class Link:
    def __init__(
        self,
        node: str,
        settings: Settings,
        spool: Spool,
        inventory: Callable[[], Inventory | None],
        certificates: Certificates | None = None,
    ) -> None:
        self._certificates = certificates
        self._settings = settings
        self._spool = spool
        self._inventory = inventory
        self._hello = Hello(
            node=node,
            version=__version__,
            process=secrets.token_hex(8),
            labels=settings.labels,
            check_interval_s=settings.check_interval_s,
        )
        self._news = asyncio.Event()
        self._report_due = False
        self._waiting: list[Task] = []
        self._running: Task | None = None
        self._changed = asyncio.Event()
        self._refused = False
        self._sent = 0  # of the spool's messages, on this stream
        self._acknowledged = 0  # of its samples
        self._lease_s = 0.0
        self._lease_timer: asyncio.TimerHandle | None = None
        self._clock_offset = timedelta()

    def send_news(self) -> None:
        self._news.set()

    async def keep_reporting(self) -> None:
        """Even an inventory that has not changed says that we are alive, and renews the lease."""
        while True:
            await asyncio.sleep(self._settings.check_interval_s)
            self._report_due = True
            self._news.set()

    async def next_task(self) -> Task:
        """Only once the spool is empty."""
        while not self._waiting or self._spool.run_id:
            self._changed.clear()
            await self._changed.wait()
        self._running = self._waiting.pop(0)
        return self._running

    async def keep_connected(self, credentials: Credentials) -> None:
        def note(attempt: tenacity.RetryCallState) -> None:
            error = attempt.outcome.exception() if attempt.outcome else None
            log.warning("no link to the aggregator", reason=str(error), retry_in_s=round(attempt.upcoming_sleep, 1))

        while True:
            # Even a refusal is tried again: an admin may mend it, and a restore command may still be owed.
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(HungUp),
                wait=tenacity.wait_random_exponential(multiplier=0.5, max=_LONGEST_BACKOFF_S),
                before_sleep=note,
            ):
                with attempt:
                    await self._one_spell(credentials)

    async def _one_spell(self, credentials: Credentials) -> None:
        """Returns when the backoff should start over."""
        started = time.monotonic()
        try:
            await self.connect(credentials.channel(), credentials)
        except _Renewed:
            pass
        except HungUp as error:
            credentials.try_next_address()
            if credentials.identity.certificate.not_valid_after_utc < datetime.now(UTC) + self._clock_offset:
                raise HungUp("this node's identity has expired; run `ctxcert agent join` again") from None
            if time.monotonic() - started < _LONGEST_BACKOFF_S:
                raise
            log.warning("no link to the aggregator", reason=str(error))

    async def connect(self, channel: grpc.aio.Channel, credentials: Credentials | None = None) -> None:
        """One stream, for as long as it lasts."""
        async with channel:
            stream = AgentServiceStub(channel).Work(wait_for_ready=credentials is None)
            tasks: list[asyncio.Task[None]] = []
            try:
                await self._greet(stream, credentials)
                work = [self._receive(stream), self._send(stream), *([self._renew(credentials)] if credentials else [])]
                work += [_follow(channel, self._certificates)] if self._certificates else []
                tasks = [asyncio.create_task(each) for each in work]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                next(task for task in tasks if task.done()).result()
                raise HungUp("the aggregator hung up")
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                raise _hung_up(await stream.code(), await stream.details(), self._certificates) from None
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                self._lost()

    async def _greet(self, stream: Stream, credentials: Credentials | None) -> None:
        self._hello.spooled_run_id, self._hello.generation = self._spool.run_id, 1
        if credentials:
            credentials.introduce(self._hello)
        try:
            async with asyncio.timeout(_WELCOME_LIMIT_S):
                await stream.write(AgentMessage(hello=self._hello))
                message = await stream.read()
        except TimeoutError:
            raise HungUp("the aggregator did not answer") from None
        if not isinstance(message, AggregatorMessage):
            raise HungUp("the aggregator hung up")
        if credentials:
            credentials.welcomed(message.welcome.addresses)
        log.info("connected", node=self._hello.node, address=credentials.identity.address if credentials else None)
        self._clock_offset = message.welcome.sent_at.ToDatetime(UTC) - datetime.now(UTC)
        self._lease_s, self._sent = message.welcome.lease_s, 0
        if self._lease_timer:
            self._lease_timer.cancel()
            self._lease_timer = None

    def _lost(self) -> None:
        """A run goes on for as long as its lease, after which the fleet's cap no longer counts it."""
        self._waiting.clear()
        if self._running and not self._lease_timer:
            self._lease_timer = asyncio.get_running_loop().call_later(self._lease_s, self._running.stop.set)

    async def _send(self, stream: Stream) -> None:
        last = None
        while True:
            self._news.clear()
            inventory = self._inventory()
            if inventory is not None and (self._report_due or inventory != last):
                self._report_due, last, message = False, inventory, AgentMessage(inventory=inventory)
                message.inventory.sent_at.GetCurrentTime()
                message.inventory.unacknowledged_samples = max(0, self._spool.samples - self._acknowledged)
                await stream.write(message)
            elif self._sent < len(self._spool.messages):
                self._sent += 1
                await stream.write(self._spool.messages[self._sent - 1])
            else:
                await self._news.wait()

    async def _receive(self, stream: Stream) -> None:
        while isinstance(message := await stream.read(), AggregatorMessage):
            if message.HasField("lease"):
                self._take_lease(message.lease)
            elif message.HasField("ack") and message.ack.run_id == self._spool.run_id:
                self._take_ack(message.ack)
            elif message.stop_run_id:
                self._stop(message.stop_run_id)
            self._changed.set()

    def _take_lease(self, lease: Lease) -> None:
        self._waiting.append(task := Task(lease.run))
        if lease.HasField("stop_after_s"):  # by our own stopwatch, which neither a wrong clock nor a cut link stops
            asyncio.get_running_loop().call_later(lease.stop_after_s, task.stop.set)

    def _take_ack(self, ack: Ack) -> None:
        if ack.refusal and not self._refused:
            log.error("the aggregator refused a result", run=ack.run_id, reason=ack.refusal)
            self._refused = True
            self._stop(ack.run_id)
        if ack.HasField("index"):
            self._acknowledged = ack.index + 1
        elif self._spool.has_ended:
            self._spool.clear(refused=self._refused)
            self._refused, self._sent, self._acknowledged = False, 0, 0

    def _stop(self, run_id: str) -> None:
        for task in (self._running, *self._waiting):
            if task and task.run.id == run_id:
                task.stop.set()

    async def _renew(self, credentials: Credentials) -> None:
        while not await credentials.renew_if_due(datetime.now(UTC) + self._clock_offset):
            await asyncio.sleep(self._settings.check_interval_s)
        raise _Renewed


async def _follow(channel: grpc.aio.Channel, certificates: Certificates) -> None:
    try:
        async for update in CertificateServiceStub(channel).Watch(WatchRequest(cursor=certificates.cursor)):
            certificates.take(update)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:
            raise _hung_up(error.code(), error.details() or "", certificates) from None
        certificates.disown("it serves no certificates; upgrade it")
        await asyncio.Future()  # measuring goes on


def _hung_up(code: grpc.StatusCode, details: str, certificates: Certificates | None) -> HungUp:
    if certificates and (code in _REFUSALS or REMOVED in details):
        certificates.disown(details)
    return HungUp(f"the aggregator hung up: {details}")
