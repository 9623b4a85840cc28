"""Carrying out one leased run: make sure it is welcome, measure, and see that the cell is still the same."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from ctxcert.errors import ConfigError
from ctxcert.facts import changed_facts
from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_CELL_CHANGED, ERROR_KIND_SETUP, Error, Sample
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_agent.cells.describe import Found, find_cell
from ctxcert_agent.cells.poller import Watch, as_error
from ctxcert_agent.config import Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs import users
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.runs.supervisor import supervise
from ctxcert_agent.worker.assignment import Assignment

log = structlog.get_logger()

_DRAINING_S = 120
_CHECKS_TO_STAY_AWAY = 10  # from a user who was turned away, and has yet to try again


@dataclass
class Task:
    run: Run
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    yielded_to: str = ""

    def give_way(self, why: str) -> None:
        self.yielded_to = why
        self.stop.set()


async def _acquire(watch: Watch, task: Task) -> bool:
    """Wait for a check to end, unless the run is called off or the check never will."""
    while watch.lock.locked():
        if task.stop.is_set() or watch.hindrance:
            return False
        await asyncio.sleep(0.05)
    return await watch.lock.acquire()


class Runner:
    def __init__(
        self, settings: Settings, watches: list[Watch], spool: Spool, drain: Drain, on_news: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._watches = watches
        self._spool = spool
        self._on_news = on_news
        self._away_until: dict[str, float] = {}
        self._drain = drain

    def hindrance(self) -> str:
        stuck = next((watch.hindrance for watch in self._watches if watch.hindrance), "")
        return self._drain.hindrance or self._spool.hindrance() or stuck

    def close_interrupted(self) -> None:
        """End the run that the last process left. Its samples count if its cell is still here."""
        spool = self._spool
        if spool.run_id and not spool.has_ended:
            sound = self._watch_of(spool.cell_id) and not spool.is_damaged
            doubt = Error(kind=ERROR_KIND_CELL_CHANGED, message="the agent stopped in mid-run, and cannot vouch for it")
            self._finish(RunEnd(cut_short=True, agent_died=True, error=None if sound else doubt))

    async def carry_out(self, task: Task) -> None:
        log.info("run started", run=task.run.id, cell=task.run.cell_id, tier_tokens=task.run.tier_tokens)
        spooled, watch = self._spool.begin(task.run.id, task.run.cell_id), self._watch_of(task.run.cell_id)
        if not spooled or self.hindrance():
            end = RunEnd(error=Error(kind=ERROR_KIND_BUSY, message=self.hindrance() or "the spool cannot be written"))
        elif watch is None:
            end = RunEnd(error=Error(kind=ERROR_KIND_SETUP, message="this node has no such cell"))
        elif not await _acquire(watch, task):
            end = RunEnd(cut_short=True)
        else:
            try:
                end = await self._on_backend(watch, task)
            finally:
                watch.lock.release()
        if end.HasField("error") or end.cut_short:
            await self._drain.restore()
        self._finish(end)

    def _watch_of(self, cell_id: str) -> Watch | None:
        return next((watch for watch in self._watches if cell_id in watch.found), None)

    def _finish(self, end: RunEnd) -> None:
        end.run_id, end.sample_count = self._spool.run_id, len(self._spool.messages)
        log.info(
            "run ended", run=end.run_id, samples=end.sample_count, cut_short=end.cut_short, error=end.error.message
        )
        self._spool.add(AgentMessage(run_end=end))
        self._on_news()

    async def _on_backend(self, watch: Watch, task: Task) -> RunEnd:
        attended = self._settings.attended
        try:
            if task.run.cell_id not in watch.found:
                raise Failure(ERROR_KIND_SETUP, "this node has no such cell")
            if not attended:
                await self._make_room(watch, task)
            end = await self._measure(watch, task)
        except (Failure, ConfigError, OSError) as error:
            end = RunEnd(error=as_error(error))
        if self._spool.messages and (change := await self._change(watch, task.run.cell_id)):
            end = RunEnd(error=change)
        # The aggregator hears of a change before it hears of the run's end, and so issues nothing in between.
        if not attended and (watch.is_overdue or end.error.kind not in (0, ERROR_KIND_BUSY)):
            await watch.check()
        return end

    async def _make_room(self, watch: Watch, task: Task) -> None:
        target = watch.found[task.run.cell_id].target
        if time.monotonic() < self._away_until.get(target.url, 0):
            raise Failure(ERROR_KIND_BUSY, f"a user came to {target.backend} a moment ago")
        await self._drain.prepare_for(watch.source)
        if not await users.becomes_free(target, _DRAINING_S if watch.source.drain else 0):
            if watch.source.drain:  # a failure backs off, where a deferral would drain it again every minute
                raise Failure(ERROR_KIND_SETUP, f"{target.backend} is still in use {_DRAINING_S} s after its drain")
            raise Failure(ERROR_KIND_BUSY, f"{target.backend} is in use")
        if change := await self._change(watch, task.run.cell_id):
            raise Failure(change.kind, change.message)
        for report in watch.report.cells if watch.report else ():
            report.ClearField("check")  # it would be sent again all through the run, as if it were new

    async def _measure(self, watch: Watch, task: Task) -> RunEnd:
        found = watch.found[task.run.cell_id]

        async def on_sample(sample: Sample) -> None:
            if not self._spool.add(AgentMessage(sample=sample)):
                task.give_way("the spool is full")
            elif sample.disturbance and not self._settings.attended:
                task.give_way(sample.disturbance)
            self._on_news()

        if task.stop.is_set():
            return RunEnd(cut_short=True)
        lookout = asyncio.create_task(self._look_out(found, task))
        try:
            # Not under the state directory: contenox adopts settings from the folders above its own, such as a home.
            with tempfile.TemporaryDirectory(prefix="ctxcert-") as scratch:
                cache_dir = self._settings.cache_dir
                assignment = Assignment(task.run, found.cell, found.target, found.pids, cache_dir, Path(scratch))
                end = await supervise(assignment, on_sample, task.stop)
        finally:
            lookout.cancel()
        if task.yielded_to and not end.HasField("error"):
            return RunEnd(error=Error(kind=ERROR_KIND_BUSY, message=task.yielded_to))
        end.cut_short = task.stop.is_set() and not end.HasField("error")
        return end

    async def _look_out(self, found: Found, task: Task) -> None:
        if self._settings.attended or not BACKENDS[found.target.backend or ""].has_one_slot:
            return
        with contextlib.suppress(Failure):  # the worker finds that out too
            await users.newcomer(found.target)
            pause_s = _CHECKS_TO_STAY_AWAY * self._settings.check_interval_s
            self._away_until[found.target.url] = time.monotonic() + pause_s
            task.give_way(f"a user came to {found.target.backend}")

    async def _change(self, watch: Watch, cell_id: str) -> Error | None:
        found = watch.found[cell_id]
        try:
            now = await find_cell(found.target, self._settings.cache_dir)
        except Failure:
            return None  # gone is not changed, and the samples that show it going must count
        except Exception as error:
            change = as_error(error).message
        else:
            if now.cell.id == cell_id:
                watch.found[cell_id] = now  # a restart gives it other processes
                return None
            change = ", ".join(changed_facts(found.cell, now.cell))
        return Error(kind=ERROR_KIND_CELL_CHANGED, message=f"the cell changed during the measurement: {change}")
