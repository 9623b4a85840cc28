"""What the dashboard, the metrics and reports read. The reads that recur leave the records' bytes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, Status
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.store import records
from ctxcert_aggregator.store.db.core import Sql, moment, ms, query

_SELECT = (
    "SELECT sequence, node, cell_id, model, profile_name, certified_context, provisional_context,"
    " issued_ms, expires_ms, status, status_reason FROM records"
)


@dataclass(frozen=True)
class Issued:
    """A record's status now. Its contexts are those it was issued with, and hold only while it is valid."""

    sequence: int
    node: str
    cell_id: str
    model: str
    profile_name: str
    certified_context: int
    provisional_context: int
    issued_at: datetime
    expires_at: datetime
    status: Status.ValueType
    status_reason: str


@dataclass(frozen=True)
class FleetSnapshot:
    profiles: list[str]
    cells: list[tuple[str, str, str, str]]  # node, cell id, model and backend
    latest: list[Issued]  # of each cell and profile, oldest first; also of cells gone in the last month
    unacknowledged_samples: dict[str, int]  # by node, for those not removed


@dataclass(frozen=True)
class RecordDetails:
    """What is settled once a record has been issued."""

    fits_context: int
    downgraded_from: int  # 0 unless the measurement before it gave more


def _issued(row: Any, now: datetime) -> Issued:
    return Issued(
        *(row.sequence, row.node, row.cell_id, row.model, row.profile_name),
        *(row.certified_context, row.provisional_context, moment(row.issued_ms), moment(row.expires_ms)),
        *(records.status_of(row, now), row.status_reason),
    )


@query
def inventory(sql: Sql, now: datetime) -> FleetSnapshot:
    nodes = sql("SELECT name, inventory FROM nodes WHERE state <> ?", NODE_STATE_REMOVED)
    return FleetSnapshot(
        [row.name for row in sql("SELECT name FROM profiles ORDER BY name")],
        [tuple(row) for row in sql("SELECT node, cell_id, model, backend FROM cells ORDER BY cell_id")],
        [_issued(row, now) for row in sql(f"{_SELECT} WHERE {records.RECENT} ORDER BY sequence", ms(now))],
        {row.name: Inventory.FromString(row.inventory or b"").unacknowledged_samples for row in nodes},
    )


@query
def particulars(sql: Sql, sequences: Sequence[int]) -> dict[int, RecordDetails]:
    rows = sql(f"SELECT * FROM records WHERE sequence IN ({', '.join('?' * len(sequences))})", *sequences)
    return {row.sequence: RecordDetails(Record.FromString(row.record).fits_context, _fallen(sql, row)) for row in rows}


def _fallen(sql: Sql, row: Any) -> int:
    """Against the last measurement that is as thorough, across upgrades. A twin on another backend is no ancestor.

    Nor is a recent try that passed nothing: those are repeated within minutes, and would hide the fall at once.
    """
    for before in sql(
        "SELECT certified_context, provisional_context FROM records"
        " WHERE node = ? AND model = ? AND profile_name = ? AND sequence < ? AND series_id <> ? AND level >= ?"
        " AND status <> ? AND cell_id NOT IN (SELECT cell_id FROM cells WHERE node = ? AND cell_id <> ?)"
        " AND (certified_context + provisional_context > 0 OR renew_ms <= ?) ORDER BY sequence DESC LIMIT 1",
        *(row.node, row.model, row.profile_name, row.sequence, row.series_id, row.level),
        *(STATUS_REVOKED, row.node, row.cell_id, row.issued_ms),
    ):
        uncertified = row.level == LEVEL_FULL and row.certified_context < before.certified_context
        if uncertified or records.claim_of(row) < records.claim_of(before):
            return records.claim_of(before)
    return 0


@query
def history(sql: Sql, node: str, model: str, profile_name: str, limit: int, now: datetime) -> list[Issued]:
    """Newest first."""
    where = "node = ? AND model = ? AND profile_name = ? ORDER BY sequence DESC LIMIT ?"
    return [_issued(row, now) for row in sql(f"{_SELECT} WHERE {where}", node, model, profile_name, limit)]


@query
def all_issued(sql: Sql, now: datetime) -> list[Issued]:
    """Oldest first."""
    return [_issued(row, now) for row in sql(f"{_SELECT} ORDER BY sequence")]
