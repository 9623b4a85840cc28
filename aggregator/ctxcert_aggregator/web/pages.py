"""The dashboard's handlers. Pages are made off the event loop, and link to each other by relative paths."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from urllib.parse import urlencode

from aiohttp import web

from ctxcert.answers.lifecycle import claim_of
from ctxcert.errors import ConfigError
from ctxcert.v1.certificate_pb2 import Certificate, Status
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_aggregator.report.html import environment
from ctxcert_aggregator.report.view import RecordView
from ctxcert_aggregator.store import capacity, listings, overview
from ctxcert_aggregator.store.db.core import Refused, Store
from ctxcert_aggregator.web import documents, metrics
from ctxcert_aggregator.web.fleet import Entry, FleetView
from ctxcert_aggregator.web.reader import FleetReader
from ctxcert_aggregator.web.selection import MARKS, Selection, select, whole_number

HISTORY_LENGTH = 100
_HIGHEST_RECORD_NUMBER = 2**32 - 1


class Pages:
    def __init__(self, store: Store, reader: FleetReader, rules: Rules) -> None:
        self._store = store
        self._rules = rules
        self._reader = reader

    async def overview(self, request: web.Request) -> web.Response:
        selection = Selection.parse(request.query)
        fleet = await self._reader.read()

        def make_text() -> str:
            page = select(fleet, selection)
            if wants_json(request):
                return documents.overview(fleet, page)
            return render("overview.html", fleet=fleet, page=page, selection=selection, all_marks=MARKS)

        return await _respond(request, make_text)

    async def cell(self, request: web.Request) -> web.Response:
        query = request.query
        if not all(name in query for name in ("node", "id", "profile")):
            raise ConfigError("a cell is named by node, id and profile")
        fleet = await self._reader.read()
        entry = fleet.entry_of_cell(query["node"], query["id"], query["profile"])
        if entry is None:
            raise Refused("the fleet has no such cell; it gets another id whenever one of its facts changes")
        view = await self._record(entry.sequence) if entry.sequence else None
        return await self._cell_page(request, fleet, entry, view)

    async def certificate(self, request: web.Request) -> web.Response:
        fleet = await self._reader.read()
        view = await self._record(_record_number(request))
        return await self._cell_page(request, fleet, fleet.entry_of_record(view.record.sequence), view)

    async def export(self, request: web.Request) -> web.Response:
        suffix = request.query.get("format", "html")
        if suffix not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}, not {suffix[:40]!r}")
        file_format = FORMATS[suffix]
        view = await self._record(_record_number(request))
        text = await asyncio.to_thread(file_format.write, view)
        headers = {"Content-Disposition": f'attachment; filename="ctxcert-{view.record.sequence}.{suffix}"'}
        return web.Response(text=text, content_type=file_format.media_type, headers=headers)

    async def metrics(self, _: web.Request) -> web.Response:
        fleet = await self._reader.read()
        load = await capacity.read(self._store, self._rules.max_runs, self._rules.windows, fleet.as_of)
        body = await asyncio.to_thread(metrics.exposition, fleet, load)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _record(self, sequence: int) -> RecordView:
        now = datetime.now(UTC)
        response = await listings.certificate(self._store, sequence, now)
        return RecordView.of(response.certificate, now)

    async def _cell_page(
        self, request: web.Request, fleet: FleetView, entry: Entry | None, view: RecordView | None
    ) -> web.Response:
        """Answer with the page of an entry, of a record, or of both."""
        subject: Certificate | Entry | None = view.certificate() if view else entry
        assert subject is not None
        now = datetime.now(UTC)
        history = await overview.history(
            self._store, subject.node, subject.model, subject.latency_tier, HISTORY_LENGTH, now
        )

        def make_text() -> str:
            if wants_json(request):
                return documents.cell(entry, view, history)
            node = fleet.node_named(subject.node)
            return render("cell.html", fleet=fleet, subject=subject, entry=entry, node=node, view=view, history=history)

        return await _respond(request, make_text)


def wants_json(request: web.Request) -> bool:
    return request.path.startswith("/api/")


def render(template: str, **values: object) -> str:
    page = environment("ctxcert_aggregator.web").get_template(template)
    return page.render(cell_query=_cell_query, claim_of=claim_of, statuses=Status, **values)


def _cell_query(entry: Entry) -> str:
    return "?" + urlencode({"node": entry.node, "id": entry.cell_id, "profile": entry.latency_tier})


def _record_number(request: web.Request) -> int:
    return whole_number("number", request.query.get("number", ""), _HIGHEST_RECORD_NUMBER)


async def _respond(request: web.Request, make_text: Callable[[], str]) -> web.Response:
    """Answer with a text that is made on another thread."""
    content_type = "application/json" if wants_json(request) else "text/html"
    return web.Response(text=await asyncio.to_thread(make_text), content_type=content_type)
