"""Reading what a cell's other series hold against it."""

from collections.abc import Sequence
from typing import Any

from ctxcert.v1.record_pb2 import EarlierErrors
from ctxcert.v1.run_pb2 import STAGE_EXTRA
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.samples.earlier_errors import summarise
from ctxcert_aggregator.judge.samples.incidents import ends_its_run
from ctxcert_aggregator.store import runs, samples, series
from ctxcert_aggregator.store.db.core import Sql

_LAST_SAMPLE_OF_EACH_RUN = """
    SELECT series_id, (
        SELECT sample FROM samples WHERE run_id = runs.id ORDER BY samples.position DESC LIMIT 1
    ) AS sample
    FROM series JOIN runs ON series_id = series.id
    WHERE series.node = ? AND cell_id = ? AND series.id <> ? AND void = 0
    ORDER BY leased_ms
"""


def outside_series(sql: Sql, node: str, cell_id: str, series_id: str) -> list[EarlierErrors]:
    """Return a cell's errors in all its series but one: of any workload and any life of the backend, even withdrawn.

    Errors with more users say nothing against fewer, and clean turns with fewer users outweigh none with more.
    """
    rows = sql(_LAST_SAMPLE_OF_EACH_RUN, node, cell_id, series_id)
    if not any(map(_ended_badly, rows)):
        return []
    users = series.users_by_series(sql, node, cell_id)
    errors = []
    for number in sorted(set(users.values())):
        if number <= users.get(series_id, 1):
            errors += _errors_in(sql, [run for run in rows if users[run.series_id] == number])
    return errors


def _ended_badly(run: Any) -> bool:
    return bool(run.sample) and ends_its_run(Sample.FromString(run.sample))


def _errors_in(sql: Sql, rows: Sequence[Any]) -> list[EarlierErrors]:
    """This is called for every judging, so whole series are read only from the first run that ended badly."""
    for first, run in enumerate(rows):
        if _ended_badly(run):
            series_ids = dict.fromkeys(later.series_id for later in rows[first:])
            return summarise([_judged_samples(sql, each) for each in series_ids])
    return []


def _judged_samples(sql: Sql, series_id: str) -> list[Sample]:
    """Return a series' samples without those of its extra runs, which count neither for a cell nor against it."""
    extra = {past.run.id for past in runs.of_series(sql, series_id) if past.run.stage == STAGE_EXTRA}
    return [sample for sample in samples.of_series(sql, series_id) if sample.run_id not in extra]
