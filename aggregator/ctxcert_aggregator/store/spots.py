"""The `spots` table: for each confirmed cell, its recent spot checks and how they are going.

A cell's checks are one value that never holds more than the judge reads, so the table cannot grow with time.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import SpotCheckStatus
from ctxcert.v1.bundle_pb2 import SpotSamples
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.rules.spot_checks import OLDEST, still_recent
from ctxcert_aggregator.store.db.core import Sql, moment_or_none, ms
from ctxcert_aggregator.store.rows import OF_CELL, among

_LONGEST_REASON = 300


def start(sql: Sql, node: str, run: Run) -> None:
    """Have a cell checked with this run from now on. The checks that it has already are kept."""
    sql(
        "INSERT INTO spots (node, cell_id, run, samples) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (node, cell_id) DO UPDATE SET run = excluded.run",
        node,
        run.cell_id,
        run.SerializeToString(),
        b"",
    )


def recent(sql: Sql, node: str, cell_id: str, now: datetime) -> list[Sample]:
    """Return the checks of a cell that still count, oldest first."""
    rows = sql(f"SELECT samples FROM spots WHERE {OF_CELL}", node, cell_id)
    return still_recent(SpotSamples.FromString(rows[0].samples).samples, now) if rows else []


def add(sql: Sql, node: str, cell_id: str, sample: Sample, now: datetime) -> list[Sample]:
    """Add a check, drop those that it makes too old, and return the rest. Return none if the cell is not checked."""
    kept = still_recent([*recent(sql, node, cell_id, now), sample], now)
    updated = sql(
        "UPDATE spots SET samples = ?, kept = ?, taken_ms = ?, skipped_because = '', skipped_since_ms = NULL"
        f" WHERE {OF_CELL} RETURNING node",
        SpotSamples(samples=kept).SerializeToString(),
        len(kept),
        ms(now),
        node,
        cell_id,
    )
    return kept if updated else []


def note_skip(sql: Sql, node: str, cell_id: str, why: str, now: datetime) -> None:
    statement = "UPDATE spots SET skipped_because = ?, skipped_since_ms = coalesce(skipped_since_ms, ?)"
    sql(f"{statement} WHERE {OF_CELL}", why[:_LONGEST_REASON], ms(now), node, cell_id)


def statuses(sql: Sql, nodes: Sequence[str] = ()) -> dict[str, list[SpotCheckStatus]]:
    """Return how the checks of each cell that exists are going, by node. Any other node has an empty list."""
    by_node = defaultdict(list)
    for row in sql(
        "SELECT node, cell_id, model, kept, taken_ms, skipped_because, skipped_since_ms"
        f" FROM spots JOIN cells USING (node, cell_id) WHERE {among('node', nodes)} ORDER BY model, cell_id",
        *nodes,
    ):
        status = SpotCheckStatus(
            cell_id=row.cell_id,
            model=row.model,
            count=row.kept,
            last_taken_at=stamp(moment_or_none(row.taken_ms)),
            skipped_because=row.skipped_because,
            skipped_since=stamp(moment_or_none(row.skipped_since_ms)),
        )
        by_node[row.node].append(status)
    return by_node


def forget(sql: Sql, node: str, cell_id: str) -> None:
    """Delete a cell's checks. It goes on being checked."""
    sql(f"UPDATE spots SET samples = ?, kept = 0 WHERE {OF_CELL}", b"", node, cell_id)


def delete_of_node(sql: Sql, node: str) -> None:
    sql("DELETE FROM spots WHERE node = ?", node)


def delete_unused(sql: Sql, now: datetime) -> None:
    """Delete the checks that no longer count, and then the empty rows of cells that are gone."""
    sql("UPDATE spots SET samples = ?, kept = 0 WHERE kept > 0 AND taken_ms < ?", b"", ms(now - OLDEST))
    sql(
        "DELETE FROM spots WHERE kept = 0"
        " AND NOT EXISTS (SELECT 1 FROM cells WHERE cells.node = spots.node AND cells.cell_id = spots.cell_id)"
    )
