"""The dashboard's port and its log."""

import asyncio
import socket

import pytest
import structlog
from structlog.testing import capture_logs

from ctxcert.errors import CannotMeasure
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.web import server


def test_a_malformed_request_is_not_logged_and_a_fault_of_ours_is(troubled, caplog, monkeypatch):
    monkeypatch.setattr("ctxcert_aggregator.web.metrics.exposition", lambda *_: 1 / 0)
    monkeypatch.setattr(server, "log", structlog.wrap_logger(None, wrapper_class=structlog.BoundLogger))

    with capture_logs() as entries:
        assert troubled.get("/", **{"Content-Length": "many"}).status == 400
        assert troubled.get("/metrics").status == 500

    assert [type(entry["exc_info"]) for entry in entries] == [ZeroDivisionError]
    assert caplog.records == []


async def test_a_taken_port_stops_the_aggregator_only_if_the_dashboard_was_asked_for():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        by_default = DashboardSettings.model_construct(set(), port=port)

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.run(AggregatorConfig(address="a", dashboard=by_default), None, None), 0.01)
        with pytest.raises(CannotMeasure, match=r"address in use; set another dashboard\.port"):
            await server.run(AggregatorConfig(address="a", dashboard={"port": port}), None, None)
