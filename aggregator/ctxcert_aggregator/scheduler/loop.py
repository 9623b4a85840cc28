"""The loop that keeps the fleet certified: queue what is due, judge what is new, and lease the next runs.

It remembers nothing. Every pass starts from the store, so a restart at any moment goes on where it was. Replicas all
make the same plan for the whole fleet, and each carries out the part for its own nodes.
"""

import asyncio
import contextlib
import time
from datetime import UTC, datetime, timedelta

import structlog

from ctxcert.v1.agent_service_pb2 import AggregatorMessage, Lease
from ctxcert.v1.control_service_pb2 import Progress
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.judge.attempts import failed_in_a_row, interruption
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.forecast import remaining_s
from ctxcert_aggregator.judge.ladder import climb_ladder
from ctxcert_aggregator.judge.plan import next_run, still_wanted
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.rules import outcomes
from ctxcert_aggregator.rules.queue import ATTENDED, Job, plan
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import jobs, ladders, presence, runs
from ctxcert_aggregator.store.db.core import Store, StoreFailed
from ctxcert_aggregator.store.records import NewRecord

log = structlog.get_logger()

_IDLE_S = 15
_FEW_AGENTS, _LONGEST_REST_S = 20, 1
_RETRY_PAUSE = timedelta(seconds=1)


