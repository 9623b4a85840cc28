"""What the dashboard, the metrics and reports read. The frequent reads do not load the records' bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of, status_at
from ctxcert.scope import scope_of, scope_sentence
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_VALID, Status
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.judge.record.hardware_class import fits_is_limit
from ctxcert_aggregator.policy.profiles import users_of
from ctxcert_aggregator.store import cells, coverage, records, stays
from ctxcert_aggregator.store.db.core import Sql, moment, ms, placeholders, query
from ctxcert_aggregator.store.rows import RecordRow, select

_SUMMARIES = (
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


class CellSummary(NamedTuple):
    node: str
    cell_id: str
    model: str
    backend: str


class RunSummary(NamedTuple):
    """What a running job is at."""

    tier_tokens: int  # 0 while its turns belong to no tier
    started_at: datetime  # of the job's first run since it last failed


@dataclass(frozen=True)
class FleetSnapshot:
    """The fleet's cells and records at one moment."""

    profiles: list[str]
    cells: list[CellSummary]
    latest: list[Issued]  # of each cell and profile, oldest first; also of cells gone in the last month
    unacknowledged_samples: dict[str, int]  # by node, for those not removed
    left_out: set[tuple[str, str]] = field(default_factory=set)  # each node and profile whose labels do not match
    users: dict[str, int] = field(default_factory=dict)  # by profile
    runs: dict[tuple[str, str, str], RunSummary] = field(default_factory=dict)  # by node, cell id and profile
    lineages: dict[str, dict[str, int]] = field(default_factory=dict)  # by node and cell id
    unseen: set[tuple[str, str]] = field(default_factory=set)  # each node and cell not seen since its agent started


class Downgrade(NamedTuple):
    """An earlier record that gave more."""

    sequence: int
    claim: int


@dataclass(frozen=True)
class RecordDetails:
    """Figures that never change once a record has been issued."""

    fits_context: int
    fits_is_limit: bool
    scope: str  # in words
    users: int
    downgrade: Downgrade | None


def summaries(sql: Sql, now: datetime, clauses: str, *values: object) -> list[Issued]:
    """Return the records that SQL clauses choose."""
    found = []
    for row in sql(f"{_SUMMARIES} {clauses}", *values):
        expires = moment(row.expires_ms)
        issued = Issued(
            sequence=row.sequence,
            node=row.node,
            cell_id=row.cell_id,
            model=row.model,
            profile_name=row.profile_name,
            certified_context=row.certified_context,
            provisional_context=row.provisional_context,
            issued_at=moment(row.issued_ms),
            expires_at=expires,
            status=status_at(row.status, expires, now),
            status_reason=row.status_reason,
        )
        found.append(issued)
    return found


@query
def snapshot(sql: Sql, now: datetime) -> FleetSnapshot:
    unacknowledged = {}
    for row in sql("SELECT name, inventory FROM nodes WHERE state <> ?", NODE_STATE_REMOVED):
        unacknowledged[row.name] = Inventory.FromString(row.inventory or b"").unacknowledged_samples
    profiles = coverage.in_force(sql)
    return FleetSnapshot(
        profiles=[profile.name for profile in profiles],
        cells=select(sql, CellSummary, "SELECT node, cell_id, model, backend FROM cells ORDER BY cell_id"),
        latest=summaries(sql, now, f"WHERE {records.RECENT_AT} ORDER BY sequence", ms(now)),
        unacknowledged_samples=unacknowledged,
        left_out=coverage.left_out(sql),
        users={profile.name: users_of(profile) for profile in profiles},
        runs=_runs(sql),
        lineages=_lineages(sql, now),
        unseen=cells.all_unseen(sql),
    )


def _runs(sql: Sql) -> dict[tuple[str, str, str], RunSummary]:
    started = "SELECT min(leased_ms) FROM runs AS earlier WHERE earlier.job_id = jobs.id"
    rows = sql(
        f"SELECT jobs.node, cell_id, profile_name, run, ({started}) AS started_ms"
        " FROM runs JOIN jobs ON jobs.id = job_id WHERE ending IS NULL"
    )
    found = {}
    for row in rows:
        run = Run.FromString(row.run)
        tier_tokens = 0 if run.short_context else run.tier_tokens
        found[row.node, row.cell_id, row.profile_name] = RunSummary(tier_tokens, moment(row.started_ms))
    return found


def _lineages(sql: Sql, now: datetime) -> dict[str, dict[str, int]]:
    """Return the lineage of each cell that exists, or whose record has ended and has not expired."""
    ended = "latest = 1 AND expires_ms > ? AND status <> ?"
    rows = sql(f"SELECT node, cell_id, {stays.lineage_column('cells')} FROM cells")
    rows += sql(
        f"SELECT node, cell_id, {stays.lineage_column('records')} FROM records WHERE {ended}", ms(now), STATUS_VALID
    )
    found: dict[str, dict[str, int]] = {}
    for row in rows:
        found.setdefault(row.node, {})[row.cell_id] = row.lineage
    return found


@query
def details(sql: Sql, sequences: Sequence[int]) -> dict[int, RecordDetails]:
    """Return the details of these records, by sequence number."""
    statement = f"SELECT * FROM records WHERE sequence IN ({placeholders(len(sequences))})"
    return {row.sequence: _details(sql, row) for row in select(sql, RecordRow, statement, *sequences)}


def _details(sql: Sql, row: RecordRow) -> RecordDetails:
    record = Record.FromString(row.record)
    scope = scope_of(record)
    return RecordDetails(
        fits_context=record.fits_context,
        fits_is_limit=fits_is_limit(record),
        scope=scope_sentence(scope),
        users=scope.users or 1,
        downgrade=_downgrade(sql, row),
    )


def _downgrade(sql: Sql, row: RecordRow) -> Downgrade | None:
    """Return the measurement before this record if that gave more.

    It is the last one of its lineage that was at least as thorough. A recent try that passed nothing does not count:
    those are repeated within minutes, and would hide the downgrade.
    """
    earlier = sql(
        f"SELECT sequence, certified_context, provisional_context FROM records WHERE {stays.OWN_PAST}"
        " AND sequence < ? AND series_id <> ? AND level >= ? AND status <> ?"
        " AND (certified_context + provisional_context > 0 OR renew_ms <= ?) ORDER BY sequence DESC LIMIT 1",
        *stays.past_of(row),
        row.sequence,
        row.series_id,
        row.level,
        STATUS_REVOKED,
        row.issued_ms,
    )
    if not earlier:
        return None
    [before] = earlier
    certifies_less = row.level == LEVEL_FULL and row.certified_context < before.certified_context
    if certifies_less or claim_of(row) < claim_of(before):
        return Downgrade(before.sequence, claim_of(before))
    return None


@query
def all_issued(sql: Sql, now: datetime) -> list[Issued]:
    """Return every record, oldest first."""
    return summaries(sql, now, "ORDER BY sequence")
