"""Which job runs next, and why each of the others waits."""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ctxcert.abilities import UNSTATED
from ctxcert.text.times import format_moment
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.rules.jobs import ATTENDED, CAUSES
from ctxcert_aggregator.rules.skew import too_old_reason
from ctxcert_aggregator.rules.windows import Span, Window, span, windows_for


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    """What the plan has to know about a job's node."""

    labels: dict[str, str] = field(default_factory=dict)
    paused: bool = False
    blocked_reason: str = ""  # why its agent takes no work
    abilities: frozenset[str] = UNSTATED
    is_ours: bool = True  # False where another replica answers for it


@dataclass(frozen=True, kw_only=True)
class Job:
    """One cell to be certified under one profile, as the plan sees it."""

    id: str
    node: str
    cell_id: str
    model: str
    profile_name: str
    level: Level.ValueType
    cause: str
    queued: datetime
    not_before: datetime
    node_status: NodeStatus = field(default_factory=NodeStatus)
    needs_window: bool = False  # a run locks the backend's users out
    ignores_windows: bool = False
    outage: str = ""
    missing_abilities: Sequence[str] = ()  # what it needs and its node's agent lacks
    unjudged: bool = False  # it has evidence that the judge has not seen
    retry_reason: str = ""  # why it waits until `not_before`
    failures: int = 0
    deferred_since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class OpenRun:
    id: str
    job_id: str | None  # None when no job wants it any more
    leased: bool = True  # False once its agent has been silent for a whole lease


@dataclass(frozen=True)
class Queue:
    """All the fleet's work at one moment."""

    jobs: list[Job]
    open_runs: dict[str, OpenRun]  # by node
    connected_elsewhere: set[str] = field(default_factory=set)  # the nodes of other replicas


class Start(NamedTuple):
    job: Job
    until: datetime | None  # the end of its window


@dataclass
class Plan:
    stop: dict[str, str]  # run ids by node
    start: list[Start] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)  # reasons by job id; running jobs are absent


def plan(queue: Queue, connected: Container[str], windows: Sequence[Window], max_runs: int, now: datetime) -> Plan:
    """Return which runs to stop, which jobs to start, and why the other jobs wait."""

    @functools.cache
    def window_for(labels: frozenset[tuple[str, str]]) -> Span | None:
        own = windows_for(windows, dict(labels))
        return span(own, now) if own else None

    result = Plan(stop={node: run.id for node, run in queue.open_runs.items()})
    ready: dict[str, list[Start]] = {}
    for job in queue.jobs:
        window = None
        needs_window = False
        if not job.ignores_windows and job.cause != ATTENDED:
            window = window_for(frozenset(job.node_status.labels.items()))
            # Where there are windows, a mistyped label must not set a node free to run at any hour.
            needs_window = job.needs_window or bool(windows)
        run = queue.open_runs.get(job.node)
        is_connected = job.node in connected
        if run and run.job_id == job.id and is_connected:
            if _may_go_on(job, window, now):
                del result.stop[job.node]
        elif reason := _why_blocked(job, is_connected) or _why_not_now(job, window, needs_window, now):
            result.waiting[job.id] = reason
        else:
            result.waiting[job.id] = "the node is measuring something else"
            if not run:
                ready.setdefault(job.node, []).append(Start(job, until=window.end if window else None))
    running = [run for run in queue.open_runs.values() if run.leased]
    _choose_starts(result, ready.values(), room=max_runs - len(running), max_runs=max_runs)
    return result


def _choose_starts(result: Plan, ready_by_node: Iterable[list[Start]], *, room: int, max_runs: int) -> None:
    """Add one job of each node to the plan while there is room, the most urgent node first."""
    for candidates in sorted(ready_by_node, key=_urgency_of_node):
        if len(result.start) < room:
            chosen = min(candidates, key=_order_on_node)
            result.start.append(chosen)
            result.waiting[chosen.job.id] = "it is about to start"
        else:
            for candidate in candidates:
                result.waiting[candidate.job.id] = f"the fleet is at max_runs ({max_runs})"


class _Urgency(NamedTuple):
    """The lowest goes first."""

    rank_of_cause: int
    queued: datetime
    job_id: str


def _urgency(job: Job) -> _Urgency:
    return _Urgency(CAUSES.index(job.cause), job.queued, job.id)


def _urgency_of_node(candidates: list[Start]) -> _Urgency:
    return min(_urgency(candidate.job) for candidate in candidates)


def _order_on_node(candidate: Start) -> tuple[int, _Urgency]:
    """Return a key that puts every quick pass before any full one."""
    return candidate.job.level, _urgency(candidate.job)


def _may_go_on(job: Job, window: Span | None, now: datetime) -> bool:
    window_is_closed = window is not None and now < window.start
    return not job.node_status.paused and not window_is_closed


def _why_blocked(job: Job, is_connected: bool) -> str:
    """Return what on its node keeps a job from running, or an empty string."""
    if job.node_status.paused:
        return "the node is paused"
    if not is_connected:
        return "the node is not connected"
    if job.missing_abilities:
        return too_old_reason(job.profile_name, job.missing_abilities)
    return job.node_status.blocked_reason or job.outage


def _why_not_now(job: Job, window: Span | None, needs_window: bool, now: datetime) -> str:
    """Return why this is not the time for a job, or an empty string."""
    if needs_window and not window:
        why = "a run locks this backend's users out" if job.needs_window else "check its labels"
        return f"no maintenance window covers the node; {why}"
    if window and now < window.start:
        return f"the next maintenance window opens at {format_moment(window.start)}"
    if now < job.not_before:
        next_try = f"the next try is at {format_moment(job.not_before)}"
        return f"{next_try}: {job.retry_reason}" if job.retry_reason else next_try
    return ""
