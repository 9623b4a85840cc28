"""The `profiles` table: the fleet's policy, and what a new one does to the records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.admin_service_pb2 import PolicyChange
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules import outcomes
from ctxcert_aggregator.rules.labels import applies, labels_text, profiles_for, without_labels
from ctxcert_aggregator.rules.staleness import PROFILE_CHANGED, Reason
from ctxcert_aggregator.store import (
    coverage,
    earlier_errors,
    jobs,
    keys,
    ladders,
    nodes,
    probe_scores,
    records,
    runs,
    samples,
    series,
    spots,
)
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, insert, ms, query, transaction
from ctxcert_aggregator.store.rows import OF_CELL, OF_PROFILE, JobRow, select


class _CellName(NamedTuple):
    node: str
    cell_id: str
    model: str


class ValidRecord(NamedTuple):
    """A valid record, with its series."""

    sequence: int
    node: str
    cell_id: str
    profile_name: str
    certified_context: int
    provisional_context: int
    record: bytes
    series_id: str
    workload: str
    withdrawn: int
    opened_ms: int


@dataclass(frozen=True)
class Affected:
    """One cell under one profile that is new, changed or dropped."""

    change: PolicyChange
    profile: Profile | None = None  # None when it is dropped
    basis: ValidRecord | None = None  # a record whose samples can be judged under the profile
    own: ValidRecord | None = None  # the cell's record under the profile's name


@dataclass(frozen=True)
class Successor:
    """A record that was judged from stored samples under a new profile, and is not yet issued."""

    new: records.NewRecord
    replaces: int | None  # the number of the record whose samples these are, if it has the profile's name
    fault: outcomes.TierFailure | None  # which speaks against the cell's records on older evidence
    is_leak: bool


profiles = query(coverage.in_force)


def _affected(sql: Sql, wanted: Sequence[Profile], now: datetime) -> list[Affected]:
    """Return what a policy of the `wanted` profiles would change."""
    current = coverage.in_force(sql)
    labels_by_node = coverage.labels_by_node(sql)
    found: list[Affected] = []
    for cell in select(sql, _CellName, "SELECT node, cell_id, model FROM cells ORDER BY node, model"):
        labels = labels_by_node.get(cell.node, {})
        found += _affected_on_cell(sql, cell, profiles_for(wanted, labels), profiles_for(current, labels), now)
    return found


affected = query(_affected)


def _affected_on_cell(
    sql: Sql, cell: _CellName, wanted: Sequence[Profile], current: Sequence[Profile], now: datetime
) -> Iterator[Affected]:
    valid = _valid_records(sql, cell, now)
    valid_by_name = {row.profile_name: row for row in valid}
    wanted_by_name = {profile.name: profile for profile in wanted}
    for name in dict.fromkeys([*valid_by_name, *wanted_by_name]):
        own = valid_by_name.get(name)
        profile = wanted_by_name.get(name)
        if profile is not None and _is_unchanged(profile, own, current):
            continue
        change = PolicyChange(
            node=cell.node, cell_id=cell.cell_id, model=cell.model, latency_tier=name, dropped=profile is None
        )
        if own:
            change.before_context = claim_of(own)
        if profile is None:
            yield Affected(change)
        else:
            yield Affected(change, profile, _find_basis(sql, valid, profile), own)


def _valid_records(sql: Sql, cell: _CellName, now: datetime) -> list[ValidRecord]:
    """Return a cell's valid records, those with the newest evidence first."""
    statement = (
        "SELECT records.*, workload, withdrawn, opened_ms FROM records JOIN series ON series.id = series_id"
        f" WHERE {records.VALID_AT} AND records.node = ? AND records.cell_id = ? ORDER BY opened_ms DESC"
    )
    return select(sql, ValidRecord, statement, ms(now), cell.node, cell.cell_id)


def _is_unchanged(profile: Profile, own: ValidRecord | None, current: Sequence[Profile]) -> bool:
    """Return whether a wanted profile changes nothing for a cell. `own` is the cell's record under that name."""
    if own is None:
        return profile in current
    return Record.FromString(own.record).profile == profile


def _find_basis(sql: Sql, valid: Sequence[ValidRecord], profile: Profile) -> ValidRecord | None:
    workload = series.workload_key(profile.workload)
    for row in valid:
        if row.workload == workload and not row.withdrawn and not _has_later_samples(sql, row):
            return row
    return None


def _has_later_samples(sql: Sql, row: ValidRecord) -> bool:
    """Return whether the workload has been run again since. Old samples must not hide later ones that may disagree."""
    where = f"{OF_CELL} AND workload = ? AND opened_ms > ? AND id IN (SELECT series_id FROM runs)"
    return bool(sql(f"SELECT 1 FROM series WHERE {where}", row.node, row.cell_id, row.workload, row.opened_ms))


