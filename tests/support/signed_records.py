"""Certified records from the real judge, signed and worded as the aggregator would."""

import functools
from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert import facts
from ctxcert.scope import profile_name_for
from ctxcert.trust import signing
from ctxcert.v1.answer_pb2 import Statement
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules.answers import StoredRecord, answer_of
from tests.support import simulator

KEY = Ed25519PrivateKey.generate()


def public(key=KEY):
    return SigningKey(public_key=key.public_key().public_bytes_raw())


@functools.cache
def _judged(tiers):
    return simulator.certify(simulator.Model(), simulator.agentic(tiers))


def record(sequence=1, tiers=2, lasts=timedelta(days=1), users=1, workload="stable-context", node="a", **changed):
    """Return a record, certified for 4k with one tier, and for 8k with two. Each scope has a profile of its own."""
    made = Record()
    made.CopyFrom(_judged(tiers))
    values = {"backend": "llama-server", "model_name": "m", "model_digest": "sha256:00"} | changed
    for name, fact in facts.known(FACT_SOURCE_BACKEND, **values).items():
        made.cell.facts[name].CopyFrom(fact)
    made.node = node
    made.scope.users = users
    made.scope.workload = workload
    if workload == "agent":
        made.latency_tier = "coding"
    if users > 1:
        made.latency_tier = profile_name_for(made.latency_tier, users)
    made.sequence = sequence
    made.cell.id = facts.cell_id(made.cell)
    made.expires_at.FromDatetime(datetime.now(UTC) + lasts)
    return made


def statement(*sequences, age_s=0, node="a", key=KEY):
    made = Statement(node=node, sequences=sequences, stated_at=datetime.now(UTC) - timedelta(seconds=age_s))
    return signing.sign(key, signing.STATEMENT_TYPE, made.SerializeToString())


def answer(of, key=KEY, status=STATUS_VALID):
    envelope = signing.sign(key, signing.RECORD_TYPE, of.SerializeToString())
    reason = "" if status == STATUS_VALID else "a reason"
    return answer_of(StoredRecord(of, envelope, status, reason, False), current=True)
