"""Reading all that the page of a cell or of a record shows."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from ctxcert_aggregator.report.view import RecordView
from ctxcert_aggregator.store import history, listings
from ctxcert_aggregator.store.db.core import Refused, Store
from ctxcert_aggregator.store.history import Ending, History
from ctxcert_aggregator.store.rows import Subject
from ctxcert_aggregator.web.fleet import Entry, FleetView, ended_records


@dataclass(frozen=True)
class CellPage:
    fleet: FleetView
    subject: Subject
    entry: Entry | None  # None for an old record
    view: RecordView | None  # None for a cell that was never measured
    history: History
    endings: dict[int, Ending]  # of the entry's record, if that has ended
    replaces_cell_id: str | None = None  # the cell that was asked for, if this one has taken its place

    @property
    def present_entry(self) -> Entry | None:
        """The entry that the subject's backend has now."""
        cell_id = self.history.present_cell_id or self.subject.cell_id
        return self.fleet.entry_of_cell(self.subject.node, cell_id, self.subject.profile_name)


async def record_view(store: Store, sequence: int) -> RecordView:
    now = datetime.now(UTC)
    response = await listings.certificate(store, sequence, now)
    return RecordView.of(response.certificate, now)


async def of_cell(store: Store, fleet: FleetView, node: str, cell_id: str, profile_name: str) -> CellPage:
    """Return a cell's page. For one that is gone it is that of the cell in its place, or else of its last record."""
    if entry := fleet.entry_of_cell(node, cell_id, profile_name):
        return await _of_entry(store, fleet, entry)
    successor = await history.successor(store, node, cell_id, profile_name)
    if successor.cell_id and (entry := fleet.entry_of_cell(node, successor.cell_id, profile_name)):
        return replace(await _of_entry(store, fleet, entry), replaces_cell_id=cell_id)
    if successor.last_record:
        return await of_record(store, fleet, successor.last_record)
    raise Refused("the fleet has no such cell under that profile, and no record of it")


async def of_record(store: Store, fleet: FleetView, sequence: int) -> CellPage:
    if entry := fleet.entry_of_record(sequence):
        return await _of_entry(store, fleet, entry)
    view = await record_view(store, sequence)
    certificate = view.certificate()
    subject = Subject(certificate.node, certificate.cell_id, certificate.model, certificate.latency_tier)
    past = await history.of_cell(store, subject, datetime.now(UTC))
    return CellPage(fleet, subject, entry=None, view=view, history=past, endings={})


async def _of_entry(store: Store, fleet: FleetView, entry: Entry) -> CellPage:
    view = await record_view(store, entry.sequence) if entry.sequence else None
    subject = Subject(entry.node, entry.cell_id, entry.model, entry.latency_tier)
    past = await history.of_cell(store, subject, datetime.now(UTC))
    endings = await history.endings(store, ended_records([entry]))
    return CellPage(fleet, subject, entry=entry, view=view, history=past, endings=endings)
