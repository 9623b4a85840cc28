"""The `nodes` table: everyone who has joined, and the revision of each node's answers."""

from datetime import datetime

from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE, NodeState
from ctxcert.v1.agent_service_pb2 import Hello, Inventory
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, Role
from ctxcert_aggregator.store import counters
from ctxcert_aggregator.store.db.core import EVERY_NODE, Sql, insert, ms, transaction, update
from ctxcert_aggregator.store.rows import NodeRow, select_one


def find(sql: Sql, name: str) -> NodeRow | None:
    return select_one(sql, NodeRow, "SELECT * FROM nodes WHERE name = ?", name)


def last_hello(sql: Sql, name: str) -> Hello:
    """Return the last hello of a node that has joined. It is empty if its agent has never connected."""
    [row] = sql("SELECT hello FROM nodes WHERE name = ?", name)
    return Hello.FromString(row.hello or b"")


def last_inventory(sql: Sql, name: str) -> Inventory:
    """Return the last inventory of a node that has joined, without its cells."""
    [row] = sql("SELECT inventory FROM nodes WHERE name = ?", name)
    return Inventory.FromString(row.inventory or b"")


def _update(sql: Sql, name: str, **columns: object) -> None:
    update(sql, "nodes", ("name", name), **columns)


def add(sql: Sql, name: str, role: Role.ValueType) -> None:
    insert(sql, "nodes", name=name, role=role, state=NODE_STATE_ACTIVE)


@transaction
def add_local(sql: Sql, name: str) -> None:
    """Add the node of `ctxcert certify`, or reset its generation. It has no identity, so none can be copied."""
    sql(
        "INSERT INTO nodes (name, role, state) VALUES (?, ?, ?)"
        " ON CONFLICT (name) DO UPDATE SET generation = 0, generation_nonce = ''",
        name,
        ROLE_AGENT,
        NODE_STATE_ACTIVE,
    )


def set_enrolment(
    sql: Sql, name: str, *, enrolment: str, state: NodeState.ValueType, token_id: str, key_pin: str, expires: datetime
) -> None:
    """Give a node a new identity, and forget the streams of its earlier one."""
    _update(
        sql,
        name,
        state=state,
        enrolment=enrolment,
        token_id=token_id,
        key_pin=key_pin,
        identity_expires_ms=ms(expires),
        generation=0,
        generation_nonce="",
        copy_seen_ms=None,
        replica="",
    )


def set_identity_expiry(sql: Sql, name: str, expires: datetime) -> None:
    _update(sql, name, identity_expires_ms=ms(expires))


def set_ca(sql: Sql, name: str, ca: str) -> None:
    sql("UPDATE nodes SET ca = ? WHERE name = ?", ca, name)


def fill_in_ca(sql: Sql, ca: str) -> None:
    """Give this CA to the members for which none is noted."""
    sql("UPDATE nodes SET ca = ? WHERE ca = ''", ca)


def set_state(sql: Sql, name: str, state: NodeState.ValueType) -> None:
    _update(sql, name, state=state)


def note_removal(sql: Sql, name: str, now: datetime) -> None:
    _update(sql, name, removed_ms=ms(now), replica="")


def note_copy(sql: Sql, name: str, now: datetime) -> None:
    """Note that a second agent came with the node's identity."""
    _update(sql, name, copy_seen_ms=ms(now))


def set_hello(sql: Sql, hello: Hello) -> None:
    """Store an agent's hello, and make this replica the one that answers for its node."""
    _update(
        sql,
        hello.node,
        generation=hello.generation,
        generation_nonce=hello.generation_nonce,
        hello=hello.SerializeToString(),
        replica=sql.replica,
    )


def set_inventory(sql: Sql, name: str, inventory: Inventory, now: datetime) -> None:
    """Store an inventory without its cells, which have a table of their own."""
    summary = Inventory()
    summary.CopyFrom(inventory)
    for backend in summary.backends:
        backend.ClearField("cells")
    _update(sql, name, inventory=summary.SerializeToString(), seen_ms=ms(now))


def set_lead_before_jump(sql: Sql, name: str, lead_ms: int | None) -> None:
    _update(sql, name, lead_before_jump_ms=lead_ms)


def set_connected(sql: Sql, name: str, connected: bool) -> None:
    _update(sql, name, connected=int(connected))


def take_over(sql: Sql, name: str) -> None:
    """Make this replica answer for a node whose agent is not connected."""
    _update(sql, name, replica=sql.replica, connected=0)


def bring_back_removals(sql: Sql, now: datetime, ahead_of: datetime) -> None:
    """Date the removals now that are dated ahead. Only a later token lets a node join again, and none would be."""
    sql("UPDATE nodes SET removed_ms = ? WHERE removed_ms > ?", ms(now), ms(ahead_of))


def mark_changed(sql: Sql, name: str) -> int:
    """Give a node the next revision, announce it and return it.

    Every transaction that changes what readers are told must call this, or caches and watchers miss the change.
    """
    revision = counters.next_number(sql, "revision")
    _update(sql, name, revision=revision)
    sql.announce(name)
    return revision


def mark_all_changed(sql: Sql) -> None:
    sql("UPDATE nodes SET revision = ?", counters.next_number(sql, "revision"))
    sql.announce(EVERY_NODE)
