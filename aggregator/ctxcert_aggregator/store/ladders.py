"""One job's way up its ladder: its evidence, its next run, and its outcome.

The judge works between these transactions, so each one checks that the job is still there, and that no
other replica has taken over its node. Whatever invalidates a job's evidence deletes the job.
"""

import zlib
from datetime import datetime, timedelta

from ctxcert.abilities import abilities_of, missing, needed_for
from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Level, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.rules import experiments
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules.staleness import disproved, model_name
from ctxcert_aggregator.rules.upgrades import wait_for_agent
from ctxcert_aggregator.store import (
    borrowings,
    certificates,
    clocks,
    earlier_errors,
    jobs,
    keys,
    nodes,
    probe_scores,
    records,
    runs,
    samples,
    series,
    spots,
)
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Sql, Store, moment, ms, query, transaction
from ctxcert_aggregator.store.rows import OF_CELL, OF_PROFILE, JobRow

# Long enough to resume a job or try other budgets; short enough that the host is still as it was.
EVIDENCE_REUSE = timedelta(hours=24)
_SIDE_BY_SIDE = timedelta(hours=1)
# Both parameters are the tier.
_CLAIMS_TIER = "(certified_context >= ? OR provisional_context >= ?)"


async def evidence(store: Store, job_id: str, now: datetime) -> Evidence | None:
    """Return all that the judge needs for a job, or None if the job is gone.

    Only a new job takes the write lock, to get its series.
    """
    if found := await _read_evidence(store, job_id, now):
        return found
    await _give_series(store, job_id, now)
    return await _read_evidence(store, job_id, now)


@transaction
def _give_series(sql: Sql, job_id: str, now: datetime) -> None:
    job = jobs.find_ours(sql, job_id)
    if job and not job.series_id:
        _choose_series(sql, job, now)


@query
def _read_evidence(sql: Sql, job_id: str, now: datetime) -> Evidence | None:
    job = jobs.find_ours(sql, job_id)
    if not job or not job.series_id:
        return None
    cell = Cell.FromString(job.cell or b"")
    return Evidence(
        cell=cell,
        profile=Profile.FromString(job.profile),
        level=job.level,
        runs=runs.of_series(sql, job.series_id, job.id),
        samples=samples.of_series(sql, job.series_id),
        first_document=zlib.crc32(job.series_id.encode()) // 2,  # with room to count up within 32 bits
        spots=spots.recent(sql, job.node, job.cell_id, now),
        earlier_errors=earlier_errors.outside_series(sql, job.node, job.cell_id, job.series_id),
        stored_runs=job.stored_runs,
        rejudged=_rejudged_record(sql, job),
        basis=_basis(sql, job, now),
        pool=[] if job.cause == job_rules.ATTENDED else probe_scores.pool_for(sql, job.series_id, cell, now),
    )


def _basis(sql: Sql, job: JobRow, now: datetime) -> Basis | None:
    """Return the confirmation that the job's round may be held against. Whoever asks for a job wants it measured."""
    if job.cause in (job_rules.ATTENDED, job_rules.REQUESTED) or job.level != LEVEL_FULL:
        return None
    return borrowings.basis_for(sql, job.node, job.cell_id, Profile.FromString(job.profile), job.series_id, now)


def _rejudged_record(sql: Sql, job: JobRow) -> Record | None:
    """Return the record that a changed profile ended, if the job is to judge that record's samples again."""
    if not job.rejudges:
        return None
    statement = f"SELECT record FROM records WHERE latest = 1 AND {OF_PROFILE} AND series_id = ?"
    rows = sql(statement, job.node, job.cell_id, job.profile_name, job.series_id)
    return Record.FromString(rows[0].record) if rows else None


def _choose_series(sql: Sql, job: JobRow, now: datetime) -> None:
    """Give a job the newest series that it may go on with, or else a new one."""
    [row] = sql(f"SELECT cell FROM cells WHERE {OF_CELL}", job.node, job.cell_id)
    key = _series_key(job, row.cell)
    since = max(now - EVIDENCE_REUSE, moment(job.evidence_since_ms))
    series_id = series.find_newest(sql, key, since, now) or series.add(sql, key, now)
    # The jobs of a fleet's profiles are queued together and measure for each other. Theirs are no stored samples.
    side_by_side = series.find_newest(sql, key, max(moment(job.queued_ms), now - _SIDE_BY_SIDE), now) == series_id
    jobs.set_series(sql, job.id, series_id, row.cell, 0 if side_by_side else jobs.count_runs(sql, series_id))


