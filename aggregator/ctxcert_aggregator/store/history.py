"""What has happened to a cell, when and by whom, as the dashboard tells it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ctxcert.facts import text_of
from ctxcert.scope import scope_of
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert.v1.policy_pb2 import Level
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.store import audit, overview, stays
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Sql, moment, placeholders, query
from ctxcert_aggregator.store.overview import Issued
from ctxcert_aggregator.store.rows import OF_CELL, Subject

_MOST_RECORDS = 100
_MOST_DEEDS = 20
# What is done to a node and shows in no record. Tokens and identities are left to `ctxcert audit`.
_DEEDS = ("cell.recertify", "node.pause", "node.resume", "node.remove", "node.labels")


@dataclass(frozen=True)
class Ending:
    """What became of a record and of its cell."""

    act: Act | None  # None unless the record went stale or was revoked
    cell: Cell
    next_cell: Cell  # the same cell, unless another followed this record


@dataclass(frozen=True)
class PastRecord:
    issued: Issued
    backend: str  # as the agent's config named it; empty if release 0.2.0 stored the record and its cell was gone
    backend_kind: str
    level: Level.ValueType
    users: int
    ending: Ending


class Deed(NamedTuple):
    """An entry of the audit log."""

    act: Act
    action: str
    detail: str


@dataclass(frozen=True)
class History:
    records: list[PastRecord]  # of the cell's lineage, newest first
    deeds: list[Deed]  # on its node, newest first
    present_cell_id: str | None  # the cell that its backend has now


@query
def of_cell(sql: Sql, subject: Subject, now: datetime) -> History:
    lineage = stays.of_lineage(sql, subject.node, subject.cell_id)
    backends = {stay.cell_id: stay.backend for stay in lineage}
    present_cell_id = _present(lineage)
    next_cell = _present_cell(sql, subject.node, present_cell_id)
    clauses = f"WHERE {stays.OWN_PAST} ORDER BY sequence DESC LIMIT ?"
    found = []
    for issued in overview.summaries(sql, now, clauses, *stays.past_of(subject), _MOST_RECORDS):
        record = _record(sql, issued.sequence)
        has_ended = issued.status in (STATUS_STALE, STATUS_REVOKED)
        act = audit.ending_of(sql, issued.node, issued.sequence) if has_ended else None
        past = PastRecord(
            issued=issued,
            backend=backends.get(issued.cell_id, ""),
            backend_kind=text_of(record.cell.facts, "backend") or "",
            level=record.level,
            users=scope_of(record).users or 1,
            ending=Ending(act, record.cell, next_cell or record.cell),
        )
        found.append(past)
        next_cell = record.cell
    return History(found, _deeds(sql, subject.node), present_cell_id)


class Successor(NamedTuple):
    cell_id: str | None  # the one that the cell's backend has now
    last_record: int | None  # of the cell's lineage


@query
def successor(sql: Sql, node: str, cell_id: str, profile_name: str) -> Successor:
    """Return what there is to show for a cell that may be gone."""
    lineage = stays.of_lineage(sql, node, cell_id)
    if not lineage:
        return Successor(None, None)
    subject = Subject(node, cell_id, lineage[0].model, profile_name)
    [last] = sql(f"SELECT max(sequence) AS sequence FROM records WHERE {stays.OWN_PAST}", *stays.past_of(subject))
    return Successor(_present(lineage), last.sequence)


class Ended(NamedTuple):
    """A record that is no longer valid, and the cell for which it is shown."""

    node: str
    sequence: int
    cell_id: str


@query
def endings(sql: Sql, ended: Sequence[Ended]) -> dict[int, Ending]:
    """Return what became of these records, by their numbers."""
    found = {}
    for node, sequence, cell_id in ended:
        cell = _record(sql, sequence).cell
        found[sequence] = Ending(audit.ending_of(sql, node, sequence), cell, _present_cell(sql, node, cell_id) or cell)
    return found


def _present(lineage: Sequence[stays.Stay]) -> str | None:
    return next((stay.cell_id for stay in lineage if stay.is_present), None)


def _present_cell(sql: Sql, node: str, cell_id: str | None) -> Cell | None:
    rows = sql(f"SELECT cell FROM cells WHERE {OF_CELL}", node, cell_id)
    return Cell.FromString(rows[0].cell) if rows else None


def _record(sql: Sql, sequence: int) -> Record:
    """Return a record. It is empty if it has been deleted since its number was read."""
    rows = sql("SELECT record FROM records WHERE sequence = ?", sequence)
    return Record.FromString(rows[0].record) if rows else Record()


def _deeds(sql: Sql, node: str) -> list[Deed]:
    where = f"node = ? AND action IN ({placeholders(len(_DEEDS))})"
    rows = sql(f"SELECT * FROM audit WHERE {where} ORDER BY sequence DESC LIMIT ?", node, *_DEEDS, _MOST_DEEDS)
    return [Deed(Act(moment(row.at_ms), row.actor), row.action, row.detail) for row in rows]
