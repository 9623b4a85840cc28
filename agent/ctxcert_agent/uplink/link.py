"""The stream to the aggregator: inventories and the spool go out, leases and acknowledgements come in."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import grpc
import structlog
import tenacity

from ctxcert import __version__
from ctxcert.tiers import METHOD
from ctxcert.v1.agent_service_pb2 import Ack, AgentMessage, AggregatorMessage, Hello, Inventory
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceStub
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.leased_run import LeasedRun
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.answer_feed import HungUp, follow_answers, void_if_refused
from ctxcert_agent.uplink.leases import Leases
from ctxcert_agent.worker.abilities import ABILITIES

if TYPE_CHECKING:  # `ctxcert certify` has no identity, and need not load this
    from ctxcert_agent.uplink.credentials import Credentials

log = structlog.get_logger()

Stream = grpc.aio.StreamStreamCall[AgentMessage, AggregatorMessage]
_LONGEST_BACKOFF_S = 60
_WELCOME_LIMIT_S = 60
_LONGEST_IDENTITY_WAIT_S = 3600
_EXPIRED = "this node's identity has expired"


class _Renewed(Exception):
    """The identity was renewed. A channel's identity is fixed, so the new one needs a new stream."""


class Link:
    """The agent's end of the stream. `inventory` returns what to report, or None while that is not known."""

    def __init__(
        self,
        node: str,
        settings: Settings,
        spool: Spool,
        inventory: Callable[[], Inventory | None],
        cache: AnswerCache | None = None,
    ) -> None:
        self._settings = settings
        self._spool = spool
        self._inventory = inventory
        self._cache = cache
        self._hello = Hello(
            node=node,
            version=__version__,
            process=secrets.token_hex(8),
            labels=settings.labels,
            check_interval_s=settings.check_interval_s,
            abilities=sorted(ABILITIES),
            method=METHOD,
        )
        self._leases = Leases()
        self._has_news = asyncio.Event()  # there may be something to send
        self._has_received = asyncio.Event()  # a message came, so a run may be ready to start
        self._has_ca_changed = asyncio.Event()
        self._is_welcomed = False  # on the latest connection
        self._is_report_due = False
        self._is_run_refused = False  # the aggregator refused a result of the run in the spool
        self._sent_messages = 0  # of the spool, on this stream
        self._acknowledged_samples = 0
        self._clock_offset = timedelta()

    def send_news(self) -> None:
        """Send the inventory if it has changed, and whatever is new in the spool."""
        self._has_news.set()

    async def keep_reporting(self) -> None:
        """Send the inventory at every interval, even unchanged. That says that we are alive, and renews the lease."""
        while True:
            await asyncio.sleep(self._settings.check_interval_s)
            self._is_report_due = True
            self._has_news.set()

    async def next_run(self) -> LeasedRun:
        """Return the next leased run, once there is one and the spool is empty."""
        while not self._leases.has_waiting or self._spool.run_id:
            self._has_received.clear()
            await self._has_received.wait()
        return self._leases.start_next()

    async def keep_connected(self, credentials: Credentials) -> None:
        """Connect again and again, with backoff.

        Even a refusal is retried: an admin may fix its cause, and a restore command may still have to run.
        """
        while True:
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(HungUp),
                wait=tenacity.wait_random_exponential(multiplier=0.5, max=_LONGEST_BACKOFF_S),
                before_sleep=_log_retry,
            ):
                with attempt:
                    await self._connect_once(credentials)

    async def _connect_once(self, credentials: Credentials) -> None:
        """Run one connection. Return if the backoff should start over, and raise HungUp if it should grow."""
        if credentials.has_expired(self._aggregator_time()):  # at once, since an attempt to connect may hang
            self._void_answers(_EXPIRED)
        started = time.monotonic()
        self._is_welcomed = False
        try:
            await self.connect(credentials.channel(), credentials)
        except _Renewed:
            pass
        except HungUp as error:
            refusal = await self._refusal_by_tls(credentials)
            credentials.try_next_address()
            if refusal:
                self._void_answers(refusal.problem)
                raise refusal from None
            if time.monotonic() - started < _LONGEST_BACKOFF_S:
                raise
            log.warning("no link to the aggregator", reason=str(error))

    async def _refusal_by_tls(self, credentials: Credentials) -> HungUp | None:
        """Return the error to report if TLS is what keeps this node out, and None for any other cause."""
        if credentials.has_expired(self._aggregator_time()):
            return HungUp(_EXPIRED, "run `ctxcert agent join` again")
        if not self._is_welcomed and (refusal := await credentials.handshake_refusal()):
            return HungUp(refusal)
        return None

    def _void_answers(self, refusal: str) -> None:
        if self._cache:
            self._cache.void_all(refusal, removed=False)

    async def connect(self, channel: grpc.aio.Channel, credentials: Credentials | None = None) -> None:
        """Run one stream for as long as it lasts, and then raise HungUp."""
        async with channel:
            stream = AgentServiceStub(channel).Work(wait_for_ready=credentials is None)
            tasks: list[asyncio.Task[None]] = []
            try:
                await self._greet(stream, credentials)
                tasks.append(asyncio.create_task(self._receive(stream)))
                tasks.append(asyncio.create_task(self._send(stream)))
                if credentials:
                    tasks.append(asyncio.create_task(self._renew(channel, credentials)))
                if self._cache:
                    tasks.append(asyncio.create_task(follow_answers(channel, self._cache)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finished = [task for task in tasks if task.done()]
                finished[0].result()  # raises its error, if it had one
                raise HungUp("the aggregator hung up")
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                details = await stream.details()
                if self._cache:
                    void_if_refused(self._cache, await stream.code(), details, await stream.trailing_metadata())
                raise HungUp(f"the aggregator hung up: {details}") from None
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                self._leases.on_disconnected()

    async def _greet(self, stream: Stream, credentials: Credentials | None) -> None:
        """Send the hello, and take the aggregator's welcome."""
        self._hello.spooled_run_id = self._spool.run_id
        if credentials:
            credentials.introduce(self._hello)
        else:
            self._hello.generation = 1
        try:
            async with asyncio.timeout(_WELCOME_LIMIT_S):
                await stream.write(AgentMessage(hello=self._hello))
                message = await stream.read()
        except TimeoutError:
            raise HungUp("the aggregator did not answer") from None
        if not isinstance(message, AggregatorMessage):
            raise HungUp("the aggregator hung up")
        welcome = message.welcome
        self._is_welcomed = True
        if credentials:
            credentials.welcomed(welcome.addresses)
        log.info("connected", node=self._hello.node, address=credentials.identity.address if credentials else None)
        self._clock_offset = welcome.sent_at.ToDatetime(UTC) - datetime.now(UTC)
        self._sent_messages = 0
        self._leases.on_connected(welcome.lease_s)

    async def _send(self, stream: Stream) -> None:
        """Keep sending inventories and the spool's messages. An inventory goes first."""
        last_inventory = None
        while True:
            self._has_news.clear()
            inventory = self._inventory()
            if inventory is not None and (self._is_report_due or inventory != last_inventory):
                self._is_report_due = False
                last_inventory = inventory
                message = AgentMessage(inventory=inventory)
                message.inventory.sent_at.GetCurrentTime()
                message.inventory.unacknowledged_samples = max(0, self._spool.samples - self._acknowledged_samples)
                await stream.write(message)
            elif self._sent_messages < len(self._spool.messages):
                message = self._spool.messages[self._sent_messages]
                self._sent_messages += 1  # before the write, during which an ack may reset the count
                await stream.write(message)
            else:
                await self._has_news.wait()

    async def _receive(self, stream: Stream) -> None:
        """Act on the aggregator's messages until the stream ends."""
        while isinstance(message := await stream.read(), AggregatorMessage):
            if message.HasField("lease"):
                self._leases.add(message.lease)
            elif message.HasField("ack") and message.ack.run_id == self._spool.run_id:
                self._take_ack(message.ack)
            elif message.stop_run_id:
                self._leases.stop(message.stop_run_id)
            elif message.check_identity:
                self._has_ca_changed.set()
            self._has_received.set()

    def _take_ack(self, ack: Ack) -> None:
        """Take the acknowledgement of a sample, or of the run's end, which has no index and empties the spool."""
        if ack.refusal and not self._is_run_refused:
            log.error("the aggregator refused a result", run=ack.run_id, reason=ack.refusal)
            self._is_run_refused = True
            self._leases.stop(ack.run_id)
        if ack.HasField("index"):
            self._acknowledged_samples = ack.index + 1
        elif self._spool.has_ended:
            self._spool.clear(refused=self._is_run_refused)
            self._is_run_refused = False
            self._sent_messages = 0
            self._acknowledged_samples = 0

    async def _renew(self, channel: grpc.aio.Channel, credentials: Credentials) -> None:
        """Renew the identity when that is needed, and then raise _Renewed.

        The aggregator is asked each time, so no jump of this host's clock can bring a renewal on or hold it back.
        """
        certificate = credentials.identity.certificate
        life = certificate.not_valid_after_utc - certificate.not_valid_before_utc
        while True:
            self._has_ca_changed.clear()
            wait_s = min(life.total_seconds() / 20, _LONGEST_IDENTITY_WAIT_S)
            try:
                if await credentials.renew_if_needed(channel):
                    raise _Renewed
            except (grpc.aio.AioRpcError, OSError) as error:
                cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error)
                log.warning("identity not renewed", error=cause)
                wait_s = min(wait_s, self._settings.check_interval_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._has_ca_changed.wait()

    def _aggregator_time(self) -> datetime:
        return datetime.now(UTC) + self._clock_offset


def _log_retry(attempt: tenacity.RetryCallState) -> None:
    error = attempt.outcome.exception() if attempt.outcome else None
    log.warning("no link to the aggregator", reason=str(error), retry_in_s=round(attempt.upcoming_sleep, 1))
