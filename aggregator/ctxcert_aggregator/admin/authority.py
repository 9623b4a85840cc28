"""The fleet's TLS certificate authority. It signs identities, and nothing else."""

import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ctxcert.errors import ConfigError
from ctxcert.rpc.constants import SERVER_NAME
from ctxcert.system.state import write_durably
from ctxcert.trust.identity import key_pem, new_key, pin_of, read_key
from ctxcert_aggregator.admin.file_names import AUTHORITY_FILE
from ctxcert_aggregator.rules.rotation import StoredCa

_CA_LIFETIME = timedelta(days=30 * 365)
# Agents check the server's certificate against their own clocks, and one that is behind must still connect.
_SERVER_LEEWAY = timedelta(days=30)


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    @property
    def name(self) -> str:
        """The issuer that its identities state."""
        return self.certificate.subject.rfc4514_string()

    @property
    def pin(self) -> str:
        return pin_of(self.certificate.public_key())

    @property
    def secret(self) -> bytes:
        """The password of the keys in the store. That of the CA in the state directory is used, even once replaced."""
        seed = self.key.private_numbers().private_value.to_bytes(32)
        derivation = HKDF(hashes.SHA256(), length=32, salt=None, info=b"ctxcert signing key")
        return derivation.derive(seed).hex().encode()

    def stored(self, secret: bytes) -> StoredCa:
        """Return this CA as the store keeps it, with its key encrypted."""
        encryption = serialization.BestAvailableEncryption(secret)
        return StoredCa(self.pem, self.key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))

    def client_identity(
        self,
        key: ec.EllipticCurvePublicKey,
        name: str,
        enrolment: str,
        now: datetime,
        lifetime: timedelta,
        since: datetime | None = None,
    ) -> str:
        """Return a client's certificate as PEM, valid from `since` or else from now.

        It names no role, since that is read from the store on every call.
        """
        subject = _name(name, x509.NameAttribute(NameOID.SERIAL_NUMBER, enrolment))
        start = (since or now) - min(lifetime / 10, timedelta(hours=1))
        builder = _builder(subject, issuer=self.certificate.subject, key=key, start=start, end=now + lifetime)
        return self._sign(builder, ExtendedKeyUsageOID.CLIENT_AUTH).decode()

    def server_identity(
        self, host: str, lifetime: timedelta, client_roots: bytes | None
    ) -> grpc.ServerCertificateConfiguration:
        key = new_key()
        now = datetime.now(UTC)
        builder = _builder(
            _name(SERVER_NAME),
            issuer=self.certificate.subject,
            key=key.public_key(),
            start=now - _SERVER_LEEWAY,
            end=now + lifetime,
        )
        names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME), _host_name(host)])
        builder = builder.add_extension(names, critical=False)
        chain = self._sign(builder, ExtendedKeyUsageOID.SERVER_AUTH) + self.pem  # a joining node has only the pin
        return grpc.ssl_server_certificate_configuration([(key_pem(key), chain)], client_roots)

    def _sign(self, builder: x509.CertificateBuilder, purpose: x509.ObjectIdentifier) -> bytes:
        return (
            builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
            .sign(self.key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )


class ServerTrust(NamedTuple):
    shown: Authority  # signs the server's certificate
    accepted: bytes  # the CAs of the clients that are let in, as PEM


def server_credentials(
    current: Callable[[], ServerTrust], host: str, lifetime: timedelta, *, mutual: bool
) -> grpc.ServerCredentials:
    """Return credentials that get a new key and certificate at half-life, and whenever `current` gives other CAs.

    The key and the certificate are only ever in memory.
    """
    issued_at = datetime.now(UTC)
    trust = current()

    def issue() -> grpc.ServerCertificateConfiguration:
        return trust.shown.server_identity(host, lifetime, trust.accepted if mutual else None)

    def renew() -> grpc.ServerCertificateConfiguration | None:
        nonlocal issued_at, trust
        now = datetime.now(UTC)
        is_fresh = issued_at <= now < issued_at + lifetime / 2  # a clock that was set back also leads to a renewal
        if is_fresh and trust is current():
            return None
        issued_at = now
        trust = current()
        return issue()

    return grpc.dynamic_ssl_server_credentials(issue(), renew, require_client_authentication=mutual)  # type: ignore[arg-type]


def _name(common: str, *more: "x509.NameAttribute[str]") -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common), *more])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, *, issuer: x509.Name, key: ec.EllipticCurvePublicKey, start: datetime, end: datetime
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(
        issuer_name=issuer, subject_name=subject, public_key=key, serial_number=x509.random_serial_number()
    )
    return builder.not_valid_before(start).not_valid_after(end)


def requested_key(signing_request: str) -> ec.EllipticCurvePublicKey:
    """Return the public key in a signing request, after checking that the sender holds its private half."""
    try:
        request = x509.load_pem_x509_csr(signing_request.encode())
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise ConfigError("the signing request must be PEM, signed by its own P-256 key")


def new_authority(now: datetime) -> Authority:
    key = new_key()
    name = _name(f"ctxcert CA {pin_of(key.public_key())[:12]}")
    only_certificates = x509.KeyUsage(
        key_cert_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, issuer=name, key=key.public_key(), start=now - _SERVER_LEEWAY, end=now + _CA_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return Authority(key, certificate)


def create_authority(state_dir: Path, now: datetime) -> None:
    """Make a new authority, and write it to the state directory."""
    authority = new_authority(now)
    write_durably(state_dir / AUTHORITY_FILE, key_pem(authority.key) + authority.pem)


def open_authority(stored: StoredCa, secret: bytes) -> Authority:
    """Return a CA from the store, with its key decrypted."""
    return Authority(read_key(stored.encrypted_key, secret), stored.certificate)


def load_authority(state_dir: Path) -> Authority:
    path = state_dir / AUTHORITY_FILE
    try:
        pem = path.read_bytes()
        return Authority(read_key(pem), x509.load_pem_x509_certificate(pem))
    except FileNotFoundError:
        raise ConfigError(f"{state_dir} holds no aggregator", "run `ctxcert aggregator init` first") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "try as root") from None
    except (ValueError, TypeError):
        raise ConfigError(f"{path} is damaged", "restore a backup") from None
