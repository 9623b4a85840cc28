"""The queue: which cells are due, and what the scheduler needs to know to choose among them."""

from datetime import datetime, timedelta

from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED
from ctxcert.v1.agent_service_pb2 import Hello, Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_VALID
from ctxcert.v1.control_service_pb2 import CertifyRequest
from ctxcert.v1.policy_pb2 import LEVEL_QUICK, Level, Profile
from ctxcert_aggregator.rules import queue
from ctxcert_aggregator.rules.queue import Job, OpenRun, Queue
from ctxcert_aggregator.store import presence, records
from ctxcert_aggregator.store.db.core import Refused, Sql, insert, moment, ms, new_id, query, transaction

_STALE_A_DAY = 3
_NOW_LASTS = timedelta(hours=12)  # a retry, or a node that was away, must not disturb users days later


def add(
    sql: Sql,
    node: str,
    cell_id: str,
    profile: Profile,
    level: Level.ValueType,
    cause: str,
    now: datetime,
    **more: object,
) -> str:
    """It takes the place of any job for the same cell and profile."""
    sql(f"DELETE FROM jobs WHERE {records.OF_PROFILE}", node, cell_id, profile.name)
    job = new_id()
    key = {"id": job, "node": node, "cell_id": cell_id, "profile_name": profile.name}
    insert(sql, "jobs", **key, profile=profile.SerializeToString(), level=level, cause=cause, queued_ms=ms(now), **more)
    return job


def first_level(sql: Sql, node: str, cell_id: str, name: str, level: Level.ValueType, now: datetime) -> Level.ValueType:
    """A quick pass gives a cell a figure early, but must not replace a record that still holds."""
    return level if _has_valid_record(sql, node, cell_id, name, now) else LEVEL_QUICK


def _has_valid_record(sql: Sql, node: str, cell_id: str, name: str, now: datetime) -> bool:
    where = f"{records.VALID} AND {records.OF_PROFILE} AND expires_ms > ?"
    return bool(sql(f"SELECT 1 FROM records WHERE {where}", node, cell_id, name, ms(now)))


@transaction
def queue_due(sql: Sql, level: Level.ValueType, now: datetime) -> None:
    same = "{0}.node = cells.node AND {0}.cell_id = cells.cell_id AND {0}.profile_name = profiles.name"
    for row in sql(
        "SELECT node, cell_id, model, name, profile FROM cells CROSS JOIN profiles"
        f" WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE {same.format('jobs')})"
        # A value for each cell, and not a join, which PostgreSQL would feed with the records of all the cells before.
        " AND NOT coalesce((SELECT status = ? AND renew_ms > ? AND level >= ? FROM records"
        f" WHERE latest = 1 AND {same.format('records')}), FALSE)",
        *(STATUS_VALID, ms(now), level),
    ):
        key = (row.node, row.model, row.name)
        if _has_valid_record(sql, row.node, row.cell_id, row.name, now):
            cause = queue.RENEWAL
        elif sql("SELECT 1 FROM records WHERE node = ? AND model = ? AND profile_name = ? LIMIT 1", *key):
            cause = queue.STALE
        else:
            cause = queue.NEW
        first = first_level(sql, row.node, row.cell_id, row.name, level, now)
        add(sql, row.node, row.cell_id, Profile.FromString(row.profile), first, cause, now, **_damping(sql, key, now))


def _damping(sql: Sql, key: tuple[str, str, str], now: datetime) -> dict[str, object]:
    """A model whose records go stale as fast as they are issued would hold its device for ever."""
    [(count,)] = sql(
        "SELECT count(*) FROM records WHERE node = ? AND model = ? AND profile_name = ?"
        " AND status = ? AND issued_ms > ?",
        *(*key, STATUS_STALE, ms(now - timedelta(days=1))),
    )
    if count <= _STALE_A_DAY:
        return {}
    failures = count - _STALE_A_DAY
    setback = f"Its certificate has gone stale {count} times in a day."
    return {"failures": failures, "not_before_ms": ms(now + queue.backoff(failures)), "setback": setback}


@transaction
def add_attended(sql: Sql, request: CertifyRequest, now: datetime) -> tuple[str, Cell]:
    cells = sql(
        "SELECT * FROM cells WHERE node = ? AND ? IN ('', cell_id) AND outage = ''", request.node, request.cell_id
    )
    if len(cells) != 1:
        [node] = sql("SELECT inventory FROM nodes WHERE name = ?", request.node)
        backends = Inventory.FromString(node.inventory).backends
        problems = "; ".join(problem.message for backend in backends for problem in backend.problems)
        raise Refused(problems if problems and not cells else f"{request.node} has {len(cells)} matching cells")
    since = ms(now) if request.fresh else 0
    what = (request.node, cells[0].cell_id, request.profile, request.level)
    return add(sql, *what, queue.ATTENDED, now, evidence_since_ms=since), Cell.FromString(cells[0].cell)


@transaction
def drop_attended(sql: Sql) -> None:
    """Their samples stay, for the next job on the same cell."""
    sql("DELETE FROM jobs WHERE cause = ?", queue.ATTENDED)


def read(sql: Sql, now: datetime) -> Queue:
    nodes = {
        row.name: queue.Host(
            labels=dict(Hello.FromString(row.hello or b"").labels),
            paused=row.state == NODE_STATE_PAUSED,
            hindrance=Inventory.FromString(row.inventory or b"").hindrance,
            is_ours=row.replica == sql.replica,
        )
        for row in sql("SELECT name, state, hello, inventory, replica FROM nodes WHERE name IN (SELECT node FROM jobs)")
    }
    unsettled = {row.series_id for row in sql("SELECT series_id FROM runs WHERE ending IS NULL")}
    jobs = [
        Job(
            id=row.id,
            node=row.node,
            cell_id=row.cell_id,
            model=row.model,
            profile_name=row.profile_name,
            level=row.level,
            cause=row.cause,
            queued=moment(row.queued_ms),
            host=nodes[row.node],
            needs_window=bool(row.needs_window),
            ignores_windows=bool(row.ignores_windows) and not row.failures and row.queued_ms > ms(now - _NOW_LASTS),
            outage=row.outage,
            unjudged=bool(row.unjudged) and row.series_id not in unsettled,
            not_before=moment(row.not_before_ms),
            setback=row.setback,
            failures=row.failures,
            deferred_since=moment(row.deferred_since_ms) if row.deferred_since_ms else None,
        )
        for row in sql("SELECT jobs.*, model, needs_window, outage FROM jobs JOIN cells USING (node, cell_id)")
    ]
    open_runs = {
        row.node: OpenRun(row.id, row.job_id, leased=row.lease_ends_ms > ms(now))
        for row in sql("SELECT id, node, job_id, lease_ends_ms FROM runs WHERE ending IS NULL")
    }
    return Queue(jobs, open_runs, presence.connected_elsewhere(sql))


read_queue = query(read)
