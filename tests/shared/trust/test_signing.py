"""DSSE envelopes."""

import json

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from google.protobuf.json_format import ParseDict

from ctxcert.trust import signing
from ctxcert.v1.envelope_pb2 import Envelope
from tests.support.readers import CLIENTS


def test_the_specifications_vector():
    """It is signed with ECDSA, which DSSE leaves to its users. All else is the path that a record takes."""
    vector = json.loads((CLIENTS / "go" / "testdata" / "dsse_vector.json").read_text())
    envelope = ParseDict(vector["envelope"], Envelope())
    key = ec.EllipticCurvePublicNumbers(vector["x"], vector["y"], ec.SECP256R1()).public_key()

    def verify(raw, message):
        signature = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))

    assert signing.signed_bytes(envelope) == vector["encoding"].encode()
    assert signing.is_signed(envelope, [verify])
    envelope.payload += b"!"
    assert not signing.is_signed(envelope, [verify])
