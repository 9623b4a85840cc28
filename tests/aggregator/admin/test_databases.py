"""Setting up on PostgreSQL, and moving there."""

import io
from datetime import UTC, datetime

import pytest

from ctxcert.errors import ConfigError
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, Error
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.store import copying
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store, StoreFailed
from ctxcert_aggregator.store.db.schema import TABLES
from ctxcert_aggregator.store.db.sqlite import open_database
from tests.aggregator.admin.stores import write_released_store
from tests.support.command import ctxcert
from tests.support.fleet_in_process import Aggregator, cell, samples_for
from tests.support.fleet_processes import rows
from tests.support.network import free_ports

ACT = Act(datetime.now(UTC))


def contents(location):
    return {table: rows(location, f"SELECT * FROM {table} ORDER BY {key}") for table, key in TABLES.items()}


def test_the_copy_knows_every_table(tmp_path):
    with open_database(tmp_path / "db") as db:
        assert set(db.table_names()) - {"_sqlite_migrations"} == set(TABLES)


async def test_a_fleet_moves_to_postgresql_whole_and_goes_on_in_mid_run(folder, postgres):
    fleet, url = Aggregator(folder), postgres.new_database()
    await fleet.start()
    agent = await fleet.agent(cells=[cell("m"), cell("größer 100%?")])
    await agent.finish()
    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="wrong"))
    await agent.send(samples_for(run := await agent.lease())[0])
    await fleet.close()
    before, config = contents(fleet.location), folder / "aggregator.toml"
    config.write_text(f'address = "{fleet.config.address}"\ndatabase = "{url}"')
    where = ["--config", config, "--state-dir", fleet.state]
    assert "move-store" in ctxcert("aggregator", "run", *where).stderr

    assert "Moved 2 records" in ctxcert("aggregator", "move-store", *where).stdout

    after = contents(url)
    assert after["audit"].pop()[3] == "aggregator.move_store"
    assert after | {"counters": before["counters"]} == before
    with pytest.raises(ConfigError, match="is missing"):
        await fleet.start()
    fleet.config = fleet.config.model_copy(update={"database": url})
    await fleet.start()
    await agent.connect(spooled_run_id=run.id)
    await agent.carry_out(run)
    await agent.finish()
    assert sorted(each.sequence for each in await fleet.valid()) == [2, 3]
    await fleet.close()
    assert ctxcert("aggregator", "backup", folder / "backup.tar.gz", *where).status == 0
    await state_dir.restore(folder / "back", io.BytesIO((folder / "backup.tar.gz").read_bytes()), ACT)
    assert contents(url)["audit"][-1][3] == "aggregator.backup"
    records = "SELECT sequence, record, signature FROM records ORDER BY 1"
    assert rows(folder / "back" / "ctxcert.db", records) == rows(url, records)


def test_a_released_store_moves_in_pages_but_never_over_another_fleet(tmp_path, postgres, monkeypatch):
    write_released_store(tmp_path / "db")
    monkeypatch.setattr(copying, "_ROWS_AT_ONCE", 3)

    copying.copy_store(tmp_path / "db", url := postgres.new_database())

    assert [contents(url)[table] for table in ("records", "samples")] == [
        contents(tmp_path / "db")[table] for table in ("records", "samples")
    ]
    with pytest.raises(ConfigError, match="holds a fleet already"):
        copying.copy_store(tmp_path / "db", url)


async def test_a_copy_that_reads_back_differently_leaves_the_database_empty(tmp_path, postgres):
    write_released_store(tmp_path / "db")
    async with Store(url := postgres.new_database()):
        rows(url, "CREATE RULE lossy AS ON INSERT TO audit DO INSTEAD NOTHING")

    with pytest.raises(StoreFailed, match="audit differs"):
        copying.copy_store(tmp_path / "db", url)

    assert rows(url, "SELECT * FROM records") == []


async def test_a_database_that_is_not_this_fleets_is_refused_with_the_cause(folder, postgres):
    ours, theirs, foreign = (postgres.new_database() for _ in range(3))
    await state_dir.initialise(folder / "a" / "aggregator", ACT, ours)
    await state_dir.initialise(folder / "b", ACT, theirs)
    rows(foreign, "CREATE TABLE recipes (name TEXT)")
    with pytest.raises(ConfigError, match=r"copy authority\.pem"):
        await state_dir.initialise(folder / "c", ACT, ours)
    rows(ours, "INSERT INTO ctxcert_migrations VALUES ('from_the_future')")

    for url, words in [
        (theirs, "another fleet"),
        (foreign, "other program's tables"),
        (postgres.new_database(), "holds no fleet"),
        (ours, "newer ctxcert.*from_the_future"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await Aggregator(folder / "a", database=url).start()


@pytest.mark.parametrize("rest", ["127.0.0.1:{}/db", "127.0.0.1:{}/db?hunter2", "[::1/db"])
async def test_no_error_quotes_the_password(rest):
    with pytest.raises((StoreFailed, ConfigError)) as refusal:
        async with Store(f"postgresql://ctxcert:hunter2@{rest.format(*free_ports(1))}"):
            pass

    assert "hunter2" not in str(refusal.value)
    assert "database" in str(refusal.value)


def test_replicas_need_a_database():
    with pytest.raises(ValueError, match="to share"):
        AggregatorConfig(address="a", replicas=["b"])


async def test_a_name_or_an_error_with_a_null_character_stops_nothing(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent(cells=[cell("a\0b")])
    await agent.finish()
    assert len(await fleet.valid()) == 1
    agent.cells = []

    await agent.report([Error(kind=ERROR_KIND_SETUP, message="bad\0header")])

    assert "bad\ufffdheader" in (await fleet.certificates())[0].status_reason
