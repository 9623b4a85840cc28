"""Carrying out one leased run: make sure that the backend is free, measure, and check that the cell is the same."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import structlog

from ctxcert.errors import ConfigError
from ctxcert.facts import changed_facts
from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import (
    ERROR_KIND_BUSY,
    ERROR_KIND_CELL_CHANGED,
    ERROR_KIND_SETUP,
    ERROR_KIND_UNSPECIFIED,
    Error,
    Sample,
)
from ctxcert_agent import scratch
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_agent.cells import shortage
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.cells.poller import BackendPoller, as_error
from ctxcert_agent.config import Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs import restarts, users
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.idleness import Idleness
from ctxcert_agent.runs.leased_run import LeasedRun
from ctxcert_agent.runs.neighbours import Neighbours
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.runs.supervisor import supervise
from ctxcert_agent.target import Target
from ctxcert_agent.worker.assignment import Assignment

log = structlog.get_logger()

_DRAINING_S = 120  # how long a drained backend has to finish its users' requests
_CHECKS_TO_STAY_AWAY = 10  # time for a user who was turned away to try again
_LOCK_RETRY_S = 0.05
_NO_SUCH_CELL = "this node has no such cell"


class Runner:
    """Carries out runs, and puts their samples and their ends in the spool. It calls `on_news` after each."""

    def __init__(
        self, settings: Settings, pollers: list[BackendPoller], spool: Spool, drain: Drain, on_news: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._pollers = pollers
        self._spool = spool
        self._drain = drain
        self._on_news = on_news
        self._away_until: dict[str, float] = {}  # on the monotonic clock, by the backend's URL
        self._idleness = Idleness()
        self._neighbours = Neighbours()

    def blocked_reason(self) -> str:
        """Return why this node can take no run now. Empty if it can."""
        reasons = [self._drain.blocked_reason, self._spool.blocked_reason()]
        reasons += [poller.blocked_reason for poller in self._pollers]
        for reason in reasons:
            if reason:
                return reason
        return ""

    def close_interrupted(self) -> None:
        """End the run that the last process left. Its samples count if all are here, and so is its cell."""
        if not self._spool.run_id or self._spool.has_ended:
            return
        error = None
        if self._spool.is_damaged or self._poller_of(self._spool.cell_id) is None:
            error = Error(kind=ERROR_KIND_CELL_CHANGED, message="the agent stopped in mid-run, and cannot vouch for it")
        self._finish(RunEnd(cut_short=True, agent_died=True, error=error))

    async def carry_out(self, leased: LeasedRun) -> None:
        run = leased.run
        log.info("run started", run=run.id, cell=run.cell_id, tier_tokens=run.tier_tokens)
        end = await self._attempt(leased)
        if end.HasField("error") or end.cut_short:
            await self._drain.restore()
        self._finish(end)

    async def _attempt(self, leased: LeasedRun) -> RunEnd:
        """Begin the run in the spool and carry it out, unless something keeps it from starting."""
        is_spooled = self._spool.begin(leased.run.id, leased.run.cell_id)
        blocked_reason = self.blocked_reason()
        if blocked_reason or not is_spooled:
            return RunEnd(error=Error(kind=ERROR_KIND_BUSY, message=blocked_reason or "the spool cannot be written"))
        poller = self._poller_of(leased.run.cell_id)
        if poller is None:
            return RunEnd(error=Error(kind=ERROR_KIND_SETUP, message=_NO_SUCH_CELL))
        if not await _acquire(poller, leased):
            return RunEnd(cut_short=True)
        try:
            return await self._run_on_backend(poller, leased)
        finally:
            poller.lock.release()

    def _poller_of(self, cell_id: str) -> BackendPoller | None:
        for poller in self._pollers:
            if cell_id in poller.found:
                return poller
        return None

    def _finish(self, end: RunEnd) -> None:
        end.run_id = self._spool.run_id
        end.sample_count = len(self._spool.messages)
        log.info(
            "run ended", run=end.run_id, samples=end.sample_count, cut_short=end.cut_short, error=end.error.message
        )
        self._spool.add(AgentMessage(run_end=end))
        self._on_news()

    async def _run_on_backend(self, poller: BackendPoller, leased: LeasedRun) -> RunEnd:
        """Measure, and then check the cell again. The caller holds the poller's lock."""
        cell_id = leased.run.cell_id
        in_fleet = not self._settings.attended
        try:
            if cell_id not in poller.found:  # the check that we waited for may have lost it
                raise Failure(ERROR_KIND_SETUP, _NO_SUCH_CELL)
            if leased.run.HasField("spot_check"):
                end = await self._spot_check(poller, leased)
            else:
                if in_fleet:
                    await self._make_room(poller, cell_id, leased.may_displace)
                end = await self._measure(poller, leased)
                self._neighbours.note_end()
        except (Failure, ConfigError, OSError) as error:
            end = RunEnd(error=as_error(error))
        if self._spool.messages and (change := await self._cell_change(poller, cell_id)):
            end = RunEnd(error=change)
        # The aggregator must hear of a change before it hears of the run's end, so that it issues nothing in between.
        has_failed = end.error.kind not in (ERROR_KIND_UNSPECIFIED, ERROR_KIND_BUSY)
        if in_fleet and (has_failed or poller.is_overdue):
            await poller.check()
        return end

    async def _spot_check(self, poller: BackendPoller, leased: LeasedRun) -> RunEnd:
        """Take a spot check, or raise Failure if it could disturb someone. Nothing is drained for it."""
        target = poller.found[leased.run.cell_id].target
        await self._idleness.require(target, leased.run.spot_check, poller.source.spot_idle_s)
        if change := await self._cell_change(poller, leased.run.cell_id):
            raise Failure(change.kind, change.message)
        end = await self._measure(poller, leased)
        if end.error.kind != ERROR_KIND_BUSY:
            await self._idleness.discount_own_turns(target)
        return end

    async def _make_room(self, poller: BackendPoller, cell_id: str, may_displace: bool) -> None:
        """Drain the backend if the config says how. Raise Failure if it is in use or its cell has changed."""
        target = poller.found[cell_id].target
        if time.monotonic() < self._away_until.get(target.url, 0):
            raise Failure(ERROR_KIND_BUSY, f"a user came to {target.backend} a moment ago")
        await self._drain.prepare_for(poller.source)
        if poller.source.drain:
            if not await users.becomes_free(target, _DRAINING_S):
                # Not BUSY: a failure backs off, while a deferred run would drain the backend again every minute.
                raise Failure(ERROR_KIND_SETUP, f"{target.backend} is still in use {_DRAINING_S} s after its drain")
        elif not await users.becomes_free(target, 0):
            raise Failure(ERROR_KIND_BUSY, f"{target.backend} is in use")
        elif not may_displace:
            await self._neighbours.spare(target)
        await self._neighbours.note_run(target)
        if poller.found[cell_id].is_sketch:  # a run of it would be lost, since loading makes it another cell
            await find_cell(replace(target, may_load=True), self._settings.cache_dir)
        if change := await self._cell_change(poller, cell_id):
            raise Failure(change.kind, change.message)
        poller.clear_checks()

    async def _measure(self, poller: BackendPoller, leased: LeasedRun) -> RunEnd:
        """Have a worker take the run's turns, and spool its samples."""
        found = poller.found[leased.run.cell_id]

        async def on_sample(sample: Sample) -> None:
            if sample.HasField("error"):
                sample.error.backend_went_away = await restarts.went_away(found, self._settings.cache_dir)
            if not self._spool.add(AgentMessage(sample=sample)):
                leased.give_way("the spool is full")
            elif sample.disturbance and not self._settings.attended:
                leased.give_way(sample.disturbance)
            self._on_news()

        if leased.stop.is_set():
            return RunEnd(cut_short=True)
        lookout = asyncio.create_task(self._give_way_to_users(found.target, leased))
        try:
            with scratch.new_folder(self._settings.state_dir) as folder:
                assignment = Assignment(
                    run=leased.run,
                    cell=found.cell,
                    target=found.target,
                    pids=found.pids,
                    cache_dir=self._settings.cache_dir,
                    scratch=Path(folder),
                )
                end = await supervise(assignment, on_sample, leased.stop)
        finally:
            lookout.cancel()
        if end.HasField("error"):
            # A fleet leases nothing while a backend is down. `certify` would use up its tries in a few seconds.
            if self._settings.attended and self._spool.messages:
                await restarts.wait_for_return(found, self._settings.cache_dir, leased)
            end.cut_short = False
            return end
        if leased.gave_way_because:
            return RunEnd(error=Error(kind=ERROR_KIND_BUSY, message=leased.gave_way_because))
        end.cut_short = leased.stop.is_set()
        return end

    async def _give_way_to_users(self, target: Target, leased: LeasedRun) -> None:
        """Stop the run when a user comes to a backend with one slot, and keep away from that backend for a while."""
        if self._settings.attended or not BACKENDS[target.backend or ""].has_one_slot:
            return
        with contextlib.suppress(Failure):  # the worker meets the same failure, and reports it
            await users.wait_for_newcomer(target)
            pause_s = _CHECKS_TO_STAY_AWAY * self._settings.check_interval_s
            self._away_until[target.url] = time.monotonic() + pause_s
            leased.give_way(f"a user came to {target.backend}")

    async def _cell_change(self, poller: BackendPoller, cell_id: str) -> Error | None:
        """Read the cell again, and return an error if it is no longer the same."""
        before = poller.found[cell_id]
        try:
            after = await find_cell(before.target, self._settings.cache_dir)
        except Failure:
            return None  # a backend that is gone has not changed, and the samples that show it failing must count
        except Exception as error:
            if shortage.behind(error):
                return None
            change = as_error(error).message
        else:
            if after.cell.id == cell_id:
                poller.found[cell_id] = after  # a restart gives it other processes
                return None
            change = ", ".join(changed_facts(before.cell, after.cell))
        return Error(kind=ERROR_KIND_CELL_CHANGED, message=f"the cell changed during the measurement: {change}")


async def _acquire(poller: BackendPoller, leased: LeasedRun) -> bool:
    """Take the poller's lock once its check has ended. Return False if the run is stopped or the check is stuck."""
    while poller.lock.locked():
        if leased.stop.is_set() or poller.blocked_reason:
            return False
        await asyncio.sleep(_LOCK_RETRY_S)
    return await poller.lock.acquire()
