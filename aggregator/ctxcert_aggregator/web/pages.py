"""The dashboard's handlers. Pages are made off the event loop, and link to each other by relative paths."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from ctxcert.errors import ConfigError
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_aggregator.store import capacity
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web import cell_page, documents, metrics
from ctxcert_aggregator.web.cell_page import CellPage, record_view
from ctxcert_aggregator.web.reader import FleetReader
from ctxcert_aggregator.web.rendering import render
from ctxcert_aggregator.web.selection import Selection, select, whole_number

_HIGHEST_RECORD_NUMBER = 2**32 - 1


class Pages:
    def __init__(self, store: Store, reader: FleetReader, rules: Rules) -> None:
        self._store = store
        self._rules = rules
        self._reader = reader

    async def overview(self, request: web.Request) -> web.Response:
        selection = Selection.parse(request.query)
        fleet = await self._reader.read()
        page = await asyncio.to_thread(select, fleet, selection)
        endings = await self._reader.endings(page.entries)

        def make_text() -> str:
            if wants_json(request):
                return documents.overview(fleet, page, endings)
            return render("overview.html", fleet=fleet, page=page, selection=selection, endings=endings)

        return await _respond(request, make_text)

    async def cell(self, request: web.Request) -> web.Response:
        query = request.query
        if not all(name in query for name in ("node", "id", "profile")):
            raise ConfigError("a cell is named by node, id and profile")
        fleet = await self._reader.read()
        page = await cell_page.of_cell(self._store, fleet, query["node"], query["id"], query["profile"])
        return await _respond_with_cell(request, page)

    async def certificate(self, request: web.Request) -> web.Response:
        fleet = await self._reader.read()
        page = await cell_page.of_record(self._store, fleet, _record_number(request))
        return await _respond_with_cell(request, page)

    async def compare(self, request: web.Request) -> web.Response:
        a = await record_view(self._store, _record_number(request, "a"))
        b = await record_view(self._store, _record_number(request, "b"))
        return await _respond(request, lambda: render("compare.html", comparison=Comparison(a, b)))

    async def export(self, request: web.Request) -> web.Response:
        suffix = request.query.get("format", "html")
        if suffix not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}, not {suffix[:40]!r}")
        file_format = FORMATS[suffix]
        view = await record_view(self._store, _record_number(request))
        text = await asyncio.to_thread(file_format.write, view)
        headers = {"Content-Disposition": f'attachment; filename="ctxcert-{view.record.sequence}.{suffix}"'}
        return web.Response(text=text, content_type=file_format.media_type, headers=headers)

    async def metrics(self, _: web.Request) -> web.Response:
        fleet = await self._reader.read()
        load = await capacity.read(self._store, self._rules.max_runs, self._rules.windows, fleet.as_of)
        body = await asyncio.to_thread(metrics.exposition, fleet, load)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


def wants_json(request: web.Request) -> bool:
    return request.path.startswith("/api/")


def _record_number(request: web.Request, name: str = "number") -> int:
    return whole_number(name, request.query.get(name, ""), _HIGHEST_RECORD_NUMBER)


async def _respond_with_cell(request: web.Request, page: CellPage) -> web.Response:
    if wants_json(request):
        return await _respond(request, lambda: documents.cell(page))
    return await _respond(request, lambda: render("cell.html", fleet=page.fleet, page=page))


async def _respond(request: web.Request, make_text: Callable[[], str]) -> web.Response:
    """Answer with a text that is made on another thread."""
    content_type = "application/json" if wants_json(request) else "text/html"
    return web.Response(text=await asyncio.to_thread(make_text), content_type=content_type)
