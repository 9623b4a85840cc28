"""The `borrowings` table: which full confirmation each record rests on, and which one a job may be held against.

A confirmation can be lent only while its node's latest record rests on it and is valid. So whatever ends that record,
or withdraws its evidence, also ends the lending.
"""

import statistics
from datetime import UTC, datetime
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.bundle_pb2 import Basis, Dossier
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_VALID
from ctxcert.v1.policy_pb2 import LEVEL_FULL, Profile
from ctxcert.v1.record_pb2 import Borrowed, Record
from ctxcert_aggregator.judge.climb.renewal import CONFIRMED_FOR, can_be_basis
from ctxcert_aggregator.judge.samples.sources import CONFIRMATION, OWN_LOAD, source_in
from ctxcert_aggregator.judge.version import JUDGE_VERSION
from ctxcert_aggregator.rules.staleness import NO_FAULT_OF_THE_CELL
from ctxcert_aggregator.store.db.core import Sql, insert, ms
from ctxcert_aggregator.store.rows import OF_CELL, OF_PROFILE, RECORDS_OF_SERIES, select, select_one

# Records of other nodes that rest on a confirmation among the records that match a condition.
_BORROWERS = """sequence IN (
    SELECT sequence FROM borrowings WHERE of_other_node = 1 AND confirmation IN (SELECT sequence FROM records WHERE {})
)"""
BORROWERS_FROM_CELL = _BORROWERS.format(OF_CELL)
BORROWERS_FROM_NODE = _BORROWERS.format("node = ?")

# The valid records of a cell and profile that rest on a recent confirmation by this judge.
_CONFIRMED = f"""
    SELECT records.sequence, records.node, certified_context, confirmation, of_other_node
    FROM records JOIN borrowings USING (sequence) JOIN series ON series.id = series_id
    WHERE latest = 1 AND status = {STATUS_VALID} AND withdrawn = 0 AND records.cell_id = ?
    AND records.profile_name = ? AND expires_ms > ? AND confirmed_ms > ? AND judge_version = ?
"""
_MOST_LENDERS = 25  # a basis is looked up for every judging, so a large fleet's newest have to speak for it
# Those of the nodes that last confirmed the cell themselves, newest confirmation first.
_LENDERS = f"""{_CONFIRMED} AND of_other_node = 0 AND records.node IN (
    SELECT node FROM records WHERE sequence IN (
        SELECT sequence FROM borrowings WHERE cell_id = ? AND profile_name = ? AND confirmation = sequence
        ORDER BY confirmed_ms DESC LIMIT {_MOST_LENDERS}
    )
) ORDER BY confirmed_ms DESC, records.sequence DESC"""


class _Confirmed(NamedTuple):
    sequence: int
    node: str
    certified_context: int
    confirmation: int
    of_other_node: int


def add(sql: Sql, record: Record, lent: Dossier) -> None:
    """Note what a new record was lent. Only one of level full rests on a confirmation, which may be its own."""
    borrows = borrows_confirmation(record)
    confirmation = lent.basis.record if borrows else record
    is_confirmed = record.level == LEVEL_FULL
    insert(
        sql,
        "borrowings",
        sequence=record.sequence,
        cell_id=record.cell.id,
        profile_name=record.latency_tier,
        confirmation=confirmation.sequence if is_confirmed else None,
        confirmed_ms=ms(confirmation.provenance.measured_from.ToDatetime(UTC)) if is_confirmed else None,
        judge_version=record.provenance.judge_version,
        of_other_node=int(borrows and lent.basis.of_other_node),
        lent=lent.SerializeToString(),
    )


def borrows_confirmation(record: Record) -> bool:
    return any(source.what == CONFIRMATION for source in record.borrowed)


def lent_to(sql: Sql, sequence: int) -> Dossier:
    """Return the basis and the pool that a record was judged with."""
    rows = sql("SELECT lent FROM borrowings WHERE sequence = ?", sequence)
    return Dossier.FromString(rows[0].lent) if rows else Dossier()


def own_series(sql: Sql, sequence: int) -> set[str]:
    """Return the ids of its node's series that a record rests on: its own, and that of the confirmation it renews."""
    confirmation = "SELECT confirmation FROM borrowings WHERE sequence = ? AND of_other_node = 0"
    rows = sql(f"SELECT series_id FROM records WHERE sequence IN (?, ({confirmation}))", sequence, sequence)
    return {row.series_id for row in rows}


def forget_lent(sql: Sql, series_id: str) -> None:
    """Delete what the records on a series were judged with. Only their exports need it."""
    sql(f"UPDATE borrowings SET lent = ? WHERE sequence IN ({RECORDS_OF_SERIES})", b"", series_id)


def delete(sql: Sql, sequence: int) -> None:
    sql("DELETE FROM borrowings WHERE sequence = ?", sequence)


