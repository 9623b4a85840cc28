"""How long the cells took to measure, by their latest records."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ctxcert_aggregator.store.db.core import Sql
from ctxcert_aggregator.store.rows import OF_CELL, among

# A subquery finds each record, so that those of the cells that are gone are never read.
_LATEST = """SELECT node, cell_id, series_id, measuring_ms FROM records WHERE sequence IN (
    SELECT (
        SELECT sequence FROM records
        WHERE latest = 1 AND records.node = cells.node AND records.cell_id = cells.cell_id AND profile_name = name
    ) FROM cells CROSS JOIN profiles WHERE {}
)"""


def last_took_ms(sql: Sql, nodes: Sequence[str] = ()) -> dict[tuple[str, str], int]:
    """Return the time of each cell of these nodes, or else of all, by node and cell id.

    A cell that its own node has not measured gets the time of another node's, or else 0.
    """
    own = defaultdict(list)
    for row in sql(_LATEST.format(among("node", nodes)), *nodes):
        own[row.node, row.cell_id].append(row)
    on_any_node = functools.cache(functools.partial(_on_any_node, sql))
    took_ms = {}
    for row in sql(f"SELECT node, cell_id FROM cells WHERE {among('node', nodes)}", *nodes):
        cell = (row.node, row.cell_id)
        took_ms[cell] = _total_ms(own[cell]) if cell in own else on_any_node(row.cell_id)
    return took_ms


def _on_any_node(sql: Sql, cell_id: str) -> int:
    found = sql("SELECT node FROM records WHERE latest = 1 AND cell_id = ? ORDER BY series_id LIMIT 1", cell_id)
    if not found:
        return 0
    statement = f"SELECT series_id, measuring_ms FROM records WHERE latest = 1 AND {OF_CELL}"
    return _total_ms(sql(statement, found[0].node, cell_id))


def _total_ms(records: Iterable[Any]) -> int:
    """Add up the times of a cell's records. Profiles with one workload share their samples, so a series counts once."""
    by_series: dict[str, int] = {}
    for row in records:
        by_series[row.series_id] = max(row.measuring_ms, by_series.get(row.series_id, 0))
    return sum(by_series.values())
