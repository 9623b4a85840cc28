"""The dashboard's addresses, and its answers to requests that fail."""

import json

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from ctxcert.errors import ConfigError
from ctxcert.text.printable import printable
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.store.db.core import Refused, Store, StoreFailed
from ctxcert_aggregator.web import guard, pace
from ctxcert_aggregator.web.pages import Pages, wants_json
from ctxcert_aggregator.web.reader import FleetReader, ListNodes
from ctxcert_aggregator.web.rendering import CONTENT_POLICY, render

log = structlog.get_logger()


def application(store: Store, list_nodes: ListNodes, token: str | None, rules: Rules | None = None) -> web.Application:
    pages = Pages(store, FleetReader(store, list_nodes), rules or Rules())
    app = web.Application(middlewares=[guard.check_access(token), pace.one_at_a_time(), _explain_errors])
    app.on_response_prepare.append(_add_headers)
    app.add_routes(
        [
            web.get("/", pages.overview),
            web.get("/api/fleet", pages.overview),
            web.get("/cell", pages.cell),
            web.get("/api/cell", pages.cell),
            web.get("/certificate", pages.certificate),
            web.get("/api/certificate", pages.certificate),
            web.get("/compare", pages.compare),
            web.get("/export", pages.export),
            web.get("/metrics", pages.metrics),
        ]
    )
    return app


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(guard.headers(CONTENT_POLICY))


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _error_response(request, 404, "there is no such page")
    except ConfigError as error:
        return _error_response(request, 400, str(error))
    except Refused as error:
        return _error_response(request, 404, str(error))
    except StoreFailed as error:
        log.error("the dashboard cannot read the store", error=str(error))
        return _error_response(request, 503, "the store cannot be read; the aggregator's log says why")


def _error_response(request: web.Request, status: int, message: str) -> web.Response:
    if wants_json(request):
        return web.Response(status=status, text=json.dumps({"error": message}) + "\n", content_type="application/json")
    if request.path.count("/") > 1:  # the relative links of an HTML page would lead nowhere from here
        return web.Response(status=status, text=printable(message) + "\n")
    return web.Response(status=status, text=render("error.html", message=message), content_type="text/html")
