"""The dashboard's listener."""

import asyncio
import logging
import socket

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ctxcert import limits
from ctxcert.errors import CannotMeasure
from ctxcert.rpc.addresses import join_address
from ctxcert.system.connections import accepting
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.config.ports import open_port, why_not_opened
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web.reader import ListNodes
from ctxcert_aggregator.web.routes import application

log = structlog.get_logger()


class _ServerLog(logging.Logger):
    """Logs our own faults, and nothing else.

    aiohttp's logger would print a traceback among our JSON lines for anyone who sends a malformed request.
    """

    def handle(self, record: logging.LogRecord) -> None:
        error = None
        if record.exc_info:
            _, error, _ = record.exc_info
        if record.levelno >= logging.ERROR and not isinstance(error, HttpProcessingError):
            log.error("a request to the dashboard failed", exc_info=error)


async def run(config: AggregatorConfig, store: Store, list_nodes: ListNodes) -> None:
    """Serve the dashboard until cancelled. Without a dashboard, only wait until then."""
    settings = config.dashboard
    if settings.enabled:
        token = settings.token()
        listener = _listen(settings)
        if listener:
            with listener:
                await _serve(application(store, list_nodes, token, config), listener, settings)
    await asyncio.Event().wait()


async def _serve(app: web.Application, listener: socket.socket, settings: DashboardSettings) -> None:
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=_ServerLog("dashboard"),
        shutdown_timeout=0.2,
        max_line_size=limits.DASHBOARD_LINE_BYTES,
        max_field_size=limits.DASHBOARD_LINE_BYTES,
        auto_decompress=False,  # no route reads a body
    )
    await runner.setup()
    assert runner.server
    try:
        async with accepting(listener, runner.server, limits.DASHBOARD_CONNECTIONS, _host_of):
            log.info("dashboard ready", url=f"http://{join_address(settings.listen, settings.port)}/")
            await asyncio.Event().wait()
    finally:
        await runner.cleanup()


def _host_of(transport: asyncio.Transport) -> str:
    address = transport.get_extra_info("peername")
    return str(address[0]) if address else ""


def _listen(settings: DashboardSettings) -> socket.socket | None:
    """Open the dashboard's port. If that fails and the config has no dashboard settings, only warn and return None.

    A dashboard that nobody asked for must not keep the fleet's aggregator from starting.
    """
    try:
        return open_port(settings.listen, settings.port)
    except OSError as error:
        address = join_address(settings.listen, settings.port)
        cause = why_not_opened(error, if_in_use="set another dashboard.port")
        if settings.model_fields_set:
            raise CannotMeasure(f"the dashboard cannot listen on {address}: {cause}") from None
        log.warning("no dashboard", address=address, cause=cause)
        return None
