"""Tokens, and those who have joined with them."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ctxcert.messages import label
from ctxcert.rpc.network import checked_name
from ctxcert.rpc.refusals import REMOVED
from ctxcert.text.times import format_moment, stamp
from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE, NODE_STATE_PAUSED, NODE_STATE_REMOVED, NodeState, Token
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, Status
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, JoinRequest, Role
from ctxcert_aggregator.store import changes, records, runs
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, insert, moment, ms, new_id, query, transaction, update

_ACTIONS = {NODE_STATE_ACTIVE: "node.resume", NODE_STATE_PAUSED: "node.pause", NODE_STATE_REMOVED: "node.remove"}


@dataclass(frozen=True)
class Member:
    name: str
    role: Role.ValueType
    enrolment: str  # new with every join, so that joining again ends all earlier identities


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


@transaction
def add_token(sql: Sql, secret: str, role: Role.ValueType, name: str, uses: int, expires: datetime, act: Act) -> Token:
    token = Token(id=new_id(), role=role, uses=uses, expires_at=stamp(expires))
    columns = {"role": role, "name": name, "uses_left": uses, "expires_ms": ms(expires)}
    insert(
        sql,
        "tokens",
        id=token.id,
        secret_digest=_digest(secret),
        created_ms=ms(act.now),
        created_by=act.actor,
        **columns,
    )
    detail = f"token {token.id}: role {label(Role, role)}, uses {uses}, until {format_moment(expires)}"
    note(sql, act, "token.create", name, detail)
    return token


@transaction
def revoke_token(sql: Sql, token_id: str, act: Act) -> Token:
    rows = sql("DELETE FROM tokens WHERE id = ? RETURNING role", token_id)
    if not rows:
        raise Refused(f"there is no token {token_id!r}; `ctxcert audit` shows the ids")
    note(sql, act, "token.revoke", detail=f"token {token_id}")
    return Token(id=token_id, role=rows[0].role, expires_at=stamp(act.now))


@transaction
def enrol(sql: Sql, request: JoinRequest, key_pin: str, expires: datetime, now: datetime) -> Member:
    token = _good_token(sql, request, now)
    name = token.name or request.name
    try:
        checked_name(name)
    except ValueError as error:
        raise Refused(f"{error}; pass --name") from None
    known = next(iter(sql("SELECT * FROM nodes WHERE name = ?", name)), None)
    in_good_standing = known and known.state != NODE_STATE_REMOVED and (known.identity_expires_ms or 0) > ms(now)
    if known and in_good_standing and (known.token_id, known.key_pin) == (token.id, key_pin):
        return Member(name, known.role, known.enrolment)  # the answer to its first try was lost
    if not sql("UPDATE tokens SET uses_left = uses_left - 1 WHERE id = ? AND uses_left > 0 RETURNING 1", token.id):
        raise Refused("the token has been used; make another with `ctxcert token create`")
    if known and token.created_ms < (known.removed_ms or 0):
        raise Refused(f"{name} was removed after this token was made; it needs a new token to join again")
    if known and known.role != token.role:
        raise Refused(f"the name {name} belongs to the role {label(Role, known.role)}; choose another")
    if in_good_standing and not token.name:
        raise Refused(
            f"{name} has joined already. If this is that host, use a token from `ctxcert token create --name {name}`; "
            "if not, pass --name"
        )
    if not known:
        insert(sql, "nodes", name=name, role=token.role, state=NODE_STATE_ACTIVE)
    member = Member(name, token.role, new_id())
    update(
        sql,
        "nodes",
        ("name", name),
        state=NODE_STATE_PAUSED if known and known.state == NODE_STATE_PAUSED else NODE_STATE_ACTIVE,
        enrolment=member.enrolment,
        token_id=token.id,
        key_pin=key_pin,
        identity_expires_ms=ms(expires),
        generation=0,
        generation_nonce="",
        copy_seen_ms=None,
        replica="",
    )
    changes.touch(sql, name)
    note(sql, Act(now, name), "node.join", name, f"role {label(Role, token.role)}, token {token.id}")
    return member


def _good_token(sql: Sql, request: JoinRequest, now: datetime) -> Any:
    tokens = sql("SELECT * FROM tokens WHERE secret_digest = ?", _digest(request.secret))
    if not tokens:
        raise Refused("the token is unknown or was revoked; make another with `ctxcert token create`")
    token = tokens[0]
    if token.expires_ms <= ms(now):
        when = format_moment(moment(token.expires_ms))
        raise Refused(f"the token expired at {when}; make another with `ctxcert token create`")
    if request.as_agent != (token.role == ROLE_AGENT):
        command = "agent join" if token.role == ROLE_AGENT else "login"
        raise Refused(f"the token is for the role {label(Role, token.role)}; use it with `ctxcert {command}`")
    return token


@query
def admit(sql: Sql, name: str, enrolment: str) -> Member:
    rows = sql("SELECT role, state, enrolment FROM nodes WHERE name = ?", name)
    if not rows:
        raise Refused(f"this aggregator does not know {name}; join again")
    if rows[0].state == NODE_STATE_REMOVED:
        raise Refused(f"{name} {REMOVED}; it needs a new token to join again")
    if rows[0].enrolment != enrolment:
        raise Refused(f"this identity of {name} was replaced by a later join")
    return Member(name, rows[0].role, enrolment)


@transaction
def note_renewal(sql: Sql, name: str, expires: datetime, now: datetime) -> None:
    update(sql, "nodes", ("name", name), identity_expires_ms=ms(expires))
    note(sql, Act(now, name), "identity.renew", name, f"until {format_moment(expires)}")


@transaction
def add_local_node(sql: Sql, name: str) -> None:
    """On a private socket there is no identity, and so no copy of one to tell from the original."""
    sql(
        "INSERT INTO nodes (name, role, state) VALUES (?, ?, ?)"
        " ON CONFLICT (name) DO UPDATE SET generation = 0, generation_nonce = ''",
        *(name, ROLE_AGENT, NODE_STATE_ACTIVE),
    )


@transaction
def greet(sql: Sql, hello: Hello, rival_connected: bool, now: datetime) -> str | None:
    """Why the agent is not welcome, if it is not. A higher generation is always welcome, as after a restore."""
    [node] = sql("SELECT * FROM nodes WHERE name = ?", hello.node)
    if node.hello and Hello.FromString(node.hello).process != hello.process and node.connected:
        rival_connected |= node.replica in sql.live_replicas() - {sql.replica}
    is_retry = (hello.generation, hello.generation_nonce) == (node.generation, node.generation_nonce)
    if rival_connected or not (hello.generation > node.generation or is_retry):
        if node.copy_seen_ms is None:
            note(sql, Act(now), "node.copy_refused", hello.node, "a second agent came with this node's identity")
        update(sql, "nodes", ("name", hello.node), copy_seen_ms=ms(now))
        return (
            f"another agent {'is connected' if rival_connected else 'has connected'} as {hello.node}. If this state "
            "directory is a copy of another, or was restored, run `ctxcert agent join` on this host"
        )
    update(
        sql,
        "nodes",
        ("name", hello.node),
        generation=hello.generation,
        generation_nonce=hello.generation_nonce,
        hello=hello.SerializeToString(),
        replica=sql.replica,
    )
    sql.announce(WORK)
    if node.hello and Hello.FromString(node.hello).machine != hello.machine:
        _disown(sql, hello.node, STATUS_STALE, "the node is now another machine", Act(now))
    runs.abandon(sql, hello.node, but=hello.spooled_run_id)
    return None


@transaction
def set_state(sql: Sql, name: str, state: NodeState.ValueType, act: Act) -> None:
    rows = sql("SELECT role, state FROM nodes WHERE name = ?", name)
    if not rows:
        raise Refused(f"there is no node {name!r}; `ctxcert nodes list` shows them")
    if state not in _ACTIONS:
        raise Refused("the state must be active, paused or removed")
    if rows[0].state == state:
        return
    if rows[0].state == NODE_STATE_REMOVED:
        raise Refused(f"{name} was removed; it needs a new token to join again")
    if state == NODE_STATE_PAUSED and rows[0].role != ROLE_AGENT:
        raise Refused(f"{name} is not an agent, so there is nothing to pause; remove it to end its access")
    update(sql, "nodes", ("name", name), state=state)
    note(sql, act, _ACTIONS[state], name)
    sql.announce(WORK)
    if state == NODE_STATE_REMOVED:
        _disown(sql, name, STATUS_REVOKED, "the node was removed", act)
        sql("DELETE FROM cells WHERE node = ?", name)
        sql("DELETE FROM tokens WHERE name = ? OR created_by = ?", name, name)
        update(sql, "nodes", ("name", name), removed_ms=ms(act.now), replica="")


def _disown(sql: Sql, name: str, status: Status.ValueType, reason: str, act: Act) -> None:
    """All that was measured under this name becomes history."""
    runs.abandon(sql, name)
    records.end(sql, status, reason, act, "node = ?", name)
    sql("DELETE FROM jobs WHERE node = ?", name)
    sql("UPDATE series SET withdrawn = 1 WHERE node = ?", name)
    changes.touch(sql, name)
