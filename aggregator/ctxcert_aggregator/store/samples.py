"""The `samples` table."""

from collections.abc import Iterator

from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.store.db.core import Sql


def add(sql: Sql, *samples: Sample) -> None:
    """Store one or more samples with one statement."""
    values: list[object] = []
    for sample in samples:
        values += [sample.run_id, sample.index, sample.SerializeToString()]
    rows = ", ".join(["(?, ?, ?)"] * len(samples))
    sql(f"INSERT INTO samples (run_id, position, sample) VALUES {rows}", *values)


def count(sql: Sql, run_id: str) -> int:
    [row] = sql("SELECT count(*) AS samples FROM samples WHERE run_id = ?", run_id)
    return int(row.samples)


def of_run(sql: Sql, run_id: str) -> Iterator[Sample]:
    rows = sql("SELECT sample FROM samples WHERE run_id = ?", run_id)
    return (Sample.FromString(row.sample) for row in rows)


def of_series(sql: Sql, series_id: str) -> list[Sample]:
    """Return a series' samples in the order taken, without those of void runs."""
    rows = sql(
        "SELECT sample FROM samples JOIN runs ON runs.id = run_id WHERE series_id = ? AND void = 0"
        " ORDER BY runs.position, samples.position",
        series_id,
    )
    return [Sample.FromString(row.sample) for row in rows]


def delete_of_series(sql: Sql, series_id: str) -> None:
    sql("DELETE FROM samples WHERE run_id IN (SELECT id FROM runs WHERE series_id = ?)", series_id)
