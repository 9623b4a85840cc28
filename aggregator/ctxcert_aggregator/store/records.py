"""Records, and the status that lives beside each."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ctxcert.facts import text_of
from ctxcert.text.units import format_tokens
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_REVOKED, STATUS_SUPERSEDED, STATUS_VALID, Status
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.record.issue import LIFETIME
from ctxcert_aggregator.store import changes, keys
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Refused, Sql, insert, ms, next_number, transaction, update

VALID = f"latest = 1 AND status = {STATUS_VALID}"  # or expired, which is never stored
# The latest of each cell that is there now, and of those gone while theirs had time left.
RECENT = """sequence IN (
    SELECT sequence FROM records WHERE latest = 1 AND expires_ms > ?
    UNION SELECT (
        SELECT sequence FROM records
        WHERE latest = 1 AND records.node = cells.node AND records.cell_id = cells.cell_id AND profile_name = name
    ) FROM cells CROSS JOIN profiles
)"""
OF_CELL = "node = ? AND cell_id = ?"
OF_PROFILE = "node = ? AND cell_id = ? AND profile_name = ?"


def status_of(row: Any, now: datetime) -> Status.ValueType:
    return STATUS_EXPIRED if row.status == STATUS_VALID and row.expires_ms <= ms(now) else row.status


def claim_of(record: Any) -> int:
    return int(max(record.certified_context, record.provisional_context))


@dataclass(frozen=True)
class NewRecord:
    record: Record  # without its number
    measuring_ms: float = 0
    earlier_runs: Sequence[str] = ()


def add(sql: Sql, finding: NewRecord, series_id: str, secret: bytes, now: datetime) -> bytes:
    """Number the record and serialise it, once. These bytes are what is stored, signed and served."""
    record = Record()
    record.CopyFrom(finding.record)
    record.sequence = next_number(sql, "record")
    data = record.SerializeToString(deterministic=True)
    key = (record.node, record.cell.id, record.latency_tier)
    sql(
        f"UPDATE records SET status = ?, status_reason = ? WHERE {VALID} AND {OF_PROFILE} AND expires_ms > ?",
        *(STATUS_SUPERSEDED, f"replaced by {record.sequence}", *key, ms(now)),
    )
    sql(f"UPDATE records SET latest = 0 WHERE latest = 1 AND {OF_PROFILE}", *key)
    expires, model = record.expires_at.ToDatetime(UTC), text_of(record.cell.facts, "model_name") or ""
    insert(
        sql,
        "records",
        sequence=record.sequence,
        series_id=series_id,
        node=record.node,
        cell_id=record.cell.id,
        model=model,
        profile_name=record.latency_tier,
        level=record.level,
        certified_context=record.certified_context,
        provisional_context=record.provisional_context,
        issued_ms=ms(now),
        renew_ms=ms(expires - LIFETIME / 2),
        expires_ms=ms(expires),
        measuring_ms=int(finding.measuring_ms),
        latest=1,
        status=STATUS_VALID,
        status_reason="",
        record=data,
        signature=keys.signature(keys.signer(sql, secret), data),
        earlier_runs=" ".join(finding.earlier_runs),
    )
    changes.touch(sql, record.node)
    claim = f"{'certified' if record.certified_context else 'provisional'} {format_tokens(claim_of(record))}"
    detail = f"{record.sequence}: {model} ({record.latency_tier}), {claim}"
    note(sql, Act(now), "certificate.issue", record.node, detail)
    return data


def end(sql: Sql, status: Status.ValueType, reason: str, act: Act, where: str, *values: object) -> None:
    """Make the valid records that match stale or revoked."""
    for row in sql(f"SELECT sequence, node FROM records WHERE {VALID} AND {where} ORDER BY sequence", *values):
        _end(sql, row, status, reason, act)


def _end(sql: Sql, row: Any, status: Status.ValueType, reason: str, act: Act) -> None:
    revision = changes.touch(sql, row.node)
    update(sql, "records", ("sequence", row.sequence), status=status, status_reason=reason, ended_revision=revision)
    action = "certificate.revoke" if status == STATUS_REVOKED else "certificate.stale"
    note(sql, act, action, row.node, f"{row.sequence}: {reason}")


def withdraw_evidence(sql: Sql, node: str, cell_id: str) -> None:
    """Nothing measured on this cell so far may support another record."""
    sql(f"UPDATE series SET withdrawn = 1 WHERE {OF_CELL}", node, cell_id)
    sql(f"DELETE FROM jobs WHERE {OF_CELL}", node, cell_id)
    changes.touch(sql, node)


def find(sql: Sql, sequence: int) -> Any:
    rows = sql("SELECT * FROM records WHERE sequence = ?", sequence)
    if not rows:
        raise Refused(f"there is no certificate {sequence}; `ctxcert certs list` shows their numbers")
    return rows[0]


@transaction
def revoke(sql: Sql, sequence: int, reason: str, act: Act) -> None:
    """The cell's records under other profiles go too, where they rest on the same samples."""
    row = find(sql, sequence)
    if not row.latest:
        [latest] = sql(
            f"SELECT sequence FROM records WHERE latest = 1 AND {OF_PROFILE}", row.node, row.cell_id, row.profile_name
        )
        raise Refused(f"certificate {sequence} has been replaced by {latest.sequence}; revoke that one")
    if row.status == STATUS_REVOKED:
        return
    _end(sql, row, STATUS_REVOKED, reason, act)
    end(sql, STATUS_REVOKED, f"its evidence was revoked with {sequence}: {reason}", act, "series_id = ?", row.series_id)
    withdraw_evidence(sql, row.node, row.cell_id)
