"""Nodes and certificates as operators see them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ctxcert.answers.lifecycle import has_expired, status_at
from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED, GetCertificateResponse, ListCertificatesRequest, Node
from ctxcert.v1.agent_service_pb2 import Hello, Inventory
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Certificate, Flag
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules import outliers
from ctxcert_aggregator.rules.flags import LastReport
from ctxcert_aggregator.rules.queue import Queue
from ctxcert_aggregator.rules.rotation import Rotation, ca_flags
from ctxcert_aggregator.rules.selection import named_nodes, selects
from ctxcert_aggregator.store import authorities, cells, coverage, queue, records, spots, stays
from ctxcert_aggregator.store.db.core import Sql, moment, moment_or_none, ms, query
from ctxcert_aggregator.store.rows import NodeRow, RecordRow, among, select, typed

_ENOUGH_PEERS = 32  # for a median


class ListedNode(NamedTuple):
    node: Node
    last_report: LastReport


@dataclass(frozen=True)
class FleetListing:
    nodes: list[ListedNode]
    queue: Queue


class _Candidate(NamedTuple):
    """A record that may be listed."""

    row: RecordRow
    hello: bytes
    node_is_removed: bool
    cell_exists: bool
    lineage: int


def _certificate(row: RecordRow, now: datetime) -> Certificate:
    """Return a record's status, without the record. Only a valid one shows a figure."""
    expires = moment(row.expires_ms)
    certificate = Certificate(
        sequence=row.sequence,
        node=row.node,
        cell_id=row.cell_id,
        model=row.model,
        latency_tier=row.profile_name,
        status=status_at(row.status, expires, now),
        status_reason=row.status_reason,
        expires_at=stamp(expires),
    )
    if certificate.status == STATUS_VALID:
        certificate.certified_context = row.certified_context
        certificate.provisional_context = row.provisional_context
    return certificate


def _outlier_flags(sql: Sql, rows: Iterable[RecordRow], now: datetime) -> dict[int, list[Flag]]:
    """Return the outlier flags of those records that are valid, by sequence number."""
    peers_of = functools.cache(lambda cell_id, profile_name: _peer_speeds(sql, cell_id, profile_name, now))
    flags = {}
    for row in rows:
        if not row.latest or status_at(row.status, moment(row.expires_ms), now) != STATUS_VALID:
            continue
        own = outliers.speeds(Record.FromString(row.record))
        peers = [speeds for node, speeds in peers_of(row.cell_id, row.profile_name).items() if node != row.node]
        flags[row.sequence] = outliers.flags(row.model, own, peers, _last_speeds(sql, row))
    return flags


def _peer_speeds(sql: Sql, cell_id: str, profile_name: str, now: datetime) -> dict[str, outliers.Speeds]:
    """Return the speeds of some of the nodes that have a valid record of a cell, by node."""
    where = f"{records.VALID_AT} AND cell_id = ? AND profile_name = ?"
    statement = f"SELECT node, record FROM records WHERE {where} ORDER BY series_id LIMIT ?"
    rows = sql(statement, ms(now), cell_id, profile_name, _ENOUGH_PEERS)
    return {row.node: outliers.speeds(Record.FromString(row.record)) for row in rows}


def _last_speeds(sql: Sql, row: RecordRow) -> outliers.Speeds:
    """Return the speeds before this record. They may be an earlier cell's, since upgrades often slow a model."""
    earlier = sql(
        f"SELECT record FROM records WHERE {stays.OWN_PAST} AND sequence < ? AND series_id <> ?"
        " ORDER BY sequence DESC LIMIT 1",
        *stays.past_of(row),
        row.sequence,
        row.series_id,
    )
    return outliers.speeds(Record.FromString(earlier[0].record)) if earlier else {}


@query
def certificates(sql: Sql, request: ListCertificatesRequest, now: datetime) -> list[Certificate]:
    """Return the latest certificate of each selected cell and profile, by node, model and profile."""
    names = named_nodes(request.selector)
    if names or request.all:
        candidates = _candidates(sql, f"latest = 1 AND {among('records.node', names)}", *names)
    else:
        candidates = _candidates(sql, records.RECENT_AT, ms(now))
    if not request.all:
        candidates = _only_current(sql, candidates, names, now)
    selected = []
    for candidate in candidates:
        row = candidate.row
        if selects(request.selector, row.node, Hello.FromString(candidate.hello).labels, row.model):
            selected.append(row)
    flags = _outlier_flags(sql, selected, now)
    listed = []
    for row in selected:
        found = _certificate(row, now)
        found.flags.extend(flags.get(row.sequence, []))
        listed.append(found)
    return cells.with_unseen_flags(sql, listed, names)


