"""The dashboard's addresses. Pages are made off the event loop, and link to each other by relative paths."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from urllib.parse import urlencode

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from ctxcert.errors import ConfigError
from ctxcert.v1.admin_service_pb2 import Node
from ctxcert.v1.certificate_pb2 import Status
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_aggregator.report.html import CONTENT_POLICY, environment
from ctxcert_aggregator.report.text import printable
from ctxcert_aggregator.report.view import RecordView
from ctxcert_aggregator.store import listings, overview
from ctxcert_aggregator.store.db.core import Refused, Store, StoreFailed
from ctxcert_aggregator.web import documents, guard, metrics, pace
from ctxcert_aggregator.web.fleet import Entry, Fleet, Reader
from ctxcert_aggregator.web.selection import MARKS, Selection, select, whole_number

log = structlog.get_logger()

HISTORY_LENGTH = 100
_LAST_NUMBER = 2**32 - 1


def application(store: Store, nodes: Callable[[], Awaitable[list[Node]]], token: str | None) -> web.Application:
    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(guard.headers(CONTENT_POLICY))

    pages = _Pages(store, Reader(store, nodes))
    app = web.Application(middlewares=[guard.guard(token), pace.one_at_a_time(), _explain])
    app.on_response_prepare.append(add_headers)
    for paths, handler in (
        (("/", "/api/fleet"), pages.overview),
        (("/cell", "/api/cell"), pages.cell),
        (("/certificate", "/api/certificate"), pages.certificate),
        (("/export",), pages.export),
        (("/metrics",), pages.metrics),
    ):
        app.add_routes([web.get(path, handler) for path in paths])
    return app


@web.middleware
async def _explain(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        status, message = 404, "there is no such page"
    except ConfigError as error:
        status, message = 400, str(error)
    except Refused as error:
        status, message = 404, str(error)
    except StoreFailed as error:
        log.error("the dashboard cannot read the store", error=str(error))
        status, message = 503, "the store cannot be read; the aggregator's log says why"
    if _wants_json(request):
        return web.Response(status=status, text=json.dumps({"error": message}) + "\n", content_type="application/json")
    if request.path.count("/") > 1:  # the page's links would lead nowhere
        return web.Response(status=status, text=printable(message) + "\n")
    return web.Response(status=status, text=_render("error.html", message=message), content_type="text/html")


def _wants_json(request: web.Request) -> bool:
    return request.path.startswith("/api/")


def _cell_query(entry: Entry) -> str:
    return "?" + urlencode({"node": entry.node, "id": entry.cell_id, "profile": entry.latency_tier})


def _render(template: str, **values: object) -> str:
    page = environment("ctxcert_aggregator.web").get_template(template)
    return page.render(cell_query=_cell_query, statuses=Status, **values)


async def _answer(request: web.Request, make: Callable[[], str]) -> web.Response:
    kind = "application/json" if _wants_json(request) else "text/html"
    return web.Response(text=await asyncio.to_thread(make), content_type=kind)


class _Pages:
    def __init__(self, store: Store, reader: Reader) -> None:
        self._store = store
        self._reader = reader

    async def _fleet(self) -> Fleet:
        return await asyncio.to_thread(await self._reader.read())

    async def _finding(self, sequence: int) -> RecordView:
        now = datetime.now(UTC)
        return RecordView.of((await listings.certificate(self._store, sequence, now)).certificate, now)

    async def _numbered(self, request: web.Request) -> RecordView:
        return await self._finding(whole_number("number", request.query.get("number", ""), _LAST_NUMBER))

    async def overview(self, request: web.Request) -> web.Response:
        selection, fleet = Selection.parse(request.query), await self._fleet()

        def make() -> str:
            page = select(fleet, selection)
            if _wants_json(request):
                return documents.overview(fleet, page)
            return _render("overview.html", fleet=fleet, page=page, selection=selection, all_marks=MARKS)

        return await _answer(request, make)

    async def cell(self, request: web.Request) -> web.Response:
        key = tuple(request.query.get(name) for name in ("node", "id", "profile"))
        if None in key:
            raise ConfigError("a cell is named by node, id and profile")
        fleet = await self._fleet()
        entry = next((each for each in fleet.entries if (each.node, each.cell_id, each.latency_tier) == key), None)
        if entry is None:
            raise Refused("the fleet has no such cell; it gets another id whenever one of its facts changes")
        return await self._cell_page(
            request, fleet, entry, await self._finding(entry.sequence) if entry.sequence else None
        )

    async def certificate(self, request: web.Request) -> web.Response:
        fleet, finding = await self._fleet(), await self._numbered(request)
        entry = next((each for each in fleet.entries if each.sequence == finding.record.sequence), None)
        return await self._cell_page(request, fleet, entry, finding)

    async def _cell_page(
        self, request: web.Request, fleet: Fleet, entry: Entry | None, finding: RecordView | None
    ) -> web.Response:
        about = finding.certificate() if finding else entry
        assert about is not None
        key = about.node, about.model, about.latency_tier
        history = await overview.history(self._store, *key, HISTORY_LENGTH, datetime.now(UTC))
        if _wants_json(request):
            return await _answer(request, lambda: documents.cell(entry, finding, history))
        host = next((host for host in fleet.hosts if host.node.name == about.node), None)
        values = {"about": about, "entry": entry, "host": host, "finding": finding, "history": history}
        return await _answer(request, lambda: _render("cell.html", fleet=fleet, **values))

    async def export(self, request: web.Request) -> web.Response:
        suffix = request.query.get("format", "html")
        if suffix not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}, not {suffix[:40]!r}")
        finding, (write, kind) = await self._numbered(request), FORMATS[suffix]
        name = {"Content-Disposition": f'attachment; filename="ctxcert-{finding.record.sequence}.{suffix}"'}
        return web.Response(text=await asyncio.to_thread(write, finding), content_type=kind, headers=name)

    async def metrics(self, _: web.Request) -> web.Response:
        body = await asyncio.to_thread(metrics.exposition, await self._fleet())
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})
