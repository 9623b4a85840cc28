"""Finding the cells on each backend, and checking them between runs. No model is ever loaded for this."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import structlog

from ctxcert.errors import ConfigError
from ctxcert.rpc.network import OUTAGES
from ctxcert.v1.agent_service_pb2 import BackendReport
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, Error, Sample
from ctxcert_agent.backends.registry import BACKENDS, connect
from ctxcert_agent.cells.describe import Found, find_cell, route_facts
from ctxcert_agent.config import Settings, Source
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.readings import Monitor

log = structlog.get_logger()

STUCK_AFTER_S = 900


@dataclass
class Watch:
    """One backend, as it was last seen."""

    source: Source
    settings: Settings
    report: BackendReport | None = None
    found: dict[str, Found] = field(default_factory=dict)  # by cell id
    # Held through a run too: a check would disturb the timing, and see the run's own doings.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    checked_at: float = 0
    checking_since: float | None = None

    @property
    def hindrance(self) -> str:
        """A wedged driver or a dead mount blocks a thread for good, and the last report would pass for a new one."""
        stuck = self.checking_since is not None and time.monotonic() > self.checking_since + STUCK_AFTER_S
        return f"the check of {self.source.target.url} does not end; see to its GPU and model files" if stuck else ""

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.checked_at + self.settings.check_interval_s

    async def keep_checking(self, on_report: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(self.settings.check_interval_s)
            if not self.lock.locked():
                async with self.lock:
                    await self.check()
            on_report()

    async def check(self) -> None:
        report, found = BackendReport(name=self.source.target.url), dict[str, Found]()
        self.checking_since = time.monotonic()
        try:
            await (self._find_one if self.settings.attended else self._find_all)(report, found)
        except Exception as error:
            if self.settings.attended and not isinstance(error, Failure):
                raise
            del report.problems[:]  # what stopped the search says best why cells are missing
            report.problems.append(as_error(error))
        self.checking_since = None
        before = self.report or BackendReport()
        for problem in (problem for problem in report.problems if problem not in before.problems):
            log.warning("backend problem", backend=report.name, problem=problem.message)
        for cell_id in found.keys() - self.found.keys():
            log.info("cell found", backend=report.name, model=found[cell_id].target.model, cell=cell_id)
        self.report, self.found, self.checked_at = report, found, time.monotonic()

    async def _find_one(self, report: BackendReport, found: dict[str, Found]) -> None:
        one = await find_cell(self.source.target, self.settings.cache_dir)
        found[one.cell.id] = one
        report.cells.add(cell=one.cell)

    async def _find_all(self, report: BackendReport, found: dict[str, Found]) -> None:
        async with connect(self.source.target) as backend:
            kind, models = backend.name, await backend.models()
        wanted = [model for model in models if self.source.wants(model)]
        if not wanted:
            raise ConfigError(f"none of its {len(models)} models is included and not excluded")
        route = None
        for model in wanted:
            target = replace(self.source.target, backend=kind, model=model)
            try:
                route = route or await route_facts(target)
                one = await find_cell(target, self.settings.cache_dir, route)
                check = await _look_at(one)
            except (Failure, ConfigError) as error:
                problem = as_error(error)
                if problem.kind in OUTAGES:
                    raise
                report.problems.add(kind=problem.kind, message=f"{model}: {problem.message}")
                continue
            found[one.cell.id] = one
            needs_window = BACKENDS[kind].has_one_slot or bool(self.source.drain)
            report.cells.add(cell=one.cell, check=check, needs_window=needs_window)


def as_error(error: Exception) -> Error:
    """Whatever goes wrong with one backend, the agent stays up for the others."""
    if not isinstance(error, Failure | ConfigError):
        log.error("unexpected error", exc_info=error)
    return (error if isinstance(error, Failure) else Failure(ERROR_KIND_SETUP, str(error) or repr(error))).as_error()


async def _look_at(found: Found) -> Sample:
    def read_devices() -> Sample:
        with Monitor(found.pids, found.cell.devices) as monitor:
            monitor.begin()
            return Sample(reading=monitor.end())

    async with connect(found.target) as backend:
        before = await backend.observe()
        check = await asyncio.to_thread(read_devices)
        if await backend.observe() != before:
            return Sample()  # the model came or went meanwhile, so the two readings are not of one moment
    check.MergeFrom(before)
    return check
