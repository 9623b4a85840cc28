"""Exported records: the file, and checking one without the store."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf import json_format

from ctxcert.errors import ConfigError
from ctxcert.messages import label
from ctxcert.text.files import read_text
from ctxcert.text.times import format_moment
from ctxcert.trust import signing
from ctxcert.trust.signing import Untrusted
from ctxcert.v1.bundle_pb2 import Bundle, Dossier
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Certificate, Status
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.judge.record.issue import JUDGE_VERSION, issue_record

_CLAIMS = ("fits_context", "cold_context", "warm_context", "certified_context", "provisional_context", "expires_at")


@dataclass(frozen=True)
class Verified:
    record: Record
    dossier: Dossier


def as_text(bundle: Bundle) -> str:
    """In the proto's usual JSON, which makes each envelope one that any DSSE verifier reads."""
    return json_format.MessageToJson(bundle) + "\n"


def read_bundle(path: Path) -> Bundle:
    try:
        bundle = json_format.Parse(read_text(path), Bundle(), ignore_unknown_fields=True)
    except json_format.ParseError:
        bundle = Bundle()
    if not bundle.record.payload:
        raise ConfigError(f"{path} is not a whole file from `ctxcert certs export`")
    return bundle


def unchecked(bundle: Bundle) -> Certificate:
    """What it says, for showing. Nothing is verified."""
    dossier, record = Dossier.FromString(bundle.dossier.payload), Record.FromString(bundle.record.payload)
    return Certificate(record=record, status=dossier.status, status_reason=dossier.status_reason)


def verify(bundle: Bundle, trusted: signing.Keys) -> Verified:
    """That it is ours, unchanged, and that its evidence leads to its verdict."""
    keys, part = signing.with_endorsed(trusted, bundle.endorsements), "record"
    try:
        record, part = signing.open_record(bundle.record, keys), "evidence"
        dossier = Dossier.FromString(signing.open_envelope(bundle.dossier, signing.DOSSIER_TYPE, keys))
    except Untrusted as error:
        raise Untrusted(f"the {part} is refused: {error}") from None
    if dossier.record_sha256 != hashlib.sha256(bundle.record.payload).digest():
        raise Untrusted("the evidence is that of another record")
    runs = [
        PastRun(each.run, each.error if each.HasField("error") else None, each.earlier_job) for each in dossier.runs
    ]
    evidence = Evidence(record.cell, record.profile, record.level, dossier.samples, runs)
    issued, again = _verdict(record), _verdict(issue_record(evidence, record.node, record.issued_at.ToDatetime(UTC)))
    if differing := [name for name in issued if issued[name] != again[name]]:
        theirs = record.provenance.judge_version
        judges = f"; it was issued by judge {theirs}, and this is judge {JUDGE_VERSION}" * (theirs != JUDGE_VERSION)
        raise Untrusted(f"the signatures hold, but the evidence leads to another {', '.join(differing)}{judges}")
    return Verified(record, dossier)


def _verdict(record: Record) -> dict[str, object]:
    """Wording may change between releases."""
    tiers = [
        (tier.tokens, tier.verdict, list(tier.failed_gates), tier.cold, tier.warm, tier.history)
        for tier in record.tiers
    ]
    return {name: getattr(record, name) for name in _CLAIMS} | {"result of a tier": tiers}


def why_ended(verified: Verified, now: datetime) -> str | None:
    record, dossier = verified.record, verified.dossier
    if record.expires_at.ToDatetime(UTC) <= now:
        return f"it expired at {format_moment(record.expires_at)}"
    if dossier.status != STATUS_VALID:
        return f"it was {label(Status, dossier.status)} when it was exported: {dossier.status_reason}"
    return None
