"""What readers are told: each node's answers, and what has changed since a cursor."""

import functools
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.abilities import UNSTATED, abilities_of
from ctxcert.answers.lifecycle import has_expired, model_key
from ctxcert.answers.purpose import for_first_agents
from ctxcert.answers.unseen import as_far_as_seen
from ctxcert.facts import text_of
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert.v1.certificate_service_pb2 import Ended
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules.answers import (
    StoredRecord,
    answer_of,
    awaits_measuring,
    inherited,
    say_purpose,
    say_too_old,
    unmeasured,
)
from ctxcert_aggregator.rules.lineage import find_own_predecessors
from ctxcert_aggregator.rules.skew import missing_for_job, needed_by_stored
from ctxcert_aggregator.rules.staleness import model_name
from ctxcert_aggregator.store import cells, counters, coverage, jobs, keys, records, stays
from ctxcert_aggregator.store.db.core import Sql, ms, query
from ctxcert_aggregator.store.nodes import last_hello, last_inventory
from ctxcert_aggregator.store.rows import CellRow, Subject

_LATEST = "SELECT records.*, withdrawn FROM records JOIN series ON series.id = series_id WHERE latest = 1"
_CELL_EXISTS = "records.cell_id IN (SELECT cell_id FROM cells WHERE node = ?)"


class Changes(NamedTuple):
    revision: int  # the present one
    ended_by_node: dict[str, list[Ended]]  # each node that has changed, with its records that ended


class ToSign(NamedTuple):
    """A node's answers, with its revision and the signing key as of the same moment."""

    answers: Sequence[Answer]
    revision: int | None  # None for a node that has not joined
    key: Ed25519PrivateKey


class _Latest(NamedTuple):
    """The latest record of a cell and profile. The two come from its row, so a damaged record stays in its place."""

    cell_id: str
    profile_name: str
    stored: StoredRecord


class _AgentLimits:
    """What a node's agent cannot do. It is read only if a cell turns out to await measuring, which is rare."""

    def __init__(self, sql: Sql, node: str) -> None:
        self._sql = sql
        self._node = node

    @functools.cached_property
    def _abilities(self) -> frozenset[str]:
        return abilities_of(last_hello(self._sql, self._node))

    @functools.cached_property
    def _lacked(self) -> dict[tuple[str, str], list[str]]:
        return jobs.lacked_abilities(self._sql, self._node)

    def missing_for(self, cell: Cell, profile: Profile) -> list[str]:
        lacked = self._lacked.get((cell.id, profile.name), [])
        return missing_for_job(needed_by_stored(profile.SerializeToString()), lacked, self._abilities)


def _latest_records(sql: Sql, clauses: str, *values: object) -> list[_Latest]:
    found = []
    for row in sql(f"{_LATEST} {clauses}", *values):
        stored = StoredRecord(
            record=Record.FromString(row.record),
            envelope=records.envelope(row.record, row.signature),
            status=row.status,
            reason=row.status_reason,
            reason_code=row.reason_code,
            withdrawn=bool(row.withdrawn),
        )
        found.append(_Latest(row.cell_id, row.profile_name, stored))
    return found


def _answers_to_serve(sql: Sql, node: str, now: datetime, *, for_its_agent: bool = False) -> Sequence[Answer]:
    """Return an answer for each cell and profile, and for each model that has gone until its record would expire."""
    endorsements = keys.endorsements(keys.public(sql))
    rows = cells.of_node(sql, node)
    found = list(_answers(sql, node, rows, now))
    # An agent does this by itself, since it may see its backend again while the aggregator is away.
    if rows and not for_its_agent:
        found = as_far_as_seen(found, cells.unseen_ids(rows), cells.unread_servers(rows, last_inventory(sql, node)))
    for answer in found:
        if answer.sequence:
            answer.endorsements.extend(endorsements)
    if for_its_agent and abilities_of(last_hello(sql, node)) == UNSTATED:
        return for_first_agents(found)
    return found


answers = query(_answers_to_serve)


@query
def to_sign(sql: Sql, node: str, now: datetime, secret: bytes, *, for_its_agent: bool) -> ToSign:
    rows = sql("SELECT revision FROM nodes WHERE name = ?", node)
    return ToSign(
        answers=_answers_to_serve(sql, node, now, for_its_agent=for_its_agent),
        revision=rows[0].revision if rows else None,
        key=keys.signer(sql, secret),
    )


@query
def revisions(sql: Sql) -> dict[str, int]:
    """Return each node's revision. While it stays the same, so do the node's records and the signing key."""
    return {row.name: row.revision for row in sql("SELECT name, revision FROM nodes")}


