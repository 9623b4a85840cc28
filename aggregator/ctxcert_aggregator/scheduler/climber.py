"""Moving one job up its ladder: ask the judge, then lease the next run, wait, back off or issue the record."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import structlog

from ctxcert.abilities import missing, needed_for
from ctxcert.v1.agent_service_pb2 import AggregatorMessage, Lease
from ctxcert.v1.control_service_pb2 import Progress
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, STAGE_EXTRA, Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.judge.climb import extras, stored
from ctxcert_aggregator.judge.climb.attempts import failed_in_a_row, interruption
from ctxcert_aggregator.judge.climb.deadline import up_to, within
from ctxcert_aggregator.judge.climb.forecast import remaining_s
from ctxcert_aggregator.judge.climb.ladder import Ladder, climb_ladder
from ctxcert_aggregator.judge.climb.plan import is_worth_judging, next_run, still_wanted
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.samples.incidents import with_last_silence
from ctxcert_aggregator.rules import outcomes
from ctxcert_aggregator.rules.jobs import ATTENDED
from ctxcert_aggregator.rules.queue import Job, Start
from ctxcert_aggregator.scheduler import experiments
from ctxcert_aggregator.scheduler.lookout import Lookout
from ctxcert_aggregator.scheduler.new_records import new_record
from ctxcert_aggregator.scheduler.run_stopper import RunStopper
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.scheduler.watchers import Watchers
from ctxcert_aggregator.store import ladders, runs
from ctxcert_aggregator.store.db.core import Refused, Store, StoreFailed

log = structlog.get_logger()

_PAUSE_PER_FAILED_RUN = timedelta(seconds=1)
_NO_TIME_TO_RECHECK = (
    "the time ran out before fresh turns had checked the stored samples, which are kept; raise --max-time"
)


class _NextRun(NamedTuple):
    job_id: str
    run: Run  # not yet leased
    lookout: Lookout


class Climber:
    def __init__(
        self,
        store: Store,
        sessions: Sessions,
        watchers: Watchers,
        *,
        rules: Rules,
        secret: bytes,
        wake: Callable[[], None],
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._watchers = watchers
        self._rules = rules
        self._secret = secret
        self._wake = wake
        self._due_for_extras: dict[str, Job] = {}  # by id, and only within one pass
        self.deadlines: dict[str, datetime] = {}  # by the id of an attended job
        self._next_runs: dict[str, _NextRun] = {}  # by node, of the job that this pass judged last there
        self.stopper = RunStopper(store, sessions)

    def begin_pass(self) -> None:
        """Forget the runs that were planned in the last pass, since their evidence may have changed."""
        self._next_runs.clear()

    async def issue_what_waits(self) -> None:
        """Issue the records of the jobs whose extra run this pass has not started. No record waits for one."""
        while self._due_for_extras:
            _, job = self._due_for_extras.popitem()
            await self.advance(job, with_extras=False)

    async def advance(self, job: Job, start: Start | None = None, *, with_extras: bool = True) -> None:
        """Judge a job's evidence and act on the result. A run is leased only with the plan's `start`."""
        judged = self._next_runs.pop(job.node, None)
        if start and judged and judged.job_id == job.id:
            await self._start(job, judged, start)
            return
        evidence = await ladders.evidence(self._store, job.id, _now())
        if evidence is None:
            return
        try:
            await self._judge(job, evidence, start, with_extras)
        except StoreFailed:
            raise
        except Exception as error:  # one node's evidence must never stop the fleet
            if job.cause == ATTENDED:
                raise
            log.exception("judging failed", node=job.node, cell=job.cell_id)
            await ladders.retry_later(self._store, job.id, f"its evidence could not be judged: {error!r}", _now())

    async def _judge(self, job: Job, evidence: Evidence, start: Start | None, with_extras: bool) -> None:
        self._due_for_extras.pop(job.id, None)
        recheck = await asyncio.to_thread(stored.recheck, evidence) if evidence.stored_runs else None
        if isinstance(recheck, stored.Disagreement):
            await self._leave_stored_samples(job, evidence, recheck, start)
            return
        ladder, known = await asyncio.to_thread(_ladder_and_known, evidence)
        planned = recheck or next_run(evidence, ladder)
        now = _now()
        if fault := outcomes.lowest_fault(known):
            tier, why = fault
            is_leak = any(sample.company.facts_of_others for sample in evidence.samples)
            await ladders.disprove_others(self._store, job.id, tier, why, now, is_leak=is_leak)
        if job.cause == ATTENDED:
            await experiments.end_disproved(self._store, job, evidence, ladder, now)
        deadline = self.deadlines.get(job.id)
        if deadline and now >= deadline:
            if recheck:
                self._watchers.tell(job.id, Refused(_NO_TIME_TO_RECHECK))
            else:
                await self._issue(job, replace(evidence, out_of_time=planned is not None))
            return
        if deadline and start:
            start = start._replace(until=deadline)
            if not recheck:
                in_time = await asyncio.to_thread(within, evidence, ladder, (deadline - now).total_seconds())
                planned = next_run(evidence, in_time)
        if planned is None:
            if with_extras and await self._go_on_to(extras.extra_runs(evidence, ladder), job, known, start):
                return
            await self._finish(job, evidence, known, now)
            self._wake()
            return
        upcoming = _NextRun(job.id, planned, Lookout(evidence, planned.tier_tokens))
        if start is None:
            not_before = now + _PAUSE_PER_FAILED_RUN * failed_in_a_row(evidence)
            await ladders.continue_job(self._store, job.id, outcomes.lowest_failure(known), not_before, now)
            if job.cause != ATTENDED:  # which may have a deadline, and is planned for that when it starts
                self._next_runs[job.node] = upcoming
        elif (run := await self._start(job, upcoming, start)) and job.id in self._watchers:
            self._watchers.tell(job.id, Progress(run=run, remaining_s=self._remaining_s(job.id, evidence, ladder)))

    async def _start(self, job: Job, upcoming: _NextRun, start: Start) -> Run | None:
        """Lease a job's next run and send it. Return the run, or None if it cannot be leased now."""
        run = await self._lease(job, upcoming.run)
        if run:
            self.stopper.expect(job.node, run, upcoming.lookout)
            self._send(job, run, start.until)
        return run

    def _remaining_s(self, job_id: str, evidence: Evidence, ladder: Ladder) -> float | None:
        seconds = remaining_s(evidence, ladder)
        if seconds is None or job_id not in self.deadlines:
            return seconds
        return min(seconds, max(0, (self.deadlines[job_id] - _now()).total_seconds()))

    async def _go_on_to(self, extra_runs: list[Run], job: Job, ladder: Ladder, start: Start | None) -> bool:
        """Lease the next extra run, or offer the job to this pass's plan. Return False if the record is due now."""
        now = _now()
        session = self._sessions.get(job.node)
        if session is None:
            return False
        runs = [run for run in extra_runs if not missing(needed_for(run), session.abilities)]
        if start and start.until:
            runs = [run for run in runs if extras.least_seconds(run) < (start.until - now).total_seconds()]
        if not runs:
            return False
        if start is None:
            await ladders.continue_job(self._store, job.id, outcomes.lowest_failure(ladder), now, now)
            self._due_for_extras[job.id] = job
            return True
        run = await self._lease(job, runs[0])
        if run:
            self._send(job, run, start.until)
            self._watchers.tell(job.id, Progress(run=run, remaining_s=extras.least_seconds(run)))
        return run is not None

    async def _leave_stored_samples(
        self, job: Job, evidence: Evidence, why: stored.Disagreement, start: Start | None
    ) -> None:
        """Go on without the stored samples. In a fleet, a backend that could not be asked is asked again later."""
        error = interruption(evidence)
        if error and why.change == stored.Change.UNKNOWN and job.cause != ATTENDED:
            log.warning("job set back", node=job.node, model=job.model, error=error.message)
            await ladders.retry_later(self._store, job.id, error.message, _now())
            return
        log.info("stored samples set aside", node=job.node, model=job.model, reason=why.sentence)
        self._watchers.tell(job.id, Progress(note=f"The stored samples are not used, since {why.sentence}."))
        await ladders.start_afresh(self._store, job.id, _now(), withdraw=why.change == stored.Change.WORSE)
        await self.advance(job, start)

    async def _lease(self, job: Job, planned: Run) -> Run | None:
        if job.node not in self._sessions:
            return None
        try:
            return await ladders.lease(self._store, job.id, planned, self._rules.max_runs, _now())
        except StoreFailed:
            # The lease may have been committed all the same. The agent's next hello closes a run that it never got.
            self._sessions.hang_up(job.node, "the store failed")
            raise

    def _send(self, job: Job, run: Run, until: datetime | None) -> None:
        """Send a leased run, even if the agent has come back on another stream: nothing else would close the run."""
        session = self._sessions.get(job.node)
        if session is None:
            return
        if missing(needed_for(run), session.abilities):
            return  # an older agent has connected since the lease, and its hello closes the run
        log.info("run leased", node=job.node, model=job.model, run=run.id, tier_tokens=run.tier_tokens)
        lease = Lease(run=run, is_urgent=job.ignores_windows)
        if until:
            lease.stop_after_s = max(0, (until - _now()).total_seconds())
        session.send(AggregatorMessage(lease=lease))

    async def _finish(self, job: Job, evidence: Evidence, ladder: Ladder, now: datetime) -> None:
        """Issue the record of a ladder that needs no more runs.

        In a fleet, a ladder that was broken off is tried again instead. Its record would understate the cell for weeks.
        """
        error = interruption(evidence)
        if error is None or job.cause == ATTENDED:
            await self._issue(job, evidence)
            return
        log.warning("job set back", node=job.node, model=job.model, error=error.message)
        await ladders.continue_job(self._store, job.id, outcomes.lowest_failure(ladder), not_before=now, now=now)
        await ladders.retry_later(self._store, job.id, with_last_silence(error.message, evidence), now)

    async def _issue(self, job: Job, evidence: Evidence) -> None:
        now = _now()
        new = await asyncio.to_thread(new_record, evidence, job.node, now)
        data = await ladders.conclude(
            self._store,
            job.id,
            new,
            secret=self._secret,
            fleet_level=self._rules.fleet_level,
            retry=outcomes.deserves_retry(new.record),
            now=now,
        )
        if data:
            issued = Record.FromString(data)
            log.info("record issued", node=job.node, model=job.model, sequence=issued.sequence, summary=issued.summary)
            if job.cause == ATTENDED and (note := await experiments.what_stays(self._store, job, issued, now)):
                self._watchers.tell(job.id, Progress(note=note))
            self._watchers.tell(job.id, Progress(record=issued, remaining_s=0))

    async def took_sample(self, node: str, sample: Sample) -> None:
        """Act on a sample that has been stored and acknowledged. Only `ctxcert certify` has a watcher."""
        if self._watchers:
            await self._took_watched_sample(node, sample)
        else:
            self.stopper.took_sample(node, sample)

    async def _took_watched_sample(self, node: str, sample: Sample) -> None:
        """Tell a watcher of a new sample and the time left, and stop a long run as soon as it has decided its tier."""
        current = await runs.current(self._store, node)
        if current is None or current.job_id is None:
            return
        if current.run.stage != STAGE_CONFIRM and current.job_id not in self._watchers:
            return
        if current.run.stage == STAGE_EXTRA or not is_worth_judging(sample):
            self._watchers.tell(current.job_id, Progress(sample=sample))
            return
        evidence = await ladders.evidence(self._store, current.job_id, _now())
        if evidence is None:
            return
        ladder = await asyncio.to_thread(climb_ladder, evidence)
        if current.job_id in self.deadlines and current.run.stage == STAGE_CONFIRM:
            # The deadline may have had this tier confirmed before its turn.
            ladder = await asyncio.to_thread(up_to, evidence, ladder, current.run)
        is_wanted = still_wanted(current.run, ladder) or stored.may_be_recheck(current.run, evidence)
        if not is_wanted and node in self._sessions:
            self._sessions[node].stop(current.run.id)
        left_s = self._remaining_s(current.job_id, evidence, ladder)
        self._watchers.tell(current.job_id, Progress(sample=sample, remaining_s=left_s))


def _ladder_and_known(evidence: Evidence) -> tuple[Ladder, Ladder]:
    """Return the ladder as far as it has climbed, and the same with the tier of a round that disagreed."""
    ladder = climb_ladder(evidence)
    return ladder, outcomes.with_round(ladder, evidence)


def _now() -> datetime:
    return datetime.now(UTC)
