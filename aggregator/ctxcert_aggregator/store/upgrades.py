"""What an upgrade does to the stored records: of the aggregator to a new judge, or of an agent to a new method.

A series is old until today's judge has reviewed it. Every step may be repeated, by any replica.
"""

import asyncio
from datetime import datetime
from typing import NamedTuple

from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import PastRun
from ctxcert_aggregator.judge.version import JUDGE_VERSION
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules.staleness import Reason
from ctxcert_aggregator.store import jobs, records, runs, samples, series, stays
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import WORK, Sql, Store, moment, ms, query, transaction
from ctxcert_aggregator.store.rows import OF_PROFILE, JobRow, select

_IS_OLD = f"reviewed_by < {JUDGE_VERSION}"
_OF_OLD_SERIES = f"series_id IN (SELECT id FROM series WHERE {_IS_OLD})"


class _OldSeries(NamedTuple):
    records: list[Record]  # the valid ones that rest on it
    samples: list[Sample]
    runs: list[PastRun]


@transaction
def take_over(sql: Sql, now: datetime) -> None:
    """Have an earlier judge's records measured afresh. They stay valid, unless their own figures contradict them."""
    stays.trace_old(sql, now)
    if not sql(f"SELECT 1 FROM series WHERE {_IS_OLD} LIMIT 1"):
        return
    from ctxcert_aggregator.judge import contradictions  # only once, and not for every `pick`

    for record in _valid_records(sql, now, _OF_OLD_SERIES):
        if why := contradictions.in_figures(record):
            _end_contradicted(sql, record, why, now)
    series.withdraw(sql, _IS_OLD)
    _start_again(sql, now, _OF_OLD_SERIES)
    _measure_again(sql, now, _OF_OLD_SERIES)
    in_use = f"SELECT series_id FROM records WHERE {records.VALID_AT}"
    series.mark_reviewed(sql, f"{_IS_OLD} AND id NOT IN ({in_use})", ms(now))


async def review(store: Store, now: datetime) -> dict[str, Exception]:
    """End each of an earlier judge's records whose samples fail a gate of today's. It follows `take_over`.

    Each series has transactions of its own, so that a fleet is served meanwhile and a restart goes on where it was.
    Return the errors of the series that could not be judged, by id. Their records stay until they are replaced.
    """
    errors = {}
    for series_id in await _old_series_ids(store):
        old = await _read_old_series(store, series_id, now)
        if old is None:
            continue
        try:
            contradicted = await asyncio.to_thread(_contradicted, old)
        except Exception as error:  # one node's evidence must never stop the fleet
            errors[series_id] = error
        else:
            await _note_review(store, series_id, contradicted, now)
    return errors


@query
def _old_series_ids(sql: Sql) -> list[str]:
    return [row.id for row in sql(f"SELECT id FROM series WHERE {_IS_OLD} ORDER BY opened_ms")]


@query
def _read_old_series(sql: Sql, series_id: str, now: datetime) -> _OldSeries | None:
    """Return what there is to review in a series, or None if another replica has reviewed it."""
    rows = sql(f"SELECT node FROM series WHERE id = ? AND {_IS_OLD}", series_id)
    if not rows:
        return None
    return _OldSeries(
        records=_valid_records(sql, now, "node = ? AND series_id = ?", rows[0].node, series_id),
        samples=samples.of_series(sql, series_id),
        runs=runs.of_series(sql, series_id),
    )


def _contradicted(old: _OldSeries) -> list[tuple[Record, str]]:
    """Return the records that the series contradicts, each with the reason. Samples taken after a record count too."""
    from ctxcert_aggregator.judge import contradictions  # only once, and not for every `pick`

    found = []
    for record in old.records:
        if why := contradictions.in_samples(record, old.samples, old.runs):
            found.append((record, why))
    return found


@transaction
def _note_review(sql: Sql, series_id: str, contradicted: list[tuple[Record, str]], now: datetime) -> None:
    for record, why in contradicted:
        _end_contradicted(sql, record, why, now)
    series.mark_reviewed(sql, "id = ?", series_id)


def _valid_records(sql: Sql, now: datetime, where: str, *values: object) -> list[Record]:
    rows = sql(f"SELECT record FROM records WHERE {records.VALID_AT} AND {where}", ms(now), *values)
    return [Record.FromString(row.record) for row in rows]


def _end_contradicted(sql: Sql, record: Record, why: str, now: datetime) -> None:
    """End a record. A renewal that has not begun gives way to the more urgent job of a stale record."""
    reason = Reason(f"its own evidence contradicts it: {why}")
    records.end(sql, STATUS_STALE, reason, Act(now), "sequence = ?", record.sequence)
    jobs.delete_waiting_renewal(sql, record.node, record.cell.id, record.latency_tier)


def note_method(sql: Sql, previous: Hello, hello: Hello, now: datetime) -> None:
    """Keep apart the samples of an agent whose method has changed. After an upgrade, measure its cells again."""
    if hello.method == previous.method:
        return
    series.withdraw(sql, "node = ?", hello.node)
    _start_again(sql, now, "node = ?", hello.node)
    if hello.method > previous.method:
        _measure_again(sql, now, "node = ?", hello.node)


def _start_again(sql: Sql, now: datetime, where: str, *values: object) -> None:
    """Replace the jobs that match with ones that have no samples yet. They keep their place in the queue."""
    for job in select(sql, JobRow, f"SELECT * FROM jobs WHERE {where}", *values):
        state = job_rules.started_again(jobs.state_of(job), now)
        jobs.add(sql, job.node, job.cell_id, Profile.FromString(job.profile), state, moment(job.queued_ms))


def _measure_again(sql: Sql, now: datetime, where: str, *values: object) -> None:
    """Make the records that match due. One of level full gets its job here, since the fleet's level may be lower."""
    records.renew_now(sql, now, where, *values)
    of_level_full = sql(
        "SELECT node, cell_id, profile_name, profile FROM records JOIN cells USING (node, cell_id)"
        f" JOIN profiles ON name = profile_name WHERE {records.VALID_AT} AND level = ? AND {where}",
        ms(now),
        LEVEL_FULL,
        *values,
    )
    for row in of_level_full:
        if not sql(f"SELECT 1 FROM jobs WHERE {OF_PROFILE}", row.node, row.cell_id, row.profile_name):
            jobs.add(sql, row.node, row.cell_id, Profile.FromString(row.profile), job_rules.after_upgrade(now), now)
    sql.announce(WORK)
