"""A TLS identity, as its holder keeps and uses it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from ctxcert.errors import ConfigError
from ctxcert.rpc.network import tls_options
from ctxcert.system.state import write_durably
from ctxcert.v1.identity_service_pb2 import RenewRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub

IDENTITY_FILE = "identity.pem"  # the key and its certificate, so that one rename replaces both
CALL_LIMIT_S = 20


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def read_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic-curve key")
    return key


def signing_request(key: ec.EllipticCurvePrivateKey) -> str:
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()


def pin_of(key: CertificatePublicKeyTypes) -> str:
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def subject_part(certificate: x509.Certificate, part: x509.ObjectIdentifier) -> str:
    return "".join(str(found.value) for found in certificate.subject.get_attributes_for_oid(part))


def is_due(certificate: x509.Certificate, now: datetime) -> bool:
    """At half-life, so that a workstation can sleep through the other half."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return now >= start + (end - start) / 2


def tls_channel(address: str, ca: bytes, pem: bytes | None = None) -> grpc.aio.Channel:
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca, pem, pem), tls_options())


@dataclass(frozen=True)
class Identity:
    address: str  # of the aggregator
    ca: bytes
    pem: bytes
    fallbacks: tuple[str, ...] = ()  # the addresses of its other replicas

    @property
    def addresses(self) -> list[str]:
        return [self.address, *self.fallbacks]

    def at(self, addresses: Sequence[str]) -> "Identity":
        return replace(self, address=addresses[0], fallbacks=tuple(addresses[1:]))

    def at_next_address(self) -> "Identity":
        return self.at([*self.fallbacks, self.address])

    @property
    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.pem, self.pem)

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.pem)

    @property
    def name(self) -> str:
        return subject_part(self.certificate, x509.NameOID.COMMON_NAME)

    def channel(self) -> grpc.aio.Channel:
        return tls_channel(self.address, self.ca, self.pem)

    def save_addresses(self, folder: Path) -> None:
        write_durably(folder / "address", "".join(f"{address}\n" for address in self.addresses).encode())

    def save(self, folder: Path) -> None:
        self.save_addresses(folder)
        write_durably(folder / "ca.pem", self.ca)
        write_durably(folder / IDENTITY_FILE, self.pem)

    async def renewed(self, folder: Path) -> "Identity":
        """The old one stays good until it ends, so a lost answer or a full disk locks nobody out."""
        key = new_key()
        async with self.channel() as channel:
            request = RenewRequest(signing_request=signing_request(key))
            grant = await IdentityServiceStub(channel).Renew(request, timeout=CALL_LIMIT_S)
        renewed = replace(self, pem=key_pem(key) + grant.certificate.encode())
        write_durably(folder / IDENTITY_FILE, renewed.pem)
        return renewed


def load_identity(folder: Path, remedy: str) -> Identity:
    try:
        pem = (folder / IDENTITY_FILE).read_bytes()
        address, *fallbacks = (folder / "address").read_text().split()
        identity = Identity(address, (folder / "ca.pem").read_bytes(), pem, tuple(fallbacks))
        read_key(pem)
        x509.load_pem_x509_certificate(pem)
        x509.load_pem_x509_certificate(identity.ca)
    except FileNotFoundError:
        raise ConfigError(f"{folder} holds no identity", remedy) from None
    except OSError as error:
        raise ConfigError(f"cannot read the identity in {folder}: {error.strerror}", "try as root") from None
    except (ValueError, TypeError):
        raise ConfigError(f"the identity in {folder} is damaged", remedy) from None
    return identity
