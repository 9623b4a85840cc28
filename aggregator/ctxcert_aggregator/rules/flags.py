"""What an operator should know about a node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ctxcert.rpc.network import CLOCK_TOLERANCE_S
from ctxcert.text.times import format_moment
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert_aggregator.rules.queue import Job

_SILENCE = timedelta(minutes=15)
_LONG_DEFERRAL = timedelta(hours=24)
_COPY_MEMORY = timedelta(minutes=15)  # a copy that is still running tries again well within this


@dataclass(frozen=True)
class Report:
    """The last that was heard of an agent."""

    inventory: Inventory
    seen: datetime | None = None
    copy_seen: datetime | None = None


def node_flags(report: Report, jobs: Sequence[Job], now: datetime) -> list[Flag]:
    return [Flag(code=code, sentence=sentence) for code, sentence in (*_of_agent(report, now), *_of_jobs(jobs, now))]


def _of_agent(report: Report, now: datetime) -> Iterator[tuple[str, str]]:
    inventory = report.inventory
    if report.copy_seen and now - report.copy_seen < _COPY_MEMORY:
        yield "copied_identity", "A second agent came with this identity, and was refused; join that host by itself."
    if report.seen is None:
        yield "silent", "The agent has joined but never reported; start it."
        return
    if now - report.seen > _SILENCE:
        yield "silent", f"The agent last reported at {format_moment(report.seen)}, so its cells go unchecked."
    if abs(skew_s := inventory.sent_at.seconds - report.seen.timestamp()) > CLOCK_TOLERANCE_S:
        yield "clock", f"The node's clock is {abs(skew_s):.0f} s {'ahead' if skew_s > 0 else 'behind'}; turn on NTP."
    if inventory.hindrance:
        yield "hindered", f"The agent takes no work: {inventory.hindrance}."
    if not inventory.backends:
        yield "backend", "The agent's config names no backend."
    for backend in inventory.backends:
        for problem in backend.problems:
            yield "backend", f"{backend.name}: {problem.message}"


def _of_jobs(jobs: Sequence[Job], now: datetime) -> Iterator[tuple[str, str]]:
    for job in jobs:
        if job.deferred_since and now - job.deferred_since > _LONG_DEFERRAL:
            since = format_moment(job.deferred_since)
            yield "long_deferred", f"{job.model} has been in use at every try since {since}; name a drain command."
        if job.failures:
            yield "failing", f"{job.model} could not be certified (failures in a row: {job.failures}). {job.setback}"
