"""The audit log. An entry is written in the transaction of what it describes, and never changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import AuditEntry
from ctxcert_aggregator.store import counters
from ctxcert_aggregator.store.db.core import Sql, insert, moment, ms, placeholders, query
from ctxcert_aggregator.store.rows import among


@dataclass(frozen=True)
class Act:
    """When something is done, and by whom."""

    now: datetime
    actor: str = "(aggregator)"  # no identity can have this name


def note(sql: Sql, act: Act, action: str, node: str = "", detail: str = "") -> None:
    """Add an entry to the audit log."""
    sequence = counters.next_number(sql, "audit")
    insert(sql, "audit", sequence=sequence, at_ms=ms(act.now), actor=act.actor, action=action, node=node, detail=detail)


def ending_of(sql: Sql, node: str, record_number: int) -> Act | None:
    """Return when and by whom a record was made stale or revoked, or None if the log does not say."""
    where = "node = ? AND action IN ('certificate.stale', 'certificate.revoke') AND detail LIKE ?"
    rows = sql(f"SELECT sequence, at_ms, actor FROM audit WHERE {where}", node, f"{record_number}: %")
    if not rows:
        return None
    last = max(rows, key=lambda row: row.sequence)  # a stale record can still be revoked
    return Act(moment(last.at_ms), last.actor)


@query
def latest(sql: Sql, limit: int, node: str) -> list[AuditEntry]:
    """Return the last entries, oldest first. An empty `node` means all nodes."""
    names = [node] if node else []
    rows = sql(f"SELECT * FROM audit WHERE {among('node', names)} ORDER BY sequence DESC LIMIT ?", *names, limit)
    return [_entry(row) for row in reversed(rows)]


@query
def since(sql: Sql, sequence: int, actions: Sequence[str]) -> tuple[int, list[AuditEntry]]:
    """Return the log's last number, and the entries after a number that have one of these actions, oldest first."""
    statement = f"SELECT * FROM audit WHERE sequence > ? AND action IN ({placeholders(len(actions))}) ORDER BY sequence"
    return counters.read(sql, "audit"), [_entry(row) for row in sql(statement, sequence, *actions)]


def _entry(row: Any) -> AuditEntry:
    return AuditEntry(
        sequence=row.sequence,
        at=stamp(moment(row.at_ms)),
        actor=row.actor,
        action=row.action,
        node=row.node,
        detail=row.detail,
    )
