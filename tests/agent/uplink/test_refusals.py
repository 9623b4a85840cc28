"""An agent that TLS keeps out serves nothing as valid, one whose aggregator is away goes on, and clock jumps pass."""

import asyncio
import dataclasses
from datetime import UTC, datetime, timedelta

import pytest
from structlog.testing import capture_logs

from ctxcert.trust.handshake import handshake_refusal
from ctxcert.trust.identity import load_identity
from ctxcert.v1.admin_service_pb2 import RevokeCertificateRequest
from ctxcert.v1.answer_pb2 import STATE_PROVISIONAL, STATE_REVOKED, STATE_STALE
from ctxcert_aggregator.admin.authority import load_authority, new_authority
from ctxcert_cli.checks.link import check_link
from tests.support.fleet_in_process import until
from tests.support.linked_agent import agent_with_a_record, reissued, until_gone

pytestmark = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)


async def test_an_agent_that_tls_keeps_out_serves_nothing_as_valid_until_it_is_let_in(aggregator):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    good = load_identity(agent.folder, "")
    ours = load_authority(fleet.state)
    other = new_authority(datetime.now(UTC))

    for bad, words in [
        (reissued(good, ours, -91), "identity has expired"),
        (reissued(good, ours, 50), "the TLS handshake refuses this identity"),
        (reissued(good, other, 0), "the TLS handshake refuses this identity"),
        (dataclasses.replace(good, ca=other.pem), "a CA that this host does not trust"),
    ]:
        bad.save(agent.folder)
        async with agent.running():
            answer = await agent.answer_once(STATE_STALE)
        assert words in answer.reason
        assert not answer.provisional_context
        assert [(each.topic, each.level) for each in await check_link(bad, agent.folder)] == [("tls", "problem")]

        good.save(agent.folder)
        async with agent.running():
            assert (await agent.answer_once(STATE_PROVISIONAL)).provisional_context
        await until_gone(fleet, "a")


async def test_an_aggregator_that_is_away_leaves_the_agent_serving(aggregator):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    identity = load_identity(agent.folder, "")
    assert await handshake_refusal(identity, agent.folder) is None
    await fleet.close()

    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as forwarder:
        _, port = forwarder.sockets[0].getsockname()
        with capture_logs() as logs:

            async def has_tried_both():
                return sum(entry["event"] == "no link to the aggregator" for entry in logs) >= 2

            async with agent.running([identity.address, f"127.0.0.1:{port}"]):
                await until(has_tried_both)

    assert [each.state for each in await agent.cache.answers("a")] == [STATE_PROVISIONAL]


@pytest.mark.parametrize("days", [50, pytest.param(89, marks=pytest.mark.long)])
async def test_an_identity_that_was_renewed_while_both_clocks_were_ahead_works_afterwards(
    aggregator, monkeypatch, days
):
    fleet = await aggregator()
    agent = await agent_with_a_record(fleet)
    before = load_identity(agent.folder, "")

    class Ahead:
        @staticmethod
        def now(zone):
            return datetime.now(zone) + timedelta(days=days)

    async def has_renewed():
        return load_identity(agent.folder, "").pem != before.pem

    with monkeypatch.context() as jump:
        for module in ("ctxcert_agent.uplink.link", "ctxcert_aggregator.rpc.identities"):
            jump.setattr(f"{module}.datetime", Ahead)
        async with agent.running():
            await until(has_renewed)
    await until_gone(fleet, "a")
    await fleet.admin.RevokeCertificate(RevokeCertificateRequest(sequence=1, reason="a fan had failed"))

    async with agent.running():
        assert "a fan had failed" in (await agent.answer_once(STATE_REVOKED)).reason
    assert [entry.action for entry in await fleet.audit()].count("identity.renew") == 1