def _answers(sql: Sql, node: str, rows: Sequence[CellRow], now: datetime) -> Iterator[Answer]:
    present = [Cell.FromString(row.cell) for row in rows]
    profiles = {profile.name: profile for profile in coverage.profiles_of(sql, node)}
    own = {
        (latest.cell_id, latest.profile_name): latest.stored
        for latest in _latest_records(sql, f"AND records.node = ? AND {_CELL_EXISTS}", node, node)
    }
    past = _past_records(sql, node, now)
    lineages = _lineages(sql, node, present, past)
    successions = {}
    for name in sorted(profiles.keys() | past.keys()):
        served = present if name in profiles else []  # no cell is served under a profile that was dropped
        successions[name] = find_own_predecessors(
            cells={cell.id: model_key(cell.facts) for cell in served},
            lineages=lineages,
            measured={cell.id for cell in served if (cell.id, name) in own},
            past=[
                (stored.record.cell.id, model_key(stored.record.cell.facts), stored) for stored in past.get(name, [])
            ],
        )
    limits = _AgentLimits(sql, node)
    for cell in present:
        for name, profile in profiles.items():
            predecessor = successions[name].predecessors.get(cell.id)
            if (cell.id, name) in own:
                answer = answer_of(own[cell.id, name], current=True)
            elif predecessor and _is_last_word(sql, predecessor, Subject(node, cell.id, model_name(cell), name)):
                answer = inherited(node, cell, profile, predecessor)
            else:
                answer = unmeasured(node, cell, profile)
            if awaits_measuring(answer):
                say_purpose(answer, profile)
                if missing := limits.missing_for(cell, profile):
                    say_too_old(answer, missing)
            yield answer
    for (_, name), stored in own.items():
        if name not in profiles:
            yield answer_of(stored, current=False)
    for succession in successions.values():
        for stored in succession.gone:
            yield answer_of(stored, current=False)


def _is_last_word(sql: Sql, predecessor: StoredRecord, subject: Subject) -> bool:
    """Return False if a cell's own past has a later record. Its cell is not gone if an identical server has it."""
    statement = f"SELECT 1 FROM records WHERE {stays.OWN_PAST} AND sequence > ? LIMIT 1"
    return not sql(statement, *stays.past_of(subject), predecessor.record.sequence)


def _lineages(sql: Sql, node: str, present: Sequence[Cell], past: dict[str, list[StoredRecord]]) -> dict[str, int]:
    """Return the lineages that are needed to pair the past records with the present cells, by cell id."""
    if not past:
        return {}
    gone = {stored.record.cell.id for of_profile in past.values() for stored in of_profile}
    return stays.lineages(sql, node, gone | {cell.id for cell in present})


def _past_records(sql: Sql, node: str, now: datetime) -> dict[str, list[StoredRecord]]:
    """Return the unexpired records of the cells that a node no longer has, by profile and oldest first."""
    clauses = f"AND records.node = ? AND expires_ms > ? AND NOT {_CELL_EXISTS} ORDER BY sequence"
    by_profile: dict[str, list[StoredRecord]] = {}
    for latest in _latest_records(sql, clauses, node, ms(now), node):
        by_profile.setdefault(latest.profile_name, []).append(latest.stored)
    return by_profile


@query
def last_certified(sql: Sql, now: datetime) -> list[Answer]:
    """Return the newest answer of each model and profile, unless that would hide a certificate that is in force.

    This is for the store of `ctxcert certify`, which has no profiles in force and knows only of the last cell.
    """
    newest: dict[tuple[str | None, ...], Answer] = {}
    for latest in _latest_records(sql, "ORDER BY sequence"):
        answer = answer_of(latest.stored, current=True)
        key = (answer.node, text_of(answer.facts, "backend"), answer.model, latest.profile_name)
        if key not in newest or _certifies(answer, now) or not _certifies(newest[key], now):
            newest[key] = answer
    return list(newest.values())


def _certifies(answer: Answer, now: datetime) -> bool:
    return answer.state == STATE_CERTIFIED and not has_expired(answer.expires_at, now)


@query
def nodes(sql: Sql) -> list[str]:
    """Return the names of the nodes that have an agent, in order."""
    return sorted(row.name for row in sql("SELECT name FROM nodes WHERE role = ?", ROLE_AGENT))


@query
def since(sql: Sql, node: str, cursor: int) -> Changes:
    """Return what has changed after the revision `cursor`. An empty `node` means all nodes."""
    revision = counters.read(sql, "revision")
    if cursor > revision:  # it came from another fleet
        cursor = 0
    ended_by_node: dict[str, list[Ended]] = {name: [] for name in _changed_nodes(sql, node, cursor)}
    if cursor:
        for name, ended in _ended_records(sql, node, cursor):
            ended_by_node.setdefault(name, []).append(ended)
    return Changes(revision, ended_by_node)


def _changed_nodes(sql: Sql, node: str, cursor: int) -> list[str]:
    where = "role = ? AND revision > ?"
    values: list[object] = [ROLE_AGENT, cursor or -1]  # with no cursor, also the nodes that are still at revision 0
    if node:
        where += " AND name = ?"
        values.append(node)
    return [row.name for row in sql(f"SELECT name FROM nodes WHERE {where} ORDER BY revision", *values)]


def _ended_records(sql: Sql, node: str, cursor: int) -> Iterator[tuple[str, Ended]]:
    """Yield each record that went stale or was revoked after the cursor, with its node."""
    where = "ended_revision > ? AND status IN (?, ?)"
    values: list[object] = [cursor, STATUS_STALE, STATUS_REVOKED]
    if node:
        where += " AND node = ?"
        values.append(node)
    columns = "node, sequence, status, status_reason, ended_revision"
    for row in sql(f"SELECT {columns} FROM records WHERE {where} ORDER BY ended_revision", *values):
        ended = Ended(sequence=row.sequence, status=row.status, reason=row.status_reason, cursor=row.ended_revision)
        yield row.node, ended
