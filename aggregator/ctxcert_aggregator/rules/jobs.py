"""The life of a job: why it is due, what each run and failure does to it, and what follows its record.

Each function returns the job's next state. The store saves that state in the transaction that caused it.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK, Level
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY

# Why a job was queued.
ATTENDED = "attended"  # someone is watching it, in `ctxcert certify`
STALE = "stale"
REQUESTED = "requested"
NEW = "new"
RENEWAL = "renewal"
CAUSES = (ATTENDED, STALE, REQUESTED, NEW, RENEWAL)  # most urgent first

LONG_AGO = datetime.fromtimestamp(0, UTC)
DAMPING_PERIOD = timedelta(days=1)

_FIRST_BACKOFF = timedelta(minutes=5)
_LONGEST_BACKOFF = timedelta(hours=23)  # with a whole day, every try would fall on the same hour
_MOST_DOUBLINGS = 20  # far past the longest back-off, and too few to overflow
_STALE_RECORDS_ALLOWED = 3  # in the damping period
_CRASHES_TO_BACK_OFF = 5
_NOW_LASTS = timedelta(hours=12)


@dataclass(frozen=True, kw_only=True)
class JobState:
    """The part of a job that the rules decide."""

    cause: str
    level: Level.ValueType
    series_id: str | None = None  # None until it first runs
    evidence_since: datetime = LONG_AGO  # older samples are not used
    unjudged: bool = False  # it has evidence that the judge has not seen
    ignores_windows: bool = False
    not_before: datetime = LONG_AGO
    retry_reason: str = ""  # why it waits until `not_before`
    failures: int = 0  # in a row
    crashes: int = 0  # runs in a row in which the agent went down
    deferred_since: datetime | None = None  # since when it has only made way for users


@dataclass(frozen=True, kw_only=True)
class History:
    """What earlier records say about a cell that is due under a profile."""

    has_valid_record: bool
    model_has_records: bool  # of any cell in its lineage
    stale_records: int  # of its lineage, issued in the damping period


@dataclass(frozen=True, kw_only=True)
class Deferral:
    """A run that made way for the backend's users."""

    made_progress: bool
    pause: timedelta  # until the next try


def backoff(failures: int) -> timedelta:
    """Return the pause after this many failures in a row. It doubles with each, up to a limit."""
    doublings = min(failures - 1, _MOST_DOUBLINGS)
    return min(_FIRST_BACKOFF * (1 << doublings), _LONGEST_BACKOFF)


def _backed_off(job: JobState, failures: int, why: str, now: datetime) -> JobState:
    return replace(job, failures=failures, retry_reason=why, not_before=now + backoff(failures))


def _first_level(fleet_level: Level.ValueType, has_valid_record: bool) -> Level.ValueType:
    """Return the level to start at. A quick pass gives a figure early, but must not replace a valid record."""
    return fleet_level if has_valid_record else LEVEL_QUICK


def _cause(history: History) -> str:
    if history.has_valid_record:
        return RENEWAL
    if history.model_has_records:
        return STALE
    return NEW


def due(history: History, fleet_level: Level.ValueType, now: datetime) -> JobState:
    """Return the job for a cell that has no record, or whose record has to be replaced.

    A model whose records go stale as fast as they are issued backs off, or it would hold its device for ever.
    """
    job = JobState(cause=_cause(history), level=_first_level(fleet_level, history.has_valid_record))
    if history.stale_records <= _STALE_RECORDS_ALLOWED:
        return job
    why = f"Its certificate has gone stale {history.stale_records} times in a day."
    return _backed_off(job, history.stale_records - _STALE_RECORDS_ALLOWED, why, now)


def requested(fleet_level: Level.ValueType, now: datetime, *, has_valid_record: bool, at_once: bool) -> JobState:
    """Return the job for a cell that an admin wants measured afresh."""
    level = _first_level(fleet_level, has_valid_record)
    return JobState(cause=REQUESTED, level=level, evidence_since=now, ignores_windows=at_once)


