"""The `stays` table: the cells of each lineage. rules/lineage.py decides which lineage a cell joins."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from ctxcert.answers.lifecycle import LIFETIME
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules.lineage import Departure, OldCell, Placed, continued, traced
from ctxcert_aggregator.rules.staleness import CELL_CHANGED, NOT_OFFERED, model_name
from ctxcert_aggregator.store import audit, cells, nodes
from ctxcert_aggregator.store.db.core import Sql, insert, moment, ms, query
from ctxcert_aggregator.store.rows import OF_CELL, OF_MODEL

_OF_LINEAGE = "node = ? AND lineage = ?"


def _main_lineage(node: str, cell_id: str) -> str:
    """Return a subquery for a cell's lineage, given SQL for its node and id.

    Identical servers have one cell, which is then in several. It counts for one where it is now, or else for one that
    has a cell now.
    """
    return f"""(
        SELECT own.lineage FROM stays AS own WHERE own.node = {node} AND own.cell_id = {cell_id}
        ORDER BY own.last_record IS NOT NULL, NOT EXISTS (
            SELECT 1 FROM stays AS present
            WHERE present.node = own.node AND present.lineage = own.lineage AND present.last_record IS NULL
        ), own.lineage LIMIT 1
    )"""


def lineage_column(table: str) -> str:
    """Return SQL for the lineage of a row of `cells` or `records`. It is 0 for a cell that has none."""
    return f"coalesce({_main_lineage(f'{table}.node', f'{table}.cell_id')}, 0) AS lineage"


# The records of a cell and of its lineage under one profile. `past_of` gives the parameters.
OWN_PAST = f"""{OF_MODEL} AND (cell_id = ? OR EXISTS (
    SELECT 1 FROM stays WHERE stays.node = records.node AND stays.cell_id = records.cell_id
    AND (last_record IS NULL OR records.sequence <= last_record) AND lineage = {_main_lineage("?", "?")}
))"""


class Subject(Protocol):
    """A cell under a profile."""

    @property
    def node(self) -> str: ...

    @property
    def cell_id(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def profile_name(self) -> str: ...


def past_of(subject: Subject) -> tuple[str, ...]:
    """Return the parameters of `OWN_PAST`."""
    return subject.node, subject.model, subject.profile_name, subject.cell_id, subject.node, subject.cell_id


class Stay(NamedTuple):
    cell_id: str
    model: str
    backend: str
    is_present: bool


def of_lineage(sql: Sql, node: str, cell_id: str) -> list[Stay]:
    """Return the cells of a cell's lineage, the latest last."""
    where = f"node = ? AND lineage = {_main_lineage('?', '?')}"
    statement = f"SELECT cell_id, model, backend, last_record FROM stays WHERE {where} ORDER BY latest, since_ms"
    rows = sql(statement, node, node, cell_id)
    return [Stay(row.cell_id, row.model, row.backend, is_present=row.last_record is None) for row in rows]


def lineages(sql: Sql, node: str, cell_ids: set[str]) -> dict[str, int]:
    """Return the lineage of each of these cells. It is 0 for one that has none."""
    statement = f"SELECT coalesce({_main_lineage('?', '?')}, 0) AS lineage"
    return {cell_id: sql(statement, node, cell_id)[0].lineage for cell_id in cell_ids}


@query
def backends_by_cell(sql: Sql, node: str, model: str) -> dict[str, set[str]]:
    """Return the backends on which each cell of a model has been, by its id, as far as they are known."""
    found: dict[str, set[str]] = {}
    for row in sql("SELECT cell_id, backend FROM stays WHERE node = ? AND model = ? AND backend <> ''", node, model):
        found.setdefault(row.cell_id, set()).add(row.backend)
    return found


def follow(sql: Sql, node: str, inventory: Inventory, now: datetime) -> None:
    """Give each cell that has come its lineage, and note those that have left. `cells` has the inventory already."""
    served = {(backend.name, each.cell.id): each.cell for backend in inventory.backends for each in backend.cells}
    for row in sql("SELECT backend, cell_id, cell FROM cells WHERE node = ? AND outage <> ''", node):
        served[row.backend, row.cell_id] = Cell.FromString(row.cell)
    present = sql("SELECT lineage, backend, cell_id FROM stays WHERE node = ? AND last_record IS NULL", node)
    if {(row.backend, row.cell_id) for row in present} == served.keys():
        return
    for row in present:
        if (row.backend, row.cell_id) not in served:
            _leave(sql, node, row.lineage, row.cell_id)
    by_model = defaultdict(list)
    for (backend, _), cell in served.items():
        by_model[model_name(cell)].append(Placed(backend, cell))
    for model, placed in by_model.items():
        _follow_model(sql, node, model, placed, now)
    _forget_unused(sql, node, now)


def _follow_model(sql: Sql, node: str, model: str, served: list[Placed], now: datetime) -> None:
    rows = sql("SELECT * FROM stays WHERE node = ? AND model = ? AND latest = 1 ORDER BY lineage", node, model)
    last = {row.lineage: Placed(row.backend, Cell.FromString(row.cell)) for row in rows}
    present = {(row.backend, row.cell_id) for row in rows if row.last_record is None}
    found = continued(last, served, now)
    for position, placed in enumerate(served):
        if (placed.backend, placed.cell.id) not in present:
            _enter(sql, node, found.get(position) or _unused_lineage(sql, node), placed, now)


