"""The `records` table: each record, its signature and its status."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.answers.lifecycle import LIFETIME, claim_of
from ctxcert.text.units import format_tokens
from ctxcert.trust import signing
from ctxcert.v1.bundle_pb2 import Dossier, TierScore
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED, STATUS_VALID, Status
from ctxcert.v1.envelope_pb2 import Envelope
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.rules.staleness import LENDER_REVOKED, NO_FAULT_OF_THE_CELL, Reason, model_name
from ctxcert_aggregator.store import borrowings, counters, jobs, judged_spots, nodes, probe_scores, series
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Refused, Sql, insert, ms, transaction, update
from ctxcert_aggregator.store.rows import OF_CELL, OF_PROFILE, RecordRow, select_one

# Nothing has ended the record. It may have expired, since expiry is never stored.
NOT_ENDED = f"latest = 1 AND status = {STATUS_VALID}"
# The record is valid, and has not expired at the time that is given as the parameter.
VALID_AT = f"{NOT_ENDED} AND expires_ms > ?"
# The latest record of each cell that exists now, and of each cell that is gone if that record has not expired.
RECENT_AT = """sequence IN (
    SELECT sequence FROM records WHERE latest = 1 AND expires_ms > ?
    UNION SELECT (
        SELECT sequence FROM records
        WHERE latest = 1 AND records.node = cells.node AND records.cell_id = cells.cell_id AND profile_name = name
    ) FROM cells CROSS JOIN profiles
)"""

_RECORDS_AT_ONCE = 500


@dataclass(frozen=True)
class NewRecord:
    """A record that the judge has made, and what is stored beside it."""

    record: Record  # without its number
    measuring_ms: float = 0
    earlier_runs: Sequence[str] = ()  # the ids of the runs that belonged to an earlier job
    lent: Dossier = field(default_factory=Dossier)  # the basis and the pool that it was judged with
    scores: Sequence[TierScore] = ()  # of its own probes, for the pool
    spots: Sequence[Sample] = ()  # the spot checks that it was judged with
    spot_check: Run | None = None  # with which its cell is to be checked from now on


def find(sql: Sql, sequence: int) -> RecordRow:
    """Return a record's row, or refuse a number that no record has."""
    row = select_one(sql, RecordRow, "SELECT * FROM records WHERE sequence = ?", sequence)
    if row:
        return row
    advice = "`ctxcert certs list` shows their numbers"
    if 0 < sequence <= counters.read(sql, "record"):
        advice = f"it may have been deleted after keep_records_days, or lost in a restore; {advice}"
    raise Refused(f"there is no certificate {sequence}; {advice}")


def add(
    sql: Sql, new: NewRecord, series_id: str, key: Ed25519PrivateKey, now: datetime, *, beside: int | None = None
) -> bytes:
    """Number, sign and store a record, and return its bytes. It is serialised only here, and served as these bytes.

    `beside` is the number of a certificate that stays in force. The new record is then kept, but never served.
    """
    record = Record()
    record.CopyFrom(new.record)
    record.sequence = counters.next_number(sql, "record")
    data = record.SerializeToString(deterministic=True)
    if not beside:
        _supersede(sql, record, now)
    expires = record.expires_at.ToDatetime(UTC)
    model = model_name(record.cell)
    insert(
        sql,
        "records",
        sequence=record.sequence,
        series_id=series_id,
        node=record.node,
        cell_id=record.cell.id,
        model=model,
        profile_name=record.latency_tier,
        level=record.level,
        certified_context=record.certified_context,
        provisional_context=record.provisional_context,
        issued_ms=ms(now),
        renew_ms=ms(expires - LIFETIME / 2),
        expires_ms=ms(expires),
        measuring_ms=int(new.measuring_ms),
        latest=0 if beside else 1,
        status=STATUS_SUPERSEDED if beside else STATUS_VALID,
        status_reason=f"it was an experiment, and certificate {beside} stayed in force" if beside else "",
        record=data,
        signature=_signature(key, data),
        earlier_runs=" ".join(new.earlier_runs),
    )
    judged_spots.add(sql, record.sequence, new.spots)
    borrowings.add(sql, record, new.lent)
    probe_scores.save(sql, series_id, record, new.scores)
    # A lender may fail its tier and get a lower record in one step, without the old one ever going stale.
    above_its_claim = f"{borrowings.BORROWERS_FROM_CELL} AND profile_name = ? AND certified_context > ?"
    renew_now(sql, now, above_its_claim, record.node, record.cell.id, record.latency_tier, claim_of(record))
    nodes.mark_changed(sql, record.node)
    kind = "certified" if record.certified_context else "provisional"
    detail = f"{record.sequence}: {model} ({record.latency_tier}), {kind} {format_tokens(claim_of(record))}"
    note(sql, Act(now), "certificate.issue", record.node, detail)
    return data


def _supersede(sql: Sql, successor: Record, now: datetime) -> None:
    """Make room for a new latest record. An old one that has ended or expired keeps its status."""
    profile = (successor.node, successor.cell.id, successor.latency_tier)
    sql(
        f"UPDATE records SET status = ?, status_reason = ? WHERE {VALID_AT} AND {OF_PROFILE}",
        STATUS_SUPERSEDED,
        f"replaced by {successor.sequence}",
        ms(now),
        *profile,
    )
    sql(f"UPDATE records SET latest = 0 WHERE latest = 1 AND {OF_PROFILE}", *profile)


