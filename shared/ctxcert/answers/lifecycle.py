"""The life of a record: what it claims, when it expires, and which old record speaks for a changed cell.

The store, the reports, the dashboard and the agents all ask here. The clients check expiry for themselves, since they
trust no server.
"""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Generic, Protocol, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from ctxcert.facts import changed_facts, identifying_values, text_of
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_UNSPECIFIED, STATUS_VALID, Status
from ctxcert.v1.fact_pb2 import Fact

Past = TypeVar("Past")

LIFETIME = timedelta(days=30)  # counted from the oldest sample


class Claims(Protocol):
    """A record, an answer or a stored row."""

    @property
    def certified_context(self) -> int: ...

    @property
    def provisional_context(self) -> int: ...


def claim_of(record: Claims) -> int:
    """Return the context that a record gives, whether certified or provisional."""
    return max(record.certified_context, record.provisional_context)


def has_expired(expires_at: datetime | Timestamp, now: datetime) -> bool:
    """Return whether a record's time is up. It is up at the very moment of `expires_at`."""
    if isinstance(expires_at, Timestamp):
        expires_at = expires_at.ToDatetime(UTC)
    return expires_at <= now


def status_at(stored: Status.ValueType, expires_at: datetime | Timestamp, now: datetime) -> Status.ValueType:
    """Return a record's status at a moment. Expiry is never stored, and a record that ended keeps its own reason."""
    if stored in (STATUS_VALID, STATUS_UNSPECIFIED) and has_expired(expires_at, now):
        return STATUS_EXPIRED
    return stored


def model_key(facts: Mapping[str, Fact]) -> tuple[str | None, ...]:
    """Return what stays the same when a cell is upgraded or set up differently.

    Readers ask by the weights, so only a record with the same key may answer for a changed cell.
    """
    return tuple(text_of(facts, name) for name in ("backend", "model_name", "model_digest"))


def setup_key(facts: Mapping[str, Fact]) -> frozenset[tuple[str, str | float]]:
    """Return what stays the same when a cell is only upgraded. It tells two set-ups of one model apart."""
    identity = identifying_values(facts)
    return frozenset((name, value) for name, value in identity.items() if not name.endswith("_version"))


def replaces(cell: Cell, earlier: Cell) -> bool:
    """Return whether a cell has taken the place of an earlier one, which ends that one's records.

    New weights under the same name count too: the old ones are no longer served.
    """
    same_place = all(text_of(cell.facts, name) == text_of(earlier.facts, name) for name in ("backend", "model_name"))
    return same_place and cell.id != earlier.id


def carried_over(claim: int, before: Cell, after: Cell) -> int:
    """Return the provisional figure that a changed cell inherits. Only a change of versions keeps the old claim."""
    if changed_facts(before, after) and setup_key(before.facts) == setup_key(after.facts):
        return claim
    return 0


@dataclass(frozen=True)
class Succession(Generic[Past]):
    predecessors: dict[str, Past]  # by the id of the cell that each speaks for
    gone: list[Past]  # the last record of each model that no cell serves any more


def find_predecessors(
    cells: Mapping[str, Hashable], measured: Container[str], past: Iterable[tuple[Hashable, Past]]
) -> Succession[Past]:
    """Give the last record of each model to the first cell of that model without a record of its own.

    `cells` has the key of each cell that a node has now, by id, and `measured` has the ids of those with a record.
    `past` has the records of the cells that are gone, oldest first and each with its key. All are of one profile.
    Answers to readers use `model_key`. The aggregator adds each cell's lineage, which tells two backends apart.

    No record speaks for two cells, and an older one for none: the last may have lowered its claim, or been revoked.
    """
    last = dict(past)
    served = set(cells.values())
    gone = [record for key, record in last.items() if key not in served]
    predecessors = {}
    for cell_id, key in cells.items():
        if cell_id not in measured and key in last:
            predecessors[cell_id] = last.pop(key)
    return Succession(predecessors, gone)
