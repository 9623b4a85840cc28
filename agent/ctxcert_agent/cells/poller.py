"""Finding the cells on each backend, and checking them between runs. No model is ever loaded for this."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import structlog

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts, text_of
from ctxcert.rpc.problems import OUTAGES, model_problem
from ctxcert.v1.agent_service_pb2 import BackendReport
from ctxcert.v1.cell_pb2 import UnreadServer
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error, Sample
from ctxcert_agent import sharing
from ctxcert_agent.backends.registry import BACKENDS, connect
from ctxcert_agent.cells import shortage
from ctxcert_agent.cells.describe import Found, find_cell, route_facts
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.failure import Failure, NotTrusted
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.target import Target

log = structlog.get_logger()

STUCK_AFTER_S = 900
_AWAY_INTERVAL_S = 2  # readers get no claim until a backend is seen, and it may come back as another cell

_Findings = tuple[BackendReport, dict[str, Found]]


@dataclass
class BackendPoller:
    """Checks one backend, and holds what the last check found."""

    source: CellSource
    settings: Settings
    report: BackendReport | None = None
    found: dict[str, Found] = field(default_factory=dict)  # by cell id
    # Held through a run too: a check would disturb the timing, and take the run's own effects for changes.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    checked_at: float = 0
    checking_since: float | None = None

    @property
    def blocked_reason(self) -> str:
        """Why no run can start, if a check is stuck. Otherwise empty.

        A hung driver or a dead mount blocks a thread for ever, and the last report would be taken for a new one.
        """
        if self.checking_since is None or time.monotonic() <= self.checking_since + STUCK_AFTER_S:
            return ""
        return f"the check of {self.source.target.url} does not end; see to its GPU and model files"

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.checked_at + self.settings.check_interval_s

    @property
    def _interval_s(self) -> float:
        """The time until the next check. It is short while the backend is away, when a check costs next to nothing."""
        if self.report and not self.found and _has_outage(self.report):
            return min(self.settings.check_interval_s, _AWAY_INTERVAL_S)
        return self.settings.check_interval_s

    async def keep_checking(self, on_report: Callable[[], None]) -> None:
        """Check at every interval, except while a run has the backend."""
        while True:
            await asyncio.sleep(self._interval_s)
            if not self.lock.locked():
                async with self.lock:
                    await self.check()
            on_report()

    async def check(self) -> None:
        """Find the backend's cells and problems, and replace `report` and `found` with them."""
        self.checking_since = time.monotonic()
        if self.settings.attended:
            report, found = await self._search_one()
        else:
            report, found = await self._search_steadily()
        self.checking_since = None
        self._log_what_is_new(report, found)
        self.report = report
        self.found = found
        self.checked_at = time.monotonic()

    def clear_checks(self) -> None:
        """Remove the readings from the report. Otherwise they would be sent all through a run, as if they were new."""
        if self.report:
            for cell_report in self.report.cells:
                cell_report.ClearField("check")

    def _log_what_is_new(self, report: BackendReport, found: dict[str, Found]) -> None:
        before = self.report or BackendReport()
        for problem in report.problems:
            if problem not in before.problems:
                log.warning("backend problem", backend=report.name, problem=problem.message)
        for cell_id in found.keys() - self.found.keys():
            log.info("cell found", backend=report.name, model=found[cell_id].target.model, cell=cell_id)

    async def _search_one(self) -> _Findings:
        """Return the cell of the target's own model, or its problem."""
        report = BackendReport(name=self.source.target.url)
        try:
            one = await find_cell(self.source.target, self.settings.cache_dir)
        except Failure as failure:
            report.problems.append(failure.as_error())
            return report, {}
        report.cells.add(cell=one.cell)
        return report, {one.cell.id: one}

    async def _search_steadily(self) -> _Findings:
        """Search, and do so again if the result could end a certificate.

        A backend that goes down in mid-search, or a passing shortage of files, shows as a cell with fewer facts.
        """
        report, found = await self._search_all()
        is_away = not found and _has_outage(report)
        if not is_away and self._differs(report, found):
            report, found = await self._search_all()
        if failure := shortage.of_files():
            return BackendReport(name=report.name, problems=[failure.as_error()], unread=[self._unread()]), {}
        return report, found

    def _differs(self, report: BackendReport, found: dict[str, Found]) -> bool:
        """Return whether a search has other cells than the last check. For the first, whether it has any problem."""
        if self.report is None:
            return bool(report.problems)
        return found.keys() != self.found.keys() or (not found and _has_outage(self.report))

    async def _search_all(self) -> _Findings:
        """Return each wanted model's cell, or its problem. An outage ends the search, and what was found stays."""
        report = BackendReport(name=self.source.target.url)
        found: dict[str, Found] = {}
        unread = {"": self._unread()}  # by model
        try:
            await self._find_all(report, found, unread)
        except Exception as error:
            problem = as_error(error)
            del report.problems[:]  # what stopped the search says best why cells are missing
            report.problems.append(problem)
            if problem.kind == ERROR_KIND_UNREACHABLE and not isinstance(error, NotTrusted):
                unread.clear()  # nothing is served there
        report.unread.extend(unread.values())
        return report, found

    def _unread(self, kind: str = "", model: str = "") -> UnreadServer:
        target = self.source.target
        return UnreadServer(address=target.url, backend=kind or target.backend or "", model=model)

    async def _find_all(self, report: BackendReport, found: dict[str, Found], unread: dict[str, UnreadServer]) -> None:
        """Add cells to `report` and `found`, and keep in `unread` whatever may be served and is not read yet."""
        async with connect(self.source.target) as backend:
            kind = backend.name
            unread[""] = self._unread(kind)
            models = await backend.models()
        wanted = [model for model in models if self.source.wants(model)]
        unread.clear()
        unread.update({model: self._unread(kind, model) for model in wanted})
        if not wanted:
            raise ConfigError(f"none of its {len(models)} models is included and not excluded")
        needs_window = BACKENDS[kind].has_one_slot or bool(self.source.drain)
        route = None  # the same for every model, so it is read once
        readings: sharing.Readings = {}
        for model in wanted:
            target = replace(self.source.target, backend=kind, model=model)
            try:
                route = route or await route_facts(target)
                one, check = await self._read_model(target, route, readings if len(wanted) > 1 else None)
            except (Failure, ConfigError) as error:
                problem = as_error(error)
                if problem.kind in OUTAGES:
                    raise
                if route and isinstance(error, ConfigError):  # it was read, and is no model to certify
                    del unread[model]
                report.problems.append(model_problem(model, problem))
                continue
            del unread[model]
            found[one.cell.id] = one
            report.cells.add(cell=one.cell, check=check, needs_window=needs_window)

    async def _read_model(
        self, target: Target, route: Facts, readings: sharing.Readings | None
    ) -> tuple[Found, Sample]:
        """Return a model's cell and its state, with the help of what was read for the backend's other models."""
        if readings is not None and await _may_be_unloaded_meanwhile(target, readings):
            readings = None  # its process and devices have to be read at one moment
        with sharing.using(readings):
            one = await find_cell(target, self.settings.cache_dir, route)
            return one, await _read_state(one)


