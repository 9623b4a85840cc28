"""The one view of a record, for the terminal, the reports and the dashboard.

Only this module decides what may be called certified.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from ctxcert.answers.lifecycle import claim_of, status_at
from ctxcert.facts import text_of
from ctxcert.messages import label
from ctxcert.scope import scope_of, scope_sentence
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_fits, format_tokens
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_UNSPECIFIED, STATUS_VALID, Certificate, Flag, Status
from ctxcert.v1.record_pb2 import VERDICT_FAIL, Record, Reuse
from ctxcert.v1.sample_pb2 import TURN_KIND_NEW_SESSION
from ctxcert_aggregator.judge.record.hardware_class import cell_reading, fits_is_limit
from ctxcert_aggregator.judge.record.obstacle import obstacle_of
from ctxcert_aggregator.report import figures, rows, support
from ctxcert_aggregator.report.rows import BudgetRow, GateRow, TierRow

# What a record that has not ended gives.
CERTIFIED = "certified"
PROVISIONAL = "provisional"
NOTHING = "nothing"
UNCHECKED = "unchecked"  # it was certified, but no store has been asked whether it still is


def standing_of(status: Status.ValueType, certified_context: int, provisional_context: int) -> str:
    """Return one of the words above, or the status of a record that has ended."""
    if _is_ended(status):
        return label(Status, status) if status in Status.values() else "ended"
    if certified_context:
        return CERTIFIED if status == STATUS_VALID else UNCHECKED
    return PROVISIONAL if provisional_context else NOTHING


def _is_ended(status: Status.ValueType) -> bool:
    return status not in (STATUS_VALID, STATUS_UNSPECIFIED)


@dataclass(frozen=True)
class RecordView:
    """A record, together with what is known of its status at one moment."""

    record: Record
    as_of: datetime
    stored_status: Status.ValueType = STATUS_UNSPECIFIED  # what the store said at that moment, if it was asked
    reason: str = ""
    flags: Sequence[Flag] = ()
    caveat: str = ""  # how far the source can be trusted to know the status

    @classmethod
    def of(cls, certificate: Certificate, as_of: datetime, caveat: str = "") -> Self:
        """Return the view of a certificate that was read from a store."""
        return cls(
            record=certificate.record,
            as_of=as_of,
            stored_status=certificate.status,
            reason=certificate.status_reason,
            flags=certificate.flags,
            caveat=caveat,
        )

    # What the record gives now.

    @property
    def status(self) -> Status.ValueType:
        return status_at(self.stored_status, self.record.expires_at, self.as_of)

    @property
    def has_ended(self) -> bool:
        return _is_ended(self.status)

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
        """The context that the record gave when it was issued, certified or provisional."""
        return claim_of(self.record)

    def once_expired(self) -> Self:
        """Return the view as it will be when the record's time is up."""
        return replace(self, as_of=max(self.as_of, self.record.expires_at.ToDatetime(UTC)))

    def certificate(self) -> Certificate:
        """Return the record as a certificate, whose contexts are 0 unless they hold now."""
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

    # What was measured.

    @property
    def fits_context(self) -> int | None:
        """The highest tier that is known to fit, or None if nothing showed it. The record holds 0 in that case too."""
        if self.record.fits_context or fits_is_limit(self.record):
            return self.record.fits_context
        return None

    @property
    def contexts(self) -> dict[str, str]:
        """The contexts that were measured, in words, under the keys "fits", "cold" and "warm"."""
        return {
            "fits": format_fits(self.record.fits_context, fits_is_limit(self.record)),
            "cold": figures.context(self.record.cold_context),
            "warm": figures.context(self.record.warm_context),
        }

    @property
    def budget_rows(self) -> list[BudgetRow]:
        return rows.budget_rows(self.record.profile)

    @property
    def tier_rows(self) -> list[TierRow]:
        return [row for tier in self.record.tiers for row in rows.tier_rows(tier, self.record.profile)]

    @property
    def gate_rows(self) -> list[GateRow]:
        return [row for tier in self.record.tiers for row in rows.gate_rows(tier)]

    @property
    def short_context_scores(self) -> str:
        """The model's own score for each kind of probe, such as "lookup 8/8, two_step 7/8"."""
        by_kind = self.record.short_context_quality.by_kind
        return ", ".join(f"{kind} {figures.score(by_kind[kind])}" for kind in sorted(by_kind))

    @property
    def new_sessions(self) -> list[Reuse]:
        """The new sessions at the highest tier that had any, where it is known whether they reused the context."""
        sessions = [row for row in self.record.reuse_slope if row.kind == TURN_KIND_NEW_SESSION]
        highest = max((row.tier_tokens for row in sessions), default=0)
        return [row for row in sessions if row.tier_tokens == highest and row.HasField("stable_reused")]

    # The same in words.

    @property
    def model(self) -> str:
        return text_of(self.record.cell.facts, "model_name") or "an unnamed model"

    @property
    def hardware_class(self) -> str:
        """The hardware's class and the kind of cell, as far as they are known."""
        # The kind is read anew, since release 0.2.0 named one whatever had stopped the ladder.
        parts = [self.record.hardware_class, cell_reading(self.record)]
        return ", ".join(part for part in parts if part)

    @property
    def setting(self) -> str:
        """The backend, hardware, route and profile that were measured."""
        facts = self.record.cell.facts
        backend = text_of(facts, "backend") or "unknown backend"
        hardware = text_of(facts, "accelerator_model") or "unknown hardware"
        contenox = text_of(facts, "contenox_version")
        route = f"through contenox {contenox}" if contenox else "without contenox"
        return f"{backend} on {hardware}, {route}, profile {self.record.latency_tier}"

    @property
    def scope(self) -> str:
        """The conditions under which the figures hold. It goes wherever the verdict does."""
        return scope_sentence(scope_of(self.record))

    @property
    def support(self) -> str:
        """What the evidence supports, and how long each tier was under load."""
        sentences = [support.confidence(self.record), support.time_under_load(self.record)]
        return " ".join(sentence for sentence in sentences if sentence)

    @property
    def verdict(self) -> str:
        """The headline: what the record gives now."""
        if self.has_ended:
            return f"Not certified: this record is {self.standing}."
        if self.standing == NOTHING:
            return "Nothing is certified."
        openings = {
            CERTIFIED: "Certified for",
            UNCHECKED: "Status not checked: when issued, this record gave",
            PROVISIONAL: "Not certified: provisionally",
        }
        sentence = f"{openings[self.standing]} {format_tokens(self.claim)} tokens of context"
        above = [tier for tier in self.record.tiers if tier.tokens > self.claim]
        if above and above[0].verdict == VERDICT_FAIL:
            sentence += f", not {format_tokens(above[0].tokens)}"
        return f"{sentence}."

    @property
    def obstacle(self) -> str:
        """What stopped the next tier. Unlike the record's summary it makes no claim, so it is true at any time."""
        return obstacle_of(self.record)

    @property
    def explanation(self) -> str:
        """The line under the headline: what stopped the next tier, or why the record ended."""
        if not self.has_ended:
            return self.obstacle
        warning = "The figures below are past measurements, and claim nothing now."
        if self.reason and self.stored_status == self.status:
            return f"Reason: {self.reason}. {warning}"
        if self.status == STATUS_EXPIRED:
            return f"Reason: its time was up at {format_moment(self.record.expires_at)}. {warning}"
        return warning

    @property
    def validity(self) -> str:
        """When the record was issued, and until when it can hold."""
        record = self.record
        issued = f"Record {record.sequence}, issued {format_moment(record.issued_at)}."
        if self.has_ended:
            return issued
        expires = format_moment(record.expires_at)
        if self.status == STATUS_VALID:
            until = f"Current as of {format_moment(self.as_of)}; it expires {expires}."
        else:
            until = f"At the latest, it expires {expires}."
        return f"{issued} {until} {self.caveat}".strip()
