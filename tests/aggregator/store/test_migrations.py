"""Stores of earlier releases get codes for the sentences that they hold."""

import contextlib
import io
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.store import upgrades
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.copying import copy_store
from ctxcert_aggregator.store.db.core import Store
from tests.support.fleet_processes import rows

RECORDINGS = Path(__file__).parents[2] / "recordings"
RELEASE = RECORDINGS / "releases" / "0.2.0"
DUMPS = {
    "0.1.0": RECORDINGS / "stores" / "0.1.0.sql",
    "0.2.0": RELEASE / "sqlite" / "aggregator" / "ctxcert.sql",
    "0.2.0-postgres": RELEASE / "postgres" / "aggregator" / "postgres.sql",
}
ACT = Act(datetime.now(UTC))
# A status and its reason, and the code that they must get.
REASONS = [
    (STATUS_STALE, "the cell changed: backend_version", "cell_changed"),
    (STATUS_STALE, "the cell cannot be read: a wrong key", "unreadable"),
    (STATUS_STALE, "the node no longer offers this model", "not_offered"),
    (STATUS_STALE, "a new run failed: the cell changed", ""),
    (STATUS_REVOKED, "the cell changed, said an admin", ""),
]
OUTAGES = [("the cell cannot be read: a wrong key", "unreadable"), ("refused", "unreachable"), ("", "")]


@pytest.fixture
def old_store(request, tmp_path):
    """Loads a release's dump, adds a row for each sentence, and returns the store's location."""

    def load(release):
        dump = DUMPS[release].read_text()
        if release.endswith("postgres"):
            location = request.getfixturevalue("postgres").new_database()
            with psycopg.connect(location) as connection:
                connection.execute(dump)
        else:
            location = tmp_path / "ctxcert.db"
            with contextlib.closing(sqlite3.connect(location)) as connection:
                connection.execute("PRAGMA synchronous = OFF")
                connection.executescript(dump)
        add_sentences(location)
        return location

    return load


def add_sentences(location):
    for position, (status, reason, _) in enumerate(REASONS):
        rows(
            location,
            "INSERT INTO records (sequence, series_id, node, cell_id, model, profile_name, level, certified_context,"
            " provisional_context, issued_ms, renew_ms, expires_ms, measuring_ms, latest, status, status_reason,"
            " record) SELECT ?, series_id, node, 'old', model, profile_name, level, 0, 0, 0, 0, 0, 0, 0, ?, ?, record"
            " FROM records LIMIT 1",
            1000 + position,
            status,
            reason,
        )
    for position, (outage, _) in enumerate(OUTAGES):
        statement = "INSERT INTO cells SELECT node, ?, backend, 'old', cell, 0, ? FROM cells LIMIT 1"
        rows(location, statement, f"old-{position}", outage)


def assert_has_codes(location):
    reasons = "SELECT status, status_reason, reason_code FROM records WHERE cell_id = 'old' ORDER BY sequence"
    assert rows(location, reasons) == REASONS
    assert rows(location, "SELECT outage, outage_code FROM cells WHERE model = 'old' ORDER BY cell_id") == OUTAGES


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", pytest.param("0.2.0-postgres", marks=pytest.mark.long)])
async def test_opening_an_old_store_fills_in_its_codes(old_store, release):
    location = old_store(release)

    async with Store(location):
        assert_has_codes(location)


@pytest.mark.parametrize("release", ["0.2.0", pytest.param("0.2.0-postgres", marks=pytest.mark.long)])
async def test_each_cell_of_an_old_store_gets_one_lineage(old_store, release):
    """The added rows hold another cell's bytes, as damaged ones might, and must not keep the store from opening."""
    location = old_store(release)
    rows(location, "DELETE FROM cells WHERE model = 'old'")

    async with Store(location) as store:
        for _ in range(2):
            await upgrades.take_over(store, ACT.now)

    cells = "SELECT node, cell_id FROM records WHERE cell_id <> 'old' UNION SELECT node, cell_id FROM cells"
    assert sorted(rows(location, "SELECT node, cell_id FROM stays")) == sorted(rows(location, cells))
    present = rows(location, "SELECT node, cell_id, backend FROM stays WHERE last_record IS NULL")
    assert present
    assert sorted(present) == sorted(rows(location, "SELECT node, cell_id, backend FROM cells"))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_store_that_is_moved_arrives_with_its_codes(old_store, postgres, release):
    target = postgres.new_database()

    copy_store(old_store(release), target, ACT)

    assert_has_codes(target)


@pytest.mark.parametrize("release", ["0.2.0", pytest.param("0.2.0-postgres", marks=pytest.mark.long)])
async def test_a_backup_leaves_an_old_store_unmigrated_and_is_restored_with_codes(old_store, tmp_path, release):
    """The old release may still be running on that store."""
    location = old_store(release)
    database = location if isinstance(location, str) else None
    (tmp_path / "authority.pem").write_bytes((DUMPS[release].parent / "authority.pem").read_bytes())
    archive = tmp_path / "backups" / "backup.tar.gz"
    archive.parent.mkdir()
    cells_before = rows(location, "SELECT * FROM cells ORDER BY node, cell_id")

    state_dir.back_up(tmp_path, archive, ACT, database)
    await state_dir.restore(tmp_path / "restored", io.BytesIO(archive.read_bytes()), ACT)

    assert rows(location, "SELECT * FROM cells ORDER BY node, cell_id") == cells_before
    assert_has_codes(tmp_path / "restored" / "ctxcert.db")
