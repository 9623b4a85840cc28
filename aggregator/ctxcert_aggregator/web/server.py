"""The dashboard's listener."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Awaitable, Callable

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ctxcert.errors import CannotMeasure
from ctxcert.rpc.network import join_address
from ctxcert.v1.admin_service_pb2 import Node
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web.routes import application

log = structlog.get_logger()


class _ServerLog(logging.Logger):
    """aiohttp's own would print a traceback among our JSON lines, for anyone who sends a malformed request."""

    def handle(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if record.levelno >= logging.ERROR and not isinstance(error, HttpProcessingError):
            log.error("a request to the dashboard failed", exc_info=error)


async def run(config: AggregatorConfig, store: Store, nodes: Callable[[], Awaitable[list[Node]]]) -> None:
    """Serve until cancelled. It waits just the same when there is nothing to serve."""
    settings = config.dashboard
    token = settings.token() if settings.enabled else None
    listener = _listen(settings) if settings.enabled else None
    if listener is None:
        await asyncio.Event().wait()
        return
    with listener:
        app = application(store, nodes, token)
        runner = web.AppRunner(app, access_log=None, logger=_ServerLog("dashboard"), shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            log.info("dashboard ready", url=f"http://{join_address(settings.listen, settings.port)}/")
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


def _listen(settings: DashboardSettings) -> socket.socket | None:
    """A dashboard that nobody asked for must not keep the fleet's aggregator from starting."""
    both = settings.listen == "::" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    try:
        return socket.create_server((settings.listen, settings.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        address = join_address(settings.listen, settings.port)
        in_use = "address in use; set another dashboard.port"
        cause = in_use if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        if settings.model_fields_set:
            raise CannotMeasure(f"the dashboard cannot listen on {address}: {cause}") from None
        log.warning("no dashboard", address=address, cause=cause)
        return None
