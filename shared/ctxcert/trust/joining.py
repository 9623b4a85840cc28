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
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.rpc.network import split_address
from ctxcert.system.state import write_durably
from ctxcert.text.times import format_moment
from ctxcert.trust import identity as identities
from ctxcert.trust.identity import CALL_LIMIT_S, Identity
from ctxcert.v1.identity_service_pb2 import JoinRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub


@dataclass(frozen=True)
class JoinString:
    address: str
    pin: str
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return f"ctxcert://{self.address}/{self.pin}/{self.secret}"


def parse_join_string(text: str) -> JoinString:
    match = re.fullmatch(r"ctxcert://([^/]+)/([0-9a-f]{64})/([0-9a-f]{32})", text.strip())
    try:
        split_address(match[1] if match else "")
    except ValueError:
        match = None
    if not match:
        raise ConfigError("that is not a whole join string; `ctxcert token create` prints one that starts ctxcert://")
    return JoinString(*match.groups())


async def join(token: JoinString, name: str, folder: Path, *, as_agent: bool) -> Identity:
    ca = await asyncio.to_thread(_pinned_ca, token)
    # The key is kept from before the call, so that after a lost answer the same command works again.
    pending = folder / "joining.key"
    try:
        if not pending.exists():
            write_durably(pending, identities.key_pem(identities.new_key()))
        key = identities.read_key(pending.read_bytes())
        request = JoinRequest(
            secret=token.secret, name=name, signing_request=identities.signing_request(key), as_agent=as_agent
        )
        async with identities.tls_channel(token.address, ca) as channel:
            grant = await IdentityServiceStub(channel).Join(request, timeout=CALL_LIMIT_S)
        pem = identities.key_pem(key) + grant.certificate.encode()
        identity = Identity(grant.address, ca, pem, tuple(grant.fallbacks))
        identity.save(folder)
        pending.unlink()
    except OSError as error:
        raise CannotMeasure(f"cannot write to {folder}: {error.strerror}; mend that and join again") from None
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise CannotMeasure(f"could not join at {token.address}: {error.details()}") from None
        raise ConfigError(f"the aggregator refused: {error.details()}") from None
    return identity


def _pinned_ca(token: JoinString) -> bytes:
    """Nothing is sent on this connection. The secret goes only to a server that the pinned CA vouches for."""
    chain = _offered_chain(token.address)
    ca = next((each for each in chain if identities.pin_of(each.public_key()) == token.pin), None)
    if ca is None:
        raise ConfigError(
            f"the server at {token.address} has another CA than the join string names, so the token was not sent; "
            "check the address, or make a new token on that aggregator"
        )
    now = datetime.now(UTC)
    if not chain[0].not_valid_before_utc <= now <= chain[0].not_valid_after_utc:
        raise CannotMeasure(f"this host's clock says {format_moment(now)}, far from the aggregator's; set it")
    return ca.public_bytes(Encoding.PEM)


def _offered_chain(address: str) -> list[x509.Certificate]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(split_address(address), CALL_LIMIT_S) as plain:
            tls: Any = context.wrap_socket(plain)
            with tls:
                if hasattr(tls, "get_unverified_chain"):  # public from Python 3.13
                    return [x509.load_der_x509_certificate(der) for der in tls.get_unverified_chain()]
                chain = tls._sslobj.get_unverified_chain() or []
                return [x509.load_pem_x509_certificate(each.public_bytes().encode()) for each in chain]
    except (OSError, ValueError) as error:
        raise CannotMeasure(
            f"cannot reach the aggregator's join port at {address}: {error}; check that it runs and the port is open"
        ) from None
