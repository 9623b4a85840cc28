"""Which old records are deleted, and that nothing which is shown or decided changes with them."""

from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.bundle_pb2 import Basis, Dossier, TierScore
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import Borrowed, Record
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.rules.staleness import CELL_CHANGED, Reason
from ctxcert_aggregator.store import cells, listings, nodes, overview, records, retention, series, stays, upkeep
from ctxcert_aggregator.store import history as past
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Refused, Store, insert
from tests.support.dashboard import add_node
from tests.support.fleet_in_process import cell
from tests.support.simulator import NOW

KEY = Ed25519PrivateKey.generate()
KEEP = timedelta(days=180)
OLD_CELL = cell(backend_version="b1")
CELL = cell(backend_version="b2")
CHANGED = Reason("the cell changed", CELL_CHANGED)


class History:
    """A store with the node `a`, which serves OLD_CELL at first."""

    def __init__(self, store):
        self.store = store

    async def serves(self, days_ago, **by_backend):
        backends = [BackendReport(name=name, cells=[CellReport(cell=each)]) for name, each in by_backend.items()]

        def write(sql):
            cells.delete_of_node(sql, "a")
            for backend in backends:
                cells.add(sql, "a", backend.name, backend.cells[0])
            stays.follow(sql, "a", Inventory(backends=backends), NOW - timedelta(days=days_ago))

        await self.store.transact(write)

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
        history = History(store)
        await history.serves(500, first=OLD_CELL)
        yield history


def test_no_record_is_deleted_unless_the_config_says_so():
    assert Rules().keep_records_days is None


async def test_old_records_go_with_all_that_is_stored_beside_them(history):
    await history.issue(400, OLD_CELL)
    await history.issue(380, OLD_CELL, ends=CHANGED)
    await history.serves(370, first=CELL)
    await history.issue(300)
    young = {await history.issue(days_ago) for days_ago in (179, 30, 20, 1)}

    assert await history.pruned() == young
    assert await history.column("SELECT sequence FROM borrowings") == young
    assert await history.column("SELECT count(*) FROM series") == {len(young)}
    assert await history.column("SELECT detail FROM audit WHERE action = 'records.prune'")


async def test_a_downgrade_across_a_change_of_cell_keeps_its_earlier_record(history):
    await history.issue(400, OLD_CELL, claim=8192)
    before = await history.issue(380, OLD_CELL, claim=32768, ends=CHANGED)
    await history.serves(370, first=CELL)
    interim = await history.issue(300, level=LEVEL_QUICK)
    latest = await history.issue(299, claim=16384)
    shown = await overview.details(history.store, [latest])

    assert await history.pruned() == {before, interim, latest}
    assert await overview.details(history.store, [latest]) == shown


async def test_a_cell_that_is_not_yet_measured_keeps_the_last_record_of_its_lineage(history):
    await history.issue(400, OLD_CELL)
    last = await history.issue(380, OLD_CELL, ends=CHANGED)
    await history.serves(370, first=CELL)

    assert await history.pruned() == {last}


async def test_a_cell_keeps_its_own_past_however_often_another_backend_has_changed(history):
    before = await history.issue(480, OLD_CELL, claim=32768, ends=CHANGED)
    for version in range(9):
        other = cell(backend_version=str(version), slots=4)
        await history.serves(400 - version, first=OLD_CELL, second=other)
        last_of_other = await history.issue(400 - version, other)
    await history.serves(10, first=CELL, second=other)
    latest = await history.issue(1, claim=16384)

    assert await history.pruned() == {before, last_of_other - 1, last_of_other, latest}
    assert (await overview.details(history.store, [latest]))[latest].downgrade == (before, 32768)


async def test_a_cell_that_came_back_keeps_the_later_record_that_its_next_is_compared_with(history):
    own = await history.issue(400, OLD_CELL, ends=CHANGED)
    await history.serves(390, first=CELL)
    later = await history.issue(380, claim=32768, ends=CHANGED)
    await history.serves(1, first=OLD_CELL)

    assert await history.pruned() == {own, later}


async def test_links_to_a_cell_and_a_record_are_answered_after_their_deletion(history):
    deleted = await history.issue(400, OLD_CELL, ends=CHANGED)
    await history.serves(390, first=CELL)
    young = {await history.issue(30), await history.issue(20)}
    assert await history.pruned() == young
    newest = cell(backend_version="b3")

    await history.serves(1, first=newest)

    assert await past.successor(history.store, "a", OLD_CELL.id, "test") == (newest.id, max(young))
    with pytest.raises(Refused, match="keep_records_days"):
        await listings.certificate(history.store, deleted, NOW)


async def test_faults_borrowed_confirmations_and_records_with_samples_stay(history):
    await history.serves(500, first=CELL)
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