def end(sql: Sql, status: Status.ValueType, reason: Reason, act: Act, where: str, *values: object) -> None:
    """Make the records that match stale or revoked, unless they have ended already."""
    # With ORDER BY, SQLite would read a cell's records on every node that has it, since that index is in order.
    for row in sorted(sql(f"SELECT sequence, node FROM records WHERE {NOT_ENDED} AND {where}", *values)):
        _end_one(sql, row.sequence, row.node, status, reason, act)


def _end_one(sql: Sql, sequence: int, node: str, status: Status.ValueType, reason: Reason, act: Act) -> None:
    revision = nodes.mark_changed(sql, node)
    update(
        sql,
        "records",
        ("sequence", sequence),
        status=status,
        status_reason=reason.sentence,
        reason_code=reason.code,
        ended_revision=revision,
    )
    action = "certificate.revoke" if status == STATUS_REVOKED else "certificate.stale"
    note(sql, act, action, node, f"{sequence}: {reason.sentence}")
    if reason.code not in NO_FAULT_OF_THE_CELL:
        _tell_borrowers(sql, sequence, status, act)


def _tell_borrowers(sql: Sql, sequence: int, status: Status.ValueType, act: Act) -> None:
    """Act on the records of other nodes that rest on a confirmation of an ended record's cell.

    A revocation distrusts the evidence, so they end. Any other fault may be the lender's own, so they are only due.
    """
    [lender] = sql("SELECT node, cell_id FROM records WHERE sequence = ?", sequence)
    if status == STATUS_REVOKED:
        reason = _lender_revoked(lender.node)
        end(sql, STATUS_STALE, reason, act, borrowings.BORROWERS_FROM_CELL, lender.node, lender.cell_id)
    else:
        renew_now(sql, act.now, borrowings.BORROWERS_FROM_CELL, lender.node, lender.cell_id)


def end_borrowers(sql: Sql, lender: str, act: Act) -> None:
    """End the records that rest on any confirmation of a node, even one whose own record has ended long ago."""
    end(sql, STATUS_STALE, _lender_revoked(lender), act, borrowings.BORROWERS_FROM_NODE, lender)


def _lender_revoked(lender: str) -> Reason:
    return Reason(f"the confirmation that it borrowed from {lender} was revoked", LENDER_REVOKED)


def renew_now(sql: Sql, now: datetime, where: str, *values: object) -> None:
    """Make the records that match due for renewal. They are served until they are replaced."""
    sql(f"UPDATE records SET renew_ms = ? WHERE {NOT_ENDED} AND renew_ms > ? AND {where}", ms(now), ms(now), *values)


def withdraw_evidence(sql: Sql, node: str, cell_id: str) -> None:
    """Keep all that was measured on this cell so far from supporting another record."""
    series.withdraw(sql, OF_CELL, node, cell_id)
    jobs.delete_of_cell(sql, node, cell_id)
    nodes.mark_changed(sql, node)


@transaction
def revoke(sql: Sql, sequence: int, reason: str, act: Act) -> None:
    """Revoke a record, and the cell's records under other profiles where they rest on the same samples."""
    row = find(sql, sequence)
    if not row.latest:
        profile = (row.node, row.cell_id, row.profile_name)
        [latest] = sql(f"SELECT sequence FROM records WHERE latest = 1 AND {OF_PROFILE}", *profile)
        raise Refused(f"certificate {sequence} has been replaced by {latest.sequence}; revoke that one")
    if row.status == STATUS_REVOKED:
        return
    _end_one(sql, row.sequence, row.node, STATUS_REVOKED, Reason(reason), act)
    same_evidence = Reason(f"its evidence was revoked with {sequence}: {reason}")
    revoked_series = borrowings.own_series(sql, row.sequence)
    for other in sql(f"SELECT sequence FROM records WHERE {NOT_ENDED} AND {OF_CELL}", row.node, row.cell_id):
        if borrowings.own_series(sql, other.sequence) & revoked_series:
            end(sql, STATUS_REVOKED, same_evidence, act, "sequence = ?", other.sequence)
    withdraw_evidence(sql, row.node, row.cell_id)


def delete(sql: Sql, sequence: int) -> None:
    """Delete a record and what is stored beside it. Its number is never used again."""
    judged_spots.delete(sql, sequence)
    borrowings.delete(sql, sequence)
    sql("DELETE FROM records WHERE sequence = ?", sequence)


def _signature(key: Ed25519PrivateKey, record: bytes) -> bytes:
    [signature] = signing.sign(key, signing.RECORD_TYPE, record).signatures
    return signature.SerializeToString()


def envelope(record: bytes, signature: bytes | None) -> Envelope:
    """Return a stored record and its stored signature as readers get them."""
    signed = Envelope(payload=record, payload_type=signing.RECORD_TYPE)
    if signature:
        signed.signatures.add().ParseFromString(signature)
    return signed


def sign_again(sql: Sql, key: Ed25519PrivateKey, earlier_keys: signing.Keys | None) -> None:
    """Sign the records with a new key.

    With `earlier_keys`, only those that one of them has signed: a damaged record must not get a good signature.
    """
    verifiers = [earlier.verify for earlier in (earlier_keys or {}).values()]
    page = "SELECT sequence, record, signature FROM records WHERE sequence > ? ORDER BY sequence LIMIT ?"
    last_sequence = 0
    while rows := sql(page, last_sequence, _RECORDS_AT_ONCE):
        for row in rows:
            if earlier_keys is None or signing.is_signed(envelope(row.record, row.signature), verifiers):
                update(sql, "records", ("sequence", row.sequence), signature=_signature(key, row.record))
        last_sequence = rows[-1].sequence
