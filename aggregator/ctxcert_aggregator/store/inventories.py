"""Taking in a node's inventory. A record goes stale in the same transaction that learns of the change."""

from collections.abc import Callable
from datetime import datetime

from ctxcert.answers.lifecycle import claim_of
from ctxcert.facts import text_of
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import CellReport, Inventory
from ctxcert.v1.cell_pb2 import Cell, UnreadServer
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules import staleness
from ctxcert_aggregator.rules.staleness import Loss, MissingCell
from ctxcert_aggregator.store import cells, clocks, jobs, nodes, records, runs, stays
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Sql, transaction
from ctxcert_aggregator.store.rows import OF_CELL, CellRow

_LossRule = Callable[[MissingCell, Inventory], Loss]


@transaction
def take_from_fleet(sql: Sql, node: str, inventory: Inventory, now: datetime) -> bool:
    """Store an inventory of the whole node. Return whether the scheduler should look at the queue again."""
    previous = _previous_inventory(sql, node)
    if previous is None:
        return False
    clocks.hold_back_after_jump(sql, node, inventory, now)
    cells_changed = _take(sql, node, previous, inventory, staleness.loss_in_fleet, now)
    return cells_changed or inventory.hindrance != previous.hindrance


@transaction
def take_from_certify(sql: Sql, node: str, inventory: Inventory, now: datetime) -> bool:
    """Store an inventory of one model. Return whether the scheduler should look at the queue again.

    The store then knows only of the last cell, so earlier cells of the same model are looked for in the records.
    """
    previous = _previous_inventory(sql, node)
    if previous is None:
        return False
    cells_changed = _take(sql, node, previous, inventory, staleness.loss_in_certify, now)
    for backend in inventory.backends:
        for report in backend.cells:
            _end_replaced_records(sql, node, report.cell, now)
    return cells_changed or inventory.hindrance != previous.hindrance


def _previous_inventory(sql: Sql, node: str) -> Inventory | None:
    """Return the node's stored inventory, or None if a new one must be ignored.

    It is ignored if the node was removed, or has moved to another replica, which may have a newer one.
    """
    [row] = sql("SELECT state, inventory, replica FROM nodes WHERE name = ?", node)
    if row.state == NODE_STATE_REMOVED or row.replica != sql.replica:
        return None
    return Inventory.FromString(row.inventory or b"")


def _take(sql: Sql, node: str, previous: Inventory, inventory: Inventory, loss_rule: _LossRule, now: datetime) -> bool:
    """Replace the node's cells. Return whether a cell came, went, changed its outage or failed its check."""
    before = cells.of_node(sql, node)
    cells.delete_of_node(sql, node)
    reported = set()
    a_check_failed = False
    for backend in inventory.backends:
        for report in backend.cells:
            if not _passes_check(sql, node, report, now):
                a_check_failed = True
            if report.cell.id not in reported:  # two backends may offer the same cell
                cells.add(sql, node, backend.name, report)
                reported.add(report.cell.id)
    for row in before:
        if row.cell_id not in reported:
            _apply_loss(sql, row, loss_rule(_as_missing(row), inventory), now)
    stays.follow(sql, node, inventory, now)
    nodes.set_inventory(sql, node, inventory, now)
    runs.extend_lease(sql, node, now)
    after = cells.of_node(sql, node)
    if _what_readers_learn(before, previous) != _what_readers_learn(after, inventory):
        nodes.mark_changed(sql, node)
    outages_before = {row.cell_id: row.outage for row in before}
    outages_after = {row.cell_id: row.outage for row in after}
    return a_check_failed or outages_before != outages_after


def _what_readers_learn(rows: list[CellRow], inventory: Inventory) -> tuple[set[str], set[str], list[UnreadServer]]:
    """Return the ids of a node's cells, those of them that are unseen, and the servers that were never read."""
    return {row.cell_id for row in rows}, cells.unseen_ids(rows), cells.unread_servers(rows, inventory)


def _passes_check(sql: Sql, node: str, report: CellReport, now: datetime) -> bool:
    """Return whether a cell passes the check between runs. If not, end its records and withdraw its evidence."""
    cell_id = report.cell.id
    statement = f"SELECT certified_context, provisional_context FROM records WHERE {records.NOT_ENDED} AND {OF_CELL}"
    claims = [claim_of(row) for row in sql(statement, node, cell_id)]
    reason = staleness.why_check_failed(report, max(claims, default=0), _split_bytes(sql, node, report.cell))
    if reason is None:
        return True
    records.end(sql, STATUS_STALE, reason, Act(now), OF_CELL, node, cell_id)
    records.withdraw_evidence(sql, node, cell_id)
    return False


def _split_bytes(sql: Sql, node: str, cell: Cell) -> float:
    """Return the most that the accelerator held of a split model for any of its records, or 0 if it is not split."""
    if text_of(cell.facts, "offload") != "partial":
        return 0
    rows = sql(f"SELECT record FROM records WHERE {records.NOT_ENDED} AND {OF_CELL}", node, cell.id)
    return max((Record.FromString(row.record).split_accelerator_bytes for row in rows), default=0)


def _as_missing(row: CellRow) -> MissingCell:
    cell = Cell.FromString(row.cell)
    return MissingCell(cell=cell, backend=row.backend, model=row.model, outage_code=row.outage_code)


def _apply_loss(sql: Sql, row: CellRow, loss: Loss, now: datetime) -> None:
    if loss.stays_listed:
        cells.add_with_outage(sql, row, loss.reason)
    if loss.withdraws_evidence:
        records.withdraw_evidence(sql, row.node, row.cell_id)
    if loss.ends_records:
        records.end(sql, STATUS_STALE, loss.reason, Act(now), OF_CELL, row.node, row.cell_id)
    if loss.ends_jobs:
        jobs.delete_of_cell(sql, row.node, row.cell_id)


def _end_replaced_records(sql: Sql, node: str, cell: Cell, now: datetime) -> None:
    where = f"{records.NOT_ENDED} AND node = ? AND model = ? AND cell_id <> ?"
    for row in sql(f"SELECT sequence, record FROM records WHERE {where}", node, staleness.model_name(cell), cell.id):
        record = Record.FromString(row.record)
        if record.certified_context and staleness.differs_only_by_options(record.cell, cell):
            continue
        if reason := staleness.why_replaced(record.cell, cell):
            records.end(sql, STATUS_STALE, reason, Act(now), "sequence = ?", row.sequence)
