"""The `signing_keys` table: the keys that sign records.

The private half is stored encrypted under a `secret` that the store never keeps, so a copy of the database alone
cannot sign. Only the newest key keeps its private half.
"""

import functools

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.errors import ConfigError
from ctxcert.text.times import stamp
from ctxcert.trust import signing
from ctxcert.v1.envelope_pb2 import Envelope, SigningKey
from ctxcert_aggregator.store import counters, nodes, records
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, insert, query, transaction

NO_SECRET = b"none"  # for `ctxcert certify`, whose store is private to one user and has no authority beside it


def public(sql: Sql) -> list[SigningKey]:
    """Return the public halves, oldest first."""
    return [SigningKey.FromString(row.public) for row in sql("SELECT public FROM signing_keys ORDER BY position")]


listed = query(public)


def endorsements(keys: list[SigningKey]) -> list[Envelope]:
    """Return the statements in which each key vouches for the next."""
    return [key.endorsement for key in keys if key.HasField("endorsement")]


def signer(sql: Sql, secret: bytes) -> Ed25519PrivateKey:
    """Return the key that signs now. Raise ConfigError if the secret does not open it."""
    [row] = sql("SELECT private FROM signing_keys WHERE private IS NOT NULL")
    return _decrypted(row.private, secret)


@functools.lru_cache(maxsize=4)
def _decrypted(encrypted: bytes, secret: bytes) -> Ed25519PrivateKey:
    try:
        key = serialization.load_der_private_key(encrypted, secret)
    except ValueError:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ConfigError("the store's signing key does not open with this authority.pem; it belongs to another fleet")
    return key


def _add(sql: Sql, secret: bytes, act: Act, *, endorser: Ed25519PrivateKey | None) -> SigningKey:
    private_key = Ed25519PrivateKey.generate()
    public_bytes = private_key.public_key().public_bytes_raw()
    key = SigningKey(id=signing.key_id(public_bytes), public_key=public_bytes, created_at=stamp(act.now))
    if endorser:
        key.endorsement.CopyFrom(signing.sign(endorser, signing.KEY_TYPE, public_bytes))
    encryption = serialization.BestAvailableEncryption(secret)
    encrypted = private_key.private_bytes(serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, encryption)
    sql("UPDATE signing_keys SET private = NULL")
    position = counters.next_number(sql, "key")
    insert(sql, "signing_keys", position=position, public=key.SerializeToString(), private=encrypted)
    nodes.mark_all_changed(sql)
    return key


@transaction
def prepare(sql: Sql, secret: bytes, act: Act) -> None:
    """Make sure that the store has a key that the secret opens. A first key also signs the records already there."""
    if not public(sql):
        _add(sql, secret, act, endorser=None)
        records.sign_again(sql, signer(sql, secret), earlier_keys=None)
    elif _opens(sql, NO_SECRET) and not _opens(sql, secret):  # the store of `ctxcert certify` is becoming a fleet's
        _add(sql, secret, act, endorser=signer(sql, NO_SECRET))
    signer(sql, secret)  # raises for another fleet's store


def _opens(sql: Sql, secret: bytes) -> bool:
    try:
        signer(sql, secret)
    except ConfigError:
        return False
    return True


@transaction
def rotate(sql: Sql, secret: bytes, compromised: bool, act: Act) -> SigningKey:
    """Make a new key that the old one vouches for. If the old keys are compromised, drop them and sign all again."""
    earlier_keys = signing.public_keys(public(sql))
    last_signer = signer(sql, secret)
    if compromised:
        sql("DELETE FROM signing_keys")
        key = _add(sql, secret, act, endorser=None)
        records.sign_again(sql, signer(sql, secret), earlier_keys)
        detail = f"to {key.id}; the earlier keys are compromised"
    else:
        key = _add(sql, secret, act, endorser=last_signer)
        detail = f"to {key.id}"
    note(sql, act, "key.rotate", detail=detail)
    return key
