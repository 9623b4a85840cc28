"""The `cells` table: what each node has now."""

from ctxcert.v1.agent_service_pb2 import CellReport
from ctxcert_aggregator.rules.staleness import Reason, model_name
from ctxcert_aggregator.store.db.core import Sql, insert
from ctxcert_aggregator.store.rows import CellRow, select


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


def delete_of_node(sql: Sql, node: str) -> None:
    sql("DELETE FROM cells WHERE node = ?", node)
