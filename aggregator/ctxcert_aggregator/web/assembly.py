"""Building the view of the fleet from what was read. It touches no store, so it can run off the event loop."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of, has_expired
from ctxcert.answers.unseen import NOT_SEEN
from ctxcert.v1.admin_service_pb2 import Job, Node
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Flag
from ctxcert_aggregator.report.view import standing_of
from ctxcert_aggregator.rules.lineage import find_own_predecessors
from ctxcert_aggregator.store.overview import FleetSnapshot, Issued, RecordDetails
from ctxcert_aggregator.web.fleet import Entry, FleetView, NodeView

EXPIRING = timedelta(days=7)  # renewal has been due for over a week by then


@dataclass(frozen=True)
class Reading:
    """Everything that one view of the fleet is built from."""

    now: datetime
    nodes: Sequence[Node]
    snapshot: FleetSnapshot
    details: Mapping[int, RecordDetails]  # of each valid record, by its number
    outlier_flags: Mapping[int, Sequence[Flag]]  # by the record's number


class _Cell(NamedTuple):
    id: str
    model: str
    backend: str  # empty for a cell that is gone


def assemble(reading: Reading) -> FleetView:
    snapshot = reading.snapshot
    cells_by_node = defaultdict(list)
    for node_name, cell_id, model, backend in snapshot.cells:
        cells_by_node[node_name].append(_Cell(cell_id, model, backend))
    latest = defaultdict(list)
    for issued in snapshot.latest:
        latest[issued.node, issued.profile_name].append(issued)

    views = []
    for node in reading.nodes:
        if node.name not in snapshot.unacknowledged_samples:  # it has been removed
            continue
        cells = cells_by_node[node.name]
        lineages = snapshot.lineages.get(node.name, {})
        entries = []
        for profile in snapshot.profiles:
            if (node.name, profile) in snapshot.left_out:
                continue
            for cell, record in _with_records(cells, lineages, latest[node.name, profile], reading.now):
                entries.append(_entry(reading, node, profile, cell, record))
        cells_per_model = Counter(cell.model for cell in cells)
        view = NodeView(
            node=node,
            unacknowledged_samples=snapshot.unacknowledged_samples[node.name],
            entries=sorted(entries, key=lambda entry: (entry.model, entry.backend, entry.users)),
            twin_models={model for model, count in cells_per_model.items() if count > 1},
        )
        views.append(view)
    return FleetView(as_of=reading.now, profiles=snapshot.profiles, nodes=views)


def _with_records(
    cells: Sequence[_Cell], lineages: Mapping[str, int], latest: Sequence[Issued], now: datetime
) -> list[tuple[_Cell, Issued | None]]:
    """Pair each cell of a node with the record that is shown for it under one profile.

    After an upgrade the new cell has no record yet, and the old cell's stale one says why. A model that is gone stays
    listed until its last record would have expired.
    """
    models = {cell.id: cell.model for cell in cells}
    own = {issued.cell_id: issued for issued in latest}
    past = [
        (each.cell_id, each.model, each)
        for each in latest
        if each.cell_id not in models and each.status != STATUS_VALID
    ]
    succession = find_own_predecessors(models, lineages, measured=own, past=past)
    pairs = [(cell, own.get(cell.id) or succession.predecessors.get(cell.id)) for cell in cells]
    for issued in succession.gone:
        if not has_expired(issued.expires_at, now):
            pairs.append((_Cell(issued.cell_id, issued.model, backend=""), issued))
    return pairs


def _entry(reading: Reading, node: Node, profile: str, cell: _Cell, issued: Issued | None) -> Entry:
    entry = Entry(
        node=node.name,
        cell_id=cell.id,
        model=cell.model,
        latency_tier=profile,
        backend=cell.backend,
        users=reading.snapshot.users[profile],
        job=_job(node, cell.id, profile),
        run=reading.snapshot.runs.get((node.name, cell.id, profile)),
    )
    if issued is None:
        return entry
    standing = standing_of(issued.status, issued.certified_context, issued.provisional_context)
    entry = replace(entry, standing=standing, sequence=issued.sequence, expires_at=issued.expires_at)
    if issued.status != STATUS_VALID:
        return replace(entry, status_reason=issued.status_reason, is_inherited=issued.cell_id != cell.id)
    if claim_of(issued) and (node.name, cell.id) in reading.snapshot.unseen:  # as readers are told
        return replace(entry, standing="stale", status_reason=NOT_SEEN, is_held_back=True)
    details = reading.details[issued.sequence]
    if details.downgrade:
        entry = replace(
            entry, downgraded_from=details.downgrade.claim, downgraded_from_sequence=details.downgrade.sequence
        )
    return replace(
        entry,
        certified_context=issued.certified_context,
        provisional_context=issued.provisional_context,
        fits_context=details.fits_context,
        fits_is_limit=details.fits_is_limit,
        scope=details.scope,
        users=details.users,
        expiring=issued.expires_at - reading.now < EXPIRING,
        flags=reading.outlier_flags.get(issued.sequence, ()),
    )


def _job(node: Node, cell_id: str, profile: str) -> Job | None:
    for job in node.jobs:
        if job.cell_id == cell_id and job.latency_tier == profile:
            return job
    return None
