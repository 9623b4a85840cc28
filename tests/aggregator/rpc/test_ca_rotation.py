"""Replacing the fleet's CA: who moves when, who is waited for, and who is told that they are locked out."""

import asyncio
import io
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509

from ctxcert.trust import signing
from ctxcert.trust.identity import load_identity, new_key, signing_request
from ctxcert.trust.renewal import renew_if_needed
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.answer_pb2 import STATE_PROVISIONAL, STATE_REVOKED, STATE_STALE
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_READER, RenewRequest, WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.admin.authority import load_authority
from ctxcert_aggregator.store import keys
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from ctxcert_cli.checks.link import check_ca
from tests.aggregator.rpc.test_trust import refusal_of, who
from tests.support.fleet_in_process import until
from tests.support.linked_agent import agent_with_a_record, reissued

on_sqlite = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)


async def step(fleet, name="unspecified", force=False):
    return await fleet.admin.RotateCa(pb.RotateCaRequest(step=f"CA_STEP_{name.upper()}", force=force))


async def until_not_moved(fleet, *names):
    async def are_the_only_ones():
        return list((await step(fleet)).not_moved) == list(names)

    await until(are_the_only_ones)


async def login(fleet, name, role=ROLE_READER):
    """Return the folder of a new login."""
    folder = fleet.folder / name
    folder.mkdir()
    identity = await fleet.join(name, await fleet.token(role=role), as_agent=False)
    identity.save(folder)
    return folder


async def wake(folder):
    """Do what a login does when it is used, and return its identity."""
    return await asyncio.to_thread(renew_if_needed, load_identity(folder, ""), folder, 20)


def trusted_by(folder):
    return x509.load_pem_x509_certificates((folder / "ca.pem").read_bytes())


async def keys_file(fleet):
    async with Store(fleet.location) as store:
        (fleet.folder / "keys.pem").write_text(signing.keys_pem(await keys.listed(store)))
    return fleet.folder / "keys.pem"


async def test_members_follow_a_rotation_and_the_old_ca_then_opens_nothing(aggregator, new_database):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    sleeper = await login(fleet, "sleeper")
    old = load_identity(sleeper, "")
    first = await step(fleet)

    async def trusts_only_the_new_ca():
        return len(trusted_by(agent.folder)) == 1

    async with agent.running(), old.channel() as open_connection:
        await step(fleet, "start")
        await until_not_moved(fleet, "sleeper")
        assert "locked out: sleeper" in await refusal_of(step(fleet, "switch"))
        assert [flag.code for flag in (await fleet.node("sleeper")).flags] == ["ca_not_moved"]
        await IdentityServiceStub(open_connection).WhoAmI(WhoAmIRequest())
        await wake(sleeper)
        assert (await step(fleet, "switch")).pin != first.pin
        assert "has replaced" in await refusal_of(IdentityServiceStub(open_connection).WhoAmI(WhoAmIRequest()))
        last = await step(fleet, "finish")
        await until(trusts_only_the_new_ca)
        await agent.answer_once(STATE_PROVISIONAL)

    archive = fleet.folder / "backup.tar.gz"
    act = Act(datetime.now(UTC))
    state_dir.back_up(fleet.state, archive, act, fleet.config.database)
    await fleet.close()
    fleet.state = fleet.folder / "restored"
    fleet.config = fleet.config.model_copy(update={"database": new_database()})
    await state_dir.restore(fleet.state, io.BytesIO(archive.read_bytes()), act, fleet.config.database)
    await fleet.start()

    assert await step(fleet) == last
    current = await wake(sleeper)  # it has slept through the switch and the finish
    assert trusted_by(sleeper) == trusted_by(agent.folder)
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await who(reissued(current, load_authority(fleet.state), 0))
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert await (await fleet.agent("new")).finish()


@pytest.mark.long
@on_sqlite
async def test_a_host_that_a_forced_switch_left_behind_says_so_and_an_undo_brings_it_back(aggregator):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    await step(fleet, "start")
    await step(fleet, "switch", force=True)
    late = await login(fleet, "late")

    async with agent.running():
        assert "a CA that this host does not trust" in (await agent.answer_once(STATE_STALE)).reason
        assert "locked out" in (await fleet.node("a")).flags[0].sentence
        assert "locked out: a." in await refusal_of(step(fleet, "finish"))
        await step(fleet, "undo")
        await until_not_moved(fleet)
        await step(fleet, "switch")
        await fleet.admin.RevokeCertificate(pb.RevokeCertificateRequest(sequence=1, reason="wrong"))
        await agent.answer_once(STATE_REVOKED)
    await step(fleet, "undo")
    assert (await who(load_identity(late, ""))).name == "late"


