"""The dashboard over HTTP: what it tells, to whom, and at what cost to the fleet."""

import asyncio
import base64
import re
import socket
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import structlog
from aiohttp import web
from structlog.testing import capture_logs

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.text.toml import load_toml
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_SUPERSEDED
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.store import members, records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web import fleet, pace, server
from tests.support.dashboard import Dashboard, add_node, add_record, troubled_fleet
from tests.support.simulated_records import HOSTILE, record

TOKEN = "0123456789abcdef0123"


def test_only_a_valid_record_gives_a_figure(troubled):
    keys = ("standing", "certified_context", "provisional_context", "fits_context")
    cells = {name: [tuple(cell[key] for key in keys) for cell in own] for name, own in troubled.cells().items()}

    assert cells == {
        "healthy": [("certified", 16384, 0, 65536)],
        "expiring": [("certified", 16384, 0, 65536)],
        "downgraded": [("certified", 8192, 0, 65536)],
        "provisional": [("provisional", 0, 16384, 65536)],
        "hopeless": [("nothing", 0, 0, 65536)],
        "expired": [("expired", 0, 0, 0)],
        "stale": [("stale", 0, 0, 0)],
        "running": [("unmeasured", 0, 0, 0)],
        "hostile": [("certified", 16384, 0, 65536), ("stale", 0, 0, 0)],
        "silent": [],
    }


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("show=stale", "hostile stale"),
        ("show=expiring", "expiring"),
        ("show=downgraded", "downgraded"),
        ("show=outlier", "downgraded"),
        ("show=running", "running"),
        ("show=queued", "expired expiring hostile provisional stale"),
        ("show=flagged", "hostile silent"),
        ("node=EXPIR", "expired expiring"),
        ("node=h*s", "hopeless"),
        ("model=giant", "hopeless"),
        ("label=rack=a", "healthy"),
        ("label=note&model=&show=", "hostile"),
        ("profile=interactive", ""),
        ("per_page=3&page=4", "stale"),
    ],
)
def test_filters(troubled, query, names):
    assert list(troubled.cells(f"?{query}")) == names.split()


def test_an_upgraded_cell_says_why_it_is_stale_why_it_waits_and_what_it_had(troubled):
    [cell] = troubled.cells()["stale"]
    query = urlencode({"node": "stale", "id": cell["cell_id"], "profile": "agentic"})

    page = troubled.get(f"/api/cell?{query}").json

    assert cell["status_reason"] == "the cell changed: driver_version"
    assert cell["job"] == {
        "state": "queued",
        "level": "quick",
        "cause": "stale",
        "waiting": "the node is not connected",
    }
    assert (page["cell"], page["verdict"]) == (cell, "Not certified: this record is stale.")
    assert [(past["status"], past["context_when_issued"]) for past in page["history"]] == [("STATUS_STALE", 16384)]


def test_every_cell_and_record_has_a_page_and_exports(troubled):
    cells = [cell for own in troubled.cells().values() for cell in own]
    queries = [urlencode({"node": c["node"], "id": c["cell_id"], "profile": c["latency_tier"]}) for c in cells]

    assert {troubled.get(f"/cell?{query}").status for query in queries} == {200}
    assert "this record is superseded" in troubled.get("/certificate?number=6").text
    assert troubled.get("/export?number=2&format=md").text.startswith("# Not certified: this record is expired.")


def test_a_revocation_or_a_removal_shows_at_the_next_request(tmp_path, monkeypatch):
    """Even while the dear part of the page, the jobs and flags, is being reused."""
    monkeypatch.setattr("ctxcert_aggregator.web.fleet._NODES_LAST", 10**9)
    act = Act(datetime.now(UTC))
    with Dashboard(tmp_path, troubled_fleet) as dashboard:
        assert dashboard.cells()["healthy"][0]["certified_context"] == 16384

        dashboard.call(records.revoke(dashboard.store, 1, "a fan had failed", act))
        dashboard.call(members.set_state(dashboard.store, "expiring", NODE_STATE_REMOVED, act))

        cells = dashboard.cells()
        assert (cells["healthy"][0]["standing"], cells["healthy"][0]["certified_context"]) == ("revoked", 0)
        assert "expiring" not in cells
        assert "no longer in the fleet" in dashboard.get("/certificate?number=3").text


