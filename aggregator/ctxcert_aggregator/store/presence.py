"""Which agent speaks for a node, and which replica answers for it.

Only that replica takes the node's inventory, judges its evidence and leases its runs.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from ctxcert.abilities import abilities_of
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert_aggregator.store import cells, members, nodes, policy, runs, upgrades
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Sql, transaction
from ctxcert_aggregator.store.rows import NodeRow, select


class LostNode(NamedTuple):
    """A node whose agent is connected here, but that has been taken over, removed or given a new identity."""

    name: str
    removed: bool


@transaction
def greet(sql: Sql, hello: Hello, rival_is_here: bool, now: datetime) -> str | None:
    """Take an agent's hello. Return why the agent is not welcome, or None if it is.

    `rival_is_here` says that another process is connected to this replica under the same name.
    """
    [node] = select(sql, NodeRow, "SELECT * FROM nodes WHERE name = ?", hello.node)
    previous = Hello.FromString(node.hello) if node.hello else None
    is_new_process = previous is not None and previous.process != hello.process
    if rival_is_here or (is_new_process and _is_connected_elsewhere(sql, node)):
        return _refuse_copy(sql, node, "another agent is connected", now)
    if _has_fallen_behind(hello, node):
        return _refuse_copy(sql, node, "another agent has connected", now)
    nodes.set_hello(sql, hello)
    sql.announce(WORK)
    if previous is not None and previous.machine != hello.machine:
        members.end_all_work(sql, node.name, STATUS_STALE, "the node is now another machine", Act(now))
    if is_new_process:
        cells.mark_unseen(sql, node.name)
        nodes.mark_changed(sql, node.name)
    if previous is not None and abilities_of(previous) != abilities_of(hello):
        nodes.mark_changed(sql, node.name)  # its answers may say that the agent is too old
    if previous is not None:
        upgrades.note_method(sql, previous, hello, now)
        policy.follow_labels(sql, node.name, previous.labels, hello.labels, now)
    runs.abandon(sql, node.name, except_run_id=hello.spooled_run_id)
    return None


def _is_connected_elsewhere(sql: Sql, node: NodeRow) -> bool:
    return bool(node.connected) and node.replica in _other_replicas(sql)


def _has_fallen_behind(hello: Hello, node: NodeRow) -> bool:
    """Return whether a copy of the agent has connected since. Any higher generation is fine, as after a restore."""
    is_retry = hello.generation == node.generation and hello.generation_nonce == node.generation_nonce
    return hello.generation <= node.generation and not is_retry


def _refuse_copy(sql: Sql, node: NodeRow, what_happened: str, now: datetime) -> str:
    """Note that a second agent came with the node's identity, and return what to tell it."""
    if node.copy_seen_ms is None:
        note(sql, Act(now), "node.copy_refused", node.name, "a second agent came with this node's identity")
    nodes.note_copy(sql, node.name, now)
    return (
        f"{what_happened} as {node.name}. If this state directory is a copy of another, or was restored, "
        "run `ctxcert agent join` on this host"
    )


@transaction
def report(sql: Sql, enrolments: Mapping[str, str]) -> list[LostNode]:
    """Note which agents are connected here, given their enrolments by node. Return those that have to go."""
    ours = {row.name: row for row in sql("SELECT name, enrolment, connected FROM nodes WHERE replica = ?", sql.replica)}
    for name, row in ours.items():
        is_connected = enrolments.get(name) == row.enrolment
        if is_connected != bool(row.connected):
            nodes.set_connected(sql, name, is_connected)
            sql.announce(WORK)
    _take_over_unjudged(sql)
    lost = []
    for name, enrolment in enrolments.items():
        if name not in ours or ours[name].enrolment != enrolment:
            lost.append(LostNode(name, removed=_is_removed(sql, name)))
    return lost


def _take_over_unjudged(sql: Sql) -> None:
    """Take over the nodes whose replica has stopped with evidence unjudged, so that it need not wait for the agent."""
    live = sql.live_replicas()
    for row in sql("SELECT name, replica FROM nodes WHERE name IN (SELECT node FROM jobs WHERE unjudged = 1)"):
        if row.replica not in live:
            nodes.take_over(sql, row.name)


def _is_removed(sql: Sql, name: str) -> bool:
    node = nodes.find(sql, name)
    return node is not None and node.state == NODE_STATE_REMOVED


def connected_elsewhere(sql: Sql) -> set[str]:
    """Return the nodes whose agents are connected to other replicas."""
    others = _other_replicas(sql)
    if not others:
        return set()
    return {row.name for row in sql("SELECT name, replica FROM nodes WHERE connected = 1") if row.replica in others}


def _other_replicas(sql: Sql) -> set[str]:
    return sql.live_replicas() - {sql.replica}
