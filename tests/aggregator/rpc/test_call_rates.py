"""One identity that calls too often is refused, and nobody else is."""

from types import SimpleNamespace

import grpc
import pytest

from ctxcert import limits
from ctxcert.v1.certificate_service_pb2 import ListKeysRequest, Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER

QUERY = Query(node="a", model="m")


async def accepted(method, request, count):
    return [await method(request).code() for _ in range(count)].count(grpc.StatusCode.OK)


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
async def test_each_identity_has_one_rate_for_questions_and_one_for_other_calls(aggregator, monkeypatch):
    fleet = await aggregator()
    tokens = [await fleet.token(role=ROLE_READER) for _ in range(8)]
    clock = SimpleNamespace(monotonic=lambda: 1e9)
    monkeypatch.setattr("ctxcert_aggregator.rpc.access.time", clock)
    monkeypatch.setattr(limits, "MEMBER_GETS_PER_S", 2)
    monkeypatch.setattr(limits, "MEMBER_CALLS_PER_S", 1)
    first, second, *_ = [await fleet.join(f"r{n}", token, as_agent=False) for n, token in enumerate(tokens)]

    async with first.channel() as channel, second.channel() as other_channel:
        greedy = CertificateServiceStub(channel)
        assert await accepted(greedy.ListKeys, ListKeysRequest(), 20) == 5
        with pytest.raises(grpc.aio.AioRpcError, match="r0 makes over 1 calls other than") as refusal:
            await greedy.Watch(WatchRequest()).read()
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert await accepted(greedy.Get, QUERY, 20) == 10
        assert await accepted(CertificateServiceStub(other_channel).Get, QUERY, 10) == 10

        clock.monotonic = lambda: 1e9 + 2
        assert await accepted(greedy.Get, QUERY, 20) == 4
