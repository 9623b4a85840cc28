"""The `cells` table: what each node has now."""

from collections.abc import Iterable, Sequence

from ctxcert.answers.lifecycle import claim_of
from ctxcert.answers.unseen import NOT_SEEN, never_read
from ctxcert.v1.agent_service_pb2 import CellReport, Inventory
from ctxcert.v1.cell_pb2 import UnreadServer
from ctxcert.v1.certificate_pb2 import Certificate, Flag
from ctxcert_aggregator.rules.staleness import UNREADABLE, UNSEEN, Reason, model_name
from ctxcert_aggregator.store.db.core import Sql, insert
from ctxcert_aggregator.store.rows import CellRow, among, select


def of_node(sql: Sql, node: str) -> list[CellRow]:
    return select(sql, CellRow, "SELECT * FROM cells WHERE node = ?", node)


def add(sql: Sql, node: str, backend: str, report: CellReport) -> None:
    row = CellRow(
        node=node,
        cell_id=report.cell.id,
        backend=backend,
        model=model_name(report.cell),
        cell=report.cell.SerializeToString(),
        needs_window=int(report.needs_window),
    )
    insert(sql, "cells", **row._asdict())


def add_with_outage(sql: Sql, row: CellRow, outage: Reason) -> None:
    """Put back a cell that its node cannot report at the moment."""
    out_of_service = row._replace(outage=outage.sentence, outage_code=outage.code)
    insert(sql, "cells", **out_of_service._asdict())


def mark_unseen(sql: Sql, node: str) -> None:
    """Note that the node's agent has restarted. The host may have changed while it was down."""
    sql("UPDATE cells SET outage_code = ? WHERE node = ? AND outage_code <> ?", UNSEEN, node, UNREADABLE)


def unseen_ids(rows: Iterable[CellRow]) -> set[str]:
    return {row.cell_id for row in rows if row.outage_code == UNSEEN}


def all_unseen(sql: Sql, names: Sequence[str] = ()) -> set[tuple[str, str]]:
    """Return the node and the id of each cell that its agent has not seen since it started. No names means all."""
    rows = sql(f"SELECT node, cell_id FROM cells WHERE outage_code = ? AND {among('node', names)}", UNSEEN, *names)
    return {(row.node, row.cell_id) for row in rows}


def with_unseen_flags(sql: Sql, certificates: list[Certificate], names: Sequence[str]) -> list[Certificate]:
    """Flag each certificate that has a figure which readers do not get for now, and return them all."""
    unseen = all_unseen(sql, names)
    for certificate in certificates:
        if claim_of(certificate) and (certificate.node, certificate.cell_id) in unseen:
            certificate.flags.append(Flag(code=UNSEEN, sentence=f"Readers get no figure: {NOT_SEEN}."))
    return certificates


def unread_servers(rows: Iterable[CellRow], inventory: Inventory) -> list[UnreadServer]:
    """Return the servers in a node's inventory that may be serving, and for which none of its cells stands."""
    models_by_address: dict[str, set[str]] = {}
    for row in rows:
        models_by_address.setdefault(row.backend, set()).add(row.model)
    return never_read(inventory.backends, models_by_address)


def delete_of_node(sql: Sql, node: str) -> None:
    sql("DELETE FROM cells WHERE node = ?", node)
