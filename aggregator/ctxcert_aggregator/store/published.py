"""What readers are told: each node's answers, and what has changed since a cursor."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ctxcert.facts import offering, text_of
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert.v1.certificate_service_pb2 import Ended
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules import answers as standing
from ctxcert_aggregator.rules.answers import StoredRecord
from ctxcert_aggregator.store import changes, keys
from ctxcert_aggregator.store.db.core import Sql, moment, ms, query, transaction

_LATEST = "SELECT records.*, withdrawn FROM records JOIN series ON series.id = series_id WHERE latest = 1"


def _standing(row: Any) -> StoredRecord:
    signed = keys.envelope(row.record, row.signature)
    return StoredRecord(Record.FromString(row.record), signed, row.status, row.status_reason, bool(row.withdrawn))


@query
def answers(sql: Sql, node: str, now: datetime) -> list[Answer]:
    """One for each cell and profile, and one for each model that has gone, until its record would have expired."""
    endorsements = keys.endorsements(keys.public(sql))
    found = list(_answers(sql, node, now))
    for each in found:
        if each.sequence:
            each.endorsements.extend(endorsements)
    return found


def _answers(sql: Sql, node: str, now: datetime) -> Iterator[Answer]:
    cells = {row.cell_id: Cell.FromString(row.cell) for row in sql("SELECT * FROM cells WHERE node = ?", node)}
    profiles = {row.name: Profile.FromString(row.profile) for row in sql("SELECT * FROM profiles")}
    present = "cell_id IN (SELECT cell_id FROM cells WHERE node = ?)"
    own = {
        (row.cell_id, row.profile_name): _standing(row)
        for row in sql(f"{_LATEST} AND records.node = ? AND records.{present}", node, node)
    }
    gone = {}
    for row in sql(
        f"{_LATEST} AND records.node = ? AND expires_ms > ? AND NOT records.{present} ORDER BY sequence",
        *(node, ms(now), node),
    ):
        past = _standing(row)
        gone[offering(past.record.cell.facts), row.profile_name] = past
    for cell in cells.values():
        for name, profile in profiles.items():
            before = gone.pop((offering(cell.facts), name), None)
            if (cell.id, name) in own:
                yield standing.answer_of(own.pop((cell.id, name)), current=True)
            else:
                yield standing.unmeasured(node, cell, profile, before)
    for past in (*own.values(), *gone.values()):  # what is left of `own` is of profiles that were dropped
        yield standing.answer_of(past, current=False)


@query
def last_certified(sql: Sql) -> list[Answer]:
    """For the store of `ctxcert certify`, which has no profiles in force and knows only of the last cell."""
    newest = {}
    for row in sql(f"{_LATEST} ORDER BY sequence"):
        answer = standing.answer_of(_standing(row), current=True)
        newest[row.node, text_of(answer.facts, "backend"), row.model, row.profile_name] = answer
    return list(newest.values())


@query
def nodes(sql: Sql) -> list[str]:
    return sorted(row.name for row in sql("SELECT name FROM nodes WHERE role = ?", ROLE_AGENT))


@query
def since(sql: Sql, node: str, cursor: int) -> tuple[int, dict[str, list[Ended]]]:
    """The present revision, and the nodes that have changed, each with its records that ended."""
    [(revision,)] = sql("SELECT value FROM counters WHERE name = 'revision'")
    cursor = cursor if cursor <= revision else 0  # it came from another fleet
    where, values = ("AND {} = ?", [node]) if node else ("", [])
    changed: dict[str, list[Ended]] = {
        row.name: []
        for row in sql(
            f"SELECT name FROM nodes WHERE role = ? AND revision > ? {where.format('name')} ORDER BY revision",
            *(ROLE_AGENT, cursor or -1, *values),
        )
    }
    if cursor:
        for row in sql(
            "SELECT node, sequence, status, status_reason, ended_revision FROM records"
            f" WHERE ended_revision > ? AND status IN (?, ?) {where.format('node')} ORDER BY ended_revision",
            *(cursor, STATUS_STALE, STATUS_REVOKED, *values),
        ):
            ended = Ended(sequence=row.sequence, status=row.status, reason=row.status_reason, cursor=row.ended_revision)
            changed.setdefault(row.node, []).append(ended)
    return revision, changed


@transaction
def announce_expiries(sql: Sql, now: datetime) -> datetime | None:
    """Expiry is never stored, but watchers must hear of it. Gives the next one."""
    [(told_ms,)] = sql("SELECT value FROM counters WHERE name = 'expiries_told_ms'")
    due = sql(
        "SELECT DISTINCT node FROM records WHERE latest = 1 AND expires_ms > ? AND expires_ms <= ?", told_ms, ms(now)
    )
    for row in due:
        changes.touch(sql, row.node)
    if due or told_ms > ms(now):
        sql("UPDATE counters SET value = ? WHERE name = 'expiries_told_ms'", ms(now))
    [(next_ms,)] = sql("SELECT min(expires_ms) FROM records WHERE latest = 1 AND expires_ms > ?", ms(now))
    return moment(next_ms) if next_ms else None
