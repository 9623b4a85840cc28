"""The `series` table. A series is the samples that may be judged together: one workload on one life of one cell."""

import json
from datetime import datetime
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict

from ctxcert.v1.policy_pb2 import Workload
from ctxcert_aggregator.judge.version import JUDGE_VERSION
from ctxcert_aggregator.store import probe_scores
from ctxcert_aggregator.store.db.core import Sql, insert, ms, new_id
from ctxcert_aggregator.store.rows import OF_CELL, RECORDS_OF_SERIES


class SeriesKey(NamedTuple):
    """What the samples of one series have in common."""

    node: str
    cell_id: str
    backend_instance: str
    workload: str  # from `workload_key`


def workload_key(workload: Workload) -> str:
    """Return a workload as text that is equal for equal workloads."""
    return json.dumps(MessageToDict(workload), sort_keys=True)


def users_by_series(sql: Sql, node: str, cell_id: str) -> dict[str, int]:
    """Return the number of users of each series of a cell."""
    rows = sql(f"SELECT id, workload FROM series WHERE {OF_CELL}", node, cell_id)
    return {row.id: json.loads(row.workload).get("users", 1) for row in rows}


def find_newest(sql: Sql, key: SeriesKey, since: datetime, now: datetime) -> str | None:
    """Return the id of the newest series with this key that was opened in the period and is not withdrawn."""
    rows = sql(
        f"SELECT id FROM series WHERE {OF_CELL} AND backend_instance = ? AND workload = ? AND withdrawn = 0"
        " AND opened_ms >= ? AND opened_ms <= ? ORDER BY opened_ms DESC LIMIT 1",
        *key,
        ms(since),
        ms(now),
    )
    return rows[0].id if rows else None


def add(sql: Sql, key: SeriesKey, now: datetime) -> str:
    """Open a series, and return its id."""
    series_id = new_id()
    insert(sql, "series", id=series_id, **key._asdict(), opened_ms=ms(now), reviewed_by=JUDGE_VERSION)
    return series_id


def withdraw(sql: Sql, where: str, *values: object) -> None:
    """Keep the series that match from supporting any further record."""
    probe_scores.forget(sql, where, *values)
    sql(f"UPDATE series SET withdrawn = 1 WHERE {where}", *values)


def mark_reviewed(sql: Sql, where: str, *values: object) -> None:
    """Note that today's judge has nothing more to look for in the series that match."""
    sql(f"UPDATE series SET reviewed_by = ? WHERE {where}", JUDGE_VERSION, *values)


def withdraw_all(sql: Sql) -> None:
    withdraw(sql, "1 = 1")


def mark_pruned(sql: Sql, series_id: str) -> None:
    """Keep jobs off a series whose samples were deleted. Nothing speaks against it, so its scores stay in the pool."""
    sql("UPDATE series SET withdrawn = 1 WHERE id = ?", series_id)


def delete_if_unused(sql: Sql, series_id: str) -> None:
    """Delete a series that has no runs, unless a record or a job is on it."""
    if not sql(RECORDS_OF_SERIES, series_id) and not sql("SELECT 1 FROM jobs WHERE series_id = ?", series_id):
        probe_scores.forget(sql, "id = ?", series_id)
        sql("DELETE FROM series WHERE id = ?", series_id)
