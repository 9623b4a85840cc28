"""What an operator should know about a node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ctxcert.rpc.constants import BEHIND_TOLERANCE_S, CLOCK_TOLERANCE_S
from ctxcert.text.times import format_moment
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.rules.labels import applies
from ctxcert_aggregator.rules.queue import Job
from ctxcert_aggregator.rules.skew import too_old_sentence

_SILENCE = timedelta(minutes=15)
_LONG_DEFERRAL = timedelta(hours=24)
_COPY_MEMORY = timedelta(minutes=15)  # a copy that is still running tries again well within this

_Findings = Iterator[tuple[str, str]]  # each flag's code and sentence


@dataclass(frozen=True)
class LastReport:
    """The last that was heard from an agent."""

    inventory: Inventory
    seen: datetime | None = None
    copy_seen: datetime | None = None  # when a second agent with its identity was refused


def node_flags(report: LastReport, jobs: Sequence[Job], now: datetime) -> list[Flag]:
    """Return the flags of one node, given its jobs."""
    found = [*_of_agent(report, now), *_of_profiles(jobs), *_of_jobs(jobs, now)]
    return [Flag(code=code, sentence=sentence) for code, sentence in found]


def label_flags(labels: Mapping[str, str], profiles: Sequence[Profile]) -> list[Flag]:
    """Return a flag if a node's labels leave it without a profile. It would otherwise be idle with no word why."""
    if not profiles or any(applies(profile, labels) for profile in profiles):
        return []
    sentence = "No profile applies to this node's labels, so nothing is measured; see `ctxcert policy show`."
    return [Flag(code="no_profile", sentence=sentence)]


def _of_agent(report: LastReport, now: datetime) -> _Findings:
    if report.copy_seen and now - report.copy_seen < _COPY_MEMORY:
        yield "copied_identity", "A second agent came with this identity, and was refused; join that host by itself."
    if report.seen is None:
        yield "silent", "The agent has joined but never reported; start it."
        return
    if now - report.seen > _SILENCE:
        yield "silent", f"The agent last reported at {format_moment(report.seen)}, so its cells go unchecked."
    ahead_s = report.inventory.sent_at.seconds - report.seen.timestamp()
    if ahead_s > CLOCK_TOLERANCE_S:
        yield "clock", f"The node's clock is {ahead_s:.0f} s ahead; turn on NTP."
    elif -ahead_s > BEHIND_TOLERANCE_S:
        effect = "Until then, its readers with a maximum age get no tokens"
        yield "clock", f"The node's clock is {-ahead_s:.0f} s behind; turn on NTP. {effect}."
    yield from _of_inventory(report.inventory)


def _of_inventory(inventory: Inventory) -> _Findings:
    if inventory.hindrance:
        yield "hindered", f"The agent takes no work: {inventory.hindrance}."
    if not inventory.backends:
        yield "backend", "The agent's config names no backend."
    for backend in inventory.backends:
        for problem in backend.problems:
            yield "backend", f"{backend.name}: {problem.message}"


def _of_profiles(jobs: Sequence[Job]) -> _Findings:
    """Yield one flag for each profile that the agent is too old for, however many cells wait."""
    missing_by_profile: dict[str, set[str]] = {}
    for job in jobs:
        if job.missing_abilities:
            missing_by_profile.setdefault(job.profile_name, set()).update(job.missing_abilities)
    for profile_name, missing in sorted(missing_by_profile.items()):
        yield "too_old", too_old_sentence(profile_name, sorted(missing))


def _of_jobs(jobs: Sequence[Job], now: datetime) -> _Findings:
    for job in jobs:
        if job.deferred_since and now - job.deferred_since > _LONG_DEFERRAL:
            since = format_moment(job.deferred_since)
            yield "long_deferred", f"{job.model} has been in use at every try since {since}; name a drain command."
        if job.failures:
            count = f"failures in a row: {job.failures}"
            yield "failing", f"{job.model} could not be certified ({count}). {job.retry_reason}"
