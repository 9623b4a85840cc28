"""The `jobs` table. What happens to a job is decided in rules/jobs.py."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ctxcert.answers.lifecycle import status_at
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_VALID
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Level, Profile
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules.jobs import History, JobState
from ctxcert_aggregator.rules.labels import without_labels
from ctxcert_aggregator.store import borrowings, coverage, stays
from ctxcert_aggregator.store.db.core import Sql, insert, moment, moment_or_none, ms, new_id, transaction, update
from ctxcert_aggregator.store.rows import OF_CELL, OF_PROFILE, JobRow, select, select_one

# Each cell and profile that has no job, and no record that is good enough for now. The record is looked up by a
# subquery for each cell. With a join, PostgreSQL would also read the records of all the cells that are gone.
_DUE = """
    SELECT node, cell_id, model, name AS profile_name, profile FROM cells CROSS JOIN profiles
    WHERE NOT EXISTS (
        SELECT 1 FROM jobs
        WHERE jobs.node = cells.node AND jobs.cell_id = cells.cell_id AND jobs.profile_name = profiles.name
    ) AND NOT coalesce((
        SELECT status = ? AND renew_ms > ? AND level >= ? FROM records
        WHERE latest = 1
        AND records.node = cells.node AND records.cell_id = cells.cell_id AND records.profile_name = profiles.name
    ), FALSE)
"""


class _DueCell(NamedTuple):
    node: str
    cell_id: str
    model: str
    profile_name: str
    profile: bytes


def find(sql: Sql, job_id: str | None) -> JobRow | None:
    return select_one(sql, JobRow, "SELECT * FROM jobs WHERE id = ?", job_id)


def find_ours(sql: Sql, job_id: str) -> JobRow | None:
    """Return a job, unless it is gone or another replica answers for its node."""
    statement = "SELECT jobs.* FROM jobs JOIN nodes ON name = node WHERE id = ? AND replica = ?"
    return select_one(sql, JobRow, statement, job_id, sql.replica)


def state_of(job: JobRow) -> JobState:
    return JobState(
        cause=job.cause,
        level=job.level,
        series_id=job.series_id,
        evidence_since=moment(job.evidence_since_ms),
        unjudged=bool(job.unjudged),
        ignores_windows=bool(job.ignores_windows),
        not_before=moment(job.not_before_ms),
        retry_reason=job.setback,
        failures=job.failures,
        crashes=job.crashes,
        deferred_since=moment_or_none(job.deferred_since_ms),
    )


def _columns_of(state: JobState) -> dict[str, object]:
    return {
        "cause": state.cause,
        "level": state.level,
        "series_id": state.series_id,
        "evidence_since_ms": ms(state.evidence_since),
        "unjudged": int(state.unjudged),
        "ignores_windows": int(state.ignores_windows),
        "not_before_ms": ms(state.not_before),
        "setback": state.retry_reason,
        "failures": state.failures,
        "crashes": state.crashes,
        "deferred_since_ms": ms(state.deferred_since) if state.deferred_since else None,
    }


def add(
    sql: Sql, node: str, cell_id: str, profile: Profile, state: JobState, now: datetime, *, cell: bytes | None = None
) -> str:
    """Queue a job in place of any other for the same cell and profile, and return its id.

    A job that starts with a series also needs the `cell` that the series was measured on.
    A fleet's job that would replace a certificate is of level full, since a quick one could only lose it.
    """
    if state.cause != job_rules.ATTENDED and _has_certificate(sql, node, cell_id, profile.name, now):
        state = replace(state, level=LEVEL_FULL)
    sql(f"DELETE FROM jobs WHERE {OF_PROFILE}", node, cell_id, profile.name)
    job_id = new_id()
    insert(
        sql,
        "jobs",
        id=job_id,
        node=node,
        cell_id=cell_id,
        profile_name=profile.name,
        profile=without_labels(profile).SerializeToString(),
        cell=cell,
        queued_ms=ms(now),
        stored_runs=count_runs(sql, state.series_id) if state.series_id else 0,
        rejudges=int(state.series_id is not None),
        **_columns_of(state),
    )
    return job_id


def _has_certificate(sql: Sql, node: str, cell_id: str, profile_name: str, now: datetime) -> bool:
    where = f"latest = 1 AND {OF_PROFILE} AND status = ? AND expires_ms > ? AND certified_context > 0"
    return bool(sql(f"SELECT 1 FROM records WHERE {where}", node, cell_id, profile_name, STATUS_VALID, ms(now)))


def save(sql: Sql, job_id: str, state: JobState) -> None:
    update(sql, "jobs", ("id", job_id), **_columns_of(state))


def set_series(sql: Sql, job_id: str, series_id: str, cell: bytes, stored_runs: int = 0) -> None:
    """Give a job its series, and its own copy of the cell as it is now."""
    update(sql, "jobs", ("id", job_id), series_id=series_id, cell=cell, stored_runs=stored_runs, rejudges=0)


def count_runs(sql: Sql, series_id: str) -> int:
    [row] = sql("SELECT count(*) AS runs FROM runs WHERE series_id = ?", series_id)
    return int(row.runs)


def take_off_series(sql: Sql, series_id: str) -> None:
    """Have the jobs on a series choose another when they next run."""
    sql("UPDATE jobs SET series_id = NULL WHERE series_id = ?", series_id)


def bring_back(sql: Sql, now: datetime, ahead_of: datetime) -> bool:
    """End the waits that were set by a clock that was ahead, and return whether there were any.

    A job that has run or failed never waits for more than a day. Any other wait dates from when it was queued.
    """
    where = "queued_ms > ? OR (not_before_ms > ? AND (failures > 0 OR series_id IS NOT NULL))"
    statement = f"UPDATE jobs SET queued_ms = ?, not_before_ms = 0, ignores_windows = 0 WHERE {where} RETURNING id"
    return bool(sql(statement, ms(now), ms(ahead_of), ms(ahead_of + timedelta(days=1))))


def set_lacked_abilities(sql: Sql, job_id: str, lacked: Sequence[str]) -> None:
    """Have a job wait until its node's agent has these abilities."""
    update(sql, "jobs", ("id", job_id), lacked_abilities=" ".join(lacked))


