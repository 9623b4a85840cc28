"""The join string, and trading it for an identity. The pin proves the aggregator, and the secret proves us."""

import asyncio
import re
import socket
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
import tenacity
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc.addresses import split_address
from ctxcert.rpc.dialling import NO_ANSWER
from ctxcert.system.state import write_durably
from ctxcert.text.times import format_moment
from ctxcert.trust import identity as identities
from ctxcert.trust.identity import CALL_LIMIT_S, Identity
from ctxcert.v1.identity_service_pb2 import Grant, JoinRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub

_BUSY = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED)  # too many are joining
_PATIENCE_S = 60  # how long to try again then


@dataclass(frozen=True)
class JoinString:
    address: str
    pin: str  # of the aggregator's CA
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return f"ctxcert://{self.address}/{self.pin}/{self.secret}"


def parse_join_string(text: str) -> JoinString:
    match = re.fullmatch(r"ctxcert://([^/]+)/([0-9a-f]{64})/([0-9a-f]{32})", text.strip())
    if not match or not _is_address(match[1]):
        raise ConfigError("that is not a whole join string", "`ctxcert token create` prints one that starts ctxcert://")
    return JoinString(address=match[1], pin=match[2], secret=match[3])


def _is_address(text: str) -> bool:
    try:
        split_address(text)
    except ValueError:
        return False
    return True


async def join(token: JoinString, name: str, folder: Path, *, as_agent: bool) -> Identity:
    """Trade a join string for an identity, and save that in `folder`."""
    ca = await asyncio.to_thread(_pinned_ca, token)
    # The key is saved before the call, so that the same command works again if the answer is lost.
    pending = folder / "joining.key"
    try:
        if not pending.exists():
            write_durably(pending, identities.key_pem(identities.new_key()))
        key = identities.read_key(pending.read_bytes())
        request = JoinRequest(
            secret=token.secret, name=name, signing_request=identities.signing_request(key), as_agent=as_agent
        )
        grant = await _ask_to_join(token.address, ca, request)
        pem = identities.key_pem(key) + grant.certificate.encode()
        trusted = grant.trusted_cas.encode() or ca
        identity = Identity(address=grant.address, ca=trusted, pem=pem, fallbacks=tuple(grant.fallbacks))
        identity.save(folder)
        pending.unlink()
    except OSError as error:
        raise CannotMeasure(f"cannot write to {folder}: {error.strerror}", "fix that and join again") from None
    except grpc.aio.AioRpcError as error:
        if error.code() in NO_ANSWER or _is_busy(error):
            raise CannotMeasure(f"could not join at {token.address}: {error.details()}") from None
        raise ConfigError(f"the aggregator refused: {error.details()}") from None
    return identity


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, grpc.aio.AioRpcError) and error.code() in _BUSY


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_busy),
    wait=tenacity.wait_random_exponential(max=10),
    stop=tenacity.stop_after_delay(_PATIENCE_S),
    reraise=True,
)
async def _ask_to_join(address: str, ca: bytes, request: JoinRequest) -> Grant:
    async with identities.tls_channel(address, ca) as channel:
        grant: Grant = await IdentityServiceStub(channel).Join(request, timeout=CALL_LIMIT_S)
    return grant


def _pinned_ca(token: JoinString) -> bytes:
    """Fetch the CA certificate that the join string names, as PEM.

    Nothing is sent on this connection. The secret later goes only to a server that this CA has signed for.
    """
    chain = _offered_chain(token.address)
    pinned = [certificate for certificate in chain if identities.pin_of(certificate.public_key()) == token.pin]
    if not pinned:
        raise ConfigError(
            f"the server at {token.address} has another CA than the join string names, so the token was not sent",
            "check the address, or make a new token on that aggregator",
        )
    server = chain[0]
    now = datetime.now(UTC)
    if not server.not_valid_before_utc <= now <= server.not_valid_after_utc:
        raise CannotMeasure(f"this host's clock says {format_moment(now)}, far from the aggregator's", "set it")
    return pinned[0].public_bytes(Encoding.PEM)


def _offered_chain(address: str) -> list[x509.Certificate]:
    """Return the certificates that a server shows, its own first. None of them is verified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(split_address(address), CALL_LIMIT_S) as plain, context.wrap_socket(plain) as tls:
            return _chain_of(tls)
    except (OSError, ValueError) as error:
        raise CannotMeasure(
            f"cannot reach the aggregator's join port at {address}: {error}", "check that it runs and the port is open"
        ) from None


def _chain_of(tls: Any) -> list[x509.Certificate]:
    if hasattr(tls, "get_unverified_chain"):  # public from Python 3.13
        return [x509.load_der_x509_certificate(der) for der in tls.get_unverified_chain()]
    chain = tls._sslobj.get_unverified_chain() or []
    return [x509.load_pem_x509_certificate(certificate.public_bytes().encode()) for certificate in chain]
