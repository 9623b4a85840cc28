"""Building an answer again from its signed record, for a reader who trusts nothing else."""

from ctxcert.answers.freshness import with_statement
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules.answers import StoredRecord, answer_of


def from_signed_record(record: Record, received: Answer) -> Answer:
    """Return the answer that a verified, valid record gives. Only the signatures are taken from the one received."""
    stored = StoredRecord(record=record, envelope=received.envelope, status=STATUS_VALID)
    answer = answer_of(stored, current=True)
    answer.endorsements.extend(received.endorsements)
    [stated] = with_statement([answer], received.statement)
    return stated
