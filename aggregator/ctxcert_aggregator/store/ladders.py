"""One job's way up its ladder: its evidence, its next run, and its outcome.

The judge works between these transactions, so each one checks that the job is still there, and that no
other replica has taken over its node. Whatever invalidates a job's evidence deletes the job.
"""

import json
from datetime import datetime, timedelta
from typing import Any

from google.protobuf.json_format import MessageToDict

from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import Level, Profile, Workload
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.judge.record.issue import LIFETIME
from ctxcert_aggregator.rules.queue import ATTENDED, backoff
from ctxcert_aggregator.store import records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import WORK, Sql, insert, ms, new_id, transaction, update
from ctxcert_aggregator.store.runs import LEASE

# Long enough to resume a job or try other budgets; short enough that the host is still as it was.
EVIDENCE_REUSE = timedelta(hours=24)


def workload_key(workload: Workload) -> str:
    return json.dumps(MessageToDict(workload), sort_keys=True)


def _job(sql: Sql, job_id: str) -> Any:
    ours = sql("SELECT jobs.* FROM jobs JOIN nodes ON name = node WHERE id = ? AND replica = ?", job_id, sql.replica)
    return next(iter(ours), None)


def read_series(sql: Sql, series_id: str, job_id: str = "") -> tuple[list[Sample], list[PastRun]]:
    runs = []
    for row in sql("SELECT job_id, run, ending FROM runs WHERE series_id = ? ORDER BY position", series_id):
        end = RunEnd.FromString(row.ending or b"")
        runs.append(
            PastRun(Run.FromString(row.run), end.error if end.HasField("error") else None, row.job_id != job_id)
        )
    samples = sql(
        "SELECT sample FROM samples JOIN runs ON runs.id = run_id WHERE series_id = ? AND void = 0"
        " ORDER BY runs.position, samples.position",
        series_id,
    )
    return [Sample.FromString(row.sample) for row in samples], runs


def is_settled(sql: Sql, series_id: str) -> bool:
    """Until a run has ended, its samples may yet turn out to be of another cell, or not all there."""
    return not sql("SELECT 1 FROM runs WHERE series_id = ? AND ending IS NULL", series_id)


@transaction
def evidence(sql: Sql, job_id: str, now: datetime) -> Evidence | None:
    job = _job(sql, job_id)
    if job and not job.series_id:
        _choose_series(sql, job, now)
        job = _job(sql, job_id)
    if not job:
        return None
    profile = Profile.FromString(job.profile)
    return Evidence(Cell.FromString(job.cell), profile, job.level, *read_series(sql, job.series_id, job.id))


def _choose_series(sql: Sql, job: Any, now: datetime) -> None:
    [(data,)] = sql(f"SELECT cell FROM cells WHERE {records.OF_CELL}", job.node, job.cell_id)
    key = {
        "node": job.node,
        "cell_id": job.cell_id,
        "backend_instance": Cell.FromString(data).backend_instance,
        "workload": workload_key(Profile.FromString(job.profile).workload),
    }
    latest = sql(
        f"SELECT id FROM series WHERE {' AND '.join(f'{column} = ?' for column in key)} AND withdrawn = 0"
        " AND opened_ms >= ? AND opened_ms <= ? ORDER BY opened_ms DESC LIMIT 1",
        *(*key.values(), max(ms(now - EVIDENCE_REUSE), job.evidence_since_ms), ms(now)),
    )
    series = latest[0].id if latest else new_id()
    if not latest:
        insert(sql, "series", id=series, **key, opened_ms=ms(now))
    update(sql, "jobs", ("id", job.id), series_id=series, cell=data)


@transaction
def lease(sql: Sql, job_id: str, planned: Run, max_runs: int, now: datetime) -> Run | None:
    """None when the job is gone, its node has a run, or the fleet is at its cap."""
    job = _job(sql, job_id)
    leased = sql("SELECT node, lease_ends_ms FROM runs WHERE ending IS NULL")
    if not job or any(row.node == job.node for row in leased):
        return None
    if sum(row.lease_ends_ms > ms(now) for row in leased) >= max_runs:
        return None
    run = Run()
    run.CopyFrom(planned)
    run.id = new_id()
    insert(
        sql,
        "runs",
        id=run.id,
        node=job.node,
        job_id=job.id,
        series_id=job.series_id,
        position=sql("SELECT coalesce(max(position) + 1, 0) FROM runs WHERE series_id = ?", job.series_id)[0][0],
        run=run.SerializeToString(),
        result_class=Cell.FromString(job.cell).result_class,
        leased_ms=ms(now),
        lease_ends_ms=ms(now + LEASE),
    )
    return run