def _series_key(job: JobRow, cell: bytes) -> series.SeriesKey:
    return series.SeriesKey(
        node=job.node,
        cell_id=job.cell_id,
        backend_instance=Cell.FromString(cell).backend_instance,
        workload=series.workload_key(Profile.FromString(job.profile).workload),
    )


@transaction
def start_afresh(sql: Sql, job_id: str, now: datetime, *, withdraw: bool) -> None:
    """Take a job off its stored samples, and into a new series with its own runs.

    With `withdraw`, those samples support no other job either, and the records that rest on them are due.
    """
    job = jobs.find_ours(sql, job_id)
    if not job or not job.series_id:
        return
    [row] = sql(f"SELECT cell FROM cells WHERE {OF_CELL}", job.node, job.cell_id)
    series_id = series.add(sql, _series_key(job, row.cell), now)
    runs.move_to_series(sql, job, series_id)
    jobs.set_series(sql, job.id, series_id, row.cell)
    if withdraw:
        series.withdraw(sql, "id = ?", job.series_id)
        jobs.take_off_series(sql, job.series_id)
        records.renew_now(sql, now, "series_id = ?", job.series_id)
    sql.announce(WORK)


@transaction
def lease(sql: Sql, job_id: str, planned: Run, max_runs: int, now: datetime) -> Run | None:
    """Open the planned run and return it.

    Return None if the job is gone, its node has a run, the fleet is at its cap, or the agent cannot do the run.
    """
    job = jobs.find_ours(sql, job_id)
    open_runs = sql("SELECT node, lease_ends_ms FROM runs WHERE ending IS NULL")
    if not job or not job.series_id or any(run.node == job.node for run in open_runs):
        return None
    if clocks.may_have_jumped(sql, job.node, now):
        return None
    leased = [run for run in open_runs if run.lease_ends_ms > ms(now)]
    if len(leased) >= max_runs:
        return None
    if lacked := missing(needed_for(planned), abilities_of(nodes.last_hello(sql, job.node))):
        # From now on the plan leaves this job out, so it is not offered again in every pass.
        jobs.set_lacked_abilities(sql, job.id, lacked)
        nodes.mark_changed(sql, job.node)
        return None
    return runs.add(sql, job, planned, now)


@transaction
def continue_job(sql: Sql, job_id: str, failure: tuple[int, str] | None, not_before: datetime, now: datetime) -> None:
    """Note that a job needs more samples.

    `failure` is the lowest tier that has failed so far, and why. A record that claims that tier ends at once.
    """
    job = jobs.find_ours(sql, job_id)
    if not job:
        return
    jobs.save(sql, job.id, job_rules.continued(jobs.state_of(job), not_before))
    sql.announce(WORK)
    if failure:
        tier, why = failure
        where = f"{OF_PROFILE} AND {_CLAIMS_TIER}"
        if job.cause == job_rules.ATTENDED:
            where += " AND certified_context = 0"  # the job may have other budgets, so rules/experiments.py decides
        values = (job.node, job.cell_id, job.profile_name, tier, tier)
        records.end(sql, STATUS_STALE, disproved(why), Act(now), where, *values)


@transaction
def disprove_others(sql: Sql, job_id: str, tier: int, why: str, now: datetime, *, is_leak: bool = False) -> None:
    """End the cell's records that claim this tier on older evidence, and have them measured afresh.

    A fault with several users says nothing against the records for fewer. A leak spares only those for one.
    """
    if job := jobs.find_ours(sql, job_id):
        end_disproved(sql, job, tier, why, now, is_leak=is_leak)


