"""Membership of the fleet: joining, being let in, and being paused or removed."""

from dataclasses import dataclass
from datetime import datetime

from ctxcert.messages import label
from ctxcert.rpc.addresses import checked_name
from ctxcert.rpc.refusals import REMOVED
from ctxcert.text.times import format_moment
from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE, NODE_STATE_PAUSED, NODE_STATE_REMOVED, NodeState
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, Status
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, JoinRequest, Role
from ctxcert_aggregator.rules.staleness import Reason
from ctxcert_aggregator.store import authorities, cells, jobs, nodes, records, runs, series, spots, tokens
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, Store, moment, ms, new_id, query, transaction
from ctxcert_aggregator.store.rows import NodeRow, TokenRow

_ACTIONS = {NODE_STATE_ACTIVE: "node.resume", NODE_STATE_PAUSED: "node.pause", NODE_STATE_REMOVED: "node.remove"}


class NodeRemoved(Refused):
    """The caller was removed from the fleet. Its agent must stop serving the node's certificates."""


class CaReplaced(Refused):
    """The caller's identity is from a CA that the fleet no longer accepts."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the identity of {name} is from a CA that the fleet has replaced; join again")


@dataclass(frozen=True)
class Member:
    name: str
    role: Role.ValueType
    enrolment: str  # new with every join, so that joining again ends all earlier identities


@transaction
def enrol(sql: Sql, request: JoinRequest, key_pin: str, ca: str, expires: datetime, now: datetime) -> Member:
    """Spend a token and make the caller a member. Repeating a join whose answer was lost gives the same member."""
    token = _usable_token(sql, request, now)
    name = token.name or request.name
    try:
        checked_name(name)
    except ValueError as error:
        raise Refused(f"{error}; pass --name") from None
    known = nodes.find(sql, name)
    if known and _has_identity(known, now) and known.token_id == token.id and known.key_pin == key_pin:
        nodes.set_ca(sql, name, ca)
        return Member(name, known.role, known.enrolment)
    if not tokens.spend(sql, token.id):
        raise Refused("the token has been used; make another with `ctxcert token create`")
    state = NODE_STATE_ACTIVE
    if known:
        _check_may_join_again(known, token, now)
        if known.state == NODE_STATE_PAUSED:
            state = NODE_STATE_PAUSED
    else:
        nodes.add(sql, name, token.role)
    enrolment = new_id()
    nodes.set_enrolment(
        sql, name, enrolment=enrolment, state=state, token_id=token.id, key_pin=key_pin, expires=expires
    )
    nodes.set_ca(sql, name, ca)
    nodes.mark_changed(sql, name)
    note(sql, Act(now, name), "node.join", name, f"role {label(Role, token.role)}, token {token.id}")
    return Member(name, token.role, enrolment)


def _usable_token(sql: Sql, request: JoinRequest, now: datetime) -> TokenRow:
    token = tokens.find(sql, request.secret)
    if token is None:
        raise Refused("the token is unknown or was revoked; make another with `ctxcert token create`")
    if token.expires_ms <= ms(now):
        when = format_moment(moment(token.expires_ms))
        raise Refused(f"the token expired at {when}; make another with `ctxcert token create`")
    if token.created_ms > ms(now + tokens.MOST_AHEAD):
        raise Refused("the token is dated in the future; check the aggregator's clock, or make another token")
    is_for_agents = token.role == ROLE_AGENT
    if request.as_agent != is_for_agents:
        command = "agent join" if is_for_agents else "login"
        raise Refused(f"the token is for the role {label(Role, token.role)}; use it with `ctxcert {command}`")
    return token


def _has_identity(node: NodeRow, now: datetime) -> bool:
    """Return whether a node holds an identity that still works."""
    return node.state != NODE_STATE_REMOVED and (node.identity_expires_ms or 0) > ms(now)


def _check_may_join_again(node: NodeRow, token: TokenRow, now: datetime) -> None:
    name = node.name
    if token.created_ms < (node.removed_ms or 0):
        raise Refused(f"{name} was removed after this token was made; it needs a new token to join again")
    if node.role != token.role:
        raise Refused(f"the name {name} belongs to the role {label(Role, node.role)}; choose another")
    if _has_identity(node, now) and not token.name:
        raise Refused(
            f"{name} has joined already. If this is that host, use a token from `ctxcert token create --name {name}`; "
            "if not, pass --name"
        )


@query
def admit(sql: Sql, name: str, enrolment: str, ca: str) -> Member:
    """Return the member that an identity from this CA belongs to, or refuse the identity."""
    rows = sql("SELECT role, state, enrolment FROM nodes WHERE name = ?", name)
    if not rows:
        raise Refused(f"this aggregator does not know {name}; join again")
    [node] = rows
    if node.state == NODE_STATE_REMOVED:
        raise NodeRemoved(f"{name} {REMOVED}; it needs a new token to join again")
    if node.enrolment != enrolment:
        raise Refused(f"this identity of {name} was replaced by a later join")
    rotation = authorities.find(sql)
    if rotation and not rotation.accepts(ca):  # TLS checks this only at the handshake
        raise CaReplaced(name)
    return Member(name, node.role, enrolment)


async def note_ca(store: Store, name: str, ca: str) -> None:
    """Note the CA of a member's identity. That seldom changes, so the write lock is taken only if it has."""
    if await _noted_ca(store, name) != ca:
        await store.transact(lambda sql: nodes.set_ca(sql, name, ca))


@query
def _noted_ca(sql: Sql, name: str) -> str:
    [row] = sql("SELECT ca FROM nodes WHERE name = ?", name)
    return str(row.ca)


@transaction
def note_renewal(sql: Sql, name: str, expires: datetime, now: datetime) -> None:
    nodes.set_identity_expiry(sql, name, expires)
    note(sql, Act(now, name), "identity.renew", name, f"until {format_moment(expires)}")


@transaction
def set_state(sql: Sql, name: str, state: NodeState.ValueType, act: Act) -> None:
    """Pause, resume or remove a node. Removal also revokes its records and its tokens."""
    node = nodes.find(sql, name)
    if node is None:
        raise Refused(f"there is no node {name!r}; `ctxcert nodes list` shows them")
    if state not in _ACTIONS:
        raise Refused("the state must be active, paused or removed")
    if node.state == state:
        return
    if node.state == NODE_STATE_REMOVED:
        raise Refused(f"{name} was removed; it needs a new token to join again")
    if state == NODE_STATE_PAUSED and node.role != ROLE_AGENT:
        raise Refused(f"{name} is not an agent, so there is nothing to pause; remove it to end its access")
    nodes.set_state(sql, name, state)
    note(sql, act, _ACTIONS[state], name)
    sql.announce(WORK)
    if state == NODE_STATE_REMOVED:
        end_all_work(sql, name, STATUS_REVOKED, "the node was removed", act)
        records.end_borrowers(sql, name, act)
        cells.delete_of_node(sql, name)
        tokens.delete_of_member(sql, name)
        nodes.note_removal(sql, name, act.now)


def end_all_work(sql: Sql, name: str, status: Status.ValueType, why: str, act: Act) -> None:
    """End a node's run, records and jobs, and withdraw all that was measured under its name."""
    runs.abandon(sql, name)
    records.end(sql, status, Reason(why), act, "node = ?", name)
    jobs.delete_of_node(sql, name)
    series.withdraw(sql, "node = ?", name)
    spots.delete_of_node(sql, name)
    nodes.mark_changed(sql, name)