def _has_outage(report: BackendReport) -> bool:
    return any(problem.kind in OUTAGES for problem in report.problems)


async def _may_be_unloaded_meanwhile(target: Target, readings: sharing.Readings) -> bool:
    with sharing.using(readings):
        async with connect(target) as backend:
            return backend.unloads_models and await backend.is_loaded()


def as_error(error: Exception) -> Error:
    """Return any exception as an error to report. Whatever goes wrong with one backend, the others are still served."""
    if outage := shortage.behind(error):
        return outage.as_error()
    if isinstance(error, Failure):
        return error.as_error()
    if not isinstance(error, ConfigError):
        log.error("unexpected error", exc_info=error)
    return Failure(ERROR_KIND_SETUP, str(error) or repr(error)).as_error()


async def _read_state(found: Found) -> Sample:
    """Return a sample without a turn: what the backend says of the model, and a reading of its devices."""

    def read_devices() -> Sample:
        with Monitor(found.pids, found.cell.devices) as monitor:
            monitor.begin()
            return Sample(reading=monitor.end())

    async def observe() -> Sample:
        state = await backend.observe()
        if not backend.loads_on_demand and not await backend.is_loaded():  # it sleeps, or is behind a router
            state.found_unloaded = True
        return state

    async with connect(found.target) as backend:
        before = await observe()
        devices = ("reading", *found.pids, *(text_of(device.facts, "id") for device in found.cell.devices))
        check = Sample()
        check.CopyFrom(await sharing.await_once(devices, lambda: asyncio.to_thread(read_devices)))
        if await observe() != before:
            return Sample()  # the model came or went meanwhile, so the two readings are not of one moment
    check.MergeFrom(before)
    return check
