"""The fleet as the dashboard and the metrics show it: one entry for each cell and profile."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import datetime

from ctxcert.text.units import format_fits
from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED, Job, Node
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert_aggregator.report.view import CERTIFIED, NOTHING, PROVISIONAL
from ctxcert_aggregator.rules.jobs import STALE
from ctxcert_aggregator.rules.outliers import SLOWER_THAN_BEFORE, SLOWER_THAN_PEERS
from ctxcert_aggregator.store.history import Ended
from ctxcert_aggregator.store.overview import RunSummary

UNMEASURED = "unmeasured"
STANDINGS = (CERTIFIED, PROVISIONAL, NOTHING, "stale", "expired", "revoked", UNMEASURED)
# These flags are about one record, and are shown with its entry. Any other flag is shown with the node.
OUTLIER_FLAGS = (SLOWER_THAN_PEERS, SLOWER_THAN_BEFORE)
# A job has the cause "stale" whatever ended the record before it, and keeps it after its quick pass.
_WHY_BY_STANDING = {
    "stale": "stale",
    "revoked": "revoked",
    "expired": "expired",
    UNMEASURED: "changed",
    NOTHING: "retry",
    PROVISIONAL: "confirming",
    CERTIFIED: "renewal",
}


@dataclass(frozen=True)
class Entry:
    """One cell under one profile. Its contexts are 0 unless its record is valid."""

    node: str
    cell_id: str
    model: str
    latency_tier: str
    backend: str = ""  # as the agent's config names it; empty for a cell that is gone
    users: int = 1  # of its record if that is valid, and else of its profile
    standing: str = UNMEASURED
    status_reason: str = ""
    sequence: int | None = None
    is_inherited: bool = False  # its record is that of an earlier cell
    is_held_back: bool = False  # its record is valid, and is served as stale until the agent sees the cell
    expires_at: datetime | None = None
    certified_context: int = 0
    provisional_context: int = 0
    fits_context: int = 0
    fits_is_limit: bool = False
    scope: str = ""  # in words; empty unless its record is valid
    expiring: bool = False
    downgraded_from: int = 0
    downgraded_from_sequence: int | None = None
    job: Job | None = None
    run: RunSummary | None = None
    flags: Sequence[Flag] = ()

    @property
    def fits(self) -> str:
        """What fits in memory, in words."""
        return format_fits(self.fits_context, self.fits_is_limit)

    @property
    def has_ended(self) -> bool:
        """Whether its record is no longer valid."""
        return self.standing in ("stale", "expired", "revoked")

    @property
    def job_state(self) -> str | None:
        """Either "queued" or "running", or None if no job is due."""
        if self.job is None:
            return None
        return "queued" if self.job.waiting else "running"

    @property
    def job_reason(self) -> str:
        """Why its job is due, in a word. It is empty if there is none."""
        if self.job is None:
            return ""
        if self.job.cause != STALE:
            return self.job.cause
        if self.is_inherited:
            return "changed"
        return _WHY_BY_STANDING[self.standing]

    @property
    def is_stale(self) -> bool:
        """Whether a cell that is served has lost its record, and has no new one yet.

        That goes on after an earlier cell's record has expired, and is no longer shown.
        """
        if not self.backend:
            return False
        return self.standing in ("stale", "revoked") or (self.standing == UNMEASURED and self.job_reason == "changed")

    @property
    def marks(self) -> set[str]:
        """The words by which the overview counts and filters this entry."""
        marks = {self.standing}
        if self.job_state:
            marks.add(self.job_state)
        if self.expiring:
            marks.add("expiring")
        if self.downgraded_from:
            marks.add("downgraded")
        if self.flags:
            marks.add("outlier")
        return marks


def ended_records(entries: Sequence[Entry]) -> list[Ended]:
    """Return the records of these entries that are no longer valid."""
    return [Ended(each.node, each.sequence, each.cell_id) for each in entries if each.sequence and each.has_ended]


@dataclass(frozen=True)
class NodeView:
    """A node with its entries."""

    node: Node
    unacknowledged_samples: int
    entries: Sequence[Entry]
    twin_models: Container[str]  # those that it serves on several backends

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def state(self) -> str:
        if self.node.state == NODE_STATE_PAUSED:
            return "paused"
        return "connected" if self.node.connected else "offline"

    @property
    def flags(self) -> list[Flag]:
        """The flags that are about the node itself."""
        return [flag for flag in self.node.flags if flag.code not in OUTLIER_FLAGS]


@dataclass(frozen=True)
class FleetView:
    as_of: datetime
    profiles: Sequence[str]
    nodes: Sequence[NodeView]

    @property
    def entries(self) -> list[Entry]:
        return [entry for node in self.nodes for entry in node.entries]

    def node_named(self, name: str) -> NodeView | None:
        for node in self.nodes:
            if node.name == name:
                return node
        return None

    def entry_of_cell(self, node: str, cell_id: str, profile: str) -> Entry | None:
        for entry in self.entries:
            if entry.node == node and entry.cell_id == cell_id and entry.latency_tier == profile:
                return entry
        return None

    def entry_of_record(self, sequence: int) -> Entry | None:
        for entry in self.entries:
            if entry.sequence == sequence:
                return entry
        return None