@transaction
def carry_on(sql: Sql, job_id: str, failed: tuple[int, str] | None, not_before: datetime, now: datetime) -> None:
    """More has to be measured. A claim that the new evidence has already disproved does not wait for that."""
    if not (job := _job(sql, job_id)):
        return
    update(sql, "jobs", ("id", job.id), unjudged=0, not_before_ms=max(job.not_before_ms, ms(not_before)))
    sql.announce(WORK)
    if failed:
        where = f"{records.OF_PROFILE} AND (certified_context >= ? OR provisional_context >= ?)"
        key = (job.node, job.cell_id, job.profile_name, failed[0], failed[0])
        records.end(sql, STATUS_STALE, f"a new run failed: {failed[1]}", Act(now), where, *key)


@transaction
def disprove_others(sql: Sql, job_id: str, tier: int, why: str, now: datetime) -> None:
    """End the cell's records that claim this tier on older evidence, and have them measured afresh."""
    if not (job := _job(sql, job_id)):
        return
    older = "SELECT id FROM series WHERE opened_ms < (SELECT opened_ms FROM series WHERE id = ?)"
    where = f"{records.OF_CELL} AND (certified_context >= ? OR provisional_context >= ?) AND series_id IN ({older})"
    values = (job.node, job.cell_id, tier, tier, job.series_id)
    disproved = f"SELECT series_id FROM records WHERE {records.VALID} AND {where}"
    sql(f"UPDATE series SET withdrawn = 1 WHERE id IN ({disproved})", *values)
    records.end(sql, STATUS_STALE, f"a new run failed: {why}", Act(now), where, *values)


@transaction
def set_back(sql: Sql, job_id: str, why: str, now: datetime) -> None:
    if job := _job(sql, job_id):
        _set_back(sql, job, why, now)


def _set_back(sql: Sql, job: Any, why: str, now: datetime) -> None:
    sql("UPDATE runs SET job_id = NULL WHERE job_id = ?", job.id)  # the next attempt starts with a clean slate
    failures = job.failures + 1
    columns = {"failures": failures, "ignores_windows": 0, "setback": why, "not_before_ms": ms(now + backoff(failures))}
    update(sql, "jobs", ("id", job.id), unjudged=0, **columns)
    sql.announce(WORK)


@transaction
def conclude(
    sql: Sql, job_id: str, finding: records.NewRecord, secret: bytes, level: Level.ValueType, retry: bool, now: datetime
) -> bytes | None:
    """Issue the record. The job then goes on to the fleet's level, starts afresh after a pause, or is done."""
    job = _job(sql, job_id)
    if not job or not is_settled(sql, job.series_id):
        return None
    ran = [row.id for row in sql("SELECT id FROM runs WHERE series_id = ? ORDER BY position", job.series_id)]
    if (ran, job.level) != (list(finding.record.provenance.run_ids), finding.record.level):
        return None  # the node went to another replica and came back while this was being judged
    data = records.add(sql, finding, job.series_id, secret, now)
    if job.cause != ATTENDED and retry:
        _set_back(sql, job, finding.record.summary, now)
        update(sql, "jobs", ("id", job.id), series_id=None, evidence_since_ms=ms(now))
    elif job.cause != ATTENDED and job.level < level:
        update(sql, "jobs", ("id", job.id), level=level, unjudged=1, failures=0)
    else:
        sql("DELETE FROM jobs WHERE id = ?", job.id)
    return data


def restart_overdue(sql: Sql, now: datetime) -> None:
    """A record expires with its oldest sample, so a job that has dragged on would issue one that is as good as over."""
    old = "SELECT id FROM series WHERE opened_ms < ?"
    sql(f"DELETE FROM jobs WHERE series_id IN ({old})", ms(now - LIFETIME * 0.75))
