"""A store that has lost its contents, and what a restore says that it has undone."""

import asyncio
import io
import sqlite3
from datetime import UTC, datetime

import pytest

from ctxcert.errors import ConfigError
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.store.audit import Act
from tests.support.fleet_in_process import Aggregator, until

ACT = Act(datetime.now(UTC))


@pytest.mark.parametrize(("size", "words"), [(0, "is empty"), (1, "cut short"), (5000, "restore a backup")])
async def test_a_store_that_was_cut_short_is_refused_and_left_as_it_is(folder, size, words):
    fleet = Aggregator(folder)
    await state_dir.initialise(fleet.state, ACT)
    rest = fleet.location.read_bytes()[:size]
    fleet.location.write_bytes(rest)

    with pytest.raises(ConfigError, match=words):
        await fleet.start()

    assert fleet.location.read_bytes() == rest


async def test_a_database_without_a_fleet_is_neither_served_nor_restored(folder):
    fleet = Aggregator(folder)
    await state_dir.initialise(fleet.state, ACT)
    fleet.location.write_bytes(b"")
    with pytest.raises(ConfigError, match="is empty"):
        state_dir.back_up(fleet.state, folder / "backup", ACT)
    sqlite3.connect(fleet.location).execute("VACUUM").connection.close()

    with pytest.raises(ConfigError, match="holds no fleet"):
        await fleet.start()
    state_dir.back_up(fleet.state, folder / "backup", ACT)
    with pytest.raises(ConfigError, match="holds no fleet"):
        await state_dir.restore(folder / "restored", io.BytesIO((folder / "backup").read_bytes()), ACT)


async def test_a_restore_lists_what_was_decided_after_the_backup(aggregator, new_database, run):
    fleet = await aggregator()
    await (await fleet.agent("a")).finish()
    await fleet.join("b")
    await fleet.set_state("b", pb.NODE_STATE_PAUSED)
    archive = fleet.folder / "backup.tar.gz"

    def back_up():
        state_dir.back_up(fleet.state, archive, ACT, fleet.config.database)

    async def restore(into):
        fleet.config = fleet.config.model_copy(update={"database": new_database()})
        database = f'database = "{fleet.config.database}"' if fleet.config.database else ""
        config = fleet.folder / "aggregator.toml"
        config.write_text(f'address = "{fleet.config.address}"\n{database}')
        where = ["--config", config, "--state-dir", into]
        status, said = await asyncio.to_thread(run, "aggregator", "init", "--from-backup", archive, *where)
        assert status == 0, said
        return said

    async def lose_the_store_and_restore():
        await fleet.close()
        for name in ("ctxcert.db", "authority.pem"):
            (fleet.state / name).unlink(missing_ok=True)
        said = await restore(fleet.state)
        await fleet.start()
        return said

    async def is_on_disk():
        return any("node.remove" in path.read_text() for path in fleet.state.glob("decisions-*"))

    back_up()
    await fleet.admin.RevokeCertificate(pb.RevokeCertificateRequest(sequence=1, reason="a fan had failed"))
    await fleet.set_state("a", pb.NODE_STATE_PAUSED)
    await fleet.set_state("b", pb.NODE_STATE_REMOVED)
    await until(is_on_disk)
    [journal] = fleet.state.glob("decisions-*")
    with journal.open("a") as file:
        file.write('\n{"sequence": 9, "act')
    await fleet.join("c")
    await fleet.apply(name="other")
    await fleet.admin.RotateKey(pb.RotateKeyRequest(compromised=True))

    said = await lose_the_store_and_restore()
    for words in ("a fan had failed", "nodes pause a", "nodes remove b", "--name c", "policy apply", "compromised"):
        assert words in said
    assert "pause b" not in said

    back_up()
    await fleet.set_state("b", pb.NODE_STATE_ACTIVE)
    said = await lose_the_store_and_restore()
    assert "nodes resume b" in said
    assert said.count("Redo") == 1
    assert "is unknown" in await restore(fleet.folder / "elsewhere")
