"""Checking an agent's link to the aggregator: that it answers, TLS, and the clock."""

import asyncio
import itertools
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509

from ctxcert.rpc.constants import BEHIND_TOLERANCE_S, CA_WARNING, CLOCK_TOLERANCE_S
from ctxcert.text.times import format_moment
from ctxcert.trust.handshake import handshake_refusal
from ctxcert.trust.identity import CALL_LIMIT_S, Identity
from ctxcert.v1.identity_service_pb2 import WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_cli.checks.results import OK, PROBLEM, WARNING, CheckResult, ok, problem, warning

_AGGREGATOR = "aggregator"  # the topic of the results that say whether a replica answers


async def check_link(identity: Identity, folder: Path) -> list[CheckResult]:
    """Call every replica. The agent needs only one, so if one answers, another that does not is only a warning."""
    checks = [_check_replica(identity.at([address]), folder) for address in identity.addresses]
    by_replica = await asyncio.gather(*checks)
    results = list(dict.fromkeys(itertools.chain.from_iterable(by_replica)))
    if any(result.topic == _AGGREGATOR and result.level == OK for result in results):
        return [_outage_as_warning(result) for result in results]
    return results


def check_ca(identity: Identity, now: datetime) -> CheckResult:
    """Say when the CA ends. During a rotation this host trusts two, and either may still be needed."""
    ends = min(ca.not_valid_after_utc for ca in x509.load_pem_x509_certificates(identity.ca))
    fix = "Replace it with `ctxcert certs rotate-ca`, through to the step `finish`."
    if ends < now:
        text = f"The fleet's CA ended at {format_moment(ends)}."
        return problem("ca", text, f"{fix} A host that has not moved must then join again.")
    if ends - now < CA_WARNING:
        return warning("ca", f"The fleet's CA ends at {format_moment(ends)}, and every link with it.", fix)
    return ok("ca", f"the fleet's CA lasts until {format_moment(ends)}")


def _outage_as_warning(result: CheckResult) -> CheckResult:
    if result.topic == _AGGREGATOR and result.level == PROBLEM:
        return replace(result, level=WARNING)
    return result


async def _check_replica(identity: Identity, folder: Path) -> list[CheckResult]:
    try:
        async with identity.channel() as channel:
            answer = await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest(), timeout=CALL_LIMIT_S)
    except grpc.aio.AioRpcError as error:
        return [await _explain_failure(identity, folder, error)]
    until = format_moment(identity.certificate.not_valid_after_utc)
    return [
        ok(_AGGREGATOR, f"{identity.address} runs ctxcert {answer.version}"),
        ok("tls", f"known as {answer.name}, with an identity until {until}"),
        _check_clock(answer.sent_at.ToDatetime(UTC), identity.address),
    ]


async def _explain_failure(identity: Identity, folder: Path, error: grpc.aio.AioRpcError) -> CheckResult:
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
    if refusal := await handshake_refusal(identity, folder):
        details = f"no TLS handshake: {refusal}"
    # gRPC gives a failed handshake and a closed port the same code, so only its own text tells them apart.
    if "handshake" in details.lower():
        fix = f"Check this host's clock, and that the address is this fleet's. If it was set up afresh: {rejoin}"
        return problem("tls", f"{identity.address}: {details}", fix)
    fix = "Start it and open its port. If it has moved, set `aggregator` in the agent's config."
    return problem(_AGGREGATOR, f"{identity.address} does not answer: {details}", fix)


def _check_clock(aggregator_time: datetime, address: str) -> CheckResult:
    skew_s = (datetime.now(UTC) - aggregator_time).total_seconds()
    if -BEHIND_TOLERANCE_S <= skew_s <= CLOCK_TOLERANCE_S:
        return ok("clock", "in step with the aggregator's")
    direction = "ahead of" if skew_s > 0 else "behind"
    text = f"{abs(skew_s):.0f} s {direction} the aggregator's at {address}"
    fix = "Turn on NTP on both hosts, as with `timedatectl set-ntp true`."
    if abs(skew_s) <= CLOCK_TOLERANCE_S:
        return warning("clock", f"{text}, so readers with a maximum age get no tokens", fix)
    return problem("clock", text, fix)
