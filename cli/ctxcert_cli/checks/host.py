"""Checking this host's devices, contenox and backends, for `doctor` and `agent join`."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from ctxcert.errors import ExpectedError
from ctxcert.facts import FACTS, text_of
from ctxcert.rpc.problems import OUTAGES
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH
from ctxcert_agent.callers.generations import read_version
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.inventory import describe_host
from ctxcert_cli.checks.results import CheckResult, ok, problem, warning


def check_devices(settings: Settings | None) -> list[CheckResult]:
    """Check that the devices can be read. This works without settings, for a host whose config is broken."""
    catalogue = settings.sources[0].target.catalogue if settings and settings.sources else None
    cache_dir = settings.cache_dir if settings else None
    try:
        host = describe_host(catalogue_file=catalogue, cache_dir=cache_dir)
    except ExpectedError as error:
        return [problem("devices", str(error), "Correct the file that `catalogue` names.")]
    names = [text_of(device.facts, "accelerator_model") or "unknown" for device in host.devices]
    fix = "Fix the driver, or put the agent's user in the groups video and render; `ctxcert hardware` shows more."
    problems = [problem("devices", note, fix) for note in host.notes]
    return [ok("devices", ", ".join(names)), *problems]


async def check_cells(settings: Settings, config: Path) -> list[CheckResult]:
    """Check each contenox and each backend in the config, and say what would keep a cell from being certified."""
    if not settings.sources:
        return [problem("backend", "None is named.", f"Add a [[backends]] table with a url to {config}.")]
    programs = dict.fromkeys(source.target.contenox for source in settings.sources if source.target.contenox)
    results = [await _check_contenox(program, config) for program in programs]
    pollers = [BackendPoller(source, settings) for source in settings.sources]
    await asyncio.gather(*(poller.check() for poller in pollers))
    for poller in pollers:
        if poller.report:
            results += _check_backend(poller.report, config)
    return results


async def _check_contenox(program: Path, config: Path) -> CheckResult:
    try:
        version = await read_version(program)
    except Failure as failure:
        fix = f"Install contenox and set `contenox` in {config} to its path; `raw = true` measures without it."
        return problem("contenox", str(failure), fix)
    return ok("contenox", f"{program} is {version}")


def _check_backend(report: BackendReport, config: Path) -> Iterator[CheckResult]:
    for error in report.problems:
        fix = "Start the backend, or correct its `url`" if error.kind in OUTAGES else "Fix that, or `exclude` it"
        yield problem("backend", f"{report.name}: {error.message}", f"{fix} in {config}.")
    for cell in report.cells:
        yield from _check_cell(cell, report.name)


def _check_cell(report: CellReport, address: str) -> Iterator[CheckResult]:
    cell = report.cell
    model = text_of(cell.facts, "model_name")
    device = text_of(cell.facts, "accelerator_model") or "unknown hardware"
    yield ok("cell", f"{model} on {text_of(cell.facts, 'backend')} at {address} ({device}), {cell.id}")
    if cell.result_class != RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        yield warning("cell", f"{model} stays provisional: it is measured without contenox.", "Remove `raw`.")
    missing = [name for name, spec in FACTS.items() if spec.required and name not in cell.facts]
    if missing:
        text = " ".join([f"{model} stays provisional while these are unknown: {', '.join(missing)}.", *cell.notes])
        yield warning("cell", text, "Declare what cannot be read under [backends.facts].")
    elif text_of(cell.facts, "device_kind") == "gpu" and not cell.devices and "offload" not in cell.facts:
        text = f"{model} stays provisional unless the backend reports that all of it is on the accelerator."
        yield warning("cell", text, 'If it is, set offload = "full" under [backends.facts].')
    if report.needs_window:
        text = f"{model} is only measured in a maintenance window, since a run locks its users out."
        yield warning("cell", text, "See that one of the aggregator's [[windows]] covers this node.")