def test_a_cell_that_keeps_failing_its_retries_stays_downgraded_until_a_renewal_would_be_due(tmp_path):
    def fill(sql):
        for name, failing_days in (("lately", 1), ("for-long", 20)):
            add_node(sql, name)
            add_record(sql, record(name, age_days=25), STATUS_SUPERSEDED)
            add_record(sql, record(name, slowness=50, age_days=failing_days), STATUS_SUPERSEDED)
            add_record(sql, record(name, slowness=50))

    with Dashboard(tmp_path, fill) as dashboard:
        fallen = {name: cell["downgraded_from"] for name, [cell] in dashboard.cells().items()}

    assert fallen == {"lately": 16384, "for-long": 0}


def test_what_is_no_downgrade(tmp_path):
    def fill(sql):
        for name in ("twins", "screened", "withdrawn"):
            add_node(sql, name)
        add_record(sql, record("twins"))
        add_record(sql, record("twins", slowness=2.2, backend="ollama"))
        add_record(sql, record("screened", level=LEVEL_QUICK), STATUS_SUPERSEDED)
        add_record(sql, record("screened", slowness=2.2))
        add_record(sql, record("withdrawn", driver_version="0"), STATUS_REVOKED, with_cell=False)
        add_record(sql, record("withdrawn", slowness=2.2))

    with Dashboard(tmp_path, fill) as dashboard:
        assert [cell["downgraded_from"] for own in dashboard.cells().values() for cell in own] == [0] * 4
        series = 'ctxcert_certified_context_tokens{model="coder-8b",node="twins",profile="agentic"}'
        assert [line for line in dashboard.get("/metrics").text.splitlines() if series in line] == [f"{series} 8192.0"]


def test_a_models_two_backends_are_told_apart_and_only_the_slow_one_is_an_outlier(tmp_path):
    def fill(sql):
        for name, slowness in (("peer", 1), ("twins", 2.2)):
            add_node(sql, name)
            add_record(sql, record(name, slowness=slowness, backend="ollama"))
        add_record(sql, record("twins"))

    with Dashboard(tmp_path, fill) as dashboard:
        flagged = {cell["backend"]: [flag["code"] for flag in cell["flags"]] for cell in dashboard.cells()["twins"]}
        named = re.findall(r">(\d+k) certified<.*?<small>On (\S+)</small>", dashboard.get("/?node=twins").text)

    assert flagged == {"ollama": ["slower_than_peers"], "llama-server": []}
    assert sorted(named) == [("16k", "llama-server"), ("8k", "ollama")]


def test_postgresql_gives_the_same_fleet(tmp_path, troubled, postgres):
    def told(dashboard):
        return re.sub(r"(_timestamp_seconds{.*}) .*", r"\1", dashboard.get("/metrics").text).splitlines()

    with Dashboard(tmp_path, troubled_fleet, postgres.new_database()) as dashboard:
        assert sorted(told(dashboard)) == sorted(told(troubled))
        assert [past["sequence"] for past in dashboard.get("/api/certificate?number=7").json["history"]] == [7, 6]


