"""Checking an agent's link to the aggregator: that it answers, TLS, and the clock."""

import asyncio
import itertools
from dataclasses import replace
from datetime import UTC, datetime

import grpc

from ctxcert.rpc.constants import CLOCK_TOLERANCE_S
from ctxcert.text.times import format_moment
from ctxcert.trust.identity import CALL_LIMIT_S, Identity
from ctxcert.v1.identity_service_pb2 import WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_cli.checks.results import OK, PROBLEM, WARNING, CheckResult, ok, problem

_AGGREGATOR = "aggregator"  # the topic of the results that say whether a replica answers


async def check_link(identity: Identity) -> list[CheckResult]:
    """Call every replica. The agent needs only one, so if one answers, another that does not is only a warning."""
    by_replica = await asyncio.gather(*(_check_replica(identity.at([address])) for address in identity.addresses))
    results = list(dict.fromkeys(itertools.chain.from_iterable(by_replica)))
    if any(result.topic == _AGGREGATOR and result.level == OK for result in results):
        return [_outage_as_warning(result) for result in results]
    return results


def _outage_as_warning(result: CheckResult) -> CheckResult:
    if result.topic == _AGGREGATOR and result.level == PROBLEM:
        return replace(result, level=WARNING)
    return result


async def _check_replica(identity: Identity) -> list[CheckResult]:
    try:
        async with identity.channel() as channel:
            answer = await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest(), timeout=CALL_LIMIT_S)
    except grpc.aio.AioRpcError as error:
        return [_explain_failure(identity, error)]
    until = format_moment(identity.certificate.not_valid_after_utc)
    return [
        ok(_AGGREGATOR, f"{identity.address} runs ctxcert {answer.version}"),
        ok("tls", f"known as {answer.name}, with an identity until {until}"),
        _check_clock(answer.sent_at.ToDatetime(UTC), identity.address),
    ]


def _explain_failure(identity: Identity, error: grpc.aio.AioRpcError) -> CheckResult:
    details = error.details() or ""
    rejoin = f"Join again with a token from `ctxcert token create --name {identity.name}`."
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return problem("tls", details, rejoin)
    certificate = identity.certificate
    now = datetime.now(UTC)
    if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
        until = format_moment(certificate.not_valid_after_utc)
        text = f"This host's clock says {format_moment(now)}, and its identity lasts until {until}."
        return problem("tls", text, f"Set the clock, if it is wrong. Otherwise: {rejoin}")
    # gRPC gives a failed handshake and a closed port the same code, so only its own text tells them apart.
    if "handshake" in details.lower():
        fix = f"Check this host's clock, and that the address is this fleet's. If it was set up afresh: {rejoin}"
        return problem("tls", f"{identity.address}: {details}", fix)
    fix = "Start it and open its port. If it has moved, set `aggregator` in the agent's config."
    return problem(_AGGREGATOR, f"{identity.address} does not answer: {details}", fix)


def _check_clock(aggregator_time: datetime, address: str) -> CheckResult:
    skew_s = (datetime.now(UTC) - aggregator_time).total_seconds()
    if abs(skew_s) <= CLOCK_TOLERANCE_S:
        return ok("clock", "in step with the aggregator's")
    direction = "ahead of" if skew_s > 0 else "behind"
    text = f"{abs(skew_s):.0f} s {direction} the aggregator's at {address}"
    return problem("clock", text, "Turn on NTP on both hosts, as with `timedatectl set-ntp true`.")