class Scheduler:
    def __init__(self, store: Store, sessions: Sessions, rules: Rules, secret: bytes) -> None:
        self._store = store
        self._secret = secret
        self._sessions = sessions
        self._rules = rules
        self._wake = asyncio.Event()
        self._one_pass_at_a_time = asyncio.Lock()
        # Whoever attends a job: its progress, or why there will be no more.
        self.watchers: dict[str, asyncio.Queue[Progress | str]] = {}
        store.listeners.append(lambda _: self.wake())

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            pause_s: float = _RETRY_PAUSE.total_seconds()
            started = time.monotonic()
            try:
                pause_s = await self.take_pass()
            except StoreFailed as error:
                log.error("scheduling failed", error=str(error))
                for watcher in self.watchers.values():
                    watcher.put_nowait(str(error))
            # When a whole fleet reconnects, each agent wakes us, and passes must leave the store time to greet them.
            await asyncio.sleep(min(time.monotonic() - started, _LONGEST_REST_S) * (len(self._sessions) > _FEW_AGENTS))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._wake.wait()

    async def take_pass(self) -> float:
        """Gives the time until the next pass, should nothing happen before."""
        async with self._one_pass_at_a_time:
            rules = self._rules
            await self._report_presence()
            await jobs.queue_due(self._store, rules.fleet_level, _now())
            queue = await jobs.read_queue(self._store, _now())
            if unjudged := [job for job in queue.jobs if job.unjudged and job.host.is_ours]:
                for job in unjudged:
                    await self._advance(job)
                queue = await jobs.read_queue(self._store, _now())
            now, ready = _now(), self._sessions.ready()
            decided = plan(queue, ready | queue.connected_elsewhere, rules.windows, rules.max_runs, now)
            for node in ready & decided.stop.keys():
                self._sessions[node].stop(decided.stop[node])
            for job, until in decided.start:
                if job.host.is_ours:
                    await self._advance(job, start=True, until=until)
            waits = [(job.not_before - now).total_seconds() for job in queue.jobs if job.not_before > now]
            return min([_IDLE_S, *waits])

    async def _report_presence(self) -> None:
        ready = {node: self._sessions[node] for node in self._sessions.ready()}
        for node in await presence.report(self._store, {node: each.enrolment for node, each in ready.items()}):
            if self._sessions.get(node) is ready[node]:
                self._sessions.hang_up(node, "this replica no longer answers for the node")

    async def _advance(self, job: Job, start: bool = False, until: datetime | None = None) -> None:
        evidence = await ladders.evidence(self._store, job.id, _now())
        if evidence is None:
            return
        try:
            await self._judge(job, evidence, start, until)
        except StoreFailed:
            raise
        except Exception as error:  # one node's evidence must never stop the fleet
            if job.cause == ATTENDED:
                raise
            log.exception("judging failed", node=job.node, cell=job.cell_id)
            await ladders.set_back(self._store, job.id, f"its evidence could not be judged: {error!r}", _now())

    async def _judge(self, job: Job, evidence: Evidence, start: bool, until: datetime | None) -> None:
        ladder = await asyncio.to_thread(climb_ladder, evidence)
        planned, now = next_run(evidence, ladder), _now()
        if fault := outcomes.lowest_fault(ladder):
            await ladders.disprove_others(self._store, job.id, *fault, now)
        if planned and start:
            if run := await self._lease(job, planned, until):
                self._tell(job.id, Progress(run=run, remaining_s=remaining_s(evidence, ladder)))
            return
        pause = _RETRY_PAUSE * failed_in_a_row(evidence)
        if planned:
            await ladders.carry_on(self._store, job.id, outcomes.lowest_failure(ladder), now + pause, now)
            return
        if (error := interruption(evidence)) and job.cause != ATTENDED:
            # A ladder that was broken off gives no record, which would understate the cell for weeks.
            log.warning("job set back", node=job.node, model=job.model, error=error.message)
            await ladders.carry_on(self._store, job.id, outcomes.lowest_failure(ladder), now, now)
            await ladders.set_back(self._store, job.id, error.message, now)
        else:
            await self._issue(job, evidence)
        self.wake()

    async def _lease(self, job: Job, planned: Run, until: datetime | None) -> Run | None:
        session = self._sessions.get(job.node)
        try:
            run = await ladders.lease(self._store, job.id, planned, self._rules.max_runs, _now()) if session else None
        except StoreFailed:
            # The lease may have been committed all the same. The agent's next hello closes a run that it never got.
            self._sessions.hang_up(job.node, "the store failed")
            raise
        # Even if the agent has come back on another stream meanwhile: nothing else would close this run.
        if run and (session := self._sessions.get(job.node)):
            log.info("run leased", node=job.node, model=job.model, run=run.id, tier_tokens=run.tier_tokens)
            left_s = max(0, (until - _now()).total_seconds()) if until else None
            session.send(AggregatorMessage(lease=Lease(run=run, stop_after_s=left_s)))
        return run

    async def _issue(self, job: Job, evidence: Evidence) -> None:
        now = _now()
        record = await asyncio.to_thread(issue_record, evidence, job.node, now)
        earlier = [past.run.id for past in evidence.runs if past.earlier_job]
        finding = NewRecord(record, outcomes.measuring_ms(evidence), earlier)
        level, retry = self._rules.fleet_level, outcomes.deserves_retry(record)
        if data := await ladders.conclude(self._store, job.id, finding, self._secret, level, retry, now):
            record = Record.FromString(data)
            log.info("record issued", node=job.node, model=job.model, sequence=record.sequence, summary=record.summary)
            self._tell(job.id, Progress(record=record, remaining_s=0))

    async def took_sample(self, node: str, sample: Sample) -> None:
        """Stop a long run as soon as it has decided its tier."""
        run, job_id = await runs.open_run(self._store, node) or (Run(), None)
        if not job_id or not (run.stage == STAGE_CONFIRM or job_id in self.watchers):
            return
        if evidence := await ladders.evidence(self._store, job_id, _now()):
            ladder = await asyncio.to_thread(climb_ladder, evidence)
            if not still_wanted(run, ladder) and (session := self._sessions.get(node)):
                session.stop(run.id)
            self._tell(job_id, Progress(sample=sample, remaining_s=remaining_s(evidence, ladder)))

    def _tell(self, job_id: str, progress: Progress) -> None:
        if watcher := self.watchers.get(job_id):
            watcher.put_nowait(progress)


def _now() -> datetime:
    return datetime.now(UTC)
