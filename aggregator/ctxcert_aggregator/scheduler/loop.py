"""The loop that keeps the fleet certified: queue what is due, judge what is new, and lease the next runs.

It remembers nothing. Every pass starts from the store, so a restart at any moment goes on where it was. Replicas all
make the same plan for the whole fleet, and each carries out the part for its own nodes.
"""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

import structlog

from ctxcert.system.service import run_together
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.rules.queue import Queue, plan
from ctxcert_aggregator.rules.skew import too_old_reason
from ctxcert_aggregator.scheduler.climber import Climber
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.scheduler.spot_checker import SpotChecker
from ctxcert_aggregator.scheduler.watchers import Watchers
from ctxcert_aggregator.store import jobs, presence
from ctxcert_aggregator.store.db.core import Refused, Store, StoreFailed
from ctxcert_aggregator.store.queue import read_queue

log = structlog.get_logger()

_IDLE_S = 15
_AFTER_FAILURE_S = 1
_SHORTEST_REST_S = 0.5
_LONGEST_REST_S = 1


class Scheduler:
    def __init__(self, store: Store, sessions: Sessions, rules: Rules, secret: bytes) -> None:
        self._store = store
        self._sessions = sessions
        self._rules = rules
        self._wake = asyncio.Event()
        self._one_pass_at_a_time = asyncio.Lock()
        self.watchers = Watchers()
        self.climber = Climber(store, sessions, self.watchers, rules=rules, secret=secret, wake=self.wake)
        self.spot_checker = SpotChecker(store, rules)
        store.listeners.append(lambda _: self.wake())

    def wake(self) -> None:
        """Have the next pass start as soon as it can."""
        self._wake.set()

    async def run(self) -> None:
        """Take one pass after another, and stop the runs that have decided their tier, until cancelled."""
        await run_together(self._take_passes(), self.climber.stopper.run())

    async def _take_passes(self) -> None:
        while True:
            self._wake.clear()
            started = time.monotonic()
            try:
                pause_s = await self.take_pass()
            except StoreFailed as error:
                log.error("scheduling failed", error=str(error))
                self.watchers.tell_all(error)
                pause_s = _AFTER_FAILURE_S
            await asyncio.sleep(self._rest_s(time.monotonic() - started))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._wake.wait()

    def _rest_s(self, pass_took_s: float) -> float:
        """Return the least time between two passes.

        A pass reads the whole queue, so in a large fleet each has to serve many events. And when such a fleet
        reconnects, each agent wakes the loop, and the store needs time to greet them.
        """
        if not self._sessions.are_many():
            return 0
        return min(max(pass_took_s, _SHORTEST_REST_S), _LONGEST_REST_S)

    async def take_pass(self) -> float:
        """Do all that is due now. Return the seconds until the next pass, should nothing happen before."""
        async with self._one_pass_at_a_time:
            self.climber.begin_pass()
            await self._report_presence()
            await jobs.queue_due(self._store, self._rules.fleet_level, datetime.now(UTC))
            queue = await self._judged_queue()
            self._refuse_impossible(queue)
            now = datetime.now(UTC)
            ready = self._sessions.ready()
            decided = plan(queue, ready | queue.connected_elsewhere, self._rules.windows, self._rules.max_runs, now)
            for node in ready & decided.stop.keys():
                self._sessions[node].stop(decided.stop[node])
            for start in decided.start:
                if start.job.node_status.is_ours:
                    await self.climber.advance(start.job, start)
                    self.spot_checker.make_way(start.job.node)
            await self.climber.issue_what_waits()
            waits_s = [(job.not_before - now).total_seconds() for job in queue.jobs if job.not_before > now]
            return min([_IDLE_S, *waits_s])

    async def _report_presence(self) -> None:
        """Tell the store who is connected here, and hang up on those that this replica no longer answers for."""
        ready = {node: self._sessions[node] for node in self._sessions.ready()}
        enrolments = {node: session.enrolment for node, session in ready.items()}
        for lost in await presence.report(self._store, enrolments):
            if self._sessions.get(lost.name) is not ready[lost.name]:
                continue  # that stream has ended meanwhile
            if lost.removed:
                self._sessions.hang_up_removed(lost.name)
            else:
                self._sessions.hang_up(lost.name, "this replica no longer answers for the node")

    def _refuse_impossible(self, queue: Queue) -> None:
        """Tell those who attend a job that its agent is too old for it. Other such jobs wait for an upgrade."""
        for job in queue.jobs:
            if job.missing_abilities and job.id in self.watchers:
                self.watchers.tell(job.id, Refused(too_old_reason(job.profile_name, job.missing_abilities)))

    async def _judged_queue(self) -> Queue:
        """Judge the new evidence of this replica's nodes, and return the queue as it is then."""
        queue = await read_queue(self._store, datetime.now(UTC))
        unjudged = [job for job in queue.jobs if job.unjudged and job.node_status.is_ours]
        if not unjudged:
            return queue
        for job in unjudged:
            await self.climber.advance(job)
        return await read_queue(self._store, datetime.now(UTC))
