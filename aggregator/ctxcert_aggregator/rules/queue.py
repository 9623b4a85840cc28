"""Which job runs next, and why each of the others waits."""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fnmatch import fnmatchcase

from ctxcert.text.times import format_moment
from ctxcert.v1.admin_service_pb2 import Selector
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.rules.windows import Window, span, windows_for

# Why a job was queued, most urgent first. Someone is watching an attended one, in `ctxcert certify`.
CAUSES = ATTENDED, STALE, REQUESTED, NEW, RENEWAL = "attended", "stale", "requested", "new", "renewal"
_FIRST_BACKOFF, _LONGEST_BACKOFF = timedelta(minutes=5), timedelta(hours=23)  # not a day, which keeps one hour


@dataclass(frozen=True)
class Host:
    labels: dict[str, str] = field(default_factory=dict)
    paused: bool = False
    hindrance: str = ""
    is_ours: bool = True  # False where another replica answers for it


@dataclass(frozen=True)
class Job:
    id: str
    node: str
    cell_id: str
    model: str
    profile_name: str
    level: Level.ValueType
    cause: str
    queued: datetime
    not_before: datetime
    host: Host = field(default_factory=Host)
    needs_window: bool = False
    ignores_windows: bool = False
    outage: str = ""
    unjudged: bool = False  # it has evidence that the judge has not seen
    setback: str = ""  # why it waits until `not_before`
    failures: int = 0
    deferred_since: datetime | None = None


@dataclass(frozen=True)
class OpenRun:
    id: str
    job_id: str | None  # None when no job wants it any more
    leased: bool = True  # False once its agent has been silent for a whole lease


@dataclass(frozen=True)
class Queue:
    jobs: list[Job]
    open_runs: dict[str, OpenRun]  # by node
    connected_elsewhere: set[str] = field(default_factory=set)  # the nodes of other replicas


@dataclass
class Plan:
    stop: dict[str, str]  # run ids by node
    start: list[tuple[Job, datetime | None]] = field(default_factory=list)  # each with the end of its window
    waiting: dict[str, str] = field(default_factory=dict)  # by job id; running jobs are absent


def backoff(failures: int) -> timedelta:
    return min(_FIRST_BACKOFF * (1 << min(failures - 1, 20)), _LONGEST_BACKOFF)


def selects(selector: Selector, node: str, labels: Mapping[str, str], model: str) -> bool:
    return dict(selector.labels).items() <= dict(labels).items() and all(
        not patterns or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
        for name, patterns in ((node, selector.nodes), (model, selector.models))
    )


def plan(queue: Queue, connected: Container[str], windows: Sequence[Window], max_runs: int, now: datetime) -> Plan:
    @functools.cache
    def stretch(labels: frozenset[tuple[str, str]]) -> tuple[datetime, datetime] | None:
        own = windows_for(windows, dict(labels))
        return span(own, now) if own else None

    result = Plan(stop={node: run.id for node, run in queue.open_runs.items()})
    ready: dict[str, list[tuple[Job, datetime | None]]] = {}
    for job in queue.jobs:
        run = queue.open_runs.get(job.node)
        exempt = job.ignores_windows or job.cause == ATTENDED
        window = None if exempt else stretch(frozenset(job.host.labels.items()))
        # Where there are windows, a mistyped label must not set a node free to run at any hour.
        needs_window = (job.needs_window or bool(windows)) and not exempt
        if run and run.job_id == job.id and job.node in connected:
            if not job.host.paused and not (window and now < window[0]):
                del result.stop[job.node]
            continue
        if reason := _obstacle(job, job.node in connected, window, needs_window, now):
            result.waiting[job.id] = reason
            continue
        result.waiting[job.id] = "the node is measuring something else"
        if not run:
            ready.setdefault(job.node, []).append((job, window[1] if window else None))
    room = max_runs - sum(run.leased for run in queue.open_runs.values())
    # The most urgent node goes first. On a node, every quick pass comes before any full one.
    for candidates in sorted(ready.values(), key=lambda each: min(_urgency(job) for job, _ in each)):
        if len(result.start) < room:
            result.start.append(min(candidates, key=lambda each: (each[0].level, _urgency(each[0]))))
            result.waiting[result.start[-1][0].id] = "it is about to start"
        else:
            result.waiting |= {job.id: f"the fleet is at max_runs ({max_runs})" for job, _ in candidates}
    return result


def _urgency(job: Job) -> tuple[int, datetime, str]:
    return CAUSES.index(job.cause), job.queued, job.id


def _obstacle(
    job: Job, connected: bool, window: tuple[datetime, datetime] | None, needs_window: bool, now: datetime
) -> str | None:
    if job.host.paused:
        return "the node is paused"
    if not connected:
        return "the node is not connected"
    if job.host.hindrance or job.outage:
        return job.host.hindrance or job.outage
    if needs_window and not window:
        why = "a run locks this backend's users out" if job.needs_window else "check its labels"
        return f"no maintenance window covers the node; {why}"
    if window and now < window[0]:
        return f"the next maintenance window opens at {format_moment(window[0])}"
    if now < job.not_before:
        return f"the next try is at {format_moment(job.not_before)}{f': {job.setback}' * bool(job.setback)}"
    return None