@query
def evidence_for(sql: Sql, item: Affected, level: Level.ValueType, now: datetime) -> Evidence | None:
    """Return the stored evidence that can be judged under the item's new profile, if there is any."""
    if item.profile is None or item.basis is None or not runs.all_ended(sql, item.basis.series_id):
        return None
    cell = Record.FromString(item.basis.record).cell
    past = runs.of_series(sql, item.basis.series_id)
    rejudged = None
    if item.own and item.own.series_id == item.basis.series_id:
        rejudged = Record.FromString(item.own.record)
    return Evidence(
        cell=cell,
        profile=item.profile,
        level=level,
        runs=past,
        stored_runs=len(past),
        rejudged=rejudged,
        samples=samples.of_series(sql, item.basis.series_id),
        spots=spots.recent(sql, item.basis.node, item.basis.cell_id, now),
        earlier_errors=earlier_errors.outside_series(sql, item.basis.node, item.basis.cell_id, item.basis.series_id),
        pool=probe_scores.pool_for(sql, item.basis.series_id, cell, now),
    )


@transaction
def apply(
    sql: Sql,
    wanted: Sequence[Profile],
    level: Level.ValueType,
    act: Act,
    successors: Sequence[Successor] = (),
    secret: bytes = keys.NO_SECRET,
) -> None:
    """Make these the fleet's profiles.

    Affected records end, and their `successors` are issued in the same step. The other cells get a job that goes on
    from the same samples.
    """
    current = coverage.in_force(sql)
    items = _affected(sql, wanted, act.now)
    _replace_profiles(sql, current, wanted, act)
    for node, name in sorted(coverage.left_out(sql)):
        _leave_out(sql, node, name, act)
    by_replaced = {successor.replaces: successor for successor in successors}
    # All records end before any is issued, so that nothing is held against one that is about to end.
    job_ids = [_end_and_requeue(sql, item, level, act) for item in items]
    for item, job_id in zip(items, job_ids, strict=True):
        if item.own and item.own.sequence in by_replaced and (job := jobs.find(sql, job_id)):
            _issue(sql, job, by_replaced[item.own.sequence], secret, level, act.now)


def _issue(sql: Sql, job: JobRow, successor: Successor, secret: bytes, level: Level.ValueType, now: datetime) -> None:
    """Conclude a new job with the record that was judged for it. If its runs have changed since, the job stays."""
    if successor.fault:
        tier, why = successor.fault
        ladders.end_disproved(sql, job, tier, why, now, is_leak=successor.is_leak)
    retry = outcomes.deserves_retry(successor.new.record)
    ladders.conclude_job(sql, job, successor.new, secret=secret, fleet_level=level, retry=retry, now=now)


def follow_labels(sql: Sql, node: str, before: Mapping[str, str], after: Mapping[str, str], now: datetime) -> None:
    """Act on a change of a node's labels. The profiles that it gains get their jobs in the scheduler's next pass."""
    if dict(before) == dict(after):
        return
    note(sql, Act(now, node), "node.labels", node, f"{labels_text(after)}; before: {labels_text(before)}")
    for profile in coverage.in_force(sql):
        if not applies(profile, after):
            _leave_out(sql, node, profile.name, Act(now))
    nodes.mark_changed(sql, node)


def _leave_out(sql: Sql, node: str, profile_name: str, act: Act) -> None:
    """End a node's jobs and records under a profile that does not apply to it. Its samples stay."""
    jobs.delete_of_node_and_profile(sql, node, profile_name)
    reason = Reason("the node lacks the labels of its profile", PROFILE_CHANGED)
    records.end(sql, STATUS_STALE, reason, act, "node = ? AND profile_name = ?", node, profile_name)


def _replace_profiles(sql: Sql, current: list[Profile], wanted: Sequence[Profile], act: Act) -> None:
    still_measured = [without_labels(profile) for profile in wanted]
    for profile in current:
        if without_labels(profile) not in still_measured:
            jobs.delete_of_profile(sql, profile.name)
        if profile not in wanted:
            sql("DELETE FROM profiles WHERE name = ?", profile.name)
    for profile in wanted:
        if profile not in current:
            insert(sql, "profiles", name=profile.name, profile=profile.SerializeToString())
    if sorted(wanted, key=lambda profile: profile.name) != current:
        note(sql, act, "policy.apply", detail="; ".join(_on_one_line(profile) for profile in wanted))
        nodes.mark_all_changed(sql)


def _on_one_line(profile: Profile) -> str:
    return " ".join(str(profile).split())


def _end_and_requeue(sql: Sql, item: Affected, level: Level.ValueType, act: Act) -> str | None:
    """End an item's record. If it has samples to go on from, queue a job and return its id."""
    change = item.change
    why = "its profile was dropped" if change.dropped else "its profile changed"
    reason = Reason(why, PROFILE_CHANGED)
    records.end(sql, STATUS_STALE, reason, act, OF_PROFILE, change.node, change.cell_id, change.latency_tier)
    if item.profile is None or item.basis is None:
        return None
    cell = Record.FromString(item.basis.record).cell.SerializeToString()
    state = job_rules.rejudged(level, item.basis.series_id)
    return jobs.add(sql, change.node, change.cell_id, item.profile, state, act.now, cell=cell)
