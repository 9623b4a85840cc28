"""Reading the fleet for the dashboard, at a cost that the agents do not feel."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

from ctxcert.v1.admin_service_pb2 import ListCertificatesRequest, Node
from ctxcert.v1.certificate_pb2 import STATUS_VALID, Flag
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert_aggregator.store import history, listings, overview
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.history import Ending
from ctxcert_aggregator.store.overview import RecordDetails
from ctxcert_aggregator.web.assembly import Reading, assemble
from ctxcert_aggregator.web.fleet import OUTLIER_FLAGS, Entry, FleetView, ended_records

ListNodes = Callable[[], Awaitable[list[Node]]]

_RECORDS_AT_ONCE = 200  # so that one transaction never holds up the agents for long
_REUSE_FACTOR = 10  # the nodes are reused for this many times as long as they took to read
_LONGEST_REUSE_S = 30  # a read that a stalled database held up says nothing of their cost


class FleetReader:
    """Reads every record's status afresh each time. Jobs and flags cost far more, so they may be seconds old."""

    def __init__(self, store: Store, list_nodes: ListNodes) -> None:
        self._store = store
        self._list_nodes = list_nodes
        self._nodes: list[Node] = []
        self._outlier_flags: dict[int, Sequence[Flag]] = {}
        self._reuse_nodes_until = 0.0
        self._details: dict[int, RecordDetails] = {}

    async def read(self) -> FleetView:
        if time.monotonic() >= self._reuse_nodes_until:
            await self._refresh_nodes()
        now = datetime.now(UTC)
        snapshot = await overview.snapshot(self._store, now)
        valid = [issued.sequence for issued in snapshot.latest if issued.status == STATUS_VALID]
        self._details = await self._details_of(valid)
        reading = Reading(
            now=now, nodes=self._nodes, snapshot=snapshot, details=self._details, outlier_flags=self._outlier_flags
        )
        return await asyncio.to_thread(assemble, reading)

    async def endings(self, entries: Sequence[Entry]) -> dict[int, Ending]:
        """Return what became of the records of those entries that have no valid one, by the records' numbers."""
        ended = ended_records(entries)
        found: dict[int, Ending] = {}
        for start in range(0, len(ended), _RECORDS_AT_ONCE):
            found |= await history.endings(self._store, ended[start : start + _RECORDS_AT_ONCE])
        return found

    async def _details_of(self, numbers: Sequence[int]) -> dict[int, RecordDetails]:
        """Return the details of some records. They never change, so only those of new records are read."""
        details = {number: self._details[number] for number in numbers if number in self._details}
        missing = [number for number in numbers if number not in details]
        for start in range(0, len(missing), _RECORDS_AT_ONCE):
            details |= await overview.details(self._store, missing[start : start + _RECORDS_AT_ONCE])
        return details

    async def _refresh_nodes(self) -> None:
        started = time.monotonic()
        self._nodes = [node for node in await self._list_nodes() if node.role == ROLE_AGENT]
        self._outlier_flags = {}
        if any(flag.code in OUTLIER_FLAGS for node in self._nodes for flag in node.flags):
            # A node's flags do not say which of a model's backends and profiles is the slow one.
            certificates = await listings.certificates(self._store, ListCertificatesRequest(), datetime.now(UTC))
            self._outlier_flags = {each.sequence: each.flags for each in certificates if each.flags}
        ended = time.monotonic()
        self._reuse_nodes_until = ended + min(_REUSE_FACTOR * (ended - started), _LONGEST_REUSE_S)