def attended(level: Level.ValueType, now: datetime, *, fresh: bool) -> JobState:
    """Return the job of `ctxcert certify`."""
    return JobState(cause=ATTENDED, level=level, evidence_since=now if fresh else LONG_AGO)


def rejudged(fleet_level: Level.ValueType, series_id: str) -> JobState:
    """Return the job that judges stored samples under a changed profile."""
    return JobState(cause=STALE, level=fleet_level, series_id=series_id, unjudged=True)


def after_upgrade(now: datetime) -> JobState:
    """Return the job that measures a record of level full afresh, for a new judge or an upgraded agent."""
    return JobState(cause=RENEWAL, level=LEVEL_FULL, evidence_since=now)


def started_again(job: JobState, now: datetime) -> JobState:
    """Return a job as it was when it was queued, for samples from now on."""
    return JobState(cause=job.cause, level=job.level, evidence_since=now, ignores_windows=job.ignores_windows)


def postponed(job: JobState, until: datetime, why: str) -> JobState:
    """Return the job that measures afresh at a later time, because this one's record is not issued."""
    return JobState(cause=RENEWAL, level=job.level, not_before=until, retry_reason=why)


def still_ignores_windows(*, failures: int, queued: datetime, now: datetime) -> bool:
    """Return whether `recertify --now` still holds. A retry, or a node that was away, must not disturb users later."""
    return failures == 0 and now - queued < _NOW_LASTS


def made_way_for_users(job: JobState, end: RunEnd) -> bool:
    """Return whether the end of a run defers its job. An attended job is not deferred, since someone is waiting."""
    return job.cause != ATTENDED and end.error.kind == ERROR_KIND_BUSY


def after_run(job: JobState, end: RunEnd, stored_samples: int, deferral: Deferral | None, now: datetime) -> JobState:
    """Return the job after one of its runs has ended."""
    if deferral:
        job = _deferred(job, deferral, end.error.message, now)
    else:
        job = replace(job, deferred_since=None, retry_reason="")
    if stored_samples or not deferral:  # even a run that made way may have disproved a claim
        job = replace(job, unjudged=True)
    if end.agent_died:
        return _after_crash(job, now)
    return replace(job, crashes=0)


def _deferred(job: JobState, deferral: Deferral, why: str, now: datetime) -> JobState:
    since = job.deferred_since
    if since is None or deferral.made_progress:
        since = now
    return replace(job, retry_reason=why, not_before=now + deferral.pause, deferred_since=since)


def _after_crash(job: JobState, now: datetime) -> JobState:
    job = replace(job, crashes=job.crashes + 1)
    if job.crashes < _CRASHES_TO_BACK_OFF:
        return job
    why = f"The agent or its host went down in each of the last {job.crashes} runs."
    return _backed_off(job, job.failures + 1, why, now)


def continued(job: JobState, not_before: datetime) -> JobState:
    """Return the job after the judge has asked for more samples. A longer pause that it already has stays."""
    return replace(job, unjudged=False, not_before=max(job.not_before, not_before))


def after_failure(job: JobState, why: str, now: datetime) -> JobState:
    """Return the job after an attempt that gave no usable result."""
    job = replace(job, unjudged=False, ignores_windows=False)
    return _backed_off(job, job.failures + 1, why, now)


def after_record(
    job: JobState, fleet_level: Level.ValueType, retry_reason: str | None, now: datetime
) -> JobState | None:
    """Return the job after its record was issued, or None if it is done.

    With a `retry_reason` it starts afresh after a pause. Otherwise it goes on to the fleet's level.
    """
    if job.cause == ATTENDED:
        return None
    if retry_reason is not None:
        return replace(after_failure(job, retry_reason, now), series_id=None, evidence_since=now)
    if job.level < fleet_level:
        return replace(job, level=fleet_level, unjudged=True, failures=0)
    return None