@on_sqlite
async def test_a_start_can_be_taken_back_whole_and_steps_out_of_order_are_refused(aggregator):
    fleet = await aggregator()
    member = await login(fleet, "r")
    first = await step(fleet)
    trusted = trusted_by(member)
    for name in ("switch", "finish", "undo"):
        assert "the phase `steady` does not allow" in await refusal_of(step(fleet, name))

    await step(fleet, "start")
    await wake(member)
    for name in ("start", "finish"):
        assert "the phase `started` does not allow" in await refusal_of(step(fleet, name))
    await step(fleet, "undo")
    assert "locked out: r." in await refusal_of(step(fleet, "finish"))
    await wake(member)

    assert await step(fleet, "finish") == first
    assert (await who(await wake(member))).name == "r"
    assert trusted_by(member) == trusted


@pytest.mark.long
@pytest.mark.parametrize("new_database", ["postgres"], indirect=True)
async def test_every_replica_takes_each_step(aggregator):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    replica = fleet.replica()
    await replica.start()

    async def is_connected():
        return (await replica.node("a")).connected

    async def trusts_only_the_new_ca():
        return len(trusted_by(agent.folder)) == 1

    try:
        async with agent.running([replica.config.address]):
            await until(is_connected)
            await step(fleet, "start")
            await until_not_moved(fleet)
            await step(fleet, "switch")
            await step(fleet, "finish")
            await until(trusts_only_the_new_ca)
        for each in (fleet, replica):
            assert (await who(load_identity(agent.folder, "").at([each.config.address]))).name == "a"
    finally:
        await replica.close()


@on_sqlite
@pytest.mark.long
async def test_a_reader_renews_at_half_life_and_follows_a_rotation(aggregator, reader):
    fleet = await aggregator()
    await fleet.agent("a")
    folder = await login(fleet, "r")
    options = {"identity": folder, "node": "a", "keys": await keys_file(fleet)}

    async def identity_after_a_question():
        advice = await asyncio.to_thread(reader, **options)
        assert advice.state != "unavailable", advice.reason
        return load_identity(folder, "")

    young = load_identity(folder, "")
    assert await identity_after_a_question() == young
    reissued(young, load_authority(fleet.state), -46).save(folder)
    renewed = await identity_after_a_question()
    assert renewed.certificate.not_valid_after_utc > datetime.now(UTC) + timedelta(days=89)
    assert (folder / "identity.pem").stat().st_mode & 0o077 == 0

    await step(fleet, "start")
    await identity_after_a_question()
    assert (await step(fleet, "switch", force=True)).not_moved == ["a"]
    await step(fleet, "finish", force=True)
    await identity_after_a_question()
    assert len(trusted_by(folder)) == 1


@on_sqlite
async def test_an_admin_rotates_the_ca_from_afar(aggregator, run):
    fleet = await aggregator()
    folder = await login(fleet, "dana", ROLE_ADMIN)

    async def rotate(*arguments):
        return await asyncio.to_thread(run, "certs", "rotate-ca", *arguments, "--state-dir", folder)

    assert "Not moved yet (1): dana" in (await rotate("start"))[1]
    assert "Phase: switched" in (await rotate("switch"))[1]
    assert "Take a new backup" in (await rotate("finish"))[1]
    assert (await rotate("undo"))[0] == 2
    assert "Phase: steady" in (await rotate())[1]


@on_sqlite
async def test_a_ca_near_its_end_is_flagged_until_it_is_replaced(aggregator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ctxcert_aggregator.admin.authority._CA_LIFETIME", timedelta(days=20))
        fleet = await aggregator()
    folder = await login(fleet, "r")
    now = datetime.now(UTC)

    node = await fleet.node("r")
    assert [flag.code for flag in node.flags] == ["ca_expiring"]
    assert node.ca_expires_at.ToDatetime(UTC) == trusted_by(folder)[0].not_valid_after_utc
    assert check_ca(load_identity(folder, ""), now).level == "warning"
    assert check_ca(load_identity(folder, ""), now + timedelta(days=21)).level == "problem"

    for name in ("start", "switch", "finish"):
        await step(fleet, name)
        await wake(folder)
    assert not (await fleet.node("r")).flags
    assert check_ca(load_identity(folder, ""), now).level == "ok"


@on_sqlite
async def test_a_released_client_renews_under_the_ca_that_it_knows_and_is_waited_for(aggregator):
    fleet = await aggregator()
    folder = await login(fleet, "r")
    await step(fleet, "start")
    moved = await wake(folder)

    async with moved.channel() as channel:
        grant = await IdentityServiceStub(channel).Renew(RenewRequest(signing_request=signing_request(new_key())))

    assert x509.load_pem_x509_certificate(grant.certificate.encode()).issuer == trusted_by(folder)[0].subject
    assert (await step(fleet)).not_moved == ["r"]
