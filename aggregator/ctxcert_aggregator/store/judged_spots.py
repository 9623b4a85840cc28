"""The `judged_spots` table: the spot checks that each record was judged with, kept for its export."""

from collections.abc import Sequence

from ctxcert.v1.bundle_pb2 import SpotSamples
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.store.db.core import Sql, insert
from ctxcert_aggregator.store.rows import RECORDS_OF_SERIES


def add(sql: Sql, sequence: int, samples: Sequence[Sample]) -> None:
    if samples:
        insert(sql, "judged_spots", sequence=sequence, samples=SpotSamples(samples=samples).SerializeToString())


def of_record(sql: Sql, sequence: int) -> SpotSamples | None:
    """Return a record's checks, or None if it had none or they have been pruned."""
    rows = sql("SELECT samples FROM judged_spots WHERE sequence = ?", sequence)
    return SpotSamples.FromString(rows[0].samples) if rows else None


def delete_of_series(sql: Sql, series_id: str) -> None:
    """Delete the checks of the records that rest on a series."""
    sql(f"DELETE FROM judged_spots WHERE sequence IN ({RECORDS_OF_SERIES})", series_id)


def delete(sql: Sql, sequence: int) -> None:
    sql("DELETE FROM judged_spots WHERE sequence = ?", sequence)