def lacked_abilities(sql: Sql, node: str) -> dict[tuple[str, str], list[str]]:
    """Return the abilities that a node's runs were refused for, by cell id and profile name."""
    rows = sql("SELECT cell_id, profile_name, lacked_abilities FROM jobs WHERE node = ?", node)
    return {(row.cell_id, row.profile_name): row.lacked_abilities.split() for row in rows}


@transaction
def queue_due(sql: Sql, level: Level.ValueType, now: datetime) -> None:
    """Queue a job wherever a record is missing, has ended, is due for renewal or is below the fleet's level."""
    left_out = coverage.left_out(sql)
    for due in select(sql, _DueCell, _DUE, STATUS_VALID, ms(now), level):
        if (due.node, due.profile_name) in left_out:
            continue
        state = job_rules.due(_history(sql, due, now), level, now)
        profile = without_labels(Profile.FromString(due.profile))
        if state.level < level and borrowings.basis_for(sql, due.node, due.cell_id, profile, None, now):
            state = replace(state, level=level)  # an identical node has shown which tier to try
        add(sql, due.node, due.cell_id, profile, state, now)


def _history(sql: Sql, due: _DueCell, now: datetime) -> History:
    past = stays.past_of(due)
    is_valid = would_replace_valid_record(sql, due.node, due.cell_id, due.profile_name, now)
    has_records = is_valid or bool(sql(f"SELECT 1 FROM records WHERE {stays.OWN_PAST} LIMIT 1", *past))
    [recent] = sql(
        f"SELECT count(*) AS stale FROM records WHERE {stays.OWN_PAST} AND status = ? AND issued_ms > ?",
        *past,
        STATUS_STALE,
        ms(now - job_rules.DAMPING_PERIOD),
    )
    return History(has_valid_record=is_valid, model_has_records=has_records, stale_records=recent.stale)


def would_replace_valid_record(sql: Sql, node: str, cell_id: str, profile_name: str, now: datetime) -> bool:
    """Return whether a job for this cell and profile would replace a record that is still valid."""
    rows = sql(f"SELECT status, expires_ms FROM records WHERE latest = 1 AND {OF_PROFILE}", node, cell_id, profile_name)
    return any(status_at(row.status, moment(row.expires_ms), now) == STATUS_VALID for row in rows)


def delete(sql: Sql, job_id: str) -> None:
    sql("DELETE FROM jobs WHERE id = ?", job_id)


def delete_of_cell(sql: Sql, node: str, cell_id: str) -> None:
    sql(f"DELETE FROM jobs WHERE {OF_CELL}", node, cell_id)


def delete_waiting_renewal(sql: Sql, node: str, cell_id: str, profile_name: str) -> None:
    where = f"{OF_PROFILE} AND cause = ? AND series_id IS NULL"
    sql(f"DELETE FROM jobs WHERE {where}", node, cell_id, profile_name, job_rules.RENEWAL)


def delete_of_node(sql: Sql, node: str) -> None:
    sql("DELETE FROM jobs WHERE node = ?", node)


def delete_of_profile(sql: Sql, profile_name: str) -> None:
    sql("DELETE FROM jobs WHERE profile_name = ?", profile_name)


def delete_of_node_and_profile(sql: Sql, node: str, profile_name: str) -> None:
    sql("DELETE FROM jobs WHERE node = ? AND profile_name = ?", node, profile_name)


def delete_with_series_before(sql: Sql, opened_before: datetime) -> None:
    sql("DELETE FROM jobs WHERE series_id IN (SELECT id FROM series WHERE opened_ms < ?)", ms(opened_before))


def delete_all(sql: Sql) -> None:
    sql("DELETE FROM jobs")


@transaction
def drop_attended(sql: Sql) -> None:
    """Delete the jobs that an earlier `ctxcert certify` left. Their samples stay, for the next job on the cell."""
    sql("DELETE FROM jobs WHERE cause = ?", job_rules.ATTENDED)
