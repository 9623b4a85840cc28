"""Wording a record and its status as an answer for readers."""

from dataclasses import dataclass

from ctxcert.answers.choose import about, never_measured, voided
from ctxcert.facts import only_versions_differ, text_of
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_VALID, Status
from ctxcert.v1.envelope_pb2 import Envelope
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import VERDICT_FAIL, Record

CELL_CHANGED = "the cell changed"


@dataclass(frozen=True)
class StoredRecord:
    record: Record
    envelope: Envelope
    status: Status.ValueType  # as stored, so never expired
    reason: str
    withdrawn: bool  # something has spoken against its evidence


def answer_of(standing: StoredRecord, *, current: bool) -> Answer:
    record = standing.record
    answer = about(Answer(), record.node, record.cell, record.latency_tier)
    answer.current = current
    claim = max(record.certified_context, record.provisional_context)
    tier = next((tier for tier in record.tiers if tier.tokens == claim), None)
    answer.MergeFrom(
        Answer(
            state=_state_of(record),
            reason=" ".join([record.summary, *(each.sentence for each in record.reservations if claim)]),
            fits_context=record.fits_context,
            cold_context=record.cold_context,
            warm_context=record.warm_context,
            certified_context=record.certified_context,
            provisional_context=record.provisional_context,
            cold=tier.cold if tier else None,
            warm=tier.warm if tier else None,
            sequence=record.sequence,
            status=standing.status,
            result_class=record.result_class,
            level=record.level,
            chain_digest=text_of(record.cell.facts, "chain_digest") or "",
            concurrency=record.concurrency,
            output_tokens=record.output_tokens,
            provenance=record.provenance,
            issued_at=record.issued_at,
            expires_at=record.expires_at,
            envelope=standing.envelope,
        )
    )
    answer.provenance.ClearField("sample_ids")
    if standing.status == STATUS_REVOKED:
        return voided(answer, pb.STATE_REVOKED, f"Certificate {record.sequence} was revoked: {standing.reason}")
    if standing.status != STATUS_VALID or not current:
        why = standing.reason or "the node or the policy no longer has it"
        return voided(answer, pb.STATE_STALE, f"Certificate {record.sequence} is stale: {why}")
    return answer


def _state_of(record: Record) -> pb.State.ValueType:
    if record.certified_context:
        return pb.STATE_CERTIFIED
    if record.provisional_context:
        return pb.STATE_PROVISIONAL
    return pb.STATE_FAILED if record.tiers and record.tiers[0].verdict == VERDICT_FAIL else pb.STATE_INCONCLUSIVE


def unmeasured(node: str, cell: Cell, profile: Profile, before: StoredRecord | None) -> Answer:
    """For a cell without a record. `before` is the last record of the same weights on the same backend."""
    if before is None:
        return about(never_measured(), node, cell, profile.name)
    answer, record = about(answer_of(before, current=False), node, cell, profile.name), before.record
    was_sound = before.status == STATUS_STALE and before.reason.startswith(CELL_CHANGED) and not before.withdrawn
    if was_sound and only_versions_differ(record.cell, cell) and record.profile == profile:
        answer.provisional_context = max(record.certified_context, record.provisional_context)
    return answer
