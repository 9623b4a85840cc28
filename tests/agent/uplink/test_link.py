"""The link, against an aggregator that ends its calls as the test wants."""

import asyncio

import grpc
import pytest

from ctxcert.rpc.refusals import REMOVED_METADATA
from ctxcert.v1.agent_service_pb2 import AggregatorMessage, BackendReport, CellReport
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceServicer, add_AgentServiceServicer_to_server
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, STATE_REVOKED, STATE_STALE
from ctxcert.v1.certificate_service_pb2 import Update
from ctxcert.v1.certificate_service_pb2_grpc import (
    CertificateServiceServicer,
    add_CertificateServiceServicer_to_server,
)
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.answer_feed import HungUp
from ctxcert_agent.uplink.link import Link
from ctxcert_agent.worker.abilities import ABILITIES
from tests.support.signed_records import answer, record


class Aggregator(AgentServiceServicer, CertificateServiceServicer):
    """Aborts at the hello, after the welcome, or in the stream of answers."""

    def __init__(self, abort_at, code=grpc.StatusCode.UNAVAILABLE, details="", metadata=()):
        self._abort_at = abort_at
        self._status = (code, details, metadata)
        self.hello = None

    async def Work(self, requests, context):
        self.hello = (await context.read()).hello
        if self._abort_at == "hello":
            await context.abort(*self._status)
        await context.write(AggregatorMessage(welcome={"lease_s": 60}))
        if self._abort_at == "work":
            await context.abort(*self._status)
        await asyncio.Future()

    async def Watch(self, request, context):
        if self._abort_at == "answers":
            await context.abort(*self._status)
        await asyncio.Future()


async def connect_until_hung_up(aggregator, folder, cache=None):
    server = grpc.aio.server()
    add_AgentServiceServicer_to_server(aggregator, server)
    add_CertificateServiceServicer_to_server(aggregator, server)
    server.add_insecure_port(f"unix:{folder}/s")
    await server.start()
    link = Link("a", Settings(folder, [], {}), Spool(folder), lambda: None, cache)
    try:
        with pytest.raises(HungUp):
            await link.connect(grpc.aio.insecure_channel(f"unix:{folder}/s"))
    finally:
        await server.stop(None)


async def test_the_hello_says_what_the_agent_can_do(folder):
    aggregator = Aggregator("hello")

    await connect_until_hung_up(aggregator, folder)

    assert list(aggregator.hello.abilities) == sorted(ABILITIES)
    assert "TURN_KIND_COLD" in aggregator.hello.abilities


@pytest.mark.parametrize("abort_at", ["hello", "work", "answers"])
@pytest.mark.parametrize(
    ("code", "details", "metadata", "state"),
    [
        (grpc.StatusCode.FAILED_PRECONDITION, "other words", REMOVED_METADATA, STATE_REVOKED),
        (grpc.StatusCode.FAILED_PRECONDITION, "a was removed from the fleet", (), STATE_REVOKED),
        (grpc.StatusCode.UNAUTHENTICATED, "a was removed from the fleet", (), STATE_REVOKED),
        (grpc.StatusCode.UNAUTHENTICATED, "its identity was replaced", (), STATE_STALE),
        (grpc.StatusCode.UNAVAILABLE, "shutting down", (), STATE_CERTIFIED),
    ],
    ids=["the code alone", "the sentence alone", "the sentence in a refusal", "another refusal", "an outage"],
)
async def test_removal_revokes_a_refusal_makes_stale_and_an_outage_changes_nothing(
    folder, abort_at, code, details, metadata, state
):
    cache = AnswerCache("a", folder, folder / "keys.pem")
    cache.update_cells([BackendReport(name="url", cells=[CellReport(cell=record().cell)])])
    cache.receive(Update(node="a", answers=[answer(record())]))

    await connect_until_hung_up(Aggregator(abort_at, code, details, metadata), folder, cache)

    assert [served.state for served in await cache.answers("a")] == [state]
