"""Typed rows, for results that are passed between functions. The columns are explained in db/schema.py."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ctxcert.v1.admin_service_pb2 import NodeState
from ctxcert.v1.cell_pb2 import ResultClass
from ctxcert.v1.certificate_pb2 import Status
from ctxcert.v1.identity_service_pb2 import Role
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.store.db.core import Sql, placeholders

Row = TypeVar("Row", bound=NamedTuple)

# Conditions that several tables share.
OF_CELL = "node = ? AND cell_id = ?"
OF_PROFILE = "node = ? AND cell_id = ? AND profile_name = ?"
OF_MODEL = "node = ? AND model = ? AND profile_name = ?"
# The numbers of the records on one series. They are found by its cell, which has an index.
RECORDS_OF_SERIES = """SELECT sequence FROM series JOIN records
    ON records.node = series.node AND records.cell_id = series.cell_id AND series_id = series.id WHERE series.id = ?"""


def among(column: str, names: Sequence[str]) -> str:
    """Return a condition that takes `names` as its parameters. Without any names, every row meets it."""
    return f"{column} IN ({placeholders(len(names))})" if names else "TRUE"


class Subject(NamedTuple):
    """A cell under a profile."""

    node: str
    cell_id: str
    model: str
    profile_name: str


class TokenRow(NamedTuple):
    id: str
    role: Role.ValueType
    name: str
    uses_left: int
    expires_ms: int
    created_ms: int
    created_by: str


class NodeRow(NamedTuple):
    name: str
    role: Role.ValueType
    state: NodeState.ValueType
    enrolment: str
    token_id: str | None
    key_pin: str | None
    identity_expires_ms: int | None
    generation: int
    generation_nonce: str
    copy_seen_ms: int | None
    removed_ms: int | None
    hello: bytes | None
    inventory: bytes | None
    seen_ms: int | None
    replica: str
    connected: int
    ca: str


class CellRow(NamedTuple):
    node: str
    cell_id: str
    backend: str
    model: str
    cell: bytes
    needs_window: int
    outage: str = ""
    outage_code: str = ""


class JobRow(NamedTuple):
    id: str
    node: str
    cell_id: str
    profile_name: str
    profile: bytes
    level: Level.ValueType
    cause: str
    queued_ms: int
    evidence_since_ms: int
    ignores_windows: int
    crashes: int
    series_id: str | None
    cell: bytes | None
    unjudged: int
    not_before_ms: int
    setback: str  # the job's retry reason
    failures: int
    deferred_since_ms: int | None
    stored_runs: int
    rejudges: int


class RunRow(NamedTuple):
    id: str
    job_id: str | None
    run: bytes
    result_class: ResultClass.ValueType
    leased_ms: int
    ending: bytes | None


class RecordRow(NamedTuple):
    sequence: int
    series_id: str
    node: str
    cell_id: str
    model: str
    profile_name: str
    level: Level.ValueType
    certified_context: int
    provisional_context: int
    issued_ms: int
    expires_ms: int
    latest: int
    status: Status.ValueType
    status_reason: str
    reason_code: str
    record: bytes
    signature: bytes | None
    earlier_runs: str


def typed(row_type: type[Row], row: object) -> Row:
    """Return a result row as `row_type`. Columns are matched by name, and any others are left out."""
    return row_type._make(_getter(row_type._fields)(row))


@functools.cache
def _getter(columns: tuple[str, ...]) -> Callable[[object], tuple[Any, ...]]:
    return operator.attrgetter(*columns)


def select(sql: Sql, row_type: type[Row], statement: str, *values: object) -> list[Row]:
    """Run a query, and return its rows as `row_type`."""
    return [typed(row_type, row) for row in sql(statement, *values)]


def select_one(sql: Sql, row_type: type[Row], statement: str, *values: object) -> Row | None:
    """Run a query, and return its first row as `row_type`, or None if it has none."""
    rows = sql(statement, *values)
    return typed(row_type, rows[0]) if rows else None
