"""Exported records: the file, and checking one without the store."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf import json_format

from ctxcert import limits
from ctxcert.answers.lifecycle import has_expired
from ctxcert.errors import ConfigError
from ctxcert.messages import label
from ctxcert.text.files import read_text
from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert.text.times import format_moment
from ctxcert.trust import signing
from ctxcert.trust.signing import Untrusted
from ctxcert.v1.bundle_pb2 import Bundle, Dossier
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Certificate, Status
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.sample_pb2 import ERROR_KIND_OUT_OF_TIME
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.judge.version import JUDGE_VERSION
from ctxcert_aggregator.judge_v1 import record as judge_v1

_CLAIMS = ("fits_context", "cold_context", "warm_context", "certified_context", "provisional_context", "expires_at")


@dataclass(frozen=True)
class Verified:
    """The contents of a bundle that has passed `verify`."""

    record: Record
    dossier: Dossier


def as_text(bundle: Bundle) -> str:
    """Return a bundle in protobuf's usual JSON, in which any DSSE verifier can read each envelope."""
    return json_format.MessageToJson(bundle) + "\n"


def read_bundle(path: Path) -> Bundle:
    try:
        bundle = json_format.Parse(_checked_json(path), Bundle(), ignore_unknown_fields=True)
    except TooComplex as error:
        raise ConfigError(f"{path} {error}") from None
    except (ValueError, json_format.ParseError):
        bundle = Bundle()
    if not bundle.record.payload:
        raise ConfigError(f"{path} is not a whole file from `ctxcert certs export`")
    return bundle


def _checked_json(path: Path) -> str:
    """Return a file's text once it is known to be within the limits. protobuf parses it again, and refuses more."""
    text = read_text(path, limits.RECORD_FILE_BYTES)
    parse_json(text)
    return text


def unchecked(bundle: Bundle) -> Certificate:
    """Return what a bundle says, for display. Nothing is verified."""
    dossier = Dossier.FromString(bundle.dossier.payload)
    record = Record.FromString(bundle.record.payload)
    return Certificate(record=record, status=dossier.status, status_reason=dossier.status_reason)


def verify(bundle: Bundle, trusted: signing.Keys) -> Verified:
    """Check that a trusted key signed a bundle, that it is unchanged, and that its evidence leads to its verdict."""
    keys = signing.with_endorsed(trusted, bundle.endorsements)
    try:
        record = signing.open_record(bundle.record, keys)
    except Untrusted as error:
        raise Untrusted(f"the record is refused: {error}") from None
    try:
        dossier = Dossier.FromString(signing.open_envelope(bundle.dossier, signing.DOSSIER_TYPE, keys))
    except Untrusted as error:
        raise Untrusted(f"the evidence is refused: {error}") from None
    if dossier.record_sha256 != hashlib.sha256(bundle.record.payload).digest():
        raise Untrusted("the evidence is that of another record")
    _check_verdict(record, dossier)
    return Verified(record, dossier)


def _check_verdict(record: Record, dossier: Dossier) -> None:
    """Judge the evidence again, by the version of the judge that issued the record."""
    judges = {1: judge_v1.judge_again, JUDGE_VERSION: _judge_again}
    version = record.provenance.judge_version
    if version not in judges:
        raise Untrusted(
            f"the signatures hold, but the verdict cannot be checked: ctxcert {record.provenance.ctxcert_version} "
            f"issued it with judge {version}, and this release knows judges up to {JUDGE_VERSION}; upgrade ctxcert"
        )
    issued = verdict_of(record)
    expected = verdict_of(judges[version](record, dossier))
    if differing := [name for name in issued if issued[name] != expected[name]]:
        raise Untrusted(f"the signatures hold, but the evidence leads to another {', '.join(differing)}")


def _judge_again(record: Record, dossier: Dossier) -> Record:
    runs = []
    for past in dossier.runs:
        error = past.error if past.HasField("error") else None
        runs.append(PastRun(past.run, error, past.earlier_job))
    evidence = Evidence(
        cell=record.cell,
        profile=record.profile,
        level=record.level,
        samples=dossier.samples,
        runs=runs,
        earlier_errors=dossier.earlier_errors,
        spots=dossier.spots.samples,
        basis=dossier.basis if dossier.HasField("basis") else None,
        pool=dossier.pool,
        out_of_time=record.interruption.kind == ERROR_KIND_OUT_OF_TIME,
    )
    return issue_record(evidence, record.node, record.issued_at.ToDatetime(UTC))


def verdict_of(record: Record) -> dict[str, object]:
    """Return the parts of a record that have to match. Sentences are left out, since releases may reword them."""
    parts: dict[str, object] = {name: getattr(record, name) for name in _CLAIMS}
    parts["result of a tier"] = [
        (tier.tokens, tier.verdict, list(tier.failed_gates), tier.cold, tier.warm, tier.history)
        for tier in record.tiers
    ]
    return parts


def why_ended(verified: Verified, now: datetime) -> str | None:
    """Return why an exported record no longer holds, or None if it does as far as the export can tell."""
    expires_at = verified.record.expires_at
    if has_expired(expires_at, now):
        return f"it expired at {format_moment(expires_at)}"
    dossier = verified.dossier
    if dossier.status != STATUS_VALID:
        return f"it was {label(Status, dossier.status)} when it was exported: {dossier.status_reason}"
    return None
