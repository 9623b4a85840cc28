"""The audit log. An entry is written in the transaction of what it describes, and never changed."""

from dataclasses import dataclass
from datetime import datetime

from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import AuditEntry
from ctxcert_aggregator.store import counters
from ctxcert_aggregator.store.db.core import Sql, insert, moment, ms, query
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


@query
def latest(sql: Sql, limit: int, node: str) -> list[AuditEntry]:
    """Return the last entries, oldest first. An empty `node` means all nodes."""
    names = [node] if node else []
    rows = sql(f"SELECT * FROM audit WHERE {among('node', names)} ORDER BY sequence DESC LIMIT ?", *names, limit)
    return [
        AuditEntry(
            sequence=row.sequence,
            at=stamp(moment(row.at_ms)),
            actor=row.actor,
            action=row.action,
            node=row.node,
            detail=row.detail,
        )
        for row in reversed(rows)
    ]
