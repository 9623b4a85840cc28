"""DSSE envelopes with Ed25519 signatures, and the keys that a reader trusts."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from google.protobuf.message import DecodeError

from ctxcert.errors import ConfigError, ExpectedError
from ctxcert.text.files import read_text
from ctxcert.v1.envelope_pb2 import Envelope, SigningKey
from ctxcert.v1.record_pb2 import Record

RECORD_TYPE = "application/vnd.ctxcert.record.v1+protobuf"
DOSSIER_TYPE = "application/vnd.ctxcert.dossier.v1+protobuf"
STATEMENT_TYPE = "application/vnd.ctxcert.statement.v1+protobuf"
KEY_TYPE = "application/vnd.ctxcert.signing-key.v1+ed25519"
_PEM_BLOCK = r"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----"

Keys = dict[str, Ed25519PublicKey]  # by id
Verify = Callable[[bytes, bytes], None]  # given a signature and a message, raises InvalidSignature


class Untrusted(ExpectedError):
    """Signed data is not what it should be, or no trusted key signed it."""

    exit_status = 1


def key_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:16]


def signed_bytes(envelope: Envelope) -> bytes:
    """Return the bytes that a signature covers: DSSE's pre-authentication encoding."""
    kind = envelope.payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(envelope.payload), envelope.payload)


def sign(key: Ed25519PrivateKey, payload_type: str, payload: bytes) -> Envelope:
    envelope = Envelope(payload=payload, payload_type=payload_type)
    signature = key.sign(signed_bytes(envelope))
    envelope.signatures.add(sig=signature, keyid=key_id(key.public_key().public_bytes_raw()))
    return envelope


def is_signed(envelope: Envelope, verifiers: Iterable[Verify]) -> bool:
    """Return whether any verifier accepts any of the signatures. Key ids are only hints, so they are not used."""
    message = signed_bytes(envelope)
    for verify in verifiers:
        for signature in envelope.signatures:
            try:
                verify(signature.sig, message)
            except InvalidSignature:
                continue
            return True
    return False


def open_envelope(envelope: Envelope, payload_type: str, keys: Keys) -> bytes:
    """Return an envelope's payload. Raise Untrusted unless one of the keys signed it and it has this type."""
    if not envelope.signatures:
        raise Untrusted("it is not signed")
    newest_first = (key.verify for key in reversed(keys.values()))
    if not is_signed(envelope, newest_first):
        if any(signature.keyid in keys for signature in envelope.signatures):
            raise Untrusted("its signature does not match, so it was changed after signing")
        raise Untrusted(f"it is signed by an unknown key ({envelope.signatures[0].keyid[:16]!r})")
    if envelope.payload_type != payload_type:
        raise Untrusted(f"it holds {envelope.payload_type}, not {payload_type}")
    return envelope.payload


def open_record(envelope: Envelope, keys: Keys) -> Record:
    """Return the record in an envelope. Raise Untrusted unless one of the keys signed it."""
    try:
        return Record.FromString(open_envelope(envelope, RECORD_TYPE, keys))
    except DecodeError:
        raise Untrusted("it does not hold a record") from None


def with_endorsed(keys: Keys, endorsements: Iterable[Envelope]) -> Keys:
    """Return the keys, with those that they endorse. Trust passes from a key to its successors, and never back."""
    trusted = dict(keys)
    for envelope in endorsements:
        if key_id(envelope.payload) in trusted:
            continue
        try:
            raw = open_envelope(envelope, KEY_TYPE, trusted)
            trusted[key_id(raw)] = Ed25519PublicKey.from_public_bytes(raw)
        except (Untrusted, ValueError):
            continue  # from before the keys that this reader has
    return trusted


def public_keys(keys: Iterable[SigningKey]) -> Keys:
    """Return the keys of proto messages, by id."""
    return {key_id(key.public_key): Ed25519PublicKey.from_public_bytes(key.public_key) for key in keys}


def keys_pem(keys: Iterable[SigningKey]) -> str:
    """Return the text of a keys file: each key as PEM, under a line with its id."""
    blocks = []
    for name, key in public_keys(keys).items():
        pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        blocks.append(f"ctxcert key {name}\n{pem.decode()}")
    return "".join(blocks)


def load_keys(path: Path) -> Keys:
    """Read the public keys in a PEM file. Raise ConfigError if there is none, or one is not usable."""
    keys = {}
    for block in re.findall(_PEM_BLOCK, read_text(path)):
        try:
            key = serialization.load_pem_public_key(block.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise ConfigError(f"{path} holds a key that is damaged, or is not Ed25519")
        keys[key_id(key.public_bytes_raw())] = key
    if not keys:
        raise ConfigError(f"{path} holds no public key", "`ctxcert certs keys` prints them")
    return keys
