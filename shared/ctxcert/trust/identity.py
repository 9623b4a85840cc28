"""A TLS identity, as its holder keeps and uses it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from ctxcert.errors import ConfigError
from ctxcert.rpc.options import tls_options
from ctxcert.system.state import IDENTITY_FILE, write_durably
from ctxcert.v1.identity_service_pb2 import Grant, RenewRequest, WhoAmIResponse
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub

_ADDRESS_FILE = "address"
_CA_FILE = "ca.pem"
CALL_LIMIT_S = 20


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return a private key as unencrypted PEM."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def read_key(pem: bytes, password: bytes | None = None) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic-curve key")
    return key


def signing_request(key: ec.EllipticCurvePrivateKey) -> str:
    """Return a certificate signing request as PEM. It has no subject, since the aggregator decides that."""
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()


def renew_request(key: ec.EllipticCurvePrivateKey) -> RenewRequest:
    return RenewRequest(signing_request=signing_request(key), saves_cas=True)


def pin_of(key: CertificatePublicKeyTypes) -> str:
    """Return the digest by which a join string names the CA's key."""
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def subject_part(certificate: x509.Certificate, part: x509.ObjectIdentifier) -> str:
    """Return one attribute of a certificate's subject, such as its common name. Empty if it has none."""
    attributes = certificate.subject.get_attributes_for_oid(part)
    return "".join(str(attribute.value) for attribute in attributes)


def is_due(certificate: x509.Certificate, now: datetime) -> bool:
    """Return whether to renew a certificate. That is at half its life, so a workstation can sleep through the rest."""
    start = certificate.not_valid_before_utc
    end = certificate.not_valid_after_utc
    return now >= start + (end - start) / 2


def tls_channel(address: str, ca: bytes, pem: bytes | None = None) -> grpc.aio.Channel:
    """Return a channel to an aggregator that `ca` signed for. `pem` is our own key and certificate, if we have one."""
    credentials = grpc.ssl_channel_credentials(root_certificates=ca, private_key=pem, certificate_chain=pem)
    return grpc.aio.secure_channel(address, credentials, tls_options())


@dataclass(frozen=True)
class Identity:
    """All that a node or a user needs to call the aggregator."""

    address: str  # of the aggregator
    ca: bytes  # the certificates of the CAs that it trusts. There are two during a rotation
    pem: bytes  # the private key and its certificate
    fallbacks: tuple[str, ...] = ()  # the addresses of its other replicas

    @property
    def addresses(self) -> list[str]:
        return [self.address, *self.fallbacks]

    def at(self, addresses: Sequence[str]) -> "Identity":
        """Return this identity with other addresses, of which the first is tried first."""
        return replace(self, address=addresses[0], fallbacks=tuple(addresses[1:]))

    def at_next_address(self) -> "Identity":
        """Return this identity with its first address moved to the end."""
        return self.at([*self.fallbacks, self.address])

    @property
    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(root_certificates=self.ca, private_key=self.pem, certificate_chain=self.pem)

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.pem)

    @property
    def name(self) -> str:
        return subject_part(self.certificate, x509.NameOID.COMMON_NAME)

    def channel(self) -> grpc.aio.Channel:
        return tls_channel(self.address, self.ca, self.pem)

    def save_addresses(self, folder: Path) -> None:
        lines = "".join(f"{address}\n" for address in self.addresses)
        write_durably(folder / _ADDRESS_FILE, lines.encode())

    def save(self, folder: Path) -> None:
        self.save_addresses(folder)
        write_durably(folder / _CA_FILE, self.ca)
        write_durably(folder / IDENTITY_FILE, self.pem)

    def needs_renewal(self, seen_as: WhoAmIResponse) -> bool:
        """Return whether to renew, by the aggregator's clock and its CAs. Release 0.2.0 names no CAs."""
        has_other_cas = seen_as.trusted_cas.encode() not in (b"", self.ca)
        return seen_as.ca_is_retiring or has_other_cas or is_due(self.certificate, seen_as.sent_at.ToDatetime(UTC))

    def save_renewal(self, folder: Path, key: ec.EllipticCurvePrivateKey, grant: Grant) -> "Identity":
        """Save a grant for a new key, and return the new identity.

        The CAs are saved first, so whoever shows an identity from a new CA is known to trust that CA.
        """
        renewed = replace(self, ca=grant.trusted_cas.encode() or self.ca, pem=key_pem(key) + grant.certificate.encode())
        write_durably(folder / _CA_FILE, renewed.ca)
        write_durably(folder / IDENTITY_FILE, renewed.pem)
        return renewed

    async def renewed(self, folder: Path) -> "Identity":
        """Get a certificate for a new key, save it and return the new identity.

        The old one stays good until it ends, so a lost answer or a full disk locks nobody out.
        """
        key = new_key()
        async with self.channel() as channel:
            grant = await IdentityServiceStub(channel).Renew(renew_request(key), timeout=CALL_LIMIT_S)
        return self.save_renewal(folder, key, grant)


def load_identity(folder: Path, fix: str) -> Identity:
    """Read the identity in a folder. If it is missing or damaged, raise ConfigError with this fix."""
    try:
        pem = (folder / IDENTITY_FILE).read_bytes()
        address, *fallbacks = (folder / _ADDRESS_FILE).read_text().split()
        ca = (folder / _CA_FILE).read_bytes()
        # Parsed only to find damage now, and not in the middle of a call.
        read_key(pem)
        x509.load_pem_x509_certificate(pem)
        x509.load_pem_x509_certificate(ca)
    except FileNotFoundError:
        raise ConfigError(f"{folder} holds no identity", fix) from None
    except OSError as error:
        raise ConfigError(f"cannot read the identity in {folder}: {error.strerror}", "try as root") from None
    except (ValueError, TypeError):
        raise ConfigError(f"the identity in {folder} is damaged", fix) from None
    return Identity(address=address, ca=ca, pem=pem, fallbacks=tuple(fallbacks))
