"""The fleet's profiles, and asking for cells to be measured again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ctxcert.v1.admin_service_pb2 import PolicyChange, Recertification, RecertifyRequest
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.record.issue import JUDGE_VERSION
from ctxcert_aggregator.rules import queue
from ctxcert_aggregator.store import changes, jobs, ladders, records
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, insert, ms, query, transaction


@dataclass(frozen=True)
class Affected:
    change: PolicyChange
    profile: Profile | None = None  # None when it is dropped
    basis: Any = None  # the valid record whose samples can be judged under it, if there is one


def _profiles(sql: Sql) -> list[Profile]:
    return [Profile.FromString(row.profile) for row in sql("SELECT profile FROM profiles ORDER BY name")]


profiles = query(_profiles)


def _affected(sql: Sql, wanted: Sequence[Profile], now: datetime) -> list[Affected]:
    found, in_force = [], _profiles(sql)
    for cell in sql("SELECT node, cell_id, model FROM cells ORDER BY node, model"):
        rows = sql(
            "SELECT records.*, workload, withdrawn, opened_ms FROM records JOIN series ON series.id = series_id"
            f" WHERE {records.VALID} AND records.node = ? AND records.cell_id = ? AND expires_ms > ?"
            " ORDER BY opened_ms DESC",
            *(cell.node, cell.cell_id, ms(now)),
        )
        valid = {row.profile_name: row for row in rows}
        for name, profile in (dict.fromkeys(valid) | {profile.name: profile for profile in wanted}).items():
            own = valid.get(name)
            if profile and (_is_judged_under(own, profile) if own else profile in in_force):
                continue
            change = PolicyChange(**cell._asdict(), latency_tier=name, dropped=profile is None)
            if own:
                change.before_context = records.claim_of(own)
            workload = ladders.workload_key(profile.workload) if profile else None
            basis = next((row for row in rows if row.workload == workload and _is_newest_evidence(sql, row)), None)
            found.append(Affected(change, profile, basis))
    return found


def _is_newest_evidence(sql: Sql, row: Any) -> bool:
    """Old samples may not give a new record while later ones, which may say otherwise, are left out."""
    where = f"{records.OF_CELL} AND workload = ? AND opened_ms > ? AND id IN (SELECT series_id FROM runs)"
    later = sql(f"SELECT 1 FROM series WHERE {where}", row.node, row.cell_id, row.workload, row.opened_ms)
    return not row.withdrawn and not later


def _is_judged_under(row: Any, profile: Profile) -> bool:
    record = Record.FromString(row.record)
    return record.profile == profile and record.provenance.judge_version == JUDGE_VERSION


affected = query(_affected)


@query
def evidence_for(sql: Sql, item: Affected, level: Level.ValueType) -> Evidence | None:
    if not item.profile or not item.basis or not ladders.is_settled(sql, item.basis.series_id):
        return None
    cell = Record.FromString(item.basis.record).cell
    return Evidence(cell, item.profile, level, *ladders.read_series(sql, item.basis.series_id))


@transaction
def apply(sql: Sql, wanted: Sequence[Profile] | None, level: Level.ValueType, act: Act) -> None:
    """Records of other budgets go stale at once. Their jobs go on from the same samples, and may need no more.

    With None the profiles stay, and only the records of an earlier judge are affected.
    """
    wanted = _profiles(sql) if wanted is None else wanted
    items, in_force = _affected(sql, wanted, act.now), _profiles(sql)
    for profile in in_force:
        if profile not in wanted:
            sql("DELETE FROM jobs WHERE profile_name = ?", profile.name)
            sql("DELETE FROM profiles WHERE name = ?", profile.name)
    for profile in wanted:
        if profile not in in_force:
            insert(sql, "profiles", name=profile.name, profile=profile.SerializeToString())
    if sorted(wanted, key=lambda profile: profile.name) != in_force:
        note(sql, act, "policy.apply", detail="; ".join(" ".join(str(profile).split()) for profile in wanted))
        changes.touch_all(sql)
    for item in items:
        change, basis = item.change, item.basis
        key = (change.node, change.cell_id)
        reason = "its profile was dropped" if change.dropped else "its profile, or the way it is judged, changed"
        records.end(sql, STATUS_STALE, reason, act, records.OF_PROFILE, *key, change.latency_tier)
        if item.profile and basis:
            cell = Record.FromString(basis.record).cell.SerializeToString()
            resume = {"series_id": basis.series_id, "cell": cell, "unjudged": 1}
            jobs.add(sql, *key, item.profile, level, queue.STALE, act.now, **resume)


@transaction
def recertify(sql: Sql, request: RecertifyRequest, level: Level.ValueType, act: Act) -> list[Recertification]:
    chosen, in_force = [], _profiles(sql)
    for row in sql("SELECT node, cell_id, model, hello FROM cells JOIN nodes ON name = node ORDER BY node, model"):
        if not queue.selects(request.selector, row.node, Hello.FromString(row.hello).labels, row.model):
            continue
        chosen.append(Recertification(node=row.node, cell_id=row.cell_id, model=row.model))
        if estimate_ms := _last_took_ms(sql, row.node, row.cell_id):
            chosen[-1].estimate_s = estimate_ms / 1000
        if request.dry_run:
            continue
        for profile in in_force:
            first = jobs.first_level(sql, row.node, row.cell_id, profile.name, level, act.now)
            afresh = {"evidence_since_ms": ms(act.now), "ignores_windows": int(request.now)}
            jobs.add(sql, row.node, row.cell_id, profile, first, queue.REQUESTED, act.now, **afresh)
        note(sql, act, "cell.recertify", row.node, f"{row.model} ({row.cell_id}){', now' * request.now}")
    if not chosen:
        raise Refused("no cell matches; `ctxcert certs list` and `ctxcert nodes list` show what there is")
    sql.announce(WORK)
    return chosen


def _last_took_ms(sql: Sql, node: str, cell_id: str) -> int:
    """Profiles with one workload share their samples, so each series counts once."""
    rows = sql("SELECT node, series_id, measuring_ms FROM records WHERE cell_id = ? AND latest = 1", cell_id)
    source = node if any(row.node == node for row in rows) or not rows else rows[0].node
    series = {row.series_id: row.measuring_ms for row in sorted(rows) if row.node == source}
    return int(sum(series.values()))
