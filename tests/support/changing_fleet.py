"""Fleets whose cells change, written to a store by the store's own functions."""

import functools
from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.accelerator_time import climb
from benchmarks.curves import MACHINES
from benchmarks.simulated_batches import BatchingAccelerator
from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.policy_pb2 import LEVEL_QUICK, Workload
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.policy.users import for_users
from ctxcert_aggregator.store import inventories, members, records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import insert, new_id
from tests.support.dashboard import add_node
from tests.support.simulated_records import record
from tests.support.simulator import agentic, judge

KEY = Ed25519PrivateKey.generate()
FIRST = "http://127.0.0.1:8080"
SECOND = "http://127.0.0.1:8081"
FOUR_USERS = for_users(agentic(), 4)
# The `slowness` with which a simulated record is certified for each context.
FOR_32K = 0.4
FOR_16K = 1
FOR_8K = 2.2


class Node:
    """A node that reports cells and earns records. Each step is a minute after the one before, some days ago."""

    def __init__(self, sql, name, **labels):
        add_node(sql, name, **labels)
        sql("UPDATE nodes SET replica = ? WHERE name = ?", sql.replica, name)
        self.name = name
        self._sql = sql
        self._now = datetime.now(UTC) - timedelta(days=2)

    def tick(self, step=timedelta(minutes=1)):
        self._now += step
        return self._now

    def record(self, slowness=FOR_16K, **facts):
        return record(self.name, slowness=slowness, **facts)

    def serves(self, by_backend):
        """Report the cells of these records. A backend has one record or a list."""
        backends = []
        for name, made in by_backend.items():
            listed = made if isinstance(made, list) else [made]
            backends.append(BackendReport(name=name, cells=[CellReport(cell=each.cell) for each in listed]))
        inventory = Inventory(backends=backends, sent_at=datetime.now(UTC))
        inventories.take_from_fleet.__wrapped__(self._sql, self.name, inventory, self.tick())
        self._sql("UPDATE nodes SET seen_ms = ? WHERE name = ?", inventory.sent_at.ToMilliseconds(), self.name)

    def earns(self, *made):
        """Issue records, each from a measurement of its own, and return the number of the last."""
        for each in made:
            series = new_id()
            key = {"node": self.name, "cell_id": each.cell.id}
            insert(self._sql, "series", id=series, **key, backend_instance="", workload="", opened_ms=0)
            data = records.add(self._sql, records.NewRecord(each), series, KEY, self.tick())
        return Record.FromString(data).sequence

    def is_certified(self, by_backend):
        self.serves(by_backend)
        return self.earns(*by_backend.values())

    def revoke(self, sequence, reason, actor):
        records.revoke.__wrapped__(self._sql, sequence, reason, Act(self.tick(), actor))

    def pause(self, actor):
        members.set_state.__wrapped__(self._sql, self.name, NODE_STATE_PAUSED, Act(self.tick(), actor))


def add_four_users(sql):
    insert(sql, "profiles", name=FOUR_USERS.name, profile=FOUR_USERS.SerializeToString())


def for_four_users(made):
    """Return a record that claims its figures for four users."""
    made.latency_tier = FOUR_USERS.name
    made.profile.CopyFrom(FOUR_USERS)
    made.scope.users = made.concurrency = 4
    return made


@functools.cache
def _judged_for_four_users():
    profile = for_users(agentic(tiers=1), 4)
    profile.workload.MergeFrom(Workload(output_tokens=32, suffix_tokens=64, history_turns=2))
    return judge(climb(BatchingAccelerator(MACHINES[0], jitter=0.1), profile).evidence)


def measured_with_four_users(like):
    """Return a record that the judge made from the turns of four users, for the cell and the time of another."""
    made = Record()
    made.CopyFrom(_judged_for_four_users())
    made.node = like.node
    for name in ("cell", "issued_at", "expires_at"):
        getattr(made, name).CopyFrom(getattr(like, name))
    return made


def busy_fleet(sql):
    """Store 200 nodes with five models and two profiles. Every tenth serves one model from two backends."""
    add_four_users(sql)
    others = ["Qwen3-Coder-30B-A3B-Instruct-Q4_K_M.gguf", "gemma3:12b", "llama3.3:70b-instruct-q4_K_M", "phi4:14b"]
    for number in range(1, 201):
        node = Node(sql, f"gpu-{number}", rack=f"r{number % 8}")
        coder = node.record(FOR_32K if number % 2 else FOR_16K, backend_version="b6100")
        other = node.record(model=others[number % 4], backend="ollama")
        served = {FIRST: coder, "http://127.0.0.1:11434": other}
        if number % 10 == 1:
            served[SECOND] = node.record(FOR_8K, backend_version="b6100", slots=4)
        last = node.is_certified(served)
        node.earns(for_four_users(node.record(FOR_8K, model=others[number % 4], backend="ollama")))
        if number == 2:
            node.earns(measured_with_four_users(coder))
        else:
            node.earns(for_four_users(node.record(FOR_16K if number % 2 else FOR_8K, backend_version="b6100")))
        if number % 10 == 1:
            _upgrade_both(node, served, is_measured=number % 20 == 1)
        if number % 50 == 4:
            node.revoke(last, "a fan has failed", "alice")
            node.pause("alice")


def _upgrade_both(node, served, is_measured):
    first = node.record(FOR_16K, backend_version="b6200")
    second = node.record(FOR_8K, backend_version="b6200", slots=2)
    node.serves(served | {FIRST: first, SECOND: second})
    if is_measured:
        node.earns(node.record(level=LEVEL_QUICK, backend_version="b6200"), second, first)
