"""Deleting the records that are older than `keep_records_days`, and that nothing needs."""

from datetime import datetime, timedelta

from ctxcert_aggregator.rules.retention import RecordSummary, needed_by_cell, speaks_against_cell
from ctxcert_aggregator.store import cells, records, series, stays
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, Store, ms, query, transaction
from ctxcert_aggregator.store.rows import Subject, select

_RECORDS_AT_ONCE = 200  # so that one transaction never holds up the agents for long
_SUMMARIES = """SELECT records.sequence, series_id, records.cell_id, records.profile_name, level,
    certified_context, provisional_context, issued_ms, renew_ms, latest, status, reason_code, confirmation
    FROM records LEFT JOIN borrowings USING (sequence) WHERE node = ? ORDER BY records.sequence DESC"""
# The old records of a node whose samples have been deleted, and that no other record rests on.
_OLD = """SELECT sequence FROM records WHERE node = ? AND issued_ms < ?
    AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.series_id = records.series_id)
    AND NOT EXISTS (
        SELECT 1 FROM borrowings WHERE confirmation = records.sequence AND borrowings.sequence <> records.sequence
    )"""


async def prune_records(store: Store, keep: timedelta, now: datetime) -> int:
    """Delete old records, one node at a time, and return how many."""
    deleted = 0
    for node in await _nodes(store):
        while await _read_unneeded(store, node, keep, now):
            deleted += await _delete_unneeded(store, node, keep, now)
    return deleted


@query
def _nodes(sql: Sql) -> list[str]:
    return [row.name for row in sql("SELECT name FROM nodes")]


def _unneeded(sql: Sql, node: str, keep: timedelta, now: datetime) -> list[RecordSummary]:
    """Return some of the records of a node that may be deleted, oldest first."""
    old = {row.sequence for row in sql(_OLD, node, ms(now - keep))}
    if not old:
        return []
    summaries = select(sql, RecordSummary, _SUMMARIES, node)
    old -= {record.sequence for record in summaries if speaks_against_cell(record)}
    old -= _needed_by_cells(sql, node, summaries, now)
    # A cell's latest record goes last, since each of its others names that one as its replacement.
    remaining = {(record.cell_id, record.profile_name) for record in summaries if not record.latest}
    old -= {each.sequence for each in summaries if each.latest and (each.cell_id, each.profile_name) in remaining}
    return [record for record in reversed(summaries) if record.sequence in old][:_RECORDS_AT_ONCE]


_read_unneeded = query(_unneeded)


def _needed_by_cells(sql: Sql, node: str, summaries: list[RecordSummary], now: datetime) -> set[int]:
    """Return the numbers of the records that the node's present cells need, each of its own past."""
    by_number = {record.sequence: record for record in summaries}
    profile_names = {record.profile_name for record in summaries}
    statement = f"SELECT sequence FROM records WHERE {stays.OWN_PAST} ORDER BY sequence DESC"
    needed = set()
    for cell in cells.of_node(sql, node):
        for name in profile_names:
            rows = sql(statement, *stays.past_of(Subject(node, cell.cell_id, cell.model, name)))
            needed |= needed_by_cell(cell.cell_id, [by_number[row.sequence] for row in rows], ms(now))
    return needed


@transaction
def _delete_unneeded(sql: Sql, node: str, keep: timedelta, now: datetime) -> int:
    unneeded = _unneeded(sql, node, keep, now)
    for record in unneeded:
        records.delete(sql, record.sequence)
        series.delete_if_unused(sql, record.series_id)
    if unneeded:
        note(sql, Act(now), "records.prune", node, f"{len(unneeded)} older than {keep.days} days")
    return len(unneeded)
