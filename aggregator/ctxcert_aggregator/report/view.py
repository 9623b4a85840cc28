"""A record together with what is known of its status. Only this module decides what may be called certified."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from ctxcert.facts import text_of
from ctxcert.messages import label
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_tokens
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_UNSPECIFIED, STATUS_VALID, Certificate, Flag, Status
from ctxcert.v1.record_pb2 import VERDICT_FAIL, Record

CERTIFIED, PROVISIONAL, NOTHING = "certified", "provisional", "nothing"  # what a valid record can give
UNCHECKED = "unchecked"  # a certified record that nobody was asked about


def standing_of(status: Status.ValueType, certified_context: int, provisional_context: int) -> str:
    """One of the words above, or the status of a record that has ended."""
    if status not in (STATUS_VALID, STATUS_UNSPECIFIED):
        return label(Status, status) if status in Status.values() else "ended"
    if certified_context:
        return CERTIFIED if status == STATUS_VALID else UNCHECKED
    return PROVISIONAL if provisional_context else NOTHING


@dataclass(frozen=True)
class RecordView:
    record: Record
    as_of: datetime
    told: Status.ValueType = STATUS_UNSPECIFIED  # by the store, at that moment
    reason: str = ""
    flags: Sequence[Flag] = ()
    caveat: str = ""  # on how far the source can vouch for the status

    @classmethod
    def of(cls, certificate: Certificate, as_of: datetime, caveat: str = "") -> Self:
        return cls(certificate.record, as_of, certificate.status, certificate.status_reason, certificate.flags, caveat)

    @property
    def status(self) -> Status.ValueType:
        is_over = self.record.expires_at.ToDatetime(UTC) <= self.as_of
        return STATUS_EXPIRED if is_over and self.told in (STATUS_VALID, STATUS_UNSPECIFIED) else self.told

    @property
    def has_ended(self) -> bool:
        return self.status not in (STATUS_VALID, STATUS_UNSPECIFIED)

    @property
    def standing(self) -> str:
        return standing_of(self.status, self.record.certified_context, self.record.provisional_context)

    @property
    def certified_context(self) -> int:
        return self.record.certified_context if self.standing == CERTIFIED else 0

    @property
    def provisional_context(self) -> int:
        return self.record.provisional_context if self.standing == PROVISIONAL else 0

    @property
    def claim(self) -> int:
        """The record's figure when it was issued, certified or provisional."""
        return self.record.certified_context or self.record.provisional_context

    @property
    def model(self) -> str:
        return text_of(self.record.cell.facts, "model_name") or "an unnamed model"

    @property
    def setting(self) -> str:
        facts = self.record.cell.facts
        contenox = text_of(facts, "contenox_version")
        return (
            f"{text_of(facts, 'backend') or 'unknown backend'} on"
            f" {text_of(facts, 'accelerator_model') or 'unknown hardware'},"
            f" {f'through contenox {contenox}' if contenox else 'without contenox'}, profile {self.record.latency_tier}"
        )

    @property
    def verdict(self) -> str:
        claim = f"{format_tokens(self.claim)} tokens of context"
        above = next((tier for tier in self.record.tiers if tier.tokens > self.claim), None)
        failed = f", not {format_tokens(above.tokens)}" if above and above.verdict == VERDICT_FAIL else ""
        if self.has_ended:
            return f"Not certified: this record is {self.standing}."
        return {
            CERTIFIED: f"Certified for {claim}{failed}.",
            UNCHECKED: f"Status not checked: when issued, this record gave {claim}{failed}.",
            PROVISIONAL: f"Not certified: provisionally {claim}{failed}.",
            NOTHING: "Nothing is certified.",
        }[self.standing]

    @property
    def obstacle(self) -> str:
        """The record's own summary opens with its claim, which may no longer hold, so only the rest is used."""
        return self.record.summary.partition(f"({self.record.latency_tier}). ")[2]

    @property
    def explanation(self) -> str:
        record = self.record
        if not self.has_ended:
            return self.obstacle
        why = self.reason if self.told == self.status else ""
        why = why or (f"its time was up at {format_moment(record.expires_at)}" * (self.status == STATUS_EXPIRED))
        return f"{f'Reason: {why}. ' * bool(why)}The figures below are past measurements, and claim nothing now."

    @property
    def validity(self) -> str:
        record = self.record
        issued = f"Record {record.sequence}, issued {format_moment(record.issued_at)}."
        until = f"it expires {format_moment(record.expires_at)}"
        if self.status == STATUS_VALID:
            issued += f" Current as of {format_moment(self.as_of)}; {until}."
        elif not self.has_ended:
            issued += f" At the latest, {until}."
        return f"{issued} {self.caveat * (not self.has_ended)}".strip()

    def once_expired(self) -> Self:
        return replace(self, as_of=max(self.as_of, self.record.expires_at.ToDatetime(UTC)))

    def certificate(self) -> Certificate:
        record = self.record
        return Certificate(
            sequence=record.sequence,
            node=record.node,
            cell_id=record.cell.id,
            model=text_of(record.cell.facts, "model_name") or "",
            latency_tier=record.latency_tier,
            status=self.status,
            status_reason=self.reason,
            certified_context=self.certified_context,
            provisional_context=self.provisional_context,
            expires_at=record.expires_at,
            flags=self.flags,
            record=record,
        )
