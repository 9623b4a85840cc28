"""What every agent does: poll the backends, report, and carry out one run at a time."""

import asyncio
import contextlib

from ctxcert.system.service import run_together
from ctxcert.v1.agent_service_pb2 import BackendReport, Inventory
from ctxcert_agent import scratch
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.leased_run import LeasedRun
from ctxcert_agent.runs.runner import Runner
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.link import Link

_LINGER_S = 5  # a job's next run comes at once, and need not drain the server again


class Agent:
    """The pollers, the runner and the link, wired together. The caller connects the link."""

    def __init__(self, node: str, settings: Settings, drain: Drain, cache: AnswerCache | None) -> None:
        self._settings = settings
        self._drain = drain
        self._cache = cache
        self._pollers = [BackendPoller(source, settings) for source in settings.sources]
        spool = Spool(settings.state_dir)
        self._runner = Runner(settings, self._pollers, spool, drain, self._on_news)
        self.link = Link(node, settings, spool, self._inventory, cache)

    async def work(self) -> None:
        """Check every backend once, and then take runs, report and poll until cancelled."""
        scratch.remove_leftovers(self._settings.state_dir)
        first_checks = [poller.check() for poller in self._pollers]
        await run_together(*first_checks)
        self._runner.close_interrupted()
        self._on_news()
        loops = [self._take_runs(), self.link.keep_reporting()]
        if not self._settings.attended:
            loops += [poller.keep_checking(self._on_news) for poller in self._pollers]
        await run_together(*loops)

    def _reports(self) -> list[BackendReport]:
        return [poller.report for poller in self._pollers if poller.report]

    def _inventory(self) -> Inventory | None:
        """Return what to report, or None until every backend has been checked: a cell that is left out goes stale."""
        reports = self._reports()
        if len(reports) < len(self._pollers):
            return None
        if self._settings.attended:  # there, whatever blocks work ends the run, and is shown as its error
            return Inventory(backends=reports)
        return Inventory(backends=reports, hindrance=self._runner.blocked_reason())

    def _on_news(self) -> None:
        if self._cache:
            self._cache.update_cells(self._reports())
        self.link.send_news()

    async def _take_runs(self) -> None:
        while True:
            leased = await self._next_run(self._seconds_until_restore())
            if leased:
                await self._runner.carry_out(leased)
            else:
                await self._drain.restore()

    async def _next_run(self, limit_s: float | None) -> LeasedRun | None:
        """Return the next run, or None if none comes in time."""
        leased = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                leased = await self.link.next_run()
        return leased

    def _seconds_until_restore(self) -> float | None:
        """Return how long to wait for a run before running the restore command. None if nothing is drained."""
        if self._drain.blocked_reason:
            return self._settings.check_interval_s
        if self._drain.is_owed:
            return _LINGER_S
        return None
