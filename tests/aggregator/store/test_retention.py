"""Which old records are deleted, and that nothing which is shown or decided changes with them."""

from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.v1.agent_service_pb2 import CellReport
from ctxcert.v1.bundle_pb2 import Basis, Dossier, TierScore
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import Borrowed, Record
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.rules.staleness import CELL_CHANGED, Reason
from ctxcert_aggregator.store import cells, nodes, overview, records, retention, series, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store, insert
from tests.support.dashboard import add_node
from tests.support.fleet_in_process import cell
from tests.support.simulator import NOW

KEY = Ed25519PrivateKey.generate()
KEEP = timedelta(days=180)
OLD_CELL = cell(backend_version="b1")
CELL = cell(backend_version="b2")
CHANGED = Reason("the cell changed", CELL_CHANGED)


class History:
    """A store whose node `a` has the cell CELL."""

    def __init__(self, store):
        self.store = store

    async def issue(self, days_ago, of=CELL, node="a", claim=4096, level=LEVEL_FULL, rests_on=None, ends=None):
        issued = NOW - timedelta(days=days_ago)
        record = Record(node=node, cell=of, latency_tier="test", level=level, certified_context=claim)
        record.expires_at.FromDatetime(issued + timedelta(days=30))
        lent = Dossier()
        if rests_on:
            record.borrowed.append(Borrowed(what="confirmation"))
            lent = Dossier(basis=Basis(record=Record(sequence=rests_on)))
        new = records.NewRecord(record, lent=lent, scores=[TierScore()], spots=[Sample(index=1)])

        def write(sql):
            if not nodes.find(sql, node):
                add_node(sql, node)
            series_id = series.add(sql, series.SeriesKey(node, of.id, "", ""), issued)
            sequence = Record.FromString(records.add(sql, new, series_id, KEY, issued)).sequence
            if ends:
                records.end(sql, STATUS_STALE, ends, Act(issued), "sequence = ?", sequence)
            return sequence

        return await self.store.transact(write)

    async def column(self, statement):
        return {value for (value,) in await self.store.transact(lambda sql: sql(statement))}

    async def pruned(self):
        """Prune, and return the numbers of the records that are left."""
        await retention.prune_records(self.store, KEEP, NOW)
        return await self.column("SELECT sequence FROM records")

    async def give_a_run(self, sequence):
        [series_id] = await self.column(f"SELECT series_id FROM records WHERE sequence = {sequence}")
        run = {"id": str(sequence), "node": "a", "series_id": series_id, "position": 0, "run": b"", "ending": b""}
        await self.store.transact(lambda sql: insert(sql, "runs", **run, result_class=1, leased_ms=0, lease_ends_ms=0))


@pytest.fixture
async def history(tmp_path, new_database):
    async with Store(new_database() or tmp_path / "store.db") as store:
        await store.transact(lambda sql: add_node(sql, "a"))
        await store.transact(lambda sql: cells.add(sql, "a", "backend", CellReport(cell=CELL)))
        yield History(store)


def test_no_record_is_deleted_unless_the_config_says_so():
    assert Rules().keep_records_days is None


async def test_old_records_go_with_all_that_is_stored_beside_them(history):
    await history.issue(400, OLD_CELL)
    await history.issue(380, OLD_CELL, ends=CHANGED)
    await history.issue(300)
    young = {await history.issue(days_ago) for days_ago in (179, 30, 20, 1)}

    assert await history.pruned() == young
    assert await history.column("SELECT sequence FROM borrowings") == young
    assert await history.column("SELECT count(*) FROM series") == {len(young)}
    assert await history.column("SELECT detail FROM audit WHERE action = 'records.prune'")


async def test_a_downgrade_across_a_change_of_cell_keeps_its_earlier_record(history):
    await history.issue(400, OLD_CELL, claim=8192)
    before = await history.issue(380, OLD_CELL, claim=32768, ends=CHANGED)
    interim = await history.issue(300, level=LEVEL_QUICK)
    latest = await history.issue(299, claim=16384)
    shown = await overview.details(history.store, [latest])

    assert await history.pruned() == {before, interim, latest}
    assert await overview.details(history.store, [latest]) == shown


async def test_a_cell_that_is_not_yet_measured_keeps_its_models_last_record(history):
    await history.issue(400, OLD_CELL)
    last = await history.issue(380, OLD_CELL, ends=CHANGED)

    assert await history.pruned() == {last}


async def test_faults_borrowed_confirmations_and_records_with_samples_stay(history):
    await history.issue(500, node="gone")
    lent = await history.issue(490, node="gone", ends=CHANGED)
    fault = await history.issue(400, ends=Reason("a new run failed"))
    await history.issue(390)
    with_samples = await history.issue(380)
    await history.give_a_run(with_samples)
    young = {await history.issue(30), await history.issue(20), await history.issue(1, rests_on=lent)}

    assert await history.pruned() == {lent, fault, with_samples, *young}


async def test_the_samples_of_a_confirmation_stay_while_a_valid_record_rests_on_it(history):
    confirmation = await history.issue(20)
    await history.give_a_run(confirmation)
    await history.issue(1, rests_on=confirmation)

    assert await upkeep.prune(history.store, timedelta(days=1), NOW) == 0
    assert await upkeep.prune(history.store, timedelta(days=1), NOW + timedelta(days=30)) == 1
