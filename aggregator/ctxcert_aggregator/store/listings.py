"""Nodes and certificates as operators see them."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED, GetCertificateResponse, ListCertificatesRequest, Node
from ctxcert.v1.agent_service_pb2 import Hello, Inventory
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Certificate, Flag
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules import outliers, queue
from ctxcert_aggregator.rules.flags import Report
from ctxcert_aggregator.store import jobs, records
from ctxcert_aggregator.store.db.core import Sql, moment, ms, query

_ENOUGH_PEERS = 32  # for a median


@dataclass(frozen=True)
class Fleet:
    nodes: list[tuple[Node, Report]]
    queue: queue.Queue


def _certificate(row: Any, now: datetime) -> Certificate:
    status = records.status_of(row, now)
    return Certificate(
        sequence=row.sequence,
        node=row.node,
        cell_id=row.cell_id,
        model=row.model,
        latency_tier=row.profile_name,
        status=status,
        status_reason=row.status_reason,
        certified_context=row.certified_context if status == STATUS_VALID else 0,
        provisional_context=row.provisional_context if status == STATUS_VALID else 0,
        expires_at=stamp(moment(row.expires_ms)),
    )


def _slow(sql: Sql, now: datetime, cell_id: str = "") -> dict[int, list[Flag]]:
    """By sequence number. The last run may be of another cell, since an upgrade is the likeliest cause."""
    peers = defaultdict(list)
    for row in sql(
        f"SELECT * FROM records WHERE {records.VALID} AND expires_ms > ? AND ? IN ('', cell_id)", ms(now), cell_id
    ):
        peers[row.cell_id, row.profile_name].append((row, outliers.speeds(Record.FromString(row.record))))
    flags = {}
    for group in peers.values():
        some = [speeds for _, speeds in group[:: 1 + len(group) // _ENOUGH_PEERS]]
        for row, own in group:
            earlier = sql(
                "SELECT record FROM records WHERE node = ? AND model = ? AND profile_name = ? AND sequence < ?"
                " AND series_id <> ? ORDER BY sequence DESC LIMIT 1",
                *(row.node, row.model, row.profile_name, row.sequence, row.series_id),
            )
            last = outliers.speeds(Record.FromString(earlier[0].record)) if earlier else {}
            flags[row.sequence] = outliers.flags(row.model, own, [each for each in some if each is not own], last)
    return flags


@query
def certificates(sql: Sql, request: ListCertificatesRequest, now: datetime) -> list[Certificate]:
    where, values = ("latest = 1", []) if request.all else (records.RECENT, [ms(now)])
    rows = sql(
        "SELECT records.*, hello, state, cells.backend FROM records JOIN nodes ON name = records.node"
        " LEFT JOIN cells ON cells.node = records.node AND cells.cell_id = records.cell_id"
        f" WHERE {where} ORDER BY records.node, records.model, profile_name, sequence",
        *values,
    )
    in_force = {row.name for row in sql("SELECT name FROM profiles")}
    newest = {(row.node, row.model, row.profile_name): row.sequence for row in rows}
    slow, listed = _slow(sql, now), []
    for row in rows:
        key = (row.node, row.model, row.profile_name)
        missed = newest[key] == row.sequence and row.expires_ms > ms(now) and row.state != NODE_STATE_REMOVED
        current = row.profile_name in in_force and (row.backend is not None or missed)
        labels = Hello.FromString(row.hello).labels
        if (current or request.all) and queue.selects(request.selector, row.node, labels, row.model):
            listed.append(_certificate(row, now))
            listed[-1].flags.extend(slow.get(row.sequence, []))
    return listed


@query
def certificate(sql: Sql, sequence: int, now: datetime) -> GetCertificateResponse:
    row = records.find(sql, sequence)
    found = _certificate(row, now)
    found.record.ParseFromString(row.record)
    found.flags.extend(_slow(sql, now, row.cell_id).get(sequence, []))
    history = sql(
        "SELECT * FROM records WHERE node = ? AND model = ? AND profile_name = ? ORDER BY sequence DESC",
        *(row.node, row.model, row.profile_name),
    )
    return GetCertificateResponse(certificate=found, history=[_certificate(past, now) for past in history])


@query
def fleet(sql: Sql, now: datetime) -> Fleet:
    slow, flags = _slow(sql, now), defaultdict[str, list[Flag]](list)
    for row in sql(f"SELECT sequence, node FROM records WHERE {records.VALID} AND expires_ms > ?", ms(now)):
        flags[row.node] += slow.get(row.sequence, [])
    nodes = []
    for row in sql("SELECT *, (SELECT count(*) FROM cells WHERE node = name) AS cells FROM nodes ORDER BY name"):
        hello = Hello.FromString(row.hello or b"")
        seen, copy_seen, expires = (
            moment(value) if value else None for value in (row.seen_ms, row.copy_seen_ms, row.identity_expires_ms)
        )
        node = Node(
            name=row.name,
            role=row.role,
            state=row.state,
            seen_at=stamp(seen),
            version=hello.version,
            labels=hello.labels,
            cells=row.cells,
            flags=flags[row.name],
            identity_expires_at=stamp(expires),
        )
        nodes.append((node, Report(Inventory.FromString(row.inventory or b""), seen, copy_seen)))
    return Fleet(nodes, jobs.read(sql, now))
