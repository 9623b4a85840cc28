"""What `doctor` and `agent join` look at. Each problem comes with its fix."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import click
import grpc

from ctxcert.errors import ExpectedError
from ctxcert.facts import FACTS, text_of
from ctxcert.rpc.network import CLOCK_TOLERANCE_S, OUTAGES
from ctxcert.text.times import format_moment
from ctxcert.trust.identity import CALL_LIMIT_S, Identity
from ctxcert.v1.agent_service_pb2 import CellReport
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH
from ctxcert.v1.identity_service_pb2 import WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_agent.callers.generations import read_version
from ctxcert_agent.cells.poller import Watch
from ctxcert_agent.config import Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.inventory import describe_host
from ctxcert_aggregator.report.text import printable

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_COLOURS = {OK: "green", WARNING: "yellow", PROBLEM: "red"}


@dataclass(frozen=True)
class CheckResult:
    topic: str
    level: str
    text: str
    fix: str = ""


def show(findings: list[CheckResult]) -> None:
    for finding in findings:
        level = f"{finding.level:8}"
        level = level if os.environ.get("NO_COLOR") else click.style(level, fg=_COLOURS[finding.level])
        click.echo(f"{level} {finding.topic:10} {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':20}Fix: {printable(finding.fix)}")


def devices(settings: Settings | None) -> list[CheckResult]:
    catalogue = settings.sources[0].target.catalogue if settings and settings.sources else None
    try:
        host = describe_host(catalogue_file=catalogue, cache_dir=settings.cache_dir if settings else None)
    except ExpectedError as error:
        return [CheckResult("devices", PROBLEM, str(error), "Correct the file that `catalogue` names.")]
    names = ", ".join(text_of(device.facts, "accelerator_model") or "unknown" for device in host.devices)
    fix = "Mend the driver, or put the agent's user in the groups video and render; `ctxcert hardware` shows more."
    return [CheckResult("devices", OK, names), *(CheckResult("devices", PROBLEM, note, fix) for note in host.notes)]


async def cells(settings: Settings, config: Path) -> list[CheckResult]:
    if not settings.sources:
        return [CheckResult("backend", PROBLEM, "None is named.", f"Add a [[backends]] table with a url to {config}.")]
    findings = []
    for program in dict.fromkeys(source.target.contenox for source in settings.sources if source.target.contenox):
        try:
            findings.append(CheckResult("contenox", OK, f"{program} is {await read_version(program)}"))
        except Failure as failure:
            fix = f"Install contenox and set `contenox` in {config} to its path; `raw = true` measures without it."
            findings.append(CheckResult("contenox", PROBLEM, str(failure), fix))
    watches = [Watch(source, settings) for source in settings.sources]
    await asyncio.gather(*(watch.check() for watch in watches))
    for report in (watch.report for watch in watches if watch.report):
        for problem in report.problems:
            fix = "Start the backend, or correct its `url`" if problem.kind in OUTAGES else "Mend that, or `exclude` it"
            findings.append(CheckResult("backend", PROBLEM, f"{report.name}: {problem.message}", f"{fix} in {config}."))
        for cell in report.cells:
            findings += _cell(cell, report.name)
    return findings


def _cell(report: CellReport, backend: str) -> Iterator[CheckResult]:
    cell = report.cell
    model, device = text_of(cell.facts, "model_name"), text_of(cell.facts, "accelerator_model") or "unknown hardware"
    yield CheckResult("cell", OK, f"{model} on {text_of(cell.facts, 'backend')} at {backend} ({device}), {cell.id}")
    if cell.result_class != RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        yield CheckResult(
            "cell", WARNING, f"{model} stays provisional: it is measured without contenox.", "Remove `raw`."
        )
    if missing := [name for name, spec in FACTS.items() if spec.required and name not in cell.facts]:
        text = " ".join([f"{model} stays provisional while these are unknown: {', '.join(missing)}.", *cell.notes])
        yield CheckResult("cell", WARNING, text, "Declare what cannot be read under [backends.facts].")
    elif text_of(cell.facts, "device_kind") == "gpu" and not cell.devices and "offload" not in cell.facts:
        text = f"{model} stays provisional unless the backend reports that all of it is on the accelerator."
        yield CheckResult("cell", WARNING, text, 'If it is, set offload = "full" under [backends.facts].')
    if report.needs_window:
        text = f"{model} is only measured in a maintenance window, since a run locks its users out."
        yield CheckResult("cell", WARNING, text, "See that one of the aggregator's [[windows]] covers this node.")


async def link(identity: Identity) -> list[CheckResult]:
    """The agent needs only one replica, so another that does not answer is a warning."""
    tried = await asyncio.gather(*(_replica(identity.at([address])) for address in identity.addresses))
    findings = list(dict.fromkeys(finding for own in tried for finding in own))
    if not any(each.topic == "aggregator" and each.level == OK for each in findings):
        return findings
    return [
        replace(each, level=WARNING) if (each.topic, each.level) == ("aggregator", PROBLEM) else each
        for each in findings
    ]


async def _replica(identity: Identity) -> list[CheckResult]:
    certificate, now = identity.certificate, datetime.now(UTC)
    until = format_moment(certificate.not_valid_after_utc)
    rejoin = f"Join again with a token from `ctxcert token create --name {identity.name}`."
    try:
        async with identity.channel() as channel:
            answer = await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest(), timeout=CALL_LIMIT_S)
    except grpc.aio.AioRpcError as error:
        details = error.details() or ""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return [CheckResult("tls", PROBLEM, details, rejoin)]
        if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
            text = f"This host's clock says {format_moment(now)}, and its identity lasts until {until}."
            return [CheckResult("tls", PROBLEM, text, f"Set the clock, if it is wrong. Otherwise: {rejoin}")]
        if "handshake" in details.lower():
            fix = f"Check this host's clock, and that the address is this fleet's. If it was set up afresh: {rejoin}"
            return [CheckResult("tls", PROBLEM, f"{identity.address}: {details}", fix)]
        fix = "Start it and open its port. If it has moved, set `aggregator` in the agent's config."
        return [CheckResult("aggregator", PROBLEM, f"{identity.address} does not answer: {details}", fix)]
    skew_s = (datetime.now(UTC) - answer.sent_at.ToDatetime(UTC)).total_seconds()
    skew = f"{abs(skew_s):.0f} s {'ahead of' if skew_s > 0 else 'behind'} the aggregator's at {identity.address}"
    return [
        CheckResult("aggregator", OK, f"{identity.address} runs ctxcert {answer.version}"),
        CheckResult("tls", OK, f"known as {answer.name}, with an identity until {until}"),
        CheckResult("clock", OK, "in step with the aggregator's")
        if abs(skew_s) <= CLOCK_TOLERANCE_S
        else CheckResult("clock", PROBLEM, skew, "Turn on NTP on both hosts, as with `timedatectl set-ntp true`."),
    ]
