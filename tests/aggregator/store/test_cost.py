"""What previews and commands about one node read, counted in SQLite's own steps."""

import asyncio
import contextlib
import sqlite3
from datetime import UTC, datetime

import pytest

from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.store import (
    audit,
    clocks,
    history,
    inventories,
    listings,
    members,
    policy,
    published,
    requests,
    stays,
)
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Sql, connect, insert, ms
from ctxcert_aggregator.store.rows import Subject
from tests.aggregator.scheduler.steps import certified, recertify
from tests.support.dashboard import add_node, add_record
from tests.support.fleet_in_process import cell
from tests.support.simulator import agentic

NOW = datetime.now(UTC)
ONE = pb.Selector(nodes=["n1"])
SUBJECT = Subject("n1", cell(backend_version="0").id, "m", "agentic")
ABOUT_ONE_NODE = {
    "nodes pause": lambda sql: listings.fleet.__wrapped__(sql, NOW, ["n1"]).nodes,
    "certs list": lambda sql: listings.certificates.__wrapped__(sql, pb.ListCertificatesRequest(selector=ONE), NOW),
    "certs show": lambda sql: listings.certificate.__wrapped__(sql, 1, NOW).history,
    "recertify": lambda sql: requests.preview.__wrapped__(sql, ONE),
    "audit": lambda sql: audit.latest.__wrapped__(sql, 100, "n1"),
    "pick": lambda sql: published.answers.__wrapped__(sql, "n1", NOW),
    "a cell's page": lambda sql: history.of_cell.__wrapped__(sql, SUBJECT, NOW).records,
    "nodes remove": lambda sql: not members.set_state.__wrapped__(sql, "n1", pb.NODE_STATE_REMOVED, Act(NOW)),
    "a change of cell": lambda sql: inventories.take_from_fleet.__wrapped__(sql, "n1", serving(cell("other")), NOW),
}
PREVIEWS = {
    "recertify": lambda sql: requests.preview.__wrapped__(sql, pb.Selector()),
    "policy": lambda sql: policy.affected.__wrapped__(sql, [agentic(2)], NOW),
}


def serving(one):
    return Inventory(backends=[BackendReport(name="backend", cells=[CellReport(cell=one)])], sent_at=NOW)


def store_of(folder, nodes, gone_cells=0):
    """Return a store whose nodes all have the same cell."""
    path = folder / f"{nodes}-{gone_cells}.db"
    cells = [cell(backend_version=str(version)) for version in range(gone_cells + 1)]
    with contextlib.closing(connect(path, writes=True)) as store, store.transaction() as sql:
        insert(sql, "profiles", name="agentic", profile=agentic().SerializeToString())
        for number in range(nodes):
            add_node(sql, f"n{number}")
            audit.note(sql, Act(NOW), "node.join", f"n{number}")
            for each in cells:
                stays.follow(sql, f"n{number}", serving(each), NOW)
                made = Record(node=f"n{number}", cell=each, latency_tier="agentic", certified_context=4096)
                made.expires_at.FromSeconds(int(NOW.timestamp()) + (9999 if each is cells[-1] else -9999))
                add_record(sql, made, with_cell=each is cells[-1])
    return path


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {"small": store_of(folder, 40), "large": store_of(folder, 160), "old": store_of(folder, 40, gone_cells=8)}


def steps(path, read):
    taken = []
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("SELECT 1 FROM nodes")  # which loads the schema
        db.set_progress_handler(lambda: taken.append(1), 1)
        assert read(Sql(db.execute))
    return len(taken)


@pytest.mark.parametrize("command", ABOUT_ONE_NODE)
def test_a_command_about_one_node_reads_no_more_in_a_larger_fleet(stores, command):
    read = ABOUT_ONE_NODE[command]

    assert steps(stores["large"], read) <= 1.1 * steps(stores["small"], read)


@pytest.mark.parametrize("command", PREVIEWS)
def test_a_preview_grows_with_the_cells_and_not_with_their_history(stores, command):
    small, large, old = (steps(path, PREVIEWS[command]) for path in stores.values())

    assert large <= 4.2 * small
    assert old <= 1.1 * small


def test_the_regular_check_of_the_clock_does_not_read_the_fleets_history(stores):
    def check(sql):
        sql("UPDATE counters SET value = ? WHERE name = 'expiries_told_ms'", ms(NOW))
        return clocks.settle.__wrapped__(sql, NOW)

    assert steps(stores["old"], check) <= 1.1 * steps(stores["small"], check)


async def test_previews_answer_while_a_writer_holds_the_lock(aggregator):
    fleet, _ = await certified(aggregator)

    with contextlib.closing(connect(fleet.location, writes=True)) as other, other.transaction():
        async with asyncio.timeout(20):
            queued = await recertify(fleet, dry_run=True)
            [change] = await fleet.apply({"warm.first_output_ms": 50}, dry_run=True)

    assert (len(queued.cells), change.before_context) == (1, 1024)
    assert not (await fleet.node()).jobs


async def test_the_fleet_says_when_its_cap_on_runs_is_too_low(aggregator):
    fleet, _ = await certified(aggregator, max_runs=1)
    assert not (await fleet.admin.ListNodes(pb.ListNodesRequest())).capacity_warning
    fleet.rows("UPDATE records SET measuring_ms = ?", 30 * 86_400_000)

    warning = (await fleet.admin.ListNodes(pb.ListNodesRequest())).capacity_warning

    assert "max_runs (1) cannot keep the fleet current" in warning
    assert "takes 2.0 runs at once. Raise max_runs to 3" in warning
