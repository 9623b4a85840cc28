"""Telling an aggregator that refuses an identity in the TLS handshake from one that is away.

gRPC reports both as "unavailable", and its server sends no TLS alert. So the handshake is made again here.
"""

import asyncio
import contextlib
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from ctxcert.rpc.addresses import split_address
from ctxcert.rpc.constants import SERVER_NAME
from ctxcert.system.state import IDENTITY_FILE
from ctxcert.text.times import format_moment
from ctxcert.trust.identity import Identity, subject_part

_LIMIT_S = 3


async def handshake_refusal(identity: Identity, folder: Path) -> str | None:
    """Return why the aggregator and the identity in a folder cannot talk. None if they can, or it is away.

    A refusal must happen twice, since an aggregator that stops in the middle of a handshake looks the same once.
    """
    if await _try_handshake(identity, folder):
        return await _try_handshake(identity, folder)
    return None


async def _try_handshake(identity: Identity, folder: Path) -> str | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # no call is made, and the outcome can only withdraw certificates
    context.set_alpn_protocols(["h2"])
    host, port = split_address(identity.address)
    try:
        context.load_cert_chain(folder / IDENTITY_FILE)
        async with asyncio.timeout(_LIMIT_S):
            reader, writer = await asyncio.open_connection(host, port, ssl=context, server_hostname=SERVER_NAME)
            try:
                shown = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
                return await _refusal_by(x509.load_der_x509_certificate(shown), reader, identity)
            finally:
                writer.transport.abort()
    except (OSError, ValueError):
        return None


async def _refusal_by(server: x509.Certificate, reader: asyncio.StreamReader, identity: Identity) -> str | None:
    if subject_part(server, x509.NameOID.COMMON_NAME) != SERVER_NAME:
        return None  # some other server, such as a captive portal
    if not _is_signed_by_any(server, identity.ca):
        return "the aggregator has a CA that this host does not trust; check its address, or join again"
    now = datetime.now(UTC)
    if not server.not_valid_before_utc <= now <= server.not_valid_after_utc:
        return f"this host's clock says {format_moment(now)}, far from the aggregator's"
    for ca in x509.load_pem_x509_certificates(identity.ca):
        if ca.subject == server.issuer and ca.not_valid_after_utc < now:
            return f"the fleet's CA ended at {format_moment(ca.not_valid_after_utc)}"
    # In TLS 1.3 the server checks our certificate last. If it accepts that, it begins HTTP/2; if not, it hangs up.
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        if await reader.read(1):
            return None
    start = format_moment(identity.certificate.not_valid_before_utc)
    end = format_moment(identity.certificate.not_valid_after_utc)
    return f"the TLS handshake refuses this identity, valid from {start} to {end}; check both clocks, or join again"


def _is_signed_by_any(certificate: x509.Certificate, cas: bytes) -> bool:
    for ca in x509.load_pem_x509_certificates(cas):
        with contextlib.suppress(ValueError, TypeError, InvalidSignature):
            certificate.verify_directly_issued_by(ca)
            return True
    return False