async def test_a_read_that_the_database_held_up_is_not_reused_for_long(tmp_path, monkeypatch):
    clock, reads = SimpleNamespace(now=0), []
    monkeypatch.setattr(fleet, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def stalled():
        reads.append(clock.now)
        clock.now += 60
        return []

    async with Store(tmp_path / "ctxcert.db") as store:
        reader = fleet.Reader(store, stalled)
        for clock.now in (0, 80, 100):
            await reader.read()

    assert reads == [0, 100]


def test_a_malformed_request_is_not_logged_and_a_fault_of_ours_is(troubled, caplog, monkeypatch):
    monkeypatch.setattr("ctxcert_aggregator.web.metrics.exposition", lambda _: 1 / 0)
    monkeypatch.setattr(server, "log", structlog.wrap_logger(None, wrapper_class=structlog.BoundLogger))

    with capture_logs() as entries:
        assert troubled.get("/", **{"Content-Length": "many"}).status == 400
        assert troubled.get("/metrics").status == 500

    assert [type(entry["exc_info"]) for entry in entries] == [ZeroDivisionError]
    assert caplog.records == []


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/api/fleet?page=0", 400, "page must be a whole number from 1"),
        ("/api/fleet?per_page=%C2%B2", 400, "per_page must be a whole number"),
        ("/api/fleet?show=broken", 400, "show must be one of certified,"),
        ("/api/fleet?nodes=a", 400, "there is no parameter 'nodes'"),
        ("/api/cell?node=a", 400, "named by node, id and profile"),
        ("/api/cell?node=a&id=b&profile=c", 404, "no such cell"),
        ("/api/certificate?number=999", 404, "there is no certificate 999"),
        (f"/certificate?number={2**70}", 400, "must be a whole number"),
        ("/export?number=1&format=pdf", 400, "must be one of html, md, csv, json"),
        (f"/?{urlencode({HOSTILE: 1})}", 400, "&lt;script&gt;"),
        ("/?page=9", 200, "There is no page 9"),
        ("/a/b", 404, "no such page"),
    ],
)
def test_a_wrong_request_is_told_why(troubled, path, status, words):
    answer = troubled.get(path)

    assert answer.status == status
    assert words in answer.text
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none';")
    assert answer.headers["Cache-Control"] == "no-store"


def test_without_a_token_it_only_reads_and_only_under_a_loopback_name(troubled):
    def status(host):
        return troubled.get("/api/fleet", Host=host).status

    assert {status(host) for host in ("localhost:9000", "127.0.0.1", "[::1]:7460")} == {200}
    assert {status(host) for host in ("rebound.example", "127.0.0.1.example", "localhost.example", "", "[")} == {421}
    assert {troubled.get("/", method).status for method in ("POST", "PUT", "DELETE")} == {405}


def test_with_a_token_every_path_needs_it(tmp_path):
    def basic(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with Dashboard(tmp_path, token_file=str(tmp_path / "token")) as dashboard:
        wrong = ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}é", "Basic !", basic(""), TOKEN)

        assert {dashboard.get(path).status for path in ("/", "/api/fleet", "/metrics", "/export", "/x")} == {401}
        assert {dashboard.get("/", Authorization=value).status for value in wrong} == {401}
        for value in (f"Bearer {TOKEN}", basic(TOKEN)):
            assert "No agent has joined" in dashboard.get("/", Authorization=value, Host="certs.example.net").text


def test_a_config_that_would_expose_the_fleet_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('address = "a"\n[dashboard]\nlisten = "0.0.0.0"\n')
    (tmp_path / "empty").touch()

    with pytest.raises(ConfigError, match=r"line 2: dashboard: other hosts can reach 0.0.0.0, so set token_file"):
        load_toml(tmp_path / "a.toml", AggregatorConfig)
    with pytest.raises(ConfigError, match="must hold one token of at least 16"):
        DashboardSettings(token_file=str(tmp_path / "empty")).token()


async def test_a_taken_port_stops_the_aggregator_only_if_the_dashboard_was_asked_for():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        by_default = DashboardSettings.model_construct(set(), port=port)

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.run(AggregatorConfig(address="a", dashboard=by_default), None, None), 0.01)
        with pytest.raises(CannotMeasure, match=r"address in use; set another dashboard\.port"):
            await server.run(AggregatorConfig(address="a", dashboard={"port": port}), None, None)


async def test_a_flood_is_served_one_at_a_time_and_the_rest_is_turned_away():
    middleware, inside, most = pace.one_at_a_time(), [], []

    async def handler(request):
        inside.append(request)
        await asyncio.sleep(0)
        most.append(len(inside))
        return inside.pop()

    waiting, gone = SimpleNamespace(transport=object()), SimpleNamespace(transport=None)
    answers = await asyncio.gather(*(middleware(waiting, handler) for _ in range(100)), return_exceptions=True)
    with pytest.raises(web.HTTPRequestTimeout):
        await middleware(gone, handler)

    assert most == [1] * pace.MOST_WAITING
    assert {type(answer) for answer in answers[pace.MOST_WAITING :]} == {web.HTTPServiceUnavailable}
    assert await middleware(waiting, handler) is waiting
