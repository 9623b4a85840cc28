"""The `runs` table. A run is open from its lease until it has an ending."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert_aggregator.judge.evidence import PastRun
from ctxcert_aggregator.store.db.core import Sql, insert, ms, new_id, placeholders, query, update
from ctxcert_aggregator.store.rows import JobRow, RunRow, select_one

LEASE = timedelta(minutes=10)


class CurrentRun(NamedTuple):
    run: Run
    job_id: str | None  # None when no job wants it any more


@dataclass
class Intake:
    """A run that samples are delivered for."""

    node: str
    run: Run
    result_class: int
    leased_ms: int
    has_ended: bool
    stored: int  # the number of its samples


@query
def current(sql: Sql, node: str) -> CurrentRun | None:
    """Return the node's open run, if it has one."""
    rows = sql("SELECT run, job_id FROM runs WHERE node = ? AND ending IS NULL", node)
    if not rows:
        return None
    return CurrentRun(Run.FromString(rows[0].run), rows[0].job_id)


def find(sql: Sql, node: str, run_id: str) -> RunRow | None:
    """Return a run of this node. Another node's run is not found."""
    return select_one(sql, RunRow, "SELECT * FROM runs WHERE id = ? AND node = ?", run_id, node)


def intakes(sql: Sql, run_ids: Collection[str]) -> dict[str, Intake]:
    """Return what there is to know for taking in samples of these runs, by id. Unknown runs are left out."""
    stored = "SELECT count(*) FROM samples WHERE run_id = runs.id"
    columns = f"id, node, run, result_class, leased_ms, ending, ({stored}) AS stored"
    found = {}
    for row in sql(f"SELECT {columns} FROM runs WHERE id IN ({placeholders(len(run_ids))})", *run_ids):
        found[row.id] = Intake(
            node=row.node,
            run=Run.FromString(row.run),
            result_class=row.result_class,
            leased_ms=row.leased_ms,
            has_ended=row.ending is not None,
            stored=row.stored,
        )
    return found


def exists(sql: Sql, run_id: str) -> bool:
    return bool(sql("SELECT 1 FROM runs WHERE id = ?", run_id))


def of_series(sql: Sql, series_id: str, job_id: str = "") -> list[PastRun]:
    """Return a series' runs in order. Those that do not belong to the job `job_id` are marked as an earlier job's."""
    found = []
    for row in sql("SELECT job_id, run, ending FROM runs WHERE series_id = ? ORDER BY position", series_id):
        end = RunEnd.FromString(row.ending or b"")
        error = end.error if end.HasField("error") else None
        run = Run.FromString(row.run)
        found.append(PastRun(run, error=error, earlier_job=row.job_id != job_id, cut_short=end.cut_short))
    return found


def ids_of_series(sql: Sql, series_id: str) -> list[str]:
    return [row.id for row in sql("SELECT id FROM runs WHERE series_id = ? ORDER BY position", series_id)]


def all_ended(sql: Sql, series_id: str) -> bool:
    """Return whether a series has no open run. An open run's samples may yet prove incomplete, or of another cell."""
    return not sql("SELECT 1 FROM runs WHERE series_id = ? AND ending IS NULL", series_id)


def add(sql: Sql, job: JobRow, planned: Run, now: datetime) -> Run:
    """Open a run for a job that has its series, and return the run with its id."""
    run = Run()
    run.CopyFrom(planned)
    run.id = new_id()
    [free] = sql("SELECT coalesce(max(position) + 1, 0) AS position FROM runs WHERE series_id = ?", job.series_id)
    insert(
        sql,
        "runs",
        id=run.id,
        node=job.node,
        job_id=job.id,
        series_id=job.series_id,
        position=free.position,
        run=run.SerializeToString(),
        result_class=Cell.FromString(job.cell or b"").result_class,
        leased_ms=ms(now),
        lease_ends_ms=ms(now + LEASE),
    )
    return run


def extend_lease(sql: Sql, node: str, now: datetime) -> None:
    sql("UPDATE runs SET lease_ends_ms = ? WHERE node = ? AND ending IS NULL", ms(now + LEASE), node)


def shorten_leases(sql: Sql, now: datetime, ahead_of: datetime) -> None:
    """Count the leases that end too far ahead from now instead, or they would hold places under the cap on runs."""
    sql("UPDATE runs SET lease_ends_ms = ? WHERE ending IS NULL AND lease_ends_ms > ?", ms(now + LEASE), ms(ahead_of))


def close(sql: Sql, end: RunEnd, *, void: bool) -> None:
    update(sql, "runs", ("id", end.run_id), ending=end.SerializeToString(), void=int(void))


def abandon(sql: Sql, node: str, except_run_id: str = "") -> None:
    """Close a node's open run and void its samples. Nobody can say what else it saw, or that its cell was unchanged."""
    for row in sql("SELECT id FROM runs WHERE node = ? AND ending IS NULL AND id <> ?", node, except_run_id):
        ending = RunEnd(run_id=row.id, cut_short=True)
        update(sql, "runs", ("id", row.id), ending=ending.SerializeToString(), void=1, job_id=None)


def detach(sql: Sql, run_id: str) -> None:
    """Stop counting a run as an attempt of its job. Its samples still count."""
    sql("UPDATE runs SET job_id = NULL WHERE id = ?", run_id)


def detach_all(sql: Sql, job_id: str) -> None:
    """Detach all of a job's runs, so that their failures do not count against its next attempt."""
    sql("UPDATE runs SET job_id = NULL WHERE job_id = ?", job_id)


def move_to_series(sql: Sql, job: JobRow, series_id: str) -> None:
    """Move a job's runs to an empty series, except any that a record of their old series may name."""
    in_a_record = "SELECT 1 FROM records WHERE records.series_id = runs.series_id AND issued_ms >= leased_ms"
    where = f"job_id = ? AND series_id = ? AND NOT EXISTS ({in_a_record})"
    rows = sql(f"SELECT id FROM runs WHERE {where} ORDER BY position", job.id, job.series_id)
    for position, row in enumerate(rows):
        update(sql, "runs", ("id", row.id), series_id=series_id, position=position)


def delete(sql: Sql, run_id: str) -> None:
    sql("DELETE FROM runs WHERE id = ?", run_id)


def delete_of_series(sql: Sql, series_id: str) -> None:
    sql("DELETE FROM runs WHERE series_id = ?", series_id)