def end_disproved(sql: Sql, job: JobRow, tier: int, why: str, now: datetime, *, is_leak: bool) -> None:
    """Do what `disprove_others` does, within a transaction."""
    older_series = f"SELECT id FROM series WHERE {OF_CELL} AND opened_ms < (SELECT opened_ms FROM series WHERE id = ?)"
    where = f"{OF_CELL} AND {_CLAIMS_TIER} AND series_id IN ({older_series})"
    values: tuple[object, ...] = (job.node, job.cell_id, tier, tier, job.node, job.cell_id, job.series_id)
    users = series.users_by_series(sql, job.node, job.cell_id)
    least_affected = 2 if is_leak else users.get(job.series_id or "", 1)
    if fewer := [other for other, number in users.items() if number < least_affected]:
        where += f" AND series_id NOT IN ({', '.join('?' for _ in fewer)})"
        values += tuple(fewer)
    series.withdraw(sql, f"id IN (SELECT series_id FROM records WHERE {records.NOT_ENDED} AND {where})", *values)
    records.end(sql, STATUS_STALE, disproved(why), Act(now), where, *values)


@transaction
def retry_later(sql: Sql, job_id: str, why: str, now: datetime) -> None:
    """Count a failed attempt, and have the job back off."""
    if job := jobs.find_ours(sql, job_id):
        jobs.save(sql, job.id, job_rules.after_failure(jobs.state_of(job), why, now))
        _end_attempt(sql, job.id)


def _end_attempt(sql: Sql, job_id: str) -> None:
    runs.detach_all(sql, job_id)
    sql.announce(WORK)


@transaction
def conclude(
    sql: Sql,
    job_id: str,
    new: records.NewRecord,
    *,
    secret: bytes,
    fleet_level: Level.ValueType,
    retry: bool,
    now: datetime,
) -> bytes | None:
    """Issue a job's record and return its bytes.

    Return None if the job or its evidence has changed meanwhile, or if the cell keeps the certificate that it has.
    """
    job = jobs.find_ours(sql, job_id)
    if not job:
        return None
    return conclude_job(sql, job, new, secret=secret, fleet_level=fleet_level, retry=retry, now=now)


def conclude_job(
    sql: Sql,
    job: JobRow,
    new: records.NewRecord,
    *,
    secret: bytes,
    fleet_level: Level.ValueType,
    retry: bool,
    now: datetime,
) -> bytes | None:
    """Do what `conclude` does, within a transaction."""
    if not job.series_id or not runs.all_ended(sql, job.series_id):
        return None
    judged_runs = set(new.record.provenance.run_ids)
    if set(runs.ids_of_series(sql, job.series_id)) != judged_runs or job.level != new.record.level:
        return None  # the node went to another replica and came back while this was being judged
    if _keeps_certificate(sql, job, new.record, now):
        return None
    if borrowings.borrows_confirmation(new.record) and _basis(sql, job, now) != new.lent.basis:
        return None  # what it borrowed has been revoked or replaced
    beside = _certificate_that_stays(sql, job, new.record, now)
    data = records.add(sql, new, job.series_id, keys.signer(sql, secret), now, beside=beside)
    if new.spot_check:
        spots.start(sql, job.node, new.spot_check)
    retry_reason = new.record.summary if retry else None
    state = job_rules.after_record(jobs.state_of(job), fleet_level, retry_reason, now)
    if state is None:
        jobs.delete(sql, job.id)
        return data
    jobs.save(sql, job.id, state)
    if retry:
        _end_attempt(sql, job.id)
    return data


def _certificate_that_stays(sql: Sql, job: JobRow, new: Record, now: datetime) -> int | None:
    """Return the number of the cell's certificate, if the new record is only an experiment beside it."""
    if job.cause != job_rules.ATTENDED:
        return None
    for certificate in certificates.in_force(sql, job.node, model_name(new.cell), job.profile_name, now):
        if certificate.cell.id == job.cell_id and not experiments.takes_the_place_of(certificate, new):
            return certificate.sequence
    return None


def _keeps_certificate(sql: Sql, job: JobRow, new: Record, now: datetime) -> bool:
    """Postpone a job whose old agent could only trade a certificate for a provisional record. Return whether it is."""
    where = f"{records.VALID_AT} AND {OF_PROFILE}"
    rows = sql(f"SELECT record FROM records WHERE {where}", ms(now), job.node, job.cell_id, job.profile_name)
    if not rows or job.cause == job_rules.ATTENDED:
        return False
    wait = wait_for_agent(Record.FromString(rows[0].record), new, now)
    if wait is None:
        return False
    state = job_rules.postponed(jobs.state_of(job), wait.until, wait.reason)
    jobs.add(sql, job.node, job.cell_id, Profile.FromString(job.profile), state, now)
    note(sql, Act(now), "certificate.keep", job.node, wait.reason)
    return True
