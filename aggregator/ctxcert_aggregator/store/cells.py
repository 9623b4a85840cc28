"""What each node has now. A record goes stale in the transaction that learns of the change."""

from datetime import datetime
from typing import Any

from ctxcert.facts import changed_facts, text_of
from ctxcert.rpc.network import OUTAGES, problems_of
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.between_runs import failed_check
from ctxcert_aggregator.rules.answers import CELL_CHANGED
from ctxcert_aggregator.store import changes, records, runs
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Sql, insert, ms, transaction, update
from ctxcert_aggregator.store.records import OF_CELL

_UNREADABLE = "the cell cannot be read"


def _model(cell: Cell) -> str:
    return text_of(cell.facts, "model_name") or ""


@transaction
def take_inventory(sql: Sql, node: str, inventory: Inventory, now: datetime, *, whole: bool = True) -> bool:
    """True when the scheduler should look. `ctxcert certify` reports one model, which says nothing of the others."""
    [known] = sql("SELECT state, inventory, replica FROM nodes WHERE name = ?", node)
    if known.state == NODE_STATE_REMOVED or known.replica != sql.replica:  # this one may be older than the last
        return False
    before = sql("SELECT * FROM cells WHERE node = ?", node)
    sql("DELETE FROM cells WHERE node = ?", node)
    found: dict[str, tuple[str, CellReport]] = {}
    changed = inventory.hindrance != Inventory.FromString(known.inventory or b"").hindrance
    for backend in inventory.backends:
        for report in backend.cells:
            found.setdefault(report.cell.id, (backend.name, report))
            changed |= _check(sql, node, report, now)
    for name, report in found.values():
        cell = report.cell
        columns = {"cell": cell.SerializeToString(), "needs_window": int(report.needs_window), "outage": ""}
        insert(sql, "cells", node=node, cell_id=cell.id, backend=name, model=_model(cell), **columns)
    for row in before:
        if row.cell_id not in found:
            _lose(sql, row, inventory, now, whole=whole)
    for _, report in () if whole else found.values():
        _end_predecessors(sql, node, report.cell, now)
    summary = Inventory()
    summary.CopyFrom(inventory)
    for backend in summary.backends:
        backend.ClearField("cells")
    update(sql, "nodes", ("name", node), inventory=summary.SerializeToString(), seen_ms=ms(now))
    runs.extend_lease(sql, node, now)
    after = sql("SELECT cell_id, outage FROM cells WHERE node = ?", node)
    if {row.cell_id for row in before} != {row.cell_id for row in after}:
        changes.touch(sql, node)
    return changed or {(row.cell_id, row.outage) for row in before} != set(after)


def _check(sql: Sql, node: str, report: CellReport, now: datetime) -> bool:
    key = (node, report.cell.id)
    valid = sql(f"SELECT certified_context, provisional_context FROM records WHERE {records.VALID} AND {OF_CELL}", *key)
    claim = max(map(records.claim_of, valid), default=0)
    sentence = failed_check(report.cell, report.check, claim) if claim else None
    if sentence:
        records.end(sql, STATUS_STALE, f"a check between runs failed: {sentence}", Act(now), OF_CELL, *key)
        records.withdraw_evidence(sql, *key)
    return bool(sentence)


def _change(before: Cell, after: Cell) -> str:
    return f"{CELL_CHANGED}: {', '.join(changed_facts(before, after)) or 'its route'}"


def _end_predecessors(sql: Sql, node: str, cell: Cell, now: datetime) -> None:
    where = f"{records.VALID} AND node = ? AND model = ? AND cell_id <> ?"
    for row in sql(f"SELECT sequence, record FROM records WHERE {where}", node, _model(cell), cell.id):
        before = Record.FromString(row.record).cell
        if text_of(before.facts, "backend") == text_of(cell.facts, "backend"):
            records.end(sql, STATUS_STALE, _change(before, cell), Act(now), "sequence = ?", row.sequence)


def _lose(sql: Sql, row: Any, inventory: Inventory, now: datetime, *, whole: bool) -> None:
    backend = next((backend for backend in inventory.backends if backend.name == row.backend), BackendReport())
    problems = problems_of(backend, row.model)
    successor = next((report.cell for report in backend.cells if _model(report.cell) == row.model), None)
    if successor:
        reason = _change(Cell.FromString(row.cell), successor)
    elif problems and all(problem.kind in OUTAGES for problem in problems):
        insert(sql, "cells", **row._asdict() | {"outage": problems[0].message or "the backend does not answer"})
        return
    elif problems:
        reason = f"{_UNREADABLE}: {problems[0].message}"
        if whole:  # it may well be serving still, and a twin's record must not answer in its place
            insert(sql, "cells", **row._asdict() | {"outage": reason})
        if row.outage.startswith(_UNREADABLE):
            return
        records.withdraw_evidence(sql, row.node, row.cell_id)  # whatever comes back has to show itself again
    else:
        reason = "the node no longer offers this model" if whole else ""
    if reason:
        records.end(sql, STATUS_STALE, reason, Act(now), OF_CELL, row.node, row.cell_id)
    sql(f"DELETE FROM jobs WHERE {OF_CELL}", row.node, row.cell_id)