def _candidates(sql: Sql, where: str, *values: object) -> list[_Candidate]:
    rows = sql(
        f"SELECT records.*, hello, state, cells.backend, {stays.lineage_column('records')}"
        " FROM records JOIN nodes ON name = records.node"
        " LEFT JOIN cells ON cells.node = records.node AND cells.cell_id = records.cell_id"
        f" WHERE {where} ORDER BY records.node, records.model, profile_name, sequence",
        *values,
    )
    return [
        _Candidate(
            row=typed(RecordRow, row),
            hello=row.hello,
            node_is_removed=row.state == NODE_STATE_REMOVED,
            cell_exists=row.backend is not None,
            lineage=row.lineage,
        )
        for row in rows
    ]


def _only_current(sql: Sql, candidates: list[_Candidate], names: Sequence[str], now: datetime) -> list[_Candidate]:
    """Keep the records of the profiles in force whose cell exists, or that are the last word on their lineage.

    This is not `find_predecessors`: a lineage's newest record stays listed even if its cell went back to an older one.
    """
    in_force = {row.name for row in sql("SELECT name FROM profiles")}
    left_out = coverage.left_out(sql, names)
    newest = {}
    for candidate in candidates:
        row = candidate.row
        if candidate.cell_exists or not has_expired(moment(row.expires_ms), now):
            newest[row.node, row.model, candidate.lineage, row.profile_name] = row.sequence
    current = []
    for candidate in candidates:
        row = candidate.row
        is_newest = newest.get((row.node, row.model, candidate.lineage, row.profile_name)) == row.sequence
        is_last_word = is_newest and not candidate.node_is_removed and not has_expired(moment(row.expires_ms), now)
        is_in_force = row.profile_name in in_force and (row.node, row.profile_name) not in left_out
        if is_in_force and (candidate.cell_exists or is_last_word):
            current.append(candidate)
    return current


@query
def certificate(sql: Sql, sequence: int, now: datetime) -> GetCertificateResponse:
    """Return one certificate with its record, and the history of its lineage under its profile."""
    row = records.find(sql, sequence)
    found = _certificate(row, now)
    found.record.ParseFromString(row.record)
    found.flags.extend(_outlier_flags(sql, [row], now).get(sequence, []))
    statement = f"SELECT * FROM records WHERE {stays.OWN_PAST} ORDER BY sequence DESC"
    history = select(sql, RecordRow, statement, *stays.past_of(row))
    return GetCertificateResponse(certificate=found, history=[_certificate(past, now) for past in history])


@query
def fleet(sql: Sql, now: datetime, names: Sequence[str] = ()) -> FleetListing:
    """Return the named nodes, or else all, with only their outlier flags so far, and their part of the queue."""
    statement = f"SELECT * FROM records WHERE {records.VALID_AT} AND {among('node', names)}"
    valid = select(sql, RecordRow, statement, ms(now), *names)
    by_sequence = _outlier_flags(sql, valid, now)
    by_node: dict[str, list[Flag]] = defaultdict(list)
    for record in valid:
        by_node[record.node] += by_sequence[record.sequence]
    columns = "*, (SELECT count(*) FROM cells WHERE node = name) AS cells"
    rows = sql(f"SELECT {columns} FROM nodes WHERE {among('name', names)} ORDER BY name", *names)
    nodes = [_listed_node(typed(NodeRow, row), row.cells, by_node[row.name]) for row in rows]
    if rotation := authorities.find(sql):
        for row, listed in zip(rows, nodes, strict=True):
            _add_ca(listed.node, row.ca, rotation, now)
    spot_checks = spots.statuses(sql, names)
    for listed in nodes:
        listed.node.spot_checks.extend(spot_checks[listed.node.name])
    return FleetListing(nodes, queue.read(sql, now, names))


def _listed_node(row: NodeRow, cell_count: int, flags: list[Flag]) -> ListedNode:
    hello = Hello.FromString(row.hello or b"")
    seen = moment_or_none(row.seen_ms)
    node = Node(
        name=row.name,
        role=row.role,
        state=row.state,
        seen_at=stamp(seen),
        version=hello.version,
        labels=hello.labels,
        cells=cell_count,
        flags=flags,
        identity_expires_at=stamp(moment_or_none(row.identity_expires_ms)),
    )
    inventory = Inventory.FromString(row.inventory or b"")
    return ListedNode(node, LastReport(inventory, seen=seen, copy_seen=moment_or_none(row.copy_seen_ms)))


def _add_ca(node: Node, ca_name: str, rotation: Rotation, now: datetime) -> None:
    """Add to a member when the fleet's CA ends, and the flags about that CA."""
    if node.state != NODE_STATE_REMOVED:
        node.ca_expires_at.FromDatetime(rotation.shown.certificate.not_valid_after_utc)
        node.flags.extend(ca_flags(rotation, ca_name, now))