def _unused_lineage(sql: Sql, node: str) -> int:
    [row] = sql("SELECT coalesce(max(lineage), 0) + 1 AS lineage FROM stays WHERE node = ?", node)
    return int(row.lineage)


def _enter(sql: Sql, node: str, lineage: int, placed: Placed, now: datetime) -> None:
    """Make a cell the present one of a lineage. It may have been in it before."""
    sql(f"DELETE FROM stays WHERE {_OF_LINEAGE} AND cell_id = ?", node, lineage, placed.cell.id)
    sql(f"UPDATE stays SET latest = 0 WHERE {_OF_LINEAGE} AND latest = 1", node, lineage)
    insert(
        sql,
        "stays",
        node=node,
        lineage=lineage,
        cell_id=placed.cell.id,
        model=model_name(placed.cell),
        backend=placed.backend,
        cell=placed.cell.SerializeToString(),
        since_ms=ms(now),
        latest=1,
    )


def _leave(sql: Sql, node: str, lineage: int, cell_id: str) -> None:
    """End a stay. The cell's later records, which an identical server may earn, are no part of this lineage."""
    # For SQL's max, SQLite would read the cell's records on every node that has it.
    rows = sql(f"SELECT sequence FROM records WHERE {OF_CELL}", node, cell_id)
    last = max((row.sequence for row in rows), default=0)
    sql(f"UPDATE stays SET last_record = ? WHERE {_OF_LINEAGE} AND cell_id = ?", last, node, lineage, cell_id)


def _forget_unused(sql: Sql, node: str, now: datetime) -> None:
    """Delete the old stays of cells that left without a record. A last one is kept while its model has records.

    A stay outlasts the deletion of its records, so that a link to its cell still leads to the cell in its place.
    """
    has_record = (
        "SELECT 1 FROM records WHERE records.node = stays.node AND records.model = stays.model"
        " AND (records.cell_id = stays.cell_id OR stays.latest = 1)"
    )
    where = f"node = ? AND last_record = 0 AND since_ms < ? AND NOT EXISTS ({has_record})"
    sql(f"DELETE FROM stays WHERE {where}", node, ms(now - LIFETIME))


def trace_old(sql: Sql, now: datetime) -> None:
    """Work out the lineages of each node that has none, because an earlier release stored its cells and records."""
    for node in sql("SELECT name FROM nodes WHERE NOT EXISTS (SELECT 1 FROM stays WHERE node = name) ORDER BY name"):
        backends = {row.cell_id: row.backend for row in cells.of_node(sql, node.name)}
        by_model = defaultdict(list)
        for old in _old_cells(sql, node.name):
            by_model[model_name(old.cell)].append(old)
        for of_model in by_model.values():
            found = traced(of_model, now)
            for cell_ids in found:
                _add_traced(sql, node.name, cell_ids, of_model, backends, now)
            if len(found) > 1:  # another record may now speak for a changed cell
                nodes.mark_changed(sql, node.name)


def _add_traced(
    sql: Sql, node: str, cell_ids: list[str], of_model: list[OldCell], backends: dict[str, str], now: datetime
) -> None:
    """Store one lineage. `backends` names the backend of each cell that the node has now."""
    lineage = _unused_lineage(sql, node)
    by_id = {old.cell.id: old for old in of_model}
    for cell_id in cell_ids:
        old = by_id[cell_id]
        _enter(sql, node, lineage, Placed(backends.get(cell_id, ""), old.cell), min(old.issued, default=now))
        if cell_id != cell_ids[-1] or not old.is_present:
            _leave(sql, node, lineage, cell_id)


def _old_cells(sql: Sql, node: str) -> list[OldCell]:
    """Return each cell that a node has, or has a record of."""
    present = {row.cell_id: Cell.FromString(row.cell) for row in cells.of_node(sql, node)}
    by_cell = defaultdict(list)
    columns = "sequence, cell_id, issued_ms, reason_code, status_reason"
    for row in sql(f"SELECT {columns} FROM records WHERE node = ? ORDER BY sequence", node):
        by_cell[row.cell_id].append(row)
    found = []
    for cell_id in sorted(present.keys() | by_cell.keys()):
        rows = by_cell[cell_id]
        cell = present[cell_id] if cell_id in present else _cell_of_record(sql, rows[0].sequence)
        if cell is None:
            continue
        reasons = {}  # by time: the records of all profiles end at once
        for row in rows:
            if row.reason_code in (CELL_CHANGED, NOT_OFFERED):
                ending = audit.ending_of(sql, node, row.sequence)
                reasons[ending.now if ending else moment(row.issued_ms)] = row.status_reason
        departures = [Departure(cell, at, reason) for at, reason in sorted(reasons.items())]
        issued = sorted(moment(row.issued_ms) for row in rows)
        found.append(OldCell(cell=cell, issued=issued, departures=departures, is_present=cell_id in present))
    return found


def _cell_of_record(sql: Sql, sequence: int) -> Cell | None:
    """Return a record's cell, or None if the record is damaged. That must not keep the store from opening."""
    [row] = sql("SELECT cell_id, record FROM records WHERE sequence = ?", sequence)
    try:
        cell = Record.FromString(row.record).cell
    except DecodeError:
        return None
    return cell if cell.id == row.cell_id else None
