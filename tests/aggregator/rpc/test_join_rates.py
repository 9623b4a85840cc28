"""The limits on joining hold back those without a token, and let a roll-out through."""

import asyncio
from collections import Counter

import grpc
import pytest

from ctxcert import limits
from ctxcert.trust import identity as identities
from ctxcert.v1.identity_service_pb2 import JoinRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_aggregator.admin.authority import load_authority
from ctxcert_aggregator.rpc.join_rates import JoinRates

on_sqlite = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)


def test_each_limit_has_its_burst_and_its_rate():
    rates = JoinRates()

    def allowed(token_id, peers, now_s):
        return sum(rates.allows(token_id, peer, now_s) for peer in peers)

    one_host = [f"ipv4:192.0.2.1:{port}" for port in range(3000)]
    many_hosts = [f"ipv6:[2001:db8::{number:x}]:1" for number in range(3000)]
    assert allowed("", one_host, now_s=100) == 20
    assert allowed("", many_hosts, now_s=100) == 180
    assert allowed("t", one_host, now_s=100) == 2000
    assert allowed("u", one_host[:1], now_s=100) == 1
    assert allowed("", one_host, now_s=105) == 5
    assert allowed("t", one_host, now_s=105) == 100
    assert allowed("", many_hosts, now_s=10_000) == 200


async def join_at_once(fleet, address, secrets):
    """Send one join for each secret, with no retry, as release 0.2.0 does. Count the outcomes."""
    request = identities.signing_request(identities.new_key())
    async with identities.tls_channel(address, load_authority(fleet.state).pem) as channel:
        join = IdentityServiceStub(channel).Join
        calls = [
            join(JoinRequest(secret=secret, name=f"n{number}", signing_request=request, as_agent=True))
            for number, secret in enumerate(secrets)
        ]
        return Counter([await call.code() for call in calls])


@on_sqlite
@pytest.mark.parametrize("hosts", [30, pytest.param(1000, marks=pytest.mark.long)])
async def test_a_roll_out_gets_through_from_an_address_that_is_over_its_limit(aggregator, hosts):
    fleet = await aggregator()
    token = await fleet.token(uses=hosts)

    wrong = await join_at_once(fleet, token.address, ["wrong"] * 100)
    honest = await join_at_once(fleet, token.address, [token.secret] * hosts)

    assert wrong[grpc.StatusCode.INVALID_ARGUMENT] >= 20
    assert wrong[grpc.StatusCode.RESOURCE_EXHAUSTED] > 50
    assert honest == {grpc.StatusCode.OK: hosts}


@on_sqlite
async def test_a_host_that_is_held_back_tries_again(aggregator, monkeypatch):
    monkeypatch.setattr(limits, "TOKEN_JOINS_BURST", 1)
    monkeypatch.setattr(limits, "TOKEN_JOINS_PER_S", 2)
    fleet = await aggregator()
    token = await fleet.token(uses=2)

    joined = await asyncio.gather(fleet.join("a", token), fleet.join("b", token))

    assert [each.name for each in joined] == ["a", "b"]
