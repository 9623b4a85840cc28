"""Reading the queue: all that the scheduler needs to choose among the jobs."""

from collections.abc import Sequence
from datetime import datetime

from ctxcert.abilities import abilities_of
from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED
from ctxcert.v1.agent_service_pb2 import Hello, Inventory
from ctxcert_aggregator.rules.jobs import still_ignores_windows
from ctxcert_aggregator.rules.queue import Job, NodeStatus, OpenRun, Queue
from ctxcert_aggregator.rules.skew import missing_for_job, needed_by_stored
from ctxcert_aggregator.store import presence
from ctxcert_aggregator.store.db.core import Sql, moment, moment_or_none, ms, query
from ctxcert_aggregator.store.rows import among


def read(sql: Sql, now: datetime, nodes: Sequence[str] = ()) -> Queue:
    """Return the queue. With `nodes` it has only their jobs, but still every open run."""
    return Queue(
        jobs=_jobs(sql, now, nodes),
        open_runs=_open_runs(sql, now),
        connected_elsewhere=presence.connected_elsewhere(sql),
    )


read_queue = query(read)


def _node_statuses(sql: Sql, nodes: Sequence[str]) -> dict[str, NodeStatus]:
    """Return the status of each node that has a job."""
    statuses = {}
    with_jobs = f"SELECT node FROM jobs WHERE {among('node', nodes)}"
    for row in sql(f"SELECT name, state, hello, inventory, replica FROM nodes WHERE name IN ({with_jobs})", *nodes):
        hello = Hello.FromString(row.hello or b"")
        statuses[row.name] = NodeStatus(
            labels=dict(hello.labels),
            paused=row.state == NODE_STATE_PAUSED,
            blocked_reason=Inventory.FromString(row.inventory or b"").hindrance,
            abilities=abilities_of(hello),
            is_ours=row.replica == sql.replica,
        )
    return statuses


def _jobs(sql: Sql, now: datetime, nodes: Sequence[str]) -> list[Job]:
    statuses = _node_statuses(sql, nodes)
    running_series = {row.series_id for row in sql("SELECT series_id FROM runs WHERE ending IS NULL")}
    jobs = []
    statement = "SELECT jobs.*, model, needs_window, outage FROM jobs JOIN cells USING (node, cell_id)"
    for row in sql(f"{statement} WHERE {among('node', nodes)}", *nodes):
        status = statuses[row.node]
        queued = moment(row.queued_ms)
        ignores_windows = row.ignores_windows and still_ignores_windows(failures=row.failures, queued=queued, now=now)
        needed = needed_by_stored(row.profile)
        job = Job(
            id=row.id,
            node=row.node,
            cell_id=row.cell_id,
            model=row.model,
            profile_name=row.profile_name,
            level=row.level,
            cause=row.cause,
            queued=queued,
            node_status=status,
            needs_window=bool(row.needs_window),
            ignores_windows=bool(ignores_windows),
            outage=row.outage,
            missing_abilities=missing_for_job(needed, row.lacked_abilities.split(), status.abilities),
            unjudged=bool(row.unjudged) and row.series_id not in running_series,
            not_before=moment(row.not_before_ms),
            retry_reason=row.setback,
            failures=row.failures,
            deferred_since=moment_or_none(row.deferred_since_ms),
        )
        jobs.append(job)
    return jobs


def _open_runs(sql: Sql, now: datetime) -> dict[str, OpenRun]:
    return {
        row.node: OpenRun(id=row.id, job_id=row.job_id, leased=row.lease_ends_ms > ms(now))
        for row in sql("SELECT id, node, job_id, lease_ends_ms FROM runs WHERE ending IS NULL")
    }
