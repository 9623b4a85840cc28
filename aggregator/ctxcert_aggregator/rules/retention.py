"""Which of a node's records are still needed, however old they are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, Status
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Level
from ctxcert_aggregator.rules.staleness import NO_FAULT_OF_THE_CELL

# A new cell's predecessor is among its model's last cells, but other backends of the node may have had later ones.
_MOST_EARLIER_CELLS = 8


class RecordSummary(NamedTuple):
    sequence: int
    series_id: str
    cell_id: str
    model: str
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


def still_needed(records: Sequence[RecordSummary], models_by_cell: Mapping[str, str]) -> set[int]:
    """Return the numbers of the records to keep, given a node's records, newest first, and its present cells."""
    by_model = defaultdict(list)
    for record in records:
        by_model[record.model, record.profile_name].append(record)
    needed = {record.sequence for record in records if _speaks_against_cell(record)}
    for (model, _), history in by_model.items():
        cell_ids = [cell_id for cell_id, name in models_by_cell.items() if name == model]
        for cell_id in cell_ids:
            needed |= _needed_by_cell(cell_id, history)
    return needed


def _speaks_against_cell(record: RecordSummary) -> bool:
    """Return whether a record ended for a fault. That counts even if its cell is gone, since a cell can come back."""
    return record.status in (STATUS_STALE, STATUS_REVOKED) and record.reason_code not in NO_FAULT_OF_THE_CELL


def _needed_by_cell(cell_id: str, history: Sequence[RecordSummary]) -> set[int]:
    """Return a cell's latest record and its own last confirmation, and the records that each is compared with."""
    own = [record for record in history if record.cell_id == cell_id]
    latest = [record for record in own if record.latest]
    if not latest:
        return _last_of_each_cell(history, now_ms=history[0].issued_ms)
    confirmations = [record for record in own if record.confirmation == record.sequence]
    needed = set()
    for current in [*latest, *confirmations[:1]]:
        needed.add(current.sequence)
        earlier = [record for record in history if record.sequence < current.sequence]
        needed |= _predecessors(current, earlier)
    return needed


def _predecessors(current: RecordSummary, earlier: Sequence[RecordSummary]) -> set[int]:
    """Return the records that one may be compared with: its own cell's if those will do, or else other cells' too."""
    own = [record for record in earlier if record.cell_id == current.cell_id]
    just_before = {record.sequence for record in _newest_of_each_kind(own, current.issued_ms)}
    measured_before = [record for record in earlier if record.series_id != current.series_id]
    own_before = [record for record in measured_before if record.cell_id == current.cell_id]
    if any(record.level == LEVEL_FULL and _is_comparable(record, current.issued_ms) for record in own_before):
        measured_before = own_before
    return just_before | _last_of_each_cell(measured_before, current.issued_ms)


def _last_of_each_cell(records: Sequence[RecordSummary], now_ms: int) -> set[int]:
    last_cells = list(dict.fromkeys(record.cell_id for record in records))[:_MOST_EARLIER_CELLS]
    return {record.sequence for record in _newest_of_each_kind(records, now_ms) if record.cell_id in last_cells}


def _newest_of_each_kind(records: Sequence[RecordSummary], now_ms: int) -> Iterable[RecordSummary]:
    """Return the newest record of each cell and level, and the newest that can show a downgrade."""
    newest: dict[tuple[str, int, bool], RecordSummary] = {}
    for record in records:
        newest.setdefault((record.cell_id, record.level, _is_comparable(record, now_ms)), record)
    return newest.values()


def _is_comparable(record: RecordSummary, now_ms: int) -> bool:
    """Return False for a revoked record, and for a recent try that passed nothing."""
    return record.status != STATUS_REVOKED and (claim_of(record) > 0 or record.renew_ms <= now_ms)
