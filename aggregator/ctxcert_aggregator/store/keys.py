"""The keys that sign records.

The private half is stored encrypted under a `secret` that the store never sees, so a copy of the database alone
cannot sign. Only the newest key keeps its private half.
"""

import functools

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.errors import ConfigError
from ctxcert.text.times import stamp
from ctxcert.trust import signing
from ctxcert.v1.envelope_pb2 import Envelope, SigningKey
from ctxcert_aggregator.store import changes
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, insert, next_number, query, transaction, update

NO_SECRET = b"none"  # for `ctxcert certify`, whose store is private to one user and has no authority beside it
_RECORDS_AT_ONCE = 500


def public(sql: Sql) -> list[SigningKey]:
    return [SigningKey.FromString(row.public) for row in sql("SELECT public FROM signing_keys ORDER BY position")]


listed = query(public)


def endorsements(keys: list[SigningKey]) -> list[Envelope]:
    return [key.endorsement for key in keys if key.HasField("endorsement")]


def signer(sql: Sql, secret: bytes) -> Ed25519PrivateKey:
    [row] = sql("SELECT private FROM signing_keys WHERE private IS NOT NULL")
    return _unsealed(row.private, secret)


@functools.lru_cache(maxsize=4)
def _unsealed(sealed: bytes, secret: bytes) -> Ed25519PrivateKey:
    try:
        key = serialization.load_der_private_key(sealed, secret)
    except ValueError:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ConfigError("the store's signing key does not open with this authority.pem; it belongs to another fleet")
    return key


def signature(key: Ed25519PrivateKey, record: bytes) -> bytes:
    return signing.sign(key, signing.RECORD_TYPE, record).signatures[0].SerializeToString()


def envelope(record: bytes, signature: bytes | None) -> Envelope:
    signed = Envelope(payload=record, payload_type=signing.RECORD_TYPE)
    if signature:
        signed.signatures.add().ParseFromString(signature)
    return signed


def _add(sql: Sql, secret: bytes, endorser: Ed25519PrivateKey | None, act: Act) -> SigningKey:
    key = Ed25519PrivateKey.generate()
    raw = key.public_key().public_bytes_raw()
    made = SigningKey(id=signing.key_id(raw), public_key=raw, created_at=stamp(act.now))
    if endorser:
        made.endorsement.CopyFrom(signing.sign(endorser, signing.KEY_TYPE, raw))
    encryption = serialization.BestAvailableEncryption(secret)
    sealed = key.private_bytes(serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, encryption)
    sql("UPDATE signing_keys SET private = NULL")
    insert(sql, "signing_keys", position=next_number(sql, "key"), public=made.SerializeToString(), private=sealed)
    changes.touch_all(sql)
    return made


@transaction
def prepare(sql: Sql, secret: bytes, act: Act) -> None:
    """A store gets its first key, and the records that it already holds are signed with it."""
    if not public(sql):
        _add(sql, secret, None, act)
        _sign_again(sql, secret, None)
    elif _opens(sql, NO_SECRET) and not _opens(sql, secret):  # the store of `ctxcert certify` is becoming a fleet's
        _add(sql, secret, signer(sql, NO_SECRET), act)
    signer(sql, secret)


def _opens(sql: Sql, secret: bytes) -> bool:
    try:
        return bool(signer(sql, secret))
    except ConfigError:
        return False


@transaction
def rotate(sql: Sql, secret: bytes, compromised: bool, act: Act) -> SigningKey:
    earlier, endorser = signing.public_keys(public(sql)), signer(sql, secret)
    if compromised:
        sql("DELETE FROM signing_keys")
    made = _add(sql, secret, None if compromised else endorser, act)
    if compromised:
        _sign_again(sql, secret, earlier)
    note(sql, act, "key.rotate", detail=f"to {made.id}{'; the earlier keys are compromised' * compromised}")
    return made


def _sign_again(sql: Sql, secret: bytes, earlier: signing.Keys | None) -> None:
    """A record that was damaged in the store does not get a good signature this way."""
    key, last = signer(sql, secret), 0
    verifiers = [each.verify for each in (earlier or {}).values()]
    page = "SELECT sequence, record, signature FROM records WHERE sequence > ? ORDER BY sequence LIMIT ?"
    while rows := sql(page, last, _RECORDS_AT_ONCE):
        for row in rows:
            if earlier is None or signing.is_signed(envelope(row.record, row.signature), verifiers):
                update(sql, "records", ("sequence", row.sequence), signature=signature(key, row.record))
        last = rows[-1].sequence
