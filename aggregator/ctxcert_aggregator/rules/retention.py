"""Which of a node's records are still needed, however old they are."""

from collections.abc import Sequence
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, Status
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Level
from ctxcert_aggregator.rules.staleness import NO_FAULT_OF_THE_CELL


class RecordSummary(NamedTuple):
    sequence: int
    series_id: str
    cell_id: str
    profile_name: str
    level: Level.ValueType
    certified_context: int
    provisional_context: int
    issued_ms: int
    renew_ms: int
    latest: int
    status: Status.ValueType
    reason_code: str
    confirmation: int | None  # the number of the record that it rests on


def speaks_against_cell(record: RecordSummary) -> bool:
    """Return whether a record ended for a fault. That counts even if its cell is gone, since a cell can come back."""
    return record.status in (STATUS_STALE, STATUS_REVOKED) and record.reason_code not in NO_FAULT_OF_THE_CELL


def needed_by_cell(cell_id: str, past: Sequence[RecordSummary], now_ms: int) -> set[int]:
    """Return the numbers of the records that a present cell needs, of its own past under one profile, newest first."""
    needed = _compared_with(past, now_ms)  # for the cell's next record
    own = [record for record in past if record.cell_id == cell_id]
    latest = next((record for record in own if record.latest), None)
    if latest:
        earlier = [each for each in past if each.sequence < latest.sequence and each.series_id != latest.series_id]
        needed += [latest, *_compared_with(earlier, latest.issued_ms)]
    of_level_full = [record for record in own if record.level == LEVEL_FULL]
    for position, record in enumerate(of_level_full):
        if record.confirmation == record.sequence:
            needed += of_level_full[position : position + 2]  # the one before it shows whether it was a step down
            break
    return {record.sequence for record in needed}


def _compared_with(earlier: Sequence[RecordSummary], issued_ms: int) -> list[RecordSummary]:
    """Return those of the records before a new one that can show a slowdown, or a downgrade at either level."""
    comparable = [record for record in earlier if _is_comparable(record, issued_ms)]
    of_level_full = [record for record in comparable if record.level == LEVEL_FULL]
    return [*earlier[:1], *comparable[:1], *of_level_full[:1]]


def _is_comparable(record: RecordSummary, now_ms: int) -> bool:
    """Return False for a revoked record, and for a recent try that passed nothing."""
    return record.status != STATUS_REVOKED and (claim_of(record) > 0 or record.renew_ms <= now_ms)
