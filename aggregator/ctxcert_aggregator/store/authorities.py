"""The `authorities` table: the fleet's CAs, kept in the store so that all replicas take each step of a rotation."""

from datetime import datetime

from ctxcert.messages import label
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert_aggregator.rules.rotation import Rotation, StoredCa, after, steady
from ctxcert_aggregator.store import nodes
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import EVERY_NODE, Refused, Sql, insert, ms, query, transaction

_NAMES_SHOWN = 10


def find(sql: Sql) -> Rotation | None:
    """Return the fleet's CAs. A store has none until an aggregator has started on it."""
    rows = sql("SELECT * FROM authorities")
    if not rows:
        return None
    [row] = rows
    old = StoredCa(row.certificate, row.private)
    if row.phase == pb.CA_PHASE_STEADY:
        return steady(old)
    return Rotation(row.phase, old=old, new=StoredCa(row.next_certificate, row.next_private))


def _read(sql: Sql) -> Rotation:
    rotation = find(sql)
    assert rotation, "an aggregator calls `prepare` when it starts"
    return rotation


read = query(_read)


def _write(sql: Sql, rotation: Rotation) -> None:
    columns = {"certificate": rotation.old.pem, "private": rotation.old.encrypted_key}
    if rotation.phase != pb.CA_PHASE_STEADY:
        columns |= {"next_certificate": rotation.new.pem, "next_private": rotation.new.encrypted_key}
    sql("DELETE FROM authorities")
    insert(sql, "authorities", id=1, phase=rotation.phase, **columns)


@transaction
def prepare(sql: Sql, first: StoredCa) -> None:
    """Store the fleet's first CA, unless the store has a CA already."""
    if not find(sql):
        _write(sql, steady(first))


def _not_moved(sql: Sql, now: datetime) -> list[str]:
    """Return the members that still have an identity, from another CA than the one that the fleet moves to."""
    rotation = _read(sql)
    statement = "SELECT name, ca FROM nodes WHERE state <> ? AND identity_expires_ms > ? ORDER BY name"
    return [row.name for row in sql(statement, pb.NODE_STATE_REMOVED, ms(now)) if not rotation.has_moved(row.ca)]


not_moved = query(_not_moved)


@transaction
def take_step(sql: Sql, request: pb.RotateCaRequest, fresh: StoredCa, act: Act) -> None:
    """Take one step of a rotation. One that would lock members out is refused, unless it is forced."""
    before = _read(sql)
    rotation = after(before, request.step, fresh)
    if rotation is None:
        phase = label(pb.CaPhase, before.phase)
        raise Refused(f"the phase `{phase}` does not allow that step; `ctxcert certs rotate-ca` says what comes next")
    step = label(pb.CaStep, request.step)
    detail = f"{step}, to the phase {label(pb.CaPhase, rotation.phase)}"
    if request.step in (pb.CA_STEP_SWITCH, pb.CA_STEP_FINISH) and (left_behind := _not_moved(sql, act.now)):
        if not request.force:
            raise Refused(
                f"to {step} would leave members locked out: {_some_of(left_behind)}. Have each call the aggregator, "
                "after an upgrade if it runs ctxcert 0.2.0; or remove them; or pass --force and join them again"
            )
        detail += f"; locked out: {', '.join(left_behind)}"
    nodes.fill_in_ca(sql, before.old.name)
    _write(sql, rotation)
    note(sql, act, "ca.rotate", detail=detail)
    sql.announce(EVERY_NODE)


def _some_of(names: list[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{text} and {len(names) - _NAMES_SHOWN} more"
    return text