def basis_for(
    sql: Sql, node: str, cell_id: str, profile: Profile, series_id: str | None, now: datetime
) -> Basis | None:
    """Return the confirmation that one round in this series may be held against: the node's own, or else another's."""
    values = (cell_id, profile.name, ms(now), ms(now - CONFIRMED_FOR), JUDGE_VERSION)
    of_node = f"{_CONFIRMED} AND records.node = ?"
    own = select_one(sql, _Confirmed, of_node, *values, node)
    if own and not own.of_other_node:
        record = _lendable(sql, own, profile, series_id)
        return Basis(record=record) if record else None
    if not _may_borrow(sql, node, cell_id, profile.name):
        return None
    lender = _typical(select(sql, _Confirmed, _LENDERS, *values, cell_id, profile.name))
    if lender is None:
        return None
    if own:
        if own.certified_context != lender.certified_context:
            return None  # whatever moved the lenders' claim may be their own
        [source] = sql("SELECT node FROM records WHERE sequence = ?", own.confirmation)
        before = select_one(sql, _Confirmed, of_node, *values, source.node)
        if before and before.confirmation == own.confirmation:
            lender = before
    record = _lendable(sql, lender, profile, series_id)
    if record is None or _would_raise_claim(sql, node, record):
        return None
    basis = Basis(record=record, of_other_node=True)
    if own and own.confirmation == lender.confirmation:
        basis.own_load.CopyFrom(_own_load(_record(sql, own.sequence)))
    return basis


def _typical(lenders: list[_Confirmed]) -> _Confirmed | None:
    """Return the first lender with the median claim. Where identical nodes differ, the luckiest is no measure."""
    if not lenders:
        return None
    claim = statistics.median_low(lender.certified_context for lender in lenders)
    return next(lender for lender in lenders if lender.certified_context == claim)


def _lendable(sql: Sql, latest: _Confirmed, profile: Profile, series_id: str | None) -> Record | None:
    """Return the confirmation behind a record, if both certify a tier under this very profile and on other samples."""
    [row] = sql("SELECT record, series_id FROM records WHERE sequence = ?", latest.confirmation)
    record = Record.FromString(row.record)
    if not latest.certified_context or record.profile != profile or row.series_id == series_id:
        return None
    if not can_be_basis(record) or _was_a_step_down(sql, record):
        return None
    del record.provenance.run_ids[:]
    del record.provenance.sample_ids[:]
    del record.borrowed[:]
    return record


def _own_load(borrower: Record) -> Borrowed:
    """Return the entry for the load that a borrower took, for this record or for an earlier one."""
    loads = [source for source in borrower.borrowed if source.what == OWN_LOAD]
    return loads[0] if loads else source_in(OWN_LOAD, borrower)


def _was_a_step_down(sql: Sql, confirmed: Record) -> bool:
    """Return whether a confirmation claims less than the one before it. That may be bad luck, and gets another try."""
    rows = sql(
        f"SELECT certified_context FROM records WHERE {OF_PROFILE} AND level = ? AND sequence < ?"
        " ORDER BY sequence DESC LIMIT 1",
        *(confirmed.node, confirmed.cell.id, confirmed.latency_tier),
        LEVEL_FULL,
        confirmed.sequence,
    )
    return any(row.certified_context > confirmed.certified_context for row in rows)


def _record(sql: Sql, sequence: int) -> Record:
    [row] = sql("SELECT record FROM records WHERE sequence = ?", sequence)
    return Record.FromString(row.record)


def _may_borrow(sql: Sql, node: str, cell_id: str, profile_name: str) -> bool:
    """Return whether a node has no confirmation of its own to go by, and nothing has ever spoken against its cell."""
    ended = "SELECT status, reason_code FROM records WHERE node = ? AND cell_id = ? AND status IN (?, ?)"
    for row in sql(ended, node, cell_id, STATUS_STALE, STATUS_REVOKED):
        if row.reason_code not in NO_FAULT_OF_THE_CELL:
            return False
    confirmation = "SELECT confirmation FROM borrowings WHERE borrowings.sequence = records.sequence"
    statement = f"SELECT 1 FROM records WHERE {OF_PROFILE} AND sequence = ({confirmation}) LIMIT 1"
    return not sql(statement, node, cell_id, profile_name)


def _would_raise_claim(sql: Sql, node: str, lent: Record) -> bool:
    """Return whether the node's own latest record, which may be a quick pass, stopped below the lent tier."""
    statement = f"SELECT certified_context, provisional_context FROM records WHERE latest = 1 AND {OF_PROFILE}"
    rows = sql(f"{statement} AND status = ?", node, lent.cell.id, lent.latency_tier, STATUS_VALID)
    return any(claim_of(row) < lent.certified_context for row in rows)
