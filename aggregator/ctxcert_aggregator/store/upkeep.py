"""Retention, and copying the store for a backup and back."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert_aggregator.store import changes, ladders, records, runs
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, StoreFailed, connect, ms, transaction

_SERIES_AT_ONCE = 200  # so that one transaction never holds up the agents for long
_SEQUENCE_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


@transaction
def prune(sql: Sql, keep: timedelta, now: datetime) -> int:
    """Delete some old samples, and say of how many series. Records and the audit log are kept for good."""
    ladders.restart_overdue(sql, now)
    old = sql(
        "SELECT id FROM series WHERE opened_ms < ? AND id IN (SELECT series_id FROM runs)"
        f" AND id NOT IN (SELECT series_id FROM records WHERE {records.VALID})"
        " AND id NOT IN (SELECT series_id FROM jobs WHERE series_id IS NOT NULL)"
        " AND id NOT IN (SELECT series_id FROM runs WHERE ending IS NULL) LIMIT ?",
        *(ms(now - keep), _SERIES_AT_ONCE),
    )
    for (series,) in old:
        sql("DELETE FROM samples WHERE run_id IN (SELECT id FROM runs WHERE series_id = ?)", series)
        sql("DELETE FROM runs WHERE series_id = ?", series)
        sql("UPDATE series SET withdrawn = 1 WHERE id = ?", series)
    if old:
        note(sql, Act(now), "samples.prune", detail=f"{len(old)} series older than {keep.days} days")
    return len(old)


def note_backup(database: str, act: Act) -> None:
    with contextlib.closing(connect(database, writes=True)) as live, live.transaction() as sql:
        note(sql, act, "aggregator.backup")


def snapshot(store: Path, copy: Path, act: Act) -> None:
    """Safe beside a running aggregator, even an older one: nothing is migrated."""
    try:
        with contextlib.closing(sqlite3.connect(f"{store.resolve().as_uri()}?mode=rw", uri=True, timeout=30)) as live:
            with contextlib.suppress(sqlite3.OperationalError), live:  # a full disk is no reason to refuse a backup
                note(Sql(live.execute), act, "aggregator.backup")
            live.execute("VACUUM INTO ?", (str(copy),))
    except sqlite3.Error as error:
        raise StoreFailed(f"cannot copy the store {store}: {error}") from None


@transaction
def recover(sql: Sql, act: Act) -> None:
    """Whatever happened after the backup is unknown: a revocation, a failed check, a spent token, a newer record."""
    note(sql, act, "aggregator.restore")
    # No fleet issues a record every second, or changes one every millisecond, so these are above any that were lost.
    age = act.now - _SEQUENCE_EPOCH
    for counter, floor in (("record", age // timedelta(seconds=1)), ("revision", age // timedelta(milliseconds=1))):
        sql("UPDATE counters SET value = ? WHERE name = ? AND value < ?", floor, counter, floor)
    changes.touch_all(sql)
    records.end(sql, STATUS_STALE, "the store was restored from a backup", act, "1 = 1")
    for row in sql("SELECT node FROM runs WHERE ending IS NULL"):
        runs.abandon(sql, row.node)
    sql("DELETE FROM jobs")
    sql("DELETE FROM tokens")
    sql("UPDATE series SET withdrawn = 1")
