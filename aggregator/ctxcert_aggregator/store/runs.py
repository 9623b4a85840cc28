"""Runs: their leases, their samples and their ends."""

from datetime import datetime, timedelta
from typing import Any

from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_CELL_CHANGED, TURN_KIND_LOAD, TURN_KIND_PRIME, Sample
from ctxcert_aggregator.judge.intake import problem_with_sample
from ctxcert_aggregator.rules.queue import ATTENDED, backoff
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, insert, ms, query, transaction, update

LEASE = timedelta(minutes=10)
_CRASHES_TO_BACK_OFF = 5


def extend_lease(sql: Sql, node: str, now: datetime) -> None:
    sql("UPDATE runs SET lease_ends_ms = ? WHERE node = ? AND ending IS NULL", ms(now + LEASE), node)


def abandon(sql: Sql, node: str, but: str = "") -> None:
    """Nobody can say what else the run saw, or that its cell stayed the same, so its samples count for nothing."""
    for row in sql("SELECT id FROM runs WHERE node = ? AND ending IS NULL AND id <> ?", node, but):
        ending = RunEnd(run_id=row.id, cut_short=True).SerializeToString()
        update(sql, "runs", ("id", row.id), ending=ending, void=1, job_id=None)


def _assigned(sql: Sql, node: str, run_id: str) -> Any:
    """Another node's run reads as no run at all."""
    rows = sql("SELECT * FROM runs WHERE id = ? AND node = ?", run_id, node)
    if not rows:
        raise Refused(f"run {run_id[:40]!r} was never assigned to {node}")
    return rows[0]


def _count(sql: Sql, run_id: str) -> int:
    return int(sql("SELECT count(*) FROM samples WHERE run_id = ?", run_id)[0][0])


@transaction
def add_sample(sql: Sql, node: str, sample: Sample, now: datetime) -> bool:
    """False when the store already has it. A refused sample leaves a gap, which voids its run at the end."""
    row = _assigned(sql, node, sample.run_id)
    if problem := problem_with_sample(sample, Run.FromString(row.run), row.result_class):
        raise Refused(problem)
    count = _count(sql, row.id)
    if sample.index < count:
        return False
    if row.ending is not None:
        raise Refused(f"run {row.id} has ended")
    if sample.index > count:
        raise Refused(f"sample {count} of run {row.id} is missing")
    # Expiry counts from these times, so a wrong clock on the node may not move them out of the lease.
    taken_ms = sample.started_at.seconds * 1000 + sample.started_at.nanos // 10**6
    stored = Sample()
    stored.CopyFrom(sample)
    stored.started_at.FromMilliseconds(min(max(taken_ms, row.leased_ms), ms(now)))
    insert(sql, "samples", run_id=row.id, position=sample.index, sample=stored.SerializeToString())
    return True


@transaction
def end_run(sql: Sql, node: str, end: RunEnd, now: datetime) -> None:
    if not end.sample_count and not sql("SELECT 1 FROM runs WHERE id = ?", end.run_id):
        return  # an empty run that has been forgotten
    row = _assigned(sql, node, end.run_id)
    if row.ending is not None:
        return
    count = _count(sql, row.id)
    if count < end.sample_count:
        lost = f"only {count} of the run's {end.sample_count} samples could be stored"
        end = RunEnd(run_id=row.id, sample_count=end.sample_count)
        end.error.kind, end.error.message = ERROR_KIND_CELL_CHANGED, lost
    void = end.error.kind == ERROR_KIND_CELL_CHANGED
    update(sql, "runs", ("id", row.id), ending=end.SerializeToString(), void=int(void))
    sql.announce(WORK)
    job = next(iter(sql("SELECT * FROM jobs WHERE id = ?", row.job_id)), None)
    deferred = job and job.cause != ATTENDED and end.error.kind == ERROR_KIND_BUSY
    if job and deferred:
        _defer(sql, job, end.error.message, _got_anywhere(sql, row.id), now)
    elif job:
        update(sql, "jobs", ("id", job.id), deferred_since_ms=None, setback="")
    if job:  # even a run that gave way may have disproved a claim
        crashes = job.crashes + 1 if end.agent_died else 0
        update(sql, "jobs", ("id", job.id), unjudged=int(bool(count or not deferred or job.unjudged)), crashes=crashes)
        if crashes >= _CRASHES_TO_BACK_OFF:
            setback = f"The agent or its host went down in each of the last {crashes} runs."
            not_before = now + backoff(job.failures + 1)
            update(
                sql, "jobs", ("id", job.id), failures=job.failures + 1, setback=setback, not_before_ms=ms(not_before)
            )
    # The judge gives up on a step that gets nowhere in three runs. Making way for users is not such a run.
    if deferred or end.cut_short:
        sql("UPDATE runs SET job_id = NULL WHERE id = ?" if count else "DELETE FROM runs WHERE id = ?", row.id)


def _got_anywhere(sql: Sql, run_id: str) -> bool:
    samples = (Sample.FromString(row.sample) for row in sql("SELECT sample FROM samples WHERE run_id = ?", run_id))
    return any(turn.kind not in (TURN_KIND_LOAD, TURN_KIND_PRIME) and not turn.disturbance for turn in samples)


def _defer(sql: Sql, job: Any, why: str, progressed: bool, now: datetime) -> None:
    [node] = sql("SELECT hello FROM nodes WHERE name = ?", job.node)
    update(
        sql,
        "jobs",
        ("id", job.id),
        setback=why,
        not_before_ms=ms(now + timedelta(seconds=Hello.FromString(node.hello).check_interval_s)),
        deferred_since_ms=ms(now) if progressed else job.deferred_since_ms or ms(now),
    )


@query
def open_run(sql: Sql, node: str) -> tuple[Run, str | None] | None:
    """The run, and the job that still wants it."""
    rows = sql("SELECT run, job_id FROM runs WHERE node = ? AND ending IS NULL", node)
    return (Run.FromString(rows[0].run), rows[0].job_id) if rows else None
