"""The fleet as the dashboard and the metrics show it: one entry for each cell and profile."""

import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED, Job, ListCertificatesRequest, Node
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Flag
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert_aggregator.report.view import CERTIFIED, NOTHING, PROVISIONAL, standing_of
from ctxcert_aggregator.store import listings, overview
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.overview import FleetSnapshot, Issued, RecordDetails

UNMEASURED = "unmeasured"
STANDINGS = (CERTIFIED, PROVISIONAL, NOTHING, "stale", "expired", "revoked", UNMEASURED)
OUTLIER_FLAGS = ("slower_than_peers", "slower_than_before")
EXPIRING = timedelta(days=7)  # renewal has been due for over a week by then
_RECORDS_AT_ONCE = 200  # so that one transaction never holds up the agents for long
_NODES_LAST = 10  # times as long as they took to read
_NODES_LAST_AT_MOST_S = 30  # a read that a stalled database held up says nothing of their cost


@dataclass(frozen=True)
class Entry:
    """Its contexts are 0 unless its record is valid."""

    node: str
    cell_id: str
    model: str
    latency_tier: str
    backend: str = ""  # as the agent's config names it; empty for a cell that is gone
    standing: str = UNMEASURED
    status_reason: str = ""
    sequence: int | None = None
    expires_at: datetime | None = None
    certified_context: int = 0
    provisional_context: int = 0
    fits_context: int = 0
    expiring: bool = False
    downgraded_from: int = 0
    job: Job | None = None
    flags: Sequence[Flag] = ()

    @property
    def work(self) -> str:
        return "" if self.job is None else "queued" if self.job.waiting else "running"

    @property
    def marks(self) -> set[str]:
        """The words that it can be counted and filtered by."""
        more = {"expiring": self.expiring, "downgraded": self.downgraded_from, "outlier": self.flags}
        return {self.standing, self.work, *(word for word, applies in more.items() if applies)} - {""}


@dataclass(frozen=True)
class Host:
    node: Node
    unacknowledged_samples: int
    entries: Sequence[Entry]
    twins: Container[str]  # models that it serves on several backends

    @property
    def state(self) -> str:
        return "paused" if self.node.state == NODE_STATE_PAUSED else "connected" if self.node.connected else "offline"

    @property
    def flags(self) -> list[Flag]:
        """Those about the node itself."""
        return [flag for flag in self.node.flags if flag.code not in OUTLIER_FLAGS]


@dataclass(frozen=True)
class Fleet:
    as_of: datetime
    profiles: Sequence[str]
    hosts: Sequence[Host]

    @property
    def entries(self) -> list[Entry]:
        return [entry for host in self.hosts for entry in host.entries]


class Reader:
    """Every record's status is read afresh each time. Jobs and flags cost far more, so they may be seconds old."""

    def __init__(self, store: Store, nodes: Callable[[], Awaitable[list[Node]]]) -> None:
        self._store = store
        self._read_nodes = nodes
        self._nodes: list[Node] = []
        self._outliers: dict[int, Sequence[Flag]] = {}
        self._nodes_until = 0.0
        self._particulars: dict[int, RecordDetails] = {}

    async def read(self) -> Callable[[], Fleet]:
        """What it gives does the arithmetic, and may be called off the event loop."""
        if time.monotonic() >= self._nodes_until:
            await self._refresh_nodes()
        now = datetime.now(UTC)
        found = await overview.inventory(self._store, now)
        valid = [each.sequence for each in found.latest if each.status == STATUS_VALID]
        known = {number: self._particulars[number] for number in valid if number in self._particulars}
        missing = [number for number in valid if number not in known]
        for start in range(0, len(missing), _RECORDS_AT_ONCE):
            known |= await overview.particulars(self._store, missing[start : start + _RECORDS_AT_ONCE])
        self._particulars, nodes, outliers = known, self._nodes, self._outliers
        return lambda: _assemble(nodes, found, known, outliers, now)

    async def _refresh_nodes(self) -> None:
        started = time.monotonic()
        self._nodes = [node for node in await self._read_nodes() if node.role == ROLE_AGENT]
        self._outliers = {}
        if any(flag.code in OUTLIER_FLAGS for node in self._nodes for flag in node.flags):
            # A node's flags do not say which of a model's backends and profiles is the slow one.
            listed = await listings.certificates(self._store, ListCertificatesRequest(), datetime.now(UTC))
            self._outliers = {each.sequence: each.flags for each in listed if each.flags}
        ended = time.monotonic()
        self._nodes_until = ended + min(_NODES_LAST * (ended - started), _NODES_LAST_AT_MOST_S)


def _assemble(
    nodes: Sequence[Node],
    found: FleetSnapshot,
    known: dict[int, RecordDetails],
    outliers: dict[int, Sequence[Flag]],
    now: datetime,
) -> Fleet:
    def entry_of(node: Node, profile: str, cell_id: str, model: str, issued: Issued | None) -> Entry:
        job = next((job for job in node.jobs if (job.cell_id, job.latency_tier) == (cell_id, profile)), None)
        entry = Entry(node.name, cell_id, model, profile, backends.get((node.name, cell_id), ""), job=job)
        return _with_record(entry, issued, known, outliers.get(issued.sequence, ()), now) if issued else entry

    cells, backends, latest = defaultdict[str, dict[str, str]](dict), {}, defaultdict(list)
    for name, cell_id, model, backend in found.cells:
        cells[name][cell_id], backends[name, cell_id] = model, backend
    for issued in found.latest:
        latest[issued.node, issued.profile_name].append(issued)
    hosts = []
    for node in (node for node in nodes if node.name in found.unacknowledged_samples):
        entries = [
            entry_of(node, profile, *paired)
            for profile in found.profiles
            for paired in _paired(cells[node.name], latest[node.name, profile], now)
        ]
        entries.sort(key=lambda entry: entry.model)
        twins = {model for model, count in Counter(cells[node.name].values()).items() if count > 1}
        hosts.append(Host(node, found.unacknowledged_samples[node.name], entries, twins))
    return Fleet(now, found.profiles, hosts)


def _paired(cells: dict[str, str], latest: list[Issued], now: datetime) -> Iterator[tuple[str, str, Issued | None]]:
    """After an upgrade the new cell has no record yet, and the old cell's stale one says why."""
    own = {issued.cell_id: issued for issued in latest}
    left_behind = {each.model: each for each in latest if each.cell_id not in cells and each.status != STATUS_VALID}
    for cell_id, model in cells.items():
        yield cell_id, model, own.get(cell_id) or left_behind.get(model)
    for model, issued in left_behind.items():
        if model not in cells.values() and issued.expires_at > now:
            yield issued.cell_id, model, issued


def _with_record(
    entry: Entry, issued: Issued, known: dict[int, RecordDetails], flags: Sequence[Flag], now: datetime
) -> Entry:
    standing = standing_of(issued.status, issued.certified_context, issued.provisional_context)
    entry = replace(entry, standing=standing, sequence=issued.sequence, expires_at=issued.expires_at)
    if issued.status != STATUS_VALID:
        return replace(entry, status_reason=issued.status_reason)
    return replace(
        entry,
        certified_context=issued.certified_context,
        provisional_context=issued.provisional_context,
        fits_context=known[issued.sequence].fits_context,
        downgraded_from=known[issued.sequence].downgraded_from,
        expiring=issued.expires_at - now < EXPIRING,
        flags=flags,
    )
