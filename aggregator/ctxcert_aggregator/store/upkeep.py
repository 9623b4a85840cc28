"""Retention, and copying the store for a backup and back."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ctxcert.answers.lifecycle import LIFETIME
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert_aggregator.rules.staleness import Reason
from ctxcert_aggregator.store import (
    borrowings,
    counters,
    jobs,
    judged_spots,
    nodes,
    records,
    runs,
    samples,
    series,
    spots,
    tokens,
)
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, StoreFailed, connect, ms, transaction
from ctxcert_aggregator.store.db.schema import MIGRATIONS

_SERIES_AT_ONCE = 200  # so that one transaction never holds up the agents for long
_SEQUENCE_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
# A record expires with its oldest sample. A job that has taken longer than this starts again, since its record would
# expire almost at once.
_LONGEST_JOB = LIFETIME * 0.75
_CONFIRMATIONS_IN_USE = f"SELECT confirmation FROM borrowings JOIN records USING (sequence) WHERE {records.VALID_AT}"


@transaction
def prune(sql: Sql, keep: timedelta, now: datetime) -> int:
    """Delete the samples of some old series, and return how many series."""
    jobs.delete_with_series_before(sql, now - _LONGEST_JOB)
    spots.delete_unused(sql, now)
    old = sql(
        "SELECT id FROM series WHERE opened_ms < ? AND id IN (SELECT series_id FROM runs)"
        f" AND id NOT IN (SELECT series_id FROM records WHERE {records.NOT_ENDED})"
        f" AND id NOT IN (SELECT series_id FROM records WHERE sequence IN ({_CONFIRMATIONS_IN_USE}))"
        " AND id NOT IN (SELECT series_id FROM jobs WHERE series_id IS NOT NULL)"
        " AND id NOT IN (SELECT series_id FROM runs WHERE ending IS NULL) LIMIT ?",
        ms(now - keep),
        ms(now),
        _SERIES_AT_ONCE,
    )
    for row in old:
        samples.delete_of_series(sql, row.id)
        runs.delete_of_series(sql, row.id)
        judged_spots.delete_of_series(sql, row.id)
        borrowings.forget_lent(sql, row.id)
        series.mark_pruned(sql, row.id)
    if old:
        note(sql, Act(now), "samples.prune", detail=f"{len(old)} series older than {keep.days} days")
    return len(old)


def note_backup(database: str, act: Act) -> None:
    """Add a backup to the audit log in PostgreSQL, unless the database is an older release's.

    A connection that writes would migrate it, and the aggregator that runs on it could then not start again.
    """
    if _is_of_older_release(database):
        return
    with contextlib.closing(connect(database, writes=True)) as live, live.transaction() as sql:
        note(sql, act, "aggregator.backup")


def _is_of_older_release(database: str) -> bool:
    with contextlib.closing(connect(database, writes=False)) as live, live.transaction() as sql:
        if not sql("SELECT 1 FROM pg_tables WHERE schemaname = current_schema()"):
            return False
        applied = {row.name for row in sql("SELECT name FROM ctxcert_migrations")}
    return applied != MIGRATIONS.keys()


def snapshot(store: Path, copy: Path, act: Act) -> None:
    """Copy a SQLite store. Nothing is migrated, so this is safe beside a running aggregator, even an older one."""
    try:
        with contextlib.closing(sqlite3.connect(f"{store.resolve().as_uri()}?mode=rw", uri=True, timeout=30)) as live:
            with contextlib.suppress(sqlite3.OperationalError), live:  # a full disk is no reason to refuse a backup
                note(Sql(live.execute), act, "aggregator.backup")
            live.execute("VACUUM INTO ?", (str(copy),))
    except sqlite3.Error as error:
        raise StoreFailed(f"cannot copy the store {store}: {error}") from None


@transaction
def recover(sql: Sql, act: Act, last_known_entry: int = 0) -> int:
    """End all that a restored store can no longer vouch for. Return the last number in the backup's audit log.

    Whatever happened after the backup is unknown: a revocation, a failed check, a spent token, a newer record.
    """
    last_entry = counters.read(sql, "audit")
    # No fleet issues a record every second, or changes one every millisecond, so these are above any that were lost.
    age = act.now - _SEQUENCE_EPOCH
    counters.raise_to(sql, "record", age // timedelta(seconds=1))
    counters.raise_to(sql, "revision", age // timedelta(milliseconds=1))
    counters.raise_to(sql, "audit", max(last_known_entry, age // timedelta(seconds=1)))
    note(sql, act, "aggregator.restore")
    nodes.mark_all_changed(sql)
    records.end(sql, STATUS_STALE, Reason("the store was restored from a backup"), act, "1 = 1")
    for row in sql("SELECT node FROM runs WHERE ending IS NULL"):
        runs.abandon(sql, row.node)
    jobs.delete_all(sql)
    tokens.delete_all(sql)
    series.withdraw_all(sql)
    return last_entry
