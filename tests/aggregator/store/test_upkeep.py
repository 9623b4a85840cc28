"""Retention, backups and restoring."""

import io
from datetime import UTC, datetime, timedelta

import pytest

from ctxcert.errors import ConfigError
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.store import upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from tests.aggregator.scheduler.steps import certified, recertify, record_of
from tests.support.fleet_in_process import samples_for


async def test_retention_spares_the_evidence_of_a_current_certificate(aggregator):
    fleet, agent = await certified(aggregator)
    await recertify(fleet)
    await agent.finish()
    current = (await record_of(fleet, 2)).record.provenance.sample_ids
    await fleet.close()

    async with Store(fleet.location) as store:
        assert await upkeep.prune(store, timedelta(days=1), datetime.now(UTC)) == 0
        assert await upkeep.prune(store, timedelta(days=1), datetime.now(UTC) + timedelta(days=2)) == 1

    assert {f"{run}/{index}" for run, index in fleet.rows("SELECT run_id, position FROM samples")} == set(current)
    assert fleet.rows("SELECT count(*) FROM records") == [(2,)]


async def test_a_restored_backup_forgets_no_revocation_and_reuses_no_number(aggregator, new_database):
    fleet, agent = await certified(aggregator)
    act = Act(datetime.now(UTC))
    archive = fleet.folder / "backup.tar.gz"
    token = await fleet.token()
    state_dir.back_up(fleet.state, archive, act, fleet.config.database)
    await fleet.join("late", token)
    await fleet.admin.RevokeCertificate(admin_pb.RevokeCertificateRequest(sequence=1, reason="wrong"))
    await agent.finish()
    await recertify(fleet)
    unknown_run = await agent.lease()
    await fleet.close()
    whole = archive.read_bytes()

    with pytest.raises(ConfigError, match="holds an aggregator already"):
        await state_dir.restore(fleet.state, io.BytesIO(whole), act)
    fleet.state = fleet.folder / "restored"
    for damaged in (whole[:-20], whole[:-8] + bytes(8), b"text"):
        with pytest.raises(ConfigError, match="not a whole backup"):
            await state_dir.restore(fleet.state, io.BytesIO(damaged), act)
    fleet.config = fleet.config.model_copy(update={"database": new_database()})
    await state_dir.restore(fleet.state, io.BytesIO(whole), act, fleet.config.database)
    await fleet.start()

    assert not await fleet.valid()
    with pytest.raises(ConfigError, match="unknown or was revoked"):
        await fleet.join("thief", token)
    await agent.connect(spooled_run_id=unknown_run.id)
    assert "never assigned" in await agent.send(samples_for(unknown_run)[0])
    await agent.finish()
    assert (await fleet.valid())[0].sequence > 2
    assert archive.stat().st_mode & 0o077 == 0
